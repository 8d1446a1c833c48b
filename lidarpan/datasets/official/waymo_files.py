"""Waymo's prediction files: lists of objects, and lists of label images.

Both are repeated fields, so the serialized frames concatenate into the file of a whole split.
"""

import zlib
from collections import defaultdict
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from lidarpan.datasets.waymo.messages import BOX_FIELDS, SCHEMA, build_message_classes
from lidarpan.datasets.waymo.metadata import POINT_CLASSES
from lidarpan.datasets.waymo.range_images import Keyframe
from lidarpan.datasets.waymo.segment import TOP_LASER
from lidarpan.errors import FileError
from lidarpan.metrics.matching import get_box_scores
from lidarpan.metrics.waymo import TYPES
from lidarpan.structures import Boxes

FrameKey = tuple[str, int]
"""A frame's context name and timestamp."""

_MESSAGES = build_message_classes(
    {
        **SCHEMA,
        "Object": {
            "label": (1, "Label"),
            "score": (2, "float"),
            "overlap_with_nlz": (3, "bool"),
            "context": (4, "string"),
            "timestamp": (5, "int64"),
        },
        "Objects": {"entries": (1, "Object[]")},
        "Segmented": {"lasers": (1, "Laser[]"), "context": (2, "string"), "timestamp": (3, "int64")},
        "SegmentedFrames": {"entries": (1, "Segmented[]")},
        # The upload format: one of those lists, plus the author's details.
        "DetectionUpload": {"results": (11, "Objects")},
        "SegmentationUpload": {"results": (10, "SegmentedFrames")},
        # A packed varint below 128 is one byte of the same value.
        "SmallMatrix": {"data": (1, "bytes"), "shape": (2, "Shape")},
    }
)
_TASKS = {
    "Objects": "detection",
    "SegmentedFrames": "segmentation",
    "DetectionUpload": "detection",
    "SegmentationUpload": "segmentation",
}
_MAX_BYTES_PER_PIXEL = 24


def serialize_objects(key: FrameKey, boxes: Boxes, overlaps_no_label_zone: np.ndarray) -> bytes:
    """Serialize the `boxes` of frame `key`, whose labels index `TYPES`, with their (M,) `overlaps_no_label_zone`."""
    message = _MESSAGES["Objects"]()
    rows = zip(
        boxes.geometry.tolist(),
        boxes.label.tolist(),
        get_box_scores(boxes).tolist(),
        overlaps_no_label_zone.tolist(),
        strict=True,
    )
    for geometry, label, score, in_zone in rows:
        label_fields = {"box": dict(zip(BOX_FIELDS, geometry, strict=True)), "type": label + 1}
        message.entries.add(label=label_fields, score=score, overlap_with_nlz=in_zone, context=key[0], timestamp=key[1])
    return message.SerializeToString()


def _get_top_laser_pixels(keyframe: Keyframe, return_index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the point indices, rows and columns of the top laser's return `return_index`."""
    point_indices = np.flatnonzero((keyframe.laser == TOP_LASER) & (keyframe.echo == return_index))
    return point_indices, keyframe.row[point_indices], keyframe.column[point_indices]


def serialize_label_images(key: FrameKey, keyframe: Keyframe, ids: np.ndarray) -> bytes:
    """Serialize the label images of frame `key`, from the (N,) class `ids` of the points of `keyframe`."""
    laser: dict[str, Any] = {"name": TOP_LASER}
    for return_index, name in enumerate(("first", "second")):
        point_indices, rows, columns = _get_top_laser_pixels(keyframe, return_index)
        image = np.zeros((*keyframe.top_shape, 2), np.uint8)
        image[rows, columns, 1] = ids[point_indices]
        matrix = _MESSAGES["SmallMatrix"](data=image.tobytes(), shape={"dims": image.shape})
        laser[name] = {"labels": zlib.compress(matrix.SerializeToString())}
    frame = {"lasers": [laser], "context": key[0], "timestamp": key[1]}
    return _MESSAGES["SegmentedFrames"](entries=[frame]).SerializeToString()


def read_entries(path: Path) -> tuple[str, dict[FrameKey, list[Any]]]:
    """Return the task of the file at `path`, "detection" or "segmentation", and its entries by frame."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot be read ({error.strerror}). Check the file.", path=path) from error
    for message_name, task in _TASKS.items():
        try:
            message = _MESSAGES[message_name].FromString(content)
        except DecodeError:
            continue
        entries = getattr(message, "results", message).entries
        if entries and entries[0].context and entries[0].HasField("timestamp"):
            frames = defaultdict(list)
            for entry in entries:
                frames[entry.context, entry.timestamp].append(entry)
            return task, dict(frames)
    raise FileError(
        "no Waymo predictions here. Give a whole Objects or SegmentationFrameList file under 2 GB.", path=path
    )


def parse_boxes(entries: list[Any], path: Path) -> tuple[Boxes, np.ndarray]:
    """Return the boxes of a frame's `entries`, with labels that index `TYPES`, and their no-label zone flags.

    Errors name `path`.
    """
    get_geometry = attrgetter(*BOX_FIELDS)
    rows = [
        (*get_geometry(entry.label.box), entry.label.type - 1, entry.score, entry.overlap_with_nlz) for entry in entries
    ]
    table = np.array(rows, np.float64).reshape(-1, 10)
    if not (np.isfinite(table).all() and np.isin(table[:, 7], range(len(TYPES))).all()):
        raise FileError(
            f"give each object in {entries[0].context} a finite box and score, and a type of 1 to 4.", path=path
        )
    return Boxes(table[:, :7], table[:, 7].astype(np.int64), table[:, 8]), table[:, 9] > 0


def decode_label_images(entry: Any, max_pixel_count: int) -> list[np.ndarray]:
    """Return the top laser's label image for each return in `entry`, of at most `max_pixel_count` pixels."""
    (laser,) = (laser for laser in entry.lasers if laser.name == TOP_LASER)
    images = []
    for image in (laser.first, laser.second):
        decompressed = zlib.decompressobj().decompress(image.labels, _MAX_BYTES_PER_PIXEL * max_pixel_count + 64)
        matrix = _MESSAGES["MatrixInt32"].FromString(decompressed)
        images.append(np.array(matrix.data, np.int32).reshape(tuple(matrix.shape.dims)))
    return images


def parse_class_ids(entry: Any, keyframe: Keyframe, path: Path) -> np.ndarray:
    """Return the (N,) class ids in `entry` for the points of `keyframe`; 0 for other lasers. Errors name `path`."""
    (height, width) = keyframe.top_shape
    ids = np.zeros(len(keyframe.points), np.int32)
    try:
        for return_index, image in enumerate(decode_label_images(entry, height * width)):
            point_indices, rows, columns = _get_top_laser_pixels(keyframe, return_index)
            ids[point_indices] = image.reshape(height, width, 2)[rows, columns, 1]
        if not 0 <= ids.min(initial=0) <= ids.max(initial=0) < len(POINT_CLASSES):
            raise ValueError("unknown class id")
    except (ValueError, DecodeError, zlib.error) as error:
        raise FileError(
            f"give frame {entry.timestamp} of {entry.context} a {height} × {width} × 2 image for both returns "
            f"of the top laser, with classes 0 to {len(POINT_CLASSES) - 1} in its second channel.",
            path=path,
        ) from error
    return ids
