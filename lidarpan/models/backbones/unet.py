"""The sparse U-Net of LidarMultiNet."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import nn

from lidarpan.config import Settings
from lidarpan.models.layers import ResidualBlock, SparseBlock
from lidarpan.models.parts import Backbone, BuildContext, Depth, FeatureSpec, FeatureSpecs, Width
from lidarpan_ops.conv import InverseConv3d, SparseConv3d, SubmanifoldConv3d
from lidarpan_ops.maps import ConvGeometry
from lidarpan_ops.sparse import Level, SparseTensor


class UNetSettings(Settings):
    widths: tuple[Width, ...] = Field((32, 64, 128, 256), min_length=1)
    """Channels of each stage. All stages but the first halve the resolution."""
    blocks: tuple[Depth, ...] = (2, 2, 2, 2)
    """Residual blocks in each stage."""
    decoder_widths: tuple[Width, ...] = (128, 64, 32, 32)
    """Output channels of each decoder stage, coarsest first."""
    down_kernel: Literal[2, 3] = 3
    """Strided kernel size. 3 dilates the occupied cells, which helps sparse scans and about doubles the cost."""

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if not len(self.widths) == len(self.blocks) == len(self.decoder_widths):
            raise ValueError("'widths', 'blocks' and 'decoder_widths' each need one number for every stage.")
        return self


def compute_downsampling_geometry(shape: tuple[int, int, int], kernel_size: int) -> ConvGeometry:
    """Return the stride-2 convolution geometry with `kernel_size` for a level of `shape`.

    An axis of odd size uses kernel size 3, because 2 would skip its last cell.
    """
    x, y, z = (3 if cell_count % 2 else kernel_size for cell_count in shape)
    return ConvGeometry((x, y, z), (2, 2, 2), (x - 2, y - 2, z - 2))


class SparseStages(Backbone):
    """Base class of sparse encoder-decoder backbones.

    A subclass fills `stages` and `conv_geometries`, then calls `declare_stages`.
    """

    def __init__(self, settings: Any, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.conv_geometries: list[ConvGeometry] = []
        """Geometry of the strided convolution that starts each stage after the first."""
        self.stages = nn.ModuleList()
        self.decoder: Any = nn.ModuleList()

    def declare_stages(self, widths: Sequence[int]) -> None:
        """Set `output_specs` from `conv_geometries` and `widths`, the output channels of each stage."""
        specs = [replace(self.input_specs["voxel"], channels=widths[0])]
        for width, geometry in zip(widths[1:], self.conv_geometries, strict=True):
            shape = geometry.compute_output_shape(specs[-1].shape)
            specs.append(FeatureSpec(width, specs[-1].stride * geometry.stride[0], shape))
        self.output_specs = FeatureSpecs.from_stages(specs)

    def build_decoder_stages(self, widths: Sequence[int]) -> FeatureSpec:
        """Build a decoder whose stages have the output channels `widths`, coarsest first. Returns its output's spec."""
        skip_widths = [spec.channels for spec in reversed(self.output_specs.stages)]
        width = skip_widths[0]
        for skip_width, out_channels, conv_geometry in zip(
            skip_widths, widths, [*self.conv_geometries[::-1], None], strict=True
        ):
            merge = SubmanifoldConv3d(width + skip_width, skip_width)
            upsample = (
                InverseConv3d(skip_width, out_channels, *conv_geometry)
                if conv_geometry
                else SubmanifoldConv3d(skip_width, out_channels)
            )
            self.decoder.append(nn.ModuleList([SparseBlock(merge), SparseBlock(upsample)]))
            width = out_channels
        return replace(self.input_specs["voxel"], channels=width)

    def prepare_levels(self, level: Level) -> Level:
        for conv_geometry in self.conv_geometries:
            level = level.get_downsampled_level(conv_geometry)
        return level

    def forward(self, x: SparseTensor) -> list[SparseTensor]:
        return [x := stage(x) for stage in self.stages]

    def decode(self, stages: list[SparseTensor], context: SparseTensor) -> SparseTensor:
        x = context
        skips = list(stages)
        for merge, upsample in self.decoder:
            x = merge(x.replace_features(torch.cat([x.features, skips.pop().features], 1)))
            x = upsample(x, skips[-1].level) if skips else upsample(x)
        return x


class SparseUNet(SparseStages):
    settings_class = UNetSettings
    padding_safe = True
    static_training = True

    def __init__(self, settings: UNetSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        width = input_specs["voxel"].channels
        shape = input_specs["voxel"].shape
        for stage_width, block_count in zip(settings.widths, settings.blocks, strict=True):
            input_conv: nn.Module = SubmanifoldConv3d(width, stage_width)
            if self.stages:
                self.conv_geometries.append(compute_downsampling_geometry(shape, settings.down_kernel))
                input_conv = SparseConv3d(width, stage_width, *self.conv_geometries[-1])
                shape = self.conv_geometries[-1].compute_output_shape(shape)
            self.stages.append(
                nn.Sequential(SparseBlock(input_conv), *(ResidualBlock(stage_width) for _ in range(block_count)))
            )
            width = stage_width
        self.declare_stages(settings.widths)

    def build_decoder(self, has_neck_context: bool) -> FeatureSpec:
        return self.build_decoder_stages(self.settings.decoder_widths)
