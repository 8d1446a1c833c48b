"""The Lyft Level 5 detection metric: AP by 3D IoU, averaged over the thresholds 0.5 to 0.95."""

import numpy as np

from lidarpan.metrics.detection import PrecisionRecall
from lidarpan.metrics.matching import (
    compute_first_match_mask,
    compute_precision_envelope,
    find_best_ground_truth,
    get_box_scores,
    group_by_class,
    sort_by_score,
)
from lidarpan.metrics.scorer import Curve, build_named_metrics, compute_nanmean
from lidarpan.structures import Boxes
from lidarpan_ops.cpu.boxes import compute_iou_matrix

CLASSES = (
    *("car", "truck", "bus", "emergency_vehicle", "other_vehicle"),
    *("motorcycle", "bicycle", "pedestrian", "animal"),
)
IOU_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))
_PLOTTED_THRESHOLDS = (0.5, 0.7, 0.9)


class LyftAP:
    def __init__(self) -> None:
        self.gt_counts = np.zeros(len(CLASSES), np.int64)
        self._frames: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        """Each prediction's label, score and (10,) true-positive flags."""

    def add_frame(self, gt_boxes: Boxes, predictions: Boxes) -> None:
        """Add one sample's `gt_boxes` and `predictions`: float64, in the global frame, with labels into `CLASSES`."""
        predictions = sort_by_score(predictions)
        iou = compute_iou_matrix(predictions.geometry, gt_boxes.geometry, True)
        gt_indices, costs = find_best_ground_truth(-iou, predictions.label, gt_boxes.label)
        # A prediction whose best ground-truth box is already matched is a false positive: it gets no second choice.
        true_positives = [
            compute_first_match_mask(np.where(-costs > threshold, gt_indices, -1)) for threshold in IOU_THRESHOLDS
        ]
        self.gt_counts += np.bincount(gt_boxes.label, minlength=len(CLASSES))
        self._frames.append((predictions.label, get_box_scores(predictions), np.column_stack(true_positives)))

    def _compute_class_curves(self) -> dict[str, list[PrecisionRecall]]:
        """Return the curve at each threshold, for each class that has ground truth."""
        if not self._frames:
            return {}
        labels, scores, true_positives = (np.concatenate(column) for column in zip(*self._frames, strict=True))
        class_indices = group_by_class(labels, scores, len(CLASSES))
        return {
            name: [
                PrecisionRecall(
                    np.arange(1, is_true_positive.sum() + 1) / gt_count,
                    compute_precision_envelope(is_true_positive)[is_true_positive],
                )
                for is_true_positive in true_positives[indices].T
            ]
            for name, indices, gt_count in zip(CLASSES, class_indices, self.gt_counts, strict=True)
            if gt_count
        }

    def compute(self) -> dict[str, float]:
        """Return the metrics, named `lyft/mAP`, `lyft/CLASS/AP_0.5` and so on. An absent class is excluded."""
        if not (class_curves := self._compute_class_curves()):
            return {}
        ap = np.array([[curve.area for curve in curves] for curves in class_curves.values()])
        suffixes = ["", *(f"_{threshold:g}" for threshold in IOU_THRESHOLDS)]
        metrics = {}
        for suffix, values in zip(suffixes, [ap.mean(axis=1), *ap.T], strict=True):
            metrics[f"lyft/mAP{suffix}"] = compute_nanmean(values)
            metrics |= build_named_metrics(f"lyft/*/AP{suffix}", list(class_curves), values)
        return metrics

    def compute_curves(self) -> list[Curve]:
        """Return the precision-recall curves at IoU 0.5, 0.7 and 0.9 of each class that has ground truth."""
        return [
            Curve("lyft", f"3D IoU above {threshold:g}", name, *curve.to_step_curve(), curve.area)
            for name, curves in self._compute_class_curves().items()
            for threshold, curve in zip(IOU_THRESHOLDS, curves, strict=True)
            if threshold in _PLOTTED_THRESHOLDS
        ]
