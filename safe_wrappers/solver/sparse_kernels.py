"""Matrix-free solves on sparse rows, whose cost follows the number of entries however the rows connect.

For multipliers λ ≥ 0, u = clip(nominal − Aᵀλ) is the answer once it meets every row, and meets those with
λ > 0 exactly. Sweeps of coordinate ascent on λ find those rows, and conjugate gradients land on them.
"""

import math
from typing import NamedTuple

from .._runtime.jit import helper, inlined
from .._runtime.pointer_kernels import ZERO, Vector, integers, vector
from .dense_kernels import PASSES, ROUNDS, VIOLATED
from .group_kernels import END, Groups, entries, join, link, row_times, separate
from .vector_kernels import add, dot, fill

SWEEPS, HALVINGS = 3, 6  # in one round
GRADIENT_PASSES = 1000.0
FEW = 100  # rows, up to which a face is not worth splitting into groups
OVERRELAXATION = 1.3
FLAT = 1e-9  # curvature below which the rows count as dependent


class Face(NamedTuple):
    """The rows with a multiplier, at unit length and on the free inputs only, and vectors over them."""

    values: Vector
    columns: Vector
    starts: Vector
    rows: Vector
    ends: Vector
    scale: Vector
    solution: Vector
    residual: Vector
    direction: Vector
    image: Vector
    floor: Vector
    spread: Vector  # these three are over the inputs
    unclipped: Vector
    free: Vector


def face_size(k: int, width: int, m: int) -> int:
    return 2 * k * width + 9 * (k + 1) + 3 * m


@inlined
def _empty_face(groups: Groups, memory: Vector) -> Face:
    k, size, m = len(groups.starts), len(groups.values), len(groups.parent)
    return Face(
        values=vector(memory, 9 * k + 3 * m, size),
        columns=integers(memory, 9 * k + 3 * m + size, size),
        starts=integers(memory, 0, k),
        rows=integers(memory, k, k),
        ends=integers(memory, 8 * k, k),
        scale=vector(memory, 2 * k, k),
        solution=vector(memory, 3 * k, k),
        residual=vector(memory, 4 * k, k),
        direction=vector(memory, 5 * k, k),
        image=vector(memory, 6 * k, k),
        floor=vector(memory, 7 * k, k),
        spread=vector(memory, 9 * k, m),
        unclipped=vector(memory, 9 * k + m, m),
        free=vector(memory, 9 * k + 2 * m, m),
    )


@inlined
def _load_row(groups: Groups, face: Face, i: int, count: int) -> int:
    scale, end = 1.0 / math.sqrt(dot(entries(groups, i), entries(groups, i))), face.starts[count]
    for e in range(groups.starts[i], groups.starts[i + 1]):
        face.values[end], face.columns[end] = groups.values[e] * scale, groups.columns[e]
        end += face.free[groups.columns[e]] != 0.0
    face.rows[count], face.scale[count], face.starts[count + 1] = i, scale, end
    return count + 1 if end > face.starts[count] else count


@helper
def _load_face(groups: Groups, face: Face, multipliers: Vector) -> int:
    """Returns the number of rows. A large face is laid out group by group, each ending at one of `ends`."""
    count = blocks = face.starts[0] = 0
    for i in range(len(multipliers)):
        if multipliers[i] != 0.0:
            count = _load_row(groups, face, i, count)
    if count > FEW:
        for p in range(count):
            join(groups, face.rows[p])
        link(groups)
        count = 0
        for root in range(len(groups.parent)):
            i = groups.first_row[root]
            while i != END:
                count, i = _load_row(groups, face, i, count) if multipliers[i] else count, groups.next_row[i]
            if groups.changed[root]:
                face.ends[blocks] = count
                blocks += 1
        separate(groups)
    face.ends[blocks] = count
    return count


@helper
def _conjugate_gradients(face: Face, first: int, count: int, tolerance: float, passes: float) -> bool:
    """Move `solution` by the x with N Nᵀx = residual, for some of the face's rows N. Returns whether it got there.

    An entry that would fall below its floor stops on it, and its row leaves. That is also the way out of a
    face whose rows are dependent, along which the step is otherwise endless.
    """
    solution, residual = vector(face.solution, first, count), vector(face.residual, first, count)
    direction, image = vector(face.direction, first, count), vector(face.image, first, count)
    floor, starts = vector(face.floor, first, count), vector(face.starts, first, count + 1)
    squares, carried = dot(residual, residual), 0.0
    fill(direction, 0.0)
    for _ in range(min(3 * count + 5, int(passes))):
        if squares <= tolerance * tolerance:
            return True
        for e in range(starts[0], starts[count]):
            face.spread[face.columns[e]] = 0.0
        for p in range(count):
            along = direction[p] = residual[p] + carried * direction[p]
            for e in range(starts[p], starts[p + 1]):
                face.spread[face.columns[e]] += face.values[e] * along
        for p in range(count):
            image[p] = row_times(face, first + p, face.spread) if solution[p] > floor[p] else 0.0
        curvature = dot(direction, image)
        step, leaving = squares / curvature if curvature > FLAT * dot(direction, direction) else math.inf, -1
        for p in range(count):
            if solution[p] + step * direction[p] < floor[p]:
                step, leaving = (floor[p] - solution[p]) / direction[p], p
        if not step < math.inf:
            return False
        add(solution, step, direction)
        add(residual, -step, image)
        if leaving >= 0:
            solution[leaving], residual[leaving] = floor[leaving], 0.0
        before, squares = squares, dot(residual, residual)
        carried = squares / before if leaving < 0 else 0.0
    return False


@helper
def _solve_face(face: Face, count: int, tolerance: float, rough: float, passes: float) -> bool:
    """Group by group, to the tolerance; in a large group, only to `rough` times its residual."""
    first, block, converged = ZERO, 0, True
    while first < count:
        residual = vector(face.residual, first, face.ends[block] - first)
        enough = max(tolerance, rough * math.sqrt(dot(residual, residual)) if len(residual) > FEW else 0.0)
        converged &= _conjugate_gradients(face, first, len(residual), enough, passes)
        first, block = face.ends[block], block + 1
    return converged


@helper
def _sweep(groups: Groups, face: Face, problem: tuple[Vector, ...], multipliers: Vector, u: Vector) -> None:
    _, b, low, high, _ = problem
    for i in range(len(b)):
        excess = row_times(groups, i, u) - b[i]
        if excess > 0.0 or multipliers[i] > 0.0:
            change = max(OVERRELAXATION * excess / dot(entries(groups, i), entries(groups, i)), -multipliers[i])
            if math.isfinite(change):
                multipliers[i] += change
                for e in range(groups.starts[i], groups.starts[i + 1]):
                    j = groups.columns[e]
                    face.unclipped[j] -= change * groups.values[e]
                    u[j] = min(max(face.unclipped[j], low[j]), high[j])


@helper
def _respond(groups: Groups, face: Face, problem: tuple[Vector, ...], multipliers: Vector, u: Vector) -> float:
    """Work out u afresh from the multipliers. Returns the dual value, which ascent raises."""
    nominal, b, low, high, _ = problem
    value = 0.0
    for j in range(len(u)):
        face.unclipped[j] = nominal[j]
    for i in range(len(b)):
        if multipliers[i] > 0.0:
            value -= multipliers[i] * b[i]
            for e in range(groups.starts[i], groups.starts[i + 1]):
                face.unclipped[groups.columns[e]] -= multipliers[i] * groups.values[e]
    for j in range(len(u)):
        u[j] = min(max(face.unclipped[j], low[j]), high[j])
        face.free[j] = 1.0 if u[j] == face.unclipped[j] else 0.0
        value += (u[j] - nominal[j]) * (u[j] - nominal[j]) / 2 + (nominal[j] - face.unclipped[j]) * u[j]
    return value


@inlined
def is_settled(groups: Groups, i: int, multiplier: float, offset: float, u: Vector, size: float) -> bool:
    """Whether row i passes its optimality conditions."""
    excess = row_times(groups, i, u) - offset
    if multiplier == 0.0:
        return excess <= 0.0
    return abs(excess) <= VIOLATED * size * math.sqrt(dot(entries(groups, i), entries(groups, i))) < math.inf


@helper
def ascend(
    groups: Groups, problem: tuple[Vector, ...], size: float, memory: Vector, multipliers: Vector, u: Vector
) -> tuple[bool, int]:
    """Returns whether every row is settled, and the rounds taken. u belongs to the multipliers either way."""
    face, b, tuning = _empty_face(groups, memory), problem[1], problem[4]
    _respond(groups, face, problem, multipliers, u)
    rounds = int(min(tuning[ROUNDS], 4 + len(b) // 32))  # small problems are better off with the pivots
    unsettled = len(b) + 1
    for taken in range(1, rounds + 1):
        for _ in range(SWEEPS):
            _sweep(groups, face, problem, multipliers, u)
        value = _respond(groups, face, problem, multipliers, u)
        for j in range(len(u) if size == 0.0 else 0):  # a nominal action of zero gives no scale
            size = max(size, abs(u[j]))
        count = _load_face(groups, face, multipliers)
        for p in range(count):
            i = face.rows[p]
            face.residual[p] = (row_times(groups, i, u) - b[i]) * face.scale[p]
            face.solution[p], face.floor[p] = 0.0, -multipliers[i] / face.scale[p]
        _solve_face(face, count, 0.1 * VIOLATED * size, 1e-2 if taken <= 2 else 1e-6, tuning[PASSES])
        for halvings in range(HALVINGS + 1):  # the step knows nothing of inputs that reach or leave a bound
            share = 0.5 ** float(halvings) if halvings < HALVINGS else 0.0
            for p in range(count):
                multipliers[face.rows[p]] = max(share * face.solution[p] - face.floor[p], 0.0) * face.scale[p]
            if _respond(groups, face, problem, multipliers, u) >= value - 1e-12 * abs(value):
                break
        earlier, unsettled = unsettled, 0
        for i in range(len(b)):
            unsettled += not is_settled(groups, i, multipliers[i], b[i], u, size)
        if unsettled == 0 or earlier <= unsettled <= FEW // 4:  # a few rows that stay unsettled may conflict
            return unsettled == 0, taken
    return False, rounds


@helper
def weigh_rows(
    groups: Groups, multipliers: Vector, free: Vector, gradient: Vector, memory: Vector, to_b: Vector
) -> bool:
    """As `batch_kernels.split_gradients`, for one sample. If the rows are too near dependent, does nothing."""
    face = _empty_face(groups, memory)
    for j in range(len(free)):
        face.free[j] = free[j]
    for i in range(len(multipliers)):
        if multipliers[i] != 0.0 and not 1e-280 < dot(entries(groups, i), entries(groups, i)) < 1e280:
            return False
    count = _load_face(groups, face, multipliers)
    for p in range(count):
        face.residual[p], face.solution[p], face.floor[p] = row_times(face, p, gradient), 0.0, -math.inf
    if not _solve_face(face, count, 1e-14 * math.sqrt(dot(gradient, gradient)), 0.0, GRADIENT_PASSES):
        return False
    for p in range(count):
        i = face.rows[p]
        to_b[i] = face.solution[p] * face.scale[p]
        for e in range(groups.starts[i], groups.starts[i + 1]):
            gradient[groups.columns[e]] -= to_b[i] * groups.values[e]
    return True
