"""Run in the official package's environment: read a TFRecord file, and write its contents under OUT.

OUT/N.npz has frame N's points, labels and boxes. OUT/v1 and OUT/v2 hold the segment as the package itself writes it.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
from waymo_open_dataset import dataset_pb2
from waymo_open_dataset.utils import frame_utils
from waymo_open_dataset.v2.perception.compat_v1 import box, context, interfaces, lidar, pose, segmentation


def save_arrays(frame, path):
    images, projections, labels, poses = frame_utils.parse_range_image_and_camera_projection(frame)
    clouds = []
    classes = []
    for return_index in range(2):
        clouds += frame_utils.convert_range_image_to_point_cloud(frame, images, projections, poses, return_index, True)[
            0
        ]
        if labels:
            has_return = np.reshape(images[1][return_index].data, (-1, 4))[:, 0] > 0
            classes.append(np.reshape(labels[1][return_index].data, (-1, 2))[has_return])
    fields = ("center_x", "center_y", "center_z", "length", "width", "height", "heading")
    boxes = [
        [getattr(label.box, name) for name in fields]
        + [label.type, label.detection_difficulty_level, label.num_lidar_points_in_box]
        + [label.metadata.speed_x, label.metadata.speed_y]
        for label in frame.laser_labels
    ]
    label_arrays = {"labels": np.concatenate(classes)} if classes else {}
    np.savez(path, points=np.concatenate(clouds), boxes=np.reshape(boxes, (-1, 12)), **label_arrays)


def extract_components(frame, is_first_frame):
    yield "vehicle_pose", pose.VehiclePoseFrameExtractor()(interfaces.FrameComponentSrc(frame))
    for laser in frame.lasers:
        source = interfaces.LiDARComponentSrc(frame, laser)
        yield "lidar", lidar.LiDARComponentExtractor()(source)
        yield "lidar_pose", lidar.LiDARPoseComponentExtractor()(source)
        yield "lidar_segmentation", segmentation.LiDARSegmentationLabelComponentExtractor()(source)
    for label in frame.laser_labels:
        yield "lidar_box", box.LiDARBoxComponentExtractor()(interfaces.LiDARLabelComponentSrc(frame, label))
    for calibration in frame.context.laser_calibrations if is_first_frame else ():
        source = interfaces.LiDARCalibrationComponentSrc(frame, calibration)
        yield "lidar_calibration", context.LiDARCalibrationComponentExtractor()(source)


def main(record, output_directory):
    rows = defaultdict(list)
    (output_directory / "v1" / "training").mkdir(parents=True)
    with tf.io.TFRecordWriter(str(output_directory / "v1" / "training" / record.name)) as writer:
        for frame_index, data in enumerate(tf.data.TFRecordDataset(str(record))):
            frame = dataset_pb2.Frame.FromString(data.numpy())
            writer.write(frame.SerializeToString())
            save_arrays(frame, output_directory / f"{frame_index}.npz")
            for name, component_rows in extract_components(frame, frame_index == 0):
                rows[name] += component_rows or []
    for name, component_rows in rows.items():
        (directory := output_directory / "v2" / "training" / name).mkdir(parents=True)
        table = pa.Table.from_pylist([row.to_flatten_dict() for row in component_rows], component_rows[0].schema())
        pq.write_table(table, directory / f"{frame.context.name}.parquet")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
