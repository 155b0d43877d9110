"""The exact solve in torch, with no branch on any value: `dense_kernels` for a GPU and for an exported graph.

`begin` takes a few splitting steps, `pivot` is repeated until no sample is running, and `finish` reads the
answer. Every tensor has the samples as its first dimension. With k rows and m inputs, constraint i is row i
below k, then the m upper bounds, then the m lower ones.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .algebra import combine, decompose, dual_basis, times, unit_rows
from .dense_kernels import CORRECTED, DEPENDENT, FAR, RELAXED, UNCHANGED, UNCONVERGED, VIOLATED
from .splitting import Splitting

NONE = -1.0  # in place of a constraint


class Constraints(NamedTuple):
    nominal: Tensor
    low: Tensor
    high: Tensor
    normals: Tensor
    offsets: Tensor
    scales: Tensor  # that made unit normals of the rows
    suggested: Tensor  # 1 for the constraints that the splitting finds to bind, which enter first
    hopeless: Tensor  # 1 if a row that no action can affect is not met


class Pivots(NamedTuple):
    """Goldfarb and Idnani's dual method, with m places for active constraints."""

    outcome: Tensor  # zero while it runs, 1 once solved, and −1 if it has run out of pivots
    taken: Tensor
    entering: Tensor
    entering_multiplier: Tensor
    level: Tensor  # by which all relaxed rows are loosened
    u: Tensor
    active: Tensor
    multipliers: Tensor
    relaxed: Tensor  # 1 for each such constraint


def begin(
    nominal: Tensor, A: Tensor, b: Tensor, low: Tensor, high: Tensor, zeta: float, steps: int
) -> tuple[Constraints, Pivots]:
    rows, scales = unit_rows(A)
    box, identity = (low[:, None], high[:, None]), torch.eye(A.shape[2], dtype=A.dtype, device=A.device)
    lowest = torch.where(rows == 0, 0.0, torch.minimum(rows * box[0], rows * box[1])).sum(dim=2)
    span = torch.where(rows == 0, 0.0, torch.maximum(box[0].abs(), box[1].abs())).amax(dim=2)
    offsets = torch.maximum(b * scales, lowest - FAR * torch.where(span > 0, span, 1.0))
    useless = (scales == 0) | (offsets == -math.inf)
    offsets = torch.where(useless, math.inf, offsets)

    splitting = Splitting(nominal, rows, None, offsets, low, high, zeta)
    y = splitting.start()
    for _ in range(steps):
        y = splitting.step(y)
    suggested = torch.cat([y[1] < 0, y[0] > high, y[0] < low], dim=1).to(A.dtype)
    normals = torch.cat([rows, torch.cat([identity, -identity]).expand(len(A), -1, -1)], dim=1)
    hopeless = (useless & (b < 0)).any(dim=1, keepdim=True).to(A.dtype)
    given = Constraints(nominal, low, high, normals, torch.cat([offsets, high, -low], 1), scales, suggested, hopeless)
    zero = torch.zeros_like(hopeless)
    return given, _restart(given, zero, zero, torch.zeros_like(suggested))


def _restart(given: Constraints, taken: Tensor, level: Tensor, relaxed: Tensor) -> Pivots:
    """From the answer under the bounds alone."""
    (k, m), u = (given.scales.shape[1], given.nominal.shape[1]), given.nominal.clamp(given.low, given.high)
    upper, zero = k + _order(u), torch.zeros_like(level)
    active = torch.where(given.nominal > u, upper, torch.where(given.nominal < u, upper + m, NONE))
    return Pivots(zero, taken, zero + NONE, zero, level, u, active, (given.nominal - u).abs(), relaxed)


def pivot(given: Constraints, now: Pivots) -> Pivots:
    """Step towards a violated constraint, until it is met or an active one must leave."""
    order, offsets = _order(given.offsets), given.offsets + now.relaxed * now.level
    members = now.active[..., None] == order
    normals = torch.where(members[..., None], given.normals[:, None], 0.0).sum(dim=2)
    dual, active_offsets = dual_basis(normals), _of_members(members, offsets)
    choosing = now.entering == NONE
    u = torch.where(choosing, now.u - combine(times(normals, now.u) - active_offsets, dual), now.u)  # clears rounding

    excess = times(given.normals, u) - offsets
    violated = excess > VIOLATED * _size(given, u)
    preferred = violated & (given.suggested > 0)
    urgency = torch.where(torch.where(preferred.any(dim=1, keepdim=True), preferred, violated), excess, -math.inf)
    entering = torch.where(choosing, _first(urgency == urgency.amax(dim=1, keepdim=True)), now.entering)
    enters = order == entering

    shares, direction = decompose(combine(enters.to(u.dtype), given.normals), normals, dual)
    squares, empty = (direction * direction).sum(dim=1, keepdim=True), now.active == NONE
    independent = (squares > DEPENDENT**2) & empty.any(dim=1, keepdim=True)
    whole = torch.where(independent, _of_members(enters[:, None], excess) / squares, math.inf)
    limits = torch.where(shares > DEPENDENT, now.multipliers / shares, math.inf)
    step = torch.minimum(whole, limits.amin(dim=1, keepdim=True))
    arrives, multiplier = step == whole, now.entering_multiplier + step
    place = _order(u) == _first(torch.where(arrives, empty, limits == step))
    stepped = now._replace(
        taken=now.taken + 1,
        entering=torch.where(arrives, NONE, entering),
        entering_multiplier=torch.where(arrives, 0.0, multiplier),
        u=torch.where(independent, u - step * direction, u),
        active=torch.where(place, torch.where(arrives, entering, NONE), now.active),
        multipliers=torch.where(place, torch.where(arrives, multiplier, 0.0), now.multipliers - step * shares),
    )

    weights = enters.to(u.dtype) - combine(shares, members.to(u.dtype))
    following = _where(step == math.inf, _relax(given, now, weights), stepped)
    following = following._replace(outcome=-(now.taken >= 20 * order.shape[-1] + 50).to(u.dtype))
    solved = choosing & ~violated.any(dim=1, keepdim=True)
    return _where(now.outcome != 0, now, _where(solved, now._replace(outcome=now.outcome + 1, u=u), following))


def _relax(given: Constraints, now: Pivots, weights: Tensor) -> Pivots:
    """Loosen the rows in a conflict just enough to end it, and start again. The weights prove the conflict."""
    in_conflict = (weights > DEPENDENT) & (_order(weights) < given.scales.shape[1])
    relaxed = torch.where(in_conflict, 1.0, now.relaxed)
    offsets = torch.where(weights == 0, 0.0, given.offsets + relaxed * now.level)
    shortfall = (1e-15 * (offsets.abs() + now.level) * weights.abs() - weights * offsets).sum(dim=1, keepdim=True)
    rise = (shortfall / torch.where(in_conflict, weights, 0.0).sum(dim=1, keepdim=True)).clamp(min=0)
    return _restart(given, now.taken + 1, now.level + rise, relaxed)


def finish(given: Constraints, last: Pivots, tolerance: float) -> tuple[Tensor, Tensor, Tensor]:
    """The action, its status, and the multipliers of the rows as they were given, negated where relaxed."""
    k, m = given.scales.shape[1], last.u.shape[1]
    members = (last.active[..., None] == _order(given.offsets)) & (last.outcome == 1)[..., None]
    binds = members.any(dim=1)
    u = torch.where(last.u.abs() < math.inf, last.u, given.nominal).clamp(given.low, given.high)
    u = torch.where(binds[:, k : k + m], given.high, torch.where(binds[:, k + m :], given.low, u))

    status = torch.where((u != given.nominal).any(dim=1, keepdim=True), CORRECTED, UNCHANGED)
    status = torch.where((given.hopeless > 0) | (last.level > tolerance * _size(given, u)), RELAXED, status)
    sizes = (combine(last.multipliers, members.to(u.dtype)) * pad(given.scales, (0, 2 * m))).clamp(min=1e-300)
    multipliers = torch.where(binds, sizes * (1 - 2 * last.relaxed), 0.0)[:, :k]
    return u, torch.where(last.outcome == 1, status, UNCONVERGED)[:, 0], multipliers


def _size(given: Constraints, u: Tensor) -> Tensor:
    return torch.maximum(given.nominal.clamp(given.low, given.high).abs(), u.abs()).amax(dim=1, keepdim=True)


def _order(table: Tensor) -> Tensor:
    return torch.arange(table.shape[1], dtype=torch.float64, device=table.device)


def _first(flags: Tensor) -> Tensor:
    return torch.where(flags, _order(flags), math.inf).amin(dim=1, keepdim=True)


def _of_members(members: Tensor, values: Tensor) -> Tensor:
    """Picks values that may be infinite, which a product with zeros would turn into NaN."""
    return torch.where(members, values[:, None], 0.0).sum(dim=2)


def _where(condition: Tensor, yes: Pivots, no: Pivots) -> Pivots:
    return Pivots(*[torch.where(condition, first, second) for first, second in zip(yes, no, strict=True)])
