"""What the pictures of an arena share: a pygame surface or window, the floor, and simple shapes.

Installing pygame overwrites pygame-ce in silence, so the pictures use only what both have.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import pygame
import torch
from pygame import Vector2

from safe_wrappers import Status

from .arena import ROBOT_RADIUS, Arena
from .moment import Moment

OVERSAMPLING = 2  # pygame draws thick lines without antialiasing, so draw large and scale down
HEADER, BORDER = 44, 16

PAPER, FLOOR, INK, FAINT = "#eef1f5", "#ffffff", "#1f2937", "#9aa5b4"
OBSTACLE, KEEP_OUT, GREEN, PALE_GREEN = "#52607a", "#e4e8ef", "#15934f", "#d3f3df"
BLUE, AMBER, PURPLE, RED = "#2563eb", "#e08a00", "#a21caf", "#dc2626"
LOOKS = {
    None: ("no filter", BLUE),
    Status.UNCHANGED: ("unchanged", BLUE),
    Status.CORRECTED: ("corrected", AMBER),
    Status.RELAXED: ("relaxed", AMBER),
    Status.UNCONVERGED: ("unconverged", AMBER),
    Status.BACKUP: ("guard acts", PURPLE),
    Status.UNSAFE: ("unsafe", RED),
}


class Canvas(ABC):
    """Draws an episode so far, into an array or into a window at the pace of real time."""

    width: int

    def __init__(self, arena: Arena, dt: float, window: bool) -> None:
        pygame.font.init()
        self._arena, self._dt, self._scale = arena, dt, 1.0
        self._size = self.width, self.width + 64
        self._canvas = pygame.Surface(OVERSAMPLING * Vector2(self._size))
        self._fonts = {size: pygame.font.Font(None, OVERSAMPLING * size) for size in (18, 24)}
        self._window, self._clock = None, pygame.time.Clock()
        if window:
            pygame.display.init()
            pygame.display.set_caption("safe_wrappers")
            self._window = pygame.display.set_mode(self._size)

    def show(self, trail: Sequence[Moment]) -> Any:
        self._canvas.fill(PAPER)
        self._draw_floor(trail[-1].state.reshape(-1, self._arena.state_dim)[0])
        self._draw(trail)
        self._text(f"{trail[-1].steps * self._dt:.1f} s", 24, INK, "midleft", (BORDER - 3, 21))
        frame = pygame.transform.smoothscale(self._canvas, self._size)
        if self._window is None:
            return np.frombuffer(pygame.image.tobytes(frame, "RGB"), np.uint8).reshape(-1, self.width, 3).copy()
        if pygame.event.get(pygame.QUIT):
            raise KeyboardInterrupt("The window was closed.")
        pygame.event.clear()
        self._window.blit(frame, (0, 0))
        pygame.display.flip()
        self._clock.tick(1 / self._dt)
        return None

    def close(self) -> None:
        if self._window is not None:
            pygame.display.quit()

    @abstractmethod
    def _draw(self, trail: Sequence[Moment]) -> None: ...

    def _draw_floor(self, state: Any) -> None:
        side = self.width - 2 * BORDER
        self._scale = side / 2 / float(self._arena.walls(torch.from_numpy(state)))
        band = ROBOT_RADIUS * self._scale
        for colour, width, rounding in ((OBSTACLE, side + 8, 6), (KEEP_OUT, side, 3), (FLOOR, side - 2 * band, 0)):
            self._box(colour, self._pixel((0, 0)), Vector2(width, width), rounding)
        self._canvas.set_clip([OVERSAMPLING * value for value in (BORDER, HEADER, side, side)])
        for *centre, radius in state[self._arena.obstacles].reshape(-1, 3):
            self._disc(KEEP_OUT, self._pixel(centre), (radius + ROBOT_RADIUS) * self._scale)
            self._disc(OBSTACLE, self._pixel(centre), radius * self._scale)
        self._canvas.set_clip(None)

    def _pixel(self, point: Any) -> Vector2:
        middle = self.width / 2
        return Vector2(middle + point[0] * self._scale, HEADER + middle - BORDER - point[1] * self._scale)

    def _disc(self, colour: str, centre: Vector2, radius: float, ring: int = 0) -> None:
        pygame.draw.circle(self._canvas, colour, OVERSAMPLING * centre, OVERSAMPLING * radius, OVERSAMPLING * ring)

    def _box(self, colour: str, centre: Vector2, size: Vector2, rounding: int) -> None:
        scaled = OVERSAMPLING * (centre - size / 2), OVERSAMPLING * size
        pygame.draw.rect(self._canvas, colour, scaled, border_radius=OVERSAMPLING * rounding)

    def _polygon(self, colour: str, *corners: Vector2) -> None:
        pygame.draw.polygon(self._canvas, colour, [OVERSAMPLING * corner for corner in corners])

    def _line(self, colour: str, start: Vector2, end: Vector2, width: float) -> None:
        if start != end:
            side = (end - start).normalize().rotate(90) * width / 2
            self._polygon(colour, start + side, end + side, end - side, start - side)
        self._disc(colour, end, width / 2)

    def _arrow(self, colour: str, start: Vector2, reach: Vector2, width: float) -> None:
        if reach.length() > 1:
            head = reach.normalize() * (6 + width)
            neck, barb = start + reach - head, head.rotate(90) * 0.55
            self._line(colour, start, neck, width)
            self._polygon(colour, start + reach, neck + barb, neck - barb)

    def _text(self, text: str, size: int, colour: str, anchor: str, place: tuple[float, float]) -> None:
        image = self._fonts[size].render(text, True, colour)
        self._canvas.blit(image, image.get_rect(**{anchor: OVERSAMPLING * Vector2(place)}))
