"""Runs the tracker over a dataset's sequences and computes CLEAR MOT metrics."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from lidarpan.datasets.base import Dataset, FrameMetadata
from lidarpan.errors import InputError
from lidarpan.inference.tracking import Tracker
from lidarpan.metrics import Metric
from lidarpan.metrics.matching import get_box_scores
from lidarpan.metrics.tracking import ClearMot
from lidarpan.structures import Boxes, Prediction, Sample, Scan
from lidarpan.structures.boxes import BOTTOM_TRIM
from lidarpan_ops.cpu.boxes import find_containing_boxes


def _drop_empty_coasting_boxes(boxes: Boxes, sample: Sample) -> Boxes:
    """Return `boxes` without the coasting ones that hold no point of `sample`. Datasets omit objects without points."""
    if boxes.coasting is None or not boxes.coasting.any():
        return boxes
    indices = np.flatnonzero(boxes.coasting)
    geometry = boxes.geometry[indices] + np.array(BOTTOM_TRIM)
    containing_box = find_containing_boxes(sample.points[sample.points[:, 4] == 0], geometry.astype(np.float32), 0.0)
    keep_mask = ~boxes.coasting
    keep_mask[indices[containing_box[containing_box >= 0]]] = True
    return boxes[keep_mask]


class TrackingMetric(Metric):
    """MOTA on `dataset` of the boxes that score at least `min_score`. Boxes without track ids are tracked first."""

    def __init__(self, dataset: Dataset, min_score: float) -> None:
        @lru_cache(maxsize=1)
        def load_frame_metadata(index: int) -> FrameMetadata:
            if "boxes" not in dataset.info.labels or (metadata := dataset.get_frame_metadata(index)) is None:
                raise InputError(
                    f"`track` needs sequences of boxes with track ids, which data of type {dataset.info.layout} lacks. "
                    "Give one KITTI tracking, nuScenes, Waymo, Argoverse 2, Lyft or simulated dataset with labels."
                )
            return metadata

        self._get_frame_metadata = load_frame_metadata
        self._min_score = min_score
        self._scene = load_frame_metadata(0).scene
        self._tracker = Tracker()
        self._kept_ids = np.zeros(0, np.int64)
        self._clear_mot = ClearMot(dataset.info.taxonomy.box_classes, lambda index: load_frame_metadata(index).scene)

    def update(self, index: int, sample: Sample, prediction: Prediction) -> None:
        if prediction.boxes is None:
            raise InputError("`track` scores boxes, and these predictions have none. Use a model that detects them.")
        metadata = self._get_frame_metadata(index)
        if metadata.scene != self._scene:
            self._scene = metadata.scene
            self._tracker.reset()
        # Untracked boxes are in descending score, so the remaining ones keep their instance ids.
        keep_mask = get_box_scores(prediction.boxes) >= self._min_score
        if prediction.boxes.coasting is not None:  # a coasting box counts if its track did when it was last detected
            was_kept = np.isin(prediction.boxes.track if prediction.boxes.track is not None else -1, self._kept_ids)
            keep_mask = np.where(prediction.boxes.coasting, was_kept, keep_mask)
        prediction = replace(prediction, boxes=prediction.boxes[keep_mask])
        if prediction.boxes is not None and prediction.boxes.track is None:
            prediction = self._tracker(
                prediction,
                Scan(sample.points, feature_names=sample.feature_names),
                metadata.time,
                metadata.world_from_sensor,
            )
        if prediction.boxes is not None and prediction.boxes.track is not None:
            self._kept_ids = prediction.boxes.track
            prediction = replace(prediction, boxes=_drop_empty_coasting_boxes(prediction.boxes, sample))
        self._clear_mot.update(index, sample, prediction)

    def compute(self) -> dict[str, float]:
        return self._clear_mot.compute()
