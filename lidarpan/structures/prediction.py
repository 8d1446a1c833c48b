"""A network's predictions for one scan."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from lidarpan.geometry.bev import rotate_bev_map
from lidarpan.geometry.transforms import build_z_rotation
from lidarpan.structures.boxes import Boxes
from lidarpan.structures.depth import DepthMaps
from lidarpan.structures.scan import Sensor
from lidarpan.structures.taxonomy import Taxonomy
from lidarpan.utils.logging import log_once


@dataclass(frozen=True)
class Prediction:
    """Results in the frame of the input. A field is None if the model has no head for it."""

    taxonomy: Taxonomy
    boxes: Boxes | None = None
    """Sorted by descending score. Their geometry is float64 if the scan has an `origin`."""
    semantic: np.ndarray | None = None
    """(N,) int32 indices into `class_names`, for every input point in file order; -1 for points with no prediction."""
    instance: np.ndarray | None = None
    """(N,) int32 instance ids: 0 is none, k is box k - 1, and ids above the box count are objects without a box."""
    bev: np.ndarray | None = None
    """(layers, y, x) float32 probabilities; row 0 is at y min and column 0 at x min."""
    bev_extent: tuple[float, float, float, float] | None = None
    """The outer edges of `bev`: x min, x max, y min, y max."""
    point_values: dict[str, np.ndarray] = field(default_factory=dict)
    """Further (N,) or (N, C) float32 results by name, such as `height_above_ground`."""
    rotation: np.ndarray | None = None
    """(3, 3) rotation from the input frame to the leveled (gravity-aligned) frame, if the scan was tilted.

    Box centers stay in the input frame. Yaw, velocity and the map are in the leveled frame, so a box's axes
    are the columns of `rotation.T @ Rz(yaw)`.
    """
    tracked: bool = False
    """Whether `instance` holds track ids. A box's points then have its `track` id, not its index plus 1."""
    probabilities: np.ndarray | None = None
    """(N, classes) float32 class probabilities, if requested from the predictor. A row is 0 where `semantic` is -1."""
    notices: tuple[str, ...] = ()
    """Every warning that applies to this result. The log shows each one only once per process."""
    confidence: np.ndarray | None = None
    """(N,) float32 probability of each point's class in `semantic`; 0 where that is -1."""
    sensor: Sensor | None = None
    """The mounting that the predictor used, with the given, estimated or assumed height. Result files omit it."""
    relative_velocity: bool = False
    """Whether `boxes.velocity` is relative to the sensor instead of the ground, as from a tracker without poses."""
    depth: DepthMaps | None = None
    """A depth map for each camera. Also None for a frame without images."""

    def add_notices(self, *notices: str) -> Self:
        """Return the prediction with `notices` appended, and log those that this process has not logged yet."""
        for notice in notices:
            log_once(notice)
        return replace(self, notices=tuple(dict.fromkeys(self.notices + notices))) if notices else self

    def levelled(self, xyz: np.ndarray) -> np.ndarray:
        """Rotate (N, 3) `xyz` from the input frame to the leveled frame."""
        return xyz if self.rotation is None else (xyz @ self.rotation.T).astype(xyz.dtype)

    def upright(self) -> Self:
        """Return the prediction entirely in the leveled frame, matching points from `levelled`."""
        if self.boxes is None or self.rotation is None:
            return replace(self, rotation=None)
        geometry = np.column_stack([self.levelled(self.boxes.center), self.boxes.geometry[:, 3:]])
        return replace(self, boxes=replace(self.boxes, geometry=geometry), rotation=None)

    def rotate_z(self, angle: float) -> Self:
        """Return the prediction rotated counter-clockwise about z by `angle` radians. `bev_extent` grows to fit."""
        if not angle:
            return self
        transform = build_z_rotation(angle)
        bev = self.bev
        extent = self.bev_extent
        if bev is not None and extent is not None:
            bev, extent = rotate_bev_map(bev, extent, angle)
        boxes = None if self.boxes is None else self.boxes.apply_transform(transform)
        rotation = None if self.rotation is None else transform[:3, :3] @ self.rotation @ transform[:3, :3].T
        return replace(self, boxes=boxes, bev=bev, bev_extent=extent, rotation=rotation)

    def translate_origin(self, origin: tuple[float, float, float] | None, *, inverse: bool = False) -> Self:
        """Add a scan's `origin` (meters), giving float64 boxes; if `inverse`, subtract it, giving float32 boxes."""
        if origin is None:
            return self
        offset = np.array(origin) * (-1 if inverse else 1)
        boxes = self.boxes
        extent = self.bev_extent
        if boxes is not None:
            geometry = boxes.geometry + np.pad(offset, (0, 4))
            boxes = replace(boxes, geometry=geometry.astype(np.float32) if inverse else geometry)
        if extent is not None:
            extent = tuple((extent + self.levelled(offset)[[0, 0, 1, 1]]).tolist())
        return replace(self, boxes=boxes, bev_extent=extent)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.taxonomy.classes

    @property
    def box_names(self) -> tuple[str, ...]:
        return self.taxonomy.box_classes

    @property
    def bev_names(self) -> tuple[str, ...]:
        return self.taxonomy.map_layers

    def compute_bev_areas(self) -> dict[str, float]:
        """Return each map layer's area with probability above 0.5, in square meters; empty without a map."""
        if self.bev is None or self.bev_extent is None:
            return {}
        x_min, x_max, y_min, y_max = self.bev_extent
        areas = (self.bev > 0.5).mean(axis=(1, 2)) * (x_max - x_min) * (y_max - y_min)
        return dict(zip(self.bev_names, areas.tolist(), strict=True))
