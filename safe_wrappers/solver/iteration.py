"""The plain iteration on a caller's problem: where it starts, and what is taken from it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import device_for_doubles, first_tensor, to_floats
from .dense_kernels import MULTIPLIERS
from .exact import Solution
from .options import DYS
from .problem import Layout
from .result import Projection
from .splitting import Iterate, Splitting


class PlainRun:
    """Runs on the device of the caller's tensors. `given` is the action, A, b, low, high and the columns."""

    def __init__(self, layout: Layout, given: tuple[Any, ...], solver: DYS, itemsize: int, warm_start: Any) -> None:
        self._layout, self._warm_start, self._device = layout, warm_start, device_for_doubles(first_tensor(*given))
        nominal, A, b, low, high = (layout.tensor(i, given[i], self._device) for i in range(5))
        columns = None if given[5] is None or not layout.k else layout.tensor(5, given[5], self._device)
        A = A if layout.k else nominal.new_zeros(layout.samples, 0, layout.m)
        self._splitting = Splitting(nominal, A, columns, b, low, high, solver.zeta)
        self._limits = solver.max_iterations, solver.tolerance_for(itemsize)

    @torch.no_grad()
    def solve(self) -> tuple[Solution, Iterate]:
        splitting = self._splitting
        y, steps, status = splitting.run(self._first(), *self._limits)
        reports = torch.column_stack([status, steps, splitting.residual(y), splitting.multipliers(y)])
        return Solution(to_floats(splitting.action(y)), to_floats(reports)), y

    def unrolled(self) -> Tensor:
        return self._splitting.action(self._splitting.run(self._first(), *self._limits)[0])

    def one_step(self, result: Projection) -> Tensor:
        return self._splitting.action(self._splitting.step(self._last(result)))

    @torch.no_grad()
    def _last(self, result: Projection) -> Iterate:
        actions, reports = (torch.as_tensor(table).to(self._device) for table in result.solution)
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
            return self._splitting.start(layout.tensor(0, guess, self._device))
        raise ValueError(
            f"warm_start must be a finite action of shape {shape}, or the result for a problem of this size."
        )
