"""Measures how much a network's outputs depend on each layer, and samples the layers' activations."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lidarpan.deploy.compression.layers import attach_hooks, count_pairs, find_layers, get_tensor, to_rows
from lidarpan.deploy.compression.matching import compute_residuals, compute_task_outputs, list_inference_tasks
from lidarpan.deploy.compression.widths import find_prunable_layers
from lidarpan.models.backbones.residual_unet import ProjectedBlock
from lidarpan.models.layers import ConvNormAct
from lidarpan.models.network import Network
from lidarpan.structures.batch import Batch

SAMPLES_PER_FRAME = 1536
UNIFORM_SAMPLE_FRACTION = 0.1


@dataclass
class RowSamples:
    """Rows of one tensor in each frame, drawn with replacement in proportion to the norm of their gradient."""

    indices: list[Tensor] = field(default_factory=list)
    """Ascending indices into the concatenated rows of all frames."""
    weights: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    row_count: int = 0

    def add_frame(self, rows: Tensor, gradients: Tensor | None, generator: torch.Generator) -> None:
        """Draw from (N, C) `rows` with `generator`. `gradients` is None if the outputs do not depend on them."""
        if len(rows):
            norms = rows.new_zeros(len(rows)) if gradients is None else to_rows(gradients).norm(dim=1)
            bounds = (norms + UNIFORM_SAMPLE_FRACTION * norms.mean() + 1e-20).double().cumsum(0)
            draws = torch.rand(SAMPLES_PER_FRAME, generator=generator, dtype=torch.float64) * bounds[-1]
            indices, counts = torch.searchsorted(bounds, draws).unique(return_counts=True)
            self.indices.append(indices + self.row_count)
            self.weights.append(counts.float())
            self.values.append(rows.detach()[indices])
        self.row_count += len(rows)

    def concatenate_frames(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (M,) indices, (M,) weights and (M, C) values of all frames."""
        return torch.cat(self.indices), torch.cat(self.weights), torch.cat(self.values)


@dataclass
class ChannelMoments:
    """Second moments over the rows of one block's activations."""

    activations: Any = 0
    """(C, C), with each row weighted by its squared gradient norm."""
    gradients: Any = 0
    """(C, C), whose trace is the sum of those weights."""

    def add_frame(self, rows: Tensor, gradients: Tensor) -> None:
        """Add (N, C) `rows` and their `gradients`."""
        weighted_rows = rows.detach() * gradients.norm(dim=1, keepdim=True)
        self.activations = self.activations + (weighted_rows.T @ weighted_rows).double()
        self.gradients = self.gradients + (gradients.T @ gradients).double()


class Calibration:
    """Statistics of `network`, which is in eval mode on the CPU with frozen parameters. Keys are layer names.

    Backpropagating random signs from the residuals of `matching` gives gradients whose second moment is the
    Gauss-Newton curvature of the distillation loss. So no labels are needed.
    """

    def __init__(self, network: Network, seed: int) -> None:
        self._network = network
        self._layers = find_prunable_layers(network)
        self._generator = torch.Generator().manual_seed(seed)
        self.pair_counts = list[Counter[str]]()
        """For each frame, of every layer that inference runs."""
        self.inputs = defaultdict[str, RowSamples](RowSamples)
        self.outputs = defaultdict[str, RowSamples](RowSamples)
        """Before any norm."""
        self.moments = defaultdict[str, ChannelMoments](ChannelMoments)
        self.shortcuts: dict[str, str] = {}
        """For a layer whose output has a residual added, the layer that produced that residual."""

    def add_frame(self, batch: Batch) -> None:
        """Run one forward and backward pass on `batch`, and add its statistics."""
        network = self._network
        tasks = list_inference_tasks(network)
        inputs: dict[str, Tensor] = {}
        outputs: dict[str, Tensor] = {}
        activations: dict[str, Tensor] = {}
        residuals: dict[str, Tensor] = {}
        self.pair_counts.append(Counter())

        def record_layer(name: str, layer: Any, arguments: tuple[Any, ...], output: Any) -> None:
            inputs[name] = get_tensor(arguments[0])
            outputs[name] = get_tensor(output).requires_grad_()

        def record_pairs(name: str, *call: Any) -> None:
            self.pair_counts[-1][name] += count_pairs(*call)

        def record_activation(name: str, block: Any, arguments: Any, output: Any) -> None:
            activations[name] = get_tensor(output)

        def record_residual(name: str, block: Any, arguments: Any, options: dict[str, Any]) -> Any:
            if (residual := options.get("residual")) is None:
                return None
            parent_name = name.rsplit(".", 2)[0]
            if isinstance(network.get_submodule(parent_name), ProjectedBlock):
                self.shortcuts[name] = f"{parent_name}.shortcut.layer"
                return None
            source_name = next(key for key, tensor in activations.items() if tensor is residual)
            self.shortcuts[name] = source_name
            residuals[source_name] = residual.view_as(residual)  # a separate node, to read its gradient
            return arguments, options | {"residual": residuals[source_name]}

        blocks = {
            f"{name}.layer": block
            for name, block in network.named_modules()
            if isinstance(block, ConvNormAct) and f"{name}.layer" in self._layers
        }
        with (
            torch.enable_grad(),
            attach_hooks(self._layers, after=record_layer),
            attach_hooks(blocks, before=record_residual, after=record_activation),
        ):
            with attach_hooks(find_layers(network), after=record_pairs):
                features = network.extract_features(batch)
                task_outputs = compute_task_outputs(network, features, tasks)
            inference_activations = dict(activations)
            compute_task_outputs(network, features, [task for task in network.heads if task not in tasks])
            input_gradients, output_gradients, activation_gradients, residual_gradients = _compute_gradients(
                self._sample_loss(task_outputs), [inputs, outputs, inference_activations, residuals]
            )

        for name, output in outputs.items():
            self.inputs[name].add_frame(to_rows(inputs[name]), input_gradients.get(name), self._generator)
            self.outputs[name].add_frame(to_rows(output), output_gradients.get(name), self._generator)
        for name, gradients in activation_gradients.items():
            # A shortcut passes the remaining channels unchanged, so only the layers that read them add error.
            gradients = gradients - residual_gradients.get(name, 0)
            self.moments[name].add_frame(to_rows(activations[name]), to_rows(gradients))

    def _sample_loss(self, task_outputs: dict[str, dict[str, Tensor]]) -> Tensor:
        terms = []
        for task, outputs in task_outputs.items():
            targets = {name: tensor.detach() for name, tensor in outputs.items()}
            for residual in compute_residuals(self._network, task, outputs, targets).values():
                signs = torch.empty(residual.shape).bernoulli_(generator=self._generator) * 2 - 1
                terms.append((residual * signs).sum())
        return torch.stack(terms).sum()


def _compute_gradients(loss: Tensor, groups: Sequence[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
    """Return the gradient of `loss` for each tensor in `groups` that it depends on, under the same keys."""
    keys = [(index, name) for index, group in enumerate(groups) for name in group if group[name].requires_grad]
    gradients = torch.autograd.grad(loss, [groups[index][name] for index, name in keys], allow_unused=True)
    results: list[dict[str, Tensor]] = [{} for _ in groups]
    for (index, name), gradient in zip(keys, gradients, strict=True):
        if gradient is not None:
            results[index][name] = gradient
    return results
