"""Task balancers that derive loss weights from the task losses, without host-device synchronization.

Tensors are (tasks,), in the order of `Balancer.prior`. A task without labels in a step has a loss of 0.
"""

import torch
from torch import Tensor, nn

EPSILON = 1e-12
MIN_LOG_VARIANCE = -4.0
"""A task whose loss nears 0 would otherwise gain weight without bound."""
INITIAL_LOSS_WINDOW = 10
RECENT_LOSS_WINDOW = 20


class Balancer(nn.Module):
    """Fixed task weights, and the base class of all balancers.

    Every process passes the same values, so balancer state stays identical across ranks.
    """

    prior: Tensor
    requires_second_forward = False
    """Whether `observe_loss_change` needs the same batches' losses after the update, from a second forward pass."""

    def __init__(self, prior: Tensor) -> None:
        super().__init__()
        self.register_buffer("prior", prior, persistent=False)

    def get_weights(self) -> Tensor:
        """Return the (tasks,) factors that multiply the task losses."""
        return self.prior

    def requires_task_gradients(self, step: int) -> bool:
        """Return whether `step` needs one backward pass per task, for `compute_gradient_weights`."""
        return False

    def compute_gradient_weights(self, gram: Tensor) -> Tensor:
        """Return the (tasks,) coefficient of each weighted task gradient in the shared layers' update.

        `gram` holds the (tasks, tasks) dot products of those gradients on the shared layers.
        """
        return torch.ones_like(self.prior)

    def observe_losses(self, losses: Tensor, gram: Tensor | None) -> None:
        """Update the state from a step's (tasks,) `losses` and, if `requires_task_gradients`, its `gram` matrix."""

    def observe_loss_change(self, losses_before: Tensor, losses_after: Tensor) -> None:
        """Update the state from the (tasks,) `losses_before` and `losses_after` one optimizer step."""


class LossTracker(nn.Module):
    """Each task's mean loss over its first steps (`first`) and latest steps (`recent`), and its step count (`seen`)."""

    first: Tensor
    recent: Tensor
    seen: Tensor

    def __init__(self, task_count: int) -> None:
        super().__init__()
        for name, initial_value in (("first", 1.0), ("recent", 1.0), ("seen", 0.0)):
            self.register_buffer(name, torch.full((task_count,), initial_value))

    def add_losses(self, losses: Tensor) -> None:
        """Update the means with a step's (tasks,) `losses`, skipping those that are 0."""
        has_labels = losses > 0
        self.seen += has_labels
        self.first.lerp_(losses, has_labels * (self.seen <= INITIAL_LOSS_WINDOW) / self.seen.clamp(min=1))
        self.recent.lerp_(losses, has_labels / self.seen.clamp(1, RECENT_LOSS_WINDOW))

    def compute_loss_ratio(self) -> Tensor:
        """Return the (tasks,) ratio of the recent loss to the initial loss."""
        return self.recent / self.first


class TaskLogits(nn.Module):
    """One logit per task, optimized by a separate Adam with its own learning rate."""

    value: Tensor
    mean: Tensor
    square: Tensor
    steps: Tensor

    def __init__(self, task_count: int) -> None:
        super().__init__()
        for name in ("value", "mean", "square", "steps"):
            self.register_buffer(name, torch.zeros(task_count))

    def apply_adam_step(self, gradient: Tensor, has_labels: Tensor, learning_rate: float = 0.025) -> None:
        """Apply the (tasks,) `gradient` at `learning_rate`. Tasks outside the `has_labels` mask are unchanged."""
        self.steps += has_labels
        self.mean.lerp_(gradient, 0.1 * has_labels)
        self.square.lerp_(gradient.square(), 0.001 * has_labels)
        steps = self.steps.clamp(min=1)
        denominator = (self.square / (1 - 0.999**steps)).sqrt() + 1e-8
        self.value -= learning_rate * has_labels * self.mean / (1 - 0.9**steps) / denominator


def normalize_weights(weights: Tensor) -> Tensor:
    """Return `weights` scaled to a mean of 1."""
    return weights / weights.mean().clamp(min=EPSILON)


class UncertaintyWeights(Balancer):
    """Kendall et al., 2018: minimizes L / (2σ²) + ½ log σ² for each task. The network's optimizer updates σ."""

    def __init__(self, prior: Tensor) -> None:
        super().__init__(prior)
        self.log_variance = nn.Parameter(torch.zeros_like(prior))

    def get_weights(self) -> Tensor:
        return self.prior * torch.exp(-self.log_variance.detach().clamp(min=MIN_LOG_VARIANCE)) / 2

    def observe_losses(self, losses: Tensor, gram: Tensor | None) -> None:
        log_variance = self.log_variance.detach()
        gradient = (1 - losses * torch.exp(-log_variance)) / 2
        self.log_variance.grad = gradient.where((losses > 0) & ((log_variance > MIN_LOG_VARIANCE) | (gradient < 0)), 0)


class TaskPriority(Balancer):
    """Guo et al., 2018: the focal weight −(1 − κ) log κ, where a task's score κ is its relative loss reduction."""

    def __init__(self, prior: Tensor) -> None:
        super().__init__(prior)
        self.progress = LossTracker(len(prior))

    def get_weights(self) -> Tensor:
        score = (1 - self.progress.compute_loss_ratio()).clamp(0.05, 0.95)
        return self.prior * normalize_weights(-(1 - score) * score.log())

    def observe_losses(self, losses: Tensor, gram: Tensor | None) -> None:
        self.progress.add_losses(losses)


class Famo(Balancer):
    """Liu et al., 2023: minimizes a weighted sum of log losses, and upweights the tasks whose losses decrease slowest.

    The factor 1 / L uses the recent mean loss, because a step's loss is known only after its last backward pass.
    """

    requires_second_forward = True
    WEIGHT_DECAY = 1e-3

    def __init__(self, prior: Tensor) -> None:
        super().__init__(prior)
        self.progress = LossTracker(len(prior))
        self.logits = TaskLogits(len(prior))

    def get_weights(self) -> Tensor:
        return self.prior * normalize_weights(self.logits.value.softmax(0) / self.progress.recent.clamp(min=EPSILON))

    def observe_losses(self, losses: Tensor, gram: Tensor | None) -> None:
        self.progress.add_losses(losses)

    def observe_loss_change(self, losses_before: Tensor, losses_after: Tensor) -> None:
        has_labels = (losses_before > 0) & (losses_after > 0) & losses_after.isfinite()
        log_decrease = (losses_before / losses_after).where(has_labels, 1).log()
        probabilities = self.logits.value.softmax(0) * has_labels
        probabilities = probabilities / probabilities.sum().clamp(min=EPSILON)
        self.logits.apply_adam_step(
            probabilities * (log_decrease - probabilities @ log_decrease) + self.WEIGHT_DECAY * self.logits.value,
            has_labels,
        )
