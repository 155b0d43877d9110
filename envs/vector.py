"""The environments in native vector form: one compiled call steps the whole batch."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray
from torch import Tensor

from .arena import ROBOT_RADIUS, Arena
from .moment import Moment
from .robots import PointMass, Robot, Unicycle
from .simulation import Simulation

Info = dict[str, Any]


class RobotVectorEnv(VectorEnv[Any, Any, Any]):
    """`num_envs` arenas, under any of Gymnasium's auto-reset modes. One seed serves them all."""

    metadata = {"render_modes": ["rgb_array"], "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    radius = ROBOT_RADIUS

    def __init__(
        self,
        simulate: Callable[[], Simulation],
        num_envs: int,
        max_episode_steps: int,
        autoreset_mode: AutoresetMode | str,
        render_mode: str | None,
    ) -> None:
        if num_envs < 1:
            raise ValueError(f"num_envs must be at least 1, not {num_envs}.")
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"A vector environment renders to 'rgb_array' only, not {render_mode!r}.")
        self._simulation, self.num_envs, self.render_mode = simulate(), num_envs, render_mode
        self.arena, self.system, self.dt = self._simulation.arena, self._simulation.system, self._simulation.dt
        self.max_episode_steps, self._mode = max_episode_steps, AutoresetMode(autoreset_mode)
        self.metadata = self.metadata | {"autoreset_mode": self._mode, "render_fps": 1 / self.dt}
        self.single_observation_space = self._simulation.observation_space
        self.single_action_space = self._simulation.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._steps, self._ended = np.zeros(num_envs, int), np.ones(num_envs, bool)
        self._started = False

    @property
    def state(self) -> NDArray[np.float64]:
        return self._simulation.states

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        rows = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        self._restart(rows, seed is not None, (options or {}).get("state"))
        self._started = True
        return self._report(rows)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        stale = self._ended.copy()
        if not self._started or (self._mode == AutoresetMode.DISABLED and stale.any()):
            raise RuntimeError(f"Environments {np.flatnonzero(stale).tolist()} need a reset() before the next step().")
        if stale.any() and np.shape(actions) == self.action_space.shape:
            actions = np.where(stale, 0.0, np.transpose(actions)).T
        rewards, terminated = self._simulation.step(actions)
        self._steps += 1
        if stale.any():
            self._restart(stale)
            rewards[stale], terminated[stale] = 0.0, False
        truncated = self._steps >= self.max_episode_steps
        self._ended = done = terminated | truncated

        final: Info = {}
        if self._mode == AutoresetMode.SAME_STEP and done.any():
            last, ended_info = self._report(done)
            final_obs = np.full(self.num_envs, None, object)
            for i in np.flatnonzero(done):
                final_obs[i] = last[i]
            final = _masked({"final_obs": final_obs, "final_info": ended_info}, done)
            self._restart(done)
        observations, info = self._report(np.ones(self.num_envs, bool))
        return observations, rewards, terminated, truncated, info | final

    def demonstrate(self) -> NDArray[np.float64]:
        """The actions of a plain controller that heads for the goal. It is safe only behind a filter."""
        return self.arena.demonstrate(self.state)

    def differentiate(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next states, the smooth part of the rewards, and what each robot then observes of itself."""
        return self._simulation.differentiate(states, actions)

    def render(self) -> tuple[Any, ...] | None:
        if self.render_mode is None:
            return None
        view, info = self._simulation.view(window=False), self._simulation.report()[1]
        moments = map(Moment, self._steps.tolist(), info["state"], info["cost"] > 0, info["is_success"])
        return tuple(view.show([moment]) for moment in moments)

    def _restart(self, rows: NDArray[np.bool_], reseeded: bool = False, state: Any = None) -> None:
        self._simulation.reset(rows, self.np_random, reseeded, state)
        self._steps[rows], self._ended = 0, self._ended & ~rows

    def _report(self, rows: NDArray[np.bool_]) -> tuple[Any, Info]:
        observations, info = self._simulation.report()
        for values in info.values() if not rows.all() else ():
            values[~rows] = 0
        return observations, _masked(info, rows)


def _masked(info: Info, rows: NDArray[np.bool_]) -> Info:
    return info | {f"_{key}": rows.copy() for key in info}


class ArenaVectorEnv(RobotVectorEnv):
    robot: ClassVar[Robot]

    def __init__(
        self,
        num_envs: int = 1,
        *,
        dt: float = 0.1,
        num_obstacles: int = 4,
        max_episode_steps: int = 200,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
    ) -> None:
        def simulate() -> Simulation:
            return Simulation(Arena(self.robot, num_obstacles), dt, num_envs)

        super().__init__(simulate, num_envs, max_episode_steps, autoreset_mode, render_mode)


class PointMassVectorEnv(ArenaVectorEnv):
    robot = PointMass()


class UnicycleVectorEnv(ArenaVectorEnv):
    robot = Unicycle()
