"""The voxel key of each point."""

import triton
import triton.language as tl
from torch import Tensor

POINT_BLOCK = 256


@triton.jit
def _compute_voxel_coordinate(
    address: tl.tensor, mask: tl.tensor, low: float, voxel_size: float, grid_size: int, CLAMP: tl.constexpr
) -> tl.tensor:
    position = tl.load(address, mask=mask, other=0.0)
    # Plain `/` is approximate on a GPU, and would assign boundary points to a different voxel than the CPU.
    coordinate = tl.floor(tl.div_rn(position - low, tl.zeros_like(position) + voxel_size))
    is_finite = tl.abs(position) < float("inf")
    is_valid = is_finite if CLAMP else (coordinate >= 0) & (coordinate < grid_size)
    integer_coordinate = tl.where(is_valid, tl.minimum(tl.maximum(coordinate, 0.0), 2e9), -1.0).to(tl.int32)
    return tl.minimum(integer_coordinate, grid_size - 1)


@triton.jit(do_not_specialize=["count", "size_x", "size_y", "size_z", "batch_size"])
def _compute_point_keys_kernel(
    points: tl.tensor,
    batch_indices: tl.tensor,
    keys: tl.tensor,
    count: int,
    low_x: float,
    low_y: float,
    low_z: float,
    voxel_x: float,
    voxel_y: float,
    voxel_z: float,
    size_x: int,
    size_y: int,
    size_z: int,
    batch_size: int,
    COLUMNS: tl.constexpr,
    CLAMP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < count
    point = points + i.to(tl.int64) * COLUMNS
    x = _compute_voxel_coordinate(point, mask, low_x, voxel_x, size_x, CLAMP)
    y = _compute_voxel_coordinate(point + 1, mask, low_y, voxel_y, size_y, CLAMP)
    z = _compute_voxel_coordinate(point + 2, mask, low_z, voxel_z, size_z, CLAMP)
    batch_index = tl.load(batch_indices + i, mask=mask, other=-1)
    key = ((batch_index.to(tl.int64) * size_y + y) * size_x + x) * size_z + z
    tl.store(keys + i, tl.where(((x | y | z | batch_index) >= 0) & (batch_index < batch_size), key, -1), mask=mask)


def compute_point_keys(
    points: Tensor,
    batch_index: Tensor,
    low: list[float],
    voxel_size: list[float],
    shape: list[int],
    batch_size: int,
    clamp: bool,
    keys: Tensor,
) -> None:
    """Fill `keys` with the voxel key of each of `points`, or -1. The inputs are those of
    `lidarpan_ops.voxelize.voxelize`.
    """
    count, column_count = points.shape
    _compute_point_keys_kernel[(triton.cdiv(count, POINT_BLOCK),)](
        points, batch_index, keys, count, *low, *voxel_size, *shape, batch_size, column_count, clamp, POINT_BLOCK
    )
