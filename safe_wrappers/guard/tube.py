"""How far a disturbed system can stray from its plan.

This is tube MPC's argument (Chisci, Rossiter and Zappa, 2001). A linear feedback on the error is added to the planned
action, and the plan leaves it as much of each input's range as it can ever use, so it never saturates. With Φ the
linear closed loop, pushes w add at most Σ|Φᵏw| to the error, which the worst of them attains. The remainder between the
model and the linear one counts as a further push, and interval arithmetic bounds it over the tube itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._runtime.interval import Interval
from .._runtime.records import Layout, Record
from ..systems import Model
from ..systems.model import constant, finite_or
from .feedback import Feedback, slopes
from .linear import inverse

ITERATIONS = 4
SPARE = 1.1  # by which an estimate of the remainder is raised before it is checked
SCOPE = 2.0  # and likewise of the tube over which it is bounded


@dataclass(frozen=True)
class Tube(Record):
    """At the start of a step; its vectors bound the feedback's outputs. Zeros make a tube that has not yet begun."""

    pushed: Tensor  # the part that is due to pushes
    strayed: Tensor  # and to remainders
    fading: Tensor  # what those remainders will add a step later
    remainder: Tensor  # in this step, so far
    largest: Tensor  # in any earlier step
    aged: Tensor  # how the first step's pushes have changed
    matching: Tensor  # see `matching_at`; empty where inputs always have the same effect

    @staticmethod
    def layout(feedback: Feedback | None) -> Layout["Tube"]:
        if feedback is None:
            return Layout.of(Tube, (0,))
        (m, t), outputs = feedback.gain.shape, len(feedback.outputs)
        matching = (m * feedback.linear.gain_varies,) * 2
        return Layout.of(Tube, (outputs,), remainder=t, largest=t, aged=feedback.pushes.shape, matching=matching)

    @property
    def errors(self) -> Tensor:
        return self.pushed + self.strayed

    def pushes(self, feedback: Feedback) -> Tensor:
        """Those of the first step, as they are now."""
        reached = feedback.response.total(feedback.pushes)[: len(self.aged)] > 0
        return torch.where(constant(reached), self.aged + constant(feedback.pushes), 0.0)

    def grown(self, feedback: Feedback) -> "Tube":
        """One step later."""
        outputs, (height, decay) = constant(feedback.outputs), map(constant, feedback.fading)
        pushes, added = self.pushes(feedback), constant(feedback.linear.spread) @ self.remainder
        largest = torch.maximum(self.largest, self.remainder)
        # The envelope forgets a passing remainder, and the sum is tighter for a steady one.
        steady = constant(feedback.response.total() @ feedback.linear.spread) @ largest
        return self.changed(
            pushed=torch.maximum(self.pushed, constant(feedback.chatter)) + (outputs @ pushes).abs().sum(dim=1),
            strayed=torch.minimum(self.fading + outputs.abs() @ added, steady),
            fading=decay * self.fading + height @ added,
            remainder=0,
            largest=largest,
            aged=constant(feedback.closed) @ pushes - constant(feedback.pushes),
        )


def matching_at(model: Model, feedback: Feedback, x: Tensor, u: Tensor) -> Tensor:
    """From a command to the one that has the effect which the linear model expects of it."""
    if not (linear := feedback.linear).gain_varies:
        return torch.zeros(0, 0)
    inputs, units = (
        torch.eye(model.n + model.m)[:, model.n :] @ constant(linear.mixing),
        constant(linear.units)[:, None],
    )
    actual = model.derivative(model.change_at, torch.cat([x, u]), inputs)[linear.entries] / units
    expected = constant(linear.slopes[:, -model.m :]) / units
    ridge = torch.diag(1e-3 * (expected**2).sum(dim=0) + 1e-100)
    return finite_or(inverse(actual.T @ actual + ridge) @ (actual.T @ expected + ridge), 0.0)


class Tracking:
    """The feedback at work in one step."""

    def __init__(self, model: Model, feedback: Feedback, matching: Tensor) -> None:
        self._model, self._linear, self._t = model, feedback.linear, len(feedback.closed)
        self._place, self._rounding = torch.eye(model.n)[:, self._linear.entries], 2 * constant(feedback.rounding)
        self._axes = torch.block_diag(self._place, constant(self._linear.mixing))
        self._matching = torch.block_diag(torch.eye(self._t), matching if len(matching) else torch.eye(model.m))
        self.directions = self._axes @ self._matching
        """From errors and commands to changes of the state and the action."""

    def allowed(self, box: Interval, errors: Tensor) -> Interval:
        """The planned actions that leave the feedback its reserve, wherever in the box the system is."""
        return self._model.allowed(box).widened(-(self.directions.abs() @ errors)[self._model.n :])

    def offsets(self, errors: Tensor, steps: Tensor) -> Tensor:
        """For every state entry. Those that are not tracked neither move nor feed anything, so their pushes add up."""
        pushes = np.array(self._model.disturbance or np.zeros(self._model.n))
        pushes[self._linear.entries] = 0.0
        return self._place @ errors[: self._t] + steps * constant(pushes)

    def enclose(
        self, box: Interval, u: Tensor, errors: Callable[[Tensor], tuple[Tensor, Tensor]], least: Tensor, known: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Bound the remainder over a tube that depends on it, by iterating to a bound and then checking that.

        Args:
            box: Contains the plan.
            errors: From a remainder to the errors at the start of a step, and at its end.
            least: The remainder so far.
            known: A part of it that does not come from the errors.

        Returns:
            The remainder, the `_slack` that it gives, and whether they are proved. One that only outgrew the tube
            that was tried is a better start for the next try.
        """
        model, entries, planned = self._model, self._linear.entries, box.beside(Interval(u, u))

        def during(remainder: Tensor) -> Tensor:
            start, end = errors(remainder)
            states = torch.maximum(start, end)[: self._t] + self._slack(start, end, remainder)
            return torch.cat([states, start[self._t :] + self._rounding])

        def settled(caused_by: Callable[[Tensor], Tensor], remainder: Tensor) -> Tensor:
            for _ in range(ITERATIONS):
                remainder = torch.maximum(least, known + SPARE * caused_by(during(remainder)))
            return remainder

        def deviation_at(point: Tensor) -> Tensor:
            actual = model.derivative(model.change_at, point, self.directions)[entries]
            return finite_or(actual - constant(self._linear.slopes), 0.0).abs()

        deviation = deviation_at(planned.middle)
        estimate = settled(deviation.matmul, torch.maximum(least, known))
        scope = SCOPE * during(estimate)
        for _ in range(2):  # some entries stray only through terms that vanish on the plan itself
            further = deviation_at(planned.middle + self.directions.abs() @ scope)
            scope = torch.maximum(scope, SPARE**3 * during(torch.maximum(estimate, known + further @ scope / SCOPE)))
        scope = scope + 1e-9 * torch.cat([box.size[entries], u.abs()]) + 1e-30
        caused_by = self._remainder(planned, scope, deviation)
        remainder = settled(caused_by, estimate)
        widths = during(remainder)
        settles = (known + caused_by(widths) <= remainder).all()
        in_scope = ((widths <= scope) | ~constant(self._linear.bends)).all()
        return torch.where(settles, remainder, least), self._slack(*errors(remainder), remainder), settles & in_scope

    def _slack(self, start: Tensor, end: Tensor, remainder: Tensor) -> Tensor:
        """How far the errors can exceed the line between their bounds at the two ends of a step."""
        t, sizes, spread = self._t, constant(self._linear.slopes).abs(), constant(self._linear.spread)
        rates = sizes @ torch.cat([start[:t], start[t:] + self._rounding])
        bow = self._model.dt**2 / 8 * sizes[:, :t] @ (rates + spread @ (sizes[:, :t] @ rates))
        # A stiff entry bows sharply, but cannot move further than its first rate would take it.
        furthest = spread @ rates + constant(self._linear.disturbance) + (start - end)[:t].relu()
        return torch.minimum(bow, furthest) + spread @ remainder

    def _remainder(self, planned: Interval, scope: Tensor, deviation: Tensor) -> Callable[[Tensor], Tensor]:
        """From errors within the scope to the remainder that they cause, by the mean-value theorem.

        `deviation` is that of the model's slopes from the linear ones, in the middle of the plan's box.
        """
        model, entries, directions = self._model, self._linear.entries, self.directions
        region = planned.widened(directions.abs() @ scope)
        bounds = model.calculus.slopes(model.change_at, region, Interval(directions, directions))[entries]
        natural = (bounds + -constant(self._linear.slopes)).size
        if not self._linear.is_small:
            return natural.matmul
        # Bounding how the slopes change instead sees terms that cancel, and counts only half of a quadratic term.
        axes, matching = Interval(self._axes, self._axes), self._matching.abs()
        own = partial(slopes, model, entries=entries, mixing=self._linear.mixing)
        curvature = model.calculus.slopes(own, region, axes).size
        plan_width = torch.cat([planned.width[entries], torch.zeros(model.m)])

        def caused_by(errors: Tensor) -> Tensor:
            distances = (plan_width + matching @ errors) / 2
            centred = deviation + (curvature @ distances).reshape(natural.shape) @ matching
            return torch.where((centred < natural) & (natural < torch.inf), centred, natural) @ errors

        return caused_by
