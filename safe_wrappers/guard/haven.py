"""A level set about the equilibrium at which plans may end, for a regulator that chatters and so never rests."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats
from ..systems import Backend, Model
from ..systems.structure import Structure
from .regulator import Regulator

SAMPLES, LEVELS = 256, 2.0 ** -np.arange(0, 7, 0.5)
SPARE = 0.1  # share of each margin at the equilibrium that every sample must keep


def find_haven(
    backend: Backend,
    structure: Structure,
    regulator: Regulator,
    backup: Callable[[Model, Tensor], Tensor],
    horizon: int,
) -> Floats | None:
    """The shape of the largest such set from which every sample stays safe for the horizon and ends inside."""
    model, entries = backend.model, regulator.entries
    if structure.relevant.sum() > len(entries) or backend.has_tensors():  # it would not hold once those changed
        return None
    probe = backend.routine(partial(_act_and_measure, backup=backup), model.n)
    centre = np.zeros((1, model.n))
    centre[:, entries] = regulator.state
    margins = backend.margins(centre)
    least, nudged = SPARE * np.abs(margins), centre + 1e-4 * np.eye(model.n)[entries]
    slopes = (backend.margins(nudged) - margins) / (1e-4 * margins)
    # A rung's own shape is endless along poles that are stable without it. The margins close it.
    closed = [shape for shape in regulator.shapes + slopes @ slopes.T / 2 if np.linalg.cond(shape) < 1e12]

    units = np.random.default_rng(0).normal(size=(SAMPLES, len(entries)))
    units *= np.resize([1, 1, 1, 0.6], (SAMPLES, 1)) / np.linalg.norm(units, axis=1, keepdims=True)
    shapes = [shape / level for shape in closed for level in LEVELS]
    for shape in sorted(shapes, key=lambda shape: np.linalg.slogdet(shape)[1]):
        states = centre.repeat(SAMPLES, axis=0)
        states[:, entries] += units @ np.linalg.inv(np.linalg.cholesky(shape))
        for _ in range(horizon):
            actions, margins = np.split(probe(np.ascontiguousarray(states)), [model.m], axis=1)
            if not (margins >= least).all():
                break
            states = backend.next_states(states, actions)
        else:
            errors = states[:, entries] - regulator.state
            if ((errors @ shape * errors).sum(axis=1) < 1).all():
                return np.array(shape)
    return None


def _act_and_measure(model: Model, x: Tensor, backup: Callable[[Model, Tensor], Tensor]) -> Tensor:
    return torch.cat([backup(model, x), model.h0(x)])
