"""The exact solve of a batch, and the implicit gradient of any solve."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays import Floats
from . import batch_kernels as kernels
from .dense_kernels import MULTIPLIERS, STATUS, TOLERANCE
from .problem import Layout, Problem

MAX_GROUP = 160
"""Inputs in a group of sparse rows, past which its small dense factors give way to a sparse factorisation."""


class Solution(NamedTuple):
    """`reports` has a row per sample, laid out as `batch_kernels` says. They are tensors if a GPU made them."""

    actions: Any
    reports: Any


def _scratch(layout: Layout, problem: Problem) -> tuple[int, Floats]:
    limit = min(layout.m, MAX_GROUP) if problem.columns.size else layout.m
    return limit, np.empty(kernels.memory_size(layout.k, layout.width, layout.m, limit))


def solve(layout: Layout, problem: Problem, tuning: Floats) -> Solution:
    actions, reports = np.empty((layout.samples, layout.m)), np.zeros((layout.samples, MULTIPLIERS + layout.k))
    outcome = kernels.forward(*problem, tuning, *_scratch(layout, problem), actions, reports)
    if outcome == kernels.REFUSED:
        layout.explain(problem)
    if outcome == kernels.SOME_TOO_LARGE:
        from . import large  # SciPy's sparse modules are slow to import

        for s in np.flatnonzero(reports[:, STATUS] == kernels.TOO_LARGE).tolist():
            actions[s], reports[s] = large.solve(*large.sample(layout, problem, s), tuning[TOLERANCE])
    return Solution(actions, reports)


def implicit_gradients(
    layout: Layout, problem: Problem, solution: Solution, incoming: Floats, wanted: tuple[bool, ...]
) -> list[Floats | None]:
    """The gradients that are wanted of those to action, A, b, low and high. Overwrites `incoming`.

    With the rows N that bind, the free inputs satisfy u = nominal − Nᵀλ and N u = b. So the part of the
    gradient that N spans goes to b, and the rest to the nominal action or, for inputs at a bound, to it.
    """
    actions, reports = solution
    free = (problem.low < actions) & (actions < problem.high)
    to_b = np.zeros((layout.samples, layout.k))
    if kernels.split_gradients(
        problem.A, problem.columns, free.view(np.uint8), reports, *_scratch(layout, problem), incoming, to_b
    ):
        from . import large

        for s in np.flatnonzero(np.isnan(to_b[:, 0])).tolist():
            rows = large.sample(layout, problem, s)[1]
            incoming[s], to_b[s] = large.split_gradient(rows, reports[s, MULTIPLIERS:] != 0, free[s], incoming[s])

    to_nominal = incoming * free
    to_A = np.zeros(problem.A.shape if wanted[1] else (1, 0))
    if wanted[1] or wanted[2]:
        kernels.gradient_to_rows(problem.columns, actions, reports, to_nominal, to_b, to_A)
    to_low = (incoming - to_nominal) * (actions < problem.high) if wanted[3] else None
    to_high = incoming * (actions >= problem.high) if wanted[4] else None
    return [to_nominal, to_A, to_b, to_low, to_high]
