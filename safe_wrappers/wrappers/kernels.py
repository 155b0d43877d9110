"""The compiled part of `monitor`."""

from typing import NamedTuple

from .._arrays import Floats, Ints
from .._runtime.call_kernels import run
from .._runtime.jit import kernel
from .._runtime.pointer_kernels import integers, matrix, named, vector
from ..solver.vector_kernels import fill
from ..systems.neighbour_kernels import BALL, RADIUS, overlapping, search_size


class ComparisonAt(NamedTuple):
    size: int
    prediction_substep: int
    prediction_action: int
    prediction_state: int
    start: int
    arrived: int
    error: int
    excess: int
    margin: int


@kernel
def compare(
    numbers: Ints, routine: int, parameters: int, states: Floats, actions: Floats, arrived: Floats, table: Floats
) -> tuple[float, float, float]:
    """Fill a row of the table for each state, from flat arrays. Returns the results of the row with most excess."""
    at, count = named(ComparisonAt, numbers), len(table)
    n, m, rows, worst = len(states) // count, len(actions) // count, matrix(table, 0, count, at.size), 0
    for s in range(count):
        row = rows[s]
        fill(row, 0.0)
        row[at.prediction_substep] = 1.0
        for j in range(m):
            row[at.prediction_action + j] = actions[s * m + j]
        for i in range(n):
            row[at.prediction_state + i] = row[at.start + i] = states[s * n + i]
            row[at.arrived + i] = arrived[s * n + i]
    run(routine, parameters, rows, rows)
    for s in range(count):
        if not rows[s, at.excess] <= max(rows[worst, at.excess], 1.0):
            worst = s
    return rows[worst, at.error], rows[worst, at.excess], rows[worst, at.margin]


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
