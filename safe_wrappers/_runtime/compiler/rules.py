"""What torch's primitive operations do to symbolic tensors. Others are decomposed into these.

A rule takes the arguments of its aten operation. Values and derivatives at kinks follow torch's.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import casadi as ca
import numpy as np

from .symbolic import SX, Symbolic, Untraceable, elementwise, is_simplifying, reduce, simplifying
from .undefined import Hazards

REARRANGING = frozenset({
    "cat", "stack", "clone", "repeat", "flip", "roll", "index", "index_select", "gather", "take", "index_put",
    "select_scatter", "slice_scatter", "diagonal_scatter", "tril", "triu", "diag_embed", "block_diag",
    "constant_pad_nd",
})  # fmt: skip
"""Operations that only move entries or insert zeros. The tracer runs these on the entries' numbers."""


def _where(condition: SX, yes: SX, no: SX) -> SX:
    """Entries that are the same on both sides, such as an obstacle's position, need no test."""
    choice = ca.if_else(condition, yes, no)
    with simplifying(True):
        yes, no = (ca.SX(side) + ca.SX.zeros(choice.shape) for side in (yes, no))
        differing = ca.sparsify(yes - no).row()
    yes[differing, 0] = choice[differing, 0]
    return yes


def _clamp(x: SX, low: SX = None, high: SX = None) -> SX:
    x = x if low is None else ca.if_else(x < low, low, x)
    if _may_be_nan(low):  # this changes nothing else, and never ties
        x = ca.fmax(x, low - 1)
    x = x if high is None else ca.if_else(x > high, high, x)
    return ca.fmin(x, high + 1) if _may_be_nan(high) else x


def _may_be_nan(bound: SX) -> bool:
    if bound is None or is_simplifying():
        return False
    return not ca.SX(bound).is_constant() or bool(np.isnan(ca.evalf(ca.SX(bound)).full()).any())


def _at_risk(values: SX) -> bool:
    return not is_simplifying() and Hazards().threaten(values)


def _equal(a: SX, b: SX) -> SX:
    return ca.logic_and(a == b, a <= math.inf)  # CasADi takes x == x for true, but torch uses it to find NaN


def _truncate(x: SX) -> SX:
    return ca.sign(x) * ca.floor(ca.fabs(x))


def _round(x: SX, decimals: int = 0) -> SX:
    scaled = x * 10.0**decimals
    return (scaled - ca.remainder(scaled, 1)) / 10.0**decimals  # halves go to the even neighbour


def _remainder(a: SX, b: SX) -> SX:
    """`fmod` is exact, whereas 1.5/0.1 rounds up to 15."""
    part = ca.fmod(a, b)
    return part - b * ca.floor(part / b)


def _divide(a: SX, b: SX, rounding_mode: str | None = None) -> SX:
    if rounding_mode == "floor":
        return _where(ca.SX(b) == 0, a / b, ca.floor((a - _remainder(a, b)) / b + 0.5))
    return _truncate(a / b) if rounding_mode else a / b


def _sigmoid(x: SX) -> SX:
    """tanh has tight bounds and cannot overflow, but rounds away the lower tail, so a second factor supplies that."""
    knee = -9.0
    tail = ca.exp(ca.fmin(x, knee) - knee)
    return (1 + ca.tanh(ca.fmax(x, knee) / 2)) / 2 * tail * (1 + math.exp(knee)) / (1 + math.exp(knee) * tail)


def _softplus(x: SX, beta: float = 1.0, threshold: float = 20.0) -> SX:
    return ca.if_else(x * beta > threshold, x, ca.log1p(ca.exp(ca.fmin(x * beta, threshold))) / beta)


def _flat_at_zero(root: Callable[[SX], SX], x: SX) -> SX:
    """A root with a finite derivative at zero, so that a norm's is zero there, as in torch."""
    return root(x + (x == 0)) - (x == 0)


_ELEMENTWISE: dict[str, Callable[..., SX]] = {
    **{name: getattr(ca, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "erf")},
    **{name: getattr(ca, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "hypot")},
    **{name: getattr(ca, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "floor", "ceil", "sign")},
    **{name: getattr(operator, name) for name in ("mul", "neg", "pow", "lt", "le", "gt", "ge")},
    "eq": _equal,
    "ne": lambda a, b: ca.logic_not(_equal(a, b)),
    **{f"{kind}_and": ca.logic_and for kind in ("logical", "bitwise")},
    **{f"{kind}_or": ca.logic_or for kind in ("logical", "bitwise")},
    **{f"{kind}_not": ca.logic_not for kind in ("logical", "bitwise")},
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else alpha * b),
    "sub": lambda a, b, alpha=1: a - (b if alpha == 1 else alpha * b),
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "fmod": ca.fmod,
    "trunc": _truncate,
    "round": _round,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ca.sqrt(x),
    "log2": lambda x: ca.log(x) / math.log(2),
    "log10": lambda x: ca.log(x) / math.log(10),
    "abs": ca.fabs,
    "sgn": ca.sign,
    "isnan": lambda x: ca.logic_not(x <= math.inf),
    "minimum": ca.fmin,
    "maximum": ca.fmax,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": lambda x, low=-1.0, high=1.0: _clamp(x, low, high),
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "copy": lambda target, source, non_blocking=False: source + ca.SX.zeros(target.shape),
    "fill": lambda target, value: value + ca.SX.zeros(target.shape),
    "zero": lambda target: ca.SX.zeros(target.shape),
    "relu": lambda x: ca.if_else(x <= 0, 0, x),
    "leaky_relu": lambda x, slope=0.01: ca.if_else(x > 0, x, slope * x),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softplus": _softplus,
}


def _sum(x: Symbolic, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Symbolic:
    return reduce(operator.add, x, dim, keepdim)


def _mean(x: Symbolic, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Symbolic:
    total = _sum(x, dim, keepdim)
    return elementwise(operator.truediv, total, x.index.size / total.index.size)


def _extreme(pick: Callable[[SX, SX], SX], x: Symbolic, dim: Any = None, keepdim: bool = False) -> Any:
    # Along a dimension torch also returns positions; None marks a result that may exist but not be used.
    return reduce(pick, x) if dim is None else (reduce(pick, x, dim, keepdim), None)


def _norm(x: Symbolic, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Symbolic:
    if ord == 2:
        return elementwise(partial(_flat_at_zero, ca.sqrt), _sum(elementwise(operator.mul, x, x), dim, keepdim))
    size = elementwise(ca.fabs, x)
    if math.isinf(ord):
        return reduce(ca.fmax if ord > 0 else ca.fmin, size, dim, keepdim)
    total = _sum(elementwise(operator.pow, size, ord), dim, keepdim)
    return elementwise(partial(_flat_at_zero, lambda value: value ** (1 / ord)), total)


def _variance(x: Symbolic, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Symbolic:
    squares = _sum(elementwise(lambda a, mean: (a - mean) ** 2, x, _mean(x, dim, True)), dim, keepdim)
    count = x.index.size / squares.index.size - (1 if correction is None else correction)
    return elementwise(operator.truediv, squares, count)


def _distances(a: Any, b: Any, p: float = 2, compute_mode: Any = None) -> Symbolic:
    a, b = Symbolic.of(a), Symbolic.of(b)
    pairs = a.arranged(a.index[..., :, None, :]), b.arranged(b.index[..., None, :, :])
    return _norm(elementwise(operator.sub, *pairs), p, -1)


def _lesser(a: SX, b: SX) -> SX:
    """In a sort, NaN is the greatest."""
    return ca.if_else(a <= math.inf, ca.if_else(b <= math.inf, ca.fmin(a, b), a), b)


def _sorted(x: Symbolic, dim: int, descending: bool, count: int | None = None) -> tuple[Symbolic, None]:
    """Selection by minima and maxima."""
    index = np.moveaxis(x.index, dim, 0)
    parts = [x.arranged(part).column() for part in index]
    lesser = _lesser if _at_risk(x.column()) else ca.fmin
    first, second = (ca.fmax, lesser) if descending else (lesser, ca.fmax)
    for i in range(len(parts))[:count]:
        for j in range(i + 1, len(parts)):
            parts[i], parts[j] = first(parts[i], parts[j]), second(parts[i], parts[j])
    result = Symbolic.from_column(ca.vertcat(*parts[:count]), (-1, *index.shape[1:]))
    return result.arranged(np.moveaxis(result.index, 0, dim)), None


def _cumulative_sum(x: Symbolic, dim: int, dtype: Any = None) -> Symbolic:
    index = np.moveaxis(x.index, dim, 0)
    sums = Symbolic.from_matrix(ca.cumsum(x.arranged(index.reshape(len(index), -1)).matrix(), 0))
    return sums.arranged(np.moveaxis(sums.index.reshape(index.shape), 0, dim))


def _on_matrices(operation: Callable[..., SX], *operands: Any) -> Symbolic:
    """A matrix operation on each matrix of a stack, or on the only one. The tracer restores the shape."""
    values = [Symbolic.of(value) for value in operands]
    if values[0].index.ndim <= 2:
        return Symbolic.from_matrix(operation(*(value.matrix() for value in values)))
    if any(value.shape[:-2] != values[0].shape[:-2] for value in values):
        raise Untraceable("it broadcasts a stack of matrices")
    stacks = zip(*([value.arranged(index) for index in value.index] for value in values), strict=True)
    return Symbolic.from_column(ca.vertcat(*(_on_matrices(operation, *s).column() for s in stacks)), [-1])


def _product(a: SX, b: SX) -> SX:
    """Zeros are skipped, unless what they multiply may be NaN."""
    return ca.mtimes(
        *(ca.densify(own) if not own.is_dense() and _at_risk(other) else own for own, other in ((a, b), (b, a)))
    )


def _add_product(base: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Symbolic:
    product = _on_matrices(_product, a, b)
    product = product.arranged(product.index.reshape(a.shape[0], *b.shape[1:]))
    return elementwise(lambda base, product: beta * base + alpha * product, base, product)


@simplifying(True)
def _eliminate(matrix: SX, right: SX) -> SX:
    """Solve by Gauss–Jordan elimination with partial pivoting; `ca.solve` squares the conditioning."""
    size = matrix.shape[0]
    rows = ca.vertsplit(ca.densify(ca.horzcat(matrix, right)))
    for p in range(size):
        _pivot(rows, p)
        pivot = rows[p] / rows[p][p]
        rows = [pivot if i == p else row - row[p] * pivot for i, row in enumerate(rows)]
    return ca.vertcat(*rows)[:, size:]


def _pivot(rows: list[SX], p: int) -> SX:
    """Bring the row with the largest entry in column p to place p. Returns the sign of the permutation."""
    sign = ca.SX(1)
    for i in range(p + 1, len(rows)):
        larger = ca.fabs(rows[i][p]) > ca.fabs(rows[p][p])
        swap, sign = ca.repmat(larger, rows[p].numel()), sign * (1 - 2 * larger)
        rows[p], rows[i] = _where(swap, rows[i].T, rows[p].T).T, _where(swap, rows[p].T, rows[i].T).T
    return sign


@simplifying(True)
def _determinant(matrix: SX) -> SX:
    """Cofactors have no jumps, but their number grows factorially and they cancel badly."""
    if matrix.shape[0] <= 3:
        return ca.det(ca.densify(matrix))
    rows = ca.vertsplit(ca.densify(matrix))
    sign, first = _pivot(rows, 0), rows[0]
    scaled = first / (first[0] + (first[0] == 0))
    return sign * first[0] * _determinant(ca.vertcat(*(row - row[0] * scaled for row in rows[1:]))[:, 1:])


def _solve(matrix: Any, right: Any, left: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    operation = _eliminate if left else lambda a, b: _eliminate(a.T, b.T).T
    return _on_matrices(operation, matrix, right), None, None, None


def _cholesky(matrix: Any, upper: bool = False, check_errors: bool = False) -> tuple[Any, ...]:
    def factor(a: SX) -> SX:
        result = ca.chol(ca.tril2symm(ca.tril(ca.densify(a))))
        return result if upper else result.T

    return _on_matrices(factor, matrix), None


def _cholesky_solve(right: Any, factor: Any, upper: bool = False) -> Symbolic:
    return _on_matrices(lambda b, c: _eliminate(c.T @ c if upper else c @ c.T, b), right, factor)


RULES: dict[str, Callable[..., Any]] = {
    **{
        name: lambda *args, operation=operation, **kwargs: elementwise(partial(operation, **kwargs), *args)
        for name, operation in _ELEMENTWISE.items()
    },
    **{name: partial(_on_matrices, _product) for name in ("mm", "mv", "bmm")},
    "dot": partial(_on_matrices, lambda a, b: _product(a.T, b)),
    "addmm": _add_product,
    "addmv": _add_product,
    "sum": _sum,
    "mean": _mean,
    "prod": lambda x, dim=None, keepdim=False, dtype=None: reduce(operator.mul, x, dim, keepdim),
    "var": _variance,
    "var_mean": lambda x, dim=None, correction=None, keepdim=False: (
        _variance(x, dim, correction, keepdim),
        _mean(x, dim, keepdim),
    ),
    "sort": lambda x, dim=-1, descending=False, stable=None: _sorted(x, dim, descending),
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: _sorted(x, dim, largest, k),
    "dist": lambda a, b, p=2: _norm(elementwise(operator.sub, a, b), p),
    "_cdist_forward": _distances,
    "cumsum": _cumulative_sum,
    "all": lambda x, dim=None, keepdim=False: reduce(ca.logic_and, x, dim, keepdim),
    "any": lambda x, dim=None, keepdim=False: reduce(ca.logic_or, x, dim, keepdim),
    "amin": partial(reduce, ca.fmin),
    "amax": partial(reduce, ca.fmax),
    "min": partial(_extreme, ca.fmin),
    "max": partial(_extreme, ca.fmax),
    "linalg_vector_norm": _norm,
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": lambda a, check_errors=False: (
        _on_matrices(lambda matrix: _eliminate(matrix, ca.SX.eye(matrix.shape[0])), a),
        None,
    ),
    "_linalg_det": lambda a: (_on_matrices(_determinant, a), None, None),
    "linalg_cholesky_ex": _cholesky,
    "cholesky_solve": _cholesky_solve,
}


def convert(x: Symbolic, to_bool: bool) -> Symbolic:
    """A conversion to booleans or to whole numbers."""
    return elementwise((lambda value: value != 0) if to_bool else _truncate, x)
