"""Stepping a batch of arenas. The single and the vector environment are both views of this."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from safe_wrappers.systems import AnySystem, Model
from safe_wrappers.systems.integrator import one_step
from safe_wrappers.systems.model import finite_or

from .arena import Arena, system_of
from .motion import ARRIVED, CONTACT, HEADER, REWARD, SUBSTEP, Move

if TYPE_CHECKING:
    from .canvas import Canvas

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

ACTION, STATE = slice(HEADER, HEADER + 2), slice(HEADER + 2, None)


@dataclass(frozen=True)
class _Report:
    arena: Arena
    gradients: bool

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        parts = [self.arena.observe(x), model.f(x), model.g(x).reshape(-1), model.h0(x)]
        for function in (model.h0, model.lie_f(model.h0)) if self.gradients else ():
            parts.append(finite_or(model.jacobian(function, x)[:, self.arena.body], 0.0).reshape(-1))
        return torch.cat(parts)


@dataclass(frozen=True)
class _Smooth:
    """From (state, action) to the next state, the metres gained on the goal, and the robot's next observation."""

    arena: Arena

    def __call__(self, model: Model, row: Tensor) -> Tensor:
        after, goal = one_step(model, row), row[self.arena.goal]
        gained = (goal - row[:2]).norm() - (goal - after[:2]).norm()
        return torch.cat([after, gained[None], self.arena.observe(after)])


class Simulation:
    """One robot in each of `count` arenas.

    Args:
        agents: The shape of the robots that share an arena, which is () if each is alone.
    """

    trail_length: int | None = None
    """How many of the latest steps the picture shows."""

    def __init__(self, arena: Arena, dt: float, count: int, agents: tuple[int, ...] = ()) -> None:
        self.arena, self.dt, self._batch = arena, dt, (count, *agents)
        self.system: AnySystem = system_of(arena, dt)
        self.observation_space = spaces.Box(-1.0, 1.0, (*agents, arena.observation_size), np.float32)
        self.action_space = spaces.Box(-1.0, 1.0, (*agents, 2), np.float32)
        self._table = np.zeros((*self._batch, STATE.start + arena.state_dim))
        self._layouts = np.zeros((0, arena.state_dim))
        self._bind()

    @property
    def states(self) -> Floats:
        return self._table[..., STATE]

    def reset(self, rows: Mask, random: np.random.Generator, reseeded: bool, state: Any = None) -> None:
        """Give these rows new layouts, or the state given."""
        shape = self.states.shape
        self._table[rows, ..., : STATE.start] = 0.0
        if reseeded:
            self._layouts = self._layouts[:0]
        if state is None:
            self.states[rows] = self._draw(random, int(rows.sum()))
        elif np.shape(state) in (shape[1:], shape) and np.isfinite(state).all():
            self.states[rows] = np.broadcast_to(state, shape)[rows]
        else:
            raise ValueError(f"options['state'] must be finite, of shape {shape[1:]} per environment, but is {state}.")

    def step(self, actions: Any) -> tuple[Floats, Mask]:
        """Returns the rewards, and which episodes have ended. Actions are clipped to their bounds."""
        if np.shape(actions) != (*self._batch, 2) or not np.isfinite(actions).all():
            raise ValueError(f"Each robot takes an action of two finite numbers, but got {actions}.")
        table = self._table
        table[..., :SUBSTEP], table[..., SUBSTEP] = 0.0, 1.0
        table[..., ACTION] = np.minimum(np.maximum(actions, -1.0), 1.0)
        self._move(table.reshape(-1, table.shape[-1]))
        return table[..., REWARD].copy(), table[..., CONTACT] + table[..., ARRIVED] > 0

    def report(self) -> tuple[NDArray[np.float32], dict[str, NDArray[Any]]]:
        """The observations and the entries of `info`, a row per environment, in new arrays."""
        n, size, states = self.arena.state_dim, self.arena.observation_size, self.states.copy()
        values = self._report(states.reshape(-1, n)).reshape(*self._batch, -1)
        model, k = values[..., size:], self.arena.num_obstacles + 4
        info = {
            "state": states,
            "f": model[..., :n],
            "g": model[..., n : 3 * n].reshape(*self._batch, n, 2),
            "h0": model[..., 3 * n : 3 * n + k],
            "goal": states[..., self.arena.goal].copy(),
            "cost": self._table[..., CONTACT].copy(),
            "is_success": self._table[..., ARRIVED] > 0,
        }
        if len(self._batch) == 1:
            gradients = model[:, 3 * n + k :].reshape(len(model), 2, k, -1)
            info["grad_h0"], info["grad_Lf_h0"] = gradients[:, 0], gradients[:, 1]
        return values[..., :size].astype(np.float32), info

    def differentiate(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        table, n = torch.cat([states, actions.to(states)], dim=-1), self.arena.state_dim
        routine = system_of(self.arena, self.dt).backend().routine(_Smooth(self.arena), n + 2)
        results = routine.differentiable(table.flatten(0, -2).cpu()).view(*states.shape[:-1], -1).to(states)
        return results[..., :n], results[..., n], results[..., n + 1 :]

    def view(self, window: bool) -> "Canvas":
        from .drawing import ArenaView

        return ArenaView(self.arena, self.dt, window)

    def _draw(self, random: np.random.Generator, count: int) -> Floats:
        while len(self._layouts) < count:  # drawn ahead in bulk, since a layout costs more than many steps
            self._layouts = np.vstack([self._layouts, self.arena.draw_layouts(random, max(count, 64))])
        drawn, self._layouts = self._layouts[:count], self._layouts[count:]
        return drawn

    def _bind(self) -> None:
        system = system_of(self.arena, self.dt)
        self._move = system.backend().routine(Move(self.arena), self._table.shape[-1], repeats=True)
        self._report = system.backend().routine(_Report(self.arena, len(self._batch) == 1), self.arena.state_dim)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_move", "_report")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind()
