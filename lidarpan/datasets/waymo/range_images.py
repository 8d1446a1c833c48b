"""Converts range images to points in the vehicle frame."""

import math
from dataclasses import dataclass

import numpy as np

from lidarpan.datasets.waymo.segment import TOP_LASER, RangeImage, RawFrame
from lidarpan_ops.jit import jit

_NO_POSES = np.zeros((0, 0, 6), np.float32)


@dataclass(frozen=True)
class Keyframe:
    """One frame's points: the first returns of lasers 1 to 5, then their second returns, each row by row."""

    points: np.ndarray
    """(N, 5 + K) float32. Intensity is the tanh of the file's, which has no upper bound."""
    laser: np.ndarray
    """(N,) int8; 1 is the top laser."""
    echo: np.ndarray
    """(N,) int8: 0 for a first return, and 1 for a second."""
    row: np.ndarray
    column: np.ndarray
    """(N,) int32 in that return's range image."""
    in_no_label_zone: np.ndarray
    """(N,) bool."""
    labels: np.ndarray | None
    """(N, 2) int32 instance and class ids as stored, and 0 for the lasers that have none."""
    top_shape: tuple[int, int]
    """Rows and columns of the top laser's images."""
    world_from_vehicle: np.ndarray


@jit()
def _unproject_pixels(
    values: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    inclinations: np.ndarray,
    azimuths: np.ndarray,
    vehicle_from_laser: np.ndarray,
    poses: np.ndarray,
    vehicle_from_world: np.ndarray,
    points: np.ndarray,
) -> None:
    """Fill x, y and z of `points`. `inclinations` and `azimuths` hold the cosine and sine for each row and column."""
    for point_index in range(len(rows)):
        row = rows[point_index]
        column = columns[point_index]
        horizontal_range = values[row, column, 0] * inclinations[row, 0]
        x = horizontal_range * azimuths[column, 0]
        y = horizontal_range * azimuths[column, 1]
        z = values[row, column, 0] * inclinations[row, 1]
        x, y, z = _transform_point(vehicle_from_laser, x, y, z)
        if len(poses):
            y, z = _rotate_2d(y, z, poses[row, column, 0])
            z, x = _rotate_2d(z, x, poses[row, column, 1])
            x, y = _rotate_2d(x, y, poses[row, column, 2])
            x = x + poses[row, column, 3]
            y = y + poses[row, column, 4]
            z = z + poses[row, column, 5]
            x, y, z = _transform_point(vehicle_from_world, x, y, z)
        points[point_index, 0] = x
        points[point_index, 1] = y
        points[point_index, 2] = z


@jit()
def _rotate_2d(x: float, y: float, angle: float) -> tuple[float, float]:
    cos = math.cos(angle)
    sin = math.sin(angle)
    return cos * x - sin * y, sin * x + cos * y


@jit()
def _transform_point(matrix: np.ndarray, x: float, y: float, z: float) -> tuple[float, float, float]:
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3],
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3],
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3],
    )


def _compute_ray_directions(image: RangeImage) -> list[np.ndarray]:
    """Return the cosine and sine of each row's inclination and each column's azimuth. Row 0 is the highest beam."""
    (height, width, _) = image.values.shape
    (low, high) = image.inclination_range
    extrinsic = image.vehicle_from_laser
    inclinations = (
        image.inclinations if len(image.inclinations) else low + (np.arange(height) + 0.5) / height * (high - low)
    )
    azimuths = np.pi - 2 * np.pi * (np.arange(width) + 0.5) / width - math.atan2(extrinsic[1, 0], extrinsic[0, 0])
    return [np.column_stack([np.cos(angles), np.sin(angles)]) for angles in (inclinations[::-1], azimuths)]


def to_keyframe(raw_frame: RawFrame, *, include_elongation: bool = False) -> Keyframe:
    """Convert the range images of `raw_frame` to vehicle-frame points; `include_elongation` adds a column."""
    images = sorted(raw_frame.images, key=lambda image: (image.echo, image.laser))
    pixel_indices = [np.flatnonzero(image.values[:, :, 0] > 0).astype(np.int32) for image in images]
    counts = list(map(len, pixel_indices))
    point_count = sum(counts)
    vehicle_from_world = np.linalg.inv(raw_frame.world_from_vehicle)
    points = np.zeros((point_count, 5 + include_elongation), np.float32)
    no_label_mask = np.empty(point_count, bool)
    (rows, columns) = np.empty((2, point_count), "i4")
    labels = np.zeros((point_count, 2), np.int32) if any(image.labels is not None for image in images) else None
    for image, valid_pixels, end in zip(images, pixel_indices, np.cumsum(counts), strict=True):
        point_slice = slice(end - len(valid_pixels), end)
        rows[point_slice], columns[point_slice] = np.divmod(valid_pixels, image.values.shape[1])
        inclinations, azimuths = _compute_ray_directions(image)
        extrinsic = np.array(image.vehicle_from_laser)
        poses = _NO_POSES if image.poses is None else image.poses
        _unproject_pixels(
            image.values,
            rows[point_slice],
            columns[point_slice],
            inclinations,
            azimuths,
            extrinsic,
            poses,
            vehicle_from_world,
            points[point_slice],
        )
        values = image.values.reshape(-1, 4).take(valid_pixels, axis=0)
        points[point_slice, 3] = np.tanh(values[:, 1]).clip(0, 1)
        if include_elongation:
            points[point_slice, 5] = values[:, 2]
        no_label_mask[point_slice] = values[:, 3] > 0
        if labels is not None and image.labels is not None:
            labels[point_slice] = image.labels.reshape(-1, 2).take(valid_pixels, axis=0)
    laser, echo = np.array([(image.laser, image.echo) for image in images], np.int8).T.repeat(counts, axis=1)
    top_shape = next(image.values.shape[:2] for image in images if image.laser == TOP_LASER)
    return Keyframe(points, laser, echo, rows, columns, no_label_mask, labels, top_shape, raw_frame.world_from_vehicle)
