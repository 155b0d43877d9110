"""One step of a safety filter, from a state and a nominal action to the action that is executed.

    1. pose      the CBF's rows A u ≤ b at the state, and the QP: the nearest action that meets them within the bounds
    2. solve     that QP, which gives the proposal (`solver`)
    3. start     the guard's first plan: hold the proposal for a step, then let the backup act
    4. roll out  the plan, until it reaches a terminal set or fails (`guard.plan`)
    5. decide    on the next plan, and go back to 4; or on the answer (`guard.search`)
    6. conclude  with the action and its status

The rows only shape the action. It is safe because a plan that begins with it has been proved safe, which is
model-predictive shielding (Bastani, 2019).

Each numbered step but the second is a torch formula of one `Sample`. `kernels.filter_step` calls their machine code
in this order, for one state or a batch, and `export.filter` builds the same order in ONNX.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._runtime.compiler import when
from .._runtime.records import Layout, Record
from ..guard.backup import nearest_choice
from ..guard.plan import FOR_EVER
from ..guard.search import ACCEPTED, CHANGED, LOST, Given, Guard, Search
from ..solver.dense_kernels import MULTIPLIERS, STATUS
from ..status import Status
from ..systems import Model
from .result import encode
from .rows import BuildRows
from .sidestep import sidestepped

STALL = 0.05  # share of the speed asked for, below which the system counts as held still


@dataclass(frozen=True)
class QP(Record):
    """In units of √weights·u, in which plain distance is the right one."""

    target: Tensor
    A: Tensor
    b: Tensor
    low: Tensor
    high: Tensor
    solution: Tensor
    report: Tensor  # the solver's: its status, and the rows' multipliers


@dataclass(frozen=True)
class Sample(Record):
    search: Search  # first, so that `decide` can write it back alone
    state: Tensor
    nominal: Tensor
    low: Tensor
    high: Tensor
    magnitudes: Tensor
    motion: Tensor
    qp: QP

    @staticmethod
    def layout(model: Model, branches: int) -> Layout["Sample"]:
        n, m, k = model.n, model.m, model.k
        qp = Layout.of(QP, (m,), A=(k, m), b=k, report=MULTIPLIERS + k)
        return Layout.of(
            Sample, (m,), search=Search.layout(m, branches), state=n, magnitudes=n, motion=(1 + m, 1 + m), qp=qp
        )


@dataclass(frozen=True)
class Answer(Record):
    code: Tensor  # see `result.encode`
    share: Tensor  # of the proposal in the action, which scales its gradient
    action: Tensor

    @staticmethod
    def layout(m: int) -> Layout["Answer"]:
        return Layout.of(Answer, action=m)


@dataclass(frozen=True)
class Pose:
    """Step 1, for a state and a nominal action end to end."""

    sample: Layout[Sample]
    build: BuildRows
    sidestep: float
    scales: tuple[float, ...]  # √weights

    def __call__(self, model: Model, row: Tensor) -> Tensor:
        (x, nominal), scales, blank = row.split([model.n, model.m]), torch.tensor(self.scales), self.sample.zeros()
        rows = self.build.rows(model, x)
        target = sidestepped(nominal, rows.A, rows.b, rows.low, rows.high, self.sidestep) if self.sidestep else nominal
        qp = blank.qp.changed(
            target=target * scales, A=rows.A / scales, b=rows.b, low=rows.low * scales, high=rows.high * scales
        )
        if model.choices:
            qp = self._chosen(model, qp.changed(target=nominal))
        known = {name: getattr(rows, name) for name in ("low", "high", "magnitudes", "motion")}
        return blank.changed(state=x, nominal=nominal, qp=qp, **known).pack()

    def _chosen(self, model: Model, qp: QP) -> QP:
        """In place of step 2: the nearest allowed action of those with the least worst violation.

        A guard tries every action, nearest first, so rows would only get in its way.
        """
        if self.build.guarded:
            return qp.changed(solution=nearest_choice(model.choices, qp.target))
        violations = (torch.tensor(model.choices) @ qp.A.T - qp.b) / qp.A.norm(dim=1).clamp(min=1e-100)
        worst = violations.amax(dim=1).relu()
        report = torch.where(torch.arange(len(qp.report)) == STATUS, Status.RELAXED * (worst.min() > 0), 0.0)
        return qp.changed(solution=nearest_choice(model.choices, qp.target, among=worst == worst.min()), report=report)


@dataclass(frozen=True)
class Step:
    """Steps 3, 5 and 6, which need nothing of the model.

    Attributes:
        owners: The margin to which each branch belongs.
    """

    sample: Layout[Sample]
    guard: Guard | None
    scales: tuple[float, ...]
    owners: tuple[int, ...]

    def start(self, row: Tensor) -> Tensor:
        """From a sample to a plan."""
        assert self.guard is not None
        return self.guard.first_plan(self._given(self.sample.unpack(row))).pack()

    def decide(self, row: Tensor) -> Tensor:
        """From a plan that has ended and its sample, to the next plan and the sample's search."""
        assert self.guard is not None
        ended, sample = self.guard.plan.unpack(row), self.sample.unpack(row[self.guard.plan.size :])
        search, plan = self.guard.decide(sample.search, ended, self._given(sample))
        return torch.cat([plan.pack(), search.pack()])

    def conclude(self, row: Tensor) -> Tensor:
        """From a sample to its `Answer`."""
        sample = self.sample.unpack(row)
        search, proposal, qp = sample.search, self._given(sample).proposal, sample.qp
        if self.guard is None:
            search = search.changed(stage=ACCEPTED)
        search = search.changed(action=proposal, share=1).where(search.stage == ACCEPTED, search)
        forces = qp.report[MULTIPLIERS:].abs() * (qp.A * qp.A).sum(dim=1).sqrt()
        binding = torch.where((forces == forces.max()) & (forces > 0), torch.arange(len(forces)), -1).max()
        return conclude(search, sample, proposal, qp.report[STATUS], binding, self.owners).pack()

    def _given(self, sample: Sample) -> Given:
        qp, scales = sample.qp, torch.tensor(self.scales)
        proposal = qp.solution
        if set(self.scales) != {1.0}:  # scaling back rounds, which must neither move an input nor leave the bounds
            proposal = torch.where(proposal == sample.nominal * scales, sample.nominal, proposal / scales)
            proposal = proposal.clamp(sample.low, sample.high)
        return Given(proposal, sample.state, qp.A * scales, qp.b, sample.low, sample.high, sample.magnitudes)


def conclude(
    search: Search, sample: Any, proposal: Tensor, solved: Tensor, binding: Tensor, owners: tuple[int, ...]
) -> Answer:
    """Merge the solver's status with the guard's, for one system or one agent of a swarm.

    Args:
        binding: The margin whose row pushes hardest, or −1.
    """
    solved = torch.maximum(solved, Status.CORRECTED * (proposal != sample.nominal).any())
    status = torch.where(
        search.stage == LOST, Status.UNSAFE, torch.where(search.stage == CHANGED, Status.BACKUP, solved)
    )

    def squared_speed(action: Tensor) -> Tensor:
        extended = torch.cat([torch.ones(1), action.clamp(sample.low, sample.high)])
        return extended.dot(sample.motion @ extended)

    stalled = squared_speed(search.action) < STALL**2 * squared_speed(sample.nominal)
    at_fault = ((torch.arange(len(owners)) + 1 == search.culprit) * (1 + torch.tensor(owners))).sum() - 1
    margin = torch.where((status >= Status.BACKUP) & (at_fault >= 0), at_fault, binding)
    stalled, numbered = when(status != Status.UNCHANGED, torch.stack([stalled.double(), margin.double() + 1]))
    code = encode(status, solved <= Status.CORRECTED, stalled, search.certificate == FOR_EVER, numbered - 1)
    return Answer(code, search.share, search.action)
