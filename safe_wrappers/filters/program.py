"""The routines behind one filter, built for one version of its system."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from torch import Tensor

from .._arrays import Floats, Ints, reject
from .._jit import announce_unless_cached
from ..barriers import Barrier
from ..guard.backup import Backup
from ..guard.plan import FollowPlan, Plan
from ..solver.dense_kernels import workspace_size
from ..solver.options import DYS, tuning
from ..systems import System
from ..systems.kernels import RoutineFailed
from .kernels import CERTIFY, FEASIBLE, GUARD, PROJECT, UNSAFE, filter_step, memory_size
from .rows import BuildRows, Rows

Settings = tuple[Ints, Floats]
"""The first two arguments of `kernels.filter_step`."""


@dataclass(frozen=True)
class Method:
    """A filter's settings."""

    barrier: Barrier
    guard: bool
    solver: DYS
    sidestep: float


class Constraints(NamedTuple):
    """The arguments of `project` for a batch, with the inputs of a swarm's agents end to end."""

    A: Any
    b: Any
    low: Any
    high: Any


class Program(Protocol):
    """States and actions are contiguous tables with a row per agent, whatever their batch shape was."""

    def is_current(self) -> bool:
        """Takes in changes to the model's tensors. False means that the program must be built anew."""

    def is_trainable(self) -> bool: ...

    def filter(self, states: Floats, actions: Floats, rounds: bool, projected: Floats | None = None) -> Floats:
        """Filters the actions in place. Returns each agent's code, and the projection's share of its action.

        `rounds` says that they will become float32. `projected` takes the place of the program's own solve.
        """

    def certifies(self, states: Floats) -> Any: ...

    def constraints(self, states: Floats, differentiable: Tensor | None = None) -> Constraints:
        """Arrays; or, given the same states as a tensor, tensors with gradients to it and to the parameters."""


class SingleProgram:
    def __init__(self, system: System, method: Method) -> None:
        announce_unless_cached(filter_step)
        self._system, self._backend = system, system.backend()
        model, structure = self._backend.model, system.structure
        regulator = self._backup.regulator if method.guard and not model.choices else None
        build = BuildRows(method.barrier, structure, structure.degrees, method.guard, regulator)
        self._rows = self._backend.routine(build, model.n)
        # Blocks bound the memory. Compiled code wants them to fit the cache, and torch wants them large.
        self._block, self._method = 16 if system.compiled else 1024, method
        self._plan_size = sum(map(math.prod, Plan.shapes(model, structure)))
        self._memory = np.zeros(memory_size(model.m, model.k, self._block, self._rows.width, self._plan_size))
        self._atomic, self._columns = system.compiled and not system.simulated, Rows.columns(model)
        self.filtering = self._settings(GUARD if method.guard else PROJECT)

    def is_current(self) -> bool:
        return self._system.backend() is self._backend

    def is_trainable(self) -> bool:
        return self._backend.is_trainable()

    def filter(self, states: Floats, actions: Floats, rounds: bool, projected: Floats | None = None) -> Floats:
        if projected is None:
            return self._run_batch(self.filtering, states, actions, rounds)
        both = np.concatenate([actions, projected])
        report = self._run_batch(self.filtering, states, both, rounds)
        actions[:] = both[: len(actions)]
        return report

    def project(self, states: Floats, actions: Floats) -> None:
        """The projection alone, in place."""
        self._run_batch(self._projecting, states, actions, rounds=False)

    def certifies(self, states: Floats) -> Any:
        idle = np.zeros((len(states), self._backend.model.m))
        return self._run_batch(self._certifying, states, idle, rounds=False)[:, 0] % FEASIBLE != UNSAFE

    def constraints(self, states: Floats, differentiable: Tensor | None = None) -> Constraints:
        check_finite(states)
        table = self._rows(states) if differentiable is None else self._rows.differentiable(differentiable)
        A, b, low, high = (table[:, columns] for columns in self._columns)
        return Constraints(A.reshape(*b.shape, self._backend.model.m), b, low, high)

    def run(self, settings: Settings, states: Floats, actions: Floats, rounds: bool, report: Floats) -> int:
        """See `kernels.filter_step`."""
        # Compiled code holds the interpreter lock throughout; torch lets other threads in.
        memory = self._memory if self._atomic else self._memory.copy()
        try:
            return filter_step(settings[0], settings[1], memory, states, actions, rounds, report)
        except RoutineFailed:
            raise self._backend.failure from None

    @property
    def _backup(self) -> Backup:
        return Backup.of(self._system, self._system.structure)

    @cached_property
    def _projecting(self) -> Settings:
        return self._settings(PROJECT)

    @cached_property
    def _certifying(self) -> Settings:
        return self._settings(CERTIFY)

    def _run_batch(self, settings: Settings, states: Floats, actions: Floats, rounds: bool) -> Floats:
        report = np.empty((len(states), 2))
        if self.run(settings, states.ravel(), actions.ravel(), rounds, report) < 0:
            explain(states, actions)
        return report

    def _settings(self, mode: int) -> Settings:
        system, model, method = self._system, self._backend.model, self._method
        (rows, parameters), plans, variants, retreats = self._rows.handle, 0, np.zeros((0, 2)), False
        if mode != PROJECT:
            follow = FollowPlan(self._backup, system.horizon_steps, accepts_drift=system.horizon is not None)
            plans, _ = self._backend.routine(follow, self._plan_size, repeats=True).handle
            variants = self._backup.variants(model)
            retreats = bool(self._backup.regulator or model.disturbance) and not model.choices
        sizes = self._block, model.n, model.m, model.k, self._rows.width
        guarding = system.horizon_steps, workspace_size(model.k, model.m), self._plan_size
        options = bool(model.disturbance), retreats, len(variants), len(model.choices)
        reals = np.r_[tuning(method.solver), method.sidestep, variants.ravel(), np.ravel(model.choices)]
        return np.array([mode, *sizes, rows, plans, parameters, *guarding, *options]), reals


def check_finite(states: Floats) -> None:
    if not np.isfinite(states).all():
        reject(~np.isfinite(states), 1, "The state is NaN or infinite", "Check the environment, or reset it.")


def explain(states: Floats, actions: Floats) -> NoReturn:
    """Raise for the values that a kernel has refused."""
    check_finite(states)
    reject(~np.isfinite(actions), 1, "The action is NaN or infinite", "Check the policy; it may have diverged.")
    raise ValueError("No action lies between low(state) and high(state). Make the System's low ≤ high everywhere.")
