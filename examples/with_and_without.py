"""The README's picture: one reckless policy, without and with the filter.

python examples/with_and_without.py assets/with_and_without.gif
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import safe_wrappers as sw
from safe_wrappers.training.figures import write_gif


def film(env, seed):
    _, info = env.reset(seed=seed)
    frames, done = [env.render()], False
    while not done:
        to_goal, velocity = info["goal"] - info["state"][:2], info["state"][2:4]
        _, _, terminated, truncated, info = env.step(np.clip(to_goal / np.linalg.norm(to_goal) - 0.6 * velocity, -1, 1))
        frames.append(env.render())
        done = terminated or truncated
    return frames


if __name__ == "__main__":
    bare, inner = (gym.make("SafeWrappers/PointMass-v0", render_mode="rgb_array") for _ in range(2))
    frames = []
    for seed in (2, 7, 10):
        films = film(bare, seed), film(sw.SafeAction(inner), seed)
        for index in range(max(map(len, films)) + 10):
            frames.append(np.hstack([each[min(index, len(each) - 1)] for each in films]))
    write_gif(frames, 0.06, Path(sys.argv[1]))
