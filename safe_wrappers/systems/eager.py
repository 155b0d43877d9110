"""The backend for models that cannot be compiled: the same formulas, mapped over a batch in torch."""

import ctypes
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats
from .backend import Backend, Routine
from .model import Formula, Model, StateFunction
from .precision import default_to_double

_Callback = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)


def derivative(function: StateFunction, x: Tensor, directions: Tensor) -> Tensor:
    def along(direction: Tensor) -> Tensor:
        rate: Tensor = torch.func.jvp(function, (x.clone(),), (direction.clone(),))[1]
        return rate

    rates: Tensor = torch.func.vmap(along)(directions.T)
    return rates.T


class TorchBackend(Backend):
    def __init__(self, model: Model, example: Tensor) -> None:
        super().__init__(model)
        self.example = example
        self._one_by_one: set[Formula] = set()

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

    def _build(self, formula: Formula, entries: int, repeats: bool, wide: bool) -> Routine:
        return _TorchRoutine(self, formula, entries, repeats)

    def refresh(self) -> bool:
        return True

    def has_tensors(self) -> bool:
        return True

    def is_trainable(self) -> bool:
        model = self.model
        functions = (model.f, model.g, model.h0, model.low, model.high)
        return any(function(self.example).requires_grad for function in functions)


class _TorchRoutine(Routine):
    backend: TorchBackend

    def __init__(self, backend: TorchBackend, formula: Formula, entries: int, repeats: bool) -> None:
        self.backend, self.repeats, self._formula, self._entries = backend, repeats, formula, entries
        self.width = entries
        if not repeats:
            self.width = backend.sample(formula, np.resize(backend.example.numpy(), (1, entries))).shape[1]
        self._callback = _Callback(self._answer)
        self.handle = (ctypes.cast(self._callback, ctypes.c_void_p).value or 0, 0)

    def _answer(self, parameters: int, table_address: int, result_address: int, count: int) -> int:
        try:
            table = _view(table_address, count, self._entries)
            if self.repeats:
                while (running := table[:, 0] == 0).any():
                    table[running] = self.backend.sample(self._formula, table[running])
            elif count:
                _view(result_address, count, self.width)[:] = self.backend.sample(self._formula, table)
        except BaseException as error:  # it cannot cross the kernel that called us; `Routine` raises it again
            self.backend.failure = error
            return 0
        return 1

    def differentiable(self, table: Tensor) -> Tensor:
        table = table.clone()
        if table.requires_grad:
            table.register_hook(lambda gradient: gradient.nan_to_num(0.0, 0.0, 0.0))
        return self.backend.map(self._formula, table)


def _view(address: int, rows: int, columns: int) -> Floats:
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_double)), (rows, columns))
