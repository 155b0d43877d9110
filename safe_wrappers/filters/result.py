"""What a filter returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .kernels import FEASIBLE, STALLED, UNSAFE

_CODES = np.arange(2 * STALLED)
FLAGS = [
    np.array([guard & (_CODES % FEASIBLE != UNSAFE), _CODES & FEASIBLE > 0, _CODES >= STALLED])
    for guard in (False, True)
]
"""`certified`, `feasible` and `stalled` for each code that a kernel gives, with the guard off and on."""


@dataclass(slots=True)
class FilterResult:
    """A filter's answer: plain values for one NumPy state, otherwise arrays or tensors over the batch.

    For a `MultiAgentSystem`, the last batch dimension is the agents.

    Attributes:
        action: (..., m), the action to apply.
        status: (...), a `Status` per sample.
        certified: (...), the guard's verdict. Always false with the guard off.
        feasible: (...), the QP's verdict: whether an action within the bounds meets every row.
        stalled: (...), whether the filter holds the system all but still, though the action would move it.
    """

    action: Any
    status: Any
    certified: Any
    feasible: Any
    stalled: Any
