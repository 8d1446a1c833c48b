"""Triton-only operators that turn a network's outputs for one scan into its final boxes and labels.

`lidarpan.inference.pipeline` has their plain forms.
"""

import torch
from torch import Tensor

from lidarpan_ops.registry import register_operator


@register_operator("results")
def select_boxes(
    geometry: Tensor,
    score: Tensor,
    valid: Tensor,
    min_score: Tensor,
    model_from_leveled: Tensor,
    ego_region: Tensor,
    min_overlap: float,
    max_mount_height: float,
) -> tuple[Tensor, Tensor]:
    """Return two (K,) masks of the `valid` boxes whose `score` reaches `min_score`: those that are not on the ego
    vehicle, and those that overlap it in the BEV by more than `min_overlap` of the smaller area.
    """
    return valid.new_empty(valid.shape), valid.new_empty(valid.shape)


@register_operator("results")
def compute_bounds_mask(points: Tensor, batch_index: Tensor, bounds: list[float]) -> Tensor:
    """Return an (N,) mask of the `points` with a `batch_index` in the half-open `bounds`: low and high x, y and z."""
    return points.new_empty(points.shape[0], dtype=torch.bool)


@register_operator("results")
def mask_labels(semantic: Tensor, probabilities: Tensor, is_labeled: Tensor) -> tuple[Tensor, Tensor]:
    """Return (N,) `semantic` with -1 outside `is_labeled`, and each label's entry in `probabilities`, or 0."""
    return semantic.new_empty(semantic.shape), semantic.new_empty(semantic.shape, dtype=torch.float32)


@register_operator("results")
def renumber_instances(instance: Tensor, keep_mask: Tensor) -> Tensor:
    """Renumber (N,) `instance`: the boxes in `keep_mask` get ids from 1, and all others follow without gaps."""
    return instance.new_empty(instance.shape, dtype=torch.int32)
