"""How far a disturbed system can stray from its plan, and the set that it can then be held in for ever.

This is tube MPC's argument (Chisci, Rossiter and Zappa, 2001). A linear feedback on the error is added to the planned
action, and the plan leaves it as much of each input's range as it can ever use, so it never saturates. With Φ the
linear closed loop, the error after t steps is at most Σ|Φˢ|·w, where w bounds what one step adds: the push, and the
remainder between the model and the linear one, which interval arithmetic bounds over the tube itself.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..systems import Model
from ..systems.interval import Interval
from ..systems.model import Record, constant, finite_or
from .feedback import Feedback
from .linear import inverse

ITERATIONS = 3
SPARE = 1.15  # by which an estimate is raised before it is checked


@dataclass(frozen=True)
class Tube(Record):
    """At the start of a step. Zeros make a tube that has not yet begun."""

    errors: Tensor  # bounds on those of the tracked entries, then on the feedback's commands
    remainder: Tensor  # the largest so far
    power: Tensor  # Φᵗ − I
    total: Tensor  # the sum of the responses' sizes so far

    @staticmethod
    def shapes(feedback: Feedback | None) -> list[tuple[int, ...]]:
        rows, t = feedback.total.shape if feedback else (0, 0)
        return [(rows,), (t,), (t, t), (rows, t)]

    def grown(self, feedback: Feedback) -> "Tube":
        """One step later."""
        eye, linked = torch.eye(len(self.power)), constant(feedback.total > 0)
        power = torch.where(linked[: len(eye)], self.power + eye, 0.0)
        total = torch.where(linked, self.total + torch.cat([power, constant(feedback.gain) @ power]).abs(), 0.0)
        errors = total @ (constant(feedback.push) + constant(feedback.spread) @ self.remainder)
        return Tube(errors, self.remainder, constant(feedback.closed) @ power - eye, total)

    def total_to_come(self, feedback: Feedback) -> Tensor:
        """At the end of time or, for a feedback that does not last, one horizon later."""
        if feedback.lasts:
            return constant(feedback.total)
        later = constant(feedback.total_in_horizon) @ (self.power + torch.eye(len(self.power))).abs()
        return torch.where(
            constant(feedback.total > 0), torch.minimum(self.total + later, constant(feedback.total)), 0.0
        )


class Tracking:
    """The feedback at work in one step, from the state and action that are planned for its start."""

    def __init__(self, model: Model, feedback: Feedback, x: Tensor, u: Tensor) -> None:
        self._model, self._feedback, self._t = model, feedback, len(feedback.entries)
        self._place, self._rounding = torch.eye(model.n)[:, feedback.entries], constant(feedback.rounding)
        self.matching = torch.eye(model.m)
        """From a command to the change of action that has the effect which the linear model expects of it."""
        if feedback.units is not None:
            inputs, units = torch.eye(model.n + model.m)[:, model.n :], constant(feedback.units)[:, None]
            actual = model.derivative(model.change_at, torch.cat([x, u]), inputs)[feedback.entries] / units
            expected = constant(feedback.slopes[:, self._t :]) / units
            ridge = torch.diag(1e-3 * (expected**2).sum(dim=0) + 1e-100)
            self.matching = finite_or(inverse(actual.T @ actual + ridge) @ (actual.T @ expected + ridge), 0.0)

    def allowed(self, box: Interval, errors: Tensor) -> Interval:
        """The planned actions that leave the feedback its reserve, wherever in the box the system is."""
        return self._model.allowed(box).widened(self._rounding - self.matching.abs() @ errors[self._t :])

    def offsets(self, errors: Tensor, steps: Tensor) -> Tensor:
        """For every state entry. Those that are not tracked neither move nor feed anything, so their pushes add up."""
        pushes = np.array(self._model.disturbance or np.zeros(self._model.n))
        pushes[self._feedback.entries] = 0.0
        return self._place @ errors[: self._t] + steps * constant(pushes)

    def enclose(
        self, box: Interval, u: Tensor, errors: Tensor, least: Tensor, response: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Bound the remainder over a tube that depends on it, by iterating to a bound and then checking that.

        Args:
            box: Contains the plan.
            errors: At the start of a step, before the remainder's own part.
            least: A remainder to start from: one that is known to act besides, or the largest so far.
            response: How the errors at the start of a step grow with what a step adds, if that part is to be added.

        Returns:
            The remainder, the errors at the start of a step and at any time in it, and whether all that is proved.
        """
        model, feedback, t = self._model, self._feedback, self._t
        linear, spread = constant(feedback.slopes), constant(feedback.spread)
        directions = torch.block_diag(self._place, self.matching)

        def errors_with(remainder: Tensor) -> tuple[Tensor, Tensor]:
            start = errors if response is None else errors + response @ (spread @ remainder)
            commands = start[t:] + self._rounding
            drift = spread @ (linear.abs() @ torch.cat([start[:t], commands]) + remainder)
            pushes = torch.tensor(model.disturbance)[feedback.entries] if model.disturbance else 0.0
            return start, torch.cat([start[:t] + drift + pushes, commands])

        def needed(deviation: Tensor, remainder: Tensor) -> Tensor:
            own = deviation @ errors_with(remainder)[1]
            return torch.maximum(least, own) if response is None else least + own

        def settled(deviation: Tensor, remainder: Tensor) -> Tensor:
            for _ in range(ITERATIONS):
                remainder = needed(deviation, remainder)
            return remainder

        slopes = model.derivative(model.change_at, torch.cat([(box.low + box.high) / 2, u]), directions)
        estimate = settled(finite_or(slopes[feedback.entries] - linear, 0.0).abs(), least)
        scope = SPARE**3 * errors_with(estimate)[1] + 1e-9 * torch.cat([box.size[feedback.entries], u.abs()]) + 1e-30
        region = box.beside(Interval(u, u)).widened(directions.abs() @ scope)
        bounds = model.calculus.slopes(model.change_at, region, Interval(directions, directions))[feedback.entries]
        deviation = (bounds + -linear).size
        remainder = settled(deviation, estimate)
        remainder = least + SPARE * (remainder - least) if response is not None else _raised(remainder, least)
        start, during = errors_with(remainder)
        return remainder, start, during, (needed(deviation, remainder) <= remainder).all() & (during <= scope).all()


def _raised(remainder: Tensor, least: Tensor) -> Tensor:
    return torch.where(remainder > least, SPARE * remainder, remainder)


@dataclass(frozen=True, eq=False)
class InvariantSet:
    """A terminal set for any system that a linear feedback can hold: the whole future of a tube about an equilibrium.

    The equilibrium need not be exact, since what is left of its motion counts as a push.
    """

    feedback: Feedback
    horizon: int

    @property
    def lasts(self) -> bool:
        return self.feedback.lasts

    def __call__(
        self, model: Model, x: Tensor, u: Tensor, tube: Tube, steps: Tensor
    ) -> tuple[Interval, Tensor, Tensor]:
        """The equilibrium, how far from it the system can ever be, and whether that is proved."""
        feedback, entries = self.feedback, self.feedback.entries
        centre, matching = torch.cat([x, u]), Tracking(model, feedback, x, u).matching
        directions = torch.block_diag(torch.eye(model.n)[:, entries], matching)
        for _ in range(3):
            centre = centre - directions @ (constant(feedback.newton) @ model.change_at(centre)[entries])
        (z, v), residual = centre.split([model.n, model.m]), model.change_at(centre)[entries].abs()

        tracking, total = Tracking(model, feedback, z, v), tube.total_to_come(feedback)
        first = constant(feedback.peak) @ (x - z)[entries].abs() + total @ constant(feedback.push)
        point = Interval(z, z)
        _, start, during, proved = tracking.enclose(point, v, first, residual + tube.remainder, total)
        radius = tracking.offsets(during, steps + self.horizon)
        within = tracking.allowed(point.widened(radius), start).contains(Interval(v, v)).all()
        return point, radius, proved & within
