"""Estimation of a local origin for point clouds that are not in the sensor frame."""

from dataclasses import replace

import numpy as np

from lidarpan.errors import InputError
from lidarpan.geometry.transforms import build_translation
from lidarpan.structures import Scan, Sensor

Position = tuple[float, float, float]

SURVEY_SENSOR = Sensor(carrier=(0, 0))
"""The virtual sensor at the center of a cloud in map coordinates. It has no ego vehicle."""

FLOAT32_MAX_COORDINATE = 4096
"""Meters. Up to this magnitude, float32 represents a coordinate to 0.25 mm."""

MIN_RECENTER_DISTANCE = 100.0
MAX_GEOGRAPHIC_WIDTH = 0.05
_SAMPLE_SIZE = 2000


def build_degrees_error(source: object) -> InputError:
    """Return the error for a `source` whose coordinates are longitude and latitude."""
    return InputError(
        "positions are degrees of longitude and latitude, not meters. "
        "Project the cloud to a system such as UTM first, for example with PDAL's filters.reprojection.",
        source=source,
    )


def is_return(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return an (N,) mask that is False where `x`, `y` and `z` are all 0: no-returns, which must not be translated."""
    return (x != 0) | (y != 0) | (z != 0)


def subsample_returns(axes: list[np.ndarray]) -> np.ndarray:
    """Return (3, K) float64 positions of valid returns, subsampled from the (N,) x, y and z in `axes`."""
    for step in (len(axes[0]) // _SAMPLE_SIZE | 1, 1):  # an odd stride avoids sampling only one beam
        xyz = np.array([axis[::step] for axis in axes], np.float64)
        xyz = xyz.compress((abs(xyz) < 1e12).all(axis=0) & is_return(*xyz), axis=1)
        if xyz.shape[1] > _SAMPLE_SIZE // 20:
            break
    return xyz


def _is_geographic(xyz: np.ndarray) -> bool:
    """Return whether (3, K) `xyz` is in degrees: a street then spans thousandths in x and y, but meters in z."""
    width, depth, height = np.ptp(xyz, axis=1)
    max_width = min(MAX_GEOGRAPHIC_WIDTH, height / 100)
    return bool(min(width, depth) > 0 and max(width, depth) < max_width and abs(xyz[:2]).max() <= 360)


def estimate_origin(
    axes: list[np.ndarray], source: object, viewpoint: Position | None = None
) -> tuple[Position | None, Sensor | None]:
    """Return the offset to subtract from `axes`, (N,) x, y and z in meters, and the sensor that it implies.

    A cloud is recentered if its radius is small relative to its distance from the origin. One in millimeters surrounds
    the origin and is unchanged. `viewpoint` is ignored if the points are already in the sensor frame, as some tools
    write them. `source` names the data in errors.
    """
    xyz = subsample_returns(axes)
    if not xyz.size:
        return None, None
    if _is_geographic(xyz):
        raise build_degrees_error(source)
    median = np.sort(xyz)[:, xyz.shape[1] // 2]
    if viewpoint and (not any(viewpoint) or np.hypot(*(median - viewpoint)[:2]) > np.hypot(*median[:2]) + 1):
        viewpoint = None
    distance = np.linalg.norm(median - (viewpoint or 0))
    if distance < MIN_RECENTER_DISTANCE:
        return viewpoint, None
    radius = np.linalg.norm(xyz - median[:, None], axis=0)
    if distance < 2 * np.quantile(radius, 0.9):
        return viewpoint, None
    horizontal_distance = np.hypot(*(xyz[:2] - median[:2, None]))
    ground_z = np.quantile(xyz[2, horizontal_distance <= np.median(horizontal_distance)], 0.1)
    x, y = median[:2].round().tolist()
    return (x, y, round(float(ground_z) + SURVEY_SENSOR.height, 2)), SURVEY_SENSOR


def assign_sensor(scan: Scan, sensor: Sensor) -> Scan:
    """Return `scan` with `sensor` as its mounting. A cloud in map coordinates gets its origin at `sensor.height`."""
    if scan.origin is None or scan.sensor is None:
        return replace(scan, sensor=sensor)
    (x, y, z) = scan.origin
    height_offset = sensor.height - scan.sensor.height
    points = scan.points.copy()
    points[:, 2] -= height_offset * is_return(*points.T[:3])
    cameras = tuple(camera.apply_transform(build_translation((0, 0, -height_offset))) for camera in scan.cameras)
    return replace(scan, points=points, sensor=sensor, origin=(x, y, z + height_offset), cameras=cameras)
