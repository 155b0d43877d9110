"""The backup controller: the user's, an LQR, or one derived from the model that stops whatever can reach a margin."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..systems import Model, System
from ..systems.model import finite_or
from ..systems.structure import Structure
from .linear import inverse
from .lqr import LQRBackup
from .tuner import Tuner, tuned

RESERVE = 0.99
"""A proposal must leave the backup a little authority unused, to win back what rounding takes."""


class Variant(NamedTuple):
    """One way to use the backup. A state is recoverable if any of them is certified.

    Attributes:
        lookahead: Seconds in which it aims to stop.
        straight: 1 to brake in a straight line.
        controller: Which of the user's backups acts.
    """

    lookahead: Any
    straight: Any = 0.0
    controller: Any = 0.0


@dataclass(frozen=True, eq=False)
class Backup:
    structure: Structure
    lqr: LQRBackup | None
    tuner: Tuner | None = None

    @staticmethod
    def of(system: System, structure: Structure) -> "Backup":
        backend = system.backend()
        return backend.once(structure, lambda: Backup(structure, *tuned(backend, structure, system.equilibrium)))

    def __call__(self, model: Model, x: Tensor, authority: Tensor, variant: Variant) -> Tensor:
        if not model.choices:
            return self.smooth(model, x, authority, variant)
        # Rounding decides between the allowed actions, so a hard brake must ask for well beyond the last of them.
        action = self.smooth(model, x, 3 * authority, variant)
        if not model.backup and not self.lqr:
            action = action + _lean(model, x)
        return nearest_choice(model.choices, action)

    def smooth(self, model: Model, x: Tensor, authority: Tensor, variant: Variant) -> Tensor:
        """The action before it is rounded to one of the allowed ones."""
        if model.backup:
            action, *others = model.backup(x).reshape(-1, model.m).unbind()
            for index, other in enumerate(others, start=1):
                action = torch.where(variant.controller == index, other, action)
            return action
        if self.lqr:
            return self.lqr(model, x, authority, variant.lookahead / model.dt)
        return stopping_action(model, self.structure, x, authority, variant.lookahead, variant.straight > 0)

    def usual(self, model: Model, x: Tensor) -> Tensor:
        """The action of the common variant, within the reserve."""
        return self(model, x, torch.tensor(RESERVE), Variant(*torch.tensor(self.common_variant(model))))

    def variants(self, model: Model) -> tuple[Variant, ...]:
        """In the order that the guard tries them."""
        if model.backup:
            return tuple(Variant(model.dt, controller=float(index)) for index in range(model.backups))
        if self.lqr:  # a tube is narrower about a gentle plan, which is nearly linear
            return tuple(Variant(model.dt * caution) for caution in ((1, 4, 16, 64) if model.disturbance else (1,)))
        steps = (2, 6, 18, 54) if self.structure.order > 2 else (1,)  # past second order, no one time suits every state
        # Braking straight slides along obstacles. Using every input to the full stops sooner, on a curve.
        styles = (1.0, 0.0) if model.m > 1 else (0.0,)
        return tuple(Variant(model.dt * count, straight) for count in steps for straight in styles)

    def common_variant(self, model: Model) -> Variant:
        """The one that all agents of a swarm use, since the next step must know which brake each had in mind."""
        variants = self.variants(model)
        alike = [each for each in variants if each[1:] == variants[0][1:]]
        return alike[len(alike) // 2]

    def describe(self, model: Model, variant: Variant) -> str:
        if model.backup:
            return f"your backup[{variant.controller:.0f}]" if model.backups > 1 else "your backup"
        if self.lqr:
            return "the LQR"
        manner = " in a straight line" if variant.straight else " with every input" if model.m > 1 else ""
        return f"braking{manner}" + (f", {variant.lookahead:.3g} s ahead" if self.structure.order > 2 else "")


def nearest_choice(
    choices: tuple[tuple[float, ...], ...], target: Tensor, among: Tensor | None = None, after: Tensor | None = None
) -> Tensor:
    """Of all the allowed actions, of some, or of those that follow one when they are sorted by distance and order."""
    table, order = torch.tensor(choices), torch.arange(float(len(choices)))
    distances = ((table - target) ** 2).sum(dim=1)
    if after is not None:
        place = torch.where((table == after).all(dim=1), order, -1.0).max()
        reached = torch.where(order == place, distances, 0.0).sum()
        among = (distances > reached) | ((distances == reached) & (order > place))
    distances = distances if among is None else torch.where(among, distances, math.inf)
    return (order == torch.where(distances <= distances.min(), order, len(choices) - 1).min()).double() @ table


def _lean(model: Model, x: Tensor) -> Tensor:
    """Just under half the gap between allowed actions, away from the nearest margin.

    Rounding the brake leaves a speed that is too small to cancel. With this, that drift is never towards it.
    """
    choices, margins = np.array(model.choices), model.h0(x)
    gaps = [np.diff(np.unique(column), append=np.inf).min() for column in choices.T]
    away = (margins == margins.min()).double() @ finite_or(model.lie_derivatives(model.lie_f(model.h0), x)[1], 0.0)
    return 0.4999 * torch.tensor(np.nan_to_num(gaps, posinf=0).tolist()) * away.sign()


def stopping_action(
    model: Model, structure: Structure, x: Tensor, authority: Tensor, lookahead: Tensor, straight: Tensor
) -> Tensor:
    """A stateless feedback that brings the system to rest.

    It starts from the action that best holds the state still. Each further stage looks at the motion that
    no earlier stage can touch (for a mechanical system: the velocities), predicts it `lookahead` seconds
    on, and changes the action as little as it takes to cancel it.

    Args:
        authority: The share of the action bounds that it may use.
        straight: Whether a change that exceeds the bounds is scaled down as a whole, rather than clipped.
    """
    (low, high, idle), motion = _bounds(model, x, authority), _motion(model, structure, x)
    hold = action = _bounded_least_squares(motion, motion, idle, low, high, 1e-12, torch.tensor(False))

    jacobian = finite_or(model.jacobian(lambda state: model.velocity(state, hold), x), 0.0)
    # An entry that decays quickly moves less far than its rate suggests: by (1 − e⁻ᶻ)/z.
    decay = -lookahead * jacobian.diagonal()
    duration = lookahead * torch.where(decay > 1e-6, (1 - torch.exp(-decay)) / decay, 1.0)
    spread = torch.where(torch.tensor(structure.relevant.tolist())[:, None], jacobian * duration, 0.0)

    touched: list[Tensor] = []
    for _ in range(max(2, structure.order) - 1):
        for column in motion[:, 1:].T:
            touched.append(_unit(_without(touched, column[:, None])[:, 0], column))
        motion = motion + spread @ motion
        action = _bounded_least_squares(_without(touched, motion), motion, action, low, high, 1e-6, straight)
    return torch.where(action.abs() < 1e-20, 0.0, action)  # smaller actions lose their precision in float32


def _bounds(model: Model, x: Tensor, authority: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Low and high, drawn in towards the idle action, and that action."""
    low, high = model.low(x), model.high(x)
    idle = torch.zeros(model.m).clamp(low, high)
    return idle + authority * (low - idle), idle + authority * (high - idle), idle


def _motion(model: Model, structure: Structure, x: Tensor) -> Tensor:
    """[f g], for the entries that can reach a margin."""
    relevant = torch.tensor(structure.relevant.tolist())[:, None]
    return torch.where(relevant, torch.cat([model.f(x)[:, None], model.g(x)], dim=1), 0.0)


def _without(basis: list[Tensor], columns: Tensor) -> Tensor:
    for unit in basis:
        columns = columns - unit[:, None] * (unit @ columns)
    return columns


def _unit(remainder: Tensor, column: Tensor) -> Tensor:
    """The remainder's direction, or zero if it is only what rounding left of the column."""
    squares = remainder @ remainder
    return remainder * torch.where(squares > 1e-16 * (column @ column), squares.rsqrt(), 0.0)


def _bounded_least_squares(
    motion: Tensor, whole: Tensor, start: Tensor, low: Tensor, high: Tensor, damping: float, straight: Tensor
) -> Tensor:
    """Near `start`, the u within the bounds that minimises ‖motion · (1, u)‖.

    Damping is relative to each column, so that the answer does not depend on an input's units. Columns
    that are mere rounding beside those of `whole` leave their input alone.
    """
    gains = motion[:, 1:]
    floor = 1e-18 * (whole[:, 1:] ** 2).sum(dim=0) + 1e-200
    curvature = gains.T @ gains + torch.diag(damping * (gains**2).sum(dim=0) + floor)
    descent = -gains.T @ (motion[:, 0] + gains @ start)

    change = (solver := inverse(curvature)) @ descent
    for _ in range(2 * (len(start) > 1 and damping < 1e-8)):  # redundant inputs leave only four digits the first time
        change = change - solver @ (gains.T @ (motion[:, 0] + gains @ (start + change)))
    action = (start + change).clamp(low, high)
    if len(start) == 1:
        return action
    fits = torch.where(action == start + change, 1.0, (action - start) / change).min()
    for _ in range(2):  # clipping ignores how the inputs are coupled; coordinate descent mends that
        for j in range(len(start)):
            move = (descent[j] - curvature[j] @ (action - start)) * curvature[j, j].reciprocal()
            action = torch.cat([action[:j], (action[j] + move).clamp(low[j], high[j])[None], action[j + 1 :]])
    return torch.where(straight, start + fits * change, action)
