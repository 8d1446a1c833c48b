"""The sensor setup of a dataset in one of the KITTI layouts, which other vehicles' data is often converted to."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Self

import numpy as np

from lidarpan.datasets.point_labels import count_scan_points
from lidarpan.datasets.scan_format import ScanFormat, detect_binary_format, estimate_sensor_height, select_probe_paths
from lidarpan.datasets.source import FolderSettings
from lidarpan.geometry.transforms import build_z_rotation
from lidarpan.structures import Grid, Sensor
from lidarpan.utils.logging import log_once

SUPPORTED_KEYS = ("labels", "things", "sensor", "columns", "intensity_max")
"""The keys of `FolderSettings` that the KITTI layouts accept."""

_KITTI_SENSOR = Sensor()
_KITTI_FORMAT = ScanFormat(4, 1.0)
_HEIGHT_TOLERANCE = 0.5
"""Meters. Slopes move the estimate of KITTI's own sensor height by less than this."""
_AZIMUTH_TOLERANCE = math.radians(5)
_GRID_STEP = 1.6
"""Meters. A rotated grid's edges are multiples of 16 voxels, so that it can be downsampled."""


@dataclass(frozen=True)
class SensorSetup:
    scan_format: ScanFormat
    sensor: Sensor
    camera_azimuth: float
    """The direction of the labeled camera's view in the LiDAR frame, in radians; 0 if it is within tolerance of +x."""

    @classmethod
    def from_scans(cls, scan_paths: Sequence[Path], settings: FolderSettings, camera_azimuth: float = 0.0) -> Self:
        """Detect the setup from a few of `scan_paths` and from `camera_azimuth`, where `settings` do not give it."""
        probe_paths = select_probe_paths(scan_paths)
        scan_format = detect_binary_format(probe_paths, settings)
        sensor = settings.sensor
        if sensor is None:
            height = estimate_sensor_height(probe_paths, scan_format)
            is_kitti_height = height is None or abs(height - _KITTI_SENSOR.height) <= _HEIGHT_TOLERANCE
            sensor = Sensor(
                forward="y" if abs(camera_azimuth - math.pi / 2) < math.pi / 4 else "x",
                height=_KITTI_SENSOR.height if is_kitti_height else round(height or 0.0, 1) + 0.0,
            )
        if scan_format.intensity_max and (scan_format, sensor) != (_KITTI_FORMAT, _KITTI_SENSOR):
            log_once(
                f"{probe_paths[0].parent}: not KITTI's sensor. Using {scan_format.columns} columns, intensity_max "
                f"{scan_format.intensity_max:g}, sensor height {sensor.height:g} m and forward axis {sensor.forward}.",
                logging.INFO,
            )
        return cls(scan_format, sensor, camera_azimuth if abs(camera_azimuth) > _AZIMUTH_TOLERANCE else 0.0)

    def read_points(self, path: Path) -> np.ndarray:
        """Return the (N, 5) points of the scan file `path`."""
        return self.scan_format.read_scan(path).points

    def count_points(self, path: Path) -> int:
        """Return the point count of the scan file `path`, from its size."""
        return count_scan_points(path, self.scan_format.columns or 4)

    @property
    def intensity_max(self) -> float | None:
        """The value for `DatasetInfo.intensity_max`: None for KITTI's own scale."""
        return None if self.scan_format.intensity_max == 1 else self.scan_format.intensity_max

    def adapt_grid(self, grid: Grid) -> Grid:
        """Return KITTI's default `grid`, moved to this setup's ground height and enclosing its camera's view."""
        low = np.array(grid.low)
        high = np.array(grid.high)
        if self.camera_azimuth:
            corners = np.array(list(product((low[0], high[0]), (low[1], high[1]))))
            corners = corners @ build_z_rotation(self.camera_azimuth)[:2, :2].T
            low[:2] = np.round(corners.min(axis=0) / _GRID_STEP) * _GRID_STEP
            high[:2] = np.round(corners.max(axis=0) / _GRID_STEP) * _GRID_STEP
        offset = [0, 0, round(_KITTI_SENSOR.height - self.sensor.height, 1)]
        return Grid(low=(low + offset).round(6).tolist(), high=(high + offset).round(6).tolist(), voxel=grid.voxel)
