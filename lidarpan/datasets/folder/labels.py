"""Reads the label files and the class list of the `folder` layout."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lidarpan.datasets.paths import resolve_child_path
from lidarpan.datasets.point_labels import get_file_size
from lidarpan.datasets.text_parsing import (
    check_box_units,
    is_number,
    parse_floats,
    read_text,
    split_fields,
    split_lines,
)
from lidarpan.errors import FileError
from lidarpan.io.scans import open_array, scan_name
from lidarpan.structures import Scan

_BOX_RANGE_MARGIN = 50.0
_BOX_LINE_FORMAT = "'x y z length width height yaw class', with decimal points and sizes above 0"
_COLUMN_INDEX_BY_NAME = {
    name: index
    for index, names in enumerate(
        ["x cx", "y cy", "z cz", "l dx length", "w dy width", "h dz height", "yaw heading heading_angle theta rz"]
    )
    for name in names.split()
}
_YAW_UNIT_REMEDY = "Set 'yaw_unit: degrees' in dataset.yaml, or 'yaw_unit: radians' if the value is intended."


class LabelFileIndex:
    """Locates the label files of `scan_paths`. Directory names and suffixes are matched case-insensitively."""

    def __init__(self, scan_paths: Iterable[Path]) -> None:
        self._label_directories = {
            scan_directory: resolve_child_path(scan_directory.parent, "labels")
            for scan_directory in {scan_path.parent for scan_path in scan_paths}
        }
        self._existing_paths = {
            (scan_directory, path.stem, path.suffix.lower()): path
            for scan_directory, label_directory in self._label_directories.items()
            for path in sorted(label_directory.glob("*.*"))
        }

    def find_label_file(self, scan_path: Path, suffix: str) -> Path | None:
        """Return the label file of `scan_path` with `suffix`, or None if it does not exist."""
        return self._existing_paths.get((scan_path.parent, scan_name(scan_path), suffix))

    def get_label_path(self, scan_path: Path, suffix: str) -> Path:
        """Return the existing label file of `scan_path` with `suffix`, or else the path where it is expected."""
        return (
            self.find_label_file(scan_path, suffix)
            or self._label_directories[scan_path.parent] / f"{scan_name(scan_path)}{suffix}"
        )


def _check_column_order(text: str, path: Path) -> None:
    """Reject a comment in `text` that names the box columns in another order, which would swap them silently."""
    for comment in re.findall(r"^#(.*)", text, re.MULTILINE):
        indices = [
            _COLUMN_INDEX_BY_NAME[word] for word in split_fields(comment.lower()) if word in _COLUMN_INDEX_BY_NAME
        ]
        if sorted(indices) == list(range(7)) and indices != sorted(indices):
            raise FileError(f"the header names the columns in another order. Expected {_BOX_LINE_FORMAT}.", path=path)


def read_boxes(path: Path, yaw_unit: str | None = None) -> tuple[np.ndarray, list[str]]:
    """Return the (M, 7) float64 geometry and the class names of the boxes in the text file `path`.

    `yaw_unit` is the file's unit, "radians" or "degrees". None is radians, but rejects values that look like degrees.
    """
    rows = []
    names = []
    text = read_text(path)
    _check_column_order(text, path)
    for line_number, line in split_lines(text):
        fields = split_fields(line.partition("#")[0], 7)
        rows.append(parse_floats(fields[:7], [7], path, line_number, _BOX_LINE_FORMAT))
        name = "".join(fields[7:]).strip("'")
        words = name.split()
        has_extra_column = re.search("[,;\t]", name) or (len(words) > 1 and any(map(is_number, words)))
        if min(rows[-1][3:6]) <= 0 or not words or has_extra_column:
            raise FileError(f"expected {_BOX_LINE_FORMAT}. Correct or remove the line.", path=path, line=line_number)
        names.append(" ".join(words))
    geometry = np.array(rows, np.float64).reshape(-1, 7)
    check_box_units(geometry[:, 3:6], None if yaw_unit else geometry[:, 6], path, _YAW_UNIT_REMEDY)
    if yaw_unit == "degrees":
        geometry[:, 6] = np.radians(geometry[:, 6])
    return geometry, names


def shift_boxes_to_scan_origin(geometry: np.ndarray, scan: Scan, path: Path) -> np.ndarray:
    """Translate (M, 7) `geometry` from file coordinates to those of `scan.points`, as float32. Errors name `path`."""
    if scan.origin is not None and len(geometry):
        geometry = geometry - [*scan.origin, 0, 0, 0, 0]
        max_range = np.nanmax(abs(scan.points[:, :3])) + _BOX_RANGE_MARGIN
        if (abs(geometry[:, :3]).max(axis=1) > max_range).all():
            raise FileError(
                f"no box is near its scan, which lies around {np.round(scan.origin).tolist()}. "
                "Give boxes in the scan file's coordinates, in meters even if it uses feet.",
                path=path,
            )
    return geometry.astype(np.float32)


def count_point_labels(path: Path) -> float:
    """Return the label count of the .label or .npy file `path`. It is fractional if a .label file is truncated."""
    size = get_file_size(path)
    if path.suffix.lower() == ".label":
        return size / 4
    labels = open_array(path)
    if labels.dtype.kind not in "iu" or not labels.ndim or labels.shape[1:] not in ((), (1,), (2,)):
        raise FileError(
            f"{labels.dtype} of shape {labels.shape}. Save integers: (N,) classes, or (N, 2) with instances.", path=path
        )
    return len(labels)


def read_point_labels(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N,) int64 class ids and instance ids in the .label or .npy file `path`. Instance 0 means none."""
    if path.suffix.lower() == ".label":
        raw_labels = np.fromfile(path, "<u4").astype(np.int64)
        return raw_labels & 0xFFFF, raw_labels >> 16
    labels = np.array(open_array(path), np.int64)
    labels = labels[:, None] if labels.ndim == 1 else labels
    return labels[:, 0], labels[:, 1] if labels.shape[1] == 2 else np.zeros(len(labels), np.int64)
