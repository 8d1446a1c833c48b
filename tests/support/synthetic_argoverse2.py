"""Writes the street of `synthetic_datasets` as Argoverse 2 logs."""

import json

import numpy as np
import pyarrow as arrow
from PIL import Image
from scipy.spatial.transform import Rotation

from tests.support import synthetic_datasets as synthetic
from tests.support.synthetic_datasets import CITY_FROM_STREET, build_pose, transform_xyz

START_TIME_NS = 315966265259836001
EGO_FROM_CAMERA = np.array([[0, 0, 1, 1.6], [-1, 0, 0, 0], [0, -1, 0, 1.4], [0, 0, 0, 1.0]])
INTRINSICS = np.array([[100.0, 0, 48], [0, 100, 64], [0, 0, 1]])
IMAGE_SIZE = (128, 96)


def to_timestamp(time):
    return START_TIME_NS + round(time * 1e9)


def get_axle_pose(time):
    return synthetic.get_ego_pose(time) @ build_pose(z=0.33)


def write_feather(path, columns_or_rows):
    is_rows = isinstance(columns_or_rows, list)
    table = arrow.Table.from_pylist(columns_or_rows) if is_rows else arrow.table(columns_or_rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    with arrow.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)


def read_feather(path):
    return arrow.ipc.open_file(path.read_bytes()).read_all()


def write_image(path, color):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", IMAGE_SIZE[::-1], color).save(path)


def _to_pose_columns(matrix):
    values = [*Rotation.from_matrix(matrix[:3, :3]).as_quat(scalar_first=True), *matrix[:3, 3]]
    return dict(zip(["qw", "qx", "qy", "qz", "tx_m", "ty_m", "tz_m"], values, strict=True))


def _build_vector_map():
    def to_vertices(*corners):
        city_xyz = transform_xyz(CITY_FROM_STREET, [(*corner, 0) for corner in corners])
        return [dict(zip("xyz", vertex, strict=True)) for vertex in city_xyz.tolist()]

    lane = {
        "left_lane_boundary": to_vertices((-40, 0), (60, 0)),
        "left_lane_mark_type": "SOLID_YELLOW",
        "right_lane_boundary": to_vertices((-40, -3), (60, -3)),
        "right_lane_mark_type": "NONE",
    }
    crossing = {"edge1": to_vertices((20, -4), (20, 4)), "edge2": to_vertices((24, -4), (24, 4))}
    return {
        "drivable_areas": {"1": {"area_boundary": to_vertices((-40, -4), (60, -4), (60, 4), (-40, 4))}},
        "pedestrian_crossings": {"2": crossing},
        "lane_segments": {"3": lane},
    }


def _build_annotations(time):
    """The car, a bollard 20 m from the road, a pedestrian without points, and an object of an unscored category."""
    objects = [
        ("REGULAR_VEHICLE", synthetic.get_car_center(time), synthetic.CAR_SIZE, 100),
        ("BOLLARD", (10, 24, 0.5), (0.3, 0.3, 1.0), 5),
        ("PEDESTRIAN", (5, 3, 0.9), (0.6, 0.6, 1.8), 0),
        ("ANIMAL", (25, 6, 0.3), (0.8, 0.3, 0.6), 5),
    ]
    return [
        {"timestamp_ns": to_timestamp(time), "track_uuid": category.lower(), "category": category}
        | dict(zip(["length_m", "width_m", "height_m"], size, strict=True))
        | _to_pose_columns(np.linalg.inv(get_axle_pose(time)) @ build_pose(*center))
        | {"num_interior_pts": point_count}
        for category, center, size, point_count in objects
    ]


def _write_cameras(directory, frame_count):
    """Each sweep has a red image 20 ms after it, and a blue one 30 ms before it."""
    names = ["ring_front_center", "stereo_front_left"]
    extrinsics = [{"sensor_name": name} | _to_pose_columns(EGO_FROM_CAMERA) for name in names]
    extrinsics.append({"sensor_name": "up_lidar"} | _to_pose_columns(build_pose(x=1.3, z=1.6)))
    write_feather(directory / "calibration" / "egovehicle_SE3_sensor.feather", extrinsics)
    intrinsics = {"fx_px": 100.0, "fy_px": 100.0, "cx_px": 48.0, "cy_px": 64.0, "k1": -0.3, "k2": 0.1, "k3": 0.1}
    write_feather(
        directory / "calibration" / "intrinsics.feather",
        [{"sensor_name": name, "height_px": IMAGE_SIZE[0], "width_px": IMAGE_SIZE[1]} | intrinsics for name in names],
    )
    for name in names:
        for frame in range(frame_count):
            for offset, color in ((0.02, "red"), (-0.03, "blue")):
                write_image(directory / "sensors/cameras" / name / f"{to_timestamp(frame / 10 + offset)}.jpg", color)


def write_argoverse2(root, splits=("train", "val"), frame_count=3, cameras=False):
    """Write one log, named `SPLIT-log`, for each of `splits`."""
    for split in splits:
        directory = root / "sensor" / split / f"{split}-log"
        times = [frame / 10 for frame in range(frame_count)]
        for time in times:
            points = synthetic.generate_scan(time, get_axle_pose(time)).points
            columns = dict(zip("xyz", points.T.astype(np.float16), strict=False))
            columns["intensity"] = np.full(len(points), 51, np.uint8)
            write_feather(directory / "sensors" / "lidar" / f"{to_timestamp(time)}.feather", columns)
        poses = [
            {"timestamp_ns": to_timestamp(time)} | _to_pose_columns(CITY_FROM_STREET @ get_axle_pose(time))
            for time in np.arange(-5, 10 * frame_count) / 100
        ]
        write_feather(directory / "city_SE3_egovehicle.feather", poses)
        synthetic.write_file(directory / "map" / "log_map_archive_log.json", json.dumps(_build_vector_map()))
        if split != "test":
            write_feather(
                directory / "annotations.feather", [row for time in times for row in _build_annotations(time)]
            )
        if cameras:
            _write_cameras(directory, frame_count)
    return root
