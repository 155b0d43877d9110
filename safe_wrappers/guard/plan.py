"""Following a plan (hold an action, then the backup) piece by piece, until it is certified or fails."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..systems import Model
from ..systems.integrator import next_piece
from ..systems.model import Record
from ..systems.structure import Structure
from .backup import Backup
from .kernels import CERTIFIED, EXPOSED, FAILED, HEADER, PAUSED
from .margins import ROUNDING, Margins
from .piece import attempt
from .tube import CALM_STEPS, Tube

AT_REST = 1e-12  # travel in one step, relative to an entry's magnitude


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
    slowest: Tensor  # least squared travel per step so far under the backup
    watched: Tensor  # steps since the outcome was last in doubt
    path: Tensor  # a bound on how far the position has travelled
    action: Tensor
    first_action: Tensor
    state: Tensor
    magnitudes: Tensor
    tube: Tensor  # packed, and empty without a disturbance
    floor: Tensor  # least clearance allowed
    lowest: Tensor  # least clearance seen
    before: Tensor  # the margins at the two ends of the latest piece
    after: Tensor

    @staticmethod
    def shapes(model: Model, structure: Structure) -> list[tuple[int, ...]]:
        tube = sum(map(math.prod, Tube.shapes(structure))) if model.disturbance else 0
        return [*[()] * HEADER, *[(model.m,)] * 2, *[(model.n,)] * 2, (tube,), *[(model.k,)] * 4]


@dataclass(frozen=True)
class FollowPlan:
    """The formula that takes a plan one piece further.

    Attributes:
        horizon: Steps for which motion that does not stop is watched.
        accepts_drift: Whether the horizon also ends the watch while the backup is losing ground on a margin.
        position: If given, the plan measures the path of these entries, and pauses after each step.
    """

    backup: Backup
    horizon: int
    accepts_drift: bool
    position: tuple[int, ...] | None = None

    @property
    def structure(self) -> Structure:
        return self.backup.structure

    def __call__(self, model: Model, row: Tensor) -> Tensor:
        plan = Plan.unpack(row, Plan.shapes(model, self.structure))
        x, u = plan.state, self._action(model, plan)
        tube = self._tube(model, plan, u) if model.disturbance else None

        def tighten(margins: Margins, share: Tensor) -> Margins:
            return tube.tightened(model, self.structure, margins, plan.elapsed + share) if tube else margins

        tried = attempt(model, self.structure, x, u, plan.piece, plan.magnitudes, plan.floor, tighten)
        state, start, end, clearance = tried.state, tried.start, tried.end, tried.clearance
        cushioned = (plan.steps >= plan.hold) | (end.clearance >= torch.minimum(start.clearance, plan.cushion)).all()
        retry, failed = tried.outcome((clearance >= plan.floor).all() & cushioned)

        elapsed, next_size = next_piece(plan.elapsed, plan.piece, retry | failed)
        step_ends = elapsed == 1
        on_backup = step_ends & (plan.steps >= plan.hold)
        travel = (state - x) / plan.piece
        moving = ~(travel.abs() <= AT_REST * plan.magnitudes + (tube.noise(model, self.structure) if tube else 0.0))
        verdict, slowest, watched = self._judge(model, plan, travel, moving, end, clearance)
        if tube:
            steered = torch.tensor(self.structure.at_stake.tolist())
            calm = torch.where(on_backup, (tube.calm + 1) * ~(moving & steered).any(), tube.calm)
            verdict = torch.where(~moving.any() & (calm < CALM_STEPS), 0.0, verdict)
            exposed = (calm >= CALM_STEPS) & ~self.backup.can_resist(model, state, tube, plan.authority)
            verdict = torch.where(exposed, EXPOSED, verdict)
        verdict = torch.where(self.backup.is_in_haven(state), CERTIFIED, verdict)
        verdict, path = torch.where(failed, FAILED, torch.where(on_backup, verdict, 0.0)), plan.path
        if self.position is not None:
            verdict = torch.where(step_ends & (verdict == 0), PAUSED, verdict)
        if self.position:
            path = path + torch.where(retry, 0.0, (tried.legs[:, list(self.position)] ** 2).sum(dim=1).max().sqrt())
        return replace(
            plan,
            verdict=verdict,
            path=path,
            tube=torch.where(retry, plan.tube, replace(tube, calm=calm).pack()) if tube else plan.tube,
            steps=plan.steps + step_ends,
            elapsed=torch.where(step_ends, 0.0, elapsed),
            piece=torch.where(failed, plan.piece, next_size),
            slowest=torch.where(on_backup, slowest, plan.slowest),
            watched=torch.where(on_backup, watched, plan.watched),
            action=u,
            first_action=torch.where(plan.steps == 0, u, plan.first_action),
            state=torch.where(retry, x, state),
            magnitudes=plan.magnitudes + torch.where(retry, 0.0, tried.error * (1 / ROUNDING)),
            lowest=torch.where(retry, plan.lowest, torch.minimum(plan.lowest, clearance)),
            before=start.values,
            after=end.values,
        ).pack()

    def _action(self, model: Model, plan: Plan) -> Tensor:
        x = plan.state
        backup = self.backup(model, x, plan.authority, plan.lookahead, plan.straight > 0)
        chosen = torch.where(plan.steps < plan.hold, plan.action, backup).clamp(model.low(x), model.high(x))
        return torch.where(plan.elapsed == 0, chosen, plan.action)

    def _tube(self, model: Model, plan: Plan, u: Tensor) -> Tube:
        def feedback(x: Tensor) -> Tensor:
            backup = self.backup.smooth(model, x, plan.authority, plan.lookahead, plan.straight > 0)
            return torch.where(plan.steps < plan.hold, 0.0, backup.clamp(model.low(x), model.high(x)))

        tube = Tube.unpack(plan.tube, Tube.shapes(self.structure))
        return tube.grown(model, self.structure, plan.state, u, feedback).where(plan.elapsed == 0, tube)

    def _judge(
        self, model: Model, plan: Plan, travel: Tensor, moving: Tensor, end: Margins, clearance: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """After a safe step under the backup: the verdict, and the new `slowest` and `watched`.

        Rest is certified. Otherwise the horizon starts over for as long as the steered entries are still
        slowing down or losing ground on a margin, so a long brake or a slow fall is followed to its end.
        """
        steered = torch.tensor(self.structure.steered.tolist())
        own_travel = torch.where(steered, travel, 0.0)
        speed, fall = own_travel @ own_travel, end.rates(own_travel)
        in_doubt = speed < plan.slowest * (1 - 1e-9)
        if not self.accepts_drift and not model.choices:
            losing = (fall < 0) & (clearance < plan.lowest)
            if model.backup is None:  # a user's backup may circle for ever, but this one is meant to stop
                losing = losing | (fall < -0.1 * end.room)
            in_doubt = in_doubt | losing.any()
        watched = torch.where(in_doubt & (moving & steered).any(), 0.0, plan.watched + 1)

        # A decay that takes thousands of steps is extrapolated, with a factor of two to spare.
        patience = max(1000, 10 * self.horizon)
        steps_left = 1 / (1 - (speed / plan.slowest).sqrt()).clamp(min=1e-6)
        settles = (plan.steps >= patience) & (end.values + 2 * steps_left * fall > 0).all()

        certified = ~moving.any() | (watched >= self.horizon) | settles
        verdict = torch.where(certified, CERTIFIED, torch.where(plan.steps >= 20 * patience, FAILED, 0.0))
        return verdict, torch.minimum(plan.slowest, speed), watched

    def size(self, model: Model) -> int:
        return sum(math.prod(shape) for shape in Plan.shapes(model, self.structure))
