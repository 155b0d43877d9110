"""The formulas of `step` for a swarm, whose QP is joint and whose guard also checks pairs.

Each agent has a record of its own. Rows come from each agent and from each pair of neighbours, and the statuses are
merged as for one system. `swarm_kernels` is the driver.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._runtime.records import Layout, Record
from ..guard.backup import Backup
from ..guard.search import ACCEPTED, CHANGED, LIMIT_HARM, LOST
from ..guard.swarm import Agent
from ..systems import Model
from ..systems.model import finite_or, full_action
from .rows import BuildRows
from .step import conclude

UNBOUNDED_ACTION = 10.0  # stands in for a missing bound where only a scale is needed


@dataclass(frozen=True)
class Pair(Record):
    A: Tensor
    b: Tensor
    leeway: Tensor

    @staticmethod
    def layout(model: Model) -> Layout["Pair"]:
        return Layout.of(Pair, (model.k,), A=(model.k, model.m))


@dataclass(frozen=True)
class PosePair:
    """Gives a `Pair`, for two agents' states end to end."""

    build: BuildRows

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        rows = self.build.rows(model, x)
        return Pair(rows.A, rows.b, self.build.leeway(model, x)).pack()


@dataclass(frozen=True)
class Conclude:
    """From an agent to its `step.Answer`."""

    agent: Layout[Agent]
    owners: tuple[int, ...]

    def __call__(self, row: Tensor) -> Tensor:
        agent = self.agent.unpack(row)
        search = agent.search
        search = search.changed(action=agent.proposal).where(search.certificate == 0, search)  # with no guard
        lost = (agent.doomed > 0) | (search.stage == LIMIT_HARM)
        share = torch.where(lost, 0.0, search.share.relu())
        search = search.changed(stage=torch.where(lost, LOST, torch.where(share < 1, CHANGED, ACCEPTED)), share=share)
        return conclude(search, agent, agent.proposal, agent.solved, agent.binding, self.owners).pack()


@dataclass(frozen=True)
class PoseAgent:
    """Gives an `Agent`, for its state.

    Attributes:
        degree: The highest relative degree among the pair's margins.
    """

    agent: Layout[Agent]
    build: BuildRows
    backup: Backup
    position: tuple[int, ...]
    degree: int

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        brake = finite_or(self.backup.usual(model, x), 0.0).clamp(model.low(x), model.high(x))
        place = torch.cat([x[list(self.position)], torch.zeros(3 - len(self.position))])
        radius = self._range(model, x) if self.position else torch.tensor(0.0)
        blank, leeway = self.agent.zeros(), self.build.leeway(model, x)
        known = {"state": x, "leeway": leeway, "ball": torch.cat([place, radius[None]]), "binding": -1}
        return blank.changed(
            search=blank.search.changed(fallback=brake, share=1), **known, **vars(self.build.rows(model, x))
        ).pack()

    def _range(self, model: Model, x: Tensor) -> Tensor:
        """With d equal gains, a row weighs the j-th rate of the gap by (d choose j)·(T/d)ʲ; unequal ones, by less."""
        full = full_action(model, x, UNBOUNDED_ACTION)
        lqr, position = self.build.lqr, list(self.position)
        degree = self.build.barrier.links(1 if lqr else self.degree)

        def rate(state: Tensor) -> Tensor:
            return (state + lqr.overshoot(state) if lqr else state)[position]

        time, radius = self.build.barrier.lookahead(degree) / degree, (rate(x) - x[position]).norm()
        for order in range(1, degree + 1):
            drift, gains = model.lie_derivatives(rate, x)
            largest = drift.abs() + gains.abs() @ full
            radius = radius + math.comb(degree, order) * time**order * (largest @ largest).sqrt()
            rate = model.lie_f(rate)  # type: ignore[assignment]
            if order == degree and self.build.buffer:  # at most what `BuildRows` keeps clear
                pushes = gains.abs() @ full * model.dt**degree
                radius = radius + self.build.buffer[0] / 2 + (pushes @ pushes).sqrt() / 2
        return finite_or(radius, 0.0)
