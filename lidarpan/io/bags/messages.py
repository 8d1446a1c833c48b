"""Decoding of point cloud and pose messages with built-in definitions, so no content of a recording is executed."""

from functools import cache
from typing import Any

import numpy as np
from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from lidarpan.errors import InputError
from lidarpan.io.bags.decompression import SizeLimitError
from lidarpan.io.bags.storage import CORRUPTION_ERRORS, Message
from lidarpan.io.poses import TransformBuffer

POINT_CLOUD_TYPE = "sensor_msgs/PointCloud2"
ODOMETRY_TYPE = "nav_msgs/Odometry"
TF_TYPE = "tf2_msgs/TFMessage"
LEGACY_TF_TYPE = "tf/tfMessage"
ENCODINGS = ("ros1", "cdr")

_DTYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8"), start=1))


@cache
def _get_typestore(encoding: str) -> Typestore:
    if encoding == "cdr":
        return get_typestore(Stores.ROS2_HUMBLE)
    store = get_typestore(Stores.ROS1_NOETIC)
    store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
    return store


def decode_message(message: Message, source: object) -> Any:
    """Deserialize `message`, or raise an `InputError` that names `source`."""
    topic = message.topic
    store = _get_typestore(topic.encoding)
    message_type = TF_TYPE if topic.type == LEGACY_TF_TYPE else topic.type
    deserialize = store.deserialize_cdr if topic.encoding == "cdr" else store.deserialize_ros1
    try:
        return deserialize(message.decompress_data(source), message_type.replace("/", "/msg/"))
    except SizeLimitError:
        raise
    except (SerdeError, *CORRUPTION_ERRORS) as error:
        raise InputError(
            f"the message is corrupt, or not a {message_type}. Copy the recording again.", source=source
        ) from error


def get_timestamp_ns(header: Any, message: Message) -> int:
    """Return the stamp of `header` in nanoseconds or, if that is zero, the receive time of `message`."""
    return header.stamp.sec * 10**9 + header.stamp.nanosec or message.receive_time_ns


def extract_cloud_fields(cloud: Any, source: object) -> dict[str, np.ndarray]:
    """Return the fields of the PointCloud2 `cloud` as row-major (N,) arrays without padding. Errors name `source`."""
    height = cloud.height
    width = cloud.width
    point_step = cloud.point_step
    data = cloud.data
    if not height * width:
        raise InputError("the cloud is empty. Check the sensor's driver.", source=source)
    row_step = max(cloud.row_step, width * point_step)  # some drivers leave it at 0
    if (height - 1) * row_step + width * point_step > len(data):
        if height * width * point_step != len(data):
            raise InputError(
                f"truncated: "
                f"{len(data):,} bytes cannot hold {height * width:,} points of {point_step} bytes. "
                "Check the node that published it.",
                source=source,
            )
        row_step = width * point_step
    fields = {}
    for field in cloud.fields:
        if field.datatype in _DTYPES:
            dtype = np.dtype("<>"[bool(cloud.is_bigendian)] + _DTYPES[field.datatype])
            if field.offset + dtype.itemsize <= point_step:
                values = np.ndarray((height, width), dtype, data, field.offset, (row_step, point_step))
                fields[field.name] = values.reshape(-1)
    return fields


def add_poses(buffer: TransformBuffer, message: Message) -> None:
    """Add the transforms of a /tf `message`, or the pose of an odometry `message`, to `buffer`."""
    decoded = decode_message(message, message.topic.name)
    if message.topic.type == ODOMETRY_TYPE:
        poses = [(decoded, decoded.pose.pose.position, decoded.pose.pose.orientation)]
    else:
        poses = [(stamped, stamped.transform.translation, stamped.transform.rotation) for stamped in decoded.transforms]
    for stamped, translation, rotation in poses:
        position = (translation.x, translation.y, translation.z)
        wxyz = (rotation.w, rotation.x, rotation.y, rotation.z)
        parent = stamped.header.frame_id
        if message.topic.is_static_tf:
            buffer.set_static_transform(parent, stamped.child_frame_id, position, wxyz)
        else:
            time = get_timestamp_ns(stamped.header, message) / 1e9
            buffer.add_transform(parent, stamped.child_frame_id, time, position, wxyz)
