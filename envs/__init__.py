"""Goal reaching among obstacles and other robots. Importing `safe_wrappers` registers these as `SafeWrappers/*`."""

from .single import PointMassEnv, UnicycleEnv
from .swarm import MultiAgentEnv, MultiAgentVectorEnv, quadrotor_env, quadrotor_vector_env
from .vector import PointMassVectorEnv, UnicycleVectorEnv

__all__ = [
    "MultiAgentEnv",
    "MultiAgentVectorEnv",
    "PointMassEnv",
    "PointMassVectorEnv",
    "UnicycleEnv",
    "UnicycleVectorEnv",
    "quadrotor_env",
    "quadrotor_vector_env",
]
