"""The driver of `swarm_step`: it gathers a swarm's rows for the solver, and each agent's answer after the guard."""

import math
from typing import NamedTuple

from .._arrays import Floats, Ints
from .._runtime.call_kernels import run, run_one
from .._runtime.jit import helper, inlined, kernel
from .._runtime.pointer_kernels import ZERO, Matrix, Vector, integers, matrix, named, table_after, vector
from ..guard.plan import FOR_EVER, FOR_HORIZON
from ..solver.dense_kernels import CORRECTED, MULTIPLIERS, RELAXED, STATUS, UNCONVERGED
from ..solver.vector_kernels import copy
from ..systems.neighbour_kernels import BALL, RADIUS, distance_squared, fit, overlapping, search_size
from .kernels import AnswerAt, keep_within_as_float32
from .sidestep import AT_OBSTACLES

DONE, REFUSED, MORE_PAIRS, MORE_ROWS, BEYOND_REACH = range(5)
PADDING = -1
NUDGE = 1e-6
CRAMPED = 0.5  # share of its buffer, below which a margin gives its agents a way to retreat


class AgentAt(NamedTuple):
    size: int
    search_certificate: int
    A: int
    b: int
    low: int
    high: int
    leeway: int
    ball: int
    nominal: int
    proposal: int
    solved: int
    binding: int
    way_out: int
    can_retreat: int
    doomed: int
    rival: int


class PairAt(NamedTuple):
    size: int
    A: int
    b: int
    leeway: int


class Settings(NamedTuple):
    agents: int
    n: int
    m: int
    k: int
    pair_k: int
    first_pair_margin: int  # in the numbering that users see
    block: int  # pairs in one call
    agent: AgentAt
    pair: PairAt
    answer: AnswerAt
    guarded: int
    pose: int  # addresses of machine code, and of its parameters
    own_parameters: int
    pose_pair: int
    pair_parameters: int
    push: int
    conclude: int
    pairs: int  # room in the list of pairs


class Joint(NamedTuple):
    """One swarm's rows so far. Each spans the inputs of two agents, or those of one agent twice."""

    settings: Vector
    agents: Matrix
    values: Matrix
    columns: Matrix
    b: Vector
    margins: Vector  # which of the agent's or the pair's margins a row stands for
    low: Vector
    high: Vector


def memory_size(s: Settings) -> int:
    return s.agents * BALL + (s.block + 1) * (2 * s.n + s.pair.size) + 2 * s.pairs + search_size(s.agents)


@helper
def _note_the_way_out(settings: Vector, agents: Matrix, i: int, j: int, row: Vector, crossed: bool) -> None:
    s, squares = named(Settings, settings), 1e-300
    for e in range(len(row)):
        squares += row[e] * row[e]
    for e in range(len(row) if s.guarded else 0):
        agent = agents[i if e < s.m else j]
        agent[s.agent.way_out + e % s.m] -= row[e] / math.sqrt(squares) * (1e3 if crossed else 1.0)
        if crossed:
            agent[s.agent.doomed], agent[s.agent.rival] = 1.0, (i != j) * (1 + (j if e < s.m else i))


@inlined
def _add_row(joint: Joint, count: int, i: int, j: int, row: Vector, b: float, index: int, leeway: float) -> int:
    """Keep a row unless every action within the bounds meets it. The last place is scratch, for those with no room."""
    m, largest = len(joint.values[0]) // 2, 0.0
    if leeway < CRAMPED:
        _note_the_way_out(joint.settings, joint.agents, i, j, row, leeway < 0.0)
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
def _is_crossed(s: Settings, pair: Vector, blindly: bool) -> bool:
    """Whether one of a pair's margins is; `blindly`, with a row that gives no direction, as on the same spot."""
    crossed = False
    for r in range(s.pair_k):
        if pair[s.pair.leeway + r] < 0.0:
            steers = False
            for e in range(2 * s.m if blindly else 0):
                steers |= pair[s.pair.A + r * 2 * s.m + e] != 0.0
            crossed |= not steers
    return crossed


@helper
def _pose_pairs(settings: Vector, states: Matrix, pairs: Vector, table: Matrix, results: Matrix) -> None:
    s = named(Settings, settings)
    n, nudged = s.n, table_after(results, 1, s.pair.size)
    for p in range(len(table)):
        row, first, second = table[p], states[pairs[2 * p]], states[pairs[2 * p + 1]]
        for e in range(n):
            row[e], row[n + e] = first[e], second[e]
    run(s.pose_pair, s.pair_parameters, table, results)
    for p in range(len(table)):
        if _is_crossed(s, results[p], True):
            for e in range(2 * n):  # each agent by its own amount, so that a pile opens in all directions
                angle = (1 + pairs[2 * p + e // n]) * (2.4 + e % n)
                table[p, e] += NUDGE * (1.0 + abs(table[p, e])) * math.sin(angle)
            run(s.pose_pair, s.pair_parameters, matrix(table[p], 0, 1, 2 * n), nudged)
            copy(results[p], s.pair.A, nudged[0], s.pair.A, s.pair_k * 2 * s.m)
            copy(results[p], s.pair.b, nudged[0], s.pair.b, s.pair_k)


@kernel
def find_rows(
    numbers: Ints,
    reach: float,
    stretch: float,
    memory: Floats,
    states: Floats,
    agents: Floats,
    bounds: Floats,
    values: Floats,
    columns: Ints,
    b: Floats,
    margins: Ints,
) -> tuple[int, int]:
    """Fill in each agent's record, and the other tables with each swarm's joint QP.

    Returns the outcome, and the most rows (or pairs) that a swarm has.
    """
    s, (batch, room), flat = named(Settings, numbers), b.shape, vector(states, 0, states.size)
    count, n, m, at, settings = s.agents, s.n, s.m, s.agent, vector(numbers, 0, len(numbers))
    for e in range(len(flat)):
        if not math.isfinite(flat[e]):
            return REFUSED, 0
    balls = matrix(memory, 0, count, BALL)
    scratch = table_after(balls, s.block + 1, 2 * n + s.pair.size)
    pairs = integers(table_after(scratch, 1, 0), 0, 2 * s.pairs)
    search, most = vector(table_after(scratch, 1, 0), len(pairs), 0), ZERO
    for swarm in range(batch):
        x = matrix(states, swarm * count * n, count, n)
        joint = Joint(
            settings,
            matrix(agents, swarm * count * at.size, count, at.size),
            matrix(values, swarm * room * 2 * m, room, 2 * m),
            matrix(columns, swarm * room * 2 * m, room, 2 * m),
            vector(b, swarm * room, room),
            vector(margins, swarm * room, room),
            vector(bounds, swarm * count * m, count * m),
            vector(bounds, (batch + swarm) * count * m, count * m),
        )
        run(s.pose, s.own_parameters, x, joint.agents)
        rows = ZERO
        for i in range(count):
            agent = joint.agents[i]
            for j in range(m):
                joint.low[i * m + j], joint.high[i * m + j] = agent[at.low + j], agent[at.high + j]
                if not agent[at.low + j] <= agent[at.high + j]:
                    return REFUSED, 0
            for r in range(s.k):
                rows = _add_row(
                    joint, rows, i, i, vector(agent, at.A + r * m, m), agent[at.b + r], r, agent[at.leeway + r]
                )
            copy(balls[i], ZERO, agent, at.ball, BALL)
            balls[i, RADIUS] = reach / 2 + stretch * balls[i, RADIUS]

        found = overlapping(balls, search, pairs)
        if not fit(found, pairs):
            return MORE_PAIRS, found
        for first in range(0, found, s.block):
            size = min(s.block, found - first)
            some, table = vector(pairs, 2 * first, 2 * size), matrix(scratch, 0, size, 2 * n)
            results = table_after(table, size, s.pair.size)
            _pose_pairs(settings, x, some, table, results)
            for p in range(size):
                i, j, pair = some[2 * p], some[2 * p + 1], results[p]
                if _is_crossed(s, pair, False) and distance_squared(balls[i], balls[j]) > reach * reach:
                    return BEYOND_REACH, i * count + j
                for r in range(s.pair_k):
                    row = vector(pair, s.pair.A + r * 2 * m, 2 * m)
                    rows = _add_row(joint, rows, i, j, row, pair[s.pair.b + r], r, pair[s.pair.leeway + r])
        if rows >= room:
            return MORE_ROWS, rows
        joint.margins[rows], most = PADDING, max(most, rows)

    for swarm in range(batch):
        padding = False
        for r in range(most):
            padding |= margins[swarm, r] == PADDING
            for e in range(2 * m if padding else 0):
                values[swarm, r, e], columns[swarm, r, e], b[swarm, r], margins[swarm, r] = 0.0, 0, 1.0, PADDING
    return DONE, most


@kernel
def steer(
    numbers: Ints,
    strength: float,
    memory: Floats,
    agents: Floats,
    values: Floats,
    columns: Ints,
    b: Floats,
    actions: Floats,
) -> None:
    """Turn the nominal actions into the QP's targets, by the sidestep, and each way out into an action.

    An agent that is past a margin asks for its way out in place of what its policy wants.
    """
    s, (batch, rows) = named(Settings, numbers), b.shape
    m, at = s.m, s.agent
    own, targets, row = (
        matrix(agents, 0, len(agents), at.size),
        matrix(actions, 0, len(agents), m),
        vector(memory, 0, 8 * m + 1),
    )
    for i in range(len(own)):
        copy(own[i], at.nominal, targets[i], ZERO, m)
    for swarm in range(batch if strength else 0):
        for r in range(rows):
            pair = swarm * s.agents + columns[swarm, r, 0] // m, swarm * s.agents + columns[swarm, r, m] // m
            copy(row, ZERO, vector(values, (swarm * rows + r) * 2 * m, 2 * m), ZERO, 2 * m)
            for side in range(2):
                for part, start in enumerate((at.nominal, at.low, at.high)):
                    copy(row, (2 + 2 * part + side) * m, own[pair[side]], start, m)
            row[8 * m] = b[swarm, r]
            run_one(s.push, row, row)
            for side in range(2):
                for j in range(m):
                    targets[pair[side], j] += (
                        strength * (AT_OBSTACLES if pair[0] == pair[1] else 1.0) * row[side * m + j]
                    )
    for i in range(len(own) if s.guarded else 0):
        agent, longest = own[i], 0.0
        way = vector(agent, at.way_out, m)
        for j in range(m):
            longest = max(longest, abs(way[j]))
        agent[at.can_retreat] = longest > 0.0
        for j in range(m if longest > 0.0 else 0):
            low, high = agent[at.low + j], agent[at.high + j]
            idle, end = min(max(0.0, low), high), high if way[j] > 0.0 else low
            span = abs(end - idle) if math.isfinite(end) else 1.0 + abs(agent[at.nominal + j])
            way[j] = idle + way[j] / longest * span
            if agent[at.doomed]:
                targets[i, j] = way[j]


@kernel
def answer_agents(
    numbers: Ints,
    rounds: bool,
    agents: Floats,
    values: Floats,
    columns: Ints,
    b: Floats,
    margins: Ints,
    solved: Floats,
    proposals: Floats,
    actions: Floats,
    answers: Floats,
) -> None:
    """Share out each swarm's report, in `solved`, among the agents of its rows. Then write their answers."""
    s, (batch, rows) = named(Settings, numbers), b.shape
    m, at = s.m, s.agent
    for swarm in range(batch):
        own = matrix(agents, swarm * s.agents * at.size, s.agents, at.size)
        u, lasting = vector(proposals, swarm * s.agents * m, s.agents * m), True
        for r in range(rows):
            i, j, multiplier = columns[swarm, r, 0] // m, columns[swarm, r, m] // m, solved[swarm, MULTIPLIERS + r]
            excess, size = -b[swarm, r], abs(b[swarm, r])
            for e in range(2 * m if solved[swarm, STATUS] > CORRECTED else 0):
                excess += values[swarm, r, e] * u[columns[swarm, r, e]]
                size += abs(values[swarm, r, e]) * (abs(u[columns[swarm, r, e]]) + 1e-3)
            unmet = solved[swarm, STATUS] > CORRECTED and excess > 1e-8 * size
            status = RELAXED if solved[swarm, STATUS] == RELAXED or multiplier < 0.0 else UNCONVERGED
            for each in (i, j):
                own[each, at.solved] = max(own[each, at.solved], float(status * unmet))
                if multiplier:
                    own[each, at.binding] = margins[swarm, r] + s.first_pair_margin * (i != j)
        for i in range(s.agents):  # one agent that does not stop may reach any other in the end
            lasting &= own[i, at.search_certificate] == FOR_EVER
        for i in range(s.agents):
            agent, first = own[i], swarm * s.agents + i
            if not lasting:
                agent[at.search_certificate] = min(agent[at.search_certificate], FOR_HORIZON)
            if agent[at.rival]:
                agent[at.binding] = max(agent[at.binding], s.first_pair_margin)
            copy(agent, at.proposal, u, i * m, m)
            answer, action = vector(answers, first * s.answer.size, s.answer.size), vector(actions, first * m, m)
            run_one(s.conclude, agent, answer)
            copy(action, ZERO, answer, s.answer.action, m)
            if rounds:
                keep_within_as_float32(action, vector(agent, at.low, m), vector(agent, at.high, m))
