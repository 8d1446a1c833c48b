"""Encoders of unnormalized points in meters: the voxel mean, VoxelNet's VFE layers, and PointPillars' encoder."""

from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.models.encoders.point_net import PointNet
from lidarpan.models.parts import BuildContext, Encoder, FeatureSpec, FeatureSpecs, Width
from lidarpan.structures.batch import Batch
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.sparse import SparseTensor
from lidarpan_ops.voxelize import Voxels, pillarize, voxelize


class VoxelLimitSettings(Settings):
    max_points: PositiveInt | None = None
    """Only this many points of a voxel, the first in file order, contribute to its features."""
    max_voxels: PositiveInt | None = None
    """Inference keeps only this many voxels of a scan, the first in file order, and warns when there are more."""


class LimitedVoxelEncoder(Encoder):
    """Base class of encoders with optional limits on the points per voxel and the voxels per scan."""

    bounds: Tensor

    def __init__(self, settings: VoxelLimitSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        grid = build_context.grid
        self.register_buffer("bounds", torch.tensor([grid.low, grid.high]), persistent=False)

    def enable_point_labels(self) -> None:
        if self.settings.max_voxels:
            raise InputError(
                "model.encoder.max_voxels would leave points without a label, and a head labels points. Set it to null."
            )
        super().enable_point_labels()

    def get_voxelize_options(self, batch: Batch, capacities: Capacities | None) -> dict[str, Any]:
        """Return the keyword arguments of `voxelize` or `pillarize` for `batch` and `capacities`."""
        # Training does not shuffle points, so `max_voxels` would always drop the same beams and the GT-sampled objects.
        max_voxels = None if self.training else self.settings.max_voxels
        limits = {"clamp": self.labels_points, "max_voxels": max_voxels, "capacities": capacities}
        return {"batch_index": batch.batch_index, "batch_size": batch.batch_size, **limits}

    def voxelize(self, batch: Batch, capacities: Capacities | None) -> Voxels:
        grid = self.build_context.grid
        headroom = self.output_specs["voxel"].shape[2] - grid.shape[2]
        return voxelize(
            batch.points,
            grid.low,
            grid.voxel,
            grid.shape,
            headroom=headroom,
            **self.get_voxelize_options(batch, capacities),
        )

    def clamp_points(self, points: Tensor) -> Tensor:
        """Clamp (N, 5 + K) `points` to the grid's bounds if voxelization assigns outside points to border cells."""
        return torch.cat([points[:, :3].clamp(*self.bounds), points[:, 3:]], 1) if self.labels_points else points

    def compute_offsets_from_mean(self, points: Tensor, voxels: Voxels) -> Tensor:
        """Return the (N, 3) offsets in meters of `points` from the mean of their voxel in `voxels`."""
        xyz = points[:, :3]
        return xyz - voxels.points.spread(voxels.mean(xyz, self.settings.max_points))


class VoxelMeanSettings(VoxelLimitSettings):
    headroom: int = Field(0, ge=0, le=8)
    """Empty layers on top of the grid. SECOND has one, so that its 40 layers halve as 41, 21, 11, 5 and 2."""


class VoxelMean(LimitedVoxelEncoder):
    settings_class = VoxelMeanSettings
    padding_safe = True
    static_training = True

    def __init__(self, settings: VoxelMeanSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        x, y, z = build_context.grid.shape
        self.output_specs["voxel"] = FeatureSpec(input_specs["points"].channels, shape=(x, y, z + settings.headroom))

    def forward(self, points: Tensor, voxels: Voxels) -> SparseTensor:
        return SparseTensor(voxels.mean(self.clamp_points(points), self.settings.max_points), voxels.level)


class VfeSettings(VoxelLimitSettings):
    widths: tuple[Width, ...] = Field((32, 128, 128), min_length=1)
    """Output channels of each layer. In all but the last, half are per point and half are the voxel's maximum."""


class VoxelFeatureEncoder(LimitedVoxelEncoder):
    """VoxelNet's stacked VFE layers, on each point's features and its offset from the voxel's mean."""

    settings_class = VfeSettings
    padding_safe = True
    static_training = True

    def __init__(self, settings: VfeSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.output_specs["voxel"] = FeatureSpec(settings.widths[-1], shape=build_context.grid.shape)
        self.net = PointNet(input_specs["points"].channels + 3, settings.widths, settings.max_points, empty_slots=False)

    def forward(self, points: Tensor, voxels: Voxels) -> SparseTensor:
        points = self.clamp_points(points)
        return SparseTensor(
            self.net(torch.cat([points, self.compute_offsets_from_mean(points, voxels)], 1), voxels), voxels.level
        )


class PillarSettings(VfeSettings):
    widths: tuple[Width, ...] = Field((64,), min_length=1)
    crops_height: bool = True
    """Whether points above or below the grid count as outside it. Otherwise pillars have unlimited height."""


class PillarEncoder(LimitedVoxelEncoder):
    """Encodes each point's features and its offsets from the pillar's mean and center. The voxel height is unused.

    With `max_points`, a pillar's empty slots count as all-zero points, as in PointPillars.
    """

    settings_class = PillarSettings
    padding_safe = True
    static_training = True
    cell: Tensor

    def __init__(self, settings: PillarSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        grid = build_context.grid
        self.output_specs["voxel"] = FeatureSpec(settings.widths[-1], shape=(*grid.shape[:2], 1))
        self.pillar_size = (*grid.voxel[:2], grid.high[2] - grid.low[2])
        self.net = PointNet(
            input_specs["points"].channels + 6,
            settings.widths,
            settings.max_points,
            empty_slots=bool(settings.max_points),
        )
        self.register_buffer("cell", torch.tensor(self.pillar_size), persistent=False)

    def voxelize(self, batch: Batch, capacities: Capacities | None) -> Voxels:
        low = self.build_context.grid.low
        shape = self.output_specs["voxel"].shape
        options = self.get_voxelize_options(batch, capacities)
        if self.settings.crops_height:
            return voxelize(batch.points, low, self.pillar_size, shape, **options)
        return pillarize(batch.points, low[:2], self.pillar_size[:2], shape[:2], **options)

    def forward(self, points: Tensor, voxels: Voxels) -> SparseTensor:
        points = self.clamp_points(points)
        centers = voxels.level.coordinates()[:, 1:] * self.cell + (self.bounds[0] + self.cell / 2)
        inputs = [points, self.compute_offsets_from_mean(points, voxels), points[:, :3] - voxels.points.spread(centers)]
        return SparseTensor(self.net(torch.cat(inputs, 1), voxels), voxels.level)
