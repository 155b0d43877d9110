"""Designing the linear feedback that holds a system near its plan, and summing what an error does under it.

The errors e obey ė = Ae + BΔu + ρ, for one fixed linear model and a remainder ρ that `tube` bounds as it goes. So the
linear model and the gain are only choices: a poor one makes a wide tube, never a wrong one.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats
from ..systems import Backend, Model
from ..systems.structure import Structure
from .linear import controllable

DOUBLINGS = 10  # of the steps whose responses are summed one by one; later ones are bounded by those
STRIDE = 5  # steps
THRIFT = 3.0  # how much more a share of the plan's authority counts than the same share of the tube's width
LEAST_PUSH = 0.03  # share of the authority that a gain is designed to withstand, so that it is not needlessly sharp
SMALL_GRAPH = 2500  # operations in the second derivatives
UNBOUNDED = 1e100


@dataclass(frozen=True, eq=False)
class Feedback:
    """Δu = Ke, on t tracked entries. A response has a row for each of them, and then for each input.

    Attributes:
        slopes: (t, t + m), [A B].
        spread: (t, t), bounds how far a rate of error that lasts up to a step can move the errors.
        closed: (t, t), the errors' step under the feedback.
        rounding: (m,), how far a command can be from the nearest allowed action.
        push: (t,), bounds what a step adds to the errors by disturbance and by that rounding.
        peak: (t + m, t), the largest response to an error, ever.
        total: The sum of the responses' sizes over all time, which is the worst that bounded pushes can do.
        total_in_horizon: The same over the horizon.
        newton: (t + m, t), from a rate to the offset from the nearest equilibrium.
        units: (t,), typical sizes, by which the inputs are matched to B where their effect varies. Otherwise None.
        is_small: Whether the model is small enough for its second derivatives to be bounded too.
        lasts: Whether errors stay bounded for ever.
        reserve: The largest share of an input's range that the pushes take up.
    """

    entries: list[int]
    slopes: Floats
    gain: Floats
    spread: Floats
    closed: Floats
    rounding: Floats
    push: Floats
    peak: Floats
    total: Floats
    total_in_horizon: Floats
    newton: Floats
    units: Floats | None
    is_small: bool
    lasts: bool
    reserve: float


class Linearised:
    """A model about a point, which is a state and an action end to end."""

    def __init__(self, backend: Backend, structure: Structure, point: Floats, horizon: int) -> None:
        from scipy.linalg import expm  # slow to import, and few systems need it

        model, self._horizon = backend.model, horizon
        pushes = np.array(model.disturbance or np.zeros(model.n))
        tracked = structure.relevant & (structure.moving | ((pushes > 0) & ~structure.inert))
        self._entries, self._drifts = (
            np.flatnonzero(tracked).tolist(),
            bool(pushes[structure.relevant & ~tracked].any()),
        )
        self._pushes, self._read = (
            pushes[tracked],
            structure.reads.any(axis=0)[tracked] | ~structure.reads[:, tracked].any(),
        )
        t, formula = len(self._entries), partial(slopes, entries=self._entries)
        self._slopes = np.nan_to_num(backend.sample(formula, point[None]), posinf=0, neginf=0).reshape(t, -1)
        facts = backend.facts(formula, len(point))
        varies = facts.reads.any(axis=1).reshape(t, -1)
        self._is_small = bool(model.disturbance) and facts.size * (t + model.m) <= SMALL_GRAPH
        self._matches = bool(varies[:, t:].any()) and not model.choices

        low, high = np.split(backend.sample(Model.limits, point[None, : model.n])[0], 2)
        self._rounding = _half_gaps(model.choices, model.m)
        spare = np.minimum(point[model.n :] - low, high - point[model.n :])
        self._spare = np.where(np.isfinite(spare), spare.clip(min=0), 10 * (1 + np.abs(point[model.n :])))
        self._spare = self._spare + np.nan_to_num(self._rounding, posinf=0)

        def integral(A: Floats) -> Floats:
            flow = np.block([[A, np.eye(t)], [np.zeros((t, 2 * t))]])
            return model.dt * np.eye(t) if model.step else np.array(expm(model.dt * flow)[:t, t:])

        for _ in range(2):
            A, B = np.split(self._slopes, [t], axis=1)
            self._A, self._B = np.eye(t) + integral(A) @ A, integral(A) @ B
            reach = [np.linalg.matrix_power(self._A, power) @ self._B * self._spare for power in range(t)]
            self._units = np.where((sizes := np.linalg.norm(np.hstack(reach), axis=1)) > 0, sizes, 1.0)
            self._basis = controllable(*self._scaled(), t)
            if self._basis.shape[1] < t:  # as for a car, whose linear model at one heading misleads at the others
                self._slopes[varies & ~structure.pushed[tracked, None]] = 0.0
        # A tube that is narrow beside what full action does in a few steps is not worth narrowing further.
        powers = (np.linalg.matrix_power(self._A, power) for power in range(max(STRIDE, t)))
        self._stride = sum(np.abs(power @ self._B) @ self._spare for power in powers) + 1e-9 * self._units
        self._spread = np.abs(integral(np.where(np.eye(t) > 0, A, np.abs(A))))

    def passive(self) -> Feedback | None:
        """No feedback at all, if errors die out by themselves. It needs no authority."""
        if np.abs(np.linalg.eigvals(self._A)).max() >= 1 - 1e-12:
            return None
        return self._feedback(np.zeros_like(self._B.T))

    def active(self) -> Feedback:
        """The LQR that best trades the tube's width against the authority that it takes, by a search on its weights."""
        weights, idle = np.zeros(len(self._A)), np.zeros_like(self._B.T)
        if not self._basis.size or not np.isfinite(self._rounding).all():
            return self._feedback(idle)
        axes, best = np.eye(len(weights)), self._cost(weights)
        for stride in (4.0, 2.0, 1.0):  # every weight is tried from the same point, so their order does not matter
            while True:
                ups, downs = (np.array([self._cost(weights + s * axis) for axis in axes]) for s in (stride, -stride))
                together = np.where(ups < downs, 1, -1) * (np.minimum(ups, downs) < best - 1e-3)
                moves = stride * np.vstack([together, np.ones_like(weights), -np.ones_like(weights), axes, -axes])
                costs = np.r_[[self._cost(weights + move) for move in moves[:3]], ups, downs]
                if not costs.min() < best - 1e-2:
                    break
                chosen = np.argmax(costs < costs.min() + 1e-3)
                best, weights = costs[chosen], weights + moves[chosen]
        return self._feedback(self._lqr(weights) if best < np.inf else idle)

    def _scaled(self) -> tuple[Floats, Floats]:
        return self._A * self._units / self._units[:, None], self._B * self._spare / self._units[:, None]

    def _lqr(self, weights: Floats) -> Floats:
        from scipy.linalg import solve_discrete_are

        (A, B), basis = self._scaled(), self._basis
        A, B, inputs = basis.T @ A @ basis, basis.T @ B, np.eye(B.shape[1])
        cost = solve_discrete_are(A, B, basis.T * np.exp(weights) @ basis, inputs)
        gain = -np.linalg.solve(inputs + B.T @ cost @ B, B.T @ cost @ A) @ basis.T
        return np.array(
            self._spare[:, None] * np.where(np.abs(gain) > 1e-9 * np.abs(gain).max(), gain, 0) / self._units
        )

    def _cost(self, weights: Floats) -> float:
        try:
            gain = self._lqr(weights)
        except (np.linalg.LinAlgError, ValueError):  # weights so extreme that the equation has no usable solution
            return np.inf
        push = np.maximum(self._push(gain), LEAST_PUSH * np.abs(self._B) @ self._spare)
        widths, used = np.split(self._responses(gain)[0].sum(axis=0) @ push, [len(push)])
        shares = used[self._spare > 0] / self._spare[self._spare > 0]
        if not shares.max() < 1:
            return float(1e6 + np.log(shares.max()) * 10)
        return float(np.log((widths + self._stride)[self._read]).mean() - THRIFT * np.log(1 - shares).mean())

    def _push(self, gain: Floats) -> Floats:
        return np.array(self._pushes + np.abs(self._B) @ np.where(gain.any(), self._rounding, 0.0))

    def _responses(self, gain: Floats) -> tuple[Floats, Floats]:
        """The sizes of the first responses, and the power of the closed loop that comes next."""
        responses, power = np.vstack([np.eye(len(self._A)), gain])[None], self._A + self._B @ gain
        with np.errstate(all="ignore"):
            for _ in range(DOUBLINGS):
                responses, power = np.concatenate([responses, _capped(responses @ power)]), _capped(power @ power)
        return np.abs(responses), power

    def _feedback(self, gain: Floats) -> Feedback:
        responses, power = self._responses(gain)
        peak, total, in_horizon = responses.max(axis=0), responses.sum(axis=0), responses[: self._horizon].sum(axis=0)
        for doubling in range(DOUBLINGS, 64):  # the next N responses are the first N, times the N-th power
            peak, total = np.maximum(peak, _capped(peak @ np.abs(power))), _capped(total + total @ np.abs(power))
            in_horizon, power = total if 2**doubling < self._horizon else in_horizon, _capped(power @ power)
        lasts = not (self._drifts or power.any() or total.max() > 1e9 * responses.sum(axis=0).max())
        scales = np.r_[self._units, self._spare * gain.any()]
        newton = scales[:, None] * np.linalg.pinv(self._slopes * scales / self._units[:, None], 1e-10) / self._units
        push, rounding = self._push(gain), np.where(gain.any(), self._rounding, 0.0)
        reserve = (in_horizon[len(push) :] @ push / (self._spare + 1e-300)).max()
        return Feedback(
            *(self._entries, self._slopes, gain, self._spread, self._A + self._B @ gain, rounding, push),
            *(
                peak,
                total,
                in_horizon,
                newton,
                self._units if self._matches else None,
                self._is_small,
                lasts,
                float(reserve),
            ),
        )


def _capped(values: Floats) -> Floats:
    return np.nan_to_num(values, nan=UNBOUNDED).clip(-UNBOUNDED, UNBOUNDED)


def slopes(model: Model, row: Tensor, entries: list[int]) -> Tensor:
    """[A B] at a state and an action, flat."""
    directions = torch.eye(len(row))[:, [*entries, *range(model.n, len(row))]]
    return model.derivative(model.change_at, row, directions)[entries].reshape(-1)


def _half_gaps(choices: tuple[tuple[float, ...], ...], m: int) -> Floats:
    """For each input, half the widest gap between its allowed values. Infinite unless they combine freely."""
    levels = [np.unique(column) for column in np.array(choices).reshape(-1, m).T]
    if choices and np.prod([len(each) for each in levels]) > len(set(choices)):
        return np.full(m, np.inf)
    return np.array([np.diff(each).max(initial=0.0) / 2 for each in levels])
