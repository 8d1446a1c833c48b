"""Anchor target assignment. Each box is compared only with the anchors of its class in a window around it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lidarpan.models.bev_grid import BevGrid
from lidarpan.models.heads.anchor_shapes import Anchor
from lidarpan.structures.batch import BoxBatch

HEADING_COUNT = 2
HEADING_STEP = 1.57


class AnchorAssignment(NamedTuple):
    anchor_indices: Tensor
    """(B, P) the anchor of each candidate pair, grouped by box."""
    box_indices: Tensor
    """(B, P) the box of each pair."""
    positive_mask: Tensor
    """(B, P) whether the anchor is assigned to that box."""
    background_mask: Tensor
    """(B, anchors) whether the anchor is a negative for every box of its class."""


class AnchorGenerator(nn.Module):
    """Two headings for each class in each cell, indexed by row, column, class and heading.

    As in SECOND, anchors are evenly spaced from one edge of the map to the other, so they are slightly off the cell
    centers.
    """

    shapes: Tensor
    """(classes, 4) center height above the ground, and size. Stored, because the weights depend on these values."""
    configured: Tensor
    """The same for classes with a configured anchor, which overrides `shapes`. Zeros for the other classes."""
    overlaps: Tensor
    x: Tensor
    y: Tensor

    def __init__(
        self, anchors: Sequence[Anchor], is_configured: Sequence[bool], bev_grid: BevGrid, ground_z: float
    ) -> None:
        super().__init__()
        self.bev_grid = bev_grid
        self.ground_z = ground_z
        self.anchors_per_cell = HEADING_COUNT * len(anchors)
        self.register_buffer(
            "shapes", torch.tensor([[config.bottom + config.size[2] / 2, *config.size] for config in anchors])
        )
        self.register_buffer("configured", self.shapes * torch.tensor(is_configured)[:, None], persistent=False)
        iou_thresholds = torch.tensor([[anchor.positive_iou, anchor.negative_iou] for anchor in anchors])
        self.register_buffer("overlaps", iou_thresholds, persistent=False)
        for axis, name in enumerate("xy"):
            low, high = bev_grid.extent[2 * axis : 2 * axis + 2]
            positions = torch.linspace(low, high, bev_grid.shape[axis], dtype=torch.float64)
            self.register_buffer(name, positions.float(), persistent=False)
        # At a larger center distance, the IoU of a box and an anchor is below `negative_iou`.
        max_distance = max(
            max(config.size[:2]) * max(1 - config.negative_iou, (1 / config.negative_iou - 1) / 2, 0.5)
            for config in anchors
        )
        self.window_radius = [
            min(math.ceil(max_distance / bev_grid.cell_size[axis]) + 1, bev_grid.shape[axis]) for axis in range(2)
        ]

    def select_shapes(self) -> Tensor:
        """Return the (classes, 4) rows of `configured` where there is one, and otherwise those of `shapes`."""
        return self.configured.where(self.configured[:, 3:] > 0, self.shapes)

    def generate_boxes(self, indices: Tensor) -> Tensor:
        """Return the (..., 7) boxes of the anchors with flat `indices`."""
        column, row = self.bev_grid.unravel_indices(indices // self.anchors_per_cell).unbind(-1)
        xy = torch.stack([self.x[column], self.y[row]], -1)
        yaw = indices[..., None] % HEADING_COUNT * HEADING_STEP
        shapes = self.select_shapes()[indices % self.anchors_per_cell // HEADING_COUNT]
        return torch.cat([xy, shapes[..., :1] + self.ground_z, shapes[..., 1:], yaw], -1)

    def _compute_axis_overlaps(
        self, axis: int, center: Tensor, span: Tensor, anchor_span: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (B, M, W) window indices along `axis`, and the anchors' box overlaps and spans per heading."""
        positions = (self.x, self.y)[axis]
        radius = self.window_radius[axis]
        last_index = len(positions) - 1
        nearest_index = (
            ((center - positions[0]) / (positions[last_index] - positions[0]).clamp(min=1e-6) * last_index)
            .round()
            .long()
        )
        index = nearest_index[..., None] + torch.arange(-radius, radius + 1, device=center.device)
        anchor_position = positions[index.clamp(0, last_index)][..., None]
        half_span = anchor_span[:, :, None] / 2
        low = anchor_position - half_span
        high = anchor_position + half_span
        overlap = high.minimum((center + span / 2)[..., None, None]) - low.maximum((center - span / 2)[..., None, None])
        return (
            index.clamp(0, last_index),
            overlap.clamp(min=0) * ((index >= 0) & (index <= last_index))[..., None],
            high - low,
        )

    def assign_targets(self, boxes: BoxBatch) -> AnchorAssignment:
        """Assign anchors to `boxes` by the BEV IoU of their nearest axis-aligned boxes.

        The anchors with a box's highest IoU are positive even if that IoU is below the threshold.
        """
        bev_grid = self.bev_grid
        geometry = boxes.geometry
        label = boxes.label.clamp(min=0)
        valid_mask = boxes.valid & (boxes.label >= 0) & (bev_grid.ravel_coordinates(bev_grid.to_cells(geometry)) >= 0)
        is_along_y = ((geometry[..., 6:] + math.pi / 2) % math.pi - math.pi / 2).abs() >= math.pi / 4
        spans = geometry[..., 3:5].flip(2).where(is_along_y, geometry[..., 3:5])
        sizes = self.select_shapes()[label][..., 1:3]
        columns, overlap_x, span_x = self._compute_axis_overlaps(0, geometry[..., 0], spans[..., 0], sizes)
        rows, overlap_y, span_y = self._compute_axis_overlaps(1, geometry[..., 1], spans[..., 1], sizes.flip(2))
        intersection = overlap_y[:, :, :, None] * overlap_x[:, :, None]
        areas = span_y[:, :, :, None] * span_x[:, :, None] + spans.prod(2)[..., None, None, None]
        iou = intersection / (areas - intersection).clamp(min=1e-6)
        iou[:, :, self.window_radius[1], self.window_radius[0]].clamp_(
            min=1e-6
        )  # for a small box that lies between anchors
        iou = iou.flatten(2) * valid_mask[..., None]
        cell_indices = rows[:, :, :, None] * bev_grid.shape[0] + columns[:, :, None]
        first_anchor_indices = cell_indices * self.anchors_per_cell + HEADING_COUNT * label[..., None, None]
        anchor_indices = (
            first_anchor_indices[..., None] + torch.arange(HEADING_COUNT, device=first_anchor_indices.device)
        ).flatten(1)
        box_indices = torch.arange(iou.shape[1], device=iou.device)[:, None].expand_as(iou).flatten(1)

        def reduce_max_per_anchor(values: Tensor) -> Tensor:
            """Return the (B, anchors) maximum of the pair `values` of each anchor, or 0."""
            maxima = values.new_zeros(len(values), bev_grid.cell_count * self.anchors_per_cell)
            return maxima.scatter_reduce_(1, anchor_indices, values.flatten(1), "amax")

        positive_iou, negative_iou = self.overlaps[label].split(1, 2)
        candidate_mask = (iou >= positive_iou) | ((iou == iou.amax(2, keepdim=True)) & (iou > 0))
        anchor_state = reduce_max_per_anchor(2 * candidate_mask.int() + (iou >= negative_iou))
        iou = iou.flatten(1)
        priority = (iou.shape[1] - box_indices.int()) * (
            (iou == reduce_max_per_anchor(iou).gather(1, anchor_indices)) & (iou > 0)
        )  # first box wins ties
        positive_mask = (
            (anchor_state.gather(1, anchor_indices) >= 2)
            & (priority > 0)
            & (priority == reduce_max_per_anchor(priority).gather(1, anchor_indices))
        )
        return AnchorAssignment(anchor_indices, box_indices, positive_mask, anchor_state == 0)
