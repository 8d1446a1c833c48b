"""Validation during training, with the frames sharded across ranks."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch

from lidarpan.datasets.base import Dataset
from lidarpan.datasets.official import scorer_for
from lidarpan.datasets.opening import open_dataset
from lidarpan.datasets.splits import EmptySplitError
from lidarpan.inference.evaluation import (
    has_scores_without_images,
    predict_samples_for_scoring,
    prefix_scores_without_images,
)
from lidarpan.inference.predictor import Predictor
from lidarpan.models.network import Network
from lidarpan.training.distributed import DistributedContext
from lidarpan.training.pretraining import has_supervised_heads, score_pretraining
from lidarpan.training.settings import RunSettings

logger = logging.getLogger(__name__)


def select_evenly_spaced_indices(frame_count: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices below `frame_count`."""
    return np.linspace(0, frame_count - 1, min(frame_count, max_count)).round().astype(int).tolist()


def open_validation_dataset(settings: RunSettings) -> Dataset | None:
    """Open the val split of `settings`. Returns None if `train.validations` is 0, or if pre-training has none."""
    if not settings.train.validations:
        return None
    try:
        return open_dataset(settings.data, "val", requires_labels=not settings.is_pretraining)
    except EmptySplitError:
        if not settings.is_pretraining or settings.train.best_metric is not None:
            raise
    logger.info("Training without validation, as the val split is empty. The best model will be the last one.")
    return None


def _score_predictions(
    network: Network,
    device: torch.device,
    dataset: Dataset,
    frame_indices: Sequence[int],
    dist_context: DistributedContext,
    use_images: bool = True,
) -> dict[str, float]:
    """The main process scores all predictions in order, so every metric equals its single-process value."""
    local_predictions = predict_samples_for_scoring(
        Predictor(network, device),
        dataset,
        frame_indices[dist_context.rank :: dist_context.world_size],
        use_images=use_images,
    )
    scorer = scorer_for(dataset) if dist_context.is_main_process else None
    for _ in range(0, len(frame_indices), dist_context.world_size):
        for result in dist_context.gather_object(next(local_predictions, None)):
            if scorer is not None and result is not None:
                scorer.update(*result)
    return {} if scorer is None else scorer.compute(include_undefined=True)


def validate_network(
    network: Network,
    device: torch.device,
    dataset: Dataset,
    frame_indices: Sequence[int],
    dist_context: DistributedContext,
    *,
    include_undefined: bool = False,
    include_without_images: bool = False,
) -> dict[str, float]:
    """Score `network` on `device` over `frame_indices` of `dataset`, sharded across the ranks of `dist_context`.

    Scores that these frames do not define are NaN with `include_undefined`, and otherwise omitted. With
    `include_without_images`, a fused model is also scored on LiDAR alone. Ranks other than the main process return an
    empty dict.
    """
    local_indices = frame_indices[dist_context.rank :: dist_context.world_size]
    scores = score_pretraining(network, dataset, local_indices, dist_context)
    if has_supervised_heads(network):
        scores |= _score_predictions(network, device, dataset, frame_indices, dist_context)
        if include_without_images and has_scores_without_images(network.spec, dataset):
            lidar_scores = _score_predictions(network, device, dataset, frame_indices, dist_context, use_images=False)
            scores |= prefix_scores_without_images(lidar_scores)
    if not dist_context.is_main_process:
        return {}
    return {name: value for name, value in scores.items() if include_undefined or math.isfinite(value)}
