"""Contacts under hostile and trained policies, judged by the environments' geometry.

`python benchmarks/safety.py` takes a few minutes.
"""

import math
import warnings

import gymnasium as gym
import numpy as np
import torch
from common import ENV_IDS, cbfpy_for_arena, head_for, print_header, print_row

import safe_wrappers as sw
from safe_wrappers.training.agents import make_envs, make_model
from safe_wrappers.training.settings import Settings
from safe_wrappers.training.task import Task

ENVS, STEPS = 100, 1000  # for each policy at each dt


def policies(env):
    """Each takes the observations, the states and a random generator."""
    task = Task(Settings(env=env, filter_in="wrapper", steps=300_000))
    agent = make_model(task, make_envs(task)).learn(task.settings.steps)
    held = np.ones((ENVS, 2))

    def ram(observations, states, random):
        """Half go for the nearest disc, and half for the far side of the arena."""
        centres = states[:, 6:].reshape(ENVS, -1, 3)[..., :2]
        targets = centres[np.arange(ENVS), np.linalg.norm(centres - states[:, None, :2], axis=2).argmin(axis=1)]
        targets[::2] = 10 * states[::2, 4:6]
        return head_for(env, states, targets, damping=0.0)

    def bang_bang(observations, states, random):
        held[random.random(held.shape) < 0.04] *= -1
        return held

    return {
        "ram": ram,
        "random": lambda observations, states, random: random.uniform(-1, 1, (ENVS, 2)),
        "bang-bang": bang_bang,
        "trained": lambda observations, states, random: agent.predict(observations)[0],
    }


def filters(env, unwrapped):
    import jax

    peer, system = jax.jit(jax.vmap(cbfpy_for_arena(env, unwrapped.arena))), unwrapped.system
    ours = {
        "dys": sw.DYSFilter(system),
        "scaled": sw.ScaledFilter(system),
        "dys, no guard": sw.DYSFilter(system, guard=False),
        "scaled, no guard": sw.ScaledFilter(system, guard=False),
    }
    return {
        **{name: lambda x, u, flt=flt: flt(x, u).action for name, flt in ours.items()},
        "cbfpy": lambda x, u: np.asarray(peer(x, u.astype(float)), np.float32),
        "no filter": lambda x, u: u,
    }


def crashes(envs, policy, safety_filter):
    """Episodes that end in contact, and episodes begun."""
    random, contacts, episodes = np.random.default_rng(0), 0, ENVS
    observations, info = envs.reset(seed=0)
    for _ in range(STEPS):
        proposed = policy(observations, info["state"], random).astype(np.float32)
        observations, _, terminated, truncated, info = envs.step(safety_filter(info["state"], proposed))
        contacts += int(info["final_info"]["cost"].sum()) if "final_info" in info else 0
        episodes += int((terminated | truncated).sum())
    return contacts, episodes


if __name__ == "__main__":
    warnings.simplefilter("error", sw.UnsafeStateWarning)  # not one step may go uncertified
    torch.set_num_threads(1)
    for env, env_id in ENV_IDS.items():
        drivers = policies(env)
        for dt in (0.02, 0.1, 0.5):
            envs = gym.make_vec(env_id, ENVS, dt=dt, max_episode_steps=math.ceil(20 / dt), autoreset_mode="SameStep")
            candidates = filters(env, envs.unwrapped)
            if dt == 0.02:
                print_header(env, "policy", *candidates)
            for name, policy in drivers.items():
                counts = (crashes(envs, policy, each) for each in candidates.values())
                print_row(f"dt {dt}", name, *(f"{contacts} / {episodes}" for contacts, episodes in counts))
