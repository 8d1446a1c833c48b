"""Estimates the position and pose of a scan's sensor, for `Predictor` and `ExportedModel`. It loads only NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lidarpan.errors import InputError
from lidarpan.geometry.bev import is_range_at_origin
from lidarpan.geometry.point_distribution import PointDistribution, compute_quantile
from lidarpan.geometry.sensor_position import find_offset_sensor, sample_ordered_returns
from lidarpan.inference.ground import (
    MIN_CEILING_HEIGHT,
    GroundKernels,
    SensorPose,
    estimate_sensor_pose,
    load_compiled_kernels,
)

SUBSAMPLE_SIZE = 1500
MIN_COVERAGE = 0.3
"""The fraction of a scan that is in a model's grid if the sensor is mounted as the model assumes."""
UNITS_REMEDY = "Give meters, not millimeters or centimeters."
_MAX_TERRAIN_SLOPE = math.radians(10)
"""In a tiled cloud, a smaller tilt of the ground is the terrain's, and each tile is leveled separately."""
_MIN_TAIL_RATIO = 1.25
"""Above 1, so that sampling noise does not make a symmetric cloud count as upside down."""
_MAX_VEHICLE_ORIGIN_HEIGHT = 1.0


def get_subsample_slice(point_count: int) -> slice:
    """Return the slice that selects at most `SUBSAMPLE_SIZE` of `point_count` points."""
    return slice(None, None, point_count // SUBSAMPLE_SIZE + 1 | 1)  # an odd stride avoids aliasing with the beam count


def _is_skewed_down(z: np.ndarray, min_ratio: float = 1.0) -> bool:
    """Return whether (N,) `z` has a lower tail over `min_ratio` times its upper one, as an upside-down scan does."""
    median = compute_quantile(z, 0.5)
    return median - compute_quantile(z, 0.05) > min_ratio * (compute_quantile(z, 0.95) - median)


def _may_be_inverted(z: np.ndarray) -> bool:
    """Return whether (N,) `z`, relative to the sensor, justifies the cost of a search for ground above it."""
    median = compute_quantile(z, 0.5)
    if abs(median) < MIN_CEILING_HEIGHT:  # the side of the origin gives no evidence
        return _is_skewed_down(z, _MIN_TAIL_RATIO)
    return median > 0 and _is_skewed_down(z)


def _estimate_sensor_z(distribution: PointDistribution, sensor_height: float) -> float:
    """Return a rough z of a sensor at `sensor_height` meters from the ground, which may be above it."""
    if _is_skewed_down(distribution.z):
        return compute_quantile(distribution.z, 0.9) - sensor_height
    return distribution.ground_z + sensor_height


@dataclass(frozen=True)
class Localization:
    """The sensor of one scan, in the frame of its points."""

    pose: SensorPose
    """The pose of `center` above the ground."""
    center: np.ndarray = field(default_factory=lambda: np.zeros(3))
    """(3,) the origin of the leveled frame, in meters."""
    position_error: float | None = None
    """A bound in meters on the horizontal distance from `center` to the sensor. None unless the scan is recentered."""
    needs_tiles: bool = False
    notices: tuple[str, ...] = ()

    @property
    def is_recentered(self) -> bool:
        return self.position_error is not None


@dataclass(frozen=True)
class SensorLocalizer:
    """What a model assumes about a scan, and which of those assumptions it replaces with estimates."""

    grid_low: tuple[float, ...]
    grid_high: tuple[float, ...]
    """The corners of the model's grid, in meters."""
    model_height: float
    """The height of the model's origin above the ground, in meters."""
    sensor_height: float
    """The assumed height of the scan's origin."""
    finds_ground: bool
    is_dataset_sample: bool = False
    """Whether the scan is in the frame of training, and therefore needs only what `finds_ground` asks for."""
    is_origin_arbitrary: bool = False
    """Whether a reader placed the origin in the middle of the scan."""
    kernels: GroundKernels | None = None
    estimate_origin_pose: Callable[[], SensorPose | None] | None = None
    """Returns what `estimate_sensor_pose` does for the scan's origin, for a caller that caches it."""

    @property
    def _max_range(self) -> float:
        return max(map(abs, (*self.grid_low[:2], *self.grid_high[:2])))

    def localize_sensor(
        self, points: Any, returns: np.ndarray, pose: SensorPose | None, tile: bool | None
    ) -> Localization:
        """Locate the sensor of (N, 5+) `points`, an array or a tensor, and check their units.

        `returns` is (5, S): `select_returns` of their `get_subsample_slice`. `pose` and `tile` are estimated if None.
        """
        result = Localization(pose or SensorPose(self.sensor_height))
        if not returns.size:
            return result
        xyz = returns[:3]
        # Past sweeps were captured at other positions, so only the newest one locates the sensor.
        newest_xyz = xyz.compress(returns[4] == returns[4].min(), axis=1) if np.count_nonzero(returns[4]) else xyz
        rotation = result.pose.compute_leveled_from_scan()[:3, :3]
        kernels = self.kernels or load_compiled_kernels()
        distribution = PointDistribution(rotation @ newest_xyz if pose else newest_xyz, kernels.compute_weiszfeld_step)
        self._check_units(distribution)

        if self._can_recenter and (
            position := find_offset_sensor(
                distribution,
                lambda: rotation[:2] @ sample_ordered_returns(points),
                is_vehicle_frame=self.sensor_height < _MAX_VEHICLE_ORIGIN_HEIGHT,
                is_origin_arbitrary=self.is_origin_arbitrary,
            )
        ):
            z = 0.0 if pose and not self.is_origin_arbitrary else _estimate_sensor_z(distribution, self.sensor_height)
            result = replace(result, center=np.append(position.xy, z) @ rotation, position_error=position.max_error)
            xyz = xyz - result.center[:, None]
        if tile or (tile is None and distribution.is_large_cloud(xyz, self._max_range)):
            result = replace(result, needs_tiles=True)
        if pose is None:
            return self._estimate_pose(result, points, distribution)
        if self.is_origin_arbitrary and result.is_recentered:  # such an origin has no height, so only the angles count
            ground = estimate_sensor_pose(points, result.center, kernels=self.kernels)
            return replace(result, pose=replace(pose, height=(ground or pose).height))
        return result

    @property
    def _can_recenter(self) -> bool:
        return not self.is_dataset_sample and is_range_at_origin(self.grid_low, self.grid_high)

    def _check_units(self, distribution: PointDistribution) -> None:
        """Refuse a single scan that is too wide and too tall to be in meters."""
        if distribution.median_range < 4 * self._max_range or not distribution.is_single_scan:
            return
        if compute_quantile(distribution.z, 0.95) - compute_quantile(distribution.z, 0.05) > 100:
            raise InputError(
                f"half of the points are over {distribution.median_range:,.0f} from the sensor, "
                f"and the model's range is {self._max_range:g} m. {UNITS_REMEDY}"
            )

    def _estimate_pose(self, result: Localization, points: Any, distribution: PointDistribution) -> Localization:
        """Find the ground if the model asks for that, or if the scan cannot be mounted as the model assumes."""
        if self.is_dataset_sample and not self.finds_ground:
            return result
        has_upward_beams = not (self.is_dataset_sample or result.is_recentered) and distribution.has_upward_beams
        needs_height = self.finds_ground or result.is_recentered
        if not needs_height:
            model_z = distribution.z + self.sensor_height - self.model_height
            in_grid_count = np.count_nonzero((model_z >= self.grid_low[2]) & (model_z < self.grid_high[2]))
            needs_height = bool(in_grid_count < MIN_COVERAGE * len(model_z))
            if not (needs_height or has_upward_beams or _may_be_inverted(distribution.z)):
                return result
        if self.estimate_origin_pose and not (has_upward_beams or result.is_recentered):
            pose = self.estimate_origin_pose()
        else:
            pose = estimate_sensor_pose(points, result.center, has_upward_beams=has_upward_beams, kernels=self.kernels)
        if pose is None:
            if result.needs_tiles or not self.finds_ground:
                return result
            notice = (
                f"No ground was found in a scan, so it is assumed to be level and {self.sensor_height:g} m above the "
                "ground. If it is not, give `sensor_pose`."
            )
            return replace(result, notices=(notice,))
        if pose.is_inverted:
            notice = "A scan is upside down, and is rotated upright for the model. If it is not, give `sensor_pose`."
            return replace(result, pose=pose, notices=(notice,))
        if not needs_height:
            return result
        keeps_tilt = self.finds_ground and (not result.needs_tiles or pose.tilt > _MAX_TERRAIN_SLOPE)
        return replace(result, pose=pose if keeps_tilt else SensorPose(pose.height))
