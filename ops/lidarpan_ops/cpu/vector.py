"""numba SIMD types with `+`, `-` and `*`, which LLVM keeps in vector registers: 16 floats, or one register."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model


def _detect_instruction_set() -> tuple[str, int, int]:
    """Return the name of the instruction set that numba targets, its floats per register and its register count."""
    features = numba.config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    flags = features.split(",")
    if "+avx512f" in flags:
        return "AVX-512", 16, 32
    if "+avx" in flags:
        return "AVX2" if "+avx2" in flags else "AVX", 8, 16
    return ("NEON", 4, 32) if binding.get_process_triple().startswith(("aarch64", "arm64")) else ("SSE", 4, 16)


INSTRUCTION_SET, LANES, REGISTER_COUNT = _detect_instruction_set()
VECTOR_WIDTH = 16
CACHE_LINE_FLOATS = 16
MIN_EXPONENT = -60.0
"""`compute_exp` clamps its input to this, so that products with its result are not denormal, which is slow."""

_FLOATS = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(32), VECTOR_WIDTH)
_FMA_FLAGS = ("contract",)


class _VectorType(types.Type):
    def __init__(self, width: int) -> None:
        super().__init__(f"lidarpan_vector{width}")
        self.width = width


_vector = _VectorType(VECTOR_WIDTH)
_register = _VectorType(LANES)
register_model(_VectorType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, ir.VectorType(ir.FloatType(), kind.width))
)


def emit_broadcast(builder: Any, scalar: Any, width: int) -> Any:
    """Emit, with the IR `builder`, a vector of `width` copies of `scalar`."""
    first_lane = builder.insert_element(ir.VectorType(scalar.type, width)(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(ir.IntType(32), width)(None))


def emit_prefetch(builder: Any, address: Any) -> None:
    """Emit, with the IR `builder`, a prefetch of `address`, which need not be valid."""
    options = map(ir.IntType(32), (0, 3, 1))  # read access, all cache levels, data cache
    operands = [builder.bitcast(address, cgutils.voidptr_t), *options]
    function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"), operands)


def _get_address(context: Any, builder: Any, signature: Any, values: Any, vector_type: Any = _vector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), context.get_value_type(vector_type).as_pointer())


def _call_llvm_intrinsic(builder: Any, name: str, return_type: Any, *values: Any, flags: tuple[str, ...] = ()) -> Any:
    signature = ir.FunctionType(return_type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{VECTOR_WIDTH}f32")
    return builder.call(function, values, fastmath=flags)


@intrinsic
def load_vector(_: Any, array: Any, offset: Any) -> Any:
    """Load a vector from the flat `offset` of the contiguous `array`."""
    return _vector(array, types.int64), lambda *call: call[1].load(_get_address(*call), align=4)


@intrinsic
def load_register(_: Any, array: Any, offset: Any) -> Any:
    """Load a vector of `LANES` floats from the flat `offset` of the contiguous `array`."""
    return _register(array, types.int64), lambda *call: call[1].load(
        _get_address(call[0], call[1], call[2], call[3], _register), align=4
    )


@intrinsic
def prefetch_vector(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the flat `offset` of `array` into the cache. `offset` may be out of bounds."""
    return types.void(array, types.int64), lambda *call: emit_prefetch(call[1], _get_address(*call))


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` at the flat `offset` of the contiguous `array`."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _get_address(context, builder, signature, values, vector), align=4)

    return types.void(array, types.int64, vector), generate_ir


@intrinsic
def broadcast_scalar(_: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    return _vector(types.float32), lambda *call: emit_broadcast(call[1], call[3][0], VECTOR_WIDTH)


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call_llvm_intrinsic(
            builder, "vector.reduce.fadd", ir.FloatType(), ir.FloatType()(-0.0), *values, flags=("reassoc",)
        )

    return types.float32(_vector), generate_ir


@intrinsic
def compute_exp(_: Any, vector: Any) -> Any:
    """Return exp(`vector`) for values <= 0: an integer power of two, set in the exponent bits, times a Taylor
    series.
    """

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        minimum = _FLOATS(MIN_EXPONENT)
        x = builder.select(builder.fcmp_ordered("<", values[0], minimum), minimum, values[0])
        exponent = _call_llvm_intrinsic(builder, "rint", _FLOATS, builder.fmul(x, _FLOATS(1 / math.log(2))))
        remainder = _call_llvm_intrinsic(builder, "fmuladd", _FLOATS, exponent, _FLOATS(-math.log(2)), x)
        series = _FLOATS(1 / math.factorial(6))
        for power in reversed(range(6)):
            series = _call_llvm_intrinsic(
                builder, "fmuladd", _FLOATS, series, remainder, _FLOATS(1 / math.factorial(power))
            )
        bits = builder.shl(builder.add(builder.fptosi(exponent, _INTEGERS), _INTEGERS(127)), _INTEGERS(23))
        return builder.fmul(series, builder.bitcast(bits, _FLOATS))

    return _vector(_vector), generate_ir


@intrinsic
def mask_nonpositive(_: Any, vector: Any, gate: Any) -> Any:
    """Return `vector` with zeros in the lanes where `gate` <= 0."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zero = values[0].type(0.0)
        return builder.select(builder.fcmp_ordered("<=", values[1], zero), zero, values[0])

    return vector(vector, vector), generate_ir


@intrinsic
def scale_vector(_: Any, vector: Any, factor: Any) -> Any:
    """Return `vector` times the scalar `factor`."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fmul(values[0], emit_broadcast(builder, values[1], vector.width), flags=_FMA_FLAGS)

    return vector(vector, types.float32), generate_ir


def _overload_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply_instruction(_: Any, a: Any, b: Any) -> Any:
        return a(a, a), lambda *call: getattr(call[1], instruction)(*call[3], flags=_FMA_FLAGS)

    overload(python_operator)(
        lambda a, b: (lambda a, b: apply_instruction(a, b)) if a == b and isinstance(a, _VectorType) else None
    )


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
