"""ROS 2 message definitions, and constructors for the common geometry messages."""

from functools import cache
from typing import Any

import numpy as np
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.base import Nodetype
from rosbags.typesys.store import Typestore
from scipy.spatial.transform import Rotation

_VISION_FIELDS = {
    "ObjectHypothesis": ("string class_id", "float64 score"),
    "ObjectHypothesisWithPose": ("ObjectHypothesis hypothesis", "geometry_msgs/PoseWithCovariance pose"),
    "BoundingBox3D": ("geometry_msgs/Pose center", "geometry_msgs/Vector3 size"),
    "Detection3D": ("std_msgs/Header header", "ObjectHypothesisWithPose[] results", "BoundingBox3D bbox", "string id"),
    "Detection3DArray": ("std_msgs/Header header", "Detection3D[] detections"),
}
"""The fields of vision_msgs 4, which rosbags does not include."""


@cache
def load_typestore() -> Typestore:
    """Return the message types of ROS 2 Jazzy and of vision_msgs."""
    store = get_typestore(Stores.ROS2_JAZZY)
    for name, fields in _VISION_FIELDS.items():
        store.register(get_types_from_msg("\n".join(fields), f"vision_msgs/msg/{name}"))
    return store


@cache
def _build_defaults(type_name: str) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    field: Any
    for name, field in load_typestore().fielddefs[type_name][1]:
        node_type, details = field
        if node_type == Nodetype.NAME:
            defaults[name] = build_message(details)
        elif node_type == Nodetype.BASE:
            defaults[name] = "" if details[0] == "string" else 0
        else:
            (element_node_type, element_details), length = details
            defaults[name] = np.zeros(length, element_details[0]) if element_node_type == Nodetype.BASE else []
    return defaults


def build_message(type_name: str, **fields: Any) -> Any:
    """Return a message of `type_name`, such as "std_msgs/msg/Header". Fields not in `fields` are zero or empty."""
    return load_typestore().types[type_name](**(_build_defaults(type_name) | fields))


def serialize_message(message: Any) -> bytes:
    """Return the CDR encoding of `message`."""
    return bytes(load_typestore().serialize_cdr(message, message.__msgtype__))


def build_header(timestamp_ns: int, frame_id: str) -> Any:
    """Return a Header with `timestamp_ns` and `frame_id`."""
    seconds, nanoseconds = divmod(timestamp_ns, 10**9)
    stamp = build_message("builtin_interfaces/msg/Time", sec=seconds, nanosec=nanoseconds)
    return build_message("std_msgs/msg/Header", stamp=stamp, frame_id=frame_id)


def build_vector(values: Any, type_name: str = "Vector3") -> Any:
    """Return `values`, in x, y, z, w order, as the geometry_msgs type `type_name`: Vector3, Point or Quaternion."""
    return load_typestore().types[f"geometry_msgs/msg/{type_name}"](*map(float, values))


def _build_quaternion(matrix: np.ndarray) -> Any:
    return build_vector(Rotation.from_matrix(matrix[:3, :3]).as_quat(), "Quaternion")


def build_pose(matrix: np.ndarray) -> Any:
    """Return the (4, 4) rigid transform `matrix` as a Pose."""
    position = build_vector(matrix[:3, 3], "Point")
    return build_message("geometry_msgs/msg/Pose", position=position, orientation=_build_quaternion(matrix))


def build_transform(header: Any, child_frame_id: str, parent_from_child: np.ndarray) -> Any:
    """Return the (4, 4) `parent_from_child` as a TransformStamped from the frame of `header` to `child_frame_id`."""
    transform = build_message(
        "geometry_msgs/msg/Transform",
        translation=build_vector(parent_from_child[:3, 3]),
        rotation=_build_quaternion(parent_from_child),
    )
    return build_message(
        "geometry_msgs/msg/TransformStamped", header=header, child_frame_id=child_frame_id, transform=transform
    )
