"""Window attention and its gradients. A head's 16 channels are one SIMD vector; windows go to workers round-robin.

Within a window, a tile of queries shares its bins among the heads, and a head's tables stay in the L1 cache.
"""

from typing import Any

import numba
import numpy as np
from numba import prange

from lidarpan_ops.attention import WINDOW_STEPS
from lidarpan_ops.cpu.matrix import allocate_aligned
from lidarpan_ops.cpu.vector import VECTOR_WIDTH, broadcast_scalar, compute_exp, load_vector, store_vector, sum_lanes
from lidarpan_ops.jit import jit

QUERY_TILE_SIZE = 32
SCALE = VECTOR_WIDTH**-0.5
BIN_COUNT = 2 * WINDOW_STEPS
KEY_OFFSET = VECTOR_WIDTH
VALUE_OFFSET = 2 * VECTOR_WIDTH
"""Offsets of the key and the value from the query in `qkv`."""
KEY_TABLE_OFFSET, VALUE_TABLE_OFFSET, HEAD_TABLE_SIZE = (count * 3 * BIN_COUNT * VECTOR_WIDTH for count in (1, 2, 3))

Arrays = tuple[np.ndarray, ...]
# These functions do not allocate, and array reference counting would cost more than their arithmetic.
_inline_jit = jit(_nrt=False, forceinline=True)


@_inline_jit
def _find_bins(positions: np.ndarray, query: int, start: int, end: int, exponential: bool, bins: np.ndarray) -> None:
    """Fill (3, keys) `bins` with the table offset of the bin of `query` and each key, for each axis."""
    for axis in range(3):
        query_position = positions[axis, query]
        key_positions = positions[axis, start:end]
        axis_bins = bins[axis]
        if exponential and axis == 2:
            for j in range(len(key_positions)):
                difference = query_position - key_positions[j]
                # Widths double every second bin, so the exponent and top mantissa bit give the bin index.
                bits = int(np.float32(abs(difference) + np.float32(2)).view(np.int32))
                bin_distance = min((bits >> 22) - 256, WINDOW_STEPS - 1)
                axis_bins[j] = (
                    2 * BIN_COUNT + WINDOW_STEPS + (bin_distance if difference >= 0 else -1 - bin_distance)
                ) * VECTOR_WIDTH
        else:
            for j in range(len(key_positions)):
                axis_bins[j] = (
                    axis * BIN_COUNT + WINDOW_STEPS - 1 + np.int32(query_position - key_positions[j])
                ) * VECTOR_WIDTH


@_inline_jit
def _sum_table_rows(tables: np.ndarray, table_offset: int, bins: np.ndarray, j: int) -> Any:
    return (
        load_vector(tables, table_offset + bins[0, j])
        + load_vector(tables, table_offset + bins[1, j])
        + load_vector(tables, table_offset + bins[2, j])
    )


@_inline_jit
def _accumulate_vector(array: np.ndarray, offset: int, vector: Any) -> None:
    store_vector(array, offset, load_vector(array, offset) + vector)


@_inline_jit
def _accumulate_table_rows(tables: np.ndarray, table_offset: int, bins: np.ndarray, j: int, vector: Any) -> None:
    for axis in range(3):
        _accumulate_vector(tables, table_offset + bins[axis, j], vector)


@_inline_jit
def _compute_logits(
    qkv: np.ndarray, tables: np.ndarray, indices: np.ndarray, i: int, head: int, bins: np.ndarray, logits: np.ndarray
) -> np.float32:
    """Fill `logits` for query `i` of the window, padded to a full vector, and return their maximum."""
    head_count = qkv.shape[1]
    table_offset = head * HEAD_TABLE_SIZE
    max_logit = np.float32(-np.inf)
    q = load_vector(qkv, (indices[i] * head_count + head) * 3 * VECTOR_WIDTH) * broadcast_scalar(SCALE)
    for j in range(len(indices)):
        k = load_vector(qkv, (indices[j] * head_count + head) * 3 * VECTOR_WIDTH + KEY_OFFSET)
        logit = sum_lanes(
            q * (k + _sum_table_rows(tables, table_offset, bins, j))
            + k * _sum_table_rows(tables, table_offset + KEY_TABLE_OFFSET, bins, j)
        )
        logits[j] = logit
        max_logit = logit if logit > max_logit else max_logit
    store_vector(logits, len(indices), broadcast_scalar(-np.inf))
    return max_logit


@_inline_jit
def _exponentiate_logits(logits: np.ndarray, count: int, shift: np.float32) -> np.float32:
    sums = broadcast_scalar(0)
    for j in range(0, count, VECTOR_WIDTH):
        weights = compute_exp(load_vector(logits, j) + broadcast_scalar(-shift))
        store_vector(logits, j, weights)
        sums = sums + weights
    return sum_lanes(sums)


@_inline_jit
def _compute_query_output(
    arrays: Arrays, indices: np.ndarray, i: int, head: int, bins: np.ndarray, weights: np.ndarray
) -> None:
    qkv, tables, output, log_sum_exp = arrays[:4]
    head_count = qkv.shape[1]
    max_logit = _compute_logits(qkv, tables, indices, i, head, bins, weights)
    weight_sum = _exponentiate_logits(weights, len(indices), max_logit)
    result = broadcast_scalar(0)
    for j in range(len(indices)):
        v = load_vector(qkv, (indices[j] * head_count + head) * 3 * VECTOR_WIDTH + VALUE_OFFSET)
        result = result + broadcast_scalar(weights[j]) * (
            v + _sum_table_rows(tables, head * HEAD_TABLE_SIZE + VALUE_TABLE_OFFSET, bins, j)
        )
    store_vector(
        output, (indices[i] * head_count + head) * VECTOR_WIDTH, result * broadcast_scalar(np.float32(1) / weight_sum)
    )
    log_sum_exp[indices[i], head] = max_logit + np.log(weight_sum)


@_inline_jit
def _compute_query_gradient(
    arrays: Arrays,
    indices: np.ndarray,
    i: int,
    head: int,
    bins: np.ndarray,
    weights: np.ndarray,
    table_gradient: np.ndarray,
) -> None:
    qkv, tables, output, log_sum_exp, gradient, qkv_gradient = arrays
    head_count = qkv.shape[1]
    table_offset = head * HEAD_TABLE_SIZE
    query_offset = (indices[i] * head_count + head) * VECTOR_WIDTH
    _compute_logits(qkv, tables, indices, i, head, bins, weights)
    _exponentiate_logits(weights, len(indices), log_sum_exp[indices[i], head])
    q = load_vector(qkv, 3 * query_offset) * broadcast_scalar(SCALE)
    output_gradient = load_vector(gradient, query_offset)
    query_gradient = broadcast_scalar(0)
    mean_weight_gradient = sum_lanes(output_gradient * load_vector(output, query_offset))
    for j in range(len(indices)):
        key_offset = (indices[j] * head_count + head) * 3 * VECTOR_WIDTH
        k = load_vector(qkv, key_offset + KEY_OFFSET)
        v = load_vector(qkv, key_offset + VALUE_OFFSET) + _sum_table_rows(
            tables, table_offset + VALUE_TABLE_OFFSET, bins, j
        )
        logit_gradient = broadcast_scalar(weights[j] * (sum_lanes(output_gradient * v) - mean_weight_gradient))
        value_gradient = broadcast_scalar(weights[j]) * output_gradient
        query_gradient = query_gradient + logit_gradient * (k + _sum_table_rows(tables, table_offset, bins, j))
        _accumulate_vector(
            qkv_gradient,
            key_offset + KEY_OFFSET,
            logit_gradient * (q + _sum_table_rows(tables, table_offset + KEY_TABLE_OFFSET, bins, j)),
        )
        _accumulate_vector(qkv_gradient, key_offset + VALUE_OFFSET, value_gradient)
        _accumulate_table_rows(table_gradient, table_offset, bins, j, logit_gradient * q)
        _accumulate_table_rows(table_gradient, table_offset + KEY_TABLE_OFFSET, bins, j, logit_gradient * k)
        _accumulate_table_rows(table_gradient, table_offset + VALUE_TABLE_OFFSET, bins, j, value_gradient)
    store_vector(qkv_gradient, 3 * query_offset, query_gradient * broadcast_scalar(SCALE))


@jit(_nrt=False)
def _process_worker_windows(arrays: Arrays, windows: Arrays, exponential: bool, worker: int, scratch: Arrays) -> None:
    """Process the windows of `worker`: forward, or backward if the table gradient in `scratch` is not empty."""
    order, positions, spans = windows
    bins = scratch[0][worker]
    weights = scratch[1][worker]
    table_gradient = scratch[2][worker]
    for window in range(worker, spans.shape[1], len(scratch[0])):
        start = spans[0, window]
        end = spans[1, window]
        indices = order[start:end]
        for tile_start in range(0, len(indices), QUERY_TILE_SIZE):
            query_count = min(QUERY_TILE_SIZE, len(indices) - tile_start)
            for i in range(query_count):
                _find_bins(positions, start + tile_start + i, start, end, exponential, bins[i])
            for head in range(arrays[0].shape[1]):
                for i in range(query_count):
                    if len(table_gradient):
                        _compute_query_gradient(arrays, indices, tile_start + i, head, bins[i], weights, table_gradient)
                    else:
                        _compute_query_output(arrays, indices, tile_start + i, head, bins[i], weights)


@jit(parallel=True)
def _process_all_windows(arrays: Arrays, windows: Arrays, exponential: bool, scratch: Arrays) -> None:
    for worker in prange(len(scratch[0])):
        _process_worker_windows(arrays, windows, exponential, numba.int64(worker), scratch)


def _run_workers(
    arrays: Arrays, order: np.ndarray, spans: np.ndarray, positions: np.ndarray, exponential: bool, table_size: int
) -> np.ndarray:
    """Process all windows in parallel, and return each worker's partial table gradient."""
    spans = spans.take(np.flatnonzero(spans[1] == np.arange(1, len(order) + 1)), axis=1)
    worker_count = numba.get_num_threads()
    buffer_length = int((spans[1] - spans[0]).max(initial=0)) + VECTOR_WIDTH
    table_gradient = allocate_aligned(worker_count, table_size)
    table_gradient.fill(0)
    scratch = (
        np.empty((worker_count, QUERY_TILE_SIZE, 3, buffer_length), np.uint16),
        allocate_aligned(worker_count, buffer_length),
        table_gradient,
    )
    _process_all_windows(arrays, (order, positions, spans), exponential, scratch)
    return table_gradient


def compute_attention(
    qkv: np.ndarray,
    tables: np.ndarray,
    order: np.ndarray,
    spans: np.ndarray,
    positions: np.ndarray,
    exponential: bool,
    output: np.ndarray,
    log_sum_exp: np.ndarray,
) -> None:
    """Fill `output` and `log_sum_exp`. The inputs are those of the operator in `lidarpan_ops.attention`."""
    padding_indices = order[spans[1] == 0]
    output[padding_indices] = 0
    log_sum_exp[padding_indices] = 0
    # Placeholders for the gradient arrays give forward and backward one signature, and so one compilation.
    _run_workers((qkv, tables, output, log_sum_exp, output, qkv), order, spans, positions, exponential, 0)


def compute_attention_gradients(
    qkv: np.ndarray,
    tables: np.ndarray,
    order: np.ndarray,
    spans: np.ndarray,
    positions: np.ndarray,
    exponential: bool,
    output: np.ndarray,
    log_sum_exp: np.ndarray,
    gradient: np.ndarray,
    qkv_gradient: np.ndarray,
    table_gradient: np.ndarray,
) -> None:
    """Fill `qkv_gradient` and `table_gradient` from the output `gradient` and the tensors of the forward pass."""
    qkv_gradient.fill(0)
    partial_sums = _run_workers(
        (qkv, tables, output, log_sum_exp, gradient, qkv_gradient), order, spans, positions, exponential, tables.size
    )
    partial_sums.sum(axis=0, out=table_gradient.reshape(-1))
