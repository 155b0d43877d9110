"""Formulas that need no model."""

from collections.abc import Callable
from functools import cache
from typing import Any

import casadi as ca
import torch
from torch import Tensor

from ..._lock import locked
from .codegen import MachineCode
from .tracer import Tracer

LARGE_GRAPH = 5000  # instructions; these formulas run too seldom to repay optimising more


@locked
def traced(formula: Callable[[Tensor], Tensor], entries: int) -> Any:
    """As a CasADi function of no parameters and a row."""
    row = ca.SX.sym("row", entries)
    result = Tracer(lambda tensor: None).trace(formula, (row, torch.zeros(entries)))
    return ca.Function("routine", [ca.SX(0, 1), row], [ca.densify(ca.cse(result))])


@locked
@cache
def compiled(formula: Callable[[Tensor], Tensor], entries: int) -> MachineCode:
    return MachineCode(traced(formula, entries), repeats=False, wide=False, large=LARGE_GRAPH)
