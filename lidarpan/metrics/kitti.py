"""The KITTI object benchmark's average precision, as its C++ devkit computes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from lidarpan.geometry.assignment import match_greedy_pairs
from lidarpan.metrics.scorer import Curve, compute_nanmean, compute_ratio
from lidarpan_ops.cpu.boxes import compute_iou_matrix

MIN_IOU = {"car": 0.7, "pedestrian": 0.5, "cyclist": 0.5}
NEIGHBOR_CLASSES = {"car": "van", "pedestrian": "person_sitting"}
VIEWS = ("2d", "bev", "3d")
DIFFICULTIES = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}
"""The 2D box height in pixels to exceed, and the maximum occlusion and truncation."""
RECALL_POINT_COUNT = 41
NO_ALPHA = -10

TRUNCATION, OCCLUSION, ALPHA, LEFT, TOP, RIGHT, BOTTOM, HEIGHT, WIDTH, LENGTH, X, Y, Z, ROTATION, SCORE = range(15)
PAIR_DTYPE = np.dtype([("gt", "i8"), ("pred", "i8"), ("iou", "f8")])


@dataclass(frozen=True)
class KittiLines:
    """Objects as a label or result file lists them."""

    types: np.ndarray
    """(M,) names in lower case."""
    values: np.ndarray
    """(M, 15) float64: the numbers after the type. Ground-truth objects may lack the last, the score."""

    def to_z_up_boxes(self) -> np.ndarray:
        """Return (M, 7) boxes in the camera frame, with its axes permuted so that z is up."""
        boxes = self.values[:, [X, Z, Y, LENGTH, WIDTH, HEIGHT, ROTATION]] * [1, 1, -1, 1, 1, 1, -1]
        boxes[:, 2] += boxes[:, 5] / 2
        return np.ascontiguousarray(boxes)

    def compute_image_areas(self) -> np.ndarray:
        """Return the (M,) areas of the 2D boxes, in square pixels."""
        return (self.values[:, RIGHT] - self.values[:, LEFT]) * (self.values[:, BOTTOM] - self.values[:, TOP])

    @classmethod
    def from_parts(cls, parts: list["KittiLines"]) -> "KittiLines":
        """Concatenate `parts`."""
        return cls(np.concatenate([part.types for part in parts]), np.concatenate([part.values for part in parts]))


def _compute_image_intersections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    width = np.minimum(a[:, None, RIGHT], b[:, RIGHT]) - np.maximum(a[:, None, LEFT], b[:, LEFT])
    height = np.minimum(a[:, None, BOTTOM], b[:, BOTTOM]) - np.maximum(a[:, None, TOP], b[:, TOP])
    return np.maximum(width, 0) * np.maximum(height, 0)


def _select_score_thresholds(true_positive_scores: np.ndarray, gt_count: int) -> np.ndarray:
    """Return the scores nearest to recalls 0, 1/40, 2/40 and so on, using each true positive at most once."""
    scores = np.sort(true_positive_scores)[::-1]
    recall = np.arange(1, len(scores) + 1) / max(gt_count, 1)
    selected_indices: list[int] = []
    start = 0
    target_recall = 0.0
    while start < len(scores):
        next_is_nearer = recall[start + 1 :] - target_recall < target_recall - recall[start:-1]
        selected_indices.append(start + int(np.append(next_is_nearer, False).argmin()))
        start = selected_indices[-1] + 1
        target_recall = target_recall + 1 / (RECALL_POINT_COUNT - 1)
    return scores[selected_indices]


def _compute_precision_curves(
    pairs: np.ndarray,
    gt_valid: np.ndarray,
    is_small: np.ndarray,
    can_be_false_positive: np.ndarray,
    gt_objects: KittiLines,
    detections: KittiLines,
) -> np.ndarray:
    """Return (2, 41) precision and orientation similarity, from the candidate `pairs`.

    A true positive needs a `gt_valid` object and a detection outside `is_small`. An unmatched detection is a false
    positive if it is in `can_be_false_positive`.
    """
    scores = detections.values[:, SCORE]

    def match_detections(sorted_pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the matched detections' indices, and the matched pairs that are true positives."""
        gt_indices = np.ascontiguousarray(sorted_pairs["gt"])
        detection_indices = np.ascontiguousarray(sorted_pairs["pred"])
        keep_mask = match_greedy_pairs(gt_indices, detection_indices)
        return detection_indices[keep_mask], sorted_pairs[
            keep_mask & gt_valid[gt_indices] & ~is_small[detection_indices]
        ]

    # For the thresholds, each object matches its highest-scoring detection; for the curve, the one of highest IoU.
    _, true_positives = match_detections(pairs[np.lexsort((-scores[pairs["pred"]], pairs["gt"]))])
    pairs = pairs[np.lexsort((-pairs["iou"] * ~is_small[pairs["pred"]], pairs["gt"]))]
    pair_scores = scores[pairs["pred"]]
    candidate_scores = scores[can_be_false_positive]
    curves = np.zeros((2, RECALL_POINT_COUNT))
    for recall_index, threshold in enumerate(
        _select_score_thresholds(scores[true_positives["pred"]], int(gt_valid.sum()))
    ):
        matched_indices, true_positives = match_detections(pairs[pair_scores >= threshold])
        false_positive_count = np.count_nonzero(candidate_scores >= threshold) - np.count_nonzero(
            can_be_false_positive[matched_indices]
        )
        similarity = (
            1
            + np.cos(gt_objects.values[true_positives["gt"], ALPHA] - detections.values[true_positives["pred"], ALPHA])
        ) / 2
        curves[:, recall_index] = np.array([len(true_positives), similarity.sum()]) / max(
            len(true_positives) + false_positive_count, 1
        )
    return np.maximum.accumulate(curves[:, ::-1], axis=1)[:, ::-1]


class KittiAP:
    def __init__(self, classes: Sequence[str] = tuple(MIN_IOU)) -> None:
        self.classes = classes
        self._gt_objects: list[KittiLines] = []
        self._detections: list[KittiLines] = []
        self._pairs: dict[str, list[np.ndarray]] = {view: [] for view in VIEWS}
        self._dontcare_overlaps: list[np.ndarray] = []
        """The largest fraction of each detection's image box that one DontCare region covers."""
        self._gt_count = self._detection_count = 0

    def add_frame(self, gt_objects: KittiLines, detections: KittiLines) -> None:
        """Add one frame's `gt_objects` and `detections`."""
        intersections = _compute_image_intersections(gt_objects.values, detections.values)
        areas = detections.compute_image_areas()
        gt_boxes = gt_objects.to_z_up_boxes()
        predicted_boxes = detections.to_z_up_boxes()
        image_iou = compute_ratio(intersections, gt_objects.compute_image_areas()[:, None] + areas - intersections, 0.0)
        for view, iou in zip(
            VIEWS,
            (
                image_iou,
                compute_iou_matrix(gt_boxes, predicted_boxes, False),
                compute_iou_matrix(gt_boxes, predicted_boxes, True),
            ),
            strict=True,
        ):
            gt_indices, detection_indices = np.nonzero(iou > min(MIN_IOU.values()))
            pairs = np.empty(len(gt_indices), PAIR_DTYPE)
            pairs["gt"] = gt_indices + self._gt_count
            pairs["pred"] = detection_indices + self._detection_count
            pairs["iou"] = iou[gt_indices, detection_indices]
            self._pairs[view].append(pairs)
        self._dontcare_overlaps.append(
            compute_ratio(intersections[gt_objects.types == "dontcare"].max(axis=0, initial=0), areas, 0.0)
        )
        self._gt_objects.append(KittiLines(gt_objects.types, gt_objects.values[:, :SCORE]))
        self._detections.append(detections)
        self._gt_count += len(gt_boxes)
        self._detection_count += len(predicted_boxes)

    def compute_precisions(self) -> dict[tuple[str, str, str], np.ndarray]:
        """Return the 41-point precision curve of each class, view and difficulty that has ground-truth objects."""
        if not self._gt_objects:
            return {}
        gt_objects = KittiLines.from_parts(self._gt_objects)
        detections = KittiLines.from_parts(self._detections)
        all_pairs = {view: np.concatenate(parts) for view, parts in self._pairs.items()}
        dontcare_overlaps = np.concatenate(self._dontcare_overlaps)
        has_alpha = not (detections.values[:, ALPHA] == NO_ALPHA).any()
        curves = {}
        for name, (difficulty, (min_height, max_occlusion, max_truncation)) in product(
            self.classes, DIFFICULTIES.items()
        ):
            gt_valid = (gt_objects.types == name) & (
                gt_objects.values[:, BOTTOM] - gt_objects.values[:, TOP] > min_height
            )
            gt_valid &= (gt_objects.values[:, OCCLUSION] <= max_occlusion) & (
                gt_objects.values[:, TRUNCATION] <= max_truncation
            )
            if not gt_valid.any():
                continue
            is_class_or_neighbor = (gt_objects.types == name) | (gt_objects.types == NEIGHBOR_CLASSES.get(name, name))
            # In the devkit, an object that matches a small detection of any class is ignored.
            is_small = np.abs(detections.values[:, BOTTOM] - detections.values[:, TOP]) < min_height
            is_class = detections.types == name
            for view, pairs in all_pairs.items():
                pairs = pairs[
                    (pairs["iou"] > MIN_IOU[name])
                    & is_class_or_neighbor[pairs["gt"]]
                    & (is_class | is_small)[pairs["pred"]]
                ]
                can_be_false_positive = is_class & ~is_small & ((view != "2d") | (dontcare_overlaps <= MIN_IOU[name]))
                curves[name, view, difficulty], similarity = _compute_precision_curves(
                    pairs, gt_valid, is_small, can_be_false_positive, gt_objects, detections
                )
                if view == "2d" and has_alpha:
                    curves[name, "aos", difficulty] = similarity
        return curves

    def compute(self) -> dict[str, float]:
        precisions = self.compute_precisions()
        moderate = [curve[1:].mean() for key, curve in precisions.items() if key[1:] == ("3d", "moderate")]
        metrics = {"kitti/mAP": compute_nanmean(moderate)}
        for key, curve in precisions.items():
            metrics["/".join(("kitti", *key))] = curve[1:].mean()
            metrics["/".join(("kitti", *key, "AP11"))] = curve[::4].mean()
        return metrics

    def compute_curves(self) -> list[Curve]:
        return [
            Curve("kitti", f"{name} 3D", difficulty, np.linspace(0, 1, RECALL_POINT_COUNT), curve, curve[1:].mean())
            for (name, view, difficulty), curve in self.compute_precisions().items()
            if view == "3d"
        ]
