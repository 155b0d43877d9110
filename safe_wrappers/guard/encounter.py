"""One step of two agents' plans, judged by the margins between them."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..systems import Backend, Model, System
from ..systems.interval import Interval
from ..systems.model import Record, StateFunction
from ..systems.structure import Structure
from .clearance import Margins, judge
from .kernels import FAILED, FOR_HORIZON
from .path import Course, Progress, next_arc
from .rounding import room_at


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
    course: Tensor  # packed


@dataclass(frozen=True)
class FollowEncounter:
    """The formula that takes an encounter one piece further. Margins that are crossed already do not count."""

    structure: Structure
    symmetric: bool

    @staticmethod
    def of(pair: System) -> "FollowEncounter":
        backend = pair.backend()
        return FollowEncounter(pair.structure, backend.once(_is_symmetric, lambda: _is_symmetric(backend)))

    def __call__(self, model: Model, row: Tensor) -> Tensor:
        if not self.symmetric:
            model = replace(model, branches=partial(_in_both_orders, model.branches))
        now = Encounter.unpack(row, self._shapes(model))
        present = Margins.over(
            model, Interval(now.present, now.present), room_at(now.present, now.magnitudes)
        ).clearance
        floor = torch.where(present < 0, -math.inf, torch.minimum(present, now.floor))
        progress = Progress(now.elapsed, now.piece, now.state, Course.unpack(now.course, Course.shapes(model)))
        arc = next_arc(model, self.structure, progress, now.action, now.magnitudes)
        judged = judge(model, arc, room_at(now.state, now.magnitudes), floor, -math.inf)
        after, ends = arc.next(model, judged.halve)
        verdict = torch.where(judged.failed, FAILED, torch.where(ends, FOR_HORIZON, 0.0))
        return replace(now, verdict=verdict, **vars(after) | {"course": after.course.pack()}).pack()

    def size(self, model: Model) -> int:
        return sum(map(math.prod, self._shapes(model)))

    def _shapes(self, model: Model) -> list[tuple[int, ...]]:
        return [*[()] * 4, (model.m,), *[(model.n,)] * 3, (sum(map(math.prod, Course.shapes(model))),)]


def _in_both_orders(margins: StateFunction, x: Tensor) -> Tensor:
    return torch.cat([margins(x), margins(x.roll(len(x) // 2))])


def _is_symmetric(backend: Backend) -> bool:
    def difference(model: Model, x: Tensor) -> Tensor:
        return _in_both_orders(model.h0, x).reshape(2, -1).diff(dim=0)[0]

    return bool(backend.facts(difference, backend.model.n).vanishes.all())
