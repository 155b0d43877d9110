"""The lock that threads take to build anything, or to run a model that is not machine code.

CasADi's options and torch's forward derivatives belong to the whole process, and a simulator serves one thread at a
time. A compiled step needs no lock: it holds the interpreter's from start to end.
"""

import os
import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):  # or a worker could be born with it held by a thread that the worker lacks
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


def locked(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def with_lock(*args: P.args, **kwargs: P.kwargs) -> T:
        with LOCK:
            return function(*args, **kwargs)

    return with_lock
