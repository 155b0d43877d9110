"""The two barriers, as formulas that give the rows A u ≤ b for one state."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from .systems import Model
from .systems.model import full_action


class Barrier(Protocol):
    def rows(
        self, model: Model, degrees: tuple[int, ...], x: Tensor, h: Tensor, cap: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A and b at x, where h is h0(x) less any room that the caller wants kept. See `braking_rates` for the cap."""

    def links(self, degree: int) -> int:
        """How many time derivatives of a margin of this relative degree its row holds."""

    def lookahead(self, links: int) -> Tensor:
        """The sum of the links' time constants, which says from how far away a row can bind."""


def default_rate(dt: float) -> float:
    """How fast a margin may shrink, per second.

    Past about 0.5/dt a chain of two gains overshoots at the samples. At small steps that rate would leave
    all the braking to the guard, so it grows only as 1/√dt, down to a time constant of ten steps.
    """
    return min(max(1 / math.sqrt(dt), 0.1 / dt), 0.5 / dt)


def braking_rates(model: Model, degrees: tuple[int, ...], x: Tensor, h: Tensor) -> Tensor:
    """For each margin, the largest gain at which its row asks for no more braking than the bounds allow.

    A row with gains α first binds at a speed of αh/2. With α = √(2a/h), where a is the most that the inputs can add to
    ḧ, that is a quarter of the way into the braking distance. Higher orders scale alike; the first needs no braking.
    """
    rates, margin = torch.full((model.k,), math.inf), model.drift_rate(model.h0)
    for degree in range(2, max(degrees) + 1):
        drift, along_g = model.rates(margin, x)
        ends = torch.stack([along_g * bound.clamp(-1e30, 1e30) for bound in (model.low(x), model.high(x))])
        least, most = ends.amin(dim=0).sum(dim=1), ends.amax(dim=0).sum(dim=1)
        # A drift that helps may not last, and one that overwhelms the inputs leaves them some say all the same.
        authority = torch.maximum(torch.minimum(drift + most, (most - least) / 2), most.abs() / 10)
        rate = (2 * authority / (h.abs() + 1e-100)).clamp(min=1e-12) ** (1 / degree)
        rates = torch.where(torch.tensor([each == degree for each in degrees]), rate, rates)
        margin = model.drift_rate(margin)
    return rates


@dataclass(frozen=True)
class ChainedBarrier:
    """ψ₀ = h and ψᵢ = ψ̇ᵢ₋₁ + αᵢψᵢ₋₁ until the action appears; the row is ψ ≥ 0 for the last of them."""

    alpha: tuple[float, ...] | Tensor

    def rows(
        self, model: Model, degrees: tuple[int, ...], x: Tensor, h: Tensor, cap: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        A, b = torch.zeros(model.k, model.m), torch.zeros(model.k)
        margin, along_f, alpha = model.h0, [h], self._gains(max(1, *degrees))
        for degree in range(1, max(degrees) + 1):
            drift, along_g = model.rates(margin, x)
            along_f.append(drift)
            chain = along_f  # ψ and its derivatives along f, one fewer with each link
            for link in range(degree):
                gain = alpha[link] if cap is None else torch.minimum(alpha[link], cap)
                chain = [rate + gain * value for value, rate in pairwise(chain)]
            ends_here = torch.tensor([each == degree for each in degrees])
            A = torch.where(ends_here[:, None], -along_g, A)
            b = torch.where(ends_here, chain[0], b)
            margin = model.drift_rate(margin)
        return A, b

    def links(self, degree: int) -> int:
        return degree

    def lookahead(self, links: int) -> Tensor:
        return self._gains(links)[:links].reciprocal().sum()

    def _gains(self, least: int) -> Tensor:
        alpha = _double(self.alpha).reshape(-1)
        return alpha.expand(max(least, len(alpha)))


@dataclass(frozen=True)
class ScaledBarrier:
    """B = s/h with s = 1 + δ·tanh(κq) and q = ∇h·f; the row is Ḃ ≤ γB.

    Multiplied by h², that is h·ṡ − s·ḣ ≤ γ·s·h, which has no pole. With |h| as the first factor it also
    holds outside the safe set, where it asks s·h to rise to zero at the rate γ.

    With no κ given, that factor is |h| + ε and κ = 1/(2γ(|h| + ε)), which suits margins in any units. The
    row's gain on q would grow as 1/h and chatter at the samples; ε, about the distance that one step of full
    action commits the system to, caps it at critical damping.
    """

    gamma: float | Tensor
    delta: float | Tensor
    kappa: float | Tensor | None

    def rows(
        self, model: Model, degrees: tuple[int, ...], x: Tensor, h: Tensor, cap: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        q, h_along_g = model.rates(model.h0, x)
        q_along_f, q_along_g = model.rates(model.drift_rate(model.h0), x)
        distance, gamma, delta = h.abs() + 1e-100, _double(self.gamma), _double(self.delta)
        gamma = gamma if cap is None else torch.minimum(gamma, cap / 2)
        if self.kappa is None:
            epsilon = q_along_g.abs() @ full_action(model, x, 1.0) * (model.dt / gamma)
            distance = distance + torch.where(torch.tensor([degree > 1 for degree in degrees]), epsilon, 0.0)
        kappa = 1 / (2 * gamma * distance) if self.kappa is None else _double(self.kappa)
        squashed = torch.tanh((kappa * q).clamp(-10, 10))  # unclamped, sech² rounds to 0 and the row is lost
        s = 1 + delta * squashed
        slope = distance * kappa * delta * (1 - squashed**2)
        A = slope[:, None] * q_along_g - s[:, None] * h_along_g
        return A, s * (gamma * h + q) - slope * q_along_f

    def links(self, degree: int) -> int:
        return 2

    def lookahead(self, links: int) -> Tensor:
        return _double(self.gamma).reciprocal().sum()


def _double(gain: Any) -> Tensor:
    return gain.to("cpu", torch.float64) if isinstance(gain, Tensor) else torch.tensor(gain)
