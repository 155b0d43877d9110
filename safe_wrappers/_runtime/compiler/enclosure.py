"""Bounds on a graph's values, and on its derivatives, over a box.

This is the natural interval extension (Moore, 1966), so it needs no smoothness. Two refinements keep it tight where
a function jumps: each branch of a choice is bounded only where it is chosen, and the two sides of a jump are kept
apart through sums and products, so that the size of a wrapped angle is still large next to the cut.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

import casadi as ca

from .graph import WHERE
from .normal import FRACTION, JUMPS, ONE, SUM, TESTS, NormalForm
from .ranges import (
    ANYTHING,
    DERIVATIVES,
    VALUES,
    ZERO,
    Range,
    angle,
    either,
    fraction,
    is_false,
    is_true,
    least,
    may_be_undefined,
    most,
)
from .symbolic import SX, Untraceable, apply

Sides: TypeAlias = tuple[Range, ...]
"""One range, or one on each side of a jump."""
Slopes: TypeAlias = dict[int, Range]
"""By direction. Those that are left out are zero."""


class Enclosure:
    def __init__(self, graph: NormalForm, box: Sequence[Range]) -> None:
        self._graph, self._inputs = graph, (box, [Range.at(symbol) for symbol in graph.parameters])
        self._order = graph.needed(graph.outputs)
        self._sides: dict[int, Sides] = {}
        self._jumps: dict[int, SX] = {}
        self._ranges: dict[int, Range] = {}
        self._undefined: dict[int, SX] = {}
        for index in self._order:
            self._sides[index], self._jumps[index] = self._bound(index, self._sides, refine=True)
            self._ranges[index] = _hull(self._sides[index])

    def values(self) -> list[Range]:
        return [self._ranges[index] for index in self._graph.outputs]

    def slopes(self, directions: Sequence[Slopes]) -> list[Slopes]:
        """Given those of each variable. Across a jump they are infinite."""
        slopes: dict[int, Slopes] = {}
        for index in self._order:
            node, operands = self._graph.nodes[index], [slopes[each] for each in self._graph.operands(index)]
            if node[:2] == (ca.OP_INPUT, 0):
                slopes[index] = directions[node[2]]
            else:
                slopes[index] = self._differentiate(index, operands, slopes) if any(operands) else {}
        return [slopes[index] for index in self._graph.outputs]

    def _bound(self, index: int, known: dict[int, Sides], refine: bool) -> tuple[Sides, SX]:
        """A node's ranges and, if it can jump, whether it may do so within the box."""
        operation, *details = self._graph.nodes[index]
        if operation == ONE:
            return (Range.at(1.0),), None
        if operation == ca.OP_INPUT:
            return (self._inputs[details[0]][details[1]],), None
        operands = [known[each] for each in self._graph.operands(index)]
        if operation == SUM:
            terms = [[side * weight for side in sides] for sides, (_, weight) in zip(operands, details, strict=True)]
            return tuple(reduce(operator.add, case, ZERO) for case in _cases(terms)), None
        if operation == WHERE:
            return self._choose(index, known, refine)
        ranges = [_hull(sides) for sides in operands]
        if all(each.is_point for each in ranges):
            return (Range.at(_exactly(operation, *(each.low for each in ranges))),), ca.SX(operation in JUMPS)
        if operation in (FRACTION, ca.OP_ATAN2):
            return (fraction if operation == FRACTION else angle)(*ranges)
        if operation == ca.OP_SQRT and self._squares(details[0]):
            return (ranges[0].rising(operation),), None
        if operation not in VALUES:
            raise Untraceable(f"CasADi's operation {operation} cannot be bounded")
        sides = tuple(VALUES[operation](*case) for case in _cases(operands))
        whole = _hull(sides)
        if operation in TESTS:  # a range covers only the values that are defined, but a test of NaN has an answer too
            undefined = either(*map(self._may_be_undefined, self._graph.operands(index)))
            whole = whole.unless(undefined, Range(ca.SX(0), ca.SX(1)))
        jumps = ca.logic_not(whole.low >= whole.high) if operation in JUMPS else None
        return sides if operation == ca.OP_MUL else (whole,), jumps

    def _may_be_undefined(self, target: int) -> SX:
        graph, found = self._graph, self._undefined
        for index in graph.needed([target], lambda index: () if index in found else graph.operands(index)):
            operation, operands = graph.nodes[index][0], graph.operands(index)
            if index in found:
                continue
            if operation in TESTS or not operands:
                found[index] = ca.SX(0)
            elif operation == WHERE:
                flag, yes, no = self._ranges[operands[0]], found[operands[1]], found[operands[2]]
                found[index] = either(ca.if_else(is_false(flag), 0, yes), ca.if_else(is_true(flag), 0, no))
            else:
                own = may_be_undefined(operation, self._ranges[operands[0]])
                found[index] = either(own, *(found[each] for each in operands))
        return found[target]

    def _choose(self, index: int, known: dict[int, Sides], refine: bool) -> tuple[Sides, SX]:
        _, flag, *chosen = self._graph.nodes[index]
        test, *compared = self._graph.nodes[flag]
        yes, no = (_hull(known[each]) for each in chosen)
        condition, continuous = _hull(known[flag]), False
        if condition.is_point and yes.is_point and no.is_point:
            return (Range.at(ca.if_else(condition.low, yes.low, no.low)),), ca.SX(1)
        if refine and test in (ca.OP_LT, ca.OP_LE):
            yes, no = self._where_less(chosen[0], *compared), self._where_less(chosen[1], *compared[::-1])
            continuous = self._meet(chosen, *compared) or self._meet(chosen, *compared[::-1])
        surely, never = is_true(condition), is_false(condition)
        jumps = ca.SX(0) if continuous else ca.logic_not(either(surely, never))
        return (yes.unless(never, no), no.unless(surely, yes)), jumps

    def _where_less(self, index: int, left: int, right: int) -> Range:
        a, b = self._ranges[left], self._ranges[right]
        narrowed = {left: Range(a.low, least(a.high, b.high)), right: Range(most(a.low, b.low), b.high)}
        return self._given(index, {key: new for key, new in narrowed.items() if not self._ranges[key].is_point})

    def _meet(self, branches: list[int], tested: int, threshold: int) -> bool:
        """Whether two branches take one value where the choice changes, as those of ELU do."""
        if (value := self._graph.constant(threshold)) is None:
            return False
        ends = [self._given(branch, {tested: Range.at(value)}) for branch in branches]
        if not all(end.is_point and end.low.is_constant() for end in ends):
            return False
        return math.isclose(*(float(end.low) for end in ends), rel_tol=1e-15)

    def _given(self, target: int, assumed: dict[int, Range]) -> Range:
        graph, first = self._graph, min(assumed, default=target)
        changed: dict[int, Sides] = {index: (value,) for index, value in assumed.items()}
        for index in graph.needed([target], lambda index: graph.operands(index) if index > first else ()):
            if index not in changed and not changed.keys().isdisjoint(operands := graph.operands(index)):
                known = {each: changed.get(each, self._sides[each]) for each in operands}
                changed[index] = self._bound(index, known, refine=False)[0]
        return _hull(changed.get(target, self._sides[target]))

    def _squares(self, index: int) -> dict[int, float]:
        """If a node is a sum of squares, the weight of each thing that is squared."""
        terms, nodes = self._graph.terms(index), self._graph.nodes
        if all(nodes[term][0] in (ca.OP_SQ, ONE) and weight > 0 for term, weight in terms.items()):
            return {nodes[term][1]: weight for term, weight in terms.items() if nodes[term][0] != ONE}
        return {}

    def _differentiate(self, index: int, operands: list[Slopes], slopes: dict[int, Slopes]) -> Slopes:
        operation, *details = self._graph.nodes[index]
        ranges = [self._ranges[each] for each in self._graph.operands(index)]
        directions = sorted(set().union(*operands))
        if operation == SUM:
            result = _chained(operands, [Range.at(weight) for _, weight in details])
        elif operation in DERIVATIVES:
            result = _chained(operands, DERIVATIVES[operation](self._ranges[index], *ranges))
        elif operation == FRACTION:
            result = operands[0]
        elif operation == WHERE:
            result = _either(directions, is_true(ranges[0]), is_false(ranges[0]), *operands[1:])
        elif operation in (ca.OP_FMIN, ca.OP_FMAX):
            a, b = ranges if operation == ca.OP_FMIN else ranges[::-1]
            result = _either(directions, a.high < b.low, b.high < a.low, *operands)
        else:
            result = {}
        if operation == ca.OP_SQRT and (squares := self._squares(details[0])):
            for direction, slope in result.items():  # a norm changes no faster than its argument, even at zero
                parts = (weight * slopes[each].get(direction, ZERO).size ** 2 for each, weight in squares.items())
                limit = ca.sqrt(sum(parts))
                result[direction] = Range(-limit, limit).unless(self._ranges[index].low > 0, slope)
        if operation not in JUMPS:
            return result
        return {direction: result.get(direction, ZERO).unless(self._jumps[index], ANYTHING) for direction in directions}


def _exactly(operation: int, *operands: SX) -> SX:
    if operation == FRACTION:
        return operands[0] - ca.floor(operands[0])
    return apply(operation, *operands)


def _hull(sides: Sequence[Range]) -> Range:
    return reduce(Range.hull, sides)


def _cases(operands: Sequence[Sequence[Range]]) -> list[list[Range]]:
    """The operands' ranges on each side of the first one's jump. Later jumps are not followed."""
    split = next((place for place, sides in enumerate(operands) if len(sides) > 1), 0)
    hulls = [_hull(sides) for sides in operands]
    return [[*hulls[:split], side, *hulls[split + 1 :]] for side in operands[split]] if operands else [[]]


def _chained(operands: Sequence[Slopes], derivatives: Sequence[Range]) -> Slopes:
    result: Slopes = {}
    for slopes, derivative in zip(operands, derivatives, strict=True):
        for direction, slope in slopes.items():
            result[direction] = result.get(direction, ZERO) + slope * derivative
    return result


def _either(directions: list[int], is_first: SX, is_second: SX, first: Slopes, second: Slopes) -> Slopes:
    pairs = {direction: (first.get(direction, ZERO), second.get(direction, ZERO)) for direction in directions}
    return {direction: a.hull(b).unless(is_first, a).unless(is_second, b) for direction, (a, b) in pairs.items()}
