"""The plain iteration on a caller's problem: where it starts, and what is taken from it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import to_floats
from .batch_kernels import MULTIPLIERS
from .exact import Solution
from .options import DYS
from .problem import Layout, Problem
from .result import Projection
from .splitting import Iterate, Splitting


class PlainRun:
    """Runs on the problem's tables or, for gradients, on those of the arguments `given` that are tensors."""

    def __init__(
        self,
        layout: Layout,
        problem: Problem,
        solver: DYS,
        itemsize: int,
        warm_start: Any,
        given: tuple[Any, ...] = (None,) * 5,
    ) -> None:
        def table(values: Any, i: int, *entries: int) -> Tensor:
            tensor = given[i] if i < len(given) else None
            source = tensor.to("cpu", torch.float64).expand(layout.full[i]) if isinstance(tensor, Tensor) else values
            return torch.as_tensor(source).reshape(len(values), *entries).expand(layout.samples, *entries)

        layout.check(problem)
        k, m, rows = layout.k, layout.m, (layout.k, layout.width)
        nominal, low, high = table(problem.nominal, 0, m), table(problem.low, 3, m), table(problem.high, 4, m)
        A = table(problem.A, 1, *rows) if k else nominal.new_zeros(layout.samples, 0, m)
        columns = table(problem.columns, 5, *rows) if problem.columns.size else None
        self._splitting = Splitting(nominal, A, columns, table(problem.b, 2, k), low, high, solver.zeta)
        self._layout, self._warm_start = layout, warm_start
        self._limits = solver.max_iterations, solver.tolerance_for(itemsize)

    def solve(self) -> tuple[Solution, Iterate]:
        splitting = self._splitting
        y, steps, status = splitting.run(self._first(), *self._limits)
        reports = torch.column_stack([status, steps, splitting.residual(y), splitting.multipliers(y)])
        return Solution(splitting.action(y).numpy(), reports.numpy()), y

    def unrolled(self) -> Tensor:
        return self._splitting.action(self._splitting.run(self._first(), *self._limits)[0])

    def one_step(self, result: Projection) -> Tensor:
        return self._splitting.action(self._splitting.step(self._last(result)))

    @torch.no_grad()
    def _last(self, result: Projection) -> Iterate:
        actions, reports = map(torch.from_numpy, result.solution)
        return result.iterate or self._splitting.fixed_point(actions, reports[:, MULTIPLIERS:])

    def _first(self) -> Iterate:
        layout, start = self._layout, self._warm_start
        if start is None:
            return self._splitting.start()
        shape = (*layout.batch, layout.m)
        if isinstance(start, Projection):
            if start.action.shape == shape and start.solution.reports.shape[1] == MULTIPLIERS + layout.k:
                return self._last(start)
        elif (guess := to_floats(start)).shape == shape and np.isfinite(guess).all():
            return self._splitting.start(torch.from_numpy(guess.reshape(layout.samples, layout.m)))
        raise ValueError(
            f"warm_start must be a finite action of shape {shape}, or the result for a problem of this size."
        )
