"""CUDA graphs of the heads' targets, losses and loss gradients, which are most of a training step's operators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lidarpan.models.network import HeadLosses, Network
from lidarpan.models.parts import Features
from lidarpan.structures.batch import BoxBatch
from lidarpan.training.padded_batch import build_padded_batch, build_padded_voxels, iterate_batch_inputs
from lidarpan_ops.replay import GraphRecorder
from lidarpan_ops.training_graph import PaddedInput

MAX_GRAPHS = 12
"""Each graph holds a copy of the heads' outputs and of their gradients. Batches of further shapes run without one."""
MIN_PADDED_SIZE = 256


def _round_up_size(size: int) -> int:
    """Round `size` up to a power of two, so that the batches of a dataset have few distinct shapes."""
    return max(1 << (size - 1).bit_length(), MIN_PADDED_SIZE)


def _get_padded_shape(item: PaddedInput) -> tuple[int, ...]:
    sizes = enumerate(item.tensor.shape)
    return tuple(_round_up_size(size) if axis in item.padded_axes else size for axis, size in sizes)


def _get_padded_voxel_count(features: Features) -> int:
    return _round_up_size(len(features.voxels.points.starts) - 1)


def _build_padded_features(features: Features, buffers: Mapping[str, Tensor]) -> Features:
    """Return `features` with the labels and point groups in `buffers`, and without any network feature."""
    batch = build_padded_batch(buffers, features.batch.batch_size, features.batch.has_velocity)
    voxels = build_padded_voxels(buffers, features.voxels.level, _get_padded_voxel_count(features))
    return Features(batch, voxels, batch.points[:0], batch.points[:0])


class _AttachGradient(torch.autograd.Function):
    """Returns the scalar `value` as a function of `output` whose gradient is `gradient`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return value.view_as(value)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream_gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * upstream_gradient, None, None


class _GraphResult(NamedTuple):
    term_names: dict[str, list[str]]
    term_values: Tensor
    gradients: dict[str, Tensor]
    """By task, of the sum of its terms with respect to its padded output."""
    proposals: BoxBatch | None


@dataclass(frozen=True)
class _Graph:
    buffers: dict[str, Tensor]
    replay: Callable[[], _GraphResult]


def _fill_buffers(buffers: Mapping[str, Tensor], inputs: Mapping[str, PaddedInput]) -> None:
    for name, (tensor, _, fill) in inputs.items():
        if not buffers[name].numel():
            continue
        if tensor.shape != buffers[name].shape:
            buffers[name].fill_(fill)
        buffers[name][tuple(map(slice, tensor.shape))].copy_(tensor)


class LossGraphs:
    """Replaces `network.compute_head_losses` with one CUDA graph on `device` for each set of padded shapes.

    The first term of a task carries the gradient of the sum of its terms, so only that sum may be differentiated.
    """

    def __init__(self, network: Network, device: torch.device) -> None:
        self._network = network
        self._recorder = GraphRecorder(device)
        self._graphs: dict[Any, _Graph] = {}

    def _compute_padded_losses(self, features: Features, buffers: Mapping[str, Tensor]) -> _GraphResult:
        outputs = {
            task: buffers[f"outputs.{task}"].detach().requires_grad_()
            for task in self._network.heads
            if f"outputs.{task}" in buffers
        }
        with torch.enable_grad():
            terms, proposals = self._network.compute_head_losses(outputs, _build_padded_features(features, buffers))
            values = torch.stack([value.float() for task_terms in terms.values() for value in task_terms.values()])
            gradients = torch.autograd.grad(values.sum(), list(outputs.values()))
        names = {task: list(task_terms) for task, task_terms in terms.items()}
        return _GraphResult(names, values.detach(), dict(zip(outputs, gradients, strict=True)), proposals)

    def _get_graph(self, inputs: Mapping[str, PaddedInput], features: Features) -> _Graph | None:
        """Return the graph for the shapes of `inputs`, capturing it if it is new, or None if there can be none."""
        batch = features.batch
        key = (
            *((name, _get_padded_shape(value), value.tensor.dtype) for name, value in inputs.items()),
            _get_padded_voxel_count(features),
            batch.batch_size,
            batch.has_velocity,
        )
        if key not in self._graphs and not self._recorder.has_failed and len(self._graphs) < MAX_GRAPHS:
            buffers = {name: value.tensor.new_empty(_get_padded_shape(value)) for name, value in inputs.items()}
            _fill_buffers(buffers, inputs)
            if replay := self._recorder.try_capture(lambda: self._compute_padded_losses(features, buffers)):
                self._graphs[key] = _Graph(buffers, replay)
        return self._graphs.get(key)

    def __call__(self, head_outputs: Mapping[str, Any], features: Features) -> HeadLosses:
        """Return the result of `Network.compute_head_losses` for `head_outputs` and `features`."""
        heads = {task: self._network.heads[task] for task in head_outputs}
        if not heads or not all(head.training and head.declares_flag("static_loss") for head in heads.values()):
            return self._network.compute_head_losses(head_outputs, features)

        inputs = dict(iterate_batch_inputs(features.batch, features.voxels))
        for task, head in heads.items():
            padded_axes = (0,) if "voxel" in head.required_features else ()
            inputs[f"outputs.{task}"] = PaddedInput(head_outputs[task].detach(), padded_axes)
        if (graph := self._get_graph(inputs, features)) is None:
            return self._network.compute_head_losses(head_outputs, features)
        _fill_buffers(graph.buffers, inputs)
        result = graph.replay()

        # The graphs share a memory pool, so each result is copied before the next replay.
        values = iter(result.term_values.clone())
        terms = {task: {name: next(values) for name in names} for task, names in result.term_names.items()}
        for task, output in head_outputs.items():
            first_name = result.term_names[task][0]
            gradient = result.gradients[task][: len(output)].clone()
            terms[task][first_name] = _AttachGradient.apply(output, terms[task][first_name], gradient)
        if (proposals := result.proposals) is not None:
            columns = {name: column.clone() for name, column in vars(proposals).items() if column is not None}
            proposals = replace(proposals, **columns)
        return HeadLosses(terms, proposals)
