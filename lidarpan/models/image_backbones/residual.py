"""A small residual image backbone that needs no other package and has no pretrained weights."""

from typing import Self

from pydantic import Field, model_validator
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.camera_parts import ImageBackbone, build_camera_block
from lidarpan.models.parts import BuildContext, Depth, FeatureSpecs, Width


class SmallResNetSettings(Settings):
    widths: tuple[Width, ...] = Field((16, 32, 64, 96), min_length=1, max_length=6)
    """Channels of each stage. Every stage halves the resolution."""
    blocks: tuple[Depth, ...] = (0, 0, 1, 1)
    """Residual blocks in each stage, after its strided convolution."""

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if len(self.widths) != len(self.blocks):
            raise ValueError("'widths' and 'blocks' each need one number for every stage.")
        return self


class BasicBlock(nn.Module):
    """Two 3×3 convolutions of `channels` with a skip connection."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = build_camera_block(channels, channels)
        self.second = build_camera_block(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.second.apply_norm(self.second.layer(self.first(x)), x, relu=True)


class SmallResNet(ImageBackbone):
    settings_class = SmallResNetSettings
    padding_safe = True

    def __init__(self, settings: SmallResNetSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.stages = nn.ModuleList(
            nn.Sequential(build_camera_block(in_channels, width, stride=2), *map(BasicBlock, [width] * block_count))
            for in_channels, width, block_count in zip(
                (3, *settings.widths), settings.widths, settings.blocks, strict=False
            )
        )
        self.declare_stages(settings.widths, [2 << index for index in range(len(settings.widths))])

    def forward(self, images: Tensor) -> list[Tensor]:
        x = images
        return [x := stage(x) for stage in self.stages]
