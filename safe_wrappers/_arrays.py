"""Moving between the caller's arrays or tensors and the float64 arrays that kernels take."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Values: TypeAlias = ArrayLike | Tensor


DOUBLE = np.dtype(np.float64)


def refuse_export() -> None:
    if torch._C._get_tracing_state() or torch.compiler.is_exporting():
        raise RuntimeError(
            "A safety filter cannot be traced or exported: the graph would keep one constant answer "
            "and lose the filter. Save the model with save(), and run it with predict()."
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
    for value in values:
        if isinstance(value, Tensor):
            return value
    return None


def needs_gradient(*values: object) -> bool:
    for value in values:
        if isinstance(value, Tensor) and value.requires_grad:
            return torch.is_grad_enabled()
    return False


def with_gradient_of(value: Tensor, stand_in: Tensor) -> Tensor:
    return value.detach() + (stand_in - stand_in.detach()).to(value)


def like(values: NDArray[Any], example: Values) -> Any:
    """`values` as the kind of array that `example` is: its device and, for floats, its precision."""
    if isinstance(example, Tensor):
        tensor = torch.from_numpy(np.asarray(values))
        if example.dtype is not tensor.dtype and values.dtype.kind == "f" and example.is_floating_point():
            tensor = tensor.to(example.dtype)
        return tensor if example.is_cpu else tensor.to(example.device)
    if values.dtype.kind == "f" and isinstance(example, np.ndarray) and example.dtype.kind == "f":
        return values.astype(example.dtype, copy=False)
    return values


def reject(bad: NDArray[np.bool_], sample_dims: int, problem: str, remedy: str) -> None:
    """Raise if any entry is bad, naming the first such sample of a batch."""
    if bad.any():
        sample = np.argwhere(bad)[0][: bad.ndim - sample_dims]
        where = f" in sample {', '.join(map(str, sample))}" if sample.size else ""
        raise ValueError(f"{problem}{where}. {remedy}")
