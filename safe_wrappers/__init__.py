"""Safety filters for reinforcement learning, from control barrier functions."""

import gymnasium as _gym

from . import vector
from .filters import DYSFilter, Explanation, FilterResult, SafetyFilter, ScaledFilter
from .modelling import LearnedModel, check_system, learn_model, simulated_system
from .solver import DYS, Projection, SparseRows, project
from .status import ModelMismatchWarning, SlowModelWarning, StaleModelError, Status, UnsafeStateWarning
from .systems import MultiAgentSystem, System, reported_system
from .wrappers import ObserveState, SafeAction

__all__ = [
    "DYS",
    "DYSFilter",
    "Explanation",
    "FilterResult",
    "LearnedModel",
    "ModelMismatchWarning",
    "MultiAgentSystem",
    "ObserveState",
    "Projection",
    "SafeAction",
    "SafetyFilter",
    "ScaledFilter",
    "SlowModelWarning",
    "SparseRows",
    "StaleModelError",
    "Status",
    "System",
    "UnsafeStateWarning",
    "check_system",
    "learn_model",
    "project",
    "reported_system",
    "simulated_system",
    "vector",
]

for _name, _single, _vector, _steps in (
    ("PointMass", "PointMassEnv", "PointMassVectorEnv", 200),
    ("Unicycle", "UnicycleEnv", "UnicycleVectorEnv", 200),
    ("MultiAgent", "MultiAgentEnv", "MultiAgentVectorEnv", 2000),
    ("Quadrotor", "quadrotor_env", "quadrotor_vector_env", 2000),
):
    _gym.register(
        f"SafeWrappers/{_name}-v0",
        entry_point=f"safe_envs:{_single}",
        vector_entry_point=f"safe_envs:{_vector}",
        max_episode_steps=_steps,
    )
