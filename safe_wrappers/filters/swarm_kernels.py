"""What comes before and after a swarm's solve and guard: gathering its rows, steering, and each agent's verdict."""

import math
from typing import NamedTuple

from .._arrays import Floats, Ints
from .._jit import helper, inlined, kernel
from .._span_kernels import ZERO, Matrix, Vector, integers, matrix, vector
from ..guard import swarm_kernels as guarding
from ..solver.batch_kernels import MULTIPLIERS, STATUS
from ..solver.dense_kernels import CORRECTED, RELAXED, UNCHANGED, UNCONVERGED
from ..systems.kernels import run
from ..systems.neighbour_kernels import BALL, RADIUS, distance_squared, fit, overlapping, search_size
from .kernels import BACKUP, FEASIBLE, LASTING, OWN_SIDESTEP, UNSAFE, conclude, parts, sidestep

DONE, REFUSED, MORE_PAIRS, MORE_ROWS, BEYOND_REACH = range(5)
PADDING = -1
NUDGE = 1e-6
CRAMPED = 0.5  # share of its buffer, below which a margin gives its agents a way to retreat


class Joint(NamedTuple):
    """One swarm's rows so far. Each spans the inputs of two agents, or those of one agent twice."""

    values: Matrix
    columns: Matrix
    b: Vector
    margins: Vector  # which of the agent's or the pair's margins a row stands for
    low: Vector
    high: Vector
    notes: Matrix  # the guard's


def memory_size(agents: int, n: int, m: int, k: int, block: int, pairs: int) -> int:
    return agents * BALL + (block + 1) * (2 * n + k * (2 * m + 2)) + 2 * pairs + search_size(agents)


@helper
def _note_the_way_out(notes: Matrix, i: int, j: int, row: Vector, crossed: bool) -> None:
    m, squares = len(notes[0]) - guarding.NOTES, 1e-300
    for e in range(len(row)):
        squares += row[e] * row[e]
    for e in range(len(row)):
        note = notes[i if e < m else j]
        note[guarding.NOTES + e % m] -= row[e] / math.sqrt(squares) * (1e3 if crossed else 1.0)
        note[guarding.UNSAFE] = max(note[guarding.UNSAFE], 1.0 * crossed)


@inlined
def _add_row(joint: Joint, count: int, i: int, j: int, row: Vector, b: float, index: int, leeway: float) -> int:
    """Keep a row unless every action within the bounds meets it. The last place is scratch, for those with no room."""
    m, largest = len(joint.values[0]) // 2, 0.0
    if leeway < CRAMPED:
        _note_the_way_out(joint.notes, i, j, row, leeway < 0.0)
    for e in range(len(row)):
        column = i * m + e if e < m else j * m + e - m
        largest += max(row[e] * joint.high[column], row[e] * joint.low[column]) if row[e] else 0.0
    if not largest > b:
        return count
    at = min(count, len(joint.b) - 1)
    for e in range(2 * m):
        joint.values[at, e] = row[e] if e < len(row) else 0.0
        joint.columns[at, e] = i * m + e if e < m else j * m + e - m
    joint.b[at], joint.margins[at] = b, index
    return count + 1


@inlined
def _is_crossed(result: Vector, m: int, k: int, blindly: bool) -> bool:
    """Whether one of a pair's margins is; `blindly`, with a row that gives no direction, as on the same spot."""
    crossed = False
    for r in range(k):
        if result[k * (2 * m + 1) + r] < 0.0:
            steers = False
            for e in range(2 * m if blindly else 0):
                steers |= result[r * 2 * m + e] != 0.0
            crossed |= not steers
    return crossed


@helper
def _pair_rows(numbers: Vector, states: Matrix, pairs: Vector, table: Matrix, results: Matrix) -> None:
    n, m, k, routine, parameters = numbers[1], numbers[2], numbers[4], numbers[8], numbers[9]
    for p in range(len(table)):
        row, first, second = table[p], states[pairs[2 * p]], states[pairs[2 * p + 1]]
        for e in range(n):
            row[e], row[n + e] = first[e], second[e]
    run(routine, parameters, table, results)
    nudged = vector(results, len(results) * len(results[0]), len(results[0]))
    for p in range(len(table)):
        if _is_crossed(results[p], m, k, True):
            for e in range(2 * n):  # each agent by its own amount, so that a pile opens in all directions
                angle = (1 + pairs[2 * p + e // n]) * (2.4 + e % n)
                table[p, e] += NUDGE * (1.0 + abs(table[p, e])) * math.sin(angle)
            run(routine, parameters, matrix(table[p], 0, 1, 2 * n), matrix(nudged, 0, 1, len(nudged)))
            for e in range(k * (2 * m + 1)):
                results[p, e] = nudged[e]


@kernel
def find_rows(
    numbers: Ints,
    reach: float,
    stretch: float,
    memory: Floats,
    states: Floats,
    own: Floats,
    notes: Floats,
    bounds: Floats,
    values: Floats,
    columns: Ints,
    b: Floats,
    margins: Ints,
) -> tuple[int, int]:
    """Fill `own` with each agent's `AgentRows`, and the other tables with each swarm's joint problem.

    In the guard's notes, which start as zeros, it marks agents that are past a margin, and sums the ways out.
    Returns the outcome, and the most rows (or pairs) that a swarm has.
    """
    agents, n, m, k, pair_k, block = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], numbers[5]
    (batch, room), width, flat = b.shape, own.shape[1], vector(states, 0, states.size)
    for e in range(len(flat)):
        if not math.isfinite(flat[e]):
            return REFUSED, 0
    balls = matrix(memory, 0, agents, BALL)
    scratch, pair_width = vector(balls, agents * BALL, 0), pair_k * (2 * m + 2)
    pairs = integers(scratch, (block + 1) * (2 * n + pair_width), 2 * numbers[10])
    search = vector(scratch, (block + 1) * (2 * n + pair_width) + len(pairs), 0)

    most = ZERO
    for s in range(batch):
        x, agent_rows = matrix(states, s * agents * n, agents, n), matrix(own, s * agents * width, agents, width)
        joint = Joint(
            matrix(values, s * room * 2 * m, room, 2 * m),
            matrix(columns, s * room * 2 * m, room, 2 * m),
            vector(b, s * room, room),
            vector(margins, s * room, room),
            vector(bounds, s * agents * m, agents * m),
            vector(bounds, (batch + s) * agents * m, agents * m),
            matrix(notes, s * agents * notes.shape[1], agents, notes.shape[1]),
        )
        run(numbers[6], numbers[7], x, agent_rows)
        count = ZERO
        for i in range(agents):
            row = agent_rows[i]
            A, offsets, low, high = parts(row, m, k)
            for j in range(m):
                joint.low[i * m + j], joint.high[i * m + j] = low[j], high[j]
                if not low[j] <= high[j]:
                    return REFUSED, 0
            for r in range(k):
                count = _add_row(joint, count, i, i, A[r], offsets[r], r, row[width - BALL - m - k + r])
            for e in range(BALL):
                balls[i, e] = row[width - BALL + e]
            balls[i, RADIUS] = reach / 2 + stretch * balls[i, RADIUS]

        found = overlapping(balls, search, pairs)
        if not fit(found, pairs):
            return MORE_PAIRS, found
        for first in range(0, found, block):
            size = min(block, found - first)
            some, results = vector(pairs, 2 * first, 2 * size), matrix(scratch, block * 2 * n, size, pair_width)
            _pair_rows(vector(numbers, 0, len(numbers)), x, some, matrix(scratch, 0, size, 2 * n), results)
            for p in range(size):
                i, j, result = some[2 * p], some[2 * p + 1], results[p]
                if _is_crossed(result, m, pair_k, False) and distance_squared(balls[i], balls[j]) > reach * reach:
                    return BEYOND_REACH, i * agents + j
                for r in range(pair_k):
                    offset, leeway = result[pair_k * 2 * m + r], result[pair_k * (2 * m + 1) + r]
                    count = _add_row(joint, count, i, j, vector(result, r * 2 * m, 2 * m), offset, r, leeway)
        if count >= room:
            return MORE_ROWS, count
        joint.margins[count], most = PADDING, max(most, count)

    for s in range(batch):
        padding = False
        for r in range(most):
            padding |= margins[s, r] == PADDING
            for e in range(2 * m if padding else 0):
                values[s, r, e], columns[s, r, e], b[s, r], margins[s, r] = 0.0, 0, 1.0, PADDING
    return DONE, most


@kernel
def steer(
    strength: float,
    values: Floats,
    columns: Ints,
    b: Floats,
    bounds: Floats,
    nominal: Floats,
    notes: Floats,
    actions: Floats,
) -> None:
    """Add the sidestep to `actions`, which start as the nominal ones, and turn each way out into an action.

    An agent that is past a margin asks for its way out in place of what its policy wants.
    """
    (count, m), (batch, rows) = actions.shape, b.shape
    size = count * m // max(batch, 1)
    for s in range(batch if strength else 0):
        low, high = vector(bounds, s * size, size), vector(bounds, (batch + s) * size, size)
        wish, u = vector(nominal, s * size, size), vector(actions, s * size, size)
        for r in range(rows):
            row, places = vector(values, (s * rows + r) * 2 * m, 2 * m), vector(columns, (s * rows + r) * 2 * m, 2 * m)
            share = OWN_SIDESTEP if places[0] == places[m] else 1.0
            sidestep(share * strength, row, places, b[s, r], m, (low, high), wish, u)
    for i in range(len(notes)):
        way, longest = vector(notes, i * notes.shape[1] + guarding.NOTES, m), 0.0
        for j in range(m):
            longest = max(longest, abs(way[j]))
        notes[i, guarding.CAN_RETREAT] = longest > 0.0
        low, high = vector(bounds, i * m, m), vector(bounds, (count + i) * m, m)
        for j in range(m if longest > 0.0 else 0):
            idle, end = min(max(0.0, low[j]), high[j]), high[j] if way[j] > 0.0 else low[j]
            span = abs(end - idle) if math.isfinite(end) else 1.0 + abs(nominal[i, j])
            way[j] = idle + way[j] / longest * span
            if notes[i, guarding.UNSAFE]:
                actions[i, j] = way[j]


@kernel
def report_agents(
    k: int,
    rounds: bool,
    own: Floats,
    values: Floats,
    columns: Ints,
    b: Floats,
    solved: Floats,
    nominal: Floats,
    proposals: Floats,
    notes: Floats,
    actions: Floats,
    report: Floats,
) -> None:
    """Write each agent's code and the projection's share of its action.

    `solved` has the solver's report on each swarm. With no `notes`, the guard is off.
    """
    (count, m), (batch, rows), width = actions.shape, b.shape, own.shape[1]
    agents = count // max(batch, 1)
    for i in range(count):
        report[i, 0], report[i, 1] = UNCHANGED, max(notes[i, guarding.SHARE], 0.0) if len(notes) else 1.0
        for j in range(m):
            if proposals[i, j] != nominal[i, j]:
                report[i, 0] = CORRECTED
    for s in range(batch):
        u = vector(proposals, s * agents * m, agents * m)
        for r in range(rows if solved[s, STATUS] > CORRECTED else 0):
            excess, size = -b[s, r], abs(b[s, r])
            for e in range(2 * m):
                excess += values[s, r, e] * u[columns[s, r, e]]
                size += abs(values[s, r, e]) * (abs(u[columns[s, r, e]]) + 1e-3)
            if excess > 1e-8 * size:
                status = RELAXED if solved[s, STATUS] == RELAXED or solved[s, MULTIPLIERS + r] < 0.0 else UNCONVERGED
                for i in (s * agents + columns[s, r, 0] // m, s * agents + columns[s, r, m] // m):
                    report[i, 0] = max(report[i, 0], float(status))
    lasting = False
    for i in range(count):
        if i % agents == 0:  # one agent that does not stop may reach any other in the end
            lasting = len(notes) > 0
            for j in range(i, i + agents if lasting else i):
                lasting &= notes[j, guarding.RESTS] > 0.0
        status = int(report[i, 0])
        feasible = FEASIBLE if status <= CORRECTED else 0
        if len(notes) and notes[i, guarding.UNSAFE]:
            status, report[i, 1] = UNSAFE, 0.0
        elif report[i, 1] < 1.0:
            status = BACKUP
        row, wish, action = vector(own, i * width, width), vector(nominal, i * m, m), vector(actions, i * m, m)
        report[i, 0] = feasible + LASTING * lasting + conclude(status, row, k, wish, action, rounds)
