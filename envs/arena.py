"""A robot, a goal and discs in a walled square: the state, the margins, the observation and the layouts."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from safe_wrappers import System

from .robots import Robot

ROBOT_RADIUS, GOAL_RADIUS = 0.15, 0.3
OBSTACLE_RADII = (0.35, 0.7)
GAP = 0.5  # between any two surfaces, so that the robot always fits through
MAX_OBSTACLES = 100
OBSERVED_OBSTACLES = 3
ARRIVAL_REWARD, CONTACT_PENALTY, COST_PER_SECOND = 5.0, 5.0, 0.2


@dataclass(frozen=True)
class Arena:
    """The state is the robot's body, the goal (x, y), then (x, y, radius) for each obstacle, in metres."""

    robot: Robot
    num_obstacles: int

    def __post_init__(self) -> None:
        if not isinstance(self.num_obstacles, int | np.integer) or not 0 <= self.num_obstacles <= MAX_OBSTACLES:
            raise ValueError(
                f"num_obstacles must be a whole number from 0 to {MAX_OBSTACLES}, not {self.num_obstacles!r}."
            )

    @property
    def state_dim(self) -> int:
        return self.robot.size + 2 + 3 * self.num_obstacles

    @property
    def observation_size(self) -> int:
        return 3 + self.robot.size + 3 * OBSERVED_OBSTACLES

    body = property(lambda self: slice(0, self.robot.size))
    goal = property(lambda self: slice(self.robot.size, self.robot.size + 2))
    obstacles = property(lambda self: slice(self.goal.stop, self.goal.stop + 3 * self.num_obstacles))

    @property
    def half_width(self) -> float:
        return 1.5 * math.sqrt(max(self.num_obstacles, 4))

    def walls(self, x: Tensor) -> Tensor | float:
        """Their distance from the centre."""
        return self.half_width

    def reward(self, arrived: Tensor, contact: Tensor, dt: float) -> Tensor:
        """For a step, besides the metres gained on the goal."""
        return ARRIVAL_REWARD * arrived - CONTACT_PENALTY * contact - COST_PER_SECOND * dt

    def f(self, x: Tensor) -> Tensor:
        return torch.cat([self.robot.drift(x[self.body]), torch.zeros(self.state_dim - self.robot.size)])

    def g(self, x: Tensor) -> Tensor:
        return torch.cat([self.robot.gain(x[self.body]), torch.zeros(self.state_dim - self.robot.size, 2)])

    def h0(self, x: Tensor) -> Tensor:
        """The robot's clearance from each obstacle, then from the right, top, left and bottom walls."""
        discs = x[self.obstacles].reshape(-1, 3)
        to_discs = (discs[:, :2] - x[:2]).norm(dim=1) - discs[:, 2]
        return torch.cat([to_discs, self.walls(x) - x[:2], self.walls(x) + x[:2]]) - ROBOT_RADIUS

    def observe(self, x: Tensor) -> Tensor:
        frame, to_goal = self.robot.frame(x[self.body]), x[self.goal] - x[:2]
        nearness = torch.exp(-self.h0(x).clamp(min=0))
        walls = nearness[-4:] ** 2
        parts = [
            frame @ _direction(to_goal),
            torch.tanh(to_goal.norm() / 3)[None],
            torch.tanh(frame @ self.robot.drift(x[self.body])[:2] / 2),
            frame @ (walls[:2] - walls[2:]),
            torch.tanh(x[4 : self.robot.size] / torch.tensor([1.0, 4.0])[: self.robot.size - 4]),  # tilt, and its rate
        ]
        bearings = _direction(x[self.obstacles].reshape(-1, 3)[:, :2] - x[:2]) @ frame.T
        unseen = nearness[:-4]
        for _ in range(min(OBSERVED_OBSTACLES, self.num_obstacles)):
            nearest = unseen == unseen.max()
            parts += [torch.where(nearest, unseen, 0.0) @ bearings, unseen.max()[None]]
            unseen = torch.where(nearest, 0.0, unseen)
        seen = torch.cat(parts).clamp(-1, 1)
        return torch.cat([seen, torch.zeros(self.observation_size - len(seen))])

    def demonstrate(self, states: NDArray[np.float64]) -> NDArray[np.float64]:
        """A plain controller's actions: head for the goal at 1 m/s, round the discs and blind to other robots."""
        points = states[..., : self.goal.stop].copy().view(complex)
        here, wanted = points[..., :1], points[..., -1:] - points[..., :1]
        wanted /= np.maximum(np.abs(wanted), 1)
        discs = states[..., self.obstacles].reshape(*states.shape[:-1], -1, 3)
        offsets = discs[..., 0] + 1j * discs[..., 1] - here
        towards = offsets / np.abs(offsets)
        relative, nearness = (
            wanted / towards,
            np.exp(-1.5 * (np.abs(offsets) - discs[..., 2] - ROBOT_RADIUS).clip(min=0)),
        )
        turns = nearness * relative.real.clip(min=0) * towards * (1j * np.where(relative.imag > 0, 1, -1) - 1)
        velocities = (wanted + turns.sum(axis=-1, keepdims=True)).view(float)
        actions: NDArray[np.float64] = self.robot.steer(states, velocities).clip(-1, 1)
        return actions

    def draw_layouts(self, random: np.random.Generator, count: int) -> NDArray[np.float64]:
        """Up to `count` starts at rest, across the arena from their goals, with an obstacle in between."""
        angles = (
            random.uniform(0, 2 * math.pi, (count, 1)) + np.array([0, math.pi]) + random.uniform(-0.4, 0.4, (count, 2))
        )
        ends = 0.8 * self.half_width * np.exp(1j * angles)
        centres = np.concatenate([ends, np.zeros((count, self.num_obstacles))], axis=1)
        radii = random.uniform(*OBSTACLE_RADII, centres.shape)
        radii[:, :2] = ROBOT_RADIUS
        placed, layout = np.ones(count, bool), np.arange(count)
        for i in range(2, centres.shape[1]):
            offers = random.uniform(-1, 1, (count, 48)).view(complex)
            reach = self.half_width - GAP - radii[:, i, None]
            offers = ends.mean(axis=1, keepdims=True) + 0.5 * offers if i == 2 else reach * offers
            gaps = np.abs(offers[:, :, None] - centres[:, None, :i]) - radii[:, None, :i] - radii[:, i, None, None]
            fits = gaps.min(axis=2) >= GAP
            centres[:, i] = offers[layout, fits.argmax(axis=1)]
            placed &= fits.any(axis=1)

        rest = [self.robot.at_rest(heading) for heading in random.uniform(-math.pi, math.pi, count)]
        things: Any = np.stack([centres.real, centres.imag, radii], axis=2)
        return np.hstack([things[:, 0, :2], rest, things[:, 1, :2], things[:, 2:].reshape(count, -1)])[placed]


def _direction(vectors: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vectors, dim=-1)


@cache
def system_of(arena: Arena, dt: float) -> System:
    """Shared by all environments with these settings, so that it is traced once."""
    return System(arena.f, arena.g, arena.h0, state_dim=arena.state_dim, low=-1.0, high=1.0, dt=dt)
