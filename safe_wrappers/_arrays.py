"""Moving between the caller's arrays or tensors and the float64 arrays that kernels take."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Values: TypeAlias = ArrayLike | Tensor


def to_floats(values: Values) -> Floats:
    """A fresh, contiguous float64 copy."""
    if isinstance(values, Tensor):
        if torch.jit.is_tracing() or torch.compiler.is_exporting():  # type: ignore[attr-defined]
            raise RuntimeError(
                "A safety filter cannot be traced or exported: the graph would keep one constant answer "
                "and lose the filter. Save the model with save(), and run it with predict()."
            )
        values = (values.detach() if values.requires_grad else values).cpu().numpy()
    return np.array(values, dtype=np.float64, order="C")


def first_tensor(*values: object) -> Tensor | None:
    return next((value for value in values if isinstance(value, Tensor)), None)


def needs_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(v, Tensor) and v.requires_grad for v in values)


def like(values: NDArray[Any], example: Values) -> Any:
    """`values` as the kind of array that `example` is: its device and, for floats, its precision."""
    if isinstance(example, Tensor):
        follow = values.dtype.kind == "f" and example.is_floating_point()
        return torch.from_numpy(np.asarray(values)).to(example.device, example.dtype if follow else None)
    if values.dtype.kind == "f" and isinstance(example, np.ndarray) and example.dtype.kind == "f":
        return values.astype(example.dtype, copy=False)
    return values


def reject(bad: NDArray[np.bool_], sample_dims: int, problem: str, remedy: str) -> None:
    """Raise if any entry is bad, naming the first such sample of a batch."""
    if bad.any():
        sample = np.argwhere(bad)[0][: bad.ndim - sample_dims]
        where = f" in sample {', '.join(map(str, sample))}" if sample.size else ""
        raise ValueError(f"{problem}{where}. {remedy}")
