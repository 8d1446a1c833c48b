"""BEVFusion's image neck: a top-down pyramid that merges each coarser stage into the next finer one."""

from dataclasses import replace

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.models.camera_parts import ImageNeck, build_camera_block
from lidarpan.models.parts import BuildContext, FeatureSpecs, Width


class ImagePyramidSettings(Settings):
    width: Width = 256
    stride: PositiveInt = 8
    """Pixels along each side of an output cell. The backbone's stage of this stride and all coarser ones are merged."""


class ImagePyramid(ImageNeck):
    """At each level: bilinear upsampling, concatenation after the finer stage, a 1×1 and a 3×3 convolution."""

    settings_class = ImagePyramidSettings
    padding_safe = True

    def __init__(self, settings: ImagePyramidSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        strides = [spec.stride for spec in input_specs.image_stages]
        if settings.stride not in strides:
            raise InputError(
                f"model.camera.neck.stride is {settings.stride}; expected one of the image backbone's: {strides}."
            )
        self.first_stage_index = strides.index(settings.stride)
        stage_specs = input_specs.image_stages[self.first_stage_index :]
        channels = [spec.channels for spec in stage_specs]
        width = settings.width
        merged_channels = [finer_channels + width for finer_channels in channels[:-2]] + [sum(channels[-2:])]
        self.levels = nn.ModuleList(
            nn.Sequential(build_camera_block(in_channels, width, 1), build_camera_block(width, width))
            for in_channels in merged_channels
        )
        self.output_specs["image"] = replace(stage_specs[0], channels=width)

    def forward(self, stages: list[Tensor]) -> Tensor:
        *finer_stages, x = stages[self.first_stage_index :]
        if not finer_stages:
            return self.levels[0](x)
        for level, finer in zip(reversed(self.levels), reversed(finer_stages), strict=True):
            upsampled = nn.functional.interpolate(x, finer.shape[2:], mode="bilinear")
            x = level(torch.cat([finer, upsampled.to(finer.dtype)], 1))
        return x
