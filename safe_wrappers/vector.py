"""Wrappers for Gymnasium's vector environments."""

from .wrappers.vector import SafeAction

__all__ = ["SafeAction"]
