"""Sparse convolution as an implicit GEMM over the active offsets of each tile, and its weight gradient."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lidarpan_ops.gpu.keys import count_bits
from lidarpan_ops.tiles import GPU_MASK_ROWS, MIN_LARGE_ROWS, ConvolutionTiles, GradientTiles, gpu_tiles

MIN_CHUNK_STEPS = tl.constexpr(4)
"""Minimum loop iterations per weight gradient chunk, to amortize storing its partial sums."""


@triton.jit
def load_rows(
    matrix: tl.tensor,
    row: tl.tensor,
    row_mask: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr = None,
) -> tl.tensor:
    """Load `matrix[row, channel]`, with zeros where `row_mask` is false or `channel` >= `CHANNELS`. Rows are `STRIDE`
    apart, by default `CHANNELS`.
    """
    mask = row_mask[:, None] & (channel < CHANNELS)[None, :]
    row_start = row.to(tl.int64)[:, None] * (CHANNELS if STRIDE is None else STRIDE)
    return tl.load(matrix + row_start + channel[None, :], mask=mask, other=0.0)


@triton.jit
def _load_rows_transposed(
    matrix: tl.tensor,
    row: tl.tensor,
    row_mask: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """The transpose of `load_rows`. With `tl.trans` instead, the load would not be pipelined before sm_90."""
    mask = row_mask[None, :] & (channel < CHANNELS)[:, None]
    return tl.load(matrix + row.to(tl.int64)[None, :] * STRIDE + channel[:, None], mask=mask, other=0.0)


@triton.jit
def store_rows(
    matrix: tl.tensor,
    row: tl.tensor,
    row_mask: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    values: tl.tensor,
) -> None:
    """Store `values` to `matrix[row, channel]` where `row_mask` is true and `channel` < `CHANNELS`."""
    pointers = matrix + row.to(tl.int64)[:, None] * CHANNELS + channel[None, :]
    tl.store(pointers, values.to(matrix.dtype.element_ty), mask=row_mask[:, None] & (channel < CHANNELS)[None, :])


@triton.jit
def _gather_register_operands(
    x: tl.tensor, source: tl.tensor, weights: tl.tensor, IN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the (64, `IN`) inputs `x[source]` and the (`IN`, out) `weights`, permuted so that four warps load the
    inputs straight into the tensor cores' register layout, without shared memory.

    Four threads load a row. The channels of both operands are permuted alike, and `source[32 * h + 8 * w + g]` becomes
    row `16 * w + 8 * h + g`.
    """
    offset = tl.max_contiguous(source.to(tl.int64)[:, None] * IN + tl.arange(0, IN)[None, :], [1, IN // 4])
    inputs = tl.load(x + offset, mask=source[:, None] >= 0, other=0.0)
    inputs = tl.permute(tl.reshape(inputs, (2, 4, 8, 4, IN // 8, 2)), (1, 0, 2, 4, 3, 5))
    permuted_weights = tl.permute(tl.reshape(weights, (4, IN // 8, 2, weights.shape[1])), (1, 0, 2, 3))
    return tl.reshape(inputs, (64, IN)), tl.reshape(permuted_weights, weights.shape)


@triton.jit(do_not_specialize=["row_count"])
def _convolve_features_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    offset_masks: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    row_count: int,
    OFFSETS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    OFFSET_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    RELU: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    MIRRORED: tl.constexpr,
    PRECISION: tl.constexpr,
    MASKS_PER_TILE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    UNROLL: tl.constexpr,
    REGISTER_GATHER: tl.constexpr,
) -> None:
    # The blocks of a tile are consecutive programs: they gather the same rows, and the slowest tiles come first.
    out_block_count: tl.constexpr = (OUT + BLOCK_OUT - 1) // BLOCK_OUT
    tile = tl.program_id(0) // out_block_count
    slot_count = (tl.num_programs(0) // out_block_count).to(tl.int64) * TILE
    lane = tl.arange(0, TILE)
    slot = tile * TILE + lane
    source_slot = tile * TILE + lane % 32 // 8 * 16 + lane // 32 * 8 + lane % 8 if REGISTER_GATHER else slot
    out_channel = tl.program_id(0) % out_block_count * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    chunk_count: tl.constexpr = (IN + BLOCK_IN - 1) // BLOCK_IN
    word_count: tl.constexpr = (OFFSETS + 31) // 32
    accumulator = tl.zeros((TILE, BLOCK_OUT), tl.float32)
    for word in range(word_count):
        # The next offset comes from arithmetic on this mask, so only two loads of an iteration depend on each other.
        mask_pointer = offset_masks + tile * MASKS_PER_TILE * word_count + word
        remaining = tl.load(mask_pointer)
        for index in tl.static_range(1, MASKS_PER_TILE):
            remaining |= tl.load(mask_pointer + index * word_count)
        for step in range(tl.cdiv(count_bits(remaining), UNROLL) * chunk_count):
            channel = step % chunk_count * BLOCK_IN + tl.arange(0, BLOCK_IN)
            operands = ()
            for _ in tl.static_range(UNROLL):  # all loads precede the products, so that their latencies overlap
                k = tl.minimum(word * 32 + count_bits(~remaining & (remaining - 1)), OFFSETS - 1)
                source = tl.load(sources + k * slot_count + source_slot)
                if UNROLL > 1:
                    source = tl.where(remaining != 0, source, -1)
                if not REGISTER_GATHER:
                    inputs = load_rows(x, source, source >= 0, channel, IN)
                matrix = weight + (OFFSETS - 1 - k if MIRRORED else k) * OFFSET_STRIDE
                if TRANSPOSED:
                    weights = _load_rows_transposed(matrix, out_channel, out_channel < OUT, channel, IN, ROW_STRIDE)
                else:
                    weights = load_rows(matrix, channel, channel < IN, out_channel, OUT, ROW_STRIDE)
                if REGISTER_GATHER:
                    inputs, weights = _gather_register_operands(x, source, weights, IN)
                operands += ((inputs, weights),)  # type: ignore[assignment]
                remaining = tl.where(step % chunk_count == chunk_count - 1, remaining & (remaining - 1), remaining)
            for i in tl.static_range(UNROLL):
                if x.dtype.element_ty == tl.float32 and PRECISION == "ieee":
                    # One running sum would round a thousand times at full magnitude. Triton makes one of a plain `+`.
                    product = tl.dot(operands[i][0], operands[i][1], input_precision=PRECISION)
                    accumulator = tl.fma(product, 1.0, accumulator)
                else:
                    accumulator = tl.dot(operands[i][0], operands[i][1], accumulator, input_precision=PRECISION)
    row = tl.load(targets + slot)
    if bias is not None:
        accumulator += tl.load(bias + out_channel, mask=out_channel < OUT, other=0.0).to(tl.float32)[None, :]
    if residual is not None:
        accumulator += load_rows(residual, row, row < row_count, out_channel, OUT).to(tl.float32)
    if RELU:
        accumulator = tl.where(accumulator < 0, 0.0, accumulator)
    store_rows(output, row, row < row_count, out_channel, OUT, accumulator)


@triton.jit
def _compute_chunk_layout(
    counts: tl.tensor, chunk_count: int, OFFSETS: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pairs per chunk, and the number of chunks of each offset, whose last chunk may be partial."""
    k = tl.arange(0, triton.next_power_of_2(OFFSETS))
    count = tl.load(counts + k, mask=k < OFFSETS, other=0)
    steps = tl.cdiv(tl.sum(tl.cdiv(count, PAIRS)), chunk_count - OFFSETS)
    chunk_length = tl.maximum(steps, MIN_CHUNK_STEPS) * PAIRS
    return chunk_length, tl.cdiv(count, chunk_length)


@triton.jit
def _compute_weight_gradient_kernel(
    x: tl.tensor,
    dy: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    counts: tl.tensor,
    partial_sums: tl.tensor,
    slot_count: int,
    OFFSETS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PRECISION: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    chunk = tl.program_id(1)
    chunk_length, offset_chunk_counts = _compute_chunk_layout(counts, tl.num_programs(1), OFFSETS, PAIRS)
    is_earlier_offset = tl.cumsum(offset_chunk_counts, 0) <= chunk
    k = tl.sum(is_earlier_offset.to(tl.int32))
    if k >= OFFSETS:
        return
    chunk_start = (chunk - tl.sum(tl.where(is_earlier_offset, offset_chunk_counts, 0))) * chunk_length
    end = tl.minimum(chunk_start + chunk_length, tl.load(counts + k))
    list_offset = k.to(tl.int64) * slot_count
    out_block_count: tl.constexpr = (OUT + BLOCK_OUT - 1) // BLOCK_OUT
    channel = block // out_block_count * BLOCK_IN + tl.arange(0, BLOCK_IN)
    out_channel = block % out_block_count * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    accumulator = tl.zeros((BLOCK_IN, BLOCK_OUT), tl.float32)
    for start in range(chunk_start, end, PAIRS):
        pair = start + tl.arange(0, PAIRS)
        row_mask = pair < end
        source = tl.load(sources + list_offset + pair, mask=row_mask)
        inputs = _load_rows_transposed(x, source, row_mask, channel, IN, IN)
        gradients = load_rows(dy, tl.load(targets + list_offset + pair, mask=row_mask), row_mask, out_channel, OUT)
        accumulator = tl.dot(inputs, gradients, accumulator, input_precision=PRECISION)
    store_rows(partial_sums, chunk * IN + channel, channel < IN, out_channel, OUT, accumulator)


@triton.jit(do_not_specialize=["chunk_count"])
def _reduce_chunks_kernel(
    partial_sums: tl.tensor,
    counts: tl.tensor,
    output: tl.tensor,
    chunk_count: int,
    OFFSETS: tl.constexpr,
    VALUES: tl.constexpr,
    PAIRS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    value = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    k = tl.program_id(1)
    _, offset_chunk_counts = _compute_chunk_layout(counts, chunk_count, OFFSETS, PAIRS)
    offset_index = tl.arange(0, offset_chunk_counts.shape[0])
    end = tl.sum(tl.where(offset_index <= k, offset_chunk_counts, 0))
    accumulator = tl.zeros((DEPTH, WIDTH), tl.float32)
    for start in range(tl.sum(tl.where(offset_index < k, offset_chunk_counts, 0)), end, DEPTH):
        chunk = start + tl.arange(0, DEPTH)
        accumulator += load_rows(partial_sums, chunk, chunk < end, value, VALUES)
    tl.store(output + k * VALUES + value, tl.sum(accumulator, 0), mask=value < VALUES)


def _get_dot_precision() -> str:
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def convolve_features(
    x: Tensor,
    weight: Tensor,
    sources: Tensor,
    targets: Tensor,
    tiles: Tensor,
    row_count: int,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    transposed: bool,
    mirrored: bool,
    output: Tensor,
    tile_sizes: ConvolutionTiles | None = None,
) -> Any:
    """Fill `output` with the convolution of `x`; see the operator in `lidarpan_ops.conv`. `tile_sizes` overrides
    `gpu_tiles`.

    Returns the compiled kernel, from which a tuner can read the shared memory use.
    """
    precision = _get_dot_precision() if x.dtype == torch.float32 else "ieee"
    offset_stride, in_stride, out_stride = weight.stride()
    if transposed:
        in_stride, out_stride = out_stride, in_stride
    # Without tensor cores, shared memory is not swizzled, and a warp would read a transposed tile from one bank.
    if out_stride != 1 and (in_stride != 1 or (x.dtype == torch.float32 and precision == "ieee")):
        weight = (weight.mT if transposed else weight).clone(memory_format=torch.contiguous_format)
        offset_stride, in_stride, out_stride = weight.stride()
    transposed = out_stride != 1
    channels = x.shape[1], output.shape[1]
    is_large = row_count >= MIN_LARGE_ROWS
    sizes = tile_sizes or gpu_tiles(*channels, x.element_size(), x.device, is_large)[0]
    unroll = min(sizes.unroll, weight.shape[0]) if channels[0] <= sizes.block_in else 1
    tensors = (x, weight, sources, targets, tiles, bias, residual, output)
    options = (offset_stride, out_stride if transposed else in_stride, relu, transposed, mirrored, precision)
    register_gather = (sizes.rows, sizes.warps, sizes.stages) == (64, 4, 1) and channels[0] == sizes.block_in <= 32
    blocks = (sizes.rows // GPU_MASK_ROWS, sizes.rows, sizes.block_in, sizes.block_out, unroll, register_gather)
    grid = (targets.shape[0] // sizes.rows * -(-channels[1] // sizes.block_out),)
    return _convolve_features_kernel[grid](
        *tensors,
        row_count,
        weight.shape[0],
        *channels,
        *options,
        *blocks,
        num_warps=sizes.warps,
        num_stages=sizes.stages,
    )


def compute_weight_gradient(
    x: Tensor,
    dy: Tensor,
    sources: Tensor,
    targets: Tensor,
    counts: Tensor,
    output: Tensor,
    tile_sizes: GradientTiles | None = None,
) -> Any:
    """Fill (offsets, in, out) `output` from the input `x`, the output gradient `dy` and the pair lists (`sources`,
    `targets`, `counts`).

    `tile_sizes` overrides `gpu_tiles`. Returns the compiled kernel.
    """
    offset_count, in_channels, out_channels = output.shape
    slot_count = sources.shape[1]
    is_large = dy.shape[0] >= MIN_LARGE_ROWS
    block_in, block_out, pairs, programs, warps, stages = (
        tile_sizes or gpu_tiles(in_channels, out_channels, x.element_size(), x.device, is_large)[1]
    )
    block_count = -(-in_channels // block_in) * -(-out_channels // block_out)
    value_count = in_channels * out_channels
    max_chunk_count = offset_count * slot_count // (MIN_CHUNK_STEPS.value * pairs)
    chunk_count = offset_count + max(min(programs // block_count - offset_count, max_chunk_count), offset_count)
    # Each chunk has separate sums, reduced in a fixed order: atomics would be nondeterministic.
    partial_sums = output.new_empty(chunk_count, value_count)
    constants = (*output.shape, _get_dot_precision(), pairs, block_in, block_out)
    kernel = _compute_weight_gradient_kernel[(block_count, chunk_count)](
        x, dy, sources, targets, counts, partial_sums, slot_count, *constants, num_warps=warps, num_stages=stages
    )
    _reduce_chunks_kernel[(-(-value_count // 256), offset_count)](
        partial_sums, counts, output, chunk_count, offset_count, value_count, pairs, 16, 256
    )
    return kernel
