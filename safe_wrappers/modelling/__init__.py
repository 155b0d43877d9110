"""Getting a `System` from an environment that has none, and checking one against its environment."""

from .check import check_system
from .learned import LearnedModel, learn_model
from .simulated import simulated_system

__all__ = ["LearnedModel", "check_system", "learn_model", "simulated_system"]
