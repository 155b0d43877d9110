"""The environment and the SB3 model that a run's settings describe."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import A2C, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor

from ..sb3 import NativeVecEnv, SafePolicy, SharedPolicy, SwarmPPO, VecSafeAction
from .settings import ON_POLICY, RunError, Settings
from .task import Task, as_run_error

DISCOUNT_SECONDS = 5.0


def algorithm(settings: Settings) -> Any:
    return SwarmPPO if settings.is_swarm else {"ppo": PPO, "a2c": A2C, "sac": SAC, "td3": TD3}[settings.algo]


def make_envs(task: Task) -> VecEnv:
    settings = task.settings
    options: dict[str, Any] = {"observe_state": settings.filter_in == "policy", "penalty": settings.penalty}
    if settings.is_foreign:
        return VecMonitor(DummyVecEnv([lambda: task.env(settings.filter, **options)] * settings.num_envs))
    with as_run_error():
        native = gym.make_vec(settings.env_id, settings.num_envs, autoreset_mode="SameStep", **settings.env_arguments)
        envs = VecMonitor(NativeVecEnv(native, info_keys=("state", "cost", "is_success", "agent_rewards")))
        return envs if settings.filter == "none" else VecSafeAction(envs, task.filter(settings.filter), **options)


def make_model(settings: Settings, envs: VecEnv) -> BaseAlgorithm:
    if not isinstance(envs.action_space, spaces.Box) and (
        settings.algo not in ON_POLICY or settings.filter_in == "policy"
    ):
        raise RunError(f"{settings.env} has discrete actions. Use --algo ppo or a2c, and --filter-in wrapper.")
    policy: Any = "MultiInputPolicy" if isinstance(envs.observation_space, spaces.Dict) else "MlpPolicy"
    policy, options = SharedPolicy if settings.is_swarm else policy, _hyperparameters(settings, envs.action_space)
    if settings.filter_in == "policy":
        policy = SafePolicy
        options["policy_kwargs"]["filter"] = (
            envs.filter if isinstance(envs, VecSafeAction) else envs.get_attr("filter")[0]
        )
    gamma = 0.99 if settings.is_foreign else math.exp(-settings.dt / DISCOUNT_SECONDS)
    model: BaseAlgorithm = algorithm(settings)(policy, envs, gamma=gamma, seed=settings.seed, device="cpu", **options)
    return model


def _hyperparameters(settings: Settings, actions: gym.Space[Any]) -> dict[str, Any]:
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
        options["action_noise"] = NormalActionNoise(np.zeros(actions.shape or ()), np.full(actions.shape or (), 0.3))
    return options
