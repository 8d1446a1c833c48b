"""Whole models as a user calls them: points on the host to results on the host, with another scan at each call."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import numpy as np

import lidarpan
from benchmarks.timing import Row, is_device_available, measure_median_ms
from lidarpan.datasets.simulated import SimulatedStreets
from lidarpan.inference.predictor import Predictor
from lidarpan.io.scans import read_scan
from lidarpan.training.api import build_model

SCAN_COUNT = 7


def _build_predictor(config: str | None, device: str) -> Predictor:
    if config is None:
        return lidarpan.load(device=device)
    return Predictor(build_model(config), device)


def _measure_predictor_ms(predictor: Predictor, scans: list[np.ndarray]) -> float:
    inputs = cycle(scans)
    for scan in scans * (0 if predictor.replays is None else 3):  # every size grows its buffers and records first
        predictor(scan)
    return measure_median_ms(lambda: predictor(next(inputs)), repeats=SCAN_COUNT)[0]


def run(data: Path | None) -> Iterator[Row]:
    if data:
        scans = [read_scan(path).points for path in sorted(data.glob("semantickitti/**/*.bin"))[::5][:SCAN_COUNT]]
    else:
        scans = [SimulatedStreets("val")[frame].points for frame in range(SCAN_COUNT)]
    # Ten times the points and about as many more voxels, from rotated copies.
    rotations = np.exp(1j * np.linspace(0, 6, 10))[:, None]
    rotated_xy = [(rotations * (scan[:, 0] + 1j * scan[:, 1])).ravel() for scan in scans]
    large = [
        np.column_stack([xy.real, xy.imag, np.tile(s[:, 2:], (10, 1))]) for xy, s in zip(rotated_xy, scans, strict=True)
    ]
    cases = [(None, [scan[::6] for scan in scans]), (None, scans), (None, large), ("lidarmultinet", scans)]
    for device in ("cpu", "cuda"):
        for config, inputs in cases:
            case = (
                f"{f'{config}, untrained' if config else 'starter'}, {np.mean([*map(len, inputs)]) / 1e3:,.0f}k points"
            )
            ours_ms = (
                _measure_predictor_ms(_build_predictor(config, device), inputs) if is_device_available(device) else None
            )
            yield Row(case=case, device=device, ours_ms=ours_ms, peer=None, peer_ms=None)
