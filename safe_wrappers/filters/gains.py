"""Gains that are learned, and the ranges that they are kept in."""

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor

Ranges: TypeAlias = dict[str, tuple[float, float]]


def as_gain(value: Any, learnable: bool) -> Any:
    """A tensor that requires a gradient, as it is; otherwise a new parameter, or plain numbers."""
    if value is None or (isinstance(value, Tensor) and value.requires_grad):
        return value
    tensor = torch.as_tensor(value, dtype=torch.float64).clone()
    if learnable:
        return torch.nn.Parameter(tensor)
    return tuple(tensor.tolist()) if tensor.ndim else tensor.item()


def keep_in_range(gains: dict[str, Tensor], ranges: Ranges) -> None:
    """Projected gradient descent: a gain at the end of its range keeps its gradient, and can come back."""
    for name, gain in gains.items():
        least, most = ranges.get(name, (-math.inf, math.inf))
        # With slack for float32, so that a gain that was clamped is not written to again.
        if not all(least - 1e-6 * abs(least) <= value <= most + 1e-6 * abs(most) for value in gain.flatten().tolist()):
            if gain.isnan().any():
                raise ValueError(f"The learned gain {name} is NaN. Lower the learning rate, or check the loss.")
            gain.detach().clamp_(least, most)
