"""The double-integrator task of GCBF+ (Zhang et al., arXiv 2401.14554), rebuilt: `python benchmarks/gcbf.py`.

Side 8, no obstacles or walls, and the task's own nominal controller. As there, contact is checked at the steps.
"""

import numpy as np
import torch
from common import print_header, print_row
from crowds import nearest
from scipy.linalg import solve_discrete_are

import safe_wrappers as sw

DT, MASS, RADIUS, TOP_SPEED, SIDE = 0.03, 0.1, 0.05, 0.5, 8.0
STEPS, EPISODES = 4096, 5


def swarm(count):
    robot = sw.System(
        f=lambda x: torch.cat([x[2:], torch.zeros(2)]),
        g=lambda x: torch.cat([torch.zeros(2, 2), torch.eye(2) / MASS]),
        h0=None,
        step=lambda x, u: torch.cat([x[:2] + DT * x[2:], (x[2:] + DT / MASS * u).clamp(-TOP_SPEED, TOP_SPEED)]),
        state_dim=4,
        low=-1,
        high=1,
        dt=DT,
    )
    return sw.MultiAgentSystem(robot, lambda a, b: (a[:2] - b[:2]).norm() - 2 * RADIUS, count)


def lqr_gain():
    A, B = np.eye(4) + DT * np.eye(4, k=2), DT / MASS * np.eye(4, 2, k=-2)
    P = solve_discrete_are(A, B, 5 * np.eye(4), np.eye(2))
    return np.linalg.solve(np.eye(2) + B.T @ P @ B, B.T @ P @ A)


def scatter(random, count):
    points = random.uniform(0, SIDE, (1, 2))
    while len(points) < count:
        point = random.uniform(0, SIDE, 2)
        if np.linalg.norm(points - point, axis=1).min() > 4 * RADIUS:
            points = np.vstack([points, point])
    return points


def episode(flt, seed, steps=STEPS):
    """Whether each robot stayed clear to the end, and the step at which it first reached its goal."""
    random, count, gain = np.random.default_rng(seed), flt.system.num_agents, lqr_gain()
    positions, goals, velocities = scatter(random, count), scatter(random, count), np.zeros((count, 2))
    safe, reached = np.ones(count, bool), np.full(count, np.inf)
    for step in range(1, steps + 1):
        error = np.hstack([goals - positions, -velocities])
        error *= 0.5 / np.maximum(np.linalg.norm(error, axis=1, keepdims=True), 0.5)
        force = flt(np.hstack([positions, velocities]), np.clip(error @ gain.T, -1, 1)).action
        positions, velocities = (
            positions + DT * velocities,
            np.clip(velocities + DT / MASS * force, -TOP_SPEED, TOP_SPEED),
        )
        safe &= nearest(positions[None]) >= 2 * RADIUS
        reached[(np.linalg.norm(positions - goals, axis=1) < 2 * RADIUS) & (reached > step)] = step
    return safe, reached


if __name__ == "__main__":
    print_header("robots", "safe", "success in 4,096 steps", "in 1,024 steps", "last arrival")
    flt = sw.DYSFilter(swarm(8))
    for count in 2 ** np.arange(3, 11):
        safe, reached = np.array([episode(flt.with_agents(count), seed) for seed in range(EPISODES)]).transpose(1, 0, 2)
        rates = (f"{np.mean(safe * (reached <= limit)):.1%}" for limit in (STEPS, 1024))
        print_row(count, f"{safe.mean():.1%}", *rates, f"{reached.max():.0f}")
