"""The encoder and U-Net of the `backbone` suite on `lidarpan_ops.spconv`, beside spconv and the native layers.

All three receive the same finished voxels and build their own kernel maps. CPU cases are in CPU time on one thread.
"""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import lidarpan_ops.spconv.pytorch as adapter
from benchmarks.backbone import GRID, INPUT_CHANNELS, NETWORKS, Backbone, Layer
from benchmarks.checkouts import enable_spconv_cpu_backward
from benchmarks.inputs import load_scans
from benchmarks.timing import Row, Workload, is_device_available, measure_median_ms
from lidarpan_ops.sparse import SparseTensor

NATIVE = "native layers"


def compute_voxel_means(scan: np.ndarray, voxel_size: Any, point_range: Any) -> tuple[Tensor, Tensor]:
    """Return the (M, C) mean point and (M, 4) batch index, z, y, x of each voxel of (N, C) `scan`, in point order.

    `voxel_size` and `point_range` (minimum x, y, z, then maximum) are in meters.
    """
    generator = adapter.utils.PointToVoxel(voxel_size, point_range, scan.shape[1], len(scan), 10)
    voxels, coordinates, counts = generator(torch.from_numpy(scan))
    return voxels.sum(1) / counts[:, None], nn.functional.pad(coordinates, (1, 0))


def compute_grid_voxels(scan: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the (M, `INPUT_CHANNELS`) features and (M, 4) batch index, x, y, z of `scan`'s voxels in `GRID`."""
    low, voxel_size, shape = GRID
    means, indices = compute_voxel_means(scan, voxel_size, [*low, *(low + np.multiply(voxel_size, shape))])
    return nn.functional.pad(means, (0, INPUT_CHANNELS - means.shape[1])), indices[:, [0, 3, 2, 1]].contiguous()


def build_network_workload(library: Any, name: str, scan: np.ndarray, device: str, training: bool) -> Workload:
    """Return one pass of the network `name` over `scan` with the spconv-like `library`; None for the native layers."""
    features, indices = compute_grid_voxels(scan)
    dtype = torch.float16 if device == "cuda" and not training else torch.float32
    features = features.to(device, dtype)
    indices = indices.to(device)
    network = Backbone(*NETWORKS[name])
    for layer in list(network.modules()):
        if library and isinstance(layer, Layer):
            layer.attach_peer(library)
    network.to(device, dtype).train(training)
    build_tensor: Any = library.SparseConvTensor if library else SparseTensor.from_coordinates

    def run_network() -> None:
        with torch.set_grad_enabled(training), torch.autocast(device, enabled=device == "cuda" and training):
            output = network(build_tensor(features, indices, list(GRID[2]), 1)).features
        if training:
            network.zero_grad()
            output.backward(torch.full_like(output, 1e-3))

    return run_network


def measure_rows(name: str, scan_name: str, scan: np.ndarray, device: str, training: bool) -> list[Row]:
    """Time the network `name` on `scan` and `device`, forward and backward if `training`. Returns a row per peer."""
    libraries = {"adapter": adapter, NATIVE: None}
    if find_spec("spconv"):
        libraries["spconv"] = import_module("spconv.pytorch")
    times = {}
    if is_device_available(device):
        workloads = [build_network_workload(library, name, scan, device, training) for library in libraries.values()]
        measure = (
            partial(measure_median_ms, repeats=3, clock=time.process_time)
            if device == "cpu"
            else partial(measure_median_ms, repeats=30, synchronize=torch.cuda.synchronize)
        )
        with enable_spconv_cpu_backward() if device == "cpu" and "spconv" in libraries else nullcontext():
            times = dict(zip(libraries, measure(*workloads), strict=True))
    case = f"{name}, {'forward + backward' if training else 'inference'}, {scan_name}"
    return [
        Row(case=case, device=device, ours_ms=times.get("adapter"), peer=peer, peer_ms=times.get(peer))
        for peer in (NATIVE, "spconv")
    ]


def run(data: Path | None) -> Iterator[Row]:
    torch.set_num_threads(1)
    scan_name, scan = next(iter(load_scans(data).items()))
    shuffled_scan = np.random.default_rng(0).permutation(scan)
    for device in ("cpu", "cuda"):
        for name in NETWORKS:
            yield from measure_rows(name, scan_name, scan, device, training=False)
            yield from measure_rows(name, f"{scan_name}, shuffled", shuffled_scan, device, training=True)
