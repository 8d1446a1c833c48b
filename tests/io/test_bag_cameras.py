"""Camera images in ROS 1 and ROS 2 recordings. Each image has a marker where the world point `TARGET` appears."""

import io
import tracemalloc

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("rosbags")

from lidarpan.errors import InputError
from lidarpan.io.bags.camera_topics import find_camera_topics
from lidarpan.io.bags.cameras import BagCameras
from lidarpan.io.bags.reader import Bag
from lidarpan.io.bags.storage import Topic
from tests.support.marker_images import compute_marker_error, project_brown_conrady, render_marker
from tests.support.ros_recordings import RecordingBuilder

SIZE = (120, 160)
K = [[100, 0, 82], [0, 104, 58], [0, 0, 1]]
TARGET = np.array([9.0, 3.0, -1.0])
POINTS = np.array([[*TARGET, 0.5]] * 4, np.float32)
OPTICAL_XYZW = (-0.5, 0.5, -0.5, 0.5)


def to_optical(xyz):
    """The camera is at (0.5, 0.2, -0.3) in the LiDAR's frame, and looks along +x."""
    return np.array([0.2 - xyz[1], -0.3 - xyz[2], xyz[0] - 0.5])


def render_view(xyz, size=SIZE, intrinsics=(100, 104, 82, 58), distortion=()):
    return render_marker(size, project_brown_conrady(xyz, *intrinsics, *distortion), sigma=3)


IMAGE = render_view(to_optical(TARGET))


def start_recording(container_format="ros1"):
    builder = RecordingBuilder(container_format)
    builder.add_transform(0, "base_link", "lidar", (1, 0, 2, 0), "/tf_static")
    return builder.add_transform(0, "base_link", "optical", (1.5, 0.2, 1.7), "/tf_static", OPTICAL_XYZW)


def iterate_cameras(path, **options):
    with Bag(path) as bag:
        reader = BagCameras(bag, find_camera_topics(bag.topics, (), path), {}, **options)
        yield from map(reader.read_cameras, bag.clouds())


def read_only_camera(builder, directory, **options):
    ((camera,),) = iterate_cameras(builder.add_cloud(0, POINTS).save(directory), **options)
    return camera


@pytest.mark.parametrize("container_format", ["ros1-lz4", "db3", "mcap"])
def test_nearest_image_is_paired_and_compensated_for_ego_motion(container_format, tmp_path):
    builder = start_recording(container_format).add_camera_info(0, "/front/camera_info", SIZE, K)
    velocity = np.array([10.0, -15, 0])
    for time in (-1, 0, 1):
        builder.add_transform(time, "odom", "base_link", (*(velocity * time), 0))
    for time in (0, 0.1, 0.6):  # the clouds are written first, and the last has no image
        builder.add_cloud(time, POINTS)
    for index, time in enumerate((-0.06, 0.04, 0.13, 0.25)):
        image = render_view(to_optical(TARGET - velocity * time))
        image[..., 2] = index
        builder.add_image(time, "/front/image_raw", image)
    path = builder.save(tmp_path)
    (first,), (second,), third = iterate_cameras(path)
    assert (first.name, first.image[0, 0, 2], second.image[0, 0, 2], third) == ("front", 1, 2, ())
    assert compute_marker_error(first, TARGET) < 0.1
    assert compute_marker_error(second, TARGET - velocity * 0.1) < 0.1
    assert compute_marker_error(next(iterate_cameras(path, compensate_motion=False))[0], TARGET) > 5


def test_raw_image_is_undistorted_with_region_of_interest_and_binning(tmp_path):
    distortion = (-0.4, 0.1, 0.01, -0.005, 0)
    builder = start_recording("db3")
    full_k = [[200, 0, 204], [0, 312, 204], [0, 0, 1]]
    builder.add_camera_info(0, "/camera_info", (480, 640), full_k, distortion, binning=(2, 3), roi=(40, 30, 360, 320))
    builder.add_image(0, "/image_raw", render_view(to_optical(TARGET), distortion=distortion))
    assert compute_marker_error(read_only_camera(builder, tmp_path), TARGET) < 0.2


def test_rectified_compressed_image_uses_r_and_p_at_reduced_size(tmp_path):
    rotation = np.array([[0.96, 0, 0.28], [0, 1, 0], [-0.28, 0, 0.96]])
    projection = [[90, 0, 80, -45], [0, 90, 60, 0], [0, 0, 1, 0]]  # a baseline of 0.5 m
    image = render_view(rotation @ to_optical(TARGET) - (0.5, 0, 0), intrinsics=(90, 90, 80, 60))
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    builder = start_recording().add_camera_info(0, "/right/camera_info", SIZE, K, (-0.4, 0, 0, 0), rotation, projection)
    builder.add_compressed_image(0, "/right/image_rect_color/compressed", file.getvalue())
    camera = read_only_camera(builder, tmp_path, min_width=80)
    assert camera.image_size == (60, 80) and compute_marker_error(camera, TARGET) < 0.2


def test_changed_camera_info_applies_from_its_stamp(tmp_path):
    builder = start_recording()
    for time, focal_length in ((0, 100), (1, 150)):
        builder.add_cloud(time, POINTS)
        builder.add_image(time, "/image", render_view(to_optical(TARGET), SIZE, (focal_length, 104, 82, 58)))
        builder.add_camera_info(time, "/camera_info", SIZE, [[focal_length, 0, 82], *K[1:]])
    errors = [compute_marker_error(camera, TARGET) for (camera,) in iterate_cameras(builder.save(tmp_path))]
    assert len(errors) == 2 and max(errors) < 0.1


def test_every_encoding_gives_rgb(tmp_path):
    red, green, blue = color = (200, 120, 40)

    def fill(values, dtype=np.uint8):
        return np.tile(np.array(values), (4, 6, 1)).astype(dtype)

    cases = [
        ("rgb8", fill(color), color),
        ("bgr8", fill(color[::-1]), color),
        ("8UC3", fill(color[::-1]), color),
        ("rgba8", fill([*color, 9]), color),
        ("bgra16", fill(np.array([blue, green, red, 9]) * 256 + 7, "<u2"), color),
        ("rgb16", fill(np.array(color) * 256 + 7, ">u2"), color),
        ("mono8", fill([77]), (77,) * 3),
        ("mono16", fill([77 * 256 + 3], ">u2"), (77,) * 3),
        ("bayer_rggb8", np.tile(np.uint8([[red, green], [green, blue]]), (2, 3)), color),
        ("bayer_gbrg16", np.tile(np.uint16([[green, blue], [red, green]]) * 256, (2, 3)), color),
        ("yuv422", np.tile(np.uint8([[90, 81], [240, 81]]), (4, 3, 1)), (254, 0, 0)),  # BT.601's red
        ("yuv422_yuy2", np.tile(np.uint8([[41, 240], [41, 110]]), (4, 3, 1)), (0, 0, 255)),
    ]
    builder = start_recording().add_camera_info(0, "/camera_info", (4, 6), [[5, 0, 3], [0, 5, 2], [0, 0, 1]])
    for index, (encoding, pixels, _) in enumerate(cases):
        builder.add_cloud(index, POINTS).add_image(index, "/image", pixels, encoding, padding=index % 3)
    for (encoding, _, expected), (camera,) in zip(cases, iterate_cameras(builder.save(tmp_path)), strict=True):
        np.testing.assert_allclose(camera.image, np.broadcast_to(expected, (4, 6, 3)), atol=1, err_msg=encoding)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no_info", r"drive\.bag: /front/image_raw has no calibration"),
        ("uncalibrated", r"drive\.bag, /front/camera_info: K is .* not calibrated"),
        ("no_transform", r"drive\.bag: no transform joins 'optical', the frame of /front/image_raw, to 'lidar'"),
        ("size", r"drive\.bag, /front/image_raw: the image has 160×120 pixels.*/front/camera_info is for 320×240"),
        ("encoding", r"drive\.bag, /front/image_raw: the encoding '32FC1' is not supported"),
        ("truncated", r"drive\.bag, /front/image_raw: 57,600 bytes .* cannot hold 160×120 pixels"),
    ],
)
def test_invalid_camera_is_an_error_that_names_file_and_topic(fault, message, tmp_path):
    builder = RecordingBuilder() if fault == "no_transform" else start_recording()
    if fault != "no_info":
        size = (240, 320) if fault == "size" else SIZE
        builder.add_camera_info(0, "/front/camera_info", size, np.multiply(K, fault != "uncalibrated"))
    builder.add_image(0, "/front/image_raw", IMAGE, {"encoding": "32FC1", "truncated": "rgba8"}.get(fault, "rgb8"))
    with pytest.raises(InputError, match=message):
        read_only_camera(builder, tmp_path)


def test_one_color_topic_is_selected_for_each_namespace(tmp_path):
    names = ["/a/image_raw", "/a/image_rect", "/a/image_rect_color", "/depth/image_raw", "/ouster/range_image"]
    topics = [Topic(name, "sensor_msgs/Image", "cdr") for name in names]
    topics += [Topic(f"/{name}/image_raw/compressed", "sensor_msgs/CompressedImage", "cdr") for name in "ab"]
    topics.append(Topic("/b/camera_info", "sensor_msgs/CameraInfo", "cdr"))
    first, second = find_camera_topics(topics, (), tmp_path)
    assert (first.name, first.images.name, first.is_rectified, first.info) == ("a", "/a/image_rect_color", True, None)
    assert (second.name, second.is_rectified, second.info) == ("b", False, topics[-1])
    assert find_camera_topics(topics, [("front", "a/image_raw")], tmp_path)[0].name == "front"
    with pytest.raises(InputError, match=r"/c/image has no images.*/a/image_raw"):
        find_camera_topics(topics, [(None, "/c/image")], tmp_path)


def test_memory_is_bounded_and_an_invalid_stamp_loses_one_image(tmp_path):
    builder = start_recording().add_camera_info(0, "/camera_info", SIZE, K)
    for index in range(100):
        builder.add_image(index, "/image", IMAGE, stamp=5000 if index == 3 else None).add_cloud(index, POINTS)
    frames = iterate_cameras(builder.save(tmp_path))
    camera_counts = [len(next(frames))]
    tracemalloc.start()
    try:
        camera_counts += map(len, frames)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert camera_counts == [index != 3 for index in range(100)]
    assert peak_bytes < 15 * IMAGE.nbytes
