"""Recording torch code as a scalar graph.

The code runs on real tensors, while each storage that depends on an input has a shadow of symbols. Views
and writes in place then need no rules of their own: a tensor's strides pick its symbols from the shadow.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import casadi as ca
import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._arrays import Ints
from ..precision import default_to_double
from .rules import REARRANGING, RULES, convert
from .symbolic import SX, Symbolic, Untraceable

_READS_VALUES = "it turns a tensor into a Python value (if, float(), .item(), math or NumPy); use torch.where"
_COMPARISONS, _COPIES = ("lt", "le", "gt", "ge", "eq", "ne", "isnan", "where"), ("_to_copy", "copy", "fill")


class Tracer(TorchDispatchMode):
    """Args:
    capture: Gives the symbols for a tensor that the code did not create, or None to take it as it is.
    """

    def __init__(self, capture: Callable[[Tensor], SX | None]) -> None:
        super().__init__()
        self._capture, self.marks = capture, itertools.count(1)  # see `schedule`
        self._shadows: dict[torch.UntypedStorage, SX] = {}
        self._created: set[torch.UntypedStorage] = set()
        self._views: dict[int, Tensor] = {}  # made here, so not parameters even where they look into one
        self._unusable: dict[torch.UntypedStorage, str] = {}

    @staticmethod
    def active() -> "Tracer | None":
        mode = _get_current_dispatch_mode()
        return mode if isinstance(mode, Tracer) else None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would otherwise spend two seconds importing its own compiler

    def trace(self, function: Callable[..., Tensor], *inputs: tuple[SX, Tensor]) -> SX:
        """The function's entries as a column, given each argument's symbols and an example of it."""
        with torch.no_grad(), default_to_double(), _ValueWatch(self), self:
            return self.symbols(function(*(self.tensor(*pair) for pair in inputs))).column()

    def tensor(self, symbols: SX, example: Tensor) -> Tensor:
        """A new tensor that stands for a column of symbols."""
        with torch._C._DisableTorchDispatch():
            tensor: Tensor = self._own(example.to(torch.float64, copy=True))
        self._shadows[tensor.untyped_storage()] = ca.densify(symbols)
        return tensor

    def symbols(self, tensor: Tensor) -> Symbolic:
        known = self._lookup(tensor)
        if isinstance(known, Symbolic):
            return known
        with torch._C._DisableTorchDispatch():
            return Symbolic.of(known)

    def is_symbolic(self, tensor: Tensor) -> bool:
        return isinstance(self._lookup(tensor), Symbolic)

    def _lookup(self, tensor: Tensor) -> Symbolic | Tensor:
        storage = tensor.untyped_storage()
        if storage in self._unusable:
            raise Untraceable(f"it uses a by-product of torch's {self._unusable[storage]}")
        foreign = storage not in self._created and id(tensor) not in self._views
        if foreign and (symbols := self._capture(tensor)) is not None:
            shadow: SX = self._shadows.setdefault(storage, ca.SX.zeros(storage.nbytes() // tensor.itemsize))
            shadow[_positions(tensor).ravel().tolist(), 0] = symbols
        return Symbolic(self._shadows[storage], _positions(tensor)) if storage in self._shadows else tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Untraceable("it draws random numbers")
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # autograd splits these up before they get here, except for tensors from inference mode
                return func.decompose(*args, **kwargs)
        if name == "_linalg_check_errors":
            return None
        if name == "lift_fresh" or name.startswith("new_") or name.endswith("_like"):
            return self._own(func(*args, **kwargs))

        operands, options = tree_map_only(Tensor, self._lookup, (args, kwargs))
        if func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view":
            result = func(*args, **kwargs)
            self._views.update((id(view), view) for view in tree_leaves(result))
            return result
        if func._schema.is_mutable and (kwargs.get("out") is not None or not self._owns(args[0])):
            raise Untraceable("it writes into a tensor that it did not create")
        if not any(isinstance(leaf, Symbolic) and leaf.index.size for leaf in tree_leaves((operands, options))):
            result = func(*args, **kwargs)
            return result if func._schema.is_mutable else self._own(result)
        if name == "_local_scalar_dense":
            raise Untraceable(_READS_VALUES)

        name = name.removesuffix("_")
        if name == "constant_pad_nd" and any(args[2:]):
            raise Untraceable("it pads with something other than zeros")
        if name in REARRANGING:
            values = self._rearrange(func, name, operands, options)
        elif name == "_to_copy":
            values = operands[0]
        elif name in RULES:
            values = RULES[name](*operands, **options)
        else:
            return self._decompose(func, args, kwargs)

        result = func(*args, **kwargs)
        for tensor, value in zip(tree_leaves(result), values if isinstance(values, tuple) else [values], strict=True):
            if value is None:
                self._unusable[tensor.untyped_storage()] = name
                continue
            self._store(tensor, _as_dtype(value, tensor.dtype, name, args))
        return result

    def _owns(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._created

    def _own(self, result: Any) -> Any:
        self._created.update(leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        return result

    def _store(self, tensor: Tensor, value: Symbolic) -> None:
        storage = tensor.untyped_storage()
        self._created.add(storage)
        if storage in self._shadows:
            shadow = ca.SX(self._shadows[storage])  # a copy, since earlier readers hold the old one
        elif storage.nbytes() == tensor.nbytes:
            shadow = ca.SX.zeros(tensor.numel())
        else:
            shadow = Symbolic.of(tensor.as_strided([storage.nbytes() // tensor.itemsize], [1], 0)).column()
        shadow[_positions(tensor).ravel().tolist(), 0] = value.column()
        self._shadows[storage] = shadow

    def _rearrange(self, func: Any, name: str, operands: Any, options: Any) -> Symbolic:
        pool = [ca.SX.zeros(1)]

        def numbered(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [numbered(entry) for entry in value]
            value, start = Symbolic.of(value), sum(column.numel() for column in pool)
            pool.append(value.column())
            return torch.arange(start, start + value.index.size).reshape(value.shape)

        data = {0, 2} if name == "index_put" else {0, 1} if name.endswith("_scatter") else {0}
        arguments = [numbered(value) if i in data else value for i, value in enumerate(operands)]
        if any(isinstance(leaf, Symbolic) for leaf in tree_leaves((arguments, options))):
            raise Untraceable("it indexes with values that depend on the state; use torch.where")
        if name == "index_put" and any(arguments[3:]):
            raise Untraceable("it accumulates at indices")
        index = func(*arguments, **options).numpy()
        return Symbolic(ca.vertcat(*pool), index)

    def _decompose(self, func: Any, args: Any, kwargs: Any) -> Any:
        decomposition = _decompositions().get(func)
        if decomposition is not None:
            with self:
                result = decomposition(*args, **kwargs)
            if result is not NotImplemented:
                return result
        raise Untraceable(f"torch's {func.overloadpacket.__name__} has no compiled form")


class _ValueWatch(TorchFunctionMode):
    """Catches the ways of reading a tensor that bypass torch's dispatcher."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__) and self._tracer.is_symbolic(args[0]):
            raise Untraceable(_READS_VALUES)
        return func(*args, **(kwargs or {}))


def _as_dtype(value: Symbolic, dtype: torch.dtype, name: str, arguments: Sequence[Any]) -> Symbolic:
    """Rules work on real numbers, so their result may need converting, or may not be what torch computes."""
    if dtype in (torch.float64, torch.float32):
        return value
    given = {leaf.dtype for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)}
    if dtype is torch.bool:
        return convert(value, True) if name == "add" or (given != {dtype} and name not in _COMPARISONS) else value
    from_reals = any(each.is_floating_point for each in given)
    if dtype not in (torch.int64, torch.int32) or "bitwise" in name or (from_reals and name not in _COPIES):
        raise Untraceable(f"torch's {name} has no compiled form that gives {dtype}")
    return convert(value, False) if from_reals else value


@cache
def _decompositions() -> Any:
    from torch._decomp import core_aten_decompositions, get_decompositions  # slow to import, rarely needed

    names = ("_softmax", "_log_softmax", "elu", "gelu", "logsumexp", "native_layer_norm")
    return {**core_aten_decompositions(), **get_decompositions([getattr(torch.ops.aten, n) for n in names])}


def _positions(tensor: Tensor) -> Ints:
    """Where in its storage each entry of a tensor lies."""
    positions = np.array(tensor.storage_offset())
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        positions = positions[..., None] + stride * np.arange(size)
    return positions
