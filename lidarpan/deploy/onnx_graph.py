"""The exported computations: a network from raw points to the candidate boxes before NMS, and its second stage."""

from collections.abc import Mapping, Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from lidarpan.deploy.runtime.refinement import BEV_FEATURES, POINT_FEATURES
from lidarpan.inference.ego import EgoRegion
from lidarpan.inference.preprocessing import AlignmentTensors, compute_labeled_mask, normalize_raw_points
from lidarpan.models.heads.detection import sort_boxes_by_score
from lidarpan.models.heads.refinement import BoxRefinement
from lidarpan.models.heads.suppression import SuppressingHead
from lidarpan.models.layers import fuse_batch_norms
from lidarpan.models.necks.pillar_context import DenseHeightCompressionConv
from lidarpan.models.necks.pyramid import HeightCompressionConv
from lidarpan.models.network import Network
from lidarpan.models.spec import ModelSpec
from lidarpan.structures.batch import BoxBatch
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.reference.mode import DynamicCapacities, ReferenceMode

BOX_OUTPUTS = ("boxes", "scores", "labels", "velocity")
RAW_OUTPUT_PREFIX = "raw/"
"""Name prefix of a box head's raw maps. They are outputs only during verification."""
_FIXED_OUTPUTS = (
    *BOX_OUTPUTS,
    *("boxes_cut", "voxels_cut", "overflow", POINT_FEATURES, BEV_FEATURES),
    *("semantic", "probabilities", "all_probabilities", "to_centre", "thing", "bev"),
)


def is_point_value_output(name: str) -> bool:
    """Return whether the output `name` is one of a model's `point_values`, which are NaN for points in no voxel."""
    return name not in _FIXED_OUTPUTS and not name.startswith(RAW_OUTPUT_PREFIX)


def is_ego_masked_in_graph(spec: ModelSpec) -> bool:
    """Return whether the graph of `spec` masks the ego vehicle. If the caller transforms the scan, it also masks it."""
    return not (spec.model.finds_ground or spec.model.quarter_turns)


def _build_box_outputs(boxes: BoxBatch, is_padded: bool) -> dict[str, Tensor]:
    assert boxes.score is not None
    boxes = sort_boxes_by_score(boxes.geometry, boxes.label, boxes.score, boxes.valid, boxes.velocity)
    columns = (boxes.geometry, boxes.score, boxes.label.int(), boxes.velocity)
    outputs = {name: column[0] for name, column in zip(BOX_OUTPUTS, columns, strict=True) if column is not None}
    if is_padded:
        return outputs
    valid_indices = boxes.valid[0].nonzero()[:, 0]
    return {name: column.index_select(0, valid_indices) for name, column in outputs.items()}


def compute_outputs(network: Network, points: Tensor, capacities: Capacities | None = None) -> dict[str, Tensor]:
    """Return the ONNX outputs by name, from `network` on (N, 5 + K) `points` in the model's frame.

    With fixed `capacities`, the candidates end in padding rows whose score is -1.
    """
    spec = network.spec
    ego_region = EgoRegion(spec.sensor.ego_half_size if is_ego_masked_in_graph(spec) else (0, 0))
    alignment = AlignmentTensors.from_arrays(np.eye(4), np.eye(4), ego_region)
    batch = alignment.build_batch(normalize_raw_points(points, spec), spec)
    features = network.extract_features(batch, network.build_voxel_indices(batch, capacities))
    head_outputs = network.run_heads(features)
    decoded = network.decode_outputs(head_outputs, features, apply_nms=False)
    raw_outputs: dict[str, Tensor] = {}
    for task, maps in head_outputs.items():
        if isinstance(network.heads[task], SuppressingHead):
            tensors = [part for part in (maps if isinstance(maps, tuple) else [maps]) if isinstance(part, Tensor)]
            raw_outputs |= {f"{RAW_OUTPUT_PREFIX}{task}/{index}": tensor for index, tensor in enumerate(tensors)}

    outputs: dict[str, Tensor | None] = {}
    if decoded.boxes is not None:
        is_padded = capacities is not None and not isinstance(capacities, DynamicCapacities)
        outputs |= {**_build_box_outputs(decoded.boxes, is_padded), "boxes_cut": decoded.boxes_truncated}
    if getattr(network.encoder.settings, "max_voxels", None):
        outputs["voxels_cut"] = (
            torch.tensor(False) if features.voxels.is_truncated is None else features.voxels.is_truncated
        )
    if decoded.probabilities is not None:
        is_labeled = compute_labeled_mask(batch, spec)
        outputs["semantic"] = decoded.probabilities.argmax(1).where(is_labeled, -1).int()
        outputs["probabilities"] = decoded.probabilities.where(is_labeled[:, None], 0)
        outputs["all_probabilities"] = decoded.probabilities
    outputs |= {
        "to_centre": decoded.center_offsets,
        "thing": decoded.thing_logits,
    }
    outputs |= {**decoded.point_values, "bev": None if decoded.bev is None else decoded.bev[0]}
    if network.refinement is not None:
        outputs[POINT_FEATURES] = features.voxels.points.spread(features.voxel_features)
        outputs[BEV_FEATURES] = features.bev
    outputs |= raw_outputs
    return {name: tensor for name, tensor in outputs.items() if tensor is not None}


def _to_dense_height_compression(sparse: HeightCompressionConv) -> DenseHeightCompressionConv:
    weight = sparse.layer.weight
    dense = DenseHeightCompressionConv(weight.shape[3], weight.shape[4], weight.shape[2], sparse.layer.window.stride[0])
    dense.layer.weight.data = weight.data.permute(4, 2, 3, 1, 0).flatten(1, 2)
    dense.norm = sparse.norm
    return dense


class ExportableNetwork(nn.Module):
    """A copy of `network` that uses only standard ONNX operators.

    With `buffer_sizes`, those of `Capacities`, every shape is fixed and there is an "overflow" output.
    """

    def __init__(self, network: Network, buffer_sizes: Sequence[int] | None = None) -> None:
        super().__init__()
        self.network = deepcopy(network).cpu()
        self.buffer_sizes = buffer_sizes
        for name, module in list(self.network.named_modules()):
            # On pillars, the runtime's dense convolution is faster.
            if type(module) is HeightCompressionConv and module.layer.window.kernel[2] == 1:
                self.network.set_submodule(name, _to_dense_height_compression(module))
        fuse_batch_norms(self.eval())
        self.requires_grad_(False)

    def forward(self, points: Tensor) -> dict[str, Tensor]:
        capacities = DynamicCapacities() if self.buffer_sizes is None else Capacities()
        capacities.buffer_sizes = list(self.buffer_sizes or ())
        with ReferenceMode(static_shapes=self.buffer_sizes is not None):
            outputs = compute_outputs(self.network, points, capacities)
        if self.buffer_sizes is None:
            return outputs
        overflow = (torch.stack(capacities.required_counts) > torch.tensor(self.buffer_sizes, dtype=torch.int32)).any()
        return {"overflow": overflow, **outputs}


def compute_refined_probabilities(refinement: BoxRefinement, inputs: Mapping[str, Tensor]) -> Tensor:
    """Return the (P, classes) probabilities after `refinement`, for the `inputs` of `build_refinement_inputs`."""
    box_indices = inputs["box_indices"]
    logits = refinement.predict_logits(
        inputs["boxes"][None], inputs["bev_features"], inputs["xyz"], inputs["point_features"], box_indices
    )
    return inputs["first_stage"] + refinement.compute_probability_change(inputs["first_stage"], *logits, box_indices)


class ExportableRefinement(nn.Module):
    """A copy of the second stage `refinement` that uses only standard ONNX operators."""

    def __init__(self, refinement: BoxRefinement) -> None:
        super().__init__()
        self.refinement = deepcopy(refinement).cpu().requires_grad_(False)
        self.eval()

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        with ReferenceMode(static_shapes=True):
            return compute_refined_probabilities(self.refinement, inputs)
