"""Linear algebra on many tiny matrices, in broadcasts and sums, which a compiler fuses and a tracer can follow."""

import torch
from torch import Tensor

from .dense_kernels import DEPENDENT

FEW_INPUTS = 8  # past which these cost more than torch's own routines


def times(rows: Tensor, vector: Tensor) -> Tensor:
    return (rows * vector[:, None]).sum(dim=2)


def combine(weights: Tensor, rows: Tensor) -> Tensor:
    return (weights[..., None] * rows).sum(dim=1)


def decompose(vector: Tensor, rows: Tensor, dual: Tensor) -> tuple[Tensor, Tensor]:
    """The weights on the rows that come nearest to a vector, and what they leave of it."""
    weights = torch.zeros_like(rows[..., 0])
    for _ in range(2):  # the second pass restores what cancellation lost
        more = times(dual, vector)
        weights, vector = weights + more, vector - combine(more, rows)
    return weights, vector


def dual_basis(rows: Tensor) -> Tensor:
    """The transposed pseudo-inverse, by Greville's recursion. A row that depends on earlier ones gets zeros."""
    dual, order = torch.zeros_like(rows), torch.arange(rows.shape[1], device=rows.device)
    for index in range(rows.shape[1]):
        weights, rest = decompose(rows[:, index], rows, dual)
        squares = (rest * rest).sum(dim=1, keepdim=True)
        new = torch.where(squares > DEPENDENT**2, rest / squares, 0.0)[:, None]
        dual = torch.where((order == index)[:, None], new, dual - weights[..., None] * new)
    return dual


def regularised_inverse(rows: Tensor) -> Tensor:
    """(I + AᵀA)⁻¹."""
    identity = torch.eye(rows.shape[2], dtype=rows.dtype, device=rows.device)
    if len(identity) > FEW_INPUTS:
        return torch.cholesky_inverse(torch.linalg.cholesky(identity + rows.mT @ rows))
    return dual_basis(identity + (rows[..., None] * rows[..., None, :]).sum(dim=1))


def unit_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """And the factor that made each so, which is zero for a zero row. Safe where the squares would overflow."""
    largest = rows.abs().amax(dim=2)
    scaled = rows / torch.where(largest > 1e-300, largest, 1.0)[..., None]
    scale = torch.where(largest > 1e-300, (scaled * scaled).sum(dim=2).rsqrt() / largest, 0.0)
    return rows * scale[..., None], scale
