"""The SemanticKITTI reader: a semantic label and an instance id for every point."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from lidarpan.datasets.base import DatasetInfo, Split
from lidarpan.datasets.caching import compute_digest
from lidarpan.datasets.camera_files import ImageFileReader
from lidarpan.datasets.error_collection import capture_error
from lidarpan.datasets.kitti.calibration import read_matrices
from lidarpan.datasets.kitti.sensor_setup import SUPPORTED_KEYS, SensorSetup
from lidarpan.datasets.kitti.sequences import SequenceIndex, list_probe_scans
from lidarpan.datasets.point_labels import (
    IGNORED_CLASS_NAMES,
    assign_instance_ids,
    build_id_table,
    check_label_count,
    get_file_size,
    map_class_ids,
    read_binary_labels,
)
from lidarpan.datasets.source import FolderSettings, Source, load_folder_settings
from lidarpan.datasets.splits import select_scenes
from lidarpan.datasets.text_parsing import read_table
from lidarpan.errors import InputError
from lidarpan.geometry.transforms import to_homogeneous
from lidarpan.io.class_ids import SEMANTICKITTI_NAMES
from lidarpan.structures import Grid, LabelKind, Sample, Taxonomy
from lidarpan.structures.taxonomy import find_class_indices, normalize_class_name

TAXONOMY = Taxonomy(
    things=("car", "bicycle", "motorcycle", "truck", "other-vehicle", "person", "bicyclist", "motorcyclist"),
    stuff=(
        *("road", "parking", "sidewalk", "other-ground", "building", "fence"),
        *("vegetation", "trunk", "terrain", "pole", "traffic-sign"),
    ),
)
SUBMISSION_IDS = {name: raw for raw, name in SEMANTICKITTI_NAMES.items() if name in TAXONOMY.classes}
"""The raw id that a benchmark submission uses for each class."""

_STATIC_ID_BY_MOVING_ID = {252: 10, 253: 31, 254: 30, 255: 32, 256: 16, 257: 13, 258: 18, 259: 20}
_MERGED_CLASSES = {"bus": "other-vehicle", "on-rails": "other-vehicle", "lane-marking": "road"}
_INDEX_BY_ID = {raw: position for position, raw in enumerate(SEMANTICKITTI_NAMES)}
NATIVE_CLASS_BY_ID = build_id_table(
    _INDEX_BY_ID | {moving: _INDEX_BY_ID[raw] for moving, raw in _STATIC_ID_BY_MOVING_ID.items()}
)
_SPLITS: dict[Split, list[str]] = {
    "train": [f"{number:02}" for number in range(11) if number != 8],
    "val": ["08"],
    "test": [f"{number:02}" for number in range(11, 22)],
}
_GRID = Grid(low=(-51.2, -51.2, -4.0), high=(51.2, 51.2, 2.4), voxel=(0.1, 0.1, 0.2))


def _read_trajectory(directory: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the (frames, 4, 4) LiDAR poses and optional timestamps of a sequence, whose files store camera poses."""
    (camera_from_lidar,) = read_matrices(directory / "calib.txt", {"Tr": 12})
    poses = to_homogeneous(read_table(directory / "poses.txt", 12).reshape(-1, 3, 4)) @ camera_from_lidar
    return poses, read_table(directory / "times.txt", 1)[:, 0] if (directory / "times.txt").exists() else None


def _build_custom_classes(settings: FolderSettings) -> tuple[Taxonomy, dict[str, str | None], np.ndarray]:
    """Return the taxonomy, the native classes and the id table for `settings.labels`. An unnamed id 0 is ignored.

    The things are `settings.things`, or else the classes that are things in SemanticKITTI.
    """
    name_by_id = {0: None, **(settings.labels or {})}
    name_by_key = {
        key: name
        for name in filter(None, name_by_id.values())
        if (key := normalize_class_name(name)) not in (*IGNORED_CLASS_NAMES, "outlier")
    }
    thing_keys = set(map(normalize_class_name, TAXONOMY.things if settings.things is None else settings.things))
    taxonomy = Taxonomy(
        things=tuple(name for key, name in name_by_key.items() if key in thing_keys),
        stuff=tuple(name for key, name in name_by_key.items() if key not in thing_keys),
    )
    class_indices = find_class_indices(list(name_by_id.values()), taxonomy.classes)
    id_table = build_id_table(dict(zip(name_by_id, class_indices, strict=True)))
    return taxonomy, {name: name for name in taxonomy.classes}, id_table


class SemanticKittiReader(ImageFileReader):
    layout = "semantickitti"
    expected_files = "dataset/sequences/00/velodyne/*.bin"
    supported_keys = SUPPORTED_KEYS
    native_classes: Mapping[str, str | None] = {
        name: name if name in TAXONOMY.classes else _MERGED_CLASSES.get(name) for name in SEMANTICKITTI_NAMES.values()
    }

    @classmethod
    def find_root(cls, path: Path) -> Path | None:
        enclosing_directories = [directory for directory in (path, path.parent) if directory.name == "sequences"]
        candidates = [path / "dataset" / "sequences", path / "sequences", *enclosing_directories]
        return next((directory.parent for directory in candidates if any(directory.glob("*/velodyne"))), None)

    def __init__(self, root: Path, source: Source, split: Split) -> None:
        self.directory = root / "sequences"
        available_scenes = sorted(
            scan_directory.parent.name
            for scan_directory in self.directory.glob("*/velodyne")
            if any(scan_directory.glob("*.bin"))
        )
        settings = load_folder_settings(root, source, SUPPORTED_KEYS)
        if settings.things and not settings.labels:
            raise InputError(
                "'things' applies only to the classes in 'labels'. Add those, or remove it.", source=source
            )
        taxonomy = TAXONOMY
        self._native_class_by_id = NATIVE_CLASS_BY_ID
        if settings.labels:
            taxonomy, self.native_classes, self._native_class_by_id = _build_custom_classes(settings)
        self.setup = SensorSetup.from_scans(
            list_probe_scans([self.directory / name / "velodyne" for name in available_scenes]), settings
        )
        self._sequences = SequenceIndex(
            {
                name: self.directory / name / "velodyne"
                for name in select_scenes(available_scenes, _SPLITS, source, split)
            },
            source,
            self.setup,
            lambda name: (self.directory / name / "poses.txt", *_read_trajectory(self.directory / name)),
        )
        self._has_labels = split != "test"
        for index in range(len(self)):
            with capture_error():
                scan_path, *label_paths = self.get_frame_files(index)
                point_count = self.setup.count_points(scan_path)
                for path in label_paths:
                    check_label_count(path, get_file_size(path) / 4, scan_path, point_count)
        label_types: list[LabelKind] = ["semantic", "instance"] if taxonomy.things else ["semantic"]
        self.info = DatasetInfo(
            self.layout,
            taxonomy,
            self.setup.adapt_grid(_GRID),
            self._sequences.sensor,
            frozenset(label_types if self._has_labels else ()),
            self.setup.intensity_max,
        )

    def __len__(self) -> int:
        return len(self._sequences)

    def frame(self, index: int) -> tuple[str, int]:
        """Return the sequence name of frame `index`, such as "08", and the frame's number in that sequence."""
        return self._sequences.locate_frame(index)

    def get_sample_name(self, index: int) -> str:
        return self._sequences.get_sample_name(index)

    def get_frame_files(self, index: int) -> list[Path]:
        scan_path = self._sequences.get_scan_path(index)
        return [scan_path, self.directory.joinpath(self.frame(index)[0], "labels", f"{scan_path.stem}.label")][
            : 1 + self._has_labels
        ]

    @cached_property
    def cache_key(self) -> str:
        return compute_digest(super().cache_key, self._sequences.cache_key, self._native_class_by_id.tobytes())

    def _read_labels(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N,) indices into `native_classes` and the (N,) raw labels of frame `index`."""
        scan_path, label_path = self.get_frame_files(index)
        raw_labels = read_binary_labels(label_path, "<u4", scan_path, self.setup.count_points(scan_path))
        remedy = "SemanticKITTI's labels hold raw ids, such as 10 or 40. Name other ids under 'labels' in dataset.yaml."
        return map_class_ids(raw_labels & 0xFFFF, self._native_class_by_id, label_path, remedy), raw_labels

    def read_object_labels(self, index: int) -> np.ndarray | None:
        return np.unique(self._read_labels(index)[0]) if self._has_labels else None

    def read_sample(self, index: int) -> Sample:
        sample = self._sequences.read_sample(index)
        if self._has_labels:
            semantic, raw_labels = self._read_labels(index)
            sample = Sample(
                sample.name,
                sample.points,
                semantic,
                assign_instance_ids(raw_labels, raw_labels > 0xFFFF),
                raw_labels.astype(np.int64),
            )
        return self._sequences.append_past_sweeps(index, sample)
