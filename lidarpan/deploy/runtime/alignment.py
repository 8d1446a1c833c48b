"""Ground alignment and ego masking before the graph, and their counterparts for its boxes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from lidarpan.deploy.runtime import ground_kernels
from lidarpan.deploy.runtime.boxes import Detections, compute_bev_iou
from lidarpan.errors import InputError
from lidarpan.geometry.sensor_position import select_returns
from lidarpan.inference.ego import EgoRegion, compute_ego_half_size, estimate_ego_region
from lidarpan.inference.ground import SensorPose, estimate_sensor_pose
from lidarpan.inference.localization import SensorLocalizer, get_subsample_slice


def _transform_points(points: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Return the (3, N) float32 positions of (N, 3+) `points` under the (4, 4) `transform`."""
    transform = transform.astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        return transform[:3, :3] @ points[:, :3].T + transform[:3, 3:]


@dataclass(frozen=True)
class AlignedScan:
    """A scan in a model's frame: centered on its sensor, level, and with the ground where the model expects it."""

    points: np.ndarray
    """(N, 5 + K) float32. The position of a masked point is NaN."""
    pose: SensorPose
    model_from_scan: np.ndarray
    """(4, 4)."""
    ego_region: EgoRegion | None
    """None if the model masks no points."""
    notices: tuple[str, ...]

    @classmethod
    def from_points(
        cls,
        points: np.ndarray,
        metadata: Mapping[str, Any],
        pose: SensorPose | None = None,
        ego_size: tuple[float, float] | None = None,
    ) -> Self:
        """Align (N, 5 + K) float32 `points` with the graph that has `metadata`.

        `pose` and `ego_size` are as in `PredictOptions`. If None, they are estimated or taken from the metadata.
        """
        model_height = metadata["sensor"]["height"]
        grid = metadata["grid"]
        localizer = SensorLocalizer(
            grid["low"], grid["high"], model_height, model_height, metadata["finds_ground"], kernels=ground_kernels
        )
        returns = select_returns(points[get_subsample_slice(len(points)), :5].T)
        localization = localizer.localize_sensor(points, returns, pose, tile=False)
        is_pose_known = pose is not None or metadata["finds_ground"]
        pose = localization.pose
        model_from_scan = pose.compute_leveled_from_scan()
        model_from_scan[:3, 3] = -model_from_scan[:3, :3] @ localization.center
        xyz = _transform_points(points, model_from_scan)
        z_offset = pose.height - model_height
        model_from_scan[2, 3] += z_offset
        valid_mask = np.isfinite(xyz).all(0)
        ego_region = None
        if carrier := metadata.get("carrier"):
            valid_mask &= (points[:, 0] != 0) | (points[:, 1] != 0) | (points[:, 2] != 0)
            ego_region = EgoRegion(compute_ego_half_size(ego_size or carrier["size"]))
            if ego_size is None and not carrier["masked_in_graph"] and all(ego_region.half_size):
                newest_xyz = xyz.compress(valid_mask & (points[:, 4] == 0), axis=1)
                ground_pose = (
                    pose if is_pose_known else estimate_sensor_pose(points, localization.center, kernels=ground_kernels)
                )
                ego_region = estimate_ego_region(
                    newest_xyz, (ground_pose or pose).height, ego_region.half_size, localization.is_recentered
                )
            elif carrier["masked_in_graph"] and np.less(ego_size or carrier["size"], carrier["size"]).any():
                raise InputError(f"`ego_size` is {ego_size}, but this graph always masks {carrier['size']} m.")
            valid_mask &= (abs(xyz[0]) >= ego_region.half_size[0]) | (abs(xyz[1]) >= ego_region.half_size[1])
        xyz[2] += np.float32(z_offset)
        aligned_points = points.copy()
        aligned_points[:, :3] = np.where(valid_mask, xyz, np.nan).T
        return cls(aligned_points, pose, model_from_scan, ego_region, localization.notices)

    def compute_labeled_mask(self, metadata: Mapping[str, Any]) -> np.ndarray:
        """Return the (N,) mask of the points that the graph with `metadata` gives a label."""
        mask = np.isfinite(self.points[:, 0])
        for axis, (low, high) in enumerate(metadata["labeled_bounds"]):
            mask &= (self.points[:, axis] >= low) & (self.points[:, axis] < high)
        return mask

    def compute_ego_box_mask(self, geometry: np.ndarray, metadata: Mapping[str, Any]) -> np.ndarray:
        """Return the (M,) mask of the (M, 7) boxes `geometry` that are on the ego vehicle by the rule in `metadata`."""
        if self.ego_region is None:
            return np.zeros(len(geometry), bool)
        carrier = metadata["carrier"]
        length, width = 2 * np.array(self.ego_region.half_size)
        areas = geometry[:, 3] * geometry[:, 4]
        iou = compute_bev_iou(geometry, np.array([[0, 0, 0, length, width, 1, 0]]))[:, 0]
        is_overlapping = iou * (areas + length * width) / (1 + iou) > carrier["share"] * areas.clip(max=length * width)
        ego_z = self.pose.height - metadata["sensor"]["height"] + self.ego_region.z
        return is_overlapping & (abs(geometry[:, 2] - ego_z) < geometry[:, 5] / 2 + carrier["height"])

    def compute_bev_extent(self, metadata: Mapping[str, Any]) -> tuple[float, ...]:
        """Return the x min, x max, y min and y max of the map of the graph with `metadata`, in the leveled frame."""
        return tuple((metadata["bev_extent"] - self.model_from_scan[[0, 0, 1, 1], 3]).tolist())

    def to_scan_frame(self, boxes: Detections) -> Detections:
        """Return `boxes` with centers in the scan's frame. Yaw and velocity stay level, as in a `Prediction`."""
        geometry = boxes.geometry.copy()
        geometry[:, :3] = (geometry[:, :3] - self.model_from_scan[:3, 3]) @ self.model_from_scan[:3, :3]
        geometry[:, 6] = np.arctan2(np.sin(geometry[:, 6]), np.cos(geometry[:, 6]))
        return replace(boxes, geometry=geometry)
