"""The guard's driving loop. What it tries, and why, is in `search`.

Each round has one routine follow the plans of every sample still in play, so the same loop drives compiled
models and models that run batched in torch.
"""

from typing import NamedTuple

from .._jit import helper, inlined
from .._span_kernels import ZERO, Matrix, Vector, matrix, vector
from ..solver.vector_kernels import copy, fill
from ..systems.kernels import run

# The scalar fields of `Plan`, in order, and the values of its verdict.
VERDICT, HOLD, CUSHION, AUTHORITY, LOOKAHEAD, STRAIGHT, STEPS, ELAPSED, PIECE, PATH = range(10)
HEADER = PATH + 3
RUNNING, FOR_HORIZON, FOR_EVER, FAILED, PAUSED = 0.0, 1.0, 2.0, -1.0, -2.0  # a certified plan has a positive one

# The first fields of `Search`; its stages; and the outcomes that take their place in the end.
STAGE, TRIES, SHARE, CERTIFICATE, ACTION = 0, 1, 2, 3, 7
PROPOSE, MEASURE, WIN_BACK, RECOVER, BLEND, RETREAT, PROPOSE_AT_ALL, LIMIT_HARM = range(8)
ACCEPTED, CHANGED, LOST = range(8, 11)

RESERVE = 0.99
"""A proposal must leave the backup a little authority unused, to win back what rounding takes."""
LEAST_FLOOR = 1e-3
UNLESS_CROSSED = -1.0
"""In place of a floor: zero, or none at all for a margin that is negative where the plan starts."""


class Guarding(NamedTuple):
    """The tables have a row per sample. A row of `limits` ends as `search.Given` does, from its A on."""

    follow_plans: int
    parameters: int
    decide: int
    variant: Vector  # the backup's first
    k: int
    branches: int
    states: Matrix
    actions: Matrix
    limits: Matrix
    plans: Matrix
    searches: Matrix


@inlined
def load(
    plan: Vector,
    cushion: float,
    variant: Vector,
    action: Vector,
    state: Vector,
    magnitudes: Vector,
    k: int,
) -> None:
    """Start a plan that must keep its full room from each of k branches."""
    n, m = len(state), len(action)
    plan[VERDICT], plan[HOLD], plan[CUSHION], plan[AUTHORITY] = RUNNING, 1.0, cushion, RESERVE
    plan[LOOKAHEAD], plan[STRAIGHT] = variant[0], variant[1]
    plan[STEPS] = plan[ELAPSED] = plan[PATH] = 0.0
    plan[PIECE] = 1.0
    for j in range(m):
        plan[HEADER + j] = action[j]
    for i in range(n):
        plan[HEADER + 2 * m + i], plan[HEADER + 2 * m + n + i] = state[i], magnitudes[i]
    for e in range(HEADER + 2 * m + 2 * n, len(plan) - 2 * k):
        plan[e] = 0.0
    for j in range(k):
        plan[len(plan) - 2 * k + j] = plan[len(plan) - k + j] = 1.0


@inlined
def floor_after(lowest: float) -> float:
    """The clearance that proposals must keep, given the backup's. None if rest lies on the margin, as for v ≥ 0."""
    return min(lowest, 1.0) if lowest > LEAST_FLOOR else 0.0


@helper
def _begin(guarding: Guarding, s: int, stage: int, tries: int) -> None:
    row, limits, state, action = guarding.searches[s], guarding.limits[s], guarding.states[s], guarding.actions[s]
    n, m, k = len(state), len(action), guarding.k
    shared = k * m + k + 2 * m + n
    fill(vector(row, 0, ACTION + 2 * m + guarding.branches), 0.0)
    row[STAGE], row[TRIES], guarding.plans[s, VERDICT] = stage, tries, FAILED
    copy(row, ZERO + ACTION, action, ZERO, m)
    copy(row, len(row) - shared - n - m, action, ZERO, m)
    copy(row, len(row) - shared - n, state, ZERO, n)
    copy(row, len(row) - shared, limits, len(limits) - shared, shared)


@helper
def _search(guarding: Guarding, last: int) -> None:
    """Go on with each search until it is past the stage `last`."""
    at, searching = ACTION + 2 * len(guarding.actions[0]) + guarding.branches, True
    while searching:
        searching = False
        for s in range(len(guarding.plans)):
            plan, row = guarding.plans[s], guarding.searches[s]
            if row[STAGE] <= last:
                copy(row, at, plan, ZERO, len(plan))
                run(guarding.decide, ZERO, matrix(row, 0, 1, len(row)), matrix(row, 0, 1, len(row)))
                if row[STAGE] <= last:
                    copy(plan, ZERO, row, at, len(plan))
                    searching = True
        if searching:
            run(guarding.follow_plans, guarding.parameters, guarding.plans, guarding.plans)


@helper
def check(guarding: Guarding) -> None:
    """Replace each action that is not certified. Its search is left with the outcome and the proposal's share."""
    plans, searches, n = guarding.plans, guarding.searches, len(guarding.states[0])
    for s in range(len(plans)):  # a search's first plan, after which most have no need of one
        magnitudes = vector(guarding.limits[s], len(guarding.limits[s]) - n, n)
        load(plans[s], 1.0, guarding.variant, guarding.actions[s], guarding.states[s], magnitudes, guarding.branches)
    run(guarding.follow_plans, guarding.parameters, plans, plans)
    for s in range(len(plans)):
        searches[s, STAGE], searches[s, SHARE], searches[s, CERTIFICATE] = ACCEPTED, 1.0, plans[s, VERDICT]
        if plans[s, VERDICT] < 0.0:
            _begin(guarding, s, ZERO + PROPOSE, ZERO)
    _search(guarding, ZERO + LIMIT_HARM)
    for s in range(len(plans)):
        if searches[s, STAGE] != ACCEPTED:
            copy(guarding.actions[s], ZERO, searches[s], ZERO + ACTION, len(guarding.actions[s]))


@helper
def recover(guarding: Guarding, stage: int) -> None:
    """Run the backup alone, in one stage. The outcome is `CHANGED` where it is certified, and `LOST` elsewhere."""
    for s in range(len(guarding.plans)):
        _begin(guarding, s, stage, ZERO - 1)
    _search(guarding, stage)
    for s in range(len(guarding.plans)):
        guarding.searches[s, STAGE] = CHANGED if guarding.searches[s, STAGE] == BLEND else LOST
