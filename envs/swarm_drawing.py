"""The picture of a swarm: a disc per robot, coloured by what the filter did, with a short tail."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pygame
from pygame import Vector2

from safe_wrappers import Status

from .arena import ROBOT_RADIUS
from .canvas import AMBER, BLUE, BORDER, FAINT, FLOOR, GREEN, INK, KEEP_OUT, LOOKS, OVERSAMPLING, PURPLE, RED, Canvas
from .moment import Moment
from .robots import Quadrotor

FEW = 40  # robots, up to which each has a line to its goal
LEGEND = {"unchanged": BLUE, "corrected": AMBER, "guard": PURPLE, "arrived": GREEN, "unsafe or contact": RED}
_COLOURS = [pygame.Color(colour) for colour in (*(LOOKS[status][1] for status in Status), GREEN)]
_TAILS = [colour.lerp(FLOOR, 0.6) for colour in _COLOURS]


class SwarmView(Canvas):
    width = 640

    def _draw(self, trail: Sequence[Moment]) -> None:
        now, canvas, radius = trail[-1], self._canvas, OVERSAMPLING * max(ROBOT_RADIUS * self._scale, 1.0)
        looks = np.zeros(len(now.state), int) if now.status is None else now.status
        looks = np.where(now.contact, Status.UNSAFE, np.where(now.arrived & (looks != Status.UNSAFE), -1, looks))
        paths = self._points(np.stack([moment.state[:, :2] for moment in (*trail[::-1][::3], trail[0])], axis=1))
        heads, goals = paths[:, 0], self._points(now.state[:, self._arena.goal])
        under_way = np.flatnonzero(~now.arrived).tolist()
        pale, faint, width = pygame.Color(KEEP_OUT), pygame.Color(FAINT), max(round(radius / 2.5), 2)

        for i in under_way if len(paths) <= FEW else ():
            pygame.draw.line(canvas, pale, heads[i], goals[i], 3)
        for i in under_way:
            pygame.draw.circle(canvas, faint, goals[i].tolist(), radius / 1.6, 2)
        for path, look in zip(paths, looks.tolist(), strict=True):
            pygame.draw.lines(canvas, _TAILS[look], False, path.tolist(), width)
        for head, look in zip(heads, looks.tolist(), strict=True):
            pygame.draw.circle(canvas, _COLOURS[look], head.tolist(), radius)
        for i in np.flatnonzero(now.stalled).tolist():
            pygame.draw.circle(canvas, INK, heads[i], radius + 2, 3)
        for head, tilt in zip(heads, now.state[:, 4].tolist(), strict=True) if self._tilts(radius) else ():
            arm = Vector2(0.8 * radius, 0).rotate_rad(-tilt)
            pygame.draw.line(canvas, FLOOR, Vector2(*head) - arm, Vector2(*head) + arm, width // 2 + 1)
        self._draw_captions(now)

    def _tilts(self, radius: float) -> bool:
        return isinstance(self._arena.robot, Quadrotor) and radius > 6

    def _draw_captions(self, now: Moment) -> None:
        counts = f"{now.arrived.sum():,} of {len(now.state):,} arrived     {np.sum(now.stalled):,} stalled"
        self._text(counts, 24, INK, "center", (self.width / 2, 21))
        touching = now.contact.sum()
        self._text(f"{touching:,} in contact", 24, RED if touching else INK, "midright", (self.width - BORDER + 3, 21))
        x, y = BORDER + 4, self.width + 39
        for name, colour, ring in (*((*entry, 0) for entry in LEGEND.items()), ("stalled", INK, 2), ("goal", FAINT, 1)):
            self._disc(colour, Vector2(x, y), 6, ring)
            self._text(name, 18, INK, "midleft", (x + 11, y))
            x += 34 + self._fonts[18].size(name)[0] // OVERSAMPLING

    def _points(self, positions: Any) -> Any:
        """On the oversampled canvas. Lists draw faster, but made all at once they set off the garbage collector."""
        return OVERSAMPLING * (positions * [self._scale, -self._scale] + self._pixel((0, 0)))
