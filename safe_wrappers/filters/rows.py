"""The rows of the QP at one state: the barrier's, less the tolerance that the guard and a sampled controller need."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .._runtime.records import Layout, Record
from ..barriers import Barrier, braking_rates, default_rate
from ..guard.lqr import LQRBackup
from ..guard.rounding import magnitudes, rounding_tolerance
from ..systems import Model
from ..systems.model import constant, finite_or, full_action
from ..systems.structure import Structure

DISTURBED_STEPS = 15  # of a steady push, kept clear so that the guard seldom has to win ground back


@dataclass(frozen=True)
class Rows(Record):
    A: Tensor
    b: Tensor
    low: Tensor
    high: Tensor
    magnitudes: Tensor
    motion: Tensor  # a quadratic form in (1, u), for the squared speed under an action

    @staticmethod
    def layout(model: Model) -> Layout["Rows"]:
        m, k = model.m, model.k
        return Layout.of(Rows, (m,), A=(k, m), b=k, magnitudes=model.n, motion=(1 + m, 1 + m))


@dataclass(frozen=True)
class BuildRows:
    """The formula that gives `Rows`.

    Attributes:
        lqr: The LQR backup, if the rows are to look ahead by it.
        buffer: For swarms, a distance along some entries of the state that the rows keep from each margin.
        capped: Whether gains are lowered to what the action bounds can keep up with.
    """

    barrier: Barrier
    structure: Structure
    degrees: tuple[int, ...]
    guarded: bool
    lqr: LQRBackup | None
    buffer: tuple[float, tuple[int, ...]] | None = None
    capped: bool = False

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        return self.rows(model, x).pack()

    def rows(self, model: Model, x: Tensor) -> Rows:
        ahead, degrees = self._looking_ahead(model, self.lqr) if self.lqr else (model, self.degrees)
        h = ahead.h0(x) - self._kept(model, x) if self.guarded else ahead.h0(x)
        cap = None
        if self.capped:  # a held action errs by about one step's change of speed, which the row takes time to undo
            h = h - finite_or(_one_step(model, x), 0.0) * (0.25 / (model.dt * default_rate(model.dt)))
            cap = braking_rates(model, degrees, x, h)
        A, b = self.barrier.rows(ahead, degrees, x, h, cap)
        # Where a margin has no derivative, as at a disc's centre, its row keeps only the margin's sign.
        defined = (A.abs().sum(dim=1) + b.abs()).isfinite()
        A, b = torch.where(defined[:, None], A, 0.0), torch.where(defined, b, torch.where(h >= 0, 1.0, -1.0))
        reached = torch.tensor([degree > 0 for degree in self.degrees])  # the others are left to the guard
        A, b = torch.where(reached[:, None], A, 0.0), torch.where(reached, b, 1.0)
        motion = torch.where(
            constant(self.structure.at_stake)[:, None], torch.cat([model.f(x)[:, None], model.g(x)], dim=1), 0.0
        )
        return Rows(A, b, model.low(x), model.high(x), magnitudes(model, self.structure, x), motion.T @ motion)

    def leeway(self, model: Model, x: Tensor) -> Tensor:
        """Each margin, in units of what the rows keep of it."""
        return model.h0(x) / self._kept(model, x)

    def _kept(self, model: Model, x: Tensor) -> Tensor:
        """Rows that settle clear of the guard's tolerance leave a system free to slide along a boundary.

        Some need more than that, about what one step of full action moves: agents, which brake each in
        their own time, and underactuated systems, which do not go straight to their stopping point.
        """
        gradients, full = model.jacobian(model.h0, x), full_action(model, x, 0.0)
        tolerance = (
            finite_or(gradients.abs() @ rounding_tolerance(x, magnitudes(model, self.structure, x)), 0.0) + 1e-100
        )
        extra = torch.zeros(model.k)
        if self.lqr:
            shifts = gradients @ model.derivative(self.lqr.overshoot, x, model.g(x))
            extra = 0.4 * model.dt * shifts.abs() @ full
        if self.buffer:
            distance, position = self.buffer
            extra = torch.maximum(extra, _one_step(model, x))
            if position:
                extra = torch.maximum(extra, distance * gradients[:, list(position)].norm(dim=1))
        if model.disturbance:
            rates = model.jacobian(model.lie_f(model.h0), x)
            pushed = (gradients.abs() + model.dt * rates.abs()) @ torch.tensor(model.disturbance)
            extra = extra + DISTURBED_STEPS * pushed
        return 2 * tolerance + finite_or(extra, 0.0)

    def _looking_ahead(self, model: Model, lqr: LQRBackup) -> tuple[Model, tuple[int, ...]]:
        """Margins on the position of an underactuated system, taken to where it would stop.

        A quadrotor's thrust appears in its acceleration, but cannot brake it while it is level. Every input
        appears in the rate of its stopping point.
        """

        def h0(x: Tensor) -> Tensor:
            return model.h0(x) + model.derivative(model.h0, x, lqr.overshoot(x)[:, None])[:, 0]

        moves = np.resize(lqr.travel.any(axis=1), model.n)
        degrees = np.where((self.structure.reads & moves).any(axis=1), 1, self.degrees)
        return replace(model, h0=h0), tuple(degrees.tolist())


def _one_step(model: Model, x: Tensor) -> Tensor:
    """How far a step of full action moves each margin of second order."""
    return model.dt**2 / 2 * model.lie_derivatives(model.lie_f(model.h0), x)[1].abs() @ full_action(model, x, 0.0)
