"""Splits a cloud that exceeds a model's grid into overlapping tiles, each aligned with its own ground."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from lidarpan.errors import InputError
from lidarpan.geometry.point_distribution import PointDistribution
from lidarpan.geometry.transforms import build_translation
from lidarpan.inference.alignment import FrameAlignment
from lidarpan.inference.ego import EgoRegion
from lidarpan.inference.ground import SensorPose, estimate_sensor_pose
from lidarpan.inference.localization import UNITS_REMEDY
from lidarpan.inference.preprocessing import compute_in_bounds_mask
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import CameraImage

CORE_FRACTION = 0.5
"""The size of a tile's core relative to the grid. A network is trained with dense points only near its grid's center,
and the rest of the tile provides context."""
MIN_TILE_POINTS = 16
"""A core with fewer points is not predicted."""
_MIN_DENSITY = 0.05
"""Points per square meter, in the core of the median point."""
_MAX_TILE_INDEX = 2**14
_CHUNK_SIZE = 2**18
_SUBSAMPLE_SIZE = 2000


@dataclass(frozen=True)
class Tile:
    """The points in one placement of the grid. The cores of all tiles partition the cloud."""

    indices: np.ndarray
    """(M,) ascending indices of its points in the cloud."""
    points: np.ndarray
    """(M, 5 + K) those points, minus `offset`."""
    offset: np.ndarray
    """(3,) the origin of the tile in the cloud's frame, in meters."""
    is_core: np.ndarray
    """(M,) mask of the points that take their labels from this tile."""
    core_bounds: list[tuple[float, float]]
    """The core's x and y intervals in the cloud's frame."""
    alignment: FrameAlignment
    cameras: tuple[CameraImage, ...] = ()
    """The cloud's cameras, calibrated against `points`."""


def _build_distribution(points: np.ndarray) -> PointDistribution:
    return PointDistribution(points[:: len(points) // _SUBSAMPLE_SIZE | 1, :3].T.astype(np.float64, order="C"))


def _align_tile(points: np.ndarray, is_core: np.ndarray, spec: ModelSpec) -> tuple[float, FrameAlignment]:
    """Return the z at which a sensor would be above the core of (M, 3+) `points`, and the alignment from there."""
    distribution = _build_distribution(points[is_core])
    center = np.array([*distribution.center, distribution.ground_z + spec.sensor.height])
    pose = estimate_sensor_pose(points, center, allow_inverted=False) or SensorPose(spec.sensor.height)
    if spec.model.finds_ground:
        height = pose.height - pose.compute_leveled_from_scan()[2, :2] @ center[:2]
        pose = SensorPose(float(height), pose.roll, pose.pitch)
    else:
        pose = SensorPose(pose.height)
    return float(center[2]), FrameAlignment(spec, spec.sensor, pose, EgoRegion((0, 0)))


class Tiling:
    """The tiles of (N, 5 + K) `points`, in the model's frame as `alignment` defines it. Masked points are in none.

    `cameras` are calibrated against `points`.
    """

    def __init__(self, points: np.ndarray, alignment: FrameAlignment, cameras: Sequence[CameraImage] = ()) -> None:
        self._cameras = [camera.apply_transform(alignment.model_from_scan) for camera in cameras]
        self._spec = alignment.spec
        self._points = np.empty_like(points)
        is_valid = np.empty(len(points), bool)
        tensors = alignment.to_tensors()
        for start in range(0, len(points), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            batch = tensors.build_batch(torch.from_numpy(points[chunk]), self._spec)
            self._points[chunk] = batch.points.numpy()
            is_valid[chunk] = batch.batch_index.numpy() >= 0

        grid = self._spec.grid
        self._grid_center = (np.array(grid.low[:2]) + grid.high[:2]) / 2
        self._grid_size = np.array(grid.high[:2]) - grid.low[:2]
        self._core_size = CORE_FRACTION * self._grid_size
        valid_indices = np.flatnonzero(is_valid)
        subsample = self._points[valid_indices[:: len(valid_indices) // _SUBSAMPLE_SIZE | 1]]
        self._anchor = np.array(_build_distribution(subsample).center if len(subsample) else (0.0, 0.0))
        self._core_indices = self._group_by_core(is_valid)

    def _group_by_core(self, is_valid: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
        """Return the point indices of each occupied core, by its column and row relative to the anchor."""
        keys = np.zeros(len(self._points), np.int32)
        for axis in range(2):
            with np.errstate(invalid="ignore", over="ignore"):
                cells = np.rint((self._points[:, axis] - float(self._anchor[axis])) / float(self._core_size[axis]))
                is_valid = is_valid & (abs(cells) < _MAX_TILE_INDEX)
                keys = keys * (2 * _MAX_TILE_INDEX) + cells.astype(np.int32) + _MAX_TILE_INDEX
        keys[~is_valid] = -1
        order = np.argsort(keys, kind="stable")
        unique_keys, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
        self._check_density(np.sort(counts[unique_keys >= 0]))
        is_used = (unique_keys >= 0) & (counts >= MIN_TILE_POINTS)
        columns, rows = np.array(np.divmod(unique_keys[is_used], 2 * _MAX_TILE_INDEX)) - _MAX_TILE_INDEX
        return {
            (int(column), int(row)): order[start : start + count]
            for column, row, start, count in zip(columns, rows, starts[is_used], counts[is_used], strict=True)
        }

    def _check_density(self, counts: np.ndarray) -> None:
        """Refuse a cloud whose ascending point `counts` per core would give many, nearly empty tiles."""
        if not len(counts):
            return
        density = counts[np.searchsorted(counts.cumsum(), counts.sum() / 2)] / self._core_size.prod()
        if density < _MIN_DENSITY and len(counts) > 9:
            raise InputError(
                f"the cloud has {density:.2g} points per square meter; at least {_MIN_DENSITY} are required. "
                f"{UNITS_REMEDY}"
            )

    def _get_bounds(self, core: tuple[int, int], size: np.ndarray) -> list[tuple[float, float]]:
        center = self._anchor + self._core_size * core
        return list(zip((center - size / 2).tolist(), (center + size / 2).tolist(), strict=True))

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """The x min, x max, y min and y max of all cores, in meters."""
        cores = np.array(list(self._core_indices) or [(0, 0)])
        low = self._anchor + self._core_size * (cores.min(axis=0) - 0.5)
        high = self._anchor + self._core_size * (cores.max(axis=0) + 0.5)
        return float(low[0]), float(high[0]), float(low[1]), float(high[1])

    def __len__(self) -> int:
        return len(self._core_indices)

    def __iter__(self) -> Iterator[Tile]:
        return map(self._build_tile, self._core_indices)

    def _build_tile(self, core: tuple[int, int]) -> Tile:
        neighbors = product(*(range(index - 1, index + 2) for index in core))
        indices = np.sort(np.concatenate([self._core_indices[key] for key in neighbors if key in self._core_indices]))
        indices = indices[compute_in_bounds_mask(self._points[indices, :2], self._get_bounds(core, self._grid_size))]
        is_core = np.isin(indices, self._core_indices[core], assume_unique=True, kind="table")
        offset_xy = self._anchor + self._core_size * core - self._grid_center
        points = self._points[indices]
        points[:, :2] -= offset_xy
        offset_z, alignment = _align_tile(points, is_core, self._spec)
        points[:, 2] -= offset_z
        core_bounds = self._get_bounds(core, self._core_size)
        offset = np.append(offset_xy, offset_z)
        cameras = tuple(camera.apply_transform(build_translation(-offset)) for camera in self._cameras)
        return Tile(indices, points, offset, is_core, core_bounds, alignment, cameras)
