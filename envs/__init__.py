"""Goal reaching among obstacles. Importing `safe_wrappers` registers these as `SafeWrappers/*`."""

from .single import PointMassEnv, UnicycleEnv
from .vector import PointMassVectorEnv, UnicycleVectorEnv

__all__ = ["PointMassEnv", "PointMassVectorEnv", "UnicycleEnv", "UnicycleVectorEnv"]
