"""Comparing each state that arrives with the one that the model predicted."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import DOUBLE, Flags, Floats
from .._runtime.call_kernels import RoutineFailed
from .._runtime.pointer_kernels import flattened
from .._runtime.records import Layout, Record
from ..guard.rounding import ROUNDING, magnitudes
from ..status import ModelMismatchWarning
from ..systems import AnySystem, Backend, Model, MultiAgentSystem, System
from ..systems.integrator import Stepping
from ..systems.model import constant
from ..systems.structure import Structure
from .kernels import ComparisonAt, close_pairs, compare, scratch_size

FEW_AGENTS = 16  # up to which every pair counts in the least margin


@dataclass(frozen=True)
class Comparison(Record):
    prediction: Stepping
    start: Tensor
    arrived: Tensor
    error: Tensor
    excess: Tensor  # the error over its bound
    margin: Tensor

    @staticmethod
    def layout(model: Model) -> Layout["Comparison"]:
        return Layout.of(Comparison, prediction=Stepping.layout(model), start=model.n, arrived=model.n)


@dataclass(frozen=True)
class _Compare:
    """A formula that repeats until its prediction is complete."""

    structure: Structure

    def __call__(self, model: Model, row: Tensor) -> Tensor:
        now = Comparison.layout(model).unpack(row)
        prediction = now.prediction.advanced(model)
        errors = torch.where(constant(self.structure.relevant), now.arrived - prediction.state, 0.0).abs()
        allowed = 2 * ROUNDING * (magnitudes(model, self.structure, now.start) + now.arrived.abs())
        allowed = allowed + torch.tensor(model.disturbance or 0.0)
        margin = model.h0(now.arrived).min()
        return now.changed(
            prediction=prediction, error=errors.max(), excess=(errors / allowed).max(), margin=margin
        ).pack()


class ModelMonitor:
    """Gives `model_error`, `model_mismatch` and `least_margin`, and warns of the first mismatch.

    Only entries that can reach a margin are compared, so a goal may jump.
    """

    def __init__(self, system: AnySystem) -> None:
        self._system, self._agent = system, system if isinstance(system, System) else system.agent
        self._layout = Comparison.layout(self._agent.backend().model)
        at = self._at = self._layout.offsets(ComparisonAt)
        self._numbers, self._results = flattened(at), np.array([at.error, at.excess, at.margin])
        self._backend: Backend | None = None
        self._warned = False

    def __call__(self, states: Floats, actions: Floats, arrived: Floats, known: Flags | None = None) -> dict[str, Any]:
        """For one state, plain values; for a batch, arrays, with zeros where the arrival is not known.

        The filter has just brought the model up to date.
        """
        if (backend := self._agent.latest_backend) is not self._backend:
            self._routine = backend.routine(_Compare(self._system.structure), self._at.size, repeats=True)
            self._backend = backend
        at, table = self._at, np.empty((states.size // states.shape[-1], self._at.size))
        arguments = states.ravel(), actions.astype(DOUBLE).ravel(), arrived.ravel(), table
        try:
            error, excess, margin = compare(self._numbers, *self._routine.handle(len(table)), *arguments)
        except RoutineFailed:
            raise backend.failure from None
        if self._agent is not self._system:
            table[:, at.margin] = _with_pairs(self._system, arrived.reshape(len(table), -1), table[:, at.margin])  # type: ignore[arg-type]
        if known is not None and np.count_nonzero(known) < len(known):
            table.reshape(len(known), -1, at.size)[~known] = 0.0
        if not excess <= 1 and not self._warned and not (table[:, at.excess] <= 1).all():
            self._warn(self._layout.unpack(table[np.nan_to_num(table[:, at.excess], nan=np.inf).argmax()]))
        if states.ndim > 1:
            errors, excesses, margins = table.take(self._results, axis=1).T.reshape(3, *states.shape[:-1])
            return {"model_error": errors, "model_mismatch": ~(excesses <= 1), "least_margin": margins}
        return {"model_error": error, "model_mismatch": not excess <= 1, "least_margin": margin}

    def _warn(self, worst: Any) -> None:
        self._warned, relevant = True, self._system.structure.relevant
        predicted, arrived, start = (each * relevant for each in (worst.prediction.state, worst.arrived, worst.start))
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
