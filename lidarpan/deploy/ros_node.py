"""The rclpy layer of the ROS 2 node. It only moves serialized messages to and from a `ScanProcessor`."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from lidarpan.errors import MissingDependencyError
from lidarpan.io.bags.dependencies import check_bag_dependencies
from lidarpan.utils.logging import log_once

if TYPE_CHECKING:
    from lidarpan.deploy.ros_processor import ScanProcessor

NODE_NAME = "lidarpan"
_POLL_INTERVAL_S = 0.2


def check_ros_dependencies() -> None:
    """Raise `MissingDependencyError` unless rclpy and the packages that encode messages can be imported."""
    check_bag_dependencies(None, "the ROS 2 node")
    try:
        import rclpy  # noqa: F401
    except ImportError as error:
        raise MissingDependencyError(
            f"the ROS 2 node needs rclpy for Python {sys.version_info.major}.{sys.version_info.minor} ({error}). "
            "Source setup.bash of ROS 2 Jazzy or later, and install lidarpan for that distribution's Python."
        ) from error


def _create_subscriptions(node: Any, processor: "ScanProcessor") -> None:
    from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
    from rosidl_runtime_py.utilities import get_message

    def subscribe(type_name: str, topic: str, receive: Any, qos: Any) -> None:
        node.create_subscription(
            get_message(type_name), topic, lambda data: receive(data, node.get_clock().now().nanoseconds), qos, raw=True
        )

    cloud_qos = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)  # also matches a reliable publisher
    subscribe("sensor_msgs/msg/PointCloud2", processor.topic, processor.receive_cloud, cloud_qos)
    for topic, durability in (("/tf", DurabilityPolicy.VOLATILE), ("/tf_static", DurabilityPolicy.TRANSIENT_LOCAL)):
        qos = QoSProfile(depth=100, durability=durability)
        subscribe("tf2_msgs/msg/TFMessage", topic, partial(processor.receive_transforms, topic), qos)


def _create_publisher(node: Any, topic: str, type_name: str) -> Any | None:
    from rosidl_runtime_py.utilities import get_message

    try:
        message_type = get_message(type_name)
    except ImportError:
        log_once(f"{topic} is not published, because the ROS package {type_name.partition('/')[0]} is not installed.")
        return None
    return node.create_publisher(message_type, topic, 1)


def run_node(processor: "ScanProcessor", ros_arguments: Sequence[str] = ()) -> None:
    """Feed `processor` and publish its results until interrupted. `ros_arguments` follow --ros-args."""
    import rclpy
    from rclpy.executors import SingleThreadedExecutor
    from rclpy.signals import SignalHandlerOptions

    from lidarpan.io.ros.typestore import serialize_message

    # Without rclpy's handlers, Ctrl-C raises KeyboardInterrupt here while the context is still valid.
    rclpy.init(args=[NODE_NAME, "--ros-args", *ros_arguments], signal_handler_options=SignalHandlerOptions.NO)
    try:
        node = rclpy.create_node(NODE_NAME)
        _create_subscriptions(node, processor)
        get_publisher = cache(partial(_create_publisher, node))
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        with ThreadPoolExecutor(1, "ros") as thread_pool:  # messages keep arriving while the model runs
            spin_future = thread_pool.submit(executor.spin)
            try:
                while not spin_future.done():
                    for topic, message in processor.process_latest_cloud(_POLL_INTERVAL_S).items():
                        if (publisher := get_publisher(topic, message.__msgtype__)) is not None:
                            publisher.publish(serialize_message(message))
                spin_future.result()
            finally:
                executor.shutdown()
    finally:
        rclpy.try_shutdown()
