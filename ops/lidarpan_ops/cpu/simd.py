"""The convolution's microkernels as LLVM vector IR, which runs four times as fast as numba's loops.

Both hold a block of `block_rows` x `vector_count` accumulators in registers and add scalar-vector products to it.
The vectors come from a panel: `vector_count * LANES` adjacent columns of a matrix.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lidarpan_ops.cpu.vector import CACHE_LINE_FLOATS, LANES, REGISTER_COUNT, emit_broadcast, emit_prefetch

LONG_BLOCK_ROWS = 6
SHORT_BLOCK_ROWS = 4
MAX_LONG_BLOCK_VECTORS = (REGISTER_COUNT - 1) // (LONG_BLOCK_ROWS + 1)
"""A block needs a register for each accumulator, for each vector of a panel row, and for one broadcast scalar."""
MAX_PANEL_VECTORS = max(MAX_LONG_BLOCK_VECTORS, 3)
"""With 16 registers, three vectors fit only in a short block."""
BLOCK_CHANNELS = 64
"""Input channels in one partial sum. Partial sums round less than one running sum over all kernel offsets."""
WEIGHT_PREFETCH_DISTANCE = 256
"""In floats. The weights of a wide layer come from the L2 cache."""

INDEX = ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
Operands = Callable[[Any], tuple[Any, list[Any]]]


def disable_unrolling(module: Any, back_edge: Any) -> None:
    """Keep LLVM from unrolling the loop of the branch `back_edge` in `module`.

    Unrolling would hoist all loads above the products and spill the accumulators.
    """
    option = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, option)  # LLVM requires a self-reference as the first operand of loop metadata
    back_edge.set_metadata("llvm.loop", loop)


@contextmanager
def emit_loop(builder: Any, start: Any, end: Any, step: int = 1) -> Iterator[Any]:
    """Emit, with `builder`, a loop over range(`start`, `end`, `step`) that is not unrolled, and yield its index."""
    with cgutils.for_range_slice(builder, start, end, INDEX(step)) as (index, _):
        yield index
        latch = builder.block
    disable_unrolling(builder.module, latch.terminator)


@contextmanager
def accumulate_in_registers(
    builder: Any, outputs: list[Any], vector_count: int
) -> Iterator[Callable[[Any, list[Any]], None]]:
    """Emit, with `builder`, `vector_count` zeroed accumulators for each address in `outputs`, added to it on exit.

    The yielded function emits one outer product, given the address of a panel row and that of a scalar for each output.
    """

    def get_vector_address(base_pointer: Any, column: int) -> Any:
        return builder.bitcast(builder.gep(base_pointer, [INDEX(column * LANES)]), _VECTOR.as_pointer())

    signature = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    multiply_add = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fmuladd.v{LANES}f32")
    addresses = [[get_vector_address(output, column) for column in range(vector_count)] for output in outputs]
    sums = [[cgutils.alloca_once_value(builder, _VECTOR(0.0)) for _ in row] for row in addresses]

    def emit_step(vector_pointer: Any, scalars: list[Any]) -> None:
        factors = [builder.load(get_vector_address(vector_pointer, column), align=4) for column in range(vector_count)]
        for scalar, row in zip(scalars, sums, strict=True):
            broadcast = emit_broadcast(builder, builder.load(scalar), LANES)
            for factor, accumulator in zip(factors, row, strict=True):
                builder.store(builder.call(multiply_add, [broadcast, factor, builder.load(accumulator)]), accumulator)

    yield emit_step
    totals = [  # all loads precede the stores, so an address that is repeated gets its sum once
        (builder.fadd(builder.load(address, align=4), builder.load(accumulator)), address)
        for address, accumulator in zip(chain(*addresses), chain(*sums), strict=True)
    ]
    for total, address in totals:
        builder.store(total, address, align=4)


def _emit_block(builder: Any, vector_count: int, outputs: list[Any], start: Any, end: Any, operands: Operands) -> None:
    """Add the outer products of steps [`start`, `end`) to the rows at `outputs`. `operands` locates their factors."""
    with accumulate_in_registers(builder, outputs, vector_count) as emit_step:
        builder.assume(builder.icmp_signed(">", end, start))
        with emit_loop(builder, start, end) as step:
            emit_step(*operands(step))


def _emit_shape_dispatch(
    builder: Any, block_rows: Any, vector_count: Any, emit_variant: Callable[[int, int], None]
) -> None:
    """Call `emit_variant` for each block shape, in a branch that runs if `block_rows` and `vector_count` equal it."""
    for rows, max_vectors in ((LONG_BLOCK_ROWS, MAX_LONG_BLOCK_VECTORS), (SHORT_BLOCK_ROWS, MAX_PANEL_VECTORS)):
        with builder.if_then(builder.icmp_signed("==", block_rows, INDEX(rows))):
            for vectors in range(1, max_vectors + 1):
                with builder.if_then(builder.icmp_signed("==", vector_count, INDEX(vectors))):
                    emit_variant(rows, vectors)


def _emit_minimum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.icmp_signed("<", left, right), left, right)


def _emit_range(builder: Any, start: Any, count: int) -> list[Any]:
    return [builder.add(start, INDEX(offset)) for offset in range(count)]


class _IrArray:
    """A C-contiguous numba array inside generated code, indexed by flat row and by column."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        array = context.make_array(array_type)(context, builder, value)
        self.builder = builder
        self.data = array.data
        self.shape = cgutils.unpack_tuple(builder, array.shape)

    def load_index(self, index: Any) -> Any:
        return self.builder.sext(self.builder.load(self.builder.gep(self.data, [index])), INDEX)

    def get_row_address(self, row: Any, column_count: Any = None) -> Any:
        """Return the address of `row`. A flat array needs its `column_count`."""
        row_stride = self.shape[1] if column_count is None else column_count
        return self.builder.gep(self.data, [self.builder.mul(row, row_stride)])


def build_signature(*argument_types: Any) -> Any:
    """Return the signature of a microkernel with `argument_types`, in which every scalar is an int64."""
    return types.void(*(kind if isinstance(kind, types.Array) else types.int64 for kind in argument_types))


def unpack_arguments(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Return the `values` of an intrinsic with `signature`, with arrays wrapped for `context` and `builder`."""
    return [
        _IrArray(context, builder, kind, value) if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, values, strict=True)
    ]


@intrinsic
def accumulate_outputs(
    _: Any,
    x: Any,
    weight: Any,
    sums: Any,
    sources: Any,
    targets: Any,
    row_stride: Any,
    column_count: Any,
    start: Any,
    end: Any,
    block_rows: Any,
    vector_count: Any,
) -> Any:
    """For each pair in [`start`, `end`): `sums`[`targets`[pair]] += `x`[`sources`[pair]] @ `weight`.

    `sums` is flat with rows `row_stride` apart, and `weight` has panels of `column_count` columns in all. The rows of a
    block stay in the L1 cache while the panels are read sequentially, and the rows of the next block are prefetched
    meanwhile. Long blocks must be complete. An incomplete short block repeats its last pair: the duplicates compute
    and store identical values.
    """

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arguments = unpack_arguments(context, builder, signature, values)
        x, weight, sums, sources, targets, row_stride, column_count, start, end, *shape = arguments
        in_channels = x.shape[1]

        def emit_variant(rows: int, vectors: int) -> None:
            width = INDEX(vectors * LANES)
            prefetch_channels = builder.udiv(in_channels, builder.udiv(column_count, width))  # for each panel
            with emit_loop(builder, start, end, rows) as first_pair:
                pairs = _emit_range(builder, first_pair, rows)
                if rows == SHORT_BLOCK_ROWS:
                    pairs = [_emit_minimum(builder, pair, builder.sub(end, INDEX(1))) for pair in pairs]
                inputs = [x.get_row_address(sources.load_index(pair)) for pair in pairs]
                outputs = [sums.get_row_address(targets.load_index(pair), row_stride) for pair in pairs]
                next_pair = _emit_minimum(
                    builder, builder.add(first_pair, INDEX(rows)), builder.sub(sources.shape[0], INDEX(rows))
                )
                next_inputs = [
                    x.get_row_address(sources.load_index(pair)) for pair in _emit_range(builder, next_pair, rows)
                ]
                with emit_loop(builder, INDEX(0), builder.udiv(column_count, width)) as panel_index:
                    first_channel = builder.mul(panel_index, prefetch_channels)
                    end_channel = builder.add(first_channel, prefetch_channels)
                    with emit_loop(builder, first_channel, end_channel, CACHE_LINE_FLOATS) as channel:
                        for row in next_inputs:
                            emit_prefetch(builder, builder.gep(row, [channel]))
                    column = builder.mul(panel_index, width)
                    panel = builder.gep(weight.data, [builder.mul(column, in_channels)])
                    block_outputs = [builder.gep(row, [column]) for row in outputs]
                    for row in block_outputs:
                        emit_prefetch(builder, builder.gep(row, [width]))

                    def get_operands(channel: Any) -> tuple[Any, list[Any]]:
                        panel_row = builder.gep(panel, [builder.mul(channel, width)])
                        emit_prefetch(builder, builder.gep(panel_row, [INDEX(WEIGHT_PREFETCH_DISTANCE)]))
                        return panel_row, [builder.gep(row, [channel]) for row in inputs]

                    with emit_loop(builder, INDEX(0), in_channels, BLOCK_CHANNELS) as block_start:
                        block_end = _emit_minimum(builder, builder.add(block_start, INDEX(BLOCK_CHANNELS)), in_channels)
                        _emit_block(builder, vectors, block_outputs, block_start, block_end, get_operands)

        _emit_shape_dispatch(builder, shape[0], shape[1], emit_variant)

    return build_signature(
        x, weight, sums, sources, targets, row_stride, column_count, start, end, block_rows, vector_count
    ), generate_ir


@intrinsic
def accumulate_weight_gradients(
    _: Any,
    x: Any,
    dy: Any,
    sums: Any,
    sources: Any,
    targets: Any,
    column: Any,
    start: Any,
    end: Any,
    block_rows: Any,
    vector_count: Any,
) -> Any:
    """For each channel in [`start`, `end`): `sums`[channel] += `x`[`sources`, channel] @ `dy`[`targets`, `column`:].

    `sums` is one flat panel. `end` - `start` is a multiple of `block_rows`, and `targets` is not empty.
    """

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arguments = unpack_arguments(context, builder, signature, values)
        x, dy, sums, sources, targets, column, start, end, *shape = arguments

        def emit_variant(rows: int, vectors: int) -> None:
            width = INDEX(vectors * LANES)
            with emit_loop(builder, start, end, rows) as first_channel:
                channels = _emit_range(builder, first_channel, rows)

                def get_operands(pair: Any) -> tuple[Any, list[Any]]:
                    row = x.get_row_address(sources.load_index(pair))
                    panel_row = builder.gep(dy.get_row_address(targets.load_index(pair)), [column])
                    return panel_row, [builder.gep(row, [channel]) for channel in channels]

                outputs = [sums.get_row_address(channel, width) for channel in channels]
                _emit_block(builder, vectors, outputs, INDEX(0), targets.shape[0], get_operands)

        _emit_shape_dispatch(builder, shape[0], shape[1], emit_variant)

    return build_signature(x, dy, sums, sources, targets, column, start, end, block_rows, vector_count), generate_ir
