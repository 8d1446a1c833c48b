"""Global Context Pooling: a dense 2D network on the coarsest voxels, whose output is also projected back to them.

The paper compresses height into the channels of a dense map and expands it again. That map is mostly zeros, so both
convolutions run here as equivalent sparse ones whose kernels span the grid's height.
"""

from typing import Any, Self

from pydantic import Field, model_validator
from torch import Tensor

from lidarpan.config import Settings
from lidarpan.models.layers import SparseBlock
from lidarpan.models.necks.pyramid import BevPyramid, PyramidSettings
from lidarpan.models.parts import BuildContext, FeatureSpecs, Width
from lidarpan_ops.conv import InverseConv3d
from lidarpan_ops.sparse import SparseTensor


class GlobalContextSettings(Settings):
    widths: tuple[Width, ...] = Field((128, 256), min_length=1)
    """Channels of each level. All levels but the first halve the resolution."""
    depths: tuple[Width, ...] = (6, 6)
    """Convolutions in each level."""
    up_width: Width = 256
    """Channels of each level after upsampling to the first level's resolution. The BEV map concatenates them."""

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if len(self.widths) != len(self.depths):
            raise ValueError("'widths' and 'depths' each need one number for every level.")
        return self


class GlobalContextPooling(BevPyramid):
    settings_class = GlobalContextSettings  # type: ignore[assignment]
    padding_safe = True
    static_training = True
    returns_context = True
    unfold: SparseBlock | None

    def __init__(self, settings: GlobalContextSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        level_count = len(settings.widths)
        strides: Any = (1, *[2] * (level_count - 1))
        up_widths = (settings.up_width,) * level_count
        pyramid_settings = PyramidSettings(
            widths=settings.widths, depths=settings.depths, strides=strides, up_widths=up_widths
        )
        super().__init__(pyramid_settings, build_context, input_specs)
        self.settings = settings
        self.size_divisibility = 1  # every level is cropped to the first one's shape
        # Registered now, because stored optimizer state is indexed by parameter order.
        self.register_module("unfold", None)

    def build_context_layers(self) -> None:
        input_spec = self.input_specs.stages[-1]
        kernel_size = (1, 1, input_spec.shape[2])
        bev_channels = self.output_specs["bev"].channels
        self.unfold = SparseBlock(InverseConv3d(bev_channels, input_spec.channels, kernel_size, kernel_size))

    def forward(self, x: SparseTensor, camera_bev: Tensor | None = None) -> tuple[Tensor, SparseTensor]:
        bev, _ = super().forward(x, camera_bev)
        if self.unfold is not None:
            pillar_level = x.level.get_downsampled_level(self.unfold.layer.window)
            x = self.unfold(SparseTensor.from_dense(bev.permute(0, 2, 3, 1)[:, :, :, None], pillar_level), x.level)
        return bev, x
