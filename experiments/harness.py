"""What the experiments share: their flags, running seeds on all cores, judging a policy, and tables with a spread."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure

from safe_wrappers.sb3 import SafePolicy, SharedPolicy
from safe_wrappers.training.evaluation import FIRST_SEED

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))  # for the peers, and the measure of memory


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a few seconds of each part, to see that it runs")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"), help="gets the table and the plot")
    parsed = parser.parse_args()
    parsed.out.mkdir(parents=True, exist_ok=True)
    return parsed


def in_parallel(function, jobs):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return list(pool.map(function, *zip(*jobs, strict=True)))


def spread(values, style=".1f"):
    """The mean, and in brackets the least and the most."""
    return f"{np.mean(values):{style}} ({np.min(values):{style}} to {np.max(values):{style}})"


def write_table(path, header, rows):
    text = "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))
    path.write_text(text)
    print(text)


def panels_of(count):
    figure = Figure(figsize=(max(9, 3.8 * count), 3.4), layout="constrained")
    for axes in (panels := figure.subplots(1, count)):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, panels


def arenas(settings, count):
    return gym.make_vec(settings.env_id, count, **settings.env_arguments)


def first_episodes(envs, act, seed=FIRST_SEED):
    """One episode in each environment. Yields each step's reward and `info`, and who was still in that episode."""
    (obs, info), playing = envs.reset(seed=seed), np.ones(envs.num_envs, bool)
    while playing.any():
        obs, rewards, terminated, truncated, info = envs.step(act(obs, info["state"]))
        yield rewards, info, playing.copy()
        playing &= ~(terminated | truncated)


def judge(envs, act):
    """The mean return, and the percentage of robots that arrive and that touch something, by the arena's geometry."""
    returns, arrived, touched = 0.0, False, False
    for rewards, info, playing in first_episodes(envs, act):
        returns, touched = returns + playing * rewards, touched | (playing & (info["cost"].T > 0))
        arrived = np.where(playing, info["is_success"].T, arrived)
    return {"return": returns.mean(), "success": 100 * arrived.mean(), "contact": 100 * touched.mean()}


def proposals(model, obs, state):
    """The network's deterministic actions, before any filter."""
    if not isinstance(model.policy, SharedPolicy):
        return model.predict(obs, deterministic=True)[0]
    return model.policy.propose({"obs": obs, "state": state} if isinstance(model.policy, SafePolicy) else obs)
