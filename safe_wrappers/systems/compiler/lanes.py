"""Running a repeating routine on eight rows at once, in vector registers."""

from typing import Any

from llvmlite import ir

from ..kernels import WORD
from .operations import DOUBLE, INDEX, call, constant, evaluate

LANES = 8
WORTHWHILE = 3  # rows still running, below which the scalar loop is as fast
_VECTOR = ir.VectorType(DOUBLE, LANES)


def run_in_lanes(builder: Any, function: Any, parameters: Any, table: Any, count: Any) -> None:
    """Emit a pass over the table that does most of the work. The scalar loop then finishes whatever still runs."""
    width, entry = function.nnz_in(1), builder.block
    head, look, load, body, store, tail, done = (builder.append_basic_block() for _ in range(7))
    columns = [builder.alloca(_VECTOR) for _ in range(width)]
    starts = [min(start, width - LANES) for start in range(0, width, LANES)]  # the last two squares overlap
    builder.branch(head)

    builder.position_at_end(head)
    index = builder.phi(WORD)
    index.add_incoming(WORD(0), entry)
    following, first = builder.add(index, WORD(LANES)), builder.gep(table, [builder.mul(index, WORD(width))])
    builder.cbranch(builder.icmp_signed("<=", following, count), look, done)

    def at(row: int, column: int) -> Any:
        return builder.bitcast(builder.gep(first, [WORD(row * width + column)]), _VECTOR.as_pointer())

    def running(verdicts: Any) -> Any:
        return builder.fcmp_ordered("==", verdicts, constant(_VECTOR, 0.0))

    def worthwhile(verdicts: Any) -> Any:
        mask = builder.bitcast(running(verdicts), ir.IntType(LANES))
        return builder.icmp_unsigned(
            ">=", call(builder, f"llvm.ctpop.i{LANES}", mask.type, mask), mask.type(WORTHWHILE)
        )

    def read(argument: int, position: int) -> Any:
        if argument:
            return builder.load(columns[position])
        value = builder.insert_element(_VECTOR(None), builder.load(builder.gep(parameters, [WORD(position)])), INDEX(0))
        return _shuffle(builder, value, value, [0] * LANES)

    builder.position_at_end(look)
    builder.cbranch(
        worthwhile(_transposed(builder, [builder.load(at(r, 0), align=8) for r in range(LANES)])[0]), load, tail
    )

    builder.position_at_end(load)
    for start in starts:
        square = _transposed(builder, [builder.load(at(row, start), align=8) for row in range(LANES)])
        for offset, values in enumerate(square):
            builder.store(values, columns[start + offset])
    builder.branch(body)

    builder.position_at_end(body)
    active = running(builder.load(columns[0]))
    for position, value in evaluate(builder, function, _VECTOR, read):
        builder.store(builder.select(active, value, builder.load(columns[position])), columns[position])
    builder.cbranch(worthwhile(builder.load(columns[0])), body, store)

    builder.position_at_end(store)
    for start in starts:
        square = _transposed(builder, [builder.load(column) for column in columns[start : start + LANES]])
        for row, values in enumerate(square):
            builder.store(values, at(row, start), align=8)
    builder.branch(tail)

    builder.position_at_end(tail)
    index.add_incoming(following, tail)
    builder.branch(head)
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
