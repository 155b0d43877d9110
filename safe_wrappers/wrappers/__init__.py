"""A filter between a policy and a Gymnasium environment."""

from .single import ObserveState, SafeAction

__all__ = ["ObserveState", "SafeAction"]
