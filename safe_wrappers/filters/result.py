"""What a filter returns, and the one number per sample from which it is read."""

from typing import Any

import numpy as np
from torch import Tensor

from .._arrays import like
from ..status import Status

STATUSES = 8
"""A code's remainder by this is its status."""
_FEASIBLE, _STALLED, _LASTING, _MARGIN = 8, 16, 32, 64
_BY_NUMBER, _UNSAFE = tuple(Status), int(Status.UNSAFE)


def encode(status: Tensor, feasible: Tensor, stalled: Tensor, lasting: Tensor, margin: Tensor) -> Tensor:
    return status + _FEASIBLE * feasible + _STALLED * stalled + _LASTING * lasting + _MARGIN * (margin + 1)


class FilterResult:
    """A filter's answer: plain values for one NumPy state, otherwise arrays or tensors over the batch.

    For a `MultiAgentSystem`, the last batch dimension is the agents.

    Attributes:
        action: (..., m), the action to apply.
    """

    __slots__ = ("_codes", "_horizon", "action")

    def __init__(self, action: Any, codes: Any, horizon: float) -> None:
        """The horizon is zero with no guard."""
        self.action, self._codes, self._horizon = action, codes, horizon

    @property
    def status(self) -> Any:
        """(...), a `Status` per sample."""
        status = self._codes & (STATUSES - 1)
        return _BY_NUMBER[status] if type(status) is int else self._shown(status)

    @property
    def certified(self) -> Any:
        """(...), the guard's verdict. Always false with the guard off."""
        return self._shown(self._is_certified())

    @property
    def feasible(self) -> Any:
        """(...), the QP's verdict: whether an action within the bounds meets every row."""
        return self._shown(self._codes & _FEASIBLE > 0)

    @property
    def stalled(self) -> Any:
        """(...), whether the filter holds the system all but still, though the action would move it."""
        stalled = self._codes & _STALLED > 0
        return stalled if type(stalled) is bool else self._shown(stalled)

    @property
    def margin(self) -> Any:
        """(...), the index of the margin for which the action was changed, or −1. A swarm's pair margins come last."""
        margin = self._codes // _MARGIN - 1
        return margin if type(margin) is int else self._shown(margin)

    @property
    def safe_for(self) -> Any:
        """(...), the seconds for which the certificate holds: infinity if its plan ends in a terminal set, the
        system's horizon if not, and 0 with no certificate.
        """
        seconds = np.where(self._is_certified(), np.where(self._codes & _LASTING, np.inf, self._horizon), 0.0)
        return float(seconds) if type(self._codes) is int else self._shown(seconds)

    def _is_certified(self) -> Any:
        return (self._codes & (STATUSES - 1) != _UNSAFE) & (self._horizon > 0)

    def _shown(self, values: Any) -> Any:
        return like(values, self.action) if isinstance(self.action, Tensor) else values

    def __repr__(self) -> str:
        names = ("action", "status", "certified", "feasible", "stalled", "margin", "safe_for")
        return f"FilterResult({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"
