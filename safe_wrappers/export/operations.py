"""CasADi's operations as ONNX operators. Those that onnxruntime lacks in float64 are built from those that it has."""

import math
from collections.abc import Callable
from typing import Any

import casadi as ca

from .._runtime.compiler.graph import WHERE
from .graph import DOUBLE, FLOAT, Value


def _operator(name: str, **attributes: Any) -> Callable[..., Value]:
    return lambda first, *others: first.then(name, *others, **attributes)


_where, _sin, _cos, _exp, _log, _sqrt, _abs = map(_operator, ("Where", "Sin", "Cos", "Exp", "Log", "Sqrt", "Abs"))


def _sign_of(x: Value) -> Value:
    return _where(x < 0.0, -1.0, 1.0)


def _atan2(y: Value, x: Value) -> Value:
    """From float32, with one step that cubes the error."""
    angle = _where(y.then("Equal", 0.0), 0.0, y / x).then("Cast", to=FLOAT).then("Atan").then("Cast", to=DOUBLE)
    angle = angle + _where(x < 0.0, math.pi * _sign_of(y), 0.0)
    error = (_cos(angle) * y - _sin(angle) * x) / (_cos(angle) * x + _sin(angle) * y)
    return angle + _where(error.then("IsNaN"), 0.0, error)  # type: ignore[no-any-return]


def _erf(x: Value) -> Value:
    """By the series whose terms are all positive. Past 6 it is ±1 to the last bit."""
    x, series = x.then("Clip", -6.0, 6.0), x.graph.constant(1.0)
    for n in range(120, 0, -1):
        series = 1.0 + x * x * series * (2 / (2 * n + 1))
    return 2 / math.sqrt(math.pi) * x * _exp(-(x * x)) * series  # type: ignore[no-any-return]


_DIRECT = {
    **{name.upper(): name for name in (
        "Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Floor", "Ceil", "Sin", "Cos", "Tanh", "Exp", "Log", "Pow",
        "Not", "And", "Or")},
    **{"FABS": "Abs", "FMIN": "Min", "FMAX": "Max", "INV": "Reciprocal", "CONSTPOW": "Pow"},
    **{"LT": "Less", "LE": "LessOrEqual", "EQ": "Equal"},
}  # fmt: skip

OPERATIONS: dict[int, Callable[..., Value]] = {
    **{getattr(ca, f"OP_{name}"): _operator(operator) for name, operator in _DIRECT.items()},
    WHERE: _where,
    ca.OP_IF_ELSE_ZERO: lambda flag, x: _where(flag, x, 0.0),
    ca.OP_NE: lambda x, y: x.then("Equal", y).then("Not"),
    ca.OP_SIGN: lambda x: _where(x > 0.0, 1.0, _where(x < 0.0, -1.0, 0.0)),  # ONNX's own passes NaN on
    ca.OP_SQ: lambda x: x * x,
    ca.OP_TWICE: lambda x: x + x,
    ca.OP_FMOD: _operator("Mod", fmod=1),
    ca.OP_COPYSIGN: lambda flag, mark: flag,  # only ever marks a choice, for `schedule`
    ca.OP_REMAINDER: lambda x, y: x - y * (x / y).then("Round"),
    ca.OP_HYPOT: lambda x, y: _sqrt(x * x + y * y),
    ca.OP_LOG1P: lambda x: _log(1.0 + x),
    ca.OP_EXPM1: lambda x: _exp(x) - 1.0,
    ca.OP_TAN: lambda x: _sin(x) / _cos(x),
    ca.OP_ATAN2: _atan2,
    ca.OP_ATAN: lambda x: _atan2(x, x.graph.constant(1.0)),
    ca.OP_ASIN: lambda x: _atan2(x, _sqrt((1.0 - x) * (1.0 + x))),
    ca.OP_ACOS: lambda x: _atan2(_sqrt((1.0 - x) * (1.0 + x)), x),
    ca.OP_SINH: lambda x: (_exp(x) - _exp(-x)) / 2.0,
    ca.OP_COSH: lambda x: (_exp(x) + _exp(-x)) / 2.0,
    ca.OP_ASINH: lambda x: _sign_of(x) * _log(_abs(x) + _sqrt(x * x + 1.0)),
    ca.OP_ACOSH: lambda x: _log(x + _sqrt(x * x - 1.0)),
    ca.OP_ATANH: lambda x: _log((1.0 + x) / (1.0 - x)) / 2.0,
    ca.OP_ERF: _erf,
}

GIVES_FLAGS = {ca.OP_LT, ca.OP_LE, ca.OP_EQ, ca.OP_NE, ca.OP_NOT, ca.OP_AND, ca.OP_OR, ca.OP_COPYSIGN}
TAKES_FLAGS = {ca.OP_NOT: 1, ca.OP_AND: 2, ca.OP_OR: 2, ca.OP_IF_ELSE_ZERO: 1, WHERE: 1, ca.OP_COPYSIGN: 1}
"""How many of an operation's operands are booleans, counting from the first."""
