"""Translates samples that are not centered on a sensor into the grid: odometry-frame scans and large clouds."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lidarpan.augment.transform import transform_sample
from lidarpan.geometry.point_distribution import PointDistribution
from lidarpan.geometry.sensor_position import find_offset_sensor, sample_ordered_returns
from lidarpan.geometry.transforms import build_z_rotation
from lidarpan.io.origins import is_return, subsample_returns
from lidarpan.structures import CameraImage, Grid, Sample, Sensor

_MIN_CORE_POINTS = 16
"""A core with fewer points is only the context of its neighbors."""


def _translate_origin(sample: Sample, position: np.ndarray) -> Sample:
    """Return `sample` with its origin at (3,) `position`, in meters in its frame."""
    new_from_old = np.eye(4)
    new_from_old[:3, 3] = -position
    return transform_sample(sample, new_from_old)


def attach_cameras(sample: Sample, cameras: Iterable[CameraImage]) -> Sample:
    """Return `sample` with `cameras`, which are calibrated against the coordinates in its file."""
    sample_from_file = build_z_rotation(-sample.heading)
    sample_from_file[:3, 3] = -sample_from_file[:3, :3] @ (sample.origin or (0, 0, 0))
    return replace(sample, cameras=tuple(camera.apply_transform(sample_from_file) for camera in cameras))


def recenter_on_sensor(sample: Sample, sensor: Sensor) -> Sample:
    """Return `sample` with its origin at its sensor, `sensor.height` meters above the ground, if that is elsewhere.

    The offset is stored in `Sample.origin`. A sample that already has an origin is unchanged.
    """
    if sample.origin is not None:
        return sample
    xyz = subsample_returns(list(sample.points.T[:3]))
    if not xyz.size:
        return sample
    distribution = PointDistribution(xyz)
    sensor_position = find_offset_sensor(
        distribution, lambda: sample_ordered_returns(sample.points)[:2], is_vehicle_frame=True
    )
    if sensor_position is None:
        return sample
    position = np.append(sensor_position.xy, distribution.ground_z + sensor.height).round(2)
    recentered = _translate_origin(sample, position)
    recentered.points[~is_return(*sample.points.T[:3]), :3] = 0
    return replace(recentered, origin=tuple(position.tolist()))


def compute_tile_centers(sample: Sample, grid: Grid) -> np.ndarray:
    """Return the (T, 2) centers of the cores that cover `sample`, in meters. T is 0 unless the cloud exceeds `grid`.

    A core is half the size of `grid`, so it stays inside at any rotation. All points of `sample` must be valid.
    """
    xyz = subsample_returns(list(sample.points.T[:3]))
    if not (xyz.size and grid.is_at_origin and PointDistribution(xyz).is_large_cloud(xyz, grid.max_range)):
        return np.zeros((0, 2))
    core_size = _get_core_size(grid)
    # NumPy sorts complex numbers far faster than rows.
    cells, point_counts = np.unique(np.rint(sample.points[:, :2] / core_size) @ [1, 1j], return_counts=True)
    cells = cells[point_counts >= _MIN_CORE_POINTS]
    return np.column_stack([cells.real, cells.imag]) * core_size


def _get_core_size(grid: Grid) -> np.ndarray:
    return np.subtract(grid.high[:2], grid.low[:2]) / 2


def sample_tile(
    sample: Sample, grid: Grid, sensor: Sensor, rng: np.random.Generator, tile_index: int | None = None
) -> Sample | None:
    """Return the part of `sample` around core `tile_index`, or a random one; None unless the cloud exceeds `grid`.

    The tile is shifted slightly with `rng`, and covers `grid` at any rotation. Its origin is `sensor.height` meters
    above the local ground. All points of `sample` must be valid.
    """
    core_centers = compute_tile_centers(sample, grid)
    if not len(core_centers):
        return None
    core_center = core_centers[rng.integers(len(core_centers)) if tile_index is None else tile_index]
    is_core = (abs(sample.points[:, :2] - core_center) <= 0.501 * _get_core_size(grid)).all(axis=1)
    center = core_center + rng.uniform(-1, 1, 2) * _get_core_size(grid) / 8
    distances = np.hypot(*(sample.points[:, :2] - center).T)
    core_z = sample.points[is_core, 2]
    origin_xy = center - np.add(grid.low[:2], grid.high[:2]) / 2
    tile = sample.select_points(np.flatnonzero(distances < np.sqrt(2) * grid.max_range))
    return _translate_origin(tile, np.append(origin_xy, np.quantile(core_z, 0.1) + sensor.height))


def crop_to_grid(sample: Sample, grid: Grid) -> Sample:
    """Return `sample` without the points that are outside `grid` in x or y."""
    xy = sample.points[:, :2]
    return sample.select_points(np.flatnonzero(((xy >= grid.low[:2]) & (xy < grid.high[:2])).all(axis=1)))
