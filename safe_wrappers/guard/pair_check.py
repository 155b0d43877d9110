"""One step of two agents' plans, judged by the margins between them."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .._runtime.interval import Interval
from .._runtime.records import Layout, Record
from ..systems import Backend, Model, System
from ..systems.model import StateFunction
from ..systems.structure import Structure
from .clearance import Margins, judge
from .path import Course, Progress, next_arc
from .plan import FAILED, FOR_HORIZON
from .rounding import rounding_tolerance


@dataclass(frozen=True)
class PairCheck(Record):
    """`swarm_kernels` fills these fields by position. Each vector has the two agents' entries end to end."""

    verdict: Tensor  # zero while it runs
    elapsed: Tensor
    substep: Tensor
    least_clearance: Tensor  # clearance to keep, unless the pair has less at present
    action: Tensor
    state: Tensor
    present: Tensor  # the state that the plans start from
    magnitudes: Tensor
    course: Course

    @staticmethod
    def layout(model: Model) -> Layout["PairCheck"]:
        n = model.n
        return Layout.of(PairCheck, action=model.m, state=n, present=n, magnitudes=n, course=Course.layout(model))


@dataclass(frozen=True)
class CheckPair:
    """The formula that takes a pair check one substep further. Margins that are crossed already do not count."""

    structure: Structure
    symmetric: bool

    @staticmethod
    def of(pair: System) -> "CheckPair":
        backend = pair.backend()
        return CheckPair(pair.structure, backend.once(_is_symmetric, lambda: _is_symmetric(backend)))

    def __call__(self, model: Model, row: Tensor) -> Tensor:
        if not self.symmetric:
            model = replace(model, branches=partial(_in_both_orders, model.branches))
        now = PairCheck.layout(model).unpack(row)
        present = Margins.over(
            model, Interval(now.present, now.present), rounding_tolerance(now.present, now.magnitudes)
        ).clearance
        least_clearance = torch.where(present < 0, -math.inf, torch.minimum(present, now.least_clearance))
        progress = Progress(now.elapsed, now.substep, now.state, now.course)
        arc = next_arc(model, self.structure, progress, now.action, now.magnitudes)
        judged = judge(model, arc, rounding_tolerance(now.state, now.magnitudes), least_clearance, -math.inf)
        after, ends = arc.next(model, judged.halve)
        verdict = torch.where(judged.failed, FAILED, torch.where(ends, FOR_HORIZON, 0.0))
        return replace(now, verdict=verdict, **vars(after)).pack()


def _in_both_orders(margins: StateFunction, x: Tensor) -> Tensor:
    return torch.cat([margins(x), margins(x.roll(len(x) // 2))])


def _is_symmetric(backend: Backend) -> bool:
    def difference(model: Model, x: Tensor) -> Tensor:
        return _in_both_orders(model.h0, x).reshape(2, -1).diff(dim=0)[0]

    return bool(backend.facts(difference, backend.model.n).vanishes.all())
