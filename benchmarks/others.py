"""Other people's environments with the examples' margins, and a judge of each that reads the simulator itself."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import safe_wrappers as sw

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import cart_pole
import mountain_car
import pendulum
import simulators

KNOWN = {"Pendulum-v1": pendulum, "MountainCarContinuous-v0": mountain_car, "CartPole-v1": cart_pole}
SIMULATED = {"Reacher-v5": simulators.keep_out, "InvertedPendulum-v5": simulators.upright}


def fingertip(base):
    import mujoco

    mujoco.mj_kinematics(base.model, base.data)  # a step leaves the bodies' positions one substep behind
    return base.data.body("fingertip").xpos[:2]


IS_SAFE = {
    "Pendulum-v1": lambda base: abs(base.state[0]) <= 0.3,
    "MountainCarContinuous-v0": lambda base: base.state[0] >= -1.1 and abs(base.state[1]) <= 0.05,
    "CartPole-v1": lambda base: (
        abs(base.state[0]) <= base.x_threshold and abs(base.state[2]) <= base.theta_threshold_radians
    ),
    "Reacher-v5": lambda base: np.linalg.norm(fingertip(base) - [0.05, 0.15]) >= 0.05,
    "InvertedPendulum-v5": lambda base: abs(base.data.qpos[0]) <= 0.9 and abs(base.data.qpos[1]) <= 0.2,
}


def system_of(name):
    return KNOWN[name].system if name in KNOWN else sw.simulated_system(gym.make(name), SIMULATED[name])


class Judged(gym.Wrapper):
    """Starts where the filter could keep it safe, and counts the episodes that leave the safe set."""

    def __init__(self, name, flt):
        super().__init__(gym.make(name))
        self.name, self.starter = name, sw.SafeAction(self.env, flt, recoverable_starts=True)
        self.episodes = self.violations = 0

    def reset(self, **options):
        self.episodes, self.clean = self.episodes + 1, True
        return self.starter.reset(**options)

    def step(self, action):
        step = self.env.step(action)
        if self.clean and not IS_SAFE[self.name](self.unwrapped):
            self.violations, self.clean = self.violations + 1, False
        return step


def reckless(env, steps, hold, seed=0):
    """Random actions, or with `hold`, each input at a bound for about that many steps. Returns the statuses."""
    random, space, statuses = np.random.default_rng(seed), env.action_space, []
    space.seed(seed)
    env.reset(seed=seed)
    for step in range(steps):
        if not step or not hold or random.random() < 1 / hold:
            action = space.sample()
            if hold and isinstance(space, gym.spaces.Box):
                action = np.where(action > 0, space.high, space.low)
        _, _, terminated, truncated, info = env.step(action)
        statuses.append(info.get("filter_status", 0))
        if terminated or truncated:
            env.reset()
    return np.array(statuses)
