"""A multi-level 2D network whose levels are resampled to one resolution and concatenated.

Its input is the coarsest voxels with height compressed into channels. That map is mostly zeros, so the first
convolution runs as an equivalent sparse one whose kernel spans the grid's height.
"""

from itertools import accumulate, islice
from operator import mul, not_
from typing import Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.layers import ConvNormAct, build_conv_block, build_upsampling_block
from lidarpan.models.parts import BuildContext, FeatureSpec, FeatureSpecs, Neck, Part, Width
from lidarpan_ops import winograd
from lidarpan_ops.conv import InverseConv3d, SparseConv3d
from lidarpan_ops.dense import concatenate_subpixel_maps, place_rows_on_background
from lidarpan_ops.registry import uses_triton
from lidarpan_ops.sparse import Level, SparseTensor


class SparseToDense(ConvNormAct):
    """A dense block on sparse input: empty cells count in BatchNorm and receive its bias. Outputs (B, y, x, z, C)."""

    def __init__(self, convolution: SparseConv3d) -> None:
        super().__init__(convolution, nn.BatchNorm1d, -1)

    def forward(self, x: SparseTensor, addend: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """Convolve `x`, add the optional (B, y, x, z, C) `addend`, normalize and apply ReLU."""
        bias = self.layer.bias
        if bias is not None and addend is None and uses_triton(x.features) and not torch.is_grad_enabled():
            output = self.layer(x, relu=True)
            column_count, row_count, z_size = output.level.shape
            shape = torch.Size((output.level.batch_size, row_count, column_count, z_size))
            cells = place_rows_on_background(output.features, output.level.keys, bias.relu(), shape.numel())
            return cells.unflatten(0, shape)
        sparse_output = self.layer(x)
        if bias is not None:
            sparse_output = sparse_output.replace_features(sparse_output.features - bias)
        dense = sparse_output.dense()
        if addend is not None:
            dense = dense + addend
        if bias is None:
            return self.apply_norm(dense.flatten(0, 3), relu=True).view_as(dense)
        return dense.add_(bias).relu_()


class NeckInputConv(ConvNormAct):
    """A neck's first 3×3 convolution. Its `forward` takes voxels and an optional camera BEV map.

    That map has a convolution of its own, whose output is added before the norm. This equals one convolution on the
    concatenation of both maps, while the LiDAR half stays sparse and keeps the keys of a LiDAR-only model.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.camera_projection: nn.Conv2d | None = None

    def build_camera_projection(self, camera_channels: int, stride: int) -> None:
        """Create the convolution of a camera BEV map with `camera_channels`. `stride` is that of the LiDAR half."""
        out_channels = self.layer.weight.shape[self.output_axis]
        self.camera_projection = winograd.Conv2d(camera_channels, out_channels, 3, stride, 1, bias=False)

    def project_cameras(self, camera_bev: Tensor) -> Tensor:
        """Return the (B, C, H, W) contribution of the (B, camera channels, y, x) `camera_bev`."""
        assert self.camera_projection is not None
        return self.camera_projection(camera_bev)

    @torch.no_grad()
    def fuse_batch_norm(self) -> None:
        if self.norm is not None and self.camera_projection is not None:
            self.camera_projection.weight.movedim(0, -1).mul_(self.compute_norm_scale())
        super().fuse_batch_norm()


class HeightCompressionConv(SparseToDense, NeckInputConv):
    """A 3×3 convolution on the BEV map that has all z layers stacked as channels. Outputs (B, C, H, W)."""

    def __init__(self, in_channels: int, out_channels: int, z_size: int, stride: int = 1) -> None:
        super().__init__(SparseConv3d(in_channels, out_channels, (3, 3, z_size), (stride, stride, z_size), (1, 1, 0)))

    def forward(self, x: SparseTensor, camera_bev: Tensor | None = None) -> Tensor:  # type: ignore[override]
        addend = None if camera_bev is None else self.project_cameras(camera_bev).permute(0, 2, 3, 1).unsqueeze(3)
        return super().forward(x, addend).squeeze(3).permute(0, 3, 1, 2)


@torch.no_grad()
def _build_fuser(in_channels: int, z_size: int) -> HeightCompressionConv:
    """Build a block whose output is initially its non-negative input, with `z_size` layers of `in_channels` stacked.

    It has a bias in place of BatchNorm, whose batch statistics would change that output in training.
    """
    fuser = HeightCompressionConv(in_channels, z_size * in_channels, z_size)
    fuser.fuse_batch_norm()
    fuser.layer.weight.zero_()[1, 1] = torch.eye(z_size * in_channels).unflatten(0, (z_size, in_channels))
    return fuser


class PyramidSettings(Settings):
    widths: tuple[Width, ...] = Field((128, 256), min_length=1)
    """Channels of each level."""
    depths: tuple[Width, ...] = (6, 6)
    """Blocks in each level, including its first convolution."""
    strides: tuple[Literal[1, 2, 4], ...] = (1, 2)
    """Stride of each level's first convolution."""
    up_widths: tuple[Width, ...] = (256, 256)
    """Channels of each level after resampling. The BEV map is their concatenation."""
    out_stride: Literal[1, 2, 4, 8, 16] | None = None
    """Stride of the BEV map relative to the input. By default the first level's."""
    fuser: bool = Field(default=False, exclude_if=not_)
    """Whether LiDAR and camera features merge in a convolution of their own before the first level, as in BEVFusion."""

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if not len(self.widths) == len(self.depths) == len(self.strides) == len(self.up_widths):
            raise ValueError("'widths', 'depths', 'strides' and 'up_widths' each need one number for every level.")
        return self


class BevPyramid(Neck):
    """A BEV feature pyramid that leaves the voxels unchanged.

    Subclasses override `build_block` to change its blocks.
    """

    settings_class = PyramidSettings
    padding_safe = True
    static_training = True
    returns_context = False

    def __init__(self, settings: PyramidSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        cumulative_strides = list(accumulate(settings.strides, mul))
        out_stride = settings.out_stride or settings.strides[0]
        input_spec = input_specs.stages[-1]
        column_count, row_count, z_size = input_spec.shape
        bev_shape = -(-column_count // out_stride), -(-row_count // out_stride), 1
        self.output_specs["bev"] = FeatureSpec(sum(settings.up_widths), input_spec.stride * out_stride, bev_shape)
        self.size_divisibility = input_spec.stride * max(cumulative_strides[-1], out_stride)
        camera_spec = input_specs.get("camera_bev")
        has_both_inputs = camera_spec is not None and input_spec.channels > 0
        self.fuser = _build_fuser(input_spec.channels, z_size) if settings.fuser and has_both_inputs else None
        self.has_dense_input = self.fuser is not None or not input_spec.channels
        """Whether the first level reads a dense map, from the fuser or from the cameras alone, instead of voxels."""
        in_channels = z_size * input_spec.channels or input_specs["camera_bev"].channels
        self.levels: Any = nn.ModuleList()
        self.ups = nn.ModuleList()
        self.subpixel_factors: list[int] = []
        """After `convert_to_subpixel_convolutions`, the upsampling factor that each output of `ups` still needs."""
        for level, (width, stride) in enumerate(zip(settings.widths, settings.strides, strict=True)):
            input_block = (
                build_conv_block(in_channels, width, stride=stride)
                if level or self.has_dense_input
                else self.build_input_block(input_spec.channels, width, z_size, stride)
            )
            blocks = [self.build_block(level, width) for _ in range(settings.depths[level] - 1)]
            self.levels.append(nn.Sequential(input_block, *blocks))
            self.ups.append(
                _build_resampling_block(width, settings.up_widths[level], cumulative_strides[level], out_stride)
            )
            in_channels = width
        if camera_spec is not None and has_both_inputs:
            self._build_camera_projection(camera_spec.channels, settings.strides[0])

    def _build_camera_projection(self, camera_channels: int, first_stride: int) -> None:
        fusing_block = self.fuser or self.levels[0][0]
        fusing_block.build_camera_projection(camera_channels, 1 if self.fuser else first_stride)

    def build_input_block(self, in_channels: int, out_channels: int, z_size: int, stride: int) -> NeckInputConv:
        """Build the convolution with `stride` from `z_size` layers of `in_channels` to a map of `out_channels`."""
        return HeightCompressionConv(in_channels, out_channels, z_size, stride)

    def build_block(self, level: int, width: int) -> nn.Module:
        """Build a block of `level`, other than its first, that preserves the resolution and the `width` channels."""
        return build_conv_block(width, width)

    def prepare_levels(self, level: Level) -> None:
        for module in self.modules():
            if isinstance(module, SparseConv3d | InverseConv3d):
                level.get_downsampled_level(module.window)

    def adapt_pretrained_state(self, pretrained: Part) -> dict[str, Tensor]:
        """If `pretrained` reads no cameras, start with a camera projection of zeros and an identity fuser."""
        if "camera_bev" not in self.input_specs or "camera_bev" in pretrained.input_specs:
            return {}
        state = {f"fuser.{name}": tensor for name, tensor in self.fuser.state_dict().items()} if self.fuser else {}
        first_weight = pretrained.state_dict().get("levels.0.0.layer.weight")
        if self.fuser and first_weight is not None and first_weight.ndim == 5:
            state["levels.0.0.layer.weight"] = first_weight.flatten(2, 3).permute(3, 2, 1, 0)
        return state | {
            name: torch.zeros_like(tensor) for name, tensor in self.state_dict().items() if "camera_projection" in name
        }

    @torch.no_grad()
    def convert_to_subpixel_convolutions(self) -> None:
        """Replace each transposed convolution by a 1 × 1 one that outputs its pixels as channels, for a GPU.

        cuDNN fuses only that form with the bias and ReLU. The norms must be fused already.
        """
        if self.subpixel_factors or type(self).forward.__module__.partition(".")[0] != "lidarpan":
            return  # another `forward` may call `ups` itself
        blocks: Any = self.ups
        for block in blocks:
            layer = block.layer
            factor = layer.stride[0] if isinstance(layer, nn.ConvTranspose2d) else 1
            self.subpixel_factors.append(factor)
            if factor > 1:
                block.layer = nn.Conv2d(layer.in_channels, factor**2 * layer.out_channels, 1, device="meta")
                weight = layer.weight.permute(2, 3, 1, 0).reshape(block.layer.weight.shape)
                block.layer.weight = nn.Parameter(weight.clone(memory_format=torch.channels_last))
                block.layer.bias = nn.Parameter(layer.bias.repeat(factor**2))

    def _run_input_block(self, x: SparseTensor, camera_bev: Tensor | None) -> Tensor:
        input_block = self.levels[0][0]
        if not self.has_dense_input:
            return input_block(x, camera_bev)
        if self.fuser is not None:
            return input_block(self.fuser(x, camera_bev))
        if camera_bev is None:
            spec = self.input_specs["camera_bev"]
            camera_bev = x.features.new_zeros(x.level.batch_size, spec.channels, spec.shape[1], spec.shape[0])
        return input_block(camera_bev)

    def forward(self, x: SparseTensor, camera_bev: Tensor | None = None) -> tuple[Tensor, SparseTensor]:
        (column_count, row_count, _) = self.output_specs["bev"].shape
        feature_maps = []
        features = self._run_input_block(x, camera_bev)
        for index, (level, resample) in enumerate(zip(self.levels, self.ups, strict=True)):
            for block in level if index else islice(level, 1, None):
                features = block(features)
            feature_maps.append(resample(features))
        if self.subpixel_factors:
            first_map, *other_maps = (values.permute(0, 2, 3, 1) for values in feature_maps)
            bev = concatenate_subpixel_maps(first_map, other_maps, self.subpixel_factors, row_count, column_count)
            return bev.permute(0, 3, 1, 2), x
        return torch.cat([values[:, :, :row_count, :column_count] for values in feature_maps], 1), x


def _build_resampling_block(in_channels: int, out_channels: int, stride: int, out_stride: int) -> ConvNormAct:
    if stride >= out_stride:
        return build_upsampling_block(in_channels, out_channels, stride // out_stride)
    factor = out_stride // stride
    return ConvNormAct(nn.Conv2d(in_channels, out_channels, factor, factor, bias=False), nn.BatchNorm2d, 0)
