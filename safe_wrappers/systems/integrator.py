"""The flow of ẋ = f + g·u under a held action, in substeps of a step that are halved until they are accurate."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._runtime.records import Layout, Record
from .model import Model

TOLERANCE = 1e-8
SMALLEST_SUBSTEP = 2.0**-10

# Dormand and Prince's 5(4) pair. The last stage is the end point, so its slope comes free.
_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0.0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (71 / 57600, 0.0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


@dataclass(frozen=True)
class Substep:
    """Where a substep of a step ends, the velocity at both ends, and the estimated error of each entry."""

    end: Tensor
    start_velocity: Tensor
    end_velocity: Tensor
    error: Tensor
    accurate: Tensor


def flow(model: Model, x: Tensor, u: Tensor, duration: Tensor, magnitudes: Tensor | float = 0.0) -> Substep:
    """Errors are judged beside the size of each entry plus its magnitude."""
    first = model.velocity(x, u)
    changes = [torch.zeros_like(first)]  # slopes less the first: steady entries then cost nothing and are exact
    for weights in _STAGES:
        end = x + duration * (sum(weights) * first + torch.tensor(weights) @ torch.stack(changes))
        last = model.velocity(end, u)
        changes.append(last - first)
    error = (duration * (torch.tensor(_ERROR) @ torch.stack(changes))).abs()
    size = x.abs() + end.abs() + 1e-4 * (end - x).abs().max() + magnitudes
    return Substep(end, first, last, error, (error <= TOLERANCE * size).all())


def next_substep(elapsed: Tensor, substep: Tensor, retry: Tensor) -> tuple[Tensor, Tensor]:
    """The share of the step that is done and the next substep's share, after a substep is retried or taken.

    Substeps are powers of two, so they add up to exactly 1.
    """
    done = torch.where(retry, elapsed, elapsed + substep)
    pairs = done / substep / 2
    grown = torch.where(pairs == pairs.floor(), 2 * substep, substep)
    return done, torch.where(retry, substep / 2, torch.where(done == 1, 1.0, grown))


def one_step(model: Model, row: Tensor) -> Tensor:
    """From (state, action) to the next state, in one substep and so with derivatives."""
    x, u = row[: model.n], row[model.n :]
    return model.step(x, u) if model.step else flow(model, x, u, torch.tensor(model.dt)).end


@dataclass(frozen=True)
class Stepping(Record):
    """One step in progress."""

    finished: Tensor
    elapsed: Tensor
    substep: Tensor
    action: Tensor
    state: Tensor

    @staticmethod
    def layout(model: Model) -> Layout["Stepping"]:
        return Layout.of(Stepping, action=model.m, state=model.n)

    def advanced(self, model: Model) -> "Stepping":
        if model.step is not None:
            return self.changed(finished=1, state=model.step(self.state, self.action))
        taken = flow(model, self.state, self.action, self.substep * model.dt)
        retry = ~taken.accurate & (self.substep > SMALLEST_SUBSTEP)
        elapsed, substep = next_substep(self.elapsed, self.substep, retry)
        return Stepping(elapsed == 1, elapsed, substep, self.action, torch.where(retry, self.state, taken.end))


def advance(model: Model, row: Tensor) -> Tensor:
    """The formula that repeats until a `Stepping` is finished."""
    return Stepping.layout(model).unpack(row).advanced(model).pack()
