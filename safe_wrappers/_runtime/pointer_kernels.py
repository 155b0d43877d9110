"""Spans: bare views of contiguous memory, for use inside kernels.

A numba array is seven to nine words, a reference count and a test for negative indices. For problems of a
few entries, handing those from helper to helper costs more than the arithmetic.
A span is a pointer and a shape. It does not keep its memory alive, so spans are only ever made of
arrays that Python passed in. Indices are checked when NUMBA_BOUNDSCHECK=1.
"""

import itertools
import operator
from typing import Any, TypeAlias, get_type_hints

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, models, register_model
from numpy.typing import NDArray

Vector: TypeAlias = Any
"""Has `len(v)` and `v[i]`."""
Matrix: TypeAlias = Any
"""Has `len(M)`, `M[i, j]`, and `M[i]` for a row."""

ZERO: Any = np.int64(0)
"""For counters that are passed on: a literal 0 would have numba compile the callee a second time."""


class _Span(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, ndim: int) -> None:
        self.dtype, self.ndim = dtype, ndim
        super().__init__(f"span({dtype}, {ndim})")

    def item(self, index: Any) -> Any:
        return self.dtype if self.ndim == 1 or isinstance(index, types.BaseTuple) else _Span(self.dtype, 1)


class _Layout(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Span) -> None:
        sizes = [(f"size{axis}", types.intp) for axis in range(kind.ndim)]
        super().__init__(manager, kind, [("data", types.CPointer(kind.dtype)), *sizes])


def _locate(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    data, *shape = cgutils.unpack_tuple(builder, values[0], 1 + kinds[0].ndim)
    if not context.fastmath:
        # Outside `vectorised` helpers loops are short: unrolling gains nothing and doubles the time to compile.
        builder.function.attributes.add("optsize")
    paired = isinstance(kinds[1], types.BaseTuple)
    indices = cgutils.unpack_tuple(builder, values[1]) if paired else [values[1]]
    for axis, index in enumerate(indices):
        if context.enable_boundscheck:
            cgutils.do_boundscheck(context, builder, index, shape[axis], axis)
        data = builder.gep(data, [builder.mul(index, shape[1]) if axis < len(shape) - 1 else index])
    return data


def _get(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    place = _locate(context, builder, kinds.args, values)
    if isinstance(kinds.return_type, _Span):
        return cgutils.make_anonymous_struct(builder, [place, builder.extract_value(values[0], 2)])
    return builder.load(place)


def _set(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    builder.store(values[2], _locate(context, builder, kinds.args, values))
    return context.get_dummy_value()


def _register(operation: Any, arguments: int, typing: Any, lowering: Any) -> None:
    def generic(self: Any, kinds: Any, keywords: Any) -> Any:
        return typing(*map(types.unliteral, kinds)) if isinstance(kinds[0], _Span) else None

    infer_global(operation)(type("SpanTemplate", (AbstractTemplate,), {"generic": generic}))
    lower_builtin(operation, _Span, *[types.Any] * (arguments - 1))(lowering)


register_model(_Span)(_Layout)
_register(operator.getitem, 2, lambda span, index: signature(span.item(index), span, index), _get)
_register(operator.setitem, 3, lambda span, index, value: signature(types.none, span, index, span.dtype), _set)
_register(len, 1, lambda span: signature(types.intp, span), lambda c, b, kinds, values: b.extract_value(values[0], 1))


def _maker(ndim: int, dtype: Any = None) -> Any:
    def define(typing: Any, source: Any, start: Any, *shape: Any) -> Any:
        kind = _Span(dtype or source.dtype, ndim)

        def emit(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
            data = builder.gep(_data(context, builder, source, values[0]), [values[1]])
            data = builder.bitcast(data, context.get_value_type(types.CPointer(kind.dtype)))
            return cgutils.make_anonymous_struct(builder, [data, *values[2:]])

        return kind(source, *[types.intp] * (1 + ndim)), emit

    if ndim == 1:
        return intrinsic(lambda typing, source, start, length: define(typing, source, start, length))
    return intrinsic(lambda typing, source, start, rows, columns: define(typing, source, start, rows, columns))


def _data(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, _Span):
        return builder.extract_value(value, 0)
    return context.make_array(kind)(context, builder, value).data


def _address(typing: Any, source: Any) -> Any:
    def emit(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
        return builder.ptrtoint(_data(context, builder, source, values[0]), cgutils.intp_t)

    return types.intp(source), emit


vector = _maker(1)
"""`vector(source, start, length)`: part of a span or of a contiguous array, counted in flat entries."""
matrix = _maker(2)
"""`matrix(source, start, rows, columns)`."""
integers = _maker(1, types.int64)
"""`integers(source, start, length)`: scratch memory, taken as int64."""
address = intrinsic(_address)


def _after(typing: Any, table: Any, rows: Any, columns: Any) -> Any:
    def emit(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
        data, height, width = cgutils.unpack_tuple(builder, values[0], 3)
        return cgutils.make_anonymous_struct(builder, [builder.gep(data, [builder.mul(height, width)]), *values[1:]])

    return table(table, types.intp, types.intp), emit


def _named(typing: Any, kind: Any, source: Any) -> Any:
    def numba_type(own: Any) -> Any:
        members = [types.int64 if each is int else numba_type(each) for each in get_type_hints(own).values()]
        return types.BaseTuple.from_types(members, own)

    def emit(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
        data, places = _data(context, builder, source, values[1]), itertools.count()

        def load(own: Any) -> Any:
            if own is types.int64:
                return builder.load(builder.gep(data, [cgutils.intp_t(next(places))]))
            return context.make_tuple(builder, own, [load(member) for member in own])

        return load(kinds.return_type)

    return numba_type(kind.instance_class)(kind, source), emit


table_after = intrinsic(_after)
"""`table_after(table, rows, columns)`: a matrix in the scratch memory that follows another."""
named = intrinsic(_named)
"""`named(Settings, numbers)`: the named tuple of whole numbers, nested or not, that `flattened` made an array of.

Python hands over one array much faster than a tuple, and only the fields that are used are ever loaded.
"""


def flattened(settings: tuple[Any, ...]) -> NDArray[np.int64]:
    return np.concatenate([flattened(each) if isinstance(each, tuple) else [int(each)] for each in settings])
