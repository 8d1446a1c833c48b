"""Ground plane estimation, which gives the sensor's height, roll and pitch. Importing it loads only NumPy."""

import math
from dataclasses import astuple, dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np

from lidarpan.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

MAX_TILT = math.radians(50)
"""Steeper planes are rejected as walls."""
_MIN_NORMAL_Z = math.cos(MAX_TILT)
_RANSAC_DRAWS = np.random.default_rng(0).random((256, 3))
_SCORED_VOXEL_DRAWS = (np.arange(1024) + np.random.default_rng(1).random(1024)) / 1024
"""A stratified sample of positions in the list of voxels."""
_MIN_VOXEL_COUNT = 20
_MAX_RANGE = 40
"""Meters, and also voxels: they are 1 m cubes."""
_MAX_ABS_Z = 512
VOXEL_GRID_HALF_SHAPE = _MAX_RANGE, _MAX_ABS_Z
"""The voxels on each side of the center, along x and y and along z."""
_HALF_WEIGHT_RANGE = 12.0
"""The range in meters at which a voxel has weight 0.5. Distant ground may slope away from that under the sensor."""
_INLIER_THRESHOLDS = np.array([0.4, 0.3, *[0.2] * 60])
"""The point-to-plane distance in meters at which the Tukey weight reaches 0, for each refinement iteration."""
_MIN_GROUND_SCORE = 0.25
"""A plane below the sensor with this score is the ground. Only otherwise is an upside-down sensor considered."""
_MIN_INVERTED_SCORE = 0.15
_INVERTED_SCORE_MARGIN = 0.05
_Z_FLIP = np.array([1.0, 1.0, -1.0])
_MIN_INVERTED_AREA_RATIO = 5.0
"""The factor by which a plane above the sensor must be larger than any below it. Otherwise it is a ceiling."""
MIN_CEILING_HEIGHT = 0.5
"""Meters. A plane closer to the origin is no ceiling, and its side of the origin does not tell which way is up."""


@dataclass(frozen=True)
class SensorPose:
    """The height of a scan's origin above the ground in meters, and its roll about x, then pitch about y, in radians.

    Both angles are right-handed and relative to the leveled frame, so a positive pitch points +x at the ground.
    """

    height: float
    roll: float = 0.0
    pitch: float = 0.0

    def __post_init__(self) -> None:
        if not math.isfinite(self.height + self.roll + self.pitch):
            raise InputError(f"a sensor's height, roll and pitch must be finite, not {astuple(self)}.")

    @property
    def tilt(self) -> float:
        return math.acos(math.cos(self.roll) * math.cos(self.pitch))

    @property
    def is_inverted(self) -> bool:
        """Whether the scan's z axis points down."""
        return self.tilt > math.pi / 2

    def compute_leveled_from_scan(self) -> np.ndarray:
        """Return the (4, 4) rotation about the origin from the scan's frame to the leveled frame."""
        cos_roll = math.cos(self.roll)
        sin_roll = math.sin(self.roll)
        cos_pitch = math.cos(self.pitch)
        sin_pitch = math.sin(self.pitch)
        return np.array(
            [
                [cos_pitch, sin_pitch * sin_roll, sin_pitch * cos_roll, 0.0],
                [0.0, cos_roll, -sin_roll, 0.0],
                [-sin_pitch, cos_pitch * sin_roll, cos_pitch * cos_roll, 0.0],
                [0.0, 0.0, 0.0, 1.0],
            ]
        )


class _Plane(NamedTuple):
    normal: np.ndarray
    """(3,) unit vector with positive z."""
    height: float
    """The signed distance of the origin above the plane, in meters."""
    score: float
    """The weighted fraction of voxels on the plane, minus that of voxels below it."""


class GroundKernels(Protocol):
    """The loops of the estimate. `ground_kernels` compiles them, and `deploy.runtime.ground_kernels` uses only NumPy.

    A plane is (4,): a unit normal with positive z, and the signed height of the origin above it in meters.
    """

    def compute_voxel_centroids(self, points: Any, low: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
        """Return the (3, M) centroids of (N, 3+) `points` in a grid of `shape` 1 m voxels that starts at (3,) `low`."""

    def compute_weiszfeld_step(
        self, x: np.ndarray, y: np.ndarray, center_x: float, center_y: float
    ) -> tuple[float, float]:
        """See `lidarpan.geometry.point_distribution.compute_weiszfeld_step`."""

    def select_centroids(self, xyz: np.ndarray, max_range: int) -> np.ndarray:
        """Return, as float64, the columns of (3, M) `xyz` within `max_range` meters, and over 1 m out in x or y."""

    def sample_planes(
        self, xyz: np.ndarray, weights: np.ndarray, draws: np.ndarray, max_range: int, min_normal_z: float
    ) -> np.ndarray:
        """Return (P, 4) planes through three of the lowest points of 2 m cells in (3, M) `xyz`, within `max_range`.

        (H, 3) uniform `draws` select those points in proportion to `weights`. A normal's z exceeds `min_normal_z`.
        """

    def score_planes(self, planes: np.ndarray, xyz: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return, for (P, 4) `planes`, the `weights` of the inliers in (3, M) `xyz` minus those of points below."""

    def refine_plane(
        self,
        plane: np.ndarray,
        xyz: np.ndarray,
        weights: np.ndarray,
        thresholds: np.ndarray,
        min_count: int,
        tolerance_range: float,
    ) -> bool:
        """Refine `plane` in place by total least squares on (3, M) `xyz`, with `weights` times Tukey weights.

        Only points within 1 m of the initial plane are used. There is one iteration for each of `thresholds`, until the
        plane moves by under 0.1 mm at `tolerance_range` meters. Returns False if its inliers are collinear or fewer
        than `min_count`.
        """


@cache
def load_compiled_kernels() -> GroundKernels:
    """Import the compiled kernels, and with them numba and torch."""
    return cast(GroundKernels, import_module("lidarpan.inference.ground_kernels"))


def _compute_voxel_centroids(points: Any, center: np.ndarray, kernels: GroundKernels) -> np.ndarray:
    """Return (3, M) voxel centroids relative to `center`, which do not depend on the points' density or order."""
    low = center - (_MAX_RANGE, _MAX_RANGE, _MAX_ABS_Z)
    shape = 2 * _MAX_RANGE, 2 * _MAX_RANGE, 2 * _MAX_ABS_Z
    return kernels.compute_voxel_centroids(points, low, shape) - center[:, None]


def _compute_weights(xyz: np.ndarray) -> np.ndarray:
    return 1 / (1 + (xyz[0] ** 2 + xyz[1] ** 2) / _HALF_WEIGHT_RANGE**2)


def _fit_ground_plane(xyz: np.ndarray, kernels: GroundKernels) -> _Plane | None:
    """Fit the plane with the most voxels on it and the fewest below it to (3, M) `xyz`, by RANSAC and refinement."""
    if xyz.shape[1] < _MIN_VOXEL_COUNT:
        return None
    weights = _compute_weights(xyz)
    planes = kernels.sample_planes(xyz, weights, _RANSAC_DRAWS, _MAX_RANGE, _MIN_NORMAL_Z)
    if not len(planes):
        return None
    # Random draws, unlike a stride, do not alias with the layers of a floor and a ceiling.
    indices = (_SCORED_VOXEL_DRAWS * len(weights)).astype(np.intp)
    scored_weights = weights[indices].astype(np.float32)
    scores = kernels.score_planes(planes, xyz.take(indices, axis=1).astype(np.float32), scored_weights)
    best_index = scores.argmax()
    plane = planes[best_index].astype(np.float64)
    is_refined = kernels.refine_plane(plane, xyz, weights, _INLIER_THRESHOLDS, _MIN_VOXEL_COUNT, _HALF_WEIGHT_RANGE)
    if not (is_refined and plane[2] >= _MIN_NORMAL_Z):
        return None
    return _Plane(plane[:3], float(plane[3]), float(scores[best_index] / scored_weights.sum()))


def _compute_open_area(plane: _Plane, xyz: np.ndarray) -> float:
    """Return the weighted fraction of (3, M) `xyz` on `plane` with free space above, unlike a cut through walls."""
    heights = plane.normal @ xyz + plane.height
    cells = np.floor(xyz[0]) * 4 * _MAX_RANGE + np.floor(xyz[1])
    is_open = (abs(heights) < 0.25) & ~np.isin(cells, cells[(heights > 0.25) & (heights < 1.5)])
    weights = _compute_weights(xyz)
    return float(weights[is_open].sum() / weights.sum())


def _has_objects_only_above(plane: _Plane, xyz: np.ndarray) -> bool:
    """Return whether the BEV cells of `plane` have voxels of (3, M) `xyz` above it, and almost none below it."""
    heights = plane.normal @ xyz + plane.height
    cells = np.floor(xyz[0]) * 4 * _MAX_RANGE + np.floor(xyz[1])
    heights = heights[np.isin(cells, cells[abs(heights) < 0.25])]
    return bool(np.count_nonzero(heights > 0.5) > _MIN_VOXEL_COUNT + 5 * np.count_nonzero(heights < -0.5))


def _fit_floor_plane(ceiling: _Plane, xyz: np.ndarray, kernels: GroundKernels) -> _Plane | None:
    """Return a floor below the origin in (3, M) `xyz`, if one is not negligible beside the plane `ceiling` above it."""
    floor = _fit_ground_plane(xyz.compress(ceiling.normal @ xyz + ceiling.height < -1, axis=1), kernels)
    if floor is None or floor.height <= 0:
        return None
    is_large = _MIN_INVERTED_AREA_RATIO * _compute_open_area(floor, xyz) > _compute_open_area(ceiling, xyz)
    return floor if is_large else None


def _fit_inverted_plane(upright: _Plane | None, xyz: np.ndarray, kernels: GroundKernels) -> _Plane | None:
    """Return the ground plane of (3, M) `xyz` with z pointing down, if that explains them better than `upright`."""
    flipped_xyz = xyz * _Z_FLIP[:, None]
    inverted = _fit_ground_plane(flipped_xyz, kernels)
    if inverted is None or inverted.score < _MIN_INVERTED_SCORE:
        return None
    has_higher_score = upright is None or inverted.score >= upright.score + _INVERTED_SCORE_MARGIN
    if abs(inverted.height) < MIN_CEILING_HEIGHT:
        # In a cluttered scene, the highest beam of an upright sensor also ends near this plane.
        has_floor = upright is not None and upright.height > MIN_CEILING_HEIGHT and not has_higher_score
        is_inverted = not has_floor and _has_objects_only_above(inverted, flipped_xyz)
        return inverted._replace(normal=inverted.normal * _Z_FLIP) if is_inverted else None
    if inverted.height < 0:
        return None
    if upright is not None:
        if upright.height > 0 and upright.score >= _MIN_GROUND_SCORE:
            return None
        if not has_higher_score:
            return None
        floor_area = _compute_open_area(upright, xyz) if upright.height > 0 else 0
        if _compute_open_area(inverted, flipped_xyz) < _MIN_INVERTED_AREA_RATIO * floor_area:
            return None
    return inverted._replace(normal=inverted.normal * _Z_FLIP)


def _fit_plane_in_upward_view(upright: _Plane | None, xyz: np.ndarray, kernels: GroundKernels) -> _Plane | None:
    """Return the ground plane of (3, M) `xyz` from a sensor at the origin whose beams point mostly toward +z.

    Beams are aimed at the ground, so a plane above the sensor replaces `upright` unless that is a floor below it.
    """
    inverted = _fit_ground_plane(xyz * _Z_FLIP[:, None], kernels)
    if inverted is None or inverted.height < MIN_CEILING_HEIGHT or inverted.score < _MIN_INVERTED_SCORE:
        return upright
    if upright is None or upright.height <= 0:
        return inverted._replace(normal=inverted.normal * _Z_FLIP)
    if inverted.score > upright.score:
        raise InputError(
            f"the sensor may be upside down: its beams point mostly toward +z, and the plane {inverted.height:.1f} m "
            f"above it is more distinct than the one {upright.height:.1f} m below it. Give `sensor_pose`: a height of "
            f"{inverted.height:.1f} and a roll of 180° if it is upside down, or else a height of {upright.height:.1f}."
        )
    return upright


def estimate_sensor_pose(
    points: "np.ndarray | Tensor",
    center: np.ndarray | None = None,
    *,
    allow_inverted: bool = True,
    has_upward_beams: bool = False,
    kernels: GroundKernels | None = None,
    centroids: np.ndarray | None = None,
) -> SensorPose | None:
    """Fit the dominant ground plane of (N, 3+) `points` within 40 m of (3,) `center`, by default the origin.

    Both are in meters in the scan's frame; a tensor is voxelized on its device. Returns the pose of `center` above the
    plane, or None if no ground is found. With `allow_inverted`, an upside-down sensor gets a roll near ±π.
    `has_upward_beams` means that `center` is a sensor whose beams point mostly toward +z; an `InputError` is then
    raised if the ground could be on either side. `kernels` are by default the compiled ones. `centroids`,
    if known, are the (3, M) centroids of the 1 m voxels around `center`, relative to it.
    """
    kernels = kernels or load_compiled_kernels()
    if centroids is None:
        centroids = _compute_voxel_centroids(points, np.zeros(3) if center is None else center, kernels)
    centroids = kernels.select_centroids(centroids, _MAX_RANGE)
    plane = _fit_ground_plane(centroids, kernels)
    if allow_inverted and not (plane and plane.height > MIN_CEILING_HEIGHT and plane.score >= _MIN_GROUND_SCORE):
        floor = _fit_floor_plane(plane, centroids, kernels) if plane and plane.height < -MIN_CEILING_HEIGHT else None
        plane = floor or _fit_inverted_plane(plane, centroids, kernels) or plane
        if has_upward_beams and not (plane and plane.normal[2] < 0):
            plane = _fit_plane_in_upward_view(plane, centroids, kernels)
    if plane is None:
        return None
    x, y, z = plane.normal.tolist()
    return SensorPose(plane.height, math.atan2(y, z), -math.asin(x))
