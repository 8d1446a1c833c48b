"""The transform from a scan's points to a network's input, shared by inference, ONNX export and distillation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lidarpan.inference.ego import EgoRegion
from lidarpan.io.columns import compute_intensity_level, compute_intensity_scale
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import Grid
from lidarpan.structures.batch import Batch, CameraBatch
from lidarpan.structures.scan import compute_valid_point_mask
from lidarpan_ops.boxes import iou_bev
from lidarpan_ops.registry import uses_triton
from lidarpan_ops.results import compute_bounds_mask
from lidarpan_ops.scans import transform_points

MAX_MOUNT_HEIGHT = 1.0
"""The maximum height of a sensor above the roof of the ego vehicle, in meters."""
EGO_OVERLAP_THRESHOLD = 0.3
VERTICAL_MARGIN = 1.5
"""How far above and below the grid points are labeled, in grid heights. Such points join the outermost voxel of their
own BEV cell, in training as in inference."""
_INTENSITY_SUBSAMPLE_SIZE = 2048


def _transform_xyz(xyz: Tensor, matrix: Tensor) -> Tensor:
    """Apply the (3, 4) `matrix` to (3, N) `xyz`. A matmul might run in TF32, whose resolution at 50 m is 3 cm."""
    result = matrix[:, :1] * xyz[0]
    return result.addcmul_(matrix[:, 1:2], xyz[1]).addcmul_(matrix[:, 2:3], xyz[2]).add_(matrix[:, 3:])


def get_labeled_bounds(grid: Grid) -> tuple[tuple[float, float], ...]:
    """Return the x, y and z intervals in which a model with `grid` predicts a point from its own surroundings."""
    low_x, low_y, low_z = map(float, grid.low)
    high_x, high_y, high_z = map(float, grid.high)
    margin = VERTICAL_MARGIN * (high_z - low_z)
    return (low_x, high_x), (low_y, high_y), (low_z - margin, high_z + margin)


def compute_in_bounds_mask[Array: (np.ndarray, Tensor)](points: Array, bounds: Sequence[tuple[float, float]]) -> Array:
    """Return an (N,) mask of the (N, 3+) `points` whose leading coordinates are in the half-open intervals `bounds`."""
    mask = points[:, 0] >= bounds[0][0]
    for axis, (low, high) in enumerate(bounds):
        if axis:
            mask = mask & (points[:, axis] >= low)
        mask = mask & (points[:, axis] < high)
    return mask


def compute_labeled_mask(batch: Batch, spec: ModelSpec) -> Tensor:
    """Return an (N,) mask of the points of `batch`, in the frame of the model `spec`, that get a label and not -1."""
    bounds = get_labeled_bounds(spec.grid)
    if uses_triton(batch.points):
        return compute_bounds_mask(batch.points, batch.batch_index, [value for pair in bounds for value in pair])
    return (batch.batch_index >= 0) & compute_in_bounds_mask(batch.points, bounds)


def is_at_ego_height[Array: (np.ndarray, Tensor)](geometry: Array, ego_z: Any) -> Array:
    """Return an (M,) mask of the (M, 7) boxes `geometry` that reach an ego vehicle's body at the height `ego_z`.

    Boxes far below it, such as traffic under a mast, do not.
    """
    return abs(geometry[:, 2] - ego_z) < geometry[:, 5] / 2 + MAX_MOUNT_HEIGHT


def flatten_alignment(leveled_from_scan: np.ndarray, model_from_leveled: np.ndarray, ego: EgoRegion) -> np.ndarray:
    """Return the (27,) float32 fields of `AlignmentTensors` for (4, 4) `leveled_from_scan` and `model_from_leveled`."""
    arrays = leveled_from_scan[:3], model_from_leveled[:3], (*ego.half_size, ego.z)
    return np.concatenate(arrays, axis=None, dtype=np.float32)


def normalize_raw_points(points: Tensor, spec: ModelSpec) -> Tensor:
    """Return (N, 5 + K) `points` with finite features and an intensity of 0–1, for the model `spec`.

    This applies the readers' intensity rule to a fixed-size subsample, with operators that ONNX can export.
    """
    features = points[:, 3:].where(points[:, 3:].isfinite(), 0)
    intensity = torch.cat([features[:, 0], features.new_zeros(1)])  # the extra row serves an empty scan
    indices = torch.arange(_INTENSITY_SUBSAMPLE_SIZE, device=points.device)
    subsample = intensity.index_select(0, indices * points.shape[0] // _INTENSITY_SUBSAMPLE_SIZE)
    largest = subsample.topk(_INTENSITY_SUBSAMPLE_SIZE // 8).values
    level = compute_intensity_level(largest, indices[: len(largest)], (subsample > 0).long().sum())
    scale = compute_intensity_scale(level, spec.intensity_max)
    return torch.cat([points[:, :3], (features[:, :1] / scale).clamp(0, 1), features[:, 1:]], 1)


class AlignmentTensors(NamedTuple):
    """A scan's transform to a model's frame and its ego region as tensors, so that one CUDA graph serves all scans."""

    leveled_from_scan: Tensor
    """(3, 4). The leveled frame has its origin at the sensor and z up."""
    model_from_leveled: Tensor
    """(3, 4)."""
    ego_region: Tensor
    """(3,) the ego vehicle's half size along x and y, and the z of its body, in meters in the leveled frame."""

    @classmethod
    def from_arrays(
        cls,
        leveled_from_scan: np.ndarray,
        model_from_leveled: np.ndarray,
        ego_region: EgoRegion,
        device: torch.device | None = None,
    ) -> Self:
        """Convert (4, 4) `leveled_from_scan` and `model_from_leveled`, and `ego_region`, to float32 on `device`."""
        values = flatten_alignment(leveled_from_scan, model_from_leveled, ego_region)
        return cls.from_flat(torch.as_tensor(values, device=device))

    @classmethod
    def from_flat(cls, values: Tensor) -> Self:
        """Return views of (27,) `values`, the result of `flatten_alignment`."""
        return cls(values[:12].view(3, 4), values[12:24].view(3, 4), values[24:])

    @property
    def ego_z(self) -> Tensor:
        """The z of the ego vehicle's body in the model's frame."""
        return self.model_from_leveled[2, 3] + self.ego_region[2]

    def preprocess_batch(self, batch: Batch, spec: ModelSpec) -> Batch:
        """Return `batch` with copies of its points and cameras in the frame of the model `spec`.

        Non-finite points get a `batch_index` of -1; so do no-returns and ego points if the model masks them. The time
        lag is 0 for a single-sweep model.
        """
        points, batch_index = self._transform_points(batch, spec)
        cameras = batch.cameras
        if cameras is not None:
            cameras = cameras.apply_transform(self.leveled_from_scan).apply_transform(self.model_from_leveled)
        return replace(batch, points=points, batch_index=batch_index, cameras=cameras)

    def _transform_points(self, batch: Batch, spec: ModelSpec) -> tuple[Tensor, Tensor]:
        if uses_triton(batch.points) and batch.points.dtype == torch.float32:
            return transform_points(
                batch.points,
                batch.batch_index,
                self.leveled_from_scan,
                self.model_from_leveled,
                self.ego_region,
                spec.model.masks_points,
                spec.sensor.sweeps > 1,
            )
        leveled_xyz = _transform_xyz(batch.points.T, self.leveled_from_scan)
        valid_mask = compute_valid_point_mask(leveled_xyz.T, self.ego_region if spec.model.masks_points else None)
        if spec.model.masks_points:  # after recentering, no-returns are no longer at the origin
            valid_mask = valid_mask & compute_valid_point_mask(batch.points, (0, 0))
        time_lag = batch.points[:, 4:5]
        columns = [
            _transform_xyz(leveled_xyz, self.model_from_leveled).T,
            batch.points[:, 3:4],
            time_lag if spec.sensor.sweeps > 1 else torch.zeros_like(time_lag),
            batch.points[:, 5:],
        ]
        return torch.cat(columns, 1), batch.batch_index.where(valid_mask, -1)

    def build_batch(self, points: Tensor, spec: ModelSpec, cameras: CameraBatch | None = None) -> Batch:
        """Return one scan's (N, 5 + K) `points` and its `cameras` as a batch, preprocessed for the model `spec`."""
        batch_index = torch.zeros_like(points[:, 0], dtype=torch.int32)
        return self.preprocess_batch(Batch(points, batch_index, 1, cameras=cameras), spec)

    def compute_ego_overlap_mask(self, geometry: Tensor) -> Tensor:
        """Return an (M,) mask of the (M, 7) boxes `geometry`, in the model's frame, over or under the ego vehicle."""
        ego_box = geometry.new_zeros(1, 7)
        ego_box[0, 3:5] = (2 * self.model_from_leveled[:2, :2].abs() * self.ego_region[:2]).sum(1)
        area = geometry[:, 3] * geometry[:, 4]
        ego_area = ego_box[0, 3] * ego_box[0, 4]
        iou = iou_bev(geometry, ego_box)[:, 0]
        intersection = iou * (area + ego_area) / (1 + iou)
        return intersection > EGO_OVERLAP_THRESHOLD * area.minimum(ego_area)
