"""Safety filters: barrier rows, the projection onto them, and the guard."""

from .base import SafetyFilter
from .methods import DYSFilter, ScaledFilter, make_filter
from .result import FilterResult

__all__ = ["DYSFilter", "FilterResult", "SafetyFilter", "ScaledFilter", "make_filter"]
