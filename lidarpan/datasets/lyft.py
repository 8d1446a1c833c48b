"""The Lyft Level 5 reader: nuScenes' tables, with other classes, directory names and sensors."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from lidarpan.datasets.base import Split
from lidarpan.datasets.nuscenes.index import NuScenesIndex, load_index, read_json
from lidarpan.datasets.nuscenes.reader import NuScenesReader, select_tables_directory
from lidarpan.datasets.point_labels import get_file_size
from lidarpan.datasets.source import Source
from lidarpan.datasets.splits import complete_default_splits, read_split_lists
from lidarpan.errors import FileError
from lidarpan.metrics.lyft import CLASSES
from lidarpan.structures import CameraImage, CameraSettings, Grid, Sample, Sensor, Taxonomy

_LIDAR_FROM_SAMPLE = np.diag([-1.0, -1.0, 1.0, 1.0])
"""LIDAR_TOP faces backward. Samples are rotated by 180° about z, so that their x axis points forward."""
_TRUNCATED_SCAN = "host-a011_lidar1_1233090652702363606.bin"
"""In release 1.01, the last point of this scan lacks its intensity and ring, which are constants."""
_INTENSITY = 100
_POINT_SIZE = 20
_VAL_SCENE_INTERVAL = 6


def _has_lyft_categories(directory: Path) -> bool:
    with suppress(OSError, FileError, KeyError, TypeError):  # the nuScenes reader reports an invalid table
        return {row["name"] for row in read_json(directory / "category.json")} >= set(CLASSES)
    return False


def _list_tables_directories(root: Path) -> list[Path]:
    """Return the directories of Lyft tables: `root`, its children, or ones such as v1.01-train/v1.01-train."""
    patterns = ("sample_data.json", "*/sample_data.json", "v1.0*/*/sample_data.json")
    return [path.parent for pattern in patterns for path in root.glob(pattern) if _has_lyft_categories(path.parent)]


def _is_truncated_scan(path: Path) -> bool:
    return path.name == _TRUNCATED_SCAN and get_file_size(path) % _POINT_SIZE == 12


class LyftReader(NuScenesReader):
    layout = "lyft"
    expected_files = "train_data/ or v1.01-train/ with sample_data.json, beside train_lidar/ or lidar/"
    default_taxonomy = Taxonomy(things=CLASSES)
    default_categories: ClassVar = {name: name for name in CLASSES}
    default_grid = Grid(low=(-80.0, -80.0, -5.0), high=(80.0, 80.0, 3.0), voxel=(0.1, 0.1, 0.2))
    default_sensor = Sensor(height=1.55, carrier=(2.2, 1.0), sweeps=5)
    scan_directory_name = "lidar"

    @classmethod
    def find_root(cls, path: Path) -> Path | None:
        root = path.parent if path.name.endswith(("lidar", "images", "maps")) else path
        return next((candidate for candidate in (path, root) if _list_tables_directories(candidate)), None)

    def __init__(self, root: Path, source: Source, split: Split) -> None:
        self._given_root = root
        self._directories: dict[str, Path] = {}
        super().__init__(root, source, split)

    def _find_tables_directory(self, root: Path, split: Split) -> Path:
        return select_tables_directory(_list_tables_directories(root), split)

    def _load_index(self, split: Split) -> NuScenesIndex:
        index = load_index(self.tables_directory, ("instance", "sample_annotation") if split == "test" else ())
        return replace(index, scan_global_from_sensor=index.scan_global_from_sensor @ _LIDAR_FROM_SAMPLE)

    def _get_default_splits(self, scenes: list[str], source: Source, split: Split) -> dict[Split, list[str]]:
        scenes = sorted(scenes)
        if "test" in self.tables_directory.name:
            return {"test": scenes}
        listed_scenes = read_split_lists(self._given_root, scenes) or read_split_lists(self.root, scenes)
        # Published test lists name the scenes of the test release, which has its own tables.
        if not set(listed_scenes.get("test", ())).intersection(scenes):
            listed_scenes.pop("test", None)
        if listed_scenes or source.train_scenes is not None or source.val_scenes is not None:
            return complete_default_splits(scenes, source, listed_scenes, are_frames=False)
        # Names sort by car, and the cars have different sensors, so the last scenes would not be representative.
        val_scenes = scenes[::_VAL_SCENE_INTERVAL]
        return {"train": [name for name in scenes if name not in val_scenes], "val": val_scenes}

    def _get_directory(self, directory_name: str) -> Path:
        if directory_name not in self._directories:
            # Kaggle ships the lidar/ of train_data/ as train_lidar/, and the others likewise.
            kaggle_directory = self.root / f"{self.tables_directory.name.removesuffix('_data')}_{directory_name}"
            directory = kaggle_directory if kaggle_directory.is_dir() else self.root / directory_name
            self._directories[directory_name] = directory
        return self._directories[directory_name]

    def _count_points(self, scan_path: Path) -> int:
        if _is_truncated_scan(scan_path):
            return get_file_size(scan_path) // _POINT_SIZE + 1
        return super()._count_points(scan_path)

    def _read_points(self, scan_index: int) -> np.ndarray:
        path = self._get_scan_path(scan_index)
        points = np.zeros((self._count_points(path), 5), np.float32)
        values = np.fromfile(path, "<f4")
        points[-1, 3] = _INTENSITY  # remains only in the truncated scan
        points.reshape(-1)[: len(values)] = values
        points[:, 4] = 0
        return points * np.array([-1, -1, 1, 1 / 255, 1], np.float32)

    def read_cameras(self, index: int, settings: CameraSettings) -> tuple[CameraImage, ...]:
        return tuple(camera.apply_transform(_LIDAR_FROM_SAMPLE) for camera in super().read_cameras(index, settings))

    def read_sample(self, index: int) -> Sample:
        return replace(super().read_sample(index), heading=np.pi)
