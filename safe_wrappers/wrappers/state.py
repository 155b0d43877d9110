"""Finding an environment's true state, and showing it in the observation."""

from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .._arrays import DOUBLE, Flags, Floats, to_floats
from ..systems.reports import Reports
from .below import Below

StateReader: TypeAlias = Callable[[Any], Any]


class UnfilteredSpace(spaces.Dict):
    """Models that release 0.1.0 saved from an environment with no filter name this class."""


def space_with_state(observations: gym.Space[Any], shape: tuple[int, ...]) -> spaces.Dict:
    return spaces.Dict({"obs": observations, "state": spaces.Box(-np.inf, np.inf, shape, np.float64)})


def space_behind_filter(space: gym.Space[Any], shape: tuple[int, ...], observe_state: bool) -> gym.Space[Any]:
    """The observation space that a filtering wrapper shows, given the one below it."""
    if observe_state and is_nested(space):
        raise ValueError(
            f"observe_state=True needs a flat observation, but got {space}. Apply FlattenObservation first."
        )
    return space_with_state(space, shape) if observe_state else space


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


class States:
    """The state of one environment, or a row for each of several. It comes from the first of these that there is:
    the model's `reports`, `reader`, `info["state"]`, and the environment's `state` or MuJoCo's.

    Args:
        shape: Of one state, if it is known.
    """

    def __init__(
        self, below: Below, reader: StateReader | None, shape: tuple[int, ...] | None, reports: Reports | None = None
    ) -> None:
        self._below, self._reader, self.reports = below, reader, reports
        self._shape = None if shape is None else below.batch + shape
        self._held: Floats | None = None  # unless it can be read at any time
        self._started = False

    @property
    def may_be_in_info(self) -> bool:
        return not (self._reader or self.reports)

    def note(self, info: Any, moved: Flags | None = None) -> None:
        """After each step and reset. `moved` marks the environments that took part, if not all did."""
        below, found, rows = self._below, None, None
        if self.reports:
            found, rows = below.derived_states(info, moved, self.reports.state)
        elif self._reader is None:
            found, rows = below.reported_states(info, moved)
            if found is None and below.has_workers:
                found, rows = checked_state(below.own_states(), self._shape), None
        if found is not None:
            found = checked_state(found, self._shape)
            found = found if rows is None else np.where(rows, found.T, np.nan if self._held is None else self._held.T).T
        self._held, self._started = found, True

    def read(self) -> Floats:
        if self._held is not None:
            return self._held
        if not self._started:
            raise gym.error.ResetNeeded("The filter has no state yet. Call reset() before step().")
        state = self._reader(self._below.env) if self._reader else self._below.own_states()
        if type(state) is np.ndarray and state.shape == self._shape:  # as most are, at a fraction of the cost
            return state.astype(DOUBLE)
        return checked_state(state, self._shape)


class Flattening:
    """One environment's observations, as they are shown beside its state. SB3 refuses nested Dicts."""

    def __init__(self, space: gym.Space[Any]) -> None:
        self._nested = space if is_nested(space) else None
        self.space = spaces.flatten_space(space) if self._nested else space

    def beside(self, observation: Any, states: States) -> dict[str, Any]:
        flat = spaces.flatten(self._nested, observation) if self._nested else observation
        return {"obs": flat, "state": states.read().copy()}
