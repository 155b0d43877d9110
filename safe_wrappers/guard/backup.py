"""The backup controller: the user's, an LQR, or one derived from the model that stops whatever can reach a margin."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats
from ..systems import Backend, Model
from ..systems.model import finite_or
from ..systems.structure import Structure
from .regulator import Regulator, design_regulator


@dataclass(frozen=True)
class Backup:
    structure: Structure
    regulator: Regulator | None

    @staticmethod
    def of(backend: Backend, structure: Structure, equilibrium: Floats | None) -> "Backup":
        return backend.once(structure, lambda: Backup(structure, design_regulator(backend, structure, equilibrium)))

    def __call__(self, model: Model, x: Tensor, authority: Tensor, lookahead: Tensor, straight: Tensor) -> Tensor:
        given = model.backup or self.regulator
        return given(x) if given else stopping_action(model, self.structure, x, authority, lookahead, straight)

    def variants(self, model: Model) -> Floats:
        """The (lookahead, straight) settings that the guard may choose from, in the order that it tries them."""
        # Past second order, no one braking time suits every state.
        steps = (2, 6, 18, 54) if max(self.structure.degrees) > 2 else (1,)
        # Braking straight slides along obstacles. Using every input to the full stops sooner, on a curve.
        styles = (True, False) if model.m > 1 else (False,)
        settings = np.array([(model.dt * count, straight) for count in steps for straight in styles])
        return settings[:1] if model.backup or self.regulator else settings

    def common_variant(self, model: Model) -> Floats:
        """The one that all agents of a swarm use, since the next step must know which brake each had in mind."""
        variants = self.variants(model)
        straightest: Floats = variants[variants[:, 1] == variants[0, 1]]
        return straightest[len(straightest) // 2 :][0]  # type: ignore[no-any-return]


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
    low, high = model.low(x), model.high(x)
    idle = torch.zeros(model.m).clamp(low, high)
    low, high = idle + authority * (low - idle), idle + authority * (high - idle)

    relevant = torch.tensor(structure.relevant.tolist())[:, None]
    motion = torch.where(relevant, torch.cat([model.f(x)[:, None], model.g(x)], dim=1), 0.0)
    hold = action = _bounded_least_squares(motion, motion, idle, low, high, 1e-12, torch.tensor(False))

    jacobian = finite_or(model.jacobian(lambda state: model.velocity(state, hold), x), 0.0)
    # An entry that decays quickly moves less far than its rate suggests: by (1 − e⁻ᶻ)/z.
    decay = -lookahead * jacobian.diagonal()
    duration = lookahead * torch.where(decay > 1e-6, (1 - torch.exp(-decay)) / decay, 1.0)
    spread = torch.where(relevant, jacobian * duration, 0.0)

    touched: list[Tensor] = []
    for _ in range(max(2, *structure.degrees) - 1):
        for column in motion[:, 1:].T:
            touched.append(_unit(_without(touched, column[:, None])[:, 0], column))
        motion = motion + spread @ motion
        action = _bounded_least_squares(_without(touched, motion), motion, action, low, high, 1e-6, straight)
    return torch.where(action.abs() < 1e-20, 0.0, action)  # smaller actions lose their precision in float32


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

    change = _inverse(curvature) @ descent
    action = (start + change).clamp(low, high)
    if len(start) == 1:
        return action
    fits = torch.where(action == start + change, 1.0, (action - start) / change).min()
    for _ in range(2):  # clipping ignores how the inputs are coupled; coordinate descent mends that
        for j in range(len(start)):
            move = (descent[j] - curvature[j] @ (action - start)) * curvature[j, j].reciprocal()
            action = torch.cat([action[:j], (action[j] + move).clamp(low[j], high[j])[None], action[j + 1 :]])
    return torch.where(straight, start + fits * change, action)


def _inverse(matrix: Tensor) -> Tensor:
    """Gauss–Jordan elimination. The matrix is positive definite, so it needs no pivoting and no branches."""
    size = len(matrix)
    table = torch.cat([matrix, torch.eye(size)], dim=1)
    for j, is_pivot in enumerate(torch.eye(size, dtype=torch.bool)):
        pivot = table[j] / table[j, j]
        table = torch.where(is_pivot[:, None], pivot, table - table[:, j, None] * pivot)
    return table[:, size:]
