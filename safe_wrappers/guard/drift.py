"""Whether a plan that has found no terminal set is still in doubt, so that its horizon has yet to begin.

Nothing here can make a plan safe. It withholds the certificate for the horizon from one that would fail later, since a
policy could otherwise be led, a horizon at a time, to where nothing can save it.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._runtime.interval import Interval
from .._runtime.records import Layout, Record
from ..systems import Model
from ..systems.model import finite_or
from ..systems.structure import Structure

FAR = 1e30


@dataclass(frozen=True)
class Drift(Record):
    """Of the entries through which actions reach a margin, under the backup. Zeros make one that has not yet begun."""

    calmest: Tensor  # one over their least squared travel in a step
    watched: Tensor  # steps since the outcome was last in doubt
    low: Tensor  # the ground that they have covered since then
    high: Tensor

    @staticmethod
    def layout(structure: Structure) -> Layout["Drift"]:
        return Layout.of(Drift, low=(count := int(structure.at_stake.sum())), high=count)

    def after(
        self,
        model: Model,
        structure: Structure,
        x: Tensor,
        travel: Tensor,
        counted: Tensor,
        early: Tensor,
    ) -> tuple["Drift", Tensor, Tensor]:
        """One step later; whether the plan is slowing down; and whether it is losing ground.

        Args:
            travel: In that step; zeros if none of it is more than rounding.
            counted: The margins' branches on which ground can be lost.
            early: Whether slowing down is still a reason to wait.
        """
        entries = np.flatnonzero(structure.at_stake).tolist()
        place, own = x[entries], travel[entries]
        calm = 1 / (own @ own + 1e-300)
        slowing = (calm > self.calmest * (1 + 1e-9)) & own.any() & early

        covered = Interval(place, place).where(calm > self.calmest, Interval(self.low, self.high))
        advances = ~covered.widened(own.abs() / 2).contains(Interval(place, place))
        covered = Interval.spanning(covered.low, covered.high, place).where(advances, covered)
        if not model.backup and not model.choices:  # those may circle or chatter, but this one is meant to stop
            advances = own != 0
        heading = torch.eye(model.n)[:, entries] @ torch.where(advances, own, 0.0)
        losing = (
            model.calculus.when(~slowing & advances.any() & counted.any(), (_ahead(model, x, heading) & counted).any())
            > 0
        )

        watched = torch.where(slowing | losing, 0.0, self.watched + 1)
        return Drift(torch.maximum(self.calmest, calm), watched, covered.low, covered.high), slowing, losing


def _ahead(model: Model, x: Tensor, heading: Tensor) -> Tensor:
    """The branches that may turn negative somewhere that way, however flat they are here."""
    if not model.calculus.proves:
        return finite_or(model.derivative(model.branches, x, heading[:, None])[:, 0], -math.inf) < 0
    return ~(model.calculus.bounds(model.branches, Interval.spanning(x, x + FAR * heading.sign())).low >= 0)
