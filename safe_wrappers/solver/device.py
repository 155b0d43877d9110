"""Large batches of small dense problems, solved and differentiated where their tensors are."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import pivoting
from .algebra import FEW_INPUTS, combine, decompose, dual_basis, times, unit_rows
from .dense_kernels import MULTIPLIERS, STEPS, TOLERANCE, ZETA
from .exact import Solution
from .problem import Layout

F = TypeVar("F", bound=Callable[..., Any])

LEAST_BATCH = 4096  # which the CPU solves in about the time that it takes to launch this
PIVOTS_PER_CALL = 4  # between two looks at whether every sample is done

Tables = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
"""The action, A, b, low and high, with a row per sample."""


def is_worthwhile(layout: Layout, device: torch.device) -> bool:
    return device.type != "cpu" and layout.samples >= LEAST_BATCH and layout.m <= FEW_INPUTS and layout.k > 0


@torch.no_grad()
def solve(tables: Tables, tuning: list[float]) -> Solution | None:
    """None if the values are refused, which the solver on the CPU then explains."""
    fused = _fuser(tables[0].device)
    valid, given, pivots = fused(_begin)(tables, tuning[ZETA], int(tuning[STEPS]))
    if not valid:
        return None
    running = valid
    while running:
        running, pivots = fused(_advance)(given, pivots)
    return Solution(*fused(_finish)(tables, given, pivots, tuning[STEPS], tuning[TOLERANCE]))


@torch.no_grad()
def implicit_gradients(tables: Tables, solution: Solution, incoming: Tensor) -> list[Tensor]:
    """As `exact.implicit_gradients`, to all five tables."""
    return _fuser(incoming.device)(_gradients)(tables, *solution, incoming)


def _begin(tables: Tables, zeta: float, steps: int) -> tuple[Tensor, pivoting.Constraints, pivoting.Pivots]:
    nominal, A, b, low, high = tables
    valid = nominal.isfinite().all() & times(A, nominal.clamp(low, high)).isfinite().all()
    return valid & ~b.isnan().any() & (low <= high).all(), *pivoting.begin(*tables, zeta, steps)


def _advance(given: pivoting.Constraints, pivots: pivoting.Pivots) -> tuple[Tensor, pivoting.Pivots]:
    for _ in range(PIVOTS_PER_CALL):
        pivots = pivoting.pivot(given, pivots)
    return (pivots.outcome == 0).any(), pivots


def _finish(
    tables: Tables, given: pivoting.Constraints, pivots: pivoting.Pivots, steps: float, tolerance: float
) -> tuple[Tensor, Tensor]:
    action, status, multipliers = pivoting.finish(given, pivots, tolerance)
    shortfalls = (times(tables[1], action) - tables[2]).relu() * torch.where(given.scales > 0, given.scales, 1.0)
    columns = status.to(action.dtype), steps * pivots.taken[:, 0].sign(), shortfalls.square().sum(dim=1).sqrt()
    return action, torch.cat([torch.stack(columns, dim=1), multipliers], dim=1)


def _gradients(tables: Tables, action: Tensor, reports: Tensor, incoming: Tensor) -> list[Tensor]:
    (rows, scales), (low, high), multipliers = unit_rows(tables[1]), tables[3:], reports[:, MULTIPLIERS:]
    free, binds = (low < action) & (action < high), multipliers != 0
    places = torch.arange(1, action.shape[1] + 1, device=action.device)[:, None]
    members = (binds[:, None] & (binds.cumsum(dim=1)[:, None] == places)).to(action.dtype)
    active = (members[..., None] * rows[:, None]).sum(dim=2)
    weights, to_nominal = decompose(incoming * free, active * free[:, None], dual_basis(active * free[:, None]))
    to_bounds = (incoming - combine(weights, active)) * ~free
    to_b = combine(weights, members) * scales * (multipliers > 0)
    to_A = -multipliers.relu()[..., None] * to_nominal[:, None] - to_b[..., None] * action[:, None]
    return [to_nominal, to_A, to_b, to_bounds * (action < high), to_bounds * (action >= high)]


@cache
def _fuser(device: torch.device) -> Callable[[F], F]:
    from torch.utils._triton import has_triton

    return cache(_graphed) if device.type == "cuda" and has_triton() else lambda function: function


def _graphed(function: Callable[..., Any]) -> Any:
    from torch.utils._pytree import tree_map

    compiled = torch.compile(function, mode="reduce-overhead")
    # Copies, since a CUDA graph writes over its earlier results.
    return lambda *arguments: tree_map(Tensor.clone, compiled(*arguments))
