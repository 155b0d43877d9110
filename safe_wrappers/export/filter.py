"""A filter's `step` as an ONNX graph: the formulas that the filter itself runs, with a loop round those that repeat."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .._runtime.compiler import traced
from .._runtime.records import Layout
from ..filters import SafetyFilter
from ..filters.kernels import HALF_FLOAT32_STEP
from ..filters.program import Mode
from ..filters.result import STATUSES
from ..filters.step import Answer, Sample
from ..guard.search import ACCEPTED
from ..solver import pivoting
from ..solver.dense_kernels import MULTIPLIERS, STEPS, TOLERANCE, ZETA
from ..solver.options import tuning
from ..status import Status
from ..systems import System
from ..systems.model import finite_or
from .formulas import evaluate
from .graph import DOUBLE, FLOAT, Value


def check_exportable(filter: SafetyFilter) -> None:
    system = filter.system
    if not filter.guard:
        raise ValueError(
            "This filter has no guard, so the export would promise nothing. Leave out guard=False, or --no-guard."
        )
    if not isinstance(system, System):
        raise ValueError("A swarm's guard cannot be exported: it searches for neighbours. Run the filter in Python.")
    if system.simulated:
        raise ValueError("This guard steps a simulator, which cannot be exported. Use a known or a learned model.")
    if not system.compiled:
        raise ValueError("A model that cannot be compiled cannot be exported. Mend what its SlowModelWarning names.")
    if not filter.settings()["solver"].exact_finish:
        raise ValueError("The export solves exactly, which this filter does not. Use a solver with exact_finish=True.")


def filtered(filter: SafetyFilter, state: Value, nominal: Value) -> tuple[Value, Value]:
    """The action and the status, as float64 tables. A graph cannot raise, so values that are not finite are UNSAFE."""
    program: Any = filter.program()
    (step, follow), backend, layout = program.step(Mode.GUARD), program.system.backend(), program.sample
    plans, parameters, graph = follow.routine(backend).graph, backend.parameters.values, state.graph
    (n, m), plan, searched = (backend.model.n, backend.model.m), step.guard.plan.size, layout.span("search").stop

    def apply(formula: Callable[[Tensor], Tensor], entries: int, table: Value) -> Value:
        return evaluate(traced(formula, entries), table)

    def leading(formula: Callable[[Tensor], Tensor], entries: int, changed: int, table: Value) -> Value:
        return table.graph.beside(apply(formula, entries, table), table.columns(changed))

    def next_plan(table: Value) -> Value:
        """The search comes first here, since a loop tests the first column."""
        ended = table.graph.repeat(table.columns(layout.size), _is_zero, lambda each: evaluate(plans, each, parameters))
        decided = apply(step.decide, plan + layout.size, table.graph.beside(ended, table.columns(0, layout.size)))
        return table.graph.beside(decided.columns(plan), table.columns(searched, layout.size), decided.columns(0, plan))

    cleaned = apply(_finite, n + m, graph.beside(state, nominal))
    samples = evaluate(program.pose.graph, cleaned.columns(1), parameters)
    if not step.guard.choices:
        solver = _Solver(layout, tuple(tuning(program.method.solver).tolist()))
        pivots, problem = map(sum, solver.sizes)
        pivot = partial(leading, solver.pivot, pivots + problem, pivots)
        solved = graph.repeat(apply(solver.begin, layout.size, samples), _is_zero, pivot)
        samples = apply(solver.finish, layout.size + pivots + problem, graph.beside(samples, solved))
    searches = graph.beside(samples, apply(step.start, layout.size, samples))
    samples = graph.repeat(searches, lambda stage: stage < float(ACCEPTED), next_plan).columns(0, layout.size)
    answers, answer = apply(step.conclude, layout.size, samples), Answer.layout(m)
    low, high = (samples.columns(span.start, span.stop) for span in map(layout.span, ("low", "high")))
    action, code = (answers.columns(span.start, span.stop) for span in map(answer.span, ("action", "code")))
    return _within_after_rounding(action, low, high), apply(_status, 2, graph.beside(cleaned.columns(0, 1), code))


def _is_zero(entry: Value) -> Value:
    return entry.then("Equal", 0.0)


def _finite(row: Tensor) -> Tensor:
    return torch.cat([~(row.abs() < math.inf).all()[None], finite_or(row, 0.0)])


def _status(row: Tensor) -> Tensor:
    return torch.where(row[:1] > 0, Status.UNSAFE, row[1:].fmod(STATUSES))


def _within_after_rounding(action: Value, low: Value, high: Value) -> Value:
    rounded = action.then("Cast", to=FLOAT).then("Cast", to=DOUBLE)
    inwards = (rounded < low).then("Cast", to=DOUBLE) - (rounded > high).then("Cast", to=DOUBLE)
    return action + inwards * HALF_FLOAT32_STEP * action.then("Abs")  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Solver:
    """`pivoting` as formulas, in place of the solver's kernel."""

    sample: Layout[Sample]
    tuning: tuple[float, ...]

    @cached_property
    def sizes(self) -> list[list[int]]:
        """Of the fields of `Pivots`, and of `Constraints`."""
        given, pivots = self._begin(torch.zeros(self.sample.size, dtype=torch.float64))
        return [[field.numel() for field in record] for record in (pivots, given)]

    def begin(self, row: Tensor) -> Tensor:
        given, pivots = self._begin(row)
        return _packed((*pivots, *given))

    def pivot(self, row: Tensor) -> Tensor:
        return _packed(pivoting.pivot(*self._unpacked(row)))

    def finish(self, row: Tensor) -> Tensor:
        """From a sample and its last pivots, to the sample with its solution."""
        sample = self.sample.unpack(row)
        action, status, multipliers = pivoting.finish(*self._unpacked(row[self.sample.size :]), self.tuning[TOLERANCE])
        report = torch.cat([status, torch.zeros(MULTIPLIERS - 1), multipliers[0]])
        return sample.changed(qp=sample.qp.changed(solution=action[0], report=report)).pack()

    def _begin(self, row: Tensor) -> tuple[pivoting.Constraints, pivoting.Pivots]:
        qp = self.sample.unpack(row[None]).qp
        return pivoting.begin(qp.target, qp.A, qp.b, qp.low, qp.high, self.tuning[ZETA], int(self.tuning[STEPS]))

    def _unpacked(self, row: Tensor) -> tuple[pivoting.Constraints, pivoting.Pivots]:
        halves = row[None].split([sum(sizes) for sizes in self.sizes], dim=1)
        pivots, given = (half.split(sizes, dim=1) for half, sizes in zip(halves, self.sizes, strict=True))
        flat = pivoting.Constraints(*given)
        return flat._replace(normals=flat.normals.unflatten(1, (-1, flat.nominal.shape[1]))), pivoting.Pivots(*pivots)


def _packed(fields: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([field.flatten() for field in fields])
