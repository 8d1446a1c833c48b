"""Estimates a scan's sensor position, ground and ego vehicle, and transforms predictions back to the scan's frame."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch

from lidarpan.errors import InputError
from lidarpan.geometry.bev import rotate_bev_map
from lidarpan.geometry.transforms import build_z_rotation
from lidarpan.inference.device_scan import DeviceScan
from lidarpan.inference.ego import EgoRegion, estimate_ego_region
from lidarpan.inference.ground import SensorPose, estimate_sensor_pose
from lidarpan.inference.localization import MIN_COVERAGE, SensorLocalizer
from lidarpan.inference.near_points import select_near_points
from lidarpan.inference.preprocessing import AlignmentTensors, flatten_alignment, get_labeled_bounds
from lidarpan.inference.subsample_checks import count_points_in_bounds
from lidarpan.io.origins import SURVEY_SENSOR
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import Boxes, Prediction, Sensor

NEGLIGIBLE_TILT = math.radians(2.5)
"""Road camber alone causes this much tilt. It is corrected, but is not reported in `Prediction.rotation`."""
_MAX_EGO_POSITION_ERROR = 3.0
"""Meters. A cloud in map coordinates has an ego vehicle only if its sensor is located this precisely."""


def needs_ground_estimate(spec: ModelSpec, pose: SensorPose | None) -> bool:
    """Return whether the input of the model `spec` depends on each scan's ground, with `pose` given by the caller."""
    return pose is None and spec.model.finds_ground and not spec.is_camera_only


@dataclass(frozen=True)
class FrameAlignment:
    """The transform from one scan's frame to one model's: recentering, leveling, a yaw rotation and a height offset."""

    spec: ModelSpec
    sensor: Sensor
    pose: SensorPose
    """The pose of `center` above the ground."""
    ego_region: EgoRegion
    center: np.ndarray = field(default_factory=lambda: np.zeros(3))
    """(3,) the origin of the leveled frame, in the frame of the scan's points."""
    origin: tuple[float, float, float] | None = None
    heading: float = 0.0
    needs_tiles: bool = False
    notices: tuple[str, ...] = ()

    @classmethod
    def from_scan(
        cls,
        device_scan: DeviceScan,
        spec: ModelSpec,
        pose: SensorPose | None = None,
        ego_half_size: tuple[float, float] | None = None,
        tile: bool | None = None,
    ) -> Self:
        """Align `device_scan` with the model `spec`, and check its units.

        `pose`, `ego_half_size` (meters along x and y) and `tile` are each estimated from the points if None. For a
        camera-only model nothing is estimated, so that its results do not depend on the points.
        """
        scan = device_scan.subsample
        sensor = scan.sensor or spec.sensor
        if pose and scan.origin and scan.sensor:  # the reader placed this origin above the ground; it is not the sensor
            pose = replace(pose, height=scan.sensor.height)
        if spec.is_camera_only:
            if tile:
                raise InputError("`tile` requires a model that reads LiDAR, but this one is camera-only. Leave it out.")
            ego_region = EgoRegion(ego_half_size or sensor.ego_half_size)
            pose = pose or SensorPose(sensor.height)
            return cls(spec, sensor, pose, ego_region, origin=scan.origin, heading=scan.heading)
        is_survey = scan.origin is not None and scan.sensor == SURVEY_SENSOR
        localizer = SensorLocalizer(
            spec.grid.low,
            spec.grid.high,
            spec.sensor.height,
            sensor.height,
            spec.model.finds_ground,
            device_scan.is_dataset_sample,
            is_origin_arbitrary=is_survey,
            estimate_origin_pose=lambda: device_scan.origin_pose,
        )
        localization = localizer.localize_sensor(device_scan.points, device_scan.returns, pose, tile)
        has_default_sensor = scan.sensor is None
        if is_survey and (localization.position_error or math.inf) <= _MAX_EGO_POSITION_ERROR:
            sensor = spec.sensor  # one scan in a distant frame is treated like the same scan at the origin
            has_default_sensor = True
        alignment = cls(
            spec,
            sensor,
            localization.pose,
            EgoRegion(ego_half_size or sensor.ego_half_size),
            localization.center,
            scan.origin,
            scan.heading,
            localization.needs_tiles,
            localization.notices,
        )
        alignment = alignment._check_coverage(device_scan.returns)
        if ego_half_size is None and has_default_sensor:
            is_pose_known = pose is not None or spec.model.finds_ground
            return alignment._estimate_ego_region(device_scan, is_pose_known, localization.is_recentered)
        return alignment

    @classmethod
    def from_usual_mounting(
        cls, device_scan: DeviceScan, spec: ModelSpec, pose: SensorPose | None, ego_region: EgoRegion
    ) -> Self:
        """Return what `from_scan` finds for an upright sensor at the origin of `device_scan`, without its checks.

        `spec` and `pose` are as in `from_scan`, and `ego_region` is taken as given.
        """
        scan = device_scan.subsample
        sensor = scan.sensor or spec.sensor
        if needs_ground_estimate(spec, pose):
            pose = device_scan.origin_pose
        return cls(spec, sensor, pose or SensorPose(sensor.height), ego_region, heading=scan.heading)

    def has_same_transforms(self, other: Self) -> bool:
        """Return whether `other`, for the same model, gives the network the same input. The ego z does not matter."""
        return (
            not (self.needs_tiles or other.needs_tiles)
            and self.pose == other.pose
            and self.heading == other.heading
            and self.sensor.forward == other.sensor.forward
            and self.ego_region.half_size == other.ego_region.half_size
            and self.center.tolist() == other.center.tolist()
        )

    def _estimate_ego_region(self, device_scan: DeviceScan, is_pose_known: bool, is_recentered: bool) -> Self:
        half_size = self.ego_region.half_size
        if not self.spec.model.masks_points or not all(half_size):
            return self
        summary = None if is_recentered else device_scan.summary
        near_xyz = select_near_points(device_scan.points, self.center, half_size, summary.near_xyz if summary else None)
        if not near_xyz.size:
            return self
        pose = self.pose
        if not is_pose_known:
            ground = estimate_sensor_pose(device_scan.points, self.center) if is_recentered else device_scan.origin_pose
            pose = ground or pose
        leveled_xyz = self._leveled_from_scan[:3, :3] @ near_xyz
        ego_region = estimate_ego_region(leveled_xyz, pose.height, half_size, is_recentered)
        # An unchanged alignment keeps its cached transforms.
        return self if ego_region == self.ego_region else replace(self, ego_region=ego_region)

    def _check_coverage(self, returns: np.ndarray) -> Self:
        grid = self.spec.grid
        in_bounds_count = count_points_in_bounds(returns, self.model_from_scan, get_labeled_bounds(grid))
        if self.needs_tiles or in_bounds_count >= MIN_COVERAGE * returns.shape[1]:
            return self
        notice = (
            f"Most of a scan is outside the model's grid, from {grid.low} to {grid.high} m. "
            "Check that it is in meters and that z is up, or give `tile` to predict all of it."
        )
        return replace(self, notices=(*self.notices, notice))

    @property
    def model_from_scan(self) -> np.ndarray:
        """(4, 4) from the frame of the scan's points to the model's."""
        return self._model_from_leveled @ self._leveled_from_scan

    @property
    def _height_offset(self) -> np.float64:
        return np.float64(self.pose.height - self.spec.sensor.height)

    @property
    def _is_recentered(self) -> bool:
        return any(self.center.tolist())

    @cached_property
    def _rotation(self) -> np.ndarray:
        return self.pose.compute_leveled_from_scan()[:3, :3]

    @cached_property
    def _model_from_leveled(self) -> np.ndarray:
        transform = self.spec.sensor.compute_transform_from(self.sensor)
        transform[2, 3] = self._height_offset
        return transform

    @cached_property
    def _leveled_from_scan(self) -> np.ndarray:
        """(4, 4) from the scan's frame to the leveled frame, with the sensor's heading removed."""
        transform = self.pose.compute_leveled_from_scan()
        if self.heading:
            transform = build_z_rotation(-self.heading) @ transform
        if self._is_recentered:
            transform[:3, 3] = -transform[:3, :3] @ self.center
        return transform

    def to_array(self) -> np.ndarray:
        """Return the transforms and the ego region, as in `flatten_alignment`."""
        return flatten_alignment(self._leveled_from_scan, self._model_from_leveled, self.ego_region)

    def to_tensors(self) -> AlignmentTensors:
        """Return the transforms and the ego region as float32 tensors on the CPU."""
        return AlignmentTensors.from_flat(torch.from_numpy(self.to_array()))

    def _rotate_vector_outputs(self, point_values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return `point_values` with the outputs of kind "vector" rotated from the model's axes to the scan's."""
        producers = self.spec.model.get_producers()
        model_from_scan = (self._model_from_leveled @ self._leveled_from_scan).astype(np.float32)
        return point_values | {
            name: values @ model_from_scan[: values.shape[1], : values.shape[1]]
            for name, values in point_values.items()
            if name in producers and producers[name].output.kind == "vector"
        }

    def _to_leveled_frame(self, boxes: Boxes) -> Boxes:
        """Return a float32 copy of `boxes` in the leveled frame, with yaws from -π to π."""
        if self.sensor.forward != self.spec.sensor.forward:
            return boxes.apply_transform(np.linalg.inv(self._model_from_leveled))
        geometry = boxes.geometry.astype(np.float32)
        geometry[:, 2] -= self._height_offset
        geometry[:, 6] = np.arctan2(np.sin(boxes.yaw), np.cos(boxes.yaw), dtype=np.float64)
        velocity = None if boxes.velocity is None else boxes.velocity.astype(np.float32)
        return replace(boxes, geometry=geometry, velocity=velocity)

    def to_scan_frame(self, prediction: Prediction) -> Prediction:
        """Return `prediction` transformed from the model's frame to the scan's, with this mounting as its `sensor`."""
        point_values = prediction.point_values
        if any(values.ndim == 2 for values in point_values.values()):
            point_values = self._rotate_vector_outputs(point_values)
        bev = prediction.bev
        extent = prediction.bev_extent
        if bev is not None and extent is not None and self.sensor.forward != self.spec.sensor.forward:
            bev, extent = rotate_bev_map(bev, extent, -self._model_from_leveled[1, 0] * math.pi / 2)
        prediction = replace(
            prediction,
            boxes=None if prediction.boxes is None else self._to_leveled_frame(prediction.boxes),
            bev=bev,
            bev_extent=extent,
            point_values=point_values,
            sensor=self.sensor.model_copy(update={"height": self.pose.height}),
        ).rotate_z(self.heading)
        if prediction.boxes is not None and (self.pose.roll or self.pose.pitch):
            prediction.boxes.geometry[:, :3] = prediction.boxes.center @ self._rotation
        if self.pose.tilt > NEGLIGIBLE_TILT:
            prediction = replace(prediction, rotation=self._rotation)
        if self._is_recentered:  # the inverse translation keeps the boxes in float32
            prediction = prediction.translate_origin(tuple(-self.center), inverse=True)
        return prediction.translate_origin(self.origin)
