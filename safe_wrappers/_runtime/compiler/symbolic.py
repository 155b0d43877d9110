"""A tensor of symbolic scalars."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import casadi as ca
import numpy as np
from torch import Tensor

from ..._arrays import Ints

SX: TypeAlias = Any


class Untraceable(Exception):
    """The code does something that a fixed graph cannot; the message says what."""


@dataclass(frozen=True)
class Symbolic:
    """The tensor `entries[index]`. Rearranging it only rearranges the index."""

    entries: SX
    index: Ints

    @staticmethod
    def of(value: Any) -> "Symbolic":
        if isinstance(value, Symbolic):
            return value
        array = np.asarray(value.numpy(force=True) if isinstance(value, Tensor) else value, np.float64)
        distinct, index = np.unique(array, return_inverse=True)
        return Symbolic(ca.SX(ca.DM(distinct)), index.reshape(array.shape))

    @staticmethod
    def from_column(column: SX, shape: Sequence[int]) -> "Symbolic":
        return Symbolic(ca.densify(column), np.arange(column.numel()).reshape(shape))

    @staticmethod
    def from_matrix(matrix: SX) -> "Symbolic":
        return Symbolic.from_column(ca.vec(matrix.T), matrix.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    def arranged(self, index: Any) -> "Symbolic":
        return Symbolic(self.entries, np.asarray(index))

    def column(self) -> SX:
        return self.entries[self.index.ravel().tolist(), 0]

    def matrix(self) -> SX:
        """As a sparse matrix; a vector becomes one column."""
        columns = self.shape[1] if self.index.ndim == 2 else 1
        return ca.sparsify(ca.reshape(self.arranged(self.index.T).column(), len(self.index), columns))


@contextmanager
def simplifying(allowed: bool) -> Iterator[None]:
    """Whether CasADi may simplify each operation as it is made. It always folds constants."""
    before = is_simplifying()
    ca.GlobalOptions.setSimplificationOnTheFly(allowed)
    try:
        yield
    finally:
        ca.GlobalOptions.setSimplificationOnTheFly(before)


def is_simplifying() -> bool:
    """It is not while a user's function is recorded, which is when rules must keep every NaN that torch gives."""
    return bool(ca.GlobalOptions.getSimplificationOnTheFly())


def apply(operation: int, *operands: SX) -> SX:
    return (ca.SX.unary if len(operands) == 1 else ca.SX.binary)(operation, *operands)


def elementwise(operation: Callable[..., SX], *operands: Any) -> Symbolic:
    """Apply a CasADi operation with broadcasting. Whatever is not a tensor is passed on as it is."""
    operands = tuple(Symbolic.of(value) if isinstance(value, Tensor) else value for value in operands)
    shape = np.broadcast_shapes(*(value.shape for value in operands if isinstance(value, Symbolic)))
    if 0 in shape:
        return Symbolic.from_column(ca.SX(0, 1), shape)
    columns = [
        value.arranged(np.broadcast_to(value.index, shape)).column() if isinstance(value, Symbolic) else value
        for value in operands
    ]
    return Symbolic.from_column(operation(*(float(c) if isinstance(c, int) else c for c in columns)), shape)


def reduce(operation: Callable[[SX, SX], SX], value: Symbolic, dims: Any = None, keep: bool = False) -> Symbolic:
    """Combine entries along `dims` (all, if none are given) pairwise, which keeps dependency chains short."""
    rank = value.index.ndim
    axes = [dim % rank for dim in np.atleast_1d(range(rank) if dims in (None, [], ()) else dims) if rank]
    shape = [1 if axis in axes else size for axis, size in enumerate(value.shape) if keep or axis not in axes]
    index = np.moveaxis(value.index, axes, range(len(axes))).reshape(-1, int(np.prod(shape)))
    parts = [value.arranged(row).column() for row in index]
    while len(parts) > 1:
        parts = [*map(operation, parts[::2], parts[1::2]), *parts[len(parts) // 2 * 2 :]]
    return Symbolic.from_column(parts[0], shape)
