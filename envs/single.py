"""The environments, one arena at a time."""

from collections import deque
from typing import TYPE_CHECKING, Any, ClassVar

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from .arena import ROBOT_RADIUS, Arena
from .moment import Moment
from .robots import PointMass, Robot, Unicycle
from .simulation import Simulation

if TYPE_CHECKING:
    from .canvas import Canvas


class RobotEnv(gym.Env[NDArray[np.float32], NDArray[np.float32]]):
    """A simulation of one arena. `reset(options={"state": ...})` starts from a given state."""

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 10}  # noqa: RUF012
    radius = ROBOT_RADIUS

    def __init__(self, simulation: Simulation, render_mode: str | None) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"render_mode must be 'human', 'rgb_array' or None, not {render_mode!r}.")
        self._simulation, self.render_mode = simulation, render_mode
        self.arena, self.system, self.dt = simulation.arena, simulation.system, simulation.dt
        self.observation_space, self.action_space = simulation.observation_space, simulation.action_space
        self.metadata = self.metadata | {"render_fps": 1 / self.dt}
        self._trail: deque[Moment] = deque(maxlen=simulation.trail_length)
        self._filtering: tuple[Any, ...] = ()
        self._view: Canvas | None = None

    @property
    def state(self) -> NDArray[np.float64]:
        state: NDArray[np.float64] = self._simulation.states[0]
        return state

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._simulation.reset(np.ones(1, bool), self.np_random, seed is not None, (options or {}).get("state"))
        self._trail.clear()
        return self._report(0.0)

    def step(self, action: NDArray[np.float32]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rewards, ended = self._simulation.step(np.asarray(action)[None])
        observation, info = self._report(action)
        return observation, float(rewards[0]), bool(ended[0]), False, info

    def show_filtering(self, nominal: Any, status: Any, stalled: Any, plan: Any) -> None:
        """Called by `SafeAction` before a step, so that the picture can show what the filter did."""
        self._filtering = np.array(nominal), status, stalled, plan

    def _report(self, action: Any) -> tuple[Any, dict[str, Any]]:
        observations, rows = self._simulation.report()
        info = {key: values[0] for key, values in rows.items()}
        if not info["cost"].ndim:
            info["cost"], info["is_success"] = float(info["cost"]), bool(info["is_success"])
        if self.render_mode:
            steps, executed = self._trail[-1].steps + 1 if self._trail else 0, np.clip(action, -1, 1)
            outcome = info["state"].copy(), info["cost"] > 0, np.copy(info["is_success"])
            self._trail.append(Moment(steps, *outcome, executed, *self._filtering or (executed,)))
            self._filtering = ()
            if self.render_mode == "human":
                self.render()
        return observations[0], info

    def render(self) -> Any:
        if self.render_mode is None:
            gym.logger.warn("render() does nothing without a render_mode. Pass one to gym.make.")
            return None
        if self._view is None:
            self._view = self._simulation.view(window=self.render_mode == "human")
        return self._view.show(list(self._trail))

    def close(self) -> None:
        if self._view is not None:
            self._view.close()
            self._view = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_view": None}


class ArenaEnv(RobotEnv):
    """Reach the goal without touching a disc or a wall. docs/environments.md has the tables.

    The reward is the metres gained on the goal, less 0.2 per second, with +5 on arrival and −5 on contact.
    Either ends the episode.

    Args:
        dt: Seconds for which each action is held.
        num_obstacles: The arena grows with the count, past four.
    """

    robot: ClassVar[Robot]

    def __init__(self, *, dt: float = 0.1, num_obstacles: int = 4, render_mode: str | None = None) -> None:
        super().__init__(Simulation(Arena(self.robot, num_obstacles), dt, 1), render_mode)


class PointMassEnv(ArenaEnv):
    robot = PointMass()


class UnicycleEnv(ArenaEnv):
    robot = Unicycle()
