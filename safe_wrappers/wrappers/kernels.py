"""The compiled part of `watch`."""

from .._arrays import Floats, Ints
from .._jit import kernel
from .._span_kernels import integers, matrix, vector
from ..systems.kernels import run
from ..systems.neighbour_kernels import BALL, RADIUS, overlapping, search_size

ERROR, EXCESS, MARGIN, RESULTS = -3, -2, -1, 3  # the last entries of a row; the excess is the error over its bound


@kernel
def compare(
    routine: int, parameters: int, states: Floats, actions: Floats, arrived: Floats, table: Floats
) -> tuple[float, float, float]:
    """Fill a row of the table for each state, from flat arrays. Returns the results of the row with most excess."""
    count, width = table.shape
    n, m, rows, worst = len(states) // count, len(actions) // count, matrix(table, 0, count, width), 0
    for s in range(count):
        row = rows[s]
        row[0], row[1], row[2] = 0.0, 0.0, 1.0
        for j in range(m):
            row[3 + j] = actions[s * m + j]
        for i in range(n):
            row[3 + m + i] = row[3 + m + 2 * n + i] = states[s * n + i]
            row[3 + m + n + i] = arrived[s * n + i]
    run(routine, parameters, rows, rows)
    for s in range(count):
        if not rows[s, width + EXCESS] <= max(rows[worst, width + EXCESS], 1.0):
            worst = s
    return rows[worst, width + ERROR], rows[worst, width + EXCESS], rows[worst, width + MARGIN]


def scratch_size(agents: int) -> int:
    return BALL * agents + search_size(agents)


@kernel
def close_pairs(states: Floats, agents: int, position: Ints, radius: float, memory: Floats, pairs: Ints) -> int:
    """List the rows of the agents of each swarm that lie within two radii. Returns their count.

    One that `pairs` has no room for is an estimate.
    """
    balls, total = matrix(memory, 0, agents, BALL), 0
    for first in range(0, len(states), agents):
        for i in range(agents):
            for axis in range(RADIUS):
                balls[i, axis] = states[first + i, position[axis]] if axis < len(position) else 0.0
            balls[i, RADIUS] = radius
        own = integers(pairs, 2 * total, 2 * (len(pairs) - total))
        found = overlapping(balls, vector(memory, BALL * agents, len(memory) - BALL * agents), own)
        if total + found >= len(pairs):
            return (total + found) * len(states) // (first + agents)
        for e in range(2 * found):
            own[e] += first
        total += found
    return total
