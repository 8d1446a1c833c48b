"""The scans on which the networks are timed."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lidarpan.io.scans import read_scan

SWEEP_POINTS = 26_400
"""Of the first hundred nuScenes scans, the one whose point count without the ego vehicle is closest to this is used."""


def _remove_ego_points(points: np.ndarray) -> np.ndarray:
    return points[np.abs(points[:, :2]).max(1) > 1]


def transform_scan(points: np.ndarray, angle: float, translation: float = 0.0) -> np.ndarray:
    """Rotate (N, C) `points` about z by `angle` radians, then move them `translation` meters along -y."""
    xy = (points[:, 0] + 1j * points[:, 1]) * np.exp(1j * angle) - 1j * translation
    return np.column_stack([xy.real, xy.imag, points[:, 2:]]).astype(np.float32)


def load_scans(data: Path | None) -> dict[str, np.ndarray]:
    """Return, by name, one 64-beam scan and one 32-beam scan repeated along a curve as ten sweeps.

    They come from the `kitti` and `nuscenes` datasets in the directory `data`, or from the simulator if it is None.
    """
    if data:
        names = "KITTI scan", "nuScenes x10"
        dense = read_scan(data / "kitti/training/velodyne/000001.bin").points
        scans = (read_scan(path).points for path in sorted((data / "nuscenes/samples/LIDAR_TOP").iterdir())[:100])
        sparse = min(scans, key=lambda points: abs(len(_remove_ego_points(points)) - SWEEP_POINTS))
    else:
        from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings

        names = "simulated scan", "simulated x10"
        dense, sparse = (SimulatedStreets("val", SimulatorSettings(beams=beams))[0].points for beams in (64, 16))
    sparse = _remove_ego_points(sparse)
    sweeps = [transform_scan(sparse, 0.003 * index, 0.2 * index) for index in range(10)]
    return {names[0]: dense, names[1]: np.concatenate(sweeps)}


def build_batch(scan: np.ndarray, batch_size: int, device: str) -> tuple[Tensor, Tensor]:
    """Return the points of `batch_size` rotated copies of (N, C) `scan` on `device`, and each point's batch index."""
    points = np.concatenate([transform_scan(scan, 0.7 * index) for index in range(batch_size)])
    batch_index = torch.arange(batch_size, device=device, dtype=torch.int32).repeat_interleave(len(scan))
    return torch.from_numpy(points).to(device), batch_index
