"""Finding, from the margin between two agents, where an agent is and how far the margin reaches."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._arrays import Flags, Floats, Ints
from .._runtime.interval import Interval
from .model import Model
from .system import System

SIZES = 8.0 ** np.arange(-4, 9)  # at which the first cells meet
PRECISION, SPARE, MAX_CELLS = 1.02, 1.05, 200_000
MAX_STRETCH = 4.0


@dataclass(frozen=True)
class Contact:
    """Attributes:
    position: The state entries that say where an agent is. With none, every pair is compared.
    reach: Beyond this distance between two positions, the pair's margins are positive.
    stretch: How much further away its rows can bind than those of a plain distance: 2 for a squared one.
    """

    position: tuple[int, ...] = ()
    reach: float = math.inf
    stretch: float = 2.0


class ContactProbe:
    """Measures a pair's `Contact`, and again whenever a tensor in its margin changes."""

    def __init__(self, pair: System, position: Sequence[int] | None, reach: float | None) -> None:
        n = pair.state_dim // 2
        if (position is None) != (reach is None):
            raise ValueError("position= and reach= go together. Pass both, or neither to have them found.")
        self._given = None
        if position is not None and reach is not None:
            indices = np.asarray(position)
            valid = indices.ndim == 1 and indices.dtype.kind in "iu" and ((indices >= 0) & (indices < n)).all()
            if not valid or not 1 <= len(set(position)) == len(position) <= 3:
                raise ValueError(f"position must list one to three state indices from 0 to {n - 1}, not {position!r}.")
            if not 0 < reach < math.inf:
                raise ValueError(f"reach must be a positive, finite distance, but is {reach}.")
            self._given = Contact(tuple(indices.tolist()), float(reach))
        self._pair = pair
        self._fingerprint: object = None
        self._contact = Contact()

    def contact(self) -> Contact:
        backend = self._pair.backend()
        if (fingerprint := (backend, backend.fingerprint())) != self._fingerprint:
            self._contact, self._fingerprint = self._measure(), fingerprint
        return self._contact

    def _measure(self) -> Contact:
        n, given, backend = self._pair.state_dim // 2, self._given, self._pair.backend()
        reads = self._pair.structure.reads.max(axis=0)
        position = np.flatnonzero(reads[:n] | reads[n:])
        if len(position) > 3 or not backend.once(_shifted, lambda: backend.facts(_shifted, 3 * n)).vanishes.all():
            return given or Contact()
        furthest, surely = self._extent(position)
        if given and set(given.position) == set(position.tolist()) and given.reach < surely:
            raise ValueError(f"reach is {given.reach}, but the pair's margin is negative at {surely:.6g}. Raise it.")
        if given or not 0 < furthest < math.inf:  # never unsafe, or unsafe far away, as with a tether
            return given or Contact()
        reach = SPARE * furthest
        return Contact(tuple(position.tolist()), reach, min(max(self._stretch(position, reach), 1.0), MAX_STRETCH))

    def _extent(self, position: Ints) -> tuple[float, float]:
        """A distance beyond which the margins are proved positive, and one at which they are seen not to be.

        Cells cover every offset. Those that are not proved clear, and may reach further than is seen, are cut up.
        """
        axes, n = len(position), self._pair.state_dim
        bound = self._pair.backend().routine(_lower_bounds, 2 * n)
        edges = np.r_[-np.inf, -(SIZES[::-1]), SIZES, np.inf]
        cells = np.array(list(itertools.product(itertools.pairwise(edges), repeat=axes))).transpose(0, 2, 1)
        halves, surely, furthest = np.array(list(itertools.product((False, True), repeat=axes))), 0.0, 0.0

        def is_clear(low: Floats, high: Floats) -> Flags:
            table = np.zeros((len(low), 2, n))
            table[:, 0, position], table[:, 1, position] = low, high
            return np.array((bound(table.reshape(len(low), 2 * n)) > 0).all(axis=1))

        while len(cells := cells[~is_clear(cells[:, 0], cells[:, 1])]):
            reaches = np.linalg.norm(np.abs(cells).max(axis=1), axis=1)
            if len(cells) > MAX_CELLS or reaches.max() in (math.inf, 0.0):
                return max(furthest, reaches.max()), surely
            middles = cells.mean(axis=1)
            surely = np.linalg.norm(middles[~is_clear(middles, middles)], axis=1).max(initial=surely)
            settled = (reaches <= PRECISION * surely) | (np.ptp(cells, axis=1).max(axis=1) <= 1e-3 * reaches + 1e-12)
            furthest = reaches[settled].max(initial=furthest)
            (low, high), middles = cells[~settled, None].transpose(2, 0, 1, 3), middles[~settled, None]
            cells = np.stack([np.where(halves, middles, low), np.where(halves, high, middles)], axis=2)
            cells = cells.reshape(-1, 2, axes)
        return furthest, surely

    def _stretch(self, position: Ints, reach: float) -> float:
        """The most that the true gap exceeds margin over slope, in some samples. It only chooses the rows."""
        units = np.random.default_rng(0).normal(size=(32, len(position)))
        units = np.vstack([units, np.eye(len(position)), -np.eye(len(position))])
        radii, n = reach * 2.0 ** np.arange(1.0, 6), self._pair.state_dim
        states = np.zeros((len(radii), len(units), n))
        states[..., position] = radii[:, None, None] * units / np.linalg.norm(units, axis=1, keepdims=True)
        results = self._pair.backend().routine(_margins_and_slopes, n)(states.reshape(-1, n))
        margins, slopes = (part.reshape(len(radii), -1) for part in np.split(results, 2, axis=1))
        with np.errstate(all="ignore"):
            return float(np.nan_to_num((radii[:, None] - reach) * slopes / margins).max())


def _shifted(model: Model, row: Tensor) -> Tensor:
    """What moving both agents alike does to their margins."""
    x, shift = row.split([model.n, model.n // 2])
    return model.h0(x + shift.repeat(2)) - model.h0(x)


def _lower_bounds(model: Model, row: Tensor) -> Tensor:
    return model.calculus.bounds(model.branches, Interval(*row.chunk(2))).low


def _margins_and_slopes(model: Model, x: Tensor) -> Tensor:
    return torch.cat([model.h0(x), model.jacobian(model.h0, x)[:, : model.n // 2].norm(dim=1)])
