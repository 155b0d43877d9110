"""Running torch code in float64, whichever precision its constants and networks are in.

torch's default dtype belongs to the whole process, so it is left alone. The modes here belong to one thread.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FROM_DATA = {torch.tensor: True, torch.as_tensor: False, torch.asarray: False, Tensor.new_tensor: True}
"""Whether each always copies."""
_VIEWED = "_stands_for_a_users_tensor"  # marks a float64 copy, so that a write to a view of it is not lost in silence


class _Doubles(TorchFunctionMode):
    """Repeats in float64 any call whose result took the default dtype."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if not isinstance(result, Tensor) or result.dtype is torch.float64 or not result.is_floating_point():
            return result
        tensors = list(_tensors((args, tuple(kwargs.values()))))
        if result.dtype is not torch.get_default_dtype() or any(map(Tensor.is_floating_point, tensors)):
            return result
        if not tensors or func in (torch.arange, torch.linspace, torch.logspace):
            return func(*args, **kwargs | {"dtype": torch.float64})
        kept = func is torch.where  # its condition

        def double(value: Any) -> Any:
            is_operand = isinstance(value, Tensor) or (kept and isinstance(value, float))
            return torch.as_tensor(value, dtype=torch.float64) if is_operand else value

        return func(*args[:kept], *map(double, args[kept:]), **{key: double(value) for key, value in kwargs.items()})


class _Promotion(_Doubles):
    """Also takes tensors to float64, and reads float32 as float64 wherever it is named."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.float:
            func = Tensor.double
        promoted, options = _promote(args), {key: _promote(value) for key, value in (kwargs or {}).items()}
        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and args and (promoted[0] is not args[0] or hasattr(getattr(args[0], "_base", None), _VIEWED)):
            raise ValueError("it writes into a tensor that it did not create; build a new tensor instead")
        # torch.tensor([x[1], 0.0]) would cut the derivative off in silence.
        if func in _FROM_DATA and args and any(True for _ in _tensors(promoted[-1])):
            gathered = _gather(promoted[-1])
            dtype = options.get("dtype") or (promoted[0].dtype if func is Tensor.new_tensor else gathered.dtype)
            return gathered.to(dtype, copy=_FROM_DATA[func] or bool(options.get("copy")))
        result = super().__torch_function__(func, types, promoted, options)
        if args and promoted[0] is not args[0] and any(view._base is promoted[0] for view in _tensors(result)):
            setattr(promoted[0], _VIEWED, True)
        return result


@contextmanager
def default_to_double(mode: type[_Doubles] = _Doubles) -> Iterator[None]:
    """Also leaves inference mode, in which every derivative would come out as zero."""
    gradients = torch.is_grad_enabled()
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(), mode():
        torch.set_grad_enabled(gradients)
        yield


def in_double(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """The same function, computed and returned in float64 on the CPU."""

    def promoted(*arguments: Tensor) -> Tensor:
        with default_to_double(_Promotion):
            return _gather(function(*(argument.clone() for argument in arguments))).to("cpu", torch.float64)

    return promoted


def _promote(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to("cpu", torch.float64) if value.is_floating_point() else value
    if value is torch.float32:
        return torch.float64
    return type(value)(map(_promote, value)) if type(value) in (list, tuple) else value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from _tensors(entry)


def _gather(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if any(True for _ in _tensors(value)):
        return torch.stack([_gather(entry) for entry in value])
    return torch.tensor(value, dtype=torch.float64 if torch.tensor(value).is_floating_point() else None)
