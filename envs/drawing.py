"""The picture of an arena, in pygame."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pygame
import torch
from pygame import Vector2

from safe_wrappers import Status

from .arena import BODY, GOAL, GOAL_RADIUS, OBSTACLES, ROBOT_RADIUS, Arena
from .moment import Moment
from .robots import Unicycle

WIDTH, HEIGHT = 480, 544
OVERSAMPLING = 2  # pygame draws thick lines without antialiasing, so draw large and scale down
HEADER, BORDER = 44, 16
ARROW_LENGTH = 56  # pixels for an action of 1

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


class View:
    """Draws an episode so far, into an array or into a window at the pace of real time."""

    def __init__(self, arena: Arena, dt: float, window: bool) -> None:
        pygame.font.init()
        self._arena, self._dt = arena, dt
        self._scale = (WIDTH / 2 - BORDER) / arena.half_width
        self._canvas = pygame.Surface(OVERSAMPLING * Vector2(WIDTH, HEIGHT))
        self._fonts = {size: pygame.font.Font(None, OVERSAMPLING * size) for size in (18, 24)}
        self._window, self._clock = None, pygame.time.Clock()
        if window:
            pygame.display.init()
            pygame.display.set_caption("safe_wrappers")
            self._window = pygame.display.set_mode((WIDTH, HEIGHT))

    def show(self, trail: Sequence[Moment]) -> Any:
        self._canvas.fill(PAPER)
        self._draw_arena(trail[-1])
        self._draw_trail(trail)
        clearance = self._draw_margin(trail[-1])
        self._draw_robot(trail[-1])
        self._draw_captions(trail, clearance)
        frame = pygame.transform.smoothscale(self._canvas, (WIDTH, HEIGHT))
        if self._window is None:
            return np.frombuffer(pygame.image.tobytes(frame, "RGB"), np.uint8).reshape(HEIGHT, WIDTH, 3).copy()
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

    def _draw_arena(self, now: Moment) -> None:
        side, band = WIDTH - 2 * BORDER, ROBOT_RADIUS * self._scale
        floor = pygame.FRect(BORDER, HEADER, side, side)
        self._box(OBSTACLE, floor.inflate(8, 8), 6)
        self._box(KEEP_OUT, floor, 3)
        self._box(FLOOR, floor.inflate(-2 * band, -2 * band), 0)
        for *centre, radius in now.state[OBSTACLES].reshape(-1, 3):
            self._disc(KEEP_OUT, self._pixel(centre), (radius + ROBOT_RADIUS) * self._scale)
            self._disc(OBSTACLE, self._pixel(centre), radius * self._scale)
        for colour, share in ((GREEN, 1.0), (PALE_GREEN, 0.88), (GREEN, 0.22)):
            self._disc(colour, self._pixel(now.state[GOAL]), share * GOAL_RADIUS * self._scale)

    def _draw_trail(self, trail: Sequence[Moment]) -> None:
        for before, after in pairwise(trail):
            self._line(LOOKS[after.status][1], self._pixel(before.state), self._pixel(after.state), 3)

    def _draw_margin(self, now: Moment) -> float:
        """A dotted line to the nearest surface. Returns the clearance."""
        position, discs = now.state[:2], now.state[OBSTACLES].reshape(-1, 3)
        margins = self._arena.h0(torch.from_numpy(now.state))
        nearest, clearance = int(margins.argmin()), float(margins.min())
        towards = np.vstack([discs[:, :2] - position, np.eye(2), -np.eye(2)])[nearest]
        towards = towards / (np.linalg.norm(towards) + 1e-9)
        for distance in np.arange(ROBOT_RADIUS + clearance, ROBOT_RADIUS, -6 / self._scale):
            self._disc(FAINT, self._pixel(position + distance * towards), 1.2)
        return clearance

    def _draw_robot(self, now: Moment) -> None:
        centre, radius = self._pixel(now.state), ROBOT_RADIUS * self._scale
        frame = self._arena.robot.frame(torch.from_numpy(now.state[BODY])).numpy()
        if now.contact:
            self._disc(RED, centre, 2 * radius, 2)
        for action, colour, width in ((now.nominal, FAINT, 5), (now.executed, LOOKS[now.status][1], 2.5)):
            x, y = np.clip(action, -1.5, 1.5) @ frame
            self._arrow(colour, centre, ARROW_LENGTH * Vector2(x, -y), width)
        self._disc(RED if now.contact else INK, centre, radius)
        if isinstance(self._arena.robot, Unicycle):
            self._line(FLOOR, centre, centre + 0.75 * radius * Vector2(frame[0, 0], -frame[0, 1]), 2.5)

    def _draw_captions(self, trail: Sequence[Moment], clearance: float) -> None:
        now = trail[-1]
        label, colour = LOOKS[now.status] if len(trail) > 1 else ("ready", FAINT)
        if now.contact:
            label, colour = "crashed", RED
        elif np.linalg.norm(now.state[GOAL] - now.state[:2]) <= GOAL_RADIUS:
            label, colour = "arrived", GREEN
        badge = pygame.FRect(WIDTH - BORDER - 116, 7, 120, 26)
        self._box(colour, badge, 13)
        self._text(label, 24, FLOOR, "center", badge.center)
        self._text(f"{(len(trail) - 1) * self._dt:.1f} s", 24, INK, "midleft", (BORDER - 3, 21))
        self._text(f"margin {clearance:.3f} m", 24, INK if clearance >= 0 else RED, "midleft", (160, 21))

        y = HEIGHT - 25
        for x, name, shade, width in ((14, "proposed", FAINT, 5), (112, "executed:", INK, 2.5)):
            self._arrow(shade, Vector2(x, y), Vector2(24, 0), width)
            self._text(name, 18, INK, "midleft", (x + 29, y))
        for x, name, shade in ((210, "unchanged", BLUE), (310, "corrected", AMBER), (402, "guard", PURPLE)):
            self._line(shade, Vector2(x, y), Vector2(x + 14, y), 4)
            self._text(name, 18, INK, "midleft", (x + 21, y))

    def _pixel(self, point: Any) -> Vector2:
        return Vector2(WIDTH / 2 + point[0] * self._scale, HEADER + WIDTH / 2 - BORDER - point[1] * self._scale)

    def _disc(self, colour: str, centre: Vector2, radius: float, ring: int = 0) -> None:
        pygame.draw.circle(self._canvas, colour, OVERSAMPLING * centre, OVERSAMPLING * radius, OVERSAMPLING * ring)

    def _box(self, colour: str, box: pygame.FRect, rounding: int) -> None:
        scaled = pygame.FRect(*(OVERSAMPLING * value for value in box))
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
