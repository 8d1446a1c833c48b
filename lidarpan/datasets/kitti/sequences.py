"""Indexes directories of numbered Velodyne scans, as in KITTI's tracking and odometry recordings."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from lidarpan.datasets.caching import compute_digest
from lidarpan.datasets.kitti.sensor_setup import SensorSetup
from lidarpan.datasets.scan_format import select_probe_paths
from lidarpan.datasets.source import Source
from lidarpan.datasets.sweeps import append_sweeps, count_consecutive_predecessors, update_sensor_sweeps
from lidarpan.errors import FileError, InputError
from lidarpan.geometry.sweeps import Sweep
from lidarpan.structures import Sample

FRAME_PERIOD = 0.1

Trajectory = tuple[Path, np.ndarray, np.ndarray | None]
"""A sequence's pose file, its (frames, 4, 4) world-from-LiDAR poses, and its times in seconds if it has any."""


def list_probe_scans(directories: Sequence[Path]) -> list[Path]:
    """Return scans from which to detect the sensor setup: a few from each of a few of the sequence `directories`."""
    return [
        path
        for directory in select_probe_paths(directories)
        for path in select_probe_paths(sorted(directory.glob("[!.]*.bin")))
    ]


def _list_frame_numbers(directory: Path) -> np.ndarray:
    stems = [scan_path.stem for scan_path in directory.glob("[!.]*.bin")]
    for stem in stems:
        if not (len(stem) == 6 and stem.isdecimal()):
            raise InputError(
                f"{directory / stem}.bin: a scan's name is its frame, as in 000042.bin. Rename or move it."
            )
    return np.sort(np.array(list(map(int, stems)), np.int64))


class SequenceIndex:
    """The frames of the sequences in `directories`, in order, read with `setup`.

    `read_trajectory` is called only if `source` merges sweeps.
    """

    def __init__(
        self,
        directories: Mapping[str, Path],
        source: Source,
        setup: SensorSetup,
        read_trajectory: Callable[[str], Trajectory],
    ) -> None:
        self._setup = setup
        self._names = list(directories)
        self._directories = list(directories.values())
        frame_numbers = [_list_frame_numbers(directory) for directory in self._directories]
        self._sequence_indices = np.repeat(np.arange(len(frame_numbers)), list(map(len, frame_numbers)))
        self._frame_numbers = np.concatenate(frame_numbers)
        max_past_sweeps = (source.sweeps or 1) - 1
        self._past_sweep_counts = np.minimum(
            np.concatenate(list(map(count_consecutive_predecessors, frame_numbers))), max_past_sweeps
        )
        self.sensor = update_sensor_sweeps(
            setup.sensor, self._past_sweep_counts, np.minimum(self._frame_numbers, max_past_sweeps), source
        )
        self._poses = np.zeros((len(self), 4, 4))
        self._times = self._frame_numbers * FRAME_PERIOD
        for sequence_index in np.unique(self._sequence_indices[self._past_sweep_counts > 0]):
            path, poses, times = read_trajectory(self._names[sequence_index])
            frames = frame_numbers[sequence_index]
            sequence_mask = self._sequence_indices == sequence_index
            if frames[-1] >= min(len(poses), len(poses if times is None else times)):
                raise FileError(f"no pose or time for frame {frames[-1]}. Restore it, or set data.sweeps=1.", path=path)
            self._poses[sequence_mask] = poses[frames]
            if times is not None:
                self._times[sequence_mask] = times[frames]

    @property
    def cache_key(self) -> str:
        """A hash of the poses and times with which sweeps are accumulated, and of the scan format."""
        return compute_digest(self._poses.tobytes(), self._times.tobytes(), self._setup.scan_format)

    def __len__(self) -> int:
        return len(self._frame_numbers)

    def locate_frame(self, index: int) -> tuple[str, int]:
        """Return the sequence name and frame number of frame `index`."""
        return self._names[self._sequence_indices[index]], int(self._frame_numbers[index])

    def get_sample_name(self, index: int) -> str:
        """Return the sample name of frame `index`, such as "08_000001"."""
        return "{}_{:06}".format(*self.locate_frame(index))

    def get_scan_path(self, index: int) -> Path:
        """Return the scan file of frame `index`."""
        return self._directories[self._sequence_indices[index]] / f"{self._frame_numbers[index]:06}.bin"

    def read_sample(self, index: int) -> Sample:
        """Read frame `index` without labels or past sweeps."""
        return Sample(self.get_sample_name(index), self._setup.read_points(self.get_scan_path(index)))

    def append_past_sweeps(self, index: int, sample: Sample) -> Sample:
        """Return `sample`, which is frame `index`, with its past sweeps appended."""
        sweeps = (
            Sweep(
                self._setup.read_points(self.get_scan_path(past_index)),
                np.linalg.solve(self._poses[index], self._poses[past_index]),
                self._times[index] - self._times[past_index],
            )
            for past_index in range(index - 1, index - 1 - self._past_sweep_counts[index], -1)
        )
        return append_sweeps(sample, sweeps, self.sensor)
