"""Range image projection, and a range-view U-Net that also merges features of the 3D backbone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from lidarpan.models.layers import build_conv_block, build_upsampling_block, flatten_bev
from lidarpan.structures.batch import Batch
from lidarpan_ops.scatter import Groups, take_rows

ELEVATION_BINS = 720
OUTLIER_FRACTION = 0.002
"""Fraction of a scan's points, at the top and at the bottom, that is excluded from its field of view."""


def _compute_elevation(xyz: Tensor) -> Tensor:
    """Return the elevation of (N, 3) `xyz`, normalized from 0 (straight down) to 1 (straight up)."""
    return xyz[:, 2].atan2(xyz[:, :2].norm(dim=1)) / math.pi + 0.5


@dataclass(frozen=True)
class RangeView:
    """A range image projection.

    Columns span 360°. Rows span each scan's elevations, so that any sensor fills the image.

    Rows are not beams, as translation, GT sampling and past sweeps move points off the beams. A pixel pools all of its
    points.
    """

    image_size: tuple[int, int]
    """Rows and columns."""
    viewpoint_z: float
    """The z in meters of the projection center."""
    elevation_range: Tensor
    """(B, 2) the lowest and highest elevation, from 0 to 1."""

    @classmethod
    def from_batch(cls, batch: Batch, image_size: tuple[int, int], viewpoint_z: float) -> Self:
        """Fit a projection with `image_size` rows and columns, from height `viewpoint_z`, to each scan in `batch`."""
        elevation = _compute_elevation(
            batch.points[:, :3] - nn.functional.pad(batch.points.new_full((1,), viewpoint_z), (2, 0))
        )
        bin_indices = batch.batch_index * ELEVATION_BINS + (elevation * ELEVATION_BINS).long().clamp(
            0, ELEVATION_BINS - 1
        )
        bin_indices = (bin_indices + 1).where((batch.batch_index >= 0) & elevation.isfinite(), 0)
        counts = bin_indices.new_zeros(batch.batch_size * ELEVATION_BINS + 1).index_add_(
            0, bin_indices, torch.ones_like(bin_indices)
        )
        cumulative_counts = counts[1:].view(batch.batch_size, -1).cumsum(1)
        low, high = (
            (cumulative_counts < quantile * cumulative_counts[:, -1:]).sum(1)
            for quantile in (OUTLIER_FRACTION, 1 - OUTLIER_FRACTION)
        )
        return cls(image_size, viewpoint_z, torch.stack([low, high + 1], 1) / ELEVATION_BINS)

    def project_points(self, xyz: Tensor, batch_index: Tensor) -> "PixelCoordinates":
        """Project (N, 3 or more) positions `xyz` into the images `batch_index`. Rows are clamped to the image."""
        (row_count, column_count) = self.image_size
        (low, high) = take_rows(self.elevation_range, batch_index).unbind(1)
        xyz = torch.stack([xyz[:, 0], xyz[:, 1], xyz[:, 2] - self.viewpoint_z], 1)
        row = (_compute_elevation(xyz) - low) / (high - low) * row_count
        column = (xyz[:, 1].atan2(xyz[:, 0]) / math.tau + 0.5) * column_count
        batch_index = batch_index.where((row + column).isfinite(), -1)
        return PixelCoordinates(
            self, batch_index, row.long().clamp(0, row_count - 1), column.long().clamp(0, column_count - 1)
        )


@dataclass(frozen=True)
class PixelCoordinates:
    """N positions in a batch of range images. At `level` k, the images are downsampled by 2^k."""

    view: RangeView
    batch_index: Tensor
    row: Tensor
    column: Tensor

    def _compute_flat_indices(self, row_count: int, column_count: int) -> Tensor:
        stride = self.view.image_size[0] // row_count
        return ((self.batch_index * row_count + self.row // stride) * column_count + self.column // stride).where(
            self.batch_index >= 0, -1
        )

    def scatter_max(self, values: Tensor, level: int = 0) -> Tensor:
        """Max-pool (N, C) `values` into (B, C, rows, columns) images at `level`. Empty pixels are zero."""
        shape = len(self.view.elevation_range), *(side // 2**level for side in self.view.image_size)
        return (
            Groups.from_indices(self._compute_flat_indices(*shape[1:]), math.prod(shape))
            .max(values)
            .unflatten(0, shape)
            .permute(0, 3, 1, 2)
        )

    def gather_values(self, image: Tensor) -> Tensor:
        """Gather (N, C) values from a (B, C, rows, columns) `image` of any level."""
        return take_rows(flatten_bev(image).flatten(0, 1), self._compute_flat_indices(*image.shape[2:]))


class Cbam(nn.Module):
    """Convolutional block attention: a gate on each channel, and then one on each pixel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden_channels = max(width // 16, 4)
        self.channels = nn.Sequential(nn.Linear(width, hidden_channels), nn.ReLU(), nn.Linear(hidden_channels, width))
        self.pixels = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.channels(torch.stack([x.mean((2, 3)), x.amax((2, 3))])).sum(0).sigmoid()[:, :, None, None]
        return x * self.pixels(torch.stack([x.mean(1), x.amax(1)], 3).permute(0, 3, 1, 2)).sigmoid()


class RangeEncoder(nn.Module):
    """Each level below the first halves the image, and merges one stage of the backbone into it through CBAM."""

    def __init__(self, widths: Sequence[int], stage_widths: Sequence[int]) -> None:
        super().__init__()
        self.stem = build_conv_block(widths[0], widths[0])
        self.downs = nn.ModuleList(
            build_conv_block(in_channels, width, stride=2) for in_channels, width in pairwise(widths)
        )
        self.merges = nn.ModuleList(
            nn.Sequential(Cbam(width + stage), build_conv_block(width + stage, width))
            for width, stage in zip(widths[1:], stage_widths, strict=True)
        )

    def forward(self, image: Tensor, stages: Sequence[Tensor]) -> list[Tensor]:
        """Encode `image` with the projected backbone `stages`. Returns every level, finest first."""
        levels = [self.stem(image)]
        for downsample, merge, stage in zip(self.downs, self.merges, stages, strict=True):
            levels.append(merge(torch.cat([downsample(levels[-1]), stage], 1)))
        return levels


class RangeDecoder(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.ups = nn.ModuleList(
            build_upsampling_block(in_channels, width, 2) for in_channels, width in pairwise(widths[::-1])
        )
        self.merges = nn.ModuleList(build_conv_block(width, width) for width in widths[-2::-1])

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        x = levels[-1]
        for upsample, merge, skip in zip(self.ups, self.merges, levels[-2::-1], strict=True):
            x = merge(upsample(x) + skip)
        return x
