"""The nearest action that meets a set of linear rows, as a differentiable layer."""

from .layer import Projection, project

__all__ = ["Projection", "project"]
