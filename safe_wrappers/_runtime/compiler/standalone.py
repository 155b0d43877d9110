"""Formulas that need no model, and so are compiled even where the model cannot be."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import casadi as ca
import torch
from torch import Tensor

from ..lock import locked
from .calculus import GraphCalculus
from .codegen import MachineCode
from .tracer import Tracer

LARGE_GRAPH = 5000  # instructions; these formulas run too seldom to repay optimising more


@locked
def traced(formula: Callable[[Tensor], Tensor], entries: int) -> Any:
    """As a CasADi function of no parameters and a vector."""
    row = ca.SX.sym("row", entries)
    result = Tracer(lambda tensor: None).trace(formula, (row, torch.zeros(entries)))
    return ca.Function("routine", [ca.SX(0, 1), row], [ca.densify(ca.cse(result))])


@locked
@cache
def compiled(formula: Callable[[Any, Tensor], Tensor], owner: Hashable, entries: int) -> MachineCode:
    """`formula(owner, vector)`, which equal owners share."""
    return MachineCode(traced(partial(formula, owner), entries), repeats=False, wide=False, large=LARGE_GRAPH)


def when(flags: Tensor, values: Tensor) -> Tensor:
    """`Calculus.when`, for such a formula."""
    tracer = Tracer.active()
    assert tracer is not None
    return GraphCalculus(tracer).when(flags, values)
