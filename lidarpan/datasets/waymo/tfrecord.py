"""Reads Waymo v1 segments: one TFRecord file with one message per frame."""

import math
import struct
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError

from lidarpan.datasets.waymo.cameras import CAMERA_NAMES, EncodedImage, build_calibration
from lidarpan.datasets.waymo.messages import BOX_FIELDS, MESSAGES
from lidarpan.datasets.waymo.segment import (
    TOP_LASER,
    Annotations,
    RangeImage,
    RawFrame,
    Segment,
    hash_object_id,
    translate_decode_errors,
)
from lidarpan.datasets.waymo.wire_format import iterate_protobuf_fields

_HEADER_SIZE = 12
_FOOTER_SIZE = 4
"""In bytes. A record's header holds its length and the length's checksum; its footer holds the data's checksum."""
_MAX_IMAGE_BYTES = 2**28
"""The size limit for one decompressed image. The largest in the dataset has 4 MB."""


def _verify_checksum(data: bytes, checksum: bytes) -> bytes:
    crc = google_crc32c.value(data)
    if struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF) != checksum:
        raise ValueError("a record's checksum is wrong")
    return data


def _has_field(file: BinaryIO, size: int, *field_path: int) -> bool:
    """Return whether the message at the current file position has the nested field with the numbers `field_path`."""
    return any(
        field_number == field_path[0] and (_has_field(file, length, *field_path[1:]) if field_path[1:] else length > 0)
        for field_number, length in iterate_protobuf_fields(file, size)
    )


def _read_frame_header(file: BinaryIO, size: int) -> tuple[Any, int, bool]:
    """Return a frame's context, its timestamp and whether it has segmentation labels, skipping its images."""
    context = None
    timestamp = None
    is_segmented = False
    laser_count = 0
    for field_number, value in iterate_protobuf_fields(file, size):
        if field_number == 1:
            context = MESSAGES["Context"].FromString(file.read(value))
        elif field_number == 2:
            timestamp = value
        elif field_number == 5:
            is_segmented = is_segmented or _has_field(file, value, 2, 6)
            laser_count += 1
        if context and timestamp is not None and laser_count == 5:
            break
    if not (context and context.name and laser_count) or timestamp is None or timestamp >= 2**63:
        raise ValueError("a record is not a frame with LiDAR data")
    return context, timestamp, is_segmented


def _decode_matrix(compressed: bytes, message_name: str) -> np.ndarray | None:
    if not compressed:
        return None
    matrix = MESSAGES[message_name].FromString(zlib.decompressobj().decompress(compressed, _MAX_IMAGE_BYTES))
    values = (
        np.frombuffer(matrix.data, "<f4").copy() if message_name == "MatrixFloat" else np.array(matrix.data, np.int32)
    )
    return values.reshape(tuple(matrix.shape.dims))


class TFRecordSegment(Segment):
    def list_files(self) -> list[Path]:
        return [self.path]

    def get_label_path(self) -> Path:
        return self.path

    def _build_index(self) -> dict[str, np.ndarray]:
        frames: list[tuple[int, int, int, bool]] = []
        offset = 0
        with translate_decode_errors(self.path, DecodeError), self.path.open("rb") as file:
            file_size = self.path.stat().st_size
            while offset < file_size or not frames:
                file.seek(offset)
                header = file.read(_HEADER_SIZE)
                size = (
                    int.from_bytes(_verify_checksum(header[:8], header[8:]), "little")
                    if len(header) == _HEADER_SIZE
                    else file_size
                )
                if offset + _HEADER_SIZE + size + _FOOTER_SIZE > file_size:
                    raise ValueError(f"it is truncated after {len(frames)} frames")
                context, timestamp, is_segmented = _read_frame_header(file, size)
                frames.append((timestamp, offset + _HEADER_SIZE, size, is_segmented))
                offset += _HEADER_SIZE + size + _FOOTER_SIZE
            extrinsics = {laser.name: np.reshape(laser.extrinsic.values, (4, 4)) for laser in context.calibrations}
            if TOP_LASER not in extrinsics:
                raise ValueError("it lacks the top laser's calibration")
        table = np.array(sorted(frames), np.int64)
        return {
            "context": np.array([context.name]),
            "vehicle_from_top": extrinsics[TOP_LASER],
            "timestamp": table[:, 0],
            "segmented": table[:, 3] > 0,
            "record": table[:, 1:3],
        }

    def _read_frame_message(self, frame_index: int, message_name: str = "Frame") -> Any:
        offset, size = self.index["record"][frame_index].tolist()
        with self.path.open("rb") as file:
            file.seek(offset)
            return MESSAGES[message_name].FromString(_verify_checksum(file.read(size), file.read(_FOOTER_SIZE)))

    def read_raw_frame(self, frame_index: int) -> RawFrame:
        with translate_decode_errors(self.path, DecodeError, zlib.error):
            message = self._read_frame_message(frame_index)
            images = []
            calibrations = {calibration.name: calibration for calibration in message.context.calibrations}
            for laser in message.lasers:
                calibration = calibrations[laser.name]
                poses = _decode_matrix(laser.first.poses, "MatrixFloat")
                extrinsic = np.reshape(calibration.extrinsic.values, (4, 4))
                inclinations = np.array(calibration.inclinations)
                inclination_range = calibration.lowest, calibration.highest
                for return_index, image in enumerate((laser.first, laser.second)):
                    if (values := _decode_matrix(image.values, "MatrixFloat")) is not None:
                        labels = _decode_matrix(image.labels, "MatrixInt32")
                        images.append(
                            RangeImage(
                                laser.name,
                                return_index,
                                values,
                                extrinsic,
                                inclinations,
                                inclination_range,
                                poses,
                                labels,
                            )
                        )
            return RawFrame(np.reshape(message.pose.values, (4, 4)), images)

    def read_vehicle_pose(self, frame_index: int) -> np.ndarray:
        with translate_decode_errors(self.path, DecodeError):
            return np.reshape(self._read_frame_message(frame_index).pose.values, (4, 4))

    def read_annotations(self, frame_index: int) -> Annotations:
        with translate_decode_errors(self.path, DecodeError):
            float_values = []
            integer_values = []
            for label in self._read_frame_message(frame_index).labels:
                metadata = label.metadata
                speed = (metadata.speed_x, metadata.speed_y) if metadata.HasField("speed_x") else (math.nan, math.nan)
                float_values.append([*(getattr(label.box, name) for name in BOX_FIELDS), *speed])
                integer_values.append([label.type, label.difficulty, label.points, hash_object_id(label.id)])
            return Annotations.from_rows(np.array(float_values), np.array(integer_values, np.int64))

    def has_camera_images(self) -> bool:
        with translate_decode_errors(self.path, DecodeError):
            images = self._read_frame_message(0, "CameraFrame").images
            return any(image.name in CAMERA_NAMES and image.data for image in images)

    def read_camera_images(self, frame_index: int, camera_ids: Collection[int]) -> list[EncodedImage]:
        with translate_decode_errors(self.path, DecodeError):
            message = self._read_frame_message(frame_index, "CameraFrame")
            records = {record.name: record for record in message.context.calibrations}
            images = []
            for image in message.images:
                if image.name not in camera_ids or not image.data:
                    continue
                if (record := records.get(image.name)) is None:
                    raise ValueError(f"it lacks the calibration of camera {CAMERA_NAMES[image.name]}")
                calibration = build_calibration(
                    image.name,
                    list(record.intrinsic),
                    record.extrinsic.values,
                    (record.height, record.width),
                    image.pose.values,
                    np.reshape(message.pose.values, (4, 4)),
                    self.path,
                )
                images.append(EncodedImage(image.data, self.path, calibration))
            return images
