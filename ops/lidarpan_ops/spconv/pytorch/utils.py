"""Voxelization into zero-padded blocks of points.

It uses torch operators only, because the parallel numba kernels of `lidarpan_ops.voxelize` are not fork-safe.
"""

from collections.abc import Sequence
from math import floor, prod

import torch
from torch import Tensor


class PointToVoxel:
    """Groups points by voxel, with voxels in order of their first point.

    `vsize_xyz` is the voxel size and `coors_range_xyz` the minimum corner followed by the maximum corner, in meters.
    Points have `num_point_features` columns, starting with those coordinates. The first `max_num_voxels` voxels and the
    first `max_num_points_per_voxel` points of each are kept. Results are on the device of the points, whatever `device`
    is.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        self.ndim = len(vsize_xyz)
        if len(coors_range_xyz) != 2 * self.ndim:
            raise ValueError(f"coors_range_xyz has {len(coors_range_xyz)} values; expected {2 * self.ndim}")
        if min(max_num_voxels, max_num_points_per_voxel) < 1:
            raise ValueError(f"{max_num_voxels=} and {max_num_points_per_voxel=} must be positive")
        self._voxel_size = torch.tensor([float(size) for size in vsize_xyz], dtype=torch.float32)
        self._low, high = torch.tensor([float(bound) for bound in coors_range_xyz], dtype=torch.float32).chunk(2)
        cell_counts = (high - self._low) / self._voxel_size
        if not (cell_counts >= 0.5).all() or not prod(cell_counts.tolist()) < 2**62:
            raise ValueError(f"{vsize_xyz=} and {coors_range_xyz=} must give a grid of 1 to 2^62 cells")
        self.grid_size = [floor(count + 0.5) for count in reversed(cell_counts.tolist())]
        """Cell counts along z, y and x."""
        self.num_point_features = num_point_features
        self.max_num_voxels = max_num_voxels
        self.max_num_points_per_voxel = max_num_points_per_voxel
        self.device = torch.device(device)

    def __call__(self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False) -> tuple[Tensor, ...]:
        """Return the first three results of `generate_voxel_with_id(pc, clear_voxels, empty_mean)`."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Voxelize the (N, F) points `pc`.

        Returns (M, max_num_points_per_voxel, F) float32 points, (M, 3) int32 coordinates in z, y, x order, (M,) int32
        point counts, and the (N,) voxel index of each point, or -1. Unused slots hold the voxel's mean point if
        `empty_mean`, and otherwise zeros, whatever `clear_voxels` is.
        """
        if pc.ndim != 2 or pc.shape[1] != self.num_point_features or pc.shape[1] < self.ndim:
            raise ValueError(
                f"pc has shape {tuple(pc.shape)}; expected (N, {self.num_point_features=}) with {self.ndim} coordinates"
            )
        points = pc.detach().float()
        cells = ((points[:, : self.ndim] - self._low.to(pc.device)) / self._voxel_size.to(pc.device)).floor().flip(1)
        point_indices = ((cells >= 0) & (cells < cells.new_tensor(self.grid_size))).all(1).nonzero()[:, 0]
        strides = point_indices.new_tensor([prod(self.grid_size[axis + 1 :]) for axis in range(self.ndim)])
        sorted_keys, order = (cells[point_indices].long() * strides).sum(1).sort(stable=True)
        point_indices = point_indices[order]

        # A group is a run of equal keys. The sort is stable, so each group starts with its first point.
        _, groups, group_sizes = sorted_keys.unique_consecutive(return_inverse=True, return_counts=True)
        group_starts = group_sizes.cumsum(0) - group_sizes
        first_points = point_indices[group_starts]
        kept_groups = first_points.argsort()[: self.max_num_voxels]
        voxel_of_group = torch.full_like(group_sizes, -1)
        voxel_of_group[kept_groups] = torch.arange(len(kept_groups), device=pc.device)
        voxel_indices = voxel_of_group[groups]
        slots = torch.arange(len(groups), device=pc.device) - group_starts[groups]
        keep_mask = (voxel_indices >= 0) & (slots < self.max_num_points_per_voxel)

        voxels = points.new_zeros(len(kept_groups), self.max_num_points_per_voxel, pc.shape[1])
        voxels[voxel_indices[keep_mask], slots[keep_mask]] = points[point_indices[keep_mask]]
        counts = group_sizes[kept_groups].clamp(max=self.max_num_points_per_voxel)
        if empty_mean:
            is_used = torch.arange(voxels.shape[1], device=pc.device) < counts[:, None]
            voxels = voxels.where(is_used[..., None], voxels.sum(1, keepdim=True) / counts[:, None, None])
        point_voxel_indices = point_indices.new_full((len(pc),), -1).index_copy_(0, point_indices, voxel_indices)
        return voxels, cells[first_points[kept_groups]].int(), counts.int(), point_voxel_indices


def gather_features_by_pc_voxel_id(seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0) -> Tensor:
    """Return the (N, ...) rows `pc_voxel_id` of (M, ...) `seg_res_features`, with `invalid_value` for index -1."""
    invalid_row = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, invalid_row])[pc_voxel_id.to(seg_res_features.device)]
