"""The voxel key of each point."""

from torch import Tensor


def compute_point_keys(
    points: Tensor,
    batch_index: Tensor,
    low: list[float],
    voxel_size: list[float],
    shape: list[int],
    batch_size: int,
    clamp: bool,
) -> Tensor:
    """Return the (N,) voxel key of each of `points`, or -1. The inputs are those of `voxelize.voxelize`."""
    keys = batch_index.long()
    valid_mask = (batch_index >= 0) & (batch_index < batch_size)
    for axis in (1, 0, 2):
        cell = ((points[:, axis] - low[axis]) / voxel_size[axis]).floor()
        clamped_cell = cell.clamp(0, shape[axis] - 1)
        valid_mask = valid_mask & (points[:, axis].isfinite() if clamp else cell == clamped_cell)
        keys = keys * shape[axis] + clamped_cell.where(valid_mask, 0).long()
    return keys.where(valid_mask, -1)
