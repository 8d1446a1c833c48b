"""A point cloud and the mounting of its sensor."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.geometry.transforms import build_translation
from lidarpan.structures.camera import CameraImage
from lidarpan.structures.point_features import BASE_COLUMNS, FeatureNames, select_feature_columns


def compute_valid_point_mask(points: Any, ego_half_size: Any | None) -> Any:
    """Return an (N,) bool mask of the finite rows of `points`, an (N, 3+) array or tensor in the sensor frame.

    With `ego_half_size`, in meters along x and y, points on the ego vehicle and no-returns at the origin are False too.
    """
    x = abs(points[:, 0])
    y = abs(points[:, 1])
    z = abs(points[:, 2])
    l1_norm = x + y + z
    if ego_half_size is None:
        return l1_norm < math.inf
    return (l1_norm < math.inf) & (l1_norm > 0) & ((x >= ego_half_size[0]) | (y >= ego_half_size[1]))


class Sensor(Settings):
    """The mounting of a LiDAR: that of a dataset or a file, or the one that a network expects."""

    forward: Literal["x", "y"] = "x"
    height: float = 1.73
    """Meters above the ground."""
    carrier: tuple[NonNegativeFloat, NonNegativeFloat] = (1.0, 1.0)
    """The ego vehicle's half size in meters, forward and lateral. Points within it are returns from the ego body."""
    sweeps: PositiveInt = 1
    """The number of sweeps accumulated into one input, including the newest."""
    point_features: FeatureNames = ()
    """The features that each point has after x, y, z, intensity and time lag."""

    @property
    def point_channels(self) -> int:
        """The number of columns of a point: 5 plus the number of `point_features`."""
        return len(BASE_COLUMNS) + len(self.point_features)

    @property
    def ego_half_size(self) -> tuple[float, float]:
        """`carrier`, the ego vehicle's half size, in x, y order."""
        return self.carrier if self.forward == "x" else self.carrier[::-1]

    def compute_transform_from(self, other: "Sensor") -> np.ndarray:
        """Return the (4, 4) transform from the frame of the sensor `other` to this sensor's frame."""
        quarter_turns = (self.forward == "y") - (other.forward == "y")
        cos = 1 - abs(quarter_turns)
        height_offset = other.height - self.height
        return np.array(
            [[cos, -quarter_turns, 0, 0], [quarter_turns, cos, 0, 0], [0, 0, 1, height_offset], [0, 0, 0, 1]],
            np.float64,
        )

    @np.errstate(over="ignore")
    def compute_valid_mask(self, points: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of the (N, 3+) `points` that are finite, nonzero and outside the ego vehicle."""
        return compute_valid_point_mask(points, self.ego_half_size)


@dataclass(frozen=True)
class IntensityEstimate:
    """How a reader normalized intensities of unknown scale, so that a model can apply its training scale instead."""

    scale: float
    """The raw value that was mapped to 1."""
    level: float
    """The raw value at the 99th percentile, from which `scale` was derived."""
    clipped_indices: np.ndarray = field(default_factory=lambda: np.zeros(0, np.intp), repr=False)
    """(K,) indices of the points whose raw value exceeds `scale`."""
    clipped_values: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32), repr=False)
    """(K,) raw values of those points."""


@dataclass(frozen=True)
class Scan:
    points: np.ndarray
    """(N, 5 + K) float32 in file order: x, y, z, intensity from 0 to 1, the time lag behind the newest sweep, and then
    the K `feature_names`."""
    sensor: Sensor | None = None
    """None if the source does not specify it; the mounting that the network expects is then assumed."""
    origin: tuple[float, float, float] | None = None
    """Offset in meters subtracted from the file's coordinates to keep float32 precise. It is added back to results."""
    unit: tuple[float, float, float] | None = None
    """Meters per file unit along x, y and z, if the file is not in meters. Points and results always are."""
    heading: float = 0.0
    """The sensor's yaw in the frame of `points`, in radians. Results are in the frame of `points`."""
    intensity_estimate: IntensityEstimate | None = None
    """None if the source or the caller specified the intensity scale."""
    notices: tuple[str, ...] = ()
    """The reader's warnings about this scan. They are copied to `Prediction.notices`."""
    feature_names: tuple[str, ...] = ()
    """The names of the columns after the fifth. By default, the `point_features` of `sensor` if `points` has them."""
    cameras: tuple[CameraImage, ...] = ()
    """The images captured with the scan, calibrated against `points`. See `attach_cameras`."""

    def __post_init__(self) -> None:
        if self.sensor and not self.feature_names and self.points.shape[1:] == (self.sensor.point_channels,):
            object.__setattr__(self, "feature_names", self.sensor.point_features)
        column_count = len(BASE_COLUMNS) + len(self.feature_names)
        if self.points.shape[1:] != (column_count,) or self.points.dtype != np.float32:
            raise InputError(
                f"Scan.points is {self.points.shape} {self.points.dtype}; expected (N, {column_count}) float32: "
                f"{', '.join([*BASE_COLUMNS, *self.feature_names])}. Name any further columns in Scan.feature_names."
            )

    def attach_cameras(self, cameras: Iterable[CameraImage]) -> Self:
        """Return the scan with `cameras`, which are calibrated against its source's coordinates, `origin` included."""
        camera_tuple = tuple(cameras) if isinstance(cameras, Iterable) else None
        if camera_tuple is None or not all(isinstance(camera, CameraImage) for camera in camera_tuple):
            raise InputError("`cameras` must be a list of lidarpan.structures.CameraImage, one for each camera.")
        if self.origin is not None:
            points_from_source = build_translation(np.negative(self.origin))
            camera_tuple = tuple(camera.apply_transform(points_from_source) for camera in camera_tuple)
        return replace(self, cameras=camera_tuple)

    def select_features(self, names: tuple[str, ...]) -> Self:
        """Return the scan with exactly the features `names`, in that order. A missing one raises `InputError`."""
        if names == self.feature_names:
            return self
        points = select_feature_columns(self.points, self.feature_names, names, "the scan")
        sensor = self.sensor and self.sensor.model_copy(update={"point_features": names})
        return replace(self, points=points, sensor=sensor, feature_names=names)
