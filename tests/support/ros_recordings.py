"""ROS recordings for tests, made with the writers of rosbags and mcap."""

import math
from functools import cache

import numpy as np
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

START_TIME = 1_700_000_000
CONTAINER_FORMATS = (
    "ros1",
    "ros1-lz4",
    "ros1-bz2",
    "ros1-mcap",
    "db3",
    "mcap",
    "db3-file",
    "db3-message",
    "bare-db3",
    "bare-mcap",
)
XYZI_DTYPE = np.dtype([(name, "<f4") for name in ("x", "y", "z", "intensity")])
_DATATYPES = {name: number for number, name in enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), start=1)}


@cache
def _get_typestore(ros1):
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    if ros1:
        store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
    for name in ("velodyne_msgs/msg/VelodyneScan", "ouster_ros/msg/PacketMsg"):
        store.register(get_types_from_msg("uint8[] buf", name))
    return store


class RecordingBuilder:
    """Builds a recording. Times are in seconds after `START_TIME`. A pose is x, y, z and yaw."""

    def __init__(self, container_format="ros1"):
        self.container_format = container_format
        self.ros1 = container_format.startswith("ros1")
        self.messages = []
        self.store = _get_typestore(self.ros1)

    def _build_message(self, message_type, *fields):
        return self.store.types[message_type.replace("/", "/msg/")](*fields)

    def _build_header(self, time, frame):
        stamp = divmod(0 if time is None else START_TIME * 10**9 + round(time * 1e9), 10**9)
        return self._build_message(
            "std_msgs/Header", *[0] * self.ros1, self._build_message("builtin_interfaces/Time", *stamp), frame
        )

    def _add_message(self, topic, time, message, corrupt=bytes):
        serialize = self.store.serialize_ros1 if self.ros1 else self.store.serialize_cdr
        data = corrupt(bytes(serialize(message, message.__msgtype__)))
        self.messages.append((topic, message.__msgtype__, START_TIME * 10**9 + round((time + 0.03) * 1e9), data))
        return self

    def add_cloud(
        self,
        time,
        points,
        topic="/points",
        dtype=XYZI_DTYPE,
        row_count=1,
        padding=0,
        stamped=True,
        corrupt=bytes,
        **overrides,
    ):
        records = np.full(len(points) * dtype.itemsize, 0xFF, np.uint8).view(dtype)
        for name, column in zip(XYZI_DTYPE.names, points.T, strict=False):
            records[name] = column
        data = np.pad(records.view(np.uint8).reshape(row_count, -1), ((0, 0), (0, padding)), constant_values=0xFF)
        fields = [
            self._build_message("sensor_msgs/PointField", name, offset, _DATATYPES[field_dtype.str[1:]], 1)
            for name, (field_dtype, offset) in dtype.fields.items()
        ]
        header = self._build_header(time if stamped else None, "lidar")
        is_big_endian = dtype["x"].str[0] == ">"
        layout = row_count, len(points) // row_count, fields, is_big_endian, dtype.itemsize, data.shape[1]
        message = self._build_message("sensor_msgs/PointCloud2", header, *layout, data.ravel(), False)
        for name, value in overrides.items():
            setattr(message, name, value)
        return self._add_message(topic, time, message, corrupt)

    def _build_quaternion(self, yaw):
        return self._build_message("geometry_msgs/Quaternion", 0.0, 0.0, math.sin(yaw / 2), math.cos(yaw / 2))

    def add_transform(self, time, parent, child, pose, topic="/tf", xyzw=None):
        translation = self._build_message("geometry_msgs/Vector3", *pose[:3])
        rotation = self._build_message("geometry_msgs/Quaternion", *xyzw) if xyzw else self._build_quaternion(pose[3])
        transform = self._build_message("geometry_msgs/Transform", translation, rotation)
        stamped = self._build_message(
            "geometry_msgs/TransformStamped", self._build_header(time, parent), child, transform
        )
        return self._add_message(topic, time, self._build_message("tf2_msgs/TFMessage", [stamped]))

    def add_odometry(self, time, parent, child, pose):
        pose_message = self._build_message(
            "geometry_msgs/Pose", self._build_message("geometry_msgs/Point", *pose[:3]), self._build_quaternion(pose[3])
        )
        twist = self._build_message(
            "geometry_msgs/Twist", *[self._build_message("geometry_msgs/Vector3", 0.0, 0.0, 0.0)] * 2
        )
        parts = (
            self._build_message("geometry_msgs/PoseWithCovariance", pose_message, np.zeros(36)),
            self._build_message("geometry_msgs/TwistWithCovariance", twist, np.zeros(36)),
        )
        return self._add_message(
            "/odom", time, self._build_message("nav_msgs/Odometry", self._build_header(time, parent), child, *parts)
        )

    def add_image(self, time, topic, pixels, encoding="rgb8", padding=0, stamp=None):
        """Add (height, width[, channels]) `pixels`, in their dtype's byte order, with `padding` bytes a row."""
        rows = np.pad(np.ascontiguousarray(pixels).view(np.uint8).reshape(len(pixels), -1), ((0, 0), (0, padding)))
        layout = *pixels.shape[:2], encoding, int(pixels.dtype.str[0] == ">"), rows.shape[1], rows.ravel()
        header = self._build_header(time if stamp is None else stamp, "optical")
        return self._add_message(topic, time, self._build_message("sensor_msgs/Image", header, *layout))

    def add_compressed_image(self, time, topic, data):
        fields = self._build_header(time, "optical"), "jpeg", np.frombuffer(data, np.uint8)
        return self._add_message(topic, time, self._build_message("sensor_msgs/CompressedImage", *fields))

    def add_camera_info(self, time, topic, size, k, d=(), r=(0,) * 9, p=(0,) * 12, binning=(0, 0), roi=(0, 0, 0, 0)):
        """`size` is a height and a width, and `roi` the x offset, y offset, height and width."""
        matrices = (np.array(matrix, float).ravel() for matrix in (d, k, r, p))
        region = self._build_message("sensor_msgs/RegionOfInterest", *roi, False)
        fields = self._build_header(time, "optical"), *size, "plumb_bob", *matrices, *binning, region
        return self._add_message(topic, time, self._build_message("sensor_msgs/CameraInfo", *fields))

    def add_packets(self, topic, message_type):
        return self._add_message(topic, 0, self._build_message(message_type, np.zeros(8, np.uint8)))

    def save(self, directory, name="drive"):
        """Write the recording `name` into `directory` and return its path. In ROS 1, each cloud has its own chunk."""
        directory.mkdir(parents=True, exist_ok=True)
        option = self.container_format.partition("-")[2]
        if self.container_format == "ros1-mcap":
            return self._save_mcap(directory / f"{name}.mcap")
        if self.ros1:
            writer = rosbag1.Writer(path := directory / f"{name}.bag")
            writer.chunk_threshold = 1000
            if option:
                writer.set_compression(writer.CompressionFormat[option.upper()])
        else:
            plugin = rosbag2.StoragePlugin.MCAP if "mcap" in self.container_format else rosbag2.StoragePlugin.SQLITE3
            writer = rosbag2.Writer(path := directory / name, version=9, storage_plugin=plugin)
            if option in ("file", "message"):
                writer.set_compression(rosbag2.CompressionMode[option.upper()], rosbag2.CompressionFormat.ZSTD)
        with writer:
            connections = {}
            for topic, message_type, time, data in self.messages:
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, message_type, typestore=self.store)
                writer.write(connections[topic], time, data)
        return (
            next(path.glob(f"*.{option}")).rename(directory / f"{name}.{option}")
            if "bare" in self.container_format
            else path
        )

    def _save_mcap(self, path):
        with path.open("wb") as file:
            writer = McapWriter(file, chunk_size=1000, compression=CompressionType.ZSTD)
            channels = {}
            writer.start("ros1")
            for topic, message_type, time, data in self.messages:
                if topic not in channels:
                    schema = writer.register_schema(message_type.replace("/msg/", "/"), "ros1msg", b"")
                    channels[topic] = writer.register_channel(topic, "ros1", schema)
                writer.add_message(channels[topic], time, data, time)
            writer.finish()
        return path


def build_pose_matrix(x, y, z, yaw):
    cos = math.cos(yaw)
    sin = math.sin(yaw)
    return np.array([[cos, -sin, 0, x], [sin, cos, 0, y], [0, 0, 1, z], [0, 0, 0, 1]])
