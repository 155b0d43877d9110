"""Minimise ‖u − nominal‖² subject to A u ≤ b and low ≤ u ≤ high.

Davis–Yin splitting on the violated rows suggests which constraints bind, and dual active-set pivots
(Goldfarb and Idnani) take that guess to the exact answer.

With k rows and m inputs, constraint i is row i below k, then the m upper bounds, then the m lower ones.
"""

import math
from typing import NamedTuple

from .._arrays import Floats
from .._jit import helper, kernel
from .._span_kernels import ZERO, Matrix, Vector, integers, matrix, vector
from ..status import Status

UNCHANGED, CORRECTED = int(Status.UNCHANGED), int(Status.CORRECTED)
RELAXED, UNCONVERGED = int(Status.RELAXED), int(Status.UNCONVERGED)

ZETA = 0.8
SPLITTING_STEPS = 4
VIOLATED = 1e-12  # relative excess at which a constraint is pivoted in
DEPENDENT = 1e-11  # a unit normal this close to the span of the active ones adds nothing
FAR = 1e3  # rows further out of reach than this many boxes are drawn in, so that relaxing them is precise
SOLVED, STALLED = -1, -2  # what `_pivot` returns in place of the constraint that proves infeasibility


class Workspace(NamedTuple):
    """One problem's constraints with unit normals, and the factors of the active ones: Nᵀ = basisᵀ·R."""

    normals: Matrix
    offsets: Vector
    slack: Vector
    length: Vector
    relaxed: Vector
    basis: Matrix
    R: Matrix
    multipliers: Vector
    direction: Vector
    coordinates: Vector
    active: Vector
    candidates: Vector


def workspace_size(k: int, m: int) -> int:
    return (k + 2 * m) * (m + 9) + 2 * m * m


@helper
def workspace(memory: Vector, k: int, m: int) -> Workspace:
    count = k + 2 * m
    return Workspace(
        normals=matrix(memory, 9 * count, count, m),
        basis=matrix(memory, (9 + m) * count, m, m),
        R=matrix(memory, (9 + m) * count + m * m, m, m),
        offsets=vector(memory, 0, count),
        slack=vector(memory, count, k),
        length=vector(memory, 2 * count, k),
        relaxed=vector(memory, 3 * count, k),
        multipliers=vector(memory, 4 * count, m + 1),
        direction=vector(memory, 5 * count, m),
        coordinates=vector(memory, 6 * count, m + 1),
        active=integers(memory, 7 * count, m + 1),
        candidates=integers(memory, 8 * count, count),
    )


@helper
def _dot(a: Vector, b: Vector) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@helper
def _solve_upper(R: Matrix, count: int, x: Vector) -> None:
    for i in range(count - 1, -1, -1):
        for j in range(i + 1, count):
            x[i] -= R[i, j] * x[j]
        x[i] /= R[i, i]


@helper
def _solve_transposed(R: Matrix, count: int, x: Vector) -> None:
    for i in range(count):
        for j in range(i):
            x[i] -= R[j, i] * x[j]
        x[i] /= R[i, i]


@helper
def _normalise(row: Vector, unit: Vector) -> float:
    """Returns the row's length. Dividing by its largest entry first keeps the squares in range."""
    largest = 0.0
    for j in range(len(row)):
        largest = max(largest, abs(row[j]))
    for j in range(len(row)):
        unit[j] = row[j] / largest if largest > 0.0 else 0.0
    norm = max(math.sqrt(_dot(unit, unit)), 1.0)
    for j in range(len(row)):
        unit[j] /= norm
    return largest * norm


@helper
def _load_bounds(w: Workspace) -> None:
    k, m = len(w.length), len(w.R)
    for p in range(m):
        for j in range(m):
            w.normals[k + p, j], w.normals[k + m + p, j] = p == j, -1.0 * (p == j)


@helper
def _load(w: Workspace, A: Matrix, b: Vector, low: Vector, high: Vector) -> bool:
    """Load a problem. Returns whether it has a row that no action can affect and that is not met."""
    k, m = len(b), len(low)
    hopeless = False
    _load_bounds(w)
    for i in range(k):
        w.length[i] = _normalise(A[i], w.normals[i])
        lowest = span = 0.0
        for j in range(m):
            if w.normals[i, j] != 0.0:
                lowest += min(w.normals[i, j] * low[j], w.normals[i, j] * high[j])
                span = max(span, abs(low[j]), abs(high[j]))
        w.relaxed[i] = 0.0
        w.offsets[i] = max(b[i] / w.length[i], lowest - FAR * (span if span > 0.0 else 1.0))
        if w.length[i] == 0.0 or w.offsets[i] == -math.inf:
            hopeless |= b[i] < 0.0
            w.offsets[i] = math.inf
    for j in range(m):
        w.offsets[k + j], w.offsets[k + m + j] = high[j], -low[j]
    return hopeless


@helper
def _split(w: Workspace, nominal: Vector, low: Vector, high: Vector, y: Vector) -> int:
    """Davis–Yin steps on the rows that y violates. Lists the constraints that seem to bind.

    With C1 = {bounds on u, s ≥ 0} and C2 = {Au + s = b}, a step on the pair (y, slack) is
        x = P_C1(y);   y ← y + P_C2(2x − y − ζ·(x_u − nominal, 0)) − x
    """
    m = len(y)
    k = len(w.offsets) - 2 * m
    count = 0
    for i in range(k):
        if _dot(w.normals[i], y) > w.offsets[i]:
            gap = w.offsets[i] - _dot(w.normals[i], nominal)
            w.candidates[count] = i
            w.slack[i] = max(gap, 0.0) + math.log1p(math.exp(-abs(gap)))
            count += 1

    for p in range(m):  # RᵀR = I + AᵀA, the matrix behind P_C2
        y[p] = nominal[p]
        for q in range(p, m):
            entry = 1.0 if p == q else 0.0
            for r in range(count):
                entry += w.normals[w.candidates[r], p] * w.normals[w.candidates[r], q]
            for r in range(p):
                entry -= w.R[r, p] * w.R[r, q]
            w.R[p, q] = math.sqrt(entry) if p == q else entry / w.R[p, p]

    u = w.direction
    for _ in range(SPLITTING_STEPS):
        for j in range(m):
            x = min(max(y[j], low[j]), high[j])
            u[j] = 2.0 * x - y[j] - ZETA * (x - nominal[j])
            y[j] -= x
            for r in range(count):
                i = w.candidates[r]
                u[j] += w.normals[i, j] * (w.offsets[i] - abs(w.slack[i]))
        _solve_transposed(w.R, m, u)
        _solve_upper(w.R, m, u)
        for j in range(m):
            y[j] += u[j]
        for r in range(count):
            i = w.candidates[r]
            w.slack[i] = min(w.slack[i], 0.0) + w.offsets[i] - _dot(w.normals[i], u)

    binding = 0
    for r in range(count):
        if w.slack[w.candidates[r]] < 0.0:
            w.candidates[binding] = w.candidates[r]
            binding += 1
    for j in range(m):
        if not low[j] <= y[j] <= high[j]:
            w.candidates[binding] = k + j if y[j] > high[j] else k + m + j
            binding += 1
    return binding


@helper
def _orthogonalise(w: Workspace, count: int, target: Vector) -> float:
    """Split a vector into coordinates on the active basis and a direction, whose norm is returned."""
    m = len(target)
    for j in range(m):
        w.direction[j], w.coordinates[j] = target[j], 0.0
    for _ in range(2):  # the second pass restores what cancellation lost
        for p in range(count):
            along = _dot(w.basis[p], w.direction)
            w.coordinates[p] += along
            for j in range(m):
                w.direction[j] -= along * w.basis[p, j]
    return math.sqrt(_dot(w.direction, w.direction))


@helper
def _activate(w: Workspace, count: int, i: int) -> int:
    """Add constraint i to the active set unless it depends on the others. Returns the new count."""
    norm = _orthogonalise(w, count, w.normals[i])
    if norm <= DEPENDENT or count == len(w.R):
        return count
    for j in range(len(w.R)):
        w.basis[count, j] = w.direction[j] / norm
        w.R[j, count] = w.coordinates[j]
    w.R[count, count], w.active[count] = norm, i
    return count + 1


@helper
def _release(w: Workspace, count: int, position: int) -> int:
    kept = position
    for p in range(position + 1, count):
        w.multipliers[kept] = w.multipliers[p]
        kept = _activate(w, kept, w.active[p])
    return kept


@helper
def _land(w: Workspace, count: int, u: Vector) -> None:
    """Move u onto the active constraints, leaving the multipliers of that move in `coordinates`."""
    for p in range(count):
        w.coordinates[p] = _dot(w.normals[w.active[p]], u) - w.offsets[w.active[p]]
    _solve_transposed(w.R, count, w.coordinates)
    for p in range(count):
        for j in range(len(u)):
            u[j] -= w.coordinates[p] * w.basis[p, j]
    _solve_upper(w.R, count, w.coordinates)


@helper
def _start(w: Workspace, guesses: int, nominal: Vector, u: Vector) -> int:
    """Solve exactly on the guessed constraints, dropping those that pull rather than push."""
    count: int = ZERO
    for r in range(guesses):
        count = _activate(w, count, w.candidates[r])
    while True:
        for j in range(len(u)):
            u[j] = nominal[j]
        _land(w, count, u)
        weakest = ZERO
        for p in range(count):
            w.multipliers[p] = w.coordinates[p]
            if w.multipliers[p] < w.multipliers[weakest]:
                weakest = p
        if count == 0 or not w.multipliers[weakest] < 0.0:
            return count
        count = _release(w, count, weakest)


@helper
def _most_violated(w: Workspace, u: Vector, size: float) -> int:
    for j in range(len(u)):
        size = max(size, abs(u[j]))
    worst, largest = SOLVED, VIOLATED * size
    for i in range(len(w.offsets)):
        excess = _dot(w.normals[i], u) - w.offsets[i]
        if excess > largest:
            worst, largest = i, excess
    return worst if math.isfinite(_dot(w.normals[len(w.offsets) - 1], u)) else STALLED


@helper
def _pivot(w: Workspace, count: int, u: Vector, size: float) -> tuple[int, int]:
    """Add violated constraints until none is left. Returns the outcome and the active count."""
    entering, multiplier = SOLVED, 0.0
    for _ in range(20 * len(w.offsets) + 50):
        if entering == SOLVED:
            for _ in range(2):  # clears the rounding that a distant nominal action leaves
                _land(w, count, u)
            entering, multiplier = _most_violated(w, u, size), 0.0
            if entering < 0:
                return entering, count
        norm = _orthogonalise(w, count, w.normals[entering])
        _solve_upper(w.R, count, w.coordinates)
        excess = _dot(w.normals[entering], u) - w.offsets[entering]
        step, leaving = excess / (norm * norm) if norm > DEPENDENT else math.inf, ZERO - 1
        for p in range(count):
            if w.coordinates[p] > DEPENDENT and w.multipliers[p] < step * w.coordinates[p]:
                step, leaving = w.multipliers[p] / w.coordinates[p], p
        if step == math.inf:
            return entering, count
        multiplier += step
        for p in range(count):
            w.multipliers[p] -= step * w.coordinates[p]
        if norm > DEPENDENT:
            for j in range(len(u)):
                u[j] -= step * w.direction[j]
        if leaving >= 0:
            count = _release(w, count, leaving)
        else:
            w.multipliers[count] = multiplier
            count, entering = _activate(w, count, entering), SOLVED
    return STALLED, count


@helper
def _relax(w: Workspace, count: int, entering: int, level: float) -> float:
    """Loosen the rows in a conflict just enough to end it. All such rows share one level, returned.

    The entering normal is a combination of active ones with no positive weight, which is a Farkas
    certificate. Each certificate is a lower bound on the worst violation, so the last level is the least.
    """
    k = len(w.offsets) - 2 * len(w.R)
    w.active[count], w.coordinates[count] = entering, -1.0
    shortfall = row_weight = 0.0
    for p in range(count + 1):
        i, weight = w.active[p], -w.coordinates[p]
        if weight > DEPENDENT and i < k:
            if not w.relaxed[i]:
                w.relaxed[i] = 1.0
                w.offsets[i] += level
            row_weight += weight
        shortfall += 1e-15 * (abs(w.offsets[i]) + level) * abs(weight) - weight * w.offsets[i]
    rise = max(shortfall / row_weight, 0.0)
    for i in range(k):
        if w.relaxed[i]:
            w.offsets[i] += rise
    return level + rise


@helper
def solve(
    w: Workspace, nominal: Vector, A: Matrix, b: Vector, low: Vector, high: Vector, tolerance: float, u: Vector
) -> tuple[int, int]:
    """Write the answer to u. Returns its status and how many entries of `w.active` bind.

    Rows that conflict by less than `tolerance`, relative to the action's size, count as met.
    """
    k, m = len(b), len(u)
    count, size, met = ZERO, 0.0, True
    for j in range(m):
        u[j] = min(max(nominal[j], low[j]), high[j])
        size = max(size, abs(u[j]))
        if u[j] != nominal[j]:
            w.active[count] = k + j if nominal[j] > u[j] else k + m + j
            w.multipliers[count] = abs(nominal[j] - u[j])
            count += 1
    for i in range(k):
        met &= _dot(A[i], u) <= b[i]
    if met:
        return CORRECTED if count else UNCHANGED, count

    hopeless = _load(w, A, b, low, high)
    guesses = _split(w, nominal, low, high, u)
    level, outcome = 0.0, STALLED
    for _ in range(4 * k + 10):
        outcome, count = _pivot(w, _start(w, guesses, nominal, u), u, size)
        if outcome < 0:
            break
        level, guesses = _relax(w, count, outcome, level), 0

    moved = False
    for j in range(m):
        u[j] = min(max(u[j] if math.isfinite(u[j]) else nominal[j], low[j]), high[j])
        size = max(size, abs(u[j]))
        moved |= u[j] != nominal[j]
    if outcome != SOLVED:
        return UNCONVERGED, 0
    if hopeless or level > tolerance * size:
        return RELAXED, count
    return CORRECTED if moved else UNCHANGED, count


@kernel
def solve_batch(
    nominal: Floats, A: Floats, b: Floats, low: Floats, high: Floats, tolerance: float, memory: Floats, answer: Floats
) -> None:
    """Each row of `answer` gets the action, the active constraints, their multipliers, and the status.

    The list of active constraints ends at −1. A relaxed row's multiplier is NaN.
    """
    (batch, m), k = nominal.shape, b.shape[1]
    w = workspace(vector(memory, 0, len(memory)), k, m)
    for s in range(batch):
        row = matrix(answer, 0, batch, 3 * m + 1)[s]
        row[3 * m], count = solve(
            w, vector(nominal, s * m, m), matrix(A, s * k * m, k, m), vector(b, s * k, k),
            vector(low, s * m, m), vector(high, s * m, m), tolerance, vector(row, 0, m),
        )  # fmt: skip
        for p in range(m):
            i = row[m + p] = w.active[p] if p < count else -1
            row[2 * m + p] = math.nan if 0 <= i < k and w.relaxed[i] else w.multipliers[p]


@kernel
def pull_back(incoming: Floats, A: Floats, answer: Floats, memory: Floats, to_A: Floats, to_offsets: Floats) -> None:
    """The implicit gradient: to the nominal action in place, and to A and (b, high, −low) unless empty.

    On the active set u = nominal − Nᵀλ and N u = offsets. The part of the incoming gradient outside the
    span of N goes to the nominal action, and its coordinates in N go to the offsets.
    """
    batch, m = incoming.shape
    k = A.shape[1] // m
    w = workspace(vector(memory, 0, len(memory)), k, m)
    _load_bounds(w)
    for s in range(batch):
        row, gradient = matrix(answer, 0, batch, 3 * m + 1)[s], vector(incoming, s * m, m)
        count = ZERO
        for p in range(m):
            i = int(row[m + p])
            if 0 <= i < k:
                w.length[i] = _normalise(vector(A, (s * k + i) * m, m), w.normals[i])
            if i >= 0:
                count = _activate(w, count, i)
        _orthogonalise(w, count, gradient)
        _solve_upper(w.R, count, w.coordinates)
        for j in range(m):
            gradient[j] = w.direction[j]
        for p in range(count if len(to_offsets) else 0):
            i, multiplier = w.active[p], row[2 * m + p]
            if i >= k:
                to_offsets[s, i] = w.coordinates[p]
            elif not math.isnan(multiplier):
                to_offsets[s, i] = w.coordinates[p] / w.length[i]
                for j in range(m):
                    to_A[s, i * m + j] = -(multiplier * gradient[j] + w.coordinates[p] * row[j]) / w.length[i]
