"""The flow of ẋ = f + g·u under a held action, in pieces of a step that are halved until they are accurate."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .model import Model

TOLERANCE = 1e-8
SMALLEST_PIECE = 2.0**-10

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
class Piece:
    """Where a piece of a step ends, the velocity at both ends, and the estimated error of each entry."""

    end: Tensor
    start_velocity: Tensor
    end_velocity: Tensor
    error: Tensor
    accurate: Tensor


def flow(model: Model, x: Tensor, u: Tensor, duration: Tensor, magnitudes: Tensor | float = 0.0) -> Piece:
    """Errors are judged beside the size of each entry plus its magnitude."""
    first = model.velocity(x, u)
    changes = [torch.zeros_like(first)]  # slopes less the first: steady entries then cost nothing and are exact
    for weights in _STAGES:
        end = x + duration * (sum(weights) * first + torch.tensor(weights) @ torch.stack(changes))
        last = model.velocity(end, u)
        changes.append(last - first)
    error = (duration * (torch.tensor(_ERROR) @ torch.stack(changes))).abs()
    size = x.abs() + end.abs() + 1e-4 * (end - x).abs().max() + magnitudes
    return Piece(end, first, last, error, (error <= TOLERANCE * size).all())


def next_piece(elapsed: Tensor, piece: Tensor, retry: Tensor) -> tuple[Tensor, Tensor]:
    """The share of the step that is done and the next piece's share, after a piece is retried or taken.

    Pieces are powers of two, so they add up to exactly 1.
    """
    done = torch.where(retry, elapsed, elapsed + piece)
    pairs = done / piece / 2
    grown = torch.where(pairs == pairs.floor(), 2 * piece, piece)
    return done, torch.where(retry, piece / 2, torch.where(done == 1, 1.0, grown))


def one_step(model: Model, row: Tensor) -> Tensor:
    """From (state, action) to the next state, in one piece and so with derivatives."""
    x, u = row[: model.n], row[model.n :]
    return model.step(x, u) if model.step else flow(model, x, u, torch.tensor(model.dt)).end


def advance(model: Model, row: Tensor) -> Tensor:
    """A repeating formula that takes (finished, elapsed, piece, action, state) through one step."""
    elapsed, piece, u, x = row[1], row[2], row[3 : 3 + model.m], row[3 + model.m :]
    if model.step is not None:
        return torch.cat([torch.ones(3), u, model.step(x, u)])
    taken = flow(model, x, u, piece * model.dt)
    retry = ~taken.accurate & (piece > SMALLEST_PIECE)
    elapsed, piece = next_piece(elapsed, piece, retry)
    return torch.cat([torch.stack([(elapsed == 1).double(), elapsed, piece]), u, torch.where(retry, x, taken.end)])
