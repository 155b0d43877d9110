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

SAMPLES, LEVELS = 256, 2.0 ** -np.arange(10)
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
    if structure.relevant.sum() > len(entries):
        return None
    probe = backend.routine(partial(_act_and_measure, backup=backup), model.n)
    centre = np.zeros((1, model.n))
    centre[:, entries] = regulator.state
    least = SPARE * probe(centre)[:, model.m :]

    units = np.random.default_rng(0).normal(size=(SAMPLES, len(entries)))
    units *= np.resize([1, 1, 1, 0.6], (SAMPLES, 1)) / np.linalg.norm(units, axis=1, keepdims=True)
    shapes = [shape / level for shape in regulator.shapes if np.linalg.eigvalsh(shape)[0] > 0 for level in LEVELS]
    for shape in sorted(shapes, key=lambda shape: np.linalg.slogdet(shape)[1]):
        states = centre.repeat(SAMPLES, axis=0)
        states[:, entries] += units @ np.linalg.inv(np.linalg.cholesky(shape))
        for _ in range(horizon):
            actions, margins = np.split(probe(np.ascontiguousarray(states)), [model.m], axis=1)
            if not (margins >= np.abs(least)).all():
                break
            states = backend.next_states(states, actions)
        else:
            errors = states[:, entries] - regulator.state
            if ((errors @ shape * errors).sum(axis=1) < 1).all():
                return np.array(shape)
    return None


def _act_and_measure(model: Model, x: Tensor, backup: Callable[[Model, Tensor], Tensor]) -> Tensor:
    return torch.cat([backup(model, x), model.h0(x)])
