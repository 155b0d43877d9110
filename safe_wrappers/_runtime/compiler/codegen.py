"""A scalar graph as machine code, through llvmlite, the compiler underneath numba.

numba's own front end needs tens of seconds for graphs that LLVM alone compiles in a fraction of one.
"""

import hashlib
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
from llvmlite import binding, ir

from ..._arrays import Floats
from .. import cache
from ..call_kernels import SIGNATURE, WORD, run_from_python
from .graph import Graph
from .operations import DOUBLE
from .schedule import Schedule
from .simd import LANES, run_in_lanes

LARGE_GRAPH = 20_000  # instructions; past this, optimising takes longer than users will wait
LARGE_LOOP = 60_000  # the same for a routine that repeats, which repays more
_FILES = [Path(__file__).with_stem(name) for name in ("codegen", "graph", "simd", "operations", "schedule")]
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in _FILES)).hexdigest()


def can_be_wide(function: Any) -> bool:
    return bool(function.n_instructions() <= LARGE_LOOP // 2 and function.nnz_in(1) >= LANES)


class MachineCode:
    """A CasADi function of (parameters, row), looped over a table as `kernels.SIGNATURE` describes.

    With `repeats`, each row is replaced by its result until its first entry is not zero. `wide`
    adds a form of that loop for several rows at once, which takes as long again to compile. A graph with
    more than `large` instructions is not optimised. Each row's parameters lie `stride` numbers after the last's.
    """

    def __init__(self, function: Any, repeats: bool, wide: bool, large: int = LARGE_GRAPH, stride: int = 0) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        optimise = function.n_instructions() <= (LARGE_LOOP if repeats else large)
        cpu, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
        machine = binding.Target.from_default_triple().create_target_machine(
            cpu=cpu, features=features, opt=2 if optimise else 0, jit=True
        )
        target = f"{machine.triple} {cpu} {features} {llvmlite.__version__}"
        key = f"{function.serialize()} {repeats} {wide} {stride} {optimise} {target} {_SOURCES}".encode()
        if (code := cache.load(key)) is None:
            cache.store(key, code := _compile(_module(function, repeats, wide, stride), machine, optimise))

        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("routine")
        self._width = function.nnz_out(0)

    def __call__(self, table: Floats) -> Floats:
        """For a formula that has no parameters, and does not repeat."""
        run_from_python(self.address, 0, np.ascontiguousarray(table), result := np.empty((len(table), self._width)))
        return result


def _compile(module: Any, machine: Any, optimise: bool) -> bytes:
    parsed = binding.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    if optimise:
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.slp_vectorization = True  # margins come in like-shaped groups; this more than halves the time
        passes = binding.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


def _module(function: Any, repeats: bool, wide: bool, stride: int) -> Any:
    module, graph = ir.Module(), Graph.of(function)
    routine = ir.Function(module, SIGNATURE, "routine")
    entry, head, row, body, tail, done = (routine.append_basic_block() for _ in range(6))
    builder = ir.IRBuilder(entry)
    parameters, table, result = (builder.inttoptr(word, DOUBLE.as_pointer()) for word in routine.args[:3])
    if wide:
        run_in_lanes(builder, graph, parameters, stride, table, routine.args[3])
    entry = builder.block
    builder.branch(head)

    builder.position_at_end(head)
    index = builder.phi(WORD)
    index.add_incoming(WORD(0), entry)
    source = builder.gep(table, [builder.mul(index, WORD(function.nnz_in(1)))])
    parameters = builder.gep(parameters, [builder.mul(index, WORD(stride))])
    target = source if repeats else builder.gep(result, [builder.mul(index, WORD(function.nnz_out(0)))])
    builder.cbranch(builder.icmp_signed("<", index, routine.args[3]), row, done)

    builder.position_at_end(row)
    builder.cbranch(
        builder.fcmp_ordered("==", builder.load(source), DOUBLE(0.0)) if repeats else ir.IntType(1)(1), body, tail
    )

    def read(argument: int, position: int) -> Any:
        return builder.load(builder.gep((parameters, source)[argument], [WORD(position)]))

    builder.position_at_end(body)
    for position, value in enumerate(Schedule(builder, graph, DOUBLE, read).outputs()):
        builder.store(value, builder.gep(target, [WORD(position)]))
    builder.branch(row if repeats else tail)

    builder.position_at_end(tail)
    index.add_incoming(builder.add(index, WORD(1)), tail)
    builder.branch(head)

    builder.position_at_end(done)
    builder.ret(WORD(1))
    return module
