"""Depth metrics, scored on LiDAR points that are held out from the model's input."""

import numpy as np

from lidarpan.errors import InputError
from lidarpan.geometry.cameras import compute_in_image_mask, project_points
from lidarpan.metrics.scorer import Metric, build_named_metrics, compute_ratio
from lidarpan.structures import Prediction, Sample, Sensor
from lidarpan.structures.camera import CameraImage
from lidarpan.utils.logging import log_once

METRIC_NAMES = ("AbsRel", "RMSE", "SILog", "delta1")
DEPTH_RANGE = (1.0, 80.0)
"""The true depths that are scored, in meters. Predictions are clipped to this range."""
HELD_OUT_CELL_DEGREES = 2.0
HELD_OUT_PERIOD = 5
"""One of this many angular cells is held out."""
OCCLUSION_CELL_SIZE = 0.01
"""The side of the cells in which only the nearest point is scored, in focal lengths: 0.57° at the image's center."""


def compute_held_out_mask(points: np.ndarray) -> np.ndarray:
    """Return an (N,) mask of the (N, 3+) `points`, in the sensor's frame, that depth is scored on.

    Whole cells of azimuth and elevation are held out, no two of them adjacent. With single points, the model would
    still read the same surface from the next return or from a past sweep.
    """
    x, y, z = points[:, :3].T.astype(np.float64)
    azimuth_index = np.floor(np.degrees(np.arctan2(y, x)) / HELD_OUT_CELL_DEGREES)
    elevation_index = np.floor(np.degrees(np.arctan2(z, np.hypot(x, y))) / HELD_OUT_CELL_DEGREES)
    return (azimuth_index + 2 * elevation_index) % HELD_OUT_PERIOD == 0


def find_visible_points(xyz: np.ndarray, camera: CameraImage) -> np.ndarray:
    """Return the indices of the (N, 3+) `xyz` that are in the image of `camera` and nearest in their occlusion cell.

    The LiDAR is not at the camera's position, so it also measures surfaces that the image does not show.
    """
    pixels, depth = project_points(xyz, camera.intrinsics, camera.camera_from_lidar)
    indices = np.flatnonzero(compute_in_image_mask(pixels, camera.image_size))
    indices = indices[depth[indices].argsort(kind="stable")]
    cells = np.floor(project_points(xyz[indices], np.eye(3), camera.camera_from_lidar)[0] / OCCLUSION_CELL_SIZE)
    return indices[np.unique(cells[:, 0] + 1j * cells[:, 1], return_index=True)[1]]


def compute_depth_errors(predicted: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the values of `METRIC_NAMES` for one image's (N,) positive `predicted` and `expected` depths in meters."""
    log_errors = np.log(predicted / expected)
    return np.array(
        [
            np.mean(abs(predicted - expected) / expected),
            np.sqrt(np.mean(np.square(predicted - expected))),
            100 * log_errors.std(),
            np.mean(np.maximum(predicted / expected, expected / predicted) < 1.25),
        ]
    )


class DepthScores(Metric):
    """Averages the errors of each image, over the keyframe's held-out points that are valid for `sensor`."""

    def __init__(self, sensor: Sensor) -> None:
        self.sensor = sensor
        self.sums = np.zeros(len(METRIC_NAMES))
        self.image_count = 0

    def update(self, index: int, sample: Sample, prediction: Prediction) -> None:
        if (maps := prediction.depth) is None:
            return
        if maps.uses_scored_points:
            log_once("Depth is not scored, as it was predicted from all LiDAR points. Evaluate the model instead.")
            return
        if not sample.cameras:
            log_once("Depth is not scored on frames without cameras. To read them, set 'data.cameras={}'.")
            return
        cameras = {camera.name: camera for camera in sample.cameras}
        if unknown_names := set(maps.names) - cameras.keys():
            raise InputError(
                f"{sample.name}: there is a depth map for the camera '{min(unknown_names)}'; expected one of: "
                f"{', '.join(cameras)}."
            )
        keyframe_xyz = sample.points[self.sensor.compute_valid_mask(sample.points) & (sample.points[:, 4] == 0), :3]
        for name, values, intrinsics in zip(maps.names, maps.values, maps.intrinsics, strict=True):
            camera = cameras[name]
            xyz = keyframe_xyz[find_visible_points(keyframe_xyz, camera)]
            pixels, depth = project_points(xyz[compute_held_out_mask(xyz)], intrinsics, camera.camera_from_lidar)
            scored_mask = compute_in_image_mask(pixels, values.shape)
            scored_mask &= (depth >= DEPTH_RANGE[0]) & (depth <= DEPTH_RANGE[1])
            if scored_mask.any():
                columns, rows = pixels[scored_mask].astype(np.intp).T
                predicted = np.nan_to_num(values[rows, columns]).clip(*DEPTH_RANGE)
                self.sums += compute_depth_errors(predicted, depth[scored_mask])
                self.image_count += 1

    def compute(self) -> dict[str, float]:
        return build_named_metrics("depth/*", METRIC_NAMES, compute_ratio(self.sums, np.array(self.image_count)))
