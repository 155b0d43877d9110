"""The formulas that move robots through a step, and judge contact by plain geometry on the way."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from safe_wrappers._runtime.records import Layout, Record
from safe_wrappers.systems import Model
from safe_wrappers.systems.integrator import flow, next_substep

from .arena import GOAL_RADIUS, ROBOT_RADIUS, Arena

SMALLEST_SUBSTEP = 2.0**-16  # the path then lies within 1e-10 m of its chord
FINISHED, CONTACT, ARRIVED, REWARD, ELAPSED, SUBSTEP, HEADER = range(7)


@dataclass(frozen=True)
class Motion(Record):
    finished: Tensor
    contact: Tensor
    arrived: Tensor
    reward: Tensor
    elapsed: Tensor
    substep: Tensor
    action: Tensor
    state: Tensor


@dataclass(frozen=True)
class _Sweep:
    """One substep of a step. A substep is halved until its path is proved clear, or a point of it touches."""

    arena: Arena

    def sweep(self, model: Model, now: Motion) -> Motion:
        x, duration = now.state, now.substep * model.dt
        substep = flow(model, x, now.action, duration)
        # A path with bounded acceleration stays within a·t²/8 of its chord.
        sag = self.acceleration(x, substep.end, now.action) * duration**2 / 8
        clearance = self.chord_clearance(x, substep.end)
        touches = (now.contact > 0) | (clearance + sag < 0)
        retry = (~substep.accurate | (~touches & (clearance < sag))) & (now.substep > SMALLEST_SUBSTEP)
        elapsed, next_size = next_substep(now.elapsed, now.substep, retry)
        contact = torch.where(retry, now.contact, (touches | (clearance < 0)).double())
        state = torch.where(retry, x, substep.end)
        return replace(now, finished=elapsed == 1, contact=contact, elapsed=elapsed, substep=next_size, state=state)

    def acceleration(self, start: Tensor, end: Tensor, action: Tensor) -> Tensor:
        raise NotImplementedError

    def chord_clearance(self, start: Tensor, end: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Move(_Sweep):
    """One robot among the discs and the walls."""

    def __call__(self, model: Model, row: Tensor) -> Tensor:
        before = _unpack(model, row)
        now, goal = self.sweep(model, before), before.state[self.arena.goal]
        distance = (goal - now.state[:2]).norm()
        arrived = (distance <= GOAL_RADIUS) & (now.contact == 0)
        ending = torch.where(now.finished, self.arena.reward(arrived, now.contact, model.dt), 0.0)
        reward = now.reward + (goal - before.state[:2]).norm() - distance + ending
        return replace(now, arrived=arrived, reward=reward).pack()

    def acceleration(self, start: Tensor, end: Tensor, action: Tensor) -> Tensor:
        return self.arena.robot.largest_acceleration(start[self.arena.body], end[self.arena.body], action)

    def chord_clearance(self, start: Tensor, end: Tensor) -> Tensor:
        discs = start[self.arena.obstacles].reshape(-1, 3)
        to_discs = _from_chord(discs[:, :2], start[:2], end[:2]) - discs[:, 2]
        to_walls = self.arena.walls(start) - torch.cat([start[:2], end[:2]]).abs()
        return torch.cat([to_discs, to_walls]).min() - ROBOT_RADIUS


@dataclass(frozen=True)
class Meet(_Sweep):
    """Two robots, with their actions and their states end to end."""

    def __call__(self, model: Model, row: Tensor) -> Tensor:
        return self.sweep(model, _unpack(model, row)).pack()

    def acceleration(self, start: Tensor, end: Tensor, action: Tensor) -> Tensor:
        first, second = map(Move(self.arena).acceleration, start.chunk(2), end.chunk(2), action.chunk(2))
        return first + second

    def chord_clearance(self, start: Tensor, end: Tensor) -> Tensor:
        first, last = (x[:2] - x.chunk(2)[1][:2] for x in (start, end))
        return _from_chord(torch.zeros(1, 2), first, last)[0] - 2 * ROBOT_RADIUS


def _unpack(model: Model, row: Tensor) -> Motion:
    return Layout.of(Motion, action=model.m, state=model.n).unpack(row)


def _from_chord(points: Tensor, start: Tensor, end: Tensor) -> Tensor:
    chord, offsets = end - start, points - start
    along = (offsets @ chord / (chord @ chord + 1e-300)).clamp(0, 1)
    distances: Tensor = (offsets - along[:, None] * chord).norm(dim=1)
    return distances
