"""Average precision and heading errors for any dataset, from LiDAR boxes only."""

import math
from dataclasses import dataclass

import numpy as np

from lidarpan.geometry.assignment import find_near_pairs, match_pairs
from lidarpan.metrics.matching import compute_angle_difference, compute_paired_iou, get_box_scores, sort_by_score
from lidarpan.metrics.scorer import Curve, Metric, build_named_metrics, compute_nanmean
from lidarpan.structures import Boxes, Prediction, Sample

LARGE_BOX_SIZE = 3.0
"""In meters. A ground-truth box at least this long or wide is large."""
MIN_IOU_LARGE = 0.5
MIN_IOU_SMALL = 0.25
MAX_DISTANCE_LARGE = 2.0
MAX_DISTANCE_SMALL = 1.0
CRITERIA = ("AP", "AP_3d", "AP_center")
RANGE_BANDS = ("0-30m", "30-50m", "50m+")
RANGE_BAND_EDGES = (30.0, 50.0)

MATCH_DTYPE = np.dtype([("score", "f8"), ("label", "i4"), ("band", "i1"), ("hit", "?"), ("heading_error", "f8")])
"""`heading_error` is in radians: 0 for a false positive, and NaN throughout a frame with unreliable headings."""


def _compute_range_bands(boxes: Boxes) -> np.ndarray:
    return np.digitize(np.hypot(boxes.center[:, 0], boxes.center[:, 1]), RANGE_BAND_EDGES)


def _compute_search_radii(boxes: Boxes) -> np.ndarray:
    """Return (M,) radii. Boxes whose centers are farther apart than the hypotenuse of their radii meet no criterion."""
    diagonal = np.hypot(boxes.size[:, 0], boxes.size[:, 1], dtype=np.float64)
    return np.fmax(diagonal / math.sqrt(2), MAX_DISTANCE_LARGE)


@dataclass(frozen=True)
class PrecisionRecall:
    """Monotone interpolated precision at each recall that some score threshold reaches."""

    recall: np.ndarray
    precision: np.ndarray

    @classmethod
    def from_matches(cls, matches: np.ndarray, gt_count: int, weights: np.ndarray | None = None) -> "PrecisionRecall":
        """Build the curve from `matches` in descending score order and `gt_count` ground-truth boxes.

        Boxes of equal score are counted together, so their order does not matter. In the precision, each true positive
        counts as its entry of `weights`, by default 1.
        """
        score_group_ends = np.flatnonzero(np.diff(matches["score"], append=-np.inf))
        true_positives = np.cumsum(matches["hit"])[score_group_ends]
        weighted_hits = true_positives if weights is None else np.cumsum(matches["hit"] * weights)[score_group_ends]
        precision = np.maximum.accumulate((weighted_hits / (score_group_ends + 1))[::-1])[::-1]
        recall_increases = np.diff(true_positives, prepend=0) > 0
        return cls(true_positives[recall_increases] / gt_count, precision[recall_increases])

    def to_step_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the recall and precision of the curve's corners, from recall 0 to the drop to precision 0."""
        return np.repeat(np.append(0.0, self.recall), 2)[1:], np.repeat(np.append(self.precision, 0.0), 2)[:-1]

    @property
    def area(self) -> float:
        return float(self.recall @ -np.diff(self.precision, append=0.0))


class DetectionAP(Metric):
    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.gt_counts = np.zeros((len(names), len(RANGE_BANDS)), np.int64)
        self.heading_gt_counts = np.zeros(len(names), np.int64)
        self.matches: dict[str, list[np.ndarray]] = {criterion: [np.empty(0, MATCH_DTYPE)] for criterion in CRITERIA}

    def update(self, index: int, sample: Sample, prediction: Prediction) -> None:
        if sample.boxes is None or prediction.boxes is None:
            return
        gt_boxes = sample.boxes
        predicted_boxes = prediction.boxes[prediction.boxes.label >= 0]
        if sample.annotated_classes is not None:
            predicted_boxes = predicted_boxes[sample.annotated_classes[predicted_boxes.label]]
        predicted_boxes = sort_by_score(predicted_boxes)
        gt_valid = gt_boxes.label >= 0
        gt_bands = _compute_range_bands(gt_boxes)
        np.add.at(self.gt_counts, (gt_boxes.label[gt_valid], gt_bands[gt_valid]), 1)
        np.add.at(self.heading_gt_counts, gt_boxes.label[gt_valid], int(sample.reliable_headings))

        template = np.zeros(len(predicted_boxes), MATCH_DTYPE)
        template["score"] = get_box_scores(predicted_boxes)
        template["label"] = predicted_boxes.label
        template["band"] = _compute_range_bands(predicted_boxes)
        region = sample.annotated_region
        in_region = (
            np.ones(len(predicted_boxes), bool)
            if region is None
            else region.sample_values(predicted_boxes.center[:, :2])[0] == 1
        )
        predicted_indices, gt_indices = find_near_pairs(
            predicted_boxes.center,
            gt_boxes.center,
            _compute_search_radii(predicted_boxes),
            _compute_search_radii(gt_boxes),
        )
        relevant = (predicted_boxes.label[predicted_indices] == gt_boxes.label[gt_indices]) | ~gt_valid[gt_indices]
        predicted_indices = predicted_indices[relevant]
        gt_indices = gt_indices[relevant]
        for criterion, (cost, max_cost) in zip(
            CRITERIA, self._compute_costs(predicted_boxes[predicted_indices], gt_boxes[gt_indices]), strict=True
        ):
            is_close = cost <= max_cost
            allowed = is_close & gt_valid[gt_indices]
            can_be_false_positive = in_region.copy()
            can_be_false_positive[predicted_indices[is_close & ~allowed]] = False
            matched_gt = match_pairs(
                predicted_indices[allowed], gt_indices[allowed], cost[allowed], len(predicted_boxes)
            )
            matches = template.copy()
            is_true_positive = matched_gt >= 0
            matches["hit"] = is_true_positive
            matches["band"][is_true_positive] = gt_bands[matched_gt[is_true_positive]]
            matches["heading_error"][is_true_positive] = compute_angle_difference(
                predicted_boxes.yaw[is_true_positive].astype(np.float64), gt_boxes.yaw[matched_gt[is_true_positive]]
            )
            if not sample.reliable_headings:
                matches["heading_error"] = np.nan
            self.matches[criterion].append(matches[is_true_positive | can_be_false_positive])

    @staticmethod
    def _compute_costs(predicted_boxes: Boxes, gt_boxes: Boxes) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return, for each criterion, the matching cost of each row-aligned box pair, and the maximum cost."""
        predicted_geometry = predicted_boxes.geometry.astype(np.float64)
        gt_geometry = gt_boxes.geometry.astype(np.float64)
        is_large = gt_boxes.size[:, :2].max(axis=1) >= LARGE_BOX_SIZE
        min_iou = np.where(is_large, MIN_IOU_LARGE, MIN_IOU_SMALL)
        return [
            (-compute_paired_iou(predicted_geometry, gt_geometry, False), -min_iou),
            (-compute_paired_iou(predicted_geometry, gt_geometry, True), -min_iou),
            (
                np.linalg.norm(predicted_geometry[:, :2] - gt_geometry[:, :2], axis=1),
                np.where(is_large, MAX_DISTANCE_LARGE, MAX_DISTANCE_SMALL),
            ),
        ]

    def _group_matches_by_class(self, criterion: str) -> list[np.ndarray]:
        """Return each class's matches under `criterion`, in descending score order."""
        matches = np.concatenate(self.matches[criterion])
        groups = (matches[matches["label"] == label] for label in range(len(self.names)))
        return [class_matches[np.argsort(-class_matches["score"])] for class_matches in groups]

    @staticmethod
    def _compute_class_aps(groups: list[np.ndarray], gt_counts: np.ndarray) -> list[float]:
        return [
            PrecisionRecall.from_matches(class_matches, count).area if count else math.nan
            for class_matches, count in zip(groups, gt_counts, strict=True)
        ]

    def _compute_heading_metrics(self, groups: list[np.ndarray]) -> dict[str, float]:
        """Return APH and heading statistics from each class's matches in `groups`, over frames with reliable headings.

        APH weights each true positive by 1 - error / π in the precision, as the Waymo Open Dataset does.
        """
        aph = []
        errors = []
        for class_matches, gt_count in zip(groups, self.heading_gt_counts, strict=True):
            matches = class_matches[~np.isnan(class_matches["heading_error"])]
            weights = 1 - matches["heading_error"] / math.pi
            aph.append(PrecisionRecall.from_matches(matches, int(gt_count), weights).area if gt_count else math.nan)
            errors.append(matches["heading_error"][matches["hit"]])
        metrics = {"detection/mAPH": compute_nanmean(aph)} | build_named_metrics("detection/*/APH", self.names, aph)
        statistics = {
            "heading_error": [compute_nanmean(class_errors) for class_errors in errors],
            "heading_accuracy": [compute_nanmean(class_errors < math.pi / 2) for class_errors in errors],
        }
        for name, values in statistics.items():
            metrics[f"detection/{name}"] = compute_nanmean(values)
            metrics |= build_named_metrics(f"detection/*/{name}", self.names, values)
        return metrics

    def compute(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        groups_by_criterion = {criterion: self._group_matches_by_class(criterion) for criterion in CRITERIA}
        for criterion, groups in groups_by_criterion.items():
            ap = self._compute_class_aps(groups, self.gt_counts.sum(axis=1))
            metrics |= {f"detection/m{criterion}": compute_nanmean(ap)} | build_named_metrics(
                f"detection/*/{criterion}", self.names, ap
            )
        metrics |= self._compute_heading_metrics(groups_by_criterion["AP"])
        for band, name in enumerate(RANGE_BANDS):
            ap = self._compute_class_aps(
                [class_matches[class_matches["band"] == band] for class_matches in groups_by_criterion["AP"]],
                self.gt_counts[:, band],
            )
            metrics |= {f"detection/mAP_{name}": compute_nanmean(ap)} | build_named_metrics(
                f"detection/*/AP_{name}", self.names, ap
            )
        return metrics

    def compute_curves(self) -> list[Curve]:
        classes = zip(self.names, self._group_matches_by_class("AP"), self.gt_counts.sum(axis=1), strict=True)
        class_curves = {
            name: PrecisionRecall.from_matches(class_matches, gt_count)
            for name, class_matches, gt_count in classes
            if gt_count
        }
        return [
            Curve("detection", "BEV IoU", name, *curve.to_step_curve(), curve.area)
            for name, curve in class_curves.items()
        ]
