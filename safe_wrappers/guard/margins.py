"""How much room the margins keep for rounding, and how far they can dip between two samples."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..systems import Model
from ..systems.model import finite_or
from ..systems.structure import Structure

ROUNDING = 1e-6
"""Relative error allowed in each state entry: some tens of float32 roundings."""


def magnitudes(model: Model, structure: Structure, x: Tensor) -> Tensor:
    """For each state entry, the size of the numbers whose rounding ends up in it within a few steps."""
    action = torch.maximum(model.low(x).abs(), model.high(x).abs()).clamp(max=10.0)
    coupling = model.dt * finite_or(model.jacobian(lambda state: model.velocity(state, action), x), 0.0).abs()
    decay = coupling.diagonal()
    coupling = (coupling - torch.diag(decay)) / (1 + decay[:, None])
    inflow = direct = model.dt * (model.f(x).abs() + model.g(x).abs() @ action)
    for _ in range(max(structure.degrees)):
        inflow = direct + coupling @ (x.abs() + inflow)
    return x.abs() + 8 * inflow + 1e-9


@dataclass(frozen=True)
class Margins:
    """The margins at one state, their gradients, and the room that rounding could take from each."""

    values: Tensor
    gradients: Tensor
    room: Tensor
    lost: Tensor | float = 0.0  # what has been taken off the values for disturbances

    @staticmethod
    def at(model: Model, x: Tensor, magnitudes: Tensor) -> "Margins":
        gradients = model.jacobian(model.h0, x)
        room = finite_or(gradients.abs() @ (ROUNDING * (x.abs() + magnitudes)), 0.0) + 1e-100
        return Margins(model.h0(x), gradients, room)

    @property
    def clearance(self) -> Tensor:
        return self.values / self.room

    def rates(self, velocity: Tensor) -> Tensor:
        return finite_or(self.gradients @ velocity, 0.0)


def lowest_between(start: Tensor, start_change: Tensor, end: Tensor, end_change: Tensor) -> Tensor:
    """A bound on a margin inside a piece, from its end values and its end rates times the piece's length.

    A convex or cubic margin stays above its ends and the midpoints of its two tangents. Those midpoints
    coincide for a parabola, so their distance measures higher-order wiggles, and is taken off as well.
    """
    early, late = start + start_change / 2, end - end_change / 2
    # Fritsch and Carlson's test for a monotone cubic, without which nothing could lift off a boundary.
    rise = 3 * (end - start)
    rises = (torch.minimum(start_change, end_change) >= 0) & (torch.maximum(start_change, end_change) <= rise)
    return torch.where(rises, start, torch.minimum(early, late) - (early - late).abs())


def may_hide_an_obstacle(start: Margins, end: Margins, travel: Tensor, reads: Tensor) -> Tensor:
    """For each margin, whether something may lie inside a piece that its rates at the ends do not show.

    An obstacle in a `min`, behind another that is nearer at both ends, is within reach of the margin's
    steepest slope. A bump that is almost flat at both ends still turns the gradient round.
    """
    steepest = torch.maximum((start.gradients**2).sum(dim=1), (end.gradients**2).sum(dim=1))
    in_reach = (start.values + end.values) ** 2 < steepest * (reads @ travel**2)
    passed_over = ((start.gradients * end.gradients).sum(dim=1) < 0) & (start.rates(travel) < 0)
    return in_reach | passed_over
