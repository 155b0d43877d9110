"""One step of two agents' plans, judged by the margins between them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..systems import Model
from ..systems.integrator import next_piece
from ..systems.model import Record
from ..systems.structure import Structure
from .kernels import CERTIFIED, FAILED
from .margins import Margins
from .piece import attempt


@dataclass(frozen=True)
class Encounter(Record):
    """`swarm_kernels` fills these fields by position. Each vector has the two agents' entries end to end."""

    verdict: Tensor  # zero while it runs
    elapsed: Tensor
    piece: Tensor
    floor: Tensor  # clearance to keep, unless the pair has less at present
    action: Tensor
    state: Tensor
    present: Tensor  # the state that the plans start from
    magnitudes: Tensor


@dataclass(frozen=True)
class FollowEncounter:
    """The formula that takes an encounter one piece further. Margins that are crossed already do not count."""

    structure: Structure

    def __call__(self, model: Model, row: Tensor) -> Tensor:
        now = Encounter.unpack(row, [*[()] * 4, (model.m,), *[(model.n,)] * 3])
        present = Margins.at(model, now.present, now.magnitudes).clearance
        floor = torch.where(present < 0, -math.inf, torch.minimum(present, now.floor))
        tried = attempt(model, self.structure, now.state, now.action, now.piece, now.magnitudes, floor)
        retry, failed = tried.outcome((tried.clearance >= floor).all())
        elapsed, piece = next_piece(now.elapsed, now.piece, retry)
        verdict = torch.where(failed, FAILED, torch.where(elapsed == 1, CERTIFIED, 0.0))
        state = torch.where(retry, now.state, tried.state)
        return replace(now, verdict=verdict, elapsed=elapsed, piece=piece, state=state).pack()

    def size(self, model: Model) -> int:
        return 4 + model.m + 3 * model.n
