"""Rotated box operators, in the precision of their inputs. `cpu/boxes.py` describes the intersection algorithm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

POINT_BLOCK = 64
BOX_BLOCK = 256


@triton.jit
def _load_box(boxes: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Load the seven columns of each `row` of `boxes`. A masked row is an empty box."""
    pointer = boxes + row * 7
    return (
        tl.load(pointer, mask, 0.0),
        tl.load(pointer + 1, mask, 0.0),
        tl.load(pointer + 2, mask, 0.0),
        tl.load(pointer + 3, mask, 0.0),
        tl.load(pointer + 4, mask, 0.0),
        tl.load(pointer + 5, mask, 0.0),
        tl.load(pointer + 6, mask, 0.0),
    )


@triton.jit
def _is_finite(value: tl.tensor) -> tl.tensor:
    return tl.abs(value) < 3e38


@triton.jit
def _clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _integrate_clamped_edge(
    x0: tl.tensor, y0: tl.tensor, x1: tl.tensor, y1: tl.tensor, half_x: tl.tensor, half_y: tl.tensor
) -> tl.tensor:
    start_y = _clamp(y0, -half_y, half_y)
    end_y = _clamp(y1, -half_y, half_y)
    dy = tl.where(tl.abs(y1 - y0) > 1e-30, y1 - y0, 1.0)
    start_x = x0 + (x1 - x0) * _clamp((start_y - y0) / dy, 0.0, 1.0)
    end_x = x0 + (x1 - x0) * _clamp((end_y - y0) / dy, 0.0, 1.0)
    low = tl.minimum(start_x, end_x)
    high = tl.maximum(start_x, end_x)
    span = tl.maximum(high - low, 1e-30)
    left_fraction = _clamp(-half_x - low, 0.0, span) / span
    right_fraction = _clamp(high - half_x, 0.0, span) / span
    middle = (_clamp(low, -half_x, half_x) + _clamp(high, -half_x, half_x)) * 0.5
    return (end_y - start_y) * (
        (right_fraction - left_fraction) * half_x + (1 - left_fraction - right_fraction) * middle
    )


@triton.jit
def _compute_iou(a: tl.tuple, b: tl.tuple, USE_3D: tl.constexpr) -> tl.tensor:
    dx = a[0] - b[0]
    dy = a[1] - b[1]
    half_length_a = a[3] * 0.5
    half_width_a = a[4] * 0.5
    half_length_b = b[3] * 0.5
    half_width_b = b[4] * 0.5
    cos_b = tl.cos(b[6])
    sin_b = tl.sin(b[6])
    x = dx * cos_b + dy * sin_b
    y = dy * cos_b - dx * sin_b
    cos = tl.cos(a[6] - b[6])
    sin = tl.sin(a[6] - b[6])
    ux = half_length_a * cos
    uy = half_length_a * sin
    vx = -half_width_a * sin
    vy = half_width_a * cos
    size_a = a[3] * a[4]
    size_b = b[3] * b[4]
    intersects = (
        (tl.abs(x) < half_length_b + tl.abs(ux) + tl.abs(vx))
        & (tl.abs(y) < half_width_b + tl.abs(uy) + tl.abs(vy))
        & (tl.abs(x * cos + y * sin) < half_length_a + tl.abs(half_length_b * cos) + tl.abs(half_width_b * sin))
        & (tl.abs(y * cos - x * sin) < half_width_a + tl.abs(half_length_b * sin) + tl.abs(half_width_b * cos))
        & (tl.minimum(tl.minimum(half_length_a, half_width_a), tl.minimum(half_length_b, half_width_b)) > 0)
        & _is_finite(size_a + size_b)
    )
    intersection = _integrate_clamped_edge(
        x + ux + vx, y + uy + vy, x - ux + vx, y - uy + vy, half_length_b, half_width_b
    )
    intersection += _integrate_clamped_edge(
        x - ux + vx, y - uy + vy, x - ux - vx, y - uy - vy, half_length_b, half_width_b
    )
    intersection += _integrate_clamped_edge(
        x - ux - vx, y - uy - vy, x + ux - vx, y + uy - vy, half_length_b, half_width_b
    )
    intersection += _integrate_clamped_edge(
        x + ux - vx, y + uy - vy, x + ux + vx, y + uy + vy, half_length_b, half_width_b
    )
    intersection = _clamp(intersection, 0.0, tl.minimum(size_a, size_b))
    if USE_3D:
        height = (a[5] + b[5]) * 0.5 - tl.abs(a[2] - b[2])
        intersects = intersects & _is_finite(height)
        intersection = intersection * tl.minimum(height, tl.minimum(a[5], b[5]))
        size_a = size_a * a[5]
        size_b = size_b * b[5]
    return tl.where(
        intersects & (intersection > 0),
        tl.minimum(intersection / tl.maximum(size_a + size_b - intersection, 1e-30), 1.0),
        0.0,
    )


@triton.jit(do_not_specialize=["pair_count", "row_count", "column_count"])
def _compute_iou_kernel(
    a: tl.tensor,
    b: tl.tensor,
    result: tl.tensor,
    pair_count: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    USE_3D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = pair < pair_count
    row_a = pair // column_count
    row_b = row_a // row_count * column_count + (pair - row_a * column_count)
    tl.store(result + pair, _compute_iou(_load_box(a, row_a, mask), _load_box(b, row_b, mask), USE_3D), mask)


def compute_box_iou(boxes_a: Tensor, boxes_b: Tensor, use_3d: bool, result: Tensor) -> None:
    """Fill (B, N, M) `result` with the IoU of (B, N, 7) `boxes_a` and (B, M, 7) `boxes_b`: 3D if `use_3d`, otherwise
    BEV.
    """
    if pair_count := result.numel():
        _compute_iou_kernel[(triton.cdiv(pair_count, 256),)](
            boxes_a, boxes_b, result, pair_count, boxes_a.shape[1], boxes_b.shape[1], use_3d, 256
        )


@triton.jit
def _load_rows_by_rank(
    order: tl.tensor, valid: tl.tensor, sample_start: tl.tensor, rank: tl.tensor, count: tl.tensor
) -> tl.tuple:
    """Return the row index of each score `rank` in the sample that starts at `sample_start`, and its validity mask."""
    row = sample_start + tl.load(order + sample_start + rank, rank < count, 0)
    return row, (rank < count) & (tl.load(valid + row, rank < count, 0) != 0)


@triton.jit(do_not_specialize=["count", "word_count"])
def _compute_overlap_mask_kernel(
    boxes: tl.tensor,
    order: tl.tensor,
    groups: tl.tensor,
    valid: tl.tensor,
    overlap_bits: tl.tensor,
    threshold: tl.tensor,
    count: tl.tensor,
    word_count: tl.tensor,
) -> None:
    """Set bit i of overlap_bits[sample, rank, word] if the higher-scoring box of rank 32 * word + i would suppress this
    one.
    """
    block = tl.program_id(0)
    word = tl.program_id(1)
    sample_start = tl.program_id(2).to(tl.int64) * count
    if word <= block:
        bit = tl.arange(0, 32)
        rank = block * 32 + bit
        other_rank = word * 32 + bit
        row, mask = _load_rows_by_rank(order, valid, sample_start, rank[:, None], count)
        other_row, other_mask = _load_rows_by_rank(order, valid, sample_start, other_rank[None, :], count)
        iou = _compute_iou(_load_box(boxes, row, mask), _load_box(boxes, other_row, other_mask), False)
        same_group = tl.load(groups + row, mask, 0) == tl.load(groups + other_row, other_mask, 0)
        suppresses = (iou > threshold) & same_group & (other_rank[None, :] < rank[:, None])
        bits = tl.sum(suppresses.to(tl.int32) << bit[None, :], axis=1)
        tl.store(overlap_bits + (sample_start + rank) * word_count + word, bits, rank < count)


@triton.jit(do_not_specialize=["count", "word_count"])
def _suppress_boxes_kernel(
    order: tl.tensor,
    valid: tl.tensor,
    overlap_bits: tl.tensor,
    keep_mask: tl.tensor,
    count: tl.tensor,
    word_count: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    """Run NMS on one sample, 32 ranks at a time. Keep bits stay in registers, so no thread reads another's store."""
    sample_start = tl.program_id(0).to(tl.int64) * count
    bit = tl.arange(0, 32)
    word = tl.arange(0, WORDS)
    keep_bits = tl.zeros((WORDS,), tl.int32)
    for block in range(word_count):
        rank = block * 32 + bit
        row, mask = _load_rows_by_rank(order, valid, sample_start, rank, count)
        earlier_mask = (rank[:, None] < count) & (word[None, :] < block)
        suppressor_bits = tl.load(
            overlap_bits + (sample_start + rank[:, None]) * word_count + word[None, :], earlier_mask, 0
        )
        is_suppressed = tl.max(((suppressor_bits & keep_bits[None, :]) != 0).to(tl.int32), axis=1)
        block_keep_bits = tl.sum((mask & (is_suppressed == 0)).to(tl.int32) << bit, axis=0)
        for step in tl.static_range(1, 32):
            block_overlap_bits = tl.load(
                overlap_bits + (sample_start + block * 32 + step) * word_count + block, block * 32 + step < count, 0
            )
            block_keep_bits = block_keep_bits & ~(((block_overlap_bits & block_keep_bits) != 0).to(tl.int32) << step)
        keep_bits = tl.where(word == block, block_keep_bits, keep_bits)
        tl.store(keep_mask + row, ((block_keep_bits >> bit) & 1) != 0, rank < count)


def apply_box_nms(
    boxes: Tensor, order: Tensor, groups: Tensor, valid: Tensor, threshold: float, keep_mask: Tensor
) -> None:
    """Fill (B, K) `keep_mask` by NMS of the `valid` `boxes` within `groups`, visited in `order`, at the IoU
    `threshold`.
    """
    if keep_mask.numel():
        batch_size, count = keep_mask.shape
        word_count = triton.cdiv(count, 32)
        overlap_bits = keep_mask.new_empty((batch_size, count, word_count), dtype=torch.int32)
        _compute_overlap_mask_kernel[(word_count, word_count, batch_size)](
            boxes, order, groups, valid, overlap_bits, float(threshold), count, word_count, num_warps=8
        )
        _suppress_boxes_kernel[(batch_size,)](
            order, valid, overlap_bits, keep_mask, count, word_count, max(triton.next_power_of_2(word_count), 32)
        )


@triton.jit(do_not_specialize=["point_count", "point_width", "batch_size", "box_count"])
def _locate_points_kernel(
    points: tl.tensor,
    boxes: tl.tensor,
    batch_index: tl.tensor,
    valid: tl.tensor,
    box_indices: tl.tensor,
    margin: tl.tensor,
    point_count: tl.tensor,
    point_width: tl.tensor,
    batch_size: tl.tensor,
    box_count: tl.tensor,
    POINTS: tl.constexpr,
    BOXES: tl.constexpr,
) -> None:
    """Test a block of points only against the boxes whose bounding circles meet the block's bounding rectangle."""
    point = tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    point_sample = tl.load(batch_index + point, point < point_count, -1)
    mask = (point_sample >= 0) & (point_sample < batch_size)
    x = tl.load(points + point * point_width, mask, 0.0)
    y = tl.load(points + point * point_width + 1, mask, 0.0)
    z = tl.load(points + point * point_width + 2, mask, 0.0)
    mask = mask & _is_finite(x + y + z)
    min_x = tl.min(tl.where(mask, x, 3e38))
    max_x = tl.max(tl.where(mask, x, -3e38))
    min_y = tl.min(tl.where(mask, y, 3e38))
    max_y = tl.max(tl.where(mask, y, -3e38))
    end = (tl.max(tl.where(mask, point_sample, -1)) + 1) * box_count
    first_index = tl.full((POINTS,), -1, tl.int32)
    for start in range(tl.min(tl.where(mask, point_sample, batch_size)) * box_count, end, BOXES):
        rows = start + tl.arange(0, BOXES)
        is_valid = tl.load(valid + rows, rows < end, 0) != 0
        block = _load_box(boxes, rows, is_valid)
        radius = 0.501 * tl.sqrt(block[3] * block[3] + block[4] * block[4]) + 1.5 * tl.abs(margin)
        is_near = (block[0] + radius >= min_x) & (block[0] - radius <= max_x)
        is_near &= (block[1] + radius >= min_y) & (block[1] - radius <= max_y)
        candidates = tl.where(is_valid & is_near & _is_finite(block[3] + block[4]), rows, end)
        row = tl.min(candidates)
        while row < end:
            box = _load_box(boxes, row, row < end)
            dx = x - box[0]
            dy = y - box[1]
            cos = tl.cos(box[6])
            sin = tl.sin(box[6])
            inside = (
                (tl.abs(dx * cos + dy * sin) <= box[3] * 0.5 + margin)
                & (tl.abs(dy * cos - dx * sin) <= box[4] * 0.5 + margin)
                & (tl.abs(z - box[2]) <= box[5] * 0.5 + margin)
            )
            is_first = inside & mask & (point_sample == row // box_count) & (first_index < 0)
            first_index = tl.where(is_first, row % box_count, first_index)
            row = tl.min(tl.where(candidates > row, candidates, end))
    tl.store(box_indices + point, first_index, point < point_count)


def locate_points_in_boxes(
    points: Tensor, boxes: Tensor, batch_index: Tensor, valid: Tensor, margin: float, box_indices: Tensor
) -> None:
    """Fill (N,) `box_indices`. The inputs are those of `lidarpan_ops.boxes.points_in_boxes`."""
    if len(points):
        sizes = (*points.shape, *valid.shape, POINT_BLOCK, BOX_BLOCK)
        _locate_points_kernel[(triton.cdiv(len(points), POINT_BLOCK),)](
            points, boxes, batch_index, valid, box_indices, float(margin), *sizes, num_warps=1
        )
