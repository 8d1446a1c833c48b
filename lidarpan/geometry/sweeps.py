"""Accumulation of past sweeps in the coordinate frame of the keyframe."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from lidarpan.geometry.points import transform_points


@dataclass(frozen=True)
class Sweep:
    points: np.ndarray
    """(N, 5 + K) float32, in the sensor frame at the time of the sweep."""
    keyframe_from_sweep: np.ndarray
    """(4, 4)."""
    time_lag: float


def accumulate_sweeps(
    keyframe_points: np.ndarray, sweeps: Iterable[Sweep], compute_valid_mask: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return (N, 5 + K) `keyframe_points` followed by the points of `sweeps`, in the keyframe's frame.

    `compute_valid_mask` selects the points to keep from each sweep, in that sweep's own frame. Column 4 receives the
    sweep's time lag in seconds. Without sweeps, `keyframe_points` itself is returned.
    """
    clouds = [keyframe_points]
    for sweep in sweeps:
        # Drop ego points before the transform; otherwise they would appear as an object behind the vehicle.
        valid_points = sweep.points.take(np.flatnonzero(compute_valid_mask(sweep.points)), axis=0)
        clouds.append(transform_points(valid_points, sweep.keyframe_from_sweep))
        clouds[-1][:, 4] = sweep.time_lag
    return np.concatenate(clouds) if len(clouds) > 1 else keyframe_points
