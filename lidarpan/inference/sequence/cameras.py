"""Finds the images of scan files and bags. It is imported only by runs that read images."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from lidarpan.datasets.calibration_files import DEFAULT_CAMERA_NAME, read_calibrations
from lidarpan.datasets.camera_files import CameraFiles
from lidarpan.errors import FileError, InputError
from lidarpan.inference.sequence.reading import ReadOptions
from lidarpan.io.images import read_camera
from lidarpan.io.scans import scan_name
from lidarpan.structures import CameraImage

if TYPE_CHECKING:
    from lidarpan.io.bags.cameras import BagCameras
    from lidarpan.io.bags.reader import Bag


def _parse_sources(options: ReadOptions) -> list[tuple[str | None, str]]:
    """Return the camera name, or None, and the path or topic of each [NAME=]SOURCE in `options.camera_sources`."""
    sources: list[tuple[str | None, str]] = []
    for argument in map(str, options.camera_sources):
        name, separator, source = argument.partition("=")
        sources.append((name, source) if separator and not Path(argument).exists() else (None, argument))
    return sources


def _is_selected(name: str, options: ReadOptions) -> bool:
    """Return whether the camera `name` is read. An explicit one always is; the predictor reports it if it is unused."""
    return bool(options.camera_sources) or options.camera_settings is None or options.camera_settings.is_selected(name)


def _check_distinct_names(names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise InputError(f"the cameras are named {names}. Give `camera_sources` distinct names, as NAME=SOURCE.")


def _build_no_images_error(path: Path, options: ReadOptions, remedy: str) -> FileError:
    names = options.camera_settings and options.camera_settings.names
    cameras = f" of the cameras {', '.join(names)}" if names else ""
    reason = ", and the model is camera-only" if options.is_camera_only else ""
    return FileError(f"no images{cameras} were found{reason}. {remedy}", path=path)


class ScanCameras:
    """Reads the images of scan files: from `options.camera_sources`, or else from the directories beside the scans."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        sources = [(name, Path(source).expanduser()) for name, source in _parse_sources(options)]
        names = []
        for name, path in sources:
            if not path.exists():
                raise FileError("no such image or directory of images. Check `camera_sources`.", path=path)
            names.append(name or (DEFAULT_CAMERA_NAME if len(sources) == 1 and path.is_file() else path.resolve().stem))
        _check_distinct_names(names)
        self._sources = dict(zip(names, (path for _, path in sources), strict=True))
        self.has_image_files = any(map(Path.is_file, self._sources.values()))
        """Whether a source is one image, which belongs to a single scan."""
        self._get_files = lru_cache(maxsize=1)(self._find_files)

    def _find_files(self, scan_directory: Path) -> CameraFiles:
        files = CameraFiles.from_scan_directory(scan_directory, self._options.calibration_file)
        return replace(files, image_directories=self._sources) if self._sources else files

    def _find_images(self, scan_path: Path) -> dict[str, Path]:
        files = self._get_files(scan_path.parent)
        return {
            name: path
            for name, source in files.image_directories.items()
            if _is_selected(name, self._options)
            and (path := source if source.is_file() else files.find_image(name, scan_name(scan_path)))
        }

    def list_images(self, scan_paths: Iterable[Path]) -> Iterator[Path]:
        """Yield the image files of `scan_paths`."""
        for scan_path in scan_paths:
            yield from self._find_images(scan_path).values()

    def check_images(self, scan_paths: list[Path]) -> None:
        """Raise `InputError` if images are required, but none of the sequence `scan_paths` has one."""
        scan_paths = list(filter(Path.is_file, scan_paths))  # a missing scan has its own error
        if scan_paths and self._options.requires_images and next(self.list_images(scan_paths), None) is None:
            remedy = (
                f"Name each image after its scan, such as images/CAMERA/{scan_name(scan_paths[0])}.jpg beside the "
                "scans' directory, or give `camera_sources`."
            )
            path = scan_paths[0] if len(scan_paths) == 1 else scan_paths[0].parent
            raise _build_no_images_error(path, self._options, remedy)

    def read_cameras(self, scan_path: Path) -> tuple[CameraImage, ...]:
        """Return the cameras of `scan_path`, calibrated against the coordinates in that file."""
        files = self._get_files(scan_path.parent)
        return tuple(
            read_camera(path, files.read_calibration(name, scan_name(scan_path)), self._options.min_image_width)
            for name, path in self._find_images(scan_path).items()
        )


def open_bag_cameras(bag: "Bag", options: ReadOptions, compensate_motion: bool) -> "BagCameras":
    """Return a reader of the cameras of `bag` that `options` selects. `compensate_motion` is as in `BagCameras`."""
    from lidarpan.io.bags.camera_topics import find_camera_topics
    from lidarpan.io.bags.cameras import BagCameras

    cameras = find_camera_topics(bag.topics, _parse_sources(options), bag.path)
    cameras = [camera for camera in cameras if _is_selected(camera.name, options)]
    names = [camera.name for camera in cameras]
    _check_distinct_names(names)
    if options.requires_images and not cameras:
        raise _build_no_images_error(bag.path, options, "Record them, or give `camera_sources` as NAME=TOPIC.")
    calibrations = {}
    if path := options.calibration_file:
        calibrations = read_calibrations(path)
        if len(names) == len(calibrations) == 1:
            calibrations = dict(zip(names, calibrations.values(), strict=True))
        if calibrations.keys().isdisjoint(names):
            raise FileError(
                f"it has the cameras {', '.join(calibrations)}, but {bag.path} has {', '.join(names)}. "
                "Match them with `camera_sources`, as NAME=TOPIC.",
                path=path,
            )
    return BagCameras(bag, cameras, calibrations, options.min_image_width, compensate_motion)
