"""CasADi's operations as LLVM instructions, on single numbers or on a vector of lanes."""

import math
from typing import Any

import casadi as ca
from llvmlite import ir

from .graph import WHERE

DOUBLE, INDEX = ir.DoubleType(), ir.IntType(32)

_PI_REMAINDER = math.sin(math.pi)  # what a float leaves out of π
_FLAGS = ("contract", "nsz")
_ARITHMETIC = {ca.OP_ADD: "fadd", ca.OP_SUB: "fsub", ca.OP_MUL: "fmul", ca.OP_DIV: "fdiv"}
_COMPARISONS = {ca.OP_LT: "<", ca.OP_LE: "<=", ca.OP_EQ: "=="}
_INTRINSICS = {
    **{getattr(ca, f"OP_{name.upper()}"): name for name in (
        "sqrt", "fabs", "floor", "ceil", "sin", "cos", "exp", "log", "pow")},
    ca.OP_CONSTPOW: "pow",
}  # fmt: skip
_LIBRARY = {
    getattr(ca, f"OP_{name.upper()}"): name for name in (
        "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf",
        "log1p", "expm1", "hypot", "fmod", "remainder")
}  # fmt: skip


def constant(kind: Any, value: float) -> Any:
    return DOUBLE(value) if kind == DOUBLE else kind([DOUBLE(value)] * kind.count)


def call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), operands)


def _library_call(builder: Any, name: str, *operands: Any) -> Any:
    if (result := operands[0]).type == DOUBLE:
        return call(builder, name, DOUBLE, *operands)
    for lane in map(INDEX, range(result.type.count)):
        value = call(builder, name, DOUBLE, *(builder.extract_element(operand, lane) for operand in operands))
        result = builder.insert_element(result, value, lane)
    return result


def _wave(builder: Any, x: Any, shift: float) -> Any:
    """sin(x + shift·π) to 1e-15, by Taylor's series about the nearest zero. Calls for each lane cost far more."""
    kind, suffix = x.type, f"v{x.type.count}f64"

    def fused(*terms: Any) -> Any:
        operands = (constant(kind, term) if isinstance(term, float) else term for term in terms)
        return call(builder, f"llvm.fma.{suffix}", kind, *operands)

    def floor(value: Any) -> Any:
        return call(builder, f"llvm.floor.{suffix}", kind, value)

    turns = floor(fused(x, 1 / math.pi, shift + 0.5))
    zero_at = fused(turns, 1.0, -shift)
    offset = fused(zero_at, -_PI_REMAINDER, fused(zero_at, -math.pi, x))
    square, series = builder.fmul(offset, offset), constant(kind, 0.0)
    for power in range(21, 0, -2):
        series = fused(series, square, (-1.0) ** (power // 2) / math.factorial(power))
    sign = fused(fused(floor(fused(turns, 0.5, 0.0)), -2.0, turns), -2.0, 1.0)
    return builder.fmul(builder.fmul(sign, offset), series)


def emit(builder: Any, operation: int, x: Any, y: Any = None, z: Any = None) -> Any:
    kind, operands = x.type, [x] if y is None else [x, y]
    zero, suffix = constant(kind, 0.0), "f64" if kind == DOUBLE else f"v{kind.count}f64"

    def is_true(value: Any) -> Any:
        return builder.fcmp_unordered("!=", value, zero)

    def number(flag: Any) -> Any:
        return builder.uitofp(flag, kind)

    if operation == WHERE:
        return builder.select(is_true(x), y, z)
    if operation in _ARITHMETIC:
        return getattr(builder, _ARITHMETIC[operation])(x, y, flags=_FLAGS)
    if operation in _COMPARISONS:
        return number(builder.fcmp_ordered(_COMPARISONS[operation], x, y))
    if operation in (ca.OP_SIN, ca.OP_COS) and kind != DOUBLE:
        return _wave(builder, x, 0.5 * (operation == ca.OP_COS))
    if operation in _INTRINSICS:
        return call(builder, f"llvm.{_INTRINSICS[operation]}.{suffix}", kind, *operands)
    if operation in _LIBRARY:
        return _library_call(builder, _LIBRARY[operation], *operands)
    match operation:
        case ca.OP_NEG:
            return builder.fneg(x)
        case ca.OP_SQ:
            return builder.fmul(x, x, flags=_FLAGS)
        case ca.OP_TWICE:
            return builder.fadd(x, x)
        case ca.OP_INV:
            return builder.fdiv(constant(kind, 1.0), x)
        case ca.OP_NE:
            return number(builder.fcmp_unordered("!=", x, y))
        case ca.OP_NOT:
            return number(builder.not_(is_true(x)))
        case ca.OP_AND:
            return number(builder.and_(is_true(x), is_true(y)))
        case ca.OP_OR:
            return number(builder.or_(is_true(x), is_true(y)))
        case ca.OP_IF_ELSE_ZERO:
            return builder.select(is_true(x), y, zero)
        case ca.OP_SIGN:
            return builder.fsub(*(number(builder.fcmp_ordered(side, x, zero)) for side in "><"))
        case ca.OP_FMIN | ca.OP_FMAX:  # as in torch, a NaN on either side wins: it must not pass for safe
            name = "minimum" if operation == ca.OP_FMIN else "maximum"
            result = call(builder, f"llvm.{name}.{suffix}", kind, x, y)
            result.fastmath.add("nsz")
            return result
    raise NotImplementedError(f"CasADi operation {operation} has no machine code.")
