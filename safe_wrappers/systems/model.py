"""The model as formulas see it, and the records that formulas pass around.

A formula is a plain torch function of a `Model` and one flat float64 vector, with no Python branch on a
tensor's value. A backend either compiles it or maps it over a batch in torch, so it is written once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from .._arrays import Flags, Floats
from .._runtime.interval import Interval

StateFunction: TypeAlias = Callable[[Tensor], Tensor]
Formula: TypeAlias = Callable[["Model", Tensor], Tensor]


class Calculus(Protocol):
    """What a formula may ask about a function of one vector. Given a box, the function must use no other variable."""

    proves: bool
    """Whether the bounds come from a graph. With none, they are estimates from the middle of the box."""

    def derivative(self, function: StateFunction, x: Tensor, directions: Tensor) -> Tensor:
        """The Jacobian at x, times a matrix of directions."""

    def bounds(self, function: StateFunction, box: Interval) -> Interval:
        """On its values over a box."""

    def slopes(self, function: StateFunction, box: Interval, directions: Interval) -> Interval:
        """Bounds on `derivative` over a box. They are infinite where the function may jump."""

    def when(self, flags: Tensor, values: Tensor) -> Tensor:
        """`torch.where(flags, values, 0)`, for which machine code skips the work behind values that are not wanted."""


@dataclass(frozen=True)
class Model:
    """ẋ = f(x) + g(x)u with n state entries, m inputs and k margins.

    `backup` gives the actions of the user's `backups` controllers, end to end.
    `branches` is h0 with each `min` of several margins taken apart, as far as its graph shows them.
    `disturbance` has a bound per state entry and `choices` a row per allowed action; each is empty if not given.
    """

    n: int
    m: int
    k: int
    dt: float
    f: StateFunction
    g: StateFunction
    h0: StateFunction
    low: StateFunction
    high: StateFunction
    step: Callable[[Tensor, Tensor], Tensor] | None
    backup: StateFunction | None
    backups: int
    branches: StateFunction
    calculus: Calculus
    disturbance: tuple[float, ...]
    choices: tuple[tuple[float, ...], ...]

    def velocity(self, x: Tensor, u: Tensor) -> Tensor:
        return self.f(x) + self.g(x) @ u

    def velocity_at(self, row: Tensor) -> Tensor:
        """For a state and an action, end to end."""
        return self.velocity(row[: self.n], row[self.n :])

    def change_at(self, row: Tensor) -> Tensor:
        """The same, or for a model with a `step`, the change over that step per second."""
        x, u = row[: self.n], row[self.n :]
        return (self.step(x, u) - x) / self.dt if self.step else self.velocity(x, u)

    def limits(self, x: Tensor) -> Tensor:
        return torch.cat([self.low(x), self.high(x)])

    def allowed(self, box: Interval) -> Interval:
        """The actions that are within the bounds throughout a box."""
        limits = self.calculus.bounds(self.limits, box)
        return Interval(limits.high[: self.m], limits.low[self.m :])

    def derivative(self, function: StateFunction, x: Tensor, directions: Tensor) -> Tensor:
        return self.calculus.derivative(function, x, directions)

    def jacobian(self, function: StateFunction, x: Tensor) -> Tensor:
        return self.derivative(function, x, torch.eye(self.n))

    def lie_f(self, function: StateFunction) -> StateFunction:
        """The Lie derivative of a function along f."""
        return lambda x: self.derivative(function, x, self.f(x)[:, None])[:, 0]

    def lie_derivatives(self, function: StateFunction, x: Tensor) -> tuple[Tensor, Tensor]:
        """The Lie derivatives of a function along f and along g, at x."""
        both = self.derivative(function, x, torch.cat([self.f(x)[:, None], self.g(x)], dim=1))
        return both[:, 0], both[:, 1:]


def margins_at(model: Model, x: Tensor) -> Tensor:
    return model.h0(x)


def constant(values: Floats | Flags) -> Tensor:
    """An array as a tensor that is compiled in."""
    return torch.tensor(values.tolist(), dtype=torch.bool if values.dtype == bool else None).reshape(values.shape)


def finite_or(values: Tensor, default: Tensor | float) -> Tensor:
    return torch.where(values.abs() < math.inf, values, default)


def full_action(model: Model, x: Tensor, unbounded: float) -> Tensor:
    """The largest size of each input, or `unbounded` where it has no bound."""
    return finite_or(torch.maximum(model.low(x).abs(), model.high(x).abs()), unbounded)
