"""Locates a sensor from the firing order of its points. Importing it loads only NumPy.

Successive returns have nearly the same azimuth. Where the range jumps, at the edge of an object or between the beams of
one column, the line through both therefore passes through the sensor, whatever the field of view or the crop.
Positions in x and y are complex numbers in this module.
"""

from typing import NamedTuple

import numpy as np

_MIN_JUMP = 0.5
"""Meters between two returns from which their line has a usable direction."""
_MAX_INTERLEAVED_BEAMS = 6
_MIN_RAY_COUNT = 24
_MAX_RAY_COUNT = 768
_RANSAC_DRAWS = np.random.default_rng(0).random((2, 384))
_DIRECTION_BIN_COUNT = 24
_ANGLE_TOLERANCE = 0.015
"""Radians between a line and the direction to the sensor, at which the line has weight 0.5."""
_MIN_RANGE = 1.0
"""Meters. Lines from a dense cluster of points meet in that cluster, so they count only for positions beyond this."""
_MAX_CENTER_DISTANCE = 50.0
_MIN_CONTRAST = 3.0
"""The required ratio of the lines through a position to those that are expected there by chance."""
_ERROR_BOUND_SIGMAS = 10
"""The standard error ignores the sensor's motion and the offsets between its beams."""
_MAX_STANDARD_ERROR = 1.0
_MIN_ALTERNATIVE_SCORE = 0.7
"""The fraction of the best score from which another intersection is within the error bound."""
_MIN_BORDER_DISTANCE = 0.3


class SensorPosition(NamedTuple):
    xy: np.ndarray
    """(2,) in meters."""
    max_error: float
    """In meters."""


def _find_range_jumps(xy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (M,) start and end positions of the range jumps in (N,) `xy`, which is in firing order.

    Beams may be interleaved, so a jump joins a point with no nearby successor to the next with no nearby predecessor.
    """
    is_run_end = np.ones(len(xy), bool)
    is_run_start = np.ones(len(xy), bool)
    for lag in range(1, _MAX_INTERLEAVED_BEAMS + 1):
        steps = xy[lag:] - xy[:-lag]
        is_distant = steps.real**2 + steps.imag**2 > _MIN_JUMP**2
        is_run_end[:-lag] &= is_distant
        is_run_start[lag:] &= is_distant
    end_indices = np.flatnonzero(is_run_end)
    start_indices = np.append(np.flatnonzero(is_run_start), len(xy) + _MAX_INTERLEAVED_BEAMS)
    next_indices = start_indices[np.searchsorted(start_indices, end_indices, "right")]
    is_pair = next_indices - end_indices <= _MAX_INTERLEAVED_BEAMS
    stride = np.count_nonzero(is_pair) // _MAX_RAY_COUNT + 1
    return xy[end_indices[is_pair][::stride]], xy[next_indices[is_pair][::stride]]


def _is_through_cloud(starts: np.ndarray, ends: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Return an (M,) mask of the lines through `starts` and `ends` that have some of (N,) `xy` on each side.

    The others follow the border of a crop, and meet at its corners.
    """
    directions = (ends - starts) / abs(ends - starts)
    distances = ((xy[:: len(xy) // 64 | 1, None] - starts) * directions.conj()).imag
    return np.minimum(distances.max(axis=0), -distances.min(axis=0)) > _MIN_BORDER_DISTANCE


class _Lines:
    """The lines through the (M,) positions `starts` and `ends`."""

    def __init__(self, starts: np.ndarray, ends: np.ndarray) -> None:
        self.midpoints = (starts + ends) / 2
        self.half_lengths = np.maximum(abs(ends - starts) / 2, 1e-6)
        self.directions = (ends - starts) / (2 * self.half_lengths)
        # Parallel lines along walls meet at any distant position. Weighting directions equally suppresses them.
        bins = (np.angle(self.directions) / np.pi * _DIRECTION_BIN_COUNT // 1 % _DIRECTION_BIN_COUNT).astype(np.intp)
        self.weights = np.bincount(bins)[bins].astype(np.float32) ** -0.5

    def sample_intersections(self) -> np.ndarray:
        """Return the intersections of random pairs of lines, in proportion to their weights. Some are not finite."""
        cumulative_weights = self.weights.cumsum()
        first, second = np.searchsorted(cumulative_weights, _RANSAC_DRAWS * cumulative_weights[-1])
        to_second_frame = self.directions[second].conj()
        distances = ((self.midpoints[second] - self.midpoints[first]) * to_second_frame).imag
        with np.errstate(divide="ignore", invalid="ignore"):
            sines = (self.directions[first] * to_second_frame).imag
            return self.midpoints[first] + self.directions[first] * (distances / sines)

    def compute_residuals(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (..., M) angles by which the lines miss (..., 1) `positions`, and their ranges in meters.

        Angles are in units of `_ANGLE_TOLERANCE`. They are large for a position between a line's points or near one.
        """
        offsets = (positions - self.midpoints) * self.directions.conj()
        ranges = np.maximum(abs(offsets.real), _MIN_RANGE)
        angles = offsets.imag / (ranges * _ANGLE_TOLERANCE)
        return np.where(ranges > self.half_lengths + _MIN_RANGE, angles, np.float32(1e3)), ranges


def intersect_rays(xy: np.ndarray, center: np.ndarray) -> SensorPosition | None:
    """Return the position of the sensor, or None if the order of the points does not reveal it.

    `xy` is (2, N) finite positions in file order, and `center` the (2,) middle of the cloud, both in meters.
    """
    relative_xy = (xy[0] - center[0] + 1j * (xy[1] - center[1])).astype(np.complex64)
    starts, ends = _find_range_jumps(relative_xy)
    if len(starts):
        is_ray = _is_through_cloud(starts, ends, relative_xy)
        starts = starts[is_ray]
        ends = ends[is_ray]
    if len(starts) < _MIN_RAY_COUNT:
        return None
    lines = _Lines(starts, ends)
    candidates = lines.sample_intersections()
    candidates = candidates[abs(candidates) < _MAX_CENTER_DISTANCE]
    if not len(candidates):
        return None
    angles, _ = lines.compute_residuals(candidates[:, None])
    scores = 1 / (1 + angles**2) @ lines.weights
    position = candidates[scores.argmax()]
    alternative_distance = float(abs(candidates[scores > _MIN_ALTERNATIVE_SCORE * scores.max()] - position).max())

    normals = np.array([-lines.directions.imag, lines.directions.real], np.float64)
    for _ in range(10):  # iteratively reweighted least squares
        angles, ranges = lines.compute_residuals(position)
        jacobian = normals / (ranges * _ANGLE_TOLERANCE)
        weighted_jacobian = jacobian / (1 + angles**2) ** 2
        covariance = np.linalg.inv(weighted_jacobian @ jacobian.T + 1e-9 * np.eye(2))
        position -= complex(*(covariance @ weighted_jacobian @ angles))

    # In an unordered cloud, lines between unrelated points meet as often, and near misses are as dense as hits.
    unrelated_angles, _ = _Lines(starts, np.roll(ends, len(ends) // 3)).compute_residuals(position)
    near_miss_count = np.count_nonzero(abs(abs(angles) - 6) < 3) / 6
    chance_count = max(np.count_nonzero(abs(unrelated_angles) < 1), near_miss_count)
    is_significant = np.count_nonzero(abs(angles) < 1) >= _MIN_CONTRAST * chance_count + _MIN_RAY_COUNT / 2
    standard_error = float(abs(np.trace(covariance)) ** 0.5)
    if not (is_significant and standard_error < _MAX_STANDARD_ERROR):
        return None
    max_error = max(_ERROR_BOUND_SIGMAS * standard_error, alternative_distance)
    return SensorPosition(center + np.array([position.real, position.imag]), max_error)
