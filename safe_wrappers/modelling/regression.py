"""Fitting ẋ = f(x) + g(x)u as a few terms from a large library.

A term is the product of two features of the state and of 1 or an input. The features are the entries, their
sines and cosines, and random tanh units for whatever those miss. Few terms compile to little code, keep exact
zeros in g, and hold beyond the data where the library contains the true physics.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats, Ints
from .data import Transitions

UNITS, MAX_TERMS, MAX_CANDIDATES, MAX_SAMPLES = 200, 30, 6000, 3000
LEAST_GAIN = 0.05  # share of the squared error that a term must remove
EXACT = 1e-7  # error, as a share of the rate, at which a fit is complete
REFINEMENTS, SUBSTEPS = 5, 4


@dataclass(frozen=True)
class Library:
    """Features 0 to 3n are 1, the entries, their sines and their cosines; then comes tanh(units · (x, 1)).

    Attributes:
        terms: (count, 3), two features and an input, counted from 1 so that 0 is none.
    """

    units: Floats
    terms: Ints

    def features(self, x: Tensor) -> Tensor:
        """Works on a batch too."""
        one = torch.ones_like(x[..., :1])
        units = torch.tensor(self.units.tolist(), dtype=x.dtype).reshape(-1, x.shape[-1] + 1)
        return torch.cat([one, x, x.sin(), x.cos(), torch.tanh(torch.cat([x, one], dim=-1) @ units.T)], dim=-1)

    def products(self, x: Tensor) -> Tensor:
        features = self.features(x)
        return features[..., self.terms[:, 0].tolist()] * features[..., self.terms[:, 1].tolist()]

    def columns(self, states: Floats, actions: Floats) -> Floats:
        inputs = np.column_stack([np.ones(len(actions)), actions])
        return inputs[:, self.terms[:, 2]] * self.products(torch.from_numpy(states)).numpy()  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Fit:
    """Attributes:
    weights: (n, terms).
    """

    library: Library
    weights: Floats
    m: int

    def f(self, x: Tensor) -> Tensor:
        return self._sum(x, 0)

    def g(self, x: Tensor) -> Tensor:
        return torch.stack([self._sum(x, 1 + j) for j in range(self.m)], dim=1)

    def rates(self, states: Floats, actions: Floats) -> Floats:
        return self.library.columns(states, actions) @ self.weights.T

    def next_states(self, states: Floats, actions: Floats, dt: float) -> Floats:
        h = dt / SUBSTEPS
        for _ in range(SUBSTEPS):  # Runge and Kutta's
            slopes = [self.rates(states, actions)]
            for share in (0.5, 0.5, 1.0):
                slopes.append(self.rates(states + share * h * slopes[-1], actions))
            states = states + h * np.tensordot([1 / 6, 1 / 3, 1 / 3, 1 / 6], slopes, 1)
        return states

    def _sum(self, x: Tensor, column: int) -> Tensor:
        weights = self.weights * (self.library.terms[:, 2] == column)
        return torch.tensor(weights.tolist(), dtype=x.dtype) @ self.library.products(x)


def fit(data: Transitions, dt: float, random: np.random.Generator) -> Fit:
    """Regress each entry's mean rate on the terms' means at the step's two ends, then correct for that rule's error."""
    data = data.where(random.permutation(len(data.states))[:MAX_SAMPLES])
    moving = (data.next_states != data.states).any(axis=0)
    library = _library(data, moving, random)
    columns = (library.columns(data.states, data.actions) + library.columns(data.next_states, data.actions)) / 2
    lengths = np.linalg.norm(columns, axis=0) + 1e-300
    columns /= lengths
    targets, best, least = (data.next_states - data.states) / dt, None, np.inf
    for _ in range(REFINEMENTS):
        weights = np.zeros((len(moving), len(lengths)))
        for i in np.flatnonzero(moving):
            chosen = _select(columns, targets[:, i])
            weights[i, chosen] = np.linalg.lstsq(columns[:, chosen], targets[:, i])[0]
        candidate = _compact(library, weights / lengths, data.actions.shape[1])
        with np.errstate(all="ignore"):
            misses = (data.next_states - candidate.next_states(data.states, data.actions, dt)) / dt
            error = np.log(misses[:, moving].std(axis=0) / targets[:, moving].std(axis=0) + EXACT).sum()
        if best is not None and not error < least + 0.1:
            break
        best, least, targets = candidate, error, columns @ weights.T + np.nan_to_num(misses)
    assert best is not None
    return best


def _library(data: Transitions, moving: Floats, random: np.random.Generator) -> Library:
    """Simple terms come first, and win ties. Entries that differ only between episodes may be parameters."""
    (_, n), m, varies = data.states.shape, data.actions.shape[1], np.ptp(data.states, axis=0) > 0
    slopes = (
        random.normal(size=(UNITS, n))
        * moving
        * (random.random((UNITS, n)) < 0.6)
        / (data.states.std(axis=0) + 1e-12)
        / 2
    )
    units = np.column_stack([slopes, random.normal(size=UNITS) / 2 - slopes @ data.states.mean(axis=0)])
    smooth = [1 + kind * n + i for kind in range(3) for i in np.flatnonzero(moving)]
    parameters = (1 + np.flatnonzero(varies & ~moving.astype(bool))).tolist()
    pairs = [(0, feature) for feature in (0, *smooth, *parameters, *range(1 + 3 * n, 1 + 3 * n + UNITS))]
    for more in (list(combinations_with_replacement(smooth, 2)), [(a, b) for a in parameters for b in smooth]):
        pairs += more if len(pairs + more) * (1 + m) <= MAX_CANDIDATES else []
    return Library(units, np.array([(*pair, column) for pair in pairs for column in range(1 + m)]))


def _select(columns: Floats, target: Floats) -> list[int]:
    """Add the unit column that removes most of the error, while that pays; then drop those no longer needed."""
    chosen: list[int] = []
    basis, residual, left = np.zeros((len(target), 0)), target, np.ones(columns.shape[1])
    floor = EXACT**2 * (target @ target)
    while len(chosen) < MAX_TERMS and residual @ residual > floor:
        gains = (residual @ columns) ** 2 / np.maximum(left, 1e-13) * (left > 1e-13)
        pick = int(np.argmax(gains >= gains.max() * (1 - 1e-9)))
        if gains[pick] < LEAST_GAIN * (residual @ residual) and chosen:
            break
        chosen.append(pick)
        basis = np.linalg.qr(columns[:, chosen])[0]
        residual, left = target - basis @ (target @ basis), left - (basis[:, -1] @ columns) ** 2

    while len(chosen) > 1:
        inverse = np.linalg.pinv(columns[:, chosen])
        weights = inverse @ target
        losses, residual = weights**2 / (inverse**2).sum(axis=1), target - columns[:, chosen] @ weights
        if losses.min() > max(LEAST_GAIN * (residual @ residual), floor):
            break
        del chosen[int(losses.argmin())]
    return chosen


def _compact(library: Library, weights: Floats, m: int) -> Fit:
    """Without the terms and the units that have no weight."""
    used, first_unit = weights.any(axis=0), 1 + 3 * len(weights)
    terms = library.terms[used]
    kept, places = np.unique(terms[terms[:, 1] >= first_unit, 1], return_inverse=True)
    terms[terms[:, 1] >= first_unit, 1] = first_unit + places
    return Fit(Library(library.units[kept - first_unit], terms), weights[:, used], m)
