"""The tensors that a model's functions use, kept in step with the numbers that compiled code reads."""

from typing import Any

import casadi as ca
import numpy as np
from torch import Tensor
from torch.nn import Module

from ..._arrays import to_floats
from .symbolic import SX, Symbolic, Untraceable

MAX_PARAMETERS = 10_000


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
            self.pointer, self.view = self.tensor.data_ptr(), self.tensor.numpy(force=True)
        return self.view.tobytes()


class Parameters:
    """Zeros are compiled in, which keeps a constant g sparse, until their tensor is seen to change.

    Args:
        varying: The ids of tensors whose zeros have changed before. This adds to it.
    """

    def __init__(self, varying: set[int]) -> None:
        self._varying = varying
        self._watched: dict[int, _Watched] = {}
        self._holders: dict[tuple[int, str], tuple[dict[str, Any], str, Tensor]] = {}
        self._count = 0
        self.values = np.zeros(MAX_PARAMETERS)

    def capture(self, tensor: Tensor) -> SX | None:
        if id(tensor) not in self._watched:
            if self._count + tensor.numel() > MAX_PARAMETERS:
                raise Untraceable(f"it has more than {MAX_PARAMETERS:,} parameters")
            self._watched[id(tensor)] = _Watched(tensor, self._count, id(tensor) in self._varying)
            self._count += tensor.numel()
        watched = self._watched[id(tensor)]
        if not tensor.is_floating_point():
            return None
        if tensor.requires_grad:
            return watched.symbols
        index = np.where(watched.fixed, 0, 1 + np.arange(tensor.numel()))
        return Symbolic(ca.vertcat(0, watched.symbols), index).column()

    def watch_module(self, module: Module, *_: Any) -> None:
        """Notice if a module's tensors are replaced, as `.to()` and assignment do, and not just changed."""
        for each in module.modules():
            for holder in (each._parameters, each._buffers, vars(each)):
                for name, tensor in holder.items():
                    if isinstance(tensor, Tensor):
                        self._holders[id(holder), name] = holder, name, tensor

    def symbols(self) -> SX:
        return ca.vertcat(ca.SX(0, 1), *(watched.symbols for watched in self._watched.values()))

    def trainable(self) -> list[tuple[Tensor, slice]]:
        return [(each.tensor, each.span) for each in self._watched.values() if each.tensor.requires_grad]

    def refresh(self) -> bool:
        """Copy in whatever has changed. False means that the model must be traced again."""
        for holder, name, tensor in self._holders.values():
            if holder.get(name) is not tensor and id(tensor) in self._watched:
                return False
        for watched in self._watched.values():
            if (contents := watched.read()) != watched.seen:
                values = watched.view.ravel()
                if values.shape != watched.original.shape or (values != watched.original)[watched.fixed].any():
                    self._varying.add(id(watched.tensor))
                    return False
                self.values[watched.span], watched.seen = values, contents
        return True
