"""Spinning LiDAR models: four common presets, and random variations of them."""

from random import Random
from typing import NamedTuple

import numpy as np

SENSOR_HEIGHT = 1.73


class Lidar(NamedTuple):
    slopes: np.ndarray
    """(beams,) tangents of the elevations, ascending."""
    columns: int
    height: float
    range_noise: float
    """A standard deviation. Each beam also has a bias of about half of it."""
    dropout: float
    attenuation: float
    """How fast the signal falls with range; 1 is as in KITTI."""
    gamma: float
    """The intensity exponent: 1 resembles KITTI, and 2.4 the calibrated reflectivity of nuScenes."""


class _LidarPreset(NamedTuple):
    min_elevation: float
    max_elevation: float
    spacing_skew: float
    """How much closer the beams are at the top than at the bottom."""
    columns: int
    gamma: float


_PRESETS = {
    16: _LidarPreset(-15.0, 15.0, 0.0, 1800, 2.4),
    32: _LidarPreset(-30.7, 10.7, 0.0, 1088, 2.4),
    64: _LidarPreset(-24.3, 2.8, 0.3, 2048, 1.0),
    128: _LidarPreset(-22.5, 15.0, 0.0, 1024, 2.0),
}


def sample_lidar(rng: Random, beam_count: int, column_count: int | None, randomize: bool) -> Lidar:
    """Return a LiDAR with `beam_count` beams, based on the preset with the nearest count.

    `column_count` overrides the preset's. With `randomize`, the other parameters are perturbed using `rng`.
    """
    preset = _PRESETS[min(_PRESETS, key=lambda count: abs(count - beam_count))]
    min_elevation = preset.min_elevation
    max_elevation = preset.max_elevation
    if randomize:
        min_elevation = min_elevation + rng.uniform(-3, 3)
        max_elevation = max_elevation + rng.uniform(-1, 5)
    fraction = np.linspace(0, 1, beam_count)
    slopes = np.tan(
        np.radians(
            min_elevation
            + (max_elevation - min_elevation) * (fraction + preset.spacing_skew * fraction * (1 - fraction))
        )
    )
    lidar = Lidar(slopes, column_count or preset.columns, SENSOR_HEIGHT, 0.015, 0.02, 1.0, preset.gamma)
    if not randomize:
        return lidar
    return lidar._replace(
        height=SENSOR_HEIGHT + rng.uniform(-0.15, 0.2),
        range_noise=rng.uniform(0.005, 0.03),
        dropout=0.2 * rng.random() ** 3,
        attenuation=rng.uniform(0.3, 1.3),
        gamma=rng.choice([preset.gamma, rng.uniform(0.8, 2.6)]),
    )
