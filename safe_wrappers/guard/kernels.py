"""The guard's driving loop: which plans to try for a batch of states, and what to make of the verdicts.

Each round loads a plan for every sample still in play and has one routine follow them all, so the same
loop drives compiled models and models that run batched in torch.
"""

import math
from typing import NamedTuple

from .._jit import helper, inlined
from .._span_kernels import ZERO, Matrix, Vector, matrix, vector
from ..solver.vector_kernels import add, dot, ranked
from ..systems.kernels import run

# The scalar fields of `Plan`, in order, and the values of its verdict.
VERDICT, HOLD, CUSHION, AUTHORITY, LOOKAHEAD, STRAIGHT, STEPS, ELAPSED, PIECE, SLOWEST, WATCHED, PATH = range(12)
HEADER = PATH + 1
RUNNING, CERTIFIED, FAILED, PAUSED = 0.0, 1.0, -1.0, 2.0
EXPOSED = -2.0  # it stops safely, but where a disturbance could overpower it

# The columns of a sample's notes, and the values of its outcome.
OUTCOME, SHARE, PASSED, VARIANT, SURVIVAL, MARGIN, NOTES = range(7)
PENDING, ACCEPTED, RECOVERABLE, REPLACED, LOST = 0.0, 1.0, 2.0, 3.0, 4.0

SKIPPED = -1.0  # in place of having passed

RESERVE = 0.99
"""A proposal must leave the backup a little authority unused, to win back what rounding takes."""
BISECTIONS = 7
LONGEST_RETREAT = 32  # steps


class Guard(NamedTuple):
    """The tables from `states` on have a row per sample. A row of `limits` ends as `filters.Rows` does."""

    routine: int
    parameters: int
    horizon: int
    disturbed: bool
    retreats: bool  # whether a system that is held still should try what its rows ask of the backup's action
    choices: Matrix  # the allowed actions, if they are discrete
    variants: Matrix  # of the backup; a state is recoverable if any of them is certified
    states: Matrix
    proposals: Matrix
    limits: Matrix
    plans: Matrix
    notes: Matrix
    candidates: Matrix
    fallbacks: Matrix
    floors: Matrix


def memory_per_sample(m: int, k: int, plan: int) -> int:
    return NOTES + 2 * m + k + plan


@inlined
def plan_size(n: int, m: int, k: int) -> int:
    return HEADER + 2 * m + 2 * n + 4 * k


@inlined
def load(
    plan: Vector,
    hold: float,
    cushion: float,
    authority: float,
    variant: Vector,
    action: Vector,
    state: Vector,
    magnitudes: Vector,
    floors: Vector,
) -> None:
    """Start a plan."""
    n, m, k = len(state), len(action), len(floors)
    plan[VERDICT], plan[HOLD], plan[CUSHION], plan[AUTHORITY] = RUNNING, hold, cushion, authority
    plan[LOOKAHEAD], plan[STRAIGHT] = variant[0], variant[1]
    plan[STEPS] = plan[ELAPSED] = plan[WATCHED] = plan[PATH] = 0.0
    plan[PIECE], plan[SLOWEST] = 1.0, math.inf
    for j in range(m):
        plan[HEADER + j] = action[j]
    for i in range(n):
        plan[HEADER + 2 * m + i], plan[HEADER + 2 * m + n + i] = state[i], magnitudes[i]
    for e in range(HEADER + 2 * m + 2 * n, len(plan) - 4 * k):
        plan[e] = 0.0
    for j in range(k):
        plan[len(plan) - 4 * k + j], plan[len(plan) - 3 * k + j] = floors[j], math.inf


@inlined
def floor_after(lowest: float) -> float:
    """The clearance that proposals must keep, given the backup's. None if rest lies on the margin, as for v ≥ 0."""
    return min(lowest, 1.0) if lowest > 1e-3 else 0.0


@helper
def tables(memory: Vector, count: int, m: int, k: int, plan: int) -> tuple[Matrix, Matrix, Matrix, Matrix, Matrix]:
    """The last five fields of a `Guard`, with every sample pending."""
    notes = matrix(memory, 0, count, NOTES)
    for s in range(count):
        notes[s, OUTCOME], notes[s, SHARE] = PENDING, 0.0
    return (
        matrix(memory, count * (NOTES + 2 * m + k), count, plan),
        notes,
        matrix(memory, count * NOTES, count, m),
        matrix(memory, count * (NOTES + m), count, m),
        matrix(memory, count * (NOTES + 2 * m), count, k),
    )


@helper
def _follow(guard: Guard, outcome: float, hold: float, cushion: float, authority: float, choice: int) -> None:
    """Follow the candidate of each sample with this outcome, unless it has passed, and mark those that pass.

    A sample that is known to be recoverable keeps the variant of the backup that showed it.
    """
    for s in range(len(guard.notes)):
        plan, state, limits = guard.plans[s], guard.states[s], guard.limits[s]
        plan[VERDICT] = FAILED
        if guard.notes[s, OUTCOME] == outcome and not guard.notes[s, PASSED]:
            variant = guard.variants[int(guard.notes[s, VARIANT]) if outcome == RECOVERABLE else choice]
            magnitudes = vector(limits, len(limits) - len(state), len(state))
            load(plan, hold, cushion, authority, variant, guard.candidates[s], state, magnitudes, guard.floors[s])
    run(guard.routine, guard.parameters, guard.plans, guard.plans)
    for s in range(len(guard.notes)):
        if guard.plans[s, VERDICT] == CERTIFIED:
            guard.notes[s, PASSED] = 1.0


@helper
def _new_round(notes: Matrix, outcome: float) -> bool:
    """Forget who passed. Returns whether any sample has this outcome."""
    some = False
    for s in range(len(notes)):
        notes[s, PASSED] = 0.0
        some |= notes[s, OUTCOME] == outcome
    return some


@helper
def _set_floors(guard: Guard, value: float) -> None:
    """Of the pending samples."""
    for s in range(len(guard.floors)):
        for j in range(len(guard.floors[s]) if guard.notes[s, OUTCOME] == PENDING else 0):
            guard.floors[s, j] = value


@helper
def _blend(guard: Guard, extra: float, target: Matrix) -> None:
    for s in range(len(target)):
        share = guard.notes[s, SHARE] + extra
        for j in range(len(target[s])):
            proposal, fallback = guard.proposals[s, j], guard.fallbacks[s, j]
            target[s, j] = proposal if share == 1.0 else fallback + share * (proposal - fallback)


@helper
def _try_more(guard: Guard, outcome: float, extra: float) -> None:
    """Try `extra` more of the proposal in the blend of each such sample, and keep it where it is certified."""
    if _new_round(guard.notes, outcome):
        _blend(guard, extra, guard.candidates)
        for choice in range(1 if outcome == RECOVERABLE else len(guard.variants)):
            _follow(guard, outcome, 1.0, 1.0, RESERVE, choice)
        for s in range(len(guard.notes)):
            note = guard.notes[s]
            note[SHARE] += extra * note[PASSED]
            if note[SHARE] == 1.0:
                note[OUTCOME] = ACCEPTED


@helper
def recover(guard: Guard, floor: float) -> bool:
    """Run the backup from each pending state. Returns whether any has less than its full room left.

    Where it is certified, its first action becomes the fallback, and proposals need do no better than it
    does: a state that rounding has pushed into its room is neither flagged nor frozen.
    """
    m, k = len(guard.proposals[0]), len(guard.floors[0])
    _set_floors(guard, floor)
    cramped = False
    for attempt in range(int(floor), 2 * len(guard.variants), 1 + int(floor)):  # a floor of 1 keeps the reserve too
        if not _new_round(guard.notes, PENDING):
            break
        _follow(guard, PENDING, 0.0, 1.0, RESERVE if attempt % 2 else 1.0, attempt // 2)
        for s in range(len(guard.notes)):
            plan, note = guard.plans[s], guard.notes[s]
            if note[PASSED] or (note[OUTCOME] == PENDING and attempt <= floor):
                for j in range(m):
                    guard.fallbacks[s, j] = plan[HEADER + m + j]
            if note[PASSED]:
                note[OUTCOME], note[VARIANT] = RECOVERABLE, attempt // 2
                for j in range(k):
                    guard.floors[s, j] = floor_after(plan[len(plan) - 3 * k + j])
                    cramped |= guard.floors[s, j] < 1.0
    return cramped


@helper
def _keep_if_better(guard: Guard, s: int) -> None:
    """Rank a plan by the steps until it first crosses a margin, then by its least margin at the end."""
    plan, note, k = guard.plans[s], guard.notes[s], len(guard.floors[s])
    crossing, least = 1.0, math.inf
    for j in range(k):
        early, late = plan[len(plan) - 2 * k + j], plan[len(plan) - k + j]
        least = min(least, -math.inf if math.isnan(late) else late)
        if late < 0.0 <= early:
            crossing = min(crossing, early / (early - late))
    survival = math.inf if note[PASSED] else plan[STEPS] + plan[ELAPSED] + crossing * plan[PIECE]
    if plan[VERDICT] == EXPOSED:
        survival = 1e300
    if survival > note[SURVIVAL] or (survival == note[SURVIVAL] and least > note[MARGIN]):
        note[SURVIVAL], note[MARGIN] = survival, least
        for j in range(len(guard.fallbacks[s])):
            guard.fallbacks[s, j] = guard.candidates[s, j]


@helper
def _vary(guard: Guard, s: int, move: int) -> None:
    """Set a candidate: the best so far (−2), the proposal (−1), or else an allowed action if they are discrete.

    Otherwise it is the best with one input at a bound, and then each corner of the bounds.
    """
    m = len(guard.proposals[s])
    bounds = vector(guard.limits[s], len(guard.limits[s]) - len(guard.states[s]) - 2 * m, 2 * m)
    for j in range(m):
        value = guard.fallbacks[s, j]
        if move == -1 or not math.isfinite(value):
            value = guard.proposals[s, j]
        if len(guard.choices):
            value = guard.choices[move, j] if move >= 0 else value
        elif move // 2 == j or move >= 2 * m:
            bound = bounds[(move if move < 2 * m else (move - 2 * m) >> j) % 2 * m + j]
            value = bound if math.isfinite(bound) else value + math.copysign(1.0 + abs(value), bound)
        guard.candidates[s, j] = value


@helper
def _search(guard: Guard, longest: int, authority: float, found: float) -> None:
    """Hold various actions for 1, 2, 4, … steps before the backup. The best becomes the fallback.

    A sample whose best plan keeps to its floors gets the outcome `found`.
    """
    m, hold = len(guard.proposals[0]), 1.0
    moves = len(guard.choices) or 2 * m + (2**m if 2 <= m <= 3 else 0)
    for s in range(len(guard.notes)):
        guard.notes[s, SURVIVAL] = guard.notes[s, MARGIN] = -math.inf
    while hold <= longest and _new_round(guard.notes, PENDING):
        for move in range(-2, moves):
            for s in range(len(guard.notes)):
                guard.notes[s, PASSED] = 0.0
                _vary(guard, s, move)
            _follow(guard, PENDING, hold, -math.inf, authority, len(guard.variants) // 2)
            for s in range(len(guard.notes)):
                if guard.notes[s, OUTCOME] == PENDING:
                    _keep_if_better(guard, s)
        for s in range(len(guard.notes)):
            if guard.notes[s, OUTCOME] == PENDING and guard.notes[s, SURVIVAL] == math.inf:
                guard.notes[s, OUTCOME] = found
        hold *= 2.0


@helper
def _limit_harm(guard: Guard) -> None:
    """For states that the backup cannot save: hold the action that puts off a crossing for longest.

    Margins that are crossed already count only through where the plan ends.
    """
    k = len(guard.floors[0])
    _set_floors(guard, math.inf)  # stops each plan at its first piece, which shows the present margins
    _follow(guard, PENDING, 0.0, 1.0, 1.0, ZERO)
    for s in range(len(guard.notes)):
        plan = guard.plans[s]
        for j in range(k):
            guard.floors[s, j] = 0.0 if plan[len(plan) - 2 * k + j] >= 0.0 else -math.inf
    _search(guard, guard.horizon, RESERVE, LOST)


@helper
def _replace_if_certified(guard: Guard, outcome: float) -> None:
    """Follow the candidates of the samples with this outcome that have not passed, and take those that do."""
    for choice in range(1 if outcome == RECOVERABLE else len(guard.variants)):
        _follow(guard, outcome, 1.0, 1.0, RESERVE, choice)
    for s in range(len(guard.notes)):
        if guard.notes[s, PASSED] == 1.0:
            guard.notes[s, OUTCOME] = REPLACED
            for j in range(len(guard.fallbacks[s])):
                guard.fallbacks[s, j] = guard.candidates[s, j]


@helper
def _try_choices(guard: Guard) -> None:
    """Try the other allowed actions, nearest to the proposal first."""
    for rank in range(1, len(guard.choices)):
        if _new_round(guard.notes, PENDING):
            for s in range(len(guard.notes)):
                choice = guard.choices[ranked(guard.choices, guard.proposals[s], rank)]
                for j in range(len(choice)):
                    guard.candidates[s, j] = choice[j]
            _replace_if_certified(guard, PENDING)


@helper
def _retreat(guard: Guard) -> None:
    """Where no blend was certified, move the backup's action onto the rows that it violates, and try that."""
    n, m, k = len(guard.states[0]), len(guard.proposals[0]), len(guard.floors[0])
    for s in range(len(guard.notes)):
        A, u = matrix(guard.limits[s], len(guard.limits[s]) - n - 2 * m - k - k * m, k, m), guard.candidates[s]
        guard.notes[s, PASSED] = SKIPPED
        for j in range(m):
            u[j] = guard.fallbacks[s, j]
        for r in range(k if guard.notes[s, OUTCOME] == RECOVERABLE and guard.notes[s, SHARE] < 0.05 else 0):
            excess, squares = dot(A[r], u) - vector(A, k * m, k)[r], dot(A[r], A[r])
            if excess > 0.0 and squares > 0.0:
                add(u, -excess / squares, A[r])
                guard.notes[s, PASSED] = 0.0
        for j in range(m):
            u[j] = min(max(u[j], vector(A, k * m + k, m)[j]), vector(A, k * m + k + m, m)[j])
    _replace_if_certified(guard, RECOVERABLE)
    for s in range(len(guard.notes)):
        guard.notes[s, SHARE] *= guard.notes[s, OUTCOME] != REPLACED


@helper
def check(guard: Guard) -> None:
    """Replace each proposal that is not certified. Leaves an outcome and the proposal's share in the notes."""
    _set_floors(guard, 1.0)
    _try_more(guard, PENDING, 1.0)
    if _new_round(guard.notes, PENDING):
        _try_choices(guard)
        if guard.disturbed:  # the backup only stops, so ground that a steady push has taken must be won back
            recover(guard, 1.0)
            _search(guard, ZERO + LONGEST_RETREAT, RESERVE, REPLACED)
            _set_floors(guard, 0.0)
            _search(guard, ZERO + LONGEST_RETREAT, 1.0, REPLACED)
        extra = 1.0 if recover(guard, 0.0) else 0.5
        while extra >= (1.0 if len(guard.choices) else 0.5**BISECTIONS):
            _try_more(guard, RECOVERABLE, extra)
            extra /= 2.0
        if guard.retreats:
            _retreat(guard)
        if _new_round(guard.notes, PENDING):
            _limit_harm(guard)
        _blend(guard, 0.0, guard.proposals)
