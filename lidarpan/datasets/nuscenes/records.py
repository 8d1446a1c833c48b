"""The records that the nuScenes reader returns for a frame."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class NuScenesFrame:
    sample_token: str
    lidar_token: str
    """The token of the keyframe's LIDAR_TOP sample_data."""
    scene: str
    location: str
    global_from_sensor: np.ndarray
    """(4, 4) float64."""
    ego_position: np.ndarray
    """(3,) float64, global."""


@dataclass(frozen=True)
class Annotations:
    """Every annotation of a frame, of any category, in the tables' order and in the global frame."""

    category: np.ndarray
    """(M,) str: the raw name, such as "static_object.bicycle_rack"."""
    attribute: np.ndarray
    """(M,) str, such as "vehicle.parked"; empty for none."""
    instance: np.ndarray
    center: np.ndarray
    """(M, 3) float64."""
    size: np.ndarray
    """(M, 3) as stored: width, length, height."""
    rotation: np.ndarray
    """(M, 4): w, x, y, z."""
    velocity: np.ndarray
    """(M, 3); NaN where the benchmark gives none."""
    lidar_points: np.ndarray
    radar_points: np.ndarray
