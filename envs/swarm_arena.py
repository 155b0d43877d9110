"""A walled square shared by many robots: one robot's state, the margin between two, and the layouts."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from safe_wrappers import MultiAgentSystem

from .arena import COST_PER_SECOND, GAP, OBSTACLE_RADII, ROBOT_RADIUS, Arena, system_of
from .robots import Robot

LAYOUTS = ("random", "circle", "bottleneck")
MAX_AGENTS, MAX_OBSTACLES = 16_384, 32
SPACING = 3 * ROBOT_RADIUS  # least distance between two starts, or two goals
DISC_SPACING, AREA_PER_OBSTACLE = 2 * OBSTACLE_RADII[1] + GAP, 4.0
ATTEMPTS = 20

Points = NDArray[np.complex128]


@dataclass(frozen=True)
class SwarmArena(Arena):
    """One robot's view. Its state ends with the arena's half width, so that one compiled system serves any count."""

    @property
    def state_dim(self) -> int:
        return super().state_dim + 1

    def walls(self, x: Tensor) -> Tensor | float:
        return x[-1]

    def reward(self, arrived: Tensor, contact: Tensor, dt: float) -> Tensor:
        return -COST_PER_SECOND * dt * ~arrived


def clearance(first: Tensor, second: Tensor) -> Tensor:
    distance: Tensor = (first[:2] - second[:2]).norm()
    return distance - 2 * ROBOT_RADIUS


@cache
def swarm_of(arena: SwarmArena, dt: float) -> MultiAgentSystem:
    return MultiAgentSystem(system_of(arena, dt), clearance, 1)


@dataclass(frozen=True)
class Crowd:
    """Where the robots, their goals and the discs go. Points are complex numbers."""

    robot: Robot
    num_agents: int
    layout: str
    density: float
    num_obstacles: int

    def __post_init__(self) -> None:
        for name, least, most in (("num_agents", 1, MAX_AGENTS), ("num_obstacles", 0, MAX_OBSTACLES)):
            if not isinstance(value := getattr(self, name), int | np.integer) or not least <= value <= most:
                raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
        if self.layout not in LAYOUTS:
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {self.layout!r}.")
        if not 1e-3 <= self.density < math.inf:
            raise ValueError(f"density must be at least 0.001 agents per m², but is {self.density}.")
        self.draw(np.random.default_rng(0))

    @property
    def arena(self) -> SwarmArena:
        return SwarmArena(self.robot, self.num_obstacles + 2 * (self.layout == "bottleneck"))

    @property
    def half_width(self) -> float:
        area = max(self.num_agents / self.density, 4.0) + AREA_PER_OBSTACLE * self.num_obstacles
        if self.layout == "circle":
            around_discs = math.sqrt(2) * DISC_SPACING / 2 * math.isqrt(max(self.num_obstacles - 1, 0)) + DISC_SPACING
            around_agents = 4 * ROBOT_RADIUS * self.num_agents / math.tau + GAP
            return max(math.sqrt(area) / 2, around_agents, around_discs * (self.num_obstacles > 0))
        return max(math.sqrt(area), 3.0) if self.layout == "bottleneck" else math.sqrt(area) / 2

    def draw(self, random: np.random.Generator) -> NDArray[np.float64]:
        """The states of all robots at the start of an episode, at rest."""
        count, half, room = self.num_agents, self.half_width, 0
        for _ in range(ATTEMPTS):
            centres, radii = self._discs(random)
            if self.layout == "circle":
                starts = (half - GAP) * np.exp(1j * math.tau * (np.arange(count) / count + random.random()))
                goals = -starts
            else:
                starts, goals = (self._ends(random, centres, radii, side) for side in (-1, 1))
            room = max(room, min(len(starts), len(goals)))
            if min(len(starts), len(goals)) >= count and len(centres) == self.arena.num_obstacles:
                shared = [*np.column_stack([centres.real, centres.imag, radii]).ravel(), half]
                parts = _xy(starts[:count]), self.robot.at_rest(0.0), _xy(goals[:count]), shared
                return np.hstack([np.broadcast_to(part, (count, np.shape(part)[-1])) for part in parts])
        raise ValueError(
            f"{count:,} agents and {self.num_obstacles} obstacles do not fit: at density={self.density:g} the side "
            f"is {2 * half:.3g} m, which holds {room:,} agents {SPACING:g} m apart and {len(centres)} discs. "
            "Lower the density."
        )

    def _discs(self, random: np.random.Generator) -> tuple[Points, NDArray[np.float64]]:
        half, largest = self.half_width, OBSTACLE_RADII[1]
        fixed = 1j * half * np.array([1, -1] if self.layout == "bottleneck" else [])
        sizes = np.full(len(fixed), half - max(half / 8, GAP))
        reach = (half - 2 * GAP - largest) / math.sqrt(2) if self.layout == "circle" else half - GAP - largest
        offers = _scatter(random, reach, DISC_SPACING, 8 * self.num_obstacles)
        offers = _clear_of(offers, fixed, sizes + largest + GAP)[: self.num_obstacles]
        return np.r_[fixed, offers], np.r_[sizes, random.uniform(*OBSTACLE_RADII, len(offers))]

    def _ends(self, random: np.random.Generator, centres: Points, radii: Any, side: int) -> Points:
        """Places for starts or goals, in random order; by a bottleneck, on one side of it."""
        wanted = (self.num_agents + 12 * self.num_obstacles) * (16 if self.layout == "bottleneck" else 3)
        offers = _clear_of(
            _scatter(random, self.half_width - SPACING / 2, SPACING, wanted), centres, radii + SPACING / 2
        )
        return offers[side * offers.real > GAP] if self.layout == "bottleneck" else offers


def _scatter(random: np.random.Generator, half: float, spacing: float, wanted: int) -> Points:
    """About `wanted` points in a square, or as many as fit `spacing` apart: one per cell of a grid, shuffled."""
    if half < 0 or not wanted:
        return np.zeros(0, complex)
    across = min(int(2 * half / spacing) + 1, math.isqrt(wanted) + 1)
    pitch = (2 * half + spacing) / across
    cells = random.permutation(across**2)
    corners = pitch * (cells % across + 1j * (cells // across)) - half * (1 + 1j)
    points: Points = corners + (pitch - spacing) * random.random(2 * len(cells)).view(complex)
    return points


def _clear_of(points: Points, centres: Points, radii: Any) -> Points:
    return points.compress((np.abs(points[:, None] - centres) >= radii).all(axis=1))


def _xy(points: Points) -> NDArray[np.float64]:
    return np.column_stack([points.real, points.imag])
