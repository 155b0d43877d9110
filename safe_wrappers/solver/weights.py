"""Weights on the correction, as a change of units: in √weights·u, plain distance is the right one."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import device_for_doubles, first_tensor, like, reject, with_gradient_of
from .exact import Solution
from .result import Projection


class Scaling:
    """Attributes:
    arguments: The action, A, b, low and high in the new units.
    """

    def __init__(self, given: tuple[Any, ...], columns: Any, weights: Any) -> None:
        self._example = first_tensor(*given, weights), given[0]
        self._device = device_for_doubles(self._example[0])
        action, A, b, low, high, weights = map(self._double, (*given, weights))
        try:
            roots = weights.sqrt() * torch.ones_like(action)
        except RuntimeError:
            raise ValueError(
                f"weights has shape {tuple(weights.shape)}, but action has {tuple(action.shape)}."
            ) from None
        bad = ~((roots > 0) & roots.isfinite()).numpy(force=True)
        reject(bad, 1, "weights is not positive and finite", "To pin an input, give it equal bounds.")

        if columns is None:
            A = A / roots[..., None, :]
        else:
            places = (
                torch.tensor(columns).to(self._device).long().clamp(0, roots.shape[-1] - 1)
            )  # the solver refuses the rest
            places = torch.broadcast_tensors(places, A, roots[..., :1, None])[0]
            A = A / roots.expand(*places.shape[:-2], -1).gather(-1, places.flatten(-2)).view(places.shape)
        least, most = (torch.where(v.isinf(), v, torch.where(v.isinf(), 0.0, v) * roots) for v in (low, high))
        self.arguments = (action * roots, A, b, least, most)
        self._roots, self._original = roots, (action, low, high)

    def guess(self, warm_start: Any) -> Any:
        if warm_start is None or isinstance(warm_start, Projection | Solution):
            return warm_start
        return self._double(warm_start) * self._roots

    def undo(self, scaled: Tensor) -> Any:
        (action, low, high), (tensor, first) = self._original, self._example
        answer = scaled / self._roots
        # Scaling there and back rounds, which must neither move an input that was left alone nor leave the bounds.
        answer = with_gradient_of(torch.where(scaled == self.arguments[0], action, answer).clamp(low, high), answer)
        return like(answer, first if tensor is None else tensor)

    def _double(self, value: Any) -> Tensor:
        tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        return tensor.to(self._device).double()
