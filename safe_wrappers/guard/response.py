"""What errors become under a linear closed loop Φ: sums and envelopes of |CΦᵏ| that hold for every k."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._arrays import Floats

DOUBLINGS = 10  # of the steps whose responses are taken one by one; later ones are bounded by those
UNBOUNDED = 1e100
DECAYS = np.r_[1 - np.geomspace(0.98, 1e-3, 40), 1.0, 1.003, 1.01, 1.03]


@dataclass(frozen=True, eq=False)
class Response:
    """Attributes:
    first: (steps, outputs, t), CΦᵏ for the first N steps.
    power: Φᴺ.
    """

    first: Floats
    power: Floats

    @staticmethod
    def of(outputs: Floats, closed: Floats) -> "Response":
        first, power = outputs[None], closed
        for _ in range(DOUBLINGS):
            first, power = np.concatenate([first, _capped(first @ power)]), _capped(power @ power)
        return Response(first, power)

    @property
    def dies_out(self) -> bool:
        return not self._squares[-1].any() and self.total().max() < 1e9 * np.abs(self.first).sum(axis=0).max()

    def total(self, pushes: Floats | None = None, steps: int | None = None) -> Floats:
        """Σ|CΦᵏ·pushes| over at least some steps, or over all time. By default each entry is pushed by one."""
        pushes = np.eye(len(self.power)) if pushes is None else pushes
        total, own = np.abs(self.first[:steps] @ pushes).sum(axis=0), np.abs(self.first).sum(axis=0)
        for power in self._powers(steps):  # the next N responses are the first N, times the N-th power
            total, own = _capped(total + own @ np.abs(power @ pushes)), _capped(own + own @ np.abs(power))
        return np.array(total)

    def peak(self, steps: int | None = None) -> Floats:
        """The largest |CΦᵏ|, likewise."""
        peak: Floats = np.abs(self.first[:steps]).max(axis=0)
        for power in self._powers(steps):
            peak = np.maximum(peak, _capped(peak @ np.abs(power)))
        return peak

    def envelope(self, weights: Floats, steps: int) -> tuple[Floats, Floats]:
        """E, and a rate λ for each row, with |CΦᵏ| ≤ Eλᵏ. It has the least weighted sum over some steps."""
        ages, rows = np.arange(len(self.first))[:, None, None], np.arange(self.first.shape[1])
        with np.errstate(all="ignore"):
            logs = np.log(np.abs(self.first))
            heights = _capped(np.exp([(logs - ages * np.log(decay)).max(axis=0) for decay in DECAYS]))
            best = (heights @ weights * _capped(DECAYS[:, None] ** np.arange(steps)).sum(axis=1)[:, None]).argmin(
                axis=0
            )
            height = heights[best, rows]
            # The bound on each N steps then implies the bound on the next N.
            needed = np.nan_to_num(height @ np.abs(self.power) / height).max(axis=1) ** (1 / len(self.first))
        decay = np.maximum(DECAYS[best], needed)
        flat = (decay > 1) & self.dies_out
        return np.where(flat[:, None], self.peak(), height), np.where(flat, 1.0, decay)

    @cached_property
    def _squares(self) -> list[Floats]:
        """Φᴺ, Φ²ᴺ, Φ⁴ᴺ, …, up to more steps than will ever be taken, or until they are zero."""
        powers = [self.power]
        while len(powers) < 54 and powers[-1].any():
            powers.append(_capped(powers[-1] @ powers[-1]))
        return powers

    def _powers(self, steps: int | None) -> list[Floats]:
        return [power for i, power in enumerate(self._squares) if steps is None or len(self.first) << i < steps]


def _capped(values: Floats) -> Floats:
    return np.nan_to_num(values, nan=UNBOUNDED).clip(-UNBOUNDED, UNBOUNDED)
