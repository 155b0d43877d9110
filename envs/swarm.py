"""The environments with many robots, and the quadrotor's, which has one or many."""

from typing import Any

import gymnasium as gym

from .robots import PointMass, Quadrotor, Robot
from .single import ArenaEnv, RobotEnv
from .swarm_arena import Crowd
from .swarm_simulation import SwarmSimulation
from .vector import ArenaVectorEnv, RobotVectorEnv

QUADROTOR_DT = 0.05


class MultiAgentEnv(RobotEnv):
    """Each robot is to reach its own goal without touching another. docs/swarms.md has the tables.

    Observations, actions and the entries of `info` have a row per robot. The reward is the mean of
    `info["agent_rewards"]`. The episode ends when every robot has been within two radii of its goal.

    Args:
        layout: "random" starts and goals, a "circle" whose robots swap sides, or a "bottleneck".
        density: Robots per square metre, which sets the arena's size.
    """

    def __init__(self, *, render_mode: str | None = None, **options: Any) -> None:
        super().__init__(_swarms(1, **options), render_mode)


class MultiAgentVectorEnv(RobotVectorEnv):
    def __init__(
        self,
        num_envs: int = 1,
        *,
        max_episode_steps: int = 2000,
        autoreset_mode: gym.vector.AutoresetMode | str = gym.vector.AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(lambda: _swarms(num_envs, **options), num_envs, max_episode_steps, autoreset_mode, render_mode)


def _swarms(
    count: int,
    *,
    num_agents: int = 20,
    layout: str = "random",
    density: float = 0.5,
    num_obstacles: int = 0,
    dt: float = 0.1,
    robot: Robot = PointMass(),  # noqa: B008 (frozen)
) -> SwarmSimulation:
    return SwarmSimulation(Crowd(robot, num_agents, layout, density, num_obstacles), dt, count)


class _OneQuadrotorEnv(ArenaEnv):
    robot = Quadrotor()


class _OneQuadrotorVectorEnv(ArenaVectorEnv):
    robot = Quadrotor()


def quadrotor_env(*, num_agents: int = 1, dt: float = QUADROTOR_DT, **options: Any) -> RobotEnv:
    """One quadrotor has the task and the flat spaces of `PointMass-v0`, and several those of `MultiAgent-v0`."""
    if num_agents == 1:
        return _OneQuadrotorEnv(dt=dt, **options)
    return MultiAgentEnv(robot=Quadrotor(), num_agents=num_agents, dt=dt, **options)


def quadrotor_vector_env(*, num_agents: int = 1, dt: float = QUADROTOR_DT, **options: Any) -> RobotVectorEnv:
    if num_agents == 1:
        return _OneQuadrotorVectorEnv(dt=dt, **options)
    return MultiAgentVectorEnv(robot=Quadrotor(), num_agents=num_agents, dt=dt, **options)
