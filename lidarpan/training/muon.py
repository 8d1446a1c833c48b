"""The Muon optimizer. Unlike `torch.optim.Muon`, it supports convolutions and skips a step without a host sync."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from lidarpan_ops.replay import GraphRecorder

MAX_GRAPHS = 8
"""One is captured for each set of weights that have gradients. Further sets are updated eagerly."""
MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def _move_output_axis_first(weight: Tensor, output_axis: int) -> Tensor:
    """Return a view of `weight` that flattens to (outputs, other axes), without a copy if it is channels-last."""
    return weight.permute(0, 2, 3, 1) if weight.ndim == 4 else weight.movedim(output_axis, 0)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return (K, rows, columns) `matrices` with singular values near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if x.is_cuda else x
    (a, b, c) = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()


class Muon:
    def __init__(self, output_axes: Mapping[Tensor, int], weight_decay: float) -> None:
        self._weights = list(output_axes.items())
        self._weight_decay = weight_decay
        shapes = [_move_output_axis_first(weight, axis).flatten(1).shape for weight, axis in self._weights]
        self.momentum_buffers = [weight.new_zeros(shape) for weight, shape in zip(output_axes, shapes, strict=True)]
        device = self._weights[0][0].device if self._weights else torch.device("cpu")
        self._learning_rate = torch.zeros((), device=device)
        self._is_finite = torch.zeros((), dtype=torch.bool, device=device)
        self._recorder = None if self._is_finite.is_cpu else GraphRecorder(device)
        self._graphs: dict[tuple[tuple[int, int] | None, ...], Callable[[], None]] = {}

    def _get_update_function(self) -> Callable[[], None]:
        """Return the CUDA graph of `_update_weights` for the current tensor addresses, or else that method."""
        key = tuple(
            None if weight.grad is None else (weight.data_ptr(), weight.grad.data_ptr()) for weight, _ in self._weights
        )
        if key not in self._graphs and any(key) and self._recorder is not None and len(self._graphs) < MAX_GRAPHS:
            self._is_finite.fill_(False)  # so that the warm-up changes nothing
            self._graphs[key] = self._recorder.try_capture(self._update_weights) or self._update_weights
        return self._graphs.get(key, self._update_weights)

    @torch.no_grad()
    def step(self, learning_rate: float, is_finite: Tensor) -> None:
        """Update the weights at `learning_rate`, batched by shape. Nothing changes unless `is_finite` is true."""
        if self._weights:
            update_weights = self._get_update_function()
            self._learning_rate.fill_(learning_rate)
            self._is_finite.copy_(is_finite)
            update_weights()

    def _update_weights(self) -> None:
        is_finite = self._is_finite
        groups_by_shape = defaultdict[torch.Size, list[tuple[Tensor, Tensor, Tensor]]](list)
        for (weight, axis), momentum in zip(self._weights, self.momentum_buffers, strict=True):
            if weight.grad is not None:
                view = _move_output_axis_first(weight, axis)
                groups_by_shape[view.shape].append((view, _move_output_axis_first(weight.grad, axis), momentum))
        for shape, group in groups_by_shape.items():
            weights, gradients, momentum_buffers = map(list, zip(*group, strict=True))
            gradient = torch.stack(gradients).flatten(2).where(is_finite, 0)
            momentum = torch.stack(momentum_buffers).lerp_(gradient, is_finite * (1 - MOMENTUM))
            torch._foreach_copy_(momentum_buffers, momentum.unbind())
            # Scaled to the size of AdamW's updates, so that one learning rate serves both.
            update = orthogonalize_matrices(gradient.lerp_(momentum, MOMENTUM)) * (0.2 * max(momentum.shape[1:]) ** 0.5)
            update = update.unflatten(2, shape[1:]).add_(torch.stack(weights), alpha=self._weight_decay)
            torch._foreach_add_(weights, update.mul_(is_finite * -self._learning_rate).unbind())
