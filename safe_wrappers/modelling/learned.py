"""`learn_model`: from an environment and a margin to a `System` with a measured error bound."""

import json
import warnings
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from .._arrays import reject, to_floats
from .._files import replacing
from ..filters import DYSFilter
from ..status import UnsafeStateWarning
from ..systems import System
from ..systems.model import StateFunction
from ..wrappers.state import StateReader, time_step
from .data import Transitions, collect
from .probe import Probe
from .regression import Fit, Library, fit
from .report import ModelReport, assess

FORMAT_VERSION = 1
MIN_STEPS, MAX_STEPS, MAX_ENTRIES = 500, 1_000_000, 128
UNFILTERED, HELD_OUT = 0.3, 0.4  # shares of the steps, and of the trajectories
ALLOWANCE = 2.0  # times the largest error on held-out steps


@dataclass(frozen=True)
class LearnedModel:
    """A fitted f and g. Filter with `system` if `report.good`; print the report to see why.

    Attributes:
        options: The `System`'s `dt`, `disturbance` and bounds.
    """

    dynamics: Fit
    h0: StateFunction
    options: dict[str, Any]
    report: ModelReport

    @cached_property
    def system(self) -> System:
        """The model, with its error bound as the `disturbance`."""
        return _system(self.dynamics, self.h0, self.options)

    def save(self, path: str | Path) -> None:
        """Write JSON. The margin is code, so `load` asks for it again."""
        library = self.dynamics.library
        tables = {"units": library.units, "terms": library.terms, "weights": self.dynamics.weights}
        stored = {"format_version": FORMAT_VERSION, "inputs": self.dynamics.m, "options": self.options}
        stored |= {name: table.tolist() for name, table in tables.items()} | {"report": asdict(self.report)}
        with replacing(Path(path)) as file:
            file.write_text(json.dumps(stored) + "\n")

    @staticmethod
    def load(path: str | Path, h0: StateFunction) -> "LearnedModel":
        """What `save` wrote, with the margin to protect."""
        try:
            stored = json.loads(Path(path).read_bytes())
            if (version := stored["format_version"]) <= FORMAT_VERSION:
                weights = np.array(stored["weights"], float)
                units = np.array(stored["units"], float).reshape(-1, len(weights) + 1)
                library = Library(units, np.array(stored["terms"], int).reshape(weights.shape[1], 3))
                dynamics = Fit(library, weights, stored["inputs"])
                return LearnedModel(dynamics, h0, stored["options"], ModelReport(**stored["report"]))
        except (ValueError, KeyError, TypeError, IndexError) as error:
            raise ValueError(f"{path} is not a saved model, or is damaged ({error!r}). Learn it again.") from error
        raise ValueError(f"{path} has format {version}, and we read up to {FORMAT_VERSION}. Upgrade safe-wrappers.")


def learn_model(
    env: gym.Env[Any, Any] | None,
    h0: StateFunction,
    *,
    state: StateReader | None = None,
    dt: float | None = None,
    steps: int = 10_000,
    seed: int = 0,
    data: tuple[Any, Any, Any] | None = None,
) -> LearnedModel:
    """Collect short trajectories, fit f and g to them, and bound the error on trajectories held out.

    The first 30% of the steps are not filtered; the rest run behind a model of those. The report counts the
    times that the collection left the safe set.

    Args:
        env: It is reset and stepped, unless `data` is given.
        h0: The margins, as for `System`.
        state: As for `SafeAction`.
        dt: By default, `env.unwrapped.dt`.
        steps: How many to collect.
        data: Your own (states, actions, next states), a row per step in the order taken. With no `env`, the
            action bounds are the data's.
    """
    if env is None and (data is None or dt is None):
        raise ValueError("Without an environment, pass data=(states, actions, next_states) and dt=.")
    _check_count(steps if data is None else len(data[0]))
    probe = None if env is None else Probe(env, state, seed)
    dt = time_step(env, dt)
    random = np.random.default_rng(seed)
    if not probe or data is not None:
        return _fitted(_as_transitions(data, probe), 0, h0, dt, probe, random)
    margins = _margins_only(h0, len(probe.reset()))
    first, violations = collect(probe, margins, max(round(UNFILTERED * steps), MIN_STEPS))
    model = _fitted(first, violations, h0, dt, probe, random)
    if steps == len(first.states):
        return model
    with warnings.catch_warnings(action="ignore", category=UnsafeStateWarning):  # the report counts the violations
        flt = DYSFilter(model.system) if model.report.good else None
        second, more = collect(probe, margins, steps - len(first.states), flt)
    return _fitted(first.followed_by(second), violations + more, h0, dt, probe, random)


def _fitted(
    data: Transitions, violations: int, h0: StateFunction, dt: float, probe: Probe | None, random: np.random.Generator
) -> LearnedModel:
    _check_data(data)
    episodes = random.permutation(np.unique(data.episodes))
    held_out = np.isin(data.episodes, episodes[: round(HELD_OUT * len(episodes))])
    dynamics, tests = fit(data.where(~held_out), dt, random), data.where(held_out)

    low, high = (probe.low, probe.high) if probe else (data.actions.min(axis=0), data.actions.max(axis=0))
    limits = {"low": low.tolist(), "high": high.tolist()}
    limits = {"actions": np.linspace(-1, 1, probe.count).tolist()} if probe and probe.count else limits
    exact = _system(dynamics, h0, {"dt": dt, **limits})
    errors = np.abs(exact.backend().next_states(tests.states, tests.actions) - tests.next_states).max(axis=0)
    # A fit that is close but not exact is worse just outside the data, and a little more room costs nothing.
    extra = np.minimum(100 * errors, 1e-3 * np.abs(tests.next_states - tests.states).max(axis=0))
    options = {"dt": dt, "disturbance": (ALLOWANCE * errors + extra).tolist(), **limits}
    system = _system(dynamics, h0, options)
    model = LearnedModel(dynamics, h0, options, assess(system, tests, len(held_out), violations, dynamics.weights))
    vars(model)["system"] = system
    return model


def _system(dynamics: Fit, h0: StateFunction, options: dict[str, Any]) -> System:
    return System(dynamics.f, dynamics.g, h0, state_dim=len(dynamics.weights), **options)


def _margins_only(h0: StateFunction, n: int) -> System:
    """A system in which the action moves every entry, to check the margin and compile it before any data is taken."""
    return System(torch.zeros_like, lambda _: torch.linspace(1, 2, n).sqrt()[:, None], h0, state_dim=n, dt=1.0)


def _as_transitions(data: Any, probe: Probe | None) -> Transitions:
    states, actions, next_states = map(to_floats, data)
    actions = actions.reshape(len(actions), -1)
    if states.ndim != 2 or states.shape != next_states.shape or len(actions) != len(states):
        shapes = ", ".join(str(part.shape) for part in (states, actions, next_states))
        raise ValueError(
            f"data has shapes {shapes}. Pass states (steps, n), actions (steps, m) and next states (steps, n)."
        )
    if probe and actions.shape[1] != len(probe.low):
        raise ValueError(
            f"The data's actions have {actions.shape[1]} entries, but the environment's have {len(probe.low)}."
        )
    if probe and probe.count:
        actions = 2 * (actions - probe.action(probe.low)) / (probe.count - 1) - 1
    return Transitions(states, actions, next_states, np.arange(len(states)) // 20)


def _check_count(steps: int) -> None:
    if not MIN_STEPS <= steps <= MAX_STEPS:
        raise ValueError(
            f"{steps:,} steps are too {'little' if steps < MIN_STEPS else 'much'} data to fit a model and bound its "
            f"error. Use from {MIN_STEPS:,} to {MAX_STEPS:,}; 10,000 suits most systems."
        )


def _check_data(data: Transitions) -> None:
    reject(~np.isfinite(np.hstack(data[:3])), 1, "The data is NaN or infinite", "Remove those steps.")
    if data.states.shape[1] > MAX_ENTRIES:
        raise ValueError(f"The state has {data.states.shape[1]} entries, and the limit is {MAX_ENTRIES}. Pass state=.")
    if (fixed := np.ptp(data.actions, axis=0) == 0).any():
        raise ValueError(f"Action {fixed.argmax()} never varies in the data, so its effect cannot be learned. Vary it.")
    if (data.states == data.next_states).all():
        raise ValueError("The state never changes in the data. Check that state= reads the simulator's present state.")
    inputs = np.column_stack([data.states, data.actions])
    scaled = (inputs - inputs.mean(axis=0)) / (inputs.std(axis=0) + 1e-300)
    for j in range(data.states.shape[1], inputs.shape[1]):
        others = np.delete(scaled, j, axis=1)
        if (scaled[:, j] - others @ np.linalg.lstsq(others, scaled[:, j])[0]).std() < 1e-3:
            raise ValueError(
                f"Action {j - data.states.shape[1]} never varies on its own in the data: the state and the other "
                "actions determine it, so its effect cannot be told from theirs. Add noise to the actions."
            )
