"""KITTI's object benchmark, which scores text files of boxes in the camera frame."""

from collections.abc import Collection
from itertools import product
from pathlib import Path

import numpy as np

from lidarpan.datasets.base import Dataset, Split
from lidarpan.datasets.kitti.labels import KittiLabels, read_labels
from lidarpan.datasets.kitti.objects import KittiObjectReader, find_kitti_root, select_split_frames
from lidarpan.datasets.official.benchmark import (
    Benchmark,
    DelegatingMetric,
    OfficialBoxMetric,
    ProgressWrapper,
    build_box_label_map,
    find_directory_with_files,
    require_files,
)
from lidarpan.datasets.official.submission import BoxSubmission, Submission
from lidarpan.datasets.opening import DataSettings
from lidarpan.datasets.splits import read_split_lists
from lidarpan.errors import FileError
from lidarpan.metrics import Scorer
from lidarpan.metrics.kitti import MIN_IOU, KittiAP, KittiLines
from lidarpan.metrics.matching import get_box_scores
from lidarpan.structures import Boxes, Sample
from lidarpan.structures.taxonomy import normalize_class_name

CLASSES = tuple(MIN_IOU)
_TYPES = (*CLASSES, "van", "truck", "tram", "misc", "person_sitting", "dontcare")
_CORNERS = np.array(list(product((-0.5, 0.5), (-1.0, 0.0), (-0.5, 0.5)))).T
"""(3, 8) corner offsets from a box's bottom center, in units of its length, height and width."""
_MIN_DEPTH = 0.1
"""Corners behind the camera are projected from this depth, which sends them past the nearer edge of the image."""


def _to_kitti_lines(labels: KittiLabels) -> KittiLines:
    columns = [labels.truncation, labels.occlusion, labels.alpha, labels.image_box, labels.dimensions, labels.location]
    values = np.column_stack([*columns, labels.rotation_y, np.where(np.isnan(labels.score), 1.0, labels.score)])
    return KittiLines(np.array([normalize_class_name(name) for name in labels.types.tolist()], str), values)


def _build_result_lines(boxes: Boxes, label_map: np.ndarray, reader: KittiObjectReader, index: int) -> KittiLines:
    """Convert the LiDAR `boxes` of benchmark classes that are visible in frame `index` to result lines."""
    calibration = reader.get_calibration(index)
    (image_width, image_height) = calibration.image_size
    x, y, z, length, width, height, yaw = boxes.geometry.astype(np.float64).T
    location = calibration.camera_from_lidar[:3] @ np.array([x, y, z - height / 2, np.ones(len(boxes))])
    rotation = calibration.convert_yaw_to_rotation_y(yaw)
    alpha = (rotation - np.arctan2(location[0], location[2]) + np.pi) % (2 * np.pi) - np.pi

    length_offsets, height_offsets, width_offsets = _CORNERS[:, :, None] * np.array([length, height, width])[:, None]
    cos = np.cos(rotation)
    sin = np.sin(rotation)
    corners = (
        np.array(
            [length_offsets * cos + width_offsets * sin, height_offsets, width_offsets * cos - length_offsets * sin]
        )
        + location[:, None]
    )
    corners[2] = np.maximum(corners[2], _MIN_DEPTH)
    projection = calibration.image_from_camera
    pixels = np.tensordot(projection[:, :3], corners, 1) + projection[:, 3, None, None]
    pixels = np.clip(pixels[:2] / pixels[2], 0, np.reshape([image_width - 1, image_height - 1], (2, 1, 1)))
    min_pixel = pixels.min(axis=1)
    max_pixel = pixels.max(axis=1)

    placeholders = np.full((2, len(boxes)), -1.0)
    values = np.vstack(
        [placeholders, alpha, min_pixel, max_pixel, height, width, length, location, rotation, get_box_scores(boxes)]
    ).T
    keep_mask = (label_map[boxes.label] >= 0) & (location[2] > 0) & (max_pixel > min_pixel).all(axis=0)
    return KittiLines(np.array(CLASSES)[label_map[boxes.label[keep_mask]]], values[keep_mask])


class _KittiDetectionMetric(OfficialBoxMetric[KittiObjectReader, KittiAP]):
    def _add_boxes(self, index: int, sample: Sample, boxes: Boxes, label_map: np.ndarray) -> None:
        detections = _build_result_lines(boxes, label_map, self._reader, index)
        self.ap.add_frame(_to_kitti_lines(self._reader.get_labels(index)), detections)


class _KittiSubmission(BoxSubmission[KittiObjectReader]):
    def _write_boxes(self, index: int, boxes: Boxes) -> None:
        lines = _build_result_lines(boxes, self._label_map, self.reader, index)
        rows = zip(lines.types.tolist(), lines.values.tolist(), strict=True)
        text = "".join(f"{name.capitalize()} {' '.join(f'{value:.9g}' for value in row)}\n" for name, row in rows)
        self._prepare_path(f"data/{self.reader.get_sample_name(index)}.txt").write_text(text, encoding="utf-8")


class KittiBenchmark(Benchmark):
    format_hint = ", or with a KITTI .txt file for each frame"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        assert isinstance(dataset.reader, KittiObjectReader)
        self.reader = dataset.reader
        self._label_map = build_box_label_map(self.taxonomy.box_classes, CLASSES)
        if self._label_map is not None:
            ap = KittiAP([name for label, name in enumerate(CLASSES) if label in self._label_map])
            self.official_metrics = [_KittiDetectionMetric(ap, self.reader, self._label_map)]

    def create_submission(self, directory: Path) -> Submission:
        if self._label_map is None:
            raise self.build_class_mismatch_error(CLASSES)
        return _KittiSubmission(self.reader, directory, self._label_map)


def _read_kitti_lines(path: Path, valid_types: Collection[str]) -> KittiLines:
    lines = _to_kitti_lines(read_labels(path))
    if unknown_types := set(lines.types.tolist()).difference(valid_types):
        raise FileError(f"unknown class '{min(unknown_types)}'. Rename it to one of: {', '.join(_TYPES)}.", path=path)
    return lines


def score_text_results(settings: DataSettings, split: Split, path: Path, progress: ProgressWrapper) -> Scorer | None:
    """Score the KITTI result files at `path` for `split`, from `label_2` and the split list only.

    `progress` wraps the iteration. Returns None unless `settings` has one KITTI source and `path` holds such files.
    """
    if len(settings.sources) != 1 or not settings.sources[0].path or settings.sources[0].type not in (None, "kitti"):
        return None
    scenes = settings.model_dump(include={"train_scenes", "val_scenes"}, exclude_none=True)
    source = settings.sources[0].model_copy(update=scenes)
    source_path = Path(str(source.path)).expanduser().absolute()
    root = find_kitti_root(source_path, "label_2/*.txt")
    split_directory = (
        root / "training" if root else source_path.parent if source_path.name == "label_2" else source_path
    )
    root = root or split_directory
    frame_names = {file.stem for file in split_directory.glob("label_2/[!.]*.txt")}
    native_result_names = [f"{frame}{suffix}" for frame in frame_names for suffix in (".json", ".npz")]
    result_directory = find_directory_with_files([path, path / "data"], [f"{frame}.txt" for frame in frame_names])
    if result_directory is None or find_directory_with_files([path], native_result_names):
        return None

    # A frame that has a scan, or is listed where there are no scans, must have labels.
    frame_names |= {scan.stem for scan in split_directory.glob("velodyne/[!.]*.bin")} or set(
        read_split_lists(root, sorted(frame_names)).get(split, ())
    )
    names = [f"{frame}.txt" for frame in select_split_frames(root, sorted(frame_names), source, split)]
    require_files(result_directory, names)
    ap = KittiAP()
    valid_types = {*_TYPES, *map(normalize_class_name, source.rename)}
    for index in progress(range(len(names))):
        ap.add_frame(
            _read_kitti_lines(split_directory / "label_2" / names[index], valid_types),
            _read_kitti_lines(result_directory / names[index], valid_types),
        )
    return Scorer([DelegatingMetric(ap.compute, ap.compute_curves)])
