"""Derivatives and bounds for a formula that is being traced, worked out on its graph."""

from collections.abc import Callable
from typing import TypeAlias

import casadi as ca
import torch
from torch import Tensor

from ..interval import Interval
from .enclosure import Enclosure
from .normal import NormalForm
from .ranges import ZERO, Range
from .schedule import only_when
from .symbolic import SX, Symbolic, elementwise
from .tracer import Tracer

StateFunction: TypeAlias = Callable[[Tensor], Tensor]


class GraphCalculus:
    """See `model.Calculus`."""

    proves = True

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._graphs: dict[StateFunction, NormalForm] = {}

    def derivative(self, function: StateFunction, x: Tensor, directions: Tensor) -> Tensor:
        (values, point), along = self._traced(function, x), self._tracer.symbols(directions).matrix()
        # A Jacobian uses sparsity, and pays when there are as many directions as entries.
        rates = ca.jacobian(values, point) @ along if along.is_square() else ca.jtimes(values, point, along)
        rates = ca.substitute(rates, point, self._tracer.symbols(x).column())
        return self._tracer.tensor(Symbolic.from_matrix(rates).column(), torch.zeros(rates.shape))

    def bounds(self, function: StateFunction, box: Interval) -> Interval:
        return self._interval(self._enclosure(function, box).values(), -1)

    def slopes(self, function: StateFunction, box: Interval, directions: Interval) -> Interval:
        given, count = self._ranges(directions), directions.low.shape[1]
        rows = (enumerate(given[start : start + count]) for start in range(0, len(given), count))
        seeds = [{j: each for j, each in row if not (each.is_point and each.low.is_zero())} for row in rows]
        slopes = self._enclosure(function, box).slopes(seeds)
        return self._interval([row.get(j, ZERO) for row in slopes for j in range(count)], -1, count)

    def when(self, flags: Tensor, values: Tensor) -> Tensor:
        chosen = elementwise(
            only_when, self._tracer.symbols(flags), self._tracer.symbols(values), next(self._tracer.marks)
        )
        return self._tracer.tensor(chosen.column(), torch.zeros(chosen.shape))

    def _traced(self, function: StateFunction, example: Tensor) -> tuple[SX, SX]:
        point = ca.SX.sym("z", len(example))
        return self._tracer.symbols(function(self._tracer.tensor(point, example))).column(), point

    def _enclosure(self, function: StateFunction, box: Interval) -> Enclosure:
        if function not in self._graphs:
            self._graphs[function] = NormalForm(*self._traced(function, box.low))
        return Enclosure(self._graphs[function], self._ranges(box))

    def _ranges(self, box: Interval) -> list[Range]:
        low, high = (ca.densify(self._tracer.symbols(end).column()).nonzeros() for end in (box.low, box.high))
        return [Range(a, a if ca.is_equal(a, b, 2) else b) for a, b in zip(low, high, strict=True)]

    def _interval(self, ranges: list[Range], *shape: int) -> Interval:
        ends = ca.vertcat(*(each.low for each in ranges)), ca.vertcat(*(each.high for each in ranges))
        return Interval(*(self._tracer.tensor(end, torch.zeros(len(ranges))).reshape(shape) for end in ends))
