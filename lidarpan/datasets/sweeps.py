"""Accumulates past sweeps in the coordinate frame of the keyframe."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lidarpan.datasets.source import Source
from lidarpan.geometry.sweeps import Sweep, accumulate_sweeps
from lidarpan.structures import IGNORE, Sample, Sensor
from lidarpan.utils.logging import log_once


def append_sweeps(sample: Sample, sweeps: Iterable[Sweep], sensor: Sensor) -> Sample:
    """Return `sample` with the points of `sweeps` that are valid for `sensor` appended as unlabeled points."""
    points = accumulate_sweeps(sample.points, sweeps, sensor.compute_valid_mask)
    if len(points) == len(sample.points):
        return sample

    def pad_labels(labels: np.ndarray | None, fill_value: int) -> np.ndarray | None:
        return None if labels is None else np.pad(labels, (0, len(points) - len(labels)), constant_values=fill_value)

    return replace(
        sample,
        points=points,
        semantic=pad_labels(sample.semantic, IGNORE),
        instance=pad_labels(sample.instance, 0),
        segment=pad_labels(sample.segment, 0),
    )


def update_sensor_sweeps(
    sensor: Sensor, available_counts: np.ndarray, recorded_counts: np.ndarray, source: Source
) -> Sensor:
    """Return `sensor` with the sweep count that is available on disk.

    `available_counts` and `recorded_counts` hold each frame's number of past scans on disk and in the recording. If
    some are missing, a warning names `source`.
    """
    sweep_count = int(available_counts.max()) + 1
    if (available_counts < recorded_counts).any():
        consequence = "Every frame is a single scan" if sweep_count == 1 else "Frames use the available sweeps"
        log_once(f"{source}: some past sweeps are not on disk. {consequence}; download the rest, or set data.sweeps=1.")
    return sensor.model_copy(update={"sweeps": sweep_count})


def count_consecutive_predecessors(frame_numbers: np.ndarray) -> np.ndarray:
    """Return, for each of the ascending `frame_numbers`, how many frames precede it without a gap."""
    indices = np.arange(len(frame_numbers))
    return indices - np.maximum.accumulate(np.where(np.diff(frame_numbers, prepend=frame_numbers[0]) == 1, 0, indices))
