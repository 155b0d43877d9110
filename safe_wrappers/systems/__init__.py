"""The user's model: its description, its derivatives and its compilation."""

from .backend import Backend, Routine
from .model import Model
from .swarm import AnySystem, MultiAgentSystem
from .system import System, reported_system

__all__ = ["AnySystem", "Backend", "Model", "MultiAgentSystem", "Routine", "System", "reported_system"]
