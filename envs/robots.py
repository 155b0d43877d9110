"""The robots' dynamics, stated here and nowhere else. A body starts with x and y."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

GRAVITY = 9.81
SPIN = 15.0  # rad/s² that a quadrotor gains for each unit of difference between its rotors' actions


class Robot(Protocol):
    size: ClassVar[int]
    """Entries in its body."""

    def drift(self, body: Tensor) -> Tensor: ...

    def gain(self, body: Tensor) -> Tensor: ...

    def frame(self, body: Tensor) -> Tensor:
        """The rotation from the world into the frame in which the robot acts and observes."""

    def largest_acceleration(self, start: Tensor, end: Tensor, action: Tensor) -> Tensor:
        """A bound on the acceleration of its position between two states, under a held action."""

    def at_rest(self, heading: float) -> tuple[float, ...]:
        """The body's entries after x and y, at the start of an episode."""

    def steer(self, bodies: Any, velocities: Any) -> Any:
        """For NumPy batches, the action of a plain controller that tracks a velocity. It may pass the bounds."""


@dataclass(frozen=True)
class PointMass:
    """Body (x, y, vx, vy); action (ax, ay) in m/s²."""

    size: ClassVar[int] = 4

    def drift(self, body: Tensor) -> Tensor:
        return torch.cat([body[2:], torch.zeros(2)])

    def gain(self, body: Tensor) -> Tensor:
        return torch.cat([torch.zeros(2, 2), torch.eye(2)])

    def frame(self, body: Tensor) -> Tensor:
        return torch.eye(2)

    def largest_acceleration(self, start: Tensor, end: Tensor, action: Tensor) -> Tensor:
        return (action @ action).sqrt()

    def at_rest(self, heading: float) -> tuple[float, ...]:
        return 0.0, 0.0

    def steer(self, bodies: Any, velocities: Any) -> Any:
        return 2 * (velocities - bodies[..., 2:4])


@dataclass(frozen=True)
class Unicycle:
    """Body (x, y, heading, speed); action (acceleration in m/s², turn rate in rad/s)."""

    size: ClassVar[int] = 4

    def drift(self, body: Tensor) -> Tensor:
        return torch.cat([body[3] * self.frame(body)[0], torch.zeros(2)])

    def gain(self, body: Tensor) -> Tensor:
        return torch.cat([torch.zeros(2, 2), torch.eye(2).flip(0)])

    def frame(self, body: Tensor) -> Tensor:
        cos, sin = body[2].cos(), body[2].sin()
        return torch.stack([torch.stack([cos, sin]), torch.stack([-sin, cos])])

    def largest_acceleration(self, start: Tensor, end: Tensor, action: Tensor) -> Tensor:
        return torch.hypot(action[0], action[1] * torch.maximum(start[3].abs(), end[3].abs()))

    def at_rest(self, heading: float) -> tuple[float, ...]:
        return heading, 0.0

    def steer(self, bodies: Any, velocities: Any) -> Any:
        wanted = (velocities[..., 0] + 1j * velocities[..., 1]) * np.exp(-1j * bodies[..., 2])
        return 2 * np.stack([wanted.real.clip(min=0) - bodies[..., 3], np.angle(wanted)], axis=-1)


@dataclass(frozen=True)
class Quadrotor:
    """Body (x, y, vx, vy, tilt, tilt rate), with y up; action (left rotor, right rotor).

    A rotor gives no thrust at −1 and the whole weight at +1, so zero hovers.
    """

    size: ClassVar[int] = 6

    def drift(self, body: Tensor) -> Tensor:
        lift = GRAVITY * (self._up(body) - torch.tensor([0.0, 1.0]))
        return torch.cat([body[2:4], lift, body[5:], torch.zeros(1)])

    def gain(self, body: Tensor) -> Tensor:
        lift = GRAVITY / 2 * self._up(body)[:, None].expand(2, 2)
        return torch.cat([torch.zeros(2, 2), lift, torch.tensor([[0.0, 0.0], [-SPIN, SPIN]])])

    def frame(self, body: Tensor) -> Tensor:
        return torch.eye(2)

    def largest_acceleration(self, start: Tensor, end: Tensor, action: Tensor) -> Tensor:
        return GRAVITY * (2 + action.sum() / 2)

    def at_rest(self, heading: float) -> tuple[float, ...]:
        return 0.0, 0.0, 0.0, 0.0

    def steer(self, bodies: Any, velocities: Any) -> Any:
        push, tilt = PointMass().steer(bodies, velocities) + np.array([0, GRAVITY]), bodies[..., 4]
        thrust = (push[..., 1] * np.cos(tilt) - push[..., 0] * np.sin(tilt)) / GRAVITY - 1
        spin = (64 * (np.arctan2(-push[..., 0], push[..., 1]) - tilt) - 14 * bodies[..., 5]) / (2 * SPIN)
        return np.stack([thrust - spin, thrust + spin], axis=-1)

    def _up(self, body: Tensor) -> Tensor:
        return torch.stack([-body[4].sin(), body[4].cos()])
