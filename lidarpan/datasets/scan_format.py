"""Detects what a dataset's scan files do not state: their column count, intensity scale and sensor height."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lidarpan.datasets.source import FolderSettings
from lidarpan.errors import InputError
from lidarpan.io.columns import infer_column_count, subsample_values
from lidarpan.io.scans import read_scan
from lidarpan.structures import Scan

_PROBED_SCAN_COUNT = 8
_GROUND_RANGE = (3.0, 15.0)
"""The horizontal distances in meters at which the ground height is measured."""
_MAX_GROUND_THICKNESS = 0.3
"""Meters. The lowest third of the nearby points are taken for the ground only if they span less than this."""
_MIN_OBJECT_HEIGHT = 1.0
"""Meters. Without points this far above it, a thin layer may be the horizontal beams of a cropped scan."""


@dataclass(frozen=True)
class ScanFormat:
    """The arguments of `read_scan` that hold for all scans of one file type in a dataset."""

    columns: int | None
    intensity_max: float | None
    """None if the scans do not share a scale, so that each has its own estimate."""

    def read_scan(self, path: Path) -> Scan:
        """Read the scan file `path`."""
        return read_scan(path, columns=self.columns, intensity_max=self.intensity_max)


def select_probe_paths(paths: Sequence[Path]) -> Sequence[Path]:
    """Return a few of `paths`, evenly spaced."""
    return paths[:: (len(paths) - 1) // _PROBED_SCAN_COUNT + 1] if paths else paths


def _iterate_readable_scans(paths: Sequence[Path], scan_format: ScanFormat) -> Iterator[Scan]:
    for path in paths:
        with suppress(InputError):  # the error is raised if the file's frame is used
            yield scan_format.read_scan(path)


@np.errstate(invalid="ignore")
def infer_shared_column_count(paths: Sequence[Path], default_count: int) -> int:
    """Return the column count that most of the headerless files `paths` show, or else `default_count`."""
    votes = Counter[int]()
    for path in paths:
        with suppress(OSError):
            values = np.fromfile(path, "<f4")
            if (count := infer_column_count(subsample_values(values))) and len(values) % count == 0:
                votes[count] += 1
    return max(votes, key=votes.__getitem__, default=default_count)


def estimate_shared_intensity_max(paths: Sequence[Path], columns: int | None) -> float | None:
    """Return one intensity scale for the scans `paths`, so that a surface has the same intensity in every frame.

    `columns` is passed to `read_scan`. Returns None if the format fixes the scale, if there is no intensity, or if
    scans with fractions from 0 to 1 are mixed with scans of a far larger range.
    """
    estimates = []
    has_fractions = False
    for scan in _iterate_readable_scans(paths, ScanFormat(columns, None)):
        if (estimate := scan.intensity_estimate) and estimate.level > 0:
            estimates.append(estimate)
            has_fractions |= estimate.scale == 1 and bool((scan.points[:, 3] % 1).any())
    if has_fractions and any(estimate.level > 16 for estimate in estimates):
        return None
    return max((estimate.scale for estimate in estimates), default=None)


def detect_binary_format(paths: Sequence[Path], settings: FolderSettings) -> ScanFormat:
    """Return the format of the .bin scans `paths`. Values in `settings` take precedence; the default is 4 columns."""
    columns = settings.columns or infer_shared_column_count(paths, 4)
    return ScanFormat(columns, settings.intensity_max or estimate_shared_intensity_max(paths, columns))


def estimate_sensor_height(paths: Sequence[Path], scan_format: ScanFormat) -> float | None:
    """Return the height in meters of the origin of the scans `paths` above the ground, or None if it is not visible."""
    heights = []
    for scan in _iterate_readable_scans(paths, scan_format):
        x, y, z = scan.points[:, :3].T
        distance = np.hypot(x, y)
        nearby_z = z[(distance > _GROUND_RANGE[0]) & (distance < _GROUND_RANGE[1]) & np.isfinite(z)]
        if len(nearby_z) >= 100:
            low_z, ground_z, high_z, top_z = np.quantile(nearby_z, [0.05, 0.2, 0.35, 0.99])
            if high_z - low_z < _MAX_GROUND_THICKNESS and top_z - ground_z > _MIN_OBJECT_HEIGHT:
                heights.append(-ground_z)
    return float(np.median(heights)) if heights else None
