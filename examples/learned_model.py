"""Pendulum-v1 again, with nothing known but the margin.

python examples/learned_model.py
python train.py --env Pendulum-v1 --model learned --margin examples/learned_model.py:margin
"""

import gymnasium as gym
import torch

import safe_wrappers as sw


def margin(x):
    return torch.stack([0.3 - x[0], 0.3 + x[0]])


if __name__ == "__main__":
    model = sw.learn_model(gym.make("Pendulum-v1"), margin)
    print(model.report)
    print(sw.check_system(gym.make("Pendulum-v1"), model.system))
