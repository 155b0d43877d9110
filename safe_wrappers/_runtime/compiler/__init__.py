"""From torch code to machine code: trace into a CasADi scalar graph, differentiate there, emit with LLVM."""

from .simd import LANES
from .standalone import compiled, traced, when
from .symbolic import Untraceable

__all__ = ["LANES", "Untraceable", "compiled", "traced", "when"]
