"""Keeps one leveled frame for all results of a sequence, although each scan's ground plane is estimated separately."""

import math
from dataclasses import replace

import numpy as np

from lidarpan.geometry.bev import rotate_bev_map
from lidarpan.structures import Prediction

MAX_TILT_CHANGE = math.radians(10)
"""Road slopes and the vehicle's pitch stay below this. A larger change means that the sensor itself was tilted."""
_MIN_MAP_ROTATION = 0.004
"""Radians. A smaller rotation moves a map cell at 50 m by under 0.2 m, and is not worth resampling."""


def _get_matrix(rotation: np.ndarray | None) -> np.ndarray:
    return np.eye(3) if rotation is None else rotation


def _change_leveled_frame(
    prediction: Prediction, rotation: np.ndarray | None, origin: tuple[float, float, float] | None
) -> Prediction:
    """Return `prediction` with its yaw, velocity and map in the frame of `rotation`. `origin` is that of its scan."""
    old_rotation = _get_matrix(prediction.rotation)
    new_from_old = _get_matrix(rotation) @ old_rotation.T
    angle = math.atan2(new_from_old[1, 0] - new_from_old[0, 1], new_from_old[0, 0] + new_from_old[1, 1])
    if (boxes := prediction.boxes) is not None:
        rotated = boxes.apply_transform(np.pad(new_from_old, (0, 1)))
        geometry = np.column_stack([boxes.geometry[:, :6], rotated.yaw])
        prediction = replace(prediction, boxes=replace(rotated, geometry=geometry))
    if prediction.bev is not None and prediction.bev_extent is not None:
        offset = np.array(origin or (0.0, 0.0, 0.0))
        bev = prediction.bev
        extent = tuple((prediction.bev_extent - (old_rotation @ offset)[[0, 0, 1, 1]]).tolist())
        if abs(angle) > _MIN_MAP_ROTATION:
            bev, extent = rotate_bev_map(bev, extent, angle)
        extent = tuple((extent + (_get_matrix(rotation) @ offset)[[0, 0, 1, 1]]).tolist())
        prediction = replace(prediction, bev=bev, bev_extent=extent)
    return replace(prediction, rotation=rotation)


class SequenceFrame:
    """The leveled frame of a sequence: that of its first prediction."""

    def __init__(self) -> None:
        self._is_set = False
        self._rotation: np.ndarray | None = None

    def align_prediction(self, prediction: Prediction, origin: tuple[float, float, float] | None) -> Prediction:
        """Return `prediction` with the sequence's `rotation`. `origin` is that of its scan, in meters."""
        if not self._is_set:
            self._is_set = True
            self._rotation = prediction.rotation
        if prediction.rotation is self._rotation:
            return prediction
        if _get_matrix(prediction.rotation)[2] @ _get_matrix(self._rotation)[2] < math.cos(MAX_TILT_CHANGE):
            self._rotation = _get_matrix(prediction.rotation)
            prediction = prediction.add_notices(
                "The sensor tilted by over 10° within a sequence, so `rotation` changes."
            )
        return _change_leveled_frame(prediction, self._rotation, origin)
