"""What a filter returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays import Floats
from .kernels import FEASIBLE, LASTING, STALLED, UNSAFE

_CODES = np.arange(2 * LASTING)
FLAGS = [
    np.array([guard & (_CODES % FEASIBLE != UNSAFE), _CODES & FEASIBLE > 0, _CODES & STALLED > 0])
    for guard in (False, True)
]
"""`certified`, `feasible` and `stalled` for each code that a kernel gives, with the guard off and on."""


def durations(guard: bool, horizon: float) -> Floats:
    """`safe_for` for each code."""
    return np.where(FLAGS[guard][0], np.where(_CODES & LASTING, np.inf, horizon), 0.0)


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
        safe_for: (...), the seconds for which the certificate holds: infinity if its plan ends in a terminal set,
            the system's horizon if not, and 0 with no certificate.
    """

    action: Any
    status: Any
    certified: Any
    feasible: Any
    stalled: Any
    safe_for: Any
