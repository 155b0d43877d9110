"""The guard's decisions for one state: which plan to try next, and what to make of each verdict.

A search passes through stages, each of which tries a few plans and then names another stage or an outcome.
`Guard` is a formula that takes one verdict and starts the next plan, so the filter and an exported policy
run the same search, with nothing around it but a loop.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..systems.model import Model, Record, finite_or
from .backup import nearest_choice
from .kernels import (
    ACCEPTED,
    BLEND,
    CHANGED,
    LEAST_FLOOR,
    LIMIT_HARM,
    LOST,
    MEASURE,
    PROPOSE,
    PROPOSE_AT_ALL,
    RECOVER,
    RESERVE,
    RETREAT,
    UNLESS_CROSSED,
    WIN_BACK,
)
from .plan import FollowPlan, Plan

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
    """In a row, it is followed by its plan and by `Given`. `kernels` reads the fields up to `action` by position."""

    stage: Tensor
    tries: Tensor  # plans that have ended in this stage
    share: Tensor  # of the proposal in a blend that is certified
    certificate: Tensor  # the verdict on the plan that the answer begins
    variant: Tensor  # of the backup, once one has shown the state to be recoverable
    survival: Tensor  # with `margin`, the rank of the best plan in this stage
    margin: Tensor
    action: Tensor  # the one being tried, and in the end the answer
    fallback: Tensor
    floor: Tensor  # the clearance that plans must keep, once it has been measured

    def go_to(self, stage: int, **changes: Tensor | float) -> "Search":
        return self.changed(**{"stage": stage, "tries": 0, "survival": -math.inf, "margin": -math.inf} | changes)

    def try_again(self, most: int, then: "Search") -> "Search":
        return self.changed(tries=self.tries + 1).where(self.tries + 1 < most, then)


@dataclass(frozen=True)
class Given(Record):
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
        plan_shapes: Those of `Plan`.
        variants: Of the backup. A state is recoverable if any of them is certified.
        choices: The allowed actions, if they are discrete.
        retreats: Whether a system that is held still should try what its rows ask of the backup's action.
    """

    n: int
    m: int
    k: int
    plan_shapes: tuple[tuple[int, ...], ...]
    variants: Table
    choices: Table
    horizon: int
    disturbed: bool
    retreats: bool

    @staticmethod
    def of(model: Model, follow: FollowPlan) -> "Guard":
        backup, disturbed = follow.backup, bool(follow.terminal.tracking)
        shapes = tuple(follow.shapes(model))
        variants = tuple(map(tuple, backup.variants(model).tolist()))
        retreats = (disturbed or bool(backup.regulator)) and not model.choices
        return Guard(model.n, model.m, model.k, shapes, variants, model.choices, follow.horizon, disturbed, retreats)

    @property
    def recovery(self) -> int:
        """The stage that decides whether a state is recoverable. A disturbed one needs ground to lose and win back."""
        return MEASURE if self.disturbed else RECOVER

    @property
    def shapes(self) -> list[list[tuple[int, ...]]]:
        """Of the three records in a row."""
        n, m, k = (self.n,), (self.m,), (self.k,)
        return [[*[()] * 7, m, m, self.plan_shapes[-1]], list(self.plan_shapes), [m, n, k + m, k, m, m, n]]

    @property
    def sizes(self) -> list[int]:
        return [sum(map(math.prod, shapes)) for shapes in self.shapes]

    def __call__(self, row: Tensor) -> Tensor:
        """Gives the first two records anew. A search begins with −1 tries and a plan that has failed."""
        (searching, planned, fixed), shapes = row.split(self.sizes), self.shapes
        before, ended = Search.unpack(searching, shapes[0]), Plan.unpack(planned, shapes[1])
        given, passed = Given.unpack(fixed, shapes[2]), ended.verdict > 0
        stages, now = self._stages(given), before
        for number, stage in stages.items():
            now = stage.conclude(before, ended, passed).where(before.stage == number, now)
        plan = stages[PROPOSE].start(now)
        for number, stage in list(stages.items())[1:]:
            plan = stage.start(now).where(now.stage == number, plan)
        now = now.changed(action=torch.where(now.stage < ACCEPTED, plan.action, now.action))
        return torch.cat([now.pack(), plan.pack()])

    def _stages(self, given: Given) -> dict[int, "_Stage"]:
        stages: dict[int, _Stage] = {PROPOSE: _Propose(self, given, MEASURE, 1.0)}
        if self.disturbed:
            stages[MEASURE] = _Recover(self, given, WIN_BACK, floor=1.0, authorities=(RESERVE,))
            stages[WIN_BACK] = _WinBack(self, given, RECOVER)
        else:  # or a variant that barely passes would excuse the proposal from its room, though another keeps it
            stages[MEASURE] = _Recover(self, given, RECOVER, floor=0.5, authorities=(1.0, RESERVE))
        stages[RECOVER] = _Recover(self, given, PROPOSE_AT_ALL, floor=0.0, authorities=(1.0, RESERVE))
        stages[BLEND] = _Blend(self, given, CHANGED)
        if self.retreats:
            stages[RETREAT] = _Retreat(self, given, CHANGED)
        if chatters := bool(self.choices) and not self.disturbed:  # chatter takes ground as a push does, but slowly
            stages[WIN_BACK] = _WinBack(self, given, LIMIT_HARM)
        # For a lift-off from the very boundary, where the backup alone cannot be proved to hold.
        stages[PROPOSE_AT_ALL] = _Propose(self, given, WIN_BACK if chatters else LIMIT_HARM, 0.0)
        stages[LIMIT_HARM] = _LimitHarm(self, given, LOST)
        return stages


@dataclass(frozen=True)
class _Stage:
    guard: Guard
    given: Given
    then: int  # where a search goes when this stage has no more to try

    def start(self, search: Search) -> Plan:
        raise NotImplementedError

    def conclude(self, search: Search, plan: Plan, passed: Tensor) -> Search:
        raise NotImplementedError

    def _plan(self, action: Tensor, variant: Tensor | int, floor: Tensor | float, **settings: Tensor | float) -> Plan:
        """By default the action is held for one step, and must keep its room and leave the backup a reserve."""
        lookahead, straight = _pick(self.guard.variants, variant)
        return Plan.zeros(list(self.guard.plan_shapes)).changed(
            **{"hold": 1, "cushion": 1, "authority": RESERVE, "piece": 1} | settings,
            **{"lookahead": lookahead, "straight": straight, "lowest": 1},
            **{"action": action, "state": self.given.state, "magnitudes": self.given.magnitudes, "floor": floor},
        )

    def _blend(self, search: Search, share: Tensor) -> Tensor:
        proposal = self.given.proposal
        return torch.where(share == 1, proposal, search.fallback + share * (proposal - search.fallback))


@dataclass(frozen=True)
class _Propose(_Stage):
    """The proposal before each variant of the backup; then any other allowed actions, nearest first."""

    floor: float

    def start(self, search: Search) -> Plan:
        (rank, variant), action = _divided(search.tries, len(self.guard.variants)), self.given.proposal
        if self.guard.choices:
            following = nearest_choice(self.guard.choices, action, after=search.action)
            action = torch.where(rank == 0, action, torch.where(variant == 0, following, search.action))
        return self._plan(action, variant, self.floor)

    def conclude(self, search: Search, plan: Plan, passed: Tensor) -> Search:
        variants, others = len(self.guard.variants), max(len(self.guard.choices), 1)
        found = search.go_to(ACCEPTED, share=1).where(search.tries < variants, search.go_to(CHANGED))
        found = found.changed(certificate=plan.verdict)
        return found.where(passed, search.try_again(variants * others, search.go_to(self.then)))


@dataclass(frozen=True)
class _Recover(_Stage):
    """The backup alone. Where it is certified, its first action is the fallback, and proposals need do no better.

    So a state that rounding has pushed into its room is neither flagged nor frozen.
    """

    floor: float
    authorities: tuple[float, ...]

    def start(self, search: Search) -> Plan:
        variant, way = _divided(search.tries, len(self.authorities))
        authority = _pick(tuple(zip(self.authorities)), way)[0]
        return self._plan(self.given.proposal, variant, self.floor, hold=0, authority=authority)

    def conclude(self, search: Search, plan: Plan, passed: Tensor) -> Search:
        search = search.changed(fallback=torch.where(passed | (search.tries == 0), plan.first_action, search.fallback))
        floor = torch.where(plan.lowest > LEAST_FLOOR, plan.lowest.clamp(max=1), 0.0)
        # With its full room to keep, the proposal has failed already, so the blend skips it.
        skipped = 0.0 if self.guard.choices else (floor == 1).all()
        variant, _ = _divided(search.tries, len(self.authorities))
        found = search.go_to(BLEND, tries=skipped, floor=floor, variant=variant, certificate=plan.verdict)
        most = len(self.guard.variants) * len(self.authorities)
        return found.where(passed, search.try_again(most, search.go_to(self.then)))


class _Blend(_Stage):
    """From the fallback towards the proposal, by a bisection that keeps only points that it has tested.

    A system that is braking already can take almost none of it, and the probe spares that case the large steps.
    """

    def start(self, search: Search) -> Plan:
        return self._plan(self._blend(search, search.share + self._extra(search)), search.variant, search.floor)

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
        return self._plan(action.clamp(given.low, given.high), search.variant, search.floor)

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
        survival = torch.where(passed, math.inf, plan.steps + plan.elapsed + plan.crossing * plan.piece)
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
