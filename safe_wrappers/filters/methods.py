"""The two methods: their gains, their defaults and the ranges in which they are valid."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..barriers import ChainedBarrier, ScaledBarrier, default_rate
from ..systems import System
from .base import SafetyFilter


class DYSFilter(SafetyFilter):
    """Rows from ḣ + αh ≥ 0, chained until the action appears, solved by Davis–Yin splitting.

    Args:
        system: The model.
        alpha: How fast a margin may shrink, per second, at most 1/dt: one gain, or one per link of the
            longest chain. By default it follows from dt.
        guard: Whether to certify each action. Without the guard there is no promise of safety.
    """

    def __init__(self, system: System, *, alpha: float | Sequence[float] | None = None, guard: bool = True) -> None:
        links = max(_checked(system).relative_degrees)
        gains = np.atleast_1d(default_rate(system.dt) if alpha is None else alpha)
        if gains.shape not in ((1,), (links,)):
            raise ValueError(f"The longest chain has {links} link(s), so alpha takes one gain or {links}, not {alpha}.")
        rates = tuple(_rate("alpha", gain, system.dt) for gain in np.broadcast_to(gains, links))
        super().__init__(system, ChainedBarrier(rates), guard)


class ScaledFilter(SafetyFilter):
    """Rows from Ḃ ≤ γB, for the reciprocal barrier B = (1 + δ·tanh(κq))/h with q = ∇h·f.

    Args:
        system: The model.
        gamma: How fast B may grow, per second, at most 1/dt. By default it follows from dt.
        delta: In (−1, 0]. Zero gives the ordinary 1/h, which cannot act on a second-order margin.
        kappa: The inverse of the approach speed at which the scaling saturates. By default it
            follows the margin, as about 1/(2γ·|h|), which suits margins in any units.
        guard: Whether to certify each action. Without the guard there is no promise of safety.
    """

    def __init__(
        self,
        system: System,
        *,
        gamma: float | None = None,
        delta: float = -0.5,
        kappa: float | None = None,
        guard: bool = True,
    ) -> None:
        dt = _checked(system).dt
        if not -1 < delta <= 0:
            raise ValueError(
                f"delta must be in (-1, 0], but is {delta}. q is negative on approach and the barrier has to "
                "grow then, so with a positive delta it permits a crash; at -1 it vanishes. Try -0.5."
            )
        if kappa is not None and not 0 < kappa < math.inf:
            raise ValueError(f"kappa must be positive and finite, but is {kappa}. Leave it out for the default.")
        rate = _rate("gamma", default_rate(dt) / 2 if gamma is None else gamma, dt)
        super().__init__(system, ScaledBarrier(rate, float(delta), None if kappa is None else float(kappa)), guard)


METHODS: dict[str, Callable[..., SafetyFilter]] = {
    "dys": DYSFilter,
    "scaled": ScaledFilter,
    "reciprocal": partial(ScaledFilter, delta=0.0),
}


def make_filter(method: str, system: System, *, guard: bool = True) -> SafetyFilter:
    """A method's filter by name, with its default gains."""
    if method not in METHODS:
        raise ValueError(f"Unknown filter {method!r}. Pass one of {', '.join(map(repr, METHODS))}, or a SafetyFilter.")
    return METHODS[method](system, guard=guard)


def _checked(system: System) -> System:
    if not isinstance(system, System):
        raise TypeError(f"A filter needs a safe_wrappers.System, not a {type(system).__name__}.")
    return system


def _rate(name: str, value: float, dt: float) -> float:
    if not 0 < value * dt <= 1 + 1e-12:
        raise ValueError(
            f"{name} must be positive and at most 1/dt = {1 / dt:g}, but is {value}: a larger gain lets one "
            "step use up more than the whole margin. Lower it, or leave it out for the default."
        )
    return float(value)
