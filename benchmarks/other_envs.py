"""Violations and return on five Gymnasium environments, filtered and not: `python benchmarks/other_envs.py`."""

import sys

import torch
from common import print_header, print_row
from others import IS_SAFE, Judged, reckless, system_of
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import safe_wrappers as sw

STEPS = 20_000


def learn(name, env):
    if name == "MountainCarContinuous-v0":  # the flag is found only by noise that persists
        options = {
            "use_sde": True,
            "train_freq": 32,
            "gradient_steps": 16,
            "gamma": 0.9999,
            "ent_coef": 0.1,
            "tau": 0.01,
        }
        model = SAC(
            "MlpPolicy",
            env,
            policy_kwargs={"log_std_init": -3.67, "net_arch": [64, 64]},
            learning_starts=0,
            seed=0,
            device="cpu",
            **options,
        )
        return model.learn(50_000)
    return PPO("MlpPolicy", env, seed=0, device="cpu").learn(150_000 if name == "Reacher-v5" else 60_000)


def cells(name, flt, filtered):
    def count(run):
        judged = Judged(name, flt)
        result = run(Monitor(sw.SafeAction(judged, flt) if filtered else judged))
        return f"{judged.violations:,} / {judged.episodes:,}", result

    (at_random, _), (bang_bang, _) = (count(lambda env, hold=hold: reckless(env, STEPS, hold)) for hold in (0, 20))
    learning, model = count(lambda env: learn(name, env))
    _, (reward, _) = count(lambda env: evaluate_policy(model, env, 20))
    return at_random, bang_bang, learning, f"{reward:.1f}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_header("environment", "filter", "random", "bang-bang", "while learning", "return after")
    for name in sys.argv[1:] or IS_SAFE:
        flt = sw.DYSFilter(system_of(name))
        for filtered in (True, False):
            print_row(name, "dys" if filtered else "none", *cells(name, flt, filtered))
