"""The units of length in a LAS file's coordinate system."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lidarpan.errors import FileError, InputError
from lidarpan.io.origins import build_degrees_error

if TYPE_CHECKING:
    from pyproj import CRS

FOOT = 0.3048
SURVEY_FOOT = 1200 / 3937
_USER_DEFINED = 32767
_MODEL_TYPE_KEY = 1024
_PROJECTED_CRS_KEY = 3072
_LINEAR_UNIT_KEY = 3076
_LINEAR_UNIT_SIZE_KEY = 3077
_VERTICAL_CRS_KEY = 4096
_VERTICAL_UNIT_KEY = 4099

_VERTICAL_WKT_PATTERN = re.compile(r"\bVERT(?:_?CS|CRS|ICALCRS)\s*\[", re.IGNORECASE)
_WKT_UNIT_PATTERN = re.compile(r'\b(?:LENGTH)?UNIT\s*\[\s*"([^"]*)"\s*,\s*(\d*\.?\d+(?:e[-+]?\d+)?)', re.IGNORECASE)


def _build_geocentric_error(path: Path) -> InputError:
    return FileError("the coordinates are earth-centered, so z is not up. Project them, for example to UTM.", path=path)


def _correct_unit_size(name: str, meters: float) -> float | None:
    """Return the meters per unit `name`, or None if `meters` is implausible. Some writers give a foot the size 1."""
    if meters == 1 and re.search("foot|feet|ft", name, re.IGNORECASE):
        return SURVEY_FOOT if re.search("us|survey", name, re.IGNORECASE) else FOOT
    return meters if 1e-4 < meters < 1e4 else None


def _get_crs_unit(crs: "CRS", path: Path) -> float | None:
    """Return the meters per unit of the first axis of `crs`, which must be neither geographic nor geocentric."""
    if crs.is_geocentric:
        raise _build_geocentric_error(path)
    if crs.is_geographic:
        raise build_degrees_error(path)
    return next((_correct_unit_size(axis.unit_name, axis.unit_conversion_factor) for axis in crs.axis_info), None)


def _find_last_wkt_unit(text: str) -> float | None:
    """Return the meters per unit of the last length unit in the WKT fragment `text`, or None."""
    units = [unit for unit in _WKT_UNIT_PATTERN.findall(text) if not unit[0].lower().startswith("deg")]
    return _correct_unit_size(units[-1][0], float(units[-1][1])) if units else None


def _parse_wkt_units(text: str, path: Path) -> tuple[float | None, float | None]:
    """Return the horizontal and vertical meters per unit in WKT 1 or 2 `text`.

    PROJ drops the vertical CRS that libLAS nests in the horizontal one, and rejects a definition without a datum or a
    projection. Both still state their unit.
    """
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    horizontal_text, *vertical_texts = _VERTICAL_WKT_PATTERN.split(text)
    vertical_unit = _find_last_wkt_unit("".join(vertical_texts))
    try:
        crs = CRS.from_wkt(text)
    except CRSError as error:
        if text.upper().startswith(("GEOCCS", "GEODCRS")):
            raise _build_geocentric_error(path) from error
        if text.upper().startswith("GEOG"):
            raise build_degrees_error(path) from error
        return _find_last_wkt_unit(horizontal_text), vertical_unit
    return _get_crs_unit(crs, path) if horizontal_text else None, vertical_unit


def _get_geotiff_unit(keys: dict[int, Any], unit_key: int, crs_key: int, path: Path) -> float | None:
    """Return the meters per unit from the EPSG code at `unit_key` of `keys`, or else from that at `crs_key`."""
    from pyproj import CRS
    from pyproj.database import get_units_map
    from pyproj.exceptions import CRSError

    unit_code = keys.get(unit_key, 0)
    if unit_code == _USER_DEFINED and 1e-4 < keys.get(_LINEAR_UNIT_SIZE_KEY, 0) < 1e4:
        return keys[_LINEAR_UNIT_SIZE_KEY]
    if unit_code not in (0, _USER_DEFINED):
        for unit in get_units_map("EPSG", "linear", allow_deprecated=True).values():
            if unit.code == str(unit_code):
                return unit.conv_factor
        raise FileError(f"the unit of length has the unknown EPSG code {unit_code}. Export it in meters.", path=path)
    if not 0 < keys.get(crs_key, 0) < _USER_DEFINED:
        return None
    try:
        crs = CRS.from_epsg(keys[crs_key])
    except CRSError:  # GeoTIFF 1.0 has vertical codes of its own, all in meters
        return 1.0
    return _get_crs_unit(crs, path) if crs_key == _PROJECTED_CRS_KEY or crs.is_vertical else 1.0


def _parse_geotiff_units(keys: dict[int, Any], path: Path) -> tuple[float | None, float | None]:
    if not keys:
        return None, None
    if keys.get(_MODEL_TYPE_KEY) in (2, 3) and not keys.get(_PROJECTED_CRS_KEY):
        raise build_degrees_error(path) if keys[_MODEL_TYPE_KEY] == 2 else _build_geocentric_error(path)
    return (
        _get_geotiff_unit(keys, _LINEAR_UNIT_KEY, _PROJECTED_CRS_KEY, path),
        _get_geotiff_unit(keys, _VERTICAL_UNIT_KEY, _VERTICAL_CRS_KEY, path),
    )


def read_meters_per_unit(records: Iterable[Any], prefer_wkt: bool, path: Path) -> tuple[float, float]:
    """Return the horizontal and vertical meters per unit from laspy's VLR `records`. Errors name `path`.

    `prefer_wkt` selects WKT where GeoTIFF keys exist too. The vertical unit defaults to the horizontal one.
    """
    records_by_id = {record.record_id: record for record in records if record.user_id == "LASF_Projection"}
    doubles = [double.value for double in getattr(records_by_id.get(34736), "doubles", ())]
    keys = {}
    for key in getattr(records_by_id.get(34735), "geo_keys", ()):
        if key.tiff_tag_location == 0:
            keys[key.id] = key.value_offset
        elif key.id == _LINEAR_UNIT_SIZE_KEY and key.value_offset < len(doubles):
            keys[key.id] = doubles[key.value_offset]
    wkt = records_by_id[2112].record_data_bytes().decode(errors="replace").strip("\0 ") if 2112 in records_by_id else ""
    horizontal, vertical = (
        _parse_wkt_units(wkt, path) if wkt and (prefer_wkt or not keys) else _parse_geotiff_units(keys, path)
    )
    return horizontal or 1.0, vertical or horizontal or 1.0
