"""A ring of level pinhole cameras with one optical center, whose images are resampled from one panorama.

The ray caster is fast because the rays of a column share a ground track, which holds for a panorama of any size.
"""

import math
from collections.abc import Sequence

import numpy as np

from lidarpan.errors import InputError
from lidarpan.geometry.transforms import build_z_rotation
from lidarpan.structures.camera import CameraImage
from lidarpan_ops.jit import jit

CAMERA_OFFSET_Z = -0.2
"""The height of the optical center above the LiDAR, in meters."""
_FIELD_OF_VIEW_OVERLAP = math.radians(10)
_MAX_FIELD_OF_VIEW = math.radians(100)
_OPTICAL_FROM_BODY = np.array([[0, -1, 0, 0], [0, 0, -1, CAMERA_OFFSET_Z], [1, 0, 0, 0], [0, 0, 0, 1]])


@jit()
def _resample_panorama(panorama: np.ndarray, yaw: float, focal_length: float, width: int) -> np.ndarray:
    """Return the (H, `width`, 3) image of the camera at `yaw`, interpolated from a (columns, H + 2, 3) `panorama`."""
    column_count = panorama.shape[0]
    height = panorama.shape[1] - 2
    image = np.empty((height, width, 3), np.uint8)
    for u in range(width):
        angle = math.atan((width / 2 - u - 0.5) / focal_length)
        position = (yaw + angle) / (2 * math.pi) * column_count
        column_weight = position - math.floor(position)
        first_column = panorama[math.floor(position) % column_count]
        second_column = panorama[(math.floor(position) + 1) % column_count]
        cos = math.cos(angle)
        for v in range(height):
            row_position = (height / 2 - v - 0.5) * cos + (height + 1) / 2
            row = np.uint64(row_position)
            next_row = row + np.uint64(1)
            row_weight = row_position - row
            for channel in range(3):
                first = (1 - row_weight) * first_column[row, channel] + row_weight * first_column[next_row, channel]
                second = (1 - row_weight) * second_column[row, channel] + row_weight * second_column[next_row, channel]
                image[v, u, channel] = first + column_weight * (second - first) + 0.5
    return image


class CameraRig:
    """`camera_count` cameras with images of `image_size` (height, width), counter-clockwise from +x.

    `selected_names` lists those to render, in order; None selects all.
    """

    def __init__(self, camera_count: int, image_size: tuple[int, int], selected_names: Sequence[str] | None) -> None:
        yaws = {f"camera_{index}": math.tau * index / camera_count for index in range(camera_count)}
        if unknown_names := set(selected_names or ()) - yaws.keys():
            raise InputError(
                f"the simulated streets have no camera '{min(unknown_names)}'. They have: {', '.join(yaws)}.",
                key="data.cameras.names",
            )
        self._yaws = {name: yaws[name] for name in selected_names or yaws}
        self.names = tuple(self._yaws)
        height, self._width = image_size
        field_of_view = min(math.tau / camera_count + _FIELD_OF_VIEW_OVERLAP, _MAX_FIELD_OF_VIEW)
        self._focal_length = focal_length = self._width / 2 / math.tan(field_of_view / 2)
        self._intrinsics = np.array([[focal_length, 0, self._width / 2], [0, focal_length, height / 2], [0, 0, 1]])
        self.column_count = math.ceil(math.tau * focal_length)
        self.slopes = (np.arange(height + 2) - (height + 1) / 2) / focal_length
        """The panorama's columns and the elevation tangents of its rows: one ray for a pixel at an image's center."""

    def extract_images(self, panorama: np.ndarray) -> tuple[CameraImage, ...]:
        """Return each selected camera's view of `panorama`, (`column_count`, len(`slopes`), 3) uint8."""
        return tuple(
            CameraImage(
                name,
                _resample_panorama(panorama, yaw, self._focal_length, self._width),
                self._intrinsics.copy(),
                _OPTICAL_FROM_BODY @ build_z_rotation(-yaw),
            )
            for name, yaw in self._yaws.items()
        )
