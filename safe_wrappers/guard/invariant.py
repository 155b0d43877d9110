"""A terminal set for any system that a linear feedback can hold: the whole future of a tube about an equilibrium.

The equilibrium need not be exact, since what is left of its motion counts as a remainder. Where the feedback cannot
hold every entry, as for a car that is pushed sideways, the set covers one horizon instead.
"""

import torch
from torch import Tensor

from .._runtime.interval import Interval
from ..systems import Model
from ..systems.model import constant
from .feedback import Feedback
from .tube import Tracking, Tube, matching_at

NEWTON_STEPS = 3


def invariant_set(
    model: Model, feedback: Feedback, x: Tensor, u: Tensor, tube: Tube, steps: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """An equilibrium near x, how far from it the system can ever be, and whether that is proved."""
    linear, response, (_, decay) = feedback.linear, feedback.response, feedback.fading
    centre, tracking = torch.cat([x, u]), Tracking(model, feedback, matching_at(model, feedback, x, u))
    for _ in range(NEWTON_STEPS):
        centre = centre - tracking.directions @ (constant(feedback.newton) @ model.change_at(centre)[linear.entries])
    (z, v), residual = centre.split([model.n, model.m]), model.change_at(centre)[linear.entries].abs()

    total = constant(response.total(steps=None if feedback.lasts else linear.horizon))
    pushed = constant(response.total(feedback.pushes).sum(axis=1) + feedback.chatter)
    if not feedback.lasts:
        so_far = torch.maximum(tube.pushed, constant(feedback.chatter))
        pushed = torch.minimum(pushed, so_far + total @ tube.pushes(feedback).abs().sum(dim=1))
    strayed = torch.maximum(tube.strayed, constant(decay.clip(min=1) ** linear.horizon) * tube.fading)
    peak = constant(response.peak(None if feedback.lasts else linear.horizon))
    given, spread = pushed + peak @ (x - z)[linear.entries].abs(), constant(linear.spread)

    def errors(remainder: Tensor) -> tuple[Tensor, Tensor]:
        steady = constant(response.total()) @ (spread @ torch.maximum(tube.largest, remainder))
        return (given + torch.minimum(strayed + total @ (spread @ remainder), steady),) * 2

    remainder, slack, proved = tracking.enclose(Interval(z, z), v, errors, residual, residual)
    widths = errors(remainder)[0]
    radius = tracking.offsets(widths[: len(slack)] + slack, steps + linear.horizon)
    return z, radius, proved & tracking.allowed(Interval.around(z, radius), widths).contains(Interval(v, v)).all()
