"""The forward and backward pass over a batch, for dense or sparse rows.

Every argument is a (samples, entries) table, or a single row that all samples share. A is flat, with
`width` entries per row; `columns` says where they lie, and is empty if A is dense.
"""

import math
from typing import Any

from .._arrays import Floats, Ints
from .._runtime.jit import helper, inlined, kernel
from .._runtime.pointer_kernels import ZERO, Vector, integers, matrix, vector
from . import group_kernels as grouping
from .dense_kernels import (
    CORRECTED,
    ITERATIONS,
    MULTIPLIERS,
    RELAXED,
    RESIDUAL,
    STATUS,
    UNCHANGED,
    activate,
    note_multipliers,
    orthogonalise,
    solve,
    solve_and_report,
    workspace,
    workspace_size,
)
from .group_kernels import Groups
from .sparse_kernels import ascend, face_size, is_settled, weigh_rows
from .vector_kernels import add, dot, fill, norm, solve_upper

TOO_LARGE = 99  # the status of a sample with a group past the limit, which is left to `large`
DONE, SOME_TOO_LARGE, REFUSED = 0, 1, -1


def memory_size(k: int, width: int, m: int, limit: int) -> int:
    """`limit` is the most inputs that a group may have."""
    pivoting = 2 * k + m + (k + 4) * limit + workspace_size(k, limit)
    return grouping.groups_size(k, width, m) + max(pivoting, face_size(k, width, m))


@inlined
def _sample(table: Any, s: int) -> Vector:
    return vector(table, table.shape[1] * s if len(table) > 1 else 0, table.shape[1])


@helper
def _solve_group(
    groups: Groups, rows: Vector, inputs: Vector, problem: tuple[Vector, ...], memory: Vector, u: Vector, report: Vector
) -> None:
    nominal, b, low, high, tuning = problem
    k, m = len(rows), len(inputs)
    own, A, offsets = matrix(memory, 0, 4, m), matrix(memory, 4 * m, k, m), vector(memory, (4 + k) * m, k)
    multipliers = vector(report, MULTIPLIERS, len(b))
    grouping.gather(groups, rows, inputs, A)
    w, known = workspace(vector(offsets, k, 0), k, m), ZERO
    for r in range(k):
        if multipliers[rows[r]] > 0.0:
            w.candidates[known] = r
            known += 1
        offsets[r], multipliers[rows[r]] = b[rows[r]], 0.0
    for p in range(m):
        j = inputs[p]
        own[0, p], own[1, p], own[2, p] = nominal[j], low[j], high[j]
        if known and not low[j] < u[j] < high[j]:
            w.candidates[known] = k + p if u[j] == high[j] else k + m + p
            known += 1
    status, count, steps = solve(w, known, own[0], A, offsets, (own[1], own[2]), tuning, own[3])
    note_multipliers(w, count, rows, multipliers)
    report[STATUS], report[ITERATIONS] = max(report[STATUS], float(status)), max(report[ITERATIONS], float(steps))
    for p in range(m):
        u[inputs[p]] = own[3, p]


@helper
def _solve_apart(
    groups: Groups, problem: tuple[Vector, ...], limit: int, memory: Vector, u: Vector, report: Vector
) -> None:
    """Ascend on all rows at once, then pivot in whichever groups that leaves unsettled, until none is."""
    b, m, size = problem[1], len(u), 0.0
    multipliers = vector(report, MULTIPLIERS, len(b))
    for j in range(m):
        size = max(size, abs(u[j]))
    settled, report[ITERATIONS] = ascend(groups, problem, size, memory, multipliers, u)
    if settled:
        return
    for i in range(len(b)):
        if multipliers[i] > 0.0:
            grouping.join(groups, i)
    for j in range(m):
        groups.changed[j] = 0
    for i in range(len(b)):
        groups.in_play[i] = is_settled(groups, i, multipliers[i], b[i], u, size) and multipliers[i] > 0.0

    changed = True
    while changed:
        changed = False
        for i in range(len(b)):
            if not groups.in_play[i] and (multipliers[i] > 0.0 or grouping.row_times(groups, i, u) > b[i]):
                if len(grouping.entries(groups, i)):
                    grouping.join(groups, i)
                    changed = True
                else:
                    report[STATUS] = max(report[STATUS], float(RELAXED))
        if changed:
            grouping.link(groups)
        for root in range(m if changed else 0):
            if groups.changed[root]:
                groups.changed[root] = 0
                rows = grouping.members(groups.first_row[root], groups.next_row, integers(memory, 0, len(b)))
                inputs = grouping.members(groups.first_input[root], groups.next_input, integers(memory, len(b), m))
                if len(inputs) > limit:
                    report[STATUS] = TOO_LARGE
                else:
                    _solve_group(groups, rows, inputs, problem, vector(memory, len(b) + m, 0), u, report)


@kernel
def forward(
    nominal: Floats,
    A: Floats,
    columns: Ints,
    b: Floats,
    low: Floats,
    high: Floats,
    tuning: Floats,
    limit: int,
    memory: Floats,
    actions: Floats,
    reports: Floats,
) -> int:
    """Fills `actions`, and `reports`, which starts as zeros."""
    (batch, m), k = actions.shape, b.shape[1]
    width, scratch, outcome = A.shape[1] // max(k, 1), vector(memory, 0, 0), DONE
    for s in range(batch):
        u, report, start = _sample(actions, s), _sample(reports, s), _sample(nominal, s)
        rows, offsets, least, most = (
            matrix(_sample(A, s), 0, k, width),
            _sample(b, s),
            _sample(low, s),
            _sample(high, s),
        )
        places, valid = _sample(columns, s), True
        for j in range(m):
            u[j] = min(max(start[j], least[j]), most[j])
            valid &= math.isfinite(start[j]) and math.isfinite(u[j]) and least[j] <= most[j]
        for e in range(len(places)):
            valid &= 0 <= places[e] < m
        whole = len(places) == 0 and (k == 0 or m <= 3 or _is_full(rows[0]))  # then there is nothing to split
        groups, met = grouping.empty_groups(scratch, k, width, 0 if whole else m), True
        for i in range(k if valid else 0):
            if not whole:
                grouping.compress(groups, i, rows[i], vector(places, i * width, min(len(places), width)))
            value = dot(rows[i], u) if whole else grouping.row_times(groups, i, u)
            valid &= math.isfinite(value) and not math.isnan(offsets[i])
            met &= value <= offsets[i]
        if not valid:
            return REFUSED

        settings, rest = vector(tuning, 0, len(tuning)), grouping.memory_after(groups)
        if not met and whole:
            solve_and_report(workspace(rest, k, m), start, rows, offsets, (least, most), settings, u, report)
        elif not met:
            _solve_apart(groups, (start, offsets, least, most, settings), limit, rest, u, report)

        for i in range(0 if met else k):
            excess = (dot(rows[i], u) if whole else grouping.row_times(groups, i, u)) - offsets[i]
            if excess > 0.0:
                length = norm(rows[i] if whole else grouping.entries(groups, i))
                shortfall = excess / length if length else excess
                report[RESIDUAL] += shortfall * shortfall
        report[RESIDUAL] = math.sqrt(report[RESIDUAL])
        for j in range(m if report[STATUS] == UNCHANGED else 0):
            if u[j] != start[j]:
                report[STATUS] = CORRECTED
        if report[STATUS] == TOO_LARGE:
            outcome = SOME_TOO_LARGE
    return outcome


@inlined
def _is_full(row: Vector) -> bool:
    full = True
    for j in range(len(row)):
        full &= row[j] != 0.0
    return full


@helper
def _split_gradient(
    groups: Groups, rows: Vector, inputs: Vector, free: Vector, memory: Vector, gradient: Vector, to_b: Vector
) -> None:
    """Take out of a group's gradient what its active rows span on the free inputs, as weights on those rows."""
    k, m = len(rows), len(inputs)
    own, w = vector(memory, 0, m), workspace(vector(memory, m, 0), k, m)
    grouping.gather(groups, rows, inputs, w.normals)
    count = ZERO
    for r in range(k):
        w.length[r] = norm(w.normals[r])
        scale = 1.0 / w.length[r] if w.length[r] > 1e-300 else 0.0
        for p in range(m):
            w.normals[r, p] *= free[inputs[p]] * scale
        count = activate(w, count, r, orthogonalise(w, count, w.normals[r]))
    for p in range(m):
        own[p] = gradient[inputs[p]] * free[inputs[p]]
    orthogonalise(w, count, own)
    solve_upper(w.R, count, w.coordinates)
    for p in range(m):
        if free[inputs[p]]:
            gradient[inputs[p]] = w.direction[p]
    for p in range(count):
        i = rows[w.active[p]]
        to_b[i] = w.coordinates[p] / w.length[w.active[p]]
        for e in range(groups.starts[i], groups.starts[i + 1]):
            if not free[groups.columns[e]]:
                gradient[groups.columns[e]] -= to_b[i] * groups.values[e]


@kernel
def split_gradients(
    A: Floats, columns: Ints, free: Any, reports: Floats, limit: int, memory: Floats, gradients: Floats, to_b: Floats
) -> int:
    """Write each gradient as Aᵀ·to_b plus a rest, left in its place, that no active row sees on the free inputs.

    `to_b` starts as zeros. It is all NaN for a sample with a group past the limit, whose gradient is kept.
    """
    (batch, m), k = gradients.shape, to_b.shape[1]
    width, scratch, outcome = A.shape[1] // max(k, 1), vector(memory, 0, 0), DONE
    for s in range(batch):
        multipliers, places, active = vector(_sample(reports, s), MULTIPLIERS, k), _sample(columns, s), 0
        for i in range(k):
            active += multipliers[i] != 0.0
        if not active:
            continue
        groups = grouping.empty_groups(scratch, k, width, m)
        rest = grouping.memory_after(groups)
        for i in range(k):
            row = vector(_sample(A, s), i * width, width if multipliers[i] else 0)
            grouping.compress(groups, i, row, vector(places, i * width, min(len(places), width)))
        sparse = m > 3 and 2 * groups.starts[k] <= m * active
        if sparse and weigh_rows(groups, multipliers, _sample(free, s), _sample(gradients, s), rest, _sample(to_b, s)):
            continue
        for i in range(k):
            if len(grouping.entries(groups, i)):
                grouping.join(groups, i)
        grouping.link(groups)
        largest = 0
        for solving in range(0 if limit < m else 1, 2):
            for root in range(m if largest <= limit else 0):
                if groups.changed[root]:
                    rows = grouping.members(groups.first_row[root], groups.next_row, integers(rest, 0, k))
                    inputs = grouping.members(groups.first_input[root], groups.next_input, integers(rest, k, m))
                    largest = max(largest, len(inputs))
                    if solving:
                        gradient, own = _sample(gradients, s), vector(rest, k + m, 0)
                        _split_gradient(groups, rows, inputs, _sample(free, s), own, gradient, _sample(to_b, s))
        if largest > limit:
            fill(_sample(to_b, s), math.nan)
            outcome = SOME_TOO_LARGE
    return outcome


@kernel
def gradient_to_rows(
    columns: Ints, actions: Floats, reports: Floats, to_nominal: Floats, to_b: Floats, to_A: Floats
) -> None:
    """Add −λ·to_nominal − to_b·u to each active row of `to_A`. Relaxed rows get nothing, in `to_b` either."""
    batch, k = to_b.shape
    width = to_A.shape[1] // max(k, 1)
    for s in range(batch):
        places, target, report = _sample(columns, s), _sample(to_A, s), _sample(reports, s)
        u, to_u, weights = _sample(actions, s), _sample(to_nominal, s), _sample(to_b, s)
        for i in range(k):
            multiplier = report[MULTIPLIERS + i]
            if multiplier < 0.0:
                weights[i] = 0.0
            elif multiplier > 0.0 and len(places):
                for e in range(i * width, i * width + width if len(target) else 0):
                    target[e] -= multiplier * to_u[places[e]] + weights[i] * u[places[e]]
            elif multiplier > 0.0 and len(target):
                add(vector(target, i * width, width), -multiplier, to_u)
                add(vector(target, i * width, width), -weights[i], u)
