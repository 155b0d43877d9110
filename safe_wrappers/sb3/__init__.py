"""Safety filters for Stable-Baselines3."""

from .callback import SafetyLogger
from .demonstrations import Demonstrations
from .direct import BehaviourCloning, RolloutTraining
from .native import NativeVecEnv
from .policy import SafePolicy
from .shared import SharedPolicy
from .swarm import SwarmPPO
from .vec_env import VecSafeAction

__all__ = [
    "BehaviourCloning",
    "Demonstrations",
    "NativeVecEnv",
    "RolloutTraining",
    "SafePolicy",
    "SafetyLogger",
    "SharedPolicy",
    "SwarmPPO",
    "VecSafeAction",
]
