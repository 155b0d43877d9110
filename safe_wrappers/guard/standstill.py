"""A terminal set for systems that their inputs can stop and hold: the way to an exact equilibrium, and that point.

Some entries are speeds: where they are zero, the graph shows that whatever no input pushes stands still. Two arguments
then bound all further motion. Either an action exists that zeroes the speeds in one step, and another that holds them
there (Krawczyk's test, which is Brouwer's theorem on a box); or the speeds decay with no input, at a least rate.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._arrays import Flags
from .._runtime.interval import Interval
from ..systems import Backend, Model
from ..systems.model import constant, finite_or
from ..systems.structure import Structure
from .linear import inverse


@dataclass(frozen=True, eq=False)
class Standstill:
    """Attributes:
    speeds: The entries that are zero at rest.
    balanced: The entries whose change the inputs must cancel.
    idles: Whether it rests with no input, so that only the speeds need be balanced, and only to stop.
    free: The entries that neither the dynamics nor the action bounds depend on.
    """

    structure: Structure
    speeds: Flags
    balanced: Flags
    idles: bool
    free: Flags

    @staticmethod
    def of(backend: Backend, structure: Structure) -> "Standstill | None":
        model, relevant = backend.model, structure.relevant
        carried = relevant & ~structure.pushed

        def still(speeds: Flags) -> list[Flags]:
            """Where the flow is, under any action; where the model is; and where it is with no input."""
            return np.split(backend.facts(partial(_at_rest, speeds=speeds), model.n + model.m).vanishes, 3)

        speeds = structure.pushed & structure.feeds[carried].any(axis=0)
        if not still(speeds)[0][carried].all():
            return None
        for entry in np.flatnonzero(speeds):
            if still(fewer := speeds & (np.arange(model.n) != entry))[0][carried].all():
                speeds = fewer
        _, always, idly = still(speeds)
        free = ~relevant | ~backend.facts(_dynamics, model.n + model.m).reads[:, : model.n].any(axis=0)
        if idly[relevant].all() and (not model.choices or (0.0,) * model.m in model.choices):
            return Standstill(structure, speeds, speeds, True, free)
        balanced = speeds | (relevant & ~always)
        if balanced.sum() > model.m or model.choices:
            return None
        return Standstill(structure, speeds, balanced, False, free)

    def __call__(
        self, model: Model, x: Tensor, u: Tensor, tolerance: Tensor, resting: Tensor
    ) -> tuple[Interval, Tensor]:
        """A box that the system need never leave, and whether that is proved. u is the backup's last action."""
        # The proofs bound the model over a trial box, sized by what still moves, and must then stay inside it.
        speeds = constant(self.speeds)
        excess = torch.where(speeds, x.abs() / tolerance, 0.0).max()
        travel = torch.where(constant(self.structure.relevant), model.dt * model.change_at(torch.cat([x, u])), 0.0)
        unrest = torch.maximum(excess, (travel.abs() / tolerance).max()).clamp(1e-3, 0.5)
        radius = torch.where(speeds, 2 * (excess if self.idles else excess + unrest), 8 * unrest) * tolerance
        trial = Interval.around(torch.where(speeds, 0.0, x), radius)
        trial = trial.where(constant(self.structure.moving), Interval(x, x))
        box, proved = Interval(x, x), torch.tensor(False)
        if self.balanced.any() and not model.choices:
            box, proved = self._stop(model, x, u, tolerance, trial)
            proved = proved & resting & self._fits(box, trial)
        if self.idles:
            coast, coasts = self._coast(model, x, tolerance, excess, trial)
            coasts = coasts & (resting | (u == 0).all()) & self._fits(coast, trial)
            may_idle = model.allowed(trial).contains(Interval.around(torch.zeros(model.m))).all()
            box, proved = box.where(proved, coast), (proved | coasts) & may_idle
        if model.step:  # the path bows out from the chord
            velocities = model.calculus.bounds(model.velocity_at, trial.beside(Interval(u, u)))
            box = box.widened(model.dt / 4 * velocities.width)
        return box, proved

    def _fits(self, box: Interval, trial: Interval) -> Tensor:
        return (trial.contains(box) | constant(self.free)).all()

    def _stop(self, model: Model, x: Tensor, u: Tensor, tolerance: Tensor, trial: Interval) -> tuple[Interval, Tensor]:
        balanced, speeds, calculus = np.flatnonzero(self.balanced).tolist(), constant(self.speeds), model.calculus
        allowed, inputs = model.allowed(trial), torch.eye(model.n + model.m)[:, model.n :]
        # The inputs' right inverse, which leaves alone those that are at a bound.
        spare = finite_or(torch.minimum(u - allowed.low, allowed.high - u), 1 + u.abs()).clamp(min=0)
        gains = model.derivative(model.change_at, torch.cat([x, u]), inputs)[balanced] * spare
        steering = spare[:, None] * gains.T @ inverse(gains @ gains.T)

        held = trial.beside(Interval(u, u))
        rates = calculus.bounds(model.change_at, held)
        if model.step:  # the state is taken off its own successor, which only the mean-value form sees
            axes = torch.diag(held.width / 2)[:, : model.n]
            changes = calculus.slopes(model.change_at, held, Interval(axes, axes)).size.sum(dim=1)
            rates = Interval.around(model.change_at(held.middle), changes)
        # With u + steering·y as the action, y ↦ y − (rate − wanted rate) maps |y| ≤ radius into itself.
        residual = (rates.size + torch.where(speeds, x.abs() / model.dt, 0.0))[balanced]
        radius = 2 * residual + 0.1 * (residual / tolerance[balanced]).max() * tolerance[balanced]
        nudge = steering.abs() @ radius
        actions = Interval.around(u, nudge)
        slopes = calculus.slopes(model.change_at, trial.beside(actions), Interval(inputs, inputs))
        middle, spread = slopes.middle[balanced], slopes.width[balanced] / 2
        contraction = (torch.eye(len(balanced)) - middle @ steering).abs() + spread @ steering.abs()
        exists = (residual + contraction @ radius <= radius).all() & allowed.contains(actions).all()

        # An entry whose rate varies by w, and whose change over the step is known, strays s(1 − s)·dt·w from the chord.
        stray = model.dt * (rates.width + slopes.width @ nudge)
        below, above = (torch.minimum((v + stray).relu(), v.relu() + stray / 4) for v in (-x, x))
        travel = torch.where(constant(self.balanced), stray / 4, model.dt * (rates.size + slopes.size @ nudge))
        return Interval(-below, above).where(speeds, Interval.around(x, travel)), exists

    def _coast(
        self, model: Model, x: Tensor, tolerance: Tensor, excess: Tensor, trial: Interval
    ) -> tuple[Interval, Tensor]:
        if not (speeds := np.flatnonzero(self.speeds).tolist()):
            return Interval(x, x), torch.tensor(True)

        idle, directions = torch.zeros(model.m), torch.eye(model.n + model.m)[:, speeds]
        slopes = model.calculus.slopes(
            model.change_at, trial.beside(Interval(idle, idle)), Interval(directions, directions)
        )
        # Diagonal dominance makes the largest speed, in units of its tolerance, decay at least this fast.
        own, scale = slopes[speeds, list(range(len(speeds)))], tolerance[speeds]
        others = torch.where(torch.eye(len(speeds)) > 0, 0.0, slopes[speeds].size) @ scale / scale
        overshoot = -2 / model.dt - own.low if model.step else own.high
        decay = -(torch.maximum(own.high, overshoot) + others).max()
        keeps_sign = (others == 0).all() & ((own.low >= -1 / model.dt).all() | (model.step is None))
        slowing = Interval.spanning(x, 0 * x).where(keeps_sign, Interval.around(0 * x, excess * tolerance))
        travel = torch.where(excess == 0, 0.0, slopes.size @ (excess * scale) / decay)
        return slowing.where(constant(self.speeds), Interval.around(x, travel)), (decay > 0) | (excess == 0)


def _dynamics(model: Model, row: Tensor) -> Tensor:
    return torch.cat([model.velocity_at(row), model.change_at(row), model.limits(row[: model.n])])


def _at_rest(model: Model, row: Tensor, speeds: Flags) -> Tensor:
    row = torch.cat([torch.where(constant(speeds), 0.0, row[: model.n]), row[model.n :]])
    idle = torch.cat([row[: model.n], torch.zeros(model.m)])
    return torch.cat([model.velocity_at(row), model.change_at(row), model.change_at(idle)])
