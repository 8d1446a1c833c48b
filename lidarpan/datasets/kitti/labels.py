"""Parses KITTI's label files, without needing scans or calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

import numpy as np

from lidarpan.datasets.kitti.calibration import Calibration
from lidarpan.datasets.text_parsing import check_box_units, parse_floats, read_lines, split_fields

_LINE_FORMAT = "a type, then truncation, occlusion, alpha, a 2D box, h w l, x y z, rotation_y and an optional score"


@dataclass(frozen=True)
class KittiLabels:
    """One row for each line, DontCare included, in the file's own conventions."""

    types: np.ndarray
    """(M,) str, as written."""
    truncation: np.ndarray
    occlusion: np.ndarray
    alpha: np.ndarray
    image_box: np.ndarray
    """(M, 4) pixels: left, top, right, bottom."""
    dimensions: np.ndarray
    """(M, 3): height, width, length."""
    location: np.ndarray
    """(M, 3): the bottom center in the rectified camera frame."""
    rotation_y: np.ndarray
    score: np.ndarray
    """NaN where the line has none."""
    frame: np.ndarray
    """(M,) int64; -1 outside the tracking benchmark, as is `track`."""
    track: np.ndarray

    def __len__(self) -> int:
        return len(self.types)

    def __getitem__(self, indices: np.ndarray | slice) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[indices] for field in fields(self)})

    @property
    def dont_care(self) -> np.ndarray:
        return np.array([name.lower() == "dontcare" for name in self.types.tolist()], bool)

    def to_lidar_boxes(self, calibration: Calibration) -> np.ndarray:
        """Return (M, 7) float32 boxes in the LiDAR frame of `calibration`."""
        lidar_from_camera = np.linalg.inv(calibration.camera_from_lidar)
        center = self.location @ lidar_from_camera[:3, :3].T + lidar_from_camera[:3, 3]
        center[:, 2] += self.dimensions[:, 0] / 2
        yaw = calibration.convert_rotation_y_to_yaw(self.rotation_y)
        return np.column_stack([center, self.dimensions[:, ::-1], yaw]).astype(np.float32)


def _build_labels(types: Sequence[str], rows: Sequence[list[float]], ids: Sequence[list[float]]) -> KittiLabels:
    table = np.array([[*row, np.nan][:15] for row in rows]).reshape(-1, 15)
    frame, track = np.array(ids, np.int64).reshape(-1, 2).T
    truncation, occlusion, alpha = table[:, :3].T
    return KittiLabels(
        *(np.array(types, str), truncation, occlusion, alpha),
        *(table[:, 3:7], table[:, 7:10], table[:, 10:13], table[:, 13], table[:, 14], frame, track),
    )


def read_labels(path: Path, tracking: bool = False) -> KittiLabels:
    """Read `path`: a frame's `label_2` or result file or, with `tracking`, a sequence's `label_02` file."""
    types = []
    rows = []
    ids = []
    type_column, expected = (2, f"a frame, a track, {_LINE_FORMAT}") if tracking else (0, _LINE_FORMAT)
    for line_number, line in read_lines(path):
        line_fields = split_fields(line)
        rows.append(parse_floats(line_fields[type_column + 1 :], [14, 15], path, line_number, expected))
        ids.append(
            parse_floats(line_fields[:type_column], [2], path, line_number, expected) if tracking else [-1.0, -1.0]
        )
        types.append(line_fields[type_column])
    labels = _build_labels(types, rows, ids)
    object_mask = ~labels.dont_care
    check_box_units(labels.dimensions[object_mask], labels.rotation_y[object_mask], path, "Convert rotation_y.")
    return labels
