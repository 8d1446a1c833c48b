"""Compares the latency and the scores of a model before and after compression or quantization."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple, Self

import numpy as np

from lidarpan.datasets.base import Dataset
from lidarpan.datasets.official import scorer_for
from lidarpan.datasets.opening import DataSettings
from lidarpan.deploy.compression.samples import open_training_sources
from lidarpan.errors import InputError
from lidarpan.inference.evaluation import open_for_model
from lidarpan.metrics.matching import compute_bev_distances, get_box_scores
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import Prediction, Sample, Scan
from lidarpan.training.best_model import PRIMARY_METRICS
from lidarpan.training.validation import select_evenly_spaced_indices
from lidarpan.utils.logging import iterate_with_progress

logger = logging.getLogger(__name__)

CONFIDENT_SCORE = 0.5
MAX_CENTER_DISTANCE = 1.0
"""In meters."""


def read_sample(dataset: Dataset, index: int) -> Sample:
    """Return frame `index` of `dataset` with the dataset's sensor."""
    return replace(dataset[index], sensor=dataset.info.sensor)


class ComparisonFrames(NamedTuple):
    indices: list[int]
    read_sample: Callable[[int], Sample]
    scored_dataset: Dataset | None
    """The dataset of those indices, if its labels can score the model."""

    @classmethod
    def from_scans(cls, scans: Sequence[Scan]) -> Self:
        """Return `scans`, which are not scored."""
        samples = [Sample("scan", scan.points, sensor=scan.sensor, feature_names=scan.feature_names) for scan in scans]
        return cls(list(range(len(samples))), samples.__getitem__, None)

    @classmethod
    def from_data(cls, data: DataSettings, spec: ModelSpec, max_count: int) -> Self:
        """Return up to `max_count` validation frames of `data`, or training frames if those do not suit `spec`."""
        scored_dataset = None
        try:
            dataset = open_for_model(data, "val", spec)
            scored_dataset = dataset if dataset.info.labels else None
        except InputError as error:
            dataset = open_training_sources(data, spec)[0]
            logger.warning("The models are compared on training frames, without scores: %s", error)
        indices = select_evenly_spaced_indices(len(dataset), max_count)
        return cls(indices, lambda index: read_sample(dataset, index), scored_dataset)


class Comparison(NamedTuple):
    """Each pair is (before, after)."""

    frame_count: int
    latencies_ms: tuple[float, float]
    """Medians over the frames."""
    scores: dict[str, tuple[float, float]]
    agreements: dict[str, float]
    """The fractions of the original's "point labels" and "confident boxes" that the other model reproduces."""


def _compute_agreement_masks(before: Prediction, after: Prediction, min_score: float) -> dict[str, np.ndarray]:
    masks = {}
    if before.semantic is not None:
        masks["point labels"] = (before.semantic == after.semantic)[before.semantic >= 0]
    if before.boxes is not None and after.boxes is not None:
        expected = before.boxes[get_box_scores(before.boxes) >= max(CONFIDENT_SCORE, min_score)]
        actual = after.boxes[get_box_scores(after.boxes) >= min_score]
        is_near = compute_bev_distances(expected.center, actual.center) < MAX_CENTER_DISTANCE
        masks["confident boxes"] = (is_near & (expected.label[:, None] == actual.label)).any(axis=1)
    return masks


def compare_predictors(
    before: Callable[..., Prediction], after: Callable[..., Prediction], frames: ComparisonFrames, spec: ModelSpec
) -> Comparison:
    """Run the predictors `before` and `after`, of models with the outputs of `spec`, in turn on each of `frames`."""
    predictors = before, after
    dataset = frames.scored_dataset
    scorers = [] if dataset is None else [scorer_for(dataset) for _ in predictors]
    durations_ms: tuple[list[float], list[float]] = [], []
    masks_by_frame = []
    for predictor in predictors:  # the first call loads kernels and sizes buffers
        predictor(frames.read_sample(frames.indices[0]))
    for index in iterate_with_progress(frames.indices, "Comparing"):
        sample = frames.read_sample(index)
        predictions = []
        for predictor, durations in zip(predictors, durations_ms, strict=True):
            start_time = time.perf_counter()
            predictions.append(predictor(sample, min_score=0.0))
            durations.append(1e3 * (time.perf_counter() - start_time))
        for scorer, prediction in zip(scorers, predictions, strict=False):
            scorer.update(index, sample, prediction)
        masks_by_frame.append(_compute_agreement_masks(predictions[0], predictions[1], spec.model.fusion.min_score))
    before_scores, after_scores = [scorer.compute() for scorer in scorers] or [{}, {}]
    masks = {name: np.concatenate([frame[name] for frame in masks_by_frame]) for name in masks_by_frame[0]}
    return Comparison(
        len(frames.indices),
        (median(durations_ms[0]), median(durations_ms[1])),
        {
            name: (before_scores[name], after_scores[name])
            for name in PRIMARY_METRICS
            if name in before_scores and name in after_scores
        },
        {name: float(mask.mean()) for name, mask in masks.items() if len(mask)},
    )
