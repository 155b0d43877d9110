"""The backup for underactuated systems: LQR gains about an equilibrium, as high as the action bounds allow.

Each level of a gain schedule is the least-effort LQR whose cost grows at some rate, which puts its poles at that
rate and needs no weights in the user's units. The feedback blends in the fastest level that will not
saturate. The top level is nearly deadbeat, so plans come to rest instead of decaying for ever.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats
from ..barriers import default_rate
from ..systems import Backend, Model
from ..systems.model import constant, margins_at
from ..systems.structure import Structure, probe_states
from .linear import controllable

FASTEST = 6.0  # decay per step of the top level
SLOWEST = 0.25  # decay per second, at or below which the gain schedule ends
STARTS, NEWTON_STEPS = 24, 30


@dataclass(frozen=True, eq=False)
class LQRBackup:
    """Attributes:
    entries: The state entries that it regulates. Cyclic ones are left out, so the system stops wherever it can,
        unless its actions are discrete and would leave it drifting.
    state: Their values at the equilibrium.
    action: The action that holds it.
    gains: (levels, m, entries), slowest first.
    shapes: (levels, entries, entries). A level cannot saturate where error · shape · error ≤ 1.
    travel: (n, entries), how far the cyclic entries go before a middling level has removed an error.
    decays: (levels,), per step.
    point: The whole equilibrium, state and action.
    tensors: Formulas read these in place of the arrays of the same names, if a `Tuner` keeps them up to date.
    """

    entries: list[int]
    state: Floats
    action: Floats
    gains: Floats
    shapes: Floats
    travel: Floats
    decays: Floats
    point: Floats
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def __call__(self, model: Model, x: Tensor, authority: Tensor, caution: Tensor) -> Tensor:
        """With a caution of c, a level is used only where it would take 1/c of the inputs' range."""
        error, hold = self.error(x), self._read("action")
        pulls, sizes = self._read("gains") @ error, caution**2 * (self._read("shapes") @ error @ error)
        pull = pulls[0]
        for faster, size in zip(pulls[1:], sizes[1:], strict=True):
            pull = pull + (2 - size).clamp(0, 1) * (faster - pull)
        return hold - pull.clamp(authority * (hold - model.high(x)), authority * (hold - model.low(x)))

    def error(self, x: Tensor) -> Tensor:
        return x[self.entries] - self._read("state")

    def overshoot(self, x: Tensor) -> Tensor:
        """From a state to about where it would stop. Works on several agents' states, end to end."""
        errors = x.reshape(-1, len(self.travel))[:, self.entries] - self._read("state")
        return (errors @ self._read("travel").T).reshape(-1)

    def _read(self, name: str) -> Tensor:
        if name not in self.tensors:
            return constant(getattr(self, name))
        return (
            torch.where(constant(self.travel != 0), self.tensors[name], 0.0) if name == "travel" else self.tensors[name]
        )


def design_lqr(backend: Backend, structure: Structure, named: Floats | None) -> LQRBackup | None:
    """None where the derived backup can stop the system, or where there is no equilibrium."""
    model, moving = backend.model, structure.at_stake
    stages = max(2, structure.order)
    optional = named is None and backend.typical_states is None
    if model.backup is not None or (optional and moving.sum() <= stages * model.m):
        return None
    if (point := find_equilibrium(backend, structure, named)) is None:
        if not optional:
            raise ValueError("No safe equilibrium was found for the simulator's backup. Pass equilibrium= or backup=.")
        return None
    slopes = _linearise(backend, point[None])[1][0]
    if optional:
        A, B = np.eye(model.n) + slopes[:, : model.n], slopes[:, model.n :]
        A, B = A[moving][:, moving], B[moving]
        if controllable(A, B, stages).shape == controllable(A, B, len(A)).shape:
            return None
    return _lqr_at(backend, structure, point, slopes, backend.sample(_limits, point[None, : model.n])[0])


def redesign(backend: Backend, structure: Structure, named: Floats | None, first: LQRBackup) -> LQRBackup | None:
    """For a model whose parameters have changed, from the equilibrium that it had. None if that is lost."""
    model, point = backend.model, first.point[None].copy()
    unknown = np.r_[structure.at_stake & (named is None), np.ones(model.m, bool)]
    for _ in range(NEWTON_STEPS):
        travel, slopes = _linearise(backend, point)
        if not np.isfinite(slopes).all():
            return None
        change = np.linalg.pinv(slopes[0, structure.at_stake][:, unknown], 1e-8) @ travel[0, structure.at_stake]
        point[0, unknown] -= change
        if (np.abs(change) <= 1e-8 * (1 + np.abs(point[0, unknown]))).all():
            limits = backend.routine(_limits, model.n)(point[:, : model.n].copy(), own_parameters=False)[0]
            return _lqr_at(backend, structure, point[0], slopes[0], limits)
    return None


def _lqr_at(backend: Backend, structure: Structure, point: Floats, slopes: Floats, limits: Floats) -> LQRBackup | None:
    model, moving, (x, u) = backend.model, structure.at_stake, np.split(point, [backend.model.n])
    entries = np.flatnonzero(moving if model.choices else moving & ~structure.cyclic)
    A, B = np.eye(len(entries)) + slopes[entries][:, entries], slopes[entries, model.n :]
    basis = controllable(A, B, len(A))
    if not basis.size:
        return None
    low, high = np.split(limits[: 2 * model.m], 2)
    spare = np.minimum(u - low, high - u)
    spare = np.where(np.isfinite(spare), spare, 10 * (1 + np.abs(u)))
    levels = _gain_schedule(basis.T @ A @ basis, basis.T @ B * spare, model.dt)
    if not levels:
        return None
    gains = np.array([spare[:, None] * gain @ basis.T for gain, _ in levels.values()])
    shapes = np.array([basis @ shape @ basis.T for _, shape in levels.values()])

    # A level that one discrete action would throw out of its range only amplifies the chatter.
    kicks = (B * spare).T * bool(model.choices and not model.disturbance)
    calm = np.sqrt(np.abs(kicks @ shapes * kicks).sum(axis=2)).sum(axis=1) <= 0.5
    calm[0] = True
    decays, gains, shapes = np.array(list(levels))[calm], gains[calm], shapes[calm]

    gain = gains[np.abs(np.log(decays / (default_rate(model.dt) * model.dt))).argmin()]
    errors_to_come = basis @ np.linalg.inv(basis.T @ (np.eye(len(A)) - A + B @ gain) @ basis) @ basis.T
    travel = (slopes[:, entries] - slopes[:, model.n :] @ gain) @ errors_to_come
    travel *= (moving & structure.cyclic)[:, None] * (np.abs(travel) > 1e-8 * np.abs(travel).max())
    if model.choices:  # it goes home rather than stopping, and its rows are not used
        travel *= 0
    return LQRBackup(entries.tolist(), x[entries], u, gains, shapes, travel, decays, point)


def _gain_schedule(A: Floats, B: Floats, dt: float) -> dict[float, tuple[Floats, Floats]]:
    """The gain and the shape of each level by its decay per step, for inputs within ±1."""
    from scipy.linalg import solve_discrete_are  # slow to import, and few systems need it

    levels, inputs = {}, np.eye(B.shape[1])
    for decay in FASTEST / 2.0 ** np.arange(max(8, np.log2(FASTEST / (SLOWEST * dt))))[::-1]:
        grown = A * np.exp(decay / 2)
        try:
            cost = solve_discrete_are(grown, B, np.zeros_like(A), inputs)
        except (np.linalg.LinAlgError, ValueError):  # a pole lies on this level's rate, or the gain is extreme
            continue
        gain = np.linalg.solve(inputs + B.T @ cost @ B, B.T @ cost @ A)
        if np.abs(np.linalg.eigvals(A - B @ gain)).max() < 1:
            largest_input = np.diag(gain @ np.linalg.pinv(cost, 1e-14, hermitian=True) @ gain.T).max()
            levels[decay] = gain, cost * largest_input
    return levels


def find_equilibrium(backend: Backend, structure: Structure, named: Floats | None, far: bool = False) -> Floats | None:
    """A state and an action that holds it, end to end: the safe one nearest to zero that Newton's method finds.

    With `far`, it starts from safe states of all sizes, as a process in kelvin or pascals needs.
    """
    model, moving = backend.model, structure.at_stake
    starts = np.random.default_rng(0).normal(size=(STARTS, model.n)) * np.linspace(0, 3, STARTS)[:, None]
    if far:
        starts = probe_states(model.n, 100 * STARTS)
        unsafe = ~(backend.sample(margins_at, starts) > 0).all(axis=1)
        starts = starts[np.argsort(unsafe, kind="stable")[:STARTS]]
    starts = named[None] if named is not None else starts if backend.typical_states is None else backend.typical_states
    low, high, _ = np.split(backend.sample(_limits, starts), [model.m, 2 * model.m], axis=1)
    points = np.hstack(
        [starts, (np.maximum(low, np.minimum(high, 0) - 1) + np.minimum(high, np.maximum(low, 0) + 1)) / 2]
    )
    if far:
        shares = np.random.default_rng(0).random(low.shape)
        with np.errstate(invalid="ignore"):
            points[:, model.n :] = np.where(np.isfinite(high - low), low + shares * (high - low), points[:, model.n :])
    unknown = np.r_[moving & (named is None), np.ones(model.m, bool)]
    trust = np.r_[np.ones(model.n), np.nan_to_num(high - low, posinf=1e3).max(axis=0)][
        unknown
    ]  # or a simulator may blow up
    with np.errstate(all="ignore"):
        for _ in range(NEWTON_STEPS):
            travel, slopes = (
                np.nan_to_num(part[:, moving], posinf=0, neginf=0) for part in _linearise(backend, points)
            )
            change = (np.linalg.pinv(slopes[..., unknown], 1e-8) @ travel[..., None])[..., 0]
            change /= (
                np.abs(change / (trust + far * np.abs(points[:, unknown]) / 4)).max(axis=1, keepdims=True).clip(min=1)
            )
            points[:, unknown] -= change

    states, actions = np.split(points, [model.n], axis=1)
    low, high, margins = np.split(backend.sample(_limits, states), [model.m, 2 * model.m], axis=1)
    travel = np.abs(backend.next_states(states, actions) - states)[:, moving]
    held = (travel <= 1e-6 * (1 + np.abs(states[:, moving]))).all(axis=1) & ((low < actions) & (actions < high)).all(
        axis=1
    )
    if named is not None:
        if not held[0]:
            raise ValueError(
                f"No action strictly within the bounds holds the system at equilibrium={named.tolist()}: the "
                f"best, {actions[0].tolist()}, moves it by {travel.max():.2g} a step. Name another state."
            )
        return np.array(points[0])
    pinned = ~(structure.reads & structure.cyclic).any(axis=1)  # the other margins depend on where it stops
    usable = points[held & (margins[:, pinned] > 0).all(axis=1)]
    distances = np.linalg.norm(usable[:, : model.n][:, moving & ~structure.cyclic], axis=1)
    return np.array(usable[distances.round(6).argmin()]) if len(usable) else None


def _linearise(backend: Backend, points: Floats) -> tuple[Floats, Floats]:
    """The travel in one step from each (state, action), and its derivatives by central differences."""
    n, size = backend.model.n, points.shape[1]
    nudges = 1e-5 * (1 + np.abs(points))
    signs = np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])
    table = (points[:, None] + signs * nudges[:, None]).reshape(-1, size)
    travel = (backend.next_states(table[:, :n], table[:, n:]) - table[:, :n]).reshape(len(points), -1, n)
    slopes = (travel[:, 1 : 1 + size] - travel[:, 1 + size :]) / (2 * nudges[..., None])
    return travel[:, 0], slopes.transpose(0, 2, 1)


def _limits(model: Model, x: Tensor) -> Tensor:
    return torch.cat([model.low(x), model.high(x), model.h0(x)])
