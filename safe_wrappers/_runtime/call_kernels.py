"""Calling a routine by its address, so that one compiled kernel serves every system."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .._arrays import Floats
from .jit import helper, inlined, kernel
from .pointer_kernels import Matrix, Vector, address, matrix

WORD = ir.IntType(64)
SIGNATURE = ir.FunctionType(WORD, [WORD] * 4)
"""Takes the addresses of the parameters, the table and the result, and the row count. Returns 1 if it ran."""


class RoutineFailed(Exception):
    """A routine that runs in torch raised; its backend holds the cause."""


def _call(context: Any, address: Any, parameters: Any, table: Any, result: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.call(builder.inttoptr(arguments[0], SIGNATURE.as_pointer()), arguments[1:])

    return types.int64(*[types.int64] * 5), emit


_call_address = intrinsic(_call)


@helper
def run(routine: int, parameters: int, table: Matrix, result: Matrix) -> None:
    if _call_address(routine, parameters, address(table), address(result), len(table)) != 1:
        raise RoutineFailed


@inlined
def run_one(routine: int, row: Vector, result: Vector) -> None:
    """For a formula that needs no model, and so cannot fail."""
    _call_address(routine, 0, address(row), address(result), 1)


@kernel
def run_from_python(routine: int, parameters: int, table: Floats, result: Floats) -> None:
    rows = len(table)
    run(routine, parameters, matrix(table, 0, rows, table.shape[1]), matrix(result, 0, rows, result.shape[1]))
