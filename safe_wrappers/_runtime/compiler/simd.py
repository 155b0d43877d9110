"""Running a repeating routine on eight rows at once, in vector registers."""

from typing import Any

import casadi as ca
from llvmlite import ir

from ..call_kernels import WORD
from .graph import Graph
from .operations import DOUBLE, INDEX, call, constant
from .schedule import Schedule

LANES = 8
WORTHWHILE = 3  # rows still running, below which the scalar loop is as fast
WORTH_GOING_ON = 6  # and below which it pays to stop for more
_VECTOR = ir.VectorType(DOUBLE, LANES)


def run_in_lanes(builder: Any, graph: Graph, parameters: Any, stride: int, table: Any, count: Any) -> None:
    """Emit a pass over the table that does most of the work. The scalar loop then finishes whatever still runs.

    Each lane holds a row. Once a few have stopped, they take the next rows that are running.
    """
    width = len(graph.outputs)
    refill, load, body, store, done = (builder.append_basic_block() for _ in range(5))
    columns = [builder.alloca(_VECTOR) for _ in range(width)]
    inputs = (graph.nodes[index] for index in graph.needed(graph.outputs) if stride)
    gathered = {node[2]: builder.alloca(_VECTOR) for node in inputs if node[:2] == (ca.OP_INPUT, 0)}
    starts = [min(start, width - LANES) for start in range(0, width, LANES)]  # the last two squares overlap
    held, taken = [builder.alloca(WORD) for _ in range(LANES)], builder.alloca(WORD)
    for index, slot in enumerate([*held, taken]):
        builder.store(WORD(index), slot)
    builder.cbranch(builder.icmp_signed(">=", count, WORD(LANES)), refill, done)

    def entry(slot: Any, column: int) -> Any:
        return builder.gep(table, [builder.add(builder.mul(builder.load(slot), WORD(width)), WORD(column))])

    def squares(start: int) -> list[Any]:
        return [builder.bitcast(entry(slot, start), _VECTOR.as_pointer()) for slot in held]

    def some_left() -> Any:
        return builder.icmp_signed("<", builder.load(taken), count)

    def running(verdicts: Any) -> Any:
        return builder.fcmp_ordered("==", verdicts, constant(verdicts.type, 0.0))

    def worthwhile(verdicts: Any) -> Any:
        mask = builder.bitcast(running(verdicts), ir.IntType(LANES))
        least = builder.select(some_left(), mask.type(WORTH_GOING_ON), mask.type(WORTHWHILE))
        return builder.icmp_unsigned(">=", call(builder, f"llvm.ctpop.i{LANES}", mask.type, mask), least)

    def read(argument: int, position: int) -> Any:
        if argument or stride:
            return builder.load(columns[position] if argument else gathered[position])
        value = builder.insert_element(_VECTOR(None), builder.load(builder.gep(parameters, [WORD(position)])), INDEX(0))
        return _shuffle(builder, value, value, [0] * LANES)

    builder.position_at_end(refill)
    for slot in held:
        look, replace, keep = (builder.append_basic_block() for _ in range(3))
        builder.branch(look)
        builder.position_at_end(look)
        builder.cbranch(builder.and_(builder.not_(running(builder.load(entry(slot, 0)))), some_left()), replace, keep)
        builder.position_at_end(replace)
        builder.store(builder.load(taken), slot)
        builder.store(builder.add(builder.load(taken), WORD(1)), taken)
        builder.branch(look)
        builder.position_at_end(keep)
    builder.cbranch(worthwhile(_transposed(builder, [builder.load(row, align=8) for row in squares(0)])[0]), load, done)

    builder.position_at_end(load)
    for start in starts:
        for offset, values in enumerate(_transposed(builder, [builder.load(row, align=8) for row in squares(start)])):
            builder.store(values, columns[start + offset])
    own = [builder.gep(parameters, [builder.mul(builder.load(slot), WORD(stride))]) for slot in held if stride]
    for position, place in gathered.items():
        values = _VECTOR(None)
        for lane, first in enumerate(own):
            values = builder.insert_element(values, builder.load(builder.gep(first, [WORD(position)])), INDEX(lane))
        builder.store(values, place)
    builder.branch(body)

    builder.position_at_end(body)
    active = running(builder.load(columns[0]))
    for position, value in enumerate(Schedule(builder, graph, _VECTOR, read, active).outputs()):
        builder.store(builder.select(active, value, builder.load(columns[position])), columns[position])
    builder.cbranch(worthwhile(builder.load(columns[0])), body, store)

    builder.position_at_end(store)
    for start in starts:
        square = _transposed(builder, [builder.load(column) for column in columns[start : start + LANES]])
        for values, row in zip(square, squares(start), strict=True):
            builder.store(values, row, align=8)
    builder.branch(refill)
    builder.position_at_end(done)


def _transposed(builder: Any, square: list[Any]) -> list[Any]:
    """Three perfect shuffles transpose eight vectors of eight."""
    half = LANES // 2
    riffles = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(3):
        square = [_shuffle(builder, square[i], square[i + half], riffle) for i in range(half) for riffle in riffles]
    return square


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INDEX, LANES)(list(map(INDEX, lanes))))
