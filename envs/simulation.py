"""Stepping a batch of arenas. The single and the vector environment are both views of this."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from safe_wrappers.systems import Model
from safe_wrappers.systems.integrator import flow, next_piece
from safe_wrappers.systems.model import Record

from .arena import BODY, GOAL, GOAL_RADIUS, OBSERVATION_SIZE, OBSTACLES, ROBOT_RADIUS, Arena, system_of

ARRIVAL_REWARD, CONTACT_PENALTY, COST_PER_SECOND = 5.0, 5.0, 0.2
SMALLEST_PIECE = 2.0**-16  # the path then lies within 1e-10 m of its chord

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class _Motion(Record):
    finished: Tensor
    contact: Tensor
    arrived: Tensor
    reward: Tensor
    elapsed: Tensor
    piece: Tensor
    action: Tensor
    state: Tensor


_CONTACT, _ARRIVED, _REWARD, _PIECE, _ACTION, _STATE = 1, 2, 3, 5, slice(6, 8), slice(8, None)


@dataclass(frozen=True)
class _Move:
    """One piece of a step. A piece is halved until its path is proved clear, or a point of it touches."""

    arena: Arena

    def __call__(self, model: Model, row: Tensor) -> Tensor:
        now = _Motion.unpack(row, [*[()] * 6, (2,), (model.n,)])
        x, duration = now.state, now.piece * model.dt
        piece = flow(model, x, now.action, duration)
        # A path with bounded acceleration stays within a·t²/8 of its chord.
        sag = self.arena.robot.largest_acceleration(x[BODY], piece.end[BODY], now.action) * duration**2 / 8
        clearance = self._chord_clearance(x, piece.end[:2])
        touches = (now.contact > 0) | (clearance + sag < 0)
        retry = (~piece.accurate | (~touches & (clearance < sag))) & (now.piece > SMALLEST_PIECE)

        elapsed, next_size = next_piece(now.elapsed, now.piece, retry)
        state = torch.where(retry, x, piece.end)
        contact = torch.where(retry, now.contact, (touches | (clearance < 0)).double())
        distance = (state[GOAL] - state[:2]).norm()
        arrived = (distance <= GOAL_RADIUS) & (contact == 0)
        ending = ARRIVAL_REWARD * arrived - CONTACT_PENALTY * contact - COST_PER_SECOND * model.dt
        reward = now.reward + (x[GOAL] - x[:2]).norm() - distance + torch.where(elapsed == 1, ending, 0.0)
        changes = {"contact": contact, "arrived": arrived, "reward": reward, "piece": next_size, "state": state}
        return replace(now, finished=elapsed == 1, elapsed=elapsed, **changes).pack()

    def _chord_clearance(self, x: Tensor, end: Tensor) -> Tensor:
        discs, chord = x[OBSTACLES].reshape(-1, 3), end - x[:2]
        to_centres = discs[:, :2] - x[:2]
        along = (to_centres @ chord / (chord @ chord + 1e-300)).clamp(0, 1)
        to_discs = (to_centres - along[:, None] * chord).norm(dim=1) - discs[:, 2]
        to_walls = self.arena.half_width - torch.cat([x[:2], end]).abs()
        return torch.cat([to_discs, to_walls]).min() - ROBOT_RADIUS


@dataclass(frozen=True)
class _Report:
    arena: Arena

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        return torch.cat([self.arena.observe(x), model.f(x), model.g(x).reshape(-1), model.h0(x)])


class Simulation:
    def __init__(self, arena: Arena, dt: float, count: int) -> None:
        self.arena, self.system = arena, system_of(arena, dt)
        self.observation_space = spaces.Box(-1.0, 1.0, (OBSERVATION_SIZE,), np.float32)
        self.action_space = spaces.Box(-1.0, 1.0, (2,), np.float32)
        self._table = np.zeros((count, 8 + arena.state_dim))
        self._layouts = np.zeros((0, arena.state_dim))
        self._bind()

    def _bind(self) -> None:
        backend = self.system.backend()
        self._move = backend.routine(_Move(self.arena), self._table.shape[1], repeats=True)
        self._report = backend.routine(_Report(self.arena), self.arena.state_dim)

    @property
    def states(self) -> Floats:
        return self._table[:, _STATE]

    def reset(self, rows: NDArray[np.bool_], random: np.random.Generator, reseeded: bool, state: Any = None) -> None:
        """Give these rows new layouts, or the state given."""
        wanted, n = int(rows.sum()), self.arena.state_dim
        self._table[rows, : _STATE.start] = 0.0
        if reseeded:
            self._layouts = self._layouts[:0]
        if state is not None:
            if np.shape(state) not in ((n,), self.states.shape) or not np.isfinite(state).all():
                raise ValueError(f"options['state'] must hold {n} finite entries per environment, but is {state}.")
            self.states[rows] = np.broadcast_to(state, self.states.shape)[rows]
            return
        while len(self._layouts) < wanted:  # drawn ahead in bulk, since a layout costs more than many steps
            self._layouts = np.vstack([self._layouts, self.arena.draw_layouts(random, max(wanted, 64))])
        self.states[rows], self._layouts = self._layouts[:wanted], self._layouts[wanted:]

    def step(self, actions: Any) -> tuple[Floats, NDArray[np.bool_]]:
        """Returns the rewards, and which episodes have ended. Actions are clipped to their bounds."""
        if np.shape(actions) != (len(self._table), 2) or not np.isfinite(actions).all():
            raise ValueError(f"Each environment takes an action of two finite numbers, but got {actions}.")
        table = self._table
        table[:, :_PIECE], table[:, _PIECE] = 0.0, 1.0
        table[:, _ACTION] = np.minimum(np.maximum(actions, -1.0), 1.0)
        self._move(table)
        return table[:, _REWARD].copy(), table[:, _CONTACT] + table[:, _ARRIVED] > 0

    def report(self) -> tuple[NDArray[np.float32], dict[str, NDArray[Any]]]:
        """The observations and the entries of `info`, a row per environment, in new arrays."""
        n, states = self.arena.state_dim, self.states.copy()
        values = self._report(states)
        model = values[:, OBSERVATION_SIZE:]
        return values[:, :OBSERVATION_SIZE].astype(np.float32), {
            "state": states,
            "f": model[:, :n],
            "g": model[:, n : 3 * n].reshape(-1, n, 2),
            "h0": model[:, 3 * n :],
            "goal": states[:, GOAL].copy(),
            "cost": self._table[:, _CONTACT].copy(),
            "is_success": self._table[:, _ARRIVED] > 0,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_move", "_report")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind()
