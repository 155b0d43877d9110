"""What it takes to run formulas: the interface that the compiled and the torch backend share."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np
from torch import Tensor

from .._arrays import Floats
from .._runtime import call_kernels as kernels
from .._runtime.compiler.normal import Facts
from .._runtime.lock import LOCK, locked
from .integrator import Stepping, advance
from .model import Formula, Model, margins_at

T = TypeVar("T")

_Callback = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)


class Routine(ABC):
    """A formula that is ready to run over the rows of a table, from Python or from a numba kernel.

    Attributes:
        width: Entries in each row of the result.
    """

    width: int
    repeats: bool
    backend: "Backend"

    @abstractmethod
    def handle(self, rows: int, own_parameters: bool = True) -> tuple[int, int]:
        """What `kernels.run` needs to call it, in the form that is fastest for about this many rows at a time.

        With `own_parameters`, each row reads those that lie `backend.stride` bytes after the last row's.
        """

    def __call__(self, table: Floats, own_parameters: bool = True) -> Floats:
        """Run on a contiguous (batch, entries) table. A repeating routine works in place."""
        result = table if self.repeats else np.empty((len(table), self.width))
        try:
            kernels.run_from_python(*self.handle(len(table), own_parameters), table, result)
        except kernels.RoutineFailed:
            raise self.backend.failure from None
        return result

    @abstractmethod
    def differentiable(self, table: Tensor) -> Tensor:
        """The same result, with gradients to the table and to the model's parameters."""


class PythonRoutine(Routine):
    """A routine that kernels reach through a call back into Python."""

    def __init__(self, backend: "Backend", entries: int, width: int, repeats: bool) -> None:
        self.backend, self._entries, self.width, self.repeats = backend, entries, width, repeats
        self._callback = _Callback(self._answer)

    def handle(self, rows: int, own_parameters: bool = True) -> tuple[int, int]:
        return ctypes.cast(self._callback, ctypes.c_void_p).value or 0, 0

    @abstractmethod
    def _once(self, table: Floats) -> Floats:
        """The formula on each row."""

    @locked
    def _answer(self, parameters: int, table_address: int, result_address: int, count: int) -> int:
        try:
            table = _view(table_address, count, self._entries)
            if self.repeats:
                while (running := table[:, 0] == 0).any():
                    table[running] = self._once(table[running])
            elif count:
                _view(result_address, count, self.width)[:] = self._once(table)
        except BaseException as error:  # it cannot cross the kernel that called us; `Routine` raises it again
            self.backend.failure = error
            return 0
        return 1


def _view(address: int, rows: int, columns: int) -> Floats:
    return np.frombuffer(memoryview((ctypes.c_double * (rows * columns)).from_address(address))).reshape(rows, columns)


class Backend(ABC):
    """Turns formulas into routines, and remembers whatever has been built for one model."""

    failure: BaseException = RuntimeError("The model was interrupted.")
    typical_states: Floats | None = None
    """For a simulator, which may misbehave far from these."""
    knows_dynamics = False
    """Whether they have a graph. Code that cannot be traced has none, and nor has a simulator."""

    def __init__(self, model: Model) -> None:
        self.model, self.owners = model, tuple(range(model.k))
        self._built: dict[Hashable, Any] = {}

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` gave the first time that it was asked for under this key."""
        if key not in self._built:
            with LOCK:
                if key not in self._built:
                    self._built[key] = build()
        return cast(T, self._built[key])

    def forget(self, key: Hashable) -> None:
        self._built.pop(key, None)

    def routine(self, formula: Formula, entries: int, *, repeats: bool = False) -> Routine:
        """With `repeats`, the formula is applied to each row again and again until its first entry is set."""
        return self.once(formula, lambda: self._build(formula, entries, repeats))

    def margins(self, states: Floats) -> Floats:
        return self.routine(margins_at, self.model.n)(states, own_parameters=False)

    def next_states(self, states: Floats, actions: Floats) -> Floats:
        """Where each row of states is after one step under its action."""
        layout = self.once(Stepping, lambda: Stepping.layout(self.model))
        table, state = np.zeros((len(states), layout.size)), layout.span("state")
        table[:, layout.span("substep")], table[:, layout.span("action")], table[:, state] = 1.0, actions, states
        return self.routine(advance, layout.size, repeats=True)(table, own_parameters=False)[:, state]

    @abstractmethod
    def _build(self, formula: Formula, entries: int, repeats: bool) -> Routine: ...

    @abstractmethod
    def sample(self, formula: Formula, table: Floats) -> Floats:
        """Run a formula that is needed only once, and so is not worth compiling."""

    @abstractmethod
    def facts(self, formula: Formula, entries: int) -> Facts:
        """With no graph, everything may depend on everything."""

    @abstractmethod
    def refresh(self) -> bool:
        """Take in changes to the model's tensors. False means that the backend must be built anew."""

    @property
    def stride(self) -> int:
        """Zero, unless each row of a batch has parameters of its own; see `family`."""
        return 0

    def fingerprint(self) -> bytes:
        """Changes with the values of the tensors in the model's graph."""
        return b""

    @abstractmethod
    def is_trainable(self) -> bool:
        """Whether the model may hold a tensor that requires a gradient."""
