"""The backend that traces the user's functions once, and compiles each formula around them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import casadi as ca
import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._arrays import Floats, to_floats
from .._runtime.compiler.calculus import GraphCalculus
from .._runtime.compiler.codegen import MachineCode, can_be_wide
from .._runtime.compiler.normal import Facts, NormalForm, branches
from .._runtime.compiler.parameters import ROOM, Parameters
from .._runtime.compiler.recording import Recording
from .._runtime.compiler.simd import LANES
from .._runtime.compiler.symbolic import SX, Untraceable
from .._runtime.compiler.tracer import Tracer
from .._runtime.lock import LOCK, locked
from .backend import Backend, Routine
from .model import Formula, Model

FUNCTIONS = ("f", "g", "h0", "low", "high", "step", "backup")


class CompiledBackend(Backend):
    """Raises `Untraceable` unless the graph agrees with the user's functions at every example state."""

    knows_dynamics = True

    def __init__(self, model: Model, examples: Tensor, varying: set[int]) -> None:
        super().__init__(model)
        actions = torch.linspace(-0.4, 0.3, len(examples) * model.m, dtype=torch.float64).reshape(-1, model.m)
        self._examples = {
            name: (examples, actions) if name == "step" else (examples,) for name in FUNCTIONS if getattr(model, name)
        }
        self.parameters, self.recordings = self.record(varying)
        self.symbols = self.parameters.symbols()
        self._own_values = self.parameters.values[: self.symbols.numel()]
        self._graphs = {name: recording.simplified(self.parameters) for name, recording in self.recordings.items()}
        self._shapes = {name: recording.form.shape for name, recording in self.recordings.items()}
        for name in self.recordings:
            self._verify(name)
        margins = self._graphs["h0"](self.symbols, state := ca.SX.sym("x", model.n))
        split = [branches(margin) for margin in ca.densify(margins).nonzeros()]
        parts = ca.vertcat(*(each for own in split for each in own))
        self.owners = tuple(index for index, own in enumerate(split) for _ in own)
        self._graphs["branches"] = ca.Function("branches", [self.symbols, state], [parts])
        self._shapes["branches"] = (parts.numel(),)

    def record(self, varying: set[int]) -> tuple[Parameters, dict[str, Recording]]:
        """The user's functions as they are now."""
        parameters, recordings = Parameters(varying), {}
        for name, examples in self._examples.items():
            try:
                recordings[name] = Recording.of(getattr(self.model, name), [each[0] for each in examples], parameters)
            except Exception as error:  # the function has run in torch already, so the failure is the tracer's
                raise Untraceable(f"in {name}, {error}") from error
        parameters.refresh()
        return parameters, recordings

    def numbers(self) -> Floats:
        """Those of every recording, end to end."""
        return np.concatenate([each.numbers(self.parameters.values) for each in self.recordings.values()])

    @torch.no_grad()
    def _verify(self, name: str) -> None:
        def in_torch(table: Tensor) -> Floats:
            rows = (row.split(self.recordings[name].form.sizes) for row in table)
            return torch.stack([getattr(self.model, name)(*row).flatten() for row in rows]).numpy()

        table, graph = torch.cat(self._examples[name], dim=1), self._graphs[name]
        expected = in_torch(table)
        if np.isclose(self._evaluate(graph, table.numpy()), expected, 1e-7, 1e-10, equal_nan=True).all():
            return
        # CasADi's own evaluator drops a NaN from a minimum, so it is machine code that must agree. And the largest
        # examples can make any computation ill-conditioned, which shows in how far rounding moves torch's own answer.
        row = ca.SX.sym("row", table.shape[1])
        traced = CompiledRoutine(self, row, graph(self.symbols, row))(table.numpy(), own_parameters=False)
        nudges = torch.from_numpy(np.random.default_rng(0).normal(1, 1e-14, (6, *table.shape)))
        with np.errstate(invalid="ignore"):
            noise = np.abs([in_torch(table * each) - expected for each in nudges]).max(axis=0)
            agrees = np.isclose(traced, expected, 1e-7, 1e-10, equal_nan=True) | (abs(traced - expected) <= 10 * noise)
        if not agrees.all():
            raise Untraceable(f"the trace of {name} does not give its values")

    def _evaluate(self, graph: Any, table: Floats) -> Floats:
        return np.array(graph.map(len(table))(self._own_values, table.T)).T

    def trace(self, formula: Formula, entries: int, keeps_nan: bool = True) -> tuple[SX, SX]:
        tracer = Tracer(self.parameters.capture)  # a formula may have tensors of its own, such as learnable gains
        symbols = self.symbols if keeps_nan else ca.vertcat(0, self.symbols[1:, 0])

        def replay(name: str, *arguments: Tensor) -> Tensor:
            result = self._graphs[name](symbols, ca.vertcat(*(tracer.symbols(value).column() for value in arguments)))
            return tracer.tensor(result, torch.zeros(self._shapes[name]))

        functions: dict[str, Callable[..., Tensor]] = {name: partial(replay, name) for name in self._graphs}
        model = replace(self.model, calculus=GraphCalculus(tracer), **functions)  # type: ignore[arg-type]
        row = ca.SX.sym("row", entries)
        return row, tracer.trace(partial(formula, model), (row, torch.zeros(entries)))

    @locked
    def sample(self, formula: Formula, table: Floats) -> Floats:
        row, result = self.trace(formula, table.shape[1])
        used = ca.sparsify(result).row()  # Jacobians are mostly zeros, which CasADi is slow to hand over
        values = np.zeros((len(table), result.numel()))
        values[:, used] = self._evaluate(ca.Function("sample", [self.symbols, row], [result[used, 0]]), table)
        return values

    @locked
    def facts(self, formula: Formula, entries: int) -> Facts:
        row, result = self.trace(formula, entries, keeps_nan=False)
        return NormalForm(result, row).facts()

    def _build(self, formula: Formula, entries: int, repeats: bool) -> Routine:
        return CompiledRoutine(self, *self.trace(formula, entries), repeats)

    def refresh(self) -> bool:
        return self.parameters.refresh()

    @property
    def stride(self) -> int:
        return 0 if self.parameters.table is None else self.parameters.table.strides[0]

    def fingerprint(self) -> bytes:
        return self._own_values.tobytes()

    def is_trainable(self) -> bool:
        return bool(self.parameters.trainable())


class CompiledRoutine(Routine):
    backend: CompiledBackend

    def __init__(self, backend: CompiledBackend, row: SX, result: SX, repeats: bool = False) -> None:
        self.backend, self.repeats, self.width = backend, repeats, result.numel()
        self._row, self._result = row, ca.cse(result)
        self._symbols = backend.parameters.symbols()
        backend.refresh()
        self.graph = ca.Function("routine", [self._symbols, row], [ca.densify(self._result)])
        self._widens = repeats and can_be_wide(self.graph)
        self._code: dict[tuple[bool, bool], tuple[MachineCode, int]] = {}

    def handle(self, rows: int, own_parameters: bool = True) -> tuple[int, int]:
        parameters = self.backend.parameters
        kind = self._widens and rows >= LANES, own_parameters and parameters.table is not None
        if kind not in self._code:
            with LOCK:
                values = parameters.table if kind[1] and parameters.table is not None else parameters.values
                code = MachineCode(self.graph, self.repeats, kind[0], stride=ROOM * kind[1])
                self._code.setdefault(kind, (code, values.ctypes.data))
        code, address = self._code[kind]
        return code.address, address

    def differentiable(self, table: Tensor) -> Tensor:
        trainable = self.backend.parameters.trainable()
        result: Tensor = _Apply.apply(self, [span for _, span in trainable], table, *(t for t, _ in trainable))
        return result

    @property
    def transposed(self) -> "CompiledRoutine":
        """(row, gradient of the result) → (gradient of the row, gradient of the parameters)."""
        return self.backend.once(self, self._transpose)

    def _transpose(self) -> "CompiledRoutine":
        incoming = ca.SX.sym("incoming", self.width)
        gradients = ca.jtimes(self._result, ca.vertcat(self._row, self._symbols), incoming, True)
        return CompiledRoutine(self.backend, ca.vertcat(self._row, incoming), gradients)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routine: CompiledRoutine, spans: list[slice], table: Tensor, *trainable: Tensor) -> Tensor:
        ctx.routine, ctx.spans = routine, spans
        ctx.save_for_backward(table, *trainable)  # so that torch objects if they change before the backward pass
        return torch.from_numpy(routine(to_floats(table)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        table, *trainable = ctx.saved_tensors
        gradients = torch.from_numpy(ctx.routine.transposed(to_floats(torch.cat([table, incoming], dim=1))))
        gradients = gradients.nan_to_num(0.0, 0.0, 0.0)  # where no derivative exists, as at a disc's centre
        totals = gradients[:, table.shape[1] :].sum(dim=0)
        to_parameters = (totals[span].reshape(t.shape).to(t) for span, t in zip(ctx.spans, trainable, strict=True))
        return None, None, gradients[:, : table.shape[1]], *to_parameters
