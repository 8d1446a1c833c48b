"""Products over indexed rows that skip the zeros of the input, which are half or more of the values after a ReLU.

The accumulators hold one output row of a wide panel. A bit mask lists a row's nonzero channels within a block of
channels, and each adds its row of the panel. Every multiply-add then loads its weight, so a block of a panel must stay
in the L1 cache. Channels are summed in the order of the dense microkernel, so finite weights give identical results.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from lidarpan_ops.cpu.simd import (
    BLOCK_CHANNELS,
    INDEX,
    accumulate_in_registers,
    build_signature,
    disable_unrolling,
    emit_loop,
    unpack_arguments,
)
from lidarpan_ops.cpu.vector import CACHE_LINE_FLOATS, INSTRUCTION_SET, LANES, emit_prefetch, load_register
from lidarpan_ops.jit import jit

MIN_PANEL_VECTORS = 6
"""With fewer accumulators, the latency of a multiply-add cancels the gain."""
MAX_PANEL_VECTORS = 12
"""A block of such a panel has 24 KB. Its `BLOCK_CHANNELS` rows are the bits of one mask."""
MIN_IN_CHANNELS = 32
MAX_NONZERO_FRACTION = 0.7
SAMPLED_ROW_COUNT = 64
PREFETCH_PAIRS = 2
WEIGHT_PREFETCH_LINES = 8
"""Cache lines of the next block's weights that are prefetched with each of the last pairs of a block."""


def is_skipping_faster(x: np.ndarray, out_channels: int, threads_per_tile: float) -> bool:
    """Return whether skipping the zeros of (N, C) `x` speeds up its product with `out_channels` columns.

    With many `threads_per_tile`, wide panels would leave threads idle. The limits were measured on AVX2, so other
    instruction sets do not skip.
    """
    if INSTRUCTION_SET != "AVX2" or x.shape[1] < MIN_IN_CHANNELS or out_channels < MIN_PANEL_VECTORS * LANES:
        return False
    if threads_per_tile > len(compute_wide_panels(out_channels)):
        return False
    sampled_rows = x[:: len(x) // SAMPLED_ROW_COUNT + 1]
    return int(np.count_nonzero(sampled_rows)) < MAX_NONZERO_FRACTION * sampled_rows.size


@cache
def compute_wide_panels(channels: int) -> np.ndarray:
    """Return (panels, 3) column groups of one wide panel each, which cover `channels`."""
    total_vectors = -(-channels // LANES)
    panels = np.array_split(range(total_vectors), -(-total_vectors // MAX_PANEL_VECTORS))
    return np.array([(panel[0] * LANES, (panel[-1] + 1) * LANES, len(panel)) for panel in panels], np.int64)


@intrinsic
def _find_nonzero_lanes(_: Any, register: Any) -> Any:
    """Return a bit for each lane of `register` that is nonzero or NaN."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_nonzero = builder.fcmp_unordered("!=", values[0], values[0].type(0.0))
        return builder.zext(builder.bitcast(is_nonzero, ir.IntType(LANES)), INDEX)

    return types.int64(register), generate_ir


@jit(parallel=True)
def _fill_masks(x: np.ndarray, masks: np.ndarray) -> None:
    channel_count = x.shape[1]
    for row in prange(len(x)):
        for block in range(len(masks)):
            start = block * BLOCK_CHANNELS
            count = min(BLOCK_CHANNELS, channel_count - start)
            mask = 0
            for bit in range(0, count & -LANES, LANES):
                mask |= _find_nonzero_lanes(load_register(x, np.int64(row) * channel_count + start + bit)) << bit
            for bit in range(count & -LANES, count):
                mask |= int(x[row, start + bit] != 0) << bit
            masks[block, row] = mask


def compute_nonzero_masks(x: np.ndarray) -> np.ndarray:
    """Return (blocks, N) int64 masks of the nonzero values of (N, C) `x`, for each block of `BLOCK_CHANNELS`."""
    masks = np.empty((-(-x.shape[1] // BLOCK_CHANNELS), len(x)), np.int64)
    _fill_masks(x, masks)
    return masks


@contextmanager
def _emit_bit_loop(builder: Any, mask: Any) -> Iterator[Any]:
    """Emit a loop over the set bits of `mask` in ascending order, and yield the index of the bit."""
    remaining_bits = cgutils.alloca_once_value(builder, mask)
    header, body, exit_block = (builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    bits = builder.load(remaining_bits)
    builder.cbranch(builder.icmp_unsigned("!=", bits, INDEX(0)), body, exit_block)
    builder.position_at_end(body)
    builder.store(builder.and_(bits, builder.sub(bits, INDEX(1))), remaining_bits)
    yield builder.cttz(bits, cgutils.true_bit)
    disable_unrolling(builder.module, builder.branch(header))
    builder.position_at_end(exit_block)


@intrinsic
def accumulate_nonzero_products(
    _: Any,
    x: Any,
    masks: Any,
    panel: Any,
    next_panel: Any,
    sums: Any,
    sources: Any,
    targets: Any,
    start: Any,
    end: Any,
    vectors: Any,
) -> Any:
    """For each pair in [`start`, `end`): `sums`[`targets`[pair]] += `x`[`sources`[pair]] @ `panel`.

    `sums` and `panel` are flat, with rows of `vectors` registers. `masks` is the result of `compute_nonzero_masks`.
    `next_panel` is only prefetched.
    """

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        x, masks, panel, next_panel, sums, sources, targets, start, end, vectors = unpack_arguments(
            context, builder, signature, values
        )

        def emit_prefetches(address: Any, float_count: int) -> None:
            for offset in range(0, float_count, CACHE_LINE_FLOATS):
                emit_prefetch(builder, builder.gep(address, [INDEX(offset)]))

        def emit_pair(block: Any, pair: Any, vector_count: int) -> None:
            width = INDEX(vector_count * LANES)
            first_channel = builder.mul(block, INDEX(BLOCK_CHANNELS))
            weights = panel.get_row_address(first_channel, width)

            def get_addresses(pair: Any) -> tuple[Any, Any, Any]:
                source = sources.load_index(pair)
                return (
                    builder.gep(x.get_row_address(source), [first_channel]),
                    builder.gep(masks.get_row_address(block), [source]),
                    sums.get_row_address(targets.load_index(pair), width),
                )

            next_pair = builder.add(pair, INDEX(PREFETCH_PAIRS))
            next_pair = builder.select(builder.icmp_signed("<", next_pair, end), next_pair, pair)
            float_counts = BLOCK_CHANNELS, 1, vector_count * LANES
            for address, float_count in zip(get_addresses(next_pair), float_counts, strict=True):
                emit_prefetches(address, float_count)

            # The next block follows in the panel, or is the first of `next_panel`.
            is_last_block = builder.icmp_signed("==", builder.add(block, INDEX(1)), masks.shape[0])
            block_size = BLOCK_CHANNELS * vector_count * LANES
            next_weights = builder.select(is_last_block, next_panel.data, builder.gep(weights, [INDEX(block_size)]))
            step_size = WEIGHT_PREFETCH_LINES * CACHE_LINE_FLOATS
            offset = builder.mul(builder.sub(end, pair), INDEX(step_size))
            with builder.if_then(builder.icmp_signed("<=", offset, INDEX(block_size))):
                emit_prefetches(builder.gep(next_weights, [builder.sub(INDEX(block_size), offset)]), step_size)

            inputs, mask_address, outputs = get_addresses(pair)
            with (
                accumulate_in_registers(builder, [outputs], vector_count) as emit_step,
                _emit_bit_loop(builder, builder.load(mask_address)) as channel,
            ):
                emit_step(builder.gep(weights, [builder.mul(channel, width)]), [builder.gep(inputs, [channel])])

        for vector_count in range(MIN_PANEL_VECTORS, MAX_PANEL_VECTORS + 1):
            with (
                builder.if_then(builder.icmp_signed("==", vectors, INDEX(vector_count))),
                emit_loop(builder, INDEX(0), masks.shape[0]) as block,
                emit_loop(builder, start, end) as pair,
            ):
                emit_pair(block, pair, vector_count)

    return build_signature(x, masks, panel, next_panel, sums, sources, targets, start, end, vectors), generate_ir
