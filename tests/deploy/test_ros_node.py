"""The ROS 2 node's processor on CDR messages, and its rclpy layer against a mock."""

import sys
import threading
from unittest.mock import MagicMock

import numpy as np
import pytest
from mcap.reader import make_reader
from mcap.records import Schema
from mcap_ros2.decoder import DecoderFactory
from rosbags.typesys import Stores, get_typestore

import lidarpan as package
from lidarpan.deploy.ros_processor import ScanProcessor
from lidarpan.inference.stream import Stream
from lidarpan.io.bags.reader import Bag
from lidarpan.io.poses import TransformBuffer
from lidarpan.io.ros.typestore import load_typestore, serialize_message
from tests.cli.test_infer_sequences import POINTS, FixedBoxPredictor
from tests.support.ros_decoding import decode_points, get_transforms, get_xyz
from tests.support.ros_recordings import START_TIME, RecordingBuilder


def decode_cdr(type_name, data):
    definition, _ = load_typestore().generate_msgdef(type_name, ros_version=2)
    schema = Schema(id=1, name=type_name, encoding="ros2msg", data=definition.encode())
    return DecoderFactory().decoder_for("cdr", schema)(data)


def process_and_decode(processor):
    messages = processor.process_latest_cloud()
    return {topic: decode_cdr(message.__msgtype__, serialize_message(message)) for topic, message in messages.items()}


def deliver_messages(processor, builder):
    for topic, _, receive_time_ns, data in builder.messages:
        if topic == "/points":
            processor.receive_cloud(data, receive_time_ns)
        else:
            processor.receive_transforms(topic, data, receive_time_ns)


def test_real_recording_gives_same_results_as_stream(real_data):
    path = real_data / "user_files/ros/pointcloudset_test.mcap"
    predictor = package.load(device="cpu")
    with Bag(path) as bag:
        first_cloud = next(bag.clouds())
    expected = Stream(predictor, min_score=0.1)(first_cloud.scan, first_cloud.time)
    processor = ScanProcessor(predictor, bag.topic.name, min_score=0.1)
    with path.open("rb") as file:
        messages = make_reader(file).iter_messages(topics=["/tf_static", bag.topic.name])
        for schema, channel, message in list(messages)[:2]:
            data = bytes(load_typestore().ros1_to_cdr(message.data, schema.name.replace("/", "/msg/")))
            if channel.topic == "/tf_static":
                processor.receive_transforms(channel.topic, data, message.log_time)
            else:
                processor.receive_cloud(data, message.log_time)
    actual = process_and_decode(processor)
    header = actual["/lidarpan/points"].header
    assert header.stamp.sec * 10**9 + header.stamp.nanosec == first_cloud.timestamp_ns
    assert header.frame_id == first_cloud.frame.lstrip("/")
    semantic = decode_points(actual["/lidarpan/points"])["semantic"]
    assert len(np.unique(semantic)) > 2 and np.array_equal(semantic, expected.semantic)
    centers = [get_xyz(detection.bbox.center.position) for detection in actual["/lidarpan/detections"].detections]
    np.testing.assert_allclose(np.reshape(centers, (-1, 3)), expected.boxes.center, atol=1e-4)
    assert sum(topic.startswith("/lidarpan/map/") for topic in actual) == len(expected.bev_names) > 0


def test_only_newest_cloud_is_predicted():
    predictor = FixedBoxPredictor()
    processor = ScanProcessor(predictor, "/points")
    builder = RecordingBuilder("db3")
    for index in range(5):
        builder.add_cloud(index / 10, POINTS + np.float32([0, 0, index, 0]))
    deliver_messages(processor, builder)
    stamp = process_and_decode(processor)["/lidarpan/points"].header.stamp
    assert (stamp.sec, stamp.nanosec) == (START_TIME, 4 * 10**8)
    assert [points[0, 2] for points in predictor.inputs] == [POINTS[0, 2] + 4]
    assert processor.process_latest_cloud() == {} and (processor.processed_count, processor.received_count) == (1, 5)


def test_dropped_cloud_is_a_sweep_moved_by_tf_and_sensor_frame_gets_no_parent():
    predictor = FixedBoxPredictor()
    predictor.spec.sensor = predictor.spec.sensor.model_copy(update={"sweeps": 2})
    processor = ScanProcessor(predictor, "/points")
    builder = RecordingBuilder("db3").add_transform(0, "base_link", "lidar", (0.0, 0.0, 2.0, np.pi / 2), "/tf_static")
    for index in range(3):
        builder.add_transform(index / 10, "odom", "base_link", (float(index), 0.0, 0.0, 0.0))
        builder.add_cloud(index / 10, np.float32([[10, 0, 0, 1]]))
    deliver_messages(processor, builder)
    messages = process_and_decode(processor)
    (points,) = predictor.inputs
    np.testing.assert_allclose(points, [[10, 0, 0, 1, 0], [10, 1, 0, 1, 0.1]], atol=1e-4)
    assert list(get_transforms(messages["/tf"])) == [("lidar", "lidar_ground")]


def test_invalid_messages_are_skipped_and_intensity_scale_is_constant(caplog):
    predictor = FixedBoxPredictor()
    processor = ScanProcessor(predictor, "/points")
    processor.receive_transforms("/tf", b"\0\1\0\0\xff", 0)
    deliver_messages(processor, RecordingBuilder("db3").add_cloud(0, POINTS, corrupt=lambda data: data[:50]))
    assert processor.process_latest_cloud() == {} and "Skipping a cloud: /points" in caplog.text
    for time, intensity in ((0.1, 255), (0.2, 1)):
        deliver_messages(processor, RecordingBuilder("db3").add_cloud(time, np.float32([[10, 0, 0, intensity]])))
        assert processor.process_latest_cloud()
    assert [points[0, 3] for points in predictor.inputs] == pytest.approx([1, 1 / 255])


def test_transform_history_is_bounded_and_survives_stop_and_clock_reset():
    buffer = TransformBuffer(history_s=10)
    for time in range(1000):
        buffer.add_transform("odom", "base", time, (min(time, 5), 0, 0), (1, 0, 0, 0))
    (series,) = buffer.build_series()
    assert len(series) == 12 and series.is_dynamic and series.interpolate_pose(998.5)[0, 3] == 5
    buffer.add_transform("odom", "base", 0, (7, 0, 0), (1, 0, 0, 0))
    assert buffer.build_series()[0].interpolate_pose(0)[0, 3] == 7


def test_published_types_have_same_fields_in_latest_distribution():
    processor = ScanProcessor(FixedBoxPredictor(), "/points")
    deliver_messages(processor, RecordingBuilder("db3").add_cloud(0, POINTS))
    latest_store = get_typestore(Stores.LATEST)
    for message in processor.process_latest_cloud().values():
        if not message.__msgtype__.startswith("vision_msgs"):
            assert latest_store.hash_rihs01(message.__msgtype__) == load_typestore().hash_rihs01(message.__msgtype__)


def test_command_without_rclpy_gives_remedy(lidarpan, monkeypatch):
    monkeypatch.setitem(sys.modules, "rclpy", None)
    exit_code, _, stderr = lidarpan("ros", "--topic", "/points")
    assert exit_code == 1 and "setup.bash" in stderr


def test_command_publishes_bytes_and_shuts_down_on_interrupt(lidarpan, monkeypatch):
    rclpy = MagicMock()
    for name in ("", ".qos", ".executors", ".signals"):
        monkeypatch.setitem(sys.modules, f"rclpy{name}", rclpy)
    for name in ("rosidl_runtime_py", "rosidl_runtime_py.utilities"):
        monkeypatch.setitem(sys.modules, name, rclpy)
    monkeypatch.setattr(package, "load", lambda *arguments, **options: FixedBoxPredictor())
    node = rclpy.create_node.return_value
    is_shut_down = threading.Event()
    published = {}

    def get_message(type_name):
        if type_name.startswith("vision_msgs"):
            raise ModuleNotFoundError(type_name)
        return type_name

    def spin_executor():
        callbacks = {call.args[1]: call.args[2] for call in node.create_subscription.call_args_list}
        builder = RecordingBuilder("db3").add_transform(0, "base", "lidar", (0.0, 0.0, 1.0, 0.0), "/tf_static")
        for topic, _, _, data in builder.add_cloud(0, POINTS).messages:
            callbacks[topic](data)
        assert is_shut_down.wait(60)

    def create_publisher(type_name, topic, depth):
        def publish_message(data):
            published[topic] = decode_cdr(type_name, data)
            if topic == "/lidarpan/markers":
                raise KeyboardInterrupt

        return MagicMock(publish=publish_message)

    rclpy.get_message = get_message
    rclpy.SingleThreadedExecutor.return_value.configure_mock(spin=spin_executor, shutdown=is_shut_down.set)
    node.create_publisher = create_publisher
    exit_code, stdout, _ = lidarpan("ros", "--topic", "/points", "--", "-p", "use_sim_time:=true")
    assert exit_code == 0 and "Predicted 1 of 1" in stdout and "vision_msgs is not installed" in stdout
    assert list(published) == ["/tf", "/lidarpan/points", "/lidarpan/markers"]
    assert published["/lidarpan/points"].width == len(POINTS)
    assert rclpy.init.call_args.kwargs["args"][1:] == ["--ros-args", "-p", "use_sim_time:=true"]
    rclpy.try_shutdown.assert_called_once()
