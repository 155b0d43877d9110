"""What acts on what in a model, found by differentiating it at many states."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._arrays import Floats
from .backend import Backend
from .model import Model

MAX_DEGREE = 6


@dataclass(frozen=True, eq=False)
class Structure:
    """Attributes:
    degrees: (k,), how often each margin is differentiated before an action appears.
    reads: (k, n), the state entries that each margin depends on.
    steered: (n,), the entries that actions can reach.
    relevant: (n,), the entries that can reach a margin.
    inert: (n,), the entries that the dynamics do not depend on, such as a position on level ground.
    """

    degrees: tuple[int, ...]
    reads: NDArray[np.bool_]
    steered: NDArray[np.bool_]
    relevant: NDArray[np.bool_]
    inert: NDArray[np.bool_]

    @property
    def at_stake(self) -> NDArray[np.bool_]:
        """(n,), the entries through which actions can reach a margin."""
        return self.steered & self.relevant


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
    n, k = backend.model.n, backend.model.k
    states = probe_states(n, 256)
    links = (np.abs(backend.sample(_links, states)) > 0).any(axis=0).reshape(-1, n)
    pushed, feeds, reads = links[0], links[1 : n + 1], links[n + 1 :]
    steered, relevant = _closure(feeds, pushed), _closure(feeds.T, reads.max(axis=0))

    degrees = np.full(k, 0 if has_margins else 1)
    reachable = (reads & steered).any(axis=1)
    for degree in range(1, min(n, MAX_DEGREE) + 1):
        if degrees[reachable].all():
            break
        acts = backend.sample(partial(_action_appears, degree=degree), states).any(axis=0)
        degrees[(degrees == 0) & acts] = degree
    if not degrees.all():
        names = ", ".join(f"h0[{index}]" for index in np.flatnonzero(degrees == 0))
        raise ValueError(
            f"No action can ever influence the margin {names}: no input appears in its first "
            f"{min(n, MAX_DEGREE)} time derivatives, so no filter could protect it. Check f, g and the "
            "state entries that the margin reads, or remove it (h0=None, if it is the only one)."
        )
    return Structure(tuple(degrees.tolist()), reads, steered, relevant, feeds.sum(axis=0) == 0)


def _links(model: Model, x: Tensor) -> Tensor:
    action = torch.linspace(0.3, 0.9, model.m).sqrt()
    feeds = model.jacobian(lambda state: model.velocity(state, action), x)
    return torch.cat([model.g(x).abs().sum(dim=1)[None], feeds, model.jacobian(model.h0, x)]).reshape(-1)


def _action_appears(model: Model, x: Tensor, degree: int) -> Tensor:
    margin = model.h0
    for _ in range(degree - 1):
        margin = model.drift_rate(margin)
    gradient, g = model.jacobian(margin, x), model.g(x)
    # Terms that cancel in theory leave rounding behind, so compare the sum with the size of its terms.
    return ((gradient @ g).abs() > 1e-9 * (gradient.abs() @ g.abs())).any(dim=1).double()


def _closure(feeds: NDArray[np.bool_], marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    while True:
        grown = marked | (feeds @ marked)
        if (grown == marked).all():
            return marked
        marked = grown
