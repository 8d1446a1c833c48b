"""A per-point MLP followed by max pooling over each voxel."""

import torch
from torch import Tensor

from lidarpan.config import Settings
from lidarpan.models.layers import build_linear_block
from lidarpan.models.parts import BuildContext, Encoder, FeatureSpec, FeatureSpecs, Width
from lidarpan_ops.sparse import SparseTensor
from lidarpan_ops.voxelize import Voxels


class PointEncoderSettings(Settings):
    width: Width = 16


class PointEncoder(Encoder):
    """Encodes a point's columns and its offsets from the voxel's mean and center. Positions are scaled to about 1."""

    settings_class = PointEncoderSettings
    padding_safe = True
    static_training = True
    grid: Tensor

    def __init__(self, settings: PointEncoderSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.output_specs["voxel"] = FeatureSpec(settings.width, shape=build_context.grid.shape)
        self.mlp = build_linear_block(input_specs["points"].channels + 6, settings.width)
        grid = build_context.grid
        low, voxel_size, shape = torch.tensor([grid.low, grid.voxel, grid.shape])
        self.register_buffer("grid", torch.stack([low, voxel_size, shape - 1e-3, 4 / shape]), persistent=False)

    def forward(self, points: Tensor, voxels: Voxels) -> SparseTensor:
        low, voxel_size, max_position, scale = self.grid[:, :, None]
        columns = points.T.contiguous()  # torch's CPU kernels are several times slower on rows of three
        position = ((columns[:3] - low) / voxel_size).clamp(min=0).minimum(max_position)
        offset_from_center = position.frac() - 0.5
        mean_offset = voxels.points.spread(voxels.points.mean(torch.stack(offset_from_center.unbind(), 1)))
        inputs = torch.cat([position * scale - 2, columns[3:], offset_from_center - mean_offset.T, offset_from_center])
        inputs = inputs.where(voxels.points.rows >= 0, 0).T
        point_features = self.mlp.apply_to_valid_rows(inputs, voxels.valid_point_count)
        return SparseTensor(voxels.points.max(point_features), voxels.level)
