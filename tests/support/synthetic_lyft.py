"""Writes the street of `synthetic_datasets` as a Lyft Level 5 release."""

import json

import numpy as np

from lidarpan.metrics.lyft import CLASSES
from tests.support import synthetic_datasets as synthetic
from tests.support.synthetic_argoverse2 import EGO_FROM_CAMERA, IMAGE_SIZE, INTRINSICS, write_image
from tests.support.synthetic_datasets import CITY_FROM_STREET, _link_records, _to_pose_record, build_pose

EGO_FROM_LIDAR = build_pose(x=1.2, z=1.83, yaw=3.13, pitch=0.02)
CAMERA_TIME_OFFSET = -0.05


def write_lyft(root, scene_count=2, frame_count=3, tables="train_data", prefix="train_", cameras=False):
    """Write scenes at 5 Hz, with the sensor files in `prefix` + lidar and `prefix` + images.

    A test release has no annotation tables.
    """
    rows = {name: [] for name in ("scene", "sample", "sample_data", "ego_pose", "attribute")}
    rows["sensor"] = [{"token": "top", "channel": "LIDAR_TOP"}, {"token": "front", "channel": "CAM_FRONT"}]
    rows["calibrated_sensor"] = [
        {"token": "top", "sensor_token": "top", "camera_intrinsic": []} | _to_pose_record(EGO_FROM_LIDAR),
        {"token": "front", "sensor_token": "front", "camera_intrinsic": INTRINSICS.tolist()}
        | _to_pose_record(EGO_FROM_CAMERA),
    ]
    rows["log"] = [{"token": "log", "location": "Palo Alto"}]
    rows["category"] = [{"token": name, "name": name} for name in CLASSES]
    instances = []
    annotations = []
    for scene in (f"host-a{index:03}-{tables}" for index in range(scene_count)):
        rows["scene"].append({"token": scene, "name": scene, "log_token": "log"})
        instances.append({"token": scene, "category_token": "car"})
        scans = []
        track = []
        for frame in range(frame_count):
            time = frame / 5
            token = f"{scene}_{frame}"
            timestamp = 1556675185903083.2 + 1e6 * time
            rows["sample"].append({"token": token, "timestamp": timestamp, "scene_token": scene})
            points = synthetic.generate_scan(time, synthetic.get_ego_pose(time) @ EGO_FROM_LIDAR).points
            points = np.column_stack([points[:, :3], np.tile([100, 1], (len(points), 1))]).astype("<f4")
            synthetic.write_file(root / f"{prefix}lidar" / f"{token}.bin", points)
            if cameras:
                write_image(root / f"{prefix}images" / f"{token}.jpeg", "red")
            records = []
            for sensor, offset, file_name in [
                ("top", 0, f"lidar/{token}.bin"),
                ("front", CAMERA_TIME_OFFSET, f"images/{token}.jpeg"),
            ]:
                ego_pose = _to_pose_record(CITY_FROM_STREET @ synthetic.get_ego_pose(time + offset))
                rows["ego_pose"].append({"token": file_name, "timestamp": timestamp} | ego_pose)
                records.append(
                    {"token": file_name, "sample_token": token, "ego_pose_token": file_name, "filename": file_name}
                    | {"calibrated_sensor_token": sensor, "timestamp": timestamp, "is_key_frame": True}
                )
            scans.append(records[0])
            rows["sample_data"].append(records[1] | {"prev": "", "height": IMAGE_SIZE[0], "width": IMAGE_SIZE[1]})
            track.append(
                {"token": token, "sample_token": token, "instance_token": scene, "attribute_tokens": []}
                | {"size": [2, 4, 1.5], "num_lidar_pts": -1, "num_radar_pts": 0}
                | _to_pose_record(CITY_FROM_STREET @ build_pose(*synthetic.get_car_center(time)))
            )
        rows["sample_data"] += _link_records(scans)
        annotations += _link_records(track)
    if "test" not in tables:
        rows |= {"instance": instances, "sample_annotation": annotations}
    for name, table in rows.items():
        synthetic.write_file(root / tables / f"{name}.json", json.dumps(table))
    return root
