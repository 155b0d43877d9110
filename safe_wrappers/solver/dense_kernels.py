"""One small, dense problem: minimise ‖u − nominal‖² subject to A u ≤ b and low ≤ u ≤ high.

Davis–Yin splitting on the violated rows suggests which constraints bind, and dual active-set pivots
(Goldfarb and Idnani) take that guess to the exact answer.

With k rows and m inputs, constraint i is row i below k, then the m upper bounds, then the m lower ones.
"""

import math
from typing import NamedTuple, TypeAlias

from .._runtime.jit import helper, inlined
from .._runtime.pointer_kernels import ZERO, Matrix, Vector, integers, matrix, vector
from ..status import Status
from .vector_kernels import add, dot, fill, norm, solve_transposed, solve_upper

UNCHANGED, CORRECTED = int(Status.UNCHANGED), int(Status.CORRECTED)
RELAXED, UNCONVERGED = int(Status.RELAXED), int(Status.UNCONVERGED)

ZETA, STEPS, ROUNDS, PASSES, TOLERANCE, FINISHES = range(6)  # the entries of `options.tuning`
STATUS, ITERATIONS, RESIDUAL, MULTIPLIERS = range(4)  # a row of the report; a relaxed row's multiplier is negated
VIOLATED = 1e-12  # relative excess at which a constraint is pivoted in
DEPENDENT = 1e-11  # a unit normal this close to the span of the active ones adds nothing
FAR = 1e3  # rows further out of reach than this many boxes are drawn in, so that relaxing them is precise
SOLVED, GAVE_UP = -1, -2  # what `_pivot` returns in place of the constraint that proves infeasibility

Box: TypeAlias = tuple[Vector, Vector]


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
    shares: Vector  # of the entering normal in each active one
    active: Vector
    candidates: Vector


def workspace_size(k: int, m: int) -> int:
    return (k + 2 * m) * (m + 10) + 2 * m * m


@inlined
def workspace(memory: Vector, k: int, m: int) -> Workspace:
    count = k + 2 * m
    return Workspace(
        normals=matrix(memory, 10 * count, count, m),
        basis=matrix(memory, (10 + m) * count, m, m),
        R=matrix(memory, (10 + m) * count + m * m, m, m),
        offsets=vector(memory, 0, count),
        slack=vector(memory, count, k),
        length=vector(memory, 2 * count, k),
        relaxed=vector(memory, 3 * count, k),
        multipliers=vector(memory, 4 * count, m + 1),
        direction=vector(memory, 5 * count, m),
        coordinates=vector(memory, 6 * count, m + 1),
        shares=vector(memory, 9 * count, m + 1),
        active=integers(memory, 7 * count, m + 1),
        candidates=integers(memory, 8 * count, count),
    )


@helper
def _load(w: Workspace, A: Matrix, b: Vector, low: Vector, high: Vector) -> bool:
    """Load a problem. Returns whether it has a row that no action can affect and that is not met."""
    k, m = len(b), len(low)
    fill(vector(w.normals, k * m, 2 * m * m), 0.0)
    for j in range(m):
        w.normals[k + j, j], w.normals[k + m + j, j] = 1.0, -1.0
        w.offsets[k + j], w.offsets[k + m + j] = high[j], -low[j]
    hopeless = False
    for i in range(k):
        w.length[i], w.relaxed[i] = norm(A[i]), 0.0
        scale = 1.0 / w.length[i] if w.length[i] > 1e-300 else 0.0
        for j in range(m):
            w.normals[i, j] = A[i, j] * scale
        w.offsets[i] = b[i] * scale
        if w.offsets[i] < 0.0:
            lowest = span = 0.0
            for j in range(m):
                if w.normals[i, j] != 0.0:
                    lowest += min(w.normals[i, j] * low[j], w.normals[i, j] * high[j])
                    span = max(span, abs(low[j]), abs(high[j]))
            w.offsets[i] = max(w.offsets[i], lowest - FAR * (span if span > 0.0 else 1.0))
        if scale == 0.0 or w.offsets[i] == -math.inf:
            hopeless |= b[i] < 0.0
            w.offsets[i] = math.inf
    return hopeless


@helper
def _split(w: Workspace, count: int, nominal: Vector, low: Vector, high: Vector, tuning: Vector, y: Vector) -> int:
    """Davis–Yin steps on the first `count` candidates. Returns how many it took to converge, or 0 if it has not.

    With C1 = {bounds on u, s ≥ 0} and C2 = {Au + s = b}, a step on the pair (y, slack) is
        x = P_C1(y);   y ← y + P_C2(2x − y − ζ·(x_u − nominal, 0)) − x
    """
    m, u = len(y), w.direction
    for r in range(count):
        i = w.candidates[r]
        gap = w.offsets[i] - dot(w.normals[i], nominal)
        w.slack[i] = max(gap, 0.0) + math.log1p(math.exp(-abs(gap)))
    for p in range(m):  # RᵀR = I + AᵀA, the matrix behind P_C2
        row = vector(w.R[p], p, m - p)
        fill(row, 0.0)
        y[p], row[0] = nominal[p], 1.0
        for r in range(count + p):
            source = vector(w.normals[w.candidates[r]] if r < count else w.R[r - count], p, m - p)
            if source[0] != 0.0:
                add(row, source[0] if r < count else -source[0], source)
        scale = 1.0 / math.sqrt(row[0])
        for q in range(m - p):
            row[q] *= scale

    x = vector(w.coordinates, 0, m)
    for step in range(int(tuning[STEPS])):
        for j in range(m):
            x[j] = min(max(y[j], low[j]), high[j])
            u[j] = 2.0 * x[j] - y[j] - tuning[ZETA] * (x[j] - nominal[j])
        for r in range(count):
            i = w.candidates[r]
            add(u, w.offsets[i] - abs(w.slack[i]), w.normals[i])
        solve_transposed(w.R, m, u)
        solve_upper(w.R, m, u)
        change = residual = size = 0.0
        for j in range(m):
            y[j], change = y[j] - x[j] + u[j], change + (u[j] - x[j]) ** 2
            x[j] = min(max(y[j], low[j]), high[j])
            size = max(size, abs(x[j]), abs(min(max(nominal[j], low[j]), high[j])))
        for r in range(count):
            i, before = w.candidates[r], w.slack[w.candidates[r]]
            w.slack[i] = min(before, 0.0) + w.offsets[i] - dot(w.normals[i], u)
            if not tuning[FINISHES]:
                change += (w.slack[i] - before) ** 2
                residual += (dot(w.normals[i], x) + max(w.slack[i], 0.0) - w.offsets[i]) ** 2
        if not tuning[FINISHES] and max(change / tuning[ZETA] ** 2, residual) <= (tuning[TOLERANCE] * size) ** 2:
            return step + 1
    return 0


@inlined
def _suggested(w: Workspace, count: int, low: Vector, high: Vector, y: Vector) -> int:
    """After `_split`, list in place of the candidates the constraints that seem to bind. Returns their count."""
    k, m, binding = len(w.slack), len(y), 0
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
def orthogonalise(w: Workspace, count: int, target: Vector) -> float:
    """Split a vector into coordinates on the active basis and a direction, whose norm is returned."""
    for j in range(len(target)):
        w.direction[j], w.coordinates[j] = target[j], 0.0
    squares = dot(target, target)
    for _ in range(2 if count else 0):
        for p in range(count):
            along = dot(w.basis[p], w.direction)
            w.coordinates[p] += along
            if along != 0.0:
                add(w.direction, -along, w.basis[p])
        before, squares = squares, dot(w.direction, w.direction)
        if squares > 0.01 * before:  # otherwise a second pass restores what cancellation lost
            break
    return math.sqrt(squares)


@inlined
def activate(w: Workspace, count: int, i: int, remainder: float) -> int:
    """Add constraint i, just orthogonalised, unless it depends on the active ones. Returns their count."""
    if remainder <= DEPENDENT or count == len(w.R):
        return count
    scale = 1.0 / remainder
    for j in range(len(w.R)):
        w.basis[count, j] = w.direction[j] * scale
    for p in range(count):
        w.R[p, count] = w.coordinates[p]
    w.R[count, count], w.active[count] = remainder, i
    return count + 1


@helper
def _release(w: Workspace, count: int, position: int) -> int:
    """Take a constraint out of the active set, and mend the factors with Givens rotations."""
    for q in range(position, count - 1):
        w.active[q], w.multipliers[q] = w.active[q + 1], w.multipliers[q + 1]
        for p in range(q + 2):
            w.R[p, q] = w.R[p, q + 1]
    for p in range(position, count - 1):
        length = math.sqrt(w.R[p, p] * w.R[p, p] + w.R[p + 1, p] * w.R[p + 1, p])
        c, s = w.R[p, p] / length, w.R[p + 1, p] / length
        for q in range(p, count - 1):
            w.R[p, q], w.R[p + 1, q] = c * w.R[p, q] + s * w.R[p + 1, q], c * w.R[p + 1, q] - s * w.R[p, q]
        upper, lower = w.basis[p], w.basis[p + 1]
        for j in range(len(upper)):
            upper[j], lower[j] = c * upper[j] + s * lower[j], c * lower[j] - s * upper[j]
    return count - 1


@helper
def _land(w: Workspace, count: int, u: Vector) -> None:
    """Move u onto the active constraints, leaving the move's coordinates on the basis in `coordinates`."""
    for p in range(count):
        w.coordinates[p] = dot(w.normals[w.active[p]], u) - w.offsets[w.active[p]]
    solve_transposed(w.R, count, w.coordinates)
    for p in range(count):
        add(u, -w.coordinates[p], w.basis[p])


@helper
def _start(w: Workspace, guesses: int, nominal: Vector, u: Vector) -> int:
    """Solve exactly on the guessed constraints, dropping those that pull rather than push."""
    count: int = ZERO
    for r in range(guesses):
        remainder = orthogonalise(w, count, w.normals[w.candidates[r]])
        if remainder > 1e-4:  # a mere guess is not worth an ill-conditioned start
            count = activate(w, count, w.candidates[r], remainder)
    while True:
        for j in range(len(u)):
            u[j] = nominal[j]
        _land(w, count, u)
        solve_upper(w.R, count, w.coordinates)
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
    k, m = len(w.slack), len(u)
    for j in range(m):
        size = max(size, abs(u[j]))
        if not math.isfinite(u[j]):
            return GAVE_UP
    worst, largest = SOLVED, VIOLATED * size
    for i in range(k + 2 * m):
        excess = (dot(w.normals[i], u) if i < k else u[i - k] if i < k + m else -u[i - k - m]) - w.offsets[i]
        if excess > largest:
            worst, largest = i, excess
    return worst


@helper
def _pivot(w: Workspace, count: int, u: Vector, size: float) -> tuple[int, int]:
    """Add violated constraints until none is left. Returns the outcome and the active count."""
    entering, multiplier = SOLVED, 0.0
    for _ in range(20 * len(w.offsets) + 50):
        if entering == SOLVED:
            _land(w, count, u)  # clears the rounding of the steps so far
            entering, multiplier = _most_violated(w, u, size), 0.0
            if entering < 0:
                return entering, count
        remainder = orthogonalise(w, count, w.normals[entering])
        for p in range(count):
            w.shares[p] = w.coordinates[p]
        solve_upper(w.R, count, w.shares)
        excess = dot(w.normals[entering], u) - w.offsets[entering]
        step, leaving = excess / (remainder * remainder) if remainder > DEPENDENT else math.inf, ZERO - 1
        for p in range(count):
            if w.shares[p] > DEPENDENT and w.multipliers[p] < step * w.shares[p]:
                step, leaving = w.multipliers[p] / w.shares[p], p
        if step == math.inf:
            return entering, count
        multiplier += step
        add(w.multipliers, -step, vector(w.shares, 0, count))
        if remainder > DEPENDENT:
            add(u, -step, w.direction)
        if leaving >= 0:
            count = _release(w, count, leaving)
        else:
            w.multipliers[count] = multiplier
            count, entering = activate(w, count, entering, remainder), SOLVED
    return GAVE_UP, count


@helper
def _relax(w: Workspace, count: int, entering: int, level: float) -> float:
    """Loosen the rows in a conflict just enough to end it. All such rows share one level, returned.

    The entering normal is a combination of active ones with no positive weight, which is a Farkas
    certificate. Each certificate is a lower bound on the worst violation, so the last level is the least.
    """
    k = len(w.slack)
    w.active[count], w.shares[count] = entering, -1.0
    shortfall = row_weight = 0.0
    for p in range(count + 1):
        i, weight = w.active[p], -w.shares[p]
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
    w: Workspace, known: int, nominal: Vector, A: Matrix, b: Vector, box: Box, tuning: Vector, u: Vector
) -> tuple[int, int, int]:
    """Write the answer to u. Returns its status, how many entries of `w.active` bind, and the splitting steps.

    The first `known` candidates, if any, are constraints that bound in an earlier solve.
    """
    (low, high), k, m = box, len(b), len(u)
    size, moved, guesses = 0.0, False, known
    for j in range(m):
        u[j] = min(max(nominal[j], low[j]), high[j])
        size = max(size, abs(u[j]))
        moved |= u[j] != nominal[j]
    for i in range(0 if known else k):
        if not dot(A[i], u) <= b[i]:
            w.candidates[guesses] = i
            guesses += 1
    if guesses == 0:
        return CORRECTED if moved else UNCHANGED, 0, 0

    hopeless, steps = _load(w, A, b, low, high), 0
    if hopeless:
        guesses = 0
    elif guesses > 1 and not known:  # one violated row leaves nothing to guess
        _split(w, guesses, nominal, low, high, tuning, u)
        guesses, steps = _suggested(w, guesses, low, high, u), int(tuning[STEPS])
    level, outcome, count = 0.0, GAVE_UP, ZERO
    for _ in range(4 * k + 10):
        outcome, count = _pivot(w, _start(w, guesses, nominal, u), u, size)
        if outcome < 0:
            break
        level, guesses = _relax(w, count, outcome, level), 0

    for p in range(count):  # exactly onto active bounds, since the gradient's mask is low < u < high
        if w.active[p] >= k:
            j = (w.active[p] - k) % m
            u[j] = high[j] if w.active[p] < k + m else low[j]
    moved = False
    for j in range(m):
        u[j] = min(max(u[j] if math.isfinite(u[j]) else nominal[j], low[j]), high[j])
        size = max(size, abs(u[j]))
        moved |= u[j] != nominal[j]
    if outcome != SOLVED:
        return UNCONVERGED, 0, steps
    if hopeless or level > tuning[TOLERANCE] * size:
        return RELAXED, count, steps
    return CORRECTED if moved else UNCHANGED, count, steps


@helper
def note_multipliers(w: Workspace, count: int, rows: Vector, multipliers: Vector) -> None:
    """Record the active rows' multipliers, for the rows as they were given. No list of rows means all."""
    for p in range(count):
        r = w.active[p]
        if r < len(w.length):
            size = max(w.multipliers[p] / w.length[r], 1e-300)
            multipliers[rows[r] if len(rows) else r] = -size if w.relaxed[r] else size


@helper
def _split_alone(
    w: Workspace, nominal: Vector, A: Matrix, b: Vector, box: Box, tuning: Vector, u: Vector, report: Vector
) -> None:
    """Davis–Yin steps on all the rows, with no pivots after them."""
    (low, high), met, count = box, True, ZERO
    for j in range(len(u)):
        u[j] = min(max(nominal[j], low[j]), high[j])
    for i in range(len(b)):
        met &= dot(A[i], u) <= b[i]
    if met:
        return
    hopeless = _load(w, A, b, low, high)
    for i in range(len(b)):
        w.candidates[count] = i
        count += w.offsets[i] < math.inf
    steps = _split(w, count, nominal, low, high, tuning, u)
    for j in range(len(u)):
        u[j] = min(max(u[j], low[j]), high[j])
    for r in range(count):
        i = w.candidates[r]
        report[MULTIPLIERS + i] = max(-w.slack[i], 0.0) / (w.length[i] * tuning[ZETA])
    report[STATUS] = UNCONVERGED if not steps else RELAXED if hopeless else CORRECTED
    report[ITERATIONS] = steps if steps else tuning[STEPS]


@inlined
def solve_and_report(
    w: Workspace, nominal: Vector, A: Matrix, b: Vector, box: Box, tuning: Vector, u: Vector, report: Vector
) -> None:
    """`report` starts as zeros. Its residual is left to the caller."""
    if not tuning[FINISHES]:
        _split_alone(w, nominal, A, b, box, tuning, u, report)
        return
    report[STATUS], count, report[ITERATIONS] = solve(w, ZERO, nominal, A, b, box, tuning, u)
    if count:
        note_multipliers(w, count, integers(report, 0, 0), vector(report, MULTIPLIERS, len(b)))
