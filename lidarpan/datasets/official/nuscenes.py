"""nuScenes' detection, lidarseg and panoptic benchmarks, and BEVFusion's map protocol."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from lidarpan.datasets.base import Dataset
from lidarpan.datasets.nuscenes.index import read_json
from lidarpan.datasets.nuscenes.metadata import STUFF, THINGS, get_official_splits
from lidarpan.datasets.nuscenes.reader import NuScenesReader
from lidarpan.datasets.official.benchmark import (
    Benchmark,
    DelegatingMetric,
    OfficialBoxMetric,
    ProgressWrapper,
    build_box_label_map,
    build_label_map,
    build_point_label_map,
    find_directory_with_files,
    require_files,
)
from lidarpan.datasets.official.nuscenes_boxes import from_json, read_ground_truth, read_results, to_global, to_json
from lidarpan.datasets.official.submission import Submission, renumber_instances, select_keyframe_labels
from lidarpan.datasets.point_labels import count_scan_points, read_binary_labels, read_npz_labels
from lidarpan.errors import FileError
from lidarpan.metrics.nuscenes import CLASSES, NuScenesAP
from lidarpan.metrics.panoptic import PanopticQuality
from lidarpan.structures import Boxes, Prediction, Sample
from lidarpan_ops.garbage_collection import pause_garbage_collection

POINT_CLASSES = THINGS + STUFF
_FALLBACK_LABEL = POINT_CLASSES.index("driveable_surface")
_SUFFIXES = {"lidarseg": "_lidarseg.bin", "panoptic": "_panoptic.npz"}


class _NuScenesDetectionMetric(OfficialBoxMetric[NuScenesReader, NuScenesAP]):
    def _add_boxes(self, index: int, sample: Sample, boxes: Boxes, label_map: np.ndarray) -> None:
        global_boxes = to_global(boxes, label_map, self._reader.frame(index).global_from_sensor)
        self.ap.add_frame(read_ground_truth(self._reader, index), global_boxes)


class _NuScenesPanopticQuality(PanopticQuality):
    """Reads ground-truth classes from the panoptic files, which ignore some points that lidarseg labels."""

    def __init__(self, reader: NuScenesReader, min_points: int) -> None:
        super().__init__(reader.info.taxonomy, min_points)
        self._reader = reader
        self._label_map = build_label_map(reader.native_classes.values(), POINT_CLASSES)

    def add_frame(self, index: int, sample: Sample, classes: np.ndarray, ids: np.ndarray) -> None:
        native_labels, _ = self._reader.read_panoptic_labels(index)
        semantic = np.full(len(sample.points), -1, np.int32)
        semantic[: len(native_labels)] = self._label_map[native_labels]
        super().add_frame(index, replace(sample, semantic=semantic), classes, ids)


def _get_split_name(reader: NuScenesReader) -> str:
    """Return the devkit's name for the split that contains the first frame of `reader`."""
    splits = get_official_splits([scene["name"] for scene in read_json(reader.tables_directory / "scene.json")])
    split = next((name for name, scenes in splits.items() if reader.frame(0).scene in scenes), "val")
    return split if "test" in splits else f"mini_{split}"


class _NuScenesSubmission(Submission):
    """Writes one directory per task, because lidarseg and panoptic each need a different SPLIT/submission.json."""

    def __init__(
        self,
        reader: NuScenesReader,
        directory: Path,
        box_label_map: np.ndarray | None,
        point_label_map: np.ndarray | None,
    ) -> None:
        super().__init__(reader, directory)
        self.reader = reader
        self._box_label_map = box_label_map
        self._point_label_map = point_label_map
        self._split = _get_split_name(reader)
        self._tasks: set[str] = set()

    @property
    def _sensor_metadata(self) -> dict[str, bool]:
        unused_inputs = dict.fromkeys(("use_radar", "use_map", "use_external"), False)
        return {"use_camera": self.uses_cameras, "use_lidar": self.uses_lidar, **unused_inputs}

    def _write_frame(self, index: int, sample: Sample, prediction: Prediction) -> None:
        frame = self.reader.frame(index)
        if prediction.boxes is not None and self._box_label_map is not None:
            records = to_json(
                to_global(prediction.boxes, self._box_label_map, frame.global_from_sensor), frame.sample_token
            )
            with self._prepare_path("detection.json").open("a", encoding="utf-8") as file:
                file.write(
                    ",\n"
                    if "detection" in self._tasks
                    else f'{{"meta": {json.dumps(self._sensor_metadata)}, "results": {{\n'
                )
                file.write(f"{json.dumps(frame.sample_token)}: {json.dumps(records)}")
            self._tasks.add("detection")
        if prediction.semantic is not None and self._point_label_map is not None:
            point_count = count_scan_points(self.reader.get_frame_files(index)[0], 5)
            classes = self._point_label_map[select_keyframe_labels(prediction.semantic, point_count, sample)]
            ids = np.where(classes < 0, _FALLBACK_LABEL, classes) + 1
            ids.astype(np.uint8).tofile(self._prepare_label_path("lidarseg", frame.lidar_token))
            if prediction.instance is not None:
                labels = 1000 * ids + renumber_instances(classes, prediction.instance[:point_count], len(THINGS), 999)
                np.savez_compressed(
                    self._prepare_label_path("panoptic", frame.lidar_token), data=labels.astype(np.uint16)
                )
        if not self._tasks:
            raise self._build_missing_output_error("boxes or point classes with the benchmark's names")

    def _prepare_label_path(self, task: str, token: str) -> Path:
        self._tasks.add(task)
        return self._prepare_path(f"{task}/{task}/{self._split}/{token}{_SUFFIXES[task]}")

    def _finalize_files(self) -> None:
        if "detection" in self._tasks:
            with self._prepare_path("detection.json").open("a", encoding="utf-8") as file:
                file.write("\n}}\n")
        for task, meta in {
            "lidarseg": self._sensor_metadata,
            "panoptic": {"task": "segmentation", **self._sensor_metadata},
        }.items():
            if task in self._tasks:
                self._prepare_path(f"{task}/{self._split}/submission.json").write_text(
                    json.dumps({"meta": meta}), "utf-8"
                )


def _find_detection_file(path: Path) -> Path | None:
    if path.is_file():
        return path
    return next(filter(Path.is_file, [path / "detection.json", path / "results_nusc.json"]), None)


def _read_labels(task: str, path: Path, scan_path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N,) classes and (N,) raw labels of the prediction file at `path`."""
    point_count = count_scan_points(scan_path, 5)
    min_id = int(task == "lidarseg")
    if task == "lidarseg":
        ids = labels = read_binary_labels(path, "u1", scan_path, point_count).astype(np.int64)
    else:
        labels = read_npz_labels(path, scan_path, point_count)
        ids = labels // 1000
    if (invalid_ids := ids[(ids < min_id) | (ids > len(POINT_CLASSES))]).size:
        raise FileError(
            f"unknown class id {invalid_ids[0]}. A submission holds the challenge's classes, 1 to 16.", path=path
        )
    return ids - 1, labels


class NuScenesBenchmark(Benchmark):
    fallback_class = POINT_CLASSES[_FALLBACK_LABEL]
    format_hint = ", with lidarseg/SPLIT or panoptic/SPLIT, or a detection submission's .json file"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        assert isinstance(dataset.reader, NuScenesReader)
        self.reader = reader = dataset.reader
        self._box_label_map = build_box_label_map(self.taxonomy.box_classes, CLASSES)
        self._detection = _NuScenesDetectionMetric(NuScenesAP(), reader, self._box_label_map)
        self.official_metrics = [self._detection]
        if self.has_native_classes and reader.has_lidarseg:
            self.official_metrics.append(
                DelegatingMetric(lambda: self.semantic.compute_metrics("nuscenes", absent_score=np.nan))
            )
        if self.has_native_classes and reader.has_panoptic:
            self.panoptic = _NuScenesPanopticQuality(reader, self.min_points)
            self.official_metrics.append(
                DelegatingMetric(lambda: self.panoptic.compute_metrics("nuscenes", count_absent=True))
            )
        if "map" in reader.info.labels and set(self.taxonomy.map_layers) == set(reader.info.taxonomy.map_layers):
            self.official_metrics.append(DelegatingMetric(lambda: self.bev.compute_best_threshold_metrics("nuscenes")))

    def create_submission(self, directory: Path) -> Submission:
        point_label_map = build_point_label_map(self.taxonomy.classes, POINT_CLASSES)
        if self._box_label_map is None and point_label_map is None:
            raise self.build_class_mismatch_error(POINT_CLASSES)
        return _NuScenesSubmission(self.reader, directory, self._box_label_map, point_label_map)

    def score_submission(self, path: Path, progress: ProgressWrapper) -> bool:
        tokens = [self.reader.frame(index).lidar_token for index in range(len(self.reader))]
        files: dict[str, list[Path]] = {}
        for task, suffix in _SUFFIXES.items():
            names = [token + suffix for token in tokens]
            candidates = [
                path,
                *(candidate for pattern in ("*", f"{task}/*", f"{task}/{task}/*") for candidate in path.glob(pattern)),
            ]
            if directory := find_directory_with_files(candidates, names):
                require_files(directory, names)
                files[task] = [directory / name for name in names]
        if detection_path := _find_detection_file(path):
            self._score_boxes(detection_path, progress)
        if files and "semantic" in self.dataset.info.labels:
            self._score_points(files, progress)
        return bool(detection_path or files)

    @pause_garbage_collection()  # a submission has millions of acyclic lists, and scanning them outlasts parsing
    def _score_boxes(self, path: Path, progress: ProgressWrapper) -> None:
        results = read_results(path)
        tokens = [self.reader.frame(index).sample_token for index in range(len(self.reader))]
        if missing := [token for token in tokens if token not in results]:
            raise FileError(
                f"sample {missing[0]} is missing ({len(missing):,} of the split's {len(tokens):,} are). "
                "List every sample, with [] for one that has no boxes.",
                path=path,
            )
        # The file's order decides between equal scores.
        file_order = {token: position for position, token in enumerate(results)}
        for index in progress(sorted(range(len(tokens)), key=lambda index: file_order[tokens[index]])):
            self._detection.ap.add_frame(
                read_ground_truth(self.reader, index), from_json(results[tokens[index]], tokens[index], path)
            )

    def _score_points(self, files: dict[str, list[Path]], progress: ProgressWrapper) -> None:
        if not self.has_native_classes:
            raise self.build_class_mismatch_error(POINT_CLASSES)
        for index in progress(range(len(self.reader))):
            sample = self.dataset[index]
            scan_path = self.reader.get_frame_files(index)[0]
            labels = {task: _read_labels(task, paths[index], scan_path) for task, paths in files.items()}
            classes, _ = labels.get("lidarseg") or labels["panoptic"]
            self.semantic.update(index, sample, Prediction(self.taxonomy, semantic=classes))
            if "panoptic" in labels:
                self.panoptic.add_frame(index, sample, *labels["panoptic"])
