"""PPO's steps per second with and without the filter: `python benchmarks/training.py`."""

import gymnasium as gym
import torch
from common import ENV_IDS, median_times, print_header, print_row
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

import safe_wrappers as sw
from safe_wrappers.sb3 import NativeVecEnv, SafePolicy, VecSafeAction

ROLLOUT = 4096
SETUPS = {
    "1 env, PPO's defaults": (1, {}),
    "64 envs in DummyVecEnv, PPO's defaults": (-64, {}),
    "64 native envs, PPO's defaults": (64, {}),
    "64 native envs, train.py's settings": (64, {"batch_size": 512, "n_epochs": 8}),
}


def make_model(env_id, count, options, place):
    """A negative count asks for separate environments."""
    in_policy = place == "policy"
    if count == 1:
        env = gym.make(env_id)
        env = sw.SafeAction(env, observe_state=in_policy) if place else env
    else:
        if count < 0:
            env = DummyVecEnv([lambda: gym.make(env_id)] * -count)
        else:
            env = NativeVecEnv(gym.make_vec(env_id, count, autoreset_mode="SameStep"), info_keys=("state", "cost"))
        env = VecSafeAction(env, observe_state=in_policy) if place else env
    policy, arguments = (SafePolicy, {"filter": env.filter}) if in_policy else ("MlpPolicy", {})
    return PPO(policy, env, n_steps=ROLLOUT // abs(count), policy_kwargs=arguments, seed=0, device="cpu", **options)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_header("steps per second", "set-up", "plain PPO", "wrapper", "SafePolicy and wrapper")
    for env, env_id in ENV_IDS.items():
        for label, setup in SETUPS.items():
            models = {place: make_model(env_id, *setup, place) for place in (None, "wrapper", "policy")}
            jobs = {place: lambda m=m: m.learn(ROLLOUT, reset_num_timesteps=False) for place, m in models.items()}
            times = median_times(jobs, rounds=9 if setup[0] < 64 else 25)
            cells = (
                f"{ROLLOUT / times[place]:,.0f} ({times[None] / times[place]:.0%})" for place in ("wrapper", "policy")
            )
            print_row(env, label, f"{ROLLOUT / times[None]:,.0f}", *cells)
