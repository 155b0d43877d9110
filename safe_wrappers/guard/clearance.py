"""Bounding the margins over a substep of a path.

Most margins are clear at once, because their interval over a box round the substep is positive. For the others, the
lines that leave the two end values at the extreme slopes of ḣ meet below the margin, and that bound is tried too.
Where neither is enough, the substep is halved. Neither asks anything of the margin but its graph.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._runtime.interval import Interval
from ..systems import Model
from ..systems.integrator import SMALLEST_SUBSTEP
from ..systems.model import finite_or
from .path import Arc

UNLESS_CROSSED = -1.0
"""In place of a least_clearance: zero, or none at all for a margin that is negative where the plan starts."""
COMFORT = 0.3  # share of a tube that proposals keep clear besides
SAMPLES = 16  # in each substep, where there is no graph
SMALLEST_SAMPLED_SUBSTEP = 2.0**-4


@dataclass(frozen=True)
class Margins:
    """Each branch's least value within a tube, and how much more of it the tolerance that proposals keep could take."""

    values: Tensor
    tolerance: Tensor

    @staticmethod
    def over(model: Model, box: Interval, tolerance: Tensor, tube: Tensor | None = None) -> "Margins":
        def least(box: Interval) -> Tensor:
            return model.branches(box.low) if box.low is box.high else model.calculus.bounds(model.branches, box).low

        values = least(box if tube is None else box.widened(tube))
        lost = values - least(box.widened(tolerance if tube is None else tolerance + (1 + COMFORT) * tube))
        return Margins(values, finite_or(lost, 2 * values.abs()).clamp(min=0) + 1e-100)

    @property
    def clearance(self) -> Tensor:
        """In units of the tolerance, up to 1."""
        return (self.values / self.tolerance).clamp(max=1)


@dataclass(frozen=True)
class Judgement:
    """Attributes:
    clearance: The lesser of each branch's at the two ends.
    least_clearance: The one given, with `UNLESS_CROSSED` settled.
    halve: Whether half the substep may show what the whole did not.
    failed: Whether the plan is over.
    broken, unproved: The branches that lose their clearance at an end, and those that may do so in between.
    start, end: The branches' values, which cost more than the rest.
    """

    clearance: Tensor
    least_clearance: Tensor
    halve: Tensor
    failed: Tensor
    broken: Tensor
    unproved: Tensor
    start: Tensor
    end: Tensor


def judge(
    model: Model,
    arc: Arc,
    tolerance: Tensor,
    least_clearance: Tensor,
    cushion: Tensor | float,
    tubes: tuple[Tensor, ...] = (),
) -> Judgement:
    """Whether every branch keeps its least clearance along an arc.

    Args:
        tolerance: How far rounding could move each state entry.
        least_clearance: The least clearance allowed.
        cushion: A clearance that the substep must keep as well, or at least not wear down further.
        tubes: How far disturbances could, at the two ends.
    """
    ends = zip((arc.start, arc.end), tubes or (None, None), strict=True)
    start, end = (Margins.over(model, Interval(x, x), tolerance, tube) for x, tube in ends)
    if model.calculus.proves:
        roomy = arc.box.widened(tolerance + (1 + COMFORT) * torch.maximum(*tubes) if tubes else tolerance)
        unclear = ~(model.calculus.bounds(model.branches, roomy).low > 0)
        lowest = _bounded(model, arc, start.values, end.values, tubes)
    else:
        unclear, lowest = torch.tensor(True), _sampled(model, arc, start.values, end.values)

    crossed = (least_clearance == UNLESS_CROSSED) & ~(start.values >= 0)
    least, clearance = (
        torch.where(least_clearance == UNLESS_CROSSED, 0.0, least_clearance),
        torch.minimum(start.clearance, end.clearance),
    )
    ignored = crossed | (least_clearance == -torch.inf)
    holds = ignored | ((clearance >= least) & (end.clearance >= start.clearance.clamp(max=cushion)))
    # Half the least clearance, so that a margin that runs along its least clearance is not subdivided for ever.
    proved = ignored | (lowest >= least / 2 * torch.minimum(start.tolerance, end.tolerance)).any(dim=0)
    measured, *flags = model.calculus.when(unclear, torch.stack([clearance, crossed, ~holds, ~proved]))
    crossed, broken, unproved = flags[0] > 0, flags[1].any(), flags[2].any()

    halve = ~broken & unproved & (arc.duration > SMALLEST_SUBSTEP * model.dt)
    failed = arc.usable & ~halve & (broken | unproved | ~arc.enclosed)
    least_clearance = torch.where(
        crossed, -torch.inf, torch.where(least_clearance == UNLESS_CROSSED, 0.0, least_clearance)
    )
    return Judgement(
        torch.where(unclear, measured, 1.0),
        least_clearance,
        halve,
        failed,
        flags[1] > 0,
        flags[2] > 0,
        start.values,
        end.values,
    )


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
    dip = torch.where(arc.duration > SMALLEST_SAMPLED_SUBSTEP * model.dt, changes.diff(dim=0).abs().amax(dim=0), 0.0)
    return (values.amin(dim=0) - dip - torch.maximum(values[0] - start, values[-1] - end))[None]
