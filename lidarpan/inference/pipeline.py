"""All computation of `Predictor` on the device, from a scan's raw points to the final boxes and labels."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lidarpan.inference.preprocessing import (
    EGO_OVERLAP_THRESHOLD,
    MAX_MOUNT_HEIGHT,
    AlignmentTensors,
    compute_labeled_mask,
    is_at_ego_height,
)
from lidarpan.inference.transfer import PackedTensors
from lidarpan.inference.tta import predict_with_tta
from lidarpan.models.network import Network
from lidarpan.models.parts import Decoded
from lidarpan.structures import IGNORE
from lidarpan.structures.batch import BoxBatch, CameraBatch
from lidarpan_ops import results
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.registry import uses_triton
from lidarpan_ops.replay import Replays


class PipelineOutput(NamedTuple):
    decoded: Decoded
    host_outputs: PackedTensors
    """The tensors of `decoded` that every prediction needs on the host, and "ego_overlap", the mask of `select_boxes`.
    Box fields have no batch dimension, and the name of a point value starts with "/"."""

    def to_arrays(self, point_count: int) -> dict[str, np.ndarray]:
        """Return `host_outputs` on the host, without the padding after the first `point_count` points."""
        names = ["semantic", "instance", "confidence", *(f"/{name}" for name in self.decoded.point_values)]
        return self.host_outputs.to_arrays(dict.fromkeys(names, point_count))


def mask_labels(decoded: Decoded, is_labeled: Tensor) -> Decoded:
    """Reset the per-point outputs of `decoded` outside (N,) `is_labeled`, and set its `confidence`.

    Instances from boxes alone are kept.
    """
    semantic = decoded.semantic
    probabilities = decoded.probabilities
    instance = decoded.instance
    if instance is not None and (semantic is not None or decoded.thing_logits is not None):
        instance = instance * is_labeled
    point_values = {
        name: values.where(is_labeled if values.ndim == 1 else is_labeled[:, None], math.nan)
        for name, values in decoded.point_values.items()
    }
    confidence = None
    if semantic is not None and probabilities is not None and uses_triton(semantic):
        semantic, confidence = results.mask_labels(semantic, probabilities, is_labeled)
    elif semantic is not None:
        semantic = semantic.where(is_labeled, IGNORE)
        if probabilities is not None:
            confidence = probabilities.gather(1, semantic.clamp(min=0).long()[:, None])[:, 0]
            confidence = confidence.float().where(semantic >= 0, 0)
    return replace(decoded, semantic=semantic, instance=instance, point_values=point_values, confidence=confidence)


def select_boxes(
    boxes: BoxBatch, min_score: Tensor, alignment: AlignmentTensors, masks_ego: bool
) -> tuple[Tensor, Tensor]:
    """Return two (K,) masks of one scan's valid `boxes` that reach the scalar `min_score`.

    The first has those that are not on the ego vehicle of `alignment`, and the second those that overlap it in the BEV.
    Without `masks_ego`, there is no ego vehicle.
    """
    assert boxes.score is not None
    geometry = boxes.geometry[0]
    if masks_ego and uses_triton(geometry):
        ego_arguments = alignment.model_from_leveled, alignment.ego_region, EGO_OVERLAP_THRESHOLD, MAX_MOUNT_HEIGHT
        return results.select_boxes(geometry.float(), boxes.score[0].float(), boxes.valid[0], min_score, *ego_arguments)
    is_selected = boxes.valid[0] & (boxes.score[0] >= min_score)
    if not masks_ego:
        return is_selected, torch.zeros_like(is_selected)
    is_overlapping = is_selected & alignment.compute_ego_overlap_mask(geometry)
    return is_selected & ~(is_overlapping & is_at_ego_height(geometry, alignment.ego_z)), is_overlapping


def renumber_instances(instance: Tensor, keep_mask: Tensor) -> Tensor:
    """Renumber `instance`: the boxes in `keep_mask` get ids from 1, and all other instances follow without gaps."""
    if uses_triton(instance):
        return results.renumber_instances(instance, keep_mask)
    # There is at most one cluster per point.
    is_leading_id = torch.cat([keep_mask.new_ones(1), keep_mask, keep_mask.new_zeros(len(instance))])
    is_other_id = torch.zeros_like(is_leading_id).index_fill_(0, instance.long(), True) & ~is_leading_id
    new_ids = torch.where(
        is_leading_id,
        is_leading_id.cumsum(0, dtype=torch.int32) - 1,
        is_other_id.cumsum(0, dtype=torch.int32) + keep_mask.sum(),
    )
    return new_ids.index_select(0, instance)


def _select_host_outputs(decoded: Decoded) -> dict[str, Tensor]:
    tensors = {
        name: getattr(decoded, name)
        for name in ("semantic", "instance", "confidence", "bev", "boxes_truncated", "voxels_truncated")
    }
    tensors["depth_maps"] = None if decoded.depth_maps is None else decoded.depth_maps.float()
    if decoded.boxes is not None:
        tensors |= {name: tensor[0] for name, tensor in vars(decoded.boxes).items() if tensor is not None}
    tensors |= {f"/{name}": values.float() for name, values in decoded.point_values.items()}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


@dataclass(frozen=True)
class DevicePipeline:
    network: Network
    use_flips: bool

    def __call__(
        self, points: Tensor, parameters: Tensor, *camera_tensors: Tensor, capacities: Capacities | None
    ) -> PipelineOutput:
        """Predict (N, 5 + K) `points`, with the fields of a `CameraBatch` as `camera_tensors` if the scan has images.

        `parameters` holds the flattened fields of `AlignmentTensors`, then the minimum score of a box.
        """
        alignment = AlignmentTensors.from_flat(parameters[:-1])
        spec = self.network.spec
        batch = alignment.build_batch(points, spec, CameraBatch(*camera_tensors) if camera_tensors else None)
        with torch.autocast(points.device.type, torch.float16, enabled=points.is_cuda, cache_enabled=False):
            decoded = predict_with_tta(self.network, batch, capacities, use_flips=self.use_flips)
        if decoded.semantic is not None or decoded.thing_logits is not None or decoded.point_values:
            decoded = mask_labels(decoded, compute_labeled_mask(batch, spec))
        boxes = decoded.boxes
        keep_mask = points.new_zeros(0, dtype=torch.bool)
        ego_outputs = {}
        if boxes is not None:
            keep_mask, ego_outputs["ego_overlap"] = select_boxes(
                boxes, parameters[-1], alignment, spec.model.masks_points
            )
            boxes = replace(boxes, valid=keep_mask[None])
        instance = None if decoded.instance is None else renumber_instances(decoded.instance, keep_mask)
        decoded = replace(decoded, boxes=boxes, instance=instance, center_offsets=None, thing_logits=None)
        is_reused = capacities is not None
        return PipelineOutput(decoded, PackedTensors(_select_host_outputs(decoded) | ego_outputs, is_reused))

    def build_replays(self, device: torch.device) -> Replays[PipelineOutput]:
        """Wrap this pipeline for CUDA graph replay on `device`. Padding points are NaN, and therefore masked."""
        return Replays(lambda *inputs: self(*inputs[:-1], capacities=inputs[-1]), (math.nan, None), device)
