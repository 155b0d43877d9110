"""Deciding whether a compiled model is still what the user's functions compute."""

import warnings

import numpy as np
import torch

from .._runtime.compiler import Untraceable
from ..status import SlowModelWarning, StaleModelError
from .compiled import CompiledBackend
from .sources import Sources

MANY_ALARMS = 200

_BIND = "To keep the value that it had, bind it when the function is made: lambda x, radius=radius: ..."


def has_new_tensors(backend: CompiledBackend, before: Sources, now: Sources) -> bool:
    """Whether the model must be built anew to follow them. Raises if it has changed in any other way.

    Modules replace their tensors all the time, as `.to()` does, so that is followed. A name that is rebound is not:
    lambdas that are made in a loop would all take its last value.
    """
    own = backend.parameters.tensors()
    kept = before.modules.keys() & now.modules.keys()
    held, holds = ({id(tensor) for key in kept for tensor in each.modules[key]} for each in (before, now))
    if (held - holds).intersection(map(id, own)):
        return True
    try:
        parameters, recordings = backend.record(set())
    except Untraceable as error:
        raise _stale(before) from error
    for old, new in zip(backend.recordings.values(), recordings.values(), strict=True):
        numbers = np.array_equal(old.constants, new.constants, equal_nan=True)
        if not (old.form == new.form and numbers and np.array_equal(old.places, new.places)):
            raise _stale(before)
    pairs = [
        (old, new) for old, new in zip(own, parameters.tensors(), strict=False) if old.data_ptr() != new.data_ptr()
    ]
    if not all(torch.equal(old.cpu().double(), new.cpu().double()) for old, new in pairs):
        raise _stale(before)
    return bool(pairs)


def note_alarm(count: int, names: list[str], compiled: bool) -> None:
    """For a change that is no error: one that left a compiled model as it was, or any change to one in torch."""
    if not compiled and count == 1:
        message = f"{_listed(names)} changed, and this System follows that only because it runs in torch. {_BIND}"
        warnings.warn(message, stacklevel=2)
    if compiled and count == MANY_ALARMS:
        warnings.warn(
            f"{', '.join(names[:5])} keeps changing, and the model's code names something of that name, so it is "
            "traced again each time to see whether that matters. It has not yet. Rename one of them, or bind the value "
            "that the model needs when its function is made.",
            SlowModelWarning,
            stacklevel=2,
        )


def _stale(before: Sources) -> StaleModelError:
    return StaleModelError(
        f"{_listed(before.changes())} changed after the System was compiled, so the filter would use an old model. "
        "To have changes followed, keep the value in a tensor and change that in place, as in radius.fill_(0.5), or "
        f"build a new System, which the wrappers follow and a filter or policy on the old one does not. " + _BIND
    )


def _listed(names: list[str]) -> str:
    return "Something that the model's functions read" + f" ({' or '.join(names[:5])})" * bool(names)
