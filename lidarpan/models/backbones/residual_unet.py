"""The U-Net of MinkUNet and SphereFormer, with residual blocks in both the encoder and the decoder."""

from dataclasses import replace
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import nn

from lidarpan.config import Settings
from lidarpan.models.backbones.unet import SparseStages, compute_downsampling_geometry
from lidarpan.models.layers import ConvNormAct, ResidualBlock, SparseBlock
from lidarpan.models.parts import BuildContext, Depth, FeatureSpec, FeatureSpecs, Width
from lidarpan_ops.conv import InverseConv3d, SparseConv3d, SubmanifoldConv3d
from lidarpan_ops.sparse import SparseTensor


class ResidualUNetSettings(Settings):
    stem: int = Field(2, ge=1, le=64)
    """Number of plain convolutions before the first residual block."""
    widths: tuple[Width, ...] = Field((32, 32, 64, 128, 256), min_length=2)
    """Channels of each stage. All stages but the first halve the resolution."""
    blocks: tuple[Depth, ...] = (0, 2, 2, 2, 2)
    """Residual blocks in each stage."""
    widen_on_entry: bool = False
    """Whether a stage changes the channel count in its strided convolution, or else in its first block."""
    decoder_widths: tuple[Width, ...] = (256, 128, 96, 96)
    """Channels of each decoder stage, coarsest first."""
    decoder_blocks: int = Field(2, ge=1, le=64)

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if not len(self.widths) == len(self.blocks) == len(self.decoder_widths) + 1:
            raise ValueError("'widths' and 'blocks' need one number for every stage, and 'decoder_widths' one fewer.")
        return self


class ProjectedBlock(nn.Module):
    """A residual block that changes the channel count, with a linear projection on its shortcut."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = SparseBlock(SubmanifoldConv3d(in_channels, out_channels))
        self.second = SparseBlock(SubmanifoldConv3d(out_channels, out_channels))
        self.shortcut = ConvNormAct(nn.Linear(in_channels, out_channels, bias=False), nn.BatchNorm1d, 0)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.second(
            self.first(x), residual=self.shortcut.apply_to_valid_rows(x.features, x.level.valid_count, relu=False)
        )


def _build_residual_blocks(in_channels: int, width: int, block_count: int) -> list[nn.Module]:
    input_widths = [in_channels, *[width] * block_count][:block_count]
    return [
        ResidualBlock(width) if input_width == width else ProjectedBlock(input_width, width)
        for input_width in input_widths
    ]


class ResidualUNet(SparseStages):
    settings_class = ResidualUNetSettings
    padding_safe = True
    static_training = True

    def __init__(self, settings: ResidualUNetSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        width = settings.widths[0]
        shape = input_specs["voxel"].shape
        input_widths = [input_specs["voxel"].channels, *[width] * (settings.stem - 1)]
        stem = [SparseBlock(SubmanifoldConv3d(input_width, width)) for input_width in input_widths]
        self.stages.append(nn.Sequential(*stem, *_build_residual_blocks(width, width, settings.blocks[0])))
        for stage_width, block_count in zip(settings.widths[1:], settings.blocks[1:], strict=True):
            conv_geometry = compute_downsampling_geometry(shape, 2)
            entry_width = stage_width if settings.widen_on_entry or not block_count else width
            input_block = SparseBlock(SparseConv3d(width, entry_width, *conv_geometry))
            self.stages.append(
                nn.Sequential(input_block, *_build_residual_blocks(entry_width, stage_width, block_count))
            )
            self.conv_geometries.append(conv_geometry)
            width = stage_width
            shape = conv_geometry.compute_output_shape(shape)
        self.declare_stages(settings.widths)

    def build_decoder(self, has_neck_context: bool) -> FeatureSpec:
        settings = self.settings
        width = self.output_specs.stages[-1].channels
        decoder_stages = zip(settings.widths[-2::-1], settings.decoder_widths, self.conv_geometries[::-1], strict=True)
        for skip_width, out_channels, conv_geometry in decoder_stages:
            upsample = SparseBlock(InverseConv3d(width, out_channels, *conv_geometry))
            blocks = _build_residual_blocks(out_channels + skip_width, out_channels, settings.decoder_blocks)
            self.decoder.append(nn.ModuleList([upsample, nn.Sequential(*blocks)]))
            width = out_channels
        return replace(self.input_specs["voxel"], channels=width)

    def decode(self, stages: list[SparseTensor], context: SparseTensor) -> SparseTensor:
        x = context
        for (upsample, merge), skip in zip(self.decoder, stages[-2::-1], strict=True):
            x = merge(skip.replace_features(torch.cat([upsample(x, skip.level).features, skip.features], 1)))
        return x
