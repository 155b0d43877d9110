"""Following a plan (hold an action, then the backup) piece by piece, until it is certified or fails.

A plan that keeps every margin up to a terminal set is safe for all time. One that finds none, and is not losing
ground, is followed for the horizon and certified for that long.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..systems import Model, System
from ..systems.interval import Interval
from ..systems.model import Record, constant
from ..systems.structure import Structure
from .backup import Backup
from .clearance import Judgement, judge
from .drift import Drift
from .kernels import FAILED, FOR_EVER, FOR_HORIZON, HEADER, PAUSED
from .path import Course, Progress, next_arc
from .rounding import ROUNDING, room_at
from .terminal import TerminalSets
from .tube import Tracking, Tube, matching_at

STILL = 1e-12  # travel in one step, relative to an entry's magnitude, that is mere rounding
SLOW_STEPS = 64  # between looks for a terminal set, for a plan that is slow to stop


@dataclass(frozen=True)
class Plan(Record):
    """One rollout in progress. `kernels` fills and reads these fields by position."""

    verdict: Tensor  # zero while it runs
    hold: Tensor  # steps for which `action` is held before the backup takes over
    cushion: Tensor  # clearance that the held action must keep, or at least not wear down further
    authority: Tensor
    lookahead: Tensor
    straight: Tensor
    steps: Tensor
    elapsed: Tensor  # share of the current step
    piece: Tensor
    path: Tensor  # a bound on how far the position has travelled
    crossing: (
        Tensor  # for a plan with no cushion that has ended: the share of its last piece before a margin is crossed
    )
    margin: Tensor  # and the least margin after it
    action: Tensor
    first_action: Tensor
    state: Tensor
    magnitudes: Tensor
    course: Tensor  # packed
    tube: Tensor  # packed
    drift: Tensor  # packed
    floor: Tensor  # least clearance allowed
    lowest: Tensor  # least clearance seen


@dataclass(frozen=True)
class FollowPlan:
    """The formula that takes a plan one piece further.

    Attributes:
        horizon: Steps for which motion that does not stop is watched.
        accepts_drift: Whether the horizon also ends the watch while the backup is losing ground on a margin.
        position: If given, the plan measures the path of these entries, and pauses after each step.
    """

    backup: Backup
    terminal: TerminalSets
    horizon: int
    accepts_drift: bool
    position: tuple[int, ...] | None = None

    @staticmethod
    def of(system: System, structure: Structure, position: tuple[int, ...] | None = None) -> "FollowPlan":
        backup, terminal = Backup.of(system, structure), TerminalSets.of(system, structure)
        return FollowPlan(backup, terminal, system.horizon_steps, system.horizon is not None, position)

    @property
    def structure(self) -> Structure:
        return self.backup.structure

    def shapes(self, model: Model) -> list[tuple[int, ...]]:
        packed = [
            (sum(map(math.prod, shapes)),)
            for shapes in (Course.shapes(model), Tube.shapes(self.terminal.tracking), Drift.shapes(self.structure))
        ]
        return [*[()] * HEADER, *[(model.m,)] * 2, *[(model.n,)] * 2, *packed, *[(self.structure.branches,)] * 2]

    def size(self, model: Model) -> int:
        return sum(map(math.prod, self.shapes(model)))

    def __call__(self, model: Model, row: Tensor) -> Tensor:
        plan, feedback = Plan.unpack(row, self.shapes(model)), self.terminal.tracking
        now = Progress(plan.elapsed, plan.piece, plan.state, Course.unpack(plan.course, Course.shapes(model)))
        tube, room = Tube.unpack(plan.tube, Tube.shapes(feedback)), room_at(plan.state, plan.magnitudes)
        if feedback:
            matching = matching_at(model, feedback, plan.state, plan.action)
            tube = tube.changed(matching=torch.where(plan.elapsed == 0, matching, tube.matching))
        u, feasible = self._action(model, plan, tube)
        arc, offsets = next_arc(model, self.structure, now, u, plan.magnitudes), tuple[Tensor, ...]()
        if feedback:
            tracking = Tracking(model, feedback, tube.matching)
            ends = tube.errors, tube.changed(remainder=0).grown(feedback).errors
            nothing = torch.zeros_like(tube.remainder)
            remainder, slack, bounded = tracking.enclose(arc.box, u, lambda _: ends, tube.remainder, nothing)
            shares = plan.elapsed, plan.elapsed + plan.piece
            lines = ((ends[0] + share * (ends[1] - ends[0]))[: len(slack)] + slack for share in shares)
            offsets = tuple(tracking.offsets(line, plan.steps + s) for line, s in zip(lines, shares, strict=True))
            arc = arc.needing(bounded)
        judged = judge(
            model, arc, room, plan.floor, torch.where(plan.steps < plan.hold, plan.cushion, -math.inf), offsets
        )
        failed, taken = judged.failed | ~feasible, arc.usable & ~judged.halve
        after, step_ends = arc.next(model, judged.halve)
        step_ends = step_ends & ~failed
        if feedback:
            tube = tube.changed(remainder=torch.where(taken | ~bounded, remainder, tube.remainder))
            tube = tube.grown(feedback).where(step_ends, tube)

        path, before = plan.path, plan
        if self.position:
            legs = arc.duration * arc.velocities.size, torch.where(step_ends, after.state - arc.end + arc.shift, 0.0)
            path = path + torch.where(taken, sum(leg[list(self.position)].norm() for leg in legs), 0.0)
        plan = replace(
            plan,
            path=path,
            steps=plan.steps + step_ends,
            action=u,
            first_action=torch.where(plan.steps == 0, u, plan.first_action),
            state=after.state,
            magnitudes=plan.magnitudes + torch.where(taken, arc.error * (1 / ROUNDING), 0.0),
            course=after.course.pack(),
            tube=tube.pack(),
            floor=torch.where(taken, judged.floor, plan.floor),
            lowest=torch.where(taken, torch.minimum(plan.lowest, judged.clearance), plan.lowest),
        )
        travel = (arc.end - arc.start) / plan.piece
        plan = self._concluded(model, before, plan, travel, step_ends)
        verdict = torch.where(failed, FAILED, plan.verdict)
        if self.position is not None:
            verdict = torch.where(step_ends & (verdict == 0), PAUSED, verdict)
        crossing, margin = model.calculus.when((verdict != 0) & (plan.cushion < 0), _outcome(judged))
        plan = plan.changed(elapsed=after.elapsed, piece=after.piece).where(~failed, plan)
        return plan.changed(verdict=verdict, crossing=crossing, margin=margin).pack()

    def _action(self, model: Model, plan: Plan, tube: Tube) -> tuple[Tensor, Tensor]:
        """The action for this piece, and whether the bounds leave room for one."""
        x, starts, settings = plan.state, plan.elapsed == 0, (plan.authority, plan.lookahead, plan.straight > 0)
        allowed, backup = Interval(model.low(x), model.high(x)), self.backup(model, x, *settings)
        if feedback := self.terminal.tracking:
            tracking = Tracking(model, feedback, tube.matching)
            allowed = tracking.allowed(Interval.around(x, tracking.offsets(tube.errors, plan.steps)), tube.errors)
            allowed = Interval(torch.maximum(allowed.low, model.low(x)), torch.minimum(allowed.high, model.high(x)))
            if not model.choices or feedback.rounding.any():  # discrete actions are rounded with the feedback
                reserved = replace(model, low=lambda _: allowed.low, high=lambda _: allowed.high)
                smooth = self.backup.smooth(reserved, x, *settings)
                backup = torch.where(plan.steps == 0, backup, smooth) if model.choices else smooth
        chosen = torch.where(plan.steps < plan.hold, plan.action, backup).clamp(allowed.low, allowed.high)
        return torch.where(starts, chosen, plan.action), ~starts | (allowed.low <= allowed.high).all()

    def _concluded(self, model: Model, before: Plan, plan: Plan, travel: Tensor, step_ends: Tensor) -> Plan:
        """The plan with its verdict, if it has one. `travel` is that of the last piece, scaled to a step."""
        structure, terminal, patience = self.structure, self.terminal, max(1000, 10 * self.horizon)
        room, on_backup = room_at(before.state, before.magnitudes), step_ends & (plan.steps > plan.hold)
        moving = ~(travel.abs() <= STILL * plan.magnitudes) & constant(structure.relevant)
        still, active = ~moving.any(), (moving & constant(structure.steered)).any()

        counted = (plan.floor > -math.inf) & on_backup & (not self.accepts_drift)
        drift, slowing, losing = Drift.unpack(plan.drift, Drift.shapes(structure)).after(
            model, structure, plan.state, active * travel, counted, plan.steps < patience
        )
        verdict = torch.where(plan.steps >= 20 * patience, FAILED, 0.0)
        verdict = torch.where(drift.watched >= self.horizon, FOR_HORIZON, verdict)
        if not structure.known and not terminal.tracking:  # nothing can be proved, so what stops is taken to stay so
            verdict = torch.where(still, FOR_HORIZON, verdict)
        plan = plan.changed(verdict=verdict, drift=drift.pack()).where(on_backup, plan)
        if not terminal.standstill and not terminal.holding:
            return plan

        resting = ((travel.abs() <= room / 4) | ~moving).all()
        due = step_ends if terminal.chatters else on_backup & (resting | (slowing & (plan.steps % SLOW_STEPS == 0)))
        tube = Tube.unpack(plan.tube, Tube.shapes(terminal.tracking))
        found, lasts, clearance, reach = terminal.reached(
            model, plan.state, plan.action, room, tube, plan.steps, resting
        )
        fits = ((clearance >= plan.floor) | (plan.floor == -math.inf)).all()
        if self.position:  # the others keep clear of no more than this
            found = found & (reach <= room)[list(self.position)].all()
        verdict = torch.where(lasts & structure.known, FOR_EVER, torch.where(losing, 0.0, FOR_HORIZON)) * found
        verdict = torch.where(fits, verdict, 0.0)
        if terminal.tracking:  # a set that does not fit never will, once the plan is still and the tube stops shrinking
            shrinks = (tube.strayed < 0.99 * Tube.unpack(before.tube, Tube.shapes(terminal.tracking)).strayed).any()
            verdict = torch.where(found & ~fits & still & ~shrinks, FAILED, verdict)
        verdict, clearance = model.calculus.when(due, torch.cat([verdict[None], clearance])).split([1, len(clearance)])
        ended = plan.changed(verdict=verdict[0], lowest=torch.minimum(plan.lowest, clearance))
        return ended.where(verdict[0] != 0, plan)


def _outcome(judged: Judgement) -> Tensor:
    start, end = judged.start, judged.end
    crossing = torch.where((end < 0) & (start >= 0), start / (start - end), 1.0).min()
    return torch.stack([crossing, torch.where(end.isnan(), -math.inf, end).min()])
