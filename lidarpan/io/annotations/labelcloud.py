"""A labelCloud project: `pointclouds/NAME.*`, `labels/NAME.json` and `labels/_classes.json`."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from lidarpan.errors import FileError
from lidarpan.io.annotations.cuboids import (
    AnnotatedFrame,
    Cuboid,
    format_class_colors,
    get_values,
    parse_json,
    to_xyz_object,
    write_json,
)
from lidarpan.io.scans import scan_name

CLOUD_DIRECTORY = "pointclouds"
_CLASSES_NAME = "_classes.json"
_DIMENSION_KEYS = ("length", "width", "height")
_RADIANS_PER_UNIT = {"centroid_abs": math.pi / 180, "centroid_rel": 1.0}
_EULER_ORDER = "xyz"
"""Rz · Ry · Rx."""


def is_project(root: Path) -> bool:
    """Return whether the directory `root` is a labelCloud project."""
    return (root / "labels" / _CLASSES_NAME).is_file() or (root / CLOUD_DIRECTORY).is_dir()


def _read_angle_unit(root: Path, label_paths: list[Path]) -> float:
    """Return the radians per unit of the angles in `label_paths`. Both formats have the same keys."""
    classes_path = root / "labels" / _CLASSES_NAME
    if classes_path.is_file():
        with parse_json(classes_path, "labelCloud") as document:
            if document["format"] not in _RADIANS_PER_UNIT:
                raise ValueError(f"the format is {document['format']!r}; expected centroid_abs or centroid_rel")
            return _RADIANS_PER_UNIT[document["format"]]
    angles = [0.0]
    for path in label_paths:
        with parse_json(path, "labelCloud") as document:
            angles += [float(angle) for record in document["objects"] for angle in get_values(record["rotations"])]
    if not any(angles) or (min(angles) >= 0 and max(angles) > math.tau):
        return _RADIANS_PER_UNIT["centroid_abs"]
    if min(angles) < 0 and max(map(abs, angles)) <= math.tau:
        return _RADIANS_PER_UNIT["centroid_rel"]
    raise FileError(
        "no such file, so the angles may be degrees (centroid_abs) or radians (centroid_rel). Copy it from labelCloud.",
        path=classes_path,
    )


def read_frames(root: Path) -> Iterable[AnnotatedFrame]:
    """Yield each frame of the project `root` that has a label file."""
    label_paths = sorted(path for path in (root / "labels").glob("[!.]*.json") if path.name != _CLASSES_NAME)
    angle_unit = _read_angle_unit(root, label_paths)
    scan_path_by_name = {scan_name(path): path for path in sorted((root / CLOUD_DIRECTORY).glob("*.*"))}
    for path in label_paths:
        with parse_json(path, "labelCloud") as document:
            cuboids = [
                Cuboid.from_euler(
                    record["name"],
                    get_values(record["centroid"]),
                    get_values(record["dimensions"], _DIMENSION_KEYS),
                    [angle * angle_unit for angle in get_values(record["rotations"])],
                    order=_EULER_ORDER,
                )
                for record in document["objects"]
            ]
        yield AnnotatedFrame(path.stem, cuboids, scan_path_by_name.get(path.stem))


def _serialize_cuboid(cuboid: Cuboid) -> dict[str, object]:
    degrees = Rotation.from_euler("XYZ", cuboid.angles).as_euler(_EULER_ORDER, degrees=True)
    return {
        "name": cuboid.name,
        "centroid": to_xyz_object(cuboid.center),
        "dimensions": dict(zip(_DIMENSION_KEYS, cuboid.size, strict=True)),
        "rotations": to_xyz_object((np.round(degrees, 8) % 360).tolist()),
    }


def write_frames(root: Path, frames: Sequence[AnnotatedFrame], class_names: Sequence[str]) -> None:
    """Write `class_names` and the label files of `frames` to the project `root`, as `centroid_abs`."""
    class_names = class_names or ["unassigned"]  # labelCloud needs a default class
    classes = [
        {"name": name, "id": index, "color": color}
        for index, (name, color) in enumerate(zip(class_names, format_class_colors(class_names), strict=True))
    ]
    settings = {"classes": classes, "default": 0, "type": "object_detection", "format": "centroid_abs"}
    write_json(root / "labels" / _CLASSES_NAME, settings)
    for frame in frames:
        document = {
            "folder": CLOUD_DIRECTORY,
            "filename": f"{frame.name}.pcd",
            "path": f"{CLOUD_DIRECTORY}/{frame.name}.pcd",
            "objects": list(map(_serialize_cuboid, frame.cuboids)),
        }
        write_json(root / "labels" / f"{frame.name}.json", document)
