"""Computes a narrow network's weights by least squares, layer by layer, from the original network's activations.

All calibration frames pass through the narrow network as one batch. Each layer is solved just before it runs, on the
inputs that it really gets, so it also corrects the errors of earlier layers.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lidarpan.deploy.compression.calibration import Calibration, RowSamples
from lidarpan.deploy.compression.layers import attach_hooks, find_source_rows, get_kernel, to_rows
from lidarpan.deploy.compression.matching import compute_task_outputs
from lidarpan.deploy.compression.widths import find_prunable_layers
from lidarpan.models.layers import ConvNormAct
from lidarpan.models.necks.pyramid import SparseToDense
from lidarpan.models.network import Network
from lidarpan.structures.batch import Batch

MAX_KERNEL_INPUTS = 3072
"""The largest offsets × channels for which a whole kernel is refitted. The time is quadratic in it."""
GRAM_BLOCK_SIZE = 256
INPUT_DAMPING = 1e-5
KERNEL_DAMPINGS = (3e-3, 3e-2, 0.3, 3.0)
"""Ridge penalties relative to the inputs' mean square. The last sixth of the samples selects one."""


def _solve_ridge(gram: Tensor, products: Tensor, damping: float) -> Tensor:
    penalty = damping * gram.diagonal().mean() + 1e-12
    damped_gram = gram.clone()
    damped_gram.diagonal().add_(penalty)
    return torch.cholesky_solve(products, torch.linalg.cholesky(damped_gram))


def _compute_gram(inputs: Tensor) -> Tensor:
    """Return `inputs.T @ inputs`, computing only one triangle of blocks."""
    upper = inputs.new_zeros(inputs.shape[1], inputs.shape[1])
    for start in range(0, len(upper), GRAM_BLOCK_SIZE):
        block = slice(start, start + GRAM_BLOCK_SIZE)
        upper[block, start:] = inputs[:, block].T @ inputs[:, start:]
    return upper.triu() + upper.triu(1).T


def fit_correction(inputs: Tensor, residuals: Tensor) -> Tensor:
    """Return the (D, C) ridge regression of (M, C) `residuals` on (M, D) `inputs`, or zeros if it fails validation."""
    split_index = len(inputs) * 5 // 6
    gram = _compute_gram(inputs[:split_index])
    products = inputs[:split_index].T @ residuals[:split_index]
    validation_inputs = inputs[split_index:]
    validation_residuals = residuals[split_index:]
    errors = {
        damping: (validation_inputs @ _solve_ridge(gram, products, damping) - validation_residuals).norm()
        for damping in KERNEL_DAMPINGS
    }
    best_damping = min(errors, key=lambda damping: float(errors[damping]))
    if errors[best_damping] >= validation_residuals.norm():
        return torch.zeros_like(products)
    gram += _compute_gram(validation_inputs)
    return _solve_ridge(gram, products + validation_inputs.T @ validation_residuals, best_damping)


def _project_kernel(kernel: Tensor, rows: Tensor, samples: RowSamples, group_count: int) -> Tensor:
    """Return the (offsets, C, out) `kernel` for the narrow input `rows`, which predict the original `samples`."""
    indices, weights, original_rows = samples.concatenate_frames()
    scales = weights.double().sqrt()[:, None]
    kernels = []
    for inputs, targets, group_kernel in zip(
        (rows[indices] * scales).chunk(group_count, 1),
        (original_rows * scales).chunk(group_count, 1),
        kernel.chunk(group_count, 2),
        strict=True,
    ):
        # With all channels kept, a channel that is always zero in calibration keeps its weights.
        prior = torch.eye(inputs.shape[1], targets.shape[1]).double() * (inputs.shape == targets.shape)
        mapping = prior + _solve_ridge(inputs.T @ inputs, inputs.T @ (targets - inputs @ prior), INPUT_DAMPING)
        kernels.append(mapping.float() @ group_kernel)
    return torch.cat(kernels, 2)


def _refit_kernel(
    kernel: Tensor, rows: Tensor, sources: Tensor, targets: Tensor, weights: Tensor, group_count: int, has_bias: bool
) -> tuple[Tensor, Tensor]:
    """Return the corrected (offsets, C, out) `kernel` and an (out,) bias, which is zero unless `has_bias`.

    The `rows` at (M, offsets) `sources` should give (M, out) `targets`, whose squared errors have (M,) `weights`.
    """
    scales = weights.sqrt()[:, None]
    kernels = []
    biases = []
    for group_rows, group_targets, group_kernel in zip(
        rows.chunk(group_count, 1), targets.chunk(group_count, 1), kernel.chunk(group_count, 2), strict=True
    ):
        patches = group_rows[sources].mul_(((sources >= 0) * scales)[..., None]).flatten(1)
        residuals = group_targets * scales - patches @ group_kernel.flatten(0, 1)
        correction = fit_correction(torch.cat([patches, scales * has_bias], 1), residuals)
        kernels.append(group_kernel + correction[:-1].view_as(group_kernel))
        biases.append(correction[-1])
    return torch.cat(kernels, 2), torch.cat(biases)


def _recalibrate_norm(block: ConvNormAct, output: Any) -> None:
    """Set the running statistics of `block` to those of its layer's `output`, without changing what it computes."""
    rows = to_rows(output)
    row_count = len(rows)
    if isinstance(block, SparseToDense):  # its norm also counts empty cells
        row_count = output.level.batch_size * torch.Size(output.level.shape).numel()
    mean = rows.sum(0) / row_count
    variance = (rows.square().sum(0) / row_count - mean.square()).clamp(min=0)
    norm = block.norm
    scale = block.compute_norm_scale()
    norm.bias += scale * (mean - norm.running_mean)
    norm.weight.copy_(scale * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)


@torch.no_grad()
def reconstruct_weights(
    narrow: Network, network: Network, calibration: Calibration, channels: Mapping[str, Tensor], batch: Batch
) -> None:
    """Set every tensor of `narrow` so that it approximates `network`. Both are in eval mode on the CPU.

    `channels` are the outputs that each layer keeps, by default all. `batch` holds the frames of `calibration`.
    """
    layers = find_prunable_layers(narrow)
    parents = {name: narrow.get_submodule(name.rpartition(".")[0]) for name in layers}
    blocks = {name: parent for name, parent in parents.items() if isinstance(parent, ConvNormAct)}
    original_state = network.state_dict()
    for name, tensor in narrow.state_dict().items():
        source = original_state[name]
        if ".norm." in name and source.ndim:
            source = source[channels.get(f"{name.rpartition('.norm.')[0]}.layer", slice(None))]
        if source.shape == tensor.shape:
            tensor.copy_(source)

    def solve_layer(name: str, layer: Any, arguments: tuple[Any, ...], options: Any) -> None:
        kept_channels = channels.get(name, slice(None))
        rows = to_rows(arguments[0])
        group_count = getattr(layer, "groups", 1)
        assert len(rows) == calibration.inputs[name].row_count
        kernel = get_kernel(network.get_submodule(name)).flatten(0, -3)[..., kept_channels]
        kernel = _project_kernel(kernel, rows, calibration.inputs[name], group_count)
        if kernel.shape[:2].numel() <= MAX_KERNEL_INPUTS and not isinstance(layer, nn.ConvTranspose2d):
            indices, weights, targets = calibration.outputs[name].concatenate_frames()
            targets = targets[:, kept_channels] - (0 if layer.bias is None else layer.bias)
            sources = find_source_rows(layer, arguments, indices)
            # Empty cells would receive a bias too, and they are not among the samples.
            has_bias = not isinstance(parents[name], SparseToDense)
            kernel, bias = _refit_kernel(kernel, rows, sources, targets, weights, group_count, has_bias)
            if name in blocks:
                blocks[name].norm.running_mean -= bias
            else:
                layer.bias += bias
        get_kernel(layer).copy_(kernel.reshape(get_kernel(layer).shape))

    def recalibrate_norm(name: str, layer: Any, arguments: Any, output: Any) -> None:
        if name in blocks:
            _recalibrate_norm(blocks[name], output)

    with attach_hooks(layers, before=solve_layer, after=recalibrate_norm):
        compute_task_outputs(narrow, narrow.extract_features(batch), narrow.heads)
