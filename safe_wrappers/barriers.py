"""Control barrier functions (CBFs), as formulas that give the rows A u ≤ b for one state."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ._runtime.compiler import Untraceable
from ._runtime.precision import in_double
from .systems import AnySystem, Model, System
from .systems.model import full_action
from .systems.structure import probe_states


class Barrier(ABC):
    def gains(self) -> dict[str, Any]:
        return dict(vars(self))

    @abstractmethod
    def rows(
        self, model: Model, degrees: tuple[int, ...], x: Tensor, h: Tensor, cap: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A and b at x, where h is h0(x) less any room that the caller wants kept.

        `degrees` are the margins' relative degrees. See `braking_rates` for the cap.
        """

    def links(self, degree: int) -> int:
        """For swarms: how many time derivatives of a margin of this relative degree its row holds."""
        raise NotImplementedError

    def lookahead(self, links: int) -> Tensor:
        """For swarms: the sum of the links' time constants, which says from how far away a row can bind."""
        raise NotImplementedError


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
    rates, margin = torch.full((model.k,), math.inf), model.lie_f(model.h0)
    for degree in range(2, max(degrees) + 1):
        drift, along_g = model.lie_derivatives(margin, x)
        ends = torch.stack([along_g * bound.clamp(-1e30, 1e30) for bound in (model.low(x), model.high(x))])
        least, most = ends.amin(dim=0).sum(dim=1), ends.amax(dim=0).sum(dim=1)
        # A drift that helps may not last, and one that overwhelms the inputs leaves them some say all the same.
        authority = torch.maximum(torch.minimum(drift + most, (most - least) / 2), most.abs() / 10)
        rate = (2 * authority / (h.abs() + 1e-100)).clamp(min=1e-12) ** (1 / degree)
        rates = torch.where(torch.tensor([each == degree for each in degrees]), rate, rates)
        margin = model.lie_f(margin)
    return rates


@dataclass(frozen=True)
class HighOrderCBF(Barrier):
    """ψ₀ = h and ψᵢ = ψ̇ᵢ₋₁ + αᵢψᵢ₋₁ until the action appears; the row is ψ ≥ 0 for the last of them."""

    alpha: tuple[float, ...] | Tensor

    def rows(
        self, model: Model, degrees: tuple[int, ...], x: Tensor, h: Tensor, cap: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        A, b = torch.zeros(model.k, model.m), torch.zeros(model.k)
        margin, along_f, alpha = model.h0, [h], self._gains(max(1, *degrees))
        for degree in range(1, max(degrees) + 1):
            drift, along_g = model.lie_derivatives(margin, x)
            along_f.append(drift)
            chain = along_f  # ψ and its derivatives along f, one fewer with each link
            for link in range(degree):
                gain = alpha[link] if cap is None else torch.minimum(alpha[link], cap)
                chain = [rate + gain * value for value, rate in pairwise(chain)]
            ends_here = torch.tensor([each == degree for each in degrees])
            A = torch.where(ends_here[:, None], -along_g, A)
            b = torch.where(ends_here, chain[0], b)
            margin = model.lie_f(margin)
        return A, b

    def links(self, degree: int) -> int:
        return degree

    def lookahead(self, links: int) -> Tensor:
        return self._gains(links)[:links].reciprocal().sum()

    def _gains(self, least: int) -> Tensor:
        alpha = _double(self.alpha).reshape(-1)
        return alpha.expand(max(least, len(alpha)))


@dataclass(frozen=True)
class ScaledReciprocalCBF(Barrier):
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
        q, h_along_g = model.lie_derivatives(model.h0, x)
        q_along_f, q_along_g = model.lie_derivatives(model.lie_f(model.h0), x)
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


@dataclass(frozen=True, eq=False)
class CustomCBF(Barrier):
    """A user's function, or a module whose parameters are then the gains."""

    barrier: Callable[[Model, Tensor, Tensor], tuple[Tensor, Tensor]]

    @staticmethod
    def of(barrier: Any, system: AnySystem) -> "CustomCBF":
        try:
            inspect.signature(getattr(barrier, "forward", barrier)).bind("model", "x", "h")
        except TypeError as reason:
            raise TypeError(f"barrier must be a function (model, x, h) → (A, b), but: {reason}.") from None
        if not isinstance(system, System):
            raise TypeError("A swarm must know from how far its rows can bind. Use DYSFilter or ScaledFilter.")
        custom, model = CustomCBF(barrier), system.backend().model
        with torch.no_grad():
            margins = ((x, model.h0(x)) for x in torch.from_numpy(probe_states(model.n, 18)))
            tried = [custom.rows(model, (), x, h, None) for x, h in margins if (h > 0).all()]
        if tried and (lost := ~torch.stack([(A.sum(dim=1) + b).isfinite() for A, b in tried]).any(dim=0)).any():
            raise ValueError(
                f"The barrier's row for margin {int(lost.nonzero()[0])} is not finite at any safe state that was "
                "tried, so it would never act. Look for a division by zero, or a root or log of a negative number."
            )
        return custom

    def gains(self) -> dict[str, Any]:
        named = self.barrier.named_parameters() if isinstance(self.barrier, torch.nn.Module) else ()
        return {name.replace(".", "_"): gain for name, gain in named}

    def rows(
        self, model: Model, degrees: tuple[int, ...], x: Tensor, h: Tensor, cap: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        def side_by_side(x: Tensor, h: Tensor) -> Tensor:
            try:
                given: Any = self.barrier(model, x, h)
            except Untraceable as reason:
                raise ValueError(f"The barrier cannot be compiled: {reason}.") from reason
            shapes = [tuple(getattr(each, "shape", ())) for each in given] if isinstance(given, tuple | list) else None
            if shapes != [(model.k, model.m), (model.k,)]:
                raise ValueError(
                    f"The barrier must return A of shape {(model.k, model.m)} and b of shape {(model.k,)}, a row for "
                    f"each margin, but returned {f'shapes {shapes}' if shapes else f'one {type(given).__name__}'}."
                )
            if not all(isinstance(each, Tensor) for each in given):
                raise ValueError("The barrier must return torch tensors, so that it can be compiled. Do not use NumPy.")
            return torch.cat([given[0], given[1][:, None]], dim=1)

        both = in_double(side_by_side)(x, h)
        return both[:, :-1], both[:, -1]


def _double(gain: Any) -> Tensor:
    return gain.to("cpu", torch.float64) if isinstance(gain, Tensor) else torch.tensor(gain)
