"""The Argoverse 2 detection metric: AP by 3D center distance, three true-positive errors, and CDS."""

from collections.abc import Callable

import numpy as np

from lidarpan.metrics.matching import (
    compute_angle_difference,
    compute_first_match_mask,
    compute_precision_envelope,
    find_best_ground_truth,
    get_box_scores,
    group_by_class,
    sort_by_score,
)
from lidarpan.metrics.nuscenes import RECALLS, interpolate_at_recalls
from lidarpan.metrics.scorer import Curve, build_named_metrics
from lidarpan.structures import Boxes

CLASSES = (
    *("articulated_bus", "bicycle", "bicyclist", "bollard", "box_truck", "bus", "construction_barrel"),
    *("construction_cone", "dog", "large_vehicle", "message_board_trailer", "mobile_pedestrian_crossing_sign"),
    *("motorcycle", "motorcyclist", "pedestrian", "regular_vehicle", "school_bus", "sign", "stop_sign", "stroller"),
    *("truck", "truck_cab", "vehicular_trailer", "wheelchair", "wheeled_device", "wheeled_rider"),
)
MAX_RANGE = 150.0
MAX_BOXES_PER_CLASS = 100
DISTANCE_THRESHOLDS = (0.5, 1.0, 2.0, 4.0)
TP_DISTANCE_THRESHOLD = 2.0
MAX_TP_ERRORS = {"ATE": TP_DISTANCE_THRESHOLD, "ASE": 1.0, "AOE": np.pi}
"""Each error's value for a class without a true positive, by which CDS also normalizes it."""


def _select_in_range(boxes: Boxes) -> Boxes:
    return boxes[(boxes.label >= 0) & (np.linalg.norm(boxes.center, axis=1) < MAX_RANGE)]


def select_scored_predictions(boxes: Boxes) -> Boxes:
    """Return the 100 highest-scoring ego-frame `boxes` of each class within 150 m, by class and descending score."""
    boxes = _select_in_range(boxes)
    class_indices = group_by_class(boxes.label, get_box_scores(boxes), len(CLASSES))
    return boxes[np.concatenate([indices[:MAX_BOXES_PER_CLASS] for indices in class_indices])]


def _compute_tp_errors(predictions: Boxes, gt_boxes: Boxes) -> np.ndarray:
    """Return the (M, 3) errors of the row-aligned `predictions` and `gt_boxes`, in the order of `MAX_TP_ERRORS`."""
    size_ratios = np.minimum(predictions.size, gt_boxes.size) / np.maximum(predictions.size, gt_boxes.size)
    return np.column_stack(
        [
            np.linalg.norm(predictions.center - gt_boxes.center, axis=1),
            1 - size_ratios.prod(axis=1),
            compute_angle_difference(predictions.yaw, gt_boxes.yaw),
        ]
    )


class Argoverse2AP:
    def __init__(self) -> None:
        self.gt_counts = np.zeros(len(CLASSES), np.int64)
        self._error_sums = np.zeros((len(CLASSES), len(MAX_TP_ERRORS)))
        self._frames: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        """Each prediction's label, score and (4,) true-positive flags."""

    def add_frame(
        self, gt_boxes: Boxes, predictions: Boxes, compute_roi_mask: Callable[[Boxes], np.ndarray] | None = None
    ) -> None:
        """Add one sweep's `gt_boxes` that contain points, and its `predictions`.

        Both are float64 in the ego frame, with labels that index `CLASSES`, or -1 to skip a box. `compute_roi_mask`
        returns a mask of the boxes in the region of interest; None scores boxes anywhere.
        """
        gt_boxes = _select_in_range(gt_boxes)
        # Predictions outside the region of interest count toward the limit of 100.
        predictions = sort_by_score(select_scored_predictions(predictions))
        if compute_roi_mask is not None:
            gt_boxes = gt_boxes[compute_roi_mask(gt_boxes)]
            predictions = predictions[compute_roi_mask(predictions)]
        distance_matrix = np.linalg.norm(predictions.center[:, None] - gt_boxes.center, axis=2)
        gt_indices, distances = find_best_ground_truth(distance_matrix, predictions.label, gt_boxes.label)
        # Only the highest-scoring prediction nearest to a box can match it, even if that prediction is too far away.
        distances[~compute_first_match_mask(gt_indices)] = np.inf
        has_errors = distances < TP_DISTANCE_THRESHOLD
        errors = _compute_tp_errors(predictions[has_errors], gt_boxes[gt_indices[has_errors]])
        np.add.at(self._error_sums, predictions.label[has_errors], errors)
        self.gt_counts += np.bincount(gt_boxes.label, minlength=len(CLASSES))
        self._frames.append((predictions.label, get_box_scores(predictions), distances[:, None] < DISTANCE_THRESHOLDS))

    def _compute_class_results(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (classes, thresholds, recalls) precision and (classes, errors) mean errors."""
        labels, scores, true_positives = (np.concatenate(column) for column in zip(*self._frames, strict=True))
        precision = np.zeros((len(CLASSES), len(DISTANCE_THRESHOLDS), len(RECALLS)))
        mean_errors = np.tile(list(MAX_TP_ERRORS.values()), (len(CLASSES), 1))
        for label, indices in enumerate(group_by_class(labels, scores, len(CLASSES))):
            for column, is_true_positive in enumerate(true_positives[indices].T):
                envelope = compute_precision_envelope(is_true_positive)
                precision[label, column] = interpolate_at_recalls(is_true_positive, self.gt_counts[label], envelope)
            if match_count := true_positives[indices, DISTANCE_THRESHOLDS.index(TP_DISTANCE_THRESHOLD)].sum():
                mean_errors[label] = self._error_sums[label] / match_count
        return precision, mean_errors

    def compute(self) -> dict[str, float]:
        """Return the metrics, named `argoverse2/CDS`, `argoverse2/CLASS/AP` and so on. An absent class scores 0."""
        if not self._frames:
            return {}
        precision, errors = self._compute_class_results()
        ap = precision.mean(axis=(1, 2))
        cds = ap * (1 - errors / list(MAX_TP_ERRORS.values())).mean(axis=1)
        class_values = {"CDS": cds, "AP": ap, **dict(zip(MAX_TP_ERRORS, errors.T, strict=True))}
        metrics = {}
        for name, values in class_values.items():
            metrics[f"argoverse2/{name if name == 'CDS' else f'm{name}'}"] = float(values.mean())
            metrics |= build_named_metrics(f"argoverse2/*/{name}", CLASSES, values)
        return metrics

    def compute_curves(self) -> list[Curve]:
        """Return the precision-recall curve of each threshold and each class that has ground truth."""
        if not self._frames:
            return []
        precision, _ = self._compute_class_results()
        return [
            Curve("argoverse2", f"within {threshold:g} m", name, RECALLS, curve, float(curve.mean()))
            for threshold, curves in zip(DISTANCE_THRESHOLDS, precision.swapaxes(0, 1), strict=True)
            for name, curve, gt_count in zip(CLASSES, curves, self.gt_counts, strict=True)
            if gt_count
        ]
