"""From torch code to machine code: trace into a CasADi scalar graph, differentiate there, emit with LLVM."""

from .backend import FUNCTIONS, CompiledBackend
from .lanes import LANES
from .plain import compiled, traced
from .symbolic import Untraceable

__all__ = ["FUNCTIONS", "LANES", "CompiledBackend", "Untraceable", "compiled", "traced"]
