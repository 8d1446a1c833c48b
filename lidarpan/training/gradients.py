"""A step's gradients in one flat buffer, so that all-reduce, norm and clipping are one call each."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from lidarpan.training.distributed import DistributedContext


class GradientBuffer:
    def __init__(self, shared_parameters: Sequence[nn.Parameter], head_parameters: Sequence[nn.Parameter]) -> None:
        """Allocate a buffer for `shared_parameters`, which all tasks update, followed by `head_parameters`."""
        self.parameters = [*shared_parameters, *head_parameters]
        self._shared_count = len(shared_parameters)
        self._offsets = [0, *accumulate(parameter.numel() for parameter in self.parameters)]
        self.flat = self.parameters[0].new_zeros(self._offsets[-1])
        self._views = self._create_views(self.flat, len(self.parameters))
        self.begin_step(0)

    def _create_views(self, flat: Tensor, parameter_count: int) -> list[Tensor]:
        """Return views of `flat` with each parameter's strides, as the fused optimizer requires."""
        parameter_offsets = zip(self.parameters[:parameter_count], self._offsets, strict=False)
        return [
            flat[offset:].as_strided(parameter.shape, parameter.stride()) for parameter, offset in parameter_offsets
        ]

    def begin_step(self, task_count: int) -> None:
        """Zero the buffer, and allocate separate shared-layer gradients for `task_count` tasks."""
        self.flat.zero_()
        self._has_gradient = [False] * len(self.parameters)
        self._task_gradients = self.flat.new_zeros(task_count, self._offsets[self._shared_count])

    def accumulate_gradients(self, loss: Tensor, task_index: int | None = None, *, retain_graph: bool = False) -> None:
        """Add the gradients of `loss`, passing `retain_graph` to autograd.

        With a `task_index`, the shared-layer gradients go to that task's separate buffer.
        """
        if not loss.requires_grad:  # all of its parameters are frozen
            return
        gradients = torch.autograd.grad(loss, self.parameters, retain_graph=retain_graph, allow_unused=True)
        views = self._views
        if task_index is not None:
            views = (
                self._create_views(self._task_gradients[task_index], self._shared_count) + views[self._shared_count :]
            )
        used_indices = [index for index, gradient in enumerate(gradients) if gradient is not None]
        if used_indices:
            torch._foreach_add_([views[index] for index in used_indices], [gradients[index] for index in used_indices])
        for index in used_indices:
            self._has_gradient[index] = True

    def all_reduce_gradients(self, dist_context: DistributedContext) -> None:
        """Sum over the ranks of `dist_context` and set each `grad`. Parameters unused on every rank get None."""
        dist_context.all_reduce_sum(self.flat)
        dist_context.all_reduce_sum(self._task_gradients)
        for parameter, view, has_gradient in zip(
            self.parameters, self._views, dist_context.all_reduce_any(*self._has_gradient), strict=True
        ):
            parameter.grad = view if has_gradient else None

    def compute_gram_matrix(self) -> Tensor:
        """Return the (tasks, tasks) dot products of the per-task gradients."""
        return self._task_gradients @ self._task_gradients.T

    def merge_task_gradients(self, coefficients: Tensor) -> None:
        """Add the per-task gradients, weighted by (tasks,) `coefficients`, to the shared layers' gradient."""
        self.flat[: self._task_gradients.shape[1]].addmv_(self._task_gradients.T, coefficients)
        self._task_gradients = self.flat.new_zeros(0, 0)

    def clip_norm(self, max_norm: float) -> Tensor:
        """Clip the total gradient norm to `max_norm`, and return the norm before clipping."""
        norm = self.flat.dot(self.flat).sqrt()
        self.flat.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm
