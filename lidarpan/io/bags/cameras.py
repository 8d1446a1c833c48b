"""Pairs a recording's camera images with its point clouds, and calibrates them against each cloud."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from lidarpan.errors import FileError, InputError
from lidarpan.io.bags.camera_topics import CameraTopics
from lidarpan.io.bags.image_messages import IMAGE_TYPE, CameraInfo, convert_image_to_rgb
from lidarpan.io.bags.messages import decode_message, get_timestamp_ns
from lidarpan.io.bags.reader import Bag, PointCloudMessage
from lidarpan.io.bags.storage import Message, Topic
from lidarpan.io.images import CameraCalibration, build_camera, read_camera
from lidarpan.io.poses import find_relative_pose
from lidarpan.structures import CameraImage
from lidarpan.utils.logging import log_once

MAX_IMAGE_OFFSET_NS = 100_000_000
"""The largest difference between the stamps of a cloud and of an image that is paired with it."""
_MAX_STAMP_LEAD_NS = 2_000_000_000
"""An image that was received before a cloud, but is stamped this much later, has an invalid stamp."""


class _StampedMessage(NamedTuple):
    timestamp_ns: int
    receive_time_ns: int
    topic: Topic
    content: Any


def _iterate_stamped_messages(bag: Bag, topics: set[Topic]) -> Iterator[_StampedMessage]:
    """Yield the decoded messages of `topics` in `bag`. An invalid one is skipped with a warning."""
    for message in bag.iterate_messages(topics):
        if isinstance(message, Message):  # `Bag.clouds` reports corrupt chunks
            try:
                content = decode_message(message, f"{bag.path}, {message.topic.name}")
            except InputError as error:
                log_once(str(error))
                continue
            timestamp_ns = get_timestamp_ns(content.header, message)
            yield _StampedMessage(timestamp_ns, message.receive_time_ns, message.topic, content)


class _ImageCursor:
    """Advances through the `messages` of one topic, and holds only the two that surround the current cloud."""

    def __init__(self, messages: Iterator[_StampedMessage]) -> None:
        self._messages = messages
        self._earlier: _StampedMessage | None = None
        self._later = next(messages, None)

    def find_nearest_image(self, cloud: PointCloudMessage) -> _StampedMessage | None:
        """Return the message whose stamp is nearest to that of `cloud`, or None beyond `MAX_IMAGE_OFFSET_NS`."""
        while (later := self._later) is not None:
            lead_ns = later.timestamp_ns - cloud.timestamp_ns
            if lead_ns <= 0:
                self._earlier = later
            elif lead_ns < _MAX_STAMP_LEAD_NS or later.receive_time_ns >= cloud.receive_time_ns:
                break
            self._later = next(self._messages, None)
        message_by_offset = {
            abs(message.timestamp_ns - cloud.timestamp_ns): message
            for message in (self._later, self._earlier)
            if message
        }
        offset_ns = min(message_by_offset, default=MAX_IMAGE_OFFSET_NS + 1)
        return message_by_offset[offset_ns] if offset_ns <= MAX_IMAGE_OFFSET_NS else None


def _read_info_changes(bag: Bag, topics: set[Topic]) -> dict[Topic, list[tuple[int, CameraInfo]]]:
    """Return the stamp and content of each CameraInfo on `topics` of `bag` that differs from its predecessor."""
    changes = defaultdict[Topic, list[tuple[int, CameraInfo]]](list)
    for message in _iterate_stamped_messages(bag, topics) if topics else ():
        info = CameraInfo.from_message(message.content)
        if not changes[message.topic] or changes[message.topic][-1][1] != info:
            changes[message.topic].append((message.timestamp_ns, info))
    return {topic: sorted(infos, key=itemgetter(0)) for topic, infos in changes.items()}


class BagCameras:
    """Reads the images of `cameras` in `bag`, for its clouds in order. Memory does not grow with their number.

    `calibrations`, by camera name, replace CameraInfo and /tf. `min_width` is as in `read_camera`. With
    `compensate_motion`, the sensor's motion between the stamps of a cloud and an image is taken from /tf or odometry.
    """

    def __init__(
        self,
        bag: Bag,
        cameras: Sequence[CameraTopics],
        calibrations: Mapping[str, CameraCalibration],
        min_width: int | None = None,
        compensate_motion: bool = True,
    ) -> None:
        self._bag = bag
        self._calibrations = calibrations
        self._min_width = min_width
        self._compensate_motion = compensate_motion
        self._get_trajectory = lru_cache(maxsize=4)(bag.read_trajectory)
        uncalibrated_cameras = [camera for camera in cameras if camera.name not in calibrations]
        self._infos = _read_info_changes(bag, {camera.info for camera in uncalibrated_cameras if camera.info})
        for camera in uncalibrated_cameras:
            if camera.info not in self._infos:
                raise FileError(
                    f"{camera.images.name} has no calibration. Record the camera_info topic of its namespace, give a "
                    f"`calibration` file with the camera '{camera.name}', or select topics with `camera_sources`.",
                    path=bag.path,
                )
        self._cursors = {camera: _ImageCursor(_iterate_stamped_messages(bag, {camera.images})) for camera in cameras}

    def read_cameras(self, cloud: PointCloudMessage) -> tuple[CameraImage, ...]:
        """Return each camera's image that is nearest in time to `cloud`, calibrated against the cloud's frame."""
        images = []
        for camera, cursor in self._cursors.items():
            if (message := cursor.find_nearest_image(cloud)) is None:
                log_once(
                    f"{self._bag.path}: {camera.images.name} has no image within {MAX_IMAGE_OFFSET_NS / 1e9:g} s of "
                    "some clouds, which are predicted without that camera. Check the clocks."
                )
            else:
                images.append(self._decode_image(camera, message, cloud))
        return tuple(images)

    def _decode_image(self, camera: CameraTopics, message: _StampedMessage, cloud: PointCloudMessage) -> CameraImage:
        calibration = self._calibrations.get(camera.name) or self._look_up_calibration(camera, message, cloud.frame)
        motion = self._compute_ego_motion(cloud, message.timestamp_ns / 1e9)
        calibration = replace(calibration, name=camera.name, camera_from_lidar=calibration.camera_from_lidar @ motion)
        source = f"{self._bag.path}, {camera.images.name}"
        if camera.images.type == IMAGE_TYPE:
            return build_camera(convert_image_to_rgb(message.content, source), calibration, source=source)
        return read_camera(message.content.data.tobytes(), calibration, self._min_width, source=source)

    def _look_up_calibration(
        self, camera: CameraTopics, message: _StampedMessage, lidar_frame: str
    ) -> CameraCalibration:
        """Calibrate `camera` against `lidar_frame`, from CameraInfo and /tf at the stamp of `message`."""
        assert camera.info is not None
        path = self._bag.path
        changes = self._infos[camera.info]
        _, info = changes[max(bisect_right(changes, message.timestamp_ns, key=itemgetter(0)) - 1, 0)]
        calibration = info.to_calibration(camera.name, camera.is_rectified, f"{path}, {camera.info.name}")
        frame = info.frame or message.content.header.frame_id
        frame_from_lidar = find_relative_pose(self._bag.transform_tree, frame, lidar_frame, message.timestamp_ns / 1e9)
        if frame_from_lidar is None:
            raise FileError(
                f"no transform joins '{frame}', the frame of {camera.images.name}, to '{lidar_frame}' at the image's "
                "stamp. Record /tf_static and /tf, or give a `calibration` file.",
                path=path,
            )
        if abs(frame_from_lidar[2, 2]) > 0.99:
            log_once(
                f"{path}: {camera.images.name} looks along the LiDAR's z axis. Unless it does, '{frame}' is not an "
                "optical frame (z forward); correct it with a `calibration` file."
            )
        return replace(calibration, camera_from_lidar=calibration.camera_from_lidar @ frame_from_lidar)

    def _compute_ego_motion(self, cloud: PointCloudMessage, time: float) -> np.ndarray:
        """Return the (4, 4) transform from the frame of `cloud` to the LiDAR's frame at `time`; without poses, none."""
        trajectory = self._get_trajectory(cloud.frame) if self._compensate_motion else None
        if trajectory is None or trajectory.mount_assumed:
            return np.eye(4)
        world_from_lidar = trajectory.get_pose(time)
        world_from_cloud = trajectory.get_pose(cloud.time)
        if world_from_lidar is None or world_from_cloud is None:
            return np.eye(4)
        return np.linalg.solve(world_from_lidar, world_from_cloud)
