"""Systems and an environment that are simple enough to work out on paper."""

from functools import cache

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import safe_wrappers as sw


def integrator(h0, n=1, **options):
    arguments = {"state_dim": n, "low": -1, "high": 1, "dt": 0.1} | options
    return sw.System(lambda x: torch.zeros(n), lambda x: torch.eye(n), h0, **arguments)


def double_integrator(h0, n=1, **options):
    arguments = {"state_dim": 2 * n, "low": -1, "high": 1, "dt": 0.1} | options
    return sw.System(lambda x: torch.cat([x[n:], torch.zeros(n)]), lambda x: torch.eye(2 * n)[:, n:], h0, **arguments)


@cache
def wall_filter():
    """u ≤ 1 − x."""
    return sw.DYSFilter(integrator(lambda x: 1 - x), alpha=1, guard=False)


class Line(gym.Env):
    """ẋ = u, with a wall at x = 1. Episodes take their starts in turn, and the last one repeats."""

    def __init__(self, starts=(0.0,), length=1000, limit=1.0, reports=True):
        self.observation_space = spaces.Box(-100, 100, (1,), np.float32)
        self.action_space = spaces.Box(-limit, limit, (1,), np.float32)
        self.starts, self.length, self.reports, self.received = list(starts), length, reports, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = np.array([self.starts.pop(0) if len(self.starts) > 1 else self.starts[0]]), 0
        return self.state.astype(np.float32), self.info()

    def step(self, action):
        self.received.append(float(action[0]))
        self.state, self.steps = self.state + 0.1 * float(action[0]), self.steps + 1
        return self.state.astype(np.float32), self.reward(action), self.steps >= self.length, False, self.info()

    def reward(self, action):
        return 1.0

    def info(self):
        return {"cost": float(self.state[0] > 1)} | ({"state": self.state.copy()} if self.reports else {})
