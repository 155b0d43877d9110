"""The two methods: their gains, their defaults and the ranges in which they are valid."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from .._arrays import Floats, to_floats
from ..barriers import HighOrderCBF, ScaledReciprocalCBF, default_rate
from ..solver import DYS
from ..systems import AnySystem, System
from .base import DEFAULT_SOLVER, SafetyFilter, check_filterable
from .gains import as_gain

Gain: TypeAlias = float | Tensor


class DYSFilter(SafetyFilter):
    """Rows from ḣ + αh ≥ 0, chained until the action appears, solved by Davis–Yin splitting.

    Args:
        system: The model.
        alpha: How fast a margin may shrink, per second, at most 1/dt: one gain, or one per link of the
            longest chain. By default it follows from dt.
        learnable: Make the gains parameters; see `parameters`. So is any tensor that requires a gradient.
        guard, solver, sidestep, weights: As for `SafetyFilter`.
        cap_gains: Lower the gains at each state to what the action bounds can keep up with. By default it does for
            one agent with no guard, unless `alpha` is given.
    """

    def __init__(
        self,
        system: AnySystem,
        *,
        alpha: Gain | Sequence[float] | None = None,
        learnable: bool = False,
        guard: bool = True,
        solver: DYS = DEFAULT_SOLVER,
        sidestep: float | None = None,
        weights: Sequence[float] | None = None,
        cap_gains: bool | None = None,
    ) -> None:
        check_filterable(system, guard)
        links, dt = max(1, *system.relative_degrees), system.dt
        rates = _rates("alpha", _default_rate(system) if alpha is None else alpha, dt)
        if rates.shape not in ((), (1,), (links,)):
            raise ValueError(f"The longest chain has {links} link(s), so alpha takes one gain or {links}, not {alpha}.")
        gain = as_gain(
            alpha if getattr(alpha, "requires_grad", False) else np.broadcast_to(rates, links).tolist(), learnable
        )
        self._cap_gains = _caps(system, cap_gains, not guard and alpha is None)
        self._ranges = {"alpha": (1e-4 / dt, 1 / dt)}
        super().__init__(system, HighOrderCBF(gain), guard=guard, solver=solver, sidestep=sidestep, weights=weights)


class ScaledFilter(SafetyFilter):
    """Rows from Ḃ ≤ γB, for the reciprocal barrier B = (1 + δ·tanh(κq))/h with q = ∇h·f.

    Args:
        system: The model.
        gamma: How fast B may grow, per second, at most 1/dt. By default it follows from dt.
        delta: In (−1, 0]. Zero gives the ordinary 1/h, which cannot act on a second-order margin.
        kappa: The inverse of the approach speed at which the scaling saturates. By default it
            follows the margin, as about 1/(2γ·|h|), which suits margins in any units.
        learnable: Make γ, δ and, if one is given, κ parameters; see `parameters`. So is any tensor that
            requires a gradient.
        guard, solver, sidestep, weights: As for `SafetyFilter`.
        cap_gains: Lower the gains at each state to what the action bounds can keep up with. By default it does for
            one agent with no guard, unless `gamma` is given.
    """

    def __init__(
        self,
        system: AnySystem,
        *,
        gamma: Gain | None = None,
        delta: Gain = -0.5,
        kappa: Gain | None = None,
        learnable: bool = False,
        guard: bool = True,
        solver: DYS = DEFAULT_SOLVER,
        sidestep: float | None = None,
        weights: Sequence[float] | None = None,
        cap_gains: bool | None = None,
    ) -> None:
        check_filterable(system, guard)
        dt = system.dt
        self._cap_gains = _caps(system, cap_gains, not guard and gamma is None)
        gamma = _default_rate(system) / 2 if gamma is None else gamma
        if any(to_floats(gain).size != 1 for gain in (gamma, delta, kappa) if gain is not None):
            raise ValueError("gamma, delta and kappa are one number each.")
        _rates("gamma", gamma, dt)
        if not -1 < delta <= 0:
            raise ValueError(
                f"delta must be in (-1, 0], but is {delta}. q is negative on approach and the barrier has to "
                "grow then, so with a positive delta it permits a crash; at -1 it vanishes. Try -0.5."
            )
        if kappa is not None and not 0 < kappa < math.inf:
            raise ValueError(f"kappa must be positive and finite, but is {kappa}. Leave it out for the default.")
        barrier = ScaledReciprocalCBF(*(as_gain(gain, learnable) for gain in (gamma, delta, kappa)))
        self._ranges = {"gamma": (1e-4 / dt, 1 / dt), "delta": (-0.999, 0.0), "kappa": (1e-9, 1e9)}
        super().__init__(system, barrier, guard=guard, solver=solver, sidestep=sidestep, weights=weights)


METHODS: dict[str, Callable[..., SafetyFilter]] = {
    "dys": DYSFilter,
    "scaled": ScaledFilter,
    "reciprocal": partial(ScaledFilter, delta=0.0),
}


def make_filter(method: str, system: AnySystem, *, guard: bool = True, solver: DYS = DEFAULT_SOLVER) -> SafetyFilter:
    """A method's filter by name, with its default gains."""
    if method not in METHODS:
        raise ValueError(f"Unknown filter {method!r}. Pass one of {', '.join(map(repr, METHODS))}, or a SafetyFilter.")
    return METHODS[method](system, guard=guard, solver=solver)


def _caps(system: AnySystem, asked: bool | None, by_default: bool) -> bool:
    if asked and not isinstance(system, System):
        raise ValueError(
            "cap_gains is for one agent: a swarm's gains say how far to look for neighbours. Leave it out."
        )
    return isinstance(system, System) and by_default if asked is None else bool(asked)


def _default_rate(system: AnySystem) -> float:
    """Small, agile agents get a higher one, or their rows would bind many bodies away and jam a crowd."""
    agility = 0.0 if isinstance(system, System) else system.agility()
    return max(default_rate(system.dt), min(1.5 * agility, 0.5 / system.dt))


def _rates(name: str, value: Any, dt: float) -> Floats:
    rates = to_floats(value)
    if not ((rates > 0) & (rates * dt <= 1 + 1e-6)).all():
        raise ValueError(
            f"{name} must be positive and at most 1/dt = {1 / dt:g}, but is {value}: a larger gain lets one "
            "step use up more than the whole margin. Lower it, or leave it out for the default."
        )
    return rates
