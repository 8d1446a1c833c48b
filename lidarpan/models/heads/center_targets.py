"""CenterPoint's training targets and heatmap loss, for all boxes of a batch at once."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lidarpan.models.bev_grid import BevGrid
from lidarpan.structures.batch import Batch, BoxBatch

MAX_BOX_SIZE = (30.0, 5.0)
"""Length and width in meters. A larger box gets the Gaussian of this size, so that windows have a fixed size."""
MIN_RADIUS = 2


def _compute_gaussian_radius(length: Any, width: Any) -> Any:
    """Return the radius in cells by CenterPoint's formula for an overlap of 0.1, as used for its published results."""
    side_sum = length + width
    return (0.01 * side_sum**2 + 0.36 * length * width) ** 0.5 - 0.1 * side_sum


def _compute_window_indices(boxes: BoxBatch, bev_grid: BevGrid, radius: int) -> tuple[Tensor, Tensor]:
    """Return the (W, 2) offsets of a square window, and its (B, M, W) cell indices around each box center, or -1."""
    offsets = torch.arange(-radius, radius + 1, device=boxes.label.device)
    offsets = torch.cartesian_prod(offsets, offsets).reshape(-1, 2)
    center = bev_grid.to_cells(boxes.geometry).floor()
    valid_mask = boxes.valid & (bev_grid.ravel_coordinates(center) >= 0)
    return offsets, bev_grid.ravel_coordinates(center[:, :, None] + offsets).where(valid_mask[:, :, None], -1)


def draw_heatmaps(boxes: BoxBatch, bev_grid: BevGrid, class_count: int) -> Tensor:
    """Draw `boxes` on `bev_grid` as Gaussians that peak at 1, merged by maximum.

    Returns (B, cells, `class_count` + 1) heatmaps. The last channel holds the ignored boxes.
    """
    length = MAX_BOX_SIZE[0] / bev_grid.cell_size[0]
    width = MAX_BOX_SIZE[1] / bev_grid.cell_size[1]
    max_radius = max(int(_compute_gaussian_radius(length, width)), MIN_RADIUS)
    offsets, cell_indices = _compute_window_indices(boxes, bev_grid, max_radius)
    radius = _compute_gaussian_radius(
        boxes.geometry[..., 3:4] / bev_grid.cell_size[0], boxes.geometry[..., 4:5] / bev_grid.cell_size[1]
    )
    radius = radius.floor().clamp(MIN_RADIUS, max_radius)
    gaussians = torch.exp(-offsets.square().sum(1) / (2 * ((2 * radius + 1) / 6) ** 2))
    gaussians = gaussians.where((cell_indices >= 0) & (offsets.abs().amax(1) <= radius), 0)
    scatter_indices = cell_indices.clamp(min=0) * (class_count + 1) + boxes.label[:, :, None] % (class_count + 1)
    maps = gaussians.new_zeros(len(gaussians), bev_grid.cell_count * (class_count + 1))
    return maps.scatter_reduce_(1, scatter_indices.flatten(1), gaussians.flatten(1), "amax").unflatten(
        1, (bev_grid.cell_count, -1)
    )


def assign_heatmap_targets(batch: Batch, bev_grid: BevGrid, class_count: int) -> tuple[Tensor, Tensor]:
    """Return the (B, cells, `class_count`) heatmap targets of `batch` on `bev_grid`, and a negative mask.

    The mask broadcasts against the targets. It is false outside the annotated region, near ignored boxes, and for the
    classes that a sample does not annotate. A `class_count` of 0 computes only a (B, cells, 1) mask of the first two.
    """
    boxes = batch.boxes
    region = batch.annotated_region
    assert boxes is not None and region is not None
    if not class_count:
        boxes = replace(boxes, valid=boxes.valid & (boxes.label < 0))
    target, ignored = draw_heatmaps(boxes, bev_grid, class_count).split([class_count, 1], 2)
    negative_mask = (region.sample_values(bev_grid.compute_cell_centers(target.device)).mT == 1) & (ignored == 0)
    if class_count and batch.annotated_classes is not None:
        negative_mask = negative_mask & batch.annotated_classes[:, None]
    return target, negative_mask


def compute_gaussian_focal_loss(logits: Tensor, target: Tensor, negative_mask: Tensor) -> Tensor:
    """Compute CornerNet's focal loss of each of `logits` against `target` Gaussians that peak at 1.

    Where `negative_mask` is false, only peaks contribute.
    """
    probabilities = logits.sigmoid()
    log_probabilities = nn.functional.logsigmoid(logits)
    positive_term = (1 - probabilities).square() * log_probabilities
    negative_term = (
        (1 - target).square().square() * negative_mask * probabilities.square() * (log_probabilities - logits)
    )
    return -positive_term.where(target == 1, negative_term)


def compute_heatmap_loss(logits: Tensor, batch: Batch, bev_grid: BevGrid) -> Tensor:
    """Return the focal loss of (B, cells, classes) `logits` on `bev_grid`, divided by the peak count of `batch`."""
    target, negative_mask = assign_heatmap_targets(batch, bev_grid, logits.shape[2])
    return compute_gaussian_focal_loss(logits, target, negative_mask).sum() / (target == 1).sum().clamp(min=1)


def assign_regression_cells(boxes: BoxBatch, bev_grid: BevGrid, radius: int) -> Tensor:
    """Return the (B, M, W) indices of the cells of `bev_grid` within `radius` that regress each of `boxes`, or -1.

    A cell near two boxes is assigned to the nearer one.
    """
    _, cell_indices = _compute_window_indices(boxes, bev_grid, radius)
    candidate_mask = (cell_indices >= 0) & (boxes.label >= 0)[:, :, None]
    distance = (bev_grid.unravel_indices(cell_indices) + 0.5 - bev_grid.to_cells(boxes.geometry)[:, :, None]).norm(
        dim=3
    )
    distance = distance.where(candidate_mask, math.inf).flatten(1)
    scatter_indices = cell_indices.clamp(min=0).flatten(1)
    min_distance = distance.new_full((len(cell_indices), bev_grid.cell_count), math.inf).scatter_reduce_(
        1, scatter_indices, distance, "amin"
    )
    return cell_indices.where(
        candidate_mask & (distance == min_distance.gather(1, scatter_indices)).view_as(cell_indices), -1
    )
