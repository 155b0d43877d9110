"""Keeping a regulator fitted to a model whose tensors change.

Certificates hold whatever the gains are. But a drone that is told the hover thrust of another mass never comes to rest,
so nothing would be certified.
"""

from dataclasses import replace

import numpy as np

from .._arrays import Floats, Ints
from .._lock import locked
from ..systems import Backend
from ..systems.compiler import CompiledBackend
from ..systems.structure import Structure
from .regulator import Regulator, design_regulator, redesign

_TUNED = ("state", "action", "gains", "shapes", "travel")


def tuned(backend: Backend, structure: Structure, named: Floats | None) -> "tuple[Regulator | None, Tuner | None]":
    """A regulator, if one is needed; and its tuner, if it was designed for parameters that may change."""
    regulator = design_regulator(backend, structure, named)
    if regulator is None or not isinstance(backend, CompiledBackend) or not backend.knows_dynamics:
        return regulator, None
    places = np.concatenate([each.places for name, each in backend.recordings.items() if name != "h0"])
    if not (places := np.unique(places[places >= 0])).size:
        return regulator, None
    tuner = Tuner(backend, structure, named, regulator, places)
    return tuner.regulator, tuner


class Tuner:
    """Gains are compiled in, which is faster, until the parameters of the dynamics are first seen to change."""

    def __init__(
        self, backend: CompiledBackend, structure: Structure, named: Floats | None, regulator: Regulator, places: Ints
    ) -> None:
        self._backend, self._structure, self._named, self._places = backend, structure, named, places
        self._version, self._values = backend.parameters.version, backend.parameters.values[places]
        self.regulator, self._outdated = regulator, False
        if backend.stride or not np.array_equal(backend.once(Tuner, self._values.copy), self._values):
            tensors = {name: backend.parameters.variable(getattr(regulator, name)) for name in _TUNED}
            self.regulator = replace(regulator, tensors=tensors)

    def is_current(self) -> bool:
        """Takes in changes to the model's tensors. False means that the backup must be made anew."""
        if self._backend.parameters.version != self._version:
            self._retune()
        return not self._outdated

    @locked
    def _retune(self) -> None:
        backend, first = self._backend, self.regulator
        if self._outdated or np.array_equal(values := backend.parameters.values[self._places], self._values):
            pass
        elif not first.tensors:
            self._outdated = True
            backend.forget(self._structure)
        else:
            new, self._values = redesign(backend, self._structure, self._named, first) or first, values
            rungs = np.abs(np.log(first.decays[:, None] / new.decays)).argmin(axis=1)  # one may have been lost
            for name, tensor in first.tensors.items():
                tensor.numpy()[:] = getattr(new, name)[rungs if name in ("gains", "shapes") else ...]
            backend.refresh()
        self._version = backend.parameters.version
