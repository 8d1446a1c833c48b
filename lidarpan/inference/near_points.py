"""Selects the points from which the ego vehicle's size is estimated, without copying a scan from its device."""

import numpy as np
from torch import Tensor

from lidarpan.inference.ego import CLEARANCE
from lidarpan_ops.jit import jit


@jit()
def _select_near_points_on_host(points: np.ndarray, center: np.ndarray, radius: float) -> np.ndarray:
    indices = np.empty(len(points), np.int64)
    count = 0
    center_x, center_y, _ = center
    for index in range(len(points)):
        if max(abs(points[index, 0] - center_x), abs(points[index, 1] - center_y)) < radius and points[index, 4] == 0:
            indices[count] = index
            count += 1
    xyz = np.empty((3, count))
    for output_index in range(count):
        for axis in range(3):
            xyz[axis, output_index] = points[indices[output_index], axis]
    return xyz


def select_near_points(
    points: np.ndarray | Tensor, center: np.ndarray, half_size: tuple[float, float], xyz: np.ndarray | None = None
) -> np.ndarray:
    """Return the newest sweep's returns in and just around an ego mask, as (3, M) positions relative to `center`.

    `points` is (N, 5+) and `center` (3,), in meters in the scan's frame. `half_size` is that of the mask. `xyz`, if
    known, are the (3, M) points of that sweep within `CLEARANCE` of a square that encloses the mask.
    """
    radius = max(half_size) + CLEARANCE
    if xyz is None and isinstance(points, Tensor):
        is_near = ((points[:, :2] - points.new_tensor(center[:2])).abs().amax(1) < radius) & (points[:, 4] == 0)
        xyz = points[is_near, :3].numpy(force=True).T
    elif xyz is None:
        assert isinstance(points, np.ndarray)
        xyz = _select_near_points_on_host(points, center, radius)
    l1_norm = abs(xyz[0]) + abs(xyz[1]) + abs(xyz[2])
    return xyz.compress((l1_norm > 0) & (l1_norm < np.inf), axis=1) - center[:, None]
