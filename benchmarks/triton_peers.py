"""Inference with the encoder of the `backbone` suite on a GPU, beside spconv-triton and ocnn.

Both peers receive finished voxels, and autotune for minutes on their first run. An octree does not dilate its occupied
cells when it downsamples, so ocnn's network has the same layers on fewer voxels.
"""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.backbone import GRID, INPUT_CHANNELS, NETWORKS, build_workloads
from benchmarks.cases import Case, measure_case
from benchmarks.inputs import load_scans
from benchmarks.spconv_adapter import build_network_workload, compute_grid_voxels
from benchmarks.timing import Row, Workload

NETWORK = "encoder"
OCTREE_DEPTH = max(GRID[2]).bit_length()


def build_ocnn_workload(scan: np.ndarray, device: str) -> Workload:
    """Return a pass over `scan` on `device` that builds the octree's levels and neighbors, and runs the encoder."""
    ocnn = import_module("ocnn")
    widths = NETWORKS[NETWORK][0]
    dtype = torch.float16 if device == "cuda" else torch.float32
    features, indices = compute_grid_voxels(scan)
    centers = (indices[:, 1:] + 0.5) / 2 ** (OCTREE_DEPTH - 1) - 1
    points = ocnn.octree.Points(centers, features=features).to(device)
    build_layer = partial(ocnn.nn.OctreeConv, nempty=True, method="triton" if device == "cuda" else "block_gemm")
    stages: Any = nn.ModuleList(
        nn.ModuleList(
            [build_layer(in_width, width, stride=2 if level else 1), *(build_layer(width, width) for _ in range(4))]
        )
        for level, (in_width, width) in enumerate(zip((INPUT_CHANNELS, *widths), widths, strict=False))
    ).to(device, dtype)

    @torch.no_grad()
    def run_network() -> object:
        octree = ocnn.octree.Octree(OCTREE_DEPTH, device=device, start_depth=OCTREE_DEPTH - len(widths) + 1)
        octree.build_octree(points)
        octree.construct_all_neigh()
        x = octree.features[OCTREE_DEPTH].to(dtype)
        for level, (entry, *layers) in enumerate(stages):
            depth = OCTREE_DEPTH - level
            x = entry(x, octree, depth + bool(level)).relu_()
            for first, second in zip(layers[::2], layers[1::2], strict=True):
                x = second(first(x, octree, depth).relu_(), octree, depth).add_(x).relu_()
        return x

    return run_network


def _build_spconv_triton_workload(scan: np.ndarray, device: str) -> Workload:
    return build_network_workload(import_module("spconv_triton.pytorch"), NETWORK, scan, device, training=False)


PEERS = {"spconv_triton": _build_spconv_triton_workload, "ocnn": build_ocnn_workload}


def list_cases(data: Path | None) -> list[Case]:
    """List a case for each peer, on the ten sweeps in `data`."""
    scan_name, scan = list(load_scans(data).items())[1]

    def build_pair(peer: str) -> list[Workload]:
        workload = build_workloads(NETWORK, scan, "cuda", training=False, batch_size=1)[0]
        return [workload, PEERS[peer](scan, "cuda")] if find_spec(peer) else [workload]

    return [Case(f"{NETWORK}, inference, {scan_name}", "cuda", partial(build_pair, peer), peer) for peer in PEERS]


def run(data: Path | None) -> Iterator[Row]:
    return map(measure_case, list_cases(data))
