"""Distills a network into its pruned copy."""

import logging
from contextlib import closing
from copy import deepcopy
from statistics import fmean
from typing import get_args

import torch
from torch import Tensor

from lidarpan.datasets.training import TrainingSamples
from lidarpan.deploy.compression.matching import compute_residuals, compute_task_outputs, list_inference_tasks
from lidarpan.deploy.compression.soap import Soap
from lidarpan.models.layers import fuse_batch_norms
from lidarpan.models.network import Network
from lidarpan.models.parts import Features
from lidarpan.structures import LabelKind
from lidarpan.structures.batch import Batch
from lidarpan.training.batches import prefetch_step_inputs
from lidarpan.training.distillation import Teacher
from lidarpan.training.distributed import SINGLE_PROCESS
from lidarpan.training.settings import TrainSettings
from lidarpan.training.trainer import Trainer
from lidarpan.utils.logging import iterate_with_progress

logger = logging.getLogger(__name__)

AUXILIARY_TASK_WEIGHT = 0.02
LOG_COUNT = 10


class OutputTeacher(Teacher):
    """The teacher `network` on `device`, for a student with the same heads and grid that matches its raw outputs.

    Unlike pseudo-labels, these targets keep the teacher's score calibration, and have zero loss for an exact copy.
    """

    def __init__(self, network: Network, device: torch.device) -> None:
        self.label_types = set(get_args(LabelKind))
        self._network = deepcopy(network).to(device).eval()
        fuse_batch_norms(self._network)
        self._tasks = list(dict.fromkeys([*network.heads, *list_inference_tasks(network)]))

    def generate_pseudo_labels(self, batch: Batch) -> tuple[Batch, Tensor | None]:
        """Return `batch` and None. The teacher runs with the losses, where it can share the student's kernel maps."""
        return batch, None

    def compute_distillation_losses(
        self, student: Network, features: Features, pseudo_batch: Batch, soft_targets: Tensor | None
    ) -> dict[str, dict[str, Tensor]]:
        with torch.no_grad():
            teacher_features = self._network.extract_features(features.batch, features.voxels)
            targets = compute_task_outputs(self._network, teacher_features, self._tasks)
        return {
            task: {
                name: residual.square().sum()
                for name, residual in compute_residuals(student, task, outputs, targets[task]).items()
            }
            for task, outputs in compute_task_outputs(student, features, self._tasks).items()
        }


def distill_network(
    student: Network,
    teacher: Network,
    samples: TrainingSamples,
    learning_rate: float,
    device: torch.device,
    batch_size: int = 1,
) -> Network:
    """Return `student` after one pass over the unlabeled `samples` on `device`, towards the outputs of `teacher`.

    Each step takes `batch_size` samples, and `learning_rate` is the peak of the schedule. The result is in eval mode on
    the CPU.
    """
    inference_tasks = list_inference_tasks(student)
    settings = TrainSettings(
        batch_size=batch_size,
        balancer="fixed",
        task_weights={task: AUXILIARY_TASK_WEIGHT for task in student.heads if task not in inference_tasks},
        learning_rate=learning_rate,
        schedule="polynomial",
        warmup=0.05,
        gradient_clip=1,
        frozen_norms=1,
    )
    steps = range(len(samples) // batch_size)
    trainer = Trainer(student.spec, settings, len(steps), device, teacher=OutputTeacher(teacher, device))
    trainer.network.load_state_dict(student.state_dict())
    trainer.optimizer = Soap(trainer.network, settings, len(steps))
    recent_metrics = []
    with (
        torch.cuda.device(device if device.type == "cuda" else -1),
        closing(
            prefetch_step_inputs(samples, settings, steps, SINGLE_PROCESS, device, trainer.build_step_indices)
        ) as inputs,
    ):
        for step in iterate_with_progress(steps, "Distilling"):
            step_input = next(inputs)
            recent_metrics.append(trainer.step(step, *step_input.batches, voxels=step_input.voxels))
            if (step + 1) * LOG_COUNT % len(steps) < LOG_COUNT:
                mean_loss = fmean(metrics["loss"] for metrics in recent_metrics)
                logger.info("Step %d of %d: distillation loss %.4f", step + 1, len(steps), mean_loss)
                recent_metrics.clear()
    return trainer.network.cpu().eval()
