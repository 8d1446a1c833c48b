"""Scores a submission with Waymo's own package, in its environment: `waymo_submission_official.py DATA SUBMISSION`.

The last line printed is a JSON object: AP and APH by breakdown, and the classes of each label image.
"""

import json
import sys
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf
from waymo_open_dataset import dataset_pb2
from waymo_open_dataset.metrics.ops import py_metrics_ops
from waymo_open_dataset.metrics.python import config_util_py
from waymo_open_dataset.protos import breakdown_pb2, metrics_pb2, segmentation_metrics_pb2


def get_box_geometry(labels):
    fields = ("center_x", "center_y", "center_z", "length", "width", "height", "heading")
    return np.array([[getattr(label.box, field) for field in fields] for label in labels], np.float32)


def evaluate_detection(frames, path):
    frame_index_by_key = {(frame.context.name, frame.timestamp_micros): index for index, frame in enumerate(frames)}
    predictions = metrics_pb2.Objects.FromString(path.read_bytes()).objects
    pairs = [(index, label) for index, frame in enumerate(frames) for label in frame.laser_labels]
    gt_frames, gt_labels = zip(*(pair for pair in pairs if pair[1].num_lidar_points_in_box > 0), strict=True)
    levels = [label.detection_difficulty_level or 1 + (label.num_lidar_points_in_box <= 5) for label in gt_labels]
    config = metrics_pb2.Config(
        breakdown_generator_ids=[breakdown_pb2.Breakdown.OBJECT_TYPE, breakdown_pb2.Breakdown.RANGE],
        difficulties=[metrics_pb2.Difficulty(levels=[1, 2])] * 2,
        matcher_type="TYPE_HUNGARIAN",
        iou_thresholds=[0, 0.7, 0.5, 0.5, 0.5],
        box_type="TYPE_3D",
        score_cutoffs=[step * 0.01 for step in range(101)],
    )
    ap, aph, *_ = py_metrics_ops.detection_metrics(
        prediction_bbox=get_box_geometry([prediction.object for prediction in predictions]),
        prediction_type=np.array([prediction.object.type for prediction in predictions], np.uint8),
        prediction_score=np.array([prediction.score for prediction in predictions], np.float32),
        prediction_frame_id=np.array(
            [
                frame_index_by_key[prediction.context_name, prediction.frame_timestamp_micros]
                for prediction in predictions
            ]
        ),
        prediction_overlap_nlz=np.array([prediction.overlap_with_nlz for prediction in predictions]),
        ground_truth_bbox=get_box_geometry(gt_labels),
        ground_truth_type=np.array([label.type for label in gt_labels], np.uint8),
        ground_truth_frame_id=np.array(gt_frames),
        ground_truth_difficulty=np.array(levels, np.uint8),
        config=config.SerializeToString(),
    )
    names = config_util_py.get_breakdown_names_from_config(config)
    return dict(zip(names, np.column_stack([ap, aph]).tolist(), strict=True))


def read_segmentation(path):
    images = []
    for frame in segmentation_metrics_pb2.SegmentationFrameList.FromString(path.read_bytes()).frames:
        (laser,) = frame.segmentation_labels
        assert laser.name == dataset_pb2.LaserName.TOP
        for image in (laser.ri_return1, laser.ri_return2):
            matrix = dataset_pb2.MatrixInt32.FromString(zlib.decompress(image.segmentation_label_compressed))
            classes = np.reshape(matrix.data, matrix.shape.dims)[..., 1]
            images.append([frame.context_name, frame.frame_timestamp_micros, classes.tolist()])
    return images


if __name__ == "__main__":
    data, submission_directory = map(Path, sys.argv[1:])
    records = tf.data.TFRecordDataset(sorted(map(str, data.rglob("*.tfrecord"))))
    frames = [dataset_pb2.Frame.FromString(record.numpy()) for record in records]
    print(
        json.dumps(
            {
                "detection": evaluate_detection(frames, submission_directory / "detection.bin"),
                "images": read_segmentation(submission_directory / "segmentation.bin"),
            }
        )
    )
