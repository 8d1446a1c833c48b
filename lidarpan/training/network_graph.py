"""A whole network, from points to losses, as one forward and one backward CUDA graph."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lidarpan.models.layers import zero_padding_rows
from lidarpan.models.network import Network
from lidarpan.structures.batch import Batch
from lidarpan.training.padded_batch import build_padded_batch, build_padded_voxels, iterate_batch_inputs
from lidarpan.training.trunk_graph import TrunkGraph
from lidarpan_ops.sparse import SparseTensor
from lidarpan_ops.training_graph import TrainingGraph
from lidarpan_ops.voxelize import Voxels


class TaskLosses(NamedTuple):
    terms: dict[str, dict[str, Tensor]]
    """By task and name."""
    totals: list[Tensor]
    """One for each of `Objective.tasks`; 0 where the batch lacks its labels."""


class _LossModule(nn.Module):
    """Returns the total loss of each task of `network`, then all terms as one tensor without a gradient."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.term_names: dict[str, list[str]] = {}
        """By task, in the order of the last output."""

    def forward(self, x: SparseTensor, **buffers: Tensor) -> list[Tensor]:
        network = self.network
        level = x.level
        batch = build_padded_batch(buffers, level.batch_size, "velocity" in network.build_context.label_types)
        features = network.extract_features(batch, build_padded_voxels(buffers, level, level.voxel_count))
        if network.requires_decoder:  # NaN in a padding row would reach the weight gradients of the heads
            features = replace(features, voxel_features=zero_padding_rows(features.voxel_features, level.valid_count))
        terms = network.compute_losses(features)
        self.term_names = {task: list(task_terms) for task, task_terms in terms.items()}
        values = [torch.stack([value.float() for value in task_terms.values()]) for task_terms in terms.values()]
        return [*(task_values.sum() for task_values in values), torch.cat(values).detach()]


class NetworkGraph:
    """Replays `network.compute_batch_losses`. The backward pass of each call must precede the next call."""

    def __init__(self, network: Network) -> None:
        self._module = _LossModule(network)
        self._graph = TrainingGraph(self._module)
        self._task_parts = [*network.heads.values(), *filter(None, [network.refinement])]
        self._input_names: list[str] | None = None

    @staticmethod
    def supports_network(network: Network) -> bool:
        """Return whether `network` has neither cameras nor an exchange, and all its parts declare `static_training`."""
        parts = [network.encoder, *network.heads.values(), network.refinement]
        return (
            TrunkGraph.supports_network(network)
            and network.exchange is None
            and all(part.declares_flag("static_training") for part in parts if part is not None)
        )

    def __call__(self, batch: Batch, voxels: Voxels) -> TaskLosses | None:
        """Return the losses on `batch`, which has the labels of every task, and its `voxels`.

        Returns None if the caller must compute them. That includes every call from the first batch whose optional
        fields differ from the earlier ones, as alternating between two sets of fields would capture at each step.
        Only the totals have gradients.
        """
        inputs = dict(iterate_batch_inputs(batch, voxels))
        self._input_names = self._input_names or list(inputs)
        if list(inputs) != self._input_names:
            self._graph.disable_replay()
        if not all(part.training for part in self._task_parts):  # in eval mode, buffer sizes depend on the data
            return None
        x = SparseTensor(batch.points.new_empty(voxels.level.voxel_count, 0), voxels.level)
        outputs: list[Any] | None = self._graph.replay(x, **inputs)
        if outputs is None:
            return None
        *totals, term_values = outputs
        values = iter(term_values.clone().unbind())  # the next replay overwrites the output
        terms = {task: {name: next(values) for name in names} for task, names in self._module.term_names.items()}
        return TaskLosses(terms, totals)
