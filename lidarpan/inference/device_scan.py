"""Converts a predictor's input (a path, array, tensor, `Scan` or `Sample`) to the points that its model expects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lidarpan.errors import InputError
from lidarpan.geometry.sensor_position import select_returns
from lidarpan.inference.array_input import copy_normalized_array
from lidarpan.inference.ego import CLEARANCE
from lidarpan.inference.ground import VOXEL_GRID_HALF_SHAPE, SensorPose, estimate_sensor_pose
from lidarpan.inference.localization import get_subsample_slice
from lidarpan.inference.subsample_checks import is_majority_near_origin
from lidarpan.io.columns import compute_intensity_scale, estimate_intensity, is_time_lag
from lidarpan.io.fields import MAX_POINTS
from lidarpan.io.origins import estimate_origin
from lidarpan.io.scans import read_scan, scan_from_array
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import CameraImage, Sample, Scan
from lidarpan.structures.scan import IntensityEstimate
from lidarpan_ops.registry import uses_triton
from lidarpan_ops.scans import PointSummary, summarize_points

ScanLike = str | Path | np.ndarray | Tensor | Scan | Sample | None
_MIN_VALID_SUBSAMPLE_SIZE = 100
_EMPTY_SCAN = Scan(np.zeros((0, 5), np.float32))
MAX_UPLOADED_POINTS = 2_000_000
"""A larger cloud stays on the host until it is known not to need tiles, so that it may exceed the GPU's memory."""


def _select_intensity_scale(estimate: IntensityEstimate, spec: ModelSpec) -> float:
    if spec.intensity_max is None:
        return estimate.scale
    level = np.float64(estimate.level)
    scale = float(compute_intensity_scale(level, spec.intensity_max))
    return estimate.scale if scale == compute_intensity_scale(level) else scale


def _apply_training_intensity_scale(scan: Scan, spec: ModelSpec) -> Scan:
    """Return `scan` as if read with the `intensity_max` of `spec`, if its own scale is an estimate and is similar."""
    estimate = scan.intensity_estimate
    if estimate is None or (scale := _select_intensity_scale(estimate, spec)) == estimate.scale:
        return scan
    points = scan.points.copy()
    intensity = points[:, 3] * (estimate.scale / scale)
    clipped_indices = estimate.clipped_indices
    # The indices are stale if the caller has reordered or removed points since the scan was read.
    if clipped_indices.max(initial=-1) < len(points) and (points[clipped_indices, 3] == 1).all():
        intensity[clipped_indices] = estimate.clipped_values / scale
    points[:, 3] = intensity.clip(max=1)
    return replace(scan, points=points, intensity_estimate=None)


def to_scan(source: ScanLike, spec: ModelSpec) -> Scan:
    """Return `source` as a `Scan` on the host, with the point features and intensity scale of the model `spec`."""
    if source is None:
        if not spec.is_camera_only:
            raise InputError("the scan is None, but the model requires LiDAR points. Give a file or an array.")
        scan = Scan(np.zeros((0, spec.sensor.point_channels), np.float32), spec.sensor)
    elif isinstance(source, Scan):
        scan = source
    elif isinstance(source, Sample):
        scan = Scan(source.points, source.sensor, feature_names=source.feature_names, cameras=source.cameras)
    elif isinstance(source, str | Path):
        scan = read_scan(source, feature_names=spec.sensor.point_features)
    else:
        if isinstance(source, Tensor):  # NumPy has no bfloat16, and georeferenced coordinates need float64
            source = source.to(torch.promote_types(source.dtype, torch.float32)).numpy(force=True)
        if not (spec.intensity_max or spec.sensor.point_features) and (copied_scan := copy_normalized_array(source)):
            return copied_scan
        scan = scan_from_array(source, feature_names=spec.sensor.point_features)
    return _apply_training_intensity_scale(scan.select_features(spec.sensor.point_features), spec)


def _summarize_points(values: Tensor, spec: ModelSpec) -> tuple[Tensor, Callable[[], PointSummary]]:
    near_radius = max(spec.sensor.ego_half_size) + CLEARANCE
    return summarize_points(values, get_subsample_slice(len(values)).step, near_radius, VOXEL_GRID_HALF_SHAPE)


@cache
def _get_empty_tensor(device: torch.device) -> Tensor:
    return torch.empty(0, device=device)


def _is_float32_scan(values: np.ndarray | Tensor, spec: ModelSpec) -> bool:
    """Return whether `values` is a float32 (N, 3 to 5) scan with no further features for the model `spec`."""
    is_float32 = values.dtype == (torch.float32 if isinstance(values, Tensor) else np.float32)
    has_scan_shape = values.ndim == 2 and 3 <= values.shape[1] <= 5 and len(values) <= MAX_POINTS
    return is_float32 and has_scan_shape and not spec.sensor.point_features


@dataclass(frozen=True)
class DeviceScan:
    """A scan's points, left on the host or on the GPU, with a subsample on the host."""

    points: np.ndarray | Tensor
    """(N, 5 + K) float32 as in `Scan`: a contiguous array, or a tensor on a GPU."""
    subsample: Scan
    """The points that `get_subsample_slice` selects, with the scan's metadata and cameras."""
    is_dataset_sample: bool = False
    """Whether the points are in a dataset's frame, in which training uses them without recentering."""
    wait_for_summary: Callable[[], PointSummary] | None = None
    check_input: "Callable[[], DeviceScan] | None" = None
    """Set in a provisional scan, which has an empty subsample. It returns the final scan; see `queue_input`."""

    @cached_property
    def summary(self) -> PointSummary | None:
        """What the device has computed from `points`. `near_xyz` is for the ego vehicle of the model's own sensor."""
        return None if self.wait_for_summary is None else self.wait_for_summary()

    @cached_property
    def returns(self) -> np.ndarray:
        """(5, S) float64 columns of the points of `subsample` that `select_returns` keeps."""
        return select_returns(self.subsample.points.T[:5])

    @property
    def has_sweeps(self) -> bool:
        if self.summary is not None and self.summary.time_lags is not None:
            return bool(self.summary.time_lags.any())
        return bool(self.subsample.points[:, 4].any() or self.points[:, 4].any())

    @cached_property
    def origin_pose(self) -> SensorPose | None:
        """The estimated pose of the scan's origin above the ground, or None if no ground is found."""
        return estimate_sensor_pose(self.points, centroids=None if self.summary is None else self.summary.centroids)

    def attach_cameras(self, cameras: Sequence[CameraImage]) -> "DeviceScan":
        """Return the scan with `cameras`, as in `Scan.attach_cameras`."""
        scan = self.resolve()
        return replace(scan, subsample=scan.subsample.attach_cameras(cameras))

    @cached_property
    def _checked_scan(self) -> "DeviceScan | None":
        return None if self.check_input is None else self.check_input()

    def resolve(self) -> "DeviceScan":
        """Return the final scan. Its `points` are the same object unless the checks of the input have changed them."""
        return self._checked_scan or self

    @classmethod
    def from_input(cls, source: ScanLike, spec: ModelSpec, device: torch.device | None = None) -> "DeviceScan":
        """Read `source` for the model `spec`. If `device` is a GPU, the work on every point is done there."""
        return cls.queue_input(source, spec, device).resolve()

    @classmethod
    def queue_input(cls, source: ScanLike, spec: ModelSpec, device: torch.device | None) -> Self:
        """Start `from_input` with `source`, `spec` and `device`, without waiting for the GPU.

        The result is provisional until `resolve`: its points are right only if `source` needs no conversion.
        """
        is_gpu = device is not None and uses_triton(_get_empty_tensor(device))
        read_on_host = partial(cls._read_on_host, source, spec, device if is_gpu else None)
        if isinstance(source, np.ndarray | Tensor) and _is_float32_scan(source, spec):
            values = source.detach() if isinstance(source, Tensor) else None
            if is_gpu and len(source) <= MAX_UPLOADED_POINTS:
                if type(source) is np.ndarray:
                    values = torch.from_numpy(np.require(source, requirements=["C", "W"]))
                values = None if values is None else values.to(device)
            if values is not None and uses_triton(values):
                points, wait_for_summary = _summarize_points(values, spec)
                return cls(
                    points,
                    _EMPTY_SCAN,
                    check_input=lambda: cls._from_summary(values, points, wait_for_summary(), spec) or read_on_host(),
                )
        return read_on_host()

    @classmethod
    def _read_on_host(cls, source: ScanLike, spec: ModelSpec, gpu: torch.device | None) -> Self:
        scan = to_scan(source, spec)
        points = np.require(scan.points.ravel(), requirements="W").reshape(scan.points.shape)
        subsample = replace(scan, points=points[get_subsample_slice(len(points))])
        if gpu is None or scan.feature_names or not 0 < len(points) <= MAX_UPLOADED_POINTS:
            return cls(points, subsample, isinstance(source, Sample))
        device_points = torch.from_numpy(points).to(gpu)
        return cls(device_points, subsample, isinstance(source, Sample), _summarize_points(device_points, spec)[1])

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")
    def _from_summary(cls, values: Tensor, points: Tensor, summary: PointSummary, spec: ModelSpec) -> Self | None:
        """Apply the rules of `scan_from_array` to (N, 3 to 5) `values` without copying all points to the host.

        `points` and `summary` are the results of `summarize_points`. Returns None for inputs that need the general
        path: a distant origin, few valid points, or a fifth column that is not a time lag.
        """
        subsample = summary.subsample
        scan = cls(points, Scan(subsample), wait_for_summary=lambda: summary)
        if scan.returns.shape[1] < _MIN_VALID_SUBSAMPLE_SIZE:
            return None
        is_near_origin = is_majority_near_origin(scan.returns, len(subsample))
        if not is_near_origin and estimate_origin(list(subsample.T[:3]), "the points")[0]:
            return None
        if summary.time_lags is None or (np.count_nonzero(summary.time_lags) and not is_time_lag(summary.time_lags)):
            return None
        if values.shape[1] > 3 and (spec.intensity_max or summary.exceeds_unit_intensity):
            intensity = values[:, 3].nan_to_num(0, 0, 0)
            scale = _select_intensity_scale(estimate_intensity(intensity.numpy(force=True)), spec)
            scaled_points = points.clone()
            torch.clamp(intensity / scale, 0, 1, out=scaled_points[:, 3])
            return replace(scan, points=scaled_points)
        return scan
