"""The Point Cloud Library's .pcd files.

Only pypcd4's LZF codec is used. Its reader rejects `COUNT 0` and tabs, and is slower on ascii and compressed files.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lidarpan.errors import FileError, InputError, MissingDependencyError
from lidarpan.io.fields import build_scan_from_fields, check_declared_count, select_fields
from lidarpan.io.origins import Position
from lidarpan.io.point_features import reject_packed_colors, select_feature_fields
from lidarpan.io.records import MAX_HEADER_BYTES, iterate_header_lines, map_body, write_records
from lidarpan.io.tables import read_table
from lidarpan.structures import Scan

MAX_MOUNT_OFFSET = 5.0
"""Meters. A viewpoint within this distance may be the sensor's offset on the ego, with points in the sensor frame."""
_MAX_LZF_RATIO = 88
"""Three bytes of LZF decompress to at most 264."""


@dataclass(frozen=True)
class _Field:
    dtype: np.dtype
    count: int
    column: int
    """The index of the field's first value within a point."""
    offset: int
    """The field's byte offset within a point."""


@dataclass(frozen=True)
class _Header:
    fields: dict[str, _Field]
    """Only the fields that a scan uses."""
    column_count: int
    point_size: int
    point_count: int
    viewpoint: Position
    heading: float
    encoding: str


def _compute_heading(quaternion: list[str]) -> float:
    """Return the yaw of the unnormalized w, x, y, z `quaternion`. Tilt is ignored, because a map frame is level."""
    if len(quaternion) != 4:
        return 0.0
    w, x, y, z = map(float, quaternion)
    heading = math.atan2(2 * (w * z + x * y), w * w + x * x - y * y - z * z)
    return heading if math.isfinite(heading) else 0.0


def _parse_header(entries: dict[str, list[str]], path: Path, feature_names: Sequence[str]) -> _Header:
    names = entries.get("FIELDS") or entries["COLUMNS"]
    sizes = entries.get("SIZE", ["4"] * len(names))
    type_codes = entries.get("TYPE", ["F"] * len(names))
    counts = [int(count) for count in entries.get("COUNT", ["1"] * len(names))]
    fields: dict[str, _Field] = {}
    column = offset = 0
    for name, size, type_code, count in zip(names, sizes, type_codes, counts, strict=True):
        if type_code.lower() not in ("f", "i", "u") or size not in ("1", "2", "4", "8") or count < 0:
            raise ValueError
        if count:
            fields.setdefault(name, _Field(np.dtype(f"<{type_code.lower()}{size}"), count, column, offset))
        column = column + count
        offset = offset + count * int(size)
    # Some writers leave WIDTH at 0, and old ones give no POINTS.
    point_count = (
        int(entries["POINTS"][0]) if "POINTS" in entries else int(entries["WIDTH"][0]) * int(entries["HEIGHT"][0])
    )
    pose = entries.get("VIEWPOINT", ["0"] * 3)
    x, y, z = map(float, pose[:3])
    heading = _compute_heading(pose[3:7]) if math.hypot(x, y) > MAX_MOUNT_OFFSET else 0.0
    if offset > MAX_HEADER_BYTES or not math.isfinite(x + y + z):
        raise ValueError
    feature_fields = select_feature_fields(fields, feature_names, path)
    if entries["DATA"][0].lower() == "ascii":
        reject_packed_colors(feature_fields, path)
    selected_fields = {name: fields[name] for name in (*select_fields(fields, path).values(), *feature_fields)}
    return _Header(selected_fields, column, offset, point_count, (x, y, z), heading, entries["DATA"][0].lower())


def _read_header(file: BinaryIO, path: Path, feature_names: Sequence[str] = ()) -> _Header:
    entries = {}
    for key, *values in iterate_header_lines(file, path):
        entries[key.upper()] = values
        if key.upper() == "DATA":
            break
    else:
        raise FileError(
            "truncated, or not a PCD file: no header ends with DATA. "
            "Export it again, or give a file of another format its own suffix.",
            path=path,
        )
    try:
        return _parse_header(entries, path, feature_names)
    except InputError:
        raise
    except (LookupError, ValueError, TypeError) as error:
        raise FileError(
            "the PCD header is corrupt. It needs a SIZE, TYPE and COUNT for each of its FIELDS, and numbers "
            "for POINTS and VIEWPOINT. Export it again.",
            path=path,
        ) from error


def _read_ascii(file: BinaryIO, header: _Header, remaining_bytes: int, path: Path) -> list[np.ndarray]:
    check_declared_count(header.point_count, (remaining_bytes + 1) // (2 * header.column_count), path)
    body_offset = file.tell()
    file.seek(0)
    first_line = file.read(body_offset).count(b"\n") + 1
    column_indices = [field.column for field in header.fields.values()]
    columns = read_table(file.read(), header.column_count, column_indices, path, first_line)
    check_declared_count(header.point_count, len(columns[0]), path)
    if len(columns[0]) > header.point_count:
        raise FileError(
            f"{len(columns[0]):,} points follow a header of {header.point_count:,}. Correct POINTS.", path=path
        )
    return columns


def _read_binary(file: BinaryIO, header: _Header, remaining_bytes: int, path: Path) -> list[np.ndarray]:
    check_declared_count(header.point_count, remaining_bytes // header.point_size, path)
    body = map_body(file)
    return [
        np.ndarray(header.point_count, field.dtype, body, field.offset, (header.point_size,))
        for field in header.fields.values()
    ]


def _decompress_lzf(compressed: bytes, size: int, path: Path) -> bytes | None:
    """Return the `size` bytes that `compressed` encodes, or None if it is corrupt or has another size."""
    try:
        import lzf
    except ImportError as error:  # optional on Python versions that it has no wheel for
        raise MissingDependencyError(
            "reading a compressed PCD file requires another package. Run: pip install python-neo-lzf", path=path
        ) from error
    try:
        body = lzf.decompress(compressed, size)
    except ValueError:
        return None
    return body if body and len(body) == size else None


def _read_compressed(file: BinaryIO, header: _Header, remaining_bytes: int, path: Path) -> list[np.ndarray]:
    """Read an LZF-compressed body, which stores the values field by field (structure of arrays)."""
    compressed_size, uncompressed_size = (int.from_bytes(file.read(4), "little") for _ in range(2))
    check_declared_count(
        header.point_count, min(uncompressed_size, _MAX_LZF_RATIO * (remaining_bytes - 8)) // header.point_size, path
    )
    body = None
    if compressed_size <= remaining_bytes - 8:
        body = _decompress_lzf(file.read(compressed_size), header.point_count * header.point_size, path)
    if body is None:
        raise FileError("the compressed points are truncated or corrupt. Copy or export the file again.", path=path)
    return [
        np.ndarray(
            header.point_count,
            field.dtype,
            body,
            field.offset * header.point_count,
            (field.count * field.dtype.itemsize,),
        )
        for field in header.fields.values()
    ]


_BODY_READERS = {"ascii": _read_ascii, "binary": _read_binary, "binary_compressed": _read_compressed}


def read_pcd(path: Path, intensity_max: float | None, feature_names: Sequence[str] = ()) -> Scan:
    """Read the PCD file at `path`. `intensity_max` is the intensity that maps to 1, or None to estimate it.

    `feature_names` are read from the fields of those names.
    """
    with path.open("rb") as file:
        header = _read_header(file, path, feature_names)
        if header.encoding not in _BODY_READERS:
            raise FileError(f"unknown DATA {header.encoding[:30]!a}. Export it as binary or ascii.", path=path)
        columns = _BODY_READERS[header.encoding](file, header, path.stat().st_size - file.tell(), path)
    scan = build_scan_from_fields(
        dict(zip(header.fields, columns, strict=True)),
        path,
        intensity_max,
        header.viewpoint,
        feature_names=feature_names,
    )
    return replace(scan, heading=header.heading) if scan.origin == header.viewpoint else scan


def write_pcd(path: Path, fields: Mapping[str, np.ndarray], comment: str, scan: Scan) -> None:
    """Write (N,) `fields` and a header `comment` to a binary PCD at `path`, with any viewpoint of `scan`."""
    viewpoint = scan.origin if scan.sensor is None or scan.heading else None
    quaternion = (math.cos(scan.heading / 2), 0, 0, math.sin(scan.heading / 2)) if scan.heading else (1, 0, 0, 0)
    dtypes = [column.dtype for column in fields.values()]
    point_count = len(fields["x"])
    entries = {
        "VERSION": ["0.7"],
        "FIELDS": fields,
        "SIZE": [dtype.itemsize for dtype in dtypes],
        "TYPE": [dtype.kind.upper() for dtype in dtypes],
        "COUNT": [1] * len(dtypes),
        "WIDTH": [point_count],
        "HEIGHT": [1],
        "VIEWPOINT": [*(viewpoint or (0, 0, 0)), *quaternion],
        "POINTS": [point_count],
        "DATA": ["binary"],
    }
    lines = [" ".join(map(str, [key, *values])) for key, values in entries.items()]
    write_records(path, ["# .PCD v0.7 - Point Cloud Data file format", f"# {comment}", *lines], fields)
