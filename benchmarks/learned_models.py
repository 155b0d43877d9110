"""Learned models beside the true ones, over 1,000 episodes each: `python benchmarks/learned_models.py`."""

import time

import gymnasium as gym
import numpy as np
from common import ENV_IDS, head_for, print_header, print_row
from others import pendulum

import safe_wrappers as sw

EPISODES = 1000


def arena_episode(name, env, reckless):
    """Head for the goal, or for the first disc. Returns whether it touched anything, and whether it arrived."""
    (_, info), done = env.reset(), False
    while not done:
        state = info["state"][None]
        action = head_for(name, state, state[:, 6:8] if reckless else info["goal"], damping=0 if reckless else 0.5)[0]
        _, _, terminated, truncated, info = env.step(action)
        done = terminated or truncated
    return info["cost"] > 0, info["is_success"]


def pendulum_episode(_, env, reckless):
    """Steer for 0.27 rad, or push outwards. Success is ending within 0.01 rad of that."""
    env.reset()
    angles = []
    for _ in range(200):
        angle, speed = env.unwrapped.state
        env.step([2 * np.sign(angle) if reckless else 10 * (0.27 - angle) - speed - 5 * np.sin(angle)])
        angles.append(env.unwrapped.state[0])
    return np.abs(angles).max() > 0.3, abs(angles[-1] - 0.27) < 0.01


def compare(name, env, true, episode):
    start = time.perf_counter()
    model = sw.learn_model(env, true.h0)
    cells = [f"{time.perf_counter() - start:.0f}", model.report.violations, f"{max(model.report.disturbance):.0e}"]
    for system in (model.system, true):
        safe = sw.SafeAction(env, sw.DYSFilter(system), recoverable_starts=True)
        safe.reset(seed=1)
        seeking, ramming = (
            np.array([episode(name, safe, reckless) for _ in range(EPISODES)]) for reckless in (False, True)
        )
        cells += [seeking[:, 0].sum() + ramming[:, 0].sum(), f"{seeking[:, 1].mean():.1%}"]
    print_row(name, *cells)


if __name__ == "__main__":
    columns = "violations, learned", "success, learned", "violations, true", "success, true"
    print_header("environment", "seconds to learn", "violations collecting", "error bound", *columns)
    for name, id in ENV_IDS.items():
        env = gym.make(id)
        compare(name, env, env.unwrapped.system, arena_episode)
    compare("Pendulum-v1", gym.make("Pendulum-v1"), pendulum.system, pendulum_episode)
