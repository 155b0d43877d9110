"""Safety filters: barrier rows, the projection onto them, and the guard."""

from .base import SafetyFilter
from .explanation import Explanation
from .methods import DYSFilter, ScaledFilter, make_filter
from .result import FilterResult

__all__ = ["DYSFilter", "Explanation", "FilterResult", "SafetyFilter", "ScaledFilter", "make_filter"]
