"""Keeping an LQR fitted to a model whose tensors change.

Certificates hold whatever the gains are. But a drone that is told the hover thrust of another mass never comes to rest,
so nothing would be certified.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from .._arrays import Floats
from .._runtime.lock import locked
from ..systems import Backend
from ..systems.compiled import CompiledBackend
from ..systems.structure import Structure
from .lqr import LQRBackup, design_lqr, redesign

_TUNED = ("state", "action", "gains", "shapes", "travel")


def tuned(backend: Backend, structure: Structure, named: Floats | None) -> "tuple[LQRBackup | None, Tuner | None]":
    """An LQR, if one is needed; and its tuner, if it was designed for parameters that may change."""
    lqr = design_lqr(backend, structure, named)
    if lqr is None or not isinstance(backend, CompiledBackend):
        return lqr, None
    places = np.concatenate([each.places for name, each in backend.recordings.items() if name != "h0"])
    if not (places := np.unique(places[places >= 0])).size:
        return lqr, None
    read = (
        partial(np.take, backend.parameters.values, places)
        if backend.knows_dynamics
        else partial(_response, backend, lqr)
    )
    tuner = Tuner(backend, structure, named, lqr, read)
    return tuner.lqr, tuner


def _response(backend: Backend, lqr: LQRBackup) -> Floats:
    """A simulator's parameters cannot be read, but they show in a step from near the equilibrium."""
    nudged = lqr.point + 0.01 * (1 + np.abs(lqr.point))
    state, action = np.split(nudged[None], [backend.model.n], axis=1)
    return np.array(backend.next_states(state, action)[0] - state[0])


class Tuner:
    """Gains are compiled in, which is faster, until the parameters of the dynamics are first seen to change.

    Args:
        read: Gives those, or something that changes with them.
    """

    def __init__(
        self,
        backend: CompiledBackend,
        structure: Structure,
        named: Floats | None,
        lqr: LQRBackup,
        read: Callable[[], Floats],
    ) -> None:
        self._backend, self._structure, self._named, self._read = backend, structure, named, read
        self._version, self._values = backend.parameters.version, read()
        self.lqr, self._outdated = lqr, False
        if backend.stride or not self._are_current(backend.once(Tuner, self._values.copy)):
            tensors = {name: backend.parameters.variable(getattr(lqr, name)) for name in _TUNED}
            self.lqr = replace(lqr, tensors=tensors)

    def is_current(self) -> bool:
        """Takes in changes to the model's tensors. False means that the backup must be made anew."""
        if self._backend.parameters.version != self._version or not self._backend.knows_dynamics:
            self._retune()
        return not self._outdated

    def _are_current(self, values: Floats) -> bool:
        noise = 0.0 if self._backend.knows_dynamics else 1e-5 * np.abs(values).max()
        return bool((np.abs(values - self._values) <= noise).all())

    @locked
    def _retune(self) -> None:
        backend, first = self._backend, self.lqr
        if self._outdated or self._are_current(values := self._read()):
            pass
        elif not first.tensors:
            self._outdated = True
            backend.forget(self._structure)
        else:
            new, self._values = redesign(backend, self._structure, self._named, first) or first, values
            levels = np.abs(np.log(first.decays[:, None] / new.decays)).argmin(axis=1)  # one may have been lost
            for name, tensor in first.tensors.items():
                tensor.numpy()[:] = getattr(new, name)[levels if name in ("gains", "shapes") else ...]
            backend.refresh()
        self._version = backend.parameters.version
