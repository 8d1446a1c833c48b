"""KITTI's tracking benchmark: sequences whose boxes carry track ids."""

from functools import cached_property
from pathlib import Path

import numpy as np

from lidarpan.datasets.base import DatasetInfo, FrameMetadata, Split
from lidarpan.datasets.caching import compute_digest
from lidarpan.datasets.camera_files import ImageFileReader
from lidarpan.datasets.error_collection import capture_error
from lidarpan.datasets.kitti.boxes import (
    GRID,
    attach_boxes,
    build_native_classes,
    build_taxonomy,
    check_box_dimensions,
    get_native_labels,
)
from lidarpan.datasets.kitti.calibration import Calibration, read_matrices
from lidarpan.datasets.kitti.labels import KittiLabels, read_labels
from lidarpan.datasets.kitti.objects import find_kitti_root
from lidarpan.datasets.kitti.sensor_setup import SUPPORTED_KEYS, SensorSetup
from lidarpan.datasets.kitti.sequences import FRAME_PERIOD, SequenceIndex, Trajectory, list_probe_scans
from lidarpan.datasets.source import Source, load_folder_settings
from lidarpan.datasets.splits import select_scenes
from lidarpan.datasets.text_parsing import read_table
from lidarpan.errors import FileError
from lidarpan.geometry.transforms import convert_euler_angles_to_matrices, to_homogeneous
from lidarpan.structures import Sample

_VAL_SEQUENCES = [f"{number:04}" for number in (1, 6, 8, 10, 12, 13, 14, 15, 16, 18, 19)]
"""The benchmark has no validation split; this is the one that 3D trackers report on."""
_EARTH_RADIUS = 6378137.0


def _compute_imu_poses(oxts: np.ndarray) -> np.ndarray:
    """Return (frames, 4, 4) world-from-IMU poses, in a Mercator projection that is true to scale at the first frame."""
    latitude, longitude = np.radians(oxts[:, :2]).T
    scale = _EARTH_RADIUS * np.cos(latitude[:1])
    poses = to_homogeneous(convert_euler_angles_to_matrices(oxts[:, 3:6]))
    poses[:, :3, 3] = np.column_stack([scale * longitude, scale * np.arcsinh(np.tan(latitude)), oxts[:, 2]])
    return poses


class KittiTrackingReader(ImageFileReader):
    layout = "kitti_tracking"
    expected_files = "training/velodyne/0000/*.bin, with training/label_02 and training/calib"
    supported_keys = SUPPORTED_KEYS

    @classmethod
    def find_root(cls, path: Path) -> Path | None:
        return find_kitti_root(path, "velodyne/????/*.bin")

    def __init__(self, root: Path, source: Source, split: Split) -> None:
        self.directory = root / ("testing" if split == "test" else "training")
        available_scenes = sorted(
            scan_directory.name
            for scan_directory in self.directory.glob("velodyne/????")
            if any(scan_directory.glob("*.bin"))
        )
        if split == "test":
            names = select_scenes(available_scenes, {"test": available_scenes}, source.clear_scene_selection(), split)
        else:
            train_scenes = [name for name in available_scenes if name not in _VAL_SEQUENCES]
            names = select_scenes(available_scenes, {"train": train_scenes, "val": _VAL_SEQUENCES}, source, split)
        self._calibrations = {
            name: Calibration.from_file(
                self.directory / "calib" / f"{name}.txt", self.directory / "image_02" / name / "000000"
            )
            for name in names
        }
        settings = load_folder_settings(root, source, SUPPORTED_KEYS)
        taxonomy = build_taxonomy(settings)
        # Every split is read with the setup of the training sequences.
        self._setup = SensorSetup.from_scans(
            list_probe_scans(sorted(root.glob("training/velodyne/????")))
            or list_probe_scans(sorted(self.directory.glob("velodyne/????"))),
            settings,
            self._calibrations[names[0]].camera_azimuth,
        )
        self._sequences = SequenceIndex(
            {name: self.directory / "velodyne" / name for name in names}, source, self._setup, self._read_trajectory
        )
        self._labels: dict[str, KittiLabels] = {}
        path_by_type: dict[str, Path] = {}
        for name in names if split != "test" else ():
            with capture_error():
                path = self.directory / "label_02" / f"{name}.txt"
                self._labels[name] = read_labels(path, tracking=True)
                if not len(self._labels[name]):
                    raise FileError("no labels for a whole sequence. Restore the file.", path=path)
                check_box_dimensions(self._labels[name], path)
                path_by_type |= dict.fromkeys(self._labels[name].types.tolist(), path)
        for index in range(len(self)):
            with capture_error():
                self._setup.count_points(self._sequences.get_scan_path(index))
        self.native_classes = build_native_classes(
            path_by_type, source, taxonomy, ("van", "truck", "tram", "misc", "person", "person_sitting")
        )
        self.info = DatasetInfo(
            self.layout,
            taxonomy,
            self._setup.adapt_grid(GRID),
            self._sequences.sensor,
            frozenset({"boxes"} if self._labels else ()),
            self._setup.intensity_max,
        )

    def _read_trajectory(self, name: str) -> Trajectory:
        path = self.directory / "oxts" / f"{name}.txt"
        (lidar_from_imu,) = read_matrices(self.directory / "calib" / f"{name}.txt", {"Tr_imu_to_velo": 12})
        return path, _compute_imu_poses(read_table(path, 30)) @ np.linalg.inv(lidar_from_imu), None

    def __len__(self) -> int:
        return len(self._sequences)

    def frame(self, index: int) -> tuple[str, int]:
        """Return the sequence name of frame `index`, such as "0001", and the frame's number in that sequence."""
        return self._sequences.locate_frame(index)

    @cached_property
    def _poses(self) -> dict[str, np.ndarray]:
        names = [name for name in self._calibrations if (self.directory / "oxts" / f"{name}.txt").exists()]
        return {name: self._read_trajectory(name)[1] for name in names}

    def get_frame_metadata(self, index: int) -> FrameMetadata:
        name, frame_number = self.frame(index)
        poses = self._poses.get(name, ())
        return FrameMetadata(
            name, frame_number * FRAME_PERIOD, poses[frame_number] if frame_number < len(poses) else None
        )

    def get_sample_name(self, index: int) -> str:
        return self._sequences.get_sample_name(index)

    def get_frame_files(self, index: int) -> list[Path]:
        subdirectories = ["calib", "label_02"] if self._labels else ["calib"]
        return [
            self._sequences.get_scan_path(index),
            *(self.directory / subdirectory / f"{self.frame(index)[0]}.txt" for subdirectory in subdirectories),
        ]

    def get_calibration(self, index: int) -> Calibration:
        """Return the calibration of the sequence that contains frame `index`."""
        return self._calibrations[self.frame(index)[0]]

    def get_labels(self, index: int) -> KittiLabels:
        """Return the label lines of frame `index`."""
        name, frame_number = self.frame(index)
        return self._labels[name][self._labels[name].frame == frame_number]

    @cached_property
    def cache_key(self) -> str:
        return compute_digest(super().cache_key, self._sequences.cache_key)

    def read_object_labels(self, index: int) -> np.ndarray | None:
        return get_native_labels(self.get_labels(index), self.native_classes) if "boxes" in self.info.labels else None

    def read_sample(self, index: int) -> Sample:
        sample = self._sequences.read_sample(index)
        if self._labels:
            sample = attach_boxes(
                sample,
                self.get_labels(index),
                self.get_calibration(index),
                self._setup,
                self.native_classes,
                include_track_ids=True,
            )
        return self._sequences.append_past_sweeps(index, sample)
