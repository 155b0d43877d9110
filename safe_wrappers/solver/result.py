"""What `project` returns."""

from typing import Any

import numpy as np

from .._arrays import like
from ..status import Status
from .dense_kernels import ITERATIONS, RESIDUAL, STATUS
from .exact import Solution
from .splitting import Iterate


class Projection:
    """The answer of `project`: tensors if any input was one, plain values for one NumPy problem, else arrays.

    Attributes:
        action: (..., m), within its bounds.
    """

    __slots__ = ("action", "iterate", "solution")

    def __init__(self, action: Any, solution: Solution, iterate: Iterate | None) -> None:
        self.action = action
        self.solution, self.iterate = solution, iterate  # the solver's own tables, which a warm start reads

    @property
    def status(self) -> Any:
        """(...), a `Status` per sample."""
        status = self._per_sample(self._whole_numbers(STATUS))
        return Status(status) if isinstance(status, int) else status

    @property
    def feasible(self) -> Any:
        """(...), whether the action is known to meet every row."""
        return self._per_sample(self.solution.reports[:, STATUS] <= int(Status.CORRECTED))

    @property
    def iterations(self) -> Any:
        """(...), the splitting steps or rounds of ascent taken; none if there was nothing to search for."""
        return self._per_sample(self._whole_numbers(ITERATIONS))

    @property
    def residual(self) -> Any:
        """(...), ‖A u + s − b‖ over rows of unit length, with the slack s ≥ 0."""
        return self._per_sample(self.solution.reports[:, RESIDUAL] + 0.0)

    def _whole_numbers(self, column: int) -> Any:
        values = self.solution.reports[:, column]
        return values.astype(np.int64) if isinstance(values, np.ndarray) else values.long()

    def _per_sample(self, values: Any) -> Any:
        if isinstance(self.action, np.ndarray) and self.action.ndim == 1:
            return values.item()
        return like(values.reshape(self.action.shape[:-1]), self.action)

    def __repr__(self) -> str:
        return f"Projection(action={self.action!r}, status={self.status!r})"
