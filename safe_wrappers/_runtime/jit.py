"""The decorators for numba kernels."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from . import cache

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_FILES = [Path(__file__), *sorted(Path(__file__).parents[1].rglob("*kernels.py"))]
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in _FILES)).hexdigest()


class _KernelCache(NullCache):  # type: ignore[misc]
    """numba's own cache trusts its files, and notices a change only in a kernel's own module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        own = hashlib.sha256(Path(function.__code__.co_filename).read_bytes()).hexdigest()
        constants = {name: value for name, value in function.__globals__.items() if isinstance(value, int | float)}
        self._name = f"{function.__module__}.{function.__qualname__} {own} {constants}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        stored = cache.load(self._key(signature, context.codegen()))
        return None if stored is None else CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        cache.store(self._key(signature, compiled.codegen), serialize.dumps(compiled._reduce()))

    def _key(self, signature: Any, codegen: Any) -> bytes:
        versions = f"{sys.version} {numba.__version__} {codegen.magic_tuple()} {_SOURCES}"
        return f"{self._name} {signature} {bool(numba.config.BOUNDSCHECK)} {versions}".encode()


def kernel(function: F) -> F:
    """Compile a function that Python calls, and keep the result on disk. It may not allocate."""
    dispatcher = numba.njit(function, **_OPTIONS)
    dispatcher._cache = _KernelCache(function)
    return cast(F, dispatcher)


def helper(function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def inlined(function: F) -> F:
    """A helper so short that a call would cost more than its work."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS))


def vectorised(function: F) -> F:
    """A helper whose loops are long enough for vector instructions, and whose sums may be reordered."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, fastmath={"reassoc", "contract"}, **_OPTIONS))
