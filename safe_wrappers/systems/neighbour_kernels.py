"""Which balls overlap, in time that grows with their number and not with its square.

Centres are sorted into a grid that wraps round, so that a ball far from the rest costs nothing. Each ball
looks for the smaller ones, so that one large ball does not coarsen the search for all.
"""

import math

from .._runtime.jit import helper, inlined
from .._runtime.pointer_kernels import Matrix, Vector, integers, matrix

RADIUS, BALL = 3, 4  # a ball is (x, y, z, radius)
FEW = 48  # balls, up to which one cell is faster than a grid


def search_size(count: int) -> int:
    return 10 * count + 16


@inlined
def distance_squared(a: Vector, b: Vector) -> float:
    x, y, z = a[0] - b[0], a[1] - b[1], a[2] - b[2]
    return float(x * x + y * y + z * z)


@inlined
def _cell(coordinate: float, scale: float) -> int:
    return math.floor(max(min(coordinate * scale, 1e15), -1e15))


@helper
def _lay_out(balls: Matrix, sides: Vector) -> float:
    """Choose a power of two for the cells along each axis. Returns the cells per unit of length."""
    total = 1e-300
    for i in range(len(balls)):
        total += balls[i, RADIUS]
    scale = len(balls) / (2.0 * total) if len(balls) > FEW and total < math.inf else 0.0
    for axis in range(3):
        least, most, sides[axis] = math.inf, -math.inf, 1
        for i in range(len(balls) if scale else 0):
            least, most = min(least, balls[i, axis]), max(most, balls[i, axis])
        while sides[axis] < min((most - least) * scale, len(balls)):
            sides[axis] *= 2
    while sides[0] * sides[1] * sides[2] > 4 * len(balls):
        sides[0 if sides[0] >= max(sides[1], sides[2]) else 1 if sides[1] >= sides[2] else 2] //= 2
    return scale


@inlined
def _span(ball: Vector, axis: int, scale: float, side: int) -> tuple[int, int]:
    """The first cell and the number of cells in which a smaller ball that overlaps this one can lie."""
    if side == 1:
        return 0, 1
    first = _cell(ball[axis] - 2.0 * ball[RADIUS], scale)
    return first & (side - 1), min(_cell(ball[axis] + 2.0 * ball[RADIUS], scale) - first + 1, side)


@helper
def overlapping(balls: Matrix, memory: Vector, pairs: Vector) -> int:
    """Write the two indices of each overlapping pair. Returns how many there are, which may be more than fit."""
    count, last = len(balls), len(pairs) - 2
    sides, cells, names = integers(memory, 0, 3), integers(memory, 3, count), integers(memory, 3 + count, count)
    ordered, scale = matrix(memory, 3 + 2 * count, count, BALL), _lay_out(balls, sides)
    across, up, deep = sides[0], sides[1], sides[2]
    starts = integers(memory, 3 + 6 * count, across * up * deep + 2)
    for c in range(len(starts)):
        starts[c] = 0
    for i in range(count):
        x, y, z = _cell(balls[i, 0], scale), _cell(balls[i, 1], scale), _cell(balls[i, 2], scale)
        cells[i] = ((z & (deep - 1)) * up + (y & (up - 1))) * across + (x & (across - 1))
        starts[cells[i] + 2] += 1
    for c in range(2, len(starts)):
        starts[c] += starts[c - 1]
    for i in range(count):
        p = starts[cells[i] + 1]
        starts[cells[i] + 1], names[p] = p + 1, i
        for e in range(BALL):
            ordered[p, e] = balls[i, e]

    found = 0
    for p in range(count):
        ball, radius, name = ordered[p], ordered[p, RADIUS], names[p]
        x, width = _span(ball, 0, scale, across)
        y, height = _span(ball, 1, scale, up)
        z, depth = _span(ball, 2, scale, deep)
        for layer in range(z, z + depth):
            for line in range(y, y + height):
                base = ((layer & (deep - 1)) * up + (line & (up - 1))) * across
                for wrapped in range(1 + (x + width > across)):
                    first, end = (0, x + width - across) if wrapped else (x, min(x + width, across))
                    for q in range(starts[base + first], starts[base + end]):
                        other, at = ordered[q, RADIUS], min(2 * found, last)
                        smaller = (other < radius) | ((other == radius) & (q < p))
                        pairs[at], pairs[at + 1] = name, names[q]  # kept only if counted: a branch would cost more
                        found += smaller & (distance_squared(ball, ordered[q]) <= (radius + other) * (radius + other))
    return found


@inlined
def fit(found: int, pairs: Vector) -> bool:
    """Whether `overlapping` had room for them all. It uses the last place as scratch."""
    return 2 * found < len(pairs)
