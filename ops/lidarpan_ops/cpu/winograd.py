"""Winograd's F(4 × 4, 3 × 3) convolution and its weight gradient, on channels-last maps of at least 16 channels.

Tiles are numbered in (batch, row, column) order. A worker transforms a chunk of tiles into 36 planes, multiplies each
plane by its weight matrix, and transforms the products back, all within its cache. The transforms interpolate at 0, ±1,
±2 and infinity, and apply to the columns of a tile and then to its rows.
"""

import math
from typing import Any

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
    fill_zeros,
    pack_weight,
    reduce_partial_sums,
)
from lidarpan_ops.cpu.simd import LONG_BLOCK_ROWS, SHORT_BLOCK_ROWS
from lidarpan_ops.cpu.vector import LANES, load_register, mask_nonpositive, scale_vector, store_vector
from lidarpan_ops.jit import inline_jit, jit

OUTPUT_SIZE = 4
TILE_SIZE = 6
PLANE_COUNT = TILE_SIZE * TILE_SIZE
MIN_CHUNK_TILES = 24
"""Tiles that a worker transforms at once in a narrow layer: few, so that their planes stay in the L2 cache."""
MAX_CHUNK_TILES = 120
"""The same in a wide layer, whose weights exceed that cache and are read again for each chunk."""


@inline_jit
def _load_line(array: np.ndarray, offset: int, stride: int) -> Any:
    return (
        load_register(array, offset),
        load_register(array, offset + stride),
        load_register(array, offset + 2 * stride),
        load_register(array, offset + 3 * stride),
        load_register(array, offset + 4 * stride),
        load_register(array, offset + 5 * stride),
    )


@inline_jit
def _store_line(array: np.ndarray, offset: int, stride: int, line: Any) -> None:
    for index in range(len(line)):
        store_vector(array, offset + index * stride, line[index])


@inline_jit
def _transform_input_line(line: Any) -> Any:
    inner_even = line[4] - scale_vector(line[2], 4)
    inner_odd = line[3] - scale_vector(line[1], 4)
    outer_even = line[4] - line[2]
    outer_odd = line[3] - line[1]
    return (
        scale_vector(line[0] - line[2], 4) + outer_even,
        inner_even + inner_odd,
        inner_even - inner_odd,
        outer_even + scale_vector(outer_odd, 2),
        outer_even - scale_vector(outer_odd, 2),
        (line[5] - line[3]) - scale_vector(outer_odd, 4),
    )


@inline_jit
def _transform_output_line(line: Any) -> Any:
    inner_even = line[1] + line[2]
    inner_odd = line[1] - line[2]
    outer_even = line[3] + line[4]
    outer_odd = line[3] - line[4]
    return (
        line[0] + inner_even + outer_even,
        inner_odd + scale_vector(outer_odd, 2),
        inner_even + scale_vector(outer_even, 4),
        inner_odd + scale_vector(outer_odd, 8) + line[5],
    )


@inline_jit
def _transform_gradient_line(line: Any) -> Any:
    """The transpose of `_transform_output_line`, applied to the four interior values of `line`."""
    inner_even = line[1] + line[3]
    inner_odd = line[2] + line[4]
    outer_even = line[1] + scale_vector(line[3], 4)
    outer_odd = line[2] + scale_vector(line[4], 4)
    return (
        line[1],
        inner_even + inner_odd,
        inner_even - inner_odd,
        outer_even + scale_vector(outer_odd, 2),
        outer_even - scale_vector(outer_odd, 2),
        line[4],
    )


@inline_jit
def _locate_tile(feature_map: np.ndarray, tile: int) -> tuple[int, int, int]:
    row_count = (feature_map.shape[1] + OUTPUT_SIZE - 1) // OUTPUT_SIZE
    column_count = (feature_map.shape[2] + OUTPUT_SIZE - 1) // OUTPUT_SIZE
    row = tile // column_count
    return row // row_count, row % row_count * OUTPUT_SIZE, tile % column_count * OUTPUT_SIZE


@inline_jit
def _copy_padded_tile(x: np.ndarray, batch_index: int, top: int, left: int, channel: int, scratch: np.ndarray) -> None:
    _, height, width, channels = x.shape
    fill_zeros(scratch)
    for row in range(max(top, 0), min(top + TILE_SIZE, height)):
        for column in range(max(left, 0), min(left + TILE_SIZE, width)):
            value = load_register(x, ((batch_index * height + row) * width + column) * channels + channel)
            store_vector(scratch, ((row - top) * TILE_SIZE + column - left) * LANES, value)


@inline_jit
def _transform_columns(
    source: np.ndarray, offset: int, row_stride: int, column_stride: int, is_gradient: bool, scratch: np.ndarray
) -> None:
    for column in range(TILE_SIZE):
        line = _load_line(source, offset + column * column_stride, row_stride)
        line = _transform_gradient_line(line) if is_gradient else _transform_input_line(line)
        _store_line(scratch, column * LANES, TILE_SIZE * LANES, line)


@inline_jit
def _transform_to_planes(
    x: np.ndarray, is_gradient: bool, first_tile: int, tile_count: int, scratch: np.ndarray, planes: np.ndarray
) -> None:
    """Fill the first `tile_count` rows of each of the 36 stacked `planes` with tiles of `x`, from `first_tile` on.

    A tile is a 4 × 4 block and the cells around it, which are zero outside the map and unused if `is_gradient`.
    """
    _, height, width, channels = x.shape
    plane_stride = planes.size // PLANE_COUNT
    for index in range(tile_count):
        batch_index, top, left = _locate_tile(x, first_tile + index)
        top -= 1
        left -= 1
        is_interior = 0 <= top <= height - TILE_SIZE and 0 <= left <= width - TILE_SIZE
        for start in range(0, channels, LANES):
            channel = min(start, channels - LANES)  # the last vector overlaps the previous one
            if is_interior:
                offset = ((batch_index * height + top) * width + left) * channels + channel
                _transform_columns(x, offset, width * channels, channels, is_gradient, scratch)
            else:
                _copy_padded_tile(x, batch_index, top, left, channel, scratch)
                _transform_columns(scratch, 0, TILE_SIZE * LANES, LANES, is_gradient, scratch)
            for row in range(TILE_SIZE):
                line = _load_line(scratch, row * TILE_SIZE * LANES, LANES)
                line = _transform_gradient_line(line) if is_gradient else _transform_input_line(line)
                offset = row * TILE_SIZE * plane_stride + index * planes.shape[1] + channel
                _store_line(planes, offset, plane_stride, line)


@inline_jit
def _transform_from_planes(
    planes: np.ndarray,
    bias: np.ndarray,
    relu: bool,
    first_tile: int,
    tile_count: int,
    scratch: np.ndarray,
    output: np.ndarray,
) -> None:
    """Fill `tile_count` blocks of `output`, from `first_tile` on, from 36 flat `planes`, with `bias` and `relu`."""
    _, height, width, channels = output.shape
    plane_stride = len(planes) // PLANE_COUNT
    row_stride = (channels + LANES - 1) & -LANES
    for index in range(tile_count):
        batch_index, top, left = _locate_tile(output, first_tile + index)
        for start in range(0, channels, LANES):
            channel = min(start, channels - LANES)
            for column in range(TILE_SIZE):
                offset = column * plane_stride + index * row_stride + channel
                line = _transform_output_line(_load_line(planes, offset, TILE_SIZE * plane_stride))
                _store_line(scratch, column * LANES, TILE_SIZE * LANES, line)
            for row in range(min(OUTPUT_SIZE, height - top)):
                line = _transform_output_line(_load_line(scratch, row * TILE_SIZE * LANES, LANES))
                offset = ((batch_index * height + top + row) * width + left) * channels + channel
                for column in range(OUTPUT_SIZE):
                    if left + column < width:
                        value = line[column] + load_register(bias, channel)
                        value = mask_nonpositive(value, value) if relu else value
                        store_vector(output, offset + column * channels, value)


@jit(parallel=True)
def _convolve_chunks(
    x: np.ndarray,
    packed_weight: np.ndarray,
    groups: np.ndarray,
    bias: np.ndarray,
    relu: bool,
    tile_count: int,
    chunk_size: int,
    row_indices: np.ndarray,
    scratches: np.ndarray,
    input_planes: np.ndarray,
    output_planes: np.ndarray,
    output: np.ndarray,
) -> None:
    plane_rows = len(row_indices) // PLANE_COUNT
    for worker in prange(len(scratches)):
        scratch = scratches[worker]
        planes = input_planes[worker]
        sums = output_planes[worker]
        row_stride = groups[-1, 1]
        for first_tile in range(np.int64(worker) * chunk_size, tile_count, len(scratches) * chunk_size):
            row_count = min(chunk_size, tile_count - first_tile)
            _transform_to_planes(x, False, first_tile, row_count, scratch, planes)
            for plane in range(PLANE_COUNT):
                start = plane * plane_rows
                end = start + row_count
                fill_zeros(sums[start * row_stride : end * row_stride])
                for index in range(len(groups)):
                    group = groups[index]
                    accumulate_products(
                        planes,
                        packed_weight[plane],
                        row_indices,
                        row_indices,
                        start,
                        end,
                        group,
                        sums[group[0] :],
                        row_stride,
                    )
            _transform_from_planes(sums, bias, relu, first_tile, row_count, scratch, output)


@jit(parallel=True)
def _accumulate_plane_gradients(
    x: np.ndarray,
    dy: np.ndarray,
    groups: np.ndarray,
    tile_count: int,
    chunk_size: int,
    row_indices: np.ndarray,
    scratches: np.ndarray,
    input_planes: np.ndarray,
    gradient_planes: np.ndarray,
    partial_sums: np.ndarray,
) -> None:
    plane_rows = len(row_indices) // PLANE_COUNT
    for worker in prange(len(scratches)):
        scratch = scratches[worker]
        x_planes = input_planes[worker]
        dy_planes = gradient_planes[worker]
        fill_zeros(x_planes)  # uninitialized padding could be denormal, which is slow
        fill_zeros(dy_planes)
        fill_zeros(partial_sums[worker])
        for first_tile in range(np.int64(worker) * chunk_size, tile_count, len(scratches) * chunk_size):
            row_count = min(chunk_size, tile_count - first_tile)
            _transform_to_planes(x, False, first_tile, row_count, scratch, x_planes)
            _transform_to_planes(dy, True, first_tile, row_count, scratch, dy_planes)
            for plane in range(PLANE_COUNT):
                rows = row_indices[plane * plane_rows : plane * plane_rows + row_count]
                accumulate_outer_products(x_planes, dy_planes, rows, rows, groups, partial_sums[worker, plane])


def _compute_chunk_layout(x: np.ndarray, preferred_size: int) -> tuple[int, int, np.ndarray, np.ndarray]:
    """Split the tiles of `x` into equal chunks of about `preferred_size`, the same number for each worker.

    Returns the tile count, the chunk size, the indices of the rows of 36 planes, and scratch memory for each worker.
    """
    tile_count = x.shape[0] * -(-x.shape[1] // OUTPUT_SIZE) * -(-x.shape[2] // OUTPUT_SIZE)
    max_size = min(max(preferred_size, MIN_CHUNK_TILES), MAX_CHUNK_TILES)
    thread_count = numba.get_num_threads()
    chunk_count = max(-(-tile_count // (max_size * thread_count)), 1) * thread_count
    block_multiple = math.lcm(LONG_BLOCK_ROWS, SHORT_BLOCK_ROWS)
    chunk_size = max(-(-tile_count // (chunk_count * block_multiple)), 1) * block_multiple
    worker_count = min(thread_count, max(-(-tile_count // chunk_size), 1))
    row_indices = np.arange(PLANE_COUNT * (chunk_size + 1), dtype=np.int32)  # odd planes use different cache sets
    return tile_count, chunk_size, row_indices, allocate_aligned(worker_count, PLANE_COUNT * LANES)


def convolve_planes(x: np.ndarray, weight_planes: np.ndarray, bias: np.ndarray, relu: bool, output: np.ndarray) -> None:
    """Fill (B, H, W, out) `output` with the convolution of (B, H, W, in) `x`, plus (out,) `bias`, with ReLU if `relu`.

    `weight_planes` is the transformed (36, in, out) weight.
    """
    groups = compute_column_groups(output.shape[3])
    layout = _compute_chunk_layout(x, min(weight_planes.shape[1:]) // 2)
    row_indices, scratches = layout[2:]
    input_planes = allocate_aligned(len(scratches), len(row_indices), x.shape[3])
    output_planes = allocate_aligned(len(scratches), len(row_indices) * int(groups[-1, 1]))
    packed_weight = pack_weight(weight_planes, groups)
    _convolve_chunks(x, packed_weight, groups, bias, relu, *layout, input_planes, output_planes, output)


def compute_plane_gradients(x: np.ndarray, dy: np.ndarray, output: np.ndarray) -> None:
    """Fill (36, in, out) `output`, the transformed weight gradient, from (B, H, W, in) `x` and the (B, H, W, out)
    output gradient `dy`.
    """
    _, in_channels, out_channels = output.shape
    groups = compute_column_groups(out_channels)
    layout = _compute_chunk_layout(x, min(in_channels, out_channels))
    row_indices, scratches = layout[2:]
    input_planes = allocate_rows(len(scratches), len(row_indices), in_channels)
    gradient_planes = allocate_rows(len(scratches), len(row_indices), out_channels)
    partial_sums = allocate_partial_sums(len(scratches), PLANE_COUNT, in_channels, groups)
    _accumulate_plane_gradients(x, dy, groups, *layout, input_planes, gradient_planes, partial_sums)
    reduce_partial_sums(partial_sums, groups, output)
