"""Reads the point features that follow x, y, z, intensity and time lag from a file's named fields."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lidarpan.errors import InputError
from lidarpan.structures import Scan

PACKED_COLOR_FIELDS = ("rgb", "rgba")
_COLOR_BIT_SHIFTS = {"red": 16, "green": 8, "blue": 0}


def _normalize_field_name(name: str) -> str:
    return name.strip().casefold().removeprefix("scalar_")


def select_feature_fields(names: Iterable[str], feature_names: Sequence[str], source: object) -> list[str]:
    """Return the one of the field `names` that holds each of `feature_names`. Errors name `source`."""
    names = list(names) if feature_names else []
    name_by_key = {_normalize_field_name(name): name for name in reversed(names)}
    selected_names = []
    for feature_name in feature_names:
        keys = [
            _normalize_field_name(feature_name),
            *(PACKED_COLOR_FIELDS if feature_name in _COLOR_BIT_SHIFTS else ()),
        ]
        if (key := next((key for key in keys if key in name_by_key), None)) is None:
            raise InputError(
                f"no field holds the point feature '{feature_name}'; there are "
                f"{', '.join(ascii(name[:30]) for name in names[:20])}. Add it, or use a model that does not read it.",
                source=source,
            )
        selected_names.append(name_by_key[key])
    return selected_names


@np.errstate(over="ignore", invalid="ignore")
def append_features(scan: Scan, columns: Sequence[np.ndarray], feature_names: Sequence[str]) -> Scan:
    """Return `scan` with the (N,) `columns` appended as `feature_names`. Non-finite values become 0."""
    if not feature_names:
        return scan
    features = np.nan_to_num(np.column_stack(columns).astype(np.float32), posinf=0, neginf=0)
    return replace(scan, points=np.hstack([scan.points, features]), feature_names=tuple(feature_names))


def _get_color_scale(channels: Iterable[np.ndarray]) -> float:
    """Return the value of full brightness in `channels`. Many 16-bit fields hold 8-bit values, so the range decides."""
    channels = list(channels)
    maximum = max(channel[np.isfinite(channel)].max(initial=0) for channel in channels)
    if maximum <= 1 and channels[0].dtype.kind == "f":
        return 1
    return 255 if maximum <= 255 else 65535


def append_named_features(
    scan: Scan, fields: Mapping[str, np.ndarray], feature_names: Sequence[str], source: object
) -> Scan:
    """Return `scan` with `feature_names` read from `fields`, (N,) or (N, 1) arrays by name. Errors name `source`.

    The features red, green and blue are scaled to 0–1.
    """
    columns = {}
    for feature_name, name in zip(feature_names, select_feature_fields(fields, feature_names, source), strict=True):
        column = np.asarray(fields[name])
        column = column if column.ndim == 1 else column[:, 0]
        if feature_name in _COLOR_BIT_SHIFTS and _normalize_field_name(name) in PACKED_COLOR_FIELDS:
            if column.dtype.itemsize != 4:
                raise InputError(
                    f"'{name}' is not a 4-byte packed color. Export red, green and blue fields.", source=source
                )
            packed = column.view(np.dtype(np.uint32).newbyteorder(column.dtype.byteorder))
            column = packed >> _COLOR_BIT_SHIFTS[feature_name] & 255
        columns[feature_name] = column
    if colors := {name: column for name, column in columns.items() if name in _COLOR_BIT_SHIFTS}:
        scale = _get_color_scale(colors.values())
        columns |= {name: column / scale for name, column in colors.items()}
    return append_features(scan, list(columns.values()), feature_names)


def reject_packed_colors(names: Iterable[str], source: object) -> None:
    """Raise an `InputError` naming the text file `source` if one of the selected field `names` is a packed color."""
    if any(_normalize_field_name(name) in PACKED_COLOR_FIELDS for name in names):
        raise InputError("a packed color is ambiguous as text. Export the file as binary.", source=source)
