"""Finds the sensor of a scan that was not captured from its frame's origin. Importing it loads only NumPy.

Each estimate is translation-equivariant. The origin only decides whether the estimate is needed.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lidarpan.geometry.point_distribution import (
    MAX_SCAN_DENSITY_RATIO,
    MIN_POINT_COUNT,
    PointDistribution,
    compute_quantile,
)
from lidarpan.geometry.ray_intersection import SensorPosition, intersect_rays

_MIN_OFFSET = 3.0
"""Meters. A sensor closer than this to the origin needs no recentering: the origin may be that of its vehicle."""
_MIN_EGO_OFFSET = 0.5
"""The same for a scan with many returns on its vehicle, which the ego mask must cover."""
_MAX_SEARCH_ERROR = 20.0
"""Meters, for an unordered cloud without a full circle of points."""
_MAX_NEAR_RANGE = 15.0
"""Meters within which a sensor on a vehicle has at least 5% of its points."""
_MAX_AZIMUTH_DEVIATION = 0.2
"""Real scans have up to 0.17 about their sensor, and mostly more than 0.2 about a position 10 m from it."""
_MAX_UNIFORM_DEVIATION = 0.04
_MAX_BLIND_RANGE = 25.0
"""Meters within which every sensor has at least 5% of its points."""
_MAX_CROP_RANGE = 40.0
"""Meters. A wider cloud of uniform density is a survey or a map."""
_MIN_COST_MARGIN = 0.2
"""The search cost by which a position must explain the points better than an origin among them does."""
_BLOCK_COUNT = 16
_BLOCK_SIZE = 2048
_SPACING_POINT_COUNT = 256
_NEIGHBOR_COUNT = 6


def sample_ordered_returns(points: Any) -> np.ndarray:
    """Return (3, M) float64 positions of runs of successive returns in the newest sweep of (N, 5+) `points`.

    `points` is an array or a tensor on any device.
    """
    if points[:, 4].any():
        points = points[points[:, 4] == points[:, 4].min()]
    if len(points) > _BLOCK_COUNT * _BLOCK_SIZE:
        stride = len(points) // _BLOCK_COUNT
        points = points[: _BLOCK_COUNT * stride].reshape(_BLOCK_COUNT, stride, -1)[:, :_BLOCK_SIZE]
    points = points[..., :3].reshape(-1, 3)
    return select_returns((points if isinstance(points, np.ndarray) else points.numpy(force=True)).T)


def select_returns(columns: np.ndarray) -> np.ndarray:
    """Return (3+, N) `columns` as float64, without the points whose x, y and z are all 0, huge or not finite."""
    columns = columns.astype(np.float64, order="C")
    l1_norm = abs(columns[0]) + abs(columns[1]) + abs(columns[2])
    is_return = (l1_norm > 0) & (l1_norm < 1e9)
    return columns if np.count_nonzero(is_return) == len(is_return) else columns.compress(is_return, axis=1)


def _compute_azimuth_deviations(xy: np.ndarray, viewpoints: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return, for each of (..., 2) `viewpoints`, how far the azimuths of (2, N) `xy` are from uniform over their span.

    The result is Kuiper's statistic. Azimuths are measured from the direction to (2,) `center`, so that a field of view
    of less than 360° is one interval.
    """
    center_offsets = center - viewpoints
    directions = np.arctan2(center_offsets[..., 1:], center_offsets[..., :1]).astype(np.float32)
    cos = np.cos(directions)
    sin = np.sin(directions)
    xy = xy.astype(np.float32)
    viewpoints = viewpoints.astype(np.float32)
    x = xy[0] - viewpoints[..., :1]
    y = xy[1] - viewpoints[..., 1:]
    azimuths = np.arctan2(y * cos - x * sin, x * cos + y * sin)
    azimuths.sort()
    outlier_count = xy.shape[1] // 100 + 1
    azimuths = azimuths[..., outlier_count:-outlier_count]
    fractions = (azimuths - azimuths[..., :1]) / (azimuths[..., -1:] - azimuths[..., :1] + 1e-9)
    residuals = fractions - np.arange(fractions.shape[-1], dtype=np.float32) / (fractions.shape[-1] - 1)
    return residuals.max(axis=-1) - residuals.min(axis=-1)


def _compute_near_range(distribution: PointDistribution) -> float:
    """Return the horizontal distance in meters from the origin within which 5% of `distribution` lies."""
    return math.sqrt(compute_quantile(distribution.squared_origin_ranges, 0.05))


class _ViewpointSearch:
    """Locates the sensor of an unordered `distribution`: about it, azimuths are uniform and spacing grows as range."""

    def __init__(self, distribution: PointDistribution) -> None:
        self._center = distribution.center
        xyz = distribution.xyz - np.append(self._center, distribution.ground_z)[:, None]
        query_xyz = xyz[:, np.random.default_rng(0).permutation(xyz.shape[1])[:_SPACING_POINT_COUNT]]
        squared_distances = (query_xyz**2).sum(axis=0)[:, None] + (xyz**2).sum(axis=0) - 2 * query_xyz.T @ xyz
        squared_spacings = np.partition(squared_distances, _NEIGHBOR_COUNT)[:, _NEIGHBOR_COUNT]
        self._log_spacings = np.log(squared_spacings.clip(min=1e-4)) / 2
        self._xy = query_xyz[:2]

    def compute_costs(self, viewpoints: np.ndarray) -> np.ndarray:
        """Return the (K,) costs of (K, 2) `viewpoints`, which rise steeply for those far from all points."""
        viewpoints = viewpoints - self._center
        squared_ranges = (self._xy[0] - viewpoints[:, :1]) ** 2 + (self._xy[1] - viewpoints[:, 1:]) ** 2
        residuals = self._log_spacings - np.log(squared_ranges + 3) / 2
        spacing_deviations = abs(residuals - residuals.mean(axis=1, keepdims=True)).mean(axis=1)
        blind_range_excess = (np.sqrt(squared_ranges.min(axis=1)) / 10 - 1).clip(min=0)
        return spacing_deviations + _compute_azimuth_deviations(self._xy, viewpoints, np.zeros(2)) + blind_range_excess

    def find_best_viewpoint(self) -> np.ndarray:
        """Return the (2,) position of least cost, by a coarse-to-fine grid search."""
        position = self._center
        radius = _MAX_BLIND_RANGE
        for half_count in (5, 2, 2, 2):
            steps = np.linspace(-radius, radius, 2 * half_count + 1)
            candidates = position + np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
            position = candidates[self.compute_costs(candidates).argmin()]
            radius /= 1.5 * half_count
        return position


def find_offset_sensor(
    distribution: PointDistribution,
    read_ordered_xy: Callable[[], np.ndarray],
    *,
    is_vehicle_frame: bool = False,
    is_origin_arbitrary: bool = False,
) -> SensorPosition | None:
    """Return the position of the sensor of `distribution`, or None if that is the origin or the cloud is no scan.

    `read_ordered_xy` returns x and y of `sample_ordered_returns`, in the frame of `distribution`. `is_vehicle_frame`
    means that the origin may be near the sensor by design, and `is_origin_arbitrary` that a reader chose it.
    """
    if len(distribution.x) < MIN_POINT_COUNT:
        return None
    center = distribution.center
    center_offset = math.hypot(*center.tolist())
    if center_offset < _MIN_EGO_OFFSET and not is_origin_arbitrary:
        return None
    has_ego_returns = not is_vehicle_frame and compute_quantile(distribution.ranges, 0.05) < 1
    min_offset = _MIN_EGO_OFFSET if has_ego_returns else _MIN_OFFSET
    near_range = math.inf if is_origin_arbitrary else _compute_near_range(distribution)
    origin_deviation = float(_compute_azimuth_deviations(distribution.xyz[:2], np.zeros(2), center))
    is_origin_at_center = center_offset < min_offset and origin_deviation < _MAX_AZIMUTH_DEVIATION
    if is_origin_at_center and near_range < _MAX_NEAR_RANGE:
        return None
    if not is_origin_arbitrary and distribution.has_beams_from_origin:
        return None
    center_deviation = float(_compute_azimuth_deviations(distribution.xyz[:2], center, center))
    is_origin_at_apex = center_offset > _MIN_OFFSET and origin_deviation < min(
        _MAX_AZIMUTH_DEVIATION / 2, center_deviation
    )
    if is_origin_at_apex and near_range < _MAX_NEAR_RANGE:
        return None

    is_uniform = distribution.density_ratio > 1.5 * MAX_SCAN_DENSITY_RATIO
    if is_uniform and compute_quantile(distribution.ranges, 0.9) > _MAX_CROP_RANGE:
        return None
    if position := intersect_rays(read_ordered_xy(), center):
        return position if is_origin_arbitrary or math.hypot(*position.xy) > min_offset + position.max_error else None
    if is_uniform:
        is_displaced = not is_origin_arbitrary and near_range > _MAX_BLIND_RANGE
        return SensorPosition(center, _MAX_CROP_RANGE) if is_displaced else None
    if center_deviation < _MAX_UNIFORM_DEVIATION:
        is_displaced = center_offset > _MIN_OFFSET and origin_deviation > max(2 * center_deviation, 0.1)
        return SensorPosition(center, _MIN_OFFSET) if is_displaced or near_range > _MAX_NEAR_RANGE else None

    search = _ViewpointSearch(distribution)
    viewpoint = search.find_best_viewpoint()
    origin_cost, best_cost = search.compute_costs(np.array([(0, 0), viewpoint]))
    position = SensorPosition(viewpoint, _MAX_SEARCH_ERROR)
    min_offset = _MAX_SEARCH_ERROR
    if math.dist(viewpoint, center) < _MIN_OFFSET:  # two independent estimates agree, as they do for a full circle
        position = SensorPosition(center, _MIN_OFFSET)
        min_offset /= 2
    is_displaced = math.hypot(*position.xy) > min_offset and origin_cost > best_cost + _MIN_COST_MARGIN
    return position if is_displaced or near_range > _MAX_BLIND_RANGE else None
