"""What the picture needs to know about one step."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Moment(NamedTuple):
    """The state after a step, and what led there. For a swarm, each field from `state` on has a row per robot.

    The status is None where no filter ran. The plan is the states that the guard foresaw for one robot, from the last.
    """

    steps: int
    state: NDArray[np.float64]
    contact: Any
    arrived: Any
    executed: Any = 0.0
    nominal: Any = 0.0
    status: Any = None
    stalled: Any = False
    plan: Any = None
