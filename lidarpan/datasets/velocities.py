"""Estimates the velocities of annotated boxes from their tracks."""

import numpy as np

_MAX_TIME_GAP = 1.5
"""Seconds to a neighboring annotation beyond which there is no velocity, as in the nuScenes benchmark."""


def compute_track_velocities(
    centers: np.ndarray, times: np.ndarray, previous_indices: np.ndarray, next_indices: np.ndarray
) -> np.ndarray:
    """Return (M, 3) velocities in m/s by central differences, one-sided at track ends; NaN across a long time gap.

    `centers` is (M, 3) in meters in a fixed frame, and `times` is (M,) in seconds. `previous_indices` and
    `next_indices` are the (M,) indices of each box's neighbors in its track, or -1.
    """
    indices = np.arange(len(centers))
    start_indices = np.where(previous_indices < 0, indices, previous_indices)
    end_indices = np.where(next_indices < 0, indices, next_indices)
    time_gap = times[end_indices] - times[start_indices]
    is_central = (previous_indices >= 0) & (next_indices >= 0)
    time_gap[(time_gap <= 0) | (time_gap > _MAX_TIME_GAP * (1 + is_central))] = np.nan
    return (centers[end_indices] - centers[start_indices]) / time_gap[:, None]
