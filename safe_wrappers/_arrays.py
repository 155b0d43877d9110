"""Moving between the caller's arrays or tensors and the float64 arrays that kernels take."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]
Values: TypeAlias = ArrayLike | Tensor


DOUBLE, CPU = np.dtype(np.float64), torch.device("cpu")
_MAKE_FX = torch._C._TorchDispatchModeKey.PROXY


def refuse_export() -> None:
    if torch._C._get_tracing_state() or torch.compiler.is_exporting() or torch._C._get_dispatch_mode(_MAKE_FX):
        raise RuntimeError(
            "A safety filter cannot be traced or exported: the graph would keep one constant answer "
            "and lose the filter. Use `safe-wrappers export RUN` or safe_wrappers.export.export_onnx, which keep it."
        )


def to_floats(values: Values) -> Floats:
    """A fresh, contiguous float64 copy."""
    if isinstance(values, Tensor):
        refuse_export()
        values = _numpy(values)
    return np.array(values, dtype=np.float64, order="C")


def view_floats(values: NDArray[Any] | Tensor) -> Floats:
    """As a kernel takes them: contiguous, writable and float64. A copy only if it must be."""
    array = _numpy(values) if isinstance(values, Tensor) else values
    return array if array.dtype is DOUBLE and array.flags.carray else np.array(array, np.float64, order="C")


def _numpy(tensor: Tensor) -> NDArray[Any]:
    if tensor.layout is not torch.strided:
        raise TypeError(
            "Torch's sparse tensors are not supported. For sparse rows, pass sw.SparseRows(values, columns)."
        )
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def first_tensor(*values: object) -> Tensor | None:
    """The one whose device the results take. As in torch, a single number on the CPU goes with any device."""
    first = None
    for value in values:
        if not isinstance(value, Tensor) or (first is not None and value.is_cpu and (first.is_cpu or not value.ndim)):
            continue
        if first is None or (first.is_cpu and not first.ndim):
            first = value
        elif value.device != first.device:
            raise ValueError(
                f"The tensors are on different devices, {first.device} and {value.device}. Move them to one with .to()."
            )
    return first


def device_for_doubles(tensor: Tensor | None) -> torch.device:
    """Where to do float64 work for a caller's tensor. Apple's GPUs have none."""
    return CPU if tensor is None or tensor.is_cpu or tensor.is_mps else tensor.device


def needs_gradient(*values: object) -> bool:
    for value in values:
        if isinstance(value, Tensor) and value.requires_grad:
            return torch.is_grad_enabled()
    return False


def with_gradient_of(value: Tensor, stand_in: Tensor) -> Tensor:
    return value.detach() + (stand_in - stand_in.detach()).to(value)


def like(values: NDArray[Any] | Tensor, example: Values) -> Any:
    """`values` as the kind of array that `example` is: its device and, for floats, its precision."""
    if isinstance(example, Tensor):
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values))
        if example.dtype is not tensor.dtype and tensor.is_floating_point() and example.is_floating_point():
            tensor = tensor.to(example.dtype)
        return tensor if example.is_cpu and tensor.is_cpu else tensor.to(example.device)
    if isinstance(values, Tensor):
        values = _numpy(values)
    if values.dtype.kind == "f" and isinstance(example, np.ndarray) and example.dtype.kind == "f":
        return values.astype(example.dtype, copy=False)
    return values


def reject(bad: NDArray[np.bool_], sample_dims: int, problem: str, remedy: str) -> None:
    """Raise if any entry is bad, naming the first such sample of a batch."""
    if bad.any():
        sample = np.argwhere(bad)[0][: bad.ndim - sample_dims]
        where = f" in sample {', '.join(map(str, sample))}" if sample.size else ""
        raise ValueError(f"{problem}{where}. {remedy}")
