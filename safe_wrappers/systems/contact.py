"""Finding, from the margin between two agents, where an agent is and how far the margin reaches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats, Ints
from .model import Model
from .structure import probe_states
from .system import System

SPARE = 1.05  # for corners that lie between the directions tried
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
        self._pair, self._states = pair, probe_states(2 * n, 6)
        self._fingerprint: bytes | None = None
        self._contact = Contact()

    def contact(self) -> Contact:
        backend = self._pair.backend()
        if self._fingerprint is None or backend.has_tensors():
            fingerprint = self._margins(self._states)[0].tobytes()
            if fingerprint != self._fingerprint:
                self._contact, self._fingerprint = self._measure(), fingerprint
        return self._contact

    def _measure(self) -> Contact:
        n, given = self._pair.state_dim // 2, self._given
        reads = self._pair.structure.reads.max(axis=0)
        position = np.flatnonzero(reads[:n] | reads[n:])
        if len(position) > 3 or not self._depends_on_the_offset_alone():
            return given or Contact()

        coarse = 1.25 ** np.arange(-70.0, 71)
        roughly, _ = self._scan(position, 32, coarse)
        if roughly in (0.0, coarse[-1]):  # never unsafe, or unsafe far away, as with a tether
            return given or Contact()
        furthest, _ = self._scan(position, 256 * len(position), roughly * 1.02 ** np.arange(-1.0, 48))
        if furthest > 2.5 * roughly:  # a needle, which may reach further still
            return given or Contact()
        if given and set(given.position) == set(position.tolist()) and given.reach < furthest:
            raise ValueError(f"reach is {given.reach}, but the pair's margin is negative at {furthest:.3g}. Raise it.")
        reach = furthest * 1.02 * SPARE
        _, stretch = self._scan(position, 32, reach * 2.0 ** np.arange(1.0, 6), reach)
        return given or Contact(tuple(position.tolist()), reach, min(max(stretch, 1.0), MAX_STRETCH))

    def _depends_on_the_offset_alone(self) -> bool:
        shift = np.tile(np.linspace(0.7, 1.9, self._pair.state_dim // 2), 2)
        return np.allclose(self._margins(self._states)[0], self._margins(self._states + shift)[0], 1e-8, 1e-12)

    def _scan(self, position: Ints, directions: int, radii: Floats, reach: float = 0.0) -> tuple[float, float]:
        """The furthest radius that is not safe, and the most that the true gap exceeds margin over slope."""
        angles = np.linspace(0, 2 * math.pi, directions, endpoint=False)
        units = np.random.default_rng(0).normal(size=(directions, len(position)))
        units = np.column_stack([np.cos(angles), np.sin(angles)]) if len(position) == 2 else units
        units = np.vstack([units, np.eye(len(position)), -np.eye(len(position))])
        states = np.zeros((len(radii), len(units), self._pair.state_dim))
        states[..., position] = radii[:, None, None] * units / np.linalg.norm(units, axis=1, keepdims=True)
        margins, slopes = (v.reshape(len(radii), -1) for v in self._margins(states.reshape(-1, states.shape[-1])))
        with np.errstate(all="ignore"):
            stretch = np.nan_to_num((radii[:, None] - reach) * slopes / margins).max()
        return float(radii[~(margins > 0).all(axis=1)].max(initial=0.0)), float(stretch)

    def _margins(self, states: Floats) -> list[Floats]:
        return np.split(self._pair.backend().routine(_margins_and_slopes, states.shape[1])(states), 2, axis=1)


def _margins_and_slopes(model: Model, x: Tensor) -> Tensor:
    return torch.cat([model.h0(x), model.jacobian(model.h0, x)[:, : model.n // 2].norm(dim=1)])
