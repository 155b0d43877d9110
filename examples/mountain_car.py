"""Gymnasium's MountainCarContinuous-v0, under a speed limit and off the left wall, on its way to the flag.

python examples/mountain_car.py
python train.py --env MountainCarContinuous-v0 --system examples/mountain_car.py:system
"""

import gymnasium as gym
import numpy as np
import torch

import safe_wrappers as sw

LEFT, TOP_SPEED = -1.1, 0.05


def f(x):
    return torch.stack([x[1], -0.0025 * torch.cos(3 * x[0])])


def g(x):
    return torch.tensor([[0.0], [0.0015]])


def margin(x):
    return torch.stack([x[0] - LEFT, TOP_SPEED - x[1], TOP_SPEED + x[1]])


def step(x, u):
    speed = (x[1] + (f(x) + g(x) @ u)[1]).clamp(-0.07, 0.07)
    return torch.stack([(x[0] + speed).clamp(-1.2, 0.6), speed])


system = sw.System(f, g, margin, step=step, state_dim=2, low=-1, high=1, dt=1.0)

if __name__ == "__main__":
    env = sw.SafeAction(gym.make("MountainCarContinuous-v0"), sw.DYSFilter(system))
    states, terminated, truncated = [env.reset(seed=0)[0]], False, False
    while not (terminated or truncated):
        state, _, terminated, truncated, _ = env.step([1.0 if states[-1][1] > 0 else -1.0])  # swing ever higher
        states.append(state)
    positions, speeds = np.transpose(states)
    print(f"Reached the flag: {terminated}. Leftmost {positions.min():.3f}, fastest {abs(speeds).max():.4f}")
