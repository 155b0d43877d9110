"""Safety filters: barrier rows, the projection onto them, and the guard."""

from .base import FilterResult, SafetyFilter
from .methods import DYSFilter, ScaledFilter, make_filter

__all__ = ["DYSFilter", "FilterResult", "SafetyFilter", "ScaledFilter", "make_filter"]
