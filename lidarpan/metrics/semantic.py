"""Intersection over union of point classes, from one confusion matrix over the split."""

import math

import numpy as np

from lidarpan.errors import InputError
from lidarpan.metrics.scorer import Metric, build_named_metrics, compute_nanmean, compute_ratio
from lidarpan.structures import Prediction, Sample


def select_scored_points(sample: Sample, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Return the indices of the points of `sample` whose label is in [0, `class_count`).

    The `predicted` labels may omit the trailing points of unlabeled past sweeps.
    """
    assert sample.semantic is not None
    if len(predicted) > len(sample.semantic) or (sample.semantic[len(predicted) :] >= 0).any():
        raise InputError(
            f"{sample.name}: {len(predicted):,} predicted labels for {len(sample.semantic):,} points. "
            "Give one label for every point of the scan, in file order."
        )
    gt_classes = sample.semantic[: len(predicted)]
    return np.flatnonzero((gt_classes >= 0) & (gt_classes < class_count))


class ConfusionMatrix:
    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.counts = np.zeros((len(names), len(names) + 1), np.int64)
        """Points by true class (row) and predicted class (column). The last column counts predictions of -1."""

    def add_labels(self, gt_classes: np.ndarray, predicted: np.ndarray) -> None:
        """Count points by their (N,) `gt_classes` and `predicted` classes, which may be -1."""
        column_count = self.counts.shape[1]
        flat_indices = gt_classes.astype(np.intp) * column_count + np.where(predicted < 0, column_count - 1, predicted)
        self.counts += np.bincount(flat_indices, minlength=self.counts.size).reshape(self.counts.shape)

    def compute_iou(self, absent_score: float | None) -> np.ndarray:
        """Return (classes,) IoU, with `absent_score` for a class in neither the ground truth nor the prediction.

        If `absent_score` is None, every class that the ground truth lacks is NaN, even if it was predicted.
        """
        true_positives = np.diagonal(self.counts)
        gt_counts = self.counts.sum(axis=1)
        union = gt_counts + self.counts.sum(axis=0)[:-1] - true_positives
        return (
            compute_ratio(true_positives, union * (gt_counts > 0))
            if absent_score is None
            else compute_ratio(true_positives, union, absent_score)
        )


class SemanticIoU(Metric):
    def __init__(self, names: tuple[str, ...]) -> None:
        self.confusion = ConfusionMatrix(names)

    def update(self, index: int, sample: Sample, prediction: Prediction) -> None:
        if sample.semantic is not None and prediction.semantic is not None:
            point_indices = select_scored_points(sample, prediction.semantic, len(self.confusion.names))
            self.confusion.add_labels(sample.semantic[point_indices], prediction.semantic[point_indices])

    def compute_metrics(self, prefix: str, absent_score: float | None) -> dict[str, float]:
        """Return mIoU and per-class IoU under `prefix`, with `absent_score` as in `ConfusionMatrix.compute_iou`."""
        if not self.confusion.counts.any():
            return {}
        iou = self.confusion.compute_iou(absent_score)
        return {f"{prefix}/mIoU": compute_nanmean(iou)} | build_named_metrics(
            f"{prefix}/*/IoU", self.confusion.names, iou
        )

    def compute(self) -> dict[str, float]:
        counts = self.confusion.counts
        accuracy = np.trace(counts) / counts.sum() if counts.any() else math.nan
        return self.compute_metrics("semantic", absent_score=None) | {"semantic/accuracy": accuracy}
