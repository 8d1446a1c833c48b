"""Argoverse 2's 3D detection benchmark and its Feather submission file."""

from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as arrow

from lidarpan.datasets.argoverse2.log import NATIVE_CLASSES, Log
from lidarpan.datasets.argoverse2.maps import RegionOfInterest
from lidarpan.datasets.argoverse2.reader import Argoverse2Reader
from lidarpan.datasets.argoverse2.tables import BOX_TYPES, SIZE_COLUMNS, TRANSLATION_COLUMNS, FeatherTable
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.official.benchmark import (
    Benchmark,
    OfficialBoxMetric,
    ProgressWrapper,
    build_box_label_map,
    build_label_map,
)
from lidarpan.datasets.official.submission import BoxSubmission, Submission
from lidarpan.errors import FileError
from lidarpan.metrics.argoverse2 import CLASSES, Argoverse2AP, select_scored_predictions
from lidarpan.metrics.matching import get_box_scores
from lidarpan.structures import Boxes, Sample
from lidarpan.utils.logging import log_once

_FILE_NAME = "detection.feather"
_SUBMISSION_TYPES = {"log_id": "string", **BOX_TYPES, "score": "float64"}
_SCHEMA = arrow.schema(_SUBMISSION_TYPES.items())
_GT_LABEL_MAP = build_label_map(NATIVE_CLASSES, CLASSES)


def _to_official_boxes(boxes: Boxes, label_map: np.ndarray) -> Boxes:
    """Return `boxes` in float64 with positive sizes, and their labels mapped to `CLASSES` by `label_map`."""
    geometry = boxes.geometry.astype(np.float64)
    geometry[:, 3:6] = np.maximum(geometry[:, 3:6], 1e-3)
    return Boxes(geometry, label_map[boxes.label], get_box_scores(boxes))


@lru_cache(maxsize=1)
def _get_region_of_interest(log: Log) -> RegionOfInterest:
    return log.load_vector_map().build_region_of_interest()


def _compute_roi_mask(region: RegionOfInterest, city_from_ego: np.ndarray, boxes: Boxes) -> np.ndarray:
    """Return an (M,) mask of the ego-frame `boxes` that have one of their eight corners in `region`."""
    corners = np.empty((len(boxes), 2, 4, 3))
    corners[..., :2] = boxes.compute_bev_corners()[:, None]
    corners[..., 2] = (boxes.center[:, 2:] + boxes.size[:, 2:] * [-0.5, 0.5])[..., None]
    city_xy = corners.reshape(-1, 3) @ city_from_ego[:2, :3].T + city_from_ego[:2, 3]
    return region.contains_points(city_xy).reshape(-1, 8).any(axis=1)


class _Argoverse2DetectionMetric(OfficialBoxMetric[Argoverse2Reader, Argoverse2AP]):
    def _add_boxes(self, index: int, sample: Sample, boxes: Boxes, label_map: np.ndarray) -> None:
        self.add_frame(index, _to_official_boxes(boxes, label_map))

    def add_frame(self, index: int, predictions: Boxes) -> None:
        log = self._reader.get_log(index)
        annotations = log.get_annotations(self._reader.get_frame_key(index)[1])
        gt_boxes = _to_official_boxes(annotations.boxes[annotations.point_counts > 0], _GT_LABEL_MAP)
        compute_roi_mask = None
        if log.map_path is None:
            log_once("The logs have no maps, so the argoverse2/ metrics omit the official region-of-interest filter.")
        else:
            compute_roi_mask = partial(_compute_roi_mask, _get_region_of_interest(log), self._reader.get_pose(index))
        self.ap.add_frame(gt_boxes, predictions, compute_roi_mask)


class _Argoverse2Submission(BoxSubmission[Argoverse2Reader]):
    def __init__(self, reader: Argoverse2Reader, directory: Path, label_map: np.ndarray) -> None:
        super().__init__(reader, directory, label_map)
        self._writer: Any = None
        self._writer_stack = self._exit_stack.enter_context(ExitStack())

    def _write_boxes(self, index: int, boxes: Boxes) -> None:
        if self._writer is None:
            options = arrow.ipc.IpcWriteOptions(compression="zstd")
            writer = arrow.ipc.new_file(str(self._prepare_path(_FILE_NAME)), _SCHEMA, options=options)
            self._writer = self._writer_stack.enter_context(writer)
        boxes = select_scored_predictions(_to_official_boxes(boxes, self._label_map))
        log_id, timestamp = self.reader.get_frame_key(index)
        columns = {
            "log_id": [log_id] * len(boxes),
            "timestamp_ns": [timestamp] * len(boxes),
            "category": [CLASSES[label].upper() for label in boxes.label],
            **dict(zip(TRANSLATION_COLUMNS + SIZE_COLUMNS, boxes.geometry[:, :6].T, strict=True)),
            "qw": np.cos(boxes.yaw / 2),
            "qx": np.zeros(len(boxes)),
            "qy": np.zeros(len(boxes)),
            "qz": np.sin(boxes.yaw / 2),
            "score": boxes.score,
        }
        self._writer.write_table(arrow.table(columns, _SCHEMA))

    def _finalize_files(self) -> None:
        self._writer_stack.close()


def _read_submission(path: Path) -> tuple[Boxes, dict[tuple[str, int], np.ndarray]]:
    """Return the boxes of the submission file `path`, and their indices by log id and timestamp."""
    table = FeatherTable(path, _SUBMISSION_TYPES)
    categories, category_indices = table.encode_strings("category")
    if unknown_categories := [name for name in categories if name.lower() not in NATIVE_CLASSES]:
        raise FileError(
            f"unknown category '{unknown_categories[0]}'; expected one of: {', '.join(CLASSES).upper()}.", path=path
        )
    labels = build_label_map(categories, CLASSES)[category_indices]
    boxes = Boxes(table.compute_box_geometry(), labels, table.get_finite_columns(["score"])[:, 0])
    log_ids, log_indices = table.encode_strings("log_id")
    timestamps = table.get_column("timestamp_ns")
    order = np.lexsort((timestamps, log_indices))
    starts = np.flatnonzero((np.diff(log_indices[order]) != 0) | (np.diff(timestamps[order]) != 0)) + 1
    groups = [indices for indices in np.split(order, starts) if len(indices)]
    return boxes, {(log_ids[log_indices[indices[0]]], int(timestamps[indices[0]])): indices for indices in groups}


class Argoverse2Benchmark(Benchmark):
    format_hint = ", or Argoverse 2's detections in a .feather file"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        assert isinstance(dataset.reader, Argoverse2Reader)
        self.reader = dataset.reader
        self._label_map = build_box_label_map(self.taxonomy.box_classes, CLASSES)
        self._detection = _Argoverse2DetectionMetric(Argoverse2AP(), self.reader, self._label_map)
        self.official_metrics = [self._detection]

    def create_submission(self, directory: Path) -> Submission:
        if self._label_map is None:
            raise self.build_class_mismatch_error(CLASSES)
        return _Argoverse2Submission(self.reader, directory, self._label_map)

    def score_submission(self, path: Path, progress: ProgressWrapper) -> bool:
        path = path / _FILE_NAME if path.is_dir() else path
        if not path.is_file():
            return False
        if "boxes" not in self.reader.info.labels:
            return True
        boxes, indices_by_key = _read_submission(path)
        keys = [self.reader.get_frame_key(index) for index in range(len(self.reader))]
        # The format cannot tell a sweep without detections from a missing one, but every log has objects.
        predicted_logs = {key[0] for key in keys if key in indices_by_key}
        if indices_by_key and (missing_logs := {key[0] for key in keys} - predicted_logs):
            raise FileError(f"log {min(missing_logs)} is missing. Predict every sweep of the split.", path=path)
        if empty_frame_count := sum(key not in indices_by_key for key in keys):
            log_once(
                f"{path}: {empty_frame_count:,} of the split's {len(keys):,} sweeps have no detections, "
                "so all their ground-truth boxes are false negatives."
            )
        for index in progress(range(len(keys))):
            self._detection.add_frame(index, boxes[indices_by_key.get(keys[index], np.zeros(0, np.intp))])
        return True
