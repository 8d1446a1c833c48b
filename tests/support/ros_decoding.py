"""Decoding of ROS 2 messages with mcap-ros2-support, which shares no code with the serializer under test."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory
from scipy.spatial.transform import Rotation


def read_recording(path):
    """Return the decoded messages of the MCAP file `path` by topic."""
    messages = defaultdict(list)
    with Path(path).open("rb") as file:
        reader = make_reader(file, validate_crcs=True, decoder_factories=[DecoderFactory()])
        assert reader.get_header().profile == "ros2" and reader.get_summary().chunk_indexes
        for _, channel, _, message in reader.iter_decoded_messages():
            messages[channel.topic].append(message)
    return dict(messages)


def decode_points(cloud):
    """Return the PointCloud2 `cloud` as a structured array."""
    dtype = {
        "names": [field.name for field in cloud.fields],
        "formats": [{5: "<i4", 7: "<f4"}[field.datatype] for field in cloud.fields],
        "offsets": [field.offset for field in cloud.fields],
        "itemsize": cloud.point_step,
    }
    assert len(cloud.data) == cloud.row_step == cloud.width * cloud.point_step
    return np.frombuffer(bytes(cloud.data), np.dtype(dtype))


def get_xyz(vector):
    return [vector.x, vector.y, vector.z]


def to_matrix(pose):
    """Return a Pose or Transform as a (4, 4) matrix."""
    is_pose = hasattr(pose, "position")
    quaternion = pose.orientation if is_pose else pose.rotation
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat([*get_xyz(quaternion), quaternion.w]).as_matrix()
    matrix[:3, 3] = get_xyz(pose.position if is_pose else pose.translation)
    return matrix


def get_transforms(message):
    """Return the matrices of the TFMessage `message` by parent and child frame."""
    return {
        (stamped.header.frame_id, stamped.child_frame_id): to_matrix(stamped.transform)
        for stamped in message.transforms
    }
