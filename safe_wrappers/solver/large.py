"""One sample in which hundreds of inputs push on each other, as in a jam or a platoon.

Pivoting would take a step per binding row there. PIQP's interior-point steps find them all at once, and an exact
solve on those rows finishes.
"""

from typing import Any, TypeAlias

import numpy as np
import piqp
from scipy import sparse
from scipy.optimize import linprog
from scipy.sparse.linalg import splu

from .._arrays import Floats
from ..status import Status
from .problem import Layout, Problem

Rows: TypeAlias = Any

STIFFNESS = 1e9  # of the penalty behind the exact solve; its multipliers are refined until they settle


def sample(layout: Layout, problem: Problem, s: int) -> tuple[Floats, Rows, Floats, Floats, Floats]:
    nominal, values, columns, b, low, high = (table[s % len(table)] for table in problem)
    rows = np.repeat(np.arange(layout.k), layout.width)
    return nominal, sparse.csr_array((values, (rows, columns)), shape=(layout.k, layout.m)), b, low, high


def solve(nominal: Floats, A: Rows, b: Floats, low: Floats, high: Floats, tolerance: float) -> tuple[Floats, Floats]:
    """The action, and its row of the report. Conflicting rows get the least worst violation."""
    A, scale = _unit_rows(A)
    usable = (scale > 0) & np.isfinite(b)
    rows, offsets, box = A[usable], b[usable] * scale[usable], sparse.eye_array(len(nominal), format="csr")
    bounded = np.isfinite(np.r_[high, low])
    C = sparse.vstack([rows, sparse.vstack([box, -box], format="csr")[bounded]], format="csr")
    limits, size = np.r_[high, -low][bounded], max(np.abs(np.clip(nominal, low, high)).max(), -offsets.min(), 1e-300)

    shortfall = np.zeros(len(offsets))
    u, multipliers, solved = _nearest(nominal / size, C, np.r_[offsets, limits] / size)
    if not solved:
        shortfall = _least_violation(rows, offsets / size, low / size, high / size)
        u, multipliers, solved = _nearest(nominal / size, C, np.r_[offsets / size + shortfall, limits / size])

    u = np.clip(np.nan_to_num(u * size), low, high)
    pushes = np.zeros(2 * len(u), bool)
    pushes[bounded] = multipliers[len(offsets) :] > 0
    u = np.where(pushes[: len(u)], high, np.where(pushes[len(u) :], low, u))
    signed = np.zeros(len(b))
    signed[usable] = multipliers[: len(offsets)] * size * scale[usable] * np.where(shortfall > tolerance, -1, 1)
    relaxed = shortfall.max() > tolerance or (b[~usable] < 0).any()
    status = Status.UNCONVERGED if not solved else Status.RELAXED if relaxed else Status.CORRECTED
    return u, np.r_[status, 0, np.linalg.norm(np.maximum(rows @ u - offsets, 0)), signed]


def split_gradient(A: Rows, active: Any, free: Any, gradient: Floats) -> tuple[Floats, Floats]:
    """As `batch_kernels.split_gradients`: the rest of the gradient, and its weights on the rows."""
    unit, scale = _unit_rows(A)
    N, weights = unit[active] @ sparse.diags_array(free.astype(float)), np.zeros(len(scale))
    _, weights[active] = _on_rows(gradient * free, N, np.zeros(N.shape[0]), np.zeros(N.shape[0]))
    return gradient - unit.T @ weights, weights * scale


def _unit_rows(A: Rows) -> tuple[Rows, Floats]:
    length = np.sqrt(A.multiply(A).sum(axis=1))
    scale = np.divide(1, length, out=np.zeros(len(length)), where=length > 0)
    return sparse.diags_array(scale) @ A, scale


def _on_rows(nominal: Floats, N: Rows, offsets: Floats, multipliers: Floats) -> tuple[Floats, Floats]:
    """The nearest point with N u = offsets, by the method of multipliers, which copes with dependent rows."""
    matrix = (sparse.eye_array(N.shape[1]) + STIFFNESS * N.T @ N).tocsc()
    inverse, u = splu(matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0).solve, nominal
    for _ in range(30):
        step = inverse(nominal - u - N.T @ (multipliers + STIFFNESS * (N @ u - offsets)))
        multipliers = multipliers + STIFFNESS * (N @ u - offsets + N @ step)
        u = u + step
        if np.abs(step).max() <= 1e-14 * np.abs(nominal).max():
            break
    return u, multipliers


def _nearest(nominal: Floats, C: Rows, d: Floats) -> tuple[Floats, Floats, bool]:
    """The nearest u with C u ≤ d, its multipliers, and whether they pass the optimality conditions."""
    solver, identity = piqp.SparseSolver(), sparse.identity(len(nominal), format="csc")
    for name in ("eps_abs", "eps_rel", "eps_duality_gap_abs", "eps_duality_gap_rel"):
        setattr(solver.settings, name, 1e-11)
    solver.setup(identity, -nominal, G=sparse.csc_matrix(C), h_u=d)
    solver.solve()  # its answer is only a guess at the rows that bind, so its status does not matter
    u, multipliers = np.array(solver.result.x), np.array(solver.result.z_u)
    active = multipliers > d - C @ u
    for _ in range(10 if (C @ u - d).max() < 1e-6 else 0):
        multipliers = multipliers * active
        u, multipliers[active] = _on_rows(nominal, C[active], d[active], multipliers[active])
        excess, size = C @ u - d, max(np.abs(u).max(), 1)
        wrong = np.where(active, multipliers < -1e-10 * size, excess > 1e-11 * size)
        if not wrong.any():
            balanced = np.abs(u - nominal + C.T @ multipliers).max() <= 1e-9 * size
            return (
                u,
                np.maximum(multipliers, 1e-300) * active,
                balanced and np.abs(excess * active).max() <= 1e-9 * size,
            )
        active ^= wrong
    return u, np.zeros(len(d)), False


def _least_violation(rows: Rows, offsets: Floats, low: Floats, high: Floats) -> Floats:
    """Each row's: the least worst, and within that the least total, so that rows outside a conflict are still met."""
    (k, m), most = rows.shape, np.inf
    for loosening in (sparse.csr_array(np.ones((k, 1))), sparse.eye_array(k)):
        count = loosening.shape[1]
        bounds = np.c_[np.r_[low, np.zeros(count)], np.r_[high, np.full(count, most)]]
        found = linprog(np.r_[np.zeros(m), np.ones(count)], sparse.hstack([rows, -loosening]), offsets, bounds=bounds)
        if not found.success:
            return np.zeros(k)
        shortfall: Floats = np.maximum(rows @ np.clip(found.x[:m], low, high) - offsets, 0)
        most = shortfall.max()
    return shortfall
