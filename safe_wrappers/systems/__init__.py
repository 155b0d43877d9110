"""The user's model: its description, its derivatives and its compilation."""

from .backend import Backend, Routine
from .model import Model
from .system import System

__all__ = ["Backend", "Model", "Routine", "System"]
