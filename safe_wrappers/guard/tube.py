"""How far a disturbed system can stray from its plan, to first order.

With Φ the plan's closed-loop Jacobian, the error after t steps is a sum of t·d terms: one for each step and
each of the d disturbed entries. `spread` sums their squares, as Φ·spread·Φᵀ + diag(bound²) does step by step,
so by Cauchy and Schwarz a margin loses at most √(t·d · ∇h·spread·∇hᵀ).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..systems import Model
from ..systems.model import Record, StateFunction, finite_or
from ..systems.structure import Structure
from .margins import Margins

CALM_STEPS = 5  # for which the tube goes on growing once the plan has all but stopped
COMFORT = 0.3  # share of the tube that proposals must keep clear besides
SQUARINGS = 5


@dataclass(frozen=True)
class Tube(Record):
    steps: Tensor  # disturbances taken in, up to the end of the current step
    calm: Tensor  # steps in a row in which the plan moved less than a disturbance could
    earlier: Tensor  # the spread at the start of the current step
    spread: Tensor

    @staticmethod
    def shapes(structure: Structure) -> list[tuple[int, ...]]:
        return [(), (), *[(len(_tracked(structure)),) * 2] * 2]

    def grown(self, model: Model, structure: Structure, x: Tensor, u: Tensor, feedback: StateFunction) -> "Tube":
        """For the step that starts at x with the action u = feedback(x). Once calm, it stays as it is."""
        tracked = _tracked(structure)
        directions = torch.eye(model.n)[:, tracked]
        drift, push = _step_jacobians(model, x, u, tracked)
        closed = drift + push @ finite_or(model.derivative(feedback, x, directions), 0.0)
        spread = closed @ self.spread @ closed.T + torch.diag(torch.tensor(model.disturbance)[tracked] ** 2)
        growing = self.calm < CALM_STEPS
        return Tube(self.steps + growing, self.calm, self.spread, torch.where(growing, spread, self.spread))

    def width(self, model: Model, structure: Structure, gradients: Tensor, elapsed: Tensor) -> Tensor:
        """How much functions with these gradients can change in the tube, a share of the way through the step."""
        tracked, bounds = _tracked(structure), np.array(model.disturbance)
        slopes, terms = finite_or(gradients, 0.0), int(np.count_nonzero(bounds[tracked]))
        bounds[tracked] = 0.0  # the rest neither move nor feed anything, so their errors just add up

        def after(steps: Tensor, spread: Tensor) -> Tensor:
            squares = (slopes[:, tracked] @ spread * slopes[:, tracked]).sum(dim=1).clamp(min=0)
            return (steps * terms * squares).sqrt() + steps * (slopes.abs() @ torch.tensor(bounds.tolist()))

        return (1 - elapsed) * after(self.steps - 1, self.earlier) + elapsed * after(self.steps, self.spread)

    def tightened(self, model: Model, structure: Structure, margins: Margins, elapsed: Tensor) -> Margins:
        lost = self.width(model, structure, margins.gradients, elapsed)
        return replace(margins, values=margins.values - lost, room=margins.room + COMFORT * lost, lost=lost)

    def noise(self, model: Model, structure: Structure) -> Tensor:
        """For each entry, travel in a step that is too little to tell from a disturbance."""
        spread = torch.eye(model.n)[:, _tracked(structure)] @ self.spread.diagonal().sqrt()
        bounds = torch.tensor(model.disturbance)
        return torch.where(bounds > 0, 0.25 * bounds, 0.05 * spread)


def _tracked(structure: Structure) -> list[int]:
    return np.flatnonzero(structure.relevant & (structure.steered | ~structure.inert)).tolist()


def _step_jacobians(model: Model, x: Tensor, u: Tensor, tracked: list[int]) -> tuple[Tensor, Tensor]:
    """Of the next state, in the state and in the action."""
    motion: Callable[[Tensor, Tensor], Tensor] = model.step or model.velocity
    in_state = model.derivative(lambda state: motion(state, u), x, torch.eye(model.n)[:, tracked])
    in_action = model.derivative(lambda action: motion(x, action), u, torch.eye(model.m))
    drift, push, eye = finite_or(in_state[tracked], 0.0), finite_or(in_action[tracked], 0.0), torch.eye(len(tracked))
    if model.step is not None:
        return drift, push
    time = model.dt / 2**SQUARINGS  # a matrix exponential, by scaling and squaring
    lead = time * (eye + time / 2 * drift)
    drift, push = eye + lead @ drift, lead @ push
    for _ in range(SQUARINGS):
        drift, push = drift @ drift, push + drift @ push
    return drift, push
