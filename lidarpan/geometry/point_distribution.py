"""The center, density and beam structure of a cloud, from a subsample of its points. Importing it loads only NumPy."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

MAX_SCAN_DENSITY_RATIO = 0.3
"""Far to near point density. Real single scans have 0.01 to 0.26, and a uniform survey has about 1."""
MIN_POINT_COUNT = 300
"""Fewer points give no evidence of their sensor."""
_MIN_LARGE_CLOUD_RANGE = 50.0
_MAX_DISTANT_FRACTION = 0.25
"""Real single scans have up to 14% of their points beyond `_MIN_LARGE_CLOUD_RANGE`."""
_MAX_ELEVATION_GAP_RATIO = 0.1
"""Spinning sensors in their own frame have up to 0.01, and clouds about any other origin have over 0.25."""
_MIN_UPWARD_ELEVATION = math.radians(2.5)


def compute_weiszfeld_step(x: np.ndarray, y: np.ndarray, center_x: float, center_y: float) -> tuple[float, float]:
    """Return the mean of (N,) `x` and `y`, weighted by inverse distance from `center_x` and `center_y`, in meters."""
    weights = 1 / np.sqrt((x - center_x) ** 2 + (y - center_y) ** 2 + 0.1)
    total_weight = weights.sum()
    return x @ weights / total_weight, y @ weights / total_weight


def compute_quantile(values: np.ndarray, fraction: float) -> float:
    """Return the quantile `fraction` of non-empty (N,) `values`, without `np.quantile`'s interpolation and overhead."""
    index = int(fraction * (len(values) - 1))
    values = values.copy()
    values.partition(index)
    return float(values[index])


class PointDistribution:
    """Statistics of `xyz`: (3, N) finite float64 positions in meters, N > 0, with z up. Each is computed on demand.

    `compute_step` is `compute_weiszfeld_step`, or a compiled form of it.
    """

    def __init__(
        self, xyz: np.ndarray, compute_step: Callable[..., tuple[float, float]] = compute_weiszfeld_step
    ) -> None:
        self._compute_step = compute_step
        self.xyz = xyz
        self.x, self.y, self.z = xyz

    @cached_property
    def center(self) -> np.ndarray:
        """(2,) the geometric median in x and y. For a 360° scan, this is near the sensor."""
        center = compute_quantile(self.x, 0.5), compute_quantile(self.y, 0.5)
        for _ in range(12):
            previous_center = center
            center = self._compute_step(self.x, self.y, *center)
            if math.dist(center, previous_center) < 0.02:
                break
        return np.array(center)

    @cached_property
    def ranges(self) -> np.ndarray:
        """(N,) horizontal distances from `center`."""
        return np.sqrt((self.x - self.center[0]) ** 2 + (self.y - self.center[1]) ** 2)

    @cached_property
    def squared_origin_ranges(self) -> np.ndarray:
        """(N,) squared horizontal distances from the origin."""
        return self.x**2 + self.y**2

    @cached_property
    def median_range(self) -> float:
        return compute_quantile(self.ranges, 0.5)

    @property
    def ground_z(self) -> float:
        """A rough z of the ground near `center`."""
        return compute_quantile(self.z[self.ranges <= self.median_range], 0.1)

    @cached_property
    def density_ratio(self) -> float:
        """The point density at the farthest 10% of the points, relative to that at the nearest 25%."""
        cell_size = max(self.median_range / 4, 1)
        cell_keys = np.floor(self.x / cell_size) * 2**20 + np.floor(self.y / cell_size)
        _, cell_indices, cell_counts = np.unique(cell_keys, return_inverse=True, return_counts=True)
        densities = cell_counts[cell_indices]
        far_density = densities[self.ranges >= compute_quantile(self.ranges, 0.9)].mean()
        near_density = densities[self.ranges <= compute_quantile(self.ranges, 0.25)].mean()
        return float(far_density / near_density)

    @property
    def is_single_scan(self) -> bool:
        """Whether the point density falls with range as in one sensor's scan, unlike in a survey or a map."""
        return self.density_ratio < MAX_SCAN_DENSITY_RATIO

    def is_large_cloud(self, xyz: np.ndarray, max_range: float) -> bool:
        """Return whether the cloud exceeds a grid of `max_range` meters. A scan's sparse, distant points do not count.

        `xyz` is (3, M) positions of the cloud's points, relative to the grid's origin.
        """
        distances = np.maximum(abs(xyz[0]), abs(xyz[1]))
        distant_fraction = np.count_nonzero(distances > max(max_range, _MIN_LARGE_CLOUD_RANGE)) / len(distances)
        return bool(distant_fraction > _MAX_DISTANT_FRACTION or (distant_fraction > 0.02 and not self.is_single_scan))

    @cached_property
    def _slopes(self) -> np.ndarray:
        """(N,) ascending tangents of the angles above the xy plane, as seen from the origin."""
        return np.sort(self.z / np.sqrt(self.squared_origin_ranges + 1e-100))

    @cached_property
    def has_beams_from_origin(self) -> bool:
        """Whether the elevations take few distinct values, which shows that a spinning sensor is at the origin."""
        if len(self.z) < MIN_POINT_COUNT:
            return False
        elevations = np.arctan(self._slopes)
        narrow_gap, wide_gap = (compute_quantile(elevations[lag:] - elevations[:-lag], 0.5) / lag for lag in (3, 200))
        return narrow_gap < _MAX_ELEVATION_GAP_RATIO * wide_gap

    @property
    def has_upward_beams(self) -> bool:
        """Whether a spinning sensor at the origin has a field of view that is centered above the xy plane."""
        outlier_count = len(self.z) // 200
        middle_elevation = (math.atan(self._slopes[outlier_count]) + math.atan(self._slopes[-1 - outlier_count])) / 2
        return middle_elevation > _MIN_UPWARD_ELEVATION and self.has_beams_from_origin
