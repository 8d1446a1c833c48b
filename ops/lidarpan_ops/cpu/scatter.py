"""Grouping, reducing and copying rows."""

import numpy as np
from numba import prange

from lidarpan_ops.jit import jit


@jit()
def group_rows(indices: np.ndarray, group_count: int, order: np.ndarray, starts: np.ndarray, rank: np.ndarray) -> None:
    """Counting-sort `indices` into `group_count` groups, filling the `order`, `starts` and `rank` of `Groups`."""
    starts[:] = 0
    for i, index in enumerate(indices):
        rank[i] = -1
        if 0 <= index < group_count:
            rank[i] = starts[index + 1]
            starts[index + 1] += 1
    for index in range(group_count):
        starts[index + 1] += starts[index]
    ungrouped_slot = starts[group_count]
    for i, index in enumerate(indices):
        if rank[i] >= 0:
            order[starts[index] + rank[i]] = i
        else:
            order[ungrouped_slot] = i
            ungrouped_slot += 1


@jit(parallel=True)
def reduce_rows(
    values: np.ndarray,
    indices: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    maximum: bool,
    mean: bool,
    output: np.ndarray,
) -> None:
    """Fill `output` with the sum, `mean` or `maximum` of `values` over each group that `order` and `starts` define."""
    channels = values.shape[1]
    for group in prange(len(output)):
        start = starts[group]
        end = starts[group + 1]
        for c in range(channels):
            output[group, c] = values[order[start], c] if end > start else 0
        for slot in range(start + 1, end):
            member = order[slot]
            if maximum:
                for c in range(channels):
                    output[group, c] = np.maximum(output[group, c], values[member, c])
            else:
                for c in range(channels):
                    output[group, c] += values[member, c]
        if mean and end > start + 1:
            for c in range(channels):
                output[group, c] /= np.float32(end - start)


@jit(parallel=True)
def take_rows(values: np.ndarray, indices: np.ndarray, distinct: bool, output: np.ndarray) -> None:
    """Fill `output` with `values[indices]`, or zeros for an out-of-range index. Only the backward pass uses
    `distinct`.
    """
    for i in prange(len(indices)):
        index = indices[i]
        if 0 <= index < len(values):
            for c in range(values.shape[1]):
                output[i, c] = values[index, c]
        else:
            for c in range(values.shape[1]):
                output[i, c] = 0


@jit(parallel=True)
def place_rows(values: np.ndarray, indices: np.ndarray, row_count: int, output: np.ndarray) -> None:
    """Zero the `row_count` rows of `output`, then copy `values` to the in-range `indices`."""
    for index in prange(row_count):
        for c in range(values.shape[1]):
            output[index, c] = 0
    for i in prange(len(indices)):
        if 0 <= indices[i] < row_count:
            for c in range(values.shape[1]):
                output[indices[i], c] = values[i, c]
