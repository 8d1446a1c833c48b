"""Fused BatchNorm, residual addition and ReLU for training: two passes over the features, forward and backward."""

from typing import Any

import torch
from torch import Tensor

from lidarpan_ops.cpu.vector import VECTOR_WIDTH as CPU_VECTOR
from lidarpan_ops.registry import register_operator, uses_triton

MIN_CPU_FUSION_ELEMENTS = 1 << 19
"""Smaller tensors fit in the CPU cache, where torch's separate passes cost less than a call into numba."""


@register_operator("norm")
def _apply_batch_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    num_batches_tracked: Tensor,
    momentum: float,
    eps: float,
    relu: bool,
    valid_count: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Allocate the output and (4, C) statistics: mean, inverse standard deviation, scale and bias. `x` is
    channels-last. Only the Triton kernels take a `valid_count`.

    Like torch's operator, it mutates the running statistics without declaring so, and must not be traced.
    """
    return torch.empty_like(x), weight.new_empty(4, x.shape[-1])


@register_operator("norm")
def _compute_norm_gradients(
    x: Tensor, gradient: Tensor, statistics: Tensor, output: Tensor | None, relu: bool, valid_count: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Allocate the gradients of x, residual, weight and bias.

    The ReLU mask is recomputed from `x`, or read from `output` if a residual was added.
    """
    residual_gradient = x.new_empty(0) if output is None else torch.empty_like(x)
    return torch.empty_like(x), residual_gradient, statistics.new_empty(x.shape[-1]), statistics.new_empty(x.shape[-1])


def _move_channel_axis(x: Any, source_axis: int, target_axis: int) -> Any:
    """Move the channel axis of `x`. The view is detached, since an in-place change to a view costs autograd a copy."""
    return x if x is None or x.ndim <= 2 else x.movedim(source_axis, target_axis).detach()


class _FusedBatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        norm: Any,
        relu: bool,
        valid_count: Tensor | None,
    ) -> Tensor:
        running_statistics = norm.running_mean, norm.running_var, norm.num_batches_tracked
        operands = _move_channel_axis(x, 1, -1), _move_channel_axis(residual, 1, -1), weight, bias
        output, statistics = _apply_batch_norm(
            *operands, *running_statistics, norm.momentum, norm.eps, relu, valid_count
        )
        output = _move_channel_axis(output, -1, 1)
        ctx.relu = relu
        ctx.valid_count = valid_count
        ctx.save_for_backward(x, statistics, output if relu and residual is not None else None)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, statistics, output = ctx.saved_tensors
        operands = (
            _move_channel_axis(x, 1, -1),
            _move_channel_axis(gradient, 1, -1),
            statistics,
            _move_channel_axis(output, 1, -1),
        )
        input_gradient, masked_gradient, weight_gradient, bias_gradient = _compute_norm_gradients(
            *operands, ctx.relu, ctx.valid_count
        )
        residual_gradient = (
            (_move_channel_axis(masked_gradient, -1, 1) if ctx.relu else gradient) if ctx.needs_input_grad[1] else None
        )
        input_gradient = _move_channel_axis(input_gradient, -1, 1)
        return input_gradient, residual_gradient, weight_gradient, bias_gradient, None, None, None


def _is_fusable(norm: Any, x: Tensor) -> bool:
    return (
        norm.training
        and (uses_triton(x) or (x.numel() >= MIN_CPU_FUSION_ELEMENTS and x.shape[1] % CPU_VECTOR == 0))
        and norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
        and norm.weight.dtype == torch.float32
        and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and (x.ndim == 2 or x.movedim(1, -1).is_contiguous())
        and not torch.compiler.is_compiling()
    )


def apply_residual_and_relu(x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """Add the optional `residual` to `x` and apply ReLU if `relu`, in place. Follows a norm that was not fused."""
    x = x if residual is None else x.add_(residual)
    return x.relu_() if relu else x


def _normalize_valid_rows(norm: Any, x: Tensor, residual: Tensor | None, relu: bool, valid_count: Tensor) -> Tensor:
    """The unfused form of `batch_norm` with `valid_count`. The masks also clear the gradients of the padding rows."""
    is_valid = torch.arange(len(x), device=x.device)[:, None] < valid_count
    x = x.where(is_valid, 0)
    if norm.training:
        mean = x.sum(0, dtype=torch.float32) / valid_count
        centered = (x - mean).where(is_valid, 0)
        variance = centered.square().sum(0) / valid_count
        with torch.no_grad():
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(variance * valid_count / (valid_count - 1), norm.momentum)
            norm.num_batches_tracked.add_(1)
        x = torch.addcmul(norm.bias, centered, norm.weight * (variance + norm.eps).rsqrt()).to(x.dtype)
    else:
        x = norm(x)
    return apply_residual_and_relu(x, residual, relu).where(is_valid, 0)


def batch_norm(
    norm: Any, x: Tensor, residual: Tensor | None = None, *, relu: bool = False, valid_count: Tensor | None = None
) -> Tensor:
    """Return `norm(x) + residual` for the torch BatchNorm module `norm`, with ReLU if `relu`, in the dtype of `x`.

    In training, (rows, C) features and channels-last maps use the fused kernels. A single row has no variance, so it is
    normalized with the running statistics. With `valid_count`, an int32 scalar of at least 2, the later rows of a
    (rows, C) `x` are padding: they affect no statistic or gradient, and their outputs and gradients are arbitrary.
    """
    if x.shape[1] != norm.num_features:
        raise ValueError(f"expected {norm.num_features} channels, not {x.shape[1]}")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"expected a residual of {tuple(x.shape)}, not {tuple(residual.shape)}")
    if x.numel() <= x.shape[1]:
        x = torch.nn.functional.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
        return apply_residual_and_relu(x, residual, relu)
    if valid_count is not None and not (uses_triton(x) and _is_fusable(norm, x)):
        return _normalize_valid_rows(norm, x, residual, relu, valid_count)
    if not _is_fusable(norm, x):
        return apply_residual_and_relu(norm(x), residual, relu)
    return _FusedBatchNormFunction.apply(x, residual, norm.weight, norm.bias, norm, relu, valid_count)
