"""Pictures of what a filter sees, over two entries of the state."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .._arrays import Floats
from ..status import Status
from ..systems import System
from .explanation import Explanation, Neighbour

GREY, AMBER, BLUE, RED = "#b8bcc4", "#f2c078", "#4c86c6", "#d1495b"
MAX_RESOLUTION = 2000


def plot_recoverable(
    system: System,
    certifies: Callable[[Floats], Any],
    ranges: Mapping[int, tuple[float, float]],
    state: Floats,
    resolution: int,
) -> Figure:
    if not isinstance(ranges, Mapping):
        raise TypeError(f"ranges must map two entries to their ranges, as in {{0: (-1, 1), 1: (-2, 2)}}, not {ranges}.")
    _check_entries(system, tuple(ranges))
    if not all(np.shape(ends) == (2,) and -np.inf < ends[0] < ends[1] < np.inf for ends in ranges.values()):
        raise ValueError(
            f"Each range must be a finite (low, high), as in {{0: (-1, 1), 1: (-2, 2)}}, but got {ranges}."
        )
    if not isinstance(resolution, Integral) or not 2 <= resolution <= MAX_RESOLUTION:
        raise ValueError(f"resolution must be a whole number from 2 to {MAX_RESOLUTION:,}, not {resolution}.")
    figure, axes = pyplot.subplots(figsize=(6, 5), layout="constrained")
    states = _grid(state, ranges, resolution)
    kinds = (system.margins(states).min(axis=-1) >= 0).astype(int)
    kinds[kinds > 0] += certifies(states[kinds > 0])
    _shade(axes, kinds, ranges, [GREY, AMBER, BLUE])
    labels = {BLUE: "recoverable", AMBER: "safe, but not recoverable", GREY: "unsafe"}
    figure.legend(
        handles=[Patch(color=c, label=label) for c, label in labels.items()], loc="outside lower center", ncols=3
    )
    return figure


def plot_plans(why: Explanation, system: System, other: Neighbour | None, entries: tuple[int, int] | None) -> Figure:
    status, chosen = why.result.status, why.trajectory
    position = other.swarm.contact().position if other else ()
    shown = list(entries or (position[:2] if len(position) > 1 else _telling_entries(system, why.margin)))
    if entries or len(shown) == 2:
        _check_entries(system, tuple(shown))
    figure, (plane, history) = pyplot.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
    plans = {"last resort" if status is Status.UNSAFE else "chosen plan": (chosen, BLUE, "-")}
    plans |= {} if why.rejected is None else {"proposal's plan": (why.rejected, RED, "--")}
    plans |= {f"agent {other.agent}": (other.trajectory, AMBER, "-")} if other else {}
    margin = None if other or status is Status.UNSAFE else why.margin
    for name, (states, colour, dashes) in plans.items():
        times, margins = system.dt * np.arange(len(states)), (other or system).margins(states)
        style = {"color": colour, "linestyle": dashes, "marker": "." if len(states) < 80 else None, "label": name}
        plane.plot(*(states[:, shown].T if len(shown) == 2 else (times, states[:, shown[0]])), **style)
        if colour != AMBER:
            history.plot(times, margins.min(axis=1) if margin is None else margins[:, margin], **style)
    if len(shown) == 2:
        visited = np.vstack([states[:, shown] for states, *_ in plans.values()])
        visited = visited[np.isfinite(visited).all(axis=1)]
        spare = np.maximum(0.4 * np.ptp(visited, axis=0), 0.15 * np.ptp(visited, axis=0).max() or 0.5)
        if system.structure.cyclic[shown].all():  # positions, as a rule, so they get one scale
            spare += ((sizes := np.ptp(visited, axis=0) + 2 * spare).max() - sizes) / 2
        ranges = dict(
            zip(shown, zip(visited.min(axis=0) - spare, visited.max(axis=0) + spare, strict=True), strict=True)
        )
        _shade(plane, safe := system.margins(_grid(chosen[0], ranges, 200)).min(axis=-1) >= 0, ranges, [GREY, "white"])
        if not safe.all():
            plane.fill([], [], color=GREY, label="unsafe")
        plane.plot(*chosen[0, shown], "ko", label="now")
    else:
        plane.set(xlabel="seconds", ylabel=f"state[{shown[0]}]")
    history.axhline(0, color="black", linewidth=0.8)
    label = "least margin" if margin is None else f"margin {margin}"
    history.set(xlabel="seconds", ylabel=label + (f" with agent {other.agent}" if other else ""))
    plane.legend()
    figure.suptitle(status.name)
    return figure


def _telling_entries(system: System, margin: int | None) -> list[int]:
    """Of those that actions move: what the margin reads; then positions; then what others read, or feeds them."""
    structure = system.structure
    own = structure.reads[margin] if margin in range(len(structure.reads)) else structure.reads.any(axis=0)
    feeding = structure.feeds[own].any(axis=0)
    rank = structure.controllable * (1 + 8 * own + (2 + 4 * structure.cyclic) * structure.reads.any(axis=0) + feeding)
    return sorted(np.argsort(-rank, kind="stable")[:2].tolist())


def _check_entries(system: System, entries: tuple[Any, ...]) -> None:
    if len(set(entries)) != 2 or not all(entry in range(system.state_dim) for entry in entries):
        raise ValueError(f"Name two different state entries from 0 to {system.state_dim - 1}, not {list(entries)}.")


def _grid(state: Floats, ranges: Mapping[int, tuple[float, float]], resolution: int) -> Floats:
    """At the pixels' centres."""
    states, shares = np.tile(state, (resolution, resolution, 1)), (np.arange(resolution) + 0.5) / resolution
    states[..., list(ranges)] = np.stack(
        np.meshgrid(*(low + shares * (high - low) for low, high in ranges.values())), -1
    )
    return states


def _shade(axes: Any, kinds: Any, ranges: Mapping[int, tuple[float, float]], colours: list[str]) -> None:
    (across, up), extent = ranges, [end for ends in ranges.values() for end in ends]
    axes.imshow(
        kinds, ListedColormap(colours), vmin=0, vmax=len(colours) - 1, extent=extent, origin="lower", aspect="auto"
    )
    axes.set(xlabel=f"state[{across}]", ylabel=f"state[{up}]")
