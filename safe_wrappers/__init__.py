"""Safety filters for reinforcement learning, from control barrier functions."""

import gymnasium as _gym

from . import vector
from .filters import DYSFilter, FilterResult, SafetyFilter, ScaledFilter
from .solver import DYS, Projection, SparseRows, project
from .status import SlowModelWarning, Status, UnsafeStateWarning
from .systems import System
from .wrappers import ObserveState, SafeAction

__all__ = [
    "DYS",
    "DYSFilter",
    "FilterResult",
    "ObserveState",
    "Projection",
    "SafeAction",
    "SafetyFilter",
    "ScaledFilter",
    "SlowModelWarning",
    "SparseRows",
    "Status",
    "System",
    "UnsafeStateWarning",
    "project",
    "vector",
]

for _name in ("PointMass", "Unicycle"):
    _gym.register(
        f"SafeWrappers/{_name}-v0",
        entry_point=f"safe_envs:{_name}Env",
        vector_entry_point=f"safe_envs:{_name}VectorEnv",
        max_episode_steps=200,
    )
