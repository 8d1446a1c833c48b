"""Triton-only operators on the points of one scan, each in place of dozens of small kernels.

Callers check `registry.uses_triton`, and otherwise run the plain form, with which tests compare these.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lidarpan_ops.registry import register_operator

MAX_SUBSAMPLE_SIZE = 2048
MAX_TIME_LAG_COUNT = 256
MAX_NEAR_COUNT = 8192
MAX_CENTROID_COUNT = 16384
HEADER_SIZE = 8
SECTION_SIZES = HEADER_SIZE, MAX_TIME_LAG_COUNT, 5 * MAX_SUBSAMPLE_SIZE, 4 * MAX_NEAR_COUNT, 3 * MAX_CENTROID_COUNT
"""The 32-bit words of each section of a summary."""
_SECTIONS = [slice(start, end) for start, end in pairwise(accumulate(SECTION_SIZES))]
"""Those after the header."""


@register_operator("scans")
def _summarize_points(values: Tensor, stride: int, near_radius: float, half_shape: list[int]) -> tuple[Tensor, Tensor]:
    return values.new_empty(values.shape[0], 5), values.new_empty(sum(SECTION_SIZES), dtype=torch.int32)


@register_operator("scans")
def transform_points(
    points: Tensor,
    batch_index: Tensor,
    first_matrix: Tensor,
    second_matrix: Tensor,
    ego_half_size: Tensor,
    masks_points: bool,
    keeps_time_lag: bool,
) -> tuple[Tensor, Tensor]:
    """Apply the (3, 4) `first_matrix` and `second_matrix` in turn to float32 (N, 5+) `points`.

    Also returns `batch_index` with -1 for non-finite points, and if `masks_points` for no-returns and for points within
    `ego_half_size` after the first matrix. The time lag becomes 0 unless `keeps_time_lag`.
    """
    return points.new_empty(points.shape), batch_index.new_empty(batch_index.shape)


class PointSummary(NamedTuple):
    """Host arrays that describe a scan. One that did not fit its buffer is None."""

    subsample: np.ndarray
    """(S, 5) every `stride`-th normalized point."""
    exceeds_unit_intensity: bool
    time_lags: np.ndarray | None
    """The time lag of each run of points that share one, in any order."""
    near_xyz: np.ndarray | None
    """(3, M) points with no time lag within `near_radius` of the origin along x and y, in their order."""
    centroids: np.ndarray | None
    """(3, M) the centroid of each occupied 1 m voxel, ordered by x, y and z."""


def _unpack_summary(words: np.ndarray, subsample_size: int) -> PointSummary:
    exceeds_unit_intensity, lag_count, near_count, centroid_count, exceeds_height = words[:5].tolist()
    lags, subsample, near, centroids = map(words.view(np.float32).__getitem__, _SECTIONS)
    near = near.reshape(-1, 4)[:near_count]
    has_centroids = centroid_count <= MAX_CENTROID_COUNT and not exceeds_height
    return PointSummary(
        subsample.reshape(-1, 5)[:subsample_size],
        bool(exceeds_unit_intensity),
        lags[:lag_count] if lag_count <= MAX_TIME_LAG_COUNT else None,
        near.take(near[:, 3].view(np.int32).argsort(), axis=0).T[:3] if near_count <= MAX_NEAR_COUNT else None,
        centroids.reshape(3, -1)[:, :centroid_count] if has_centroids else None,
    )


def summarize_points(
    values: Tensor, stride: int, near_radius: float, half_shape: tuple[int, int]
) -> tuple[Tensor, Callable[[], PointSummary]]:
    """Return float32 (N, 3 to 5) `values` as (N, 5) points, and a function that waits for their summary.

    That function does not wait for device work that is queued after this call. Missing and non-finite features become
    0, and intensity is clamped to 0-1. `stride` selects the subsample, and `near_radius` is in meters. The voxels span
    `half_shape` meters from the origin, along x and y and along z.
    """
    subsample_size = -(-values.shape[0] // stride)
    if subsample_size > MAX_SUBSAMPLE_SIZE:
        raise ValueError(f"stride {stride} selects {subsample_size} points; expected at most {MAX_SUBSAMPLE_SIZE}")
    points, summary = _summarize_points(values, stride, float(near_radius), list(half_shape))
    words = summary.to("cpu", non_blocking=True)  # into pinned memory
    copy_event = torch.cuda.current_stream(summary.get_device()).record_event() if summary.is_cuda else None

    def wait_for_summary() -> PointSummary:
        if copy_event is not None:
            copy_event.synchronize()
        return _unpack_summary(words.numpy(), subsample_size)

    return points, wait_for_summary
