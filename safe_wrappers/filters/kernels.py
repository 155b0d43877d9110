"""A whole filter step in one compiled call: rows, projection, guard."""

import math

import numpy as np

from .._arrays import Floats, Ints
from .._jit import kernel
from .._span_kernels import ZERO, matrix, vector
from ..guard import kernels as guarding
from ..solver.dense_kernels import CORRECTED, TUNING, solve, workspace, workspace_size
from ..status import Status
from ..systems.kernels import run

BACKUP, UNSAFE = int(Status.BACKUP), int(Status.UNSAFE)
PROJECT, GUARD, CHECK, CERTIFY = range(4)  # the QP alone, both, the guard alone, the backup alone
FEASIBLE = 8  # added to the status in a sample's code
HALF_FLOAT32_STEP = 2.0**-24
REFUSED = -1  # for values that are not finite, and for empty bounds


def memory_size(n: int, m: int, k: int, block: int) -> int:
    return TUNING + workspace_size(k, m) + m + block * (1 + k * m + k + 2 * m + n + guarding.memory_per_sample(n, m, k))


@kernel
def filter_step(
    settings: Ints, variants: Floats, memory: Floats, states: Floats, actions: Floats, rounds: bool, report: Floats
) -> int:
    """Filter flat arrays of states and actions, the actions in place. Returns the last code, or an error.

    `memory` starts with the solver's settings.
    `rounds` says that the actions will become float32, which must not take them out of their bounds.
    `report`, unless empty, gets each sample's code and the projection's share of its action.
    """
    mode, block, n, m, k = settings[0], settings[1], settings[2], settings[3], settings[4]
    build_rows, follow_plans, parameters, horizon = settings[5], settings[6], settings[7], settings[8]
    backups = matrix(variants, 0, len(variants), 2)
    finite = True
    for i in range(len(states)):
        finite &= math.isfinite(states[i])
    for i in range(len(actions)):
        finite &= math.isfinite(actions[i])
    if not finite:
        return REFUSED

    batch, width, code = len(states) // n, k * m + k + 2 * m + n, 0
    tuning, answer, codes = vector(memory, 0, TUNING), vector(memory, TUNING, m), vector(memory, TUNING + m, block)
    guard_at = TUNING + m + block * (1 + width)
    w = workspace(vector(memory, len(memory) - settings[9], settings[9]), k, m)
    for first in range(0, batch, block):
        count = min(block, batch - first)
        x, u = matrix(states, first * n, count, n), matrix(actions, first * m, count, m)
        rows = matrix(memory, TUNING + m + block, count, width)
        run(build_rows, parameters, x, rows)
        for s in range(count):
            A, b = matrix(rows[s], 0, k, m), vector(rows[s], k * m, k)
            low, high = vector(rows[s], k * m + k, m), vector(rows[s], k * m + k + m, m)
            for j in range(m):
                if not low[j] <= high[j]:
                    return REFUSED
            codes[s] = 0.0
            if mode <= GUARD:
                codes[s], _, _ = solve(w, ZERO, u[s], A, b, (low, high), tuning, answer)
                for j in range(m):
                    u[s, j] = answer[j]

        plans, notes, candidates, fallbacks, floors = guarding.tables(vector(memory, guard_at, 0), count, n, m, k)
        guard = guarding.Guard(
            follow_plans, parameters, horizon, backups, x, u, rows, plans, notes, candidates, fallbacks, floors
        )
        if mode in (GUARD, CHECK):
            guarding.check(guard)
        elif mode == CERTIFY:
            guarding.recover(guard)

        for s in range(count):
            code, share, outcome = int(codes[s]), 1.0, notes[s, guarding.OUTCOME]
            feasible = FEASIBLE if code <= CORRECTED else 0
            if mode != PROJECT and outcome != guarding.ACCEPTED:
                code, share = BACKUP if outcome == guarding.RECOVERABLE else UNSAFE, notes[s, guarding.SHARE]
            code += feasible
            for j in range(m if rounds else 0):
                if np.float32(u[s, j]) < rows[s, k * m + k + j]:
                    u[s, j] += HALF_FLOAT32_STEP * abs(u[s, j])
                elif np.float32(u[s, j]) > rows[s, k * m + k + m + j]:
                    u[s, j] -= HALF_FLOAT32_STEP * abs(u[s, j])
            if len(report):
                report[first + s, 0], report[first + s, 1] = code, share
    return code
