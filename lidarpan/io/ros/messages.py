"""Conversion of a scan and its prediction to the ROS 2 messages that a recording holds and the node publishes."""

import re
from functools import cache
from typing import Any

import numpy as np

from lidarpan.geometry.transforms import convert_euler_angles_to_matrices, to_homogeneous
from lidarpan.io.ros.typestore import build_header, build_message, build_pose, build_transform, build_vector
from lidarpan.structures import Prediction, Scan, Sensor
from lidarpan.structures.colors import assign_class_colors

TOPIC_PREFIX = "/lidarpan"
TF_TOPIC = "/tf"
WORLD_FRAME_ID = "world"

_MARKER_TYPE = "visualization_msgs/msg/Marker"
_ARROW, _CUBE, _TEXT_VIEW_FACING = 0, 1, 9
_DELETE_ALL = 3
_POINT_FIELD_DATATYPES = {"<i4": 5, "<f4": 7}


@cache
def _build_palette(labels: tuple[str, ...]) -> np.ndarray:
    """Return the RGB color of each of `labels`, as in pictures, followed by gray for class -1."""
    return np.vstack([assign_class_colors(labels), [0.4] * 3])


def _build_cloud(header: Any, scan: Scan, prediction: Prediction) -> Any:
    columns = dict(zip(("x", "y", "z", "intensity"), scan.points.T, strict=False))
    if prediction.semantic is not None:
        packed_colors = (_build_palette(prediction.taxonomy.labels) * 255).round() @ [2**16, 2**8, 1]
        # By PCL's convention, the field is declared as float32 and holds the bytes blue, green, red and alpha.
        columns["rgb"] = packed_colors.astype("<u4").view("<f4")[prediction.semantic]
        columns["semantic"] = prediction.semantic.astype("<i4", copy=False)
    if prediction.instance is not None:
        columns["instance"] = prediction.instance.astype("<i4", copy=False)
    if prediction.confidence is not None:
        columns["confidence"] = prediction.confidence.astype("<f4", copy=False)
    records = np.rec.fromarrays(list(columns.values()), names=list(columns))
    fields = [
        build_message(
            "sensor_msgs/msg/PointField",
            name=name,
            offset=4 * index,
            datatype=_POINT_FIELD_DATATYPES[column.dtype.str],
            count=1,
        )
        for index, (name, column) in enumerate(columns.items())
    ]
    return build_message(
        "sensor_msgs/msg/PointCloud2",
        header=header,
        height=1,
        width=len(records),
        fields=fields,
        point_step=records.itemsize,
        row_step=records.nbytes,
        data=np.frombuffer(records.data, np.uint8),
    )


def _build_detection(header: Any, pose: Any, size: np.ndarray, class_name: str, score: float, object_id: int) -> Any:
    result = build_message(
        "vision_msgs/msg/ObjectHypothesisWithPose",
        hypothesis=build_message("vision_msgs/msg/ObjectHypothesis", class_id=class_name, score=score),
        pose=build_message("geometry_msgs/msg/PoseWithCovariance", pose=pose),
    )
    box = build_message("vision_msgs/msg/BoundingBox3D", center=pose, size=build_vector(size))
    return build_message("vision_msgs/msg/Detection3D", header=header, results=[result], bbox=box, id=str(object_id))


def _build_box_markers(
    header: Any, scan_from_box: np.ndarray, size: np.ndarray, color: np.ndarray, caption: str, object_id: int
) -> list[Any]:
    """Return a translucent cuboid, an arrow along its heading, and `caption` above it."""
    red, green, blue = color.tolist()

    def build_marker(namespace: str, marker_type: int, pose: Any, scale: Any, opacity: float, text: str = "") -> Any:
        return build_message(
            _MARKER_TYPE,
            header=header,
            ns=namespace,
            id=object_id % 2**31,
            type=marker_type,
            pose=pose,
            scale=build_vector(scale),
            color=build_message("std_msgs/msg/ColorRGBA", r=red, g=green, b=blue, a=opacity),
            text=text,
        )

    box_pose = build_pose(scan_from_box)
    box_from_caption = np.eye(4)
    box_from_caption[2, 3] = size[2] / 2 + 0.5
    return [
        build_marker("boxes", _CUBE, box_pose, size, 0.3),
        build_marker("headings", _ARROW, box_pose, (size[0] / 2 + 0.8, 0.15, 0.15), 1),
        build_marker(
            "captions", _TEXT_VIEW_FACING, build_pose(scan_from_box @ box_from_caption), (0, 0, 0.6), 1, caption
        ),
    ]


def _build_box_messages(header: Any, prediction: Prediction, scan_from_leveled: np.ndarray) -> dict[str, Any]:
    boxes = prediction.boxes
    assert boxes is not None
    palette = _build_palette(prediction.taxonomy.labels)
    detections = []
    markers = [build_message(_MARKER_TYPE, header=header, action=_DELETE_ALL)]
    for index in range(len(boxes)):
        class_name = prediction.box_names[boxes.label[index]]
        object_id = index + 1 if boxes.track is None else int(boxes.track[index])
        score = 1.0 if boxes.score is None else float(boxes.score[index])
        size = boxes.size[index]
        scan_from_box = scan_from_leveled @ to_homogeneous(convert_euler_angles_to_matrices([0, 0, boxes.yaw[index]]))
        scan_from_box[:3, 3] = boxes.center[index]
        color = palette[prediction.taxonomy.labels.index(class_name)]
        caption = f"{class_name} {boxes.format_caption(index)}".strip()
        detections.append(_build_detection(header, build_pose(scan_from_box), size, class_name, score, object_id))
        markers += _build_box_markers(header, scan_from_box, size, color, caption, object_id)
    return {
        f"{TOPIC_PREFIX}/detections": build_message(
            "vision_msgs/msg/Detection3DArray", header=header, detections=detections
        ),
        f"{TOPIC_PREFIX}/markers": build_message("visualization_msgs/msg/MarkerArray", markers=markers),
    }


def _build_map_messages(header: Any, prediction: Prediction, scan_from_ground: np.ndarray) -> dict[str, Any]:
    assert prediction.bev is not None and prediction.bev_extent is not None
    x_min, x_max, y_min, y_max = prediction.bev_extent
    _, row_count, column_count = prediction.bev.shape
    # An OccupancyGrid has square cells, so other maps are resampled to their finer resolution.
    resolution = min((x_max - x_min) / column_count, (y_max - y_min) / row_count)
    width = round((x_max - x_min) / resolution)
    height = round((y_max - y_min) / resolution)
    row_indices = ((np.arange(height) + 0.5) * row_count / height).astype(np.intp)
    column_indices = ((np.arange(width) + 0.5) * column_count / width).astype(np.intp)
    ground_from_map = np.eye(4)
    ground_from_map[:2, 3] = x_min, y_min
    info = build_message(
        "nav_msgs/msg/MapMetaData",
        map_load_time=header.stamp,
        resolution=resolution,
        width=width,
        height=height,
        origin=build_pose(scan_from_ground @ ground_from_map),
    )
    messages = {}
    for index, (name, layer) in enumerate(zip(prediction.bev_names, prediction.bev, strict=True)):
        topic = f"{TOPIC_PREFIX}/map/{'_'.join(re.findall('[A-Za-z0-9]+', name))}"
        if topic in messages or not re.search(r"/[A-Za-z]\w*$", topic):  # a ROS name starts with a letter
            topic = f"{TOPIC_PREFIX}/map/layer_{index}"
        percentages = (np.nan_to_num(layer[np.ix_(row_indices, column_indices)]) * 100).round().astype(np.int8)
        messages[topic] = build_message(
            "nav_msgs/msg/OccupancyGrid", header=header, info=info, data=percentages.ravel()
        )
    return messages


def build_result_messages(
    scan: Scan, prediction: Prediction, timestamp_ns: int, frame_id: str, world_from_scan: np.ndarray | None = None
) -> dict[str, Any]:
    """Return the messages for `scan` and its `prediction` by topic, stamped with `timestamp_ns`, /tf first.

    `frame_id` names the frame of the input. The (4, 4) pose `world_from_scan`, if given, is added to /tf.
    """
    frame_id = frame_id.lstrip("/") or "lidar"
    header = build_header(timestamp_ns, frame_id)
    transforms = []
    if world_from_scan is not None and frame_id != WORLD_FRAME_ID:
        transforms.append(build_transform(build_header(timestamp_ns, WORLD_FRAME_ID), frame_id, world_from_scan))
    if scan.origin is not None:  # viewers draw float32 points, which cannot hold map coordinates
        input_from_points = np.eye(4)
        input_from_points[:3, 3] = scan.origin
        transforms.append(build_transform(header, f"{frame_id}_origin", input_from_points))
        header = build_header(timestamp_ns, f"{frame_id}_origin")
        prediction = prediction.translate_origin(scan.origin, inverse=True)
    scan_from_leveled = np.eye(4) if prediction.rotation is None else to_homogeneous(prediction.rotation.T)
    leveled_from_ground = np.eye(4)
    leveled_from_ground[2, 3] = -(prediction.sensor or scan.sensor or Sensor()).height
    scan_from_ground = scan_from_leveled @ leveled_from_ground
    transforms.append(build_transform(header, f"{frame_id}_ground", scan_from_ground))

    messages = {
        TF_TOPIC: build_message("tf2_msgs/msg/TFMessage", transforms=transforms),
        f"{TOPIC_PREFIX}/points": _build_cloud(header, scan, prediction),
    }
    if prediction.boxes is not None:
        messages |= _build_box_messages(header, prediction, scan_from_leveled)
    if prediction.bev is not None:
        messages |= _build_map_messages(header, prediction, scan_from_ground)
    return messages
