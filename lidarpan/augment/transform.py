"""Global transforms of points and samples."""

from dataclasses import replace

import numpy as np

from lidarpan.geometry.points import transform_points
from lidarpan.structures import Sample


def to_laser_frame(points: np.ndarray, frame_from_laser: np.ndarray | None) -> np.ndarray:
    """Transform (N, 3+) `points` to the laser frame, in which each beam has a constant elevation.

    `frame_from_laser` is (4, 4); None means identity.
    """
    if frame_from_laser is None or np.array_equal(frame_from_laser, np.eye(4)):
        return points
    return transform_points(points, np.linalg.inv(frame_from_laser))


def transform_sample(sample: Sample, new_from_old: np.ndarray) -> Sample:
    """Return `sample` transformed by the (4, 4) `new_from_old`: yaw, flip, uniform scale and translation."""
    return replace(
        sample,
        points=transform_points(sample.points, new_from_old),
        boxes=None if sample.boxes is None else sample.boxes.apply_transform(new_from_old),
        annotated_region=None
        if sample.annotated_region is None
        else sample.annotated_region.apply_transform(new_from_old),
        bev=None if sample.bev is None else sample.bev.apply_transform(new_from_old),
        keypoints=None if sample.keypoints is None else sample.keypoints.apply_transform(new_from_old),
        cameras=tuple(camera.apply_transform(new_from_old) for camera in sample.cameras),
    )
