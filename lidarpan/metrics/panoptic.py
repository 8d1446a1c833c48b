"""Panoptic quality, as the nuScenes and SemanticKITTI evaluators compute it."""

import numpy as np

from lidarpan.metrics.scorer import Metric, build_named_metrics, compute_nanmean, compute_ratio
from lidarpan.metrics.semantic import ConfusionMatrix, select_scored_points
from lidarpan.structures import Prediction, Sample, Taxonomy


class PanopticQuality(Metric):
    """Segments of one class match at an IoU above 0.5. Unmatched segments under `min_points` are ignored."""

    def __init__(self, taxonomy: Taxonomy, min_points: int) -> None:
        self.names = taxonomy.classes
        self.thing_class_count = len(taxonomy.things)
        self.min_points = min_points
        self.confusion = ConfusionMatrix(self.names)
        self.true_positives, self.false_negatives, self.false_positives, self.iou_sum = np.zeros((4, len(self.names)))

    def update(self, index: int, sample: Sample, prediction: Prediction) -> None:
        if prediction.semantic is not None and prediction.instance is not None:
            self.add_frame(
                index, sample, prediction.semantic, prediction.instance * (prediction.semantic < self.thing_class_count)
            )

    def add_frame(self, index: int, sample: Sample, classes: np.ndarray, ids: np.ndarray) -> None:
        """Add frame `index`, with ground truth in `sample` and (N,) predicted `classes` and `ids`.

        Each distinct pair of class and id is one segment, for both things and stuff.
        """
        gt_ids = sample.instance if sample.segment is None else sample.segment
        if sample.semantic is None or gt_ids is None:
            return
        point_indices = select_scored_points(sample, classes, len(self.names))
        if len(point_indices):
            gt_classes = sample.semantic[point_indices]
            predicted_classes = classes[point_indices]
            gt_ids = (
                gt_ids[point_indices] * (gt_classes < self.thing_class_count)
                if sample.segment is None
                else gt_ids[point_indices]
            )
            self.confusion.add_labels(gt_classes, predicted_classes)
            self._match_segments(
                self._encode_segment_keys(gt_classes, gt_ids),
                self._encode_segment_keys(predicted_classes, ids[point_indices]),
            )

    def _encode_segment_keys(self, classes: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return each point's segment key, whose remainder modulo (class count + 1) is the class plus one."""
        return ids.astype(np.int64) * (len(self.names) + 1) + classes + 1

    def _group_segments(self, keys: np.ndarray, run_lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the segment index of each run of points, and the class and size of each segment."""
        unique_keys, segment_indices = np.unique(keys, return_inverse=True)
        return segment_indices, unique_keys % (len(self.names) + 1) - 1, np.bincount(segment_indices, run_lengths)

    def _match_segments(self, gt_keys: np.ndarray, predicted_keys: np.ndarray) -> None:
        # Consecutive points mostly share both segments, so run-length encoding leaves far fewer keys to sort.
        changes = (gt_keys[1:] != gt_keys[:-1]) | (predicted_keys[1:] != predicted_keys[:-1])
        run_starts = np.flatnonzero(np.concatenate([[True], changes]))
        run_lengths = np.diff(run_starts, append=len(gt_keys))
        gt_indices, gt_classes, gt_sizes = self._group_segments(gt_keys[run_starts], run_lengths)
        predicted_indices, predicted_classes, predicted_sizes = self._group_segments(
            predicted_keys[run_starts], run_lengths
        )

        pairs, pair_of_run = np.unique(gt_indices * len(predicted_classes) + predicted_indices, return_inverse=True)
        intersection = np.bincount(pair_of_run, run_lengths)
        gt_indices, predicted_indices = np.divmod(pairs, len(predicted_classes))
        iou = intersection / (gt_sizes[gt_indices] + predicted_sizes[predicted_indices] - intersection)
        matched = (iou > 0.5) & (gt_classes[gt_indices] == predicted_classes[predicted_indices])
        gt_indices = gt_indices[matched]
        predicted_indices = predicted_indices[matched]

        is_false_negative = gt_sizes >= self.min_points
        is_false_positive = (predicted_sizes >= self.min_points) & (predicted_classes >= 0)
        is_false_negative[gt_indices] = is_false_positive[predicted_indices] = False
        np.add.at(self.true_positives, gt_classes[gt_indices], 1)
        np.add.at(self.iou_sum, gt_classes[gt_indices], iou[matched])
        np.add.at(self.false_negatives, gt_classes[is_false_negative], 1)
        np.add.at(self.false_positives, predicted_classes[is_false_positive], 1)

    def compute_metrics(self, prefix: str, count_absent: bool) -> dict[str, float]:
        """Return PQ, SQ and RQ under `prefix`.

        A class without ground truth scores 0 if `count_absent`, and otherwise NaN.
        """
        if not self.confusion.counts.any():
            return {}
        class_mask = np.where(count_absent | (self.true_positives + self.false_negatives > 0), 1.0, np.nan)
        sq = class_mask * compute_ratio(self.iou_sum, self.true_positives, 0.0)
        rq = class_mask * compute_ratio(
            self.true_positives, self.true_positives + (self.false_negatives + self.false_positives) / 2, 0.0
        )
        pq = sq * rq
        stuff_iou = (class_mask * self.confusion.compute_iou(absent_score=0.0))[self.thing_class_count :]
        metrics = {
            f"{prefix}/PQ": compute_nanmean(pq),
            f"{prefix}/SQ": compute_nanmean(sq),
            f"{prefix}/RQ": compute_nanmean(rq),
            f"{prefix}/PQ_dagger": compute_nanmean(np.concatenate([pq[: self.thing_class_count], stuff_iou])),
            f"{prefix}/PQ_things": compute_nanmean(pq[: self.thing_class_count]),
            f"{prefix}/PQ_stuff": compute_nanmean(pq[self.thing_class_count :]),
        }
        for name, values in {"PQ": pq, "SQ": sq, "RQ": rq}.items():
            metrics |= build_named_metrics(f"{prefix}/*/{name}", self.names, values)
        return metrics

    def compute(self) -> dict[str, float]:
        return self.compute_metrics("panoptic", count_absent=False)
