"""The backend that traces the user's functions once, and compiles each formula around them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import casadi as ca
import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook

from ..._arrays import Floats, to_floats
from ..backend import Backend, Routine
from ..model import Facts, Formula, Model
from .calculus import GraphCalculus
from .codegen import MachineCode, can_be_wide
from .lanes import LANES
from .normal import NormalForm, branches
from .parameters import Parameters
from .symbolic import SX, Untraceable
from .tracer import Tracer


class CompiledBackend(Backend):
    """Raises `Untraceable` unless the graph agrees with the user's functions at the example states."""

    knows_dynamics = True

    def __init__(self, model: Model, examples: Tensor, varying: set[int], modules: list[Module]) -> None:
        super().__init__(model)
        self.parameters = Parameters(varying)
        actions = torch.linspace(-0.4, 0.3, len(examples) * model.m, dtype=torch.float64).reshape(-1, model.m)
        names = [name for name in ("f", "g", "h0", "low", "high", "step", "backup") if getattr(model, name)]
        arguments = {name: (examples, actions) if name == "step" else (examples,) for name in names}

        for module in modules:
            self.parameters.watch_module(module)
        with register_module_forward_pre_hook(self.parameters.watch_module):
            traces = {name: self._trace_function(name, *arguments[name]) for name in names}
        state, margins = traces["h0"]
        traces["branches"] = state, ca.vertcat(*(each for margin in margins.nonzeros() for each in branches(margin)))
        self.symbols = self.parameters.symbols()
        self._own_values = self.parameters.values[: self.symbols.numel()]
        self.parameters.refresh()
        self._graphs = {
            name: ca.Function(name, [self.symbols, *inputs], [out]) for name, (inputs, out) in traces.items()
        }
        self._shapes = {name: self._verify(name, *arguments[name]) for name in names}
        self._shapes["branches"] = torch.Size([traces["branches"][1].numel()])

    def _trace_function(self, name: str, *examples: Tensor) -> tuple[list[SX], SX]:
        inputs = [(ca.SX.sym("x", example.shape[1]), example[0].clone()) for example in examples]
        try:
            result = Tracer(self.parameters.capture).trace(getattr(self.model, name), *inputs)
        except Exception as error:  # the function has run in torch already, so the failure is the tracer's
            raise Untraceable(f"in {name}, {error}") from error
        return [symbols for symbols, _ in inputs], result

    @torch.no_grad()
    def _verify(self, name: str, *examples: Tensor) -> torch.Size:
        expected = torch.stack([getattr(self.model, name)(*row) for row in zip(*examples, strict=True)])
        traced = self._evaluate(self._graphs[name], *(example.numpy() for example in examples))
        agrees = np.isclose(traced, expected.reshape(traced.shape), rtol=1e-7, atol=1e-10, equal_nan=True)
        if agrees.all(axis=1).mean() < 0.6:  # the largest examples can make any computation ill-conditioned
            raise Untraceable(f"the trace of {name} does not give its values")
        return expected.shape[1:]

    def _evaluate(self, graph: Any, *tables: Floats) -> Floats:
        return np.array(graph.map(len(tables[0]))(self._own_values, *(table.T for table in tables))).T

    def trace(self, formula: Formula, entries: int) -> tuple[SX, SX]:
        tracer = Tracer(self.parameters.capture)  # a formula may have tensors of its own, such as learnable gains

        def replay(name: str, *arguments: Tensor) -> Tensor:
            result = self._graphs[name](self.symbols, *(tracer.symbols(value).column() for value in arguments))
            return tracer.tensor(result, torch.zeros(self._shapes[name]))

        functions: dict[str, Callable[..., Tensor]] = {name: partial(replay, name) for name in self._graphs}
        model = replace(self.model, calculus=GraphCalculus(tracer), **functions)  # type: ignore[arg-type]
        row = ca.SX.sym("row", entries)
        return row, tracer.trace(partial(formula, model), (row, torch.zeros(entries)))

    def sample(self, formula: Formula, table: Floats) -> Floats:
        row, result = self.trace(formula, table.shape[1])
        used = ca.sparsify(result).row()  # Jacobians are mostly zeros, which CasADi is slow to hand over
        values = np.zeros((len(table), result.numel()))
        values[:, used] = self._evaluate(ca.Function("sample", [self.symbols, row], [result[used, 0]]), table)
        return values

    def facts(self, formula: Formula, entries: int) -> Facts:
        row, result = self.trace(formula, entries)
        return NormalForm(result, row).facts()

    def _build(self, formula: Formula, entries: int, repeats: bool) -> Routine:
        return CompiledRoutine(self, *self.trace(formula, entries), repeats)

    def refresh(self) -> bool:
        return self.parameters.refresh()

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
        self._code: dict[bool, MachineCode] = {}
        self._parameters = backend.parameters.values.ctypes.data

    def handle(self, rows: int) -> tuple[int, int]:
        if (wide := self._widens and rows >= LANES) not in self._code:
            self._code[wide] = MachineCode(self.graph, self.repeats, wide)
        return self._code[wide].address, self._parameters

    def differentiable(self, table: Tensor) -> Tensor:
        trainable = self.backend.parameters.trainable()
        result: Tensor = _Apply.apply(self, [span for _, span in trainable], table, *(t for t, _ in trainable))
        return result

    @cached_property
    def transposed(self) -> "CompiledRoutine":
        """(row, gradient of the result) → (gradient of the row, gradient of the parameters)."""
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
