"""Where machine code is kept between processes, and the decorator for numba kernels."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_logger = logging.getLogger("safe_wrappers")


@cache
def cache_folder() -> Path | None:
    """A writable folder for this version of the kernels, or None if there is none."""
    # numba notices a change only in a kernel's own file, and ours call one another across files.
    sources = sorted(Path(__file__).parent.rglob("*kernels.py"))
    options = f"{_OPTIONS} {numba.config.BOUNDSCHECK}".encode()
    version = hashlib.sha256(options + b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    folder = Path(os.environ.get("SAFE_WRAPPERS_CACHE") or platformdirs.user_cache_dir("safe_wrappers"))
    try:
        (folder / version).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder / version).close()
    except OSError:
        return None
    return folder / version


@cache
def announce_compilation() -> None:
    """Say, once per process, why there is a pause."""
    # At warning level, logging prints to standard error even where nobody has configured it.
    _logger.warning("safe_wrappers: compiling to machine code (a few seconds; later runs reuse it)")


def kernel(function: F) -> F:
    """Compile a function that Python calls, and keep the result on disk. It may not allocate."""
    folder, users_folder = cache_folder(), numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)  # numba reads this as the decorator runs, and not again
    try:
        return cast(F, numba.njit(function, cache=folder is not None, **_OPTIONS))
    finally:
        numba.config.CACHE_DIR = users_folder


def helper(function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def inlined(function: F) -> F:
    """A helper so short that a call would cost more than its work."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS))


def vectorised(function: F) -> F:
    """A helper whose loops are long enough for vector instructions, and whose sums may be reordered."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, fastmath={"reassoc", "contract"}, **_OPTIONS))


@cache
def announce_unless_cached(function: Callable[..., Any]) -> None:
    folder = cache_folder()
    if folder is None or not any(folder.glob(f"*/*.{function.__name__}-*.nbc")):
        announce_compilation()
