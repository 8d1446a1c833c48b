"""A residual encoder and a U-Net, on our kernels and on spconv with the same weights.

Our times include voxelizing and all maps. spconv is handed finished voxels, and its norms are left out in inference.
In training it has torch's norms.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.cases import Case, measure_case
from benchmarks.checkouts import enable_spconv_cpu_backward
from benchmarks.inputs import build_batch, load_scans
from benchmarks.timing import Row, Workload
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.conv import InverseConv3d, SparseConv3d, SubmanifoldConv3d
from lidarpan_ops.norm import apply_residual_and_relu, batch_norm
from lidarpan_ops.replay import Replays
from lidarpan_ops.sparse import Level, SparseTensor
from lidarpan_ops.training_graph import TrainingGraph
from lidarpan_ops.voxelize import voxelize

GRID = (-54.0, -54.0, -5.0), (0.075, 0.075, 0.2), (1440, 1440, 40)
NETWORKS = {"encoder": ((16, 32, 64, 128), False), "U-Net": ((32, 64, 128, 256), True)}
INPUT_CHANNELS = 16


class Layer(nn.Module):
    """One convolution in both libraries, with a shared norm for training."""

    def __init__(self, kind: type[Any], in_channels: int, out_channels: int, level: int) -> None:
        super().__init__()
        geometry = (3,) if kind is SubmanifoldConv3d else (3, 2, 1)
        self.convolution = kind(in_channels, out_channels, *geometry)
        self.norm = nn.BatchNorm1d(out_channels)
        nn.init.normal_(self.convolution.weight, std=(0.12 / in_channels) ** 0.5)
        self.level = level
        if find_spec("spconv"):
            self.attach_peer(import_module("spconv.pytorch"))

    def attach_peer(self, spconv: Any) -> None:
        """Build the same convolution with `spconv`, a module with the interface of `spconv.pytorch`."""
        channels = self.convolution.weight.shape[3:]
        if isinstance(self.convolution, SubmanifoldConv3d):
            self.peer = spconv.SubMConv3d(*channels, 3, bias=False, indice_key=f"subm{self.level}")
        elif isinstance(self.convolution, SparseConv3d):
            self.peer = spconv.SparseConv3d(*channels, 3, 2, 1, bias=False, indice_key=f"down{self.level}")
        else:
            self.peer = spconv.SparseInverseConv3d(*channels, 3, f"down{self.level}", bias=False)
        self.peer.weight.data = self.convolution.weight.detach().permute(4, 0, 1, 2, 3).contiguous()

    def forward(self, x: Any, residual: Tensor | None = None, skip_tensor: Any = None) -> Any:
        if not isinstance(x, SparseTensor):
            x = self.peer(x)
            return _replace_features(
                x, apply_residual_and_relu(self.norm(x.features) if self.training else x.features, residual, True)
            )
        level = [] if skip_tensor is None else [skip_tensor.level]
        if not self.training:
            return self.convolution(x, *level, residual=residual, relu=True)
        x = self.convolution(x, *level)
        return _replace_features(
            x, batch_norm(self.norm, x.features, residual, relu=True, valid_count=x.level.valid_count)
        )


def _replace_features(x: Any, features: Tensor) -> Any:
    return x.replace_features(features) if isinstance(x, SparseTensor) else x.replace_feature(features)


class Backbone(nn.Module):
    """Four stages of two residual blocks, and optionally three decoder stages that take in the skips."""

    def __init__(self, widths: tuple[int, ...], decoder: bool) -> None:
        super().__init__()
        self.stages: Any = nn.ModuleList()
        self.decoder: Any = nn.ModuleList()
        for level, (in_width, width) in enumerate(zip((INPUT_CHANNELS, *widths), widths, strict=False)):
            entry = Layer(SparseConv3d if level else SubmanifoldConv3d, in_width, width, level)
            self.stages.append(
                nn.ModuleList([entry, *(Layer(SubmanifoldConv3d, width, width, level) for _ in range(4))])
            )
            if decoder and level:
                up = Layer(InverseConv3d, width, in_width, level)
                merge = Layer(SubmanifoldConv3d, 2 * in_width, in_width, level - 1)
                self.decoder.insert(0, nn.ModuleList([up, merge]))

    def prepare_levels(self, level: Level) -> None:
        """Build the levels that the stages downsample `level` to."""
        for stage in self.stages[1:]:
            level = level.get_downsampled_level(stage[0].convolution.window)

    def forward(self, x: Any) -> Any:
        skips = []
        for entry, *layers in self.stages:
            x = entry(x)
            for first, second in zip(layers[::2], layers[1::2], strict=True):
                x = second(first(x), x.features)
            skips.append(x)
        for (up, merge), skip in zip(self.decoder, skips[-2::-1], strict=False):
            x = up(x, skip_tensor=skip)
            x = merge(_replace_features(x, torch.cat([x.features, skip.features], 1)))
        return x


class _ListOutput(nn.Sequential):
    def forward(self, x: SparseTensor) -> list[SparseTensor]:
        return [super().forward(x)]


def build_workloads(name: str, scan: np.ndarray, device: str, training: bool, batch_size: int) -> list[Workload]:
    """Return a pass of the network `name` over `batch_size` copies of `scan` on `device`, then spconv's if installed.

    With `training`, a pass is forward and backward.
    """
    torch.manual_seed(0)
    half = device == "cuda"
    dtype = torch.float16 if half and not training else torch.float32
    network = Backbone(*NETWORKS[name]).to(device, dtype).train(training)
    points, batch_index = build_batch(scan, batch_size, device)

    def compute_voxel_means(points: Tensor, batch_index: Tensor, capacities: Capacities | None = None) -> SparseTensor:
        voxels = voxelize(points, *GRID, batch_index=batch_index, batch_size=batch_size, capacities=capacities)
        means = nn.functional.pad(voxels.points.mean(points), (0, INPUT_CHANNELS - points.shape[1]))
        return SparseTensor(means.to(dtype), voxels.level)

    def run_network(x: Any, forward: Callable[[Any], Any] = network) -> Any:
        with torch.set_grad_enabled(training), torch.autocast(device, torch.float16, enabled=half and training):
            y = forward(x)
        if training:
            network.zero_grad()
            y.features.backward(torch.full_like(y.features, 1e-3))
        return y

    def run_pipeline(*inputs: Any) -> Any:
        return run_network(compute_voxel_means(*inputs))

    def run_training_graph(graph: TrainingGraph, *inputs: Any) -> Any:
        x = compute_voxel_means(*inputs)
        network.prepare_levels(x.level)
        return run_network(x, lambda x: graph(x)[0])

    pipeline: Callable[..., Any] = run_pipeline
    if half and training:
        pipeline = partial(run_training_graph, TrainingGraph(_ListOutput(network)))
    elif half:
        pipeline = Replays(run_pipeline, (0, -1), points.device)
    workloads: list[Workload] = [partial(pipeline, points, batch_index)]
    if find_spec("spconv"):
        from spconv.pytorch import SparseConvTensor

        voxels = compute_voxel_means(points, batch_index)
        peer_input = voxels.features, voxels.level.coordinates().int(), list(GRID[2]), batch_size

        def run_peer() -> Any:
            with nullcontext() if half else enable_spconv_cpu_backward():
                return run_network(SparseConvTensor(*peer_input))

        workloads.append(run_peer)
    return workloads


def list_cases(data: Path | None, *, reduced: bool = False) -> list[Case]:
    """List the cases on the scans in `data`. With `reduced`, they are the GPU's cases on a few points, on the CPU."""
    scans = load_scans(data)
    single, sweeps = scans
    settings = [("cpu", single, False, 1), ("cpu", sweeps, False, 1), ("cpu", sweeps, True, 1)]
    settings += [("cuda", sweeps, False, 1), ("cuda", sweeps, True, 4)]
    if reduced:
        scans[sweeps] = scans[sweeps][::2000]
        settings = [("cpu", *setting) for device, *setting in settings if device == "cuda"]  # type: ignore[misc]
    return [
        Case(
            f"{name}, {f'forward + backward, batch {batch_size}' if training else 'inference'}, {scan}",
            device,
            partial(build_workloads, name, scans[scan], device, training, batch_size),
            "spconv",
        )
        for device, scan, training, batch_size in settings
        for name in list(NETWORKS)[: 1 if reduced else None]
    ]


def run(data: Path | None) -> Iterator[Row]:
    return (measure_case(case, cpu_repeats=5) for case in list_cases(data))
