"""Between an action space and a filter's inputs."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from .._arrays import to_floats
from ..filters import SafetyFilter
from ..systems import AnySystem, System


def fit(filter: SafetyFilter, space: gym.Space[Any]) -> SafetyFilter:
    """The filter, with the space's bounds inside its QP: an action clipped afterwards is not certified."""
    system = fit_system(filter.system, space)
    return filter if system is filter.system else type(filter)(system, **filter.settings())


def fit_system(system: AnySystem, space: gym.Space[Any]) -> AnySystem:
    if isinstance(space, spaces.Discrete):
        if not isinstance(system, System):
            raise TypeError("A MultiAgentSystem needs continuous actions.")
        return system.with_actions(int(space.n))
    if not isinstance(space, spaces.Box) or space.dtype not in (np.float32, np.float64):
        raise TypeError(
            f"A filter needs a float32 or float64 Box of actions, or a Discrete space, but the action space is "
            f"{space}. Number its actions with a Discrete space of your own, and list them in System(actions=...)."
        )
    if space.low.size != math.prod(system.action_shape):
        raise ValueError(
            f"The system has {' × '.join(map(str, system.action_shape))} input(s), but the action space has shape "
            f"{space.shape}. Give g one column per action entry."
        )
    listed = isinstance(system, System) and system.actions is not None
    sides = (system.low, space.is_bounded("below")), (system.high, space.is_bounded("above"))
    if not listed and any(bound is None and not bounded for bound, bounded in sides):
        raise ValueError(
            "The action space is unbounded and the System gives no bounds, so the guard cannot know how hard "
            "it may brake. Pass the real limits to the System as low= and high= (±inf if there are none)."
        )
    return system.within(space.low.ravel(), space.high.ravel())


def actions_of(system: AnySystem, space: gym.Space[Any]) -> "BoxActions | DiscreteActions":
    if isinstance(space, spaces.Discrete) and isinstance(system, System) and system.actions is not None:
        return DiscreteActions(space, system.actions)
    return BoxActions(space, system.action_shape)


class BoxActions:
    def __init__(self, space: gym.Space[Any], inputs: tuple[int, ...]) -> None:
        self._shape, self._dtype, self._inputs = space.shape or (), space.dtype, inputs

    def as_inputs(self, action: Any, batch: tuple[int, ...]) -> NDArray[Any]:
        array = np.asarray(action if isinstance(action, np.ndarray) else to_floats(action), self._dtype)
        if array.shape != batch + self._shape:
            raise ValueError(
                f"The action has shape {array.shape}, but the action space needs {batch + self._shape}. Reshape it."
            )
        return array if self._shape == self._inputs else array.reshape(batch + self._inputs)

    def as_action(self, inputs: NDArray[Any], batch: tuple[int, ...]) -> Any:
        """A new array."""
        return inputs.copy() if self._shape == self._inputs else inputs.reshape(batch + self._shape).copy()


class DiscreteActions:
    def __init__(self, space: spaces.Discrete[Any], choices: NDArray[np.float64]) -> None:
        self.choices, self._start, self._space = choices, int(space.start), space
        self._numbers = {tuple(choice): self._start + i for i, choice in reversed(list(enumerate(choices.tolist())))}

    def as_inputs(self, action: Any, batch: tuple[int, ...]) -> NDArray[Any]:
        if not batch and isinstance(action, int | np.integer) and 0 <= action - self._start < len(self.choices):
            return self.choices[action - self._start]
        index = np.asarray(action) - self._start
        if index.shape != batch or index.dtype.kind not in "iu" or ((index < 0) | (index >= len(self.choices))).any():
            raise ValueError(f"The action must be a whole number in {self._space} per environment, but is {action}.")
        return self.choices[index]  # type: ignore[no-any-return]

    def as_action(self, inputs: NDArray[Any], batch: tuple[int, ...]) -> Any:
        if not batch:
            return self._numbers[tuple(inputs.tolist())]
        return self._start + (inputs[..., None, :] == self.choices).all(axis=-1).argmax(axis=-1)
