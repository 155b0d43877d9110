"""A CasADi function as a list of nodes, for the code that translates or analyses it."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import casadi as ca
import numpy as np

Node: TypeAlias = tuple[Any, ...]
"""An operation and its operands' indices; or an input, its argument and its position; or a constant and its bytes."""

WHERE = -1
"""Stands for the three operations that CasADi makes of a choice."""


class Graph:
    """Nodes without repeats, each after its operands."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.outputs: list[int] = []
        self._known: dict[Node, int] = {}

    @staticmethod
    def of(function: Any) -> "Graph":
        graph, registers = Graph(), dict[int, int]()
        graph.outputs = [0] * function.nnz_out(0)
        for i in range(function.n_instructions()):
            operation, reads = function.instruction_id(i), function.instruction_input(i)
            writes = function.instruction_output(i)
            if operation == ca.OP_OUTPUT:
                graph.outputs[writes[1]] = registers[reads[0]]
            elif operation == ca.OP_INPUT:
                registers[writes[0]] = graph.add(operation, *reads)
            elif operation == ca.OP_CONST:
                registers[writes[0]] = graph.add(operation, np.float64(function.instruction_constant(i)).tobytes())
            else:
                registers[writes[0]] = graph.add(*graph._joined(operation, *(registers[each] for each in reads)))
        return graph

    def add(self, *node: Any) -> int:
        if self._known.setdefault(node, len(self.nodes)) == len(self.nodes):
            self.nodes.append(node)
        return self._known[node]

    def operands(self, index: int) -> Node:
        node = self.nodes[index]
        return () if node[0] in (ca.OP_INPUT, ca.OP_CONST) else node[1:]

    def constant(self, index: int) -> float | None:
        operation, value, *_ = self.nodes[index]
        return float(np.frombuffer(value)[0]) if operation == ca.OP_CONST else None

    def needed(self, targets: Iterable[int], operands: Callable[[int], Iterable[int]] | None = None) -> list[int]:
        """The targets and all that they are computed from, in order."""
        found, pending, operands = set[int](), list(targets), operands or self.operands
        while pending:
            if (index := pending.pop()) not in found:
                found.add(index)
                pending.extend(operands(index))
        return sorted(found)

    def _joined(self, operation: int, *operands: int) -> Node:
        if operation == ca.OP_ADD and all(self.nodes[each][0] == ca.OP_IF_ELSE_ZERO for each in operands):
            for (_, flag, yes), (_, opposite, no) in ([self.nodes[i] for i in p] for p in (operands, operands[::-1])):
                if self.nodes[opposite] == (ca.OP_NOT, flag):
                    return WHERE, flag, yes, no
        return operation, *operands
