"""Writing an ONNX graph as ordinary expressions."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT, DOUBLE, INT64, BOOL = (getattr(onnx.TensorProto, name) for name in ("FLOAT", "DOUBLE", "INT64", "BOOL"))


@dataclass(frozen=True)
class Value:
    graph: "Graph"
    name: str

    def then(self, operator: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.apply(operator, self, *others, **attributes)

    def _reflected(self, operator: str, other: Any) -> "Value":
        return self.graph.apply(operator, other, self)

    __add__, __radd__ = partialmethod(then, "Add"), partialmethod(_reflected, "Add")
    __sub__, __rsub__ = partialmethod(then, "Sub"), partialmethod(_reflected, "Sub")
    __mul__, __rmul__ = partialmethod(then, "Mul"), partialmethod(_reflected, "Mul")
    __truediv__, __rtruediv__ = partialmethod(then, "Div"), partialmethod(_reflected, "Div")
    __lt__, __gt__, __neg__ = partialmethod(then, "Less"), partialmethod(then, "Greater"), partialmethod(then, "Neg")

    def columns(self, start: int, stop: int = 2**62) -> "Value":
        return self.then("Slice", [start], [stop], [1])


class Graph:
    """Numbers and arrays among an operator's inputs become constants: float64 or int64, as NumPy takes them."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[Any, onnx.TensorProto] = {}
        self._numbers = numbers or itertools.count()  # shared with subgraphs, which see their parents' names
        self._applied: dict[Any, Value] = {}

    def apply(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        names = [(value if isinstance(value, Value) else self.constant(value)).name for value in inputs]
        if (key := (operator, *names, repr(attributes))) not in self._applied:
            self._applied[key] = self._fresh()
            self.nodes.append(helper.make_node(operator, names, [self._applied[key].name], **attributes))
        return self._applied[key]

    def constant(self, value: Any) -> Value:
        array = np.asarray(value)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, self._fresh().name)
        return Value(self, self.constants[key].name)

    def beside(self, *tables: Value) -> Value:
        return self.apply("Concat", *tables, axis=1)

    def repeat(self, table: Value, is_running: Callable[[Value], Value], step: Callable[[Value], Value]) -> Value:
        """Replace each running row of a table by its step, until none runs. Rows that have stopped cost nothing."""

        def running(rows: Value) -> tuple[Value, Value]:
            places = is_running(rows.then("Gather", 0, axis=1)).then("NonZero")
            return places, places.then("Size") > 0

        body = Graph(self._numbers)
        count, going, before = body._fresh(), body._fresh(), body._fresh()
        places = running(before)[0].then("Transpose")
        after = before.then("ScatterND", places, step(before.then("GatherND", places)))
        inputs = [_typed(count, INT64, 0), _typed(going, BOOL, 0), _typed(before, DOUBLE, 2)]
        outputs = [_typed(running(after)[1], BOOL, 0), _typed(after, DOUBLE, 2)]
        loop, result = (
            helper.make_graph(body.nodes, count.name, inputs, outputs, [*body.constants.values()]),
            self._fresh(),
        )
        self.nodes.append(helper.make_node("Loop", ["", running(table)[1].name, table.name], [result.name], body=loop))
        return result

    def _fresh(self) -> Value:
        return Value(self, f"_{next(self._numbers):x}")


def _typed(value: Value, kind: int, rank: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(value.name, kind, [None] * rank)
