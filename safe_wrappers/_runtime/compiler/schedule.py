"""Emitting a graph so that what `Model.when` guards is computed only if it is wanted.

`when(flags, values)` is a choice between each value and zero, whose flag is marked with a number that is the same
throughout one call. Other consumers of the graph see an ordinary choice. Here it becomes a branch on whether any
flag is set, with one more inside for each flag that has enough work of its own.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from typing import Any

import casadi as ca
from llvmlite import ir

from .graph import Graph
from .operations import call, constant, emit
from .symbolic import SX

WORTH_A_BRANCH = 12  # operations

Values = dict[int, Any]


def only_when(flags: SX, values: SX, mark: int) -> SX:
    return ca.if_else(ca.copysign(flags, mark), values, 0)


class Schedule:
    """Args:
    kind: A double, or a vector of lanes.
    read: Gives an entry of an argument.
    active: The lanes whose results will be used.
    """

    def __init__(
        self, builder: Any, graph: Graph, kind: Any, read: Callable[[int, int], Any], active: Any = None
    ) -> None:
        self._builder, self._graph, self._kind, self._read, self._active = builder, graph, kind, read, active

    def outputs(self) -> list[Any]:
        """Emit every instruction but the stores, which must come last for a row to be replaced in place."""
        values: Values = {}
        self._emit(self._graph.outputs, values)
        return [values[index] for index in self._graph.outputs]

    def _mark(self, index: int) -> int | None:
        nodes = self._graph.nodes
        is_marked = nodes[index][0] == ca.OP_IF_ELSE_ZERO and nodes[nodes[index][1]][0] == ca.OP_COPYSIGN
        return nodes[nodes[index][1]][2] if is_marked else None

    def _missing(self, targets: list[int], values: Values, lazily: bool) -> list[int]:
        def operands(index: int) -> tuple[int, ...]:
            if index in values:
                return ()
            return self._graph.operands(index)[: 1 if lazily and self._mark(index) is not None else None]

        return [index for index in self._graph.needed(targets, operands) if index not in values]

    def _emit(self, targets: list[int], values: Values) -> None:
        wanted = self._missing(targets, values, lazily=True)
        for index in wanted:
            if index in values:
                continue
            operation, *operands = self._graph.nodes[index]
            if (mark := self._mark(index)) is not None:
                self._emit_guarded([each for each in wanted if self._mark(each) == mark], set(wanted), values)
            elif operation == ca.OP_INPUT:
                values[index] = self._read(*operands)
            elif operation == ca.OP_CONST:
                values[index] = constant(self._kind, self._graph.constant(index) or 0.0)
            elif operation == ca.OP_COPYSIGN:
                values[index] = values[operands[0]]
            else:
                values[index] = emit(self._builder, operation, *(values[each] for each in operands))

    def _emit_guarded(self, choices: list[int], wanted: set[int], values: Values) -> None:
        by_flag, nodes = defaultdict(list), self._graph.nodes
        for choice in choices:
            by_flag[nodes[choice][1]].append(choice)
        guarded = [nodes[choice][2] for choice in choices]
        self._emit([*by_flag, *wanted.intersection(self._missing(guarded, values, lazily=False))], values)

        owners = {flag: self._missing([nodes[c][2] for c in own], values, True) for flag, own in by_flag.items()}
        users: dict[int, int] = defaultdict(int)
        for work in owners.values():
            for index in work:
                users[index] += 1

        def choose(own: list[int], inner: Values) -> None:
            self._emit([nodes[choice][2] for choice in own], inner)
            for choice in own:
                inner[choice] = emit(self._builder, ca.OP_IF_ELSE_ZERO, *(inner[each] for each in nodes[choice][1:]))

        def all_of_them(inner: Values) -> None:
            self._emit([index for index, count in users.items() if count > 1], inner)
            for flag, own in by_flag.items():
                if len(by_flag) > 1 and sum(users[index] == 1 for index in owners[flag]) >= WORTH_A_BRANCH:
                    self._branch([flag], own, inner, lambda innermost, own=own: choose(own, innermost))  # type: ignore[misc]
                else:
                    choose(own, inner)

        self._branch(list(by_flag), choices, values, all_of_them)

    def _branch(self, flags: list[int], results: list[int], values: Values, body: Callable[[Values], None]) -> None:
        builder, zero = self._builder, constant(self._kind, 0.0)
        taken = reduce(builder.or_, (builder.fcmp_unordered("!=", values[flag], zero) for flag in flags))
        if self._active is not None:
            name = f"llvm.vector.reduce.or.v{self._kind.count}i1"
            taken = call(builder, name, ir.IntType(1), builder.and_(taken, self._active))
        skipped, inner = builder.block, dict(values)
        with builder.if_then(taken):
            body(inner)
            computed = builder.block
        for index in results:
            values[index] = builder.phi(self._kind)
            values[index].add_incoming(inner[index], computed)
            values[index].add_incoming(zero, skipped)
