"""Dynamic voxelization: no point or voxel is dropped unless a limit is set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lidarpan_ops.capacity import Capacities
from lidarpan_ops.maps import Triple, to_triple
from lidarpan_ops.registry import register_operator
from lidarpan_ops.scatter import Groups
from lidarpan_ops.sparse import Level


@register_operator("voxelize")
def _compute_point_keys(
    points: Tensor,
    batch_index: Tensor,
    low: list[float],
    voxel_size: list[float],
    shape: list[int],
    batch_size: int,
    clamp: bool,
) -> Tensor:
    return points.new_empty(points.shape[0], dtype=torch.int64)


@dataclass(frozen=True)
class Voxels:
    """The occupied voxels of a point cloud, and the assignment of points to them."""

    level: Level
    points: Groups
    """Each point's voxel index (`rows`) and its index within that voxel (`rank`); pools and broadcasts features."""
    is_truncated: Tensor | None = None
    """Whether `max_voxels` dropped any voxel."""
    valid_point_count: Tensor | None = None
    """In a padded training pass, the int32 number of points before the padding. Otherwise None."""

    def compute_keep_mask(self, max_points: int | None) -> Tensor:
        """Return an (N,) mask of the points that have a voxel and are among its first `max_points` (None for no
        limit).
        """
        rank = self.points.rank
        return rank >= 0 if max_points is None else (rank >= 0) & (rank < max_points)

    def count_points(self, max_points: int | None) -> Tensor:
        """Return the (voxel_count,) number of points in each voxel, clamped to `max_points`."""
        counts = self.points.starts.diff()
        return counts if max_points is None else counts.clamp(max=max_points)

    def mean(self, values: Tensor, max_points: int | None) -> Tensor:
        """Average (N, C) `values` over the first `max_points` points of each voxel, giving (voxel_count, C)."""
        if max_points is None:
            return self.points.mean(values)
        sums = self.points.sum(values.where(self.compute_keep_mask(max_points)[:, None], 0))
        return sums / self.count_points(max_points).clamp(min=1)[:, None]


def _build_voxels(keys: Tensor, shape: Triple, batch_size: int, capacities: Capacities | None) -> Voxels:
    level, voxel_indices = Level.from_keys(keys, shape, batch_size, capacities)
    return Voxels(level, Groups.from_indices(voxel_indices, level.voxel_count))


def _compute_overflow_mask(voxels: Voxels, batch_index: Tensor, max_voxels: int) -> Tensor:
    """Return an (N,) mask of the points whose voxel first appears after `max_voxels` others of its sample."""
    groups = voxels.points
    batch_indices = torch.arange(voxels.level.batch_size, device=batch_index.device)
    is_first_point = (groups.rank == 0) & (batch_index == batch_indices[:, None])
    starts_excess_voxel = (is_first_point & (is_first_point.cumsum(1, dtype=torch.int32) > max_voxels)).any(0)
    return groups.spread(groups.max(starts_excess_voxel[:, None].float()))[:, 0] > 0


def voxelize(
    points: Tensor,
    low: Sequence[float],
    voxel: Sequence[float],
    shape: Triple,
    *,
    batch_index: Tensor | None = None,
    batch_size: int = 1,
    clamp: bool = False,
    headroom: int = 0,
    max_voxels: int | None = None,
    capacities: Capacities | None = None,
) -> Voxels:
    """Assign (N, 3+) `points` to the voxels floor((xyz - `low`) / `voxel`) of a grid of `shape`.

    `batch_index` (N,) selects one of `batch_size` grids for each point. A point has no voxel if its batch index is -1,
    if it is non-finite, or if it is outside the grid; with `clamp`, outside points go to the nearest border voxel.
    `headroom` empty layers are added on top of `shape`. Each sample keeps its first `max_voxels` voxels in point order.
    With `capacities`, the level is padded. Arithmetic is float32, but `low` is subtracted from float64 points first.
    """
    if batch_index is None:
        batch_index = points.new_zeros(points.shape[0], dtype=torch.int32)
    if points.ndim != 2 or points.shape[1] < 3 or batch_index.shape != points.shape[:1]:
        raise ValueError(
            f"points has shape {tuple(points.shape)} and batch_index {tuple(batch_index.shape)}; "
            "expected (N, 3+) and (N,)"
        )
    origin = [float(value) for value in low]
    voxel_size = [float(value) for value in voxel]
    shape = to_triple(shape)
    points = points.detach()
    if points.dtype == torch.float64:  # float32 has steps of 0.5 m at UTM northings
        points = torch.stack([points[:, axis] - origin[axis] for axis in range(3)], 1)
        origin = [0.0] * 3
    keys = _compute_point_keys(
        points.float(), batch_index.int(), origin, voxel_size, list(shape), int(batch_size), clamp
    )
    if headroom:
        keys = keys + keys.clamp(min=0) // shape[2] * int(headroom)
        shape = (*shape[:2], shape[2] + int(headroom))
    voxels = _build_voxels(keys, shape, batch_size, capacities)
    if max_voxels is None or (capacities is None and voxels.level.voxel_count <= max_voxels):
        return voxels
    overflow_mask = _compute_overflow_mask(voxels, batch_index, max_voxels)
    return replace(
        _build_voxels(keys.masked_fill(overflow_mask, -1), shape, batch_size, capacities),
        is_truncated=overflow_mask.any(),
    )


def pillarize(
    points: Tensor,
    low: Sequence[float],
    pillar_size: Sequence[float],
    shape: tuple[int, int],
    *,
    batch_index: Tensor | None = None,
    batch_size: int = 1,
    clamp: bool = False,
    max_voxels: int | None = None,
    capacities: Capacities | None = None,
) -> Voxels:
    """Assign (N, 3+) `points` to pillars of unlimited height. `low`, `pillar_size` and `shape` are along x and y.

    `batch_index`, `batch_size`, `clamp`, `max_voxels` and `capacities` are as in `voxelize`.
    """
    grid = (*low, -1e30), (*pillar_size, 2e30), (*shape, 1)
    return voxelize(
        points,
        *grid,
        batch_index=batch_index,
        batch_size=batch_size,
        clamp=clamp,
        max_voxels=max_voxels,
        capacities=capacities,
    )
