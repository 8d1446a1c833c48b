"""The trainable form of `lidarpan.geometry.box_direction`, which corrects the headings of a detection head."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from lidarpan.geometry import box_direction
from lidarpan.models.losses import masked_mean
from lidarpan.models.parts import Features
from lidarpan.structures.batch import Batch, BoxBatch
from lidarpan_ops.boxes import points_in_boxes
from lidarpan_ops.scatter import Groups

LAYER_SHAPES = ((3, 32), (32, 64), (64 + 3, 128), (128, 64), (64, 1))
CENTER_NOISE = (0.15, 0.08, 0.05)
LOG_SIZE_NOISE = (0.07, 0.04, 0.04)
YAW_NOISE = 0.05
"""Standard deviations, in meters and radians, that make a ground-truth box as inexact as a detected one."""
EXPECTED_BOX_COUNT = 256


def _gather_box_points(batch: Batch, geometry: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return (B × K, P, 3) points of `batch` in the `valid` boxes of (B, K, 7) `geometry`, and each box's count."""
    box_indices = points_in_boxes(batch.points, geometry, batch.batch_index, valid, box_direction.BOX_MARGIN)
    flat_indices = (batch.batch_index * valid.shape[1] + box_indices).masked_fill(box_indices < 0, -1)
    groups = Groups.from_indices(flat_indices, valid.numel())
    counts = groups.starts.diff()
    steps = torch.arange(box_direction.POINTS_PER_BOX, device=counts.device)
    indices = box_direction.select_box_points(groups.starts[:-1], counts, steps).clamp(max=len(groups.order) - 1)
    return batch.points[groups.order[indices], :3], counts


class DirectionClassifier(nn.Module):
    noise: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*shape) for shape in LAYER_SHAPES)
        self.register_buffer("noise", torch.tensor([*CENTER_NOISE, *LOG_SIZE_NOISE, YAW_NOISE]), persistent=False)

    def get_layers(self) -> box_direction.Layers:
        return [(layer.weight, layer.bias) for layer in self.layers]

    def compute_box_losses(self, local_xyz: Tensor, size: Tensor) -> Tensor:
        """Return the (K,) logistic losses of boxes of (K, 3) `size` whose (K, P, 3) `local_xyz` face +x."""
        shift, log_scale, yaw = (torch.randn(len(size), 7, device=size.device) * self.noise).split([3, 3, 1], 1)
        local_xyz = box_direction.rotate_into_boxes(local_xyz + shift[:, None], yaw[:, 0], torch)
        logits = box_direction.compute_direction_logits(local_xyz, size * log_scale.exp(), self.get_layers(), torch)
        return nn.functional.softplus(-logits.float())

    def loss(self, batch: Batch) -> Tensor:
        """Return the mean loss over the ground-truth boxes of `batch` that have points and a reliable heading."""
        boxes = batch.boxes
        assert boxes is not None
        if not len(batch.points):
            return batch.points.new_zeros(())
        xyz, counts = _gather_box_points(batch, boxes.geometry, boxes.valid)
        geometry = boxes.geometry.flatten(0, 1)
        local_xyz = box_direction.rotate_into_boxes(xyz - geometry[:, None, :3], geometry[:, 6], torch)
        has_direction = (boxes.valid if boxes.has_direction is None else boxes.has_direction) & (boxes.label >= 0)
        return masked_mean(self.compute_box_losses(local_xyz, geometry[:, 3:6]), has_direction.flatten() & (counts > 0))

    def forward(self, boxes: BoxBatch, features: Features) -> BoxBatch:
        """Return `boxes`, whose valid rows come first, reversed where the points of `features` show their rear."""
        row_count = features.get_buffer_size(boxes.valid.sum(1).max(), EXPECTED_BOX_COUNT)
        if not (row_count and len(features.batch.points)):
            return boxes
        geometry = boxes.geometry[:, :row_count]
        xyz, counts = _gather_box_points(features.batch, geometry, boxes.valid[:, :row_count])
        yaw = box_direction.correct_yaws(xyz, geometry.flatten(0, 1), counts, self.get_layers(), torch)
        corrected = boxes.geometry.clone()
        corrected[:, :row_count, 6] = yaw.view(geometry.shape[:2])
        return replace(boxes, geometry=corrected)


def copy_direction_layers(model: nn.Module) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the weight and bias of each layer of the direction classifier in `model`, or no layers if it has none."""
    classifier = next((module for module in model.modules() if isinstance(module, DirectionClassifier)), None)
    layers = [] if classifier is None else classifier.get_layers()
    return [(weight.numpy(force=True).copy(), bias.numpy(force=True).copy()) for weight, bias in layers]
