"""`project`: from the caller's arrays or tensors to a solver, and back through autograd."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import Values, first_tensor, like, needs_gradient, refuse_export, to_floats, with_gradient_of
from . import exact
from .options import DYS, SparseRows, tuning
from .plain import PlainRun
from .problem import Layout, as_argument, lay_out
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
    refuse_export()
    columns = None
    if type(A) is SparseRows:
        A, columns = A.values, _whole_numbers(A.columns)
    given = tuple(map(as_argument, (action, A, b, low, high)))
    layout = lay_out(*[getattr(value, "shape", ()) for value in given], None if columns is None else columns.shape)
    itemsize = min(given[1].itemsize, given[2].itemsize)
    if weights is None:
        return _project(layout, given, columns, solver, itemsize, warm_start)
    scaling = Scaling(given, columns, as_argument(weights))
    shapes = [value.shape for value in scaling.arguments]
    layout = lay_out(*shapes, None if columns is None else columns.shape)
    result = _project(layout, scaling.arguments, columns, solver, itemsize, scaling.guess(warm_start))
    result.action = scaling.undo(result.action)
    return result


def _project(
    layout: Layout, given: tuple[Any, ...], columns: Any, solver: DYS, itemsize: int, warm_start: Any
) -> Projection:
    differentiate, tensor = needs_gradient(*given), first_tensor(*given)
    example = given[0] if tensor is None else tensor
    implicit = differentiate and solver.gradient == "implicit"
    if implicit:  # torch will object if a tensor changes before the backward pass, but arrays need copies
        given = tuple([value.copy() if type(value) is np.ndarray else value for value in given])

    problem, iterate = layout.problem(given, columns), None
    if solver.exact_finish:
        solution = exact.solve(layout, problem, tuning(solver, itemsize))
    else:
        solution, iterate = PlainRun(layout, problem, solver, itemsize, warm_start).solve()
    answer = solution.actions.reshape(*layout.batch, layout.m).copy()
    if implicit:
        return Projection(_Implicit.apply((layout, problem, solution, answer, example), *given), solution, iterate)

    result = Projection(like(answer, example), solution, iterate)
    if differentiate:
        if solver.gradient == "straight_through":
            stand_in = torch.as_tensor(given[0]).expand(answer.shape)
        else:
            run = PlainRun(layout, problem, solver, itemsize, warm_start, given)
            stand_in = (run.one_step(result) if solver.gradient == "jacobian_free" else run.unrolled()).view(
                answer.shape
            )
        result.action = with_gradient_of(result.action, stand_in)
    return result


class _Implicit(torch.autograd.Function):
    """Gives an answer the implicit gradient to the arguments (action, A, b, low, high)."""

    @staticmethod
    def forward(ctx: Any, solved: tuple[Any, ...], *given: Any) -> Any:
        *ctx.state, answer, example = solved
        ctx.save_for_backward(*[value for value in given if isinstance(value, Tensor)])
        ctx.given = given
        return like(answer, example)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError('The implicit gradient is first-order only. For create_graph, use gradient="unrolled".')
        _, (layout, problem, solution), wanted = ctx.saved_tensors, ctx.state, ctx.needs_input_grad[1:]
        flat = to_floats(incoming).reshape(layout.samples, layout.m)
        gradients: list[Any] = exact.implicit_gradients(layout, problem, solution, flat, wanted)
        for i, value in enumerate(ctx.given):
            if wanted[i]:
                shape = layout.full[1] if i == 1 else (*layout.batch, layout.k if i == 2 else layout.m)
                gradient = torch.from_numpy(gradients[i].reshape(shape))  # torch sums it over what was broadcast
                gradients[i] = gradient if value.is_cpu else gradient.to(value.device)
            else:
                gradients[i] = None
        return None, *gradients


def _whole_numbers(columns: Any) -> Any:
    array = np.array(columns.numpy(force=True) if isinstance(columns, Tensor) else columns)
    if array.dtype.kind not in "iu":
        raise TypeError(f"columns must hold whole numbers, but has dtype {array.dtype}.")
    return array
