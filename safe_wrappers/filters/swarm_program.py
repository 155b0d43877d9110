"""The machine code behind a filter for many agents: the rows of neighbours, one joint QP, and the guard."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats, Ints, with_gradient_of
from .._runtime.call_kernels import RoutineFailed
from .._runtime.compiler import compiled
from .._runtime.lock import locked
from .._runtime.pointer_kernels import flattened
from ..guard import swarm_kernels as guarding
from ..guard.backup import Backup
from ..guard.pair_check import CheckPair, PairCheck
from ..guard.plan import BackupRollout
from ..guard.swarm import Agent, AgentGuard
from ..solver import SparseRows, batch_kernels, project
from ..solver.dense_kernels import MULTIPLIERS
from ..solver.exact import Solution
from ..solver.options import tuning
from ..solver.problem import Problem
from ..status import Status
from ..systems import MultiAgentSystem
from . import swarm_kernels as kernels
from .kernels import AnswerAt
from .program import Constraints, Method, Mode, Outcome, refuse
from .result import STATUSES
from .rows import BuildRows
from .sidestep import push_of_row
from .step import Answer
from .swarm_step import Conclude, Pair, PoseAgent, PosePair

MAX_GROUP = 64
"""Inputs in a group of conflicting rows, past which the ascent's answer stands, as `UNCONVERGED`."""
BUFFER = 0.12  # share of the reach that the rows keep clear, with the guard on
MAX_PAIRS = 2**25
TRAJECTORY_MEMORY = 2**26  # numbers; a plan that outlasts its share of them, and 256 steps, is not certified


class _Joint(NamedTuple):
    """The agents of a batch of swarms, and their QPs, padded to the same number of rows."""

    agents: Floats
    values: Floats
    columns: Ints
    b: Floats
    margins: Ints
    bounds: Floats  # low, then high

    @property
    def constraints(self) -> Constraints:
        return Constraints(SparseRows(self.values, self.columns), self.b, *self.bounds)


class SwarmProgram:
    def __init__(self, system: MultiAgentSystem, method: Method) -> None:
        self.system, self._method, self._tuning = system, method, tuning(method.solver, bounded=True)
        self._backends, self._contact = system.backends(), system.contact()
        (own, pair), shared, position = self._backends, system.pair.structure, self._contact.position
        self._model, self._block = own.model, 32 if system.compiled else 4096
        self._backup, self._position = Backup.of(system.agent, system.structure), np.array(position, int)
        lqr = self._backup.lqr if method.guard else None
        build = BuildRows(method.barrier, system.structure, system.agent.relative_degrees, method.guard, lqr)
        build = replace(build, buffer=(BUFFER * self._contact.reach, position) if method.guard else None)
        self.agent, self._pair = Agent.layout(own.model, len(system.structure.owners)), Pair.layout(pair.model)
        self._answer = Answer.layout(own.model.m).offsets(AnswerAt)
        self._pose = own.routine(
            PoseAgent(self.agent, build, self._backup, position, max(1, *shared.degrees)), own.model.n
        )
        self._pose_pair = pair.routine(PosePair(replace(build, structure=shared, degrees=shared.degrees)), pair.model.n)
        # Room in the tables, which grows as it is found to be short.
        self._pairs, self._rows, self._steps = 8 * system.num_agents, 4 * system.num_agents, 32
        self._finding, self._checking = cache(self._lay_out_rows), cache(self._lay_out_guard)
        self._finding(method.guard, self._pairs)
        if method.guard:
            self._checking(self._pairs, self._steps)

    def is_current(self) -> bool:
        same = self.system.backends() == self._backends and self.system.contact() is self._contact
        return same and (self._backup.tuner is None or self._backup.tuner.is_current())

    def is_trainable(self) -> bool:
        return any(backend.is_trainable() for backend in self._backends)

    @locked
    def run(self, mode: Mode, states: Floats, actions: Floats, rounds: bool = False, keep: bool = False) -> Outcome:
        guarded = mode in (Mode.GUARD, Mode.CERTIFY)
        joint, settings = self._find_rows(states, guarded), self._finding(guarded, self._pairs)[0]
        kernels.steer(settings, self._method.sidestep, np.empty(8 * self._model.m + 1), *joint[:4], actions)
        heeded = joint.agents[:, self.agent.span("doomed")] == 0 if keep and guarded else None
        solution = self._solve(mode, joint, states, actions)
        if guarded:
            self._check(joint, solution.actions, share=float(mode is Mode.GUARD))
        answers = np.empty((len(actions), self._answer.size))
        kernels.answer_agents(settings, rounds, *joint[:5], solution.reports, solution.actions, actions, answers)
        codes = answers[:, self._answer.code].astype(np.int64)
        is_unsafe = guarded and bool(np.count_nonzero(codes & (STATUSES - 1) == int(Status.UNSAFE)))
        if not keep:
            return Outcome(codes, is_unsafe)
        return Outcome(
            codes, is_unsafe, answers[:, self._answer.share], joint.agents, joint.constraints, solution, heeded
        )

    @locked
    def constraints(self, states: Floats, differentiable: Tensor | None = None) -> Constraints:
        joint = self._find_rows(states, guarded=False)
        if differentiable is None:
            return joint.constraints

        own, m = self._pose.differentiable(differentiable), self._model.m
        agents = joint.columns[..., ::m] // m + self.system.num_agents * np.arange(len(joint.b))[:, None, None]
        paired, margins = agents[..., 0] != agents[..., 1], joint.margins[..., None]
        pairs = differentiable.index_select(0, torch.from_numpy(agents[paired].ravel()))
        results = self._pose_pair.differentiable(pairs.view(-1, 2 * self._model.n)) if len(pairs) else pairs
        # Each row's values and offset are picked from one pool, whose first entry is a zero.
        pool, entries = torch.cat([own.new_zeros(1), own.flatten(), results.flatten()]), np.arange(2 * m)
        A, b, pair_A, pair_b = (layout.span(name).start for layout in (self.agent, self._pair) for name in "Ab")
        places = np.concatenate([A + m * margins + entries, b + margins], axis=2)
        places = (1 + agents[..., :1] * own.shape[1] + places) * (margins != kernels.PADDING)
        places[..., m:-1] = 0
        starts = 1 + own.numel() + self._pair.size * np.arange(len(results))[:, None]
        places[paired] = starts + np.hstack([pair_A + 2 * m * margins[paired] + entries, pair_b + margins[paired]])
        values = torch.from_numpy(np.concatenate([joint.values, joint.b[..., None]], axis=2))
        table = with_gradient_of(values, pool.index_select(0, torch.from_numpy(places.ravel())).view_as(values))
        bounds = (own[:, self.agent.span(name)].reshape(joint.bounds.shape[1:]) for name in ("low", "high"))
        return Constraints(SparseRows(table[..., :-1], joint.columns), table[..., -1], *bounds)

    @locked
    def guard(self) -> tuple[AgentGuard, BackupRollout]:
        follow = BackupRollout.of(self.system.agent, self.system.structure, self._contact.position)
        return AgentGuard(self.agent, follow.layout(self._model), self._backup.common_variant(self._model)), follow

    def _find_rows(self, states: Floats, guarded: bool) -> _Joint:
        count, m, contact = self.system.num_agents, self._model.m, self._contact
        batch = len(states) // count
        agents, bounds = np.empty((len(states), self.agent.size)), np.empty((2, batch, count * m))
        while True:
            shape, (numbers, size) = (batch, self._rows), self._finding(guarded, self._pairs)
            tables = np.empty((*shape, 2 * m)), np.empty((*shape, 2 * m), int), np.empty(shape), np.empty(shape, int)
            arguments = (contact.reach, contact.stretch, np.empty(size), states, agents, bounds, *tables)
            outcome, found = self._call(kernels.find_rows, numbers, *arguments)
            if outcome == kernels.DONE:
                return _Joint._make([agents, *(np.ascontiguousarray(table[:, :found]) for table in tables), bounds])
            if outcome == kernels.REFUSED:
                refuse(states, np.zeros(1))
            if outcome == kernels.BEYOND_REACH:
                i, j = divmod(found, count)
                raise ValueError(
                    f"The margin between agents {i} and {j} is negative although they are more than "
                    f"reach={contact.reach:.3g} apart. Pass a larger reach= to the MultiAgentSystem."
                )
            if outcome == kernels.MORE_ROWS:
                self._rows = found + found // 2 + 1
            else:
                self._make_room_for(found)

    def _solve(self, mode: Mode, joint: _Joint, states: Floats, targets: Floats) -> Solution:
        (_, batch, inputs), (_, k, width) = joint.bounds.shape, joint.values.shape
        solution = Solution(np.zeros((batch, inputs)), np.zeros((batch, MULTIPLIERS + k)))
        if mode is Mode.CERTIFY:
            return solution
        if mode is Mode.PROJECT or not self._method.solver.exact_finish:
            if not np.isfinite(targets).all():
                refuse(states, targets)
            A, b, low, high = joint.constraints
            return project(
                targets.reshape(batch, inputs), A, b, low=low, high=high, solver=self._method.solver
            ).solution
        limit = min(inputs, MAX_GROUP)
        values, columns = joint.values.reshape(batch, k * width), joint.columns.reshape(batch, k * width)
        problem = Problem(targets.reshape(batch, inputs), values, columns, joint.b, joint.bounds[0], joint.bounds[1])
        memory = np.empty(batch_kernels.memory_size(k, width, inputs, limit))
        if batch_kernels.forward(*problem, self._tuning, limit, memory, *solution) == batch_kernels.REFUSED:
            refuse(states, targets)
        return solution

    def _check(self, joint: _Joint, proposals: Floats, share: float) -> None:
        while True:
            numbers, size = self._checking(self._pairs, self._steps)
            arguments = (self._position, self._contact.reach, np.empty(size), proposals, share, joint.agents)
            if (outcome := self._call(guarding.check_swarms, numbers, *arguments)) == guarding.DONE:
                return
            if outcome == guarding.MORE_PAIRS:
                self._make_room_for(self._pairs)
            else:
                self._steps *= 2

    def _lay_out_rows(self, guarded: bool, pairs: int) -> tuple[Ints, int]:
        system, model, conclude = self.system, self._model, Conclude(self.agent, self.system.structure.owners)
        own, pair = self._pose.handle(system.num_agents), self._pose_pair.handle(system.num_agents)
        settings = kernels.Settings(
            agents=system.num_agents,
            n=model.n,
            m=model.m,
            k=model.k,
            pair_k=self._backends[1].model.k,
            first_pair_margin=0 if system.agent.h0 is None else model.k,
            block=self._block,
            agent=self.agent.offsets(kernels.AgentAt),
            pair=self._pair.offsets(kernels.PairAt),
            answer=self._answer,
            guarded=guarded,
            pose=own[0],
            own_parameters=own[1],
            pose_pair=pair[0],
            pair_parameters=pair[1],
            push=compiled(push_of_row, model.m, 8 * model.m + 1).address,
            conclude=compiled(Conclude.__call__, conclude, self.agent.size).address,
            pairs=pairs,
        )
        return flattened(settings), kernels.memory_size(settings)

    def _lay_out_guard(self, pairs: int, steps: int) -> tuple[Ints, int]:
        (own, pair), (guard, follow), model, count = self._backends, self.guard(), self._model, self.system.num_agents
        pair_check, most_steps = (
            PairCheck.layout(pair.model),
            max(TRAJECTORY_MEMORY // (count * (4 + model.m + model.n)), 256),
        )
        settings = guarding.Settings(
            *(count, model.n, model.m, self._block),
            *(
                self.agent.offsets(guarding.AgentAt),
                guard.plan.offsets(guarding.PlanAt),
                pair_check.offsets(guarding.PairCheckAt),
            ),
            compiled(AgentGuard.start, guard, self.agent.size).address,
            compiled(AgentGuard.decide, guard, guard.plan.size + self.agent.size).address,
            compiled(AgentGuard.give_way, guard, self.agent.size).address,
            *follow.routine(own).handle(self._block),
            *pair.routine(CheckPair.of(self.system.pair), pair_check.size, repeats=True).handle(self._block),
            horizon=self.system.agent.horizon_steps,
            steps=min(steps, most_steps),
            most_steps=most_steps,
            pairs=pairs,
        )
        return flattened(settings), guarding.memory_size(settings)

    def _make_room_for(self, pairs: int) -> None:
        if pairs >= MAX_PAIRS:
            raise ValueError(
                f"Over {MAX_PAIRS:,} pairs of agents are within braking range of each other, which is the limit. "
                "Use fewer agents, spread them out, or give them a speed limit."
            )
        self._pairs = min(2 * pairs + 1, MAX_PAIRS)

    def _call(self, kernel: Any, *arguments: Any) -> Any:
        try:
            return kernel(*arguments)
        except RoutineFailed:
            own, pair = self._backends
            raise vars(own).pop("failure", pair.failure) from None
