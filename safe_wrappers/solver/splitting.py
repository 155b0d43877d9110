"""The plain Davis–Yin iteration on all rows, batched in torch, so that autograd can see its steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..status import Status
from .algebra import combine, regularised_inverse, times

Iterate = tuple[Tensor, Tensor]
"""y = (u, s), with s the slack of unit rows."""


class Splitting:
    """With C1 = {bounds on u, s ≥ 0} and C2 = {Au + s = b}, a step is

        x = P_C1(y);   y ← y + P_C2(2x − y − ζ·(x_u − nominal, 0)) − x

    All tensors have the samples as their first dimension. With `columns`, A holds sparse rows' values.
    """

    def __init__(
        self, nominal: Tensor, A: Tensor, columns: Tensor | None, b: Tensor, low: Tensor, high: Tensor, zeta: float
    ) -> None:
        self._nominal, self._columns, self._low, self._high, self._zeta = nominal, columns, low, high, zeta
        length = torch.linalg.vector_norm(A, dim=2)
        usable = (length > 0) & b.isfinite()
        self.hopeless = (~usable & (b < 0)).any(dim=1)
        self._scale: Tensor = usable / torch.where(usable, length, 1.0)
        self._A: Tensor = A * self._scale[..., None]
        self._b = torch.where(usable, b, 0.0) * self._scale
        if columns is None:
            self._inverse = regularised_inverse(self._A)

    def start(self, action: Tensor | None = None) -> Iterate:
        """From the nominal action with the softplus slack, or from a guess at the answer with its own."""
        if action is None:
            return self._nominal, softplus(self._b - self._times(self._nominal))
        return action, (self._b - self._times(action)).relu()

    def fixed_point(self, action: Tensor, multipliers: Tensor) -> Iterate:
        """The iterate that belongs to an answer and its rows' multipliers."""
        pull = self._zeta * multipliers.abs() / torch.where(self._scale > 0, self._scale, 1.0)
        slack = torch.where(multipliers == 0, (self._b - self._times(action)).relu(), -pull)
        return action - self._zeta * (action - self._nominal) - self._transposed_times(pull), slack

    def action(self, y: Iterate) -> Tensor:
        return y[0].clamp(self._low, self._high)

    def multipliers(self, y: Iterate) -> Tensor:
        return (-y[1]).relu() * self._scale / self._zeta

    def residual(self, y: Iterate) -> Tensor:
        """‖A x_u + x_s − b‖, where x = P_C1(y) keeps the slack's sign."""
        residual: Tensor = torch.linalg.vector_norm(self._times(self.action(y)) + y[1].relu() - self._b, dim=1)
        return residual

    def step(self, y: Iterate) -> Iterate:
        x = self.action(y)
        reflected = 2 * x - y[0] - self._zeta * (x - self._nominal)
        u = self._solve(reflected + self._transposed_times(self._b - y[1].abs()))
        return y[0] + u - x, y[1].clamp(max=0) + self._b - self._times(u)

    def run(self, y: Iterate, max_iterations: int, tolerance: float) -> tuple[Iterate, Tensor, Tensor]:
        """Step each sample until it stands still and meets its rows. Returns y, the steps and the statuses."""
        clipped = self._nominal.clamp(self._low, self._high)
        done = (self._times(clipped) <= self._b).all(dim=1)
        y = _where(done, (clipped, (self._b - self._times(clipped)).relu()), y)
        steps = torch.zeros_like(done, dtype=torch.int64)
        for _ in range(max_iterations):
            if done.all():
                break
            before, y = y, _where(done, y, self.step(y))
            with torch.no_grad():
                steps += ~done
                change = torch.linalg.vector_norm(torch.cat([y[0] - before[0], y[1] - before[1]], dim=1), dim=1)
                size = torch.maximum(self.action(y).abs(), clipped.abs()).amax(dim=1)
                done = done | (torch.maximum(change / self._zeta, self.residual(y)) <= tolerance * size)
        moved = (self.action(y) != self._nominal).any(dim=1)
        solved = torch.where(self.hopeless, Status.RELAXED, torch.where(moved, Status.CORRECTED, Status.UNCHANGED))
        return y, steps, torch.where(done, solved, Status.UNCONVERGED)

    def _times(self, u: Tensor) -> Tensor:
        if self._columns is None:
            return times(self._A, u)
        return (self._A * u.gather(1, self._columns.flatten(1)).view_as(self._A)).sum(dim=2)

    def _transposed_times(self, weights: Tensor) -> Tensor:
        if self._columns is None:
            return combine(weights, self._A)
        terms = (self._A * weights[..., None]).flatten(1)
        return torch.zeros_like(self._nominal).scatter_add(1, self._columns.flatten(1), terms)

    def _solve(self, right: Tensor) -> Tensor:
        """(I + AᵀA)⁻¹·right, which is all there is to P_C2."""
        if self._columns is None:
            return times(self._inverse, right)

        def normal(u: Tensor) -> Tensor:
            return u + self._transposed_times(self._times(u))

        with torch.no_grad():
            u = _conjugate_gradients(normal, right)
        # The remainder is zero, but its gradient carries those of `right` and of A.
        return u + _ThroughInverse.apply(normal, right - normal(u)) if torch.is_grad_enabled() else u


class _ThroughInverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, normal: Callable[[Tensor], Tensor], remainder: Tensor) -> Tensor:
        ctx.normal = normal
        return torch.zeros_like(remainder)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[None, Tensor]:
        return None, _conjugate_gradients(ctx.normal, incoming)


def _conjugate_gradients(operator: Callable[[Tensor], Tensor], right: Tensor) -> Tensor:
    x, residual, direction = torch.zeros_like(right), right, right
    squares = first = residual.square().sum(dim=1, keepdim=True)
    for _ in range(2 * right.shape[1] + 20):
        if (squares <= 1e-30 * first).all():
            break
        image = operator(direction)
        step = (squares / (direction * image).sum(dim=1, keepdim=True)).nan_to_num(0.0, 0.0)
        x, residual = x + step * direction, residual - step * image
        before, squares = squares, residual.square().sum(dim=1, keepdim=True)
        direction = residual + (squares / before).nan_to_num(0.0, 0.0) * direction
    return x


def _where(condition: Tensor, yes: Iterate, no: Iterate) -> Iterate:
    return torch.where(condition[:, None], yes[0], no[0]), torch.where(condition[:, None], yes[1], no[1])
