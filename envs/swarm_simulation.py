"""Stepping a batch of arenas that each hold a swarm."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from safe_wrappers import MultiAgentSystem

from . import swarm_kernels
from .arena import ROBOT_RADIUS
from .motion import ARRIVED, CONTACT, HEADER, REWARD, SUBSTEP, Meet
from .simulation import ACTION, Floats, Mask, Simulation
from .swarm_arena import Crowd, swarm_of

if TYPE_CHECKING:
    from .canvas import Canvas

CONTACT_PENALTY = 1.0
MAX_ROBOTS = 2**22  # in all the arenas of a vector environment


class SwarmSimulation(Simulation):
    trail_length = 12
    system: MultiAgentSystem

    def __init__(self, crowd: Crowd, dt: float, count: int) -> None:
        if count * crowd.num_agents > MAX_ROBOTS:
            raise ValueError(
                f"{count:,} environments of {crowd.num_agents:,} agents are past the limit of {MAX_ROBOTS:,} "
                "agents in all. Use fewer environments."
            )
        super().__init__(crowd.arena, dt, count, (crowd.num_agents,))
        self._crowd, self.system = crowd, swarm_of(crowd.arena, dt).with_agents(crowd.num_agents)
        size = self.arena.observation_size + swarm_kernels.NEIGHBOURS * swarm_kernels.FEATURES
        self.observation_space = spaces.Box(-1.0, 1.0, (crowd.num_agents, size), np.float32)
        self._observations, self._nearest = np.zeros((*self._batch, size), np.float32), np.zeros(self._batch)
        self._arrived, self._touched = np.zeros(self._batch, bool), np.zeros(self._batch, bool)
        self._suspects = np.zeros((8 * crowd.num_agents, 2), int)
        body = torch.zeros(crowd.robot.size)
        self._sag = float(crowd.robot.largest_acceleration(body, body, torch.ones(2))) * dt**2 / 8

    def reset(self, rows: Mask, random: np.random.Generator, reseeded: bool, state: Any = None) -> None:
        super().reset(rows, random, reseeded, state)
        self._arrived[rows] = self._touched[rows] = False
        self._survey(self._flat(self.states))

    def step(self, actions: Any) -> tuple[Floats, Mask]:
        before, table = self._flat(self.states), self._table
        super().step(actions)
        if len(suspects := self._survey(before)):
            contacts = self._flat(table[..., CONTACT, None])
            contacts[suspects[self._touch(before, suspects)]] = 1.0
            table[..., CONTACT] = contacts.reshape(self._batch)
        table[..., REWARD] -= CONTACT_PENALTY * table[..., CONTACT]
        self._arrived |= table[..., ARRIVED] > 0
        self._touched |= table[..., CONTACT] > 0
        return table[..., REWARD].sum(axis=1) / self._batch[1], self._arrived.min(axis=1)

    def report(self) -> tuple[NDArray[np.float32], dict[str, NDArray[Any]]]:
        own, info = super().report()
        self._observations[..., : own.shape[-1]] = own
        info["h0"] = np.concatenate([info["h0"], self._nearest[..., None] - 2 * ROBOT_RADIUS], axis=2)
        info["is_success"], info["agent_rewards"] = self._arrived & ~self._touched, self._table[..., REWARD].copy()
        return self._observations.copy(), info

    def view(self, window: bool) -> "Canvas":
        from .swarm_drawing import SwarmView

        return SwarmView(self.arena, self.dt, window)

    def _draw(self, random: np.random.Generator, count: int) -> Floats:
        return np.array([self._crowd.draw(random) for _ in range(count)]).reshape(count, *self.states.shape[1:])

    def _flat(self, values: Floats) -> Floats:
        """A copy, with a row per robot."""
        return values.copy().reshape(-1, values.shape[-1])

    def _survey(self, before: Floats) -> Any:
        """Returns the pairs that their chords do not prove clear of each other."""
        agents, touching = self._batch[1], 2 * (ROBOT_RADIUS + self._sag)
        tables = before, self._flat(self.states), self._observations.reshape(len(before), -1), self._nearest.reshape(-1)
        while True:
            memory = np.empty(swarm_kernels.memory_size(agents, len(self._suspects)))
            if (count := swarm_kernels.survey(agents, touching, memory, *tables, self._suspects)) >= 0:
                return self._suspects[:count]
            self._suspects = np.zeros((2 * len(self._suspects), 2), int)

    def _touch(self, before: Floats, pairs: Any) -> Mask:
        header = np.zeros((len(pairs), HEADER))
        header[:, SUBSTEP] = 1.0
        parts = self._flat(self._table[..., ACTION])[pairs], before[pairs]
        table = np.hstack([header, *(part.reshape(len(pairs), -1) for part in parts)])
        return self.system.pair.backend().routine(Meet(self.arena), table.shape[1], repeats=True)(table)[:, CONTACT] > 0
