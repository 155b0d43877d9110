"""A scalar graph as ONNX operators on a batch.

Each operator costs about a microsecond however small it is, so numbers that are computed in the same way,
such as the margins of forty discs, go through one together.
"""

from collections import defaultdict
from typing import Any, TypeAlias

import casadi as ca
import numpy as np

from .graph import DOUBLE, Value
from .operations import GIVES_FLAGS, OPERATIONS, TAKES_FLAGS, WHERE

Node: TypeAlias = tuple[Any, ...]
"""An operation and its operands' indices; or an input and its column; or a constant and its bytes."""


def evaluate(function: Any, table: Value, parameters: Any = ()) -> Value:
    """Apply a CasADi function of (parameters, row) to each row of a table."""
    row = ca.SX.sym("row", function.nnz_in(1))
    fixed = function(ca.DM(np.asarray(parameters, float)[: function.nnz_in(0)]), row)
    nodes, outputs = _nodes(ca.Function("fixed", [row], [ca.densify(fixed)]))
    batch = _Batch(nodes, table.then("Transpose"))
    for group in _groups(nodes, outputs):
        batch.compute(group)
    return batch.collect(outputs).then("Transpose")


def _nodes(function: Any) -> tuple[list[Node], list[int]]:
    """Without repeats, and each after its operands."""
    known: dict[Node, int] = {}
    nodes: list[Node] = []
    registers: dict[int, int] = {}
    outputs = [0] * function.nnz_out(0)
    for i in range(function.n_instructions()):
        operation, reads, writes = (getattr(function, f"instruction_{part}")(i) for part in ("id", "input", "output"))
        if operation == ca.OP_OUTPUT:
            outputs[writes[1]] = registers[reads[0]]
            continue
        if operation == ca.OP_INPUT:
            node: Node = (operation, reads[1])
        elif operation == ca.OP_CONST:
            node = (operation, np.float64(function.instruction_constant(i)).tobytes())
        else:
            node = _simplified(nodes, (operation, *(registers[each] for each in reads)))
        if known.setdefault(node, len(nodes)) == len(nodes):
            nodes.append(node)
        registers[writes[0]] = known[node]
    return nodes, outputs


def _simplified(nodes: list[Node], node: Node) -> Node:
    if node[0] == ca.OP_ADD and all(nodes[each][0] == ca.OP_IF_ELSE_ZERO for each in node[1:]):
        for (_, flag, yes), (_, opposite, no) in ([nodes[i] for i in pair] for pair in (node[1:], node[:0:-1])):
            if nodes[opposite] == (ca.OP_NOT, flag):
                return WHERE, flag, yes, no
    return node


def _operands(node: Node) -> Node:
    return () if node[0] in (ca.OP_INPUT, ca.OP_CONST) else node[1:]


def _groups(nodes: list[Node], outputs: list[int]) -> list[list[int]]:
    """Nodes that apply the same operation to members of the same groups, in an order in which they can run."""
    needed = set(outputs)
    for index in reversed(range(len(nodes))):
        needed.update(_operands(nodes[index]) if index in needed else ())
    kinds: dict[Node, int] = {}
    kind_of: dict[int, int] = {}
    members = defaultdict(list)
    for index in sorted(needed):
        kind = (nodes[index][0], *(kind_of[each] for each in _operands(nodes[index])))
        kind_of[index] = kinds.setdefault(kind, len(kinds))
        members[kind_of[index]].append(index)
    return [group for group in members.values() if _operands(nodes[group[0]])]


class _Batch:
    """Holds each group as a table with a row per member and a column per sample."""

    def __init__(self, nodes: list[Node], inputs: Value) -> None:
        self._nodes, self._sizes = nodes, {inputs: -1}
        self._places = {index: (inputs, node[1]) for index, node in enumerate(nodes) if node[0] == ca.OP_INPUT}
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
