"""Finds and reads the images and calibration files that accompany scan files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

from lidarpan.datasets.base import Reader
from lidarpan.datasets.caching import FileSignature, get_file_signature
from lidarpan.datasets.calibration_files import CALIBRATION_SUFFIXES, DEFAULT_CAMERA_NAME, read_calibrations
from lidarpan.errors import FileError
from lidarpan.io.images import IMAGE_SUFFIXES, CameraCalibration, read_camera
from lidarpan.io.scans import scan_name
from lidarpan.structures import CameraImage, CameraSettings

_IMAGE_DIRECTORIES = ("images", "image", "cameras", "camera")
_KITTI_CAMERA_BY_DIRECTORY = {"image_2": "image_2", "image_3": "image_3", "image_02": "image_2", "image_03": "image_3"}
_CALIBRATION_NAMES = ("calibration", "calib")
_SPLIT_DIRECTORIES = ("train", "val", "test")


def _list_entries(directory: Path) -> list[Path]:
    return sorted(directory.glob("[!.]*"))


def _find_file(stems: Iterable[Path], suffixes: Sequence[str]) -> Path | None:
    """Return the first existing file among `stems` with one of `suffixes` appended, in lower or upper case."""
    cased_suffixes = [*suffixes, *map(str.upper, suffixes)]
    paths = (Path(f"{stem}{suffix}") for stem in stems for suffix in cased_suffixes)
    return next(filter(Path.is_file, paths), None)


def _has_images(directory: Path) -> bool:
    return any(path.suffix.lower() in IMAGE_SUFFIXES for path in directory.glob("[!.]*"))


def _find_image_directories(directory: Path, sequence: str) -> dict[str, Path]:
    """Return the subdirectories of `directory` that contain images, by camera name. `sequence` is appended to each."""
    candidates = []
    for path in filter(Path.is_dir, _list_entries(directory)):
        if path.name in _KITTI_CAMERA_BY_DIRECTORY:
            candidates.append((_KITTI_CAMERA_BY_DIRECTORY[path.name], path))
        elif path.name.lower() in _IMAGE_DIRECTORIES:
            candidates.append((DEFAULT_CAMERA_NAME, path))
            candidates += [(child.name, child) for child in sorted(path.glob("[!.]*/"))]
    return {name: path / sequence for name, path in candidates if _has_images(path / sequence)}


@lru_cache(maxsize=64)
def _read_cached_calibrations(path: Path, signature: FileSignature | None) -> dict[str, CameraCalibration]:
    return read_calibrations(path)


@dataclass(frozen=True)
class CameraFiles:
    """The images and calibration files of a directory of scans. An image has the name of its scan."""

    image_directories: Mapping[str, Path]
    """The directory of each camera, by name."""
    calibration_roots: tuple[Path, ...]
    """The directories that are searched for calibration files, in order."""
    calibration_path: Path | None = None
    """A calibration file for all frames, which replaces the search."""

    @classmethod
    def from_scan_directory(cls, scan_directory: Path, calibration_path: Path | None = None) -> Self:
        """Find the cameras in the directories beside `scan_directory`, such as `images/front` or KITTI's `image_2`.

        `calibration_path` is a file that applies to all frames; by default the calibration is searched for.
        """
        root = scan_directory.absolute().parent
        sequence = ""
        if root.name == "velodyne":  # KITTI's tracking layout: velodyne/0000, image_02/0000 and calib/0000.txt
            sequence = scan_directory.absolute().name
            root = root.parent
            calibration_path = calibration_path or root / "calib" / f"{sequence}.txt"
        roots = (root, root.parent) if root.name.lower() in _SPLIT_DIRECTORIES else (root,)
        return cls(_find_image_directories(root, sequence), roots, calibration_path)

    @property
    def camera_names(self) -> tuple[str, ...]:
        return tuple(self.image_directories)

    def find_image(self, camera_name: str, frame_name: str) -> Path | None:
        """Return the image of camera `camera_name` for the scan `frame_name`, or None if it has none."""
        return _find_file([self.image_directories[camera_name] / frame_name], IMAGE_SUFFIXES)

    def _find_calibration_file(self, camera_name: str, frame_name: str) -> Path:
        """Return the first calibration file of the frame, of the camera, or of all cameras."""
        directories = [root / name for root in self.calibration_roots for name in _CALIBRATION_NAMES]
        stems = [
            directory / name
            for name in (frame_name, camera_name, f"camera/{camera_name}")
            for directory in filter(Path.is_dir, directories)
        ]
        if path := self.calibration_path or _find_file([*stems, *directories], CALIBRATION_SUFFIXES):
            return path
        root = self.calibration_roots[-1]
        if camera_name in _KITTI_CAMERA_BY_DIRECTORY:
            expected_path = root / "calib" / f"{frame_name}.txt" if (root / "calib").is_dir() else root / "calib.txt"
        else:
            expected_path = root / "calibration.yaml"
        raise FileError(
            f"no such file, so the images in {self.image_directories[camera_name]} have no calibration. Add it.",
            path=expected_path,
        )

    def read_calibration(self, camera_name: str, frame_name: str) -> CameraCalibration:
        """Return the calibration of camera `camera_name` for the scan `frame_name`."""
        path = self._find_calibration_file(camera_name, frame_name)
        calibrations = _read_cached_calibrations(path, get_file_signature(path) if path.is_file() else None)
        if camera_name in calibrations:
            return calibrations[camera_name]
        # Where either side has no name for the camera, the match must be unambiguous.
        is_only_camera = len(self.image_directories) == 1
        if DEFAULT_CAMERA_NAME in calibrations and (is_only_camera or path.stem == camera_name):
            return replace(calibrations[DEFAULT_CAMERA_NAME], name=camera_name)
        if is_only_camera and path.suffix.lower() == ".txt" and camera_name != "image_3":
            return replace(calibrations["image_2"], name=camera_name)
        if is_only_camera and camera_name == DEFAULT_CAMERA_NAME and len(calibrations) == 1:
            return replace(next(iter(calibrations.values())), name=camera_name)
        raise FileError(
            f"no calibration for camera '{camera_name}', whose images are in {self.image_directories[camera_name]}. "
            f"Add it; the file has: {', '.join(calibrations)}.",
            path=path,
        )

    def read_cameras(self, frame_name: str, settings: CameraSettings | None = None) -> tuple[CameraImage, ...]:
        """Read the images of the scan `frame_name`, calibrated against the coordinates in its file.

        `settings` selects the cameras and the reduced size at which they are decoded; None reads all at full size. A
        camera without an image for this scan is left out.
        """
        min_width = None if settings is None else settings.resized_width
        return tuple(
            read_camera(path, self.read_calibration(name, frame_name), min_width)
            for name in self.image_directories
            if (settings is None or settings.is_selected(name)) and (path := self.find_image(name, frame_name))
        )


class ImageFileReader(Reader):
    """A reader whose images are files that `CameraFiles` finds beside its scans."""

    @cached_property
    def _camera_files(self) -> dict[Path, CameraFiles]:
        scan_directories = dict.fromkeys(self.get_frame_files(index)[0].parent for index in range(len(self)))
        return {directory: CameraFiles.from_scan_directory(directory) for directory in scan_directories}

    def list_camera_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for files in self._camera_files.values() for name in files.camera_names))

    def read_cameras(self, index: int, settings: CameraSettings) -> tuple[CameraImage, ...]:
        scan_path = self.get_frame_files(index)[0]
        return self._camera_files[scan_path.parent].read_cameras(scan_name(scan_path), settings)


def read_scan_cameras(
    scan_path: str | Path, settings: CameraSettings | None = None, calibration_path: str | Path | None = None
) -> tuple[CameraImage, ...]:
    """Read the images that accompany the scan file `scan_path`, in the plain layout or one of KITTI's.

    `settings` selects the cameras and the reduced size at which they are decoded; None reads all at full size.
    `calibration_path` replaces the search for a calibration file.
    """
    files = CameraFiles.from_scan_directory(
        Path(scan_path).parent, Path(calibration_path) if calibration_path else None
    )
    return files.read_cameras(scan_name(scan_path), settings)
