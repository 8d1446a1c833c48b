"""The size of the ego vehicle, for a scan whose source does not specify it. Importing it loads only NumPy."""

from typing import NamedTuple

import numpy as np

from lidarpan.errors import InputError

CLEARANCE = 0.5
"""Meters around the ego mask in which a car hides the ground from its roof sensor."""
_MIN_BODY_HEIGHT = 0.8
"""Meters above the ground. A roof sensor sees no part of its car below this height."""
_MAX_OUTLIER_FRACTION = 0.15
_SMALL_BODY_HALF_SIZE = 0.3


class EgoRegion(NamedTuple):
    half_size: tuple[float, float]
    """Meters along x and y of the leveled frame."""
    z: float = 0.0
    """The z of the body in the leveled frame. Boxes far above or below it are other objects."""


def compute_ego_half_size(ego_size: tuple[float, float]) -> tuple[float, float]:
    """Validate `ego_size`, in meters along x and y, and return half of it."""
    if np.shape(ego_size) != (2,) or not all(0 <= size < np.inf for size in ego_size):
        raise InputError(f"`ego_size` must be two sizes in meters, along x and y, each 0 or more, not {ego_size}.")
    return ego_size[0] / 2, ego_size[1] / 2


def estimate_ego_region(
    xyz: np.ndarray, height: float, half_size: tuple[float, float], is_recentered: bool = False
) -> EgoRegion:
    """Return the part of a car-sized mask of `half_size` that is plausibly the ego vehicle.

    `xyz` is the result of `near_points.select_near_points` in the leveled frame, whose origin is `height` meters above
    the ground. If `is_recentered`, the z of that origin is only an estimate of the sensor's.
    The whole mask applies if those points resemble a car's roof: well above the ground and below the sensor.
    Otherwise the mask is that of a small robot if a body is at the sensor with free space around it, or else empty.
    """
    x, y, z = xyz
    outside_distance = np.maximum(abs(x) - half_size[0], abs(y) - half_size[1])
    near_z = z[outside_distance < CLEARANCE]
    max_z = 0.15 if height > 1 and not is_recentered else np.inf  # an origin near the ground is not the sensor either
    is_roof = (near_z > _MIN_BODY_HEIGHT - height) & (near_z < max_z)
    roof_count = np.count_nonzero(is_roof)
    if len(near_z) - roof_count <= max(3, _MAX_OUTLIER_FRACTION * len(near_z)):
        return EgoRegion(half_size, float(near_z[is_roof].mean()) if roof_count else 0.0)
    distance = np.maximum(abs(x), abs(y))
    body_count = np.count_nonzero(distance < _SMALL_BODY_HALF_SIZE)
    surrounding_count = np.count_nonzero(distance < 1.5 * _SMALL_BODY_HALF_SIZE) - body_count
    size = _SMALL_BODY_HALF_SIZE if body_count > 4 * surrounding_count else 0.0
    return EgoRegion((min(size, half_size[0]), min(size, half_size[1])))
