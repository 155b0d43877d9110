"""The few pieces of linear algebra that the solver needs, on spans."""

import math

from .._runtime.jit import helper, inlined, vectorised
from .._runtime.pointer_kernels import Matrix, Vector, vector

LONG = 12  # entries from which vector instructions repay a call


@vectorised
def _long_dot(a: Vector, b: Vector) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@vectorised
def _long_add(target: Vector, factor: float, source: Vector) -> None:
    for j in range(len(source)):
        target[j] += factor * source[j]


@inlined
def dot(a: Vector, b: Vector) -> float:
    """Over the length of a."""
    if len(a) >= LONG:
        return _long_dot(a, b)
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@inlined
def add(target: Vector, factor: float, source: Vector) -> None:
    """target += factor · source, over the length of source."""
    if len(source) >= LONG:
        _long_add(target, factor, source)
    else:
        for j in range(len(source)):
            target[j] += factor * source[j]


@inlined
def fill(target: Vector, value: float) -> None:
    for j in range(len(target)):
        target[j] = value


@inlined
def copy(target: Vector, at: int, source: Vector, start: int, count: int) -> None:
    for e in range(count):
        target[at + e] = source[start + e]


@inlined
def norm(row: Vector) -> float:
    """Safe where the squares would overflow or vanish."""
    squares = dot(row, row)
    if 1e-280 < squares < 1e280:
        return math.sqrt(squares)
    length = 0.0
    for j in range(len(row)):
        length = math.hypot(length, row[j])
    return length


@helper
def solve_upper(R: Matrix, count: int, x: Vector) -> None:
    """x ← R⁻¹x, on the leading `count` entries."""
    for i in range(count - 1, -1, -1):
        x[i] = (x[i] - dot(vector(R[i], i + 1, count - i - 1), vector(x, i + 1, count - i - 1))) / R[i, i]


@helper
def solve_transposed(R: Matrix, count: int, x: Vector) -> None:
    """x ← R⁻ᵀx, on the leading `count` entries."""
    for i in range(count):
        x[i] /= R[i, i]
        add(vector(x, i + 1, count - i - 1), -x[i], vector(R[i], i + 1, count - i - 1))
