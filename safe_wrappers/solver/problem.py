"""A caller's arguments, checked and laid out as the tables that the solvers take."""

import math
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats, Ints, reject, view_floats

MAX_DENSE_INPUTS, MAX_DENSE_ENTRIES = 2048, 2**28
DENSE: Ints = np.zeros((1, 0), np.int64)

Shape = tuple[int, ...]


class Problem(NamedTuple):
    """Each table is (samples, entries), or (1, entries) if all samples share it. `A` is flat."""

    nominal: Floats
    A: Floats
    columns: Ints
    b: Floats
    low: Floats
    high: Floats


class Layout(NamedTuple):
    """How arguments of given shapes become tables. Lists are in the order action, A, b, low, high, columns."""

    batch: Shape
    samples: int
    k: int
    width: int
    m: int
    entries: list[Shape]  # of one sample
    full: list[Shape]  # what each argument is broadcast to
    tables: list[Shape]

    def problem(self, arguments: tuple[Any, ...], columns: Any) -> Problem:
        nominal, A, b, low, high = map(_table, arguments, self.full, self.tables)
        if columns is None:
            return Problem(nominal, A, DENSE, b, low, high)
        places = np.require(np.broadcast_to(columns, self.full[5]), np.int64, ["C", "W"]).reshape(self.tables[5])
        return Problem(nominal, A, places, b, low, high)

    def tensor(self, index: int, argument: Any, device: torch.device) -> Tensor:
        """One argument in float64, with a row per sample, and with its gradient."""
        tensor = argument if isinstance(argument, Tensor) else torch.from_numpy(np.array(argument))
        tensor = tensor.to(device, torch.int64 if index == 5 else torch.float64)
        return tensor.expand(*self.batch, *self.entries[index]).reshape(self.samples, *self.entries[index])

    def explain(self, problem: Problem) -> NoReturn:
        """Raise for the values that a solver has refused."""
        self.check(problem)
        raise ValueError("A times the action overflows. Scale the rows down.")

    def check(self, problem: Problem) -> None:
        def refuse(bad: Any, cause: str, remedy: str) -> None:
            reject(bad.reshape(*(self.batch if len(bad) == self.samples else ()), bad.shape[1]), 1, cause, remedy)

        nominal, A, columns, b, low, high = problem
        refuse(~np.isfinite(nominal), "action is NaN or infinite", "Check the policy that produced it.")
        refuse(~np.isfinite(A), "A is NaN or infinite", "Switch a row off with zeros.")
        refuse((columns < 0) | (columns >= self.m), "columns is out of range", f"Use 0 to {self.m - 1}.")
        refuse(np.isnan(b), "b is NaN", "Switch a row off with +inf.")
        empty = ~(low <= high) | (low == math.inf) | (high == -math.inf)
        refuse(empty, "No action lies between low and high", "Pass low ≤ high, with no NaN.")


def _table(value: Any, full: Shape, table: Shape) -> Floats:
    if type(value) is float:
        return _constant(value, table)
    array = view_floats(value)
    return (array if array.shape == full else np.broadcast_to(array, full).copy()).reshape(table)


@lru_cache(maxsize=64)
def _constant(value: float, shape: Shape) -> Floats:
    return np.full(shape, value)


def as_argument(value: Any) -> Any:
    """A tensor, an array, or a plain float."""
    if type(value) is float or isinstance(value, Tensor | np.ndarray):
        return value
    return float(value) if isinstance(value, int) else np.asarray(value, np.float64)


@lru_cache(maxsize=256)
def lay_out(action: Shape, A: Shape, b: Shape, low: Shape, high: Shape, columns: Shape | None) -> Layout:
    shapes = [tuple(shape) for shape in (action, A, b, low, high, *([] if columns is None else [columns]))]
    try:
        (*_, m), (*_, k, width) = action, A
        entries: list[Shape] = [(m,), (k, width), (k,), (m,), (m,), (k, width)][: len(shapes)]
        if m == 0 or shapes[2][-1:] != (k,) or (columns is None and width != m):
            raise ValueError
        whole = list(map(np.broadcast_shapes, shapes, entries))
        if any(shape[-len(own) :] != own for shape, own in zip(whole, entries, strict=True)):
            raise ValueError
        batches = [shape[: -len(own)] for shape, own in zip(whole, entries, strict=True)]
        batch = np.broadcast_shapes(*batches)
    except ValueError:
        given = ", ".join(map("{} {}".format, ("action", "A", "b", "low", "high", "columns"), shapes))
        raise ValueError(
            f"The shapes do not fit: {given}. Pass action as (..., m), A as (..., rows, m), b as (..., rows), "
            "and each bound as a number or (..., m)."
        ) from None

    samples = math.prod(batch)
    shared = [math.prod(own) == 1 and samples > 0 for own in batches]
    full = [shape if one else (*batch, *own) for one, shape, own in zip(shared, whole, entries, strict=True)]
    tables: list[Shape] = [(1 if one else samples, math.prod(own)) for one, own in zip(shared, entries, strict=True)]
    if columns is None and (m > MAX_DENSE_INPUTS or math.prod(tables[1]) > MAX_DENSE_ENTRIES):
        raise ValueError(
            f"A has shape {shapes[1]}, and dense rows are limited to {MAX_DENSE_INPUTS:,} inputs and "
            f"{MAX_DENSE_ENTRIES:,} entries. Pass sw.SparseRows(values, columns), or split the batch."
        )
    return Layout(batch, samples, k, width, m, entries, full, tables)
