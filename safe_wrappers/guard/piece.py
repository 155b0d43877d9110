"""Taking one piece of a step under a held action, and judging the margins along it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..systems import Model
from ..systems.integrator import SMALLEST_PIECE, flow
from ..systems.structure import Structure
from .margins import Margins, lowest_between, may_hide_an_obstacle

SMALLEST_SEARCH_PIECE = 2.0**-5  # for obstacles that neither end of a piece can see


@dataclass(frozen=True)
class Attempt:
    """A piece that was tried. A margin's clearance is its value in units of its room for rounding.

    Attributes:
        legs: Changes of state. No entries move further along the path than they do in the longest of these.
        dips: Whether a margin may fall below its floor between the ends.
        hidden: Whether an obstacle may lie between them unseen.
    """

    share: Tensor
    state: Tensor
    error: Tensor
    accurate: Tensor
    legs: Tensor
    start: Margins
    end: Margins
    dips: Tensor
    hidden: Tensor

    @property
    def clearance(self) -> Tensor:
        return torch.minimum(self.start.clearance, self.end.clearance)

    def outcome(self, holds: Tensor) -> tuple[Tensor, Tensor]:
        """Whether to try again with half the piece, and whether it has failed, given that its ends hold or not."""
        retry = (~self.accurate | (holds & (self.dips | self.hidden))) & (self.share > SMALLEST_PIECE)
        return retry, ~retry & (~holds | self.dips)


def attempt(
    model: Model,
    structure: Structure,
    x: Tensor,
    u: Tensor,
    share: Tensor,
    magnitudes: Tensor,
    floor: Tensor,
    tighten: Callable[[Margins, Tensor], Margins] = lambda margins, _: margins,
) -> Attempt:
    """Go a share of one step from x. `floor` is the least clearance allowed.

    `tighten` takes what disturbances may cost off the margins, a share of a step after x.
    """
    start, no = Margins.at(model, x, magnitudes), torch.tensor(False)
    if model.step is not None:
        state = model.step(x, u)
        start, end = tighten(start, 0 * share), tighten(Margins.at(model, state, magnitudes), share)
        return Attempt(share, state, torch.zeros_like(x), ~no, (state - x)[None], start, end, no, no)

    piece = flow(model, x, u, share * model.dt, magnitudes)
    end, travel = Margins.at(model, piece.end, magnitudes), piece.end - x
    first, last = share * model.dt * piece.start_velocity, share * model.dt * piece.end_velocity
    lowest = lowest_between(start.values, start.rates(first), end.values, end.rates(last))
    reads = torch.tensor(structure.reads.astype(float).tolist())
    hidden = may_hide_an_obstacle(start, end, travel, reads).any() & (share > SMALLEST_SEARCH_PIECE)
    start, end = tighten(start, 0 * share), tighten(end, share)
    # Half the floor, so that a margin that runs along its floor is not subdivided for ever.
    dips = ~(lowest - end.lost >= floor / 2 * end.room).all()
    legs = torch.stack([first, 3 * travel - first - last, last])  # the velocity of a cubic lies between these
    return Attempt(share, piece.end, piece.error, piece.accurate, legs, start, end, dips, hidden)
