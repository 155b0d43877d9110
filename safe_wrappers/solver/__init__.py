"""The nearest action that meets a set of linear rows, as a differentiable layer."""

from .layer import project
from .options import DYS, SparseRows
from .result import Projection

__all__ = ["DYS", "Projection", "SparseRows", "project"]
