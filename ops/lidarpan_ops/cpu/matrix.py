"""Matrix products over indexed rows, which the sparse and the Winograd convolution share.

Output channels are padded to whole SIMD registers and split into panels, which `lidarpan_ops.cpu.simd` multiplies. A
column group is a run of panels of one width, given as (first column, end column, vectors per panel). A packed matrix
stores its panels one after another, so the panel at `column` starts at `column` times the row count.
"""

from functools import cache
from math import prod

import numpy as np
from numba import prange

from lidarpan_ops.cpu.simd import (
    LONG_BLOCK_ROWS,
    MAX_LONG_BLOCK_VECTORS,
    SHORT_BLOCK_ROWS,
    accumulate_outputs,
    accumulate_weight_gradients,
)
from lidarpan_ops.cpu.vector import CACHE_LINE_FLOATS, LANES, load_register, store_vector
from lidarpan_ops.jit import inline_jit, jit


@cache
def compute_column_groups(channels: int, min_group_count: int = 1) -> np.ndarray:
    """Return (groups, 3) column groups that cover `channels`; at least `min_group_count` if there are enough panels."""
    total_vectors = -(-channels // LANES)
    # A panel of one vector is limited by loads, so with 16 registers an odd vector joins a panel of two.
    panel_count = max(min(-(-total_vectors // MAX_LONG_BLOCK_VECTORS), total_vectors // 2), 1)
    panel_vectors = np.array([len(panel) for panel in np.array_split(range(total_vectors), panel_count)])
    groups = []
    column = 0
    for panels in np.array_split(panel_vectors, min(min_group_count, panel_count)):
        for vector_count in np.unique(panels):
            end_column = column + panels[panels == vector_count].sum() * LANES
            groups.append((column, end_column, vector_count))
            column = end_column
    return np.array(groups, np.int64)


def allocate_aligned(*shape: int) -> np.ndarray:
    """Allocate uninitialized float32 of `shape`, aligned to a cache line, so that no vector load spans two lines."""
    size = prod(shape)
    buffer = np.empty(size + 16, np.float32)
    return buffer[-buffer.ctypes.data % 64 // 4 :][:size].reshape(shape)


def allocate_rows(worker_count: int, row_count: int, channels: int) -> np.ndarray:
    """Allocate (`worker_count`, `row_count`, at least `channels`) floats, at a row stride that uses all cache sets."""
    line_count = -(-channels // CACHE_LINE_FLOATS) | 1
    return allocate_aligned(worker_count, row_count, line_count * CACHE_LINE_FLOATS)


def allocate_partial_sums(worker_count: int, matrix_count: int, row_count: int, groups: np.ndarray) -> np.ndarray:
    """Allocate (`worker_count`, `matrix_count`) packed matrices of `groups`, with `row_count` padded to blocks."""
    padded_row_count = -(-row_count // SHORT_BLOCK_ROWS) * SHORT_BLOCK_ROWS
    return allocate_aligned(worker_count, matrix_count, padded_row_count * int(groups[-1, 1]))


@inline_jit
def copy_values(source: np.ndarray, source_offset: int, target: np.ndarray, target_offset: int, count: int) -> None:
    """Copy `count` floats between flat offsets of the 1D arrays `source` and `target`."""
    vector_end = count & -LANES
    for index in range(0, vector_end, LANES):
        store_vector(target, target_offset + index, load_register(source, source_offset + index))
    for index in range(vector_end, count):
        target[target_offset + index] = source[source_offset + index]


@inline_jit
def fill_zeros(array: np.ndarray) -> None:
    """Zero the contiguous `array`."""
    values = array.flat
    for index in range(array.size):
        values[index] = 0


@inline_jit
def _pack_panel(matrix: np.ndarray, column: int, width: int, packed: np.ndarray) -> None:
    valid_width = min(width, matrix.shape[1] - column)
    for row in range(len(matrix)):
        offset = column * len(matrix) + row * width
        for index in range(valid_width):
            packed[np.uint64(offset + index)] = matrix[row, np.uint64(column + index)]
        for index in range(valid_width, width):
            packed[offset + index] = 0


@jit(parallel=True)
def _pack_matrices(weight: np.ndarray, groups: np.ndarray, packed_weight: np.ndarray) -> None:
    for k in prange(len(weight)):
        for group in range(len(groups)):
            width = groups[group, 2] * LANES
            for column in range(groups[group, 0], groups[group, 1], width):
                _pack_panel(weight[k], column, width, packed_weight[k])


def pack_weight(weight: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the packed matrices of `weight`, (matrices, in, out) with any strides, for the column `groups`."""
    packed_weight = allocate_aligned(len(weight), weight.shape[1] * int(groups[-1, 1]))
    _pack_matrices(weight, groups, packed_weight)
    return packed_weight


@inline_jit
def _split_into_blocks(start: int, end: int, vector_count: int) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """Cover rows [`start`, `end`) with long blocks, then short ones. Returns (start, end, block rows) of each."""
    long_count = (end - start) // LONG_BLOCK_ROWS if vector_count <= MAX_LONG_BLOCK_VECTORS else 0
    unused_rows = (start + long_count * LONG_BLOCK_ROWS - end) % SHORT_BLOCK_ROWS
    if long_count and unused_rows >= LONG_BLOCK_ROWS - SHORT_BLOCK_ROWS:
        long_count -= 1
    split = start + long_count * LONG_BLOCK_ROWS
    return (np.int64(start), split, LONG_BLOCK_ROWS), (split, np.int64(end), SHORT_BLOCK_ROWS)  # type: ignore[return-value]


@jit(inline="always")
def accumulate_products(
    x: np.ndarray,
    packed_weight: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    first_pair: int,
    end_pair: int,
    group: np.ndarray,
    sums: np.ndarray,
    row_stride: int,
) -> None:
    """For pairs in [`first_pair`, `end_pair`), add `x[sources[pair]]` times the column `group` of `packed_weight` to
    the flat `sums` at `targets[pair] * row_stride`.
    """
    weight = packed_weight[group[0] * x.shape[1] :]
    column_count = group[1] - group[0]
    for start, end, block_rows in _split_into_blocks(first_pair, end_pair, group[2]):
        accumulate_outputs(
            x, weight, sums, sources, targets, row_stride, column_count, start, end, block_rows, group[2]
        )


@jit(inline="always")
def accumulate_outer_products(
    x: np.ndarray, dy: np.ndarray, sources: np.ndarray, targets: np.ndarray, groups: np.ndarray, sums: np.ndarray
) -> None:
    """Add `x[sources].T @ dy[targets]` to the packed matrix `sums` of `groups`. Both must cover its padding."""
    row_count = len(sums) // groups[-1, 1]
    for group in range(len(groups)):
        vector_count = groups[group, 2]
        for column in range(groups[group, 0], groups[group, 1], vector_count * LANES):
            panel = sums[column * row_count :]
            for start, end, block_rows in _split_into_blocks(0, row_count, vector_count):
                accumulate_weight_gradients(
                    x, dy, panel, sources, targets, column, start, end, block_rows, vector_count
                )


@inline_jit
def _unpack_matrix(packed: np.ndarray, groups: np.ndarray, matrix: np.ndarray) -> None:
    packed_row_count = len(packed) // groups[-1, 1]
    for group in range(len(groups)):
        width = groups[group, 2] * LANES
        for column in range(groups[group, 0], groups[group, 1], width):
            for row in range(len(matrix)):
                offset = column * packed_row_count + row * width
                copy_values(packed, offset, matrix[row], column, min(width, matrix.shape[1] - column))


@jit(parallel=True)
def reduce_partial_sums(partial_sums: np.ndarray, groups: np.ndarray, output: np.ndarray) -> None:
    """Fill (matrices, in, out) `output` with the sum over the workers of `partial_sums`, packed for `groups`."""
    for k in prange(len(output)):
        sums = partial_sums[0, k]
        for worker in range(1, len(partial_sums)):
            worker_sums = partial_sums[worker, k]
            for offset in range(0, len(sums), LANES):
                store_vector(sums, offset, load_register(sums, offset) + load_register(worker_sums, offset))
        _unpack_matrix(sums, groups, output[k])
