"""How far a disturbed system can stray from its plan, and the set that it can then be held in for ever.

This is tube MPC's argument (Chisci, Rossiter and Zappa, 2001). A linear feedback on the error is added to the planned
action, and the plan leaves it as much of each input's range as it can ever use, so it never saturates. With Φ the
linear closed loop, the error after t steps is at most Σ|Φˢ|·w, where w bounds what one step adds: the push, and the
remainder between the model and the linear one, which interval arithmetic bounds over the tube itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..systems import Model
from ..systems.interval import Interval
from ..systems.model import Record, constant, finite_or
from .feedback import Feedback, slopes
from .linear import inverse

ITERATIONS = 3
SPARE = 1.1  # by which an estimate of the remainder is raised before it is checked
SCOPE = 1.6  # and likewise of the tube over which it is bounded


@dataclass(frozen=True)
class Tube(Record):
    """At the start of a step. Zeros make a tube that has not yet begun."""

    errors: Tensor  # bounds on those of the tracked entries, then on the feedback's commands
    remainder: Tensor  # the largest so far
    power: Tensor  # Φᵗ − I
    total: Tensor  # the sum of the responses' sizes so far
    matching: Tensor  # see `matching_at`; empty where inputs always have the same effect

    @staticmethod
    def shapes(feedback: Feedback | None) -> list[tuple[int, ...]]:
        rows, t = feedback.total.shape if feedback else (0, 0)
        return [(rows,), (t,), (t, t), (rows, t), (0 if not feedback or feedback.units is None else rows - t,) * 2]

    def grown(self, feedback: Feedback) -> "Tube":
        """One step later."""
        eye, linked = torch.eye(len(self.power)), constant(feedback.total > 0)
        power = torch.where(linked[: len(eye)], self.power + eye, 0.0)
        total = torch.where(linked, self.total + torch.cat([power, constant(feedback.gain) @ power]).abs(), 0.0)
        errors = total @ (constant(feedback.push) + constant(feedback.spread) @ self.remainder)
        return self.changed(errors=errors, power=constant(feedback.closed) @ power - eye, total=total)

    def total_to_come(self, feedback: Feedback) -> Tensor:
        """At the end of time or, for a feedback that does not last, one horizon later."""
        if feedback.lasts:
            return constant(feedback.total)
        later = constant(feedback.total_in_horizon) @ (self.power + torch.eye(len(self.power))).abs()
        return torch.where(
            constant(feedback.total > 0), torch.minimum(self.total + later, constant(feedback.total)), 0.0
        )


def matching_at(model: Model, feedback: Feedback, x: Tensor, u: Tensor) -> Tensor:
    """From a command to the change of action that has the effect which the linear model expects of it."""
    if feedback.units is None:
        return torch.zeros(0, 0)
    inputs, units = torch.eye(model.n + model.m)[:, model.n :], constant(feedback.units)[:, None]
    actual = model.derivative(model.change_at, torch.cat([x, u]), inputs)[feedback.entries] / units
    expected = constant(feedback.slopes[:, -model.m :]) / units
    ridge = torch.diag(1e-3 * (expected**2).sum(dim=0) + 1e-100)
    return finite_or(inverse(actual.T @ actual + ridge) @ (actual.T @ expected + ridge), 0.0)


class Tracking:
    """The feedback at work in one step."""

    def __init__(self, model: Model, feedback: Feedback, matching: Tensor) -> None:
        self._model, self._feedback, self._t = model, feedback, len(feedback.entries)
        self._place, self._rounding = torch.eye(model.n)[:, feedback.entries], constant(feedback.rounding)
        self._matching = matching if len(matching) else torch.eye(model.m)
        self.directions = torch.block_diag(self._place, self._matching)
        """From errors and commands to changes of the state and the action."""

    def allowed(self, box: Interval, errors: Tensor) -> Interval:
        """The planned actions that leave the feedback its reserve, wherever in the box the system is."""
        return self._model.allowed(box).widened(self._rounding - self._matching.abs() @ errors[self._t :])

    def offsets(self, errors: Tensor, steps: Tensor) -> Tensor:
        """For every state entry. Those that are not tracked neither move nor feed anything, so their pushes add up."""
        pushes = np.array(self._model.disturbance or np.zeros(self._model.n))
        pushes[self._feedback.entries] = 0.0
        return self._place @ errors[: self._t] + steps * constant(pushes)

    def enclose(
        self, box: Interval, u: Tensor, errors: Callable[[Tensor], tuple[Tensor, Tensor]], least: Tensor, known: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Bound the remainder over a tube that depends on it, by iterating to a bound and then checking that.

        Args:
            box: Contains the plan.
            errors: From a remainder to the errors at the start of a step, and at its end.
            least: The largest remainder so far.
            known: A part of it that does not come from the errors.

        Returns:
            The remainder, the `_slack` that it gives, and whether they are proved.
        """
        model, entries, directions = self._model, self._feedback.entries, self.directions
        linear, planned = constant(self._feedback.slopes), box.beside(Interval(u, u))

        def during(remainder: Tensor) -> Tensor:
            start, end = errors(remainder)
            states = torch.maximum(start, end)[: self._t] + self._slack(start, end, remainder)
            return torch.cat([states, start[self._t :] + self._rounding])

        def settled(deviation: Tensor, remainder: Tensor) -> Tensor:
            for _ in range(ITERATIONS):
                remainder = torch.maximum(least, known + SPARE * deviation @ during(remainder))
            return remainder

        middle = model.derivative(model.change_at, planned.middle, directions)[entries]
        estimate = settled(finite_or(middle - linear, 0.0).abs(), torch.maximum(least, known))
        scope = SCOPE * during(estimate) + 1e-9 * torch.cat([box.size[entries], u.abs()]) + 1e-30
        deviation = (self._slopes(planned.widened(directions.abs() @ scope), middle) + -linear).size
        remainder = settled(deviation, estimate)
        widths = during(remainder)
        proved = (known + deviation @ widths <= remainder).all() & (widths <= scope).all()
        return remainder, self._slack(*errors(remainder), remainder), proved

    def _slack(self, start: Tensor, end: Tensor, remainder: Tensor) -> Tensor:
        """How far the errors can exceed the line between their bounds at the two ends of a step."""
        feedback, t, dt = self._feedback, self._t, self._model.dt
        sizes, spread = constant(feedback.slopes).abs(), constant(feedback.spread)
        rates = sizes @ torch.cat([start[:t], start[t:] + self._rounding])
        bow = dt**2 / 8 * sizes[:, :t] @ (rates + spread @ (sizes[:, :t] @ rates))
        # A stiff entry bows sharply, but cannot move further than its first rate would take it.
        furthest = spread @ rates + constant(feedback.push) + (start - end)[:t].relu()
        return torch.minimum(bow, furthest) + spread @ remainder

    def _slopes(self, region: Interval, middle: Tensor) -> Interval:
        """Of the model, over a region. Where its terms cancel, the mean-value form is far tighter than the natural."""
        model, entries, directions = self._model, self._feedback.entries, self.directions
        natural = model.calculus.slopes(model.change_at, region, Interval(directions, directions))[entries]
        if not self._feedback.is_small:
            return natural
        varied = [*entries, *range(model.n, model.n + model.m)]
        axes = torch.diag(region.width / 2)[:, varied]
        changes = model.calculus.slopes(partial(slopes, model, entries=entries), region, Interval(axes, axes))
        radius = changes.size.sum(dim=1).reshape(natural.low.shape) @ directions[varied].abs()
        centred = Interval.around(middle, radius)
        return centred.where((centred.width < natural.width) & (natural.width < torch.inf), natural)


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
        centre, tracking = torch.cat([x, u]), Tracking(model, feedback, matching_at(model, feedback, x, u))
        for _ in range(3):
            centre = centre - tracking.directions @ (constant(feedback.newton) @ model.change_at(centre)[entries])
        (z, v), residual = centre.split([model.n, model.m]), model.change_at(centre)[entries].abs()

        total = tube.total_to_come(feedback)
        first = constant(feedback.peak) @ (x - z)[entries].abs() + total @ constant(feedback.push)

        def errors(remainder: Tensor) -> tuple[Tensor, Tensor]:
            return (first + total @ (constant(feedback.spread) @ remainder),) * 2

        point = Interval(z, z)
        remainder, slack, proved = tracking.enclose(point, v, errors, tube.remainder, residual)
        radius = tracking.offsets(errors(remainder)[0][: len(slack)] + slack, steps + self.horizon)
        within = tracking.allowed(point.widened(radius), errors(remainder)[0]).contains(Interval(v, v)).all()
        return point, radius, proved & within
