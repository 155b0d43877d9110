"""The environment and the SB3 model that a run's settings describe."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import A2C, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from ..filters import make_filter
from ..sb3 import NativeVecEnv, SafePolicy, SharedPolicy, SwarmPPO, VecSafeAction
from .settings import ENV_IDS, Settings, as_run_error

DISCOUNT_SECONDS = 5.0


def algorithm(settings: Settings) -> Any:
    return SwarmPPO if settings.is_swarm else {"ppo": PPO, "a2c": A2C, "sac": SAC, "td3": TD3}[settings.algo]


def make_envs(settings: Settings) -> VecEnv:
    with as_run_error():
        native = gym.make_vec(
            ENV_IDS[settings.env], settings.num_envs, autoreset_mode="SameStep", **settings.env_arguments
        )
    envs = VecMonitor(NativeVecEnv(native, info_keys=("state", "cost", "is_success", "agent_rewards")))
    if settings.filter == "none":
        return envs
    safety_filter = make_filter(settings.filter, envs.get_attr("system")[0], guard=settings.guard)
    return VecSafeAction(envs, safety_filter, observe_state=settings.filter_in == "policy", penalty=settings.penalty)


def make_model(settings: Settings, envs: VecEnv) -> BaseAlgorithm:
    policy: Any = SharedPolicy if settings.is_swarm else "MlpPolicy"
    options = _hyperparameters(settings)
    if settings.filter_in == "policy":
        assert isinstance(envs, VecSafeAction)
        policy, options["policy_kwargs"]["filter"] = SafePolicy, envs.filter
    gamma = math.exp(-settings.dt / DISCOUNT_SECONDS)
    model: BaseAlgorithm = algorithm(settings)(policy, envs, gamma=gamma, seed=settings.seed, device="cpu", **options)
    return model


def _hyperparameters(settings: Settings) -> dict[str, Any]:
    if settings.algo == "ppo":
        samples = 20_480 // settings.num_agents if settings.is_swarm else 4096
        n_steps = max(samples // settings.num_envs, 16)
        return {
            "n_steps": n_steps,
            "batch_size": math.ceil(n_steps * settings.num_envs / 8),
            "n_epochs": 4 if settings.is_swarm else 8,
            "learning_rate": LinearSchedule(1e-3, 5e-5, 1.0),
            "policy_kwargs": {"log_std_init": -0.5},
        }
    if settings.algo == "a2c":
        return {"n_steps": 8, "learning_rate": 1e-3, "gae_lambda": 0.95, "policy_kwargs": {"log_std_init": -0.5}}
    options = {
        "buffer_size": 200_000,
        "learning_starts": 2000,
        "learning_rate": 1e-3,
        "policy_kwargs": {"net_arch": [64, 64]},
    }
    options["gradient_steps"] = max(settings.num_envs // 4, 1)
    if settings.algo == "td3":
        options["action_noise"] = NormalActionNoise(np.zeros(2), np.full(2, 0.3))
    return options
