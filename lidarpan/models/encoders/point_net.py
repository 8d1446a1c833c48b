"""PointNet layers with max pooling over each voxel, without a dense (voxels, max_points) buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lidarpan.models.layers import ConvNormAct, update_running_statistics
from lidarpan.models.precision import disable_autocast
from lidarpan_ops.scatter import Groups, take_rows
from lidarpan_ops.voxelize import Voxels


class WeightedLinearBlock(ConvNormAct):
    """Linear, BatchNorm and ReLU, where each row has a weight in the batch statistics: its number of duplicates."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(nn.Linear(in_channels, out_channels, bias=False), nn.BatchNorm1d, 0)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:  # type: ignore[override]
        """Apply the block to (N, C) `x`, where row i counts `counts[i]` times in the batch statistics."""
        norm = self.norm
        weight = self.layer.weight
        if norm is None or not norm.training:
            return super().forward(x)
        # Derive the output statistics from the input's, which has fewer channels, and fuse the norm into the weight.
        with disable_autocast():
            total_count = counts.sum()
            row_weights = counts / total_count.clamp(min=1)
            input_mean = row_weights @ x.float()
            centered = x - input_mean
            mean = weight @ input_mean
            variance = (weight @ (centered.T * row_weights @ centered) * weight).sum(1).clamp(min=0)
            pooled_mean, scale = update_running_statistics(norm, total_count, mean, variance)
        return nn.functional.linear(centered, weight * scale[:, None], norm.bias + (mean - pooled_mean) * scale).relu_()


class PointNet(nn.ModuleList):
    """Each layer but the last computes half of its channels per point. The other half is their maximum over the voxel.

    With `empty_slots`, a voxel with fewer than `max_points` points is padded with all-zero points.
    """

    def __init__(self, in_channels: int, widths: Sequence[int], max_points: int | None, *, empty_slots: bool) -> None:
        output_widths = [*(-(-width // 2) for width in widths[:-1]), widths[-1]]
        input_widths = [in_channels, *(2 * width for width in output_widths[:-1])]
        super().__init__(map(WeightedLinearBlock, input_widths, output_widths))
        self.max_points = max_points
        self.empty_slots = empty_slots

    def forward(self, inputs: Tensor, voxels: Voxels) -> Tensor:
        """Encode (N, C) point `inputs` into one feature vector for each of `voxels`."""
        voxel_indices = voxels.points.rows.where(voxels.compute_keep_mask(self.max_points), -1)
        voxel_count = voxels.level.voxel_count
        groups = voxels.points
        counts = (voxel_indices >= 0).float()
        # On the CPU, compaction needs no synchronization, and half of a scan may be outside the grid.
        should_compact = inputs.is_cpu and voxels.level.capacities is None
        if should_compact:
            kept_indices = (voxel_indices >= 0).nonzero()[:, 0]
            x = take_rows(inputs, kept_indices)
            voxel_indices = voxel_indices[kept_indices]
            counts = counts[kept_indices]
        else:
            x = inputs.where(voxel_indices[:, None] >= 0, 0)
        if self.empty_slots and self.max_points:  # one extra row per voxel represents all of its empty slots
            empty_slot_counts = self.max_points - voxels.count_points(self.max_points)
            if voxels.valid_point_count is not None:
                empty_slot_counts = empty_slot_counts.where(voxels.level.keys >= 0, 0)
            padding_voxel_indices = torch.arange(
                voxel_count, dtype=voxel_indices.dtype, device=voxel_indices.device
            ).where(empty_slot_counts > 0, -1)
            x = nn.functional.pad(x, (0, 0, 0, voxel_count))
            voxel_indices = torch.cat([voxel_indices, padding_voxel_indices])
            counts = torch.cat([counts, empty_slot_counts])
        if should_compact or self.max_points:
            groups = Groups.from_indices(voxel_indices, voxel_count)
        *hidden_blocks, last_block = self
        for block in hidden_blocks:
            x = block(x, counts)
            x = torch.cat([x, groups.spread(groups.max(x))], 1)
        return groups.max(last_block(x, counts))
