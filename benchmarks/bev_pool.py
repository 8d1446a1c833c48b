"""BEV pooling at BEVFusion's size, beside the sort-and-cumsum form of Lift-Splat-Shoot."""

import math
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.timing import Row, is_device_available, measure_median_ms
from lidarpan.models.bev_grid import BevGrid
from lidarpan_ops.bev_pool import pool_bev

BEV_GRID = BevGrid((-54, -54), (0.3, 0.3), (360, 360))
CAMERA_COUNT = 6
FEATURE_SHAPE = (32, 88)
FOCAL_LENGTH = 76.0
"""In feature cells: nuScenes' 1,266 pixels, resized by 0.48, at stride 8."""
CHANNELS = 80


def compute_cell_indices() -> Tensor:
    """Return the (pixels, 118) cells of level cameras that are spaced evenly around the origin."""
    row_count, column_count = FEATURE_SHAPE
    depth = torch.arange(1, 60, 0.5)
    yaw = torch.arange(CAMERA_COUNT)[:, None, None, None] * math.tau / CAMERA_COUNT
    down = (torch.arange(row_count)[:, None, None] - row_count / 4) / FOCAL_LENGTH * depth
    right = (torch.arange(column_count)[:, None] + 0.5 - column_count / 2) / FOCAL_LENGTH * depth
    xy = torch.stack([depth * yaw.cos() + right * yaw.sin(), depth * yaw.sin() - right * yaw.cos()], -1)
    return BEV_GRID.ravel_coordinates(BEV_GRID.to_cells(xy)).where(down.abs() < 20, -1).flatten(0, 2).int()


def pool_with_cumsum(depth: Tensor, features: Tensor, cell_indices: Tensor, cell_count: int) -> Tensor:
    """Return the result of `pool_bev` by sorting the outer product and differencing its cumulative sum."""
    products = (depth[:, :, None] * features[:, None]).flatten(0, 1)
    sorted_cells, order = cell_indices.flatten().sort()
    keep_mask = sorted_cells >= 0
    sorted_cells = sorted_cells[keep_mask]
    is_last_in_cell = sorted_cells.diff(append=sorted_cells.new_full((1,), cell_count)) > 0
    totals = products[order[keep_mask]].cumsum(0)[is_last_in_cell]
    output = features.new_zeros(cell_count, features.shape[1])
    output[sorted_cells[is_last_in_cell]] = totals.diff(dim=0, prepend=torch.zeros_like(totals[:1]))
    return output


def _measure_device(device: str) -> Iterator[Row]:
    torch.manual_seed(0)
    cell_indices = compute_cell_indices().to(device)
    depth = torch.randn(cell_indices.shape, device=device).softmax(1).requires_grad_()
    features = torch.randn(len(depth), CHANNELS, device=device, requires_grad=True)
    inputs = depth.detach(), features.detach(), cell_indices, BEV_GRID.cell_count
    torch.testing.assert_close(pool_bev(*inputs), pool_with_cumsum(*inputs), atol=0.02, rtol=0)
    output_gradient = torch.randn(BEV_GRID.cell_count, CHANNELS, device=device)

    def run_forward_and_backward() -> None:
        torch.autograd.grad(pool_bev(depth, features, *inputs[2:]), (depth, features), output_gradient)

    workloads = partial(pool_bev, *inputs), partial(pool_with_cumsum, *inputs), run_forward_and_backward
    if device == "cpu":
        ours_ms, peer_ms, training_ms = measure_median_ms(*workloads, repeats=3, clock=time.process_time)
    else:
        ours_ms, peer_ms, training_ms = measure_median_ms(*workloads, repeats=20, synchronize=torch.cuda.synchronize)
    case = f"BEV pooling, {cell_indices.numel() / 1e6:.1f}M frustum points × {CHANNELS}"
    yield Row(case=case, device=device, ours_ms=ours_ms, peer="sort and cumsum", peer_ms=peer_ms)
    yield Row(case=f"{case}, with backward", device=device, ours_ms=training_ms, peer=None, peer_ms=None)


def run(data: Path | None) -> Iterator[Row]:
    for device in filter(is_device_available, ("cpu", "cuda")):
        yield from _measure_device(device)
