"""A filter's step as an ONNX graph: the formulas that the filter itself runs, with a loop around those that repeat."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..filters import SafetyFilter
from ..filters.kernels import BACKUP, HALF_FLOAT32_STEP, UNSAFE
from ..filters.program import Constraints, Method
from ..filters.rows import Rows
from ..filters.sidestep import sidestepped
from ..guard import kernels as guarding
from ..guard.backup import nearest_choice
from ..guard.plan import Plan
from ..guard.search import Given, Guard, Search
from ..solver import pivoting
from ..solver.dense_kernels import CORRECTED, STEPS, TOLERANCE, ZETA
from ..solver.options import tuning
from ..systems import System
from ..systems.compiler import traced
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
    (guard, plans), parameters = program.guarding, program.rows.backend.parameters.values
    step, graph, m = _Step(guard, program.method), state.graph, guard.m

    def apply(formula: Callable[[Tensor], Tensor], entries: int, *tables: Value) -> Value:
        return evaluate(traced(formula, entries), tables[0].graph.beside(*tables))

    def leading(formula: Callable[[Tensor], Tensor], entries: int, changed: int, table: Value) -> Value:
        return table.graph.beside(apply(formula, entries, table), table.columns(changed))

    cleaned = apply(_finite, m + guard.n, nominal, state)
    invalid, inputs = cleaned.columns(0, 1), cleaned.columns(1)
    rows = evaluate(program.rows.graph, inputs.columns(m), parameters).columns(Rows.start(m))
    given, size = graph.beside(inputs, rows), guard.sizes[2]

    if guard.choices:
        proposal = apply(step.choose, size, given)
    else:
        pivots, problem = map(sum, step.sizes)
        solving = graph.repeat(
            apply(step.begin, size, given), _is_zero, partial(leading, step.pivot, pivots + problem, pivots)
        )
        proposal = apply(step.finish, pivots + problem, solving)

    def next_plan(table: Value) -> Value:
        start, end = guard.sizes[0], sum(guard.sizes[:2])
        ended = table.graph.repeat(
            table.columns(start, end), _is_zero, lambda plan: evaluate(plans.graph, plan, parameters)
        )
        return leading(guard, end + size, end, table.graph.beside(table.columns(0, start), ended, table.columns(end)))

    searches = apply(step.start_search, size, proposal.columns(1), given.columns(m))
    searches = graph.repeat(searches, lambda stage: stage < float(guarding.ACCEPTED), next_plan)
    entries = 2 + m + sum(guard.sizes)
    result = apply(step.conclude, entries, invalid, proposal.columns(0, 1), inputs.columns(0, m), searches)
    action, low, high = (result.columns(start, start + m) for start in (0, m, 2 * m))
    return _within_after_rounding(action, low, high), result.columns(3 * m)


def _is_zero(entry: Value) -> Value:
    return entry.then("Equal", 0.0)


def _finite(row: Tensor) -> Tensor:
    return torch.cat([~(row.abs() < math.inf).all()[None], finite_or(row, 0.0)])


def _within_after_rounding(action: Value, low: Value, high: Value) -> Value:
    rounded = action.then("Cast", to=FLOAT).then("Cast", to=DOUBLE)
    inwards = (rounded < low).then("Cast", to=DOUBLE) - (rounded > high).then("Cast", to=DOUBLE)
    return action + inwards * HALF_FLOAT32_STEP * action.then("Abs")  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Step:
    """Formulas that pass a state from the rows to the solver, and from there to the guard."""

    guard: Guard
    method: Method

    @cached_property
    def sizes(self) -> list[list[int]]:
        """Of the fields of `Pivots`, and of `Constraints`."""
        given, pivots = self._begin(torch.zeros(self.guard.sizes[2], dtype=torch.float64))
        return [[field.numel() for field in record] for record in (pivots, given)]

    def choose(self, row: Tensor) -> Tensor:
        """As `finish` does, gives a status and a proposal."""
        return torch.cat([torch.zeros(1), nearest_choice(self.guard.choices, row[: self.guard.m])])

    def begin(self, row: Tensor) -> Tensor:
        given, pivots = self._begin(row)
        return _packed((*pivots, *given))

    def pivot(self, row: Tensor) -> Tensor:
        return _packed(pivoting.pivot(*self._unpacked(row)))

    def finish(self, row: Tensor) -> Tensor:
        action, status, _ = pivoting.finish(*self._unpacked(row), float(tuning(self.method.solver)[TOLERANCE]))
        return _packed((status.double(), action))

    def start_search(self, given: Tensor) -> Tensor:
        guard = self.guard
        search = Search.zeros(guard.shapes[0]).go_to(guarding.PROPOSE, tries=-1)
        plan = Plan.zeros(guard.shapes[1]).changed(verdict=guarding.FAILED)
        return torch.cat([guard(torch.cat([search.pack(), plan.pack(), given])), given])

    def conclude(self, row: Tensor) -> Tensor:
        """Gives the action, its bounds and the status."""
        guard = self.guard
        invalid, status, nominal, searching, _, fixed = row.split([1, 1, guard.m, *guard.sizes])
        search, given = Search.unpack(searching, guard.shapes[0]), Given.unpack(fixed, guard.shapes[2])
        status = torch.maximum(status, CORRECTED * (given.proposal != nominal).any())
        status = torch.where(search.stage == guarding.CHANGED, BACKUP, status)
        status = torch.where((search.stage == guarding.LOST) | (invalid > 0), UNSAFE, status)
        return torch.cat([search.action, given.low, given.high, status])

    def _begin(self, row: Tensor) -> tuple[pivoting.Constraints, pivoting.Pivots]:
        given, method = Given.unpack(row[None], self.guard.shapes[2]), self.method
        nominal, rows = given.proposal, Constraints(given.A, given.b, given.low, given.high)
        if method.sidestep:
            nominal = sidestepped(nominal, rows, self.guard.m, method.sidestep)
        settings = tuning(method.solver).tolist()
        return pivoting.begin(nominal, *rows, settings[ZETA], int(settings[STEPS]))

    def _unpacked(self, row: Tensor) -> tuple[pivoting.Constraints, pivoting.Pivots]:
        halves = row[None].split([sum(sizes) for sizes in self.sizes], dim=1)
        pivots, given = (half.split(sizes, dim=1) for half, sizes in zip(halves, self.sizes, strict=True))
        flat = pivoting.Constraints(*given)
        return flat._replace(normals=flat.normals.unflatten(1, (-1, self.guard.m))), pivoting.Pivots(*pivots)


def _packed(fields: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([field.flatten() for field in fields])
