"""Conversion of a file's columns or named fields to a `Scan`."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lidarpan.errors import InputError
from lidarpan.io.columns import estimate_intensity, is_time_lag
from lidarpan.io.origins import Position, build_degrees_error, estimate_origin, is_return
from lidarpan.io.point_features import append_named_features
from lidarpan.structures import Scan
from lidarpan.structures.scan import IntensityEstimate
from lidarpan.utils.logging import log_once

MAX_POINTS = 20_000_000
_BLOCK_SIZE = 2**14
"""Points per block, so that a block stays in the CPU cache while its columns are copied."""


def _build_axis_aliases(axis: str, *extra_aliases: str) -> tuple[str, ...]:
    paraview_index = "xyz".index(axis)
    prefixed_names = (f"{prefix}{axis}" for prefix in ("pos", "position", "point", "points", "coord"))
    return (
        axis,
        *prefixed_names,
        f"{axis}coord",
        f"points{paraview_index}",
        f"pointsmxyz{paraview_index}",
        *extra_aliases,
    )


_FIELD_ALIASES = {
    "x": _build_axis_aliases("x", "easting", "east", "rechtswert"),
    "y": _build_axis_aliases("y", "northing", "north", "hochwert"),
    "z": _build_axis_aliases("z", "elevation", "elev", "height", "altitude", "alt", "höhe", "hoehe"),
    "intensity": (
        *("intensity", "intensities", "i", "reflectance", "remission", "remissions"),
        *("reflectivity", "signal", "amplitude"),
    ),
    "lag": ("timelag", "sweeplag", "lag"),
}
"""Field names by role, in order of precedence. Ring and per-point timestamp names are deliberately absent."""
_INTENSITY_NAME_PATTERN = re.compile(
    r"intens|r[eé]?fle[ck]|remiss|strength|albedo|^(int|inten|refl|amp|rssi)$|интенсив|[强強]度|反射|강도"
)
"""Other spellings and languages, such as `Intensität` or `calibrated_reflectivity`."""
_NON_POSITION_STEM_PATTERN = re.compile(
    r"[nvagdqrw]\d?|.*(norm|vel|acc|gyr|rot|quat|scale|size|dir|orig|pix|sigma|std).*"
)
"""What remains of a field name without its x, y or z if the field is another vector, such as `nx` or `vel_x`."""
_UNIT_PATTERN = re.compile(r"[(\[]([^()\[\]]*)[)\]]\W*$|[_ ](m|mm|cm|ft)$")
_NON_METER_UNIT_PATTERN = re.compile(r"mm|cm|dm|km|(milli|centi).*|.*(ft|feet|foot).*|in|inch.*")


def _parse_field_name(name: str) -> tuple[str, str]:
    """Split `name` into a normalized key and a unit: `scalar_Intensity` is intensity, and `X (m)` is x in m."""
    name = name[:200].strip().lower().removeprefix("scalar_")
    unit_match = _UNIT_PATTERN.search(name)
    if unit_match is None:
        return re.sub(r"[\W_]", "", name), ""
    return re.sub(r"[\W_]", "", name[: unit_match.start()]), unit_match[1] or unit_match[2] or ""


def _find_position_keys(keys: Collection[str]) -> dict[str, str]:
    """Return the `keys` by axis that differ only in a leading or trailing x, y or z, such as `x1` or `lidarx`.

    Of numbered triples, which are the returns of one pulse, the first is used. Other alternatives give no result.
    """
    templates = [
        (prefix, suffix)
        for key in sorted(keys)
        for prefix, suffix in (("", key[1:]), (key[:-1], ""))
        if key == f"{prefix}x{suffix}"
        and all(f"{prefix}{axis}{suffix}" in keys for axis in "yz")
        and not _NON_POSITION_STEM_PATTERN.fullmatch(prefix + suffix)
    ]
    if len({(prefix + suffix).rstrip("0123456789") for prefix, suffix in templates}) != 1:
        return {}
    return {axis: axis.join(templates[0]) for axis in "xyz"}


def match_field_roles(names: Iterable[str]) -> dict[str, str]:
    """Map each of x, y, z, intensity and lag to the one of `names` that provides it, omitting absent roles."""
    name_by_key = {_parse_field_name(name)[0]: name for name in reversed(list(names))}
    if "r" in name_by_key and "g" not in name_by_key:  # KITTI's reflectance, and not red
        name_by_key.setdefault("amplitude", name_by_key["r"])
    name_by_role = {
        role: next((name_by_key[key] for key in keys if key in name_by_key), None)
        for role, keys in _FIELD_ALIASES.items()
    }
    if not any(name_by_role[axis] for axis in "xy"):
        name_by_role |= {axis: name_by_key[key] for axis, key in _find_position_keys(name_by_key).items()}
    if name_by_role["intensity"] is None:
        keys = filter(_INTENSITY_NAME_PATTERN.search, reversed(name_by_key))
        name_by_role["intensity"] = next((name_by_key[key] for key in keys), None)
    return {role: name for role, name in name_by_role.items() if name is not None}


def select_fields(names: Iterable[str], source: object) -> dict[str, str]:
    """Return `match_field_roles(names)`; raise an `InputError` naming `source` unless x, y and z exist, in meters."""
    names = list(names)
    roles = match_field_roles(names)
    if missing := [axis for axis in "xyz" if axis not in roles]:
        if missing[0] == "x" and any(_parse_field_name(name)[0] in ("lat", "latitude") for name in names):
            raise build_degrees_error(source)
        name_list = ", ".join(ascii(name[:30]) for name in names[:20]) or "none"
        raise InputError(
            f"no field is named {missing[0]}; there are {name_list}. Name the positions x, y, z.", source=source
        )
    for axis in "xyz":
        if _NON_METER_UNIT_PATTERN.fullmatch(unit := _parse_field_name(roles[axis])[1]):
            raise InputError(f"{roles[axis]!r} is in {unit}. Convert x, y and z to meters.", source=source)
    return roles


def check_point_limit(point_count: int, source: object) -> None:
    """Raise an `InputError` naming `source` if `point_count` exceeds `MAX_POINTS`."""
    if point_count > MAX_POINTS:
        raise InputError(
            f"{point_count:,} points exceed the limit of {MAX_POINTS:,}. Split or thin the cloud.", source=source
        )


def check_declared_count(declared_count: int, available_count: int, source: object) -> None:
    """Validate the `declared_count` of points in the header of `source`, before anything is allocated.

    It must be positive, and exceed neither the `available_count` that fits in the file nor `MAX_POINTS`.
    """
    if declared_count > available_count:
        raise InputError(
            f"truncated: "
            f"the header claims {declared_count:,} points, and the file holds at most {max(available_count, 0):,}. "
            "Copy or export it again.",
            source=source,
        )
    if declared_count <= 0:
        raise InputError("the cloud is empty. Give a scan with at least one point.", source=source)
    check_point_limit(declared_count, source)


def _to_finite_float32(column: np.ndarray) -> np.ndarray:
    column = column.astype(np.float32)
    column[~np.isfinite(column)] = 0
    return column


def _count_adjacent_columns(columns: list[np.ndarray]) -> int:
    """Count the leading `columns` that are float32 and adjacent in memory."""
    layouts = [(column.dtype, column.strides, column.ctypes.data - 4 * index) for index, column in enumerate(columns)]
    return next(
        (index for index, layout in enumerate(layouts) if layout != (np.float32, *layouts[0][1:])), len(columns)
    )


def _assemble_points(columns: list[np.ndarray], origin: Position | None) -> np.ndarray:
    """Return (N, 5) float32 points from `columns`: x, y and z minus `origin`, the rest unchanged, then zeros."""
    points = np.zeros((len(columns[0]), 5), np.float32)
    if (
        adjacent_count := 0 if origin else _count_adjacent_columns(columns)
    ):  # one copy per point, regardless of alignment
        rows = as_strided(columns[0], (len(points), adjacent_count), (*columns[0].strides, 4))
        points[:, :adjacent_count].view(f"V{4 * adjacent_count}")[:] = rows.view(f"V{4 * adjacent_count}")
    for start in range(0, len(points), _BLOCK_SIZE):
        block = [column[start : start + _BLOCK_SIZE] for column in columns[adjacent_count:]]
        if origin:
            return_mask = is_return(*block[:3])
            block[:3] = [axis - return_mask * np.float64(offset) for axis, offset in zip(block, origin, strict=False)]
        for column_index, column in enumerate(
            block, adjacent_count
        ):  # NumPy copies long columns faster than short rows
            points[start : start + _BLOCK_SIZE, column_index] = column
    return points


def _is_in_range(column: np.ndarray, upper_bound: float) -> bool:
    """Return whether all of float32 `column` is in [0, `upper_bound`]. As uint32, negative and non-finite values exceed
    it.
    """
    return bool(column.view(np.uint32).max(initial=0) <= np.float32(upper_bound).view(np.uint32))


def _normalize_intensity(
    intensity: np.ndarray, intensity_max: float | IntensityEstimate | None
) -> IntensityEstimate | None:
    """Scale (N,) float32 `intensity` to 0–1 in place. Returns the estimate of the scale, unless it was specified."""
    source = estimate_intensity(intensity) if intensity_max is None else intensity_max
    estimate = source if isinstance(source, IntensityEstimate) else None
    scale = source.scale if isinstance(source, IntensityEstimate) else source
    if _is_in_range(intensity, scale):
        if scale != 1:
            intensity /= scale
        return estimate
    raw = _to_finite_float32(intensity)
    intensity[:] = (raw / scale).clip(0, 1)
    clipped_indices = np.flatnonzero(raw > scale)
    return estimate and replace(estimate, clipped_indices=clipped_indices, clipped_values=raw[clipped_indices])


@np.errstate(over="ignore", invalid="ignore")
def build_scan_from_columns(
    columns: list[np.ndarray],
    source: object,
    intensity_max: float | IntensityEstimate | None,
    viewpoint: Position | None = None,
) -> Scan:
    """Build a scan from a copy of (N,) `columns`: x, y, z, then optionally intensity and a candidate time lag.

    `source` names the data in errors. `intensity_max` is the intensity that maps to 1, an earlier estimate of it, or
    None to estimate it. `viewpoint` is the sensor's position in the points' frame, if known.
    """
    if not isinstance(intensity_max, IntensityEstimate | None) and not 0 < intensity_max < math.inf:
        raise InputError(f"`intensity_max` must be a positive number, such as 255, not {intensity_max}.")
    origin, sensor = estimate_origin(columns[:3], source, viewpoint)
    points = _assemble_points(columns, origin)
    intensity_estimate = _normalize_intensity(points[:, 3], intensity_max) if len(columns) > 3 else None
    notices: tuple[str, ...] = ()
    if len(columns) > 4 and not _is_in_range(points[:, 4], 0):
        fifth_column = _to_finite_float32(points[:, 4])
        points[:, 4] = fifth_column if (has_time_lag := is_time_lag(fifth_column)) else 0
        if not has_time_lag and fifth_column.any():
            notices = ("The fifth column does not hold the time lags of sweeps, so it is ignored.",)
            log_once(notices[0])
    return Scan(points, sensor, origin, intensity_estimate=intensity_estimate, notices=notices)


def build_scan_from_fields(
    fields: Mapping[str, np.ndarray],
    source: object,
    intensity_max: float | IntensityEstimate | None,
    viewpoint: Position | None = None,
    *,
    feature_names: Sequence[str] = (),
) -> Scan:
    """Build a scan from `fields`, (N,) arrays by name; only the first column of an (N, C) field is used.

    `source`, `intensity_max` and `viewpoint` are as in `build_scan_from_columns`. `feature_names` are
    read from the fields of those names.
    """
    columns_by_role = {role: fields[name] for role, name in select_fields(fields, source).items()}
    check_point_limit(len(columns_by_role["x"]), source)
    if "lag" in columns_by_role:
        columns_by_role.setdefault("intensity", np.zeros(len(columns_by_role["x"]), np.float32))
    columns = [
        columns_by_role[role] if columns_by_role[role].ndim == 1 else columns_by_role[role][:, 0]
        for role in _FIELD_ALIASES
        if role in columns_by_role
    ]
    scan = build_scan_from_columns(columns, source, intensity_max, viewpoint)
    return append_named_features(scan, fields, feature_names, source)
