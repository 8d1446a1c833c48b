"""Reads the `camera_image` and `camera_calibration` components of a Waymo v2 segment."""

from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet

from lidarpan.datasets.caching import FileSignature, get_file_signature
from lidarpan.datasets.waymo.cameras import CAMERA_NAMES, EncodedImage, build_calibration
from lidarpan.datasets.waymo.parquet_pages import read_columns
from lidarpan.datasets.waymo.segment import translate_decode_errors
from lidarpan.errors import FileError

_CAMERA_COLUMN = "key.camera_name"
_IMAGE_COLUMN = "[CameraImageComponent].image"
_CALIBRATION_COLUMNS = (
    *("extrinsic.transform", "height", "width"),
    *(f"intrinsic.{name}" for name in ("f_u", "f_v", "c_u", "c_v", "k1", "k2", "p1", "p2", "k3")),
)


@lru_cache(maxsize=1)
def _read_image_column(signature: FileSignature, row_group: int) -> Any:
    """Return the images of one row group, the smallest unit that pyarrow reads. Consecutive frames share it."""
    with pyarrow.parquet.ParquetFile(signature.path, pre_buffer=False) as file:
        return file.read_row_group(row_group, [_IMAGE_COLUMN], use_threads=False)[_IMAGE_COLUMN]


class ParquetCameras:
    """The cameras of one segment, from its component files `image_path` and `calibration_path`."""

    def __init__(self, image_path: Path, calibration_path: Path) -> None:
        self._image_path = image_path
        self._calibration_path = calibration_path
        with translate_decode_errors(image_path, pyarrow.ArrowException):
            timestamps, self._camera_ids, self._poses = read_columns(
                image_path, "key.frame_timestamp_micros", _CAMERA_COLUMN, "[CameraImageComponent].pose.transform"
            )
            self._timestamps = np.array(timestamps, np.int64)
            metadata = pyarrow.parquet.read_metadata(image_path)
            row_counts = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
            self._row_group_starts = np.cumsum([0, *row_counts])
        if not calibration_path.is_file():
            raise FileError("no such file. Download this segment's camera_calibration.", path=calibration_path)
        with translate_decode_errors(calibration_path, pyarrow.ArrowException):
            names = (f"[CameraCalibrationComponent].{name}" for name in _CALIBRATION_COLUMNS)
            rows = zip(*read_columns(calibration_path, _CAMERA_COLUMN, *names), strict=True)
            self._calibration_rows = {camera_id: row for camera_id, *row in rows}

    def read_images(self, timestamp: int, frame_pose: np.ndarray, camera_ids: Collection[int]) -> list[EncodedImage]:
        """Read the images of `camera_ids` for the frame at `timestamp`, whose (4, 4) vehicle pose is `frame_pose`."""
        images = []
        for row_index in np.flatnonzero(self._timestamps == timestamp).tolist():
            if (camera_id := self._camera_ids[row_index]) not in camera_ids:
                continue
            with translate_decode_errors(self._calibration_path):
                if camera_id not in self._calibration_rows:
                    raise ValueError(f"it lacks the calibration of camera {CAMERA_NAMES[camera_id]}")
                extrinsic, height, width, *parameters = self._calibration_rows[camera_id]
                image_pose = self._poses[row_index]
                calibration = build_calibration(
                    camera_id, parameters, extrinsic, (height, width), image_pose, frame_pose, self._calibration_path
                )
            with translate_decode_errors(self._image_path, pyarrow.ArrowException):
                row_group = int(self._row_group_starts.searchsorted(row_index, "right")) - 1
                column = _read_image_column(get_file_signature(self._image_path), row_group)
                if data := column[row_index - int(self._row_group_starts[row_group])].as_py():
                    images.append(EncodedImage(data, self._image_path, calibration))
        return images
