"""What a caller can say about a problem beyond its arrays: the solver's settings, and sparse rows."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, get_args

import numpy as np

from .._arrays import Floats

Gradient = Literal["implicit", "jacobian_free", "straight_through", "unrolled"]

STEPS_BEFORE_FINISH = 2
MAX_ROUNDS, MAX_PASSES = 40, 1000  # of ascent on sparse rows, and of conjugate gradients in each
BOUNDED_PASSES = 25
_TOLERANCES = {8: 1e-10, 4: 1e-6, 2: 1e-2}  # by the bytes in a number


@dataclass(frozen=True, kw_only=True)
class DYS:
    """Settings for Davis–Yin splitting.

    Args:
        zeta: The step size, in (0, 1).
        max_iterations: The most splitting steps or, on sparse rows, rounds of ascent. Whatever they leave,
            the exact finish completes; on dense rows it takes over after two steps.
        tolerance: Relative to the action's size: the residual at which the plain iteration stops, and the
            conflict between rows that still counts as none. By default 1e-10, or 1e-6 for float32 rows.
        gradient: "implicit" is exact. "jacobian_free" differentiates one step from the answer,
            "straight_through" hands the gradient to the action as it is, and "unrolled" differentiates
            every step of the plain iteration.
        exact_finish: Whether to end with active-set pivots. Without them, the plain iteration runs alone.
    """

    zeta: float = 0.8
    max_iterations: int = 200
    tolerance: float | None = None
    gradient: Gradient = "implicit"
    exact_finish: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.zeta < 1:
            raise ValueError(f"zeta must be in (0, 1), but is {self.zeta}. Try 0.8.")
        if not isinstance(self.max_iterations, int | np.integer) or self.max_iterations < 1:
            raise ValueError(f"max_iterations must be a whole number of at least 1, not {self.max_iterations!r}.")
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise ValueError(f"tolerance must be finite and at least zero, but is {self.tolerance}.")
        if self.gradient not in get_args(Gradient):
            raise ValueError(f"gradient must be one of {', '.join(get_args(Gradient))}, not {self.gradient!r}.")

    def tolerance_for(self, itemsize: int) -> float:
        return _TOLERANCES.get(itemsize, _TOLERANCES[8]) if self.tolerance is None else self.tolerance


@cache
def tuning(solver: DYS, itemsize: int = 8, bounded: bool = False) -> Floats:
    """The settings as kernels take them. Conflicts at the level of rounding are never reported.

    With `bounded`, `max_iterations` counts passes over the sparse rows, so the time is linear in their number.
    """
    steps = min(solver.max_iterations, STEPS_BEFORE_FINISH) if solver.exact_finish else solver.max_iterations
    rounds, passes = min(solver.max_iterations, MAX_ROUNDS), MAX_PASSES
    if bounded:
        rounds = min(math.ceil(solver.max_iterations / BOUNDED_PASSES), MAX_ROUNDS)
        passes = math.ceil(solver.max_iterations / rounds)
    return np.array(
        [solver.zeta, steps, rounds, passes, max(solver.tolerance_for(itemsize), 1e-12), solver.exact_finish]
    )


@dataclass(frozen=True, slots=True)
class SparseRows:
    """Rows with a few entries each: row i is the sum of `values[..., i, e] * u[columns[..., i, e]]` over e.

    Pad short rows with zero values. Gradients reach `values`.

    Attributes:
        values: (..., rows, entries).
        columns: Whole numbers from 0 to m − 1, in a shape that broadcasts to that of `values`.
    """

    values: Any
    columns: Any
