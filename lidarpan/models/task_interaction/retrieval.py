"""AOP-Net's Instance-based Feature Retrieval, which recovers for each instance the detail lost to downsampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, log2
from typing import Self

import torch
from torch import Tensor, nn

from lidarpan.models.bev_grid import BevGrid
from lidarpan.models.layers import build_layer_norm_block
from lidarpan.models.parts import Features
from lidarpan.structures import Grid
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.cluster import connected_components
from lidarpan_ops.scatter import Groups, take_rows
from lidarpan_ops.sparse import Level, SparseTensor
from lidarpan_ops.voxelize import pillarize

CLUSTER_CELL_SIZE = 0.25
"""In meters. Voxels of a class form one instance if their predicted centers lie in adjacent pillars of this size."""


def compute_cell_size(grid: Grid, level: Level) -> list[float]:
    """Return the (x, y, z) cell size in meters of `level`, a downsampling of `grid`.

    The stride is rounded to a power of two, because padding may have added a cell to the shape.
    """
    return [grid.voxel[axis] * 2 ** round(log2(grid.shape[axis] / level.shape[axis])) for axis in range(3)]


@dataclass(frozen=True)
class InstanceVoxels:
    """The F voxels that are predicted as foreground."""

    xy: Tensor
    """(F, 2)."""
    batch_index: Tensor
    """(F,); -1 for padding."""
    instance_groups: Groups
    """The voxels grouped by instance id. Ids are below F and not consecutive."""

    @classmethod
    def from_predictions(
        cls,
        features: Features,
        bev_grid: BevGrid,
        class_count: int,
        xy: Tensor,
        center_offsets: Tensor,
        box_labels: Tensor,
    ) -> Self:
        """Cluster the voxels of `features` into instances of `class_count` box classes on `bev_grid`.

        `xy` and `center_offsets` are (V, 2) in meters. `box_labels` is (V,), with -1 for background.
        """
        level = features.voxels.level
        batch_index = level.coordinates()[:, 0]
        group_indices = (batch_index * class_count + box_labels).where(
            (box_labels >= 0) & (bev_grid.compute_batch_cell_indices(xy, batch_index) >= 0), -1
        )
        class_groups = Groups.from_indices(group_indices, level.batch_size * class_count)
        selected_indices = class_groups.order
        capacities = level.capacities
        if capacities is not None or selected_indices.is_cpu:
            selected_indices = selected_indices[
                : features.get_buffer_size(class_groups.starts[-1], expected_count=level.voxel_count // 8)
            ]
        else:  # avoid a synchronization in training: keep every voxel, and size new buffers for all
            capacities = Capacities()
        xy = xy[selected_indices]
        group_indices = group_indices[selected_indices]
        x, y = (ceil(bev_grid.cell_size[axis] * bev_grid.shape[axis] / CLUSTER_CELL_SIZE) for axis in range(2))
        pillars = pillarize(
            nn.functional.pad(xy + center_offsets[selected_indices], (0, 1)),
            bev_grid.origin,
            (CLUSTER_CELL_SIZE, CLUSTER_CELL_SIZE),
            (x, y),
            batch_index=group_indices,
            batch_size=level.batch_size * class_count,
            clamp=True,
            capacities=capacities,
        )
        instance_ids = pillars.points.spread(connected_components(pillars.level)[:, None] + 1)[:, 0] - 1
        return cls(
            xy,
            (group_indices // class_count).where(instance_ids >= 0, -1),
            Groups.from_indices(instance_ids, len(selected_indices)),
        )


class InstancePooling(nn.Module):
    """A VFE layer and an MLP on each instance's cells, followed by max and mean pooling."""

    def __init__(self, in_channels: int, half_width: int) -> None:
        super().__init__()
        self.first = build_layer_norm_block(in_channels, half_width)
        self.second = build_layer_norm_block(2 * half_width, half_width)

    def forward(self, cell_features: Tensor, instance_groups: Groups) -> Tensor:
        x = self.first(cell_features)
        x = self.second(torch.cat([x, instance_groups.spread(instance_groups.max(x))], 1))
        return torch.cat([instance_groups.max(x), instance_groups.mean(x)], 1)


class InstanceRetrieval(nn.Module):
    def __init__(
        self, grid: Grid, bev_grid: BevGrid, stage_widths: Sequence[int], cell_counts: Sequence[int], width: int
    ) -> None:
        super().__init__()
        self.grid = grid
        self.bev_grid = bev_grid
        self.cell_counts = cell_counts
        half_width = -(-width // 2)
        self.out_channels = 2 * half_width * len(cell_counts)
        self.summaries = nn.ModuleList(
            InstancePooling(stage_width + 2 + (2 * half_width if scale else 0), half_width)
            for scale, stage_width in enumerate(stage_widths)
        )

    def select_nearest_cells(
        self, stage: SparseTensor, instances: InstanceVoxels, cell_count: int
    ) -> tuple[Tensor, Groups]:
        """Select the `cell_count` BEV cells of `stage` that are nearest to the centroid of each of `instances`.

        Returns (F, C + 2) cell features (the mean over z, and the offset from the centroid) and their grouping by
        instance. A cell is represented by its last voxel, and belongs to that voxel's instance.
        """
        (x, y, z_size) = stage.level.shape
        (cell_x, cell_y, _) = compute_cell_size(self.grid, stage.level)
        bev_grid = BevGrid(self.bev_grid.origin, (cell_x, cell_y), (x, y))
        instance_groups = instances.instance_groups
        cell_indices = bev_grid.compute_batch_cell_indices(instances.xy, instances.batch_index)
        voxel_indices = torch.arange(len(cell_indices), dtype=torch.int32, device=cell_indices.device)
        representative_indices = voxel_indices.new_full((stage.level.batch_size * bev_grid.cell_count + 1,), -1)
        representative_indices.scatter_reduce_(0, cell_indices + 1, voxel_indices.where(cell_indices >= 0, -1), "amax")
        means = Groups.from_indices(representative_indices[stage.level.keys // z_size + 1], len(cell_indices)).mean(
            stage.features
        )

        centroid = instance_groups.spread(instance_groups.mean(instances.xy))
        offset = bev_grid.to_meters(bev_grid.to_cells(instances.xy).floor() + 0.5) - centroid
        instance_ids = instance_groups.rows.where(representative_indices[cell_indices + 1] == voxel_indices, -1)
        order = offset.norm(dim=1).argsort(stable=True)
        rank = torch.empty_like(voxel_indices).scatter_(
            0, order, Groups.from_indices(instance_ids[order], len(cell_indices)).rank
        )
        return torch.cat([means, offset], 1), Groups.from_indices(
            instance_ids.where(rank < cell_count, -1), len(cell_indices)
        )

    def forward(self, stages: Sequence[SparseTensor], instances: InstanceVoxels) -> Tensor:
        """Pool `stages` for each of `instances`.

        Returns (B × cells, C) features in their BEV cells, and zeros elsewhere.
        """
        instance_features: list[Tensor] = []
        for stage, pooling, cell_count in zip(stages, self.summaries, self.cell_counts, strict=True):
            cell_features, instance_groups = self.select_nearest_cells(stage, instances, cell_count)
            instance_features.append(
                pooling(
                    torch.cat([cell_features, instance_groups.spread(instance_features[-1])], 1)
                    if instance_features
                    else cell_features,
                    instance_groups,
                )
            )
        cell_groups = Groups.from_indices(
            self.bev_grid.compute_batch_cell_indices(instances.xy, instances.batch_index),
            stages[0].level.batch_size * self.bev_grid.cell_count,
        )
        return cell_groups.max(take_rows(torch.cat(instance_features, 1), instances.instance_groups.rows))
