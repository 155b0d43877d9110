"""Deciding whether a compiled model is still what the user's functions compute."""

import warnings

import numpy as np
import torch

from ..status import StaleModelError
from .compiler import CompiledBackend, Untraceable
from .sources import Sources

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


def warn_of_following(names: list[str]) -> None:
    """For a model that is not compiled, and so sees every change."""
    warnings.warn(
        f"{_listed(names)} changed, and this System follows that only because it runs in torch. {_BIND}", stacklevel=2
    )


def _stale(before: Sources) -> StaleModelError:
    return StaleModelError(
        f"{_listed(before.changes())} changed after the System was compiled, so the filter would use an old model. "
        "To have changes followed, keep the value in a tensor and change that in place, as in radius.fill_(0.5), or "
        f"build a new System. {_BIND}"
    )


def _listed(names: list[str]) -> str:
    return f"Something that the model's functions read{' (' + ', '.join(names[:5]) + ')' if names else ''}"
