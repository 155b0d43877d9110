"""The robots' dynamics, stated here and nowhere else. A body has four entries, starting with x and y."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Robot(Protocol):
    def drift(self, body: Tensor) -> Tensor: ...

    def gain(self, body: Tensor) -> Tensor: ...

    def frame(self, body: Tensor) -> Tensor:
        """The rotation from the world into the frame in which the robot acts and observes."""

    def largest_acceleration(self, start: Tensor, end: Tensor, action: Tensor) -> Tensor:
        """A bound on the acceleration of its position between two states, under a held action."""

    def at_rest(self, heading: float) -> tuple[float, float]:
        """The body's last two entries at the start of an episode."""


@dataclass(frozen=True)
class PointMass:
    """Body (x, y, vx, vy); action (ax, ay) in m/s²."""

    def drift(self, body: Tensor) -> Tensor:
        return torch.cat([body[2:], torch.zeros(2)])

    def gain(self, body: Tensor) -> Tensor:
        return torch.cat([torch.zeros(2, 2), torch.eye(2)])

    def frame(self, body: Tensor) -> Tensor:
        return torch.eye(2)

    def largest_acceleration(self, start: Tensor, end: Tensor, action: Tensor) -> Tensor:
        return (action @ action).sqrt()

    def at_rest(self, heading: float) -> tuple[float, float]:
        return 0.0, 0.0


@dataclass(frozen=True)
class Unicycle:
    """Body (x, y, heading, speed); action (acceleration in m/s², turn rate in rad/s)."""

    def drift(self, body: Tensor) -> Tensor:
        return torch.cat([body[3] * self.frame(body)[0], torch.zeros(2)])

    def gain(self, body: Tensor) -> Tensor:
        return torch.cat([torch.zeros(2, 2), torch.eye(2).flip(0)])

    def frame(self, body: Tensor) -> Tensor:
        cos, sin = body[2].cos(), body[2].sin()
        return torch.stack([torch.stack([cos, sin]), torch.stack([-sin, cos])])

    def largest_acceleration(self, start: Tensor, end: Tensor, action: Tensor) -> Tensor:
        return torch.hypot(action[0], action[1] * torch.maximum(start[3].abs(), end[3].abs()))

    def at_rest(self, heading: float) -> tuple[float, float]:
        return heading, 0.0
