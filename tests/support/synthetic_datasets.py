"""Writers of small synthetic datasets in the real on-disk layouts.

Each records the same street: a road along global x with a sidewalk on its left, a wall beyond that, and a car that
drives along the road. The sensor translates and rotates, so only a correct reader recovers the street's coordinates.
"""

import json
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

ROAD, SIDEWALK, WALL, CAR = range(4)
CAR_SIZE = np.array([4.0, 2.0, 1.5])
CAR_SPEED = 2.0
WALL_Y = 8.2


def build_pose(x=0.0, y=0.0, z=0.0, yaw=0.0, pitch=0.0, roll=0.0):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("ZYX", [yaw, pitch, roll]).as_matrix()
    matrix[:3, 3] = (x, y, z)
    return matrix


def transform_xyz(matrix, xyz):
    return np.asarray(xyz)[..., :3] @ matrix[:3, :3].T + matrix[:3, 3]


def get_ego_pose(time):
    return build_pose(x=5 * time, y=0.2 * time, yaw=0.1 + 0.2 * time)


def get_car_center(time):
    return np.array([15 + CAR_SPEED * time, -2.0, CAR_SIZE[2] / 2])


@dataclass
class SyntheticScan:
    points: np.ndarray
    """(N, 4) in the sensor's frame, with intensity 0.5."""
    class_ids: np.ndarray


def generate_scan(time, global_from_sensor):
    rng = np.random.default_rng(round(time * 1000))
    class_points = [
        rng.uniform((-10, -4, 0), (30, 4, 0), (1500, 3)),
        rng.uniform((-10, 4.5, 0), (30, 7.5, 0), (600, 3)),
        rng.uniform((-10, WALL_Y, 0.2), (30, WALL_Y, 3), (300, 3)),
        get_car_center(time) + rng.uniform((-0.45, -0.45, -0.3), 0.45, (100, 3)) * CAR_SIZE,
    ]
    class_points[0] = class_points[0][
        (np.abs(class_points[0] - get_car_center(time))[:, :2] > CAR_SIZE[:2] / 2 + 0.5).any(axis=1)
    ]
    xyz = transform_xyz(np.linalg.inv(global_from_sensor), np.concatenate(class_points))
    points = np.column_stack([xyz, np.full(len(xyz), 0.5)]).astype("<f4")
    return SyntheticScan(points, np.repeat(np.arange(4), list(map(len, class_points))))


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    elif path.suffix == ".npy":
        np.save(path, content)
    else:
        content.tofile(path)


def _format_row(values):
    return " ".join(f"{value:.14g}" for value in np.ravel(values))


EGO_FROM_VELODYNE = build_pose(z=1.73)
CAMERA_FROM_LIDAR = np.array([[0, -1, 0, 0], [0, 0, -1, -0.08], [1, 0, 0, -0.27], [0, 0, 0, 1.0]])
P2 = np.array([[720, 0, 610, 45], [0, 720, 173, 0], [0, 0, 1, 0.0]])
_RECTIFICATION = build_pose(yaw=0.01, pitch=-0.02)


def get_velodyne_pose(frame):
    return get_ego_pose(frame / 10) @ EGO_FROM_VELODYNE


def write_semantickitti(root, sequences=("00", "08", "11"), frame_count=3):
    for sequence in sequences:
        directory = root / "dataset" / "sequences" / sequence
        poses = []
        for frame in range(frame_count):
            scan = generate_scan(frame / 10, get_velodyne_pose(frame))
            write_file(directory / "velodyne" / f"{frame:06}.bin", scan.points)
            if int(sequence) <= 10:
                raw_labels = np.array([40, 48, 50, 252 | 7 << 16], "<u4")[scan.class_ids]
                raw_labels[:50] = 60
                write_file(directory / "labels" / f"{frame:06}.label", raw_labels)
            first_from_lidar = np.linalg.inv(get_velodyne_pose(0)) @ get_velodyne_pose(frame)
            poses.append(_format_row((CAMERA_FROM_LIDAR @ first_from_lidar @ np.linalg.inv(CAMERA_FROM_LIDAR))[:3]))
        write_file(directory / "poses.txt", "\n".join(poses))
        write_file(directory / "times.txt", "\n".join(str(0.104 * frame) for frame in range(frame_count)))
        write_file(directory / "calib.txt", f"P2: {_format_row(P2)}\nTr: {_format_row(CAMERA_FROM_LIDAR[:3])}\n")
    return root


def _format_kitti_labels(frame):
    """The car, a van on the left, and a DontCare region 20 pixels high."""
    bottom_center = get_car_center(frame / 10) * [1, 1, 0]
    location = transform_xyz(CAMERA_FROM_LIDAR @ np.linalg.inv(get_velodyne_pose(frame)), bottom_center)
    ego_yaw = Rotation.from_matrix(get_velodyne_pose(frame)[:3, :3]).as_euler("ZYX")[0]
    return [
        f"Car 0.00 0 0.0 700 170 850 260 {_format_row(CAR_SIZE[::-1])} {_format_row(location)} {ego_yaw - np.pi / 2}",
        "Van 0.00 1 0.0 100 150 200 220 2.2 1.9 5.0 -20 1.65 35 0.0",
        "DontCare -1 -1 -10 590 170 630 190 -1 -1 -1 -1000 -1000 -1000 -10",
    ]


def _format_kitti_calibration(rectify_key, extrinsic_key):
    extrinsic = np.linalg.inv(_RECTIFICATION) @ CAMERA_FROM_LIDAR
    return (
        f"P2: {_format_row(P2)}\n"
        f"{rectify_key} {_format_row(_RECTIFICATION[:3, :3])}\n"
        f"{extrinsic_key} {_format_row(extrinsic[:3])}\n"
    )


def write_kitti(root, frame_count=12, image_sets=True):
    for subset, count in (("training", frame_count), ("testing", 2)):
        for frame in range(count):
            write_file(
                root / subset / "velodyne" / f"{frame:06}.bin",
                generate_scan(frame / 10, get_velodyne_pose(frame)).points,
            )
            write_file(
                root / subset / "calib" / f"{frame:06}.txt", _format_kitti_calibration("R0_rect:", "Tr_velo_to_cam:")
            )
            if subset == "training":
                write_file(root / subset / "label_2" / f"{frame:06}.txt", "\n".join(_format_kitti_labels(frame)) + "\n")
    for split, first in (("train", 0), ("val", 1)) if image_sets else ():
        write_file(
            root / "ImageSets" / f"{split}.txt", "\n".join(f"{frame:06}" for frame in range(first, frame_count, 2))
        )
    return root


def write_kitti_tracking(root, frame_count=3):
    lidar_from_imu = build_pose(x=-0.8, y=0.3, z=-0.8)
    directory = root / "training"
    for sequence in ("0000", "0001"):
        lines = []
        oxts = []
        for frame in range(frame_count):
            write_file(
                directory / "velodyne" / sequence / f"{frame:06}.bin",
                generate_scan(frame / 10, get_velodyne_pose(frame)).points,
            )
            lines += [
                f"{frame} {track} {line}" for track, line in zip((4, 9, -1), _format_kitti_labels(frame), strict=True)
            ]
            imu = get_velodyne_pose(frame) @ lidar_from_imu
            east, north = np.degrees(imu[:2, 3] / 6378137)
            angles = Rotation.from_matrix(imu[:3, :3]).as_euler("ZYX")[::-1]
            oxts.append(_format_row([49 + north, 8 + east / np.cos(np.radians(49)), imu[2, 3], *angles, *[0] * 24]))
        write_file(directory / "label_02" / f"{sequence}.txt", "\n".join(lines))
        write_file(directory / "oxts" / f"{sequence}.txt", "\n".join(oxts))
        calibration = (
            _format_kitti_calibration("R_rect", "Tr_velo_cam") + f"Tr_imu_velo {_format_row(lidar_from_imu[:3])}\n"
        )
        write_file(directory / "calib" / f"{sequence}.txt", calibration)
    return root


def write_folder_dataset(root, frame_count=5, boxes=True, point_labels=False):
    """With boxes alone, this is OpenPCDet's custom layout."""
    for frame in range(frame_count):
        scan = generate_scan(frame / 10, EGO_FROM_VELODYNE)
        write_file(root / "points" / f"{frame:06}.npy", scan.points)
        if boxes:
            center = get_car_center(frame / 10) - [0, 0, 1.73]
            write_file(
                root / "labels" / f"{frame:06}.txt", f"{_format_row(center)} {_format_row(CAR_SIZE)} 0.0 Vehicle\n"
            )
        if point_labels:
            write_file(root / "labels" / f"{frame:06}.npy", scan.class_ids)
    if point_labels:
        write_file(root / "classes.txt", "road\nsidewalk\nwall\nVehicle\n")
    write_file(root / "ImageSets" / "train.txt", "\n".join(f"{frame:06}" for frame in range(frame_count - 1)))
    write_file(root / "ImageSets" / "val.txt", f"{frame_count - 1:06}")
    return root


EGO_FROM_NUSCENES_LIDAR = build_pose(x=0.94, z=1.84, yaw=-np.pi / 2, pitch=0.01)
CITY_FROM_STREET = build_pose(x=1200, y=800, yaw=0.7)
"""From the street's frame to the city's."""
_CATEGORIES = {
    **{"noise": 0, "static_object.bicycle_rack": 13, "vehicle.car": 17, "human.pedestrian.adult": 2},
    **{"flat.driveable_surface": 24, "flat.sidewalk": 26, "static.manmade": 28},
}


def _to_pose_record(matrix):
    x, y, z, w = Rotation.from_matrix(matrix[:3, :3]).as_quat()
    return {"translation": matrix[:3, 3].tolist(), "rotation": [w, x, y, z]}


def _link_records(rows):
    tokens = ["", *(row["token"] for row in rows), ""]
    return [row | {"prev": tokens[index], "next": tokens[index + 2]} for index, row in enumerate(rows)]


def _build_city_map():
    nodes = []

    def add_nodes(*corners):
        for x, y, _ in transform_xyz(CITY_FROM_STREET, [(*corner, 0) for corner in corners]):
            nodes.append({"token": f"node{len(nodes)}", "x": x, "y": y})
        return [node["token"] for node in nodes[-len(corners) :]]

    def add_rectangle_nodes(x_min, x_max, y_min, y_max):
        return add_nodes((x_min, y_min), (x_max, y_min), (x_max, y_max), (x_min, y_max))

    areas = {"road": (-500, 500, -4, 4), "walkway": (-500, 500, 4, 8), "ped_crossing": (20, 24, -4, 4)}
    areas |= {"stop_line": (17, 19, -4, 0), "carpark_area": (0, 10, -20, -10)}
    polygons = [
        {"token": name, "exterior_node_tokens": add_rectangle_nodes(*area), "holes": []} for name, area in areas.items()
    ]
    polygons[0]["holes"] = [{"node_tokens": add_rectangle_nodes(-30, -20, -2, 2)}, {"node_tokens": []}]
    lines = [{"token": "center", "node_tokens": add_nodes((-15, 0), (10, 0), (500, 0))}]
    layers = {name: [{"token": name, "polygon_token": name}] for name in areas if name != "road"}
    layers |= {"drivable_area": [{"token": "drivable", "polygon_tokens": ["road"]}], "road_divider": []}
    layers |= {"lane_divider": [{"token": "divider", "line_token": "center"}]}
    return {"version": "1.3", "node": nodes, "polygon": polygons, "line": lines, **layers}


def write_nuscenes(
    root, scenes=("scene-0001", "scene-0003"), tables="v1.0-trainval", extras=(), keyframes=3, annotated=True
):
    """Keyframes 0.5 s apart with four sweeps between. `extras` may hold "lidarseg", "panoptic" and "map"."""
    rows = {name: [] for name in ("scene", "sample", "sample_data", "ego_pose", "instance", "sample_annotation")}
    rows |= {name: [] for name in extras if name != "map"}
    rows["sensor"] = [{"token": "top", "channel": "LIDAR_TOP"}, {"token": "front", "channel": "CAM_FRONT"}]
    rows["calibrated_sensor"] = [
        {"token": name, "sensor_token": name, **_to_pose_record(EGO_FROM_NUSCENES_LIDAR)} for name in ("top", "front")
    ]
    rows["log"] = [{"token": "log", "location": "boston-seaport"}]
    rows["category"] = [{"token": name, "name": name, "index": index} for name, index in _CATEGORIES.items()]
    rows["attribute"] = [{"token": "moving", "name": "vehicle.moving"}]
    for scene_index, scene in enumerate(scenes):
        rows["scene"].append({"token": scene, "name": scene, "log_token": "log"})
        scans = []
        samples = []
        objects = {"vehicle.car": [], "human.pedestrian.adult": [], "static_object.bicycle_rack": []}
        for step in range(5 * keyframes - 4):
            time = step / 10
            token = f"{scene}-scan{step}"
            is_key = step % 5 == 0
            timestamp = 1535639716000000 + scene_index * 10**8 + step * 10**5
            sample = f"{scene}-sample{-(-step // 5)}"
            file = f"{'samples' if is_key else 'sweeps'}/LIDAR_TOP/{scene}__LIDAR_TOP__{timestamp}.pcd.bin"
            scan = generate_scan(time, get_ego_pose(time) @ EGO_FROM_NUSCENES_LIDAR)
            ring = np.arange(len(scan.class_ids)) % 32
            write_file(root / file, np.column_stack([scan.points * [1, 1, 1, 255], ring]).astype("<f4"))
            rows["ego_pose"].append({"token": token, **_to_pose_record(CITY_FROM_STREET @ get_ego_pose(time))})
            scan_record = {
                "token": token,
                "sample_token": sample,
                "ego_pose_token": token,
                "calibrated_sensor_token": "top",
            }
            scans.append(scan_record | {"timestamp": timestamp, "is_key_frame": is_key, "filename": file})
            if not is_key:
                continue
            samples.append({"token": sample, "timestamp": timestamp, "scene_token": scene})
            image = {
                "token": f"{token}-image",
                "calibrated_sensor_token": "front",
                "filename": "samples/CAM_FRONT/a.jpg",
            }
            rows["sample_data"] += _link_records([scans[-1] | image])
            ids = np.array([24, 26, 28, 17], np.uint8)[scan.class_ids]
            if "lidarseg" in extras:
                write_file(root / (file := f"lidarseg/{tables}/{token}_lidarseg.bin"), ids)
                rows["lidarseg"].append({"token": token, "sample_data_token": token, "filename": file})
            if "panoptic" in extras:
                (root / "panoptic" / tables).mkdir(parents=True, exist_ok=True)
                file = f"panoptic/{tables}/{token}_panoptic.npz"
                np.savez_compressed(root / file, data=(1000 * ids.astype(int) + 3 * (ids == 17)).astype(np.uint16))
                rows["panoptic"].append({"token": token, "sample_data_token": token, "filename": file})
            box_specs = [
                (get_car_center(time), [2, 4, 1.5], 100),
                ((0, 30, 1), [0.6, 0.7, 1.8], 0),
                ((0, -30, 1), [2, 5, 1], 3),
            ]
            for (category, track), (center, size, point_count) in zip(objects.items(), box_specs, strict=True):
                box = {"token": f"{token}-{category}", "sample_token": sample, "instance_token": f"{scene}-{category}"}
                box |= {
                    "size": size,
                    "num_lidar_pts": point_count,
                    "num_radar_pts": 1,
                    **_to_pose_record(CITY_FROM_STREET @ build_pose(*center)),
                }
                if step == 0 or "rack" not in category:
                    track.append(box | {"attribute_tokens": ["moving"] * (category == "vehicle.car")})
        rows["sample_data"] += _link_records(scans)
        rows["sample"] += _link_records(samples)[::-1]
        for category, track in objects.items() if annotated else ():
            rows["instance"].append({"token": f"{scene}-{category}", "category_token": category})
            rows["sample_annotation"] += _link_records(track)
    for name, table in rows.items():
        write_file(root / tables / f"{name}.json", json.dumps(table))
    if "map" in extras:
        write_file(root / "maps" / "expansion" / "boston-seaport.json", json.dumps(_build_city_map()))
    return root
