"""The machine code behind one filter, built for one version of its system."""

import warnings
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from torch import Tensor

from .._arrays import Floats, Ints, reject
from .._runtime.call_kernels import RoutineFailed
from .._runtime.compiler import LANES, compiled
from .._runtime.lock import locked
from .._runtime.pointer_kernels import flattened
from ..barriers import Barrier, CustomCBF
from ..guard.backup import Backup
from ..guard.plan import BackupRollout
from ..guard.search import ACCEPTED, Guard
from ..guard.terminal import TerminalSets
from ..guard.tuner import Tuner
from ..solver.exact import Solution
from ..solver.options import DYS, tuning
from ..status import Status
from ..systems import System
from .kernels import AnswerAt, SampleAt, Settings, filter_step, memory_size
from .result import STATUSES
from .rows import BuildRows, Rows
from .step import Answer, Pose, Sample, Step


class Mode(Enum):
    PROJECT = "the QP alone, as a layer"
    UNGUARDED = "the QP alone, as a filter, for which a swarm's is solved in bounded time"
    GUARD = "the QP, and then the guard"
    CERTIFY = "the backup alone"


@dataclass(frozen=True)
class Method:
    """A filter's settings."""

    barrier: Barrier
    guard: bool
    solver: DYS
    sidestep: float
    cap_gains: bool
    weights: tuple[float, ...] | None


class Constraints(NamedTuple):
    """The arguments of `project` for a batch, with the inputs of a swarm's agents end to end."""

    A: Any
    b: Any
    low: Any
    high: Any


class Outcome(NamedTuple):
    """Of a batch, with a row per agent.

    Attributes:
        codes: See `result.encode`.
        is_unsafe: Whether any status is `UNSAFE`.
        shares, samples, constraints, solution: If they were to be kept: those of `Answer`, the whole records,
            the QPs, and the solver's answers.
        heeded: Whether each agent's nominal action went into its QP, if not all did.
    """

    codes: Ints
    is_unsafe: bool
    shares: Any = None
    samples: Any = None
    constraints: Any = None
    solution: Any = None
    heeded: Any = None


class Program(Protocol):
    """States and actions are contiguous tables with a row per agent, whatever their batch shape was."""

    def is_current(self) -> bool:
        """Takes in changes to the model's tensors. False means that the program must be built anew."""

    def is_trainable(self) -> bool: ...

    def run(self, mode: Mode, states: Floats, actions: Floats, rounds: bool = False, keep: bool = False) -> Outcome:
        """Filters the actions in place. `rounds` says that they will become float32."""

    def constraints(self, states: Floats, differentiable: Tensor | None = None) -> Constraints:
        """Arrays; or, given the same states as a tensor, tensors with gradients to it and to the parameters."""


class SingleProgram:
    def __init__(self, system: System, method: Method) -> None:
        self.system, self.method, self._backend = system, method, system.backend()
        model, structure = self._backend.model, system.structure
        lqr = Backup.of(system, structure).lqr if method.guard and not model.choices else None
        if isinstance(method.barrier, CustomCBF):  # which expects the margins as they were written
            lqr = None
        self._rows = BuildRows(method.barrier, structure, structure.degrees, method.guard, lqr, capped=method.cap_gains)
        self._scales = tuple(np.sqrt(method.weights or np.ones(model.m)).tolist())
        self.sample, self._answer = (
            Sample.layout(model, len(structure.owners)),
            Answer.layout(model.m).offsets(AnswerAt),
        )
        self.pose = self._backend.routine(
            Pose(self.sample, self._rows, method.sidestep, self._scales), model.n + model.m
        )
        # Blocks bound the memory. Compiled code wants them to fit the cache, and torch wants them large.
        self._block, self._memory = 128 if system.compiled else 1024, np.zeros(0)
        self._atomic, self._tuning = system.compiled and not system.simulated, tuning(method.solver)
        self._tuner: Tuner | None = None
        self._settings = cache(self._lay_out)
        self.filtering = self._settings(Mode.GUARD if method.guard else Mode.UNGUARDED, many=False)
        if method.guard and (tracking := TerminalSets.of(system, structure).tracking) and tracking.reserve >= 1:
            warnings.warn(
                f"The inputs cannot resist disturbance={list(model.disturbance)}: holding the system against it "
                f"takes {tracking.reserve:.0%} of their range, so few states can be certified, or none. It bounds "
                "the error of one step, not of one second: check its size, or widen the action bounds.",
                stacklevel=6,
            )

    def is_current(self) -> bool:
        return self.system.backend() is self._backend and (self._tuner is None or self._tuner.is_current())

    def is_trainable(self) -> bool:
        return self._backend.is_trainable()

    def run(self, mode: Mode, states: Floats, actions: Floats, rounds: bool = False, keep: bool = False) -> Outcome:
        start = self._answer.size
        report = np.empty((len(states), start + keep * self.sample.size))
        worst = self.call(
            self._settings(mode, many=len(states) >= LANES), states.ravel(), actions.ravel(), rounds, report
        )
        if worst < 0:
            refuse(states, actions)
        codes, is_unsafe = report[:, self._answer.code].astype(np.int64), worst % STATUSES == Status.UNSAFE
        if not keep:
            return Outcome(codes, is_unsafe)
        samples, wanted = report[:, start:], ("qp_A", "qp_b", "low", "high", "qp_solution", "qp_report")
        A, b, low, high, *solution = (samples[:, self.sample.span(name)].copy() for name in wanted)
        A = A.reshape(*b.shape, low.shape[1])
        constraints = Constraints(A * self._scales if self.method.weights else A, b, low, high)
        return Outcome(codes, is_unsafe, report[:, self._answer.share], samples, constraints, Solution(*solution))

    def call(self, settings: Ints, states: Floats, actions: Floats, rounds: bool, report: Floats) -> int:
        """See `kernels.filter_step`."""
        # Compiled code holds the interpreter lock throughout; torch lets other threads in.
        memory = self._memory if self._atomic else self._memory.copy()
        try:
            return filter_step(settings, self._tuning, memory, states, actions, rounds, report)
        except RoutineFailed:
            raise self._backend.failure from None

    def constraints(self, states: Floats, differentiable: Tensor | None = None) -> Constraints:
        check_finite(states)
        routine = self._backend.routine(self._rows, self._backend.model.n)
        table = routine(states) if differentiable is None else routine.differentiable(differentiable)
        rows = Rows.layout(self._backend.model).unpack(table)
        return Constraints(rows.A, rows.b, rows.low, rows.high)

    @locked
    def step(self, mode: Mode) -> tuple[Step, BackupRollout | None]:
        """The formulas that need no model, and the one that rolls plans out."""
        system, structure = self.system, self.system.structure
        if mode in (Mode.PROJECT, Mode.UNGUARDED):
            return Step(self.sample, None, self._scales, structure.owners), None
        follow = BackupRollout.of(system, structure)
        guard = replace(Guard.of(self._backend.model, follow), backup_alone=mode is Mode.CERTIFY)
        self._tuner = follow.backup.tuner
        return Step(self.sample, guard, self._scales, structure.owners), follow

    @locked
    def _lay_out(self, mode: Mode, many: bool) -> Ints:
        model, (step, follow), sample = self._backend.model, self.step(mode), self.sample
        pose, parameters = self.pose.handle(1)
        settings = Settings(
            *(self._block, model.n, model.m, model.k, sample.offsets(SampleAt), self._answer, STATUSES),
            solves=mode is not Mode.CERTIFY and not model.choices,
            parameters=parameters,
            stride=self._backend.stride,
            pose=pose,
            conclude=compiled(Step.conclude, step, sample.size).address,
        )
        if step.guard and follow:
            plan = step.guard.plan.size
            settings = settings._replace(
                start=compiled(Step.start, step, sample.size).address,
                roll_out=follow.routine(self._backend).handle(self._block if many else 1)[0],
                decide=compiled(Step.decide, step, plan + sample.size).address,
                plan_size=plan,
                search_size=sample.span("search").stop,
                accepted=ACCEPTED,
            )
        self._memory = np.zeros(max(memory_size(settings), len(self._memory)))
        return flattened(settings)


def check_finite(states: Floats) -> None:
    if not np.isfinite(states).all():
        reject(~np.isfinite(states), 1, "The state is NaN or infinite", "Check the environment, or reset it.")


def refuse(states: Floats, actions: Floats) -> NoReturn:
    """Raise for the values that a kernel has refused."""
    check_finite(states)
    reject(~np.isfinite(actions), 1, "The action is NaN or infinite", "Check the policy; it may have diverged.")
    raise ValueError("No action lies between low(state) and high(state). Make the System's low ≤ high everywhere.")
