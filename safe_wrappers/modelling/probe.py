"""An environment seen as states and inputs, for running short experiments on it."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .._arrays import Floats, to_floats
from ..wrappers.below import Below
from ..wrappers.state import StateReader, States, five_values


class Probe:
    """A `Discrete` space's actions count as one input, in equal steps from −1 to 1.

    Attributes:
        low, high: (m,), the bounds of the inputs.
        count: The number of discrete actions, or None.
    """

    def __init__(self, env: gym.Env[Any, Any], state: StateReader | None, seed: int) -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(f"Pass one gymnasium.Env, not a {type(env).__name__}.")
        (below := Below(env)).check()
        self.env, self.random, space = env, np.random.default_rng(seed), env.action_space
        self.count = int(space.n) if isinstance(space, spaces.Discrete) else None
        if isinstance(space, spaces.Box) and space.is_bounded() and space.dtype in (np.float32, np.float64):
            self.low, self.high = to_floats(space.low).ravel(), to_floats(space.high).ravel()
        elif self.count:
            self.low, self.high = -np.ones(1), np.ones(1)
        else:
            raise TypeError(
                f"Actions are drawn from a bounded float Box or a Discrete space, but the action space is {space}. "
                "Give the environment its real limits."
            )
        self._tracker = States(below, state, None)
        if (shape := self.reset(seed).shape) != (shape[0] if shape else None,):
            raise ValueError(
                f"The state has shape {shape}, and must be one vector. Pass state=, a function that reads it."
            )

    def reset(self, seed: int | None = None) -> Floats:
        self._tracker.note(self.env.reset(seed=seed)[1])
        return self._tracker.read()

    def step(self, inputs: Floats) -> tuple[Floats, bool]:
        """The next state, and whether the episode has ended."""
        _, _, terminated, truncated, info = five_values(self.env.step(self.action(inputs)))
        self._tracker.note(info)
        return self._tracker.read(), bool(terminated or truncated)

    def action(self, inputs: Floats) -> Any:
        space: Any = self.env.action_space
        if self.count:
            return int(space.start) + round((inputs[0] + 1) / 2 * (self.count - 1))
        return inputs.astype(space.dtype).reshape(space.shape)

    def as_executed(self, inputs: Floats) -> Floats:
        return inputs if self.count else to_floats(self.action(inputs)).ravel()

    def held_inputs(self, longest: int) -> Iterator[Floats]:
        """Random inputs, a third of them at the bounds, each held for up to some steps."""
        while True:
            inputs = np.clip(self.random.uniform(-0.25, 1.25, len(self.low)), 0, 1)
            inputs = np.round(inputs * (self.count - 1)) / (self.count - 1) if self.count else inputs
            inputs = self.low + inputs * (self.high - self.low)
            yield from [self.as_executed(inputs)] * self.random.integers(1, longest + 1)
