"""Utilities shared by detection heads: the focal loss, box encoding, and candidate selection."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from lidarpan.models.bev_grid import BevGrid
from lidarpan.models.layers import ConvNormAct
from lidarpan.models.parts import AxisLabels, Features
from lidarpan.structures import LabelKind
from lidarpan.structures.batch import BoxBatch
from lidarpan_ops.boxes import argsort_scores
from lidarpan_ops.decoding import can_fuse, decode_cell_boxes
from lidarpan_ops.reference.mode import DynamicCapacities

BOX_CODE_NAMES = ("x", "y", "z", "length", "width", "height", "cos", "sin", "velocity_x", "velocity_y")
"""A box code: offset in cells from the cell's corner, z in meters, log sizes, yaw, and velocity in m/s."""
BRANCH_CHANNELS = {"offset": 2, "z": 1, "size": 3, "yaw": 2, "velocity": 2}
"""The regression branches that make up the box code, with their channel counts."""
CodeWeights = Annotated[
    tuple[NonNegativeFloat, ...], Field(min_length=len(BOX_CODE_NAMES), max_length=len(BOX_CODE_NAMES))
]
CODE_WEIGHTS = (1.0,) * 8 + (0.2, 0.2)
CenterRange = tuple[float, float, float, float, float, float]
"""Minimum x, y and z, then maximum x, y and z, in meters."""
FOCAL_ALPHA = 0.25
TRAINING_CANDIDATE_COUNT = 512


def get_branch_channels(label_types: frozenset[LabelKind]) -> dict[str, int]:
    """Return the channel count of each regression branch. Velocity is included only if it is in `label_types`."""
    return {
        name: channel_count
        for name, channel_count in BRANCH_CHANNELS.items()
        if name != "velocity" or "velocity" in label_types
    }


def set_head_norm_eps(block: ConvNormAct) -> ConvNormAct:
    """Set the norm epsilon of `block` to the 1e-5 that published heads use, and return `block`."""
    block.norm.eps = 1e-5
    return block


def label_block_channels(block_name: str, names: Sequence[str]) -> dict[str, AxisLabels]:
    """Label the output channels of the dense block `block_name` with `names`, for `Part.get_class_axis_labels`."""
    tensor_names = ("layer.weight", "norm.weight", "norm.bias", "norm.running_mean", "norm.running_var")
    return {f"{block_name}.{tensor_name}": AxisLabels(names) for tensor_name in tensor_names}


def gather_features(values: Tensor, indices: Tensor) -> Tensor:
    """Gather (B, K, C) rows from (B, N, C) `values` at (B, K) `indices`."""
    return values.gather(1, indices[:, :, None].expand(-1, -1, values.shape[2]))


def encode_boxes(geometry: Tensor, cell_indices: Tensor, bev_grid: BevGrid) -> Tensor:
    """Encode (..., 7) `geometry` relative to `cell_indices` of `bev_grid`, as (..., 8) box codes without velocity."""
    offset = bev_grid.to_cells(geometry) - bev_grid.unravel_indices(cell_indices)
    yaw = geometry[..., 6:]
    return torch.cat([offset, geometry[..., 2:3], geometry[..., 3:6].clamp(min=0.01).log(), yaw.cos(), yaw.sin()], -1)


def align_yaw_targets(targets: Tensor, predictions: Tensor, has_direction: Tensor) -> Tensor:
    """Return the (..., 2) cos and sin `targets`, reversed where that is closer to `predictions` and (...)
    `has_direction` is False, so that such a box trains only the axis.
    """
    is_reversed = ~has_direction & ((targets * predictions).sum(-1) < 0)
    return targets.where(~is_reversed[..., None], -targets)


def decode_boxes(code: Tensor, cell_indices: Tensor, bev_grid: BevGrid) -> Tensor:
    """Decode the (..., 8 or 10) box `code` at `cell_indices` of `bev_grid` into (..., 7) boxes."""
    yaw = code[..., 7:8].atan2(code[..., 6:7])
    if can_fuse(code) and cell_indices.shape == code.shape[:-1]:
        return decode_cell_boxes(code, yaw, cell_indices, [*bev_grid.origin, *bev_grid.cell_size], bev_grid.shape[0])
    xy = bev_grid.to_meters(bev_grid.unravel_indices(cell_indices) + code[..., :2])
    return torch.cat([xy, code[..., 2:3], code[..., 3:6].clamp(-4, 4).exp(), yaw], -1)


def compute_box_code_loss(
    code: Tensor, boxes: BoxBatch, box_indices: Tensor, cell_indices: Tensor, bev_grid: BevGrid, weights: Tensor
) -> Tensor:
    """Return the (B, K) L1 distance of `code` to the encoded `boxes` at `box_indices`, with channel `weights`.

    `code` is (B, K, 8 or 10), predicted at `cell_indices` of `bev_grid`. Non-finite targets are ignored.
    """
    assert boxes.velocity is not None
    target = torch.cat(
        [
            encode_boxes(gather_features(boxes.geometry, box_indices), cell_indices, bev_grid),
            gather_features(boxes.velocity, box_indices),
        ],
        2,
    )
    if boxes.has_direction is not None:
        has_direction = boxes.has_direction.gather(1, box_indices)
        target[..., 6:8] = align_yaw_targets(target[..., 6:8], code[..., 6:8].detach(), has_direction)
    target = target[..., : code.shape[2]]
    weights = weights[: code.shape[2]]
    return ((code - target.nan_to_num()).abs() * target.isfinite() * weights).sum(2)


def compute_focal_loss(logits: Tensor, targets: Tensor | bool) -> Tensor:
    """Compute RetinaNet's sigmoid focal loss of each of `logits` against boolean `targets`."""
    if isinstance(targets, bool):
        error_logits, weight = (-logits, FOCAL_ALPHA) if targets else (logits, 1 - FOCAL_ALPHA)
        return weight * error_logits.sigmoid().square() * nn.functional.softplus(error_logits)
    return compute_focal_loss(logits, True).where(targets, compute_focal_loss(logits, False))


def compute_logit(probability: float) -> float:
    """Return the inverse sigmoid of `probability`."""
    return math.log(probability / (1 - probability))


def clamp_heatmap_logits(logits: Tensor) -> Tensor:
    """Clamp `logits` to probabilities of 0.0001 to 0.9999, as published losses do.

    The gradient passes straight through, so that a saturated peak can recover.
    """
    return logits + (logits.clamp(compute_logit(1e-4), -compute_logit(1e-4)) - logits).detach()


def has_dynamic_sizes(features: Features) -> bool:
    """Return whether `features` belong to an export whose buffer sizes depend on the data."""
    return isinstance(features.voxels.level.capacities, DynamicCapacities)


def read_export_size(count: Tensor, max_count: int) -> int:
    """Return the scalar `count`, from 1 to `max_count`, as a dynamic size of the graph that is being exported."""
    size: Any = count.item()
    torch._check(size >= 1)
    torch._check(size <= max_count)
    return size


def select_topk_candidates(
    scores: Tensor, min_score: float, max_count: int | None, features: Features, training: bool
) -> tuple[Tensor, ...]:
    """Return the top `scores` of each row, their indices, and whether over `max_count` exceed `min_score`.

    The result has a fixed size if `training`. Otherwise it holds every candidate, up to `max_count` if that is given,
    in a buffer that `features` sizes.
    """
    candidate_count = (scores > min_score).sum(-1).max()
    limit = min(max_count or scores.shape[-1], scores.shape[-1])
    if training:  # the second stage needs only some proposals, and reading a count would synchronize
        buffer_size = min(TRAINING_CANDIDATE_COUNT, limit)
    elif max_count is None and has_dynamic_sizes(features):
        buffer_size = read_export_size(candidate_count.clamp(min=1), limit)
    else:
        buffer_size = min(features.get_buffer_size(candidate_count.clamp(1, limit), min(limit, 1024)), limit)
    return *scores.topk(buffer_size), candidate_count > limit


def is_center_in_range(geometry: Tensor, center_range: CenterRange | None) -> Tensor:
    """Return whether each center of (..., 7) `geometry` is in `center_range`. All are if it is None."""
    inside_mask = torch.ones_like(geometry[..., 0], dtype=torch.bool)
    if center_range is not None:
        for axis in range(3):
            inside_mask &= (geometry[..., axis] >= center_range[axis]) & (geometry[..., axis] <= center_range[3 + axis])
    return inside_mask


def limit_box_count(keep_mask: Tensor, max_boxes: int | None) -> tuple[Tensor, Tensor]:
    """Return `keep_mask` limited to the first `max_boxes` true entries of each row, and whether any row had more."""
    limited_mask = keep_mask if max_boxes is None else keep_mask & (keep_mask.cumsum(-1) <= max_boxes)
    return limited_mask, (limited_mask != keep_mask).any()


def sort_boxes_by_score(
    geometry: Tensor, label: Tensor, score: Tensor, keep_mask: Tensor, velocity: Tensor | None
) -> BoxBatch:
    """Sort (B, K) candidates by descending `score`, with those in `keep_mask` first and the others marked invalid.

    `geometry` is (B, K, 7) and `label` is (B, K). A `velocity` with no channels becomes None.
    """
    score = score.where(keep_mask, -1)
    if can_fuse(score):
        order = argsort_scores(score)
        score = score.gather(1, order)
    else:  # unlike `argsort`, this exports to ONNX
        score, order = score.sort(descending=True, stable=True)
    velocity = gather_features(velocity, order) if velocity is not None and velocity.shape[2] else None
    return BoxBatch(gather_features(geometry, order), label.gather(1, order), score >= 0, velocity, score)
