"""Sparse convolution layers. Weights are (kx, ky, kz, in, out) and are not flipped, as in `torch.nn.Conv3d`."""

from math import prod, sqrt
from typing import Any

import torch
from torch import Tensor, nn

from lidarpan_ops.maps import ConvGeometry, KernelMap, Triple, to_triple
from lidarpan_ops.registry import register_operator, uses_triton
from lidarpan_ops.sparse import Level, SparseTensor

MIN_GROUPING_OFFSETS = 2
"""Kernel maps of at least this many offsets are grouped, which lets a tile skip a quarter to four fifths of them."""
MAX_RAW_CHANNELS = 8
"""Inputs this narrow may be coordinates, so autocast does not cast them to bfloat16 (25 cm resolution at 50 m)."""


@register_operator("conv", strided_argument=1)
def _convolve_features(
    features: Tensor,
    weight: Tensor,
    sources: Tensor,
    targets: Tensor,
    tiles: Tensor,
    row_count: int,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    transposed: bool,
    mirrored: bool,
) -> Tensor:
    """`weight` is (offsets, in, out), or (offsets, out, in) if `transposed`; `mirrored` reverses its offsets."""
    return features.new_empty(row_count, weight.shape[1 if transposed else 2])


@register_operator("conv")
def _compute_weight_gradient(
    features: Tensor, gradient: Tensor, sources: Tensor, targets: Tensor, sizes: Tensor
) -> Tensor:
    """`sources`, `targets` and `sizes` are the result of `KernelMap.get_pair_lists`."""
    offset_count = sizes.shape[0] if uses_triton(features) else sizes.shape[1] - 1
    return features.new_empty(offset_count, features.shape[1], gradient.shape[1], dtype=torch.float32)


def _cast_features(features: Tensor) -> Tensor:
    """Cast (N, C) `features` to the dtype of CUDA autocast, and reject a dtype that the kernels do not have."""
    if features.is_cuda and torch.is_autocast_enabled("cuda"):
        autocast_dtype = torch.get_autocast_dtype("cuda")
        if autocast_dtype != torch.bfloat16 or features.shape[1] > MAX_RAW_CHANNELS:
            features = features.to(autocast_dtype)
    if features.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"features must be float32, float16 or bfloat16, not {features.dtype}")
    return features


def _prepare_operands(
    features: Tensor, weight: Tensor, kernel_map: KernelMap
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    weight = weight if weight.ndim == 3 else weight.flatten(0, -3)
    weight = weight if weight.dtype == features.dtype else weight.to(features.dtype)
    return features, weight, kernel_map.sources, kernel_map.targets, kernel_map.tiles


class _SparseConvFunction(torch.autograd.Function):
    """Casts the weight internally, so that its float32 gradient is not rounded to half precision and cast back.

    `backward_map` maps outputs to inputs. If it is None (submanifold), the mirrored `forward_map` is used.
    """

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        row_count: int,
        forward_map: KernelMap,
        backward_map: KernelMap | None,
    ) -> Tensor:
        operands = _prepare_operands(features, weight, forward_map)
        ctx.save_for_backward(*operands[:2])
        ctx.forward_map = forward_map
        ctx.backward_map = backward_map
        ctx.shape = weight.shape
        return _convolve_features(*operands, row_count, None, None, False, False, False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        is_submanifold = ctx.backward_map is None
        gradient = gradient.contiguous()
        feature_gradient = None
        weight_gradient = None
        if ctx.needs_input_grad[1]:
            weight_gradient = _compute_weight_gradient(
                features, gradient, *ctx.forward_map.get_pair_lists(cache=is_submanifold)
            ).view(ctx.shape)
        if ctx.needs_input_grad[0]:
            operands = _prepare_operands(gradient, weight, ctx.forward_map if is_submanifold else ctx.backward_map)
            feature_gradient = _convolve_features(*operands, features.shape[0], None, None, False, True, is_submanifold)
        return feature_gradient, weight_gradient, None, None, None


class _Convolution(nn.Module):
    """Base layer. `forward` can add a `residual` and apply `relu`; without gradients, both are fused into the
    kernel.
    """

    def __init__(self, in_channels: int, out_channels: int, window: ConvGeometry, bias: bool) -> None:
        super().__init__()
        if min(in_channels, out_channels, *window.kernel, *window.stride) < 1 or min(window.padding) < 0:
            raise ValueError(f"channels, kernel and stride must be positive, and padding not negative: {window}")
        self.window = window
        bound = 1 / sqrt(in_channels * prod(window.kernel))
        self.weight = nn.Parameter(torch.empty(*window.kernel, in_channels, out_channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None

    def extra_repr(self) -> str:
        return f"{self.weight.shape[3]}, {self.weight.shape[4]}, {self.window}"

    def _get_kernel_map(self, fine_level: Level, direction: str) -> KernelMap:
        return fine_level.get_kernel_map(
            self.window, direction, grouped=prod(self.window.kernel) >= MIN_GROUPING_OFFSETS
        )

    def _apply_convolution(
        self, features: Tensor, fine_level: Level, direction: str, residual: Tensor | None, relu: bool
    ) -> SparseTensor:
        output_level = fine_level.get_downsampled_level(self.window) if direction == "strided" else fine_level
        if features.shape[1] != self.weight.shape[3]:
            raise ValueError(f"expected {self.weight.shape[3]} channels, not {features.shape[1]}")
        if residual is not None and residual.shape != (output_level.voxel_count, self.weight.shape[4]):
            raise ValueError(
                f"expected a residual of {(output_level.voxel_count, self.weight.shape[4])}, not {residual.shape}"
            )
        features = _cast_features(features)
        forward_map = self._get_kernel_map(fine_level, direction)
        if not torch.is_grad_enabled():
            operands = _prepare_operands(features, self.weight, forward_map)
            return SparseTensor(
                _convolve_features(*operands, output_level.voxel_count, self.bias, residual, relu, False, False),
                output_level,
            )

        backward_direction = {"strided": "inverse", "inverse": "strided"}.get(direction)
        backward_map = self._get_kernel_map(fine_level, backward_direction) if backward_direction else None
        output = _SparseConvFunction.apply(features, self.weight, output_level.voxel_count, forward_map, backward_map)
        if self.bias is not None:
            output = output + self.bias.to(output.dtype).where((output_level.keys >= 0)[:, None], 0)
        if residual is not None:
            output = output + residual.to(output.dtype)
        return SparseTensor(output.relu() if relu else output, output_level)


class SubmanifoldConv3d(_Convolution):
    """A centered convolution whose output voxels are exactly the input voxels (spconv's `SubMConv3d`)."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int | Triple = 3, *, bias: bool = False) -> None:
        x, y, z = to_triple(kernel)
        if not x % 2 == y % 2 == z % 2 == 1:
            raise ValueError(f"kernel sizes of a submanifold convolution must be odd, not {kernel}")
        super().__init__(in_channels, out_channels, ConvGeometry((x, y, z), (1, 1, 1), (x // 2, y // 2, z // 2)), bias)

    def forward(self, x: SparseTensor, *, residual: Tensor | None = None, relu: bool = False) -> SparseTensor:
        """Convolve `x`, add the optional (voxel_count, out_channels) `residual`, and apply ReLU if `relu`."""
        return self._apply_convolution(x.features, x.level, "submanifold", residual, relu)


class _StridedConvolution(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int | Triple = 3,
        stride: int | Triple = 2,
        padding: int | Triple = 0,
        *,
        bias: bool = False,
    ) -> None:
        super().__init__(
            in_channels, out_channels, ConvGeometry(to_triple(kernel), to_triple(stride), to_triple(padding)), bias
        )


class SparseConv3d(_StridedConvolution):
    """A regular sparse convolution: an output voxel is active if its window contains an input voxel."""

    def forward(self, x: SparseTensor, *, residual: Tensor | None = None, relu: bool = False) -> SparseTensor:
        """Convolve `x`, add the optional (output voxels, out_channels) `residual`, and apply ReLU if `relu`."""
        return self._apply_convolution(x.features, x.level, "strided", residual, relu)


class InverseConv3d(_StridedConvolution):
    """A transposed convolution onto the input voxels of a `SparseConv3d` with the same geometry."""

    def forward(
        self, x: SparseTensor, output_level: Level, *, residual: Tensor | None = None, relu: bool = False
    ) -> SparseTensor:
        """Upsample `x` onto `output_level`, add the optional (output voxels, out_channels) `residual`, and apply ReLU
        if `relu`.
        """
        if output_level.get_downsampled_level(self.window) is not x.level:
            raise ValueError(f"x.level is not the result of downsampling output_level with {self.window}")
        return self._apply_convolution(x.features, output_level, "inverse", residual, relu)
