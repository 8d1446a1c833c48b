"""The voxel key of each point."""

import numpy as np
from numba import prange

from lidarpan_ops.jit import jit


@jit()
def _compute_voxel_coordinate(position: np.float32, low: float, voxel_size: float, grid_size: int, clamp: bool) -> int:
    coordinate = np.floor((position - np.float32(low)) / np.float32(voxel_size))
    if 0 <= coordinate < grid_size:
        return int(coordinate)
    if clamp and np.isfinite(position):
        return 0 if coordinate < 0 else grid_size - 1
    return -1


@jit(parallel=True)
def compute_point_keys(
    points: np.ndarray,
    batch_index: np.ndarray,
    low: tuple[float, float, float],
    voxel_size: tuple[float, float, float],
    shape: tuple[int, int, int],
    batch_size: int,
    clamp: bool,
    keys: np.ndarray,
) -> None:
    """Fill `keys` with the voxel key of each of `points`, or -1. The inputs are those of
    `lidarpan_ops.voxelize.voxelize`.
    """
    for i in prange(len(points)):
        x = _compute_voxel_coordinate(points[i, 0], low[0], voxel_size[0], shape[0], clamp)
        y = _compute_voxel_coordinate(points[i, 1], low[1], voxel_size[1], shape[1], clamp)
        z = _compute_voxel_coordinate(points[i, 2], low[2], voxel_size[2], shape[2], clamp)
        inside = min(x, y, z) >= 0 and 0 <= batch_index[i] < batch_size
        keys[i] = ((batch_index[i] * shape[1] + y) * shape[0] + x) * shape[2] + z if inside else -1
