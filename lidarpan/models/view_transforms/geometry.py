"""Camera geometry on the device, in float32 and without synchronization: frustum points and LiDAR depth images."""

import math
from typing import Self

import torch
from pydantic import PositiveFloat, model_validator
from torch import Tensor

from lidarpan.config import Settings
from lidarpan.models.bev_grid import BevGrid
from lidarpan.models.parts import FeatureSpec
from lidarpan.models.precision import disable_autocast
from lidarpan.structures.batch import Batch, CameraBatch

MAX_DEPTH_BINS = 1024


class DepthBins(Settings):
    """Bins of width `step` from `low` to `high`, in meters along the camera's z axis."""

    low: PositiveFloat = 1
    high: PositiveFloat = 60
    step: PositiveFloat = 0.5

    @model_validator(mode="after")
    def _check_count(self) -> Self:
        if not 1e-6 < (self.high - self.low) / self.step <= MAX_DEPTH_BINS:
            raise ValueError(f"'low', 'high' and 'step' must give between 1 and {MAX_DEPTH_BINS} bins.")
        return self

    @property
    def count(self) -> int:
        return math.ceil((self.high - self.low) / self.step - 1e-6)

    def compute_edges(self) -> Tensor:
        """Return the (count + 1,) bin edges in meters."""
        return self.low + self.step * torch.arange(self.count + 1, dtype=torch.float32)


def compute_pixel_centers(image_spec: FeatureSpec, *, align_corners: bool = False) -> Tensor:
    """Return the (h, w, 2) image coordinates (u, v) of the cells of features with `image_spec`.

    With `align_corners` they run evenly from 0 to the index of the image's last pixel, instead of being cell centers.
    """
    stride = image_spec.stride
    u, v = (
        torch.linspace(0, size * stride - 1, size) if align_corners else (torch.arange(size) + 0.5) * stride
        for size in image_spec.shape[:2]
    )
    return torch.stack(torch.meshgrid(u, v, indexing="xy"), -1)


def compute_frustum_cell_indices(
    cameras: CameraBatch,
    pixels: Tensor,
    depths: Tensor,
    bev_grid: BevGrid,
    z_range: tuple[float, float],
    *,
    truncate: bool = False,
) -> Tensor:
    """Return the (B, N, h, w, D) int32 cell of each of (h, w, 2) `pixels` at (D,) `depths` in each of `cameras`.

    The indices are into a flattened batch of maps on `bev_grid`. They are -1 for a camera that is not valid, outside
    the grid and outside `z_range`, in meters in the LiDAR frame. `truncate` rounds coordinates toward zero instead of
    down, so that the first cell of each axis also receives the points less than one cell below it.
    """
    batch_size = len(cameras.valid)
    origin = *bev_grid.origin, z_range[0]
    cell_size = *bev_grid.cell_size, z_range[1] - z_range[0]
    column_count, row_count = bev_grid.shape
    matrices = cameras.lidar_from_pixel[:, :, None, None, :3]
    rays = matrices[..., 0] * pixels[..., :1] + matrices[..., 1] * pixels[..., 1:] + matrices[..., 2]
    # One contiguous tensor for each axis, in units of cells, takes a fraction of the passes of (..., 3) positions.
    column, row, layer = (
        torch.addcmul(
            (matrices[..., axis, 3:] - origin[axis]) / cell_size[axis], rays[..., axis, None] / cell_size[axis], depths
        )
        for axis in range(3)
    )
    for coordinate in (column, row, layer):
        coordinate.trunc_() if truncate else coordinate.floor_()
    inside_mask = (column >= 0) & (column < column_count) & (row >= 0) & (row < row_count) & (layer == 0)
    inside_mask &= cameras.valid[:, :, None, None, None]
    map_offsets = torch.arange(batch_size, dtype=torch.int32, device=depths.device) * bev_grid.cell_count
    indices = column.int().add_(row.int(), alpha=column_count).add_(map_offsets.view(-1, 1, 1, 1, 1))
    return indices.where(inside_mask, -1)


@torch.no_grad()
def render_depth_images(batch: Batch, point_mask: Tensor | None = None, stride: int = 1) -> Tensor:
    """Return (B, N, H / stride, W / stride) depths of the nearest point of `batch` in each pixel of `batch.cameras`.

    A depth is the camera's z in meters, and 0 where there is no point or the camera is not valid. Points whose
    `batch_index` is -1 are ignored, as are those outside the optional (points,) `point_mask`. A pixel of the result
    covers `stride` × `stride` pixels of the image.
    """
    cameras = batch.cameras
    assert cameras is not None
    batch_size, camera_count = cameras.valid.shape
    height, width = (size // stride for size in cameras.images.shape[3:])
    device = batch.points.device
    sample_indices = batch.batch_index.clamp(min=0).long()
    with disable_autocast():
        projections = (cameras.intrinsics @ cameras.camera_from_lidar[:, :, :3]).permute(0, 2, 1, 3).flatten(0, 2)
        projected = torch.addmm(projections[:, 3:], projections[:, :3], batch.points[:, :3].float().T)
    projected = projected.view(batch_size, 3 * camera_count, -1)
    if batch_size > 1:
        projected = projected.gather(0, sample_indices.expand(1, 3 * camera_count, -1))
    scaled_u, scaled_v, depth = projected[0].unflatten(0, (3, camera_count))
    column = (scaled_u / (depth * stride)).floor_()
    row = (scaled_v / (depth * stride)).floor_()
    keep_mask = batch.batch_index >= 0 if point_mask is None else (batch.batch_index >= 0) & point_mask
    visible_mask = keep_mask & (depth > 0) & (column >= 0) & (column < width) & (row >= 0) & (row < height)
    image_indices = sample_indices * camera_count + torch.arange(camera_count, device=device)[:, None]
    # Other points write infinity to scattered pixels: on a GPU, atomic updates of a single address are serialized.
    unused_indices = torch.arange(len(sample_indices), device=device) % (height * width)
    pixel_indices = row.int().mul_(width).add_(column.int()).where(visible_mask, unused_indices)
    nearest = depth.new_full((batch_size * camera_count * height * width,), math.inf).scatter_reduce_(
        0,
        pixel_indices.add_(image_indices, alpha=height * width).flatten(),
        depth.where(visible_mask, math.inf).flatten(),
        "amin",
    )
    return nearest.nan_to_num_(posinf=0).view(batch_size, camera_count, height, width) * cameras.valid[..., None, None]
