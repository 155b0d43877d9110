"""Machine code on disk, between processes. A cache that is deleted, full or damaged costs a compile."""

import hashlib
import logging
import os
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

_logger = logging.getLogger("safe_wrappers")


def load(key: bytes) -> bytes | None:
    """What was stored under a key, which must cover everything that it was made from."""
    with suppress(OSError):
        stored = _path(key).read_bytes()
        if stored[:32] == _digest(key + stored[32:]):  # LLVM aborts the process on damaged code
            return stored[32:]
    _announce_compilation()
    return None


def store(key: bytes, contents: bytes) -> None:
    path = _path(key)
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_digest(key + contents) + contents)
        partial.replace(path)
    except OSError as error:
        _logger.info("safe_wrappers: machine code is not kept for later runs: %s", error)
        with suppress(OSError):
            partial.unlink()


def _path(key: bytes) -> Path:
    folder = os.environ.get("SAFE_WRAPPERS_CACHE") or platformdirs.user_cache_dir("safe_wrappers")
    return Path(folder, _digest(key).hex())


def _digest(contents: bytes) -> bytes:
    return hashlib.sha256(contents).digest()


@cache
def _announce_compilation() -> None:
    # At warning level, logging prints to standard error even where nobody has configured it.
    _logger.warning("safe_wrappers: compiling to machine code (a few seconds; later runs reuse it)")
