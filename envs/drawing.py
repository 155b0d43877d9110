"""The picture of one robot in its arena."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from pygame import Vector2

from .arena import GOAL_RADIUS, ROBOT_RADIUS
from .canvas import AMBER, BLUE, BORDER, FAINT, FLOOR, GREEN, INK, LOOKS, PALE_GREEN, PURPLE, RED, Canvas
from .moment import Moment
from .robots import Quadrotor, Unicycle

LILAC = "#c77dd1"  # paler than where the guard acts
ARROW_LENGTH = 56  # pixels for an action of 1


class ArenaView(Canvas):
    width = 480

    def _draw(self, trail: Sequence[Moment]) -> None:
        for colour, share in ((GREEN, 1.0), (PALE_GREEN, 0.88), (GREEN, 0.22)):
            self._disc(colour, self._pixel(trail[-1].state[self._arena.goal]), share * GOAL_RADIUS * self._scale)
        self._draw_trail(trail)
        self._draw_plan(trail[-1])
        clearance = self._draw_margin(trail[-1])
        self._draw_robot(trail[-1])
        self._draw_captions(trail, clearance)

    def _draw_trail(self, trail: Sequence[Moment]) -> None:
        for before, after in pairwise(trail):
            self._line(LOOKS[after.status][1], self._pixel(before.state), self._pixel(after.state), 3)

    def _draw_plan(self, now: Moment) -> None:
        """Where the backup would take the robot from here, and a ring where it would end."""
        if now.plan is not None and np.isfinite(now.plan).all():
            for before, after in pairwise(now.plan[1:]):
                self._line(LILAC, self._pixel(before), self._pixel(after), 1.5)
            self._disc(LILAC, self._pixel(now.plan[-1]), ROBOT_RADIUS * self._scale, 1)

    def _draw_margin(self, now: Moment) -> float:
        """A dotted line to the nearest surface. Returns the clearance."""
        position, discs = now.state[:2], now.state[self._arena.obstacles].reshape(-1, 3)
        margins = self._arena.h0(torch.from_numpy(now.state))
        nearest, clearance = int(margins.argmin()), float(margins.min())
        towards = np.vstack([discs[:, :2] - position, np.eye(2), -np.eye(2)])[nearest]
        towards = towards / (np.linalg.norm(towards) + 1e-9)
        for distance in np.arange(ROBOT_RADIUS + clearance, ROBOT_RADIUS, -6 / self._scale):
            self._disc(FAINT, self._pixel(position + distance * towards), 1.2)
        return clearance

    def _draw_robot(self, now: Moment) -> None:
        centre, radius = self._pixel(now.state), ROBOT_RADIUS * self._scale
        frame = self._arena.robot.frame(torch.from_numpy(now.state[self._arena.body])).numpy()
        across = Vector2(1, 0).rotate_rad(-now.state[4]) if isinstance(self._arena.robot, Quadrotor) else None
        if now.contact:
            self._disc(RED, centre, 2 * radius, 2)
        for action, colour, width in ((now.nominal, FAINT, 5), (now.executed, LOOKS[now.status][1], 2.5)):
            shown = np.clip(action, -1.5, 1.5) * np.ones(2)
            if across:  # each rotor's thrust
                for side, thrust in zip((-1, 1), shown + 1, strict=True):
                    self._arrow(
                        colour, centre + side * radius * across, across.rotate(-90) * thrust * ARROW_LENGTH / 2, width
                    )
            else:
                x, y = shown @ frame
                self._arrow(colour, centre, ARROW_LENGTH * Vector2(x, -y), width)
        self._disc(RED if now.contact else INK, centre, radius)
        if across:
            self._line(FLOOR, centre - 0.75 * radius * across, centre + 0.75 * radius * across, 2.5)
        if isinstance(self._arena.robot, Unicycle):
            self._line(FLOOR, centre, centre + 0.75 * radius * Vector2(frame[0, 0], -frame[0, 1]), 2.5)

    def _draw_captions(self, trail: Sequence[Moment], clearance: float) -> None:
        now = trail[-1]
        label, colour = LOOKS[now.status] if len(trail) > 1 else ("ready", FAINT)
        if now.contact:
            label, colour = "crashed", RED
        elif now.arrived:
            label, colour = "arrived", GREEN
        elif now.stalled:
            label = "stalled"
        badge = self.width - BORDER - 56, 20
        self._box(colour, Vector2(badge), Vector2(120, 26), 13)
        self._text(label, 24, FLOOR, "center", badge)
        self._text(f"margin {clearance:.3f} m", 24, INK if clearance >= 0 else RED, "midleft", (160, 21))

        y = self.width + 39
        for x, name, shade, width in ((14, "proposed", FAINT, 5), (112, "executed:", INK, 2.5)):
            self._arrow(shade, Vector2(x, y), Vector2(24, 0), width)
            self._text(name, 18, INK, "midleft", (x + 29, y))
        for x, name, shade in ((210, "unchanged", BLUE), (310, "corrected", AMBER), (402, "guard", PURPLE)):
            self._line(shade, Vector2(x, y), Vector2(x + 14, y), 4)
            self._text(name, 18, INK, "midleft", (x + 21, y))
