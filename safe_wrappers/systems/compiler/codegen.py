"""A scalar graph as machine code, through llvmlite, the compiler underneath numba.

numba's own front end needs tens of seconds for graphs that LLVM alone compiles in a fraction of one.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import casadi as ca
import llvmlite
from llvmlite import binding, ir

from ..._jit import announce_compilation, cache_folder
from ..kernels import SIGNATURE, WORD

LARGE_GRAPH = 20_000  # instructions; past this, optimising takes longer than users will wait

_DOUBLE = ir.DoubleType()
_ZERO, _ONE = _DOUBLE(0.0), _DOUBLE(1.0)
_FLAGS = ("contract", "nsz")
_ARITHMETIC = {ca.OP_ADD: "fadd", ca.OP_SUB: "fsub", ca.OP_MUL: "fmul", ca.OP_DIV: "fdiv"}
_COMPARISONS = {ca.OP_LT: "<", ca.OP_LE: "<=", ca.OP_EQ: "=="}
_LIBRARY = {
    **{getattr(ca, f"OP_{name.upper()}"): f"llvm.{name}.f64" for name in (
        "sqrt", "fabs", "floor", "ceil", "sin", "cos", "exp", "log", "pow", "copysign")},
    **{getattr(ca, f"OP_{name.upper()}"): name for name in (
        "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf",
        "log1p", "expm1", "hypot", "fmod")},
    ca.OP_CONSTPOW: "llvm.pow.f64",
}  # fmt: skip


class MachineCode:
    """A CasADi function of (parameters, row), looped over a table as `kernels.SIGNATURE` describes.

    With `repeats`, each row is replaced by its result until its first entry is not zero.
    """

    def __init__(self, function: Any, repeats: bool) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        optimise = function.n_instructions() <= LARGE_GRAPH
        cpu, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
        machine = binding.Target.from_default_triple().create_target_machine(
            cpu=cpu, features=features, opt=2 if optimise else 0, jit=True
        )
        identity = f"{function.serialize()} {repeats} {cpu} {features} {llvmlite.__version__}"
        key = hashlib.sha256(identity.encode() + Path(__file__).read_bytes()).hexdigest()
        code = _cached(key, lambda: _compile(_module(function, repeats), machine, optimise))

        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("routine")


def _cached(key: str, build: Callable[[], bytes]) -> bytes:
    folder = cache_folder()
    if folder is not None and (folder / key).exists():
        stored = (folder / key).read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():  # LLVM aborts the process on a damaged file
            return stored[32:]
    announce_compilation()
    code = build()
    if folder is not None:
        partial = folder / f"{key}.{os.getpid()}"
        partial.write_bytes(hashlib.sha256(code).digest() + code)
        partial.replace(folder / key)
    return code


def _compile(module: Any, machine: Any, optimise: bool) -> bytes:
    parsed = binding.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    if optimise:
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.slp_vectorization = True  # margins come in like-shaped groups; this more than halves the time
        passes = binding.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


def _module(function: Any, repeats: bool) -> Any:
    module = ir.Module()
    routine = ir.Function(module, SIGNATURE, "routine")
    entry, head, row, body, tail, done = (routine.append_basic_block() for _ in range(6))
    builder = ir.IRBuilder(entry)
    parameters, table, result = (builder.inttoptr(word, _DOUBLE.as_pointer()) for word in routine.args[:3])
    builder.branch(head)

    builder.position_at_end(head)
    index = builder.phi(WORD)
    index.add_incoming(WORD(0), entry)
    source = builder.gep(table, [builder.mul(index, WORD(function.nnz_in(1)))])
    target = source if repeats else builder.gep(result, [builder.mul(index, WORD(function.nnz_out(0)))])
    builder.cbranch(builder.icmp_signed("<", index, routine.args[3]), row, done)

    builder.position_at_end(row)
    builder.cbranch(
        builder.fcmp_ordered("==", builder.load(source), _ZERO) if repeats else ir.IntType(1)(1), body, tail
    )

    builder.position_at_end(body)
    for position, value in _evaluate(builder, function, [parameters, source]):
        builder.store(value, builder.gep(target, [WORD(position)]))
    builder.branch(row if repeats else tail)

    builder.position_at_end(tail)
    index.add_incoming(builder.add(index, WORD(1)), tail)
    builder.branch(head)

    builder.position_at_end(done)
    builder.ret(WORD(1))
    return module


def _evaluate(builder: Any, function: Any, inputs: list[Any]) -> list[tuple[int, Any]]:
    """Emit every instruction but the stores, which must come last for a row to be replaced in place."""
    registers: dict[int, Any] = {}
    outputs = []
    for i in range(function.n_instructions()):
        operation, reads, writes = (
            function.instruction_id(i),
            function.instruction_input(i),
            function.instruction_output(i),
        )
        if operation == ca.OP_OUTPUT:
            outputs.append((writes[1], registers[reads[0]]))
        elif operation == ca.OP_INPUT:
            registers[writes[0]] = builder.load(builder.gep(inputs[reads[0]], [WORD(reads[1])]))
        elif operation == ca.OP_CONST:
            registers[writes[0]] = _DOUBLE(function.instruction_constant(i))
        else:
            registers[writes[0]] = _emit(builder, operation, *(registers[read] for read in reads))
    return outputs


def _emit(builder: Any, operation: int, x: Any, y: Any = None) -> Any:
    def is_true(value: Any) -> Any:
        return builder.fcmp_unordered("!=", value, _ZERO)

    def number(flag: Any) -> Any:
        return builder.uitofp(flag, _DOUBLE)

    if operation in _ARITHMETIC:
        return getattr(builder, _ARITHMETIC[operation])(x, y, flags=_FLAGS)
    if operation in _COMPARISONS:
        return number(builder.fcmp_ordered(_COMPARISONS[operation], x, y))
    if operation in _LIBRARY:
        operands, name = [x] if y is None else [x, y], _LIBRARY[operation]
        signature = ir.FunctionType(_DOUBLE, [_DOUBLE] * len(operands))
        return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), operands)
    match operation:
        case ca.OP_NEG:
            return builder.fneg(x)
        case ca.OP_SQ:
            return builder.fmul(x, x, flags=_FLAGS)
        case ca.OP_TWICE:
            return builder.fadd(x, x)
        case ca.OP_INV:
            return builder.fdiv(_ONE, x)
        case ca.OP_NE:
            return number(builder.fcmp_unordered("!=", x, y))
        case ca.OP_NOT:
            return number(builder.not_(is_true(x)))
        case ca.OP_AND:
            return number(builder.and_(is_true(x), is_true(y)))
        case ca.OP_OR:
            return number(builder.or_(is_true(x), is_true(y)))
        case ca.OP_IF_ELSE_ZERO:
            return builder.select(is_true(x), y, _ZERO)
        case ca.OP_SIGN:
            return builder.fsub(*(number(builder.fcmp_ordered(side, x, _ZERO)) for side in "><"))
        case ca.OP_FMIN | ca.OP_FMAX:  # as in torch, a NaN on either side wins: it must not pass for safe
            picked = builder.select(builder.fcmp_ordered("<" if operation == ca.OP_FMIN else ">", x, y), x, y)
            return builder.select(builder.fcmp_unordered("uno", x, x), x, picked)
    raise NotImplementedError(f"CasADi operation {operation} has no machine code.")
