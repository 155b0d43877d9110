"""Running a user's torch code in float64, whichever precision its constants and networks are in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@contextmanager
def default_to_double() -> Iterator[None]:
    """Also leaves inference mode, in which every derivative would come out as zero."""
    previous, gradients = torch.get_default_dtype(), torch.is_grad_enabled()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            torch.set_grad_enabled(gradients)
            yield
    finally:
        torch.set_default_dtype(previous)


def in_double(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """The same function, computed and returned in float64 on the CPU."""

    def promoted(*arguments: Tensor) -> Tensor:
        with default_to_double(), _Promotion():
            result = function(*(argument.clone() for argument in arguments))
        return _gather(result).to("cpu", torch.float64)

    return promoted


class _Promotion(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.float:
            func = Tensor.double
        promoted = _promote(args)
        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and args and promoted[0] is not args[0]:
            raise ValueError("it writes into a tensor that it did not create; build a new tensor instead")
        # torch.tensor([x[1], 0.0]) would cut the derivative off in silence.
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and args and _holds_tensor(args[-1]):
            return _gather(promoted[-1])
        return func(*promoted, **{key: _promote(value) for key, value in (kwargs or {}).items()})


def _promote(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to("cpu", torch.float64) if value.is_floating_point() else value
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return type(value)(map(_promote, value)) if type(value) in (list, tuple) else value


def _holds_tensor(value: Any) -> bool:
    return any(map(_holds_tensor, value)) if isinstance(value, list | tuple) else isinstance(value, Tensor)


def _gather(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if _holds_tensor(value):
        return torch.stack([_gather(entry) for entry in value])
    return torch.tensor(value, dtype=torch.float64)
