"""The driver of `swarm`: it rolls out the agents' plans, and finds those that meet.

Each plan's trajectory is recorded, and a pair's margin is followed only through the steps in which the two come
within reach.
"""

import math
from typing import NamedTuple

from .._arrays import Floats, Ints
from .._runtime.call_kernels import run, run_one
from .._runtime.jit import helper, inlined, kernel
from .._runtime.pointer_kernels import ZERO, Matrix, Vector, integers, matrix, named, table_after, vector
from ..solver.vector_kernels import copy, fill
from ..systems.neighbour_kernels import BALL, RADIUS, distance_squared, fit, overlapping, search_size
from .plan import FAILED, FOR_EVER, PAUSED, RUNNING
from .search import LIMIT_HARM, NEW

MOVED, GROWN, CONFLICT, LENGTH, STRIDE, REACH, NOTES = range(7)  # about an agent's trajectory
DONE, LONGER_TRAJECTORIES, MORE_PAIRS = range(3)
SPARE = 1.1
SLACK = 1e-5  # of a coordinate, added to the reach: more than any margin's room for rounding


class AgentAt(NamedTuple):
    size: int
    search_stage: int
    search_share: int
    search_certificate: int
    state: int
    magnitudes: int
    proposal: int
    doomed: int
    rival: int


class PlanAt(NamedTuple):
    size: int
    verdict: int
    action: int
    state: int
    path: int


class PairCheckAt(NamedTuple):
    size: int
    verdict: int
    substep: int
    least_clearance: int
    action: int
    state: int
    present: int
    magnitudes: int


class Settings(NamedTuple):
    agents: int
    n: int
    m: int
    block: int  # plans or pair checks in one call
    agent: AgentAt
    plan: PlanAt
    pair_check: PairCheckAt
    start: int  # addresses of machine code, and of its parameters
    decide: int
    give_way: int
    roll_out: int
    own_parameters: int
    meet: int
    pair_parameters: int
    horizon: int
    steps: int  # room in each trajectory
    most_steps: int
    pairs: int  # room in the list of pairs


class Swarm(NamedTuple):
    settings: Vector
    position: Vector
    reach: float
    agents: Matrix
    notes: Matrix
    balls: Matrix  # round each agent's whole trajectory
    trajectories: Matrix  # for each agent and step: a ball round its path, the action, and the state at the start
    plans: Matrix
    pair_checks: Matrix
    scratch: Vector
    owners: Vector  # of the plans or the pair checks in hand
    pairs: Vector
    search: Vector


def memory_size(s: Settings) -> int:
    per_agent, per_block = NOTES + BALL + s.steps * (BALL + s.m + s.n), s.plan.size + s.pair_check.size + 2
    return s.agents * per_agent + s.block * per_block + s.plan.size + s.agent.size + 2 * s.pairs + search_size(s.agents)


@inlined
def _record(swarm: Swarm, i: int, t: int, plan: Vector) -> None:
    """Complete step t of a trajectory from a plan that has just taken it, and begin the next."""
    s, note = named(Settings, swarm.settings), swarm.notes[i]
    step, state = swarm.trajectories[i * s.steps + t], vector(plan, s.plan.state, s.n)
    step[0] = step[1] = step[2] = 0.0
    for axis in range(len(swarm.position)):
        step[axis] = (step[BALL + s.m + swarm.position[axis]] + state[swarm.position[axis]]) / 2
    step[RADIUS], plan[s.plan.path] = plan[s.plan.path] / 2, 0.0
    copy(step, BALL, plan, s.plan.action, s.m)
    if t + 1 < s.steps:
        copy(swarm.trajectories[i * s.steps + t + 1], BALL + s.m, state, 0, s.n)
    note[LENGTH], note[STRIDE] = t + 1.0, max(note[STRIDE], 2.0 * step[RADIUS])


@helper
def _enclose(swarm: Swarm, i: int) -> None:
    """Keep an agent's ball round its trajectory and its reach. One that still fits stays, and so do its neighbours."""
    s, note, ball = named(Settings, swarm.settings), swarm.notes[i], swarm.balls[i]
    trajectory = matrix(swarm.trajectories[i * s.steps], 0, int(note[LENGTH]), len(swarm.trajectories[0]))
    if ball[RADIUS] < 0.0:
        size = note[LENGTH] * note[STRIDE]
        for axis in range(3):
            middle = (trajectory[0, axis] + trajectory[len(trajectory) - 1, axis]) / 2 if len(swarm.position) else 0.0
            ball[axis] = middle if math.isfinite(middle) else 0.0
            size += abs(ball[axis])
        note[REACH] = swarm.reach / 2 + (SLACK * size if size < math.inf else 0.0)
    squares = 0.0
    for t in range(len(trajectory)):
        squares = max(squares, distance_squared(ball, trajectory[t]))
    radius = math.sqrt(squares) + note[STRIDE] / 2
    if not radius < math.inf:  # the plan has diverged, and nobody can keep clear of it
        radius, swarm.agents[i, s.agent.doomed] = 0.0, 1.0
    if ball[RADIUS] < radius + note[REACH]:
        ball[RADIUS], note[GROWN] = SPARE * radius + note[REACH], 1.0
    note[MOVED] = 1.0


@helper
def _roll_out(swarm: Swarm, count: int) -> bool:
    """Record the trajectories of the agents in hand, and let each decide on its plan. Returns whether they had room."""
    s = named(Settings, swarm.settings)
    plans, verdict = matrix(swarm.plans, 0, count, s.plan.size), s.plan.verdict
    for p in range(count):
        i = swarm.owners[p]
        run_one(s.start, swarm.agents[i], plans[p])
        copy(swarm.trajectories[i * s.steps], BALL + s.m, swarm.agents[i], s.agent.state, s.n)
        swarm.notes[i, LENGTH] = swarm.notes[i, STRIDE] = 0.0
    t, running = ZERO, count
    while running:
        if t == s.steps:
            return False
        run(s.roll_out, s.own_parameters, plans, plans)
        running = 0
        for p in range(count):
            i, plan = swarm.owners[p], plans[p]
            agent = swarm.agents[i]
            if swarm.notes[i, LENGTH] == t:
                _record(swarm, i, t, plan)
                if plan[verdict] == PAUSED:
                    enough = t + 1 == s.most_steps or (agent[s.agent.search_stage] == LIMIT_HARM and t >= s.horizon)
                    plan[verdict] = FAILED if enough else RUNNING
                if plan[verdict] == RUNNING:
                    running += 1
                else:
                    copy(swarm.scratch, ZERO, plan, ZERO, len(plan))
                    copy(swarm.scratch, len(plan), agent, ZERO, len(agent))
                    run_one(s.decide, swarm.scratch, agent)
                    if agent[s.agent.search_certificate]:
                        _enclose(swarm, i)
                    swarm.notes[i, LENGTH] = -(t + 1.0)
        t += 1
    for p in range(count):
        swarm.notes[swarm.owners[p], LENGTH] *= -1.0
    return True


@helper
def _plan(swarm: Swarm) -> bool:
    """Find each agent that has no plan one that respects its own margins, if there is one."""
    s = named(Settings, swarm.settings)
    while True:
        count, some = ZERO, False
        for i in range(s.agents):
            if not swarm.agents[i, s.agent.search_certificate]:
                swarm.owners[count], some = i, True
                count += 1
            if count == s.block or (count and i == s.agents - 1):
                if not _roll_out(swarm, count):
                    return False
                count = ZERO
        if not some:
            return True


@inlined
def _step_of(swarm: Swarm, i: int, t: int) -> Vector:
    """A trajectory that has come to rest repeats its last step."""
    return swarm.trajectories[i * named(Settings, swarm.settings).steps + min(t, int(swarm.notes[i, LENGTH]) - 1)]


@inlined
def _both_brake(swarm: Swarm, i: int, j: int) -> bool:
    share = named(Settings, swarm.settings).agent.search_share
    return not swarm.agents[i, share] and not swarm.agents[j, share]


@helper
def _start_pair_check(swarm: Swarm, p: int, i: int, j: int, t: int) -> None:
    s, row = named(Settings, swarm.settings), swarm.pair_checks[p]
    at = s.pair_check
    fill(row, 0.0)
    row[at.substep], row[at.least_clearance] = 1.0, 0.0 if _both_brake(swarm, i, j) else 1.0
    for side in range(2):
        own = swarm.owners[2 * p + side] = j if side else i
        step, agent = _step_of(swarm, own, t), swarm.agents[own]
        copy(row, at.action + side * s.m, step, BALL, s.m)
        copy(row, at.state + side * s.n, step, BALL + s.m, s.n)
        copy(row, at.present + side * s.n, agent, s.agent.state, s.n)
        copy(row, at.magnitudes + side * s.n, agent, s.agent.magnitudes, s.n)


@helper
def _follow_pair_checks(swarm: Swarm, count: int) -> None:
    s = named(Settings, swarm.settings)
    table = matrix(swarm.pair_checks, 0, count, s.pair_check.size)
    run(s.meet, s.pair_parameters, table, table)
    for p in range(count):
        for side in range(2 if table[p, s.pair_check.verdict] < 0.0 else 0):
            i, j = swarm.owners[2 * p + side], swarm.owners[2 * p + 1 - side]
            swarm.notes[i, CONFLICT], swarm.agents[i, s.agent.rival] = 1.0, j + 1
            if _both_brake(swarm, i, j):
                swarm.agents[i, s.agent.doomed] = 1.0


@inlined
def _watched(swarm: Swarm, i: int, longest: int) -> int:
    """For how many steps an agent's whereabouts are known: for ever, if its trajectory ends at rest."""
    rests = swarm.agents[i, named(Settings, swarm.settings).agent.search_certificate] == FOR_EVER
    return (
        longest if rests or _step_of(swarm, i, longest)[RADIUS] <= 1e-6 * swarm.reach else int(swarm.notes[i, LENGTH])
    )


@helper
def _find_conflicts(swarm: Swarm, found: int) -> None:
    """Mark the agents whose trajectories meet, among the pairs in which one has a new trajectory."""
    count, block = ZERO, named(Settings, swarm.settings).block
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
                    _start_pair_check(swarm, count, i, j, t)
                    count += 1
                    if count == block:
                        _follow_pair_checks(swarm, count)
                        count = ZERO
                t += 1 + (int(min(gap / stride, end)) if gap > 0.0 else 0)
    _follow_pair_checks(swarm, count)


@helper
def _check(swarm: Swarm) -> int:
    s, unsettled, found = named(Settings, swarm.settings), True, ZERO
    while unsettled:
        if not _plan(swarm):
            return LONGER_TRAJECTORIES
        grown = 0.0
        for i in range(s.agents):
            grown, swarm.notes[i, GROWN] = grown + swarm.notes[i, GROWN], 0.0
        if grown:
            found = overlapping(swarm.balls, swarm.search, swarm.pairs)
        if not fit(found, swarm.pairs):
            return MORE_PAIRS
        _find_conflicts(swarm, found)
        unsettled = False
        for i in range(s.agents):
            note, agent = swarm.notes[i], swarm.agents[i]
            if note[CONFLICT] and agent[s.agent.search_share]:
                run_one(s.give_way, agent, agent)
                unsettled = True
            note[CONFLICT] = note[MOVED] = 0.0
    return DONE


@kernel
def check_swarms(
    numbers: Ints, position: Ints, reach: float, memory: Floats, proposals: Floats, share: float, agents: Floats
) -> int:
    """Give each agent of some swarms a plan, from a share of its proposal downwards."""
    s = named(Settings, numbers)
    notes = matrix(memory, 0, s.agents, NOTES)
    balls = table_after(notes, s.agents, BALL)
    trajectories = table_after(balls, s.agents * s.steps, BALL + s.m + s.n)
    plans = table_after(trajectories, s.block, s.plan.size)
    pair_checks = table_after(plans, s.block, s.pair_check.size)
    scratch = table_after(pair_checks, 1, s.plan.size + s.agent.size)
    rest = table_after(scratch, 1, 0)[0]
    owners, pairs = integers(rest, 0, 2 * s.block), integers(rest, 2 * s.block, 2 * s.pairs)
    search, at = vector(rest, len(owners) + len(pairs), 0), s.agent
    for first in range(0, len(agents), s.agents):
        own = matrix(agents, first * at.size, s.agents, at.size)
        fill(vector(notes, 0, s.agents * NOTES), 0.0)
        for i in range(s.agents):
            own[i, at.search_stage], own[i, at.search_share], own[i, at.search_certificate] = NEW, share, 0.0
            copy(own[i], at.proposal, vector(proposals, (first + i) * s.m, s.m), ZERO, s.m)
            balls[i, RADIUS] = -1.0
        settings, places = vector(numbers, 0, len(numbers)), vector(position, 0, len(position))
        outcome = _check(
            Swarm(
                settings,
                places,
                reach,
                own,
                notes,
                balls,
                trajectories,
                plans,
                pair_checks,
                scratch[0],
                owners,
                pairs,
                search,
            )
        )
        if outcome != DONE:
            return outcome
    return DONE
