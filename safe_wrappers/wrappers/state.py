"""Finding an environment's true state, and showing it in the observation."""

from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .._arrays import DOUBLE, Floats, to_floats
from ..systems.reports import Reports

StateReader: TypeAlias = Callable[[Any], Any]


class UnfilteredSpace(spaces.Dict):
    """Marks the observations of an environment that has no filter, for `SafePolicy` to notice."""


def space_with_state(observations: gym.Space[Any], shape: tuple[int, ...], filtered: bool = True) -> spaces.Dict:
    state = spaces.Box(-np.inf, np.inf, shape, np.float64)
    return (spaces.Dict if filtered else UnfilteredSpace)({"obs": observations, "state": state})


def space_behind_filter(space: gym.Space[Any], shape: tuple[int, ...], observe_state: bool) -> gym.Space[Any]:
    """The observation space that a filtering wrapper shows, given the one below it."""
    if not observe_state:
        return spaces.Dict(space.spaces) if isinstance(space, UnfilteredSpace) else space
    if is_nested(space):
        raise ValueError(
            f"observe_state=True needs a flat observation, but got {space}. Apply FlattenObservation first."
        )
    return space_with_state(space, shape)


def is_nested(space: gym.Space[Any]) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def checked_state(state: Any, shape: tuple[int, ...] | None) -> Floats:
    """A float64 copy."""
    if state is None:
        raise ValueError(
            'The state cannot be found. Report it as info["state"] from reset and step, or pass state=, a '
            "function that reads it from the environment."
        )
    array = to_floats(state)
    if array.shape != shape and shape is not None:
        raise ValueError(
            f"The state has shape {array.shape}, but the system needs {shape}. Pass state=, a function that "
            "picks the system's entries from the environment."
        )
    return array


def not_reset() -> Exception:
    return gym.error.ResetNeeded("The filter has no state yet. Call reset() before step().")


def default_state(env: Any) -> Any:
    """The environment's `state`, or MuJoCo's positions and velocities."""
    base = env.unwrapped
    return base.state if hasattr(base, "state") else base.state_vector() if hasattr(base, "state_vector") else None


def time_step(env: Any, given: float | None) -> float:
    if (dt := getattr(env.unwrapped, "dt", None) if given is None else given) is None:
        raise ValueError("The environment has no `dt`. Pass dt=, the seconds in one step (1 if it has no clock).")
    return float(dt)


def five_values(step: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(step) != 5:
        raise ValueError(
            f"The environment's step returned {len(step)} values, not Gymnasium's five. If one is a cost, move "
            "it into info first, as safety_gymnasium.wrappers.SafetyGymnasium2Gymnasium does."
        )
    return step


class StateTracker:
    """One environment's state: from its `reports`, from `reader`, from `info["state"]`, or else `default_state`."""

    def __init__(
        self,
        env: gym.Env[Any, Any],
        reader: StateReader | None,
        shape: tuple[int, ...] | None,
        reports: Reports | None = None,
    ) -> None:
        self._env, self._reader, self._shape, self._reports = env, reader, shape, reports
        self._base = env.unwrapped
        self._reported: Floats | None = None
        self._started = False
        inner = env.observation_space
        self._nested = is_nested(inner)
        self.flat_space = spaces.flatten_space(inner) if self._nested else inner  # SB3 refuses nested Dicts

    def note(self, info: dict[str, Any]) -> None:
        self._started, self._reported = True, None
        if self._reports:
            self._reported = self._reports.state(info)
        elif self._reader is None and "state" in info:
            self._reported = checked_state(info["state"], self._shape)

    def read(self) -> Floats:
        if self._reported is not None:
            return self._reported
        if not self._started:
            raise not_reset()
        state = self._reader(self._env) if self._reader else default_state(self._base)
        if type(state) is np.ndarray and state.shape == self._shape:  # as most are, at a fraction of the cost
            return state.astype(DOUBLE)
        return checked_state(state, self._shape)

    def observe(self, observation: Any) -> dict[str, Any]:
        if self._nested:
            observation = spaces.flatten(self._env.observation_space, observation)
        return {"obs": observation, "state": self.read().copy()}
