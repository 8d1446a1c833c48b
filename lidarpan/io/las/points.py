"""Reading and writing the points of a LAS or LAZ file."""

import io
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from multiprocessing import parent_process
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from lidarpan.errors import InputError
from lidarpan.io.columns import estimate_intensity
from lidarpan.io.fields import build_scan_from_columns, check_declared_count
from lidarpan.io.las.units import read_meters_per_unit
from lidarpan.io.las.validation import build_corruption_error, check_records, read_laz_chunk_counts
from lidarpan.io.origins import is_return
from lidarpan.io.point_features import append_named_features, select_feature_fields
from lidarpan.structures import Scan
from lidarpan.structures.scan import IntensityEstimate

if TYPE_CHECKING:
    from laspy import LasData

_COORDINATE_SCALE = 0.001
_SOFTWARE_ID = "lidarpan"
_MAX_INTENSITY = 2**16 - 1
_MAX_RAW_INTENSITY = 2**14


def _validate_and_read(file: BinaryIO, path: Path) -> "LasData":
    import laspy
    import lazrs

    file_size = path.stat().st_size
    check_records(file, file_size, path)
    file.seek(0)
    header = laspy.LasHeader.read_from(file)
    backend = laspy.LazBackend.Lazrs
    available_count = (file_size - header.offset_to_point_data) // header.point_format.size
    if header.are_points_compressed and header.point_count:
        available_count = sum(read_laz_chunk_counts(file, header, file_size, path))
        # The parallel backend's threads are not fork-safe, and it preallocates a whole chunk of any size.
        chunk_size = lazrs.LazVlr(header.vlrs.get("LasZipVlr")[0].record_data).chunk_size()
        if parent_process() is None and chunk_size <= 1_000_000:
            backend = laspy.LazBackend.LazrsParallel
    elif header.version.minor >= 4 and header.number_of_evlrs:
        available_count = min(
            available_count, (header.start_of_first_evlr - header.offset_to_point_data) // header.point_format.size
        )
    check_declared_count(header.point_count, available_count, path)
    file.seek(0)
    return laspy.read(file, closefd=False, laz_backend=backend)


def open_las(path: Path) -> "LasData":
    """Validate and read the LAS or LAZ file at `path`, with all its records."""
    import laspy
    import lazrs

    with path.open("rb") as file:
        try:
            return _validate_and_read(file, path)
        except InputError:
            raise
        except (
            laspy.LaspyException,
            lazrs.LazrsError,
            struct.error,
            ValueError,
            LookupError,
            ArithmeticError,
        ) as error:
            raise build_corruption_error(path) from error


def _estimate_intensity_max(las: "LasData") -> float | IntensityEstimate:
    """Return the full-scale intensity of `las`. The standard and `build_las` use 16 bits; many writers use 8 to 14."""
    if las.header.generating_software == _SOFTWARE_ID:
        return _MAX_INTENSITY
    estimate = estimate_intensity(np.asarray(las.intensity, np.float32))
    # The scale rises continuously to 16 bits as the level doubles to _MAX_RAW_INTENSITY.
    gain = max(2 * estimate.scale / _MAX_RAW_INTENSITY, 1) ** 2
    return replace(estimate, scale=min(estimate.scale * gain, _MAX_INTENSITY))


@np.errstate(invalid="ignore", over="ignore")
def read_las(path: Path, intensity_max: float | None, feature_names: Sequence[str] = ()) -> Scan:
    """Read the LAS or LAZ file at `path`, in meters. `intensity_max` maps to intensity 1; None estimates it.

    Points flagged `withheld`, which the standard treats as deleted, become NaN. `feature_names` are read from the
    dimensions of those names.
    """
    las = open_las(path)
    header = las.header
    if not (np.isfinite([*header.scales, *header.offsets]).all() and header.scales.all()):
        raise build_corruption_error(path)
    horizontal_scale, vertical_scale = read_meters_per_unit(
        [*las.vlrs, *(las.evlrs or [])], header.global_encoding.wkt, path
    )
    axes = [
        np.asarray(las[axis]) * unit
        for axis, unit in zip("xyz", (horizontal_scale, horizontal_scale, vertical_scale), strict=True)
    ]
    withheld_indices = np.flatnonzero(np.asarray(las.withheld))
    for axis in axes:
        axis[withheld_indices] = np.nan
    scan = build_scan_from_columns(
        [*axes, las.intensity], path, _estimate_intensity_max(las) if intensity_max is None else intensity_max
    )
    fields = {name: las[name] for name in select_feature_fields(las.point_format.dimension_names, feature_names, path)}
    scan = append_named_features(scan, fields, feature_names, path)
    return (
        scan
        if horizontal_scale == vertical_scale == 1
        else replace(scan, unit=(horizontal_scale, horizontal_scale, vertical_scale))
    )


@np.errstate(invalid="ignore", over="ignore")
def build_las(
    axes: list[np.ndarray], intensity: np.ndarray, classification: np.ndarray, colors: list[np.ndarray]
) -> "LasData":
    """Build LAS 1.4 data at 1 mm resolution. Points whose position LAS cannot represent are flagged `withheld`.

    All arrays are (N,): x, y and z `axes` in meters, `intensity` from 0 to 1, ASPRS `classification` and uint8
    `colors`.
    """
    import laspy

    valid_indices = np.flatnonzero(np.isfinite(axes[0] + axes[1] + axes[2]) & is_return(*axes))
    header = laspy.LasHeader(version="1.4", point_format=7)
    header.global_encoding.wkt = True  # the standard asks for it with this point format
    header.scales = np.full(3, _COORDINATE_SCALE)
    header.generating_software = _SOFTWARE_ID
    if len(valid_indices):
        header.offsets = np.array(
            [np.median(axis[valid_indices[:: len(valid_indices) // 1000 + 1]]) for axis in axes], float
        ).round(-3)
    quantized_axes = [
        np.rint((axis - offset) / _COORDINATE_SCALE) for axis, offset in zip(axes, header.offsets[:, None], strict=True)
    ]
    is_representable = np.maximum.reduce([abs(quantized) for quantized in quantized_axes]) < 2**31
    if header.offsets.any():
        is_representable &= is_return(*axes)
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(is_representable), header=header))
    las.X, las.Y, las.Z = (np.where(is_representable, quantized, 0).astype(np.int32) for quantized in quantized_axes)
    las.red, las.green, las.blue = (channel * np.uint16(257) for channel in colors)
    las.intensity = np.rint(intensity * _MAX_INTENSITY).astype(np.uint16)
    las.classification = classification
    las.withheld = ~is_representable
    las.return_number = las.number_of_returns = np.ones(len(is_representable), np.uint8)
    return las


def write_las(path: Path, las: "LasData", labels: Mapping[str, np.ndarray], class_names_json: str) -> None:
    """Write `las` to `path`, with the (N,) `labels` as extra dimensions and `class_names_json` in a VLR."""
    import laspy

    if stale_names := [name for name in labels if name in las.point_format.extra_dimension_names]:
        las.remove_extra_dims(stale_names)
    header = las.header
    source_records = las.points.array
    header.add_extra_dims([laspy.ExtraBytesParams(name, column.dtype) for name, column in labels.items()])
    points = laspy.ScaleAwarePointRecord.zeros(len(source_records), header=header)
    record_dtype = f"V{source_records.itemsize}"  # copy whole records; laspy would copy each dimension separately
    np.ndarray(len(source_records), record_dtype, points.array, strides=points.array.strides)[:] = source_records.view(
        record_dtype
    )
    for name, column in labels.items():
        points[name] = column
    for records in (header.vlrs, header.evlrs or []):  # a COPC index would not match the new file
        records[:] = [record for record in records if record.user_id not in (_SOFTWARE_ID, "copc")]
    header.vlrs.append(laspy.VLR(_SOFTWARE_ID, 1, "class_names", class_names_json.encode()))
    if header.version.minor == 0:  # which laspy does not write; 1.1 has the same records
        header.version = laspy.header.Version(1, 1)
    # lazrs hides the cause of a failed write, such as a full disk, so LAZ is compressed in memory.
    is_compressed = path.suffix.lower() == ".laz"
    with path.open("wb+") as file:
        stream = io.BytesIO() if is_compressed else file
        options = {"do_compress": is_compressed, "closefd": False, "encoding_errors": "replace"}
        with laspy.open(stream, "w", header=header, **options) as writer:
            writer.write_points(points)
            if header.evlrs:
                writer.write_evlrs(header.evlrs)
        if isinstance(stream, io.BytesIO):
            file.write(stream.getbuffer())
