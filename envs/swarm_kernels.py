"""What each robot of a swarm sees of its neighbours, and which pairs may have touched during a step."""

import math

import numpy as np
from numpy.typing import NDArray

from safe_wrappers._arrays import Floats, Ints
from safe_wrappers._runtime.jit import helper, inlined, kernel
from safe_wrappers._runtime.pointer_kernels import ZERO, Matrix, Vector, integers, matrix, vector
from safe_wrappers.systems.neighbour_kernels import BALL, RADIUS, fit, overlapping, search_size

SIGHT = 2.0  # metres between centres
NEIGHBOURS, FEATURES = 5, 5


def memory_size(agents: int, pairs: int) -> int:
    return agents * (BALL + 2 * NEIGHBOURS) + 2 * pairs + search_size(agents)


@inlined
def _offer(distances: Vector, names: Vector, distance: float, name: int) -> None:
    """Keep the nearest few, in order."""
    place = len(names)
    while place and distance < distances[place - 1]:
        if place < len(names):
            distances[place], names[place] = distances[place - 1], names[place - 1]
        place -= 1
    if place < len(names):
        distances[place], names[place] = distance, name


@inlined
def _closest_on_chords(before: Matrix, after: Matrix, i: int, j: int) -> float:
    x, y = before[j, 0] - before[i, 0], before[j, 1] - before[i, 1]
    dx, dy = after[j, 0] - after[i, 0] - x, after[j, 1] - after[i, 1] - y
    along = min(max(-(x * dx + y * dy) / (dx * dx + dy * dy + 1e-300), 0.0), 1.0)
    return math.sqrt((x + along * dx) * (x + along * dx) + (y + along * dy) * (y + along * dy))


@helper
def _describe(seen: Vector, states: Matrix, i: int, distances: Vector, names: Vector) -> None:
    for rank in range(NEIGHBOURS):
        nearness, j = 1.0 - distances[rank] / SIGHT, names[rank]
        for axis in range(2):
            closing = states[j, 2 + axis] - states[i, 2 + axis]
            seen[rank * FEATURES + axis] = nearness * (states[j, axis] - states[i, axis]) / (distances[rank] + 1e-9)
            seen[rank * FEATURES + 3 + axis] = nearness * closing / (1.0 + abs(closing))
        seen[rank * FEATURES + 2] = nearness


@kernel
def survey(
    agents: int,
    touching: float,
    memory: Floats,
    before: Floats,
    after: Floats,
    observations: NDArray[np.float32],
    nearest: Floats,
    suspects: Ints,
) -> int:
    """Fill the last columns of each robot's observation, and the distance to its nearest neighbour, up to `SIGHT`.

    Lists the pairs whose chords over the step come within `touching`. Returns their number, or −1 if
    `suspects` is too short to hold a swarm's pairs as well.
    """
    n, room, width, count = after.shape[1], len(suspects), observations.shape[1], ZERO
    balls = matrix(memory, 0, agents, BALL)
    distances = matrix(balls, agents * BALL, agents, NEIGHBOURS)
    names = matrix(integers(distances, agents * NEIGHBOURS, 0), 0, agents, NEIGHBOURS)
    pairs = integers(distances, 2 * agents * NEIGHBOURS, 2 * room)
    search = vector(distances, 2 * agents * NEIGHBOURS + 2 * room, 0)
    for first in range(0, len(after), agents):
        old, new = matrix(before, first * n, agents, n), matrix(after, first * n, agents, n)
        for i in range(agents):
            travel = abs(new[i, 0] - old[i, 0]) + abs(new[i, 1] - old[i, 1])
            balls[i, 0], balls[i, 1], balls[i, 2] = new[i, 0], new[i, 1], 0.0
            balls[i, RADIUS] = max(SIGHT / 2, touching / 2 + travel)
            for rank in range(NEIGHBOURS):
                distances[i, rank], names[i, rank] = SIGHT, i
        found = overlapping(balls, search, pairs)
        if not fit(found + count, pairs):
            return -1
        for p in range(found):
            i, j = pairs[2 * p], pairs[2 * p + 1]
            distance = math.sqrt((new[i, 0] - new[j, 0]) ** 2 + (new[i, 1] - new[j, 1]) ** 2)
            _offer(distances[i], names[i], distance, j)
            _offer(distances[j], names[j], distance, i)
            if _closest_on_chords(old, new, i, j) < touching:
                suspects[count, 0], suspects[count, 1] = first + i, first + j
                count += 1
        for i in range(agents):
            seen = vector(observations, (first + i + 1) * width - NEIGHBOURS * FEATURES, NEIGHBOURS * FEATURES)
            _describe(seen, new, i, distances[i], names[i])
            nearest[first + i] = distances[i, 0]
    return int(count)
