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

from .. import vector
from ..filters import DYSFilter
from ..sb3 import (
    BehaviourCloning,
    Demonstrations,
    NativeVecEnv,
    RolloutTraining,
    SafePolicy,
    SharedPolicy,
    SwarmPPO,
    VecSafeAction,
)
from ..sb3.vec_env import VecObserveState
from .settings import DIRECT, ON_POLICY, RunError, Settings
from .task import Task, as_run_error

DISCOUNT_SECONDS = 5.0
DEMONSTRATED = 100_000  # steps of single agents


def algorithm(settings: Settings) -> Any:
    ppo = SwarmPPO if settings.is_swarm else PPO
    return {"ppo": ppo, "a2c": A2C, "sac": SAC, "td3": TD3, "bc": BehaviourCloning, "rollout": RolloutTraining}[
        settings.algo
    ]


def make_envs(task: Task) -> VecEnv:
    settings = task.settings
    options: dict[str, Any] = {"observe_state": settings.holds_filter, "penalty": settings.penalty}
    if settings.is_foreign:
        return VecMonitor(DummyVecEnv([lambda: task.env(settings.filter, **options)] * settings.num_envs))
    with as_run_error():
        envs = VecMonitor(NativeVecEnv(_native(settings), info_keys=("state", "cost", "is_success", "agent_rewards")))
        if settings.filter_in == "loss":
            return VecObserveState(envs)
        return envs if settings.filter == "none" else VecSafeAction(envs, task.filter(settings.filter), **options)


def make_model(task: Task, envs: VecEnv) -> BaseAlgorithm:
    settings = task.settings
    if not isinstance(envs.action_space, spaces.Box) and (settings.algo not in ON_POLICY or settings.holds_filter):
        raise RunError(f"{settings.env} has discrete actions. Use --algo ppo or a2c, and --filter-in wrapper.")
    policy: Any = "MultiInputPolicy" if isinstance(envs.observation_space, spaces.Dict) else "MlpPolicy"
    policy = SharedPolicy if settings.is_swarm or settings.algo in DIRECT else policy
    options = _hyperparameters(settings, envs.action_space)
    if settings.holds_filter:
        policy, uses = SafePolicy, {"barrier_weight": settings.barrier_loss, "project": settings.filter_in == "policy"}
        options["policy_kwargs"] |= {"filter": task.filter(settings.filter), **uses}
    with as_run_error():
        if settings.algo == "bc":
            options["demonstrations"] = demonstrations(task)
        else:
            options["gamma"] = 0.99 if settings.is_foreign else math.exp(-settings.dt / DISCOUNT_SECONDS)
        model: BaseAlgorithm = algorithm(settings)(policy, envs, seed=settings.seed, device="cpu", **options)
    return model


def demonstrations(task: Task) -> Demonstrations:
    """From the run's file, or else from the task's own controller behind the default filter, with some noise."""
    settings, random = task.settings, np.random.default_rng(task.settings.seed)
    if settings.demonstrations:
        return Demonstrations.load(settings.demonstrations)
    native = _native(settings)
    envs, steps = vector.SafeAction(native, DYSFilter(task.system)), []
    obs, info = envs.reset(seed=settings.seed)
    for _ in range(math.ceil(DEMONSTRATED / (settings.num_envs * settings.num_agents))):
        steps.append((obs, actions := envs.actions(native.demonstrate()), info["state"]))
        obs, _, _, _, info = envs.step(actions + 0.2 * random.normal(size=actions.shape))  # so that it shows recoveries
    return Demonstrations(*map(np.concatenate, zip(*steps, strict=True)))


def _native(settings: Settings) -> Any:
    return gym.make_vec(settings.env_id, settings.num_envs, autoreset_mode="SameStep", **settings.env_arguments)


def _hyperparameters(settings: Settings, actions: gym.Space[Any]) -> dict[str, Any]:
    if settings.algo == "ppo":
        samples = 20_480 // settings.num_agents if settings.is_swarm else 4096
        n_steps = max(samples // settings.num_envs // 8, 2) * 8
        return {
            "n_steps": n_steps,
            "batch_size": n_steps * settings.num_envs // 8,
            "n_epochs": 4 if settings.is_swarm else 8,
            "learning_rate": LinearSchedule(1e-3, 5e-5, 1.0),
            "policy_kwargs": {"log_std_init": -0.5},
        }
    if settings.algo in DIRECT:
        size = {"batch_size": math.ceil(256 / settings.num_agents)} if settings.algo == "bc" else {}
        return {
            "learning_rate": LinearSchedule(3e-3 if settings.algo == "bc" else 6e-3, 1e-4, 1.0),
            "policy_kwargs": {},
            **size,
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
