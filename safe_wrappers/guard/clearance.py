"""Bounding the margins over a piece of a path.

Most margins are clear at once, because their interval over a box round the piece is positive. For the others, the
lines that leave the two end values at the extreme slopes of ḣ meet below the margin, and that bound is tried too.
Where neither is enough, the piece is halved. Neither asks anything of the margin but its graph.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..systems import Model
from ..systems.integrator import SMALLEST_PIECE
from ..systems.interval import Interval
from ..systems.model import finite_or
from .kernels import UNLESS_CROSSED
from .path import Arc

COMFORT = 0.3  # share of a tube that proposals keep clear besides
SAMPLES = 16  # in each piece, where there is no graph
SMALLEST_SAMPLED_PIECE = 2.0**-4


@dataclass(frozen=True)
class Margins:
    """Each branch's least value within a tube, and how much more of it the room that proposals keep could take."""

    values: Tensor
    room: Tensor

    @staticmethod
    def over(model: Model, box: Interval, room: Tensor, tube: Tensor | None = None) -> "Margins":
        def least(box: Interval) -> Tensor:
            return model.branches(box.low) if box.low is box.high else model.calculus.bounds(model.branches, box).low

        values = least(box if tube is None else box.widened(tube))
        lost = values - least(box.widened(room if tube is None else room + (1 + COMFORT) * tube))
        return Margins(values, finite_or(lost, 2 * values.abs()).clamp(min=0) + 1e-100)

    @property
    def clearance(self) -> Tensor:
        """In units of the room, up to 1."""
        return (self.values / self.room).clamp(max=1)


@dataclass(frozen=True)
class Judgement:
    """Attributes:
    clearance: The lesser of each branch's at the two ends.
    floor: The one given, with `UNLESS_CROSSED` settled.
    halve: Whether half the piece may show what the whole did not.
    failed: Whether the plan is over.
    start, end: The branches' values, which cost more than the rest.
    """

    clearance: Tensor
    floor: Tensor
    halve: Tensor
    failed: Tensor
    start: Tensor
    end: Tensor


def judge(
    model: Model, arc: Arc, room: Tensor, floor: Tensor, cushion: Tensor | float, tubes: tuple[Tensor, ...] = ()
) -> Judgement:
    """Whether every branch keeps its floor along an arc.

    Args:
        room: How far rounding could move each state entry.
        floor: The least clearance allowed.
        cushion: A clearance that the piece must keep as well, or at least not wear down further.
        tubes: How far disturbances could, at the two ends.
    """
    ends = zip((arc.start, arc.end), tubes or (None, None), strict=True)
    start, end = (Margins.over(model, Interval(x, x), room, tube) for x, tube in ends)
    if model.calculus.proves:
        roomy = arc.box.widened(room + (1 + COMFORT) * torch.maximum(*tubes) if tubes else room)
        unclear = ~(model.calculus.bounds(model.branches, roomy).low > 0)
        lowest = _bounded(model, arc, start.values, end.values, tubes)
    else:
        unclear, lowest = torch.tensor(True), _sampled(model, arc, start.values, end.values)

    crossed = (floor == UNLESS_CROSSED) & ~(start.values >= 0)
    least, clearance = torch.where(floor == UNLESS_CROSSED, 0.0, floor), torch.minimum(start.clearance, end.clearance)
    ignored = crossed | (floor == -torch.inf)
    holds = ignored | ((clearance >= least) & (end.clearance >= start.clearance.clamp(max=cushion)))
    # Half the floor, so that a margin that runs along its floor is not subdivided for ever.
    proved = ignored | (lowest >= least / 2 * torch.minimum(start.room, end.room)).any(dim=0)
    measured, *flags = model.calculus.when(unclear, torch.stack([clearance, crossed, ~holds, ~proved]))
    crossed, broken, unproved = flags[0] > 0, flags[1].any(), flags[2].any()

    halve = ~broken & unproved & (arc.duration > SMALLEST_PIECE * model.dt)
    failed = arc.usable & ~halve & (broken | unproved | ~arc.enclosed)
    floor = torch.where(crossed, -torch.inf, torch.where(floor == UNLESS_CROSSED, 0.0, floor))
    return Judgement(torch.where(unclear, measured, 1.0), floor, halve, failed, start.values, end.values)


def _bounded(model: Model, arc: Arc, start: Tensor, end: Tensor, tubes: tuple[Tensor, ...]) -> Tensor:
    """Two lower bounds on each branch. Within a tube they hold along every line that keeps its place in the tube."""
    box, velocities = arc.box, arc.velocities
    if tubes:
        box = box.widened(torch.maximum(*tubes))
        velocities = velocities.widened((tubes[1] - tubes[0]).abs() / arc.duration)
    rates = model.calculus.slopes(model.branches, box, velocities[:, None])[:, 0]
    fall, rise = arc.duration * (-rates.low).clamp(min=0), arc.duration * rates.high.clamp(min=0)
    meeting = ((start - end + rise) / (fall + rise)).clamp(0, 1)
    lines = torch.where(fall == 0, start, torch.where(rise == 0, end, start - meeting * fall))
    return torch.stack([model.calculus.bounds(model.branches, box).low, lines])


def _sampled(model: Model, arc: Arc, start: Tensor, end: Tensor) -> Tensor:
    """With no graph: the least of some samples, less the sharpest bend among them while halving may help."""
    values = torch.stack([model.branches(arc.point(i / SAMPLES)) for i in range(SAMPLES + 1)])
    changes = values.diff(dim=0)
    dip = torch.where(arc.duration > SMALLEST_SAMPLED_PIECE * model.dt, changes.diff(dim=0).abs().amax(dim=0), 0.0)
    return (values.amin(dim=0) - dip - torch.maximum(values[0] - start, values[-1] - end))[None]
