"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight's gradient covariance, factored by axis."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lidarpan.training.optimizer import Optimizer
from lidarpan.training.settings import TrainSettings

MOMENTUM = 0.9
SECOND_MOMENT_DECAY = 0.99
EPS = 1e-8
MIN_WARMUP_STEPS = 50
"""Until the bases have converged, updates are correlated across inputs, and change the outputs far more."""
BASIS_UPDATE_INTERVAL = 10
BASIS_DAMPING = 1e-7
"""Relative to a covariance's trace. It keeps the basis vectors along which no gradient was observed."""
MAX_AXIS_SIZE = 1024
"""A weight with a longer axis gets Adam's update, because a basis update takes cubic time in that size."""


def _flatten_kernel_axes(weight: Tensor) -> Tensor:
    """Merge the spatial axes of a sparse (x, y, z, in, out) or dense (out, in, y, x) `weight`."""
    if weight.ndim == 5:
        return weight.flatten(0, 2)
    return weight.flatten(2) if weight.ndim == 4 else weight


def _rotate_axes(tensor: Tensor, bases: Iterable[Tensor]) -> Tensor:
    """Multiply each axis of `tensor` by its square matrix in `bases`, which is empty or covers all axes."""
    for basis in bases:
        tensor = torch.tensordot(tensor, basis, ([0], [0]))  # moves the first axis to the end
    return tensor


class _GradientMoments:
    """The running moments of the gradients of one `weight`."""

    def __init__(self, weight: Tensor) -> None:
        self._step_count = 0
        self._momentum = weight.new_zeros(weight.shape)
        self._variance = weight.new_zeros(weight.shape)
        """In the coordinates of `_bases`."""
        sizes = weight.shape if weight.ndim > 1 and max(weight.shape) <= MAX_AXIS_SIZE else ()
        self._covariances = [weight.new_zeros(size, size) for size in sizes]
        self._bases = [torch.eye(size, device=weight.device) for size in sizes]

    def _update_bases(self) -> None:
        """Move each basis towards the eigenvectors of its covariance, by one step of orthogonal iteration."""
        for axis, (covariance, basis) in enumerate(zip(self._covariances, self._bases, strict=True)):
            products = covariance @ basis / covariance.trace().clamp(min=1e-30) + BASIS_DAMPING * basis
            order = (basis * products).sum(0).argsort(descending=True)
            self._variance = self._variance.index_select(axis, order)
            basis.copy_(torch.linalg.qr(products[:, order]).Q)

    def compute_update(self, gradient: Tensor) -> Tensor:
        """Add `gradient` to the moments, and return the update for a learning rate of 1."""
        for axis, covariance in enumerate(self._covariances):
            rows = gradient.movedim(axis, 0).flatten(1)
            covariance.addmm_(rows, rows.T, beta=SECOND_MOMENT_DECAY)
        if self._step_count < BASIS_UPDATE_INTERVAL or self._step_count % BASIS_UPDATE_INTERVAL == 0:
            self._update_bases()
        self._step_count += 1
        self._momentum.lerp_(gradient, 1 - MOMENTUM)
        self._variance.lerp_(_rotate_axes(gradient, self._bases).square(), 1 - SECOND_MOMENT_DECAY)
        update = _rotate_axes(self._momentum, self._bases) / (self._variance.sqrt() + EPS)
        bias_correction = (1 - SECOND_MOMENT_DECAY**self._step_count) ** 0.5 / (1 - MOMENTUM**self._step_count)
        return _rotate_axes(update, (basis.T for basis in self._bases)) * bias_correction


class Soap(Optimizer):
    """Updates `model` on the schedule of `settings` over `total_steps`. It has no weight decay and no resume state."""

    def __init__(self, model: nn.Module, settings: TrainSettings, total_steps: int) -> None:
        super().__init__(model, settings, total_steps)
        self._moments = {weight: _GradientMoments(_flatten_kernel_axes(weight)) for weight in model.parameters()}

    @torch.no_grad()
    def step(self, step: int, is_finite: Tensor) -> None:
        """Apply the update of `step`. No weight changes unless `is_finite`, a bool tensor on the device, is true."""
        learning_rate = min(self.compute_schedule(step)[0], self.settings.learning_rate * (step + 1) / MIN_WARMUP_STEPS)
        step_size = is_finite * learning_rate
        for weight, moments in self._moments.items():
            if weight.grad is not None:
                update = moments.compute_update(_flatten_kernel_axes(weight.grad.where(is_finite, 0)))
                weight.sub_(update.reshape(weight.shape) * step_size)
