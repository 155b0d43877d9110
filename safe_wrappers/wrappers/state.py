"""Finding an environment's true state, and showing it in the observation."""

from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .._arrays import Floats, to_floats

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


def checked_state(state: Any, shape: tuple[int, ...]) -> Floats:
    """A float64 copy."""
    if state is None:
        raise ValueError(
            'The state cannot be found. Report it as info["state"] from reset and step, or pass state=, a '
            "function that reads it from the environment."
        )
    array = to_floats(state)
    if array.shape != shape:
        raise ValueError(
            f"The state has shape {array.shape}, but the system needs {shape}. Pass state=, a function that "
            "picks the system's entries from the environment."
        )
    return array


def not_reset() -> Exception:
    return gym.error.ResetNeeded("The filter has no state yet. Call reset() before step().")
