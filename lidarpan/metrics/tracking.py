"""The CLEAR MOT metrics for multi-object tracking."""

from collections.abc import Callable, Hashable

import numpy as np

from lidarpan.geometry.assignment import find_near_pairs, solve_linear_assignment
from lidarpan.metrics.detection import LARGE_BOX_SIZE, MAX_DISTANCE_LARGE, MAX_DISTANCE_SMALL
from lidarpan.metrics.scorer import Metric, build_named_metrics, compute_ratio
from lidarpan.structures import Prediction, Sample

COUNT_NAMES = ("objects", "misses", "false_boxes", "id_switches")


class ClearMot(Metric):
    """Boxes match as for `AP_center`. Frames must be added in order; `get_scene` maps a frame index to its scene."""

    def __init__(self, names: tuple[str, ...], get_scene: Callable[[int], Hashable]) -> None:
        self.names = names
        self._get_scene = get_scene
        self.counts = {name: np.zeros(len(names)) for name in COUNT_NAMES}
        self._scene: Hashable = None
        self._last_matched_track: dict[int, int] = {}
        """The track that each ground-truth object of the scene was last matched to."""

    def update(self, index: int, sample: Sample, prediction: Prediction) -> None:
        gt_boxes = sample.boxes
        predicted_boxes = prediction.boxes
        if gt_boxes is None or predicted_boxes is None or gt_boxes.track is None or predicted_boxes.track is None:
            return
        if (scene := self._get_scene(index)) != self._scene:
            self._scene = scene
            self._last_matched_track = {}
        max_distance = np.where(
            gt_boxes.size[:, :2].max(axis=1) >= LARGE_BOX_SIZE, MAX_DISTANCE_LARGE, MAX_DISTANCE_SMALL
        )
        gt_indices, predicted_indices = find_near_pairs(
            gt_boxes.center, predicted_boxes.center, max_distance, np.zeros(len(predicted_boxes))
        )
        gt_valid = gt_boxes.label >= 0
        is_false_positive = predicted_boxes.label >= 0
        is_false_positive[predicted_indices[~gt_valid[gt_indices]]] = False
        allowed = gt_valid[gt_indices] & (gt_boxes.label[gt_indices] == predicted_boxes.label[predicted_indices])
        gt_indices = gt_indices[allowed]
        predicted_indices = predicted_indices[allowed]

        was_matched = np.array([track_id in self._last_matched_track for track_id in gt_boxes.track.tolist()], bool)
        previous_track = np.array(
            [self._last_matched_track.get(track_id, 0) for track_id in gt_boxes.track.tolist()], np.int64
        )
        distance = np.hypot(
            *(gt_boxes.center[gt_indices, :2] - predicted_boxes.center[predicted_indices, :2]).astype(np.float64).T
        )
        gt_indices, predicted_indices = _match_tracks(
            gt_indices,
            predicted_indices,
            distance,
            was_matched[gt_indices] & (previous_track[gt_indices] == predicted_boxes.track[predicted_indices]),
        )
        self._last_matched_track |= zip(
            gt_boxes.track[gt_indices].tolist(), predicted_boxes.track[predicted_indices].tolist(), strict=True
        )

        is_false_negative = gt_valid.copy()
        is_false_negative[gt_indices] = is_false_positive[predicted_indices] = False
        if sample.annotated_region is not None:
            is_false_positive &= sample.annotated_region.sample_values(predicted_boxes.center[:, :2])[0] == 1
        switched_indices = gt_indices[
            was_matched[gt_indices] & (previous_track[gt_indices] != predicted_boxes.track[predicted_indices])
        ]
        labels = (
            gt_boxes.label[gt_valid],
            gt_boxes.label[is_false_negative],
            predicted_boxes.label[is_false_positive],
            gt_boxes.label[switched_indices],
        )
        for name, label in zip(COUNT_NAMES, labels, strict=True):
            self.counts[name] += np.bincount(label, minlength=len(self.names))

    def compute(self) -> dict[str, float]:
        gt_counts, *errors = self.counts.values()
        if not gt_counts.any():
            return {}
        metrics: dict[str, float] = {
            "tracking/MOTA": 1 - np.sum(errors) / gt_counts.sum(),
            "tracking/id_switches": errors[-1].sum(),
        }
        metrics |= build_named_metrics(
            "tracking/*/MOTA", self.names, 1 - compute_ratio(np.sum(errors, axis=0), gt_counts)
        )
        for name, counts in self.counts.items():
            metrics |= build_named_metrics(f"tracking/*/{name}", self.names, counts)
        return metrics


def _match_tracks(
    rows: np.ndarray, columns: np.ndarray, distance: np.ndarray, is_continued: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Match the pairs by priority: continued tracks, then the most matches, then the smallest total `distance`."""
    match_count_bound = rows.max(initial=0) + 2
    weight = MAX_DISTANCE_LARGE * match_count_bound - distance
    continued_indices = np.flatnonzero(is_continued)
    # Of two objects that had one track, the first keeps it, as in py-motmetrics.
    weight[continued_indices[np.unique(columns[continued_indices], return_index=True)[1]]] += (
        MAX_DISTANCE_LARGE * match_count_bound**2
    )
    return solve_linear_assignment(rows, columns, weight)
