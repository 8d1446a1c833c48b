"""SphereFormer's backbones: a transformer block after stages of the residual U-Net, or of SECOND's encoder."""

from typing import Any

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.models.backbones.encoder import SparseEncoder, SparseEncoderSettings
from lidarpan.models.backbones.residual_unet import ResidualUNet, ResidualUNetSettings
from lidarpan.models.backbones.sphere_block import ChildrenMean, SphereBlock
from lidarpan.models.backbones.unet import SparseStages
from lidarpan.models.parts import BuildContext, FeatureSpecs
from lidarpan_ops.attention import HEAD_DIM, Windows
from lidarpan_ops.sparse import SparseTensor

CELL_CENTER_OFFSET = 0.501
"""In cells. Exactly 0.5 would lie on the edges of position bins, where rounding would decide the bin."""


class SphereSettings(Settings):
    attention_stages: tuple[NonNegativeInt, ...] | None = Field(None, min_length=1)
    """Zero-based indices of the stages that end in a transformer block. By default all."""
    cubic_window: PositiveFloat = 6
    """Side length of a cubic window, in cells of its stage."""
    radial_window: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (2, 2, 120)
    """Window size at stage 0: azimuth and polar angle in degrees, and range in meters."""
    angle_growth: float = Field(2, ge=1, le=8)
    """The factor by which those angles grow from one stage to the next."""
    narrowest_bin: float = Field(0.0125, ge=1e-4)
    """Width in meters of the first bin of relative range. The width doubles every second bin."""
    drop_path: float = Field(0.2, ge=0, lt=1)
    """Per-voxel stochastic depth rate of the last block. It increases linearly from 0 at stage 0."""


class SphereStages(SparseStages):
    """A mixin that adds attention to a backbone, which must follow it in the base class list.

    A voxel's position is its center, and a coarser cell's position is the mean of its children's.
    """

    geometry: Tensor

    def __init__(self, settings: Any, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        widths = [spec.channels for spec in self.output_specs.stages]
        grid = build_context.grid
        attention_stages = sorted(set(settings.attention_stages or range(len(widths))))
        if attention_stages[-1] >= len(widths):
            raise InputError(
                f"model.backbone.attention_stages: the stages are 0 to {len(widths) - 1}. Choose from those."
            )
        if invalid_widths := [
            widths[stage] for stage in attention_stages if widths[stage] % HEAD_DIM or widths[stage] < 2 * HEAD_DIM
        ]:
            raise InputError(
                f"model.backbone.widths: a stage with attention needs two or more heads of {HEAD_DIM} channels, "
                f"which {invalid_widths[0]} does not give. Use {2 * HEAD_DIM}, {3 * HEAD_DIM} and so on."
            )
        drop_path_increment = settings.drop_path / max(attention_stages[-1], 1)
        self.attention = nn.ModuleDict(
            {str(stage): SphereBlock(widths[stage], drop_path_increment * stage) for stage in attention_stages}
        )
        self.strides = [(1, 1, 1)]
        self.means = nn.ModuleList()
        for conv_geometry in self.conv_geometries[: attention_stages[-1]]:
            self.means.append(ChildrenMean(conv_geometry, self.strides[-1]))
            x, y, z = (
                previous_stride * conv_stride
                for previous_stride, conv_stride in zip(self.strides[-1], conv_geometry.stride, strict=True)
            )
            self.strides.append((x, y, z))
        voxel_height = grid.voxel[2] if input_specs["voxel"].shape[2] > 1 else grid.high[2] - grid.low[2]
        geometry = torch.tensor([grid.low, (*grid.voxel[:2], voxel_height), *self.strides])
        self.register_buffer("geometry", geometry, persistent=False)

    def build_attention_windows(self, stage: int, offsets: SparseTensor) -> tuple[Windows, Windows]:
        """Return the cubic and radial attention windows of `stage`, given `ChildrenMean`'s `offsets`."""
        settings = self.settings
        coordinates = offsets.level.coordinates()
        batch_index = coordinates[:, 0]
        cells = coordinates[:, 1:] * self.geometry[2 + stage] + offsets.features + CELL_CENTER_OFFSET
        (azimuth, polar, range_size) = settings.radial_window
        angle_scale = settings.angle_growth**stage
        cubic = Windows.cubic(cells, batch_index, [settings.cubic_window * stride for stride in self.strides[stage]])
        positions = cells * self.geometry[1] + self.geometry[0]
        return cubic, Windows.radial(
            positions, batch_index, (azimuth * angle_scale, polar * angle_scale, range_size), settings.narrowest_bin
        )

    def forward(self, x: SparseTensor) -> list[SparseTensor]:
        outputs = []
        offsets = x.replace_features(self.geometry.new_zeros(x.level.voxel_count, 3))
        for index, stage in enumerate(self.stages):
            x = stage(x)
            if 0 < index <= len(self.means):
                offsets = self.means[index - 1].downsample_offsets(offsets)  # type: ignore[operator]
            if str(index) in self.attention:
                x = x.replace_features(
                    self.attention[str(index)](x.features, *self.build_attention_windows(index, offsets))
                )
            outputs.append(x)
        return outputs


class SphereUNetSettings(SphereSettings, ResidualUNetSettings):
    pass


class SphereUNet(SphereStages, ResidualUNet):
    settings_class = SphereUNetSettings  # type: ignore[assignment]
    padding_safe = True


class SphereEncoderSettings(SphereSettings, SparseEncoderSettings):
    attention_stages: tuple[NonNegativeInt, ...] | None = Field((1, 2), min_length=1)


class SphereEncoder(SphereStages, SparseEncoder):
    settings_class = SphereEncoderSettings  # type: ignore[assignment]
    padding_safe = True
