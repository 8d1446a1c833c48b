"""KITTI's classes, and the conversion of its labels to boxes and an annotated region."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from lidarpan.datasets.kitti.calibration import Calibration
from lidarpan.datasets.kitti.labels import KittiLabels
from lidarpan.datasets.kitti.sensor_setup import SensorSetup
from lidarpan.datasets.source import FolderSettings, Source
from lidarpan.errors import FileError
from lidarpan.geometry.transforms import build_z_rotation
from lidarpan.structures import Boxes, Grid, Raster, Sample, Taxonomy
from lidarpan.structures.taxonomy import find_class_indices, normalize_class_name
from lidarpan_ops.cpu.boxes import find_containing_boxes

TAXONOMY = Taxonomy(things=("car", "pedestrian", "cyclist"))
GRID = Grid(low=(0.0, -40.0, -3.0), high=(70.4, 40.0, 1.0), voxel=(0.1, 0.1, 0.1))

_EXTENT = (0.0, 80.0, -70.0, 70.0)
"""The bounds of the annotated region's raster in meters, with x along the camera's view."""
_CELL_X = np.arange(0.25, 80, 0.5, dtype=np.float32)
_CELL_Y = np.arange(-69.75, 70, 0.5, dtype=np.float32)[:, None]
_CELL_CENTERS = np.zeros((len(_CELL_X) * len(_CELL_Y), 5), np.float32)
_CELL_CENTERS[:, 0] = np.tile(_CELL_X, len(_CELL_Y))
_CELL_CENTERS[:, 1] = _CELL_Y.repeat(len(_CELL_X))
_OBJECT_CENTER_HEIGHT = 0.73
"""The height in meters above the ground at which a cell is projected into the image."""
_MIN_VISIBLE_HEIGHT = 1.0
"""The object height in meters that a DontCare region is assumed to cover, which gives the object's minimum depth."""


def build_taxonomy(settings: FolderSettings) -> Taxonomy:
    """Return the classes in `settings.labels` and `settings.things`, or else KITTI's."""
    names = filter(None, [*(settings.labels or {}).values(), *(settings.things or ())])
    things = {normalize_class_name(name): name for name in names}
    things.pop("dontcare", None)
    return Taxonomy(things=tuple(things.values())) if things else TAXONOMY


def build_native_classes(
    path_by_type: Mapping[str, Path], source: Source, taxonomy: Taxonomy, ignored_types: tuple[str, ...]
) -> dict[str, str | None]:
    """Return `Reader.native_classes`: the types in `taxonomy`, `ignored_types`, and others that `source` renames.

    `path_by_type` maps each type in the labels to a file that contains it, which the error for an unknown type names.
    """
    native_classes: dict[str, str | None] = {normalize_class_name(name): name for name in taxonomy.things}
    native_classes |= {name: None for name in ignored_types if name not in native_classes}
    for name, path in path_by_type.items():
        if normalize_class_name(name) in map(normalize_class_name, source.rename):
            native_classes.setdefault(normalize_class_name(name), None)
        elif normalize_class_name(name) not in (*native_classes, "dontcare"):
            raise FileError(
                f"unknown class '{name}'; the classes are {', '.join(native_classes)}. "
                "Correct it, list all classes under 'labels' in dataset.yaml, or give this source "
                f"'rename: {{{name}: CLASS}}' in data.sources, with null as the class to ignore it.",
                path=path,
            )
    return native_classes


def check_box_dimensions(labels: KittiLabels, path: Path) -> None:
    """Raise an `InputError` that names `path` if an object in `labels` has a dimension that is not positive."""
    if (labels.dimensions[~labels.dont_care] <= 0).any():
        raise FileError("an object's height, width or length is not above 0. Correct or remove its line.", path=path)


def _compute_annotated_region(
    dont_care_boxes: np.ndarray, geometry: np.ndarray, calibration: Calibration, setup: SensorSetup
) -> Raster:
    lidar_from_view = build_z_rotation(setup.camera_azimuth)
    image_from_view = calibration.image_from_camera @ calibration.camera_from_lidar @ lidar_from_view
    object_z = _OBJECT_CENTER_HEIGHT - setup.sensor.height
    projected_x, _, depth = (
        x * _CELL_X + (y * _CELL_Y + z * object_z + translation)
        for x, y, z, translation in image_from_view.astype(np.float32)
    )
    column = projected_x / np.maximum(depth, 1e-3)
    region = (depth > 0) & (column >= 0) & (column < calibration.image_size[0])
    for left, top, right, bottom in dont_care_boxes.tolist():
        min_depth = float(calibration.image_from_camera[1, 1]) * _MIN_VISIBLE_HEIGHT / max(bottom - top, 1)
        region &= (column < left) | (column > right) | (depth < min_depth)
    # The footprint of every box counts as annotated, even behind a DontCare region or across the image's edge.
    bev_boxes = geometry * np.array([1, 1, 0, 1, 1, 1, 1], np.float32)
    bev_boxes[:, :2] = bev_boxes[:, :2] @ lidar_from_view[:2, :2]
    bev_boxes[:, 6] -= setup.camera_azimuth
    region |= find_containing_boxes(_CELL_CENTERS, bev_boxes, 0.4).reshape(region.shape) >= 0
    return Raster.from_extent(region.view(np.int8)[None], _EXTENT).apply_transform(lidar_from_view)


def get_native_labels(labels: KittiLabels, native_classes: Mapping[str, str | None]) -> np.ndarray:
    """Return the index into `native_classes` of each object in `labels`, excluding DontCare regions."""
    return np.array(find_class_indices(labels.types[~labels.dont_care].tolist(), native_classes), np.int64)


def attach_boxes(
    sample: Sample,
    labels: KittiLabels,
    calibration: Calibration,
    setup: SensorSetup,
    native_classes: Mapping[str, str | None],
    include_track_ids: bool = False,
) -> Sample:
    """Return `sample` with the boxes and annotated region of `labels`, moved to the LiDAR frame with `calibration`.

    `setup` is the dataset's sensor setup. Box labels index `native_classes`. `include_track_ids` adds track ids.
    """
    objects = labels[~labels.dont_care]
    label = get_native_labels(labels, native_classes)
    boxes = Boxes(objects.to_lidar_boxes(calibration), label, track=objects.track if include_track_ids else None)
    region = _compute_annotated_region(labels.image_box[labels.dont_care], boxes.geometry, calibration, setup)
    return replace(sample, boxes=boxes, annotated_region=region)
