"""What lies below a filter, behind one interface: an environment, or a Gymnasium vector of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from .._arrays import Flags, Floats
from ..systems.reports import KEYS
from .layers import check_env_layers, check_layers, layers_of
from .workers import in_workers

Info = dict[str, Any]


class Below:
    """One environment. Subclasses have several, and take and give a row for each.

    Attributes:
        batch: The leading shape of states and actions.
        holders: The environments in this process, or the one that steps a whole batch.
        has_workers: Whether they are in other processes instead.
    """

    batch: tuple[int, ...] = ()
    has_workers = False

    def __init__(self, env: Any) -> None:
        self.env, self.holders = env, [env]

    @property
    def action_space(self) -> Any:
        return self.env.action_space

    def each(self, function: Callable[[Any], Any], rows: list[int] | None = None) -> list[Any]:
        """Call a function on each `gymnasium.Env`, or on some, wherever they live. A native vector has none."""
        return [function(self.env)]

    def check(self) -> None:
        """Refuse wrappers that would make a certificate void."""
        self.each(check_env_layers)

    def attributes(self, name: str) -> list[Any]:
        """Of each environment or its wrappers, or None; only one if a single object steps them all."""
        read = partial(attribute_of, name=name)
        return self.each(read) if self.has_workers else list(map(read, self.holders))

    def first_info(self) -> Info:
        """Resets them, and gives one's `info`."""
        return dict(self.env.reset()[1])

    def own_states(self) -> Any:
        return default_state(self.env)

    def reported_states(self, info: Any, rows: Flags | None) -> tuple[Any, Flags | None]:
        """`info["state"]`, unless one of these rows lacks it; and the rows that report it, unless all do."""
        return info.get("state"), None

    def derived_states(
        self, info: Any, rows: Flags | None, derive: Callable[[Info], Floats]
    ) -> tuple[Any, Flags | None]:
        """Likewise, for a function of each environment's `info`."""
        return derive(info), None


class Batch(Below):
    def own_states(self) -> Any:
        states = self.each(default_state)
        return states if states and all(state is not None for state in states) else None


class VectorBelow(Batch):
    def __init__(self, env: Any) -> None:
        self.env, self.batch, self.layers = env, (env.num_envs,), layers_of(env)
        base = self._base = self.layers[-1]
        self.has_workers = isinstance(base, AsyncVectorEnv)
        self.holders = base.envs if isinstance(base, SyncVectorEnv) else [] if self.has_workers else [env]

    @property
    def action_space(self) -> Any:
        return self.env.single_action_space

    def each(self, function: Callable[[Any], Any], rows: list[int] | None = None) -> list[Any]:
        if self.has_workers:
            return in_workers(self._base.get_attr, function, rows)
        envs = self.holders if isinstance(self._base, SyncVectorEnv) else []
        return list(map(function, envs if rows is None else [envs[row] for row in rows]))

    def check(self) -> None:
        check_layers(self.layers)
        super().check()

    def first_info(self) -> Info:
        return _row(self.env.reset()[1], 0)

    def reported_states(self, info: Any, rows: Flags | None) -> tuple[Any, Flags | None]:
        reporting = info.get("_state")
        if reporting is None or np.count_nonzero(reporting) == len(reporting):
            return info.get("state"), None
        return info["state"] if rows is not None and reporting[rows].all() else None, reporting  # the rest hold zeros

    def derived_states(
        self, info: Any, rows: Flags | None, derive: Callable[[Info], Floats]
    ) -> tuple[Any, Flags | None]:
        chosen = np.ones(self.batch, bool) if rows is None else rows
        found = np.array([derive(_row(info, i)) for i in np.flatnonzero(chosen).tolist()])
        return found[chosen.cumsum() - 1], rows


def autoreset_mode(envs: Any) -> AutoresetMode | None:
    """The attribute comes first, since `metadata` may be shared with another vector of the same environment."""
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    return None if mode is None else AutoresetMode(mode)


def default_state(env: Any) -> Any:
    """The environment's `state`, or MuJoCo's positions and velocities."""
    base = env.unwrapped
    return base.state if hasattr(base, "state") else base.state_vector() if hasattr(base, "state_vector") else None


def holder_of(env: Any, name: str) -> Any:
    """The outermost layer that has an attribute, or else the innermost."""
    layers = layers_of(env)
    return next((layer for layer in layers if hasattr(layer, name)), layers[-1])


def attribute_of(env: Any, name: str) -> Any:
    return getattr(holder_of(env, name), name, None)


def _row(info: Info, i: int) -> Info:
    return {key: info[key][i] for key in KEYS if key in info and info[f"_{key}"][i]}
