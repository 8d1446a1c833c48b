"""The point clouds and poses in ROS 1 and 2 bags and MCAP files, read without ROS."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Self

import numpy as np
import yaml

from lidarpan.errors import FileError, InputError
from lidarpan.io.bags import messages as ros
from lidarpan.io.bags.parts import list_earlier_parts
from lidarpan.io.bags.paths import list_bag_files
from lidarpan.io.bags.storage import Message, Ros1Storage, Storage, Topic, open_storage
from lidarpan.io.columns import estimate_intensity
from lidarpan.io.fields import build_scan_from_fields, match_field_roles
from lidarpan.io.poses import Trajectory, TransformBuffer, TransformSeries, find_trajectory
from lidarpan.structures import Scan
from lidarpan.structures.scan import IntensityEstimate

_CONVERSION_HINTS = {
    "velodyne_msgs/Velodyne": "Play it through velodyne_pointcloud's transform node, and record /velodyne_points",
    "ouster.*/PacketMsg": "Play it with ouster_ros's replay launch file and the sensor's metadata, and record points",
    "livox.*/CustomMsg": "Convert it with Livox's ROS driver, which publishes PointCloud2 with xfer_format 0",
    "sensor_msgs/PointCloud$": "Convert it with the point_cloud_converter node, and record that node's output",
    "(?i).*(packet|pandarscan|rslidarscan|udpframe)": "Play it through the sensor's ROS driver, and record its points",
}
"""Instructions for converting to PointCloud2, by a regular expression of the message type."""
_MAX_PROBED_CLOUDS = 100
"""The number of clouds that are searched for a positive intensity, from which the scale is estimated."""


@dataclass(frozen=True)
class PointCloudMessage:
    scan: Scan
    message_index: int
    """The zero-based index among the topic's messages."""
    timestamp_ns: int
    frame: str
    source: str
    """Identifies the recording and the message in errors."""
    path: Path
    """The `path` or the one of `later_parts` of the `Bag` that holds the message."""
    receive_time_ns: int = 0

    @property
    def time(self) -> float:
        return self.timestamp_ns / 1e9


def _select_topic(path: Path, message_counts: Counter[Topic], name: str | None) -> Topic:
    cloud_topics = sorted(topic.name for topic in message_counts if topic.type == ros.POINT_CLOUD_TYPE)
    topic_list = ", ".join(cloud_topics)
    if not cloud_topics:
        for pattern, hint in _CONVERSION_HINTS.items():
            if raw_topics := [
                topic for topic in message_counts if re.match(pattern, topic.type) and "imu" not in topic.name
            ]:
                raise FileError(
                    f"no PointCloud2, only the sensor's raw packets or points on {raw_topics[0].name} "
                    f"({raw_topics[0].type}). {hint}.",
                    path=path,
                )
        available_topics = (
            ", ".join(sorted(f"{topic.name} ({topic.type})" for topic in message_counts)[:12]) or "no messages"
        )
        raise FileError(
            f"no topic has PointCloud2 messages; it holds {available_topics}. Record the sensor's points.", path=path
        )
    if name is None and len(set(cloud_topics)) > 1:
        raise FileError(f"several topics have point clouds. Choose one with `topic`: {topic_list}.", path=path)
    selected_name = cloud_topics[0] if name is None else "/" + name.lstrip("/")
    if selected_name not in cloud_topics:
        raise FileError(f"{selected_name} has no point clouds. Give `topic` one of: {topic_list}.", path=path)
    topic = next(topic for topic in message_counts if (topic.name, topic.type) == (selected_name, ros.POINT_CLOUD_TYPE))
    if topic.encoding not in ros.ENCODINGS:
        raise FileError(
            f"{selected_name} is encoded as '{topic.encoding}'. Export it as ROS 1 or ROS 2 messages.", path=path
        )
    return topic


def _has_poses(topic: Topic) -> bool:
    return topic.type in (ros.TF_TYPE, ros.LEGACY_TF_TYPE, ros.ODOMETRY_TYPE) and topic.encoding in ros.ENCODINGS


def _find_missing_files(directory: Path) -> list[str]:
    try:
        metadata = yaml.safe_load((directory / "metadata.yaml").read_text(encoding="utf-8-sig"))
        names = [Path(name).name for name in metadata["rosbag2_bagfile_information"]["relative_file_paths"]]
    except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        return []  # the metadata is optional: everything else is read from the files
    return [
        name
        for name in names
        if not any((directory / candidate).exists() for candidate in (name, name.removesuffix(".zstd")))
    ]


class Bag:
    """A reader for one PointCloud2 topic of the recording at `path`. Close it after use.

    `topic` is required only if there are several. `intensity_max` maps to intensity 1; None estimates it from the
    first cloud. `later_parts` are the files that continue a split ROS 1 bag, as `parts.group_parts` finds them.
    """

    def __init__(
        self,
        path: str | Path,
        topic: str | None = None,
        intensity_max: float | None = None,
        later_parts: Sequence[Path] = (),
        feature_names: Sequence[str] = (),
    ) -> None:
        self._feature_names = feature_names
        self.path = Path(path)
        self._later_parts = later_parts
        self._intensity_max = intensity_max
        self._storages: list[Storage] = []
        self._errors: list[InputError] = []
        self._message_counts = Counter[Topic]()
        with ExitStack() as stack:
            try:
                self._open_storages(stack)
            except OSError as error:
                raise FileError(
                    f"cannot be read ({error.strerror}). Check the path, and the free space.", path=path
                ) from error
            if self._errors and not self._message_counts:
                raise self._errors[0]
            self.topic = _select_topic(self.path, self._message_counts, topic)
            self.close = stack.pop_all().close

    def _open_storages(self, stack: ExitStack) -> None:
        if self.path.is_dir():
            missing = _find_missing_files(self.path)
            self._errors += [FileError("this part is missing. Copy it.", path=self.path / name) for name in missing]
        for file in [*list_bag_files(self.path), *self._later_parts]:
            try:
                storage = open_storage(file, stack)
                self._message_counts += storage.count_messages()
                self._storages.append(storage)
            except InputError as error:
                self._errors.append(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._message_counts[self.topic]

    @property
    def topics(self) -> list[Topic]:
        return list(self._message_counts)

    def iterate_messages(self, topics: set[Topic]) -> Iterator[Message | InputError]:
        """Yield the serialized messages of `topics` in file order, and an `InputError` for each unreadable section."""
        for storage in self._storages:
            yield from storage.iterate_messages(topics)

    def clouds(
        self, index_filter: Callable[[int], bool] = lambda number: True
    ) -> Iterator[PointCloudMessage | InputError]:
        """Yield the clouds whose index passes `index_filter`, in order, and an `InputError` for unreadable data."""
        yield from self._errors
        message_index = -1
        for storage in self._storages:
            path = storage.source if storage.source in self._later_parts else self.path
            for message in storage.iterate_messages({self.topic}):
                if isinstance(message, InputError):
                    yield message
                elif index_filter(message_index := message_index + 1):
                    try:
                        yield self._decode_cloud(message, message_index, path)
                    except InputError as error:
                        yield error

    @cached_property
    def _intensity_estimate(self) -> IntensityEstimate | None:
        """The scale of the first cloud with a positive intensity, whichever clouds are selected.

        One scale holds for the whole recording, so that a surface's intensity does not depend on the scene.
        """
        for message in islice(self.iterate_messages({self.topic}), _MAX_PROBED_CLOUDS):
            if isinstance(message, Message):
                with suppress(InputError):  # `clouds` reports it
                    fields = ros.extract_cloud_fields(ros.decode_message(message, self.path), self.path)
                    if (name := match_field_roles(fields).get("intensity")) is None:
                        break
                    if (fields[name] > 0).any():
                        return estimate_intensity(fields[name].astype(np.float32))
        return None

    def _decode_cloud(self, message: Message, message_index: int, path: Path) -> PointCloudMessage:
        source = f"{self.path}, message {message_index + 1} of {self.topic.name}"
        cloud = ros.decode_message(message, source)
        intensity_max = self._intensity_estimate if self._intensity_max is None else self._intensity_max
        scan = build_scan_from_fields(
            ros.extract_cloud_fields(cloud, source), source, intensity_max, feature_names=self._feature_names
        )
        timestamp_ns = ros.get_timestamp_ns(cloud.header, message)
        return PointCloudMessage(
            scan, message_index, timestamp_ns, cloud.header.frame_id, source, path, message.receive_time_ns
        )

    def _iterate_earlier_static_transforms(self) -> Iterator[Message | InputError]:
        """Yield /tf_static from the parts before `path`. A split ROS 1 recording has it only in its first part."""
        for path in list_earlier_parts(self.path):
            storage = Ros1Storage(path, path)
            if topics := {topic for topic in storage.count_messages() if topic.is_static_tf and _has_poses(topic)}:
                yield from storage.iterate_messages(topics)

    @cached_property
    def _pose_series(self) -> tuple[list[TransformSeries], list[TransformSeries]]:
        """The links of /tf and those of odometry, from one pass over the recording."""
        topics = set(filter(_has_poses, self._message_counts))
        tree = TransformBuffer()
        odometry = defaultdict[str, TransformBuffer](TransformBuffer)
        for message in (
            chain(self._iterate_earlier_static_transforms(), self.iterate_messages(topics)) if topics else ()
        ):
            if isinstance(message, Message):  # `clouds` reports corruption, and a lost pose is interpolated
                with suppress(InputError):
                    ros.add_poses(
                        odometry[message.topic.name] if message.topic.type == ros.ODOMETRY_TYPE else tree, message
                    )
        links = [link for name in sorted(odometry) for link in odometry[name].build_series()]
        return tree.build_series(), sorted(links, key=len, reverse=True)

    @property
    def transform_tree(self) -> list[TransformSeries]:
        """The links of /tf and /tf_static."""
        return self._pose_series[0]

    def read_trajectory(self, frame: str) -> Trajectory | None:
        """Return the trajectory of `frame` from /tf or odometry, or None. The first call reads the whole recording."""
        return find_trajectory(frame, *self._pose_series)
