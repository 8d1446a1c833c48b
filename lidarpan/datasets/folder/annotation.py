"""Moves the boxes of a dataset in the `folder` layout to an annotation tool and back."""

import math
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from lidarpan.datasets.folder.box_files import format_cuboids
from lidarpan.datasets.folder.editing import EditableDataset, is_same_cuboid, translate_cuboids
from lidarpan.datasets.folder.model_labels import ModelLabeledFrame
from lidarpan.datasets.text_parsing import check_box_units
from lidarpan.errors import FileError, InputError, OutputConflictError
from lidarpan.io.annotations import cvat, labelcloud, sustechpoints
from lidarpan.io.annotations.cuboids import AnnotatedFrame, Cuboid, write_cloud
from lidarpan.io.scans import read_scan
from lidarpan.structures.taxonomy import normalize_class_name
from lidarpan.utils.filesystem import create_staging_directory, write_atomically
from lidarpan.utils.outputs import check_replaceable, publish_file

TOOLS = {"sustechpoints": sustechpoints, "labelcloud": labelcloud, "cvat": cvat}
"""Each module has `CLOUD_DIRECTORY`, `is_project`, `read_frames` and `write_frames`."""
MAX_COMPRESSION_RATIO = 200
MIN_UNPACK_LIMIT = 512 * 2**20
"""A zip file may unpack to this many bytes, or to `MAX_COMPRESSION_RATIO` times its size if that is more."""
BOX_TOLERANCE = 5e-5
_CVAT_ROUNDING_ERROR = 0.005
"""Datumaro, which reads and writes CVAT's files, rounds every value to two decimals."""
_ELONGATED_ASPECT_RATIO = 1.5


@dataclass(frozen=True)
class ImportReport:
    """The frame names of an import."""

    written_names: list[str]
    unchanged_names: list[str]
    """Frames whose boxes equal those in the dataset. Their files are not touched."""


def _select_uncertain_frames(dataset: EditableDataset, max_count: int) -> list[str]:
    frames = {name: ModelLabeledFrame(dataset.root, name) for name in dataset.scan_paths}
    errors_by_name = {
        name: frame.read_record().expected_errors for name, frame in frames.items() if frame.has_uncorrected_labels()
    }
    if not errors_by_name:
        raise FileError("`top` selects uncorrected model-labelled frames, and there are none.", path=dataset.root)
    return sorted(sorted(errors_by_name, key=lambda name: -errors_by_name[name])[:max_count])


def export_boxes(dataset_path: str | Path, output_path: str | Path, tool: str, *, top: int | None = None) -> list[str]:
    """Write the scans and boxes of the dataset at `dataset_path` for `tool`, one of `TOOLS`. Returns the frame names.

    `output_path` is a new or empty directory, or a .zip file. `top` selects that many uncorrected model-labelled
    frames, those with the most expected errors.
    """
    if tool not in TOOLS:
        raise InputError(f"`tool` must be one of {', '.join(TOOLS)}, not '{tool}'.")
    if top is not None and top < 1:
        raise InputError(f"`top` must be at least 1, not {top}.")
    dataset = EditableDataset(Path(dataset_path))
    if not dataset.scan_paths:
        raise FileError(
            "no scans in points/. Give a dataset, such as inference writes with `formats=['dataset']`.",
            path=dataset_path,
        )
    output_path = Path(output_path).expanduser().resolve()
    is_zip = output_path.suffix.lower() == ".zip"
    if is_zip:
        check_replaceable(output_path)
    elif output_path.exists() and (not output_path.is_dir() or any(output_path.iterdir())):
        raise OutputConflictError("is not empty, and may hold corrections. Give a new `output_path`.", path=output_path)
    names = list(dataset.scan_paths) if top is None else _select_uncertain_frames(dataset, top)
    with create_staging_directory(output_path.parent, output_path.name) as staging_directory:
        project_root = staging_directory / "project"
        frames = []
        for name in names:
            scan = dataset.read_scan(name)
            write_cloud(project_root / TOOLS[tool].CLOUD_DIRECTORY / f"{name}.pcd", scan.points)
            frames.append(AnnotatedFrame(name, translate_cuboids(dataset.read_cuboids(name) or [], scan.origin, -1)))
        box_names = [cuboid.name for frame in frames for cuboid in frame.cuboids]
        TOOLS[tool].write_frames(
            project_root, frames, list(dict.fromkeys([*(dataset.settings.things or ()), *box_names]))
        )
        if is_zip:
            publish_file(Path(shutil.make_archive(str(project_root), "zip", project_root)), output_path)
        else:
            project_root.replace(output_path)
    return names


@contextmanager
def _open_project(path: Path) -> Iterator[Path]:
    """Yield the directory `path`, or a temporary directory with the content of the zip file `path`."""
    if path.is_dir():
        yield path
        return
    with TemporaryDirectory() as directory:
        try:
            with zipfile.ZipFile(path) as archive:
                limit = max(MIN_UNPACK_LIMIT, MAX_COMPRESSION_RATIO * path.stat().st_size)
                if sum(member.file_size for member in archive.infolist()) > limit:
                    raise FileError(f"unpacks to over {limit:,} bytes. Unpack it, and give the directory.", path=path)
                archive.extractall(directory)
        except (FileNotFoundError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise FileError("not a directory or a readable zip file. Give the tool's export.", path=path) from error
        entries = list(Path(directory).iterdir())
        is_nested = len(entries) == 1 and any(module.is_project(entries[0]) for module in TOOLS.values())
        yield entries[0] if is_nested else Path(directory)


def _read_project(root: Path, path: Path) -> tuple[str, list[AnnotatedFrame]]:
    """Return the tool and the frames of the project in the directory `root`. Errors name `path`."""
    tool = next((name for name, module in TOOLS.items() if module.is_project(root)), "")
    frames = list(TOOLS[tool].read_frames(root)) if tool else []
    if not frames:
        raise FileError(
            "no annotations here. Give the directory that holds label/ (SUSTechPOINTS), labels/ and pointclouds/ "
            "(labelCloud), or ds0/ann/ or annotations/ (CVAT).",
            path=path,
        )
    names = set[str]()
    for frame in frames:
        if frame.name in names:
            raise FileError(f"two frames are named '{frame.name}'. Rename one.", path=path)
        names.add(frame.name)
        check_box_units(np.array([cuboid.size for cuboid in frame.cuboids]).reshape(-1, 3), None, path / frame.name, "")
    return tool, frames


def _find_elongated_classes(dataset: EditableDataset) -> set[str]:
    ratios_by_class: dict[str, list[float]] = {}
    for name in dataset.scan_paths:
        for cuboid in dataset.read_cuboids(name) or ():
            ratios_by_class.setdefault(normalize_class_name(cuboid.name), []).append(cuboid.size[0] / cuboid.size[1])
    return {name for name, ratios in ratios_by_class.items() if median(ratios) > _ELONGATED_ASPECT_RATIO}


def _align_length_axis(cuboid: Cuboid, elongated_classes: set[str]) -> Cuboid:
    """Return `cuboid` with its long side as its length if it is in `elongated_classes`. CVAT allows either side."""
    length, width, height = cuboid.size
    if normalize_class_name(cuboid.name) not in elongated_classes or width < _ELONGATED_ASPECT_RATIO * length:
        return cuboid
    yaw = math.remainder(cuboid.geometry[6] + math.pi / 2, math.tau)
    return replace(cuboid, geometry=(*cuboid.center, width, length, height, yaw))


def _get_tolerance(tool: str, frame: AnnotatedFrame) -> float:
    """Return the largest change, in meters and radians, of a box in `frame` that was not edited in `tool`."""
    values = np.array([cuboid.geometry[:6] for cuboid in frame.cuboids])
    is_rounded = tool == "cvat" and np.array_equal(values, values.round(2))
    return BOX_TOLERANCE + (_CVAT_ROUNDING_ERROR if is_rounded else 0)


def _merge_cuboids(
    imported: Sequence[Cuboid], previous: Sequence[Cuboid], elongated_classes: set[str], tolerance: float
) -> list[Cuboid]:
    """Return `imported`, with each box replaced by the one in `previous` that equals it within `tolerance`."""
    return [
        next((other for other in previous if is_same_cuboid(cuboid, other, tolerance)), None)
        or _align_length_axis(cuboid, elongated_classes)
        for cuboid in imported
    ]


def import_boxes(project_path: str | Path, dataset_path: str | Path, *, overwrite: bool = False) -> ImportReport:
    """Write the boxes of the tool's directory or zip file `project_path` to the dataset at `dataset_path`.

    A frame that the dataset lacks is added with its scan. A box file is replaced only if it is as a model wrote it, or
    if `overwrite` is set; otherwise `OutputConflictError` is raised before anything is written.
    """
    project_path = Path(project_path).expanduser()
    dataset = EditableDataset(Path(dataset_path))
    with _open_project(project_path) as project_root:
        tool, frames = _read_project(project_root, project_path)
        elongated_classes = _find_elongated_classes(dataset) if tool == "cvat" else set()
        yaw_scale = math.degrees(1) if dataset.settings.yaw_unit == "degrees" else 1.0
        updates = []
        report = ImportReport([], [])
        for frame in frames:
            previous = dataset.read_cuboids(frame.name)
            if frame.name in dataset.scan_paths:
                cuboids = translate_cuboids(frame.cuboids, _find_export_origin(dataset, frame), 1)
                frame = replace(frame, scan_path=None)
            else:
                _check_new_frame(dataset, frame, project_path)
                cuboids = frame.cuboids
            cuboids = _merge_cuboids(cuboids, previous or [], elongated_classes, _get_tolerance(tool, frame))
            if previous is not None and len(cuboids) == len(previous) and set(cuboids) == set(previous):
                report.unchanged_names.append(frame.name)
                continue
            if previous is not None and not (
                overwrite or ModelLabeledFrame(dataset.root, frame.name).is_unmodified("boxes")
            ):
                raise OutputConflictError(
                    "is not model-labelled, or was corrected, and the imported boxes differ. Remove that frame from "
                    "the import, or pass `overwrite=True` to replace its boxes.",
                    path=dataset.get_box_path(frame.name),
                )
            text = format_cuboids(cuboids, f"imported from {tool}", yaw_scale)
            updates.append((replace(frame, cuboids=cuboids), previous or [], text))

        dataset.register_classes([cuboid.name for frame, _, _ in updates for cuboid in frame.cuboids])
        for frame, previous, text in updates:
            dataset.update_point_labels(frame.name, previous, frame.cuboids)
            with write_atomically(dataset.get_box_path(frame.name)) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")
            if frame.scan_path is not None:
                with write_atomically(dataset.scan_directory / frame.scan_path.name) as temporary_path:
                    shutil.copyfile(frame.scan_path, temporary_path)
            report.written_names.append(frame.name)
    return report


def _find_export_origin(dataset: EditableDataset, frame: AnnotatedFrame) -> tuple[float, float, float] | None:
    """Return the offset that `export_boxes` subtracted from `frame`, or None if its boxes are in file coordinates."""
    origin = dataset.read_scan(frame.name).origin
    if origin is None or frame.scan_path is None or not frame.scan_path.is_file():
        return origin
    return origin if read_scan(frame.scan_path).origin is None else None


def _check_new_frame(dataset: EditableDataset, frame: AnnotatedFrame, project_path: Path) -> None:
    if frame.scan_path is None or not frame.scan_path.is_file():
        raise FileError(
            f"the frame '{frame.name}' has no scan here or in {dataset.root}. Give the dataset that it came from.",
            path=project_path,
        )
    if dataset.has_point_labels or dataset.has_split_directories:
        raise FileError(
            f"has no frame '{frame.name}', and cannot take one without point labels or a split. "
            "Import into a new directory.",
            path=dataset.root,
        )
