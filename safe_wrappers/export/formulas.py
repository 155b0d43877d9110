"""A scalar graph as ONNX operators on a batch.

Each operator costs about a microsecond however small it is, so numbers that are computed in the same way,
such as the margins of forty discs, go through one together.
"""

from collections import defaultdict
from typing import Any

import casadi as ca
import numpy as np

from .._runtime.compiler.graph import Graph, Node
from .graph import DOUBLE, Value
from .operations import GIVES_FLAGS, OPERATIONS, TAKES_FLAGS


def evaluate(function: Any, table: Value, parameters: Any = ()) -> Value:
    """Apply a CasADi function of (parameters, row) to each row of a table."""
    row = ca.SX.sym("row", function.nnz_in(1))
    fixed = function(ca.DM(np.asarray(parameters, float)[: function.nnz_in(0)]), row)
    graph = Graph.of(ca.Function("fixed", [row], [ca.densify(fixed)]))
    batch = _Batch(graph.nodes, table.then("Transpose"))
    for group in _groups(graph):
        batch.compute(group)
    return batch.collect(graph.outputs).then("Transpose")


def _groups(graph: Graph) -> list[list[int]]:
    """Nodes that apply the same operation to members of the same groups, in an order in which they can run."""
    kinds: dict[Node, int] = {}
    kind_of: dict[int, int] = {}
    members = defaultdict(list)
    for index in graph.needed(graph.outputs):
        kind = (graph.nodes[index][0], *(kind_of[each] for each in graph.operands(index)))
        kind_of[index] = kinds.setdefault(kind, len(kinds))
        members[kind_of[index]].append(index)
    return [group for group in members.values() if graph.operands(group[0])]


class _Batch:
    """Holds each group as a table with a row per member and a column per sample."""

    def __init__(self, nodes: list[Node], inputs: Value) -> None:
        self._nodes, self._sizes = nodes, {inputs: -1}
        self._places = {index: (inputs, node[2]) for index, node in enumerate(nodes) if node[0] == ca.OP_INPUT}
        self._inputs = inputs

    def compute(self, group: list[int]) -> None:
        operation, operands = self._nodes[group[0]][0], zip(*(self._nodes[index][1:] for index in group), strict=True)
        flags = TAKES_FLAGS.get(operation, 0)
        result = OPERATIONS[operation](*(self._gather(each, side < flags) for side, each in enumerate(operands)))
        self._sizes[result] = len(group)
        self._places |= {index: (result, place) for place, index in enumerate(group)}

    def collect(self, outputs: list[int]) -> Value:
        by_table = defaultdict(list)
        for index in dict.fromkeys(outputs):
            by_table[self._places.get(index, [None])[0]].append(index)
        tables = {source: self._gather(tuple(indices), as_flags=False) for source, indices in by_table.items()}
        if None in tables:  # constants, which have no column per sample yet
            tables[None] = tables[None].then("Expand", self._inputs.then("Shape", start=1))
        places = {index: place for place, index in enumerate(i for indices in by_table.values() for i in indices)}
        return self._inputs.graph.apply("Concat", *tables.values(), axis=0).then("Gather", [places[i] for i in outputs])

    def _gather(self, indices: tuple[int, ...], as_flags: bool) -> Value:
        """Members of one group. If they are all the same, one row stands for them."""
        indices, operation = indices[: 1 if len(set(indices)) == 1 else None], self._nodes[indices[0]][0]
        if operation == ca.OP_CONST:
            numbers = np.frombuffer(b"".join(self._nodes[index][1] for index in indices))[:, None]
            return self._inputs.graph.constant(numbers != 0 if as_flags else numbers)
        table, places = self._places[indices[0]][0], [self._places[index][1] for index in indices]
        if places != list(range(self._sizes[table])):
            table = table.then("Gather", places)
        if as_flags == (operation in GIVES_FLAGS):
            return table
        return table.then("Equal", 0.0).then("Not") if as_flags else table.then("Cast", to=DOUBLE)
