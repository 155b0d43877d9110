"""Running a function on the environments of worker processes.

Neither library's workers take a function, but both take the name of an attribute. So the name is sent as an object
that, as the worker unpickles it, runs the function, leaves the outcome in an attribute, and turns into that one's name.
"""

import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium as gym

_OUTCOME = "outcome_for_the_safety_filter"


def in_workers(
    get_attr: Callable[[Any], Iterable[Any]], function: Callable[[Any], Any], rows: Sequence[int] | None = None
) -> list[Any]:
    """`function(env)` from each worker that `get_attr` asks, or from those of a Gymnasium vector that are named.

    The function must be one that pickle can name.
    """
    outcomes = list(get_attr(_Request(function, rows)))
    outcomes = outcomes if rows is None else [outcomes[row] for row in rows]
    for _, error in outcomes:
        if error is not None:
            raise error
    return [result for result, _ in outcomes]


class _Request:
    def __init__(self, function: Callable[[Any], Any], rows: Sequence[int] | None) -> None:
        self._function, self._rows = function, rows

    def __reduce__(self) -> tuple[Any, ...]:
        return _serve, (self._function, self._rows)


def _serve(function: Callable[[Any], Any], rows: Sequence[int] | None) -> str:
    scopes = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe(1)))
    worker = next(scope for scope in scopes if isinstance(scope.get("env"), gym.Env))  # the variables of its loop
    env = worker["env"]
    try:
        outcome: tuple[Any, Exception | None] = function(env) if rows is None or worker["index"] in rows else None, None
    except Exception as error:  # the parent raises it, and the worker lives on
        outcome = None, error
    setattr(env, _OUTCOME, outcome)
    return _OUTCOME
