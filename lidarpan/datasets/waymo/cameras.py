"""Waymo's camera images and calibration, independent of the file format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lidarpan.geometry.cameras import OPTICAL_FROM_BODY, Distortion
from lidarpan.geometry.transforms import is_rigid_transform
from lidarpan.io.images import CameraCalibration

CAMERA_NAMES = {1: "FRONT", 2: "FRONT_LEFT", 3: "FRONT_RIGHT", 4: "SIDE_LEFT", 5: "SIDE_RIGHT"}


@dataclass(frozen=True)
class EncodedImage:
    """The JPEG `data` of one camera in one frame, the file `path` that holds it, and its `calibration`."""

    data: bytes
    path: Path
    calibration: CameraCalibration


def build_calibration(
    camera_id: int,
    parameters: Sequence[float],
    extrinsic: Sequence[float],
    image_size: tuple[int, int],
    image_pose: Sequence[float],
    frame_pose: np.ndarray,
    path: Path,
) -> CameraCalibration:
    """Return the calibration of one image against the vehicle frame at the (4, 4) world-from-vehicle `frame_pose`.

    `parameters` are fx, fy, cx, cy, k1, k2, p1, p2 and k3. `extrinsic` is vehicle-from-camera, for camera axes x
    forward, y left and z up, and `image_pose` is world-from-vehicle at the image's time; each has 16 row-major values.
    `camera_id` is a key of `CAMERA_NAMES`, `image_size` is height and width, and `path` is the calibration's file.
    """
    name = CAMERA_NAMES[camera_id]
    world_from_camera = np.reshape(image_pose, (4, 4)) @ np.reshape(extrinsic, (4, 4))
    if len(parameters) != 9 or not (np.isfinite(parameters).all() and is_rigid_transform(world_from_camera)):
        raise ValueError(f"camera {name} has an invalid calibration or pose")
    fx, fy, cx, cy, *coefficients = parameters
    return CameraCalibration(
        name,
        np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]),
        OPTICAL_FROM_BODY @ np.linalg.solve(world_from_camera, frame_pose),
        image_size,
        Distortion("plumb_bob", tuple(coefficients)),
        path,
    )
