"""One view of linear, dense and sparse layers: a weight of (offsets, in, out) that maps input rows to output rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lidarpan.geometry.points import transform_points
from lidarpan.models.network import Network
from lidarpan.structures import Sample
from lidarpan.structures.batch import Batch
from lidarpan_ops.conv import InverseConv3d, SparseConv3d, SubmanifoldConv3d
from lidarpan_ops.maps import KernelMap
from lidarpan_ops.sparse import SparseTensor

SPARSE_LAYERS = (SubmanifoldConv3d, SparseConv3d, InverseConv3d)


def find_layers(network: nn.Module) -> dict[str, Any]:
    """Return the linear layers and the 2D and sparse convolutions of `network`, by module name."""
    layer_classes = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d, *SPARSE_LAYERS)
    return {name: module for name, module in network.named_modules() if isinstance(module, layer_classes)}


def get_kernel(layer: Any) -> Tensor:
    """Return a (*kernel size, inputs per group, outputs) view of the weight of `layer`."""
    if isinstance(layer, nn.Linear):
        return layer.weight.T[None]
    if isinstance(layer, nn.Conv2d):
        return layer.weight.permute(2, 3, 1, 0)
    return layer.weight.permute(2, 3, 0, 1) if isinstance(layer, nn.ConvTranspose2d) else layer.weight


def get_tensor(features: Tensor | SparseTensor) -> Tensor:
    """Return the tensor that holds `features`."""
    return features.features if isinstance(features, SparseTensor) else features


def to_rows(features: Tensor | SparseTensor) -> Tensor:
    """Return the (rows, C) form of sparse, (B, C, H, W) or (..., C) `features`. Rows are ordered by sample."""
    tensor = get_tensor(features)
    return (tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).flatten(0, -2)


@contextmanager
def attach_hooks(
    modules: Mapping[str, nn.Module],
    *,
    before: Callable[..., Any] | None = None,
    after: Callable[..., Any] | None = None,
) -> Iterator[None]:
    """Call `before(name, module, args, kwargs)` and `after(name, module, args, output)` around each of `modules`."""
    with ExitStack() as stack:
        for name, module in modules.items():
            if before:
                stack.enter_context(module.register_forward_pre_hook(partial(before, name), with_kwargs=True))
            if after:
                stack.enter_context(module.register_forward_hook(partial(after, name)))
        yield


def _get_kernel_map(layer: Any, arguments: tuple[Any, ...]) -> KernelMap:
    if isinstance(layer, InverseConv3d):
        return arguments[1].get_kernel_map(layer.window, "inverse", grouped=False)
    direction = "strided" if isinstance(layer, SparseConv3d) else "submanifold"
    return arguments[0].level.get_kernel_map(layer.window, direction, grouped=False)


def count_pairs(layer: Any, arguments: tuple[Any, ...], output: Tensor | SparseTensor) -> int:
    """Return the number of (input row, output row) products of `layer` on `arguments`, given its `output`."""
    if isinstance(layer, SPARSE_LAYERS):
        return _get_kernel_map(layer, arguments).count_pairs()
    rows = to_rows(arguments[0] if isinstance(layer, nn.ConvTranspose2d) else output)
    return len(rows) * get_kernel(layer).shape[:-2].numel()


@torch.no_grad()
def count_sample_flops(network: Network, sample: Sample) -> int:
    """Return the FLOPs of the linear layers and convolutions in one first-stage pass of `network` on `sample`.

    `network` is in eval mode on the CPU. Sparse convolutions count only occupied voxels.
    """
    sensor = sample.sensor or network.spec.sensor
    points = sample.points[sensor.compute_valid_mask(sample.points)]
    points = transform_points(points, network.spec.sensor.compute_transform_from(sensor))
    batch = Batch.from_samples([Sample(sample.name, points, feature_names=sample.feature_names)])
    flops = Counter[str]()

    def add_flops(name: str, layer: Any, arguments: tuple[Any, ...], output: Any) -> None:
        flops[name] += 2 * count_pairs(layer, arguments, output) * get_kernel(layer).shape[-2:].numel()

    with attach_hooks(find_layers(network), after=add_flops):
        network.run_heads(network.extract_features(batch))
    return flops.total()


def _find_dense_sources(layer: Any, shape: torch.Size, output_indices: Tensor) -> Tensor:
    output_size = [
        (size + 2 * padding - kernel) // stride + 1
        for size, padding, kernel, stride in zip(shape[2:], layer.padding, layer.kernel_size, layer.stride, strict=True)
    ]
    batch_index, *cell = torch.unravel_index(output_indices, (shape[0], *output_size))
    y, x = (
        cell[axis][:, None] * layer.stride[axis] - layer.padding[axis] + torch.arange(layer.kernel_size[axis])
        for axis in range(2)
    )
    valid_mask = ((y >= 0) & (y < shape[2]))[:, :, None] & ((x >= 0) & (x < shape[3]))[:, None]
    sources = (batch_index[:, None] * shape[2] + y)[:, :, None] * shape[3] + x[:, None]
    return sources.where(valid_mask, -1).flatten(1)


def find_source_rows(layer: Any, arguments: tuple[Any, ...], output_indices: Tensor) -> Tensor:
    """Return the (M, offsets) input rows, or -1, that `layer` reads in a call on `arguments`.

    `output_indices` are M output rows in ascending order. `layer` is not a transposed 2D convolution.
    """
    if isinstance(layer, nn.Linear):
        return output_indices[:, None]
    if isinstance(layer, nn.Conv2d):
        return _find_dense_sources(layer, arguments[0].shape, output_indices)
    offsets, input_rows, output_rows = _get_kernel_map(layer, arguments).list_pairs()
    # Output rows without pairs or beyond the last index go to one discarded row.
    positions = torch.full((int(output_indices[-1]) + 2,), len(output_indices))
    positions[output_indices] = torch.arange(len(output_indices))
    sources = torch.full((len(output_indices) + 1, get_kernel(layer).shape[:-2].numel()), -1)
    sources[positions[output_rows.clamp(max=len(positions) - 1)], offsets] = input_rows
    return sources[:-1]
