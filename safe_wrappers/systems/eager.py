"""The backend for models that cannot be compiled: the same formulas, mapped over a batch in torch."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats
from .._runtime.compiler.normal import Facts
from .._runtime.interval import Interval
from .._runtime.lock import locked
from .._runtime.precision import default_to_double
from .backend import Backend, PythonRoutine, Routine
from .model import Formula, Model, StateFunction, finite_or


class Estimates:
    """The `Calculus` of code that has no graph."""

    proves = False

    def derivative(self, function: StateFunction, x: Tensor, directions: Tensor) -> Tensor:
        def along(direction: Tensor) -> Tensor:
            rate: Tensor = torch.func.jvp(function, (x.clone(),), (direction.clone(),))[1]
            return rate

        rates: Tensor = torch.func.vmap(along)(directions.T)
        return rates.T

    def bounds(self, function: StateFunction, box: Interval) -> Interval:
        changes = finite_or(self.derivative(function, box.middle, torch.diag(box.width / 2)), 0.0)
        return Interval.around(function(box.middle), changes.abs().sum(dim=1))

    def slopes(self, function: StateFunction, box: Interval, directions: Interval) -> Interval:
        jacobian = finite_or(self.derivative(function, box.middle, torch.eye(len(box.low))), 0.0)
        return Interval.around(jacobian @ directions.middle, jacobian.abs() @ directions.width / 2)

    def when(self, flags: Tensor, values: Tensor) -> Tensor:
        return torch.where(flags, values, 0.0)


class TorchBackend(Backend):
    def __init__(self, model: Model, example: Tensor) -> None:
        super().__init__(model)
        self.example = example
        self._one_by_one: set[Formula] = set()

    @locked
    def map(self, formula: Formula, table: Tensor) -> Tensor:
        apply = partial(formula, self.model)
        with default_to_double():
            if len(table) > 1 and formula not in self._one_by_one:
                try:
                    result: Tensor = torch.func.vmap(apply)(table)
                    return result
                except RuntimeError:  # vmap refuses Python branches on values, and writes into new tensors
                    self._one_by_one.add(formula)
            return torch.stack([apply(row) for row in table])

    @torch.no_grad()
    def sample(self, formula: Formula, table: Floats) -> Floats:
        return self.map(formula, torch.from_numpy(table)).numpy()

    def facts(self, formula: Formula, entries: int) -> Facts:
        count = self.sample(formula, np.resize(self.example.numpy(), (1, entries))).shape[1]
        return Facts(np.ones((count, entries), bool), np.ones(count, bool), np.zeros(count, bool), np.inf)

    def _build(self, formula: Formula, entries: int, repeats: bool) -> Routine:
        return _TorchRoutine(self, formula, entries, repeats)

    def refresh(self) -> bool:
        return True

    def is_trainable(self) -> bool:
        model = self.model
        functions = (model.f, model.g, model.h0, model.low, model.high)
        return any(function(self.example).requires_grad for function in functions)


class _TorchRoutine(PythonRoutine):
    backend: TorchBackend

    def __init__(self, backend: TorchBackend, formula: Formula, entries: int, repeats: bool) -> None:
        example = np.resize(backend.example.numpy(), (1, entries))
        super().__init__(backend, entries, entries if repeats else backend.sample(formula, example).shape[1], repeats)
        self._formula = formula

    def _once(self, table: Floats) -> Floats:
        return self.backend.sample(self._formula, table)

    def differentiable(self, table: Tensor) -> Tensor:
        table = table.clone()
        if table.requires_grad:
            table.register_hook(lambda gradient: gradient.nan_to_num(0.0, 0.0, 0.0))
        return self.backend.map(self._formula, table)
