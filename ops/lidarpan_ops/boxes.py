"""IoU, non-maximum suppression and points-in-boxes tests for yaw-rotated 3D boxes.

Boxes are (..., 7): center x, y, z, length, width, height, and yaw counter-clockwise from +x. Output shapes depend only
on input shapes and there is no host synchronization, so every function can be captured in a CUDA graph. None is
differentiable. If an input is float64, as map coordinates must be, all are read in float64; otherwise in float32.
"""

import torch
from torch import Tensor

from lidarpan_ops.decoding import MAX_RANKED_COUNT, can_fuse, order_by_score
from lidarpan_ops.registry import register_operator


@register_operator("boxes")
def _compute_box_iou(boxes_a: Tensor, boxes_b: Tensor, use_3d: bool) -> Tensor:
    return boxes_a.new_empty(boxes_a.shape[0], boxes_a.shape[1], boxes_b.shape[1], dtype=torch.float32)


@register_operator("boxes")
def _apply_box_nms(boxes: Tensor, order: Tensor, groups: Tensor, valid: Tensor, threshold: float) -> Tensor:
    return valid.new_empty(valid.shape)


@register_operator("boxes")
def _locate_points_in_boxes(points: Tensor, boxes: Tensor, batch_index: Tensor, valid: Tensor, margin: float) -> Tensor:
    return batch_index.new_empty(batch_index.shape)


def _select_dtype(*inputs: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in inputs) else torch.float32


def _to_batched_boxes(boxes: Tensor, *other_inputs: Tensor) -> Tensor:
    if boxes.ndim not in (2, 3) or boxes.shape[-1] != 7:
        raise ValueError(f"boxes must be (K, 7) or (B, K, 7), not {tuple(boxes.shape)}")
    return (boxes if boxes.ndim == 3 else boxes[None]).detach().to(_select_dtype(boxes, *other_inputs))


def _validate_row_values(
    name: str, values: Tensor | None, reference: Tensor, default: int, dtype: torch.dtype
) -> Tensor:
    """Return `values` as `dtype`, or `default` for each row of `reference` if it is None.

    The kernels have no bounds checks, so a wrong shape must raise here.
    """
    if values is None:
        return reference.new_full(reference.shape[:-1], default, dtype=dtype)
    if values.shape != reference.shape[:-1]:
        raise ValueError(f"{name} must have shape {tuple(reference.shape[:-1])}, not {tuple(values.shape)}")
    return values.detach().to(dtype)


def _compute_iou(boxes_a: Tensor, boxes_b: Tensor, aligned: bool, use_3d: bool) -> Tensor:
    batched_a = _to_batched_boxes(boxes_a, boxes_b)
    batched_b = _to_batched_boxes(boxes_b, boxes_a)
    if boxes_a.shape[:-2] != boxes_b.shape[:-2] or (aligned and boxes_a.shape != boxes_b.shape):
        raise ValueError(
            f"boxes_a has shape {tuple(boxes_a.shape)} and boxes_b {tuple(boxes_b.shape)}; "
            f"expected equal {'shapes' if aligned else 'batch sizes'}"
        )
    if aligned:
        return _compute_box_iou(batched_a.reshape(-1, 1, 7), batched_b.reshape(-1, 1, 7), use_3d).view(
            boxes_a.shape[:-1]
        )
    return _compute_box_iou(batched_a, batched_b, use_3d).view(*boxes_a.shape[:-1], boxes_b.shape[-2])


def iou_bev(boxes_a: Tensor, boxes_b: Tensor, aligned: bool = False) -> Tensor:
    """Compute the ([B,] N, M) float32 BEV IoU of ([B,] N, 7) `boxes_a` and ([B,] M, 7) `boxes_b`.

    With `aligned`, returns the ([B,] N) IoU of corresponding rows. An empty or non-finite box has an IoU of 0.
    """
    return _compute_iou(boxes_a, boxes_b, aligned, False)


def iou_3d(boxes_a: Tensor, boxes_b: Tensor, aligned: bool = False) -> Tensor:
    """Compute the 3D IoU of `boxes_a` and `boxes_b`. Shapes and `aligned` are as in `iou_bev`."""
    return _compute_iou(boxes_a, boxes_b, aligned, True)


def argsort_scores(scores: Tensor) -> Tensor:
    """Return the indices that stably sort (..., K) `scores` in descending order along the last axis."""
    if can_fuse(scores) and 0 < scores.shape[-1] <= MAX_RANKED_COUNT:
        return order_by_score(scores.reshape(-1, scores.shape[-1])).view(scores.shape)
    return scores.argsort(dim=-1, descending=True, stable=True)


def nms(
    boxes: Tensor, scores: Tensor, threshold: float, groups: Tensor | None = None, valid: Tensor | None = None
) -> Tensor:
    """Apply greedy rotated NMS to ([B,] K, 7) `boxes` and return a ([B,] K) keep mask. The lower index wins a score
    tie.

    A kept box suppresses the boxes of its group whose `iou_bev` with it exceeds `threshold`. `scores`, the integer
    `groups` and the boolean `valid` are ([B,] K). An invalid box, or one with a NaN score, is dropped and suppresses
    nothing.
    """
    if not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be from 0 to 1, not {threshold}")
    batched_boxes = _to_batched_boxes(boxes)
    scores = _validate_row_values("scores", scores, boxes, 0, scores.dtype)
    groups = _validate_row_values("groups", groups, boxes, 0, torch.int64)
    valid = _validate_row_values("valid", valid, boxes, 1, torch.bool) & ~scores.isnan()
    order = argsort_scores(scores)
    batched_shape = batched_boxes.shape[:2]
    keep_mask = _apply_box_nms(
        batched_boxes,
        order.reshape(batched_shape),
        groups.reshape(batched_shape),
        valid.reshape(batched_shape),
        float(threshold),
    )
    return keep_mask.view(scores.shape)


def points_in_boxes(
    points: Tensor, boxes: Tensor, batch_index: Tensor | None = None, valid: Tensor | None = None, margin: float = 0.0
) -> Tensor:
    """Return, for each of (N, 3+) `points`, the int32 index of the first valid box of its sample that contains it, or
    -1.

    `boxes` are ([B,] K, 7) and are enlarged by `margin` meters on each side; a point on a face is inside. `batch_index`
    is each point's index into B, or -1 for padding, and is optional for a single sample. `valid` is a ([B,] K) mask.
    """
    batched_boxes = _to_batched_boxes(boxes, points)
    if points.ndim != 2 or points.shape[1] < 3:
        raise ValueError(f"points must be (N, 3 or more), not {tuple(points.shape)}")
    if batch_index is None and batched_boxes.shape[0] > 1:
        raise ValueError(f"batch_index is required for boxes with a batch size of {batched_boxes.shape[0]}")
    batch_index = _validate_row_values("batch_index", batch_index, points, 0, torch.int32)
    valid = _validate_row_values("valid", valid, boxes, 1, torch.bool)
    return _locate_points_in_boxes(
        points.detach().to(batched_boxes.dtype),
        batched_boxes,
        batch_index,
        valid.reshape(batched_boxes.shape[:2]),
        float(margin),
    )
