"""What acts on what in a model, read from its graph."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._arrays import Flags, Floats
from .backend import Backend
from .model import Model

MAX_DEGREE = 6


@dataclass(frozen=True, eq=False)
class Structure:
    """The masks may say that something matters when it does not, but never the reverse.

    Attributes:
        degrees: (k,), how often each margin is differentiated before an action appears; 0 if none does. These shape
            the barrier rows, and are found by sampling, since terms that cancel leave no trace in a graph.
        order: The most integrations that lie between the inputs and an entry that a margin reads.
        owners: For each branch, which is a margin with any `min` taken apart, the margin that it belongs to.
        reads: (k, n), the state entries that each margin depends on.
        feeds: (n, n), the entries that each entry's velocity depends on.
        pushed: (n,), the entries in whose velocity an input appears.
        moving: (n,), the entries that ever change.
        jumps: (n,), the entries in which `step` may be discontinuous.
        controllable: (n,), the entries that actions can reach.
        relevant: (n,), the entries that can reach a margin or an action bound.
        cyclic: (n,), the entries that the dynamics do not depend on, such as a position on level ground. With no
            graph they are found by sampling, and only choose where a backup stops.
        known: Whether the dynamics have a graph, so that they can be bounded.
    """

    degrees: tuple[int, ...]
    order: int
    owners: tuple[int, ...]
    reads: Flags
    feeds: Flags
    pushed: Flags
    moving: Flags
    jumps: Flags
    controllable: Flags
    relevant: Flags
    cyclic: Flags
    known: bool

    @property
    def at_stake(self) -> Flags:
        """(n,), the entries through which actions can reach a margin."""
        return self.controllable & self.relevant


def probe_states(n: int, count: int) -> Floats:
    """Fixed states of many sizes, half of them positive so that logarithms and roots are defined."""
    random = np.random.default_rng(0)
    states: Floats = (
        random.normal(size=(count, n)) * np.resize([1, 1, 0.1, 0.1, 10, 10, 1e-2, 300, 3e3], count)[:, None]
    )
    states[count // 2 :] *= 10 ** random.uniform(-1, 1, (count - count // 2, n))
    states[::2] = np.abs(states[::2])
    return states


def find_structure(backend: Backend, has_margins: bool) -> Structure:
    n, m, k = backend.model.n, backend.model.m, backend.model.k
    facts = backend.facts(_everything, n + m)
    velocity, change, limits, reads, _ = np.split(facts.reads, np.cumsum([n, n, 2 * m, k]))
    feeds, pushed, links = velocity[:, :n], velocity[:, n:].max(axis=1), velocity | change
    controllable = _closure(links[:, :n], links[:, n:].max(axis=1))
    relevant = _closure(links[:, :n].T, np.vstack([reads, limits])[:, :n].max(axis=0))
    reads, known = reads[:, :n], backend.knows_dynamics
    if known and has_margins and not (reads & controllable).any():
        raise ValueError(
            "No action can ever influence a margin: no input reaches a state entry that h0 reads, so no filter "
            "could protect it. Check f, g and h0."
        )

    depths, reached = np.full(n, np.inf), pushed
    for depth in range(1, MAX_DEGREE + 1):
        depths[reached & (depths == np.inf)], reached = depth, reached | feeds @ reached
    degrees = _degrees(backend, np.where(reads, depths, np.inf).min(axis=1))
    order = int(max(1, *degrees, *depths[reads.any(axis=0) & (depths < np.inf)]))
    moving = ~(facts.vanishes[:n] & facts.vanishes[n : 2 * n])
    jumps = facts.jumps[n : 2 * n]
    cyclic = ~feeds.max(axis=0)
    if not known:
        moving = jumps = relevant = np.ones(n, bool)
        cyclic = ~(backend.sample(_influences, probe_states(n, 64)) > 0).max(axis=0)
    return Structure(
        degrees, order, backend.owners, reads, feeds, pushed, moving, jumps, controllable, relevant, cyclic, known
    )


def _everything(model: Model, row: Tensor) -> Tensor:
    x = row[: model.n]
    return torch.cat([model.velocity_at(row), model.change_at(row), model.limits(x), model.h0(x)])


def _influences(model: Model, x: Tensor) -> Tensor:
    action = torch.linspace(0.3, 0.9, model.m).sqrt()
    return model.jacobian(lambda state: model.velocity(state, action), x).abs().nan_to_num().sum(dim=0)


def _degrees(backend: Backend, least: Floats) -> tuple[int, ...]:
    """The graph gives the least that each can be. That stands where no sample shows the action, as under a clamp."""
    states, degrees = probe_states(backend.model.n, 256), np.zeros(len(least), int)
    for degree in range(1, min(backend.model.n, MAX_DEGREE) + 1):
        if degrees[least < np.inf].all():
            break
        acts = backend.sample(partial(_action_appears, degree=degree), states).any(axis=0)
        degrees[(degrees == 0) & acts] = degree
    return tuple(np.where(degrees > 0, degrees, np.nan_to_num(least, posinf=0)).astype(int).tolist())


def _action_appears(model: Model, x: Tensor, degree: int) -> Tensor:
    margin = model.h0
    for _ in range(degree - 1):
        margin = model.lie_f(margin)
    gradient, g = model.jacobian(margin, x), model.g(x)
    # Terms that cancel in theory leave rounding behind, so compare the sum with the size of its terms.
    return ((gradient @ g).abs() > 1e-9 * (gradient.abs() @ g.abs())).any(dim=1).double()


def _closure(feeds: Flags, marked: Flags) -> Flags:
    while True:
        grown = marked | (feeds @ marked)
        if (grown == marked).all():
            return marked
        marked = grown
