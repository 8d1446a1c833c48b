"""The `ros` command."""

from contextlib import suppress
from typing import Annotated

import typer

import lidarpan
from lidarpan.cli.options import (
    AllowImportOption,
    DeviceOption,
    EgoSizeOption,
    IntensityMaxOption,
    ModelOption,
    SensorPoseOption,
    parse_ego_size,
    parse_sensor_pose,
)
from lidarpan.cli.terminal import console, escape_controls


def run_ros_node(
    topic: Annotated[str, typer.Option(help="The PointCloud2 topic to subscribe to.")],
    ros_arguments: Annotated[
        list[str] | None, typer.Argument(help="After --, arguments for ROS, such as: -p use_sim_time:=true")
    ] = None,
    model: ModelOption = None,
    min_score: Annotated[
        float | None, typer.Option(min=0, max=1, help="The minimum box score.", show_default="the model's, usually 0.3")
    ] = None,
    stationary: Annotated[bool, typer.Option("--stationary", help="The sensor is fixed; ignore /tf.")] = False,
    intensity_max: IntensityMaxOption = None,
    sensor_pose: SensorPoseOption = None,
    ego_size: EgoSizeOption = None,
    device: DeviceOption = None,
    allow_import: AllowImportOption = None,
) -> None:
    """Run a ROS 2 node that publishes labeled points, tracked boxes and the map."""
    from lidarpan.deploy.ros_node import check_ros_dependencies, run_node

    parsed_sensor_pose = parse_sensor_pose(sensor_pose)
    parsed_ego_size = parse_ego_size(ego_size)
    check_ros_dependencies()
    from lidarpan.deploy.ros_processor import ScanProcessor

    processor = ScanProcessor(
        lidarpan.load(model, device=device, allow_import=allow_import or ()),
        topic,
        intensity_max,
        stationary,
        min_score=min_score,
        sensor_pose=parsed_sensor_pose,
        ego_size=parsed_ego_size,
    )
    console.print(f"Subscribing to {escape_controls(topic)}. Press Ctrl-C to stop.")
    with suppress(KeyboardInterrupt):
        run_node(processor, ros_arguments or ())
    console.print(f"Predicted {processor.processed_count:,} of {processor.received_count:,} received clouds.")
