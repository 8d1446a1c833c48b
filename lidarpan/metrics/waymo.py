"""The Waymo Open Dataset's 3D detection metric: AP, and APH, which is weighted by heading."""

from dataclasses import dataclass

import numpy as np

from lidarpan.geometry.assignment import solve_prefix_assignments
from lidarpan.metrics.detection import RANGE_BAND_EDGES, RANGE_BANDS
from lidarpan.metrics.matching import compute_angle_difference, get_box_scores
from lidarpan.metrics.scorer import Curve, compute_nanmean, compute_ratio
from lidarpan.structures import Boxes
from lidarpan_ops.cpu.boxes import compute_iou_matrix

TYPES = ("vehicle", "pedestrian", "sign", "cyclist")
PRIMARY_TYPES = ("vehicle", "pedestrian", "cyclist")
MIN_IOU = np.array([0.7, 0.5, 0.5, 0.5])
SCORE_CUTOFFS = (np.arange(101) * 0.01).astype(np.float32)
RECALL_STEP = 0.05
LEVELS = ("L1", "L2")
TP_COLUMN, LEVEL_2_TP_COLUMN, HEADING_COLUMN, FP_COLUMN = range(4)


def _integrate_curve(recall: np.ndarray, precision: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the official curve and its area.

    Precision is monotone, and only the last 0.05 of a recall gap is sloped.
    """
    recalls = np.unique(recall[recall > 0])[::-1]
    points: list[tuple[float, float]] = []
    for value in [*recalls, 0.0]:
        while points and points[-1][0] - value > RECALL_STEP + 1e-6:
            points.append((points[-1][0] - RECALL_STEP, points[-1][1]))
        points.append((value, precision[(recall >= value) & (recall > 0)].max(initial=0)))
    x, y = np.array(points[::-1]).T
    return x, y, float(np.diff(x) @ (y[1:] + y[:-1]) / 2)


@dataclass(frozen=True)
class WaymoFrame:
    """One frame's boxes in the vehicle frame, preferably in float64, with labels that index `TYPES`."""

    gt_boxes: Boxes
    """Only those with points."""
    is_level_2: np.ndarray
    """One bool per ground-truth box."""
    predicted_boxes: Boxes
    overlaps_no_label_zone: np.ndarray
    """One bool per predicted box."""


class WaymoAP:
    def __init__(self) -> None:
        self.gt_counts = np.zeros((len(TYPES), 1 + len(RANGE_BANDS), 2), np.int64)
        """By type; all ranges, then each band; and level."""
        self.increments = np.zeros((len(TYPES), 1 + len(RANGE_BANDS), len(SCORE_CUTOFFS), 4))
        """What each lower cutoff adds to true positives, level 2 true positives, heading accuracy, false positives."""

    def add_frame(self, frame: WaymoFrame) -> None:
        """Accumulate the matches of `frame` at every score cutoff."""
        scores = get_box_scores(frame.predicted_boxes).astype(np.float32)
        order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= 0)]
        gt_boxes = frame.gt_boxes
        predicted_boxes = frame.predicted_boxes[order]
        can_be_false_positive = ~frame.overlaps_no_label_zone[order]
        cutoff = np.digitize(scores[order], SCORE_CUTOFFS) - 1
        iou = compute_iou_matrix(
            predicted_boxes.geometry.astype(np.float64), gt_boxes.geometry.astype(np.float64), True
        )
        weight = np.round(iou * 1e6) * (
            (predicted_boxes.label[:, None] == gt_boxes.label) & (iou >= MIN_IOU[gt_boxes.label])
        )
        bands = [
            1 + np.digitize(np.linalg.norm(boxes.center, axis=1), RANGE_BAND_EDGES)
            for boxes in (predicted_boxes, gt_boxes)
        ]
        for predicted_band, gt_band in ([band * 0 for band in bands], bands):
            band_weight = weight * (predicted_band[:, None] == gt_band)
            predicted_indices = np.flatnonzero(band_weight.any(axis=1))
            gt_indices = np.flatnonzero(band_weight.any(axis=0))
            assignments = solve_prefix_assignments(band_weight[np.ix_(predicted_indices, gt_indices)])
            is_matched = assignments >= 0
            matched_indices = predicted_indices[assignments]
            accuracy = (
                1 - compute_angle_difference(predicted_boxes.yaw[matched_indices], gt_boxes.yaw[gt_indices]) / np.pi
            )
            totals = [
                (is_matched * value).sum(axis=1)
                for value in (1, frame.is_level_2[gt_indices], accuracy, -1 * can_be_false_positive[matched_indices])
            ]
            # A box can only change the matches of its own type and band, so the change in the totals belongs there.
            increments = np.zeros((len(predicted_boxes), 4))
            increments[predicted_indices] = np.diff(totals).T
            increments[:, FP_COLUMN] += can_be_false_positive
            np.add.at(self.increments, (predicted_boxes.label, predicted_band, cutoff), increments)
            np.add.at(self.gt_counts, (gt_boxes.label, gt_band, frame.is_level_2.astype(np.intp)), 1)

    def _compute_curve(self, label: int, band: int, level: str, column: int) -> tuple[np.ndarray, np.ndarray, float]:
        totals = self.increments[label, band, ::-1].cumsum(axis=0).T
        level_1_count, level_2_count = self.gt_counts[label, band]
        recall = compute_ratio(
            totals[TP_COLUMN], level_1_count + (totals[LEVEL_2_TP_COLUMN] if level == "L1" else level_2_count), 0.0
        )
        return _integrate_curve(recall, compute_ratio(totals[column], totals[TP_COLUMN] + totals[FP_COLUMN], 0.0))

    def compute(self) -> dict[str, float]:
        if not self.gt_counts.any():
            return {}
        metrics = {}
        for level in LEVELS:
            for metric_name, column in {"AP": TP_COLUMN, "APH": HEADING_COLUMN}.items():
                for label, name in enumerate(TYPES):
                    for band, suffix in enumerate(["", *(f"_{band}" for band in RANGE_BANDS)]):
                        metrics[f"waymo/{name}/{level}/{metric_name}{suffix}"] = self._compute_curve(
                            label, band, level, column
                        )[2]
                primary_values = [metrics[f"waymo/{name}/{level}/{metric_name}"] for name in PRIMARY_TYPES]
                metrics[f"waymo/{level}/m{metric_name}"] = compute_nanmean(primary_values)
        return metrics

    def compute_curves(self) -> list[Curve]:
        present_types = [(label, name) for label, name in enumerate(TYPES) if self.gt_counts[label].any()]
        return [
            Curve("waymo", level, name, *self._compute_curve(label, 0, level, TP_COLUMN))
            for level in LEVELS
            for label, name in present_types
        ]
