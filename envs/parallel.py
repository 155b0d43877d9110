"""A swarm as a PettingZoo parallel environment. Needs `pip install ".[pettingzoo]"`, run in the checkout."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from safe_wrappers import MultiAgentSystem


class ParallelView(ParallelEnv):  # type: ignore[misc]
    """Gives each robot of `env` a name, its own spaces, its own reward and its row of `info`.

    All stay in play until the episode ends, since a robot that has arrived is still in the others' way.

    Args:
        env: `MultiAgent-v0`, or `Quadrotor-v0` with several agents; usually inside `sw.SafeAction`.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        if not isinstance(system := getattr(env.unwrapped, "system", None), MultiAgentSystem):
            raise TypeError("ParallelView needs an environment with many agents, such as SafeWrappers/MultiAgent-v0.")
        self.env, self.render_mode = env, env.render_mode
        self.metadata = {**env.metadata, "name": "safe_wrappers_swarm"}
        self.possible_agents = [f"agent_{index}" for index in range(system.num_agents)]
        self.agents: list[str] = []
        self.observation_spaces = {name: _row_of(env.observation_space) for name in self.possible_agents}
        self.action_spaces = {name: _row_of(env.action_space) for name in self.possible_agents}
        self._state = np.zeros(system.state_shape)
        self.state_space = spaces.Box(-np.inf, np.inf, system.state_shape, np.float64)

    def observation_space(self, agent: str) -> gym.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> gym.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observation, info = self.env.reset(seed=seed, options=options)
        self.agents, self._state = list(self.possible_agents), info["state"]
        return self._by_name(observation), self._by_name(info)

    def step(self, actions: dict[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        if missing := [name for name in self.possible_agents if name not in actions]:
            raise ValueError(f"Every agent needs an action, but {', '.join(missing[:5])} got none.")
        observation, _, terminated, truncated, info = self.env.step(
            np.array([actions[a] for a in self.possible_agents])
        )
        self.agents, self._state = [] if terminated or truncated else self.agents, info["state"]
        rewards, endings = self._by_name(info["agent_rewards"].tolist()), map(self._by_name, (terminated, truncated))
        return self._by_name(observation), rewards, *endings, self._by_name(info)  # type: ignore[return-value]

    def state(self) -> Any:
        return self._state

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _by_name(self, values: Any) -> dict[str, Any]:
        return {name: self._row(values, index) for index, name in enumerate(self.possible_agents)}

    def _row(self, values: Any, index: int) -> Any:
        if isinstance(values, dict):
            return {key: self._row(value, index) for key, value in values.items()}
        return values[index] if isinstance(values, list | np.ndarray) else values


def _row_of(space: Any) -> gym.Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _row_of(part) for key, part in space.items()})
    return spaces.Box(space.low[0], space.high[0], dtype=space.dtype)
