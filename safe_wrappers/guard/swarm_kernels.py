"""The guard for many agents: each plans its own step and brake, and those in conflict step down to their brakes.

Once every agent brakes, they replay the tail of the plans accepted a step ago, so the stepping down ends
without a conflict. Plans are recorded as trails, and a pair's margin is followed only through the steps in
which their trails come within reach.
"""

import math
from typing import NamedTuple

from .._arrays import Floats, Ints
from .._jit import helper, inlined, kernel
from .._span_kernels import ZERO, Matrix, Vector, integers, matrix, vector
from ..solver.vector_kernels import copy
from ..systems.kernels import run
from ..systems.neighbour_kernels import BALL, RADIUS, distance_squared, fit, overlapping, search_size
from .kernels import FAILED, FOR_EVER, HEADER, PATH, PAUSED, RUNNING, UNLESS_CROSSED, VERDICT, floor_after, load

# The columns of an agent's notes, after which comes the action that leads away from margins that are close.
SHARE, UNSAFE, CAN_RETREAT, STAGE, STALE, MOVED, GROWN, CONFLICT, LENGTH, STRIDE, REACH, RESUME, RESTS, NOTES = range(
    14
)
# Its stages: first try, backup alone to measure its room, tries with that room, and no way out.
HOPEFUL, MEASURING, MEASURED, LOST = 0.0, 1.0, 2.0, 3.0
DONE, LONGER_TRAILS, MORE_PAIRS = range(3)
LEAST_SHARE = 0.25  # of the proposal in a blend with the backup's action
RETREAT = -0.25  # in place of a share: a blend with the way out, without which agents in contact could freeze
SPARE = 1.1
SLACK = 1e-5  # of a coordinate, added to the reach: more than any margin's room for rounding


class Settings(NamedTuple):
    """Whole numbers, which `check_swarms` takes as an array."""

    agents: int
    n: int
    m: int
    k: int
    branches: int
    block: int  # plans or encounters in one call
    follow_plans: int
    own_parameters: int
    follow_encounters: int
    pair_parameters: int
    plan: int  # the sizes of their rows
    encounter: int
    horizon: int
    steps: int  # room in each trail
    most_steps: int
    pairs: int  # room in the list of pairs


class Swarm(NamedTuple):
    """The tables from `states` to `balls` have a row per agent. A row of `limits` is a result of `AgentRows`."""

    settings: Settings
    position: Vector
    tuning: Vector  # the reach, then the backup's variant
    states: Matrix
    proposals: Matrix
    limits: Matrix
    notes: Matrix
    floors: Matrix
    balls: Matrix
    trails: Matrix  # for each agent and step: a ball around its path, the action and the state at the start
    plans: Matrix
    encounters: Matrix
    owners: Vector  # of the plans or the encounters in hand
    pairs: Vector
    search: Vector


def memory_size(s: Settings) -> int:
    per_agent = s.branches + BALL + s.steps * (BALL + s.m + s.n)
    per_block = s.plan + s.encounter + 2
    return s.agents * per_agent + s.block * per_block + 2 * s.pairs + search_size(s.agents)


@inlined
def _parts(swarm: Swarm, i: int) -> tuple[Vector, Vector, Vector]:
    """An agent's magnitudes, leeways and fallback."""
    s, row = swarm.settings, swarm.limits[i]
    at = len(row) - BALL - s.m - s.k - s.n
    return vector(row, at, s.n), vector(row, at + s.n, s.k), vector(row, at + s.n + s.k, s.m)


@helper
def _start_plan(swarm: Swarm, i: int, plan: Vector) -> None:
    s, note = swarm.settings, swarm.notes[i]
    magnitudes, leeways, fallback = _parts(swarm, i)
    cushion = 1.0 if note[SHARE] else -math.inf
    variant = vector(swarm.tuning, 1, 2)
    load(plan, cushion, variant, fallback, swarm.states[i], magnitudes, s.branches)
    for j in range(s.m):
        aim = note[NOTES + j] if note[SHARE] == RETREAT else swarm.proposals[i, j]
        plan[HEADER + j] = aim if note[SHARE] == 1.0 else fallback[j] + abs(note[SHARE]) * (aim - fallback[j])
    floors, crossed = vector(plan, len(plan) - 2 * s.branches, s.branches), False
    for j in range(s.k):
        crossed |= leeways[j] < 0.0
    for j in range(s.branches):
        floors[j] = swarm.floors[i, j] if note[SHARE] else 0.0
        if crossed or note[STAGE] == LOST:
            floors[j] = -math.inf if note[STAGE] == LOST else UNLESS_CROSSED
    copy(swarm.trails[i * s.steps], BALL + s.m, swarm.states[i], 0, s.n)
    note[LENGTH] = note[STRIDE] = 0.0


@inlined
def _record(swarm: Swarm, i: int, t: int, plan: Vector) -> None:
    """Complete step t of a trail from a plan that has just taken it, and begin the next."""
    s, note = swarm.settings, swarm.notes[i]
    step, state = swarm.trails[i * s.steps + t], vector(plan, HEADER + 2 * s.m, s.n)
    step[0] = step[1] = step[2] = 0.0
    for axis in range(len(swarm.position)):
        step[axis] = (step[BALL + s.m + swarm.position[axis]] + state[swarm.position[axis]]) / 2
    step[RADIUS], plan[PATH] = plan[PATH] / 2, 0.0
    copy(step, BALL, plan, HEADER, s.m)
    if t + 1 < s.steps:
        copy(swarm.trails[i * s.steps + t + 1], BALL + s.m, state, 0, s.n)
    note[LENGTH], note[STRIDE] = t + 1.0, max(note[STRIDE], 2.0 * step[RADIUS])


@inlined
def _step_down(note: Vector) -> None:
    if note[SHARE] > LEAST_SHARE:
        note[SHARE] /= 2.0
    else:
        note[SHARE] = RETREAT if note[SHARE] > 0.0 and note[CAN_RETREAT] else 0.0
    note[STALE] = 1.0


@helper
def _enclose(swarm: Swarm, i: int) -> None:
    """Keep an agent's ball round its trail and its reach. One that still fits stays, and so do its neighbours."""
    note, ball = swarm.notes[i], swarm.balls[i]
    trail = matrix(swarm.trails[i * swarm.settings.steps], 0, int(note[LENGTH]), len(swarm.trails[0]))
    if ball[RADIUS] < 0.0:
        size = note[LENGTH] * note[STRIDE]
        for axis in range(3):
            middle = (trail[0, axis] + trail[len(trail) - 1, axis]) / 2 if len(swarm.position) else 0.0
            ball[axis] = middle if math.isfinite(middle) else 0.0
            size += abs(ball[axis])
        note[REACH] = swarm.tuning[0] / 2 + (SLACK * size if size < math.inf else 0.0)
    squares = 0.0
    for t in range(len(trail)):
        squares = max(squares, distance_squared(ball, trail[t]))
    radius = math.sqrt(squares) + note[STRIDE] / 2
    if not radius < math.inf:  # the plan has diverged, and nobody can keep clear of it
        radius, note[UNSAFE] = 0.0, 1.0
    if ball[RADIUS] < radius + note[REACH]:
        ball[RADIUS], note[GROWN] = SPARE * radius + note[REACH], 1.0


@helper
def _conclude(swarm: Swarm, i: int, plan: Vector) -> None:
    """Keep a plan that respects the agent's own margins, or choose the next to try."""
    s, note = swarm.settings, swarm.notes[i]
    if plan[VERDICT] < 0.0 and note[STAGE] != LOST:
        if not note[SHARE]:
            note[STAGE], note[UNSAFE] = LOST, 1.0
        elif note[STAGE] == HOPEFUL:
            note[STAGE], note[RESUME], note[SHARE] = MEASURING, note[SHARE], 0.0
        else:
            _step_down(note)
    elif note[STAGE] == MEASURING:
        cramped = False
        for j in range(s.branches):
            swarm.floors[i, j] = floor_after(plan[len(plan) - s.branches + j])
            cramped |= swarm.floors[i, j] < 1.0
        note[STAGE], note[SHARE] = MEASURED, note[RESUME]
        if not cramped:
            _step_down(note)
    else:
        note[STALE], note[MOVED], note[RESTS] = 0.0, 1.0, plan[VERDICT] == FOR_EVER
        _enclose(swarm, i)


@helper
def _follow_plans(swarm: Swarm, count: int) -> bool:
    """Record the trails of the agents in hand. Returns whether they had room."""
    s, plans = swarm.settings, matrix(swarm.plans, 0, count, len(swarm.plans[0]))
    for p in range(count):
        _start_plan(swarm, swarm.owners[p], plans[p])
    t, running = ZERO, count
    while running:
        if t == s.steps:
            return False
        run(s.follow_plans, s.own_parameters, plans, plans)
        running = 0
        for p in range(count):
            i, plan = swarm.owners[p], plans[p]
            if swarm.notes[i, LENGTH] == t:
                _record(swarm, i, t, plan)
                if plan[VERDICT] == PAUSED:
                    enough = t + 1 == s.most_steps or (swarm.notes[i, STAGE] == LOST and t >= s.horizon)
                    plan[VERDICT] = FAILED if enough else RUNNING
                if plan[VERDICT] == RUNNING:
                    running += 1
                else:
                    _conclude(swarm, i, plan)
                    swarm.notes[i, LENGTH] = -(t + 1.0)
        t += 1
    for p in range(count):
        swarm.notes[swarm.owners[p], LENGTH] *= -1.0
    return True


@helper
def _plan(swarm: Swarm) -> bool:
    """Find each stale agent a plan that respects its own margins, if it has one."""
    while True:
        count, some = ZERO, False
        for i in range(len(swarm.notes)):
            if swarm.notes[i, STALE]:
                swarm.owners[count], some = i, True
                count += 1
            if count == swarm.settings.block or (count and i == len(swarm.notes) - 1):
                if not _follow_plans(swarm, count):
                    return False
                count = ZERO
        if not some:
            return True


@helper
def _follow_encounters(swarm: Swarm, count: int) -> None:
    s, table = swarm.settings, matrix(swarm.encounters, 0, count, len(swarm.encounters[0]))
    run(s.follow_encounters, s.pair_parameters, table, table)
    for p in range(count):
        if table[p, VERDICT] < 0.0:
            first, second = swarm.notes[swarm.owners[2 * p]], swarm.notes[swarm.owners[2 * p + 1]]
            first[CONFLICT] = second[CONFLICT] = 1.0
            if not first[SHARE] and not second[SHARE]:
                first[UNSAFE] = second[UNSAFE] = 1.0


@inlined
def _step_of(swarm: Swarm, i: int, t: int) -> Vector:
    """A trail that has come to rest repeats its last step."""
    return swarm.trails[i * swarm.settings.steps + min(t, int(swarm.notes[i, LENGTH]) - 1)]


@helper
def _start_encounter(swarm: Swarm, p: int, i: int, j: int, t: int) -> None:
    s, row = swarm.settings, swarm.encounters[p]
    row[VERDICT], row[1], row[2] = RUNNING, 0.0, 1.0
    row[3] = 1.0 if swarm.notes[i, SHARE] or swarm.notes[j, SHARE] else 0.0
    for side in range(2):
        agent = swarm.owners[2 * p + side] = j if side else i
        step, at = _step_of(swarm, agent, t), 4 + 2 * s.m + side * s.n
        copy(row, 4 + side * s.m, step, BALL, s.m)
        copy(row, at, step, BALL + s.m, s.n)
        copy(row, at + 2 * s.n, swarm.states[agent], 0, s.n)
        copy(row, at + 4 * s.n, _parts(swarm, agent)[0], 0, s.n)


@inlined
def _watched(swarm: Swarm, i: int, longest: int) -> int:
    """For how many steps an agent's whereabouts are known: for ever, if its trail ends at rest."""
    rests = swarm.notes[i, RESTS] or _step_of(swarm, i, longest)[RADIUS] <= 1e-6 * swarm.tuning[0]
    return longest if rests else int(swarm.notes[i, LENGTH])


@helper
def _find_conflicts(swarm: Swarm, found: int) -> None:
    """Mark the agents whose trails meet, among the pairs in which one has a new trail."""
    count = ZERO
    for p in range(found):
        i, j = swarm.pairs[2 * p], swarm.pairs[2 * p + 1]
        first, second = swarm.notes[i], swarm.notes[j]
        if first[MOVED] or second[MOVED]:
            longest = int(max(first[LENGTH], second[LENGTH]))
            t, end = ZERO, min(_watched(swarm, i, longest), _watched(swarm, j, longest))
            reach, stride = first[REACH] + second[REACH], first[STRIDE] + second[STRIDE]
            while t < end:
                a, b = _step_of(swarm, i, t), _step_of(swarm, j, t)
                gap = math.sqrt(distance_squared(a, b)) - a[RADIUS] - b[RADIUS] - reach
                if not gap > 0.0:
                    _start_encounter(swarm, count, i, j, t)
                    count += 1
                    if count == swarm.settings.block:
                        _follow_encounters(swarm, count)
                        count = ZERO
                t += 1 + (int(min(gap / stride, end)) if gap > 0.0 else 0)
    _follow_encounters(swarm, count)


@helper
def _check(swarm: Swarm, share: float) -> int:
    for i in range(len(swarm.notes)):
        note = swarm.notes[i]
        note[SHARE], note[STAGE], note[STALE], note[CONFLICT] = share, HOPEFUL, 1.0, 0.0
        for j in range(swarm.settings.branches):
            swarm.floors[i, j] = 1.0
        swarm.balls[i, RADIUS] = -1.0
    stale, found = True, ZERO
    while stale:
        if not _plan(swarm):
            return LONGER_TRAILS
        grown = 0.0
        for i in range(len(swarm.notes)):
            grown, swarm.notes[i, GROWN] = grown + swarm.notes[i, GROWN], 0.0
        if grown:
            found = overlapping(swarm.balls, swarm.search, swarm.pairs)
        if not fit(found, swarm.pairs):
            return MORE_PAIRS
        _find_conflicts(swarm, found)
        stale = False
        for i in range(len(swarm.notes)):
            note = swarm.notes[i]
            if note[CONFLICT] and note[SHARE]:
                _step_down(note)
                stale = True
            note[CONFLICT] = note[MOVED] = 0.0
    return DONE


@kernel
def check_swarms(
    numbers: Ints,
    position: Ints,
    tuning: Floats,
    memory: Floats,
    states: Floats,
    proposals: Floats,
    limits: Floats,
    share: float,
    notes: Floats,
    actions: Floats,
) -> int:
    """Write a certified action for each agent of some swarms, from a share of its proposal downwards.

    The tables from `states` on have a row per agent. An agent's `UNSAFE` note is only ever set.
    """
    s = Settings(
        numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], numbers[5], numbers[6],
        numbers[7], numbers[8], numbers[9], numbers[10], numbers[11], numbers[12], numbers[13], numbers[14],
        numbers[15],
    )  # fmt: skip
    count, n, m, k, width = s.agents, s.n, s.m, s.branches, limits.shape[1]
    floors = matrix(memory, 0, count, k)
    balls = matrix(floors, count * k, count, BALL)
    plans = matrix(balls, count * BALL, s.block, s.plan)
    encounters = matrix(plans, s.block * len(plans[0]), s.block, s.encounter)
    rest = vector(encounters, s.block * len(encounters[0]), 0)
    owners, pairs = integers(rest, 0, 2 * s.block), integers(rest, 2 * s.block, 2 * s.pairs)
    trails = matrix(rest, len(owners) + len(pairs), count * s.steps, BALL + m + n)
    search = vector(trails, len(trails) * len(trails[0]), 0)
    for first in range(0, len(notes), count):
        x, u = matrix(states, first * n, count, n), matrix(proposals, first * m, count, m)
        own, noted = matrix(limits, first * width, count, width), matrix(notes, first * (NOTES + m), count, NOTES + m)
        places, reals = vector(position, 0, len(position)), vector(tuning, 0, len(tuning))
        swarm = Swarm(
            s, places, reals, x, u, own, noted, floors, balls, trails, plans, encounters, owners, pairs, search
        )
        outcome = _check(swarm, share)
        if outcome != DONE:
            return outcome
        for i in range(count):
            copy(vector(actions, (first + i) * m, m), 0, trails[i * s.steps], BALL, m)
    return DONE
