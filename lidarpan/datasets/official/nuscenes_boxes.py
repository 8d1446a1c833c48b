"""Boxes for the nuScenes detection benchmark: in the global frame, with attributes, and as JSON."""

from pathlib import Path
from typing import Any

import numpy as np
import pydantic_core

from lidarpan.datasets.nuscenes.reader import NuScenesReader
from lidarpan.datasets.official.benchmark import build_label_map
from lidarpan.errors import FileError, InputError
from lidarpan.geometry.transforms import convert_quaternions_to_matrices
from lidarpan.metrics.matching import get_box_scores, sort_by_score
from lidarpan.metrics.nuscenes import CLASSES, GlobalBoxes, NuScenesGroundTruth
from lidarpan.structures import Boxes
from lidarpan.utils.logging import log_once

MAX_BOXES_PER_SAMPLE = 500
_MOVING_SPEED_THRESHOLD = 0.2
_DEFAULT_ATTRIBUTES = {
    **dict.fromkeys(CLASSES, ("vehicle.parked", "vehicle.moving")),
    **dict.fromkeys(["barrier", "traffic_cone"], ("", "")),
    **dict.fromkeys(["bicycle", "motorcycle"], ("cycle.without_rider", "cycle.with_rider")),
    "bus": ("vehicle.stopped", "vehicle.moving"),
    "pedestrian": ("pedestrian.standing", "pedestrian.moving"),
}
"""Each class's attribute when stationary and when moving."""
_ATTRIBUTES = {name for pair in _DEFAULT_ATTRIBUTES.values() for name in pair} | {"pedestrian.sitting_lying_down"}
_LABELS = {name: label for label, name in enumerate(CLASSES)}


def build_global_geometry(center: np.ndarray, size: np.ndarray, rotation_matrices: np.ndarray) -> np.ndarray:
    """Return (M, 7) geometry from (M, 3) `center`, `size` (width, length, height) and (M, 3, 3) `rotation_matrices`."""
    return np.column_stack(
        [center, size[:, [1, 0, 2]], np.arctan2(rotation_matrices[:, 1, 0], rotation_matrices[:, 0, 0])]
    )


def read_ground_truth(reader: NuScenesReader, index: int) -> NuScenesGroundTruth:
    """Return the ground truth of frame `index` of `reader`, in the global frame."""
    annotations = reader.annotations(index)
    label = build_label_map(map(reader.native_classes.get, annotations.category.tolist()), CLASSES)[:-1]
    rotation_matrices = convert_quaternions_to_matrices(annotations.rotation)
    boxes = Boxes(
        build_global_geometry(annotations.center, annotations.size, rotation_matrices),
        label,
        velocity=annotations.velocity[:, :2],
    )
    objects = GlobalBoxes(boxes, annotations.attribute)[
        (label >= 0) & (annotations.lidar_points + annotations.radar_points != 0)
    ]
    rack_mask = annotations.category == "static_object.bicycle_rack"
    linear = 2 * rotation_matrices[rack_mask].transpose(0, 2, 1) / boxes.size[rack_mask, :, None]
    unit_from_global = np.concatenate([linear, -linear @ annotations.center[rack_mask, :, None]], axis=2)
    return NuScenesGroundTruth(objects, reader.frame(index).ego_position[:2], unit_from_global)


def transform_boxes_to_global(boxes: Boxes, label_map: np.ndarray, global_from_sensor: np.ndarray) -> Boxes:
    """Return sensor-frame `boxes` as upright float64 boxes under the (4, 4) `global_from_sensor`.

    `label_map` is applied to their labels, and an unknown velocity becomes 0.
    """
    rotation = global_from_sensor[:3, :3]
    yaw = boxes.yaw.astype(np.float64)
    # The sensor is tilted. This undoes the reader's projection of horizontal directions onto the sensor's plane.
    inverse_rotation_xy = np.linalg.inv(rotation[:2, :2])
    heading = np.column_stack([np.cos(yaw), np.sin(yaw)]) @ inverse_rotation_xy
    velocity = (
        np.zeros((len(boxes), 2)) if boxes.velocity is None else np.nan_to_num(boxes.velocity) @ inverse_rotation_xy
    )
    center = boxes.center @ rotation.T + global_from_sensor[:3, 3]
    geometry = np.column_stack([center, np.maximum(boxes.size, 1e-3), np.arctan2(heading[:, 1], heading[:, 0])])
    return Boxes(geometry, label_map[boxes.label], get_box_scores(boxes), velocity)


def to_global(boxes: Boxes, label_map: np.ndarray, global_from_sensor: np.ndarray) -> GlobalBoxes:
    """Convert sensor-frame `boxes` to upright global boxes with the (4, 4) `global_from_sensor`.

    Keeps the 500 highest-scoring boxes whose class `label_map` maps to a benchmark class.
    """
    boxes = boxes[label_map[boxes.label] >= 0]
    if len(boxes) > MAX_BOXES_PER_SAMPLE:
        log_once(
            f"nuScenes takes {MAX_BOXES_PER_SAMPLE} boxes per frame, so its metrics and files keep the top scores."
        )
        boxes = sort_by_score(boxes)[:MAX_BOXES_PER_SAMPLE]
    boxes = transform_boxes_to_global(boxes, label_map, global_from_sensor)
    assert boxes.velocity is not None
    is_moving = np.hypot(*boxes.velocity.T) > _MOVING_SPEED_THRESHOLD
    attribute = np.array(list(_DEFAULT_ATTRIBUTES.values()))[boxes.label, is_moving.astype(np.intp)]
    return GlobalBoxes(boxes, attribute)


def to_json(global_boxes: GlobalBoxes, token: str) -> list[dict[str, Any]]:
    """Return `global_boxes` as the submission records of the sample `token`."""
    boxes = global_boxes.boxes
    assert boxes.velocity is not None
    zero = np.zeros(len(boxes))
    columns = {
        "sample_token": [token] * len(boxes),
        "translation": boxes.center.tolist(),
        "size": boxes.size[:, [1, 0, 2]].tolist(),
        "rotation": np.column_stack([np.cos(boxes.yaw / 2), zero, zero, np.sin(boxes.yaw / 2)]).tolist(),
        "velocity": boxes.velocity.tolist(),
        "detection_name": [CLASSES[label] for label in boxes.label],
        "detection_score": get_box_scores(boxes).tolist(),
        "attribute_name": global_boxes.attribute.tolist(),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def read_results(path: Path) -> dict[str, Any]:
    """Return the entries of the submission at `path`, by sample token."""
    try:
        document = pydantic_core.from_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FileError(f"cannot be read ({error.strerror}). Check the file.", path=path) from error
    except ValueError as error:
        raise FileError(f"not valid JSON ({error}). Give a detection submission, or a directory.", path=path) from error
    if not (isinstance(document, dict) and isinstance(document.get("results"), dict)):
        raise FileError("not a nuScenes detection submission. Give one with 'results', or a directory.", path=path)
    return document["results"]


def from_json(records: Any, token: str, path: Path) -> GlobalBoxes:
    """Parse `records`, the entry of sample `token` in a submission's `results`. Errors name `path`."""

    def build_error(text: str) -> InputError:
        return FileError(f"sample {token}: {text}", path=path)

    def parse_numbers(key: str, *shape: int) -> np.ndarray:
        try:
            values = np.array([record[key] for record in records], np.float64).reshape(len(records), *shape)
        except (KeyError, TypeError, ValueError, OverflowError):
            values = None
        if values is None or not (key == "velocity" or np.isfinite(values).all()):
            raise build_error(f"give each box a '{key}' of {f'{shape[0]} finite numbers' if shape else 'one number'}.")
        return values

    def parse_names(key: str, valid_names: set[str]) -> list[str]:
        values = [str(record.get(key)) for record in records]
        if unknown_names := set(values) - valid_names:
            raise build_error(
                f"unknown {key} '{min(unknown_names)}'. Use one of: {', '.join(map(repr, sorted(valid_names)))}."
            )
        return values

    if not isinstance(records, list) or len(records) > MAX_BOXES_PER_SAMPLE:
        raise build_error(f"give a list of at most {MAX_BOXES_PER_SAMPLE} boxes.")
    center = parse_numbers("translation", 3)
    size = parse_numbers("size", 3)
    rotation = parse_numbers("rotation", 4)
    if not ((size > 0).all() and rotation.any(axis=1).all()):
        raise build_error("give each box a 'size' above 0, and a 'rotation' that is not all 0.")
    label = np.array([_LABELS[name] for name in parse_names("detection_name", set(CLASSES))], np.int64)
    boxes = Boxes(
        build_global_geometry(center, size, convert_quaternions_to_matrices(rotation)),
        label,
        parse_numbers("detection_score"),
        parse_numbers("velocity", 2),
    )
    return GlobalBoxes(boxes, np.array(parse_names("attribute_name", _ATTRIBUTES), str))
