"""Task balancers that use per-task gradients on the shared layers, through their Gram matrix only."""

import torch
from torch import Tensor

from lidarpan.errors import InputError
from lidarpan.training.balancers.loss_based import EPSILON, Balancer, LossTracker, TaskLogits, normalize_weights


class GradNorm(Balancer):
    """Chen et al., 2018: equalizes gradient norms, scaled by each task's inverse training rate."""

    ALPHA = 1.5
    UPDATE_INTERVAL = 4
    """In steps. The weights change slowly, so the other steps need only one backward pass."""

    def __init__(self, prior: Tensor) -> None:
        super().__init__(prior)
        self.progress = LossTracker(len(prior))
        self.logits = TaskLogits(len(prior))

    def get_weights(self) -> Tensor:
        return self.prior * normalize_weights(self.logits.value.softmax(0))

    def requires_task_gradients(self, step: int) -> bool:
        return step % self.UPDATE_INTERVAL == 0

    def observe_losses(self, losses: Tensor, gram: Tensor | None) -> None:
        self.progress.add_losses(losses)
        if gram is not None:
            norms = gram.diagonal().sqrt() / self.prior
            has_gradient = norms > 0
            # The targets sum to the sum of the norms. With a larger sum, all logits could rise equally, to no effect.
            inverse_training_rate = self.progress.compute_loss_ratio() ** self.ALPHA * has_gradient
            target_norms = norms.sum() * inverse_training_rate / inverse_training_rate.sum().clamp(min=EPSILON)
            self.logits.apply_adam_step((norms - target_norms).sign(), has_gradient)


class Mgda(Balancer):
    """Sener and Koltun, 2018: the minimum-norm convex combination of the unit task gradients, which raises no loss."""

    MAX_TASKS = 12
    subsets: Tensor

    def __init__(self, prior: Tensor) -> None:
        super().__init__(prior)
        if (task_count := len(prior)) > self.MAX_TASKS:
            raise InputError(f"train.balancer: mgda takes up to {self.MAX_TASKS} tasks, not {task_count}. Use famo.")
        subsets = (torch.arange(1, 2**task_count)[:, None] >> torch.arange(task_count)) % 2 == 1
        self.register_buffer("subsets", subsets, persistent=False)

    def requires_task_gradients(self, step: int) -> bool:
        return True

    def _solve_min_norm(self, cosines: Tensor, has_gradient: Tensor) -> Tensor:
        """Return unnormalized min-norm coefficients.

        The optimum is on one face of the simplex; all are solved in a batch.
        """
        subset_mask = (self.subsets & has_gradient).double()
        ridge = torch.diag_embed(1 - subset_mask + 1e-5)
        systems = cosines.double() * subset_mask[:, :, None] * subset_mask[:, None] + ridge
        solutions = torch.linalg.solve_ex(systems, subset_mask[:, :, None]).result[:, :, 0]
        inverse_squared_norms = solutions.sum(1).where((solutions >= 0).all(1), 0)
        return solutions.index_select(0, inverse_squared_norms.argmax()[None])[0].float()

    def compute_gradient_weights(self, gram: Tensor) -> Tensor:
        norms = gram.diagonal().sqrt()
        inverse_norms = norms.reciprocal().where(norms > 0, 0)
        coefficients = self._solve_min_norm(gram * inverse_norms * inverse_norms[:, None], norms > 0)
        # For parallel gradients the norm equals that of their sum, so clipping is comparable across balancers.
        return (
            coefficients
            / coefficients.sum().clamp(min=EPSILON)
            * inverse_norms
            * self.prior
            * (norms / self.prior).sum()
        )


class PcGrad(Balancer):
    """Yu et al., 2020: projects out of each task gradient its conflict with every other task's, in random order."""

    def requires_task_gradients(self, step: int) -> bool:
        return True

    def compute_gradient_weights(self, gram: Tensor) -> Tensor:
        projected = torch.eye(len(gram), device=gram.device)  # row i: gradient i, in terms of the original ones
        task_order = (torch.rand_like(gram) + projected).argsort(1)[:, :-1]
        for other_task in task_order.unbind(1):
            conflict = (projected * gram[other_task]).sum(1).clamp(max=0) / gram.diagonal()[other_task].clamp(
                min=EPSILON
            )
            projected = projected.scatter_add(1, other_task[:, None], -conflict[:, None])
        return projected.sum(0)
