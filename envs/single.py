"""The environments, one robot at a time."""

from typing import TYPE_CHECKING, Any, ClassVar

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from safe_wrappers import Status

from .arena import Arena
from .moment import Moment
from .robots import PointMass, Robot, Unicycle
from .simulation import Simulation

if TYPE_CHECKING:
    from .drawing import View


class ArenaEnv(gym.Env[NDArray[np.float32], NDArray[np.float32]]):
    """Reach the goal without touching a disc or a wall. docs/environments.md has the tables.

    The reward is the metres gained on the goal, less 0.2 per second, with +5 on arrival and −5 on contact.
    Either ends the episode. `reset(options={"state": ...})` starts from a given state.

    Args:
        dt: Seconds for which each action is held.
        num_obstacles: The arena grows with the count, past four.
    """

    robot: ClassVar[Robot]
    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, *, dt: float = 0.1, num_obstacles: int = 4, render_mode: str | None = None) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"render_mode must be 'human', 'rgb_array' or None, not {render_mode!r}.")
        self.arena = Arena(self.robot, num_obstacles)
        self._simulation = Simulation(self.arena, dt, 1)
        self.system, self.dt, self.render_mode = self._simulation.system, dt, render_mode
        self.observation_space = self._simulation.observation_space
        self.action_space = self._simulation.action_space
        self.metadata = self.metadata | {"render_fps": 1 / dt}
        self._trail: list[Moment] = []
        self._filtering: tuple[Any, Status] | None = None
        self._view: View | None = None

    @property
    def state(self) -> NDArray[np.float64]:
        state: NDArray[np.float64] = self._simulation.states[0]
        return state

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._simulation.reset(np.ones(1, bool), self.np_random, seed is not None, (options or {}).get("state"))
        self._trail.clear()
        return self._report(np.zeros(2))

    def step(self, action: NDArray[np.float32]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rewards, ended = self._simulation.step(np.asarray(action)[None])
        observation, info = self._report(action)
        return observation, float(rewards[0]), bool(ended[0]), False, info

    def show_filtering(self, nominal: Any, status: Status) -> None:
        """Called by `SafeAction` before a step, so that the picture can show what the filter did."""
        self._filtering = (np.array(nominal), status)

    def _report(self, action: Any) -> tuple[Any, dict[str, Any]]:
        observations, rows = self._simulation.report()
        info = {key: values[0] for key, values in rows.items()}
        info["cost"], info["is_success"] = float(info["cost"]), bool(info["is_success"])
        if self.render_mode:
            executed = np.clip(action, -1, 1)
            nominal, status = self._filtering or (executed, None)
            self._trail.append(Moment(info["state"].copy(), executed, nominal, status, info["cost"] > 0))
            self._filtering = None
            if self.render_mode == "human":
                self.render()
        return observations[0], info

    def render(self) -> Any:
        if self.render_mode is None:
            gym.logger.warn("render() does nothing without a render_mode. Pass one to gym.make.")
            return None
        if self._view is None:
            from .drawing import View

            self._view = View(self.arena, self.dt, window=self.render_mode == "human")
        return self._view.show(self._trail)

    def close(self) -> None:
        if self._view is not None:
            self._view.close()
            self._view = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_view": None}


class PointMassEnv(ArenaEnv):
    robot = PointMass()


class UnicycleEnv(ArenaEnv):
    robot = Unicycle()
