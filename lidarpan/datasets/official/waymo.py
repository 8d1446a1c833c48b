"""The Waymo Open Dataset's 3D detection and 3D semantic segmentation benchmarks."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lidarpan.augment.objects import compute_nonempty_box_mask
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.official.benchmark import (
    Benchmark,
    DelegatingMetric,
    OfficialBoxMetric,
    ProgressWrapper,
    build_box_label_map,
    build_label_map,
    build_point_label_map,
)
from lidarpan.datasets.official.submission import Submission, select_keyframe_labels
from lidarpan.datasets.official.waymo_files import (
    FrameKey,
    parse_boxes,
    parse_class_ids,
    read_entries,
    serialize_label_images,
    serialize_objects,
)
from lidarpan.datasets.text_parsing import read_lines
from lidarpan.datasets.waymo.metadata import POINT_CLASSES
from lidarpan.datasets.waymo.reader import WaymoReader
from lidarpan.errors import FileError
from lidarpan.metrics.waymo import TYPES, WaymoAP, WaymoFrame
from lidarpan.structures import Boxes, Prediction, Sample
from lidarpan.utils.logging import log_once

_FALLBACK_ID = POINT_CLASSES.index("road")
_TEST_FRAMES_FILE = "3d_semseg_test_set_frames.txt"


def _get_frame_key(reader: WaymoReader, index: int) -> FrameKey:
    frame = reader.frame(index)
    return frame.context, frame.timestamp


def _to_official_boxes(
    boxes: Boxes, label_map: np.ndarray, reader: WaymoReader, index: int, sample: Sample
) -> tuple[Boxes, np.ndarray]:
    """Return the `boxes` of benchmark types, and whether each contains a point of a no-label zone."""
    boxes = replace(boxes, label=label_map[boxes.label])[label_map[boxes.label] >= 0]
    overlaps_no_label_zone = np.zeros(len(boxes), bool)
    if sample.annotated_region is not None:
        keyframe = reader.keyframe(index)
        overlaps_no_label_zone = compute_nonempty_box_mask(boxes.geometry, keyframe.points[keyframe.in_no_label_zone])
    return boxes, overlaps_no_label_zone


class _WaymoDetectionMetric(OfficialBoxMetric[WaymoReader, WaymoAP]):
    def _add_boxes(self, index: int, sample: Sample, boxes: Boxes, label_map: np.ndarray) -> None:
        self.add_frame(index, *_to_official_boxes(boxes, label_map, self._reader, index, sample))

    def add_frame(self, index: int, predicted_boxes: Boxes, overlaps_no_label_zone: np.ndarray) -> None:
        annotations = self._reader.annotations(index)
        keep_mask = (annotations.points > 0) & (annotations.type > 0)
        self.ap.add_frame(
            WaymoFrame(
                Boxes(annotations.geometry, annotations.type - 1)[keep_mask],
                annotations.hard[keep_mask],
                predicted_boxes,
                overlaps_no_label_zone,
            )
        )


def _compute_segmentation_frame_mask(reader: WaymoReader) -> np.ndarray:
    """Return a (frames,) mask of the frames that the segmentation benchmark scores; all true if that is unknown."""
    frames = [reader.frame(index) for index in range(len(reader))]
    if any(frame.segmented for frame in frames):
        return np.array([frame.segmented for frame in frames])
    list_paths = (directory / _TEST_FRAMES_FILE for directory in reader.get_frame_files(0)[0].parents[:3])
    if path := next(filter(Path.is_file, list_paths), None):
        listed_keys = {tuple(line.replace(",", " ").split()) for _, line in read_lines(path)}
        selected = np.array([(frame.context, str(frame.timestamp)) in listed_keys for frame in frames])
        if selected.any():
            return selected
    log_once(f"No {_TEST_FRAMES_FILE} in the dataset directory lists these frames, so segmentation.bin holds them all.")
    return np.ones(len(frames), bool)


class _WaymoSubmission(Submission):
    def __init__(
        self, reader: WaymoReader, directory: Path, box_label_map: np.ndarray | None, point_label_map: np.ndarray | None
    ) -> None:
        super().__init__(reader, directory)
        self.reader = reader
        self._box_label_map = box_label_map
        self._point_label_map = point_label_map
        self._segmentation_mask: np.ndarray | None = None

    def _append_bytes(self, name: str, content: bytes) -> None:
        with self._prepare_path(name).open("ab") as file:
            file.write(content)

    def _write_frame(self, index: int, sample: Sample, prediction: Prediction) -> None:
        key = _get_frame_key(self.reader, index)
        wrote_boxes = False
        if prediction.boxes is not None and self._box_label_map is not None:
            boxes_and_flags = _to_official_boxes(prediction.boxes, self._box_label_map, self.reader, index, sample)
            self._append_bytes("detection.bin", serialize_objects(key, *boxes_and_flags))
            wrote_boxes = True
        if prediction.semantic is not None and self._point_label_map is not None:
            self._segmentation_mask = (
                _compute_segmentation_frame_mask(self.reader)
                if self._segmentation_mask is None
                else self._segmentation_mask
            )
            if self._segmentation_mask[index]:
                keyframe = self.reader.keyframe(index)
                classes = self._point_label_map[
                    select_keyframe_labels(prediction.semantic, len(keyframe.points), sample)
                ]
                ids = np.where(classes < 0, _FALLBACK_ID, classes + 1)
                self._append_bytes("segmentation.bin", serialize_label_images(key, keyframe, ids))
        elif not wrote_boxes:
            raise self._build_missing_output_error("boxes or point classes with the benchmark's names")


class WaymoBenchmark(Benchmark):
    fallback_class = POINT_CLASSES[_FALLBACK_ID]
    format_hint = ", or Waymo's Objects or SegmentationFrameList in a .bin file"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        assert isinstance(dataset.reader, WaymoReader)
        self.reader = dataset.reader
        self._box_label_map = build_box_label_map(self.taxonomy.box_classes, TYPES)
        self._detection = _WaymoDetectionMetric(WaymoAP(), self.reader, self._box_label_map)
        self.official_metrics = [self._detection]
        if self.has_native_classes:
            self.official_metrics.append(
                DelegatingMetric(lambda: self.semantic.compute_metrics("waymo", absent_score=1.0))
            )

    def create_submission(self, directory: Path) -> Submission:
        point_label_map = build_point_label_map(self.taxonomy.classes, POINT_CLASSES[1:])
        if self._box_label_map is None and point_label_map is None:
            raise self.build_class_mismatch_error(POINT_CLASSES[1:])
        return _WaymoSubmission(self.reader, directory, self._box_label_map, point_label_map)

    def score_submission(self, path: Path, progress: ProgressWrapper) -> bool:
        files = [file for file in (path, path / "detection.bin", path / "segmentation.bin") if file.is_file()]
        for file in files:
            # A model that finds no box at all submits an empty message.
            no_boxes = file != path and file.name == "detection.bin" and not file.stat().st_size
            task, entries = ("detection", {}) if no_boxes else read_entries(file)
            (self._score_boxes if task == "detection" else self._score_points)(entries, file, progress)
        return bool(files)

    def _score_boxes(self, entries: dict[FrameKey, list[Any]], path: Path, progress: ProgressWrapper) -> None:
        keys = [_get_frame_key(self.reader, index) for index in range(len(self.reader))]
        # The format cannot tell a frame without objects from a missing one, but every segment has objects.
        if entries and (missing := {key[0] for key in keys} - {key[0] for key in keys if key in entries}):
            raise FileError(f"segment {min(missing)} is missing. Predict every frame of the split.", path=path)
        if empty_frame_count := sum(key not in entries for key in keys):
            log_once(
                f"{path}: "
                f"{empty_frame_count:,} of the split's {len(keys):,} frames have no objects, "
                "so all their ground-truth boxes are false negatives."
            )
        for index in progress(range(len(keys))):
            self._detection.add_frame(index, *parse_boxes(entries.get(keys[index], []), path))

    def _score_points(self, entries: dict[FrameKey, list[Any]], path: Path, progress: ProgressWrapper) -> None:
        if not self.has_native_classes:
            raise self.build_class_mismatch_error(POINT_CLASSES[1:])
        indices = [index for index in range(len(self.reader)) if self.reader.frame(index).segmented]
        if missing := [index for index in indices if _get_frame_key(self.reader, index) not in entries]:
            raise FileError(
                f"frame {self.reader.get_sample_name(missing[0])} is missing. Predict every labeled frame.", path=path
            )
        label_map = build_label_map(POINT_CLASSES, self.taxonomy.classes)
        for index in progress(indices):
            ids = parse_class_ids(entries[_get_frame_key(self.reader, index)][-1], self.reader.keyframe(index), path)
            self.semantic.update(index, self.dataset[index], Prediction(self.taxonomy, semantic=label_map[ids]))
