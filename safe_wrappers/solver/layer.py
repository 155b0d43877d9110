"""`project`: from the caller's arrays or tensors to a solver, and back through autograd."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import (
    Values,
    device_for_doubles,
    first_tensor,
    like,
    needs_gradient,
    refuse_export,
    to_floats,
    with_gradient_of,
)
from . import device, exact
from .exact import Solution
from .iteration import PlainRun
from .options import DYS, SparseRows, tuning
from .problem import Layout, Problem, as_argument, lay_out
from .result import Projection
from .weights import Scaling


def project(
    action: Values,
    A: Values | SparseRows,
    b: Values,
    *,
    low: Values = -math.inf,
    high: Values = math.inf,
    weights: Values | None = None,
    solver: DYS = DYS(),  # noqa: B008 (frozen)
    warm_start: Projection | Values | None = None,
) -> Projection:
    """The nearest u to `action` with A u ≤ b and low ≤ u ≤ high.

    Where the rows conflict, u has the least violation (measured on unit rows) and the status is `RELAXED`.
    With tensors, gradients reach the action, A, b, the bounds and the weights. Batch shapes broadcast.

    Args:
        action: (..., m).
        A: (..., rows, m), or `SparseRows`. Zero and repeated rows are fine.
        b: (..., rows). An entry of +inf switches its row off.
        low: A number, (m,) or (..., m).
        high: Likewise.
        weights: (..., m), positive. Nearest then means the least sum of weights·(u − action)².
        solver: How to solve and to differentiate.
        warm_start: An earlier result, or a guess at u, for the plain iteration to start from. The exact
            finish does not use it.
    """
    return project_given(action, A, b, low, high, weights, solver, warm_start)


def project_given(
    action: Any, A: Any, b: Any, low: Any, high: Any, weights: Any, solver: DYS, known: Any
) -> Projection:
    """`known` is a warm start; or the `Solution` itself, which leaves only its gradient to be attached."""
    refuse_export()
    columns = None
    if type(A) is SparseRows:
        A, columns = A.values, _whole_numbers(A.columns)
    given = tuple(map(as_argument, (action, A, b, low, high)))
    layout = lay_out(*[getattr(value, "shape", ()) for value in given], None if columns is None else columns.shape)
    itemsize = min(given[1].itemsize, given[2].itemsize)
    if weights is None:
        return _project(layout, given, columns, solver, itemsize, known)
    scaling = Scaling(given, columns, as_argument(weights))
    shapes = [value.shape for value in scaling.arguments]
    layout = lay_out(*shapes, None if columns is None else columns.shape)
    result = _project(layout, scaling.arguments, columns, solver, itemsize, scaling.guess(known))
    result.action = scaling.undo(result.action)
    return result


def _project(
    layout: Layout, given: tuple[Any, ...], columns: Any, solver: DYS, itemsize: int, warm_start: Any
) -> Projection:
    differentiate, tensor = needs_gradient(*given), first_tensor(*given)
    example, where = given[0] if tensor is None else tensor, device_for_doubles(tensor)
    implicit = differentiate and solver.gradient == "implicit"
    if implicit:  # torch will object if a tensor changes before the backward pass, but arrays need copies
        given = tuple([value.copy() if type(value) is np.ndarray else value for value in given])

    solution = iterate = None
    if isinstance(warm_start, Solution):
        solution, warm_start, pull_back = warm_start, None, partial(_on_cpu, layout, layout.problem(given, columns))
    elif solver.exact_finish and columns is None and device.is_worthwhile(layout, where):
        tables: Any = tuple(layout.tensor(i, value, where).detach().contiguous() for i, value in enumerate(given))
        solution, pull_back = device.solve(tables, tuning(solver, itemsize).tolist()), partial(_on_device, tables)
    if solution is None:
        problem = layout.problem(given, columns)
        pull_back = partial(_on_cpu, layout, problem)
        if solver.exact_finish:
            solution = exact.solve(layout, problem, tuning(solver, itemsize))
        else:
            layout.check(problem)
            solution, iterate = PlainRun(layout, (*given, columns), solver, itemsize, warm_start).solve()
    answer = like(solution.actions.reshape(*layout.batch, layout.m) * 1.0, example)  # a copy, for the caller to change
    if implicit:
        return Projection(_Implicit.apply((layout, pull_back, solution, answer), *given), solution, iterate)

    result = Projection(answer, solution, iterate)
    if differentiate:
        if solver.gradient == "straight_through":
            stand_in = torch.as_tensor(given[0]).expand(answer.shape)
        else:
            run = PlainRun(layout, (*given, columns), solver, itemsize, warm_start)
            stand_in = run.one_step(result) if solver.gradient == "jacobian_free" else run.unrolled()
        result.action = with_gradient_of(answer, stand_in.view(answer.shape))
    return result


def _on_cpu(layout: Layout, problem: Problem, solution: Solution, incoming: Tensor, wanted: tuple[bool, ...]) -> Any:
    flat = to_floats(incoming).reshape(layout.samples, layout.m)
    return exact.implicit_gradients(layout, problem, solution, flat, wanted)


def _on_device(tables: device.Tables, solution: Solution, incoming: Tensor, wanted: tuple[bool, ...]) -> Any:
    return device.implicit_gradients(tables, solution, incoming.double().reshape(tables[0].shape).contiguous())


class _Implicit(torch.autograd.Function):
    """Gives an answer the implicit gradient to the arguments (action, A, b, low, high)."""

    @staticmethod
    def forward(ctx: Any, solved: tuple[Any, ...], *given: Any) -> Any:
        *ctx.state, answer = solved
        ctx.save_for_backward(*[value for value in given if isinstance(value, Tensor)])
        ctx.given = given
        return answer

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError('The implicit gradient is first-order only. For create_graph, use gradient="unrolled".')
        _, (layout, pull_back, solution), wanted = ctx.saved_tensors, ctx.state, ctx.needs_input_grad[1:]
        gradients = pull_back(solution, incoming, wanted)
        for i, value in enumerate(ctx.given):
            if wanted[i]:
                # Torch sums it over what was broadcast. The CPU has done so already for an A that all samples share.
                shape = (*layout.batch, *layout.entries[i]) if len(gradients[i]) == layout.samples else layout.full[i]
                gradient = gradients[i].reshape(shape)
                gradient = gradient if isinstance(gradient, Tensor) else torch.from_numpy(gradient)
                gradients[i] = gradient if value.is_cpu and gradient.is_cpu else gradient.to(value.device)
            else:
                gradients[i] = None
        return None, *gradients


def _whole_numbers(columns: Any) -> Any:
    array = np.array(columns.numpy(force=True) if isinstance(columns, Tensor) else columns)
    if array.dtype.kind not in "iu":
        raise TypeError(f"columns must hold whole numbers, but has dtype {array.dtype}.")
    return array
