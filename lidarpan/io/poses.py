"""Sensor poses over time, from a recording's transform tree (/tf) or odometry."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lidarpan.geometry.transforms import convert_quaternions_to_matrices

MAX_INTERPOLATION_GAP = 2.0
"""Seconds. A transform is not interpolated between samples further apart than this."""
MAX_EXTRAPOLATION = 0.11
"""Seconds by which motion is extrapolated before the first sample and after the last."""


class TransformSeries:
    """The pose of `child` in `parent` over time, from (N, 8) `samples`: time, x, y, z and quaternion w, x, y, z."""

    def __init__(self, parent: str, child: str, samples: np.ndarray) -> None:
        self.parent = parent
        self.child = child
        self._times, unique_indices = np.unique(samples[:, 0], return_index=True)
        self._values = samples[unique_indices, 1:]
        self.is_dynamic = bool((self._values != self._values[0]).any())

    def __len__(self) -> int:
        return len(self._times)

    def interpolate_pose(self, time: float) -> np.ndarray | None:
        """Return the (4, 4) parent_from_child transform at `time` in seconds, or None if no sample is near enough."""
        value = self._values[0]
        if self.is_dynamic:
            next_index = int(np.searchsorted(self._times, time).clip(1, len(self) - 1))
            (start, end) = self._times[next_index - 1 : next_index + 1]
            (start_value, end_value) = self._values[next_index - 1 : next_index + 1]
            can_interpolate = start <= time <= end <= start + MAX_INTERPOLATION_GAP
            if not can_interpolate and min(abs(time - start), abs(time - end)) > MAX_EXTRAPOLATION:
                return None
            end_value = np.concatenate([end_value[:3], np.copysign(1, start_value[3:] @ end_value[3:]) * end_value[3:]])
            value = start_value + (end_value - start_value) * (time - start) / (end - start)
        pose = np.eye(4)
        pose[:3, :3] = convert_quaternions_to_matrices(value[None, 3:])[0]
        pose[:3, 3] = value[:3]
        return pose


def _select_valid_samples(samples: np.ndarray) -> np.ndarray:
    """Return the (N, 8) `samples` without the zeros and NaN that a starting node may publish."""
    samples = samples[(abs(samples) < 1e12).all(axis=1)]
    return samples[abs(np.linalg.norm(samples[:, 4:], axis=1) - 1) < 0.1]


class TransformBuffer:
    """Accumulates timestamped transforms, in 64 bytes each. With `history_s`, only that many seconds are kept."""

    def __init__(self, history_s: float | None = None) -> None:
        self._history_s = history_s
        self._samples = defaultdict[tuple[str, str], array](lambda: array("d"))
        self._static_series: dict[str, TransformSeries] = {}

    def set_static_transform(self, parent: str, child: str, position: Sequence[float], wxyz: Sequence[float]) -> None:
        """Set the pose of `child` in `parent` for all times. As in tf2, it replaces any earlier one of `child`."""
        if len(samples := _select_valid_samples(np.array([[0, *position, *wxyz]], np.float64))):
            self._static_series[child.lstrip("/")] = TransformSeries(parent.lstrip("/"), child.lstrip("/"), samples)

    def add_transform(
        self, parent: str, child: str, time: float, position: Sequence[float], wxyz: Sequence[float]
    ) -> None:
        """Append the pose of `child` in `parent` at `time` in seconds: `position` in meters and quaternion `wxyz`."""
        samples = self._samples[parent.lstrip("/"), child.lstrip("/")]
        if self._history_s is not None:
            if samples and time < samples[-8] - MAX_INTERPOLATION_GAP:  # the clock was reset
                del samples[:]
            # The first sample stays, so that a vehicle that has stopped still counts as moving.
            while len(samples) > 16 and samples[8] < time - self._history_s:
                del samples[8:16]
        samples.extend((time, *position, *wxyz))

    def build_series(self) -> list[TransformSeries]:
        """Return one series per frame pair, longest first."""
        series = [*self._static_series.values()]
        for (parent, child), values in self._samples.items():
            if len(samples := _select_valid_samples(np.reshape(values, (-1, 8)))):
                series.append(TransformSeries(parent, child, samples))
        return sorted(series, key=len, reverse=True)


@dataclass(frozen=True)
class Trajectory:
    get_pose: Callable[[float], np.ndarray | None]
    """Returns the (4, 4) world_from_sensor transform at a time in seconds, or None where it is unknown."""
    source: str
    """A description of where the poses come from, for messages."""
    mount_assumed: bool = False
    """Whether the sensor frame is assumed to equal the odometry's child frame, because no transform connects them."""


def _find_chain_to_root(tree: Sequence[TransformSeries], frame: str) -> tuple[list[TransformSeries], str]:
    """Return the links of `tree` from `frame` to its root, and the root's name.

    The search stops at `odom`, because poses above it jump with map corrections.
    """
    link_by_child = {link.child: link for link in reversed(tree)}
    chain = list[TransformSeries]()
    while frame in link_by_child and not (
        frame.split("/")[-1].startswith("odom") and any(link.is_dynamic for link in chain)
    ):
        chain.append(link_by_child.pop(frame))
        frame = chain[-1].parent
    return chain, frame


def _compose_chains(
    ascending: Sequence[TransformSeries],
    descending: Sequence[TransformSeries] = (),
    trailing: Sequence[TransformSeries] = (),
) -> Callable:
    """Return a function of time that composes the `ascending`, the inverted `descending` and the `trailing` links."""

    def compute_pose(time: float) -> np.ndarray | None:
        pose = np.eye(4)
        for links, inverse in ((ascending, False), (descending[::-1], True), (trailing, False)):
            for link in links:
                if (transform := link.interpolate_pose(time)) is None:
                    return None
                pose = np.linalg.solve(transform, pose) if inverse else transform @ pose
        return pose

    return compute_pose


def find_relative_pose(tree: Sequence[TransformSeries], target: str, source: str, time: float) -> np.ndarray | None:
    """Return the (4, 4) transform from the frame `source` to `target` at `time`, or None if `tree` does not have it."""
    source_chain, source_root = _find_chain_to_root(tree, source.lstrip("/"))
    target_chain, target_root = _find_chain_to_root(tree, target.lstrip("/"))
    if source_root != target_root:
        return None
    # The links above the common ancestor cancel, so a gap in them does not matter.
    ascending = [link for link in source_chain if link not in target_chain]
    descending = [link for link in target_chain if link not in source_chain]
    return _compose_chains(ascending, descending)(time)


def find_trajectory(
    frame: str, tree: Sequence[TransformSeries], odometry: Sequence[TransformSeries]
) -> Trajectory | None:
    """Return the trajectory of `frame` from the transform `tree` if it has motion, else from `odometry`, else None."""
    frame = frame.lstrip("/")
    chain, root = _find_chain_to_root(tree, frame)
    # A tree rooted at the vehicle's base frame has no ego motion, only that of a movable mount.
    if any(link.is_dynamic for link in chain) and not root.split("/")[-1].startswith("base"):
        return Trajectory(_compose_chains(chain), f"/tf, {frame} in {root}")
    for link in odometry:
        body_chain, body_root = _find_chain_to_root(tree, link.child)
        if root == link.parent and body_root != root:
            return Trajectory(_compose_chains(chain), f"odometry, in which {frame} is fixed")
        if body_root == root:
            return Trajectory(_compose_chains(chain, body_chain, [link]), f"odometry, {link.child} in {link.parent}")
    if odometry:
        link = odometry[0]
        return Trajectory(_compose_chains([link]), f"odometry, {link.child} in {link.parent}", mount_assumed=True)
    return None
