"""Gymnasium's CartPole-v1, whose actions are discrete, kept up for all 500 steps under a random policy.

python examples/cart_pole.py
python train.py --env CartPole-v1 --system examples/cart_pole.py:system
"""

import math

import gymnasium as gym
import torch

import safe_wrappers as sw

MASS, POLE_MASS, HALF_LENGTH, DT = 1.1, 0.1, 0.5, 0.02
TRACK, TILT = 2.4, math.radians(12)


def rates(x, force):
    _, speed, angle, spin = x
    push = (force + POLE_MASS * HALF_LENGTH * spin**2 * angle.sin()) / MASS
    swing = (9.8 * angle.sin() - angle.cos() * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * angle.cos() ** 2 / MASS))
    return torch.stack([speed, push - POLE_MASS * HALF_LENGTH * swing * angle.cos() / MASS, spin, swing])


def margin(x):
    return torch.stack([TRACK - x[0], TRACK + x[0], TILT - x[2], TILT + x[2]])


system = sw.System(
    f=lambda x: rates(x, 0.0),
    g=lambda x: (rates(x, 1.0) - rates(x, 0.0))[:, None],
    h0=margin,
    step=lambda x, u: x + DT * rates(x, u[0]),
    actions=[-10.0, 10.0],
    state_dim=4,
    dt=DT,
)

if __name__ == "__main__":
    env = sw.SafeAction(gym.make("CartPole-v1"), sw.DYSFilter(system))
    env.reset(seed=0)
    env.action_space.seed(0)
    steps, overruled, done = 0, 0, False
    while not done:
        _, _, terminated, truncated, info = env.step(env.action_space.sample())
        steps, overruled, done = steps + 1, overruled + (info["filter_correction"] > 0), terminated or truncated
    print(f"Stayed up for {steps} steps, of which the guard overruled {overruled}")
