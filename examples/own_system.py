"""Keep Gymnasium's pendulum within 0.3 rad of upright while PPO learns."""

import math

import gymnasium as gym
import torch
from stable_baselines3 import PPO

import safe_wrappers as sw
from safe_wrappers.sb3 import SafePolicy

DT, LIMIT = 0.05, 0.3


def f(x):
    angle, speed = x
    return torch.stack([speed, 15 * torch.sin(angle)])


def g(x):
    return torch.tensor([[0.0], [3.0]])


def step(x, u):
    """Pendulum-v1 takes semi-implicit Euler steps, which differ from the flow of f and g."""
    speed = x[1] + DT * (f(x) + g(x) @ u)[1]
    return torch.stack([x[0] + DT * speed, speed])


system = sw.System(f, g, lambda x: torch.cos(x[0]) - math.cos(LIMIT), state_dim=2, dt=DT, step=step)
env = sw.SafeAction(gym.make("Pendulum-v1"), sw.DYSFilter(system), observe_state=True, recoverable_starts=True)
model = PPO(SafePolicy, env, policy_kwargs={"filter": env.filter}, seed=0, device="cpu").learn(2048)

largest = abs(model.rollout_buffer.observations["state"][..., 0]).max()
print(f"Largest angle while learning: {largest:.4f} rad, of {LIMIT} allowed")
