"""Sparse and dense convolution-BatchNorm-ReLU blocks, with BatchNorm fusion for inference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lidarpan_ops.conv import SubmanifoldConv3d
from lidarpan_ops.norm import apply_residual_and_relu, batch_norm
from lidarpan_ops.registry import uses_triton
from lidarpan_ops.sparse import Level, SparseTensor
from lidarpan_ops.winograd import Conv2d

NORM_EPS = 1e-3
NORM_MOMENTUM = 0.04

StatisticsReducer = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
"""Maps one rank's row count, (C,) mean and (C,) variance to those over all ranks."""


class SyncGroup:
    """The state that the `SyncBatchNorm` layers of one network share."""

    def __init__(self) -> None:
        self.reducers: dict[nn.Module, StatisticsReducer] = {}
        """The reducer of each layer that the current forward pass synchronizes. Empty between passes."""


class SyncBatchNorm(_BatchNorm):
    """Replaces `norm` and shares its tensors. It uses statistics over all ranks in the passes that `group` selects.

    Unlike `nn.SyncBatchNorm`, it also runs on the CPU, and a pass may leave it unsynchronized, as a head needs when
    only some ranks have its labels.
    """

    def __init__(self, norm: _BatchNorm, group: SyncGroup) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum, norm.affine)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(self, name, getattr(norm, name))
        self.training = norm.training
        self.group = group

    def _check_input_dim(self, x: Tensor) -> None:
        if x.ndim < 2:
            raise ValueError(f"x has {x.ndim} dimensions; expected at least 2.")

    def forward(self, x: Tensor) -> Tensor:
        if _get_reducer(self) is None:
            return super().forward(x)
        dims = [0, *range(2, x.ndim)]
        row_count = x.numel() // x.shape[1]
        variance, mean = torch.var_mean(x.float(), dims, correction=0) if row_count else (x.sum(dims),) * 2
        mean, scale = update_running_statistics(self, x.new_full((), row_count, dtype=torch.float64), mean, variance)
        bias = (self.bias if self.affine else 0) - mean * scale
        shape = (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(bias.view(shape), x, scale.view(shape)).to(x.dtype)


def _get_reducer(norm: nn.Module) -> StatisticsReducer | None:
    return norm.group.reducers.get(norm) if type(norm) is SyncBatchNorm else None


def _has_fused_kernel(layer: Any) -> bool:
    """Return whether cuDNN's tensor-core kernels for convolution, bias and ReLU cover `layer`."""
    return (
        type(layer) in (nn.Conv2d, Conv2d)
        and layer.weight.dtype == torch.float16
        and layer.groups == 1
        and layer.in_channels % 8 == layer.out_channels % 8 == 0
    )


class BranchConv2d(Conv2d):
    """The output layer of a head: a convolution with few output channels in each of its groups.

    cuDNN runs each group as a separate, padded convolution. On a GPU, one dense convolution is 2 to 3 times faster.
    """

    def build_dense_parameters(self) -> tuple[Tensor, Tensor | None]:
        """Return the block-diagonal weight and the bias, with zero outputs appended up to a multiple of 8."""
        padding = -self.out_channels % 8
        blocks = self.weight.permute(0, 2, 3, 1).unflatten(0, (self.groups, -1))
        identity = torch.eye(self.groups, dtype=blocks.dtype, device=blocks.device)
        weight = (blocks.unsqueeze(4) * identity[:, None, None, None, :, None]).flatten(4).flatten(0, 1)
        weight = nn.functional.pad(weight, (0, 0, 0, 0, 0, 0, 0, padding)).contiguous().permute(0, 3, 1, 2)
        return weight, None if self.bias is None else nn.functional.pad(self.bias, (0, padding))

    def forward(self, x: Tensor, *, relu: bool = False) -> Tensor:
        if self.groups == 1 or not uses_triton(x):
            return super().forward(x, relu=relu)
        output = nn.functional.conv2d(x, *self.build_dense_parameters(), self.stride, self.padding, self.dilation)
        return output[:, : self.out_channels].relu() if relu else output[:, : self.out_channels]


def zero_padding_rows(x: Tensor, valid_count: Tensor | None) -> Tensor:
    """Return (N, C) `x` with zero values and gradients from row `valid_count` on, or unchanged if that is None."""
    return x if valid_count is None else x.where(torch.arange(len(x), device=x.device)[:, None] < valid_count, 0)


class ConvNormAct(nn.Module):
    """A bias-free convolution or linear layer, BatchNorm and ReLU.

    `output_axis` is the weight's output channel axis.
    """

    def __init__(self, layer: Any, norm_class: type[nn.BatchNorm1d | nn.BatchNorm2d], output_axis: int) -> None:
        super().__init__()
        self.layer = layer
        self.output_axis = output_axis
        self.norm: Any = norm_class(self.layer.weight.shape[output_axis], eps=NORM_EPS, momentum=NORM_MOMENTUM)

    def compute_norm_scale(self) -> Tensor:
        """Return the (C,) factor that the BatchNorm applies in inference."""
        return self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()

    @torch.no_grad()
    def fuse_batch_norm(self) -> None:
        """Merge the BatchNorm into the layer's weight and bias, in place."""
        if self.norm is not None:
            scale = self.compute_norm_scale()
            self.layer.weight.movedim(self.output_axis, -1).mul_(scale)
            self.layer.bias = nn.Parameter(self.norm.bias - self.norm.running_mean * scale)
            self.norm = None

    def apply_norm(
        self, x: Tensor, residual: Tensor | None = None, *, relu: bool = False, valid_count: Tensor | None = None
    ) -> Tensor:
        """Apply the norm to `x`, add `residual`, and apply ReLU if `relu`. Training runs the three as one kernel.

        After `fuse_batch_norm`, `x` is modified in place. `valid_count` is that of `batch_norm`.
        """
        norm = self.norm
        if norm is None or _get_reducer(norm):
            return apply_residual_and_relu(x if norm is None else norm(x), residual, relu)
        return batch_norm(norm, x, residual, relu=relu, valid_count=valid_count)

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        if self.norm is None and x.is_cuda and _has_fused_kernel(layer) and not torch.is_grad_enabled():
            geometry = layer.stride, layer.padding, layer.dilation, layer.groups
            # One kernel, where torch's own layers would pass over the map three times.
            return torch.cudnn_convolution_relu(x.to(layer.weight.dtype), layer.weight, layer.bias, *geometry)
        if self.norm is None and type(layer) is Conv2d:
            return layer(x, relu=True)
        return self.apply_norm(layer(x), relu=True)

    def apply_to_valid_rows(self, x: Tensor, valid_count: Tensor | None, *, relu: bool = True) -> Tensor:
        """Apply a linear block to (N, C) `x`, with ReLU if `relu`.

        Rows from `valid_count` on, if that is given, affect no statistic or gradient, and their outputs are zeros.
        """
        if valid_count is None and relu:
            return self(x)
        x = zero_padding_rows(self.layer(zero_padding_rows(x, valid_count)), valid_count)
        return zero_padding_rows(self.apply_norm(x, relu=relu, valid_count=valid_count), valid_count)


def update_running_statistics(norm: Any, row_count: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Update the running statistics of `norm` with the (C,) `mean` and `variance` of `row_count` rows.

    Returns the (C,) mean and scale that BatchNorm applies in training. A synchronized `SyncBatchNorm` first
    reduces the three inputs over all ranks.
    """
    if reducer := _get_reducer(norm):
        row_count, mean, variance = reducer(row_count, mean, variance)
    with torch.no_grad():
        momentum = norm.momentum * (row_count > 1)
        norm.running_mean.lerp_(mean, momentum)
        norm.running_var.lerp_(variance * row_count / (row_count - 1).clamp(min=1), momentum)
    return mean, (norm.weight if norm.affine else 1) * (variance + norm.eps).rsqrt()


def build_linear_block(in_channels: int, out_channels: int) -> ConvNormAct:
    """Build a linear layer from `in_channels` to `out_channels`, with BatchNorm and ReLU."""
    return ConvNormAct(nn.Linear(in_channels, out_channels, bias=False), nn.BatchNorm1d, 0)


def build_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> ConvNormAct:
    """Build a padded 2D convolution from `in_channels` to `out_channels`, with BatchNorm and ReLU.

    `kernel_size` and `stride` apply to both axes.
    """
    return ConvNormAct(
        Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False), nn.BatchNorm2d, 0
    )


def build_upsampling_block(in_channels: int, out_channels: int, factor: int) -> ConvNormAct:
    """Build a block from `in_channels` to `out_channels` that upsamples by `factor` with a transposed convolution."""
    if factor == 1:
        return build_conv_block(in_channels, out_channels, 1)
    return ConvNormAct(nn.ConvTranspose2d(in_channels, out_channels, factor, factor, bias=False), nn.BatchNorm2d, 1)


def build_layer_norm_block(in_channels: int, out_channels: int) -> nn.Sequential:
    """Build a linear layer from `in_channels` to `out_channels`, with LayerNorm and ReLU.

    Use it where rows that are masked afterwards would bias BatchNorm's statistics.
    """
    return nn.Sequential(nn.Linear(in_channels, out_channels), nn.LayerNorm(out_channels), nn.ReLU())


def build_feed_forward(channels: int, hidden_channels: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """Build a pre-norm transformer feed-forward branch: `channels` to `hidden_channels`, `activation`, and back."""
    return nn.Sequential(
        nn.LayerNorm(channels), nn.Linear(channels, hidden_channels), activation(), nn.Linear(hidden_channels, channels)
    )


class SparseBlock(ConvNormAct):
    def __init__(self, convolution: nn.Module) -> None:
        super().__init__(convolution, nn.BatchNorm1d, -1)

    def forward(self, x: SparseTensor, *output_level: Level, residual: Tensor | None = None) -> SparseTensor:  # type: ignore[override]
        """Convolve `x`, normalize, add the (voxels, C) `residual` and apply ReLU.

        Inverse convolutions take `output_level`.
        """
        if self.norm is None:
            return self.layer(x, *output_level, residual=residual, relu=True)
        x = self.layer(x, *output_level)
        return x.replace_features(self.apply_norm(x.features, residual, relu=True, valid_count=x.level.valid_count))


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = SparseBlock(SubmanifoldConv3d(channels, channels))
        self.second = SparseBlock(SubmanifoldConv3d(channels, channels))

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.second(self.first(x), residual=x.features)


def fuse_batch_norms(network: nn.Module) -> None:
    """Merge every BatchNorm of `network` into the preceding layer. The network can no longer be trained or saved."""
    for module in list(network.modules()):
        if isinstance(module, ConvNormAct):
            module.fuse_batch_norm()


def flatten_bev(bev: Tensor) -> Tensor:
    """Reshape the (B, C, H, W) map `bev` to (B, H × W, C). The result is a view if `bev` is channels-last."""
    return bev.permute(0, 2, 3, 1).flatten(1, 2)
