"""A user's function exactly as it was written, split into its form and its numbers.

Two recordings of one form differ only in their numbers. That shows whether a model has changed since it was compiled,
and lets one piece of machine code serve many models.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import casadi as ca
import numpy as np
import torch
from torch import Tensor

from ..._arrays import Floats, Ints
from .graph import Node
from .parameters import Parameters
from .symbolic import SX, apply, simplifying
from .tracer import Tracer
from .undefined import RISKY, Hazards


@dataclass(frozen=True)
class Form:
    """Attributes:
    nodes: Each is an input and its position, the next number, or an operation and the indices of its operands.
    sizes: Of the arguments.
    shape: Of the result.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    sizes: tuple[int, ...]
    shape: tuple[int, ...]

    def on(self, inputs: SX, numbers: Sequence[SX], zero: SX = None) -> SX:
        """The result as a column. Given a symbol that stands for zero, no NaN is simplified away."""
        entries, upcoming, values = ca.densify(inputs).nonzeros(), iter(numbers), list[SX]()
        at_risk = zero is not None and any(node[0] in RISKY for node in self.nodes)
        combine = Hazards(entries, zero).apply if at_risk else apply
        for operation, *operands in self.nodes:
            if operation == ca.OP_CONST:
                values.append(next(upcoming))
            elif operation == ca.OP_INPUT:
                values.append(entries[operands[0]])
            else:
                values.append(combine(operation, *(values[each] for each in operands)))
        return ca.vertcat(ca.SX(0, 1), *(values[each] for each in self.outputs))


@dataclass(frozen=True, eq=False)
class Recording:
    """There is a number for each use, so that the form does not depend on which of them happen to be equal.

    Attributes:
        constants: The numbers that came from Python or NumPy.
        places: Where among the parameters the others are; −1 for a constant.
    """

    form: Form
    constants: Floats
    places: Ints

    @staticmethod
    def of(function: Callable[..., Tensor], examples: Sequence[Tensor], parameters: Parameters) -> "Recording":
        arguments, shapes = [ca.SX.sym("x", len(example)) for example in examples], list[torch.Size]()

        def measured(*tensors: Tensor) -> Tensor:
            shapes.append((result := function(*tensors)).shape)
            return result

        with simplifying(False):
            result = Tracer(parameters.follow).trace(measured, *zip(arguments, examples, strict=True))
            graph = ca.Function("recording", [parameters.symbols(), ca.vertcat(*arguments)], [ca.densify(result)])
        nodes, outputs, numbers = _unrolled(graph)
        constants, places = np.array(numbers).reshape(-1, 2).T
        return Recording(
            Form(nodes, outputs, tuple(map(len, examples)), tuple(shapes[0])), constants, places.astype(int)
        )

    def numbers(self, parameters: Floats) -> Floats:
        return np.where(self.places < 0, self.constants, parameters[self.places])

    def simplified(self, parameters: Parameters) -> SX:
        """A CasADi function of the parameters and of all the arguments, end to end."""
        inputs, entries = ca.SX.sym("x", sum(self.form.sizes)), parameters.entries()
        pairs = zip(self.constants.tolist(), self.places.tolist(), strict=True)
        numbers = [ca.SX(constant) if place < 0 else entries[place] for constant, place in pairs]
        return ca.Function("graph", [parameters.symbols(), inputs], [self.form.on(inputs, numbers, parameters.zero)])


def _unrolled(graph: SX) -> tuple[tuple[Node, ...], tuple[int, ...], list[tuple[float, int]]]:
    nodes, outputs, numbers = list[Node](), [0] * graph.nnz_out(0), list[tuple[float, int]]()
    registers: dict[int, int | tuple[float, int]] = {}

    def use(register: int) -> int:
        if isinstance(held := registers[register], int):
            return held
        numbers.append(held)
        nodes.append((ca.OP_CONST,))
        return len(nodes) - 1

    for i in range(graph.n_instructions()):
        operation, reads, writes = graph.instruction_id(i), graph.instruction_input(i), graph.instruction_output(i)
        if operation == ca.OP_OUTPUT:
            outputs[writes[1]] = use(reads[0])
        elif operation == ca.OP_CONST:
            registers[writes[0]] = graph.instruction_constant(i), -1
        elif operation == ca.OP_INPUT and reads[0] == 0:
            registers[writes[0]] = 0.0, reads[1]
        else:
            nodes.append((operation, reads[1]) if operation == ca.OP_INPUT else (operation, *map(use, reads)))
            registers[writes[0]] = len(nodes) - 1
    return tuple(nodes), tuple(outputs), numbers
