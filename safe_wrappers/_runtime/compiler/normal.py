"""A scalar graph in a normal form, from which its structure can be read and its values bounded.

Sums are collected, so that terms cancel; choices that are really a minimum or a maximum become one; and an entry
that is wrapped, however that was written, becomes a fractional part. Equal nodes are then equal functions.
"""

import math
from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from ..._arrays import Flags
from .graph import WHERE, Graph, Node
from .ranges import DOMAINS
from .symbolic import SX

ONE, SUM, FRACTION = -2, -3, -4
"""A sum's operands are (node, coefficient) pairs. A constant is a sum with the one node `ONE`."""

TESTS = frozenset({ca.OP_LT, ca.OP_LE, ca.OP_EQ, ca.OP_NOT, ca.OP_AND, ca.OP_OR})
JUMPS = TESTS | {WHERE, FRACTION, ca.OP_FLOOR, ca.OP_SIGN, ca.OP_ATAN2}
LONGEST_SUM = 16  # terms, past which a sum is not copied into those that use it

_WEIGHTS = {ca.OP_ADD: (1, 1), ca.OP_SUB: (1, -1), ca.OP_NEG: (-1,), ca.OP_TWICE: (2,)}
_PARTIAL = {*DOMAINS, ca.OP_DIV, ca.OP_INV, ca.OP_SQRT, ca.OP_POW, ca.OP_CONSTPOW}
_EVEN = (ca.OP_SQ, ca.OP_FABS, ca.OP_COS, ca.OP_COSH)
_COMMUTATIVE = (ca.OP_FMIN, ca.OP_FMAX, ca.OP_EQ, ca.OP_AND, ca.OP_OR)


class Facts(NamedTuple):
    """What a formula's graph shows about each entry of its result.

    Attributes:
        reads: (results, entries), the entries of the row that it may depend on.
        jumps: Whether it may be discontinuous.
        vanishes: Whether it is zero everywhere. For a difference, that shows two functions to be the same.
        size: How many operations the whole has.
    """

    reads: Flags
    jumps: Flags
    vanishes: Flags
    size: float


class NormalForm(Graph):
    """Of a column of expressions. Argument 0 of an input is `variables`, and argument 1 is `parameters`."""

    def __init__(self, expressions: SX, variables: SX) -> None:
        super().__init__()
        own = {variable.element_hash() for variable in variables.nonzeros()}
        self.parameters = [symbol for symbol in ca.symvar(expressions) if symbol.element_hash() not in own]
        arguments = [variables, ca.vertcat(ca.SX(0, 1), *self.parameters)]
        self._raw = Graph.of(ca.Function("normal", arguments, [ca.densify(expressions)]))
        self._one, self._variables = self.add(ONE), variables.numel()
        self._partial: set[int] = set()  # of the raw nodes, those that may be undefined somewhere
        self._translated: dict[int, int] = {}
        for index in self._raw.needed(self._raw.outputs):
            self._translated[index] = self._translate(index)
            if self._raw.nodes[index][0] in _PARTIAL or not self._partial.isdisjoint(self._raw.operands(index)):
                self._partial.add(index)
        self.outputs = [self._translated[index] for index in self._raw.outputs]

    def operands(self, index: int) -> Node:
        node = self.nodes[index]
        return tuple(term for term, _ in node[1:]) if node[0] == SUM else super().operands(index)

    def constant(self, index: int) -> float | None:
        terms = self.terms(index)
        return terms.get(self._one, 0.0) if terms.keys() <= {self._one} else None

    def terms(self, index: int) -> dict[int, float]:
        node = self.nodes[index]
        return dict(node[1:]) if node[0] == SUM and len(node) <= LONGEST_SUM else {index: 1.0}

    def facts(self) -> Facts:
        reads, jumps = dict[int, int](), dict[int, bool]()
        for index in self.needed(self.outputs):
            node, operands = self.nodes[index], self.operands(index)
            reads[index] = 1 << node[2] if node[:2] == (ca.OP_INPUT, 0) else 0
            for operand in operands:
                reads[index] |= reads[operand]
            jumps[index] = (node[0] in JUMPS and reads[index] > 0) or any(jumps[operand] for operand in operands)
        bits = [list(f"{reads[index]:0{self._variables}b}"[::-1]) for index in self.outputs]
        return Facts(
            reads=np.array(bits) == "1",
            jumps=np.array([jumps[index] for index in self.outputs]),
            vanishes=np.array([self.constant(index) == 0 for index in self.outputs]),
            size=len(reads),
        )

    def _translate(self, index: int) -> int:
        operation, *raw = self._raw.nodes[index]
        if operation == ca.OP_INPUT:
            return self.add(operation, *raw)
        if (value := self._raw.constant(index)) is not None:
            return self._number(value)
        if (idiom := self._idiom(operation, *raw)) is not None:
            return idiom
        return self._apply(operation, *(self._translated[each] for each in raw))

    def _idiom(self, operation: int, *raw: int) -> int | None:
        """Formulas that would be hard to see once their sums are collected."""
        nodes, new = self._raw.nodes, self._translated
        if operation in (ca.OP_SQRT, ca.OP_CONSTPOW, ca.OP_POW) and nodes[raw[0]][0] == ca.OP_ADD:  # as in a norm
            for x, test in (nodes[raw[0]][1:], nodes[raw[0]][:0:-1]):
                sides = set(nodes[test][1:]) - {x} if nodes[test][0] == ca.OP_EQ else set()
                is_root = all((self._raw.constant(power) or 0) > 0 for power in raw[1:])
                if is_root and [self._raw.constant(side) for side in sides] == [0]:
                    return self._sum(
                        (self._apply(operation, new[x], *map(new.__getitem__, raw[1:])), 1), (new[test], 1)
                    )
        if operation == ca.OP_IF_ELSE_ZERO:
            return self._kinked(new[raw[0]], raw[1], depth=3)
        if operation == ca.OP_SUB and nodes[raw[0]][0] == ca.OP_FMOD:  # as in torch's remainder
            a, period = (new[each] for each in nodes[raw[0]][1:])
            if new[raw[1]] == self._product(period, self.add(ca.OP_FLOOR, self._apply(ca.OP_DIV, new[raw[0]], period))):
                return self._product(period, self.add(FRACTION, self._apply(ca.OP_DIV, a, period)))
        if operation == ca.OP_SUB and nodes[raw[1]][0] == ca.OP_MUL:
            for period, count in (nodes[raw[1]][1:], nodes[raw[1]][:0:-1]):
                if nodes[count][0] == ca.OP_FLOOR and nodes[nodes[count][1]] == (ca.OP_DIV, raw[0], period):
                    return self._product(new[period], self.add(FRACTION, new[nodes[count][1]]))
        return None

    def _kinked(self, flag: int, raw: int, depth: int) -> int | None:
        """A choice between a value and zero, if it is continuous. CasADi makes one choice of all of w·relu(x)."""
        if self.nodes[choice := self._choice(flag, self._translated[raw], self._number(0.0))][0] != WHERE:
            return choice
        operation, *factors = self._raw.nodes[raw]
        for kink, weight in (factors, factors[::-1]) if operation == ca.OP_MUL and depth else ():
            if weight not in self._partial and (found := self._kinked(flag, kink, depth - 1)) is not None:
                return self._product(found, self._translated[weight])
        return None

    def _apply(self, operation: int, *operands: int) -> int:
        a, b = operands[0], operands[-1]
        if operation in _WEIGHTS:
            return self._unwrapped(self._sum(*zip(operands, _WEIGHTS[operation], strict=True)))
        if operation in _EVEN:
            return self.add(operation, self._signed(a)[0])
        if operation in _COMMUTATIVE:
            return self.add(operation, *sorted(operands))
        match operation:
            case ca.OP_MUL:
                return self._product(a, b)
            case ca.OP_DIV:
                divisor = self.constant(b)
                return self._sum((a, 1 / divisor)) if divisor else self._product(a, self.add(ca.OP_INV, b))
            case ca.OP_IF_ELSE_ZERO:
                return self._choice(a, b, self._number(0.0))
            case ca.OP_NE:
                return self.add(ca.OP_NOT, self._apply(ca.OP_EQ, a, b))
            case ca.OP_CEIL:
                return self._sum((self.add(ca.OP_FLOOR, self._sum((a, -1))), -1))
            case ca.OP_HYPOT:
                return self.add(ca.OP_SQRT, self._sum(*((self._apply(ca.OP_SQ, each), 1) for each in operands)))
            case ca.OP_POW | ca.OP_CONSTPOW if self.constant(b) is None:
                return self.add(ca.OP_POW, a, b)
            case ca.OP_POW | ca.OP_CONSTPOW:
                return self.add(ca.OP_CONSTPOW, a, b)
            case ca.OP_FMOD:
                size, period = (self._apply(ca.OP_FABS, each) for each in operands)
                part = self._product(period, self.add(FRACTION, self._apply(ca.OP_DIV, size, period)))
                return self._product(self.add(ca.OP_SIGN, a), part)
            case ca.OP_REMAINDER:
                part = self.add(FRACTION, self._sum((self._apply(ca.OP_DIV, a, b), 1), (self._one, 0.5)))
                return self._product(b, self._sum((part, 1), (self._one, -0.5)))
        return self._choice(*operands) if operation == WHERE else self.add(operation, *operands)

    def _number(self, value: float) -> int:
        return self._sum((self._one, value))

    def _sum(self, *parts: tuple[int, float]) -> int:
        totals: dict[int, float] = {}
        for part, weight in parts:
            for term, coefficient in self.terms(part).items():
                added = weight * coefficient
                total = totals.get(term, 0.0) + added
                totals[term] = 0.0 if abs(total) < 1e-15 * abs(added) else total  # as 3·(1/3) − 1 may leave
        terms = sorted((term, total) for term, total in totals.items() if total != 0)
        return terms[0][0] if len(terms) == 1 and terms[0][1] == 1 else self.add(SUM, *terms)

    def _unwrapped(self, index: int) -> int:
        """A sum in which ⌊q⌋ takes a multiple of q's own terms off again, in terms of q's fractional part."""
        for term, coefficient in self.terms(index).items():
            if self.nodes[term][0] == ca.OP_FLOOR:
                q = self.nodes[term][1]
                changes = (term, -coefficient), (q, coefficient), (self.add(FRACTION, q), -coefficient)
                other = self._sum((index, 1), *changes)
                if self.terms(other).keys() & self.terms(q).keys() <= {self._one}:
                    return other
        return index

    def _signed(self, index: int) -> tuple[int, float]:
        """The same node for a sum and its negative, and the sign that restores it."""
        sign = math.copysign(1, next(reversed(self.terms(index).values()), 1))
        return self._sum((index, sign)), sign

    def _product(self, a: int, b: int) -> int:
        for factor, other in ((a, b), (b, a)):
            if (value := self.constant(factor)) is not None:
                return self._sum((other, value))
        (a, first), (b, second) = (
            next(iter(self.terms(each).items())) if len(self.terms(each)) == 1 else self._signed(each)
            for each in (a, b)
        )
        node: Any = (ca.OP_SQ, a) if a == b else (ca.OP_MUL, *sorted((a, b)))
        return self._sum((self.add(*node), first * second))

    def _choice(self, flag: int, yes: int, no: int) -> int:
        test, *sides = self.nodes[flag]
        if test == ca.OP_NOT:
            return self._choice(sides[0], no, yes)
        if test in (ca.OP_LT, ca.OP_LE):
            tested, chosen = (self.terms(self._sum((a, 1), (b, -1))) for a, b in (sides, (yes, no)))
            if tested and tested.keys() == chosen.keys():
                ratios = [chosen[term] / tested[term] for term in tested]
                if all(math.isclose(ratio, ratios[0], rel_tol=1e-15) for ratio in ratios):
                    return self._apply(ca.OP_FMIN if ratios[0] > 0 else ca.OP_FMAX, yes, no)
        return self.add(WHERE, flag, yes, no)


def branches(margin: SX, sign: int = 1, depth: int = 4) -> list[SX]:
    """Expressions whose least is the margin; with a sign of −1, whose greatest. It looks through a few sums."""
    operation = margin.op()
    operands = [margin.dep(i) for i in range(margin.n_dep())]
    if operation == (ca.OP_FMIN if sign > 0 else ca.OP_FMAX):
        return [branch for operand in operands for branch in branches(operand, sign, depth)]
    fixed = [float(operand) if operand.is_constant() else 0.0 for operand in operands]
    weights = {**_WEIGHTS, ca.OP_MUL: fixed[::-1], ca.OP_DIV: (*fixed[1:], 0)}.get(operation, ()) if depth else ()
    for place, weight in enumerate(weights):
        if weight and len(parts := branches(operands[place], sign if weight > 0 else -sign, depth - 1)) > 1:
            rebuild = ca.SX.binary if len(operands) == 2 else ca.SX.unary
            return [rebuild(operation, *operands[:place], part, *operands[place + 1 :]) for part in parts]
    return [margin]
