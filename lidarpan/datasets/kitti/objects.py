"""KITTI's object benchmark: single scans with boxes in the camera's view."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from lidarpan.datasets.base import DatasetInfo, Split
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
from lidarpan.datasets.kitti.calibration import Calibration
from lidarpan.datasets.kitti.labels import KittiLabels, read_labels
from lidarpan.datasets.kitti.sensor_setup import SUPPORTED_KEYS, SensorSetup
from lidarpan.datasets.point_labels import get_file_size
from lidarpan.datasets.source import Source, load_folder_settings
from lidarpan.datasets.splits import complete_default_splits, read_split_lists, select_scenes
from lidarpan.errors import InputError
from lidarpan.structures import Sample

_IGNORED_TYPES = ("van", "truck", "tram", "misc", "person_sitting")
_STANDARD_SPLIT_REMEDY = (
    "Set data.val_scenes to choose. Published KITTI results use 3,712 training and 3,769 validation frames: copy "
    "train.txt and val.txt from https://github.com/open-mmlab/OpenPCDet/tree/master/data/kitti/ImageSets to ImageSets/."
)


def find_kitti_root(path: Path, pattern: str) -> Path | None:
    """Return the parent of `training` and `testing` at or near `path`, if either contains a match for `pattern`."""
    subsets = ("training", "testing")
    candidates = [path, path / "object", *(subset.parent for subset in (path, path.parent) if subset.name in subsets)]
    return next((root for root in candidates for subset in subsets if any((root / subset).glob(pattern))), None)


def _read_training_lists(root: Path, training_frames: Sequence[str]) -> dict[Split, list[str]]:
    """Return the list files in `root` that divide `training_frames`.

    The test list usually names frames of `testing/`, which reuses their ids. It names frames of `training/` only if
    there is no `testing/` and it could be one part of a division.
    """
    listed_frames = read_split_lists(root, training_frames)
    test_frames = set(listed_frames.get("test", ()))
    other_frames = {*listed_frames.get("train", ()), *listed_frames.get("val", ())}
    is_division = bool(test_frames) and test_frames < set(training_frames) and not test_frames <= other_frames
    if not is_division or any((root / "testing").glob("velodyne/*.bin")):
        listed_frames.pop("test", None)
    return listed_frames


def _read_recording_key(root: Path, frame: str) -> bytes | None:
    """Return the calibration text of training `frame` in `root`, or None if it is unreadable.

    KITTI shuffles the frames of its drives, but each recording day has its own calibration.
    """
    with suppress(OSError):  # the error is raised if the frame is used
        return b" ".join((root / "training" / "calib" / f"{frame}.txt").read_bytes().split())
    return None


def select_split_frames(root: Path, training_frames: Sequence[str], source: Source, split: Split) -> list[str]:
    """Return the ids among `training_frames` that `source`, or else the list files in `root`, assign to `split`."""
    listed_frames = _read_training_lists(root, training_frames)
    defaults = complete_default_splits(
        training_frames, source, listed_frames, _STANDARD_SPLIT_REMEDY, get_recording=partial(_read_recording_key, root)
    )
    return select_scenes(training_frames, defaults, source, split)


def _list_frames(directory: Path) -> list[str]:
    return sorted(scan_path.stem for scan_path in directory.glob("velodyne/[!.]*.bin"))


def _read_camera_azimuth(directory: Path, frames: Sequence[str]) -> float:
    """Return the camera azimuth in the first readable calibration of `frames` in `directory`, or 0."""
    for frame in frames[:8]:
        with suppress(InputError):  # the error is raised if the frame is used
            return Calibration.from_file(directory / "calib" / f"{frame}.txt").camera_azimuth
    return 0.0


class KittiObjectReader(ImageFileReader):
    layout = "kitti"
    expected_files = "training/velodyne/*.bin, with training/label_2 and training/calib"
    supported_keys = SUPPORTED_KEYS

    @classmethod
    def find_root(cls, path: Path) -> Path | None:
        return find_kitti_root(path, "velodyne/*.bin")

    def __init__(self, root: Path, source: Source, split: Split) -> None:
        settings = load_folder_settings(root, source, SUPPORTED_KEYS)
        training_frames = _list_frames(root / "training")
        self._has_labels = split != "test" or "test" in _read_training_lists(root, training_frames)
        self.directory = root / ("training" if self._has_labels else "testing")
        if self._has_labels:
            frames = select_split_frames(root, training_frames, source, split)
        else:
            frames = _list_frames(self.directory)
            test_frames = read_split_lists(root, frames).get("test", frames)
            frames = select_scenes(frames, {"test": test_frames}, source.clear_scene_selection(), split)
        self.frame_ids = np.array(frames)
        """(frames,) str, such as "000042"."""
        # Every split is read with the setup of the training frames.
        probed_directory = root / "training" if training_frames else self.directory
        probed_frames = training_frames or frames
        self._setup = SensorSetup.from_scans(
            [probed_directory / "velodyne" / f"{frame}.bin" for frame in probed_frames],
            settings,
            _read_camera_azimuth(probed_directory, probed_frames),
        )
        taxonomy = build_taxonomy(settings)
        path_by_type: dict[str, Path] = {}
        for index in range(len(self)):
            with capture_error():
                scan_path, calibration_path, *label_paths = self.get_frame_files(index)
                self._setup.count_points(scan_path)
                get_file_size(calibration_path)
                for path in label_paths:
                    frame_labels = read_labels(path)
                    check_box_dimensions(frame_labels, path)
                    frame_types = dict.fromkeys(frame_labels.types.tolist(), path)
                    build_native_classes(frame_types, source, taxonomy, _IGNORED_TYPES)
                    path_by_type |= frame_types
        self.native_classes = build_native_classes(path_by_type, source, taxonomy, _IGNORED_TYPES)
        self.info = DatasetInfo(
            self.layout,
            taxonomy,
            self._setup.adapt_grid(GRID),
            self._setup.sensor,
            frozenset({"boxes"} if self._has_labels else ()),
            self._setup.intensity_max,
        )

    def __len__(self) -> int:
        return len(self.frame_ids)

    def get_sample_name(self, index: int) -> str:
        return str(self.frame_ids[index])

    def get_frame_files(self, index: int) -> list[Path]:
        name = self.get_sample_name(index)
        paths = [f"velodyne/{name}.bin", f"calib/{name}.txt", f"label_2/{name}.txt"]
        return [self.directory / path for path in paths[: 2 + self._has_labels]]

    def get_calibration(self, index: int) -> Calibration:
        """Read the calibration of frame `index`."""
        return Calibration.from_file(
            self.get_frame_files(index)[1], self.directory / "image_2" / self.get_sample_name(index)
        )

    def get_labels(self, index: int) -> KittiLabels:
        """Read the label lines of frame `index`."""
        return read_labels(self.get_frame_files(index)[2])

    def read_object_labels(self, index: int) -> np.ndarray | None:
        return get_native_labels(self.get_labels(index), self.native_classes) if self._has_labels else None

    def read_sample(self, index: int) -> Sample:
        sample = Sample(self.get_sample_name(index), self._setup.read_points(self.get_frame_files(index)[0]))
        return (
            attach_boxes(sample, self.get_labels(index), self.get_calibration(index), self._setup, self.native_classes)
            if self._has_labels
            else sample
        )
