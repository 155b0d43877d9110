"""Where a plan may end: the terminal sets that suit a system, and the test that a plan has reached one."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats
from .._runtime.interval import Interval
from ..systems import Backend, Model, System
from ..systems.structure import Structure
from .clearance import Margins
from .feedback import Feedback, LinearModel
from .invariant import invariant_set
from .lqr import find_equilibrium
from .standstill import Standstill
from .tube import Tube


@dataclass(frozen=True, eq=False)
class TerminalSets:
    """Attributes:
    holding: The feedbacks whose invariant sets are tried.
    tracking: The one that keeps a disturbed system near its plan.
    chatters: Whether plans take discrete actions throughout.
    """

    standstill: Standstill | None
    holding: tuple[Feedback, ...]
    tracking: Feedback | None = None
    chatters: bool = False

    @staticmethod
    def of(system: System, structure: Structure) -> "TerminalSets":
        backend = system.backend()
        return backend.once((TerminalSets, structure), lambda: _design(system, backend, structure))

    def reached(
        self, model: Model, x: Tensor, u: Tensor, tolerance: Tensor, tube: Tube, steps: Tensor, resting: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Whether a set is proved; whether it lasts; its clearance; and how far from x it reaches.

        A proof says that some action exists, but it is the backup that will act. So a set counts only once the backup
        does much the same: it has all but stopped, or the set needs no feedback, or chatter will never let it stop.
        """
        found, lasts, box, radius = torch.tensor(False), torch.tensor(False), Interval(x, x), torch.zeros(model.n)
        if self.standstill:
            box, found = self.standstill(model, x, u, tolerance, resting)
            lasts = found
        for feedback in self.holding:
            own = tube if self.tracking else Tube.layout(feedback).zeros()
            centre, width, proved = invariant_set(model, feedback, x, u, own, steps)
            takes = ~found & proved & (resting | (self.chatters or not feedback.gain.any()))
            box, radius = Interval(centre, centre).where(takes, box), torch.where(takes, width, radius)
            found, lasts = found | takes, lasts | (takes & feedback.lasts)
        clearance = Margins.over(model, box, tolerance, radius if self.holding else None).clearance
        return found, lasts, clearance, (box + -x).size + radius


def _design(system: System, backend: Backend, structure: Structure) -> TerminalSets:
    model, horizon = backend.model, system.horizon_steps
    if model.disturbance and np.array(model.disturbance)[structure.relevant].any():
        feedback = LinearModel(backend, structure, _reference(system, structure), horizon).active()
        return TerminalSets(None, (feedback,), feedback)
    if not structure.known or not (structure.relevant & structure.moving).any():
        return TerminalSets(None, (), None, bool(model.choices))
    standstill = Standstill.of(backend, structure)
    if standstill and standstill.idles and not (model.choices and standstill.speeds.any()):
        return TerminalSets(standstill, (), None, bool(model.choices))
    linear = LinearModel(backend, structure, point := _reference(system, structure), horizon)
    feedbacks = [linear.passive(), None if standstill and not model.choices else linear.active()]
    usable = [each for each in feedbacks if each and each.lasts and each.reserve < 1]
    if model.choices:  # the sets are then tried at every step, which is wasted on one that chatter overwhelms
        usable = [each for each in usable if backend.sample(partial(_holds, feedback=each), point[None]).item()]
    return TerminalSets(standstill, tuple(usable), None, bool(model.choices))


def _holds(model: Model, row: Tensor, feedback: Feedback) -> Tensor:
    tube = Tube.layout(feedback).zeros()
    return invariant_set(model, feedback, row[: model.n], row[model.n :], tube, torch.tensor(0.0))[2].double()[None]


def _reference(system: System, structure: Structure) -> Floats:
    """A state and an action to linearise about: an equilibrium, if there is one."""
    backend = system.backend()
    for far in (False, True):
        if (point := find_equilibrium(backend, structure, system.equilibrium, far)) is not None:
            return point
    low, high = np.split(backend.sample(Model.limits, system.example[None])[0], 2)
    with np.errstate(invalid="ignore"):
        return np.concatenate([system.example, np.nan_to_num((low + high) / 2, posinf=0, neginf=0).clip(low, high)])
