"""The tensors that a model's functions use, kept in step with the numbers that compiled code reads."""

import itertools
from collections.abc import Callable
from typing import Any

import casadi as ca
import numpy as np
import torch
from torch import Tensor

from ..._arrays import Floats, to_floats
from .symbolic import SX, Symbolic, Untraceable

MAX_PARAMETERS = 10_000
ROOM = MAX_PARAMETERS + 8
"""The length of `Parameters.values`, which never moves."""
SAMPLES = "_samples_with_their_own"
"""An attribute that marks a tensor as standing for that many, one for each row of a batch."""

_VERSIONS = itertools.count(1)


class _Watched:
    """One tensor. Entries that are compiled in (zeros, and whole numbers) are `fixed`."""

    def __init__(self, tensor: Tensor, start: int, varies: bool) -> None:
        self.tensor, self.span = tensor, slice(start, start + tensor.numel())
        self.original = to_floats(tensor).ravel()
        self.fixed = (self.original == 0) & (not varies) | (not tensor.is_floating_point())
        self.symbols = ca.SX.sym(f"p{start}", tensor.numel())
        self.pointer, self.view, self.seen = 0, self.original, b""

    def read(self) -> bytes:
        # Comparing contents also catches writes through `.data` or NumPy, which leave no trace in torch.
        if self.tensor.data_ptr() != self.pointer or not self.tensor.is_cpu:
            tensor = self.tensor.detach()
            tensor = tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor  # which NumPy lacks
            self.view, self.pointer = tensor.numpy(force=True), tensor.data_ptr()
        return self.view.tobytes()

    def entries(self) -> SX:
        if self.tensor.requires_grad:
            return self.symbols
        index = np.where(self.fixed, 0, 1 + np.arange(self.tensor.numel()))
        return Symbolic(ca.vertcat(0, self.symbols), index).column()


class Parameters:
    """Zeros are compiled in, which keeps a constant g sparse, until their tensor is seen to change.

    Args:
        varying: The ids of tensors whose zeros have changed before. This adds to it.

    Attributes:
        zero: The first parameter, which is always zero; see `undefined`.
        version: Changes with `values`, and is never the same for two sets of them.
        table: The values for each row of a batch, if a tensor is marked with `SAMPLES`. Its owner fills it in.
    """

    def __init__(self, varying: set[int]) -> None:
        self._varying = varying
        self._watched: dict[int, _Watched] = {}
        self._each: tuple[_Watched, ...] = ()  # the same, safe to loop over while another thread adds to them
        self.zero, self.count, self.version = ca.SX.sym("zero"), 1, next(_VERSIONS)
        self.values: Floats = np.zeros(ROOM)
        self.table: Floats | None = None

    def follow(self, tensor: Tensor) -> SX | None:
        """A symbol for each entry, unless they are whole numbers."""
        if id(tensor) not in self._watched:
            if self.count + tensor.numel() > 1 + MAX_PARAMETERS:
                raise Untraceable(f"it has more than {MAX_PARAMETERS:,} parameters")
            self._watched[id(tensor)] = _Watched(tensor, self.count, id(tensor) in self._varying)
            self._each, self.count = tuple(self._watched.values()), self.count + tensor.numel()
            if hasattr(tensor, SAMPLES):
                self.table = np.zeros((getattr(tensor, SAMPLES), ROOM))
        return self._watched[id(tensor)].symbols if tensor.is_floating_point() else None

    def variable(self, values: Floats) -> Tensor:
        """A new tensor, none of whose zeros will be compiled in."""
        self._varying.add(id(tensor := torch.tensor(values)))
        return tensor

    def capture(self, tensor: Tensor) -> SX | None:
        """The same, with the zeros compiled in."""
        return None if self.follow(tensor) is None else self._watched[id(tensor)].entries()

    def symbols(self) -> SX:
        return ca.vertcat(self.zero, *(watched.symbols for watched in self._each))

    def entries(self) -> list[SX]:
        """Each symbol, or a zero that is compiled in."""
        return list(ca.vertcat(self.zero, *(watched.entries() for watched in self._each)).nonzeros())

    def tensors(self) -> list[Tensor]:
        return [watched.tensor for watched in self._each]

    def readers(self) -> list[Callable[[], Any]]:
        """After `refresh`, functions that all give what they gave, for as long as it would find nothing new."""
        pairs = ((each.tensor.data_ptr, each.view.tobytes if each.tensor.is_cpu else each.read) for each in self._each)
        return [read for pair in pairs for read in pair]

    def trainable(self) -> list[tuple[Tensor, slice]]:
        return [(each.tensor, each.span) for each in self._each if each.tensor.requires_grad]

    def refresh(self) -> bool:
        """Copy in whatever has changed. False means that the model must be traced again."""
        for watched in self._each:
            if (contents := watched.read()) != watched.seen:
                values = (to_floats(watched.tensor) if watched.view.dtype == np.int16 else watched.view).ravel()
                if values.shape != watched.original.shape or (values != watched.original)[watched.fixed].any():
                    self._varying.add(id(watched.tensor))
                    return False
                if self.table is not None and not watched.seen:
                    self.table[:, watched.span] = values
                self.values[watched.span], watched.seen, self.version = values, contents, next(_VERSIONS)
        return True
