"""The routines behind a filter for many agents: the rows of neighbours, one joint QP, and the guard."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats, Ints, with_gradient_of
from .._lock import locked
from ..guard import swarm_kernels as guarding
from ..guard.backup import Backup
from ..guard.encounter import FollowEncounter
from ..guard.plan import FollowPlan
from ..solver import SparseRows, batch_kernels
from ..solver.options import tuning
from ..solver.problem import Problem
from ..status import Status
from ..systems import MultiAgentSystem
from ..systems.kernels import RoutineFailed
from . import swarm_kernels as kernels
from .program import Constraints, Method, explain
from .rows import AgentRows, BuildRows, PairRows, Rows

MAX_GROUP = 64
"""Inputs in a group of conflicting rows, past which the ascent's answer stands, as `UNCONVERGED`."""
BUFFER = 0.12  # share of the reach that the rows keep clear, with the guard on
MAX_PAIRS = 2**25
TRAIL_MEMORY = 2**26  # numbers; a plan that outlasts its share of them, and 256 steps, is not certified


class _Joint(NamedTuple):
    """The problems of a batch of swarms, padded to the same number of rows."""

    own: Floats
    values: Floats
    columns: Ints
    b: Floats
    margins: Ints
    bounds: Floats  # low, then high
    notes: Floats


class SwarmProgram:
    def __init__(self, system: MultiAgentSystem, method: Method) -> None:
        self._system, self._method, self._tuning = system, method, tuning(method.solver, bounded=True)
        self._backends, self._contact = system.backends(), system.contact()
        (own, pair), shared, position = self._backends, system.pair.structure, self._contact.position
        self._model, self._block = own.model, 32 if system.compiled else 4096
        self._backup = Backup.of(system.agent, system.structure)
        regulator = self._backup.regulator if method.guard else None
        buffer = BUFFER * self._contact.reach, position
        build = BuildRows(method.barrier, system.structure, system.agent.relative_degrees, method.guard, regulator)
        build = replace(build, buffer=buffer if method.guard else None)
        self._own = own.routine(AgentRows(build, self._backup, position, max(1, *shared.degrees)), own.model.n)
        self._pair = pair.routine(PairRows(replace(build, structure=shared, degrees=shared.degrees)), pair.model.n)
        # Room in the tables, which grows as it is found to be short.
        self._pairs, self._rows, self._steps = 8 * system.num_agents, 4 * system.num_agents, 32
        self._resize()
        if method.guard:
            _ = self._plans

    def is_current(self) -> bool:
        same = self._system.backends() == self._backends and self._system.contact() is self._contact
        return same and (self._backup.tuner is None or self._backup.tuner.is_current())

    def is_trainable(self) -> bool:
        return any(backend.is_trainable() for backend in self._backends)

    @locked
    def filter(self, states: Floats, actions: Floats, rounds: bool, projected: Floats | None = None) -> Floats:
        joint, nominal, guard = self._find_rows(states), actions.copy(), self._method.guard
        notes = joint.notes if guard else joint.notes[:0]
        kernels.steer(self._method.sidestep, *joint[1:4], joint.bounds, nominal, notes, actions)
        if projected is None or notes[:, guarding.UNSAFE].any():
            projected, solved = self._solve(joint, states, actions)
        else:  # with this status, `report_agents` looks for rows that are not met
            solved = np.full((len(joint.b), 1), float(Status.RELAXED))
        if guard:
            self._check(joint, states, projected, 1.0, actions)
        else:
            actions[:] = projected
        report = np.empty((len(actions), 2))
        kernels.report_agents(self._model.k, rounds, *joint[:4], solved, nominal, projected, notes, actions, report)
        return report

    @locked
    def certifies(self, states: Floats) -> Any:
        joint, idle = self._find_rows(states), np.zeros((len(states), self._model.m))
        self._check(joint, states, idle, 0.0, idle.copy())
        return joint.notes[:, guarding.UNSAFE] == 0

    @locked
    def constraints(self, states: Floats, differentiable: Tensor | None = None) -> Constraints:
        joint = self._find_rows(states)
        if differentiable is None:
            return Constraints(SparseRows(joint.values, joint.columns), joint.b, *joint.bounds)

        own, m, k = self._own.differentiable(differentiable), self._model.m, self._backends[1].model.k
        A, b, low, high = Rows.columns(self._model)
        agents = joint.columns[..., ::m] // m + self._system.num_agents * np.arange(len(joint.b))[:, None, None]
        paired, margins = agents[..., 0] != agents[..., 1], joint.margins[..., None]
        pairs = differentiable.index_select(0, torch.from_numpy(agents[paired].ravel()))
        results = self._pair.differentiable(pairs.view(-1, 2 * self._model.n)) if len(pairs) else pairs
        # Each row's values and offset are picked from one pool, whose first entry is a zero.
        pool, entries = torch.cat([own.new_zeros(1), own.flatten(), results.flatten()]), np.arange(2 * m)
        places = np.concatenate([A.start + m * margins + entries, b.start + margins], axis=2)
        places = (1 + agents[..., :1] * own.shape[1] + places) * (margins != kernels.PADDING)
        places[..., m:-1] = 0
        starts = 1 + own.numel() + self._pair.width * np.arange(len(results))[:, None]
        places[paired] = starts + np.hstack([2 * m * margins[paired] + entries, 2 * m * k + margins[paired]])
        values = torch.from_numpy(np.concatenate([joint.values, joint.b[..., None]], axis=2))
        table = with_gradient_of(values, pool.index_select(0, torch.from_numpy(places.ravel())).view_as(values))
        bounds = (own[:, columns].reshape(joint.bounds.shape[1:]) for columns in (low, high))
        return Constraints(SparseRows(table[..., :-1], joint.columns), table[..., -1], *bounds)

    def _find_rows(self, states: Floats) -> _Joint:
        agents, m, contact = self._system.num_agents, self._model.m, self._contact
        batch = len(states) // agents
        own, bounds = np.empty((len(states), self._own.width)), np.empty((2, batch, agents * m))
        while True:
            shape = batch, self._rows
            tables = np.empty((*shape, 2 * m)), np.empty((*shape, 2 * m), int), np.empty(shape), np.empty(shape, int)
            notes = np.zeros((len(states), guarding.NOTES + m))
            numbers, size = self._finding
            arguments = (contact.reach, contact.stretch, np.empty(size), states, own, notes, bounds, *tables)
            outcome, count = self._run(kernels.find_rows, numbers, *arguments)
            if outcome == kernels.DONE:
                trimmed: Any = [np.ascontiguousarray(table[:, :count]) for table in tables]
                return _Joint._make([own, *trimmed, bounds, notes])
            if outcome == kernels.REFUSED:
                explain(states, np.zeros(1))
            if outcome == kernels.BEYOND_REACH:
                i, j = divmod(count, agents)
                raise ValueError(
                    f"The margin between agents {i} and {j} is negative although they are more than "
                    f"reach={contact.reach:.3g} apart. Pass a larger reach= to the MultiAgentSystem."
                )
            if outcome == kernels.MORE_ROWS:
                self._rows = count + count // 2 + 1
            else:
                self._make_room_for(count)

    def _solve(self, joint: _Joint, states: Floats, actions: Floats) -> tuple[Floats, Floats]:
        (_, batch, inputs), (_, k, width) = joint.bounds.shape, joint.values.shape
        proposals, solved = np.empty((batch, inputs)), np.zeros((batch, batch_kernels.MULTIPLIERS + k))
        limit = min(inputs, MAX_GROUP)
        values, columns = joint.values.reshape(batch, k * width), joint.columns.reshape(batch, k * width)
        problem = Problem(actions.reshape(batch, inputs), values, columns, joint.b, joint.bounds[0], joint.bounds[1])
        memory = np.empty(batch_kernels.memory_size(k, width, inputs, limit))
        outcome = batch_kernels.forward(*problem, self._tuning, limit, memory, proposals, solved)
        if outcome == batch_kernels.REFUSED:
            explain(states, actions)
        return proposals.reshape(actions.shape), solved

    def _check(self, joint: _Joint, states: Floats, proposals: Floats, share: float, actions: Floats) -> None:
        while True:
            numbers, size = self._checking
            arguments = (np.empty(size), states, proposals, joint.own, share, joint.notes, actions)
            outcome = self._run(guarding.check_swarms, numbers, *self._plans[1:], *arguments)
            if outcome == guarding.DONE:
                return
            if outcome == guarding.MORE_PAIRS:
                self._make_room_for(self._pairs)
            else:
                self._steps *= 2
                self._resize()

    @cached_property
    def _plans(self) -> tuple[list[int], Ints, Floats]:
        """The handles and widths of the guard's routines, the position's entries, and the guard's tuning."""
        (own, pair), agent, contact = self._backends, self._system.agent, self._contact
        follow = FollowPlan.of(agent, self._system.structure, contact.position)
        meet = FollowEncounter.of(self._system.pair)
        plans = own.routine(follow, follow.size(own.model), repeats=True)
        encounters = pair.routine(meet, meet.size(pair.model), repeats=True)
        reals = np.array([contact.reach, *self._backup.common_variant(own.model)])
        return (
            [*plans.handle(self._block), *encounters.handle(self._block), plans.width, encounters.width],
            np.array(contact.position, int),
            reals,
        )

    @cached_property
    def _checking(self) -> tuple[Ints, int]:
        agents, model = self._system.num_agents, self._model
        most_steps = max(TRAIL_MEMORY // (agents * (4 + model.m + model.n)), 256)
        room = min(self._steps, most_steps), most_steps, self._pairs
        sizes = agents, model.n, model.m, model.k, self._system.structure.branches, self._block
        settings = guarding.Settings._make([*sizes, *self._plans[0], self._system.agent.horizon_steps, *room])
        return np.array(settings), guarding.memory_size(settings)

    def _make_room_for(self, pairs: int) -> None:
        if pairs >= MAX_PAIRS:
            raise ValueError(
                f"Over {MAX_PAIRS:,} pairs of agents are within braking range of each other, which is the limit. "
                "Use fewer agents, spread them out, or give them a speed limit."
            )
        self._pairs = min(2 * pairs + 1, MAX_PAIRS)
        self._resize()

    def _resize(self) -> None:
        agents, model, pair_k = self._system.num_agents, self._model, self._backends[1].model.k
        sizes = [agents, model.n, model.m, model.k, pair_k, self._block]
        numbers = np.array([*sizes, *self._own.handle(agents), *self._pair.handle(agents), self._pairs])
        self._finding = numbers, kernels.memory_size(agents, model.n, model.m, pair_k, self._block, int(numbers[-1]))
        vars(self).pop("_checking", None)

    def _run(self, kernel: Any, *arguments: Any) -> Any:
        try:
            return kernel(*arguments)
        except RoutineFailed:
            own, pair = self._backends
            raise vars(own).pop("failure", pair.failure) from None
