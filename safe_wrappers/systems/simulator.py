"""A simulator as the model: its own steps for the guard, and local Jacobians by finite differences for the rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats
from .._runtime.lock import locked
from .backend import PythonRoutine, Routine
from .compiled import CompiledBackend, CompiledRoutine
from .model import Formula, Model, margins_at

Simulate: TypeAlias = Callable[[Floats, Floats], Floats]

NUDGE = 1e-6


class LocalModel:
    """The drift of a linear model about the latest state, in tensors that compiled code follows.

    Args:
        simulate: (state, action) → next state.
        states: Typical states, from which it learns what acts on what.
        resting: Some of them, with little or no motion.
        low, high: The action bounds.
    """

    def __init__(
        self, simulate: Simulate, dt: float, states: Floats, resting: Floats, low: Floats, high: Floats
    ) -> None:
        self.simulate, self.dt, self.resting, n = simulate, dt, resting, states.shape[1]
        self._action = (low + high) / 2
        self._scales = np.r_[states.std(axis=0) + 1e-9, (high - low) / 2]
        self._links = np.ones((n, n + len(low)), bool)
        self._links = self._significant(states, 1e-7)
        self.inert = self._significant(resting, 1e-3)[:, :n].sum(axis=0) == 0
        self._values = torch.ones(n, n + len(low) + 1, dtype=torch.float64)
        self.move_to(states[-1])

    def __call__(self, x: Tensor) -> Tensor:
        offset = torch.where(torch.tensor(self._links.any(axis=1).tolist()), self._values[:, -1], 0.0)
        return self._slopes()[:, : len(x)] @ x + offset

    def g(self, x: Tensor) -> Tensor:
        return self._slopes()[:, len(x) :]

    def step(self, x: Tensor, u: Tensor) -> Tensor:
        """Stands in while the model is checked. Formulas get the simulator's answer instead."""
        return x + self.dt * (self(x) + self.g(x) @ u)

    def move_to(self, state: Floats) -> None:
        rate, slopes = self._linearised(state)
        values = np.column_stack([slopes, rate - slopes @ np.r_[state, self._action]])
        self._values.numpy()[:] = np.where(values == 0, 1e-300, values)  # a zero would be compiled in

    def _slopes(self) -> Tensor:
        return torch.where(torch.tensor(self._links.tolist()), self._values[:, :-1], 0.0)

    def _linearised(self, state: Floats) -> tuple[Floats, Floats]:
        """ẋ and its derivatives in the state and the action, as the trapezoidal rule would give the steps."""
        n, point = len(state), np.r_[state, self._action]
        nudges = NUDGE * (1 + np.abs(point))
        points = np.vstack([point, point + np.diag(nudges)])
        travel = np.array([self.simulate(each[:n], each[n:]) for each in points]) - points[:, :n]
        slopes = (travel[1:] - travel[0]).T / nudges
        rates = np.linalg.solve(np.eye(n) + slopes[:, :n] / 2, np.column_stack([travel[0], slopes])) / self.dt
        return rates[:, 0], rates[:, 1:] * self._links

    def _significant(self, states: Floats, least: float) -> Floats:
        """Which slopes are more than noise, and more than the echo that a step leaves of a slope further along."""
        slopes = np.abs([self._linearised(state)[1] for state in states]).max(axis=0)
        n, effects = len(slopes), slopes * self._scales
        links = effects > least * effects.max(axis=1, keepdims=True) + 1e-8 * self._scales[:n, None] / self.dt
        echoes = self.dt * (slopes[:, :n] * (1 - np.eye(n))) @ slopes[:, n:]
        links[:, n:] &= slopes[:, n:] > echoes
        return links  # type: ignore[no-any-return]


class SimulatorBackend(CompiledBackend):
    knows_dynamics = False

    def __init__(self, model: Model, examples: Tensor, varying: set[int], local: LocalModel) -> None:
        super().__init__(model, examples, varying)
        self.local, self.typical_states = local, local.resting

    @locked
    def next_states(self, states: Floats, actions: Floats) -> Floats:
        return np.array(list(map(self.local.simulate, states, actions))).reshape(states.shape)

    def _build(self, formula: Formula, entries: int, repeats: bool) -> Routine:
        if formula is margins_at:  # needs nothing of the dynamics
            return super()._build(formula, entries, repeats)
        return (_Stepping if repeats else _Local)(self, formula, entries)


class _SimulatedRoutine(PythonRoutine):
    backend: SimulatorBackend

    def differentiable(self, table: Tensor) -> Tensor:
        raise ValueError(
            "A simulator's rows have no gradient in the state or the gains. Detach them, or learn a model."
        )


class _Local(_SimulatedRoutine):
    """A formula whose vector begins with a state, run on the local model there."""

    def __init__(self, backend: SimulatorBackend, formula: Formula, entries: int) -> None:
        self._compiled = CompiledRoutine(backend, *backend.trace(formula, entries))
        super().__init__(backend, entries, self._compiled.width, repeats=False)

    def _once(self, table: Floats) -> Floats:
        results = np.empty((len(table), self.width))
        for i, state in enumerate(table):
            self.backend.local.move_to(state[: self.backend.model.n])
            self.backend.refresh()
            results[i] = self._compiled(table[i : i + 1])
        return results


class _Stepping(_SimulatedRoutine):
    """A formula that takes one step. It runs twice: to say which step it wants, and then with the answer."""

    def __init__(self, backend: SimulatorBackend, formula: Formula, entries: int) -> None:
        super().__init__(backend, entries, entries, repeats=True)
        formula, inputs = partial(_with_answer, formula), entries + backend.model.n
        row, result = backend.trace(formula, inputs)
        self._ask, self._finish = (CompiledRoutine(backend, row, part) for part in (result[entries:], result[:entries]))

    def _once(self, table: Floats) -> Floats:
        n, simulate = self.backend.model.n, self.backend.local.simulate
        rows = np.empty((len(table), self.width + n))
        rows[:, :-n] = table
        for row, request in zip(rows, self._ask(rows), strict=True):
            row[-n:] = simulate(request[:n], request[n:])
        return self._finish(rows)


def _with_answer(formula: Formula, model: Model, row: Tensor) -> Tensor:
    """The formula's result, given the next state at the end of its row; then the state and action that it steps."""
    requests: list[Tensor] = []

    def step(x: Tensor, u: Tensor) -> Tensor:
        requests.extend((x, u))
        return row[-model.n :]

    return torch.cat([formula(replace(model, step=step), row[: -model.n]), *requests])
