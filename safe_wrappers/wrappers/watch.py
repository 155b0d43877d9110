"""Comparing each state that arrives with the one that the model predicted."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import DOUBLE, Flags, Floats
from ..guard.rounding import ROUNDING, magnitudes
from ..status import ModelMismatchWarning
from ..systems import AnySystem, Backend, Model, MultiAgentSystem, System
from ..systems.integrator import advance
from ..systems.kernels import RoutineFailed
from ..systems.structure import Structure
from .kernels import EXCESS, MARGIN, RESULTS, close_pairs, compare, scratch_size

FEW_AGENTS = 16  # up to which every pair counts in the least margin


@dataclass(frozen=True)
class _Surprise:
    """`advance`, with the arrived state, the starting one and the results that `kernels` names after its row."""

    structure: Structure

    def __call__(self, model: Model, row: Tensor) -> Tensor:
        stepping, arrived, start, _ = row.split([3 + model.m + model.n, model.n, model.n, RESULTS])
        stepped = advance(model, stepping)
        errors = torch.where(torch.tensor(self.structure.relevant.tolist()), arrived - stepped[-model.n :], 0.0).abs()
        allowed = 2 * ROUNDING * (magnitudes(model, self.structure, start) + arrived.abs())
        allowed = allowed + torch.tensor(model.disturbance or 0.0)
        results = torch.stack([errors.max(), (errors / allowed).max(), model.h0(arrived).min()])
        return torch.cat([stepped, arrived, start, results])


class Watch:
    """Gives `model_error`, `model_mismatch` and `least_margin`, and warns of the first mismatch.

    Only entries that can reach a margin are compared, so a goal may jump.
    """

    def __init__(self, system: AnySystem) -> None:
        self._system, self._agent = system, system if isinstance(system, System) else system.agent
        self._width = 3 + system.action_dim + 3 * system.state_dim + RESULTS
        self._backend: Backend | None = None
        self._warned = False

    def __call__(self, states: Floats, actions: Floats, arrived: Floats, known: Flags | None = None) -> dict[str, Any]:
        """For one state, plain values; for a batch, arrays, with zeros where the arrival is not known.

        The filter has just brought the model up to date.
        """
        if (backend := self._agent.latest_backend) is not self._backend:
            self._backend, self._routine = (
                backend,
                backend.routine(_Surprise(self._system.structure), self._width, repeats=True),
            )
        table = np.empty((states.size // states.shape[-1], self._width))
        try:
            error, excess, margin = compare(
                *self._routine.handle(len(table)),
                states.ravel(),
                actions.astype(DOUBLE).ravel(),
                arrived.ravel(),
                table,
            )
        except RoutineFailed:
            raise backend.failure from None
        if not isinstance(self._system, System):
            table[:, MARGIN] = _with_pairs(self._system, arrived.reshape(len(table), -1), table[:, MARGIN])
        if known is not None and np.count_nonzero(known) < len(known):
            table.reshape(len(known), -1, self._width)[~known, :, -RESULTS:] = 0.0
        if not excess <= 1 and not self._warned and not (table[:, EXCESS] <= 1).all():
            self._warn(table[np.nan_to_num(table[:, EXCESS], nan=np.inf).argmax()])
        if states.ndim > 1:
            errors, excesses, margins = table[:, -RESULTS:].T.reshape(RESULTS, *states.shape[:-1]).copy()
            return {"model_error": errors, "model_mismatch": ~(excesses <= 1), "least_margin": margins}
        return {"model_error": error, "model_mismatch": not excess <= 1, "least_margin": margin}

    def _warn(self, row: Floats) -> None:
        self._warned, (n, m) = True, (self._system.state_dim, self._system.action_dim)
        predicted, arrived, start = row[3 + m : -RESULTS].reshape(3, n) * self._system.structure.relevant
        entry = np.nan_to_num(np.abs(arrived - predicted) - self._agent.disturbance, nan=np.inf).argmax()
        expected, moved = predicted - start, arrived - start
        ratio = moved @ expected / (expected @ expected + 1e-300)
        clue = f" The state moved {ratio:.2g} times as far as predicted." if abs(ratio - 1) > 0.2 else ""
        warnings.warn(
            f"The model does not match the environment, so its certificates do not hold. From {start[entry]:.6g}, it "
            f"predicted state[{entry}] = {predicted[entry]:.6g}, but {arrived[entry]:.6g} arrived.{clue} Likely "
            f"causes: a wrong dt (the System has {self._system.dt:g}) or frame skip; another integrator or "
            "clipping (pass step=); a normalised observation or a wrapped angle taken as the state (pass state=); "
            'noise or an imperfect model (pass a larger disturbance=). See info["model_error"]; this wrapper will '
            "not warn again.",
            ModelMismatchWarning,
            stacklevel=5,
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_backend": None, "_routine": None}


def _with_pairs(system: MultiAgentSystem, states: Floats, own: Floats) -> Floats:
    """Each agent's least margin, with those to the agents within twice the reach. Swarms' states come end to end."""
    agents, contact, found = system.num_agents, system.contact(), 4 * len(states)
    radius, position = contact.reach if agents > FEW_AGENTS else np.inf, np.array(contact.position, int)
    pairs, memory = np.empty((0, 2), int), np.empty(scratch_size(agents))
    while found >= len(pairs):
        pairs = np.empty((found + agents, 2), int)
        found = close_pairs(np.ascontiguousarray(states), agents, position, radius, memory, pairs)
    least = np.full(len(own), np.inf) if system.agent.h0 is None else own.copy()
    if found:
        margins = system.pair.margins(states[pairs[:found]].reshape(found, -1)).min(axis=1)
        np.minimum.at(least, pairs[:found].ravel(), margins.repeat(2))
    return least
