"""The guard's driving loop: which plans to try for a batch of states, and what to make of the verdicts.

Each round loads a plan for every sample still in play and has one routine follow them all, so the same
loop drives compiled models and models that run batched in torch.
"""

import math
from typing import NamedTuple

from .._jit import helper, inlined
from .._span_kernels import ZERO, Matrix, Vector, matrix, vector
from ..systems.kernels import run

# The scalar fields of `Plan`, in order, and the values of its verdict.
VERDICT, HOLD, CUSHION, AUTHORITY, LOOKAHEAD, STRAIGHT, STEPS, ELAPSED, PIECE, SLOWEST, WATCHED, PATH = range(12)
HEADER = PATH + 1
RUNNING, CERTIFIED, FAILED, PAUSED = 0.0, 1.0, -1.0, 2.0

# The columns of a sample's notes, and the values of its outcome.
OUTCOME, SHARE, PASSED, VARIANT, SURVIVAL, MARGIN, NOTES = range(7)
PENDING, ACCEPTED, RECOVERABLE, LOST = 0.0, 1.0, 2.0, 3.0

RESERVE = 0.99
"""A proposal must leave the backup a little authority unused, to win back what rounding takes."""
BISECTIONS = 7


class Guard(NamedTuple):
    """The tables from `states` on have a row per sample. A row of `limits` ends with low, high and the magnitudes."""

    routine: int
    parameters: int
    horizon: int
    variants: Matrix  # of the backup; a state is recoverable if any of them is certified
    states: Matrix
    proposals: Matrix
    limits: Matrix
    plans: Matrix
    notes: Matrix
    candidates: Matrix
    fallbacks: Matrix
    floors: Matrix


def memory_per_sample(n: int, m: int, k: int) -> int:
    return HEADER + NOTES + 2 * n + 4 * m + 5 * k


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
    for j in range(k):
        plan[HEADER + 2 * m + 2 * n + j], plan[HEADER + 2 * m + 2 * n + k + j] = floors[j], math.inf


@inlined
def floor_after(lowest: float) -> float:
    """The clearance that proposals must keep, given the backup's. None if rest lies on the margin, as for v ≥ 0."""
    return min(lowest, 1.0) if lowest > 1e-3 else 0.0


@helper
def tables(memory: Vector, count: int, n: int, m: int, k: int) -> tuple[Matrix, Matrix, Matrix, Matrix, Matrix]:
    """The last five fields of a `Guard`, with every sample pending."""
    notes = matrix(memory, 0, count, NOTES)
    for s in range(count):
        notes[s, OUTCOME], notes[s, SHARE] = PENDING, 0.0
    return (
        matrix(memory, count * (NOTES + 2 * m + k), count, plan_size(n, m, k)),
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
def _fill(table: Matrix, value: float) -> None:
    for s in range(len(table)):
        for j in range(len(table[s])):
            table[s, j] = value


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
def recover(guard: Guard) -> bool:
    """Run the backup from each pending state. Returns whether any has less than its full room left.

    Where it is certified, its first action becomes the fallback, and proposals need do no better than it
    does: a state that rounding has pushed into its room is neither flagged nor frozen.
    """
    m, k = len(guard.proposals[0]), len(guard.floors[0])
    _fill(guard.floors, 0.0)
    cramped = False
    for attempt in range(2 * len(guard.variants)):
        if not _new_round(guard.notes, PENDING):
            break
        _follow(guard, PENDING, 0.0, 1.0, RESERVE if attempt % 2 else 1.0, attempt // 2)
        for s in range(len(guard.notes)):
            plan, note = guard.plans[s], guard.notes[s]
            if note[PASSED] or (note[OUTCOME] == PENDING and attempt == 0):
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
    if survival > note[SURVIVAL] or (survival == note[SURVIVAL] and least > note[MARGIN]):
        note[SURVIVAL], note[MARGIN] = survival, least
        for j in range(len(guard.fallbacks[s])):
            guard.fallbacks[s, j] = guard.candidates[s, j]


@helper
def _vary(guard: Guard, s: int, move: int) -> None:
    """Set a candidate: the best so far (−2), the proposal (−1), or the best with one input at a bound."""
    limits, m = guard.limits[s], len(guard.proposals[s])
    low_at = len(limits) - len(guard.states[s]) - 2 * m
    for j in range(m):
        value = guard.fallbacks[s, j]
        if move == -1 or not math.isfinite(value):
            value = guard.proposals[s, j]
        if move // 2 == j:
            bound = limits[low_at + move % 2 * m + j]
            value = bound if math.isfinite(bound) else value + math.copysign(1.0 + abs(value), bound)
        guard.candidates[s, j] = value


@helper
def _limit_harm(guard: Guard) -> None:
    """For states that the backup cannot save: hold the action that puts off a crossing for longest.

    Margins that are crossed already count only through where the plan ends.
    """
    m, k = len(guard.proposals[0]), len(guard.floors[0])
    _fill(guard.floors, math.inf)  # stops each plan at its first piece, which shows the present margins
    _follow(guard, PENDING, 0.0, 1.0, 1.0, ZERO)
    for s in range(len(guard.notes)):
        plan = guard.plans[s]
        guard.notes[s, SURVIVAL] = guard.notes[s, MARGIN] = -math.inf
        for j in range(k):
            guard.floors[s, j] = 0.0 if plan[len(plan) - 2 * k + j] >= 0.0 else -math.inf

    hold = 1.0
    while hold <= guard.horizon and _new_round(guard.notes, PENDING):
        for move in range(-2, 2 * m):
            for s in range(len(guard.notes)):
                guard.notes[s, PASSED] = 0.0
                _vary(guard, s, move)
            _follow(guard, PENDING, hold, -math.inf, RESERVE, len(guard.variants) // 2)
            for s in range(len(guard.notes)):
                if guard.notes[s, OUTCOME] == PENDING:
                    _keep_if_better(guard, s)
        for s in range(len(guard.notes)):
            if guard.notes[s, OUTCOME] == PENDING and guard.notes[s, SURVIVAL] == math.inf:
                guard.notes[s, OUTCOME] = LOST
        hold *= 2.0


@helper
def check(guard: Guard) -> None:
    """Replace each proposal that is not certified. Leaves an outcome and the proposal's share in the notes."""
    _fill(guard.floors, 1.0)
    _try_more(guard, PENDING, 1.0)
    if _new_round(guard.notes, PENDING):
        extra = 1.0 if recover(guard) else 0.5
        while extra >= 0.5**BISECTIONS:
            _try_more(guard, RECOVERABLE, extra)
            extra /= 2.0
        if _new_round(guard.notes, PENDING):
            _limit_harm(guard)
        _blend(guard, 0.0, guard.proposals)
