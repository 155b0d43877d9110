"""One filter step, NumPy in and out, beside cbfpy: `python benchmarks/step.py`."""

import gymnasium as gym
import numpy as np
import torch
from common import ENV_IDS, cbfpy_filter, cbfpy_for_arena, head_for, median_times, print_header, print_row

import safe_wrappers as sw

DISCS = np.array([[1.0, 1.0], [-1.0, 1.2], [1.1, -1.0], [-0.9, -1.0]])
SAMPLES = 4096


def plain_point_mass():
    """A point mass and four fixed discs, as a user would write it, with goals in a 6 m square."""
    import jax.numpy as jnp

    centres, gain = torch.tensor(DISCS), np.vstack([np.zeros((2, 2)), np.eye(2)])
    system = sw.System(
        lambda x: torch.cat([x[2:], torch.zeros(2)]),
        lambda x: torch.tensor(gain),
        lambda x: (x[:2] - centres).norm(dim=1) - 0.5,
        state_dim=4,
        low=-1,
        high=1,
        dt=0.1,
    )
    peer = cbfpy_filter(
        lambda x: jnp.concatenate([x[2:], jnp.zeros(2)]),
        lambda x: jnp.asarray(gain),
        lambda x: jnp.linalg.norm(x[:2] - DISCS, axis=1) - 0.5,
        4,
    )
    random, flt, visited = np.random.default_rng(0), sw.DYSFilter(system), []
    while len(visited) < SAMPLES:
        start, goal = (2.6 * np.array([np.cos(a), np.sin(a)]) for a in random.uniform(0, 7) + np.array([0, 3]))
        state = np.r_[start, 0, 0]
        while np.linalg.norm(goal - state[:2]) > 0.3:
            visited.append((state, head_for("point-mass", state[None], goal, damping=0.5)[0]))
            action = flt(*visited[-1]).action
            state = state + np.r_[0.1 * state[2:] + 0.005 * action, 0.1 * action]
    return system, peer, *map(np.array, zip(*visited[:SAMPLES], strict=True))


def arena(env, **settings):
    envs = sw.vector.SafeAction(gym.make_vec(ENV_IDS[env], 32, autoreset_mode="SameStep", **settings))
    _, info = envs.reset(seed=0)
    visited = []
    for _ in range(SAMPLES // 32):
        visited.append((info["state"], head_for(env, info["state"], info["goal"], damping=0.5)))
        info = envs.step(visited[-1][1])[-1]
    peer = cbfpy_for_arena(env, envs.unwrapped.arena)
    return envs.filter.system, peer, *map(np.vstack, zip(*visited, strict=True))


def compare(label, system, peer, states, actions):
    import jax

    filters = [method(system, guard=guard) for guard in (True, False) for method in (sw.DYSFilter, sw.ScaledFilter)]
    pairs, batched_peer = list(zip(states, actions, strict=True)), jax.jit(jax.vmap(peer))
    singly = {flt: lambda flt=flt: [flt(x, u).action for x, u in pairs] for flt in filters}
    together = {flt: lambda flt=flt: flt(states, actions).action for flt in filters}
    singly["peer"] = lambda: [np.asarray(peer(x, u)) for x, u in pairs]
    together["peer"] = lambda: np.asarray(batched_peer(states, actions))
    for calls, jobs in (("one state", singly), (f"batch of {SAMPLES:,}", together)):
        times = {name: seconds / SAMPLES * 1e6 for name, seconds in median_times(jobs).items()}
        cells = (f"{times[flt]:.2f} ({times['peer'] / times[flt]:.1f}×)" for flt in filters)
        print_row(label, calls, f"{times['peer']:.2f}", *cells)


if __name__ == "__main__":
    print_header("µs per state", "call", "cbfpy", "dys", "scaled", "dys, no guard", "scaled, no guard")
    compare("point mass, four discs", *plain_point_mass())
    compare("PointMass-v0", *arena("point-mass"))
    compare("Unicycle-v0", *arena("unicycle"))
    compare("PointMass-v0, 40 obstacles", *arena("point-mass", num_obstacles=40))
    compare("PointMass-v0, dt 0.02", *arena("point-mass", dt=0.02, max_episode_steps=1000))
