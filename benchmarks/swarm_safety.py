"""Contacts and arrivals in swarms, judged by geometry: `python benchmarks/swarm_safety.py`."""

import gymnasium as gym
import numpy as np
from common import print_header, print_row
from crowds import as_action, nearest, path, seek

import safe_wrappers as sw

SECONDS = 30
COUNTS = {"MultiAgent": (4, 20, 64, 256, 1024), "Quadrotor": (4, 20, 64, 256)}


def play(name, env, policy, seed):
    """Returns the least gap to an agent or a wall, the count of UNSAFE steps, and who arrived."""
    (_, info), random, dt = env.reset(seed=seed), np.random.default_rng(seed), env.unwrapped.dt
    held, least, unsafe, done, step = np.zeros(env.action_space.shape), np.inf, 0, False, 0
    while not done:
        states = info["state"]
        held = np.where(random.random((len(held), 1)) < dt, random.uniform(-1, 1, held.shape), held)
        acceleration = seek(states, info["goal"]) if policy == "goal" else seek(states, 0.0, speed=10.0)
        _, _, terminated, truncated, info = env.step(
            held if policy == "random" else as_action(name, states, acceleration)
        )
        positions = path(name, states, info["executed_action"].astype(float), np.linspace(0, dt, 6)[1:])
        least = min(least, nearest(positions).min() - 0.3, states[0, -1] - abs(positions).max() - 0.15)
        unsafe, step = unsafe + np.sum(info["filter_status"] == sw.Status.UNSAFE), step + 1
        done = terminated or truncated or (policy != "goal" and step * dt >= SECONDS)
    return least, unsafe, info["is_success"].mean()


def report(name, count, layout, policies):
    gaps, unsafe, arrivals = [], 0, []
    for method in ("dys", "scaled"):
        env = sw.SafeAction(gym.make(f"SafeWrappers/{name}-v0", num_agents=count, layout=layout), method)
        seeds = range(1 if count > 256 else 3 if count > 20 else 10)
        results = {policy: np.array([play(name, env, policy, seed) for seed in seeds]) for policy in policies}
        gaps += [each[:, 0].min() for each in results.values()]
        unsafe += sum(each[:, 1].sum() for each in results.values())
        arrivals.append(f"{results['goal'][:, 2].mean():.1%}")
    print_row(f"{name}-v0", layout, count, f"{1000 * min(gaps):.3f}", int(unsafe), *arrivals)


if __name__ == "__main__":
    print_header("environment", "layout", "agents", "least gap, mm", "UNSAFE steps", "arrive, dys", "arrive, scaled")
    for name, counts in COUNTS.items():
        for count in counts:
            report(name, count, "random", ("goal", "random", "rush"))
        for layout in ("circle", "bottleneck"):
            report(name, 20, layout, ("goal",))
