"""A model's scored tasks, their single-task models, and scoring of each head in isolation."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.official import scorer_for
from lidarpan.datasets.official.benchmark import Benchmark
from lidarpan.errors import InputError
from lidarpan.inference.predictor import Predictor
from lidarpan.metrics import Metric, Scorer
from lidarpan.metrics.panoptic import PanopticQuality
from lidarpan.metrics.point_values import BINARY_OUTPUTS
from lidarpan.models.network import Network
from lidarpan.models.outputs import THING_LOGITS
from lidarpan.models.parts import Features, FeatureSpecs, Head
from lidarpan.models.spec import ModelSettings, ModelSpec
from lidarpan.structures import IGNORE, Prediction, Sample, Scan, Taxonomy

INSTANCE_METRIC = "class-agnostic PQ"
METRIC_BY_OUTPUT = {
    "boxes": "detection/mAP",
    "center_offsets": INSTANCE_METRIC,
    "probabilities": "semantic/mIoU",
    "bev": "bev/mIoU",
    **{name: f"{name}/IoU" for name in BINARY_OUTPUTS},
}
"""Keyed by output name. A head with several is scored on the first."""


@dataclass(frozen=True)
class Task:
    head: str
    metric: str
    auxiliary_heads: tuple[str, ...] = ()
    """Unscored heads that train on the same labels, and so belong to this task's supervision."""

    def to_single_task_model(self, model: ModelSettings) -> ModelSettings:
        """Return `model` with only this task's heads, no refinement, and the exchange only if they read it."""
        head_names = (self.head, *self.auxiliary_heads)
        heads = model.get_head_classes()
        requires_exchange = any(heads[name].required_features & model.exchange_features for name in head_names)
        exchange = model.exchange if requires_exchange else None
        return model.model_copy(update={"tasks": head_names, "refinement": None, "exchange": exchange})


def find_scored_tasks(spec: ModelSpec) -> list[Task]:
    """Return a task for each head of `spec` that produces a scored output."""
    producers = spec.model.get_producers()
    metrics = {
        task: METRIC_BY_OUTPUT[name]
        for name in reversed(METRIC_BY_OUTPUT)
        if name in producers
        for task in producers[name].tasks
    }
    labels_by_head = {name: head.required_labels for name, head in spec.model.get_head_classes().items()}
    return [
        Task(
            name,
            metrics[name],
            tuple(
                other_head
                for other_head in labels_by_head
                if other_head not in metrics and labels_by_head[other_head] == labels
            ),
        )
        for name, labels in labels_by_head.items()
        if name in metrics
    ]


class _ClassAgnosticPanopticQuality(Metric):
    """Panoptic quality with all thing classes merged, so that semantic errors do not lower the instance score."""

    def __init__(self, taxonomy: Taxonomy) -> None:
        self.panoptic_quality = PanopticQuality(Taxonomy(things=("thing",), stuff=("stuff",)), Benchmark.min_points)
        has_thing, has_stuff = (
            membership.any(1)
            for membership in np.hsplit(taxonomy.build_membership_matrix(taxonomy.labels), [len(taxonomy.things)])
        )
        self.binary_labels = np.append(np.where(has_thing & has_stuff, IGNORE, has_stuff), IGNORE).astype(np.int32)

    def update(self, index: int, sample: Sample, prediction: Prediction) -> None:
        if sample.semantic is not None and (predicted_ids := prediction.instance) is not None:
            gt_sample = replace(sample, semantic=self.binary_labels[sample.semantic], segment=None)
            self.panoptic_quality.add_frame(index, gt_sample, (predicted_ids == 0).astype(np.int32), predicted_ids)

    def compute(self) -> dict[str, float]:
        return {INSTANCE_METRIC: self.panoptic_quality.compute().get("panoptic/PQ_things", np.nan)}


class _GroundTruthThingHead(Head):
    """Supplies the ground-truth thing mask to an instance head that expects it from the semantic head.

    An instance head that produces its own mask takes precedence.
    """

    required_labels = frozenset({"instance"})
    outputs = (THING_LOGITS.to_fallback(),)
    is_thing: Tensor

    def forward(self, features: Features) -> Tensor:
        return self.is_thing.to(features.batch.points)

    def loss(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        return {}

    def decode(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        return {THING_LOGITS.name: outputs}


def _build_single_head_predictor(network: Network, task: Task, device: torch.device) -> Predictor:
    network = deepcopy(network)
    heads = (
        {"gt_things": _GroundTruthThingHead(Settings(), network.build_context, FeatureSpecs())}
        if task.metric == INSTANCE_METRIC
        else {}
    )
    network.heads = nn.ModuleDict(heads | {task.head: network.heads[task.head]})
    network.refinement = None
    return Predictor(network, device)


def _build_task_scorer(task: Task, dataset: Dataset) -> Scorer:
    return (
        Scorer([_ClassAgnosticPanopticQuality(dataset.info.taxonomy)])
        if task.metric == INSTANCE_METRIC
        else scorer_for(dataset)
    )


def compute_task_scores(
    network: Network, tasks: Sequence[Task], dataset: Dataset, frame_indices: Iterable[int], device: torch.device
) -> dict[str, float]:
    """Return the score of each of `tasks` by head name, on `frame_indices` of `dataset`.

    Each head runs on `device` in a copy of `network` without the other heads and the refinement stage.
    """
    evaluators = [
        (task, _build_single_head_predictor(network, task, device), _build_task_scorer(task, dataset)) for task in tasks
    ]
    for index in frame_indices:
        sample = dataset[index]
        for task, predictor, scorer in evaluators:
            if task.metric == INSTANCE_METRIC:
                if sample.instance is None:
                    continue
                predictor.network.heads["gt_things"].is_thing = torch.from_numpy(sample.instance > 0)
            scorer.update(
                index,
                sample,
                predictor(Scan(sample.points, dataset.info.sensor, cameras=sample.cameras), min_score=0.0),
            )
    scores = {}
    for task, _, scorer in evaluators:
        if (score := scorer.compute().get(task.metric)) is None:
            raise InputError(
                f"the validation frames have no labels for {task.metric}. Validate on frames that have some, "
                f"or leave '{task.head}' out of model.tasks."
            )
        scores[task.head] = score
    return scores
