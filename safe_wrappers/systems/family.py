"""Systems that differ only in their numbers, and one system that stands for any of them.

Its functions replay the recordings of one member, with a tensor in place of each number that differs. So 64 carts with
64 masses are compiled once, however the mass was written, and filtered in one call.
"""

import hashlib
from functools import partial
from typing import Any, NamedTuple

import casadi as ca
import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats, Ints, to_floats
from .._runtime.compiler.parameters import MAX_PARAMETERS, SAMPLES
from .._runtime.compiler.recording import Form
from .._runtime.compiler.tracer import Tracer
from .._runtime.lock import locked
from .compiled import CompiledBackend
from .sources import Snapshot
from .swarm import AnySystem
from .system import System


class Summary(NamedTuple):
    """Systems with one form and equal numbers are the same model.

    Attributes:
        has_graph: If not, only a system of the very same objects has its form.
        has_family: Whether a `Family` can stand for it.
    """

    form: bytes
    numbers: Floats
    has_graph: bool
    has_family: bool

    @property
    def whole(self) -> bytes:
        return self.form + self.numbers.tobytes()


def summarise(system: AnySystem) -> Summary:
    if not isinstance(system, System):
        system.backends()
        own, pair, given = summarise(system.agent), summarise(system.pair), system._arguments()
        options = repr([given[name] for name in ("num_agents", "position", "reach")]).encode()
        return Summary(
            own.form + pair.form + options, np.r_[own.numbers, pair.numbers], own.has_graph and pair.has_graph, False
        )
    backend = system.backend()
    if not isinstance(backend, CompiledBackend) or system.simulated:
        objects = [each if isinstance(each, int | float | None) else id(each) for each in system._arguments().values()]
        return Summary(repr(objects).encode(), np.zeros(0), False, False)
    has_family = backend.symbols.numel() <= MAX_PARAMETERS // 2
    return Summary(backend.once(Summary, partial(_form, system, backend)), backend.numbers(), True, has_family)


def version(system: AnySystem) -> Any:
    """Changes whenever its summary does, and costs far less."""
    if not isinstance(system, System):
        system.backends()
        return version(system.agent), version(system.pair)
    backend = system.backend()
    return backend.parameters.version if isinstance(backend, CompiledBackend) and backend.knows_dynamics else 0


def snapshot(system: AnySystem) -> Snapshot:
    """While this is unchanged, so is its version. Those of many systems are quickest compared as one."""
    if not isinstance(system, System):
        return Snapshot.of_all([snapshot(system.agent), snapshot(system.pair)])
    backend = system.backend()
    readers = backend.parameters.readers() if isinstance(backend, CompiledBackend) else []
    return Snapshot.of_all([system._sources, Snapshot(readers)])


def _form(system: System, backend: CompiledBackend) -> bytes:
    model, forms = backend.model, {name: each.form for name, each in backend.recordings.items()}
    equilibrium = None if system.equilibrium is None else system.equilibrium.tolist()
    settings = model.dt, model.disturbance, model.choices, system.horizon, equilibrium, system.reports
    absent = [each is None for each in (system.h0, system.low, system.high)]
    return hashlib.sha256(repr((forms, settings, absent)).encode()).digest()


class Family:
    """Args:
    member: Any compiled system of the family's form.
    witnesses: The numbers of some members, a row for each. Those in which they all agree are compiled in.
    count: The most states that will be filtered at a time.

    Attributes:
        system: Stands for the member whose numbers were last loaded.
    """

    @locked
    def __init__(self, member: System, witnesses: Floats, count: int) -> None:
        backend = member.backend()
        assert isinstance(backend, CompiledBackend)
        self.witnesses, bits = witnesses, np.ascontiguousarray(witnesses).view(np.int64)
        places = np.concatenate([each.places for each in backend.recordings.values()])
        self._varies = (bits != bits[0]).any(axis=0) | ((places >= 0) & witnesses.any(axis=0))
        # Numbers that are always equal stay one symbol, or a clamp would no longer look like one.
        columns = np.vstack([places, bits])[:, self._varies]
        _, first, copies = np.unique(columns, axis=1, return_index=True, return_inverse=True)
        self._sources, self._copies = np.flatnonzero(self._varies)[first], copies.ravel()
        self._numbers = torch.zeros(
            len(first) + 1, dtype=torch.float64, requires_grad=True
        )  # so no zero is compiled in
        setattr(self._numbers, SAMPLES, count)
        self.load(witnesses[0])

        places = np.full(len(places), -1)
        places[self._varies], start, changes = self._copies, 0, dict[str, Any]()
        for name, recording in backend.recordings.items():
            own, given = slice(start, start := start + len(recording.places)), getattr(member, name)
            if name == "backup" and backend.model.backups > 1:
                replay = _Replay(recording.form, witnesses[0, own], places[own], self._numbers)
                changes[name] = [partial(_one_of, replay, backend.model.m, i) for i in range(backend.model.backups)]
            elif callable(given) or name == "backup" or (given is not None and self._varies[own].any()):
                changes[name] = _Replay(recording.form, witnesses[0, own], places[own], self._numbers)
            elif given is not None:
                changes[name] = to_floats(given)
        self.system = member.replace(**changes)

    def includes(self, numbers: Floats) -> bool:
        replayed = self.witnesses[0].copy()
        replayed[self._varies] = numbers[self._sources][self._copies]
        return bool(replayed.tobytes() == numbers.tobytes())

    def load(self, numbers: Floats) -> None:
        self._numbers.detach().numpy()[:-1] = numbers[self._sources]


def _one_of(backups: "_Replay", m: int, index: int, x: Tensor) -> Tensor:
    return backups(x)[index * m : (index + 1) * m]


class _Replay:
    def __init__(self, form: Form, constants: Floats, places: Ints, numbers: Tensor) -> None:
        self._form, self._slots, self._numbers = (
            form,
            list(zip(constants.tolist(), places.tolist(), strict=True)),
            numbers,
        )
        inputs, symbols = ca.SX.sym("x", sum(form.sizes)), ca.SX.sym("p", len(numbers))
        self._function = ca.Function("replay", [inputs, symbols], [self._on(inputs, symbols)])

    def __call__(self, *arguments: Tensor) -> Tensor:
        inputs = torch.cat(arguments)
        if tracer := Tracer.active():
            result = self._on(*(tracer.symbols(each).column() for each in (inputs, self._numbers.clone())))
            return tracer.tensor(result, torch.zeros(self._form.shape))
        values = self._function(inputs.numpy(force=True), self._numbers.numpy(force=True))
        return torch.from_numpy(values.full()).reshape(self._form.shape)

    def _on(self, inputs: Any, symbols: Any) -> Any:
        entries = symbols.nonzeros()
        return self._form.on(inputs, [ca.SX(value) if place < 0 else entries[place] for value, place in self._slots])
