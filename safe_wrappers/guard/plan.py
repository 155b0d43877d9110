"""Rolling out a plan (hold an action, then the backup) substep by substep, until it is certified or fails.

A plan that keeps every margin up to a terminal set, which the system need never leave, is safe for all time. What is
left of it a step later is such a plan too, so some action can always be certified again. One that finds no terminal
set, and is not losing ground, is followed for the horizon and certified for that long.
"""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from .._runtime.interval import Interval
from .._runtime.records import Layout, Record
from ..systems import Backend, Model, Routine, System
from ..systems.model import constant, finite_or
from ..systems.structure import Structure
from .backup import RESERVE, Backup, Variant
from .clearance import Judgement, judge
from .drift import Drift
from .path import Course, Progress, next_arc
from .rounding import ROUNDING, rounding_tolerance
from .terminal import TerminalSets
from .tube import Tracking, Tube, matching_at

RUNNING, FOR_HORIZON, FOR_EVER, FAILED, PAUSED = 0.0, 1.0, 2.0, -1.0, -2.0  # verdicts; a certified plan's is positive
STILL = 1e-12  # travel in one step, relative to an entry's magnitude, that is mere rounding
SLOW_STEPS = 64  # between looks for a terminal set, for a plan that is slow to stop


class Failure(IntEnum):
    CROSSES = 1  # a margin, or comes too close to it
    GRAZES = 2  # one, between two points at which it is clear
    DIVERGES = 3  # so that its path cannot be bounded
    NO_RESERVE = 4  # of authority is left to resist the disturbance
    NEVER_RESTS = 5
    TUBE_TOO_WIDE = 6  # where it comes to rest


@dataclass(frozen=True)
class Plan(Record):
    """One rollout in progress."""

    verdict: Tensor  # first, and zero while it runs, as for any formula that repeats
    pauses: Tensor  # whether it stops after each step, for its trajectory to be read
    hold: Tensor  # steps for which `action` is held before the backup takes over
    cushion: Tensor  # clearance that the held action must keep, or at least not wear down further
    authority: Tensor  # share of the action bounds that the backup may use
    lookahead: Tensor  # with the next two, the backup's `Variant`
    straight: Tensor
    controller: Tensor
    steps: Tensor
    elapsed: Tensor  # share of the current step
    substep: Tensor
    path: Tensor  # a bound on how far the position has travelled
    crossing: Tensor  # once a plan with no cushion has ended: the share of its last substep before a margin is crossed
    margin: Tensor  # and the value of the least margin after it
    failure: Tensor  # a `Failure`, once it has failed
    culprit: Tensor  # the branch on which it failed, counting from 1
    action: Tensor  # the one to hold, and then the backup's latest
    first_action: Tensor
    state: Tensor
    magnitudes: Tensor
    course: Course
    tube: Tube
    drift: Drift
    least_clearance: Tensor  # least clearance allowed
    lowest: Tensor  # least clearance seen

    @staticmethod
    def start(layout: Layout["Plan"], variant: Variant, **settings: Any) -> "Plan":
        """Given its action, state, magnitudes and least clearance. By default the action is held for one step, and
        must keep its tolerance and leave the backup a reserve.
        """
        defaults = {"hold": 1, "cushion": 1, "authority": RESERVE, "substep": 1, "lowest": 1}
        return layout.zeros().changed(**defaults | variant._asdict() | settings)

    @property
    def variant(self) -> Variant:
        return Variant(self.lookahead, self.straight, self.controller)


@dataclass(frozen=True)
class BackupRollout:
    """The formula that takes a plan one substep further.

    Attributes:
        horizon: Steps for which motion that does not stop is watched.
        accepts_drift: Whether the horizon also ends the watch while the backup is losing ground on a margin.
        position: If given, the plan measures the path of these entries.
    """

    backup: Backup
    terminal: TerminalSets
    horizon: int
    accepts_drift: bool
    position: tuple[int, ...] | None = None

    @staticmethod
    def of(system: System, structure: Structure, position: tuple[int, ...] | None = None) -> "BackupRollout":
        backup, terminal = Backup.of(system, structure), TerminalSets.of(system, structure)
        return BackupRollout(backup, terminal, system.horizon_steps, system.horizon is not None, position)

    @property
    def structure(self) -> Structure:
        return self.backup.structure

    @property
    def patience(self) -> int:
        """Steps for which slowing down is a reason to wait. A plan fails after twenty times as many."""
        return max(1000, 10 * self.horizon)

    def layout(self, model: Model) -> Layout[Plan]:
        branches, parts = len(self.structure.owners), (Course.layout(model), Tube.layout(self.terminal.tracking))
        sizes = {"action": model.m, "first_action": model.m, "state": model.n, "magnitudes": model.n}
        return Layout.of(
            Plan,
            **sizes,
            course=parts[0],
            tube=parts[1],
            drift=Drift.layout(self.structure),
            least_clearance=branches,
            lowest=branches,
        )

    def routine(self, backend: Backend) -> Routine:
        return backend.routine(self, self.layout(backend.model).size, repeats=True)

    def __call__(self, model: Model, row: Tensor) -> Tensor:
        plan, feedback = self.layout(model).unpack(row), self.terminal.tracking
        now, tube = Progress(plan.elapsed, plan.substep, plan.state, plan.course), plan.tube
        tolerance = rounding_tolerance(plan.state, plan.magnitudes)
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
            shares = plan.elapsed, plan.elapsed + plan.substep
            lines = ((ends[0] + share * (ends[1] - ends[0]))[: len(slack)] + slack for share in shares)
            offsets = tuple(tracking.offsets(line, plan.steps + s) for line, s in zip(lines, shares, strict=True))
            arc = arc.needing(bounded)
        judged = judge(
            model,
            arc,
            tolerance,
            plan.least_clearance,
            torch.where(plan.steps < plan.hold, plan.cushion, -math.inf),
            offsets,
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
        plan = plan.changed(
            path=path,
            steps=plan.steps + step_ends,
            action=u,
            first_action=torch.where(plan.steps == 0, u, plan.first_action),
            state=after.state,
            magnitudes=plan.magnitudes + torch.where(taken, arc.error * (1 / ROUNDING), 0.0),
            course=after.course,
            tube=tube,
            least_clearance=torch.where(taken, judged.least_clearance, plan.least_clearance),
            lowest=torch.where(taken, torch.minimum(plan.lowest, judged.clearance), plan.lowest),
        )
        travel = (arc.end - arc.start) / plan.substep
        plan = self._concluded(model, before, plan, travel, step_ends)
        verdict = torch.where(failed, FAILED, plan.verdict)
        verdict = torch.where(step_ends & (verdict == 0) & (plan.pauses > 0), PAUSED, verdict)
        failure, culprit = model.calculus.when(verdict == FAILED, self._cause(plan, judged, feasible))
        crossing, margin = model.calculus.when((verdict != 0) & (plan.cushion < 0), _outcome(judged))
        plan = plan.changed(elapsed=after.elapsed, substep=after.substep).where(~failed, plan)
        return plan.changed(verdict=verdict, crossing=crossing, margin=margin, failure=failure, culprit=culprit).pack()

    def _action(self, model: Model, plan: Plan, tube: Tube) -> tuple[Tensor, Tensor]:
        """The action for this substep, and whether the bounds leave room for one."""
        x, starts, settings = plan.state, plan.elapsed == 0, (plan.authority, plan.variant)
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
        """The plan with its verdict, if it has one. `travel` is that of the last substep, scaled to a step."""
        structure, terminal, patience = self.structure, self.terminal, self.patience
        tolerance, on_backup = rounding_tolerance(before.state, before.magnitudes), step_ends & (plan.steps > plan.hold)
        moving = ~(travel.abs() <= STILL * plan.magnitudes) & constant(structure.relevant)
        still, active = ~moving.any(), (moving & constant(structure.controllable)).any()

        counted = (plan.least_clearance > -math.inf) & on_backup & (not self.accepts_drift)
        drift, slowing, losing = plan.drift.after(
            model, structure, plan.state, active * travel, counted, plan.steps < patience
        )
        verdict = torch.where(plan.steps >= 20 * patience, FAILED, 0.0)
        verdict = torch.where(drift.watched >= self.horizon, FOR_HORIZON, verdict)
        if not structure.known and not terminal.tracking:  # nothing can be proved, so what stops is taken to stay so
            verdict = torch.where(still, FOR_HORIZON, verdict)
        plan = plan.changed(verdict=verdict, drift=drift).where(on_backup, plan)
        if not terminal.standstill and not terminal.holding:
            return plan

        resting = ((travel.abs() <= tolerance / 4) | ~moving).all()
        due = step_ends if terminal.chatters else on_backup & (resting | (slowing & (plan.steps % SLOW_STEPS == 0)))
        found, lasts, clearance, reach = terminal.reached(
            model, plan.state, plan.action, tolerance, plan.tube, plan.steps, resting
        )
        fits = ((clearance >= plan.least_clearance) | (plan.least_clearance == -math.inf)).all()
        if self.position:  # the others keep clear of no more than this
            found = found & (reach <= tolerance)[list(self.position)].all()
        verdict = torch.where(lasts & structure.known, FOR_EVER, torch.where(losing, 0.0, FOR_HORIZON)) * found
        verdict = torch.where(fits, verdict, 0.0)
        if terminal.tracking:  # a set that does not fit never will, once the plan is still and the tube stops shrinking
            shrinks = (plan.tube.strayed < 0.99 * before.tube.strayed).any()
            verdict = torch.where(found & ~fits & still & ~shrinks, FAILED, verdict)
        verdict, clearance = model.calculus.when(due, torch.cat([verdict[None], clearance])).split([1, len(clearance)])
        ended = plan.changed(verdict=verdict[0], lowest=torch.minimum(plan.lowest, clearance))
        return ended.where(verdict[0] != 0, plan)

    def _cause(self, plan: Plan, judged: Judgement, feasible: Tensor) -> Tensor:
        """The `failure` and the `culprit` of a plan that has just failed."""
        failure = torch.where(plan.steps >= 20 * self.patience, Failure.NEVER_RESTS, Failure.TUBE_TOO_WIDE)
        for applies, cause in (
            (judged.failed, Failure.DIVERGES),
            (judged.failed & judged.unproved.any(), Failure.GRAZES),
            (judged.failed & judged.broken.any(), Failure.CROSSES),
            (~feasible, Failure.NO_RESERVE),
        ):
            failure = torch.where(applies, cause, failure)
        suspects = judged.failed & torch.where(judged.broken.any(), judged.broken, judged.unproved)
        clearances = torch.where(suspects, finite_or(judged.clearance, -1e300), math.inf)
        culprit = ((suspects & (clearances == clearances.min())) * torch.arange(1, len(suspects) + 1)).max()
        return torch.stack([failure, culprit]).double()


def _outcome(judged: Judgement) -> Tensor:
    start, end = judged.start, judged.end
    crossing = torch.where((end < 0) & (start >= 0), start / (start - end), 1.0).min()
    return torch.stack([crossing, torch.where(end.isnan(), -math.inf, end).min()])
