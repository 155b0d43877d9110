"""Boxes, as formulas see them."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Interval:
    """Entry by entry. A bound that is NaN proves nothing."""

    low: Tensor
    high: Tensor

    @staticmethod
    def around(centre: Tensor, radius: Tensor | float = 0.0) -> "Interval":
        return Interval(centre - radius, centre + radius)

    @staticmethod
    def spanning(*points: Tensor) -> "Interval":
        return Interval(torch.stack(points).amin(dim=0), torch.stack(points).amax(dim=0))

    @property
    def size(self) -> Tensor:
        """The largest absolute value."""
        return torch.maximum(-self.low, self.high)

    @property
    def middle(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def width(self) -> Tensor:
        return self.high - self.low

    def __getitem__(self, index: object) -> "Interval":
        return Interval(self.low[index], self.high[index])  # type: ignore[index]

    def __add__(self, shift: Tensor) -> "Interval":
        return Interval(self.low + shift, self.high + shift)

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def widened(self, radius: Tensor) -> "Interval":
        return Interval(self.low - radius, self.high + radius)

    def swept(self, duration: Tensor) -> "Interval":
        """Every change that these rates can make within a duration."""
        return Interval(duration * self.low.clamp(max=0), duration * self.high.clamp(min=0))

    def beside(self, other: "Interval") -> "Interval":
        return Interval(torch.cat([self.low, other.low]), torch.cat([self.high, other.high]))

    def where(self, condition: Tensor, other: "Interval") -> "Interval":
        return Interval(torch.where(condition, self.low, other.low), torch.where(condition, self.high, other.high))

    def contains(self, other: "Interval") -> Tensor:
        return (self.low <= other.low) & (other.high <= self.high)
