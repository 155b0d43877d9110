"""The guard's decisions for one agent of a swarm.

An agent's plans are those of `search`: a blend of its proposal with its backup's action, held for a step, and then the
backup. They start, run and pass as they do there. Only the order differs. One system bisects upwards for the largest
share that passes, whereas an agent only ever steps down, when its plan fails or meets another's. Once every agent is at
its backup, they replay the tails of the plans that were accepted a step ago, so stepping down ends with no conflict.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._runtime.records import Layout, Record
from ..systems import Model
from .backup import Variant
from .clearance import UNLESS_CROSSED
from .plan import Plan
from .search import BLEND, LIMIT_HARM, MEASURE, NEW, Search, least_clearance_after

LEAST_SHARE = 0.25
RETREAT = -0.25  # in place of a share: a blend with the way out, without which agents in contact could freeze


@dataclass(frozen=True)
class Bid(Search):
    """It has a plan while its certificate is not zero."""

    resume: Tensor  # the share to go on from, once the backup's clearance has been measured


@dataclass(frozen=True)
class Agent(Record):
    search: Bid  # first, so that a decision can be written back alone
    state: Tensor
    A: Tensor
    b: Tensor
    low: Tensor
    high: Tensor
    magnitudes: Tensor
    motion: Tensor
    leeway: Tensor
    ball: Tensor  # outside which no pair's row can bind; its radius is in units of `Contact.stretch`, less the reach
    nominal: Tensor
    proposal: Tensor
    solved: Tensor  # the solver's status, for the rows that it has a part in
    binding: Tensor
    way_out: Tensor  # the action that leads away from margins that are close, if `can_retreat`
    can_retreat: Tensor
    doomed: Tensor  # whether it is past a margin, or its backup meets another's
    rival: Tensor  # the last agent whose plan met its own, counting from 1

    @staticmethod
    def layout(model: Model, branches: int) -> Layout["Agent"]:
        n, m, k = model.n, model.m, model.k
        actions = dict.fromkeys(("low", "high", "nominal", "proposal", "way_out"), m)
        sizes = {"state": n, "magnitudes": n, "b": k, "leeway": k, "ball": 4}
        search = Layout.of(Bid, action=m, fallback=m, least_clearance=branches)
        return Layout.of(Agent, search=search, A=(k, m), motion=(1 + m, 1 + m), **actions, **sizes)


@dataclass(frozen=True)
class AgentGuard:
    """Its methods are formulas."""

    agent: Layout[Agent]
    plan: Layout[Plan]
    variant: Variant

    def start(self, row: Tensor) -> Tensor:
        """From an agent to its plan."""
        agent = self.agent.unpack(row)
        bid, aim = agent.search, torch.where(agent.search.share == RETREAT, agent.way_out, agent.proposal)
        least_clearance = torch.where(bid.share == 0, 0.0, torch.where(bid.stage == NEW, 1.0, bid.least_clearance))
        least_clearance = torch.where((agent.leeway < 0).any(), UNLESS_CROSSED, least_clearance)
        return Plan.start(
            self.plan,
            self.variant,
            action=bid.blend(aim, bid.share.abs()),
            state=agent.state,
            magnitudes=agent.magnitudes,
            least_clearance=torch.where(bid.stage == LIMIT_HARM, -math.inf, least_clearance),
            cushion=torch.where(bid.share == 0, -math.inf, 1.0),
            pauses=1,
        ).pack()

    def decide(self, row: Tensor) -> Tensor:
        """From a plan that has ended and its agent, to the agent's bid. It keeps one that respects its own margins."""
        plan, agent = self.plan.unpack(row), self.agent.unpack(row[self.plan.size :])
        bid = agent.search
        least_clearance = least_clearance_after(plan)
        measured = bid.changed(stage=BLEND, share=bid.resume, least_clearance=least_clearance)
        measured = measured.where((least_clearance < 1).any(), _stepped_down(measured, agent))
        passed = measured.where(bid.stage == MEASURE, bid.changed(certificate=plan.verdict, action=plan.first_action))

        measuring = bid.changed(stage=MEASURE, share=0, resume=bid.share)
        failed = bid.changed(stage=LIMIT_HARM).where(
            bid.share == 0, measuring.where(bid.stage == NEW, _stepped_down(bid, agent))
        )
        failed = failed.changed(culprit=torch.where(bid.culprit > 0, bid.culprit, plan.culprit))
        return passed.where((plan.verdict > 0) | (bid.stage == LIMIT_HARM), failed).pack()

    def give_way(self, row: Tensor) -> Tensor:
        """From an agent whose plan meets another's, to its bid."""
        agent = self.agent.unpack(row)
        return _stepped_down(agent.search, agent).pack()


def _stepped_down(bid: Bid, agent: Agent) -> Bid:
    last = torch.where((bid.share > 0) & (agent.can_retreat > 0), RETREAT, 0.0)
    return bid.changed(share=torch.where(bid.share > LEAST_SHARE, bid.share / 2, last), certificate=0)
