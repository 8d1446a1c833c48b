"""BEV pooling and its gradients, with no float atomics: one program writes each output value."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lidarpan_ops.gpu.scatter import sort_by_group

TILE_ELEMENTS = 2048
"""Values that one program holds."""
CELL_BLOCK = 2
"""Cells that one program sums. It is small because cells near a camera hold 100 times more points than distant ones."""
MAX_BLOCK_WIDTH = 128


@triton.jit(do_not_specialize=["cell_count"])
def _pool_frustum_kernel(
    depth: tl.tensor,
    features: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    output: tl.tensor,
    cell_count: int,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CELLS: tl.constexpr,
    POINTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    cell = tl.program_id(0) * CELLS + tl.arange(0, CELLS)
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    start = tl.load(starts + cell, mask=cell < cell_count, other=0)
    point_count = tl.load(starts + cell + 1, mask=cell < cell_count, other=0) - start
    accumulator = tl.zeros((CELLS, POINTS, WIDTH), tl.float32)
    for step in range(0, tl.max(point_count), POINTS):
        rank = step + tl.arange(0, POINTS)[None, :]
        mask = rank < point_count[:, None]
        point = tl.load(order + start[:, None] + rank, mask=mask, other=0).to(tl.int32)
        weight = tl.load(depth + point, mask=mask, other=0).to(tl.float32)
        address = features + (point // BINS).to(tl.int64)[:, :, None] * CHANNELS + channel[None, None, :]
        value = tl.load(address, mask=mask[:, :, None] & (channel < CHANNELS)[None, None, :], other=0)
        accumulator += weight[:, :, None] * value.to(tl.float32)
    tl.store(
        output + cell.to(tl.int64)[:, None] * CHANNELS + channel[None, :],
        tl.sum(accumulator, 1).to(output.dtype.element_ty),
        mask=(cell < cell_count)[:, None] & (channel < CHANNELS)[None, :],
    )


def pool_frustum(depth: Tensor, features: Tensor, cell_indices: Tensor, cell_count: int, output: Tensor) -> None:
    """Fill the `cell_count` rows of `output` with the sums of `depth` times `features` at `cell_indices`."""
    if not depth.numel() or not output.numel():
        output.zero_()
        return
    starts = torch.empty(cell_count + 1, dtype=torch.int32, device=depth.device)
    _, order = sort_by_group(cell_indices.flatten(), starts)
    channels = features.shape[1]
    width = min(triton.next_power_of_2(channels), MAX_BLOCK_WIDTH)
    point_block = min(TILE_ELEMENTS // (CELL_BLOCK * width), 32)
    _pool_frustum_kernel[(triton.cdiv(cell_count, CELL_BLOCK), triton.cdiv(channels, width))](
        depth, features, order, starts, output, cell_count, depth.shape[1], channels, CELL_BLOCK, point_block, width
    )


@triton.jit(do_not_specialize=["cell_count"])
def _frustum_gradients_kernel(
    gradient: tl.tensor,
    depth: tl.tensor,
    features: tl.tensor,
    cell_indices: tl.tensor,
    depth_gradient: tl.tensor,
    feature_gradient: tl.tensor,
    cell_count: int,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BIN_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, WIDTH)
    value = tl.load(features + pixel * CHANNELS + channel, mask=channel < CHANNELS, other=0).to(tl.float32)
    accumulator = tl.zeros((BIN_BLOCK, WIDTH), tl.float32)
    for step in range(0, BINS, BIN_BLOCK):
        depth_bin = step + tl.arange(0, BIN_BLOCK)
        point = pixel * BINS + depth_bin
        cell = tl.load(cell_indices + point, mask=depth_bin < BINS, other=-1).to(tl.int64)
        in_grid = (cell >= 0) & (cell < cell_count)
        weight = tl.load(depth + point, mask=in_grid, other=0).to(tl.float32)
        address = gradient + cell[:, None] * CHANNELS + channel[None, :]
        cell_gradient = tl.load(address, mask=in_grid[:, None] & (channel < CHANNELS)[None, :], other=0).to(tl.float32)
        accumulator += weight[:, None] * cell_gradient
        dot_product = tl.where(in_grid, tl.sum(cell_gradient * value[None, :], 1), 0.0)
        tl.store(depth_gradient + point, dot_product.to(depth_gradient.dtype.element_ty), mask=depth_bin < BINS)
    result = tl.sum(accumulator, 0).to(feature_gradient.dtype.element_ty)
    tl.store(feature_gradient + pixel * CHANNELS + channel, result, mask=channel < CHANNELS)


def compute_frustum_gradients(
    gradient: Tensor,
    depth: Tensor,
    features: Tensor,
    cell_indices: Tensor,
    depth_gradient: Tensor,
    feature_gradient: Tensor,
) -> None:
    """Fill `depth_gradient` and `feature_gradient` from the `gradient` of the output of `pool_frustum`."""
    cell_count, channels = gradient.shape
    width = triton.next_power_of_2(max(channels, 1))
    bin_block = min(max(TILE_ELEMENTS // width, 1), 64)
    tensors = gradient, depth, features, cell_indices, depth_gradient, feature_gradient
    _frustum_gradients_kernel[(len(depth),)](*tensors, cell_count, depth.shape[1], channels, bin_block, width)
