"""The nuScenes detection metric: mAP by center distance, five true-positive errors, and NDS."""

import math
from dataclasses import dataclass

import numpy as np

from lidarpan.geometry.assignment import match_cost_matrix
from lidarpan.metrics.matching import compute_angle_difference, compute_bev_distances, get_box_scores
from lidarpan.metrics.scorer import Curve, build_named_metrics, compute_nanmean, compute_ratio
from lidarpan.structures import Boxes

CLASS_RANGES = {
    "barrier": 30,
    "bicycle": 40,
    "bus": 50,
    "car": 50,
    "construction_vehicle": 50,
    "motorcycle": 40,
    "pedestrian": 40,
    "traffic_cone": 30,
    "trailer": 50,
    "truck": 50,
}
"""The maximum distance from the ego vehicle at which each class is scored, in meters."""
CLASSES = tuple(CLASS_RANGES)
DISTANCE_THRESHOLDS = (0.5, 1.0, 2.0, 4.0)
TP_DISTANCE_THRESHOLD = 2.0
TP_ERRORS = ("ATE", "ASE", "AOE", "AVE", "AAE")
UNDEFINED_ERRORS = {"traffic_cone": ("AOE", "AVE", "AAE"), "barrier": ("AVE", "AAE")}
RECALLS = np.linspace(0, 1, 101)
MIN_RECALL_INDEX = 11
MIN_PRECISION = 0.1

_MAX_RANGES = np.array(list(CLASS_RANGES.values()))
_IS_CYCLE = np.isin(CLASSES, ["bicycle", "motorcycle"])
_YAW_PERIODS = np.where(np.isin(CLASSES, ["barrier"]), np.pi, 2 * np.pi)


@dataclass(frozen=True)
class GlobalBoxes:
    boxes: Boxes
    """In the global frame, in float64, with velocities. Labels index `CLASSES`."""
    attribute: np.ndarray
    """(M,) names; empty for none."""

    def __getitem__(self, indices: np.ndarray) -> "GlobalBoxes":
        return GlobalBoxes(self.boxes[indices], self.attribute[indices])


@dataclass(frozen=True)
class NuScenesGroundTruth:
    objects: GlobalBoxes
    """Only those with LiDAR or radar points."""
    ego_xy: np.ndarray
    """(2,) the ego vehicle's global x and y."""
    unit_from_global: np.ndarray
    """(racks, 3, 4) affine transforms from each bicycle rack, which may be tilted, to the cube from -1 to 1."""

    def select_scored_indices(self, boxes: Boxes) -> np.ndarray:
        """Return the indices of global-frame `boxes` within their class's range, except cycles in a rack."""
        keep_mask = compute_bev_distances(self.ego_xy[None], boxes.center)[0] < _MAX_RANGES[boxes.label]
        for rack in self.unit_from_global:
            keep_mask &= ~_IS_CYCLE[boxes.label] | (np.abs(boxes.center @ rack[:, :3].T + rack[:, 3]) > 1).any(axis=1)
        return np.flatnonzero(keep_mask)


def _compute_tp_errors(predictions: GlobalBoxes, ground_truth: GlobalBoxes) -> np.ndarray:
    """Return (M, 5) errors of matched boxes, in the order of `TP_ERRORS`; NaN where the ground truth is unknown."""
    predicted_boxes = predictions.boxes
    gt_boxes = ground_truth.boxes
    assert predicted_boxes.velocity is not None and gt_boxes.velocity is not None
    intersection = np.minimum(predicted_boxes.size, gt_boxes.size).prod(axis=1)
    errors = [
        np.hypot(*(predicted_boxes.center - gt_boxes.center)[:, :2].T),
        1 - intersection / (predicted_boxes.size.prod(axis=1) + gt_boxes.size.prod(axis=1) - intersection),
        compute_angle_difference(gt_boxes.yaw, predicted_boxes.yaw, _YAW_PERIODS[gt_boxes.label]),
        np.hypot(*(predicted_boxes.velocity - gt_boxes.velocity).T),
        np.where(ground_truth.attribute == "", np.nan, predictions.attribute != ground_truth.attribute),
    ]
    return np.array(errors).T


def interpolate_at_recalls(is_true_positive: np.ndarray, gt_count: int, values: np.ndarray) -> np.ndarray:
    """Interpolate the `values` of score-sorted predictions at the 101 recalls; 0 beyond the highest recall reached.

    Recall is the cumulative sum of `is_true_positive` divided by `gt_count`.
    """
    return (
        np.interp(RECALLS, is_true_positive.cumsum() / gt_count, values, right=0)
        if is_true_positive.any()
        else np.zeros(len(RECALLS))
    )


def compute_average_precision(precision: np.ndarray) -> float:
    """Return the nuScenes AP of the (101,) `precision` curve, discarding recall and precision up to 0.1."""
    return float(np.maximum(precision[MIN_RECALL_INDEX:] - MIN_PRECISION, 0).mean()) / (1 - MIN_PRECISION)


def _compute_mean_error(errors: np.ndarray, scores: np.ndarray, confidence: np.ndarray) -> float:
    """Return the cumulative mean of sorted true-positive `errors`, averaged over the recalls scored `confidence`."""
    last_index = np.flatnonzero(confidence).max(initial=0)
    if last_index < MIN_RECALL_INDEX or np.isnan(errors).all():
        return 1.0
    cumulative_mean = compute_ratio(np.nancumsum(errors), np.cumsum(~np.isnan(errors)), 0.0)
    return float(np.interp(confidence[MIN_RECALL_INDEX : last_index + 1], scores[::-1], cumulative_mean[::-1]).mean())


class NuScenesAP:
    def __init__(self) -> None:
        self.gt_counts = np.zeros(len(CLASSES), np.int64)
        self._frames: list[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]] = []
        """Each prediction's label, score and (4,) true-positive flags, and the true positives' errors at 2 m."""

    def add_frame(self, ground_truth: NuScenesGroundTruth, predictions: GlobalBoxes) -> None:
        """Add one sample's `ground_truth` and `predictions`.

        Of equal scores, the later ranks first, as in the devkit.
        """
        gt_objects = ground_truth.objects[ground_truth.select_scored_indices(ground_truth.objects.boxes)]
        indices = ground_truth.select_scored_indices(predictions.boxes)
        predictions = predictions[indices[np.argsort(get_box_scores(predictions.boxes)[indices], kind="stable")[::-1]]]
        distance = compute_bev_distances(predictions.boxes.center, gt_objects.boxes.center)
        distance[predictions.boxes.label[:, None] != gt_objects.boxes.label] = np.inf
        matches = np.array([match_cost_matrix(distance, distance < threshold) for threshold in DISTANCE_THRESHOLDS])
        matched_gt = matches[DISTANCE_THRESHOLDS.index(TP_DISTANCE_THRESHOLD)]
        errors = _compute_tp_errors(predictions[matched_gt >= 0], gt_objects[matched_gt[matched_gt >= 0]])
        self.gt_counts += np.bincount(gt_objects.boxes.label, minlength=len(CLASSES))
        self._frames.append((predictions.boxes.label, get_box_scores(predictions.boxes), matches.T >= 0, errors))

    def _compute_class_results(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (classes, distances, recalls) precision and (classes, errors) mean errors."""
        labels, scores, true_positives, errors = (
            np.concatenate(column) for column in zip(*self._frames[::-1], strict=True)
        )
        has_errors = true_positives[:, DISTANCE_THRESHOLDS.index(TP_DISTANCE_THRESHOLD)]
        error_indices = has_errors.cumsum() - 1
        precision = np.zeros((len(CLASSES), len(DISTANCE_THRESHOLDS), len(RECALLS)))
        mean_errors = np.full((len(CLASSES), len(TP_ERRORS)), math.nan)
        for label, (name, gt_count) in enumerate(zip(CLASSES, self.gt_counts.tolist(), strict=True)):
            indices = np.flatnonzero(labels == label)
            indices = indices[np.argsort(-scores[indices], kind="stable")]
            for column, is_true_positive in enumerate(true_positives[indices].T):
                precision[label, column] = interpolate_at_recalls(
                    is_true_positive, gt_count, is_true_positive.cumsum() / np.arange(1, len(is_true_positive) + 1)
                )
            confidence = interpolate_at_recalls(has_errors[indices], gt_count, scores[indices])
            indices = indices[has_errors[indices]]
            for column, error in enumerate(TP_ERRORS):
                if error not in UNDEFINED_ERRORS.get(name, ()):
                    mean_errors[label, column] = _compute_mean_error(
                        errors[error_indices[indices], column], scores[indices], confidence
                    )
        return precision, mean_errors

    def compute(self) -> dict[str, float]:
        if not self._frames:
            return {}
        precision, errors = self._compute_class_results()
        ap = np.array([[compute_average_precision(curve) for curve in curves] for curves in precision])
        mean_errors = np.array([compute_nanmean(column) for column in errors.T])
        metrics = {"nuscenes/NDS": (5 * ap.mean() + np.maximum(1 - mean_errors, 0).sum()) / 10}
        metrics |= {"nuscenes/mAP": ap.mean()} | build_named_metrics("nuscenes/m*", TP_ERRORS, mean_errors)
        metrics |= build_named_metrics("nuscenes/*/AP", CLASSES, ap.mean(axis=1))
        for name, column in zip(
            [*(f"AP_{threshold:g}m" for threshold in DISTANCE_THRESHOLDS), *TP_ERRORS], [*ap.T, *errors.T], strict=True
        ):
            metrics |= build_named_metrics(f"nuscenes/*/{name}", CLASSES, column)
        return metrics

    def compute_curves(self) -> list[Curve]:
        if not self._frames:
            return []
        precision, _ = self._compute_class_results()
        return [
            Curve("nuscenes", f"within {threshold:g} m", name, RECALLS, curve, compute_average_precision(curve))
            for threshold, curves in zip(DISTANCE_THRESHOLDS, precision.swapaxes(0, 1), strict=True)
            for name, curve, gt_count in zip(CLASSES, curves, self.gt_counts, strict=True)
            if gt_count
        ]
