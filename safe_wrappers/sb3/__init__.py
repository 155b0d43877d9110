"""Safety filters for Stable-Baselines3."""

from .callback import SafetyLogger
from .native import NativeVecEnv
from .policy import SafePolicy
from .shared import SharedPolicy
from .swarm import SwarmPPO
from .vec_env import VecSafeAction

__all__ = ["NativeVecEnv", "SafePolicy", "SafetyLogger", "SharedPolicy", "SwarmPPO", "VecSafeAction"]
