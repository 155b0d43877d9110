"""A whole filter step in one compiled call: rows, projection, guard."""

import math

import numpy as np

from .._arrays import Floats, Ints
from .._jit import helper, inlined, kernel
from .._span_kernels import ZERO, Matrix, Vector, integers, matrix, vector
from ..guard import kernels as guarding
from ..solver.dense_kernels import CORRECTED, RELAXED, TUNING, UNCHANGED, Box, solve, workspace, workspace_size
from ..solver.vector_kernels import dot, norm, ranked
from ..status import Status
from ..systems.kernels import run

BACKUP, UNSAFE = int(Status.BACKUP), int(Status.UNSAFE)
PROJECT, GUARD, CERTIFY = range(3)  # the QP alone, the QP and the guard, the backup alone
FEASIBLE, STALLED, LASTING = 8, 16, 32  # added to the status in a sample's code
STALL = 0.05  # share of the speed asked for, below which an agent is stalled
HALF_FLOAT32_STEP = 2.0**-24
OWN_SIDESTEP = 0.1  # share of the sidestep at walls and obstacles, where more would fight the way round
REFUSED = -1  # for values that are not finite, and for empty bounds


def memory_size(m: int, k: int, block: int, widths: int) -> int:
    """`widths` is that of a sample's rows, plan and search together."""
    return m + workspace_size(k, m) + block * (1 + m + widths)


@inlined
def parts(row: Vector, m: int, k: int) -> tuple[Matrix, Vector, Vector, Vector]:
    """A, b, low and high in a result of `rows.BuildRows`."""
    A = matrix(row, (1 + m) * (1 + m), k, m)
    return A, vector(A, k * m, k), vector(A, k * m + k, m), vector(A, k * m + k + m, m)


@inlined
def _squared_speed(row: Vector, u: Vector, low: Vector, high: Vector) -> float:
    form = matrix(row, 0, 1 + len(u), 1 + len(u))
    total: float = form[0, 0]
    for i in range(len(u)):
        mixed = 2.0 * form[0, 1 + i]
        for j in range(len(u)):
            mixed += form[1 + i, 1 + j] * min(max(u[j], low[j]), high[j])
        total += mixed * min(max(u[i], low[i]), high[i])
    return total


@inlined
def conclude(status: int, row: Vector, k: int, nominal: Vector, action: Vector, rounds: bool) -> int:
    """Returns the status, marked if the filter holds the system still against the nominal action.

    `rounds` says that the action will become float32, which must not take it out of its bounds.
    """
    _, _, low, high = parts(row, len(action), k)
    for j in range(len(action) if rounds else 0):
        if np.float32(action[j]) < low[j]:
            action[j] += HALF_FLOAT32_STEP * abs(action[j])
        elif np.float32(action[j]) > high[j]:
            action[j] -= HALF_FLOAT32_STEP * abs(action[j])
    if status == UNCHANGED:
        return status
    held = _squared_speed(row, action, low, high) < STALL * STALL * _squared_speed(row, nominal, low, high)
    return status + STALLED * held


@inlined
def sidestep(
    strength: float, row: Vector, columns: Vector, b: float, m: int, box: Box, nominal: Vector, action: Vector
) -> None:
    """Add one row's push to the action; see `sidestep.py`. With no columns, the row is dense."""
    (low, high), excess, squares = box, -b, 0.0
    for e in range(len(row)):
        j = columns[e] if len(columns) else e
        excess, squares = excess + row[e] * min(max(nominal[j], low[j]), high[j]), squares + row[e] * row[e]
    for e in range(len(row) if excess > 0.0 and squares > 0.0 else 0):
        j, place = columns[e] if len(columns) else e, e % m
        turned = row[e + 1] / math.sqrt(place + 1) if place + 1 < m else 0.0
        turned -= row[e - 1] / math.sqrt(place) if place else 0.0
        action[j] += strength * min(max(turned * excess / squares, low[j] - high[j]), high[j] - low[j])


@helper
def _choose(choices: Matrix, A: Matrix, b: Vector, nominal: Vector, action: Vector) -> int:
    """In place of the QP: the nearest allowed action with the least worst violation."""
    least = math.inf
    for rank in range(len(choices)):
        choice, worst = choices[ranked(choices, nominal, rank)], 0.0
        for r in range(len(A)):
            worst = max(worst, (dot(A[r], choice) - b[r]) / max(norm(A[r]), 1e-100))
        if worst < least:
            least = worst
            for j in range(len(choice)):
                action[j] = choice[j]
        if least == 0.0:
            break
    return RELAXED if least > 0.0 else UNCHANGED


@kernel
def filter_step(
    settings: Ints, reals: Floats, memory: Floats, states: Floats, actions: Floats, rounds: bool, report: Floats
) -> int:
    """Filter flat arrays of states and actions, the actions in place. Returns the last code, or an error.

    `reals` holds the solver's settings, the sidestep, the backup's first variant and the allowed actions.
    If there are twice as many actions as states,
    the second half holds their projections, made elsewhere.
    `report`, unless empty, gets each sample's code and the projection's share of its action.
    """
    mode, block, n, m, k, width = settings[0], settings[1], settings[2], settings[3], settings[4], settings[5]
    build_rows, scratch, stride = settings[6], settings[8], settings[15]
    follow_plans, decide, plan, search, branches = settings[9], settings[10], settings[11], settings[12], settings[13]
    tuning, strength, variant = vector(reals, 0, TUNING), reals[TUNING], vector(reals, TUNING + 1, 2)
    choices = matrix(reals, TUNING + 3, (len(reals) - TUNING - 3) // m, m)
    finite = True
    for i in range(len(states)):
        finite &= math.isfinite(states[i])
    for i in range(len(actions)):
        finite &= math.isfinite(actions[i])
    if not finite:
        return REFUSED

    batch, code = len(states) // n, 0
    turned, codes = vector(memory, 0, m), vector(memory, m, block)
    nominal, guard_at = matrix(codes, block, block, m), m + block * (1 + m + width)
    w = workspace(vector(memory, len(memory) - scratch, scratch), k, m)
    for first in range(0, batch, block):
        count, parameters = min(block, batch - first), settings[7] + first * stride
        x, u = matrix(states, first * n, count, n), matrix(actions, first * m, count, m)
        rows = matrix(nominal, block * m, count, width)
        run(build_rows, parameters, x, rows)
        for s in range(count):
            A, b, low, high = parts(rows[s], m, k)
            codes[s] = UNCHANGED
            for j in range(m):
                nominal[s, j] = turned[j] = u[s, j]
                if not low[j] <= high[j]:
                    return REFUSED
            if len(actions) > batch * m:
                for j in range(m):
                    u[s, j] = actions[(batch + first + s) * m + j]
            elif len(choices):
                codes[s] = _choose(choices, matrix(A, 0, k if mode == PROJECT else 0, m), b, nominal[s], u[s])
            elif mode != CERTIFY:
                for r in range(k if strength else 0):
                    sidestep(
                        OWN_SIDESTEP * strength, A[r], integers(turned, 0, 0), b[r], m, (low, high), nominal[s], turned
                    )
                codes[s], _, _ = solve(w, ZERO, turned, A, b, (low, high), tuning, u[s])
            for j in range(m):
                codes[s] = max(codes[s], CORRECTED * (u[s, j] != nominal[s, j]))

        plans, searches = matrix(memory, guard_at, count, plan), matrix(memory, guard_at + count * plan, count, search)
        guard = guarding.Guarding(follow_plans, parameters, decide, variant, k, branches, x, u, rows, plans, searches)
        if mode == GUARD:
            guarding.check(guard)
        elif mode == CERTIFY:
            guarding.recover(guard, settings[14])

        for s in range(count):
            code, share = int(codes[s]), 1.0
            feasible = FEASIBLE if code <= CORRECTED else 0
            if mode != PROJECT and searches[s, guarding.STAGE] != guarding.ACCEPTED:
                code = BACKUP if searches[s, guarding.STAGE] == guarding.CHANGED else UNSAFE
                share = searches[s, guarding.SHARE]
            lasting = mode != PROJECT and searches[s, guarding.CERTIFICATE] == guarding.FOR_EVER
            code = feasible + LASTING * lasting + conclude(code, rows[s], k, nominal[s], u[s], rounds)
            if len(report):
                report[first + s, 0], report[first + s, 1] = code, share
    return code
