"""VoxelNet's convolutional middle layers."""

from typing import Any

import torch
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.layers import ConvNormAct
from lidarpan.models.necks.pyramid import SparseToDense
from lidarpan.models.parts import Backbone, BuildContext, FeatureSpec, FeatureSpecs, Width
from lidarpan_ops.conv import SparseConv3d
from lidarpan_ops.sparse import Level, SparseTensor


class DenseSettings(Settings):
    width: Width = 64


class DenseBlock(ConvNormAct):
    """A dense 3D convolution block on (B, y, x, z, C) tensors.

    It stores its weight in the sparse convolution layout.
    """

    def __init__(self, convolution: SparseConv3d) -> None:
        super().__init__(convolution, nn.BatchNorm1d, -1)

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        stride, padding = ((xyz_values[1], xyz_values[0], xyz_values[2]) for xyz_values in layer.window[1:])
        weight = layer.weight.permute(4, 3, 1, 0, 2).contiguous(memory_format=torch.channels_last_3d)
        x = nn.functional.conv3d(x.movedim(4, 1), weight, layer.bias, stride, padding).movedim(1, 4)
        return self.apply_norm(x.flatten(0, 3), relu=True).view(x.shape)


class DenseMiddle(Backbone):
    """Three dense 3D convolutions that reduce ten z layers to five, three and two. Every output cell is occupied."""

    settings_class = DenseSettings
    padding_safe = True

    def __init__(self, settings: DenseSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        width = input_specs["voxel"].channels
        shape = input_specs["voxel"].shape
        self.layers: Any = nn.Sequential()
        for stride in (2, 1, 2):
            padding = 0 if stride == 1 and shape[2] >= 3 else 1
            convolution = SparseConv3d(width, settings.width, 3, (1, 1, stride), (1, 1, padding))
            self.layers.append((DenseBlock if self.layers else SparseToDense)(convolution))
            width = settings.width
            shape = convolution.window.compute_output_shape(shape)
        self.output_specs = FeatureSpecs.from_stages([FeatureSpec(width, shape=shape)])

    def prepare_levels(self, level: Level) -> Level:
        level.get_downsampled_level(self.layers[0].layer.window)
        return level.get_dense_level(self.output_specs.stages[-1].shape)

    def forward(self, x: SparseTensor) -> list[SparseTensor]:
        return [SparseTensor.from_dense(self.layers(x), self.prepare_levels(x.level))]
