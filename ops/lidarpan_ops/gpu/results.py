"""The final boxes and labels of one scan. `lidarpan_ops.results` describes each operator."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lidarpan_ops.gpu.boxes import _compute_iou, _load_box

BLOCK = 256


@triton.jit(do_not_specialize=["count"])
def _select_boxes_kernel(
    geometry: tl.tensor,
    score: tl.tensor,
    valid: tl.tensor,
    min_score: tl.tensor,
    matrix: tl.tensor,
    ego_region: tl.tensor,
    keep_mask: tl.tensor,
    overlap_mask: tl.tensor,
    min_overlap: float,
    max_mount_height: float,
    count: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = row < count
    box = _load_box(geometry, row, mask)
    half_x = tl.load(ego_region)
    half_y = tl.load(ego_region + 1)
    zero = tl.zeros((BLOCK,), tl.float32)
    length = zero + 2 * (tl.abs(tl.load(matrix)) * half_x + tl.abs(tl.load(matrix + 1)) * half_y)
    width = zero + 2 * (tl.abs(tl.load(matrix + 4)) * half_x + tl.abs(tl.load(matrix + 5)) * half_y)
    iou = _compute_iou(box, (zero, zero, zero, length, width, zero, zero), False)
    area = box[3] * box[4]
    intersection = iou * (area + length * width) / (1 + iou)
    is_selected = (tl.load(valid + row, mask, 0) != 0) & (tl.load(score + row, mask, 0.0) >= tl.load(min_score))
    is_overlapping = is_selected & (intersection > min_overlap * tl.minimum(area, length * width))
    ego_z = tl.load(matrix + 11) + tl.load(ego_region + 2)
    is_at_ego_height = tl.abs(box[2] - ego_z) < box[5] * 0.5 + max_mount_height
    tl.store(keep_mask + row, is_selected & ~(is_overlapping & is_at_ego_height), mask)
    tl.store(overlap_mask + row, is_overlapping, mask)


def select_boxes(
    geometry: Tensor,
    score: Tensor,
    valid: Tensor,
    min_score: Tensor,
    model_from_leveled: Tensor,
    ego_region: Tensor,
    min_overlap: float,
    max_mount_height: float,
    keep_mask: Tensor,
    overlap_mask: Tensor,
) -> None:
    """Fill (K,) `keep_mask` and `overlap_mask`."""
    if len(valid):
        tensors = geometry, score, valid, min_score, model_from_leveled, ego_region, keep_mask, overlap_mask
        _select_boxes_kernel[(triton.cdiv(len(valid), 128),)](*tensors, min_overlap, max_mount_height, len(valid), 128)


@triton.jit(do_not_specialize=["count", "width"])
def _compute_bounds_mask_kernel(
    points: tl.tensor,
    batch_index: tl.tensor,
    result: tl.tensor,
    low_x: float,
    high_x: float,
    low_y: float,
    high_y: float,
    low_z: float,
    high_z: float,
    count: int,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    x = tl.load(points + index * width, mask, 0.0)
    y = tl.load(points + index * width + 1, mask, 0.0)
    z = tl.load(points + index * width + 2, mask, 0.0)
    in_bounds = (x >= low_x) & (x < high_x) & (y >= low_y) & (y < high_y) & (z >= low_z) & (z < high_z)
    tl.store(result + index, in_bounds & (tl.load(batch_index + index, mask, -1) >= 0), mask)


def compute_bounds_mask(points: Tensor, batch_index: Tensor, bounds: list[float], result: Tensor) -> None:
    """Fill (N,) `result`."""
    if len(points):
        _compute_bounds_mask_kernel[(triton.cdiv(len(points), BLOCK),)](
            points, batch_index, result, *bounds, *points.shape, BLOCK
        )


@triton.jit(do_not_specialize=["count", "class_count"])
def _mask_labels_kernel(
    semantic: tl.tensor,
    probabilities: tl.tensor,
    is_labeled: tl.tensor,
    labels: tl.tensor,
    confidence: tl.tensor,
    count: int,
    class_count: int,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    label = tl.load(semantic + index, tl.load(is_labeled + index, mask, 0) != 0, -1)
    probability = tl.load(probabilities + index * class_count + label, (label >= 0) & (label < class_count), 0.0)
    tl.store(labels + index, label, mask)
    tl.store(confidence + index, probability.to(tl.float32), mask)


def mask_labels(
    semantic: Tensor, probabilities: Tensor, is_labeled: Tensor, labels: Tensor, confidence: Tensor
) -> None:
    """Fill (N,) `labels` and `confidence`."""
    if len(semantic):
        _mask_labels_kernel[(triton.cdiv(len(semantic), BLOCK),)](
            semantic, probabilities, is_labeled, labels, confidence, *probabilities.shape, BLOCK
        )


@triton.jit(do_not_specialize=["count", "box_count"])
def _renumber_instances_kernel(
    instance: tl.tensor,
    keep_mask: tl.tensor,
    table: tl.tensor,
    result: tl.tensor,
    count: int,
    box_count: int,
    MARK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`table` has a slot for each kept box, then one for each other id. `MARK` sets the used slots to 1; otherwise it
    holds their cumulative sum, which is the new id.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    old_index = tl.load(instance + index, index < count, 0) - 1
    has_instance = (old_index >= 0) & (old_index < box_count + count)
    is_kept = tl.load(keep_mask + old_index, has_instance & (old_index < box_count), 0) != 0
    slot = tl.where(is_kept, old_index, box_count + old_index)
    if MARK:
        tl.store(table + index, 1, tl.load(keep_mask + index, index < box_count, 0) != 0)
        tl.store(table + slot, 1, has_instance)
    else:
        tl.store(result + index, tl.load(table + slot, has_instance, 0), index < count)


def renumber_instances(instance: Tensor, keep_mask: Tensor, result: Tensor) -> None:
    """Fill (N,) `result`. There is at most one cluster for each point, so no id exceeds K + N."""
    if len(instance):
        sizes = len(instance), len(keep_mask)
        grid = (triton.cdiv(max(sizes), BLOCK),)
        table = result.new_zeros(2 * len(keep_mask) + len(instance))
        _renumber_instances_kernel[grid](instance, keep_mask, table, result, *sizes, True, BLOCK)
        new_ids = table.cumsum(0, dtype=torch.int32)
        _renumber_instances_kernel[grid](instance, keep_mask, new_ids, result, *sizes, False, BLOCK)
