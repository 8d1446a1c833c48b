"""SECOND's sparse encoder, plain or residual, and the identity backbone."""

from typing import Literal, Self

from pydantic import Field, model_validator
from torch import nn

from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.models.backbones.unet import SparseStages
from lidarpan.models.layers import ResidualBlock, SparseBlock
from lidarpan.models.parts import Backbone, BuildContext, Depth, FeatureSpec, FeatureSpecs, Width
from lidarpan_ops.conv import SparseConv3d, SubmanifoldConv3d
from lidarpan_ops.maps import ConvGeometry
from lidarpan_ops.sparse import Level, SparseTensor


class SparseEncoderSettings(Settings):
    widths: tuple[Width, ...] = Field((16, 32, 64, 128), min_length=1)
    """Channels of each stage. All stages but the first halve the resolution."""
    blocks: tuple[Depth, ...] = (2, 2, 2, 2)
    """Blocks in each stage, after its first convolution."""
    residual: bool = True
    """Whether a block is two convolutions with a skip connection, or else a single convolution."""
    out_width: Width | None = 128
    """Channels of a final stage, a single convolution that downsamples only z. Null omits that stage."""
    z_padding: tuple[Literal[0, 1], ...] | None = None
    """Padding of each convolution that downsamples z. By default 0 for the last two, unless that drops a layer."""

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if len(self.widths) != len(self.blocks):
            raise ValueError("'widths' and 'blocks' each need one number for every stage.")
        if self.z_padding is not None and len(self.z_padding) != self.z_downsample_count:
            raise ValueError(f"'z_padding' needs {self.z_downsample_count} numbers, one for each stride along z.")
        return self

    @property
    def z_downsample_count(self) -> int:
        return len(self.widths) - (self.out_width is None)


class SparseEncoder(SparseStages):
    """SECOND's sparse encoder. If a head requires voxel features, a decoder with mirrored channel counts is added."""

    settings_class = SparseEncoderSettings
    padding_safe = True
    static_training = True

    def __init__(self, settings: SparseEncoderSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        width = input_specs["voxel"].channels
        shape = input_specs["voxel"].shape
        widths = (*settings.widths, settings.out_width) if settings.out_width else settings.widths
        for stage_width, block_count in zip(widths, (*settings.blocks, 0), strict=False):
            input_conv: nn.Module = SubmanifoldConv3d(width, stage_width)
            if self.stages:
                self.conv_geometries.append(conv_geometry := self._compute_downsampling_geometry(shape[2]))
                input_conv = SparseConv3d(width, stage_width, *conv_geometry)
                shape = conv_geometry.compute_output_shape(shape)
            self.stages.append(
                nn.Sequential(SparseBlock(input_conv), *(self._build_block(stage_width) for _ in range(block_count)))
            )
            width = stage_width
        self.declare_stages(widths)

    def build_decoder(self, has_neck_context: bool) -> FeatureSpec:
        widths = [spec.channels for spec in self.output_specs.stages]
        return self.build_decoder_stages([*widths[-2::-1], widths[0]])

    def _build_block(self, width: int) -> nn.Module:
        return ResidualBlock(width) if self.settings.residual else SparseBlock(SubmanifoldConv3d(width, width))

    def _compute_downsampling_geometry(self, z_size: int) -> ConvGeometry:
        settings = self.settings
        downsample_index = len(self.conv_geometries)
        padding = int(downsample_index < settings.z_downsample_count - 2 or z_size % 2 == 0 or z_size == 1)
        if settings.z_padding is not None:
            padding = settings.z_padding[downsample_index]
        if z_size + 2 * padding < 3:
            raise InputError("model.backbone.z_padding reduces the z size to 0. Set it to null, or use more z cells.")
        if downsample_index == len(settings.widths) - 1:
            return ConvGeometry((1, 1, 3), (1, 1, 2), (0, 0, padding))
        return ConvGeometry((3, 3, 3), (2, 2, 2), (1, 1, padding))


class NoBackbone(Backbone):
    """An identity backbone that passes the encoder's cells, such as pillars, to the neck."""

    padding_safe = True
    static_training = True

    def __init__(self, settings: Settings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.output_specs = FeatureSpecs.from_stages([input_specs["voxel"]])

    def prepare_levels(self, level: Level) -> Level:
        return level

    def forward(self, x: SparseTensor) -> list[SparseTensor]:
        return [x]
