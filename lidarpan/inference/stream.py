"""Online inference on one sensor's scans, with sweep accumulation and tracking."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from lidarpan.errors import InputError
from lidarpan.geometry.points import transform_points
from lidarpan.geometry.sweeps import Sweep, accumulate_sweeps
from lidarpan.geometry.transforms import build_translation, build_z_rotation
from lidarpan.inference.device_scan import ScanLike, to_scan
from lidarpan.inference.ego import compute_ego_half_size
from lidarpan.inference.predictor import PredictOptions, Predictor, format_single_scan_warning
from lidarpan.inference.stream_frame import SequenceFrame
from lidarpan.inference.tracking import Tracker, validate_pose
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import CameraImage, Prediction, Scan
from lidarpan.structures.scan import compute_valid_point_mask

MAX_SWEEP_GAP_S = 0.55
"""The maximum time between two scans for the earlier one to be used as a sweep of the later."""


@dataclass(frozen=True)
class _StampedScan:
    scan: Scan
    time: float
    pose: np.ndarray | None

    @classmethod
    def from_input(cls, points: ScanLike, time: float, pose: ArrayLike | None, spec: ModelSpec) -> "_StampedScan":
        if not isinstance(time, Real) or not math.isfinite(time):
            raise InputError(f"a scan's time must be a finite number of seconds, not {time!r}.")
        return cls(to_scan(points, spec), float(time), None if pose is None else validate_pose(pose))

    @property
    def world_from_points(self) -> np.ndarray:
        assert self.pose is not None
        return self.pose @ build_translation(self.scan.origin or (0, 0, 0))

    def to_sweep(self, current_from_world: np.ndarray, current_time: float) -> Sweep:
        """Return this scan as a sweep, with the sensor's heading removed, because ego points are masked in that
        frame.
        """
        sensor_from_points = build_z_rotation(-self.scan.heading)
        points = transform_points(self.scan.points, sensor_from_points) if self.scan.heading else self.scan.points
        return Sweep(
            points, current_from_world @ self.world_from_points @ sensor_from_points.T, current_time - self.time
        )


def truncate_point_labels(prediction: Prediction, point_count: int) -> Prediction:
    """Return `prediction` with the labels of only its first `point_count` points, which drops those of past sweeps."""
    return replace(
        prediction,
        semantic=None if prediction.semantic is None else prediction.semantic[:point_count].copy(),
        instance=None if prediction.instance is None else prediction.instance[:point_count].copy(),
        probabilities=None if prediction.probabilities is None else prediction.probabilities[:point_count].copy(),
        confidence=None if prediction.confidence is None else prediction.confidence[:point_count].copy(),
        point_values={name: values[:point_count].copy() for name, values in prediction.point_values.items()},
    )


class Stream:
    """Accumulates the past sweeps that the model of `predictor` expects, and tracks objects in one leveled frame.

    `options` are passed to `predictor` for every scan. Memory does not grow with the number of scans.
    """

    def __init__(self, predictor: Predictor, **options: Unpack[PredictOptions]) -> None:
        self.predictor = predictor
        self.options = options
        self.tracker = Tracker()
        self._frame = SequenceFrame()
        self._history = deque[_StampedScan](
            maxlen=0 if predictor.spec.is_camera_only else predictor.spec.sensor.sweeps - 1
        )

    def __call__(
        self,
        points: ScanLike,
        time: float,
        pose: ArrayLike | None = None,
        *,
        cameras: Sequence[CameraImage] | None = None,
    ) -> Prediction:
        """Predict the next scan `points`, captured at `time` in seconds. `pose` is the (4, 4) world-from-scan
        transform. `cameras` are the scan's images, as for a predictor.

        The returned prediction labels only this scan's points, in its frame. A call that raises leaves the state
        unchanged.
        """
        current = _StampedScan.from_input(points, time, pose, self.predictor.spec)
        scan = current.scan if cameras is None else current.scan.attach_cameras(cameras)
        sweeps = self._collect_sweeps(current)
        if sweeps:
            sensor = scan.sensor or self.predictor.spec.sensor
            half_size = sensor.ego_half_size
            if (ego_size := self.options.get("ego_size")) is not None:
                half_size = compute_ego_half_size(ego_size)
            compute_valid_mask = partial(compute_valid_point_mask, ego_half_size=half_size)
            with np.errstate(over="ignore"):
                scan = replace(scan, points=accumulate_sweeps(scan.points, sweeps, compute_valid_mask))
        prediction = self.predictor.predict(scan, **self.options)
        prediction = truncate_point_labels(prediction, len(current.scan.points))
        if self._history.maxlen and not scan.points[:, 4].any():
            prediction = prediction.add_notices(*self._explain_single_scan(current))
            if (boxes := prediction.boxes) is not None and boxes.velocity is not None:  # unobservable in a single scan
                prediction = replace(prediction, boxes=replace(boxes, velocity=np.full_like(boxes.velocity, np.nan)))
        self._update_history(current)
        prediction = self._frame.align_prediction(prediction, scan.origin)
        return self.tracker(prediction, current.scan, current.time, current.pose)

    def skip(self, points: ScanLike, time: float, pose: ArrayLike | None = None) -> None:
        """Store `points`, with `time` and `pose` as in `__call__`, as a sweep for later scans without predicting it."""
        self._update_history(_StampedScan.from_input(points, time, pose, self.predictor.spec))

    def reset(self) -> None:
        """Start a new sequence. Track ids are not reused."""
        self.tracker.reset()
        self._frame = SequenceFrame()
        self._history.clear()

    def _is_history_usable(self, current: _StampedScan) -> bool:
        """Return whether the stored scans can be sweeps of `current`. A scan with time lags already contains its
        sweeps.
        """
        if not self._history or current.pose is None or current.scan.points[:, 4].any():
            return False
        return 0 <= current.time - self._history[0].time <= MAX_SWEEP_GAP_S

    def _collect_sweeps(self, current: _StampedScan) -> list[Sweep]:
        if not self._is_history_usable(current):
            return []
        current_from_world = np.linalg.inv(current.world_from_points)
        return [
            past_scan.to_sweep(current_from_world, current.time)
            for past_scan in self._history
            if past_scan.time < current.time
        ]

    def _update_history(self, current: _StampedScan) -> None:
        if not self._is_history_usable(current):
            self._history.clear()
        elif self._history[0].time == current.time:
            self._history.popleft()
        if self._history.maxlen and current.pose is not None and not current.scan.points[:, 4].any():
            # Copy the points, because a sensor driver may reuse its buffer.
            self._history.appendleft(
                replace(current, scan=replace(current.scan, points=current.scan.points.copy(), cameras=()))
            )

    def _explain_single_scan(self, current: _StampedScan) -> list[str]:
        """Return the notice for a scan without sweeps. The first scan of a sequence needs none."""
        warning = format_single_scan_warning(self.predictor.spec.sensor)
        if current.pose is None:
            return [f"{warning} Sweeps need poses; for a sensor that stands still, give the same pose every time."]
        if self._history:
            return [f"{warning} Sweeps need times that rise by at most {MAX_SWEEP_GAP_S:g} s a scan."]
        return []
