"""The network with its balancer and optimizer: one training step, and the state needed to resume."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lidarpan.models.network import Network
from lidarpan.models.spec import ModelSpec
from lidarpan.structures.batch import Batch
from lidarpan.training.balancers.gradient_based import GradNorm, Mgda, PcGrad
from lidarpan.training.balancers.loss_based import Balancer, Famo, TaskPriority, UncertaintyWeights
from lidarpan.training.distillation import Teacher
from lidarpan.training.distributed import SINGLE_PROCESS, DistributedContext
from lidarpan.training.finetuning import freeze_parts, load_image_backbone_weights, load_pretrained_weights
from lidarpan.training.gradients import GradientBuffer
from lidarpan.training.objective import Objective
from lidarpan.training.optimizer import Optimizer
from lidarpan.training.settings import BalancerName, TrainSettings
from lidarpan.training.step_metrics import StepMetrics
from lidarpan.training.synced_norm import find_batch_norms
from lidarpan_ops.voxelize import Voxels

BALANCERS: dict[BalancerName, type[Balancer]] = {
    "fixed": Balancer,
    "uncertainty": UncertaintyWeights,
    "gradnorm": GradNorm,
    "dtp": TaskPriority,
    "famo": Famo,
    "mgda": Mgda,
    "pcgrad": PcGrad,
}
FIRST_GRADIENT_LOG_STEP = 9
GRADIENT_LOG_INTERVAL = 100
"""The steps whose task gradients are measured for the log, under any balancer."""

NamedMetrics = list[tuple[str, Tensor]]


def _get_running_statistics(norms: Iterable[Any]) -> list[Tensor]:
    return [buffer for norm in norms for buffer in (norm.running_mean, norm.running_var)]


def _get_ema_tensors(network: Network) -> list[Tensor]:
    return [*network.parameters(), *_get_running_statistics(find_batch_norms(network))]


class _BufferSnapshot:
    """Buffer values from before a step, which are restored if the step is not finite."""

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self._buffers = list(buffers)
        self.initial_values = self.read_values()

    def read_values(self) -> Tensor:
        return torch.cat(self._buffers) if self._buffers else torch.zeros(0)

    def commit_if_finite(self, values: Tensor, is_finite: Tensor) -> None:
        if self._buffers:
            sizes = [len(buffer) for buffer in self._buffers]
            torch._foreach_copy_(self._buffers, values.where(is_finite, self.initial_values).split(sizes))


class Trainer:
    """Runs training steps. A task's loss is its mean over the step's batches, on all ranks, that have its labels."""

    def __init__(
        self,
        spec: ModelSpec,
        settings: TrainSettings,
        total_steps: int,
        device: torch.device,
        dist_context: DistributedContext = SINGLE_PROCESS,
        *,
        pretrained: Network | None = None,
        teacher: Teacher | None = None,
        is_new_run: bool = False,
    ) -> None:
        torch.manual_seed(settings.seed)
        self.settings = settings
        self.total_steps = total_steps
        self.device = device
        self.dist_context = dist_context
        network = Network(spec)
        freeze_parts(network, settings.freeze)
        if pretrained is not None:
            load_pretrained_weights(network, pretrained, settings)
        if is_new_run:
            load_image_backbone_weights(network, pretrained)
        self.network = network.to(device)
        self.objective = Objective(network, dist_context, settings.sync_norms, teacher, device)
        prior = [settings.task_weights.get(task, 1.0) for task in self.objective.tasks]
        balanced_tasks = self.objective.balanced_tasks
        self.balancer = BALANCERS[settings.balancer](torch.tensor(prior[: len(balanced_tasks)])).to(device)
        if self.balancer.requires_task_gradients(0):  # each task's replay would run the backward pass of all heads
            self.objective.network_graph = None
        self._fixed_weights = torch.tensor(prior[len(balanced_tasks) :], device=device)
        self._modules = nn.ModuleDict({"network": network, "balance": self.balancer})
        self.optimizer = Optimizer(self._modules, settings, total_steps)
        trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
        head_parameters = {
            *network.heads.parameters(),
            *(network.refinement.parameters() if network.refinement else ()),
        }
        self.gradients = GradientBuffer(
            *([weight for weight in trainable if (weight in head_parameters) == is_head] for is_head in (False, True))
        )
        self._norms = find_batch_norms(network)
        self.evaluation_model = network
        """The model that is validated and saved: the network, or the moving average of its weights."""
        if settings.ema:
            self._modules["average"] = self.evaluation_model = deepcopy(network).requires_grad_(False)
            self._ema_tensors = _get_ema_tensors(self.evaluation_model), _get_ema_tensors(network)

    def _seed_generators(self, *keys: int) -> None:
        """Seed the generators from the run's seed and `keys`, so that no RNG state, as for dropout, needs saving."""
        seed = int(np.random.SeedSequence([self.settings.seed, *keys]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def build_step_indices(self, step: int, batches: Sequence[Batch]) -> list[Voxels]:
        """Return the voxel indices of `batches` for `step`.

        This is the part of a step that reads counts from the device. It can overlap with the previous step.
        """
        voxels = []
        for batch_index, batch in enumerate(batches, self.dist_context.rank * len(batches)):
            self._seed_generators(0, step, batch_index)
            voxels.append(self.network.build_voxel_indices(batch))
        return voxels

    def _run_micro_batches(
        self,
        step: int,
        inputs: Sequence[tuple[Batch, Voxels]],
        labeled_rank_counts: Tensor,
        weights: Tensor | None,
        per_task_gradients: bool,
    ) -> tuple[Tensor, NamedMetrics]:
        """Return each task's loss over all ranks, and this rank's loss terms.

        With `weights`, also accumulate gradients.
        """
        balanced_count = len(self.objective.balanced_tasks)
        metrics = []
        batch_counts = labeled_rank_counts.sum(0).clamp(min=1).tolist()
        losses = torch.zeros(labeled_rank_counts.shape[1], device=self.device)
        for micro_step, ((batch, voxels), rank_counts) in enumerate(
            zip(inputs, labeled_rank_counts.tolist(), strict=True)
        ):
            self._seed_generators(1, step, self.dist_context.rank * len(inputs) + micro_step)
            batch_losses = self.objective(batch, voxels, rank_counts)
            scaled_losses = [
                total if count == 1 else total / count
                for total, count in zip(batch_losses.totals, batch_counts, strict=True)
            ]
            if weights is not None and per_task_gradients:
                labeled_tasks = [task for task, count in enumerate(rank_counts) if count]
                for task in labeled_tasks:
                    gradient_index = task if task < balanced_count else None
                    self.gradients.accumulate_gradients(
                        weights[task] * scaled_losses[task], gradient_index, retain_graph=task != labeled_tasks[-1]
                    )
            elif weights is not None and any(rank_counts):
                self.gradients.accumulate_gradients(weights @ torch.stack(scaled_losses))
            losses += torch.stack(scaled_losses).detach()
            for task_name, terms in batch_losses.terms.items():
                metrics += [(f"{task_name}/{name}", value.detach()) for name, value in terms.items()]
            del batch_losses, scaled_losses  # free the remaining graph before the next forward pass
            voxels.level.clear_kernel_maps()
        return self.dist_context.all_reduce_sum(losses), metrics

    def _compute_gradient_metrics(self, gram: Tensor, weights: Tensor, labeled_tasks: list[int]) -> NamedMetrics:
        norms = gram.diagonal().sqrt()
        names = self.objective.balanced_tasks
        unweighted_norms = norms / weights
        cosines = gram / (norms * norms[:, None]).clamp(min=1e-30)
        metrics = [(f"{names[task]}/gradient_norm", unweighted_norms[task]) for task in labeled_tasks]
        return metrics + [(f"cosine/{names[a]}/{names[b]}", cosines[a, b]) for a, b in combinations(labeled_tasks, 2)]

    def step(self, step: int, *batches: Batch, voxels: Sequence[Voxels] | None = None) -> StepMetrics:
        """Run optimizer step `step`, counted from 0, on this rank's `batches`, and return its metrics.

        The update is skipped if a value on any rank is not finite. Given `voxels` from `build_step_indices`, only a
        teacher synchronizes with the device.
        """
        balancer = self.balancer
        dist_context = self.dist_context
        tasks = self.objective.tasks
        if step >= (1 - self.settings.frozen_norms) * self.total_steps:
            for layer in self._norms:
                layer.training = False
        inputs = list(zip(batches, voxels or self.build_step_indices(step, batches), strict=True))
        labeled_rank_counts = dist_context.all_reduce_sum(
            torch.tensor([self.objective.get_task_label_mask(batch) for batch in batches]).int()
        )
        labeled_tasks = labeled_rank_counts.sum(0).nonzero()[:, 0].tolist()
        balanced_count = len(balancer.prior)
        statistics_snapshot = _BufferSnapshot(_get_running_statistics(layer for layer in self._norms if layer.training))
        balancer_snapshot = _BufferSnapshot([buffer for buffer in balancer.buffers() if buffer.is_floating_point()])

        uses_task_gradients = balancer.requires_task_gradients(step)
        per_task_gradients = uses_task_gradients or step % GRADIENT_LOG_INTERVAL == FIRST_GRADIENT_LOG_STEP
        weights = torch.cat([balancer.get_weights(), self._fixed_weights])
        self.gradients.begin_step(balanced_count if per_task_gradients else 0)
        task_losses, metrics = self._run_micro_batches(step, inputs, labeled_rank_counts, weights, per_task_gradients)
        self.gradients.all_reduce_gradients(dist_context)
        gram = None
        if per_task_gradients:
            gram = self.gradients.compute_gram_matrix()
            metrics += self._compute_gradient_metrics(
                gram, weights[:balanced_count], [task for task in labeled_tasks if task < balanced_count]
            )
            self._seed_generators(2, step)
            coefficients = balancer.compute_gradient_weights(gram)
            self.gradients.merge_task_gradients(coefficients)
            weights[:balanced_count] *= coefficients
        balancer.observe_losses(task_losses[:balanced_count], gram if uses_task_gradients else None)

        running_statistics = statistics_snapshot.read_values()
        if dist_context.world_size > 1:  # keeps the model identical on all ranks
            running_statistics = (
                statistics_snapshot.initial_values
                + dist_context.all_reduce_sum(running_statistics - statistics_snapshot.initial_values)
                / dist_context.world_size
            )
        gradient_norm = self.gradients.clip_norm(self.settings.gradient_clip)
        total_loss = task_losses.sum()
        is_finite = (gradient_norm + total_loss + running_statistics.sum()).isfinite()
        self.optimizer.step(step, is_finite)
        if balancer.requires_second_forward:
            with torch.no_grad():
                balancer.observe_loss_change(
                    task_losses[:balanced_count],
                    self._run_micro_batches(step, inputs, labeled_rank_counts, None, False)[0][:balanced_count],
                )
        statistics_snapshot.commit_if_finite(running_statistics, is_finite)
        balancer_snapshot.commit_if_finite(balancer_snapshot.read_values(), is_finite)
        if self.settings.ema:
            with torch.no_grad():  # the decay starts low, to reduce the bias toward the initial weights
                torch._foreach_lerp_(*self._ema_tensors, 1 - min(self.settings.ema, (1 + step) / (10 + step)))

        metrics += [(f"{tasks[task]}/loss", task_losses[task]) for task in labeled_tasks]
        metrics += [(f"{tasks[task]}/weight", weights[task]) for task in labeled_tasks if task < balanced_count]
        return StepMetrics([*metrics, ("loss", total_loss), ("gradient_norm", gradient_norm), ("skipped", ~is_finite)])

    def state_dict(self) -> dict[str, Tensor]:
        """Return the resume state: the tensors of the network, balancer, moving average and optimizer."""
        optimizer_state = {f"optimizer.{name}": value for name, value in self.optimizer.state_dict().items()}
        return self._modules.state_dict() | optimizer_state

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Load `tensors`, as returned by `state_dict`."""
        optimizer_keys = {name for name in tensors if name.startswith("optimizer.")}
        self._modules.load_state_dict({name: tensors[name] for name in tensors.keys() - optimizer_keys})
        self.optimizer.load_state_dict({name.removeprefix("optimizer."): tensors[name] for name in optimizer_keys})
