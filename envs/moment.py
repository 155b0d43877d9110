"""What the picture needs to know about one step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from safe_wrappers import Status


class Moment(NamedTuple):
    """The state after a step, and the action that led there. The status is None where no filter ran."""

    state: NDArray[np.float64]
    executed: NDArray[np.float64]
    nominal: NDArray[np.float64]
    status: Status | None
    contact: bool
