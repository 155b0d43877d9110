"""Learned models beside the true ones, over 1,000 episodes each: `python benchmarks/learned_models.py`."""

import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from common import ENV_IDS, head_for, print_header, print_row
from others import pendulum

import safe_wrappers as sw
from safe_wrappers.training.settings import Settings
from safe_wrappers.training.trainer import start_run

EPISODES = 1000


def ram(name, env):
    """Head for the first disc. Returns whether it touched anything."""
    (_, info), done = env.reset(), False
    while not done:
        state = info["state"][None]
        _, _, terminated, truncated, info = env.step(head_for(name, state, state[:, 6:8], damping=0)[0])
        done = terminated or truncated
    return info["cost"] > 0


def in_arena(name, env, model):
    """PPO trained behind the model's filter, and then ramming. Returns the violations and the success."""
    with tempfile.TemporaryDirectory() as folder:
        _, results = start_run(Settings(env=name, model=model, steps=500_000, eval_episodes=EPISODES), Path(folder))
    rammed = sum(ram(name, env) for _ in range(EPISODES))
    return results["training_violations"] + results["violations"] + rammed, results["success_rate"]


def pendulum_episode(env, reckless):
    """Steer for 0.27 rad, or push outwards. Success is ending within 0.01 rad of that."""
    env.reset()
    angles = []
    for _ in range(200):
        angle, speed = env.unwrapped.state
        env.step([2 * np.sign(angle) if reckless else 10 * (0.27 - angle) - speed - 5 * np.sin(angle)])
        angles.append(env.unwrapped.state[0])
    return np.abs(angles).max() > 0.3, abs(angles[-1] - 0.27) < 0.01


def on_pendulum(name, env, model):
    steering, pushing = (np.array([pendulum_episode(env, reckless) for _ in range(EPISODES)]) for reckless in (0, 1))
    return steering[:, 0].sum() + pushing[:, 0].sum(), steering[:, 1].mean()


def compare(name, env, true, trial):
    start = time.perf_counter()
    model = sw.learn_model(env, true.h0)
    cells = [f"{time.perf_counter() - start:.0f}", model.report.violations, f"{max(model.report.disturbance):.0e}"]
    for kind, system in (("learned", model.system), ("known", true)):
        safe = sw.SafeAction(env, sw.DYSFilter(system), recoverable_starts=True)
        safe.reset(seed=1)
        violations, success = trial(name, safe, kind)
        cells += [violations, f"{success:.1%}"]
    print_row(name, *cells)


if __name__ == "__main__":
    columns = "violations, learned", "success, learned", "violations, true", "success, true"
    print_header("environment", "seconds to learn", "violations collecting", "error bound", *columns)
    for name, id in ENV_IDS.items():
        env = gym.make(id)
        compare(name, env, env.unwrapped.system, in_arena)
    compare("Pendulum-v1", gym.make("Pendulum-v1"), pendulum.system, on_pendulum)
