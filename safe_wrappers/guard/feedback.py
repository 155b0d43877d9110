"""Designing the linear feedback that holds a system near its plan.

The errors e obey ė = Ae + BΔu + ρ, for one fixed linear model and a remainder ρ that `tube` bounds as it goes. So the
linear model and the gain are only choices: a poor one makes a wide tube, never a wrong one.

With discrete actions the feedback rounds each command and carries what that leaves over to the next (sigma–delta
modulation). What it carries stays within half the gap between actions, and its effect all but cancels a step later.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats
from ..systems import Backend, Model
from ..systems.model import constant
from ..systems.structure import Structure
from .linear import controllable
from .response import Response

STRIDE = 5  # steps of full action, beside which a narrow tube is not worth narrowing further
THRIFT = 3.0  # how much more a share of the plan's authority counts than the same share of the tube's width
LEAST_PUSH = 0.03  # share of the authority that a gain is designed to withstand, so that it is not needlessly sharp
SMALL_GRAPH = 2500  # operations in the second derivatives


class LinearModel:
    """A model about a point, which is a state and an action end to end, on the t entries that can stray.

    Attributes:
        mixing: (m, m), from commands to inputs. Commands act apart, as a drone's thrust and torque do, so that
            bounding each on its own loses little.
        slopes: (t, t + m), [A B], for commands.
        A, B: The same over one step.
        spread: (t, t), bounds how far a rate of error that lasts up to a step can move the errors.
        spare: (m,), how far each input is from its bounds.
        rounding: (m,), half the widest gap between allowed commands.
        units: (t,), how far the inputs move each entry in a few steps.
        varies: (t, t + m), the slopes that are not constant.
        bends: (t + m,), the errors and commands that the slopes depend on.
        gain_varies: Whether the inputs' effect depends on the state, so that commands are matched to it.
        is_small: Whether it is worth bounding the model's second derivatives too.
        drifts: Whether an entry that is not tracked is pushed, and so strays without end.
    """

    def __init__(self, backend: Backend, structure: Structure, point: Floats, horizon: int) -> None:
        from scipy.linalg import expm  # slow to import, and few systems need it

        model, self.horizon = backend.model, horizon
        pushes = np.array(model.disturbance or np.zeros(model.n))
        tracked = structure.relevant & (structure.moving | ((pushes > 0) & ~structure.cyclic))
        self.entries, self.disturbance = np.flatnonzero(tracked).tolist(), pushes[tracked]
        self._thrift = THRIFT if model.disturbance else THRIFT / 10  # or no plan gives up anything for it
        self.drifts = bool(pushes[structure.relevant & ~tracked].any())
        reads = structure.reads[:, tracked]
        self._read = reads.max(axis=0) | ~reads.any()

        t, formula = len(self.entries), partial(slopes, entries=self.entries, mixing=np.eye(model.m))
        self.slopes = np.nan_to_num(backend.sample(formula, point[None]), posinf=0, neginf=0).reshape(t, -1)
        facts = backend.facts(formula, len(point))
        self.varies = facts.reads.any(axis=1).reshape(t, -1)
        own = backend.facts(Model.change_at, len(point))
        read = np.vstack([facts.reads, own.reads[own.jumps]]).max(axis=0)  # a jump leaves no trace in the slopes
        self.bends = np.r_[read[self.entries], np.full(model.m, read[model.n :].any())]
        self.gain_varies = bool(self.varies[:, t:].any()) and not model.choices
        self.is_small = bool(model.disturbance or model.choices) and facts.size * (t + model.m) <= SMALL_GRAPH

        (low, high), u = np.split(backend.sample(Model.limits, point[None, : model.n])[0], 2), point[model.n :]
        spare, rounding = np.minimum(u - low, high - u), _half_gaps(model.choices, model.m)
        self.spare = np.where(np.isfinite(spare), spare.clip(min=0), 10 * (1 + np.abs(u)))

        self.mixing = np.diag(np.where(self.spare > 0, self.spare, 1.0))
        if self.varies.any() and not model.choices:
            self.mixing = self.mixing @ _apart(self.slopes[:, t:] @ self.mixing)
        effects, self.rounding = self.slopes[:, t:] @ self.mixing, rounding / np.abs(self.mixing).max(axis=1)
        self.slopes[:, t:] = effects * (np.abs(effects) > 1e-12 * np.abs(effects).max(axis=1, keepdims=True))

        def integral(A: Floats) -> Floats:
            flow = np.block([[A, np.eye(t)], [np.zeros((t, 2 * t))]])
            return model.dt * np.eye(t) if model.step else np.array(expm(model.dt * flow)[:t, t:])

        for _ in range(2):
            A, B = np.split(self.slopes, [t], axis=1)
            self.A, self.B = np.eye(t) + integral(A) @ A, integral(A) @ B
            reach = sum(np.abs(np.linalg.matrix_power(self.A, k) @ self.B).sum(axis=1) for k in range(max(STRIDE, t)))
            self.units = np.where(reach > 0, reach, 1.0)
            self._basis = controllable(*self._scaled(), t)
            if self._basis.shape[1] < t:  # as for a car, whose linear model at one heading misleads at the others
                self.slopes[self.varies & ~structure.pushed[tracked, None]] = 0.0
        self.spread = np.abs(integral(np.where(np.eye(t) > 0, A, np.abs(A))))

        moves = np.eye(len(point))[self.entries] * self.units[:, None]
        nearby = backend.sample(formula, np.vstack([point + moves, point - moves])).reshape(2 * t, t, -1)
        self._bending = self.spread @ np.abs(np.nan_to_num(nearby[..., :t], posinf=0, neginf=0) - A).max(axis=0)

    def passive(self) -> "Feedback":
        """No feedback at all, which needs no authority, and serves if errors die out by themselves."""
        return Feedback(self, np.zeros_like(self.B.T))

    def active(self) -> "Feedback":
        """The LQR that best trades the tube's width against the authority that it takes, by a search on its weights."""
        if not self._basis.size or not np.isfinite(self.rounding).all():
            return self.passive()
        weights, axes = np.zeros(len(self.A)), np.eye(len(self.A))
        best = self._cost(weights)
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
        return self._lqr(weights) if best < np.inf else self.passive()

    def shares(self, commands: Floats) -> Floats:
        """Of each input's spare range, that commands of these sizes may take."""
        return np.array(np.abs(self.mixing) @ commands / np.maximum(self.spare, 1e-9 * np.abs(self.mixing).max(axis=1)))

    def _scaled(self) -> tuple[Floats, Floats]:
        return self.A * self.units / self.units[:, None], self.B / self.units[:, None]

    def _lqr(self, weights: Floats) -> "Feedback":
        from scipy.linalg import solve_discrete_are

        (A, B), basis = self._scaled(), self._basis
        A, B, inputs = basis.T @ A @ basis, basis.T @ B, np.eye(B.shape[1])
        cost = solve_discrete_are(A, B, basis.T * np.exp(weights) @ basis, inputs)
        gain = -np.linalg.solve(inputs + B.T @ cost @ B, B.T @ cost @ A) @ basis.T
        gain[np.abs(gain) < 1e-9 * np.abs(gain).max()] = 0.0
        return Feedback(self, gain / self.units)

    def _cost(self, weights: Floats) -> float:
        try:
            feedback = self._lqr(weights)
        except (np.linalg.LinAlgError, ValueError):  # weights so extreme that the equation has no usable solution
            return np.inf
        given, least = (
            np.abs(feedback.response.first @ pushes).sum(axis=(0, 2))
            for pushes in (feedback.pushes, LEAST_PUSH * self.B)
        )
        widths, used = np.split(np.maximum(given, least), [len(self.A)])
        shares = self.shares(used)
        if not shares.max() < 1:
            return float(1e6 + 10 * np.log(shares.max()))
        # How much of an error comes back as a remainder, a few steps of full action away.
        echo = np.abs(
            np.linalg.eigvals(np.abs(feedback.response.first[:, : len(widths)]).sum(axis=0) @ self._bending)
        ).max()
        return float(
            np.log(widths + self.units)[self._read].mean() + np.log1p(echo) - self._thrift * np.log(1 - shares).mean()
        )


@dataclass(frozen=True, eq=False)
class Feedback:
    """Its commands are Ke. Its outputs are the tracked errors, and then those."""

    linear: LinearModel
    gain: Floats

    @cached_property
    def outputs(self) -> Floats:
        return np.vstack([np.eye(self.gain.shape[1]), self.gain])

    @cached_property
    def closed(self) -> Floats:
        return self.linear.A + self.linear.B @ self.gain

    @cached_property
    def response(self) -> Response:
        return Response.of(self.outputs, self.closed)

    @cached_property
    def rounding(self) -> Floats:
        """(m,), the most that is carried over."""
        return np.where(self.gain.any(), self.linear.rounding, 0.0)

    @cached_property
    def pushes(self) -> Floats:
        """(t, p). Each step adds a multiple of each column, from −1 to 1: the disturbance, and what is carried."""
        linear = self.linear
        columns = np.hstack([np.diag(linear.disturbance), (linear.A @ linear.B - linear.B) * self.rounding])
        return np.array(columns[:, columns.any(axis=0) | (np.arange(columns.shape[1]) == 0)])

    @cached_property
    def chatter(self) -> Floats:
        """What is carried shifts the outputs by this much besides."""
        return np.concatenate([np.abs(self.linear.B) @ self.rounding, 0 * self.rounding])

    @cached_property
    def fading(self) -> tuple[Floats, Floats]:
        """The envelope of the outputs' response to errors that are a step old or more."""
        linear = self.linear
        weights = linear.units * np.where(linear.varies.any(axis=1), 1.0, 1e-3)
        return Response.of(self.outputs @ self.closed, self.closed).envelope(weights, linear.horizon)

    @cached_property
    def newton(self) -> Floats:
        """(t + m, t), from a rate to the offset from the nearest equilibrium."""
        linear = self.linear
        scales, units = np.r_[linear.units, np.full(len(self.gain), self.gain.any())], linear.units
        return np.array(scales[:, None] * np.linalg.pinv(linear.slopes * scales / units[:, None], 1e-10) / units)

    @cached_property
    def lasts(self) -> bool:
        """Whether errors stay bounded for ever."""
        return self.response.dies_out and not self.linear.drifts

    @cached_property
    def reserve(self) -> float:
        """The largest share of an input's range that the pushes take up while a certificate holds."""
        used = self.response.total(self.pushes, None if self.lasts else self.linear.horizon).sum(axis=1)[
            -len(self.gain) :
        ]
        return float(self.linear.shares(used).max())


def slopes(model: Model, row: Tensor, entries: list[int], mixing: Floats) -> Tensor:
    """[A B] at a state and an action, flat."""
    directions = torch.block_diag(torch.eye(model.n)[:, entries], constant(mixing))
    return model.derivative(model.change_at, row, directions)[entries].reshape(-1)


def _apart(effects: Floats) -> Floats:
    """A rotation of the inputs after which their effects are orthogonal, unless each entry has one input already."""
    if (np.count_nonzero(effects, axis=1) <= 1).all():
        return np.eye(effects.shape[1])
    rows = effects / np.linalg.norm(effects, axis=1, keepdims=True).clip(min=1e-300)
    return np.linalg.svd(rows * np.linspace(1, 1.1, len(rows))[:, None])[2].T  # unequal weights settle ties


def _half_gaps(choices: tuple[tuple[float, ...], ...], m: int) -> Floats:
    """Infinite unless the inputs' values combine freely."""
    levels = [np.unique(column) for column in np.array(choices).reshape(-1, m).T]
    if choices and np.prod([len(each) for each in levels]) > len(set(choices)):
        return np.full(m, np.inf)
    return np.array([np.diff(each).max(initial=0.0) / 2 for each in levels])
