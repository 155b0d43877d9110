"""Gymnasium's Pendulum-v1, kept within 0.3 rad of upright under a policy that pushes it outwards.

python examples/pendulum.py
python train.py --env Pendulum-v1 --system examples/pendulum.py:system
"""

import gymnasium as gym
import numpy as np
import torch

import safe_wrappers as sw

LIMIT, DT = 0.3, 0.05


def f(x):
    return torch.stack([x[1], 15 * torch.sin(x[0])])


def g(x):
    return torch.tensor([[0.0], [3.0]])


def margin(x):
    return torch.stack([LIMIT - x[0], LIMIT + x[0]])


def step(x, u):
    """The simulator takes semi-implicit Euler steps, so the guard must too."""
    speed = (x[1] + DT * (f(x) + g(x) @ u)[1]).clamp(-8, 8)
    return torch.stack([x[0] + DT * speed, speed])


system = sw.System(f, g, margin, step=step, state_dim=2, low=-2, high=2, dt=DT)

if __name__ == "__main__":
    env = sw.SafeAction(gym.make("Pendulum-v1"), sw.DYSFilter(system), recoverable_starts=True)
    env.reset(seed=0)
    angles = []
    for _ in range(200):
        env.step(2 * np.sign(env.unwrapped.state[:1]))
        angles.append(abs(env.unwrapped.state[0]))
    print(f"Largest angle: {max(angles):.4f} rad of {LIMIT} allowed")
