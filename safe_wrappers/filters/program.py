"""The routines behind one filter, built for one version of its system."""

import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from torch import Tensor

from .._arrays import Floats, Ints, reject
from .._lock import locked
from ..barriers import Barrier
from ..guard.backup import Backup
from ..guard.plan import FollowPlan
from ..guard.search import Guard
from ..guard.terminal import TerminalSets
from ..guard.tuner import Tuner
from ..solver.dense_kernels import workspace_size
from ..solver.options import DYS, tuning
from ..systems import System
from ..systems.backend import Routine
from ..systems.compiler import LANES, compiled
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
    cap_gains: bool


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
        self._system, self._backend = system, system.backend()
        self._tuner: Tuner | None = None
        model, structure = self._backend.model, system.structure
        regulator = Backup.of(system, structure).regulator if method.guard and not model.choices else None
        build = BuildRows(
            method.barrier, structure, structure.degrees, method.guard, regulator, capped=method.cap_gains
        )
        self.method, self.rows = method, self._backend.routine(build, model.n)
        # Blocks bound the memory. Compiled code wants them to fit the cache, and torch wants them large.
        self._block, self._memory = 128 if system.compiled else 1024, np.zeros(0)
        self._atomic, self._columns = system.compiled and not system.simulated, Rows.columns(model)
        self._mode, self._settings = GUARD if method.guard else PROJECT, cache(self._lay_out)
        self.filtering = self._settings(self._mode, many=False)
        if method.guard and (tracking := TerminalSets.of(system, structure).tracking) and tracking.reserve >= 1:
            warnings.warn(
                f"The inputs cannot resist disturbance={list(model.disturbance)}: holding the system against it "
                f"takes {tracking.reserve:.0%} of their range, so few states can be certified, or none. It bounds "
                "the error of one step, not of one second: check its size, or widen the action bounds.",
                stacklevel=6,
            )

    def is_current(self) -> bool:
        return self._system.backend() is self._backend and (self._tuner is None or self._tuner.is_current())

    def is_trainable(self) -> bool:
        return self._backend.is_trainable()

    def filter(self, states: Floats, actions: Floats, rounds: bool, projected: Floats | None = None) -> Floats:
        if projected is None:
            return self._run_batch(self._mode, states, actions, rounds)
        both = np.concatenate([actions, projected])
        report = self._run_batch(self._mode, states, both, rounds)
        actions[:] = both[: len(actions)]
        return report

    def project(self, states: Floats, actions: Floats) -> None:
        """The projection alone, in place."""
        self._run_batch(PROJECT, states, actions, rounds=False)

    def certifies(self, states: Floats) -> Any:
        idle = np.zeros((len(states), self._backend.model.m))
        return self._run_batch(CERTIFY, states, idle, rounds=False)[:, 0] % FEASIBLE != UNSAFE

    def constraints(self, states: Floats, differentiable: Tensor | None = None) -> Constraints:
        check_finite(states)
        table = (
            self.rows(states, own_parameters=True)
            if differentiable is None
            else self.rows.differentiable(differentiable)
        )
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
    def guarding(self) -> tuple[Guard, Routine]:
        """The guard's two formulas: its decisions, and the routine that follows its plans."""
        system, model = self._system, self._backend.model
        follow = FollowPlan.of(system, system.structure)
        self._tuner = follow.backup.tuner
        return Guard.of(model, follow), self._backend.routine(follow, follow.size(model), repeats=True)

    def _run_batch(self, mode: int, states: Floats, actions: Floats, rounds: bool) -> Floats:
        settings, report = self._settings(mode, many=len(states) >= LANES), np.empty((len(states), 2))
        if self.run(settings, states.ravel(), actions.ravel(), rounds, report) < 0:
            explain(states, actions)
        return report

    @locked
    def _lay_out(self, mode: int, many: bool) -> Settings:
        model, method, guarding = self._backend.model, self.method, [0] * 6
        variant: tuple[float, ...] = (0.0, 0.0)
        if mode != PROJECT:
            guard, plans = self.guarding
            decide, variant = compiled(guard, sum(guard.sizes)), guard.variants[0]
            guarding = [plans.handle(self._block if many else 1)[0], decide.address, plans.width, sum(guard.sizes)]
            guarding += [self._system.structure.branches, guard.recovery]
        size = memory_size(model.m, model.k, self._block, self.rows.width + sum(guarding[2:4]))
        self._memory = np.zeros(max(size, len(self._memory)))
        sizes = self._block, model.n, model.m, model.k, self.rows.width
        numbers = [mode, *sizes, *self.rows.handle(1), workspace_size(model.k, model.m), *guarding]
        numbers.append(self._backend.stride)
        return np.array(numbers), np.r_[tuning(method.solver), method.sidestep, variant, np.ravel(model.choices)]


def check_finite(states: Floats) -> None:
    if not np.isfinite(states).all():
        reject(~np.isfinite(states), 1, "The state is NaN or infinite", "Check the environment, or reset it.")


def explain(states: Floats, actions: Floats) -> NoReturn:
    """Raise for the values that a kernel has refused."""
    check_finite(states)
    reject(~np.isfinite(actions), 1, "The action is NaN or infinite", "Check the policy; it may have diverged.")
    raise ValueError("No action lies between low(state) and high(state). Make the System's low ≤ high everywhere.")
