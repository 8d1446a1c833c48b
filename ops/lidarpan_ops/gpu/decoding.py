"""Decoding and ordering of box candidates. `lidarpan_ops.decoding` describes each operator."""

import math

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 128
_PI = tl.constexpr(math.pi)


@triton.jit(do_not_specialize=["count", "column_count", "row_count"])
def _ravel_cells_kernel(
    coordinates: tl.tensor, result: tl.tensor, count: int, column_count: int, row_count: int, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = tl.load(coordinates + 2 * index, index < count, 0.0).to(tl.float32)
    row = tl.load(coordinates + 2 * index + 1, index < count, 0.0).to(tl.float32)
    is_inside = (column >= 0) & (column < column_count) & (row >= 0) & (row < row_count)
    cell = tl.where(is_inside, row, 0.0).to(tl.int64) * column_count + tl.where(is_inside, column, 0.0).to(tl.int64)
    tl.store(result + index, tl.where(is_inside, cell, -1), index < count)


def ravel_cells(coordinates: Tensor, column_count: int, row_count: int, result: Tensor) -> None:
    """Fill `result`."""
    if count := result.numel():
        _ravel_cells_kernel[(-(-count // 512),)](coordinates, result, count, column_count, row_count, 512)


@triton.jit
def _load_float(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, 0.0).to(tl.float32)


@triton.jit
def _decode_size(log_size: tl.tensor) -> tl.tensor:
    return tl.exp(tl.where(log_size < -4, -4.0, tl.where(log_size > 4, 4.0, log_size)))


@triton.jit(do_not_specialize=["count", "width", "column_count"])
def _decode_cell_boxes_kernel(
    code: tl.tensor,
    yaw: tl.tensor,
    cell_indices: tl.tensor,
    geometry: tl.tensor,
    origin_x: float,
    origin_y: float,
    cell_x: float,
    cell_y: float,
    count: int,
    width: int,
    column_count: int,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    source = code + index * width
    target = geometry + index * 7
    cell = tl.load(cell_indices + index, mask, 0).to(tl.int32)
    tl.store(target, ((cell % column_count).to(tl.float32) + _load_float(source, mask)) * cell_x + origin_x, mask)
    row = (cell // column_count).to(tl.float32)
    tl.store(target + 1, (row + _load_float(source + 1, mask)) * cell_y + origin_y, mask)
    tl.store(target + 2, _load_float(source + 2, mask), mask)
    for column in tl.static_range(3, 6):
        tl.store(target + column, _decode_size(_load_float(source + column, mask)), mask)
    tl.store(target + 6, _load_float(yaw + index, mask), mask)


def decode_cell_boxes(
    code: Tensor, yaw: Tensor, cell_indices: Tensor, grid: list[float], column_count: int, geometry: Tensor
) -> None:
    """Fill `geometry`. No index in `cell_indices` is negative."""
    if count := cell_indices.numel():
        _decode_cell_boxes_kernel[(-(-count // BLOCK),)](
            code, yaw, cell_indices, geometry, *grid, count, code.shape[-1], column_count, BLOCK
        )


@triton.jit(do_not_specialize=["count", "anchor_count", "column_count", "class_count"])
def _decode_anchor_boxes_kernel(
    outputs: tl.tensor,
    indices: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    shapes: tl.tensor,
    geometry: tl.tensor,
    labels: tl.tensor,
    velocity: tl.tensor,
    ground_z: float,
    heading_step: float,
    direction_offset: float,
    count: int,
    anchor_count: int,
    column_count: int,
    class_count: int,
    VELOCITY_CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    candidate = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sample = tl.program_id(1).to(tl.int64)
    mask = candidate < count
    index = sample * count + candidate
    anchor = tl.load(indices + index, mask, 0).to(tl.int32)
    logits = outputs + (sample * anchor_count + anchor) * (class_count + 9 + VELOCITY_CHANNELS)
    best_logit = _load_float(logits, mask)
    label = tl.zeros((BLOCK,), tl.int32)
    for class_index in range(1, class_count):
        logit = _load_float(logits + class_index, mask)
        label = tl.where(logit > best_logit, class_index, label)
        best_logit = tl.maximum(logit, best_logit)
    tl.store(labels + index, label.to(tl.int64), mask)

    residuals = logits + class_count
    target = geometry + index * 7
    cell = anchor // (2 * class_count)
    shape = shapes + anchor // 2 % class_count * 4
    size = _load_float(shape + 1, mask), _load_float(shape + 2, mask), _load_float(shape + 3, mask)
    diagonal = tl.sqrt(size[0] * size[0] + size[1] * size[1])
    tl.store(target, _load_float(x + cell % column_count, mask) + _load_float(residuals, mask) * diagonal, mask)
    center_y = _load_float(y + cell // column_count, mask) + _load_float(residuals + 1, mask) * diagonal
    tl.store(target + 1, center_y, mask)
    tl.store(target + 2, _load_float(shape, mask) + ground_z + _load_float(residuals + 2, mask) * size[2], mask)
    for axis in tl.static_range(3):
        tl.store(target + 3 + axis, size[axis] * _decode_size(_load_float(residuals + 3 + axis, mask)), mask)
    yaw = (anchor % 2).to(tl.float32) * heading_step + _load_float(residuals + 6, mask) - direction_offset
    is_backward = _load_float(residuals + 8, mask) > _load_float(residuals + 7, mask)
    tl.store(target + 6, yaw - _PI * tl.floor(yaw / _PI) + direction_offset + tl.where(is_backward, _PI, 0.0), mask)
    for axis in tl.static_range(VELOCITY_CHANNELS):
        tl.store(velocity + index * VELOCITY_CHANNELS + axis, _load_float(residuals + 9 + axis, mask), mask)


def decode_anchor_boxes(
    outputs: Tensor,
    indices: Tensor,
    x: Tensor,
    y: Tensor,
    shapes: Tensor,
    constants: list[float],
    geometry: Tensor,
    labels: Tensor,
    velocity: Tensor,
) -> None:
    """Fill `geometry`, `labels` and `velocity`, which has 0 or 2 channels."""
    if indices.numel():
        batch_size, count = indices.shape
        sizes = count, outputs.shape[1], len(x), len(shapes), velocity.shape[2]
        _decode_anchor_boxes_kernel[(-(-count // BLOCK), batch_size)](
            outputs, indices, x, y, shapes, geometry, labels, velocity, *constants, *sizes, BLOCK
        )


@triton.jit
def _load_sort_key(scores: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    score = tl.load(scores + index, index < count, float("-inf")).to(tl.float32)
    return tl.where(score == score, score, float("inf"))


@triton.jit(do_not_specialize=["count"])
def _order_by_score_kernel(
    scores: tl.tensor, order: tl.tensor, count: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """An element's rank is the number of elements that precede it."""
    start = tl.program_id(0).to(tl.int64) * count
    index = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    key = _load_sort_key(scores + start, index, count)[:, None]
    counts = tl.zeros((ROWS, COLUMNS), tl.int32)
    for offset in range(0, count, COLUMNS):
        other_index = offset + tl.arange(0, COLUMNS)
        other_key = _load_sort_key(scores + start, other_index, count)[None, :]
        counts += ((other_key > key) | ((other_key == key) & (other_index[None, :] < index[:, None]))).to(tl.int32)
    tl.store(order + start + tl.sum(counts, 1), index.to(tl.int64), index < count)


def order_by_score(scores: Tensor, order: Tensor) -> None:
    """Fill `order`."""
    if scores.numel():
        row_count, count = scores.shape
        _order_by_score_kernel[(row_count, -(-count // 8))](scores, order, count, 8, 256)
