"""Reads and validates files with one label per point."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from lidarpan.errors import FileError

IGNORED_CLASS_NAMES = ("unlabeled", "unlabelled", "ignore")
"""Names in a user's class list that are not classes."""
UNKNOWN_CLASS = -2
"""Marks an id without a class in a lookup table from raw ids to native classes."""


def get_file_size(path: Path) -> int:
    """Return the size of `path` in bytes. Raises `InputError` if it is inaccessible."""
    try:
        return path.stat().st_size
    except OSError as error:
        raise FileError(f"{error.strerror}. Restore it, or leave its scene out of the split.", path=path) from error


def check_label_count(label_path: Path, label_count: float, scan_path: Path, point_count: int) -> None:
    """Raise `InputError`, naming `label_path` and `scan_path`, unless `label_count` equals `point_count`."""
    if label_count != point_count:
        raise FileError(
            f"{label_count:.12g} labels for the {point_count} points of {scan_path}. Restore both files.",
            path=label_path,
        )


def count_scan_points(scan_path: Path, column_count: int) -> int:
    """Return the point count of `scan_path`, a file of `column_count` float32 values per point, from its size alone."""
    point_count, remainder = divmod(get_file_size(scan_path), 4 * column_count)
    if remainder or not point_count:
        raise FileError(
            f"empty or cut short; a point is {column_count} float32 values. Restore the file.", path=scan_path
        )
    return point_count


def read_binary_labels(path: Path, dtype: str, scan_path: Path, point_count: int) -> np.ndarray:
    """Read (point_count,) labels of `dtype` from the headerless file `path`. `scan_path` is named in errors."""
    check_label_count(path, get_file_size(path) / np.dtype(dtype).itemsize, scan_path, point_count)
    return np.fromfile(path, dtype)


def read_npz_labels(path: Path, scan_path: Path, point_count: int) -> np.ndarray:
    """Read (point_count,) int64 labels from the array `data` of the .npz file `path`.

    `scan_path` is named in errors.
    """
    try:
        with path.open("rb") as file:
            values = np.load(file)["data"].astype(np.int64).ravel()
    except (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError("not a .npz file with the array 'data'. Unpack or write it again.", path=path) from error
    check_label_count(path, len(values), scan_path, point_count)
    return values


def build_id_table(class_by_id: dict[int, int]) -> np.ndarray:
    """Return an int32 table for `map_class_ids` from `class_by_id`, which maps raw ids >= -1 to native classes."""
    table = np.full(max(class_by_id, default=0) + 4, UNKNOWN_CLASS, np.int32)
    table[np.array(list(class_by_id), np.intp) + 2] = list(class_by_id.values())
    return table


def map_class_ids(ids: np.ndarray, table: np.ndarray, path: Path, remedy: str) -> np.ndarray:
    """Map (N,) raw `ids` to (N,) int32 native classes with `table`.

    An unknown id raises an `InputError` that names `path` and ends with `remedy`.
    """
    classes = table.take(np.add(ids, 2, dtype=np.intp), mode="clip")
    if classes.min(initial=0) == UNKNOWN_CLASS:
        raise FileError(f"unknown class id {ids[classes.argmin()]}. {remedy}", path=path)
    return classes


def assign_instance_ids(keys: np.ndarray, object_mask: np.ndarray) -> np.ndarray:
    """Return (N,) int32 ids: 1, 2, ... for the distinct (N,) `keys` where `object_mask` is set, and 0 elsewhere."""
    instance = np.zeros(len(keys), np.int32)
    instance[object_mask] = np.unique(keys[object_mask], return_inverse=True)[1] + 1
    return instance
