"""The ROS 2 node without rclpy: serialized clouds and transforms in, result messages out."""

import threading
from collections import deque
from typing import Any, Unpack

import numpy as np

from lidarpan.errors import InputError
from lidarpan.inference.predictor import PredictOptions, Predictor
from lidarpan.inference.stream import Stream
from lidarpan.io.bags import messages as ros
from lidarpan.io.bags.storage import Message, Topic
from lidarpan.io.fields import build_scan_from_fields
from lidarpan.io.poses import TransformBuffer, find_trajectory
from lidarpan.io.ros.messages import build_result_messages
from lidarpan.structures import Scan
from lidarpan.structures.scan import IntensityEstimate
from lidarpan.utils.logging import log_once

TRANSFORM_HISTORY_S = 10.0


class ScanProcessor:
    """Predicts the newest cloud of `topic` with `predictor` and its `options`, and drops older ones.

    `intensity_max` maps to intensity 1; None estimates it from the first cloud. With `is_stationary`, the sensor has a
    constant pose and transforms are ignored. Any thread may call `receive_cloud` and `receive_transforms`, while one
    thread calls `process_latest_cloud`. Memory does not grow with time.
    """

    def __init__(
        self,
        predictor: Predictor,
        topic: str,
        intensity_max: float | None = None,
        is_stationary: bool = False,
        **options: Unpack[PredictOptions],
    ) -> None:
        self.topic = topic
        self.received_count = 0
        self.processed_count = 0
        self._stream = Stream(predictor, **options)
        self._intensity_max: float | IntensityEstimate | None = intensity_max
        self._is_stationary = is_stationary
        self._frame_id: str | None = None
        self._condition = threading.Condition()
        self._transforms = TransformBuffer(TRANSFORM_HISTORY_S)
        # A cloud that is too old to predict can still be a sweep of the newest.
        self._pending_clouds = deque[Message](maxlen=predictor.spec.sensor.sweeps)

    def receive_cloud(self, data: bytes, receive_time_ns: int) -> None:
        """Queue the CDR-encoded PointCloud2 `data`. `receive_time_ns` replaces a stamp of zero."""
        with self._condition:
            self._pending_clouds.append(Message(Topic(self.topic, ros.POINT_CLOUD_TYPE, "cdr"), receive_time_ns, data))
            self.received_count += 1
            self._condition.notify()

    def receive_transforms(self, topic: str, data: bytes, receive_time_ns: int) -> None:
        """Store the CDR-encoded TFMessage `data` of `topic`, /tf or /tf_static. `receive_time_ns` is as for clouds."""
        try:
            with self._condition:
                ros.add_poses(self._transforms, Message(Topic(topic, ros.TF_TYPE, "cdr"), receive_time_ns, data))
        except InputError:
            log_once(f"{topic}: ignoring messages that are not a valid {ros.TF_TYPE}.")

    def _lookup_pose(self, frame_id: str, time: float) -> np.ndarray | None:
        if self._is_stationary:
            return np.eye(4)
        with self._condition:
            tree = self._transforms.build_series()
        trajectory = find_trajectory(frame_id, tree, [])
        pose = None if trajectory is None else trajectory.get_pose(time)
        if pose is None:
            log_once(f"/tf gives no motion of '{frame_id}' at some clouds' stamps, so those are tracked without poses.")
        return pose

    def _decode_cloud(self, message: Message) -> tuple[Scan, int, str]:
        """Return the scan, the stamp in nanoseconds and the frame id of `message`."""
        cloud = ros.decode_message(message, self.topic)
        scan = build_scan_from_fields(
            ros.extract_cloud_fields(cloud, self.topic),
            self.topic,
            self._intensity_max,
            feature_names=self._stream.predictor.spec.sensor.point_features,
        )
        if self._intensity_max is None and (estimate := scan.intensity_estimate) and scan.points[:, 3].any():
            self._intensity_max = IntensityEstimate(estimate.scale, estimate.level)
        return scan, ros.get_timestamp_ns(cloud.header, message), cloud.header.frame_id

    def _process_cloud(self, message: Message, is_latest: bool) -> dict[str, Any]:
        scan, timestamp_ns, frame_id = self._decode_cloud(message)
        if frame_id != self._frame_id:
            self._stream.reset()
            self._frame_id = frame_id
        time = timestamp_ns / 1e9
        pose = self._lookup_pose(frame_id, time)
        if not is_latest:
            self._stream.skip(scan, time, pose)
            return {}
        prediction = self._stream(scan, time, pose)
        self.processed_count += 1
        # The pose is not published: the sensor's frame already has a parent in the robot's transform tree.
        return build_result_messages(scan, prediction, timestamp_ns, frame_id)

    def process_latest_cloud(self, timeout_s: float = 0.0) -> dict[str, Any]:
        """Wait up to `timeout_s` for a cloud, and return the result messages of the newest by topic.

        The result is empty if there is none, or if it is invalid, which is logged.
        """
        with self._condition:
            self._condition.wait_for(lambda: self._pending_clouds, timeout_s)
            clouds = list(self._pending_clouds)
            self._pending_clouds.clear()
        messages: dict[str, Any] = {}
        for cloud in clouds:
            try:
                messages = self._process_cloud(cloud, is_latest=cloud is clouds[-1])
            except InputError as error:
                log_once(f"Skipping a cloud: {error}")
        return messages
