"""Sparse convolution and its weight gradient."""

import numba
import numpy as np
from numba import prange

from lidarpan_ops.cpu.matrix import (
    accumulate_outer_products,
    accumulate_products,
    allocate_aligned,
    allocate_partial_sums,
    allocate_rows,
    compute_column_groups,
    copy_values,
    fill_zeros,
    pack_weight,
    reduce_partial_sums,
)
from lidarpan_ops.cpu.scalar import add_atomically
from lidarpan_ops.cpu.vector import (
    CACHE_LINE_FLOATS,
    LANES,
    load_register,
    mask_nonpositive,
    prefetch_vector,
    store_vector,
)
from lidarpan_ops.cpu.zero_skipping import (
    accumulate_nonzero_products,
    compute_nonzero_masks,
    compute_wide_panels,
    is_skipping_faster,
)
from lidarpan_ops.jit import inline_jit, jit
from lidarpan_ops.tiles import CPU_TILE_ROWS

MAX_GROUP_WEIGHTS = 1 << 16
"""Weights of one kernel offset and column group: 256 KB, which stay in the L2 cache."""
MIN_TASKS_PER_THREAD = 4
"""A layer with few tiles is split into more column groups, to balance the load."""
CHUNK_PAIRS = 128
"""Pairs that the weight gradient multiplies at a time, so that a panel of them stays in the L1 cache."""
MIN_GATHER_CHANNELS = 64
"""The weight gradient reads narrower input rows in place. Wider ones would share few cache sets, so it gathers them."""
PREFETCH_PAIRS = 8

_NO_MASKS = np.empty((0, 0), np.int64)
_NO_BIAS = np.empty(0, np.float32)
_NO_RESIDUAL = np.empty((0, 0), np.float32)


@inline_jit
def _apply_epilogue(
    sums: np.ndarray,
    bias: np.ndarray,
    residual: np.ndarray,
    relu: bool,
    first_row: int,
    first_column: int,
    column_count: int,
    output: np.ndarray,
) -> None:
    """Write a tile of flat `sums`, plus `bias` and `residual` unless empty, to `output[first_row:, first_column:]`."""
    end_column = min(first_column + column_count, output.shape[1])
    vector_end = end_column & -LANES
    for row in range(first_row, min(first_row + CPU_TILE_ROWS, len(output))):
        sum_offset = (row - first_row) * column_count - first_column
        for column in range(first_column, vector_end, LANES):
            vector = load_register(sums, sum_offset + column)
            if len(bias):
                vector = vector + load_register(bias, column)
            if len(residual):
                vector = vector + load_register(residual, row * output.shape[1] + column)
            store_vector(output, row * output.shape[1] + column, mask_nonpositive(vector, vector) if relu else vector)
        for column in range(vector_end, end_column):
            value = sums[sum_offset + column]
            if len(bias):
                value += bias[column]
            if len(residual):
                value += residual[row, column]
            output[row, column] = np.float32(0) if relu and value < 0 else value


@jit(parallel=True)
def _convolve_tiles(
    x: np.ndarray,
    masks: np.ndarray,
    packed_weight: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    tiles: np.ndarray,
    groups: np.ndarray,
    bias: np.ndarray,
    residual: np.ndarray,
    relu: bool,
    task_counter: np.ndarray,
    scratch: np.ndarray,
    output: np.ndarray,
) -> None:
    """Each worker takes the next task, one tile and column group, from `task_counter`: density varies across a scan.

    Unless `masks` is empty, the zeros of `x` are skipped.
    """
    task_count = len(tiles) * len(groups)
    for worker in prange(len(scratch)):
        sums = scratch[worker]
        for _ in range(task_count):
            task = add_atomically(task_counter, 0, 1)
            if task >= task_count:
                break
            tile = task % len(tiles)
            group = groups[task // len(tiles)]
            column_count = group[1] - group[0]
            tile_sources = sources[tile]
            tile_targets = targets[tile]
            fill_zeros(sums[: CPU_TILE_ROWS * column_count])
            for k in range(len(packed_weight)):
                start = tiles[tile, k]
                end = tiles[tile, k + 1]
                if len(masks):
                    panel = packed_weight[k, group[0] * x.shape[1] :]
                    next_panel = packed_weight[(k + 1) % len(packed_weight), group[0] * x.shape[1] :]
                    accumulate_nonzero_products(
                        x, masks, panel, next_panel, sums, tile_sources, tile_targets, start, end, group[2]
                    )
                else:
                    accumulate_products(
                        x, packed_weight[k], tile_sources, tile_targets, start, end, group, sums, column_count
                    )
            _apply_epilogue(sums, bias, residual, relu, tile * CPU_TILE_ROWS, group[0], column_count, output)


def convolve_features(
    x: np.ndarray,
    weight: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    tiles: np.ndarray,
    row_count: int,
    bias: np.ndarray | None,
    residual: np.ndarray | None,
    relu: bool,
    transposed: bool,
    mirrored: bool,
    output: np.ndarray,
) -> None:
    """Fill `output` with the convolution of `x`. The inputs are those of the operator in `lidarpan_ops.conv`."""
    weight = (weight.swapaxes(1, 2) if transposed else weight)[:: -1 if mirrored else 1]
    _, in_channels, out_channels = weight.shape
    thread_count = numba.get_num_threads()
    min_group_count = max(
        -(-in_channels * out_channels // MAX_GROUP_WEIGHTS),
        MIN_TASKS_PER_THREAD * thread_count // max(len(tiles), 1),
    )
    skips_zeros = is_skipping_faster(x, out_channels, thread_count / max(len(tiles), 1))
    masks = compute_nonzero_masks(x) if skips_zeros else _NO_MASKS
    groups = compute_wide_panels(out_channels) if skips_zeros else compute_column_groups(out_channels, min_group_count)
    packed_weight = pack_weight(weight, groups)
    epilogue = _NO_BIAS if bias is None else bias, _NO_RESIDUAL if residual is None else residual, relu
    scratch = allocate_aligned(thread_count, CPU_TILE_ROWS * int(groups[-1, 1]))
    task_counter = np.zeros(1, np.int64)
    _convolve_tiles(x, masks, packed_weight, sources, targets, tiles, groups, *epilogue, task_counter, scratch, output)


@inline_jit
def _gather_rows(x: np.ndarray, indices: np.ndarray, output: np.ndarray) -> None:
    for row in range(len(indices)):
        prefetch_offset = indices[min(row + PREFETCH_PAIRS, len(indices) - 1)] * x.shape[1]
        for column in range(0, x.shape[1], CACHE_LINE_FLOATS):
            prefetch_vector(x, prefetch_offset + column)
        copy_values(x[indices[row]], 0, output[row], 0, x.shape[1])


@inline_jit
def _copy_rows(matrix: np.ndarray, output: np.ndarray) -> None:
    for row in range(min(len(matrix), len(output))):
        copy_values(matrix[row], 0, output[row], 0, matrix.shape[1])


@jit(parallel=True)
def _accumulate_weight_gradient(
    x: np.ndarray,
    dy: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    tiles: np.ndarray,
    groups: np.ndarray,
    chunk_indices: np.ndarray,
    x_chunks: np.ndarray,
    dy_tiles: np.ndarray,
    partial_sums: np.ndarray,
) -> None:
    """Tiles go to workers round-robin: density varies across a scan, and a fixed assignment is deterministic.

    A worker copies each tile of `dy` to `dy_tiles`. Unless `x_chunks` is empty, it gathers the rows of `x` there.
    """
    for worker in prange(len(partial_sums)):
        x_chunk = x_chunks[worker]
        dy_tile = dy_tiles[worker]
        fill_zeros(x_chunk)  # uninitialized padding could be denormal, which is slow
        fill_zeros(dy_tile)
        fill_zeros(partial_sums[worker])
        for tile in range(np.int64(worker), len(tiles), len(partial_sums)):
            _copy_rows(dy[tile * CPU_TILE_ROWS :], dy_tile)
            for k in range(partial_sums.shape[1]):
                end = np.int64(tiles[tile, k])
                for remaining_chunks in range(-((end - tiles[tile, k + 1]) // CHUNK_PAIRS), 0, -1):
                    start = end
                    end = start + (tiles[tile, k + 1] - start) // remaining_chunks
                    rows = x
                    row_indices = sources[tile, start:end]
                    if len(x_chunk):
                        _gather_rows(x, row_indices, x_chunk)
                        rows = x_chunk
                        row_indices = chunk_indices
                    accumulate_outer_products(
                        rows, dy_tile, row_indices, targets[tile, start:end], groups, partial_sums[worker, k]
                    )


def compute_weight_gradient(
    x: np.ndarray, dy: np.ndarray, sources: np.ndarray, targets: np.ndarray, tiles: np.ndarray, output: np.ndarray
) -> None:
    """Fill (offsets, in, out) `output` from the input `x`, the output gradient `dy` and the kernel map (`sources`,
    `targets`, `tiles`).
    """
    offset_count, in_channels, out_channels = output.shape
    groups = compute_column_groups(out_channels)
    worker_count = max(min(numba.get_num_threads(), len(tiles)), 1)
    partial_sums = allocate_partial_sums(worker_count, offset_count, in_channels, groups)
    is_padded = partial_sums.shape[2] > in_channels * groups[-1, 1]
    needs_gather = is_padded or in_channels >= MIN_GATHER_CHANNELS
    x_chunks = allocate_rows(worker_count, CHUNK_PAIRS if needs_gather else 0, in_channels)
    dy_tiles = allocate_rows(worker_count, CPU_TILE_ROWS, out_channels)
    chunk_indices = np.arange(CHUNK_PAIRS, dtype=np.int32)
    _accumulate_weight_gradient(x, dy, sources, targets, tiles, groups, chunk_indices, x_chunks, dy_tiles, partial_sums)
    reduce_partial_sums(partial_sums, groups, output)
