"""Fused BatchNorm, residual and ReLU, and its gradients, for channel counts that are multiples of the SIMD width.

Arrays are flat and are traversed in lines of one or more rows, with per-channel values tiled to the line width. Each
chunk of lines has separate sums, so results do not depend on thread scheduling.
"""

from typing import Any

import numpy as np
from numba import prange

from lidarpan_ops.cpu.matrix import allocate_aligned
from lidarpan_ops.cpu.vector import VECTOR_WIDTH, load_vector, mask_nonpositive, prefetch_vector, store_vector
from lidarpan_ops.jit import inline_jit, jit

MIN_LINE_WIDTH = 128
"""Minimum number of values in a line. In a shorter line, each addition would stall on the previous one."""
CHUNK_LINES = 256
PREFETCH_DISTANCE = 512
"""Software prefetch distance in values. Hardware prefetching is insufficient in these short loops."""
PIVOT_SAMPLE_ROWS = 128
"""Squares are summed about the mean of this many evenly spaced rows, to avoid catastrophic cancellation."""

_EMPTY = np.empty(0, np.float32)


@inline_jit
def _get_line_offsets(x: np.ndarray, chunk: int, table: np.ndarray) -> range:
    start = np.int64(chunk) * CHUNK_LINES * table.shape[1]
    width = table.shape[1]
    return range(start, min(start + CHUNK_LINES * width, len(x)), width)


@inline_jit
def _get_column_offsets(x: np.ndarray, line: int, table: np.ndarray) -> range:
    return range(0, min(table.shape[1], len(x) - line), VECTOR_WIDTH)


@inline_jit
def _load_with_prefetch(array: np.ndarray, offset: int) -> Any:
    prefetch_vector(array, offset + PREFETCH_DISTANCE)
    return load_vector(array, offset)


@inline_jit
def _load_table_entry(table: np.ndarray, row: int, column: int) -> Any:
    return load_vector(table, row * table.shape[1] + column)


@inline_jit
def _accumulate_sums(partial_sums: np.ndarray, chunk: int, column: int, value: Any, centered: Any) -> None:
    sum_offset = 2 * np.int64(chunk) * partial_sums.shape[2] + column
    moment_offset = sum_offset + partial_sums.shape[2]
    store_vector(partial_sums, sum_offset, load_vector(partial_sums, sum_offset) + value)
    store_vector(partial_sums, moment_offset, load_vector(partial_sums, moment_offset) + value * centered)


@inline_jit
def _apply_affine(centered: Any, statistics: np.ndarray, column: int) -> Any:
    return centered * _load_table_entry(statistics, 2, column) + _load_table_entry(statistics, 3, column)


@jit(parallel=True)
def _accumulate_moments(x: np.ndarray, pivot: np.ndarray, partial_sums: np.ndarray) -> None:
    for chunk in prange(len(partial_sums)):
        for line in _get_line_offsets(x, chunk, pivot):
            for column in _get_column_offsets(x, line, pivot):
                centered = _load_with_prefetch(x, line + column) - load_vector(pivot, column)
                _accumulate_sums(partial_sums, chunk, column, centered, centered)


@jit(parallel=True)
def _normalize_features(
    x: np.ndarray, residual: np.ndarray, statistics: np.ndarray, relu: bool, chunk_count: int, y: np.ndarray
) -> None:
    for chunk in prange(chunk_count):
        for line in _get_line_offsets(x, chunk, statistics):
            for column in _get_column_offsets(x, line, statistics):
                value = _apply_affine(
                    _load_with_prefetch(x, line + column) - load_vector(statistics, column), statistics, column
                )
                if len(residual):
                    value = value + _load_with_prefetch(residual, line + column)
                store_vector(y, line + column, mask_nonpositive(value, value) if relu else value)


def _tile_to_line_width(values: np.ndarray) -> np.ndarray:
    """Tile (n, C) `values` to the width of a line."""
    table = allocate_aligned(len(values), -(-MIN_LINE_WIDTH // values.shape[1]), values.shape[1])
    table[:] = values[:, None]
    return table.reshape(len(values), -1)


def _allocate_partial_sums(x: np.ndarray, width: int) -> np.ndarray:
    partial_sums = allocate_aligned(-(-x.size // (CHUNK_LINES * width)), 2, width)
    partial_sums.fill(0)
    return partial_sums


def _reduce_partial_sums(partial_sums: np.ndarray, channels: int) -> np.ndarray:
    return partial_sums.sum(0, dtype=np.float64).reshape(2, -1, channels).sum(1)


def apply_batch_norm(
    x: np.ndarray,
    residual: np.ndarray | None,
    weight: np.ndarray,
    bias: np.ndarray,
    running_mean: np.ndarray,
    running_variance: np.ndarray,
    num_batches_tracked: np.ndarray,
    momentum: float,
    eps: float,
    relu: bool,
    valid_count: None,
    output: np.ndarray,
    statistics: np.ndarray,
) -> None:
    """Fill `output` and `statistics`, and update the running statistics. See the operator in `lidarpan_ops.norm`."""
    x = x.reshape(-1, x.shape[-1])
    row_count, channels = x.shape
    with np.errstate(all="ignore"):  # non-finite values propagate, so that the caller can detect them
        pivot = _tile_to_line_width(x[:: -(-row_count // PIVOT_SAMPLE_ROWS)].mean(0, keepdims=True))
        partial_sums = _allocate_partial_sums(x, pivot.size)
        _accumulate_moments(x.ravel(), pivot, partial_sums)
        offset, mean_square = _reduce_partial_sums(partial_sums, channels) / row_count
        mean = pivot[0, :channels] + offset
        variance = np.maximum(mean_square - offset**2, 0)
        inverse_std = (variance + eps) ** -0.5
        statistics[:] = mean, inverse_std, weight * inverse_std, bias
        running_mean += momentum * (mean - running_mean)
        running_variance += momentum * (variance * row_count / (row_count - 1) - running_variance)
    num_batches_tracked += 1
    residual = _EMPTY if residual is None else residual.ravel()
    _normalize_features(x.ravel(), residual, _tile_to_line_width(statistics), relu, len(partial_sums), output.ravel())


@jit(parallel=True)
def _accumulate_gradient_sums(
    x: np.ndarray,
    dy: np.ndarray,
    y: np.ndarray,
    statistics: np.ndarray,
    relu: bool,
    masked_gradient: np.ndarray,
    partial_sums: np.ndarray,
) -> None:
    for chunk in prange(len(partial_sums)):
        for line in _get_line_offsets(x, chunk, statistics):
            for column in _get_column_offsets(x, line, statistics):
                centered = _load_with_prefetch(x, line + column) - load_vector(statistics, column)
                gradient = _load_with_prefetch(dy, line + column)
                if len(y):
                    gradient = mask_nonpositive(gradient, _load_with_prefetch(y, line + column))
                    store_vector(masked_gradient, line + column, gradient)
                elif relu:
                    gradient = mask_nonpositive(gradient, _apply_affine(centered, statistics, column))
                _accumulate_sums(partial_sums, chunk, column, gradient, centered)


@jit(parallel=True)
def _compute_input_gradient(
    x: np.ndarray,
    dy: np.ndarray,
    statistics: np.ndarray,
    relu: bool,
    linear_fit: np.ndarray,
    chunk_count: int,
    dx: np.ndarray,
) -> None:
    """Fill `dx` with the scaled gradient minus `linear_fit`, its linear regression on the centered input."""
    for chunk in prange(chunk_count):
        for line in _get_line_offsets(x, chunk, statistics):
            for column in _get_column_offsets(x, line, statistics):
                centered = _load_with_prefetch(x, line + column) - load_vector(statistics, column)
                gradient = _load_with_prefetch(dy, line + column)
                if relu:
                    gradient = mask_nonpositive(gradient, _apply_affine(centered, statistics, column))
                corrected_gradient = (
                    gradient - load_vector(linear_fit, column) - _load_table_entry(linear_fit, 1, column) * centered
                )
                store_vector(dx, line + column, corrected_gradient * _load_table_entry(statistics, 2, column))


def compute_norm_gradients(
    x: np.ndarray,
    dy: np.ndarray,
    statistics: np.ndarray,
    output: np.ndarray | None,
    relu: bool,
    valid_count: None,
    input_gradient: np.ndarray,
    residual_gradient: np.ndarray,
    weight_gradient: np.ndarray,
    bias_gradient: np.ndarray,
) -> None:
    """Fill `input_gradient`, `residual_gradient`, `weight_gradient` and `bias_gradient` from the output gradient
    `dy`.
    """
    channels = x.shape[-1]
    inverse_std = statistics[1]
    x = x.ravel()
    dy = dy.ravel()
    statistics = _tile_to_line_width(statistics)
    y, masked_gradient, relu = (
        (_EMPTY, dy, relu) if output is None else (output.ravel(), residual_gradient.ravel(), False)
    )
    partial_sums = _allocate_partial_sums(x, statistics.shape[1])
    _accumulate_gradient_sums(x, dy, y, statistics, relu, masked_gradient, partial_sums)
    with np.errstate(all="ignore"):
        gradient_sum, moment = _reduce_partial_sums(partial_sums, channels)
        bias_gradient[:] = gradient_sum
        weight_gradient[:] = moment * inverse_std
        linear_fit = np.stack([bias_gradient, weight_gradient * inverse_std]) / np.float32(len(x) // channels)
    _compute_input_gradient(
        x, masked_gradient, statistics, relu, _tile_to_line_width(linear_fit), len(partial_sums), input_gradient.ravel()
    )
