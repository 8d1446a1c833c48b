"""The encoder's inference, with voxelizing, as points, batch and voxel size vary one at a time."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.backbone import INPUT_CHANNELS, NETWORKS, Backbone
from benchmarks.inputs import load_scans, transform_scan
from benchmarks.timing import Row, is_device_available, measure_median_ms, measure_peak_mib
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.replay import Replays
from lidarpan_ops.sparse import Level, SparseTensor
from lidarpan_ops.voxelize import voxelize

LOW = (-76.8, -76.8, -4.0)
SPAN = (153.6, 153.6, 8.0)
CASES = [  # scans in each sample, samples, and the side of a voxel
    *((scans, 1, 0.1) for scans in (1 / 6, 1, 4, 17)),
    *((1, batch_size, 0.1) for batch_size in (4, 16)),
    *((1, 1, voxel_size) for voxel_size in (0.05, 0.2)),
]


def _compute_voxel_means(
    voxel_size: float, batch_size: int, points: Tensor, batch_index: Tensor, capacities: Capacities | None
) -> SparseTensor:
    x, y, z = (round(span / voxel_size) for span in SPAN)
    voxels = voxelize(
        points, LOW, (voxel_size,) * 3, (x, y, z), batch_index=batch_index, batch_size=batch_size, capacities=capacities
    )
    means = nn.functional.pad(voxels.points.mean(points), (0, INPUT_CHANNELS - points.shape[1]))
    return SparseTensor(means.half() if means.is_cuda else means, voxels.level)


def _count_voxels(level: Level, network: Backbone) -> int:
    """On all of the network's levels."""
    total = level.voxel_count
    for entry, *_ in network.stages[1:]:
        level = level.get_downsampled_level(entry.convolution.window)
        total += level.voxel_count
    return total


@torch.no_grad()
def _measure_encoder_ms(
    network: Backbone, voxel_size: float, batch_size: int, points: Tensor, batch_index: Tensor
) -> float:
    def run_encoder(points: Tensor, batch_index: Tensor, capacities: Capacities | None = None) -> SparseTensor:
        return network(_compute_voxel_means(voxel_size, batch_size, points, batch_index, capacities))

    if points.is_cpu:
        return measure_median_ms(partial(run_encoder, points, batch_index), repeats=3)[0]
    replays = Replays(run_encoder, (0, -1), points.device)
    return measure_median_ms(partial(replays, points, batch_index), repeats=30, synchronize=torch.cuda.synchronize)[0]


def run(data: Path | None) -> Iterator[Row]:
    scan = next(iter(load_scans(data).values()))
    for device, dtype in [("cpu", torch.float32), ("cuda", torch.float16)]:
        network = Backbone(*NETWORKS["encoder"]).eval()
        for scans, batch_size, voxel_size in CASES:
            copies = [
                transform_scan(scan[:: round(1 / min(scans, 1))], 0.37 * index)
                for index in range(max(int(scans), batch_size))
            ]
            points = torch.from_numpy(np.concatenate(copies))
            batch_index = torch.arange(batch_size, dtype=torch.int32).repeat_interleave(len(points) // batch_size)
            voxels = _count_voxels(
                _compute_voxel_means(voxel_size, batch_size, points, batch_index, None).level, network
            )
            case = f"{len(points) / 1e3:,.0f}k points, batch {batch_size}, {voxel_size} m: {voxels / 1e3:,.0f}k voxels"
            ms = mib = None
            if is_device_available(device):
                workload = partial(
                    _measure_encoder_ms,
                    network.to(device, dtype),
                    voxel_size,
                    batch_size,
                    points.to(device),
                    batch_index.to(device),
                )
                ms, mib = measure_peak_mib(workload, device)
            yield Row(case=case, device=device, ours_ms=ms, peer=None, peer_ms=None, ours_mib=mib)
