"""The driver of `step`: it calls each formula's machine code in turn, and the QP solver between them.

A model's formulas run over a whole block of samples at a time, so the same loop drives compiled models, eight plans
to a vector register, and models that run batched in torch.
"""

import math
from typing import NamedTuple

import numpy as np

from .._arrays import Floats, Ints
from .._runtime.call_kernels import run, run_one
from .._runtime.jit import helper, inlined, kernel
from .._runtime.pointer_kernels import ZERO, Matrix, Vector, matrix, named, table_after, vector
from ..solver.dense_kernels import MULTIPLIERS, solve_and_report, workspace, workspace_size
from ..solver.vector_kernels import copy

HALF_FLOAT32_STEP = 2.0**-24
REFUSED = -1  # for values that are not finite, and for empty bounds


class SampleAt(NamedTuple):
    size: int
    search_stage: int
    search_certificate: int
    low: int
    high: int
    qp_target: int
    qp_A: int
    qp_b: int
    qp_low: int
    qp_high: int
    qp_solution: int
    qp_report: int


class AnswerAt(NamedTuple):
    size: int
    code: int
    share: int
    action: int


class Settings(NamedTuple):
    block: int
    n: int
    m: int
    k: int
    sample: SampleAt
    answer: AnswerAt
    statuses: int  # a code's remainder by this is its status
    solves: int
    parameters: int
    stride: int  # between the parameters of two samples
    pose: int  # addresses of machine code; those of the guard are zero where there is none
    conclude: int
    start: int = 0
    roll_out: int = 0
    decide: int = 0
    plan_size: int = 0
    search_size: int = 0
    accepted: int = 0  # the stage of a search whose proposal has passed. Later ones have ended too.


def memory_size(s: Settings) -> int:
    return (s.block + 1) * (s.n + s.m + s.sample.size + s.plan_size) + workspace_size(s.k, s.m)


@kernel
def filter_step(
    numbers: Ints, tuning: Floats, memory: Floats, states: Floats, actions: Floats, rounds: bool, report: Floats
) -> int:
    """Filter flat arrays of states and actions, the actions in place. Returns the code with the worst status.

    Each row of `report`, if it has any, gets a sample's answer and then, if it is wide enough, the sample.
    """
    s, finite = named(Settings, numbers), True
    n, m, at = s.n, s.m, s.sample
    for i in range(len(states)):
        finite &= math.isfinite(states[i])
    for i in range(len(actions)):
        finite &= math.isfinite(actions[i])
    if not finite:
        return REFUSED

    batch, worst, settings = len(states) // n, 0, vector(numbers, 0, len(numbers))
    for first in range(0, batch, s.block):
        count, parameters = min(s.block, batch - first), s.parameters + first * s.stride
        inputs = matrix(memory, 0, count, n + m)
        samples = table_after(inputs, count, at.size)
        plans = table_after(samples, count, s.plan_size)
        scratch = table_after(plans, 1, s.plan_size + at.size)
        for i in range(count):
            copy(inputs[i], ZERO, vector(states, (first + i) * n, n), ZERO, n)
            copy(inputs[i], n, vector(actions, (first + i) * m, m), ZERO, m)
        run(s.pose, parameters, inputs, samples)

        space = workspace(table_after(scratch, 1, 0)[0], s.k, m)
        for i in range(count):
            row = samples[i]
            for j in range(m):
                if not row[at.low + j] <= row[at.high + j]:
                    return REFUSED
            if s.solves:
                A, b = matrix(row, at.qp_A, s.k, m), vector(row, at.qp_b, s.k)
                box, settled = (vector(row, at.qp_low, m), vector(row, at.qp_high, m)), vector(tuning, 0, len(tuning))
                solution, solved = vector(row, at.qp_solution, m), vector(row, at.qp_report, MULTIPLIERS + s.k)
                solve_and_report(space, vector(row, at.qp_target, m), A, b, box, settled, solution, solved)
        if s.start:
            _guard(settings, parameters, samples, plans, scratch[0])

        for i in range(count):
            answer, action = scratch[0], vector(actions, (first + i) * m, m)
            run_one(s.conclude, samples[i], answer)
            copy(action, ZERO, answer, s.answer.action, m)
            if rounds:
                keep_within_as_float32(action, vector(samples[i], at.low, m), vector(samples[i], at.high, m))
            code = int(answer[s.answer.code])
            worst = code if code % s.statuses >= worst % s.statuses else worst
            if len(report):
                width = report.shape[1]
                kept = vector(report, (first + i) * width, width)
                copy(kept, ZERO, answer, ZERO, s.answer.size)
                copy(kept, s.answer.size, samples[i], ZERO, width - s.answer.size)
    return worst


@helper
def _guard(settings: Vector, parameters: int, samples: Matrix, plans: Matrix, scratch: Vector) -> None:
    """Roll out the plans of all the searches that are still open, and let each decide, until none is."""
    s = named(Settings, settings)
    stage, searching, first = s.sample.search_stage, True, True
    run(s.start, ZERO, samples, plans)
    while searching:
        run(s.roll_out, parameters, plans, plans)
        searching = False
        for i in range(len(samples)):
            sample, plan = samples[i], plans[i]
            if first and plan[0] > 0.0:  # what `decide` would find, and nearly always does, at a tenth of its cost
                sample[stage], sample[s.sample.search_certificate] = s.accepted, plan[0]
            elif sample[stage] < s.accepted:
                copy(scratch, ZERO, plan, ZERO, s.plan_size)
                copy(scratch, s.plan_size, sample, ZERO, len(sample))
                run_one(s.decide, scratch, scratch)
                copy(sample, ZERO, scratch, s.plan_size, s.search_size)
                if sample[stage] < s.accepted:
                    copy(plan, ZERO, scratch, ZERO, s.plan_size)
                    searching = True
        first = False


@inlined
def keep_within_as_float32(action: Vector, low: Vector, high: Vector) -> None:
    for j in range(len(action)):
        if np.float32(action[j]) < low[j]:
            action[j] += HALF_FLOAT32_STEP * abs(action[j])
        elif np.float32(action[j]) > high[j]:
            action[j] -= HALF_FLOAT32_STEP * abs(action[j])
