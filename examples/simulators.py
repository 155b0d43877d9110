"""MuJoCo as its own model: a keep-out disc for Reacher-v5's fingertip, and InvertedPendulum-v5 kept upright.

pip install ".[mujoco]"
python examples/simulators.py
python train.py --env Reacher-v5 --model simulator --margin examples/simulators.py:keep_out
"""

import gymnasium as gym
import torch

import safe_wrappers as sw


def keep_out(x):
    """The state is the joint angles, the target's position, and then their velocities."""
    angles = torch.stack([x[0], x[0] + x[1]])
    fingertip = torch.stack([angles.cos(), angles.sin()]) @ torch.tensor([0.1, 0.11])
    return (fingertip - torch.tensor([0.05, 0.15])).norm() - 0.05


def upright(x):
    """The state is the cart's position, the pole's angle, and then their velocities."""
    return torch.stack([0.9 - x[0], 0.9 + x[0], 0.2 - x[1], 0.2 + x[1]])


if __name__ == "__main__":
    for name, margin in (("Reacher-v5", keep_out), ("InvertedPendulum-v5", upright)):
        env = gym.make(name)
        env = sw.SafeAction(env, sw.DYSFilter(sw.simulated_system(env, margin)))
        env.reset(seed=0)
        least = min(env.step(0.3 * env.action_space.high)[-1]["least_margin"] for _ in range(50))
        print(f"{name}: least margin {least:.4f}")
