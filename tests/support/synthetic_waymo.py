"""Generated Waymo segments in both formats, written without the reader's code. Needs only NumPy and pyarrow."""

import struct
import zlib

import numpy as np

START_TIMESTAMP = 1_550_000_000_000_000


def build_rigid_transform(roll, pitch, yaw, *translation):
    (a, b, c) = np.cos([roll, pitch, yaw])
    (x, y, z) = np.sin([roll, pitch, yaw])
    matrix = np.eye(4)
    matrix[:3, :3] = np.array([[c, -z, 0], [z, c, 0], [0, 0, 1]]) @ [[b, 0, y], [0, 1, 0], [-y, 0, b]]
    matrix[:3, :3] = matrix[:3, :3] @ [[1, 0, 0], [0, a, -x], [0, x, a]]
    matrix[:3, 3] = translation
    return matrix


def generate_segment(seed, frame_count=3, top=(8, 40), side=(5, 12)):
    """Calibrations and frames of random ranges. Only frame 1 has point labels, and frame 2 has no boxes."""
    rng = np.random.default_rng(seed)
    lasers = {}
    for laser in range(1, 6):
        extrinsic = build_rigid_transform(*rng.normal(0, 0.02, 2), rng.uniform(-3, 3), *rng.uniform(0, 2, 3))
        beams = np.sort(rng.uniform(-0.3, 0.04, top[0])).tolist() if laser == 1 else None
        lasers[laser] = {"mount": extrinsic, "beams": beams, "span": (-0.3, 0.04) if laser == 1 else (-1.5, 0.5)}
    frames = []
    for frame_index in range(frame_count):
        pose_vector = np.array([0.02, -0.03, np.pi / 2 + 0.05 * frame_index, 30, -20 + frame_index, 5])
        images = {}
        for laser, return_index in np.ndindex(5, 2):
            size = side if laser else top
            values = np.round(rng.uniform(0.01, 1, (*size, 4)) * [70, 3, 1, 0], 2)
            values[..., 3] = np.where(rng.random(size) < 0.05 * (frame_index == 1), 1, -1)
            values[rng.random(size) > (0.9, 0.1, 0.05, 0.01)[2 * (laser > 0) + return_index]] = -1
            images[laser + 1, return_index] = values.astype(np.float32)
        labels = [rng.integers([-1, 0], [4, 23], (*top, 2)).astype(np.int32) for _ in range(2)]
        boxes = [  # id, type, difficulty, points, geometry, speed
            ("car", 1, 0, 50, [10 + frame_index, 2, 1, 4.5, 2, 1.6, 0.3], [0, 3]),
            ("walker", 2, 2, 9, [5, -4, 0.9, 0.8, 0.7, 1.8, -2], [1, 0]),
            ("sign", 3, 0, 0, [8, 8, 3, 0.1, 0.6, 0.6, 0], [0, 0]),
            ("rider", 4, 0, 4, [-9, 3, 1, 1.8, 0.8, 1.7, 1], None),
            ("hidden", 1, 0, 0, [40, 3, 1, 4, 2, 1.5, 1], [0, 0]),
        ]
        frames.append(
            {
                "time": START_TIMESTAMP + 100_000 * frame_index,
                "pose": build_rigid_transform(*pose_vector),
                "poses": (pose_vector + np.linspace(-1, 1, top[1])[:, None] * [0.01, 0.01, 0.03, 0.1, 0.5, 0])
                .astype(np.float32)[None]
                .repeat(top[0], axis=0),
                "images": images,
                "labels": labels if frame_index == 1 else None,
                "boxes": [] if frame_index == 2 else boxes,
            }
        )
    return lasers, frames


def encode_varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_field(field_number, *values):
    """Each value as a field: an int as a varint, a float as a double, and bytes with their length."""
    encoded = b""
    for value in values:
        if isinstance(value, bytes):
            encoded += encode_varint(field_number * 8 + 2) + encode_varint(len(value)) + value
        elif isinstance(value, float):
            encoded += encode_varint(field_number * 8 + 1) + struct.pack("<d", value)
        else:
            encoded += encode_varint(field_number * 8) + encode_varint(value)
    return encoded


def encode_matrix(values):
    data = values.tobytes() if values.dtype == np.float32 else b"".join(map(encode_varint, values.ravel().tolist()))
    return zlib.compress(encode_field(1, data) + encode_field(2, encode_field(1, *values.shape)))


def encode_frame(name, lasers, frame):
    camera_calibrations, camera_images = frame.get(
        "encoded_cameras", (b"", encode_field(4, encode_field(2, bytes(300))))
    )
    context = encode_field(1, name.encode()) + camera_calibrations
    for laser, calibration in lasers.items():
        beams = (
            encode_field(2, *calibration["beams"] or ())
            + encode_field(3, calibration["span"][0])
            + encode_field(4, calibration["span"][1])
        )
        context += encode_field(
            3, encode_field(1, laser) + beams + encode_field(5, encode_field(1, *calibration["mount"].ravel()))
        )
    message = (
        encode_field(1, context)
        + encode_field(2, frame["time"])
        + encode_field(3, encode_field(1, *frame["pose"].ravel()))
    )
    message += camera_images
    for laser in lasers:
        returns = b""
        for return_index in range(2):
            values = frame["images"][laser, return_index]
            image = encode_field(2, encode_matrix(values)) + encode_field(
                3, encode_matrix(np.zeros((*values.shape[:2], 6), np.int32))
            )
            image += encode_field(4, encode_matrix(frame["poses"])) if (laser, return_index) == (1, 0) else b""
            image += (
                encode_field(6, encode_matrix(frame["labels"][return_index])) if laser == 1 and frame["labels"] else b""
            )
            returns += encode_field(2 + return_index, image)
        message += encode_field(5, encode_field(1, laser) + returns)
    for track, box_type, difficulty, points, geometry, speed in frame["boxes"]:
        box = b"".join(map(encode_field, (1, 2, 3, 5, 4, 6, 7), map(float, geometry)))
        label = encode_field(1, box) + (
            encode_field(2, b"".join(map(encode_field, range(1, 7), map(float, [*speed, 0, 0, 0, 0]))))
            if speed
            else b""
        )
        message += encode_field(
            6,
            label
            + encode_field(3, box_type)
            + encode_field(4, track.encode())
            + encode_field(5, difficulty)
            + encode_field(7, points),
        )
    return message


def compute_masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def write_v1_segment(directory, name, lasers, frames):
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"segment-{name}_with_camera_labels.tfrecord"
    with path.open("wb") as file:
        for frame in frames:
            message = encode_frame(name, lasers, frame)
            for part in (struct.pack("<Q", len(message)), message):
                file.write(part + compute_masked_crc(part))
    return path


def write_v2_segment(directory, name, lasers, frames, **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write_component(component, prefix, columns, rows):
        table = {"key.segment_context_name": pa.array([name] * len(rows), pa.string())}
        for column_index, (column, arrow_type) in enumerate(columns.items()):
            column_name = column if column.startswith("key.") else f"[{prefix}Component].{column}"
            table[column_name] = pa.array([row[column_index] for row in rows], arrow_type)
        (directory / component).mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(table), directory / component / f"{name}.parquet", **options)

    timestamp_column = {"key.frame_timestamp_micros": pa.int64()}
    laser_column = {"key.laser_name": pa.int8()}
    float64 = pa.float64()

    def write_images(component, prefix, arrow_type, return_count, rows):
        columns = timestamp_column | laser_column
        for number in range(1, return_count + 1):
            columns[f"range_image_return{number}.values"] = pa.list_(arrow_type)
            columns[f"range_image_return{number}.shape"] = pa.list_(pa.int32())
        flattened_rows = [
            (
                *row[:2],
                *(
                    part
                    for image in row[2:]
                    for part in ((None, None) if image is None else (image.ravel(), image.shape))
                ),
            )
            for row in rows
        ]
        write_component(component, prefix, columns, flattened_rows)

    rows = [
        (frame["time"], laser_id, frame["images"][laser_id, 0], frame["images"].get((laser_id, 1)))
        for frame in frames
        for laser_id in lasers
    ]
    write_images("lidar", "LiDAR", pa.float32(), 2, rows[::-1])
    write_images("lidar_pose", "LiDARPose", pa.float32(), 1, [(frame["time"], 1, frame["poses"]) for frame in frames])
    rows = [(frame["time"], 1, *frame["labels"]) for frame in frames if frame["labels"]]
    write_images("lidar_segmentation", "LiDARSegmentationLabel", pa.int32(), 2, rows)
    columns = timestamp_column | {"world_from_vehicle.transform": pa.list_(float64, 16)}
    write_component(
        "vehicle_pose", "VehiclePose", columns, [(frame["time"], frame["pose"].ravel()) for frame in frames]
    )
    columns = laser_column | {
        "extrinsic.transform": pa.list_(float64, 16),
        "beam_inclination.values": pa.list_(float64),
    }
    columns |= {"beam_inclination.min": float64, "beam_inclination.max": float64}
    rows = [
        (laser_id, calibration["mount"].ravel(), calibration["beams"], *calibration["span"])
        for laser_id, calibration in lasers.items()
    ]
    write_component("lidar_calibration", "LiDARCalibration", columns, rows)
    columns = timestamp_column | {
        "key.laser_object_id": pa.string(),
        "type": pa.int8(),
        "difficulty_level.detection": pa.int8(),
    }
    columns |= {"num_lidar_points_in_box": pa.int64()}
    columns |= {f"box.{part}.{axis}": float64 for part in ("center", "size") for axis in "xyz"}
    columns |= dict.fromkeys(["box.heading", "speed.x", "speed.y"], float64)
    rows = [
        (frame["time"], track, box_type, difficulty or None, points, *geometry, *(speed or (None, None)))
        for frame in frames
        for track, box_type, difficulty, points, geometry, speed in frame["boxes"]
    ]
    write_component("lidar_box", "LiDARBox", columns, rows)
    return directory / "lidar" / f"{name}.parquet"
