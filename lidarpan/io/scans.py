"""Reading and writing scan files, and conversion of point arrays."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.typing import ArrayLike

from lidarpan.errors import FileError, InputError
from lidarpan.io.bags.paths import is_bag
from lidarpan.io.columns import (
    has_plausible_coordinates,
    infer_column_count,
    infer_prime_column_count,
    subsample_values,
)
from lidarpan.io.fields import build_scan_from_columns, build_scan_from_fields, check_point_limit
from lidarpan.io.las.points import read_las
from lidarpan.io.origins import assign_sensor
from lidarpan.io.pcd import read_pcd
from lidarpan.io.ply import read_ply
from lidarpan.io.point_features import append_features
from lidarpan.io.text import read_text
from lidarpan.structures import Scan, Sensor
from lidarpan.structures.point_features import BASE_COLUMNS
from lidarpan.utils.filesystem import write_atomically

NUSCENES_SENSOR = Sensor(forward="y", height=1.84, carrier=(2.2, 1.0))
NPY_PARSE_ERRORS = (ValueError, OverflowError, SyntaxError, TokenError, TypeError)
"""The exceptions that NumPy raises for a malformed .npy header."""

_MAX_NPY_COLUMNS = 64
"""A wider array is more likely transposed than a table of point attributes."""
_TEXT_BYTES = bytes(range(32, 127)) + b"\t\r\n"


def _build_read_error(path: Path, error: OSError) -> InputError:
    return FileError(f"cannot be read ({error.strerror}). Check the path and its permissions.", path=path)


def _validate_point_array(points: np.ndarray, source: object) -> None:
    if points.ndim != 2 or not 3 <= points.shape[1] <= 5 or points.dtype.kind not in "fiu":
        raise InputError(
            f"expected numbers of shape (N, 3 to 5), not {points.dtype} of shape {points.shape}. "
            "Give one row for each point: x, y, z, then optionally intensity and time lag.",
            source=source,
        )
    check_point_limit(len(points), source)


def _build_scan(
    points: np.ndarray, source: object, intensity_max: float | None, feature_names: Sequence[str] = ()
) -> Scan:
    if points.dtype.names and points.ndim:
        numeric_fields = [name for name in points.dtype.names if points.dtype[name].kind in "fiu"]
        check_point_limit(points.size, source)
        return build_scan_from_fields(
            {name: points.reshape(-1)[name] for name in numeric_fields},
            source,
            intensity_max,
            feature_names=feature_names,
        )
    if feature_names:
        column_names = [*BASE_COLUMNS, *feature_names]
        if points.shape[1:] != (len(column_names),):
            raise InputError(
                f"expected shape (N, {len(column_names)}), not {points.shape}. "
                f"Give one row for each point: {', '.join(column_names)}.",
                source=source,
            )
        base_points, features = np.split(points, [len(BASE_COLUMNS)], axis=1)
        return append_features(_build_scan(base_points, source, intensity_max), list(features.T), feature_names)
    _validate_point_array(points, source)
    return build_scan_from_columns(list(points.T), source, intensity_max)


def scan_from_array(array: ArrayLike, *, intensity_max: float | None = None, feature_names: Sequence[str] = ()) -> Scan:
    """Build a scan from a copy of the (N, 3 to 5) `array`: x, y, z in meters, then optionally intensity and time lag.

    The fields of a structured array are matched by name. `intensity_max` maps to intensity 1; None estimates it.
    With K `feature_names`, a plain array must be (N, 5 + K).
    """
    try:
        points = np.asarray(array)
    except ValueError as error:
        raise InputError("the points: rows differ in length. Give an (N, 3 to 5) array.") from error
    return _build_scan(points, "the points", intensity_max, feature_names)


@np.errstate(invalid="ignore")  # arbitrary bytes may decode to signaling NaNs
def _detect_column_count(path: Path, file_size: int, columns: int | None, default_count: int) -> int:
    """Return the column count of the headerless file at `path`, after checking on a subsample that it is a scan."""
    content = np.memmap(path, np.uint8, mode="r")
    all_values = content[: file_size // 4 * 4].view("<f4")
    values = subsample_values(all_values) if columns is None else np.array(all_values[: columns * 10_000])
    inferred_count = columns or infer_column_count(values) or infer_prime_column_count(all_values)
    has_text_header = file_size >= 16 and not bytes(content[:80][-48:]).strip(_TEXT_BYTES)
    if has_text_header or not has_plausible_coordinates(values, inferred_count or default_count):
        raise FileError(
            "not a scan. A .bin file holds only little-endian float32 x, y, z and intensity. "
            "Save float64 points as .npy, and give a file of another format its own suffix.",
            path=path,
        )
    check_point_limit(len(all_values) // (inferred_count or default_count), path)
    if inferred_count is None and any(
        file_size % (4 * candidate_count) == 0 for candidate_count in {4, 5} - {default_count}
    ):
        raise FileError("cannot tell whether a point has 4 or 5 columns. Pass `columns=4` or `columns=5`.", path=path)
    if columns is None and inferred_count not in (None, 4, 5):
        raise FileError(
            f"a point seems to have {inferred_count} columns, not 4 or 5. "
            f"If it does, and they start with x, y, z, pass `columns={inferred_count}`.",
            path=path,
        )
    return inferred_count or default_count


def _read_bin(
    path: Path, intensity_max: float | None, columns: int | None = None, feature_names: Sequence[str] = ()
) -> Scan:
    file_size = path.stat().st_size
    has_nuscenes_suffix = _get_suffix(path) == ".pcd.bin"
    if columns is not None and columns < 3:
        raise InputError(f"`columns` must be at least 3, for x, y and z, not {columns}.")
    if columns is None or intensity_max is None:
        columns = _detect_column_count(path, file_size, columns, default_count=5 if has_nuscenes_suffix else 4)
    check_point_limit(file_size // (4 * columns), path)
    if file_size % (4 * columns):
        raise FileError(
            f"truncated: {file_size:,} bytes are not a whole number of points of {columns} float32 columns. "
            "Copy the file again, or pass `columns` if it has another number.",
            path=path,
        )
    points = np.fromfile(path, "<f4").reshape(-1, columns)
    if feature_names:
        return _build_scan(points, path, intensity_max, feature_names)
    if columns == 5 and (has_nuscenes_suffix or _has_nuscenes_rings(points)):
        scan = _build_scan(points[:, :4], path, 255 if intensity_max is None else intensity_max)
        return replace(scan, sensor=scan.sensor or NUSCENES_SENSOR)
    return _build_scan(points if columns <= 5 else points[:, :4], path, intensity_max)


def _has_nuscenes_rings(points: np.ndarray) -> bool:
    """Return whether column 4 of `points` cycles through 32 ring indices, which identifies a renamed nuScenes file."""
    return len(points) % 32 == 0 and bool(
        (points[:, 4].reshape(-1, 32) == np.arange(32)).all() and points[:, 3].max() > 2
    )


def open_array(path: Path) -> np.ndarray:
    """Memory-map the .npy file at `path`. This allocates nothing, whatever shape the header declares."""
    try:
        with np.errstate(over="ignore"):
            return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise _build_read_error(path, error) from error
    except NPY_PARSE_ERRORS as error:
        raise FileError(
            "truncated, or not a NumPy array of numbers. Copy the file again, or write it with numpy.save.", path=path
        ) from error


def _read_npy(
    path: Path, intensity_max: float | None, columns: int | None = None, feature_names: Sequence[str] = ()
) -> Scan:
    points = open_array(path)
    if not feature_names and points.ndim == 2 and 5 < points.shape[1] <= _MAX_NPY_COLUMNS:
        if columns != points.shape[1]:
            raise FileError(
                f"expected shape (N, 3 to 5), not {points.shape}. If the columns start with x, y, z and "
                f"intensity, pass `columns={points.shape[1]}`; the rest are then ignored.",
                path=path,
            )
        points = points[:, :4]
    if not points.size:
        raise FileError("the array is empty. Give a scan with at least one point.", path=path)
    return _build_scan(np.asarray(points), path, intensity_max, feature_names)


READERS: dict[str, Callable[..., Scan]] = {
    ".pcd.bin": _read_bin,
    ".bin": _read_bin,
    ".npy": _read_npy,
    ".pcd": read_pcd,
    ".ply": read_ply,
    ".las": read_las,
    ".laz": read_las,
    **dict.fromkeys((".csv", ".tsv", ".xyz", ".pts", ".asc", ".txt"), read_text),
}
"""Readers by lower-case suffix. Each takes the path, `intensity_max` and `feature_names`; two take `columns`."""


def _get_suffix(path: Path) -> str:
    return max((suffix for suffix in READERS if path.name.lower().endswith(suffix)), key=len, default=path.suffix)


def scan_name(path: str | Path) -> str:
    """Return the file name of `path` without its suffix, which for nuScenes is all of `.pcd.bin`."""
    path = Path(path)
    return path.name[: len(path.name) - len(_get_suffix(path))] or path.name


def read_scan(
    path: str | Path,
    *,
    columns: int | None = None,
    intensity_max: float | None = None,
    sensor: Sensor | None = None,
    feature_names: Sequence[str] = (),
) -> Scan:
    """Read every point of the scan file at `path`, in file order.

    `columns` is the number of values per point in a .bin file, or in a .npy file with more than 5. `intensity_max` is
    the intensity that maps to 1. Each is inferred if None; with both given, the content is not inspected. `sensor`
    overrides the file's mounting. `feature_names` are read from the fields of those names; a file without names must
    have them after the five standard columns.
    """
    path = Path(path)
    try:
        if path.is_dir():
            raise FileError(f"this is a directory. Give the scan files in it, such as {path / '*.bin'}.", path=path)
        if not path.is_file():
            raise FileError("no such file. Check the path.", path=path)
        if is_bag(path):
            raise FileError("a recording, not one scan. 'lidarpan infer --write pcd' writes out its clouds.", path=path)
        if _get_suffix(path) not in READERS:
            raise FileError(f"not a scan format that can be read. Give one of: {', '.join(READERS)}.", path=path)
        if not path.stat().st_size:
            raise FileError("the file is empty. Copy or record it again.", path=path)
        reader = READERS[_get_suffix(path)]
        options = {"columns": columns} if reader in (_read_bin, _read_npy) else {}
        scan = reader(path, intensity_max, feature_names=feature_names, **options)
    except OSError as error:
        raise _build_read_error(path, error) from error
    return scan if sensor is None else assign_sensor(scan, sensor)


def write_scan(path: str | Path, points: np.ndarray) -> None:
    """Write (N, 3 to 5) `points` to `path` as float32: unchanged to .npy, or as KITTI's x, y, z, intensity to .bin."""
    path = Path(path)
    _validate_point_array(points, path)
    if _get_suffix(path) not in (".bin", ".npy"):
        raise FileError(
            f"a scan cannot be written as '{_get_suffix(path)}'. End the name with .bin or .npy.", path=path
        )
    if _get_suffix(path) == ".bin" and points[:, 4:].any():
        raise FileError("a .bin file has no column for the time lag of sweeps. End the name with .npy.", path=path)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if _get_suffix(path) == ".npy":
            np.save(file, points.astype("<f4"))
        else:
            kitti_points = np.zeros((len(points), 4), "<f4")
            kitti_points[:, : points.shape[1]] = points[:, :4]
            file.write(kitti_points.data)
