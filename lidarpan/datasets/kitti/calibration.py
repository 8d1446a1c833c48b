"""Reads the calibration of KITTI's LiDAR and left color camera."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from lidarpan.datasets.text_parsing import parse_floats, read_lines, split_fields
from lidarpan.errors import FileError
from lidarpan.geometry.transforms import to_homogeneous

_KITTI_IMAGE_SIZE = (1242, 375)
"""Width and height of most of KITTI's images; the others are at most 18 pixels smaller."""
_TRACKING_KEYS = {"r_rect": "r0_rect", "tr_velo_cam": "tr_velo_to_cam", "tr_imu_velo": "tr_imu_to_velo"}


def _split_matrix_line(line: str) -> tuple[str, list[str]]:
    key, *fields = split_fields(line.replace(":", " ").lower()) or [""]
    return _TRACKING_KEYS.get(key, key), fields


def list_matrix_keys(path: Path) -> list[str]:
    """Return the key of each line of the calibration file `path`, in lower case."""
    return [_split_matrix_line(line)[0] for _, line in read_lines(path)]


def read_matrices(path: Path, sizes: dict[str, int]) -> list[np.ndarray]:
    """Read one (4, 4) matrix from `path` for each key of `sizes`, which gives its stored value count: 9 or 12."""
    lines: dict[str, tuple[int, list[str]]] = {}
    for line_number, line in read_lines(path):
        key, fields = _split_matrix_line(line)
        if key in map(str.lower, sizes) and lines.get(key, (0, fields))[1] != fields:
            raise FileError(f"'{key}' is given twice. Remove one of the lines.", path=path, line=line_number)
        lines[key] = line_number, fields
    matrices = []
    for key, size in sizes.items():
        if key.lower() not in lines:
            raise FileError(f"no line starts with '{key}'. Restore the calibration file.", path=path)
        line_number, fields = lines[key.lower()]
        matrices.append(
            to_homogeneous(np.reshape(parse_floats(fields, [size], path, line_number, f"{size} numbers"), (3, -1)))
        )
        if abs(np.linalg.det(matrices[-1])) < 1e-9:
            raise FileError(f"'{key}' cannot be inverted. Restore the calibration file.", path=path, line=line_number)
    return matrices


def _read_image_size(stem: Path) -> tuple[int, int] | None:
    """Return the width and height of the image at `stem` plus a suffix, or None if there is none."""
    paths = (stem.with_name(stem.name + suffix) for suffix in (".png", ".jpg", ".jpeg"))
    if (path := next(filter(Path.is_file, paths), None)) is None:
        return None
    from PIL import Image

    try:
        with Image.open(path) as image:
            return image.size
    except OSError as error:
        raise FileError("not an image. Restore it, or remove it.", path=path) from error


def _estimate_image_size(projection: np.ndarray) -> tuple[int, int]:
    """Return KITTI's image size if the principal point of `projection` is near its center, else twice that point."""
    width, height = (2 * projection[:2, 2]).round().astype(int).tolist()
    is_kitti_camera = abs(width - _KITTI_IMAGE_SIZE[0]) < 64 and abs(height - _KITTI_IMAGE_SIZE[1]) < 64
    return _KITTI_IMAGE_SIZE if is_kitti_camera or min(width, height) <= 0 else (width, height)


@dataclass(frozen=True)
class Calibration:
    camera_from_lidar: np.ndarray
    """(4, 4) into the rectified camera frame: right, down, forward."""
    image_from_camera: np.ndarray
    """(3, 4): P2."""
    image_size: tuple[int, int]
    """Width and height in pixels."""

    @classmethod
    def from_file(cls, path: Path, image_stem: Path | None = None) -> Self:
        """Read the object or tracking calibration file `path`.

        `image_stem` is the path of one of the camera's images without its suffix. If there is no such image, the image
        size follows from the principal point.
        """
        projection, rectification, unrectified_from_lidar = read_matrices(
            path, {"P2": 12, "R0_rect": 9, "Tr_velo_to_cam": 12}
        )
        camera_from_lidar = rectification @ unrectified_from_lidar
        rotation = camera_from_lidar[:3, :3]
        if abs(rotation @ rotation.T - np.eye(3)).max() > 0.05 or rotation[1, 2] > -0.2:
            raise FileError(
                "R0_rect and Tr_velo_to_cam are not a rotation from a LiDAR frame with z up to a camera frame "
                "with y down. Check that the matrix is not transposed or inverted.",
                path=path,
            )
        image_size = (image_stem and _read_image_size(image_stem)) or _estimate_image_size(projection)
        return cls(camera_from_lidar, projection[:3], image_size)

    @property
    def camera_azimuth(self) -> float:
        """The direction of the camera's optical axis in the LiDAR frame, in radians counter-clockwise from +x."""
        return math.atan2(self.camera_from_lidar[2, 1], self.camera_from_lidar[2, 0])

    @property
    def _lidar_xy_from_camera_xz(self) -> np.ndarray:
        return np.linalg.inv(self.camera_from_lidar)[:2, [0, 2]]

    def convert_rotation_y_to_yaw(self, rotation_y: np.ndarray) -> np.ndarray:
        """Convert (M,) label angles `rotation_y` about the camera's y axis to yaws in the LiDAR frame, in radians."""
        x, y = self._lidar_xy_from_camera_xz @ [np.cos(rotation_y), -np.sin(rotation_y)]
        return np.arctan2(y, x)

    def convert_yaw_to_rotation_y(self, yaw: np.ndarray) -> np.ndarray:
        """Convert (M,) `yaw` in the LiDAR frame to label angles. This inverts `convert_rotation_y_to_yaw`."""
        x, z = np.linalg.solve(self._lidar_xy_from_camera_xz, np.array([np.cos(yaw), np.sin(yaw)]))
        return np.arctan2(-z, x)
