"""How much room the state, and so the margins, keep for rounding."""

import torch
from torch import Tensor

from ..systems import Model
from ..systems.model import finite_or
from ..systems.structure import Structure

ROUNDING = 1e-6
"""Relative error allowed in each state entry: some tens of float32 roundings."""


def magnitudes(model: Model, structure: Structure, x: Tensor) -> Tensor:
    """For each state entry, the size of the numbers whose rounding ends up in it within a few steps."""
    action = torch.maximum(model.low(x).abs(), model.high(x).abs()).clamp(max=10.0)
    coupling = model.dt * finite_or(model.jacobian(lambda state: model.velocity(state, action), x), 0.0).abs()
    decay = coupling.diagonal()
    coupling = (coupling - torch.diag(decay)) / (1 + decay[:, None])
    inflow = direct = model.dt * (model.f(x).abs() + model.g(x).abs() @ action)
    for _ in range(structure.order):
        inflow = direct + coupling @ (x.abs() + inflow)
    return x.abs() + 8 * inflow + 1e-9


def rounding_tolerance(x: Tensor, magnitudes: Tensor) -> Tensor:
    return ROUNDING * (x.abs() + magnitudes)
