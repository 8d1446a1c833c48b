"""Fused BatchNorm, residual and ReLU, and its gradients, in two kernel launches each.

In the first, each split of the rows stores two partial sums per channel. In the second, every program reduces all
partial sums in the same order, which avoids both atomics and a separate reduction launch.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lidarpan_ops.gpu.conv import load_rows, store_rows

MAX_PROGRAMS = 256
"""About two per multiprocessor of a large GPU. Reads of the partial sums grow quadratically with this."""
TILE_BYTES = 8192
STAGES = tl.constexpr(3)


@triton.jit
def _load_channels(values: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.load(values + channel, mask=channel < CHANNELS, other=0.0)


@triton.jit
def _load_float_rows(
    matrix: tl.tensor, row: tl.tensor, row_count: int, channel: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    return load_rows(matrix, row, row < row_count, channel, CHANNELS).to(tl.float32)


@triton.jit
def _store_partial_sums(
    partial_sums: tl.tensor, first_sums: tl.tensor, second_sums: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    pointers = partial_sums + tl.program_id(0) * CHANNELS + channel
    tl.store(pointers, tl.sum(first_sums, 0), mask=channel < CHANNELS)
    tl.store(pointers + tl.num_programs(0) * CHANNELS, tl.sum(second_sums, 0), mask=channel < CHANNELS)


@triton.jit
def _reduce_partial_sums(
    partial_sums: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    split_count = tl.num_programs(0)
    first_sums = tl.zeros((BLOCK, channel.shape[0]), tl.float32)
    second_sums = tl.zeros((BLOCK, channel.shape[0]), tl.float32)
    for start in range(0, split_count, BLOCK):
        split = start + tl.arange(0, BLOCK)
        first_sums += _load_float_rows(partial_sums, split, split_count, channel, CHANNELS)
        second_sums += _load_float_rows(partial_sums + split_count * CHANNELS, split, split_count, channel, CHANNELS)
    return tl.sum(first_sums, 0), tl.sum(second_sums, 0)


@triton.jit
def _apply_affine(centered: tl.tensor, scale: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """Use one FMA, which rounds identically in every kernel, so that the backward ReLU mask equals the forward one."""
    return tl.fma(centered, scale[None, :], bias[None, :])


@triton.jit(do_not_specialize=["row_count"])
def _accumulate_moments_kernel(
    x: tl.tensor,
    partial_sums: tl.tensor,
    valid_count: tl.tensor,
    row_count: int,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Sum about a pivot, the mean of evenly spaced rows, to avoid cancellation. The pivot is stored last in
    `partial_sums`.
    """
    if valid_count is not None:
        row_count = tl.load(valid_count)
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    spacing = tl.cdiv(row_count, BLOCK)
    pivot = tl.sum(_load_float_rows(x, tl.arange(0, BLOCK) * spacing, row_count, channel, CHANNELS), 0) / tl.cdiv(
        row_count, spacing
    )
    sums = tl.zeros((BLOCK, WIDTH), tl.float32)
    squares = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in tl.range(tl.program_id(0) * BLOCK, row_count, tl.num_programs(0) * BLOCK, num_stages=STAGES):
        row = start + tl.arange(0, BLOCK)
        centered = tl.where(
            (row < row_count)[:, None], _load_float_rows(x, row, row_count, channel, CHANNELS) - pivot[None, :], 0.0
        )
        sums += centered
        squares += centered * centered
    _store_partial_sums(partial_sums, sums, squares, channel, CHANNELS)
    if tl.program_id(0) == 0:
        tl.store(partial_sums + 2 * tl.num_programs(0) * CHANNELS + channel, pivot, mask=channel < CHANNELS)


@triton.jit
def _update_running_statistic(
    running: tl.tensor, value: tl.tensor, momentum: float, channel: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    previous = _load_channels(running, channel, CHANNELS)
    tl.debug_barrier()  # several warps may hold one channel, and none may read what another has updated
    tl.store(running + channel, previous + momentum * (value - previous), mask=channel < CHANNELS)


@triton.jit(do_not_specialize=["row_count"])
def _normalize_features_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    partial_sums: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    num_batches_tracked: tl.tensor,
    output: tl.tensor,
    statistics: tl.tensor,
    momentum: float,
    eps: float,
    RELU: tl.constexpr,
    valid_count: tl.tensor,
    row_count: int,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    if valid_count is not None:
        row_count = tl.load(valid_count)
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    sums, squares = _reduce_partial_sums(partial_sums, channel, CHANNELS, BLOCK)
    offset = sums / row_count
    mean = _load_channels(partial_sums + 2 * tl.num_programs(0) * CHANNELS, channel, CHANNELS) + offset
    variance = tl.maximum(squares / row_count - offset * offset, 0.0, propagate_nan=tl.PropagateNan.ALL)
    inverse_std = tl.rsqrt(variance + eps)
    scale = _load_channels(weight, channel, CHANNELS) * inverse_std
    shift = _load_channels(bias, channel, CHANNELS)
    if tl.program_id(0) == 0:
        tl.store(statistics + channel, mean, mask=channel < CHANNELS)
        tl.store(statistics + CHANNELS + channel, inverse_std, mask=channel < CHANNELS)
        tl.store(statistics + 2 * CHANNELS + channel, scale, mask=channel < CHANNELS)
        tl.store(statistics + 3 * CHANNELS + channel, shift, mask=channel < CHANNELS)
        _update_running_statistic(running_mean, mean, momentum, channel, CHANNELS)
        _update_running_statistic(running_variance, variance * row_count / (row_count - 1), momentum, channel, CHANNELS)
        if tl.program_id(1) == 0:
            tl.store(num_batches_tracked, tl.load(num_batches_tracked) + 1)
    for start in tl.range(tl.program_id(0) * BLOCK, row_count, tl.num_programs(0) * BLOCK, num_stages=STAGES):
        row = start + tl.arange(0, BLOCK)
        value = _apply_affine(_load_float_rows(x, row, row_count, channel, CHANNELS) - mean[None, :], scale, shift)
        if residual is not None:
            value += _load_float_rows(residual, row, row_count, channel, CHANNELS)
        if RELU:
            value = tl.where(value < 0, 0.0, value)
        store_rows(output, row, row < row_count, channel, CHANNELS, value)


def _compute_launch_layout(x: Tensor, valid_count: Tensor | None) -> tuple[tuple[int, int], tuple[Any, ...]]:
    """Return the launch grid (row splits, channel blocks) and the last five arguments of every kernel."""
    channels = x.shape[-1]
    row_count = x.numel() // channels
    width = min(max(1 << (channels - 1).bit_length(), 8), 64)
    block = TILE_BYTES // (width * x.element_size())
    channel_block_count = -(-channels // width)
    split_count = max(min(MAX_PROGRAMS // channel_block_count, row_count // (2 * block)), 1)
    return (split_count, channel_block_count), (valid_count, row_count, channels, block, width)


def apply_batch_norm(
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
    *outputs: Tensor,
) -> None:
    """Fill `outputs` (output, statistics) and update the running statistics. See the operator in
    `lidarpan_ops.norm`.
    """
    grid, sizes = _compute_launch_layout(x, valid_count)
    partial_sums = weight.new_empty(2 * grid[0] + 1, x.shape[-1])
    running_statistics = (running_mean, running_variance, num_batches_tracked)
    _accumulate_moments_kernel[grid](x, partial_sums, *sizes, num_warps=8)
    _normalize_features_kernel[grid](
        x, residual, partial_sums, weight, bias, *running_statistics, *outputs, momentum, eps, relu, *sizes, num_warps=8
    )


@triton.jit
def _load_forward_statistics(
    statistics: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load the mean, scale and bias of the forward pass."""
    mean = _load_channels(statistics, channel, CHANNELS)
    scale = _load_channels(statistics + 2 * CHANNELS, channel, CHANNELS)
    return mean, scale, _load_channels(statistics + 3 * CHANNELS, channel, CHANNELS)


@triton.jit(do_not_specialize=["row_count"])
def _accumulate_gradient_sums_kernel(
    x: tl.tensor,
    dy: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    masked_gradient: tl.tensor,
    partial_sums: tl.tensor,
    RELU: tl.constexpr,
    valid_count: tl.tensor,
    row_count: int,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    if valid_count is not None:
        row_count = tl.load(valid_count)
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    mean, scale, bias = _load_forward_statistics(statistics, channel, CHANNELS)
    sums = tl.zeros((BLOCK, WIDTH), tl.float32)
    moment = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in tl.range(tl.program_id(0) * BLOCK, row_count, tl.num_programs(0) * BLOCK, num_stages=STAGES):
        row = start + tl.arange(0, BLOCK)
        centered = _load_float_rows(x, row, row_count, channel, CHANNELS) - mean[None, :]
        gradient = _load_float_rows(dy, row, row_count, channel, CHANNELS)
        if y is not None:
            gradient = tl.where(_load_float_rows(y, row, row_count, channel, CHANNELS) <= 0, 0.0, gradient)
            store_rows(masked_gradient, row, row < row_count, channel, CHANNELS, gradient)
        if RELU:
            gradient = tl.where(_apply_affine(centered, scale, bias) <= 0, 0.0, gradient)
        sums += gradient
        moment += gradient * centered
    _store_partial_sums(partial_sums, sums, moment, channel, CHANNELS)


@triton.jit(do_not_specialize=["row_count"])
def _compute_input_gradient_kernel(
    x: tl.tensor,
    dy: tl.tensor,
    statistics: tl.tensor,
    partial_sums: tl.tensor,
    dx: tl.tensor,
    weight_gradient: tl.tensor,
    bias_gradient: tl.tensor,
    RELU: tl.constexpr,
    valid_count: tl.tensor,
    row_count: int,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Fill `dx` with the scaled gradient minus its linear regression on the centered input."""
    if valid_count is not None:
        row_count = tl.load(valid_count)
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    mean, scale, bias = _load_forward_statistics(statistics, channel, CHANNELS)
    inverse_std = _load_channels(statistics + CHANNELS, channel, CHANNELS)
    sums, moment = _reduce_partial_sums(partial_sums, channel, CHANNELS, BLOCK)
    if tl.program_id(0) == 0:
        tl.store(weight_gradient + channel, moment * inverse_std, mask=channel < CHANNELS)
        tl.store(bias_gradient + channel, sums, mask=channel < CHANNELS)
    intercept = sums / row_count
    slope = moment * inverse_std * inverse_std / row_count
    for start in tl.range(tl.program_id(0) * BLOCK, row_count, tl.num_programs(0) * BLOCK, num_stages=STAGES):
        row = start + tl.arange(0, BLOCK)
        centered = _load_float_rows(x, row, row_count, channel, CHANNELS) - mean[None, :]
        gradient = _load_float_rows(dy, row, row_count, channel, CHANNELS)
        if RELU:
            gradient = tl.where(_apply_affine(centered, scale, bias) <= 0, 0.0, gradient)
        corrected_gradient = gradient - intercept[None, :] - slope[None, :] * centered
        store_rows(dx, row, row < row_count, channel, CHANNELS, corrected_gradient * scale[None, :])


def compute_norm_gradients(
    x: Tensor,
    dy: Tensor,
    statistics: Tensor,
    output: Tensor | None,
    relu: bool,
    valid_count: Tensor | None,
    input_gradient: Tensor,
    residual_gradient: Tensor,
    *parameter_gradients: Tensor,
) -> None:
    """Fill `input_gradient`, `residual_gradient` and `parameter_gradients` (weight, bias) from the output gradient
    `dy`.
    """
    grid, sizes = _compute_launch_layout(x, valid_count)
    masked_gradient, relu = (dy, relu) if output is None else (residual_gradient, False)
    partial_sums = statistics.new_empty(2 * grid[0], x.shape[-1])
    _accumulate_gradient_sums_kernel[grid](
        x, dy, output, statistics, masked_gradient, partial_sums, relu, *sizes, num_warps=8
    )
    _compute_input_gradient_kernel[grid](
        x, masked_gradient, statistics, partial_sums, input_gradient, *parameter_gradients, relu, *sizes, num_warps=8
    )
