"""Interval arithmetic on symbolic scalars: for each operation, bounds on its values and on its derivatives.

A bound that is NaN proves nothing, so users of these bounds test that they are good, never that they are bad.
Rounding is not directed; the guard keeps ten orders of magnitude more room than it could take.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import TypeAlias

import casadi as ca

from .symbolic import SX

_ZERO = ca.SX(0)


def _folded(operation: int, *values: SX) -> SX:
    return reduce(partial(ca.SX.binary, operation), (ca.SX(v) if isinstance(v, float) else v for v in values))


least, most, both = (partial(_folded, operation) for operation in (ca.OP_FMIN, ca.OP_FMAX, ca.OP_AND))


def either(*flags: SX) -> SX:
    return _folded(ca.OP_OR, *([flag for flag in flags if not flag.is_zero()] or [_ZERO]))


@dataclass(frozen=True, eq=False)
class Range:
    """The numbers from `low` to `high`. If they are one object, the value is known and costs no more than that."""

    low: SX
    high: SX

    @staticmethod
    def at(value: SX | float) -> "Range":
        value = ca.SX(value)
        return Range(value, value)

    @property
    def is_point(self) -> bool:
        return self.low is self.high

    @property
    def size(self) -> SX:
        return most(-self.low, self.high)

    def __add__(self, other: "Operand") -> "Range":
        other = _range(other)
        low = self.low + other.low
        return Range(low, low if self.is_point and other.is_point else self.high + other.high)

    def __mul__(self, other: "Operand") -> "Range":
        a, b = self, _range(other)
        a, b = (b, a) if a.is_point and (not b.is_point or a.low.is_constant()) else (a, b)
        if a.is_point:
            return Range.at(a.low * b.low)
        products = [x * y for x in (a.low, a.high) for y in (b.low, b.high)[b.is_point :]]
        if b.is_point and b.low.is_constant():
            return Range(*products[:: -1 if float(b.low) < 0 else 1])
        return Range(least(*products), most(*products))

    def __neg__(self) -> "Range":
        return self * -1.0

    def __sub__(self, other: "Operand") -> "Range":
        return self + -_range(other)

    def __abs__(self) -> "Range":
        return Range.at(ca.fabs(self.low)) if self.is_point else Range(most(self.low, -self.high, _ZERO), self.size)

    def rising(self, operation: int) -> "Range":
        low = ca.SX.unary(operation, self.low)
        return Range(low, low if self.is_point else ca.SX.unary(operation, self.high))

    def squared(self) -> "Range":
        return abs(self).rising(ca.OP_SQ)

    def inverse(self) -> "Range":
        if self.is_point:
            return Range.at(1 / self.low)
        return Range(
            ca.if_else(both(self.low < 0, self.high >= 0), -math.inf, 1 / self.high),
            ca.if_else(both(self.low <= 0, self.high > 0), math.inf, 1 / self.low),
        )

    def hull(self, other: "Range") -> "Range":
        return Range(least(self.low, other.low), most(self.high, other.high))

    def unless(self, condition: SX, other: "Range") -> "Range":
        return Range(ca.if_else(condition, other.low, self.low), ca.if_else(condition, other.high, self.high))


Operand: TypeAlias = Range | float
ZERO, ANYTHING = Range.at(0.0), Range(ca.SX(-math.inf), ca.SX(math.inf))


def _range(value: Operand) -> Range:
    return value if isinstance(value, Range) else Range.at(value)


def _within(function: Callable[[SX], SX], start: float, end: float, x: Range) -> Range:
    """For a monotone function, over the part of x in its domain. With no such part, both bounds are NaN."""
    ends = function(most(x.low, start)), function(least(x.high, end))
    return Range(least(*ends), most(*ends))


def _root(x: Range) -> Range:
    """Below zero it goes on as an odd function, so that a margin that is a root fails where it would be NaN."""
    high = ca.sqrt(x.high)
    return Range(least(ca.sign(x.low) * ca.sqrt(ca.fabs(x.low)), high), high)


def _passes(x: Range, phase: float, period: float) -> SX:
    return ca.floor((x.high - phase) * (1 / period)) > ca.floor((x.low - phase) * (1 / period))


def _wave(operation: int, crest: float, x: Range) -> Range:
    ends = ca.SX.unary(operation, x.low), ca.SX.unary(operation, x.high)
    return Range(
        ca.if_else(_passes(x, crest + math.pi, math.tau), -1, least(*ends)),
        ca.if_else(_passes(x, crest, math.tau), 1, most(*ends)),
    )


def _power(x: Range, exponent: Range) -> Range:
    if exponent.is_point and exponent.low.is_constant():
        power = float(exponent.low)
        if power % 1:
            return _within(lambda base: base**power, 0.0, math.inf, x)
        base = x if power % 2 else abs(x)
        raised = Range(base.low ** abs(power), base.high ** abs(power))
        return raised if power >= 0 else raised.inverse()
    # Monotone in each operand on either side of zero. A base below zero is NaN unless the exponent is whole.
    nearest = least(most(x.low, _ZERO), x.high)
    corners = [base**power for base in (x.low, nearest, x.high) for power in (exponent.low, exponent.high)]
    defined = either(x.low >= 0, both(exponent.low == exponent.high, either(x.high < 0, exponent.low >= 0)))
    return ANYTHING.unless(defined, Range(least(*corners), most(*corners)))


def _test(surely: SX, surely_not: SX) -> Range:
    return Range(surely, ca.logic_not(surely_not))


def is_true(x: Range) -> SX:
    return either(x.low > 0, x.high < 0)


def is_false(x: Range) -> SX:
    return both(x.low >= 0, x.high <= 0)


def _sign(x: Range) -> Range:
    return Range((x.low > 0) + (x.low >= 0) - 1, 1 - (x.high < 0) - (x.high <= 0))


DOMAINS = {
    **dict.fromkeys((ca.OP_ASIN, ca.OP_ACOS, ca.OP_ATANH), (-1.0, 1.0)),
    **{ca.OP_LOG: (0.0, math.inf), ca.OP_LOG1P: (-1.0, math.inf), ca.OP_ACOSH: (1.0, math.inf)},
}


def may_be_undefined(operation: int, x: Range) -> SX:
    """Whether the operation may give NaN somewhere in x, its first operand, or an infinity that could become one."""
    if operation == ca.OP_INV:
        return ca.logic_not(is_true(x))
    if operation not in (*DOMAINS, ca.OP_SQRT, ca.OP_POW, ca.OP_CONSTPOW):
        return _ZERO
    start, end = DOMAINS.get(operation, (0.0, math.inf))
    return ca.logic_not(both(x.low > start if operation in DOMAINS else x.low >= start, x.high <= end))


VALUES: dict[int, Callable[..., Range]] = {
    **{
        operation: partial(Range.rising, operation=operation)
        for operation in (ca.OP_EXP, ca.OP_EXPM1, ca.OP_TANH, ca.OP_SINH, ca.OP_ASINH, ca.OP_ATAN, ca.OP_ERF)
    },
    ca.OP_FLOOR: lambda x: x.rising(ca.OP_FLOOR),
    ca.OP_MUL: Range.__mul__,
    ca.OP_SQ: Range.squared,
    ca.OP_FABS: abs,
    ca.OP_INV: Range.inverse,
    ca.OP_SQRT: _root,
    ca.OP_POW: _power,
    ca.OP_CONSTPOW: _power,
    **{op: partial(_within, partial(ca.SX.unary, op), *ends) for op, ends in DOMAINS.items()},
    ca.OP_COSH: lambda x: abs(x).rising(ca.OP_COSH),
    ca.OP_SIN: partial(_wave, ca.OP_SIN, math.pi / 2),
    ca.OP_COS: partial(_wave, ca.OP_COS, 0.0),
    ca.OP_TAN: lambda x: x.rising(ca.OP_TAN).unless(_passes(x, math.pi / 2, math.pi), ANYTHING),
    ca.OP_FMIN: lambda a, b: Range(least(a.low, b.low), least(a.high, b.high)),
    ca.OP_FMAX: lambda a, b: Range(most(a.low, b.low), most(a.high, b.high)),
    ca.OP_SIGN: _sign,
    ca.OP_LT: lambda a, b: _test(a.high < b.low, a.low >= b.high),
    ca.OP_LE: lambda a, b: _test(a.high <= b.low, a.low > b.high),
    ca.OP_EQ: lambda a, b: _test(both(a.high <= b.low, b.high <= a.low), either(a.high < b.low, b.high < a.low)),
    ca.OP_NOT: lambda x: _test(is_false(x), is_true(x)),
    ca.OP_AND: lambda a, b: _test(both(is_true(a), is_true(b)), either(is_false(a), is_false(b))),
    ca.OP_OR: lambda a, b: _test(either(is_true(a), is_true(b)), both(is_false(a), is_false(b))),
}
"""From the operands' ranges."""


def _root_inverse(x: Range) -> Range:
    return _within(ca.sqrt, 0.0, math.inf, x).inverse()


def _across_poles(result: Range, derivative: Range) -> Range:
    """At a pole a function jumps against its own slope."""
    return ANYTHING.unless(result.low > -math.inf, derivative)


DERIVATIVES: dict[int, Callable[..., tuple[Range, ...]]] = {
    ca.OP_MUL: lambda y, a, b: (b, a),
    ca.OP_SQ: lambda y, x: (x * 2.0,),
    ca.OP_FABS: lambda y, x: (Range(2 * (x.low > 0) - 1, 1 - 2 * (x.high < 0)),),
    ca.OP_INV: lambda y, x: (_across_poles(y, -y.squared()),),
    ca.OP_SQRT: lambda y, x: (y.inverse() * 0.5,),
    ca.OP_CONSTPOW: lambda y, x, power: (_across_poles(y, _power(x, power - 1.0) * power), ZERO),
    ca.OP_POW: lambda y, x, power: (_across_poles(y, _power(x, power - 1.0) * power), y * VALUES[ca.OP_LOG](x)),
    ca.OP_EXP: lambda y, x: (y,),
    ca.OP_EXPM1: lambda y, x: (y + 1.0,),
    ca.OP_LOG: lambda y, x: (x.inverse(),),
    ca.OP_LOG1P: lambda y, x: ((x + 1.0).inverse(),),
    ca.OP_SIN: lambda y, x: (VALUES[ca.OP_COS](x),),
    ca.OP_COS: lambda y, x: (-VALUES[ca.OP_SIN](x),),
    ca.OP_TAN: lambda y, x: (_across_poles(y, y.squared() + 1.0),),
    ca.OP_ASIN: lambda y, x: (_root_inverse(-x.squared() + 1.0),),
    ca.OP_ACOS: lambda y, x: (-_root_inverse(-x.squared() + 1.0),),
    ca.OP_ATAN: lambda y, x: ((x.squared() + 1.0).inverse(),),
    ca.OP_SINH: lambda y, x: (VALUES[ca.OP_COSH](x),),
    ca.OP_COSH: lambda y, x: (x.rising(ca.OP_SINH),),
    ca.OP_TANH: lambda y, x: (-y.squared() + 1.0,),
    ca.OP_ASINH: lambda y, x: (_root_inverse(x.squared() + 1.0),),
    ca.OP_ACOSH: lambda y, x: (_root_inverse(x.squared() - 1.0),),
    ca.OP_ATANH: lambda y, x: ((-x.squared() + 1.0).inverse(),),
    ca.OP_ERF: lambda y, x: ((-x.squared()).rising(ca.OP_EXP) * (2 / math.sqrt(math.pi)),),
    ca.OP_ATAN2: lambda _, y, x: tuple(side * (x.squared() + y.squared()).inverse() for side in (x, -y)),
}
"""In each operand, from the ranges of the result and of the operands. They hold wherever the result does not jump."""


def fraction(x: Range) -> tuple[tuple[Range, Range], SX]:
    """Two ranges that cover the fractional part, one on each side of a whole number, and whether x passes one."""
    first, last = ca.ceil(x.low) - 1, ca.floor(x.high)
    passes, wide = last > first, last > first + 1
    before = Range(x.low - first, least(x.high - first, 1.0))
    after = Range(most(x.low - last, _ZERO), ca.if_else(wide, 1, x.high - last))
    return (before, after), passes


def angle(y: Range, x: Range) -> tuple[tuple[Range, Range], SX]:
    """Two ranges that cover atan2, one on each side of its cut, and whether the box meets the cut."""
    corners = [ca.atan2(a, b) for a in (y.low, y.high) for b in (x.low, x.high)]
    whole, cut = Range(least(*corners), most(*corners)), both(x.low <= 0, y.low <= 0, y.high >= 0)
    above = Range(ca.if_else(x.high < 0, ca.atan2(ca.fabs(y.high), x.high), 0), ca.SX(math.pi))
    below = Range(ca.SX(-math.pi), ca.if_else(x.high < 0, -ca.atan2(ca.fabs(y.low), x.high), 0))
    return (whole.unless(cut, above), whole.unless(cut, below)), cut
