"""Keeping the NaN that algebra would lose.

CasADi takes 0·log x for 0 and (√x)² for x, whereas torch gives NaN below zero, and a margin that is NaN must not pass
for safe. Where a simplification would drop something that may be undefined, an operand is hidden from it behind a
parameter that is always zero.
"""

import math
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import or_
from typing import NamedTuple

import casadi as ca

from .symbolic import SX, apply

_ROOTS, _POWERS, _POLES = (ca.OP_SQRT,), (ca.OP_POW, ca.OP_CONSTPOW), (ca.OP_DIV, ca.OP_INV)
RISKY = frozenset({
    *_ROOTS, *_POWERS, *_POLES, ca.OP_LOG, ca.OP_LOG1P, ca.OP_ASIN, ca.OP_ACOS, ca.OP_ACOSH, ca.OP_ATANH,
    ca.OP_FMOD, ca.OP_EXP, ca.OP_EXPM1, ca.OP_SINH, ca.OP_COSH,
})  # fmt: skip
"""The operations that can make NaN or an infinity of ordinary numbers."""

_COMPARISONS = (ca.OP_LT, ca.OP_LE, ca.OP_EQ, ca.OP_NE)
_TESTS = (*_COMPARISONS, ca.OP_NOT, ca.OP_AND, ca.OP_OR)
_NEVER_NEGATIVE = (*_TESTS, ca.OP_SQ, ca.OP_FABS, ca.OP_EXP, ca.OP_SQRT)


class _Traits(NamedTuple):
    varies: bool  # with the inputs
    never_negative: bool
    hazards: int  # a bit for each risky operation whose NaN would surely reach it


class Hazards:
    """Args:
    inputs: The symbols that may take any value; by default, all.
    zero: A symbol that stands for zero.
    """

    def __init__(self, inputs: Iterable[SX] | None = None, zero: SX = None) -> None:
        self._inputs, self._zero = inputs and {each.element_hash() for each in inputs}, zero
        self._known: dict[int, tuple[SX, _Traits]] = {}  # holds each node, so that its hash is not used again
        self._bits: dict[tuple[int, int], int] = {}

    def threaten(self, expressions: SX) -> bool:
        return any(self._traits(each).hazards for each in expressions.nonzeros())

    def apply(self, operation: int, *operands: SX) -> SX:
        """The operation, simplified only as far as keeps it undefined wherever it was."""
        if operation == ca.OP_DIV and operands[1].is_zero():  # which CasADi takes for +∞, whatever is divided
            return ca.SX(math.nan) if operands[0].is_zero() else self.apply(ca.OP_MUL, operands[0], ca.SX(math.inf))
        traits = [self._traits(each) for each in operands]
        inherited = reduce(or_, (each.hazards for each in traits))
        own = self._own_bit(operation, operands, traits)
        plain = apply(operation, *operands)
        if not inherited | own or operation in (ca.OP_IF_ELSE_ZERO, ca.OP_NOT, ca.OP_AND, ca.OP_OR):
            return plain

        def keeps(result: SX) -> bool:
            if operation in _COMPARISONS:
                return not result.is_constant()
            found = self._traits(result).hazards
            return not inherited & ~found and bool(not own or found & own or found & ~inherited)

        hidden = (apply(operation, *each) for each in self._hidden(operands))
        return plain if keeps(plain) else next(filter(keeps, hidden), plain)

    def _hidden(self, operands: tuple[SX, ...]) -> Iterator[tuple[SX, ...]]:
        for hide in (lambda value: value + self._zero, lambda value: value * (1 + self._zero)):
            for place, operand in enumerate(operands):
                yield *operands[:place], hide(operand), *operands[place + 1 :]

    def _traits(self, target: SX) -> _Traits:
        pending, known = [target], self._known
        while pending:
            if (node := pending[-1]).element_hash() in known:
                pending.pop()
                continue
            operands = tuple(node.dep(i) for i in range(node.n_dep()))
            if missing := [each for each in operands if each.element_hash() not in known]:
                pending += missing
            else:
                traits = [known[each.element_hash()][1] for each in operands]
                known[node.element_hash()] = node, self._derive(node, operands, traits)
        return known[target.element_hash()][1]

    def _derive(self, node: SX, operands: tuple[SX, ...], traits: list[_Traits]) -> _Traits:
        if node.is_constant():
            return _Traits(False, float(node) >= 0, 0 if math.isfinite(float(node)) else self._bit(ca.OP_CONST, node))
        if not operands:
            return _Traits(self._inputs is None or node.element_hash() in self._inputs, False, 0)
        operation, hazards = node.op(), reduce(or_, (each.hazards for each in traits))
        if operation == ca.OP_IF_ELSE_ZERO:  # its value's NaN reaches it only at times
            hazards = traits[1].hazards and self._bit(operation, node)
        never_negative = (
            operation in _NEVER_NEGATIVE
            or (operation in (ca.OP_ADD, ca.OP_MUL) and all(each.never_negative for each in traits))
            or (operation == ca.OP_MUL and ca.is_equal(*operands))
        )
        hazards = 0 if operation in _TESTS else hazards | self._own_bit(operation, operands, traits)
        return _Traits(any(each.varies for each in traits), never_negative, hazards)

    def _own_bit(self, operation: int, operands: tuple[SX, ...], traits: list[_Traits]) -> int:
        if operation not in RISKY or not any(each.varies for each in traits):
            return 0
        last = float(operands[-1]) if operands[-1].is_constant() else math.nan
        if operation in (*_POLES, ca.OP_FMOD):
            return self._bit(ca.OP_INV, operands[-1]) if traits[-1].varies or last == 0 else 0
        is_defined = operation in _ROOTS and traits[0].never_negative
        is_defined |= operation in _POWERS and last >= 0 and (last % 1 == 0 or traits[0].never_negative)
        return 0 if is_defined else self._bit(operation, operands[0])

    def _bit(self, operation: int, node: SX) -> int:
        return self._bits.setdefault((operation, node.element_hash()), 1 << len(self._bits))
