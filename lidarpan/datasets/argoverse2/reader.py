"""The Argoverse 2 Sensor reader. Points and boxes are in the ego frame."""

from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from lidarpan.datasets.argoverse2.log import NATIVE_CLASSES, Log, list_timestamps
from lidarpan.datasets.argoverse2.maps import LAYERS
from lidarpan.datasets.argoverse2.tables import FeatherTable
from lidarpan.datasets.base import DatasetInfo, FrameMetadata, Reader, Split
from lidarpan.datasets.caching import compute_digest, get_file_signature
from lidarpan.datasets.error_collection import capture_error
from lidarpan.datasets.source import Source
from lidarpan.datasets.splits import select_scenes_by_directory
from lidarpan.datasets.sweeps import append_sweeps, count_consecutive_predecessors, update_sensor_sweeps
from lidarpan.errors import FileError
from lidarpan.geometry.sweeps import Sweep
from lidarpan.metrics.argoverse2 import CLASSES
from lidarpan.structures import IGNORE, Boxes, CameraImage, CameraSettings, Grid, LabelKind, Sample, Sensor, Taxonomy
from lidarpan.utils.logging import iterate_with_progress

_GRID = Grid(low=(-153.6, -153.6, -4.0), high=(153.6, 153.6, 6.0), voxel=(0.15, 0.15, 0.25))
"""Covers the benchmark's range of 150 m."""
_SENSOR = Sensor(height=0.33, carrier=(0, 0))
"""The origin is the center of the rear axle, and the files hold no returns from the car itself."""
_SPLITS: dict[str, Split] = {"train": "train", "val": "val", "test": "test"}
_SWEEP_DIRECTORY = "sensors/lidar"
_SWEEP_PERIOD_NS = 100_000_000
_POINT_TYPES = dict.fromkeys(("x", "y", "z", "intensity"), "float32")


def _list_log_directories(root: Path) -> list[Path]:
    """Return `root` if it is a log; else the logs in it and in its split directories."""
    if (root / _SWEEP_DIRECTORY).is_dir():
        return [root]
    parents = [root, *(root / name for name in _SPLITS)]
    return [path.parents[1] for parent in parents for path in sorted(parent.glob(f"*/{_SWEEP_DIRECTORY}/"))]


def _select_log_directories(root: Path, source: Source, split: Split) -> list[Path]:
    directories = {path.name: path for path in _list_log_directories(root)}
    directory_splits: dict[Split, list[str]] = {}
    for name, path in directories.items():
        if path.parent.name in _SPLITS:
            directory_splits.setdefault(_SPLITS[path.parent.name], []).append(name)
    names = select_scenes_by_directory(root, sorted(directories), directory_splits, source, split)
    return [directories[name] for name in names]


@lru_cache(maxsize=4)
def _get_cached_log(directory: Path, has_annotations: bool, cache_key: str) -> Log:
    """Open the log in `directory`, keeping recent ones mapped. `cache_key` changes when its files do."""
    return Log(directory, has_annotations)


class Argoverse2Reader(Reader):
    layout = "argoverse2"
    expected_files = "sensor/train/ and sensor/val/ with LOG/sensors/lidar/*.feather and LOG/annotations.feather"
    native_classes = NATIVE_CLASSES

    @classmethod
    def find_root(cls, path: Path) -> Path | None:
        candidates = [path.parent] if path.name in _SPLITS else [path, path / "sensor"]
        return next((root for root in candidates if _list_log_directories(root)), None)

    def __init__(self, root: Path, source: Source, split: Split) -> None:
        directories = _select_log_directories(root, source, split)
        self._cameras = source.cameras
        self._camera_names: dict[str, None] = {}
        self._has_boxes = split != "test"
        self._has_map = any(any(directory.glob("map/log_map_archive_*.json")) for directory in directories)
        self._log_keys: list[tuple[Path, str]] = []
        frame_tables = [np.zeros((0, 4), np.int64)]
        for directory in iterate_with_progress(directories, "Indexing"):
            with capture_error():
                log = Log(directory, self._has_boxes)
                frame_tables.append(self._index_log(log, len(self._log_keys)))
                self._log_keys.append((directory, log.cache_key))
        self._log_indices, self._timestamps, available_counts, recorded_counts = np.concatenate(frame_tables).T
        max_count = (source.sweeps or 1) - 1
        self._past_sweep_counts = np.minimum(available_counts, max_count)
        sensor = _SENSOR
        if len(self):
            recorded_counts = np.minimum(recorded_counts, max_count)
            sensor = update_sensor_sweeps(_SENSOR, self._past_sweep_counts, recorded_counts, source)
        label_types: list[LabelKind] = ["boxes", "velocity"] if self._has_boxes else []
        if self._has_map:
            label_types.append("map")
        taxonomy = Taxonomy(things=CLASSES, map_layers=LAYERS if self._has_map else ())
        self.info = DatasetInfo(self.layout, taxonomy, _GRID, sensor, frozenset(label_types))

    def _index_log(self, log: Log, log_index: int) -> np.ndarray:
        """Validate `log`, and return (frames, 4): `log_index`, timestamp, and past sweeps on disk and recorded."""
        timestamps = list_timestamps(log.directory / _SWEEP_DIRECTORY, ".feather")
        if not len(timestamps):
            raise FileError(
                "no NANOSECONDS.feather sweep here. Download them, or leave the log out of the split.",
                path=log.directory / _SWEEP_DIRECTORY,
            )
        log.get_poses(timestamps)
        frame_count = len(timestamps)
        if self._has_map:
            log.load_vector_map()
        if self._cameras:
            camera_names = log.list_camera_names(self._cameras)
            self._camera_names |= dict.fromkeys(camera_names)
            for name in filter(self._cameras.is_selected, camera_names):
                log.build_camera_calibration(name, np.eye(4))
        frame_numbers = np.rint(np.diff(timestamps, prepend=timestamps[0]) / _SWEEP_PERIOD_NS).cumsum()
        available_counts = count_consecutive_predecessors(frame_numbers)
        recorded_counts = np.maximum(np.arange(frame_count), log.list_annotated_timestamps().searchsorted(timestamps))
        return np.column_stack([np.full(frame_count, log_index), timestamps, available_counts, recorded_counts])

    def __len__(self) -> int:
        return len(self._timestamps)

    def get_log(self, index: int) -> Log:
        """Return the log that contains frame `index`."""
        directory, cache_key = self._log_keys[self._log_indices[index]]
        return _get_cached_log(directory, self._has_boxes, cache_key)

    def get_frame_key(self, index: int) -> tuple[str, int]:
        """Return the log id and the timestamp in nanoseconds of frame `index`."""
        return self._log_keys[self._log_indices[index]][0].name, int(self._timestamps[index])

    def get_pose(self, index: int) -> np.ndarray:
        """Return the (4, 4) `city_from_ego` of frame `index`."""
        return self.get_log(index).get_poses(self._timestamps[[index]])[0]

    def get_sample_name(self, index: int) -> str:
        log_id, timestamp = self.get_frame_key(index)
        return f"{log_id}_{timestamp}"

    def _get_sweep_path(self, index: int) -> Path:
        return self._log_keys[self._log_indices[index]][0] / _SWEEP_DIRECTORY / f"{self._timestamps[index]}.feather"

    def get_frame_files(self, index: int) -> list[Path]:
        log = self.get_log(index)
        return [self._get_sweep_path(index), *filter(None, (log.annotation_path, log.pose_path, log.map_path))]

    @cached_property
    def cache_key(self) -> str:
        sweep_signatures = (get_file_signature(self._get_sweep_path(index)) for index in range(len(self)))
        return compute_digest(self.info.cache_key, self.native_classes, self._log_keys, *sweep_signatures)

    def get_frame_metadata(self, index: int) -> FrameMetadata:
        log_id, timestamp = self.get_frame_key(index)
        return FrameMetadata(log_id, 1e-9 * timestamp, self.get_pose(index))

    def frame_from_laser(self, index: int) -> np.ndarray:
        return self.get_log(index).ego_from_laser

    def _build_boxes(self, index: int) -> Boxes:
        annotations = self.get_log(index).get_annotations(int(self._timestamps[index]))
        boxes = annotations.boxes
        assert boxes.velocity is not None
        return replace(
            boxes,
            geometry=boxes.geometry.astype(np.float32),
            label=np.where(annotations.point_counts == 0, IGNORE, boxes.label),
            velocity=boxes.velocity.astype(np.float32),
        )

    def read_object_labels(self, index: int) -> np.ndarray | None:
        return self._build_boxes(index).label if self._has_boxes else None

    def list_camera_names(self) -> tuple[str, ...]:
        return tuple(self._camera_names)

    def read_cameras(self, index: int, settings: CameraSettings) -> tuple[CameraImage, ...]:
        return self.get_log(index).read_cameras(int(self._timestamps[index]), settings)

    def _read_points(self, index: int) -> np.ndarray:
        table = FeatherTable(self._get_sweep_path(index), _POINT_TYPES)
        x, y, z, intensity = map(table.get_column, _POINT_TYPES)
        return np.column_stack([x, y, z, intensity / 255, np.zeros_like(x)])

    def read_sample(self, index: int) -> Sample:
        log = self.get_log(index)
        timestamp = int(self._timestamps[index])
        city_from_ego = self.get_pose(index)
        sample = Sample(
            self.get_sample_name(index),
            self._read_points(index),
            boxes=self._build_boxes(index) if self._has_boxes else None,
            bev=log.load_vector_map().rasterize_patch(city_from_ego) if self._has_map else None,
        )
        sweeps = []
        for past_index in range(index - 1, index - 1 - self._past_sweep_counts[index], -1):
            keyframe_from_sweep = np.linalg.solve(city_from_ego, self.get_pose(past_index))
            time_lag = 1e-9 * (timestamp - int(self._timestamps[past_index]))
            sweeps.append(Sweep(self._read_points(past_index), keyframe_from_sweep, time_lag))
        return append_sweeps(sample, sweeps, self.info.sensor)
