"""The forward and backward passes of a sparse network in training, replayed as two CUDA graphs on padded levels."""

import gc
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lidarpan_ops.capacity import Capacities, round_up_to_bucket
from lidarpan_ops.replay import GraphRecorder
from lidarpan_ops.sparse import Level, SparseTensor
from lidarpan_ops.streams import IndexStreams

logger = logging.getLogger(__name__)

MAX_MEMORY_FRACTION = 0.4
"""A graph never frees its activations, so none is captured if an eager pass uses more of the GPU's memory than this."""
MAX_CAPTURES = 32
"""Training continues without a graph after this many captures, as when the batch size alternates."""

type Output = Tensor | SparseTensor


class PaddedInput(NamedTuple):
    """A graph input without a gradient: `tensor`, extended with `fill` along `padded_axes`."""

    tensor: Tensor
    padded_axes: tuple[int, ...] = ()
    fill: float = 0


def _walk_levels(level: Level, template: Level) -> Iterator[Level]:
    """Yield `level` and its downsampled levels, depth first, building those that `template` has."""
    yield level
    for window in template.get_downsampling_windows():
        yield from _walk_levels(level.get_downsampled_level(window), template.get_downsampled_level(window))


def _get_features(output: Output) -> Tensor:
    return output.features if isinstance(output, SparseTensor) else output


def _find_dependencies(output: Tensor, leaves: Sequence[Tensor]) -> set[int]:
    """Return the indices of the `leaves` that receive a gradient from `output`."""
    nodes = set()
    pending: list[Any] = [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [child for child, _ in node.next_functions]
    reached_leaves = {output, *(node.variable for node in nodes if hasattr(node, "variable"))}
    return {index for index, leaf in enumerate(leaves) if leaf in reached_leaves}


@dataclass(frozen=True)
class _ForwardResult:
    leaves: list[Tensor]
    """The input features, then the trainable parameters."""
    outputs: list[Tensor]
    level_indices: list[int | None]
    """For each output, the index of its level in `_walk_levels`, or None if it is dense."""


class _CapturedPasses:
    """The graphs of `module` for arguments like `x` and `inputs`, and their buffers.

    `buffer_sizes` has the voxel capacity of each level, then the size of each padded axis of `inputs`.
    """

    def __init__(
        self, module: nn.Module, x: SparseTensor, inputs: Mapping[str, PaddedInput], buffer_sizes: list[int]
    ) -> None:
        self.buffer_sizes = buffer_sizes
        self.forward_count = 0
        self._module = module
        level_count = len(buffer_sizes) - sum(len(item.padded_axes) for item in inputs.values())
        self._level_sizes = buffer_sizes[:level_count]
        self._input_names = list(inputs)
        padded_sizes = iter([buffer_sizes[0], *buffer_sizes[level_count:]])
        self._input_buffers: list[Tensor] = []
        """For the keys, then for each of `inputs`. Between passes they hold only `_fills`."""
        self._fills: list[float] = []
        for tensor, padded_axes, fill in (PaddedInput(x.level.keys, (0,), -1), *inputs.values()):
            shape = [next(padded_sizes) if axis in padded_axes else size for axis, size in enumerate(tensor.shape)]
            self._input_buffers.append(tensor.new_full(shape, fill))
            self._fills.append(fill)
        self._features = x.features.new_zeros(buffer_sizes[0], x.features.shape[1])

    def copy_inputs(self, x: SparseTensor, inputs: Mapping[str, PaddedInput]) -> None:
        """Write `x` and `inputs` to the buffers, for the next forward pass."""
        tensors = [x.features.detach(), x.level.keys, *(item.tensor for item in inputs.values())]
        for buffer, tensor in zip([self._features, *self._input_buffers], tensors, strict=True):
            if tensor.numel():
                buffer.as_strided(tensor.shape, buffer.stride()).copy_(tensor)

    def _run_forward(self, x: SparseTensor, streams: IndexStreams | None) -> _ForwardResult:
        """Run the module on the buffers. `x` gives the grid, the levels and whether the input needs a gradient."""
        # Aliases, because autograd ties a parameter's accumulator to the stream that first used it.
        parameters = {
            name: parameter.detach().requires_grad_()
            for name, parameter in self._module.named_parameters()
            if parameter.requires_grad
        }
        features = self._features.detach().requires_grad_(x.features.requires_grad)
        keys, *tensors = (buffer.clone() for buffer in self._input_buffers)
        for buffer, fill in zip(self._input_buffers, self._fills, strict=True):
            buffer.fill_(fill)  # as part of the graph, which saves the host one launch for each input
        inputs = dict(zip(self._input_names, tensors, strict=True))
        capacities = Capacities()
        capacities.buffer_sizes = list(self._level_sizes)
        capacities.is_training = True
        capacities.streams = streams
        autocast_state = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        try:
            level, _ = Level.from_keys(keys, x.level.shape, x.level.batch_size, capacities)
            levels = list(_walk_levels(level, x.level))
            with torch.autocast("cuda", *autocast_state, cache_enabled=False):
                outputs = torch.func.functional_call(self._module, parameters, (SparseTensor(features, level),), inputs)
        finally:
            capacities.streams = None
            if streams is not None:
                streams.join()
        if len(capacities.required_counts) != len(levels):
            raise RuntimeError("the network uses a level that was not built before the forward pass")
        level_indices = [levels.index(item.level) if isinstance(item, SparseTensor) else None for item in outputs]
        return _ForwardResult([features, *parameters.values()], list(map(_get_features, outputs)), level_indices)

    def _run_backward(
        self, result: _ForwardResult, output_gradients: Sequence[Tensor | None], *, retain_graph: bool
    ) -> list[Tensor | None]:
        outputs = [output for output in result.outputs if output.requires_grad]
        buffers = [gradient for gradient in output_gradients if gradient is not None]
        leaves = [leaf for leaf in result.leaves if leaf.requires_grad]
        with torch.autocast("cuda", enabled=False):
            gradients = iter(torch.autograd.grad(outputs, leaves, buffers, retain_graph, allow_unused=True))
        return [next(gradients) if leaf.requires_grad else None for leaf in result.leaves]

    def warm_up(self, x: SparseTensor, inputs: Mapping[str, PaddedInput]) -> None:
        """Run both passes eagerly on `x` and `inputs`, to compile the kernels, and allocate the output gradients."""
        self.copy_inputs(x, inputs)
        result = self._run_forward(x, None)
        self._output_gradients = [torch.zeros_like(item) if item.requires_grad else None for item in result.outputs]
        self._run_backward(result, self._output_gradients, retain_graph=False)

    def capture(self, x: SparseTensor, inputs: Mapping[str, PaddedInput]) -> None:
        """Capture both passes for `x` and `inputs`, after `warm_up`."""
        self.copy_inputs(x, inputs)
        device = self._features.device
        recorder = GraphRecorder(device)
        streams = IndexStreams(device) if device.type == "cuda" else None
        results = []
        self._replay_forward = recorder(lambda: results.append(self._run_forward(x, streams)), warm_up=False)
        self.result = result = results[0]
        self._dependencies = [_find_dependencies(output, result.leaves) for output in result.outputs]
        # The activations are retained, so that each task's loss can replay the backward pass.
        self._replay_backward = recorder(
            lambda: self._run_backward(result, self._output_gradients, retain_graph=True), warm_up=False
        )

    def replay_forward(self) -> None:
        """Fill `result.outputs`, after `copy_inputs`."""
        self._replay_forward()
        self.forward_count += 1

    def replay_backward(self, output_gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the gradients of `result.leaves`; None for a leaf that none of `output_gradients` reaches."""
        used_indices = set[int]()
        for buffer, gradient, indices in zip(self._output_gradients, output_gradients, self._dependencies, strict=True):
            if buffer is not None and gradient is not None:
                buffer.as_strided(gradient.shape, buffer.stride()).copy_(gradient)
                used_indices |= indices
            elif buffer is not None:
                buffer.zero_()
        return [gradient if index in used_indices else None for index, gradient in enumerate(self._replay_backward())]


class _ReplayFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, passes: _CapturedPasses, levels: list[Level], features: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        passes.replay_forward()
        ctx.passes = passes
        ctx.forward_count = passes.forward_count
        ctx.row_count = len(features)
        ctx.set_materialize_grads(False)
        buffers = passes.result.outputs
        outputs = [
            (buffer if index is None else buffer[: levels[index].voxel_count]).detach()
            for buffer, index in zip(buffers, passes.result.level_indices, strict=True)
        ]
        ctx.mark_non_differentiable(
            *(output for output, buffer in zip(outputs, buffers, strict=True) if not buffer.requires_grad)
        )
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.forward_count != ctx.passes.forward_count:
            raise RuntimeError("a later forward pass of this TrainingGraph has overwritten the activations")
        input_gradient, *parameter_gradients = ctx.passes.replay_backward(gradients)
        if input_gradient is not None:  # a view would become a leaf's `grad`, which the next replay overwrites
            input_gradient = input_gradient[: ctx.row_count].clone()
        return None, None, input_gradient, *parameter_gradients


class TrainingGraph:
    """Calls `module`, from a `SparseTensor` to a list of tensors and sparse tensors, as a differentiable CUDA graph.

    `module` must not synchronize with the host, and padding rows must not affect its other rows or its gradients: give
    `batch_norm` the `valid_count` of each level. A call overwrites the outputs, activations and gradients of the last.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._submodules = list(module.modules())
        self._parameters = list(module.parameters())
        self._passes: _CapturedPasses | None = None
        self._key: tuple[Any, ...] = ()
        self._remaining_captures = MAX_CAPTURES

    def disable_replay(self) -> None:
        """Free the graphs, and capture no more."""
        self._passes = None
        self._remaining_captures = 0

    def _capture_passes(
        self, x: SparseTensor, inputs: Mapping[str, PaddedInput], buffer_sizes: list[int]
    ) -> _CapturedPasses | None:
        device = x.features.device
        initial_buffers = [(buffer, buffer.clone()) for buffer in self._module.buffers()]
        try:
            passes = _CapturedPasses(self._module, x, inputs, buffer_sizes)
            if device.type == "cuda":
                with import_module("lidarpan_ops.gpu.launch").compile_in_parallel():
                    passes.warm_up(x, inputs)
            passes.warm_up(x, inputs)
            if device.type != "cuda" or torch.cuda.max_memory_allocated(device) <= (
                MAX_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
            ):
                passes.capture(x, inputs)
                return passes
            logger.warning(
                "Training without a CUDA graph, which is slower: peak memory exceeds %.0f%% of the GPU's.",
                100 * MAX_MEMORY_FRACTION,
            )
        except RuntimeError as error:
            logger.warning("Training without a CUDA graph, which is slower: %s", str(error).partition("\n")[0])
        finally:
            for buffer, initial_value in initial_buffers:
                buffer.copy_(initial_value)
        self.disable_replay()
        return None

    def _get_passes(
        self, x: SparseTensor, levels: list[Level], inputs: Mapping[str, PaddedInput]
    ) -> _CapturedPasses | None:
        """Return graphs that fit `x`, its `levels` and `inputs`, capturing them if needed; None if impossible."""
        key = (
            (x.features.dtype, x.features.shape[1], x.features.requires_grad, x.level.shape, x.level.batch_size),
            (torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")),
            [level.get_downsampling_windows() for level in levels],
            [module.training for module in self._submodules],
            [(parameter.data_ptr(), parameter.requires_grad) for parameter in self._parameters],
            [
                (
                    name,
                    tensor.dtype,
                    str(fill),
                    [-1 if axis in axes else size for axis, size in enumerate(tensor.shape)],
                )
                for name, (tensor, axes, fill) in inputs.items()
            ],
        )
        counts = [level.voxel_count for level in levels]
        counts += [tensor.shape[axis] for tensor, axes, _ in inputs.values() for axis in sorted(axes)]
        sizes = self._passes.buffer_sizes if self._passes and key == self._key else [0] * len(counts)
        if any(count > size for count, size in zip(counts, sizes, strict=True)):
            self._passes = None
            if self._remaining_captures:
                self._remaining_captures -= 1
                gc.collect()  # frees the memory of the previous graphs
                new_sizes = [round_up_to_bucket(count + count // 16) for count in counts]
                self._passes = self._capture_passes(x, inputs, list(map(max, sizes, new_sizes)))
                self._key = key
        return self._passes

    def replay(self, x: SparseTensor, /, **inputs: PaddedInput) -> list[Output] | None:
        """Return `module(x, **inputs)` with each of `inputs` padded, or None if this call cannot use a graph.

        All levels that the module uses must already be built from `x.level`, without padding. Axes that always have
        equal sizes get equal padding. Dense outputs keep any padding.
        """
        if self._passes is None and not self._remaining_captures:
            return None
        levels = list(_walk_levels(x.level, x.level))
        parameters = [parameter for parameter in self._parameters if parameter.requires_grad]
        is_replayable = (
            torch.is_grad_enabled()
            and parameters
            and min(level.voxel_count for level in levels) > 1  # BatchNorm treats a single row differently
            and not any(
                module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
                for module in self._submodules
            )
        )
        if not is_replayable or (passes := self._get_passes(x, levels, inputs)) is None:
            return None
        passes.copy_inputs(x, inputs)
        outputs = _ReplayFunction.apply(passes, levels, x.features, *parameters)
        return [
            output if index is None else SparseTensor(output, levels[index])
            for output, index in zip(outputs, passes.result.level_indices, strict=True)
        ]

    def __call__(self, x: SparseTensor) -> list[Output]:
        """Return `module(x)`, from `replay` if possible, and otherwise eagerly."""
        outputs = self.replay(x)
        return self._module(x) if outputs is None else outputs
