"""`project`: shapes, checks and autograd around the solver's kernels."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._arrays import Floats, Values, first_tensor, like, needs_gradient, reject, to_floats
from ..status import Status
from . import kernels

DOUBLE_TOLERANCE, SINGLE_TOLERANCE = 1e-10, 1e-6


@dataclass(slots=True)
class Projection:
    """The answer of `project`, as tensors if any input was one and as arrays otherwise.

    Attributes:
        action: (..., m), within its bounds.
        status: (...), a `Status` per sample.
        feasible: (...), whether the action meets every row.
    """

    action: Any
    status: Any
    feasible: Any


class Solution:
    """A solved batch, with all that its gradient needs. Every array is (batch, entries), checked."""

    def __init__(self, nominal: Floats, A: Floats, b: Floats, low: Floats, high: Floats, tolerance: float) -> None:
        (batch, m), k = nominal.shape, b.shape[1]
        self._A, self._answer = A, np.empty((batch, 3 * m + 1))
        self._memory = np.empty(kernels.workspace_size(k, m))
        kernels.solve_batch(nominal, A, b, low, high, tolerance, self._memory, self._answer)
        self.action, self.status = self._answer[:, :m].copy(), self._answer[:, -1].astype(np.int64)

    def gradients(self, incoming: Floats, through_rows: bool) -> list[Floats]:
        """To the nominal action, in place, and then, if asked, to A, b, low and high."""
        batch, m = self.action.shape
        to_nominal, wanted = incoming, batch if through_rows else 0
        to_A, to_offsets = np.zeros((wanted, self._A.shape[1])), np.zeros((wanted, self._A.shape[1] // m + 2 * m))
        kernels.pull_back(to_nominal, self._A, self._answer, self._memory, to_A, to_offsets)
        if not through_rows:
            return [to_nominal]
        return [to_nominal, to_A, to_offsets[:, : -2 * m], -to_offsets[:, -m:], to_offsets[:, -2 * m : -m]]


class Implicit(torch.autograd.Function):
    """Returns `answer`, with the gradient of `solution` to the inputs (nominal, A, b, low, high).

    The inputs have the full batch shape, and those after the first may be left out.
    """

    @staticmethod
    def forward(ctx: Any, solution: Solution, answer: Tensor, *inputs: Tensor) -> Tensor:
        ctx.solution, ctx.shapes = solution, [(value.shape, value.device) for value in inputs]
        return answer.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        flat = to_floats(incoming).reshape(ctx.solution.action.shape)
        gradients: list[Tensor | None] = [None] * (2 + len(ctx.shapes))
        for i, gradient in enumerate(ctx.solution.gradients(flat, any(ctx.needs_input_grad[3:]))):
            shape, device = ctx.shapes[i]
            gradients[2 + i] = torch.from_numpy(gradient.reshape(shape)).to(device)
        return tuple(gradients)


def project(action: Values, A: Values, b: Values, *, low: Values = -math.inf, high: Values = math.inf) -> Projection:
    """The nearest u to `action` with A u ≤ b and low ≤ u ≤ high.

    Where the rows conflict, u has the least worst violation (measured on unit rows) and the status is
    `RELAXED`. With tensors, exact gradients reach all five arguments. Batch shapes broadcast.

    Args:
        action: (..., m).
        A: (..., rows, m). Zero and repeated rows are fine.
        b: (..., rows). An entry of +inf switches its row off.
        low: A number, (m,) or (..., m).
        high: Likewise.
    """
    given = (action, A, b, low, high)
    arrays = [to_floats(value) for value in given]
    shapes = _full_shapes(*arrays)
    arrays = [a if a.shape == s else np.broadcast_to(a, s).copy() for a, s in zip(arrays, shapes, strict=True)]
    _check_values(*arrays)

    batch = shapes[0][:-1]
    flat = [a.reshape(math.prod(batch), math.prod(a.shape[len(batch) :])) for a in arrays]
    single = any(getattr(value, "itemsize", 8) == 4 for value in (A, b))
    solution = Solution(*flat, tolerance=SINGLE_TOLERANCE if single else DOUBLE_TOLERANCE)  # type: ignore[misc, arg-type]

    tensor = first_tensor(*given)
    example = action if tensor is None else tensor
    answer, status = like(solution.action.reshape(shapes[0]), example), solution.status.reshape(batch)
    if needs_gradient(*given):
        inputs = [
            value.expand(array.shape) if isinstance(value, Tensor) else torch.from_numpy(array)
            for value, array in zip(given, arrays, strict=True)
        ]
        answer = Implicit.apply(solution, answer, *inputs)
    if tensor is None and not batch:
        return Projection(answer, Status(int(status)), bool(status <= Status.CORRECTED))
    return Projection(answer, like(status, example), like(status <= Status.CORRECTED, example))


def _full_shapes(action: Floats, A: Floats, b: Floats, low: Floats, high: Floats) -> list[tuple[int, ...]]:
    try:
        k, m = A.shape[-2:]
        if m and action.shape[-1:] == (m,) and b.shape[-1:] == (k,):
            full = np.broadcast_shapes(action.shape, (*A.shape[:-2], m), (*b.shape[:-1], m), low.shape, high.shape)
            if full[-1] == m:
                return [full, (*full[:-1], k, m), (*full[:-1], k), full, full]
    except ValueError:
        pass
    raise ValueError(
        f"The shapes do not fit: action {action.shape}, A {A.shape}, b {b.shape}, low {low.shape}, high "
        f"{high.shape}. Pass action as (..., m), A as (..., rows, m), b as (..., rows), and each bound as "
        "a number or (..., m)."
    )


def _check_values(action: Floats, A: Floats, b: Floats, low: Floats, high: Floats) -> None:
    reject(~np.isfinite(action), 1, "action is NaN or infinite", "Check the policy that produced it.")
    reject(~np.isfinite(A), 2, "A is NaN or infinite", "Switch a row off with zeros.")
    reject(np.isnan(b), 1, "b is NaN", "Switch a row off with +inf.")
    empty = ~(low <= high) | (low == math.inf) | (high == -math.inf)
    reject(empty, 1, "No action lies between low and high", "Pass low ≤ high, with no NaN.")
