"""The guard's decisions for one state: which plan to try next, and what to make of each verdict.

A search passes through stages, each of which tries a few plans and then names another stage or an outcome.
`Guard.decide` takes one verdict and starts the next plan, so nothing is needed round it but a loop. Whatever the
stages try, the answer is the first action of a plan that has passed, or else the search is `LOST`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._runtime.records import Layout, Record
from ..systems.model import Model, finite_or
from .backup import RESERVE, Variant, nearest_choice
from .clearance import UNLESS_CROSSED
from .plan import BackupRollout, Plan

NEW, PROPOSE, MEASURE, WIN_BACK, RECOVER, BLEND, RETREAT, PROPOSE_AT_ALL, LIMIT_HARM = range(9)
ACCEPTED, CHANGED, LOST = range(9, 12)
"""The stages of a search, and the outcomes that take their place in the end."""
NEGLIGIBLE_CLEARANCE = 1e-3
EXTRAS = (1.0, 1 / 32, *(0.5**count for count in range(1, 8)))
"""What each try adds to the proposal's share: all of it, a probe, and seven bisections."""
RETREATS = (
    *((hold, 1, 1, 1) for hold in (1, 2, 4, 8)),
    *((hold, *move, 1) for hold in (1, 2, 4) for move in ((0, 1), (1, 0.4), (0.5, 1), (0, 0.5), (1, 0.15))),
    *((hold, 1, 1, 1) for hold in (16, 32)),
    *((1, 1, 1, 3 ** (sixths / 6)) for sixths in (3, 1, 5, 2, 4, -2)),
)
"""For each round of winning ground back: the steps for which a move is held; how much of the best action so far it
starts from; how far it goes; and a factor on the backup's lookahead, which fills the gaps between its variants."""
USUAL_RETREATS = 5  # rounds, after which any certified plan will do
TIE = 1e-6  # so that rounding does not choose between plans that are alike
HELD_STILL = 0.05  # share of the proposal

Table = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Search(Record):
    """Zeros make one that is new."""

    stage: Tensor
    tries: Tensor  # plans that have ended in this stage
    share: Tensor  # of the proposal in a blend that is certified
    certificate: Tensor  # the verdict on the plan that the answer begins
    variant: Tensor  # of the backup, once one has shown the state to be recoverable
    survival: Tensor  # with `margin`, the rank of the best plan in this stage
    margin: Tensor
    culprit: Tensor  # of the first plan that failed
    action: Tensor  # the one being tried, and in the end the answer
    fallback: Tensor
    least_clearance: Tensor  # the clearance that plans must keep, once it has been measured

    @staticmethod
    def layout(m: int, branches: int) -> Layout["Search"]:
        return Layout.of(Search, action=m, fallback=m, least_clearance=branches)

    def blend(self, aim: Tensor, share: Tensor) -> Tensor:
        return torch.where(share == 1, aim, self.fallback + share * (aim - self.fallback))

    def go_to(self, stage: int, **changes: Tensor | float) -> "Search":
        return self.changed(**{"stage": stage, "tries": 0, "survival": -math.inf, "margin": -math.inf} | changes)

    def try_again(self, most: int, then: "Search") -> "Search":
        return self.changed(tries=self.tries + 1).where(self.tries + 1 < most, then)


@dataclass(frozen=True)
class Given:
    proposal: Tensor
    state: Tensor
    A: Tensor
    b: Tensor
    low: Tensor
    high: Tensor
    magnitudes: Tensor


@dataclass(frozen=True)
class Guard:
    """Depends on nothing of the model but these facts, so it is compiled even where the model cannot be.

    Attributes:
        choices: The allowed actions, if they are discrete.
        retreats: Whether a system that is held still should try what its rows ask of the backup's action.
        backup_alone: Whether it only asks if the state is recoverable.
    """

    m: int
    plan: Layout[Plan]
    variants: tuple[Variant, ...]
    choices: Table
    horizon: int
    disturbed: bool
    retreats: bool
    backup_alone: bool = False

    @staticmethod
    def of(model: Model, follow: BackupRollout) -> "Guard":
        backup, disturbed = follow.backup, bool(follow.terminal.tracking)
        retreats = (disturbed or bool(backup.lqr)) and not model.choices
        return Guard(
            model.m, follow.layout(model), backup.variants(model), model.choices, follow.horizon, disturbed, retreats
        )

    def first_plan(self, given: Given) -> Plan:
        number, stage = next(iter(self._stages(given).items()))
        search = Search.layout(self.m, len(self.plan.zeros().least_clearance)).zeros()
        return stage.start(search.changed(stage=number, action=given.proposal))

    def decide(self, before: Search, ended: Plan, given: Given) -> tuple[Search, Plan]:
        """The search after a plan has ended, and the next plan, if the search goes on."""
        stages, passed = self._stages(given), ended.verdict > 0
        (first, first_stage), *others = stages.items()
        before = now = before.changed(stage=first, action=given.proposal, culprit=ended.culprit).where(
            before.stage == NEW, before
        )
        for number, stage in stages.items():
            now = stage.conclude(before, ended, passed).where(before.stage == number, now)
        if self.backup_alone:
            now = now.changed(stage=torch.where(now.stage == first, first, torch.where(passed, CHANGED, LOST)))
        plan = first_stage.start(now)
        for number, stage in others:
            plan = stage.start(now).where(now.stage == number, plan)
        return now.changed(action=torch.where(now.stage < ACCEPTED, plan.action, now.action)), plan

    def _stages(self, given: Given) -> dict[int, "_Stage"]:
        stages: dict[int, _Stage] = {PROPOSE: _Propose(self, given, MEASURE, 1.0)}
        if self.disturbed:
            stages[MEASURE] = _Recover(self, given, WIN_BACK, least_clearance=1.0, authorities=(RESERVE,))
            stages[WIN_BACK] = _WinBack(self, given, RECOVER)
        else:  # a variant that barely passes must not excuse the proposal from room that another variant keeps
            stages[MEASURE] = _Recover(self, given, RECOVER, least_clearance=0.5, authorities=(1.0, RESERVE))
        stages[RECOVER] = _Recover(self, given, PROPOSE_AT_ALL, least_clearance=0.0, authorities=(1.0, RESERVE))
        if self.backup_alone:  # a disturbed system needs ground that it can lose and win back
            return {MEASURE: stages[MEASURE]} if self.disturbed else {RECOVER: stages[RECOVER]}
        stages[BLEND] = _Blend(self, given, CHANGED)
        if self.retreats:
            stages[RETREAT] = _Retreat(self, given, CHANGED)
        if chatters := bool(self.choices) and not self.disturbed:  # chatter takes ground as a push does, but slowly
            stages[WIN_BACK] = _WinBack(self, given, LIMIT_HARM)
        # For a lift-off from the very boundary, where the backup alone cannot be proved to hold.
        stages[PROPOSE_AT_ALL] = _Propose(self, given, WIN_BACK if chatters else LIMIT_HARM, 0.0)
        stages[LIMIT_HARM] = _LimitHarm(self, given, LOST)
        return stages


def least_clearance_after(backup: Plan) -> Tensor:
    """The clearance that proposals must keep, given the backup's. None if rest lies on the margin, as for v ≥ 0."""
    return torch.where(backup.lowest > NEGLIGIBLE_CLEARANCE, backup.lowest.clamp(max=1), 0.0)


@dataclass(frozen=True)
class _Stage:
    guard: Guard
    given: Given
    then: int  # where a search goes when this stage has no more to try

    def start(self, search: Search) -> Plan:
        raise NotImplementedError

    def conclude(self, search: Search, plan: Plan, passed: Tensor) -> Search:
        raise NotImplementedError

    def _plan(
        self, action: Tensor, variant: Tensor | int, least_clearance: Tensor | float, **settings: Tensor | float
    ) -> Plan:
        given, chosen = self.given, Variant(*_pick(self.guard.variants, variant))
        return Plan.start(
            self.guard.plan,
            chosen,
            action=action,
            state=given.state,
            magnitudes=given.magnitudes,
            least_clearance=least_clearance,
            **settings,
        )

    def _blend(self, search: Search, share: Tensor) -> Tensor:
        return search.blend(self.given.proposal, share)


@dataclass(frozen=True)
class _Propose(_Stage):
    """The proposal before each variant of the backup; then any other allowed actions, nearest first."""

    least_clearance: float

    def start(self, search: Search) -> Plan:
        (rank, variant), action = _divided(search.tries, len(self.guard.variants)), self.given.proposal
        if self.guard.choices:
            following = nearest_choice(self.guard.choices, action, after=search.action)
            action = torch.where(rank == 0, action, torch.where(variant == 0, following, search.action))
        return self._plan(action, variant, self.least_clearance)

    def conclude(self, search: Search, plan: Plan, passed: Tensor) -> Search:
        variants, others = len(self.guard.variants), max(len(self.guard.choices), 1)
        found = search.go_to(ACCEPTED, share=1).where(search.tries < variants, search.go_to(CHANGED))
        found = found.changed(certificate=plan.verdict)
        return found.where(passed, search.try_again(variants * others, search.go_to(self.then)))


@dataclass(frozen=True)
class _Recover(_Stage):
    """The backup alone. Where it is certified, its first action is the fallback, and proposals need do no better.

    So a state that rounding has pushed into its tolerance is neither flagged nor frozen.
    """

    least_clearance: float
    authorities: tuple[float, ...]

    def start(self, search: Search) -> Plan:
        variant, way = _divided(search.tries, len(self.authorities))
        authority = _pick(tuple(zip(self.authorities)), way)[0]
        return self._plan(self.given.proposal, variant, self.least_clearance, hold=0, authority=authority)

    def conclude(self, search: Search, plan: Plan, passed: Tensor) -> Search:
        search = search.changed(fallback=torch.where(passed | (search.tries == 0), plan.first_action, search.fallback))
        least_clearance = least_clearance_after(plan)
        # With its full tolerance to keep, the proposal has failed already, so the blend skips it.
        skipped = 0.0 if self.guard.choices else (least_clearance == 1).all()
        variant, _ = _divided(search.tries, len(self.authorities))
        found = search.go_to(
            BLEND, tries=skipped, least_clearance=least_clearance, variant=variant, certificate=plan.verdict
        )
        most = len(self.guard.variants) * len(self.authorities)
        return found.where(passed, search.try_again(most, search.go_to(self.then)))


class _Blend(_Stage):
    """From the fallback towards the proposal, by a bisection that keeps only points that it has tested.

    A system that is braking already can take almost none of it, and the probe spares that case the large steps.
    """

    def start(self, search: Search) -> Plan:
        return self._plan(
            self._blend(search, search.share + self._extra(search)), search.variant, search.least_clearance
        )

    def conclude(self, search: Search, plan: Plan, passed: Tensor) -> Search:
        probed = search.tries == 1
        search = search.changed(
            share=search.share + (passed & ~probed) * self._extra(search),
            certificate=torch.where(passed & ~probed, plan.verdict, search.certificate),
            tries=torch.where(probed & ~passed, EXTRAS.index(EXTRAS[1], 2), search.tries),
        )
        last = search.go_to(self.then, action=self._blend(search, search.share))
        if self.guard.retreats:
            last = search.go_to(RETREAT).where(search.share < HELD_STILL, last)
        most = 1 if self.guard.choices else len(EXTRAS)
        return search.go_to(ACCEPTED).where(search.share == 1, search.try_again(most, last))

    def _extra(self, search: Search) -> Tensor:
        return _pick(tuple(zip(EXTRAS)), search.tries)[0]


class _Retreat(_Stage):
    """The fallback, moved onto the rows that it violates."""

    def start(self, search: Search) -> Plan:
        action, given = search.fallback, self.given
        for row, bound in zip(given.A, given.b, strict=True):
            action = action - finite_or((row @ action - bound).relu() / (row @ row), 0.0) * row
        return self._plan(action.clamp(given.low, given.high), search.variant, search.least_clearance)

    def conclude(self, search: Search, plan: Plan, passed: Tensor) -> Search:
        otherwise = search.go_to(self.then, action=self._blend(search, search.share))
        return search.go_to(CHANGED, share=0, certificate=plan.verdict).where(
            passed & (search.action != search.fallback).any(), otherwise
        )


class _Hold(_Stage):
    """Holds various actions for a while before the backup, and keeps the best as the fallback.

    Of plans that fail, the best is the one that first crosses a margin latest, and then ends furthest from one.
    """

    def _ranked(self, search: Search, plan: Plan, passed: Tensor, margin: Tensor) -> Search:
        survival = torch.where(passed, math.inf, plan.steps + plan.elapsed + plan.crossing * plan.substep)
        wider = margin > search.margin + TIE * finite_or(search.margin.abs(), 0.0)
        better = (survival > search.survival + TIE) | ((survival >= search.survival - TIE) & wider)
        best = search.changed(survival=survival, margin=margin, fallback=plan.first_action, certificate=plan.verdict)
        search = best.where(better, search)
        return search.changed(action=search.fallback)

    @property
    def _count(self) -> int:
        return 2 + len(self._moves())

    def _moves(self) -> Table:
        """The allowed actions; or the bound, −1 or 1, that each input goes to: one at a time, then the corners."""
        m = self.guard.m
        alone = [tuple(float(side * (j == moved)) for j in range(m)) for moved in range(m) for side in (-1, 1)]
        corners = [tuple(2.0 * (bits >> j & 1) - 1 for j in range(m)) for bits in range(2**m if 2 <= m <= 3 else 0)]
        return self.guard.choices or (*alone, *corners)

    def _varied(self, best: Tensor, move: Tensor, share: Tensor | float = 1.0) -> Tensor:
        """The best so far, the proposal, and then each of the moves, or a share of it."""
        given, moved = self.given, _pick(self._moves(), move - 2)
        best = torch.where(move == 1, given.proposal, finite_or(best, given.proposal))
        if not self.guard.choices:
            bound = finite_or(torch.where(moved > 0, given.high, given.low), best + moved * (1 + best.abs()))
            moved = torch.where(moved == 0, best, bound + (1 - share) * (best - bound))
        return torch.where(move < 2, best, moved)


class _LimitHarm(_Hold):
    """For 1, 2, 4, … steps, until a plan crosses no margin that is not crossed already."""

    def start(self, search: Search) -> Plan:
        doublings, move = _divided(search.tries, self._count)
        hold = _pick(tuple((2.0**count,) for count in range(self.guard.horizon.bit_length())), doublings)[0]
        action, variant = self._varied(search.fallback, move), len(self.guard.variants) // 2
        return self._plan(action, variant, UNLESS_CROSSED, hold=hold, cushion=-math.inf)

    def conclude(self, search: Search, plan: Plan, passed: Tensor) -> Search:
        search = self._ranked(search, plan, passed, plan.margin)
        found = (search.survival == math.inf) & (_divided(search.tries, self._count)[1] == self._count - 1)
        last = search.go_to(self.then)
        return last.where(found, search.try_again(self._count * self.guard.horizon.bit_length(), last))


class _WinBack(_Hold):
    """A backup only stops, so a push can take ground from it. This looks for the certified plan with most clearance.

    One exists: the plan of a step ago, with its feedback's correction. But a call has no memory of that plan, so
    this is a search, and the clearance that proposals keep is its slack.
    """

    def start(self, search: Search) -> Plan:
        groups, move = _divided(search.tries, self._count)
        rounds, variant = _divided(groups, len(self.guard.variants))
        hold, kept, share, stretch = _pick(RETREATS, rounds)
        hold = torch.where((hold == 1) & (move == 0), 0.0, hold)
        plan = self._plan(self._varied(kept * search.fallback, move, share), variant, 0.0, hold=hold, cushion=-math.inf)
        return plan.changed(lookahead=stretch * plan.lookahead)

    def conclude(self, search: Search, plan: Plan, passed: Tensor) -> Search:
        clearance = (plan.lowest.min() + 0.01 * plan.lowest.mean()) / 1.01
        search = self._ranked(search, plan, passed, torch.where(passed, clearance, plan.margin))
        tries, certified = self._count * len(self.guard.variants), search.survival == math.inf
        rounds, within = _divided(search.tries, tries)
        enough = (search.margin > 1 - TIE) | ((rounds >= USUAL_RETREATS - 1) & (within == tries - 1))
        going_on = search.try_again(tries * len(RETREATS), search.go_to(self.then))
        return search.go_to(CHANGED).where(certified & enough, going_on)


def _pick(table: Table, index: Tensor | int) -> Tensor:
    return (torch.arange(len(table)) == index).double() @ torch.tensor(table, dtype=torch.float64)


def _divided(count: Tensor, size: int) -> tuple[Tensor, Tensor]:
    quotient = ((count + 0.5) / size).floor()
    return quotient, count - size * quotient
