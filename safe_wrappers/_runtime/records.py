"""Records: dataclasses of tensors that travel as one flat vector, and are read by name everywhere."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Generic, Self, TypeVar, cast

import torch
from torch import Tensor

R = TypeVar("R", bound="Record")
Offsets = TypeVar("Offsets", bound=tuple[int, ...])


class Record:
    """Its fields are tensors or other records."""

    def pack(self) -> Tensor:
        return torch.cat(
            [own.pack() if isinstance(own, Record) else own.reshape(-1).double() for own in vars(self).values()]
        )

    def changed(self, **changes: Any) -> Self:
        """A number fills the whole field."""
        return type(self)(**vars(self) | {name: _filled(getattr(self, name), new) for name, new in changes.items()})

    def where(self, condition: Tensor, other: Self) -> Self:
        """This record where the condition holds, and the other elsewhere."""

        def pick(own: Any, theirs: Any) -> Any:
            if own is theirs:
                return own
            return own.where(condition, theirs) if isinstance(own, Record) else torch.where(condition, own, theirs)

        return type(self)(*map(pick, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class Layout(Generic[R]):
    """Where each field of a record lies in its vector."""

    kind: type[R]
    shapes: tuple[tuple[str, "tuple[int, ...] | Layout[Any]"], ...]

    @staticmethod
    def of(
        kind: type[R], default: tuple[int, ...] = (), /, **shapes: "int | tuple[int, ...] | Layout[Any]"
    ) -> "Layout[R]":
        """Fields that are not named have the default shape, which is a single number."""
        given = {field.name: default for field in fields(kind)} | shapes  # type: ignore[arg-type]
        return Layout(
            kind, tuple((name, (shape,) if isinstance(shape, int) else shape) for name, shape in given.items())
        )

    @cached_property
    def size(self) -> int:
        return sum(_size(shape) for _, shape in self.shapes)

    def unpack(self, flat: Any) -> R:
        """Views of a tensor or an array, or of a batch of them along its last dimension."""
        values = {}
        for name, shape, start in self._fields():
            part = flat[..., start : start + _size(shape)]
            values[name] = shape.unpack(part) if isinstance(shape, Layout) else part.reshape((*flat.shape[:-1], *shape))
        return self.kind(**values)

    def zeros(self) -> R:
        return self.unpack(torch.zeros(self.size))

    def span(self, path: str) -> slice:
        """Of a field, named as `state` or, within a nested record, `qp_low` for `qp.low`."""
        return self._spans[path]

    @cached_property
    def _spans(self) -> dict[str, slice]:
        spans = {}
        for name, shape, start in self._fields():
            spans[name] = slice(start, start + _size(shape))
            for path, inner in shape._spans.items() if isinstance(shape, Layout) else ():
                spans[f"{name}_{path}"] = slice(start + inner.start, start + inner.stop)
        return spans

    def offsets(self, wanted: type[Offsets]) -> Offsets:
        """For a kernel: a named tuple with the start of each field that it names, and the record's `size`."""
        kind: Any = wanted
        return cast(Offsets, kind(*(self.size if path == "size" else self.span(path).start for path in kind._fields)))

    def _fields(self) -> Iterator[tuple[str, Any, int]]:
        start = 0
        for name, shape in self.shapes:
            yield name, shape, start
            start += _size(shape)


def _size(shape: "tuple[int, ...] | Layout[Any]") -> int:
    return shape.size if isinstance(shape, Layout) else math.prod(shape)


def _filled(field: Any, value: Any) -> Any:
    if isinstance(value, Record):
        return value
    return value.to(field.dtype).expand(field.shape) if isinstance(value, Tensor) else torch.full_like(field, value)
