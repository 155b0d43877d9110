"""The routines behind one filter, built for one version of its system."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats, Ints
from .._jit import announce_unless_cached
from ..barriers import Barrier
from ..guard.backup import variants
from ..guard.margins import Margins, magnitudes
from ..guard.plan import FollowPlan
from ..solver.dense_kernels import TUNING, workspace_size
from ..solver.options import DYS, tuning
from ..systems import Model, System
from ..systems.kernels import RoutineFailed
from ..systems.model import Record
from ..systems.structure import Structure
from .kernels import CERTIFY, CHECK, GUARD, PROJECT, filter_step, memory_size


@dataclass(frozen=True)
class Rows(Record):
    """All that a filter step needs to know about a state. `kernels` reads these fields by position."""

    A: Tensor
    b: Tensor
    low: Tensor
    high: Tensor
    magnitudes: Tensor

    @staticmethod
    def shapes(model: Model) -> list[tuple[int, ...]]:
        return [(model.k, model.m), (model.k,), (model.m,), (model.m,), (model.n,)]


@dataclass(frozen=True)
class _BuildRows:
    barrier: Barrier
    structure: Structure
    guarded: bool

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        sizes = magnitudes(model, self.structure, x)
        h = model.h0(x)
        if self.guarded:
            # Rows that settle clear of the guard's room leave a system free to slide along a boundary.
            h = h - 2 * Margins.at(model, x, sizes).room
        A, b = self.barrier.rows(model, self.structure.degrees, x, h)
        # Where a margin has no derivative, as at a disc's centre, its row keeps only the margin's sign.
        defined = (A.abs().sum(dim=1) + b.abs()).isfinite()
        A, b = torch.where(defined[:, None], A, 0.0), torch.where(defined, b, torch.where(h >= 0, 1.0, -1.0))
        return Rows(A, b, model.low(x), model.high(x), sizes).pack()


class Program:
    def __init__(self, system: System, barrier: Barrier, guarded: bool, solver: DYS) -> None:
        announce_unless_cached(filter_step)
        self._system, self.backend = system, system.backend()
        self.rows = self.backend.routine(_BuildRows(barrier, system.structure, guarded), system.state_dim)
        # Blocks bound the memory. Compiled code wants them to fit the cache, and torch wants them large.
        self._block = 16 if system.compiled else 1024
        model = self.backend.model
        self._memory = np.zeros(memory_size(model.n, model.m, model.k, self._block))
        self._memory[:TUNING] = tuning(solver)
        edges = np.cumsum([0, *map(math.prod, Rows.shapes(model)[:4])]).tolist()
        self.columns = [slice(*pair) for pair in pairwise(edges)]  # of A, b, low and high
        self._variants, self._atomic = variants(model, system.structure), system.compiled
        self.filtering = self._settings(GUARD if guarded else PROJECT)

    @cached_property
    def projecting(self) -> Ints:
        return self._settings(PROJECT)

    @cached_property
    def checking(self) -> Ints:
        return self._settings(CHECK)

    @cached_property
    def certifying(self) -> Ints:
        return self._settings(CERTIFY)

    def run(self, settings: Ints, states: Floats, actions: Floats, rounds: bool, report: Floats) -> int:
        """See `kernels.filter_step`."""
        # Compiled code holds the interpreter lock throughout; torch lets other threads in.
        memory = self._memory if self._atomic else self._memory.copy()
        try:
            return filter_step(settings, self._variants, memory, states, actions, rounds, report)
        except RoutineFailed:
            raise self.backend.failure from None

    def unpack(self, rows: Tensor) -> Rows:
        return Rows.unpack(rows, Rows.shapes(self.backend.model))

    def _settings(self, mode: int) -> Ints:
        """The first argument of `kernels.filter_step`."""
        system, model = self._system, self.backend.model
        (rows, parameters), plans = self.rows.handle, 0
        if mode != PROJECT:
            follow = FollowPlan(system.structure, system.horizon_steps, accepts_drift=system.horizon is not None)
            plans, _ = self.backend.routine(follow, follow.size(model), repeats=True).handle
        sizes = (self._block, model.n, model.m, model.k)
        guarding = (system.horizon_steps, workspace_size(model.k, model.m))
        return np.array([mode, *sizes, rows, plans, parameters, *guarding])
