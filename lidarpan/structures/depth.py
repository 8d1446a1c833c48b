"""Predicted depth maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from lidarpan.structures.camera import CameraImage


@dataclass(frozen=True)
class DepthMaps:
    """One depth map for each camera of a frame. They are in the cameras' frames, so no LiDAR transform changes them."""

    names: tuple[str, ...]
    """The `CameraImage.name` of each map."""
    values: np.ndarray
    """(cameras, height, width) float32 depth in meters along each camera's z axis."""
    intrinsics: np.ndarray
    """(cameras, 3, 3) float64, as in `CameraImage`, for the pixels of `values`. They include the resize and crop."""
    uses_scored_points: bool = False
    """Whether the model read the LiDAR points that depth is scored on. Such maps are not scored."""

    @classmethod
    def from_cameras(cls, values: np.ndarray, cameras: Sequence[CameraImage], *, uses_scored_points: bool) -> Self:
        """Describe (cameras, height, width) `values` that each span the whole image of one of `cameras`.

        `uses_scored_points` is the field of that name.
        """
        intrinsics = [
            np.diag([*np.divide(values.shape[1:], camera.image_size)[::-1], 1]) @ camera.intrinsics
            for camera in cameras
        ]
        return cls(tuple(camera.name for camera in cameras), values, np.stack(intrinsics), uses_scored_points)
