"""The formulas that turn a state into what a filter step needs. The kernels read their fields by position."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from ..barriers import Barrier, braking_rates, default_rate
from ..guard.backup import Backup
from ..guard.regulator import Regulator
from ..guard.rounding import magnitudes, room_at
from ..systems import Model
from ..systems.model import Record, finite_or, full_action
from ..systems.structure import Structure

DISTURBED_STEPS = 15  # of a steady push, kept clear so that the guard seldom has to win ground back
UNBOUNDED_ACTION = 10.0  # stands in for a missing bound where only a scale is needed


@dataclass(frozen=True)
class Rows(Record):
    A: Tensor
    b: Tensor
    low: Tensor
    high: Tensor
    magnitudes: Tensor

    @staticmethod
    def start(m: int) -> int:
        """Where it begins in a result of `BuildRows` or `AgentRows`."""
        return (1 + m) ** 2

    @staticmethod
    def columns(model: Model) -> list[slice]:
        """Where A, b, low and high lie there."""
        edges = accumulate([model.k * model.m, model.k, model.m, model.m], initial=Rows.start(model.m))
        return [slice(*pair) for pair in pairwise(edges)]


@dataclass(frozen=True)
class BuildRows:
    """Gives a quadratic form in (1, u) for the squared speed under an action, and then `Rows`.

    Attributes:
        regulator: The LQR backup, if the rows are to look ahead by it.
        buffer: For swarms, a distance along some entries of the state that the rows keep from each margin.
        capped: Whether gains are lowered to what the action bounds can keep up with.
    """

    barrier: Barrier
    structure: Structure
    degrees: tuple[int, ...]
    guarded: bool
    regulator: Regulator | None
    buffer: tuple[float, tuple[int, ...]] | None = None
    capped: bool = False

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        moving = torch.tensor(self.structure.at_stake.tolist())[:, None]
        motion = torch.where(moving, torch.cat([model.f(x)[:, None], model.g(x)], dim=1), 0.0)
        return torch.cat([(motion.T @ motion).reshape(-1), self.rows(model, x).pack()])

    def rows(self, model: Model, x: Tensor) -> Rows:
        ahead, degrees = self._looking_ahead(model, self.regulator) if self.regulator else (model, self.degrees)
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
        return Rows(A, b, model.low(x), model.high(x), magnitudes(model, self.structure, x))

    def leeway(self, model: Model, x: Tensor) -> Tensor:
        """Each margin, in units of what the rows keep of it."""
        return model.h0(x) / self._kept(model, x)

    def _kept(self, model: Model, x: Tensor) -> Tensor:
        """Rows that settle clear of the guard's room leave a system free to slide along a boundary.

        Some need more than that, about what one step of full action moves: agents, which brake each in
        their own time, and underactuated systems, which do not go straight to their stopping point.
        """
        gradients, full = model.jacobian(model.h0, x), full_action(model, x, 0.0)
        room = finite_or(gradients.abs() @ room_at(x, magnitudes(model, self.structure, x)), 0.0) + 1e-100
        extra = torch.zeros(model.k)
        if self.regulator:
            shifts = gradients @ model.derivative(self.regulator.overshoot, x, model.g(x))
            extra = 0.4 * model.dt * shifts.abs() @ full
        if self.buffer:
            distance, position = self.buffer
            extra = torch.maximum(extra, _one_step(model, x))
            if position:
                extra = torch.maximum(extra, distance * gradients[:, list(position)].norm(dim=1))
        if model.disturbance:
            rates = model.jacobian(model.drift_rate(model.h0), x)
            pushed = (gradients.abs() + model.dt * rates.abs()) @ torch.tensor(model.disturbance)
            extra = extra + DISTURBED_STEPS * pushed
        return 2 * room + finite_or(extra, 0.0)

    def _looking_ahead(self, model: Model, regulator: Regulator) -> tuple[Model, tuple[int, ...]]:
        """Margins on the position of an underactuated system, taken to where it would stop.

        A quadrotor's thrust appears in its acceleration, but cannot brake it while it is level. Every input
        appears in the rate of its stopping point.
        """

        def h0(x: Tensor) -> Tensor:
            return model.h0(x) + model.derivative(model.h0, x, regulator.overshoot(x)[:, None])[:, 0]

        moves = np.resize(regulator.travel.any(axis=1), model.n)
        degrees = np.where((self.structure.reads & moves).any(axis=1), 1, self.degrees)
        return replace(model, h0=h0), tuple(degrees.tolist())


def _one_step(model: Model, x: Tensor) -> Tensor:
    """How far a step of full action moves each margin of second order."""
    return model.dt**2 / 2 * model.rates(model.drift_rate(model.h0), x)[1].abs() @ full_action(model, x, 0.0)


@dataclass(frozen=True)
class PairRows:
    """Gives A, b and the leeways for two agents' states, end to end."""

    build: BuildRows

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        rows = self.build.rows(model, x)
        return torch.cat([rows.A.reshape(-1), rows.b, self.build.leeway(model, x)])


@dataclass(frozen=True)
class AgentRows:
    """Gives `BuildRows`, then an agent's leeways, its backup's action, and a ball outside which no row can bind.

    The ball's radius is in units of `Contact.stretch`, and leaves out the reach.

    Attributes:
        degree: The highest relative degree among the pair's margins.
    """

    build: BuildRows
    backup: Backup
    position: tuple[int, ...]
    degree: int

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        brake = finite_or(self.backup.usual(model, x), 0.0).clamp(model.low(x), model.high(x))
        place = torch.cat([x[list(self.position)], torch.zeros(3 - len(self.position))])
        radius = self._range(model, x) if self.position else torch.tensor(0.0)
        return torch.cat([self.build(model, x), self.build.leeway(model, x), brake, place, radius[None]])

    def _range(self, model: Model, x: Tensor) -> Tensor:
        """With d equal gains, a row weighs the j-th rate of the gap by (d choose j)·(T/d)ʲ; unequal ones, by less."""
        full = full_action(model, x, UNBOUNDED_ACTION)
        regulator, position = self.build.regulator, list(self.position)
        degree = self.build.barrier.links(1 if regulator else self.degree)

        def rate(state: Tensor) -> Tensor:
            return (state + regulator.overshoot(state) if regulator else state)[position]

        time, radius = self.build.barrier.lookahead(degree) / degree, (rate(x) - x[position]).norm()
        for order in range(1, degree + 1):
            drift, gains = model.rates(rate, x)
            largest = drift.abs() + gains.abs() @ full
            radius = radius + math.comb(degree, order) * time**order * (largest @ largest).sqrt()
            rate = model.drift_rate(rate)  # type: ignore[assignment]
            if order == degree and self.build.buffer:  # at most what `BuildRows` keeps clear
                pushes = gains.abs() @ full * model.dt**degree
                radius = radius + self.build.buffer[0] / 2 + (pushes @ pushes).sqrt() / 2
        return finite_or(radius, 0.0)
