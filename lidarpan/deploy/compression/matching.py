"""The distance between the outputs of two networks with the same heads and grid, as a sum of squared residuals.

Distillation minimizes that sum, and pruning estimates its curvature. Probabilities enter as square roots, whose
squared distance (Hellinger's) is proportional to the KL divergence between close distributions.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lidarpan.deploy.compression.widths import find_prunable_parts
from lidarpan.models.heads.anchor import AnchorHead
from lidarpan.models.heads.bev_map import MapHead
from lidarpan.models.heads.center import CenterHead
from lidarpan.models.heads.instance import CenterOffsetHead
from lidarpan.models.heads.semantic import BevSemanticHead, PointSemanticHead
from lidarpan.models.network import Network
from lidarpan.models.parts import Features
from lidarpan.models.spec import REFINEMENT

type Residuals = dict[str, Tensor]

CLASS_WEIGHT = 4.0
TEMPERATURE = 2.5
"""Divides class logits, so that the classes which the original rejects contribute to the gradient too."""
CLASS_BALANCE = 0.6
"""A class is weighted by its total in the batch to the negative of this power, because mIoU weights classes equally."""
POINT_COUNT_POWER = 0.7
"""A voxel is weighted by its point count to this power. Scores count points, but 1 would neglect distant voxels."""
BOX_WEIGHT = 0.25
OFFSET_WEIGHT = 0.05
THING_WEIGHT = 0.25
MAP_WEIGHT = 2.0
MIN_BOX_PROBABILITY = 0.1
BACKGROUND_BOX_WEIGHT = 1e-3
"""Above 0, so that the channels of box branches are ranked even on frames without objects."""
MIN_HEAT_ENERGY = 4.0
"""A floor on the sum of a heatmap's squared probabilities, which normalizes it. One clear vehicle has about 2."""
MIN_CLASS_COUNT = 50
"""Added to a class's row count, so that a few misclassified rows do not get the weight of a whole class."""


def _normalize_weights(weights: Tensor, min_total: float = 1.0) -> Tensor:
    """Return the factors on residuals that make their squared sum a mean with `weights`."""
    return (weights / weights.sum().clamp(min=min_total)).sqrt()


def _compare_binary_logits(logits: Tensor, targets: Tensor) -> Tensor:
    actual, expected = ((nn.functional.logsigmoid(torch.stack([x, -x])) / 2).exp() for x in (logits, targets))
    return (actual - expected) * (2 / max(logits.numel(), 1)) ** 0.5


def _compare_class_logits(logits: Tensor, targets: Tensor, row_weights: Tensor) -> Residuals:
    """Compare (N, classes) `logits` with `targets`. The (N,) `row_weights` are multiplied by class weights."""
    probabilities = targets.softmax(1)
    class_totals = row_weights @ probabilities + MIN_CLASS_COUNT * row_weights.mean()
    weights = row_weights * (probabilities @ class_totals**-CLASS_BALANCE)
    actual, expected = (((x / TEMPERATURE).log_softmax(1) / 2).exp() for x in (logits, targets))
    scales = (2 * TEMPERATURE * CLASS_WEIGHT) ** 0.5 * _normalize_weights(weights)
    return {"classes": (actual - expected) * scales[:, None]}


def _compare_detections(outputs: Tensor, targets: Tensor, class_count: int) -> Residuals:
    """Compare (B, cells, channels) maps whose first `class_count` channels are logits, and the others box codes."""
    expected = targets[..., :class_count].sigmoid()
    scores = expected.amax(2, keepdim=True)
    cell_weights = scores.square() * torch.where(scores > MIN_BOX_PROBABILITY, 1.0, BACKGROUND_BOX_WEIGHT)
    weights = _normalize_weights(cell_weights, MIN_HEAT_ENERGY)
    heat_norm = expected.square().sum().clamp(min=MIN_HEAT_ENERGY).sqrt()
    # asinh discounts errors in large values, such as confident direction logits.
    box_differences = outputs[..., class_count:].asinh() - targets[..., class_count:].asinh()
    return {
        "heat": (outputs[..., :class_count].sigmoid() - expected) / heat_norm,
        "box": box_differences * (BOX_WEIGHT**0.5 * weights),
    }


def _compare_features(features: Tensor, targets: Tensor) -> Tensor:
    return (features - targets) / targets.norm().clamp(min=1e-6)


def _compare_head_outputs(head: Any, outputs: Tensor, targets: Tensor, point_counts: Tensor | None) -> Residuals:
    if isinstance(head, CenterHead | AnchorHead):
        return _compare_detections(outputs, targets, len(head.build_context.taxonomy.box_classes))
    if isinstance(head, PointSemanticHead | BevSemanticHead):
        row_weights = targets.new_ones(len(targets)) if point_counts is None else point_counts**POINT_COUNT_POWER
        return _compare_class_logits(outputs, targets, row_weights)
    if isinstance(head, MapHead):
        return {"map": MAP_WEIGHT**0.5 * _compare_binary_logits(outputs, targets)}
    if isinstance(head, CenterOffsetHead):
        weights = _normalize_weights(targets[:, 2:].sigmoid(), MIN_CLASS_COUNT)
        return {
            "offset": (outputs[:, :2] - targets[:, :2]) * (OFFSET_WEIGHT**0.5 * weights),
            "thing": THING_WEIGHT**0.5 * _compare_binary_logits(outputs[:, 2], targets[:, 2]),
        }
    return {"values": _compare_features(outputs, targets)}


def list_inference_tasks(network: Network) -> list[str]:
    """Return the heads of `network` that inference runs, and its second stage."""
    tasks = {task for producers in network.producers.values() for task in producers.tasks}
    return [task for task in network.heads if task in tasks] + [REFINEMENT] * (network.refinement is not None)


def compute_task_outputs(network: Network, features: Features, tasks: Iterable[str]) -> dict[str, dict[str, Tensor]]:
    """Return the tensors that are compared for each of `tasks` of `network`, given its `features`.

    Those are the "output" of a prunable head. For other parts they are the input features, which keep their channels.
    """
    prunable_parts = find_prunable_parts(network)
    inputs = {"bev": features.bev, "voxel": features.voxel_features}
    outputs = {}
    for task in tasks:
        if f"heads.{task}" in prunable_parts:
            outputs[task] = {"output": network.heads[task](features).float()}
            if isinstance(network.heads[task], PointSemanticHead):
                outputs[task]["point_counts"] = features.voxels.count_points(None).float()
        else:
            required_names = inputs.keys() if task == REFINEMENT else network.heads[task].required_features
            outputs[task] = {name: inputs[name].float() for name in inputs if name in required_names} or {
                "bev": features.bev.float()
            }
    return outputs


def compute_residuals(network: Network, task: str, outputs: dict[str, Tensor], targets: dict[str, Tensor]) -> Residuals:
    """Return the weighted differences of `outputs` from `targets`, the entries of `task` in `compute_task_outputs`."""
    if "output" in outputs:
        return _compare_head_outputs(
            network.heads[task], outputs["output"], targets["output"], outputs.get("point_counts")
        )
    return {name: _compare_features(outputs[name], targets[name]) for name in outputs}
