"""Writes predictions as a model-labelled dataset in the `folder` layout."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from lidarpan.datasets.folder.box_files import format_cuboids
from lidarpan.datasets.folder.editing import write_dataset_settings
from lidarpan.datasets.folder.model_labels import DATASET_DIRECTORY, ModelLabeledFrame
from lidarpan.datasets.source import Source, load_folder_settings
from lidarpan.errors import OutputConflictError
from lidarpan.geometry.points import transform_points
from lidarpan.geometry.transforms import build_z_rotation
from lidarpan.io.annotations.cuboids import Cuboid
from lidarpan.structures import IGNORE, Boxes, Prediction, Scan, Sensor, Taxonomy
from lidarpan.utils.filesystem import PARTIAL_PREFIX, remove_partial_files
from lidarpan.utils.logging import log_once

MIN_POINT_CONFIDENCE = 0.5
"""A point with a lower confidence is left unlabeled, so that training ignores it."""
MAX_UNLEVELED_TILT = math.radians(5)
"""A smaller tilt is within that of a road. Such a scan keeps its frame, so its labels also fit the input file."""
BOX_FILE_HEADER = "model-labelled by lidarpan: x y z length width height yaw class"


def _list_class_names(taxonomy: Taxonomy) -> list[str]:
    return list(dict.fromkeys([*taxonomy.classes, *taxonomy.box_classes]))


def _to_sensor_frame(scan: Scan, prediction: Prediction) -> tuple[np.ndarray, Boxes | None]:
    """Return the points and boxes in the leveled frame, without the scan's origin and heading."""
    prediction = replace(prediction, bev=None, bev_extent=None).translate_origin(scan.origin, inverse=True)
    if prediction.rotation is not None and prediction.rotation[2, 2] > math.cos(MAX_UNLEVELED_TILT):
        prediction = replace(prediction, rotation=None)
    sensor_from_scan = build_z_rotation(-scan.heading)
    if prediction.rotation is not None:
        sensor_from_scan[:3, :3] = sensor_from_scan[:3, :3] @ prediction.rotation
        log_once("The dataset holds tilted scans in their leveled frame, because its boxes have no roll or pitch.")
    is_rotated = scan.heading or prediction.rotation is not None
    points = transform_points(scan.points, sensor_from_scan) if is_rotated else scan.points
    return points, prediction.upright().rotate_z(-scan.heading).boxes


def _build_point_labels(prediction: Prediction) -> np.ndarray:
    """Return (N,) classes, or (N, 2) with instances if there are no boxes. Otherwise instances follow the boxes."""
    assert prediction.semantic is not None
    classes = prediction.semantic
    if prediction.confidence is not None:
        classes = np.where(prediction.confidence >= MIN_POINT_CONFIDENCE, classes, IGNORE)
    if prediction.boxes is not None or prediction.instance is None:
        return classes.astype(np.int32)
    return np.column_stack([classes, prediction.instance * (classes >= 0)]).astype(np.int32)


def _format_boxes(boxes: Boxes, names: tuple[str, ...]) -> str:
    boxes = boxes if boxes.coasting is None else boxes[~boxes.coasting]
    tracks = [None] * len(boxes) if boxes.track is None else boxes.track.tolist()
    cuboids = (
        Cuboid(names[label], tuple(geometry), track=track)
        for label, geometry, track in zip(boxes.label, boxes.geometry.tolist(), tracks, strict=True)
    )
    return format_cuboids(cuboids, BOX_FILE_HEADER)


class DatasetWriter:
    """Adds frames to the model-labelled dataset in the subdirectory `dataset` of `output_directory`."""

    def __init__(self, output_directory: Path) -> None:
        self._root = root = output_directory / DATASET_DIRECTORY
        self._settings = load_folder_settings(root, Source(path=str(root)))
        is_empty = not root.is_file() and all(path.name.startswith(PARTIAL_PREFIX) for path in root.glob("*"))
        if not (is_empty or self._settings.model_labelled):
            raise OutputConflictError(
                "exists, and is not a model-labelled dataset. Choose another `output_directory`.", path=root
            )
        remove_partial_files(root)

    def check_classes(self, taxonomy: Taxonomy) -> None:
        """Raise `OutputConflictError` if the dataset's class ids differ from those of a model with `taxonomy`."""
        labels = self._settings.labels
        if labels is not None and not dict(enumerate(_list_class_names(taxonomy))).items() <= labels.items():
            raise OutputConflictError(
                "lists other classes than this model has. Choose another `output_directory`.",
                path=self._root / "dataset.yaml",
            )

    def _write_settings(self, taxonomy: Taxonomy, sensor: Sensor) -> None:
        values = {
            "model_labelled": True,
            "labels": dict(enumerate(_list_class_names(taxonomy))),
            "things": list(dict.fromkeys([*taxonomy.things, *taxonomy.box_classes])),
            "sensor": sensor.model_dump(mode="json", include={"forward", "carrier"})
            | {"height": round(sensor.height, 2)},
            "intensity_max": 1,
        }
        if sensor.point_features:
            values["columns"] = sensor.point_channels
        write_dataset_settings(self._root, values)
        self._settings = load_folder_settings(self._root, Source(path=str(self._root)))

    def write_frame(self, name: str, scan: Scan, prediction: Prediction, expected_errors: float) -> None:
        """Write `scan` and its `prediction` as the frame `name`, unless a file of that frame was corrected.

        `expected_errors` ranks the frame for correction. The first frame determines the dataset's sensor.
        """
        if not self._settings.model_labelled:
            sensor = prediction.sensor or scan.sensor or Sensor()
            self._write_settings(prediction.taxonomy, sensor.model_copy(update={"point_features": scan.feature_names}))
        points, boxes = _to_sensor_frame(scan, prediction)
        writers: dict[str, Callable[[Path], object]] = {"points": partial(np.save, arr=points)}
        if boxes is not None:
            writers["boxes"] = partial(
                Path.write_text, data=_format_boxes(boxes, prediction.box_names), encoding="utf-8"
            )
        if prediction.semantic is not None:
            writers["point_labels"] = partial(np.save, arr=_build_point_labels(prediction))
        if corrected_path := ModelLabeledFrame(self._root, name).write_files(writers, expected_errors):
            log_once(f"{corrected_path} was corrected, so the files of that frame are kept.")
