"""Targets of LidarMTL's per-point tasks, derived from a batch's boxes, classes and map, for both losses and metrics.

No function here synchronizes with the device.
"""

import numpy as np
import torch
from torch import Tensor, nn

from lidarpan.structures.batch import Batch, RasterBatch
from lidarpan.structures.ground_classes import GROUND_TYPE_BY_CLASS
from lidarpan.structures.taxonomy import Taxonomy, find_class_indices, normalize_class_name
from lidarpan_ops.boxes import points_in_boxes
from lidarpan_ops.scatter import Groups

DRIVABLE_LAYER = "drivable_area"
BOX_IGNORE_MARGIN = 0.1
"""Meters. Points outside a box but within this margin are neither foreground nor background."""
GROUND_CELL_SIZE = 0.8
GROUND_GRID_SIZE = 256
GROUND_FILL_ITERATIONS = 4
"""The ground height map: cell size in meters, cells per side, and cells extrapolated beyond observed ground."""


def _mask_invalid_targets(values: Tensor, valid_mask: Tensor, batch: Batch) -> Tensor:
    return values.float().where((valid_mask & (batch.batch_index >= 0))[:, None], torch.nan)


def _sample_raster_at_points(raster: RasterBatch, layer: int, batch: Batch) -> Tensor:
    """Return the (N,) values of `layer` of `raster` at the points of `batch`; -1 out of bounds."""
    return raster.sample_points(batch.points, batch.batch_index.clamp(min=0))[:, layer]


def _assign_points_to_boxes(batch: Batch) -> Tensor:
    """Return each point's (N,) box index in `batch`, or -1.

    Past sweeps get -1, because moving objects smear in them.
    """
    assert batch.boxes is not None
    batch_index = batch.batch_index.where(batch.points[:, 4] == 0, -1)
    return points_in_boxes(
        batch.points, batch.boxes.geometry, batch_index, batch.boxes.valid & (batch.boxes.label >= 0)
    )


def _fill_from_neighbors(height: Tensor, observed_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Fill each cell of (B, y, x) `height` outside `observed_mask` with the mean of its observed 8-neighbors."""
    padded = nn.functional.pad(torch.stack([height * observed_mask, observed_mask.float()]), (1, 1, 1, 1))
    horizontal_sum = padded[..., :-2] + padded[..., 1:-1] + padded[..., 2:]
    height_sum, neighbor_count = horizontal_sum[..., :-2, :] + horizontal_sum[..., 1:-1, :] + horizontal_sum[..., 2:, :]
    return height.where(observed_mask, height_sum / neighbor_count.clamp(min=1)), neighbor_count > 0


class PointTargetGenerator(nn.Module):
    """Has a method `compute_<name>` for each built-in name in `point_values`.

    Each returns (N, C) float32 targets for the points of a batch, with NaN where the target is unknown.
    """

    is_ground: Tensor
    may_be_box_class: Tensor

    def __init__(self, taxonomy: Taxonomy) -> None:
        super().__init__()
        is_ground_class = np.array(
            [normalize_class_name(name) in GROUND_TYPE_BY_CLASS for name in taxonomy.classes], bool
        )
        membership = taxonomy.build_membership_matrix(taxonomy.labels)
        any_ground = (membership & is_ground_class).any(1)
        all_ground = ~(membership & ~is_ground_class).any(1)
        # A coarse label with both ground and non-ground classes is ignored. The last entry is for label -1.
        lookup_table = np.append(np.where(any_ground == all_ground, any_ground, -1), -1)
        self.register_buffer("is_ground", torch.from_numpy(lookup_table.astype(np.int8)), persistent=False)
        # (labels + 1, box classes): whether a point with a label may belong to a box class, as an unlabeled one may.
        may_be_box_class = membership @ taxonomy.build_membership_matrix(taxonomy.box_classes).T
        may_be_box_class = np.pad(may_be_box_class, [(0, 1), (0, 0)], constant_values=True)
        self.register_buffer("may_be_box_class", torch.from_numpy(may_be_box_class), persistent=False)
        self.has_ground = bool(is_ground_class.any())
        (layer_index,) = find_class_indices([DRIVABLE_LAYER], taxonomy.map_layers)
        self.drivable_layer = layer_index if layer_index >= 0 else None

    def get_available_targets(self, batch: Batch) -> list[str]:
        """Return the names of the targets that the labels of `batch` determine."""
        has_boxes = batch.boxes is not None
        has_ground = batch.semantic is not None and self.has_ground
        has_drivable = batch.bev is not None and self.drivable_layer is not None
        availability = {"foreground": has_boxes, "part_location": has_boxes, "drivable": has_drivable}
        return [
            name
            for name, is_available in (availability | {"ground": has_ground, "height_above_ground": has_ground}).items()
            if is_available
        ]

    def compute_foreground(self, batch: Batch) -> Tensor:
        """Return (N, 1) targets for `batch`: 1 inside a box, 0 outside every box's margin in the annotated region.

        If a sample does not annotate every box class, 0 also requires a point label that excludes the other classes.
        """
        assert batch.boxes is not None and batch.annotated_region is not None
        in_box = _assign_points_to_boxes(batch) >= 0
        near_box = (
            points_in_boxes(batch.points, batch.boxes.geometry, batch.batch_index, batch.boxes.valid, BOX_IGNORE_MARGIN)
            >= 0
        )
        is_background = (
            ~near_box & (_sample_raster_at_points(batch.annotated_region, 0, batch) == 1) & (batch.points[:, 4] == 0)
        )
        if batch.annotated_classes is not None:
            may_be_unannotated = ~batch.annotated_classes[batch.batch_index.clamp(min=0)]
            if batch.semantic is not None:
                may_be_unannotated &= self.may_be_box_class[batch.semantic]
            is_background &= ~may_be_unannotated.any(1)
        return _mask_invalid_targets(in_box[:, None], in_box | is_background, batch)

    def compute_part_location(self, batch: Batch) -> Tensor:
        """Return (N, 3) intra-box positions for `batch`, from 0 to 1 along length, width and height."""
        assert batch.boxes is not None
        box_indices = _assign_points_to_boxes(batch)
        box = batch.boxes.geometry[batch.batch_index.clamp(min=0), box_indices.clamp(min=0)]
        (x, y, z) = (batch.points[:, :3] - box[:, :3]).unbind(1)
        cos = box[:, 6].cos()
        sin = box[:, 6].sin()
        local_xyz = torch.stack([x * cos + y * sin, y * cos - x * sin, z], 1)
        valid_mask = box_indices >= 0
        if batch.boxes.has_direction is not None:
            valid_mask &= batch.boxes.has_direction[batch.batch_index.clamp(min=0), box_indices.clamp(min=0)]
        return _mask_invalid_targets((local_xyz / box[:, 3:6] + 0.5).clamp(0, 1), valid_mask, batch)

    def compute_drivable(self, batch: Batch) -> Tensor:
        """Return (N, 1) targets for `batch`: 1 on or above the map's drivable area."""
        assert batch.bev is not None and self.drivable_layer is not None
        value = _sample_raster_at_points(batch.bev, self.drivable_layer, batch)
        return _mask_invalid_targets(value[:, None] > 0, value >= 0, batch)

    def compute_ground(self, batch: Batch) -> Tensor:
        """Return (N, 1) targets for `batch`: 1 for points of a ground class."""
        assert batch.semantic is not None
        value = self.is_ground[batch.semantic]
        return _mask_invalid_targets(value[:, None], value >= 0, batch)

    def compute_height_above_ground(self, batch: Batch) -> Tensor:
        """Return (N, 1) heights for `batch`: 0 for ground, else meters above the local mean ground z."""
        on_ground = self.compute_ground(batch) == 1
        z = batch.points[:, 2:3]
        cell = (batch.points[:, :2] / GROUND_CELL_SIZE).floor() + GROUND_GRID_SIZE // 2
        in_bounds = ((cell >= 0) & (cell < GROUND_GRID_SIZE)).all(1) & (batch.batch_index >= 0)
        column, row = cell.int().unbind(1)
        index = ((batch.batch_index * GROUND_GRID_SIZE + row) * GROUND_GRID_SIZE + column).where(in_bounds, 0)
        cells = Groups.from_indices(
            index.where(in_bounds & on_ground[:, 0], -1), batch.batch_size * GROUND_GRID_SIZE**2
        )
        shape = batch.batch_size, GROUND_GRID_SIZE, GROUND_GRID_SIZE
        height = cells.mean(z).view(shape)
        observed_mask = cells.starts.diff().view(shape) > 0
        for _ in range(GROUND_FILL_ITERATIONS):
            height, observed_mask = _fill_from_neighbors(height, observed_mask)
        relative_height = (z - height.flatten()[index, None]).where(~on_ground, 0)
        return _mask_invalid_targets(
            relative_height, on_ground[:, 0] | (in_bounds & observed_mask.flatten()[index]), batch
        )
