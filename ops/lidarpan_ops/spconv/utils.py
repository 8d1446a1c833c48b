"""Voxel generators for NumPy points. They are safe in forked data loader workers."""

from collections.abc import Sequence

import numpy as np
import torch

from lidarpan_ops.spconv import tensorview
from lidarpan_ops.spconv.pytorch.utils import PointToVoxel


def _generate_voxels(generator: PointToVoxel, points: np.ndarray, empty_mean: bool) -> list[np.ndarray]:
    return [result.numpy() for result in generator(torch.from_numpy(np.array(points)), empty_mean=empty_mean)]


class Point2VoxelCPU3d:
    """spconv 2's CPU generator. The parameters are those of `PointToVoxel`."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        self._generator = PointToVoxel(
            vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel
        )
        self.grid_size = self._generator.grid_size

    def point_to_voxel(self, points: tensorview.Tensor, clear_voxels: bool = True) -> tuple[tensorview.Tensor, ...]:
        """Return the results of `PointToVoxel` for (N, F) `points`. `clear_voxels` has no effect."""
        return tuple(map(tensorview.Tensor, _generate_voxels(self._generator, points.numpy_view(), False)))

    def point_to_voxel_empty_mean(
        self, points: tensorview.Tensor, clear_voxels: bool = True
    ) -> tuple[tensorview.Tensor, ...]:
        """Like `point_to_voxel` of `points` and `clear_voxels`, with the voxel's mean point in its unused slots."""
        return tuple(map(tensorview.Tensor, _generate_voxels(self._generator, points.numpy_view(), True)))


class VoxelGenerator:
    """spconv 1's generator, which OpenPCDet selects when it exists.

    `voxel_size` (x, y, z) and `point_cloud_range` (minimum x, y, z, then maximum) are in meters. It keeps the first
    `max_voxels` voxels, and the first `max_num_points` points of each.
    """

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int = 20000,
    ) -> None:
        self.voxel_size = np.array(voxel_size, np.float32)
        self.point_cloud_range = np.array(point_cloud_range, np.float32)
        self.max_num_points_per_voxel = max_num_points
        self.max_voxels = max_voxels
        self.grid_size = np.array(self._build_generator(3, max_voxels).grid_size[::-1])
        """Cell counts along x, y and z."""

    def _build_generator(self, feature_count: int, max_voxels: int) -> PointToVoxel:
        grid = self.voxel_size.tolist(), self.point_cloud_range.tolist()
        return PointToVoxel(*grid, feature_count, max_voxels, self.max_num_points_per_voxel)

    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> tuple[np.ndarray, ...]:
        """Return the results of `PointToVoxel` for (N, F) `points`. `max_voxels` overrides the constructor's value."""
        generator = self._build_generator(points.shape[-1], max_voxels or self.max_voxels)
        return tuple(_generate_voxels(generator, points, False))
