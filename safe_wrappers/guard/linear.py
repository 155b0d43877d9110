"""Linear algebra that the backups and the terminal sets share."""

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats


def inverse(matrix: Tensor) -> Tensor:
    """Gauss–Jordan elimination. The matrix is positive definite, so it needs no pivoting and no branches."""
    size = len(matrix)
    table = torch.cat([matrix, torch.eye(size)], dim=1)
    for j, is_pivot in enumerate(torch.eye(size, dtype=torch.bool)):
        pivot = table[j] / table[j, j]
        table = torch.where(is_pivot[:, None], pivot, table - table[:, j, None] * pivot)
    return table[:, size:]


def controllable(A: Floats, B: Floats, steps: int) -> Floats:
    """An orthonormal basis for what the inputs can reach within some steps."""
    basis, fresh = np.zeros((len(A), 0)), B
    for _ in range(steps if len(A) else 0):
        size = np.abs(fresh).max(initial=0.0)
        directions, lengths, _ = np.linalg.svd(fresh - basis @ (basis.T @ fresh), full_matrices=False)
        if not (new := directions[:, lengths > 1e-6 * size]).size:
            break
        basis, fresh = np.hstack([basis, new]), A @ new - new
    return np.eye(len(A)) if basis.shape[1] == len(A) else basis
