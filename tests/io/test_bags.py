"""Clouds and poses from ROS recordings."""

import numpy as np
import pytest

from lidarpan.errors import InputError
from lidarpan.io.bags.parts import group_parts
from lidarpan.io.bags.paths import get_natural_sort_key, is_bag
from lidarpan.io.bags.reader import Bag
from tests.support.ros_recordings import CONTAINER_FORMATS, START_TIME, RecordingBuilder, build_pose_matrix


def generate_points(seed=0, count=600):
    rng = np.random.default_rng(seed)
    return np.column_stack([rng.uniform(-20, 20, (count, 3)), rng.random(count)]).astype(np.float32)


def build_drive(container_format, cloud_count, point_count=600):
    recording = RecordingBuilder(container_format)
    for index in range(cloud_count):
        recording.add_cloud(index / 10, generate_points(index, point_count))
    return recording


def read_clouds(path, **options):
    with Bag(path, **options) as bag:
        items = list(bag.clouds())
    errors = [str(item) for item in items if isinstance(item, InputError)]
    return [item for item in items if not isinstance(item, InputError)], errors


@pytest.mark.parametrize("container_format", CONTAINER_FORMATS)
def test_all_containers_yield_same_clouds(tmp_path, container_format):
    path = build_drive(container_format, 3).add_transform(0, "base", "lidar", (0, 0, 1, 0)).save(tmp_path / "a")
    path = path.parent.rename(tmp_path / "a #1? 100%") / path.name
    before = sorted(tmp_path.rglob("*"))
    with Bag(path) as bag:
        assert is_bag(path) and len(bag) == 3 and bag.topic.name == "/points"
        assert [cloud.message_index for cloud in bag.clouds(lambda index: index != 1)] == [0, 2]
        for index, cloud in enumerate(bag.clouds()):
            assert cloud.timestamp_ns == START_TIME * 10**9 + index * 10**8 and cloud.frame == "lidar"
            np.testing.assert_array_equal(cloud.scan.points[:, :4], generate_points(index))
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("container_format", ["ros1", "db3"])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(("row_count", "padding"), [(1, 0), (8, 0), (8, 13)])
def test_cloud_decoding_handles_padding_byte_order_and_rows(tmp_path, container_format, byte_order, row_count, padding):
    formats = [byte_order + code for code in ("u2", "f4", "f8", "f4", "u2", "f4")]
    names = ["ring", "z", "x", "y", "intensity", "time"]
    dtype = np.dtype({"names": names, "formats": formats, "offsets": [0, 3, 8, 16, 22, 25], "itemsize": 37})
    expected = generate_points()
    expected[:, 3] = np.arange(600) % 256
    expected[5, :3] = np.nan
    (cloud,), _ = read_clouds(
        RecordingBuilder(container_format)
        .add_cloud(0, expected, dtype=dtype, row_count=row_count, padding=padding)
        .save(tmp_path)
    )
    np.testing.assert_array_equal(cloud.scan.points[:, :3], expected[:, :3])
    np.testing.assert_allclose(cloud.scan.points[:, 3], expected[:, 3] / 255, rtol=1e-6)
    assert not cloud.scan.points[:, 4].any()


def test_intensity_scale_is_constant_across_recording(tmp_path):
    recording = RecordingBuilder()
    for index, gain in enumerate((0, 200, 1, 900)):
        recording.add_cloud(index, generate_points() * [1, 1, 1, gain])
    path = recording.save(tmp_path)
    for cloud, gain in zip(read_clouds(path)[0], (0, 200, 1, 900), strict=True):
        np.testing.assert_allclose(
            cloud.scan.points[:, 3], (generate_points()[:, 3] * gain / 255).clip(max=1), rtol=1e-5
        )
    np.testing.assert_allclose(
        read_clouds(path, intensity_max=900)[0][3].scan.points[:, 3], generate_points()[:, 3], rtol=1e-5
    )


def test_unstamped_cloud_uses_receive_time(tmp_path):
    (cloud,), _ = read_clouds(
        RecordingBuilder().add_cloud(2, generate_points(), stamped=False, row_step=0).save(tmp_path)
    )
    assert cloud.timestamp_ns == START_TIME * 10**9 + 2_030_000_000


def test_multiple_cloud_topics_require_topic_argument(tmp_path):
    path = (
        RecordingBuilder("mcap")
        .add_cloud(0, generate_points(1), "/front")
        .add_cloud(0, generate_points(2), "/rear")
        .save(tmp_path)
    )
    for topic, message in ((None, "`topic`: /front, /rear"), ("/top", "/top has no point clouds.*/front, /rear")):
        with pytest.raises(InputError, match=message):
            Bag(path, topic)
    np.testing.assert_array_equal(read_clouds(path, topic="rear")[0][0].scan.points[:, :4], generate_points(2))


@pytest.mark.parametrize(
    ("message_type", "hint"),
    [("velodyne_msgs/VelodyneScan", "velodyne_pointcloud"), ("ouster_ros/PacketMsg", "replay")],
)
def test_raw_packet_error_includes_conversion_hint(tmp_path, message_type, hint):
    with pytest.raises(InputError, match=f"raw packets.*/lidar_packets.*{hint}"):
        Bag(
            RecordingBuilder()
            .add_packets("/imu_packets", message_type)
            .add_packets("/lidar_packets", message_type)
            .save(tmp_path)
        )


@pytest.mark.parametrize("container_format", ["ros1", "mcap"])
def test_invalid_messages_are_reported_and_skipped(tmp_path, container_format):
    recording = (
        RecordingBuilder(container_format)
        .add_cloud(0, generate_points(), corrupt=lambda data: data[:50])
        .add_cloud(1, generate_points(), width=2**31)
    )
    recording.add_cloud(2, generate_points(), width=0).add_cloud(3, generate_points(), fields=[]).add_cloud(
        4, generate_points()
    )
    clouds, errors = read_clouds(recording.save(tmp_path))
    assert [cloud.message_index for cloud in clouds] == [4]
    for index, (error, cause) in enumerate(zip(errors, ("corrupt", "truncated", "empty", "named x"), strict=True)):
        assert f"message {index + 1} of /points" in error and cause in error


@pytest.mark.parametrize("container_format", ["ros1", "ros1-lz4", "ros1-mcap", "bare-mcap", "mcap", "bare-db3", "db3"])
def test_truncated_recording_yields_complete_messages(tmp_path, container_format):
    path = build_drive(container_format, 20, 20_000).save(tmp_path)
    file = max(path.iterdir(), key=lambda item: item.stat().st_size) if path.is_dir() else path
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    clouds, (error,) = read_clouds(path)
    assert 10 <= len(clouds) < 20 and "truncated" in error and file.name in error
    for index, cloud in enumerate(clouds):
        np.testing.assert_array_equal(cloud.scan.points[:, :4], generate_points(index, 20_000))
    for size in (0, 30):
        file.write_bytes(b"Not a recording. " * size)
        with pytest.raises(InputError, match=f"{file.name}: empty, or not the recording"):
            Bag(path)


@pytest.mark.parametrize("container_format", ["ros1-bz2", "ros1-mcap"])
def test_corrupt_chunk_loses_only_its_messages(tmp_path, container_format):
    path = build_drive(container_format, 7).save(tmp_path)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] + bytes(40) + data[len(data) // 2 + 40 :])
    clouds, (error,) = read_clouds(path)
    assert len(clouds) == 6 and "corrupt chunk" in error


def test_split_files_are_read_in_order(tmp_path):
    directory = tmp_path / "drive"
    directory.mkdir()
    for index in (10, 2, 0):
        RecordingBuilder("bare-db3").add_cloud(index, generate_points()).save(tmp_path / str(index)).rename(
            directory / f"drive_{index}.db3"
        )
    assert is_bag(directory) and [cloud.time - START_TIME for cloud in read_clouds(directory)[0]] == [0, 2, 10]
    (directory / "metadata.yaml").write_text("rosbag2_bagfile_information: {relative_file_paths: [drive_1.db3]}")
    clouds, (error,) = read_clouds(directory)
    assert len(clouds) == 3 and "drive_1.db3: this part is missing" in error


def test_natural_sort_key_orders_numbers_by_value():
    names = ["1700000000.05.pcd", "1700000000.1.pcd", "1700000000.25.pcd", "a.bin", "Scan2.bin", "scan10.bin"]
    assert sorted(names[2:] + names[1::-1], key=get_natural_sort_key) == names


SENSOR_MOUNT = (1.0, 0.2, 1.5, 0.5)


def compute_body_pose(time):
    """Return x, y, z and yaw at `time`. The yaw crosses pi, where the quaternion changes sign."""
    return 5e5 + 8 * time, -3 * time, 0.0, (3.0 + 0.4 * time + np.pi) % (2 * np.pi) - np.pi


@pytest.mark.parametrize("container_format", ["ros1", "db3"])
@pytest.mark.parametrize("source", ["tf", "odometry", "odometry of another frame"])
def test_poses_are_chained_and_interpolated(tmp_path, container_format, source):
    recording = (
        RecordingBuilder(container_format)
        .add_cloud(0, generate_points())
        .add_transform(-90, "/base_link", "/lidar", SENSOR_MOUNT, "/tf_static")
    )
    recording.add_transform(-90, "base_link", "imu", (0.0, 1.0, 0.0, 0.0), "/tf_static")
    for time in np.arange(11) / 10:
        if source == "tf":
            recording.add_transform(time, "odom", "base_link", compute_body_pose(time))
            recording.add_transform(time, "map", "odom", (100.0 * (time > 0.5), 0.0, 0.0, 0.0))
        elif source == "odometry":
            recording.add_odometry(time, "odom", "base_link", compute_body_pose(time))
        else:
            recording.add_odometry(
                time,
                "odom",
                "imu",
                (*(build_pose_matrix(*compute_body_pose(time)) @ [0, 1, 0, 1])[:3], compute_body_pose(time)[3]),
            )
    with Bag(recording.save(tmp_path)) as bag:
        trajectory = bag.read_trajectory("lidar")
    assert source.split()[0] in trajectory.source and not trajectory.mount_assumed
    for time in (-0.02, 0.0, 0.33, 0.77, 1.02):
        expected = build_pose_matrix(*compute_body_pose(time)) @ build_pose_matrix(*SENSOR_MOUNT)
        np.testing.assert_allclose(trajectory.get_pose(START_TIME + time), expected, atol=5e-3, rtol=0)
    assert trajectory.get_pose(START_TIME + 1.5) is None and trajectory.get_pose(3.0) is None


def test_static_tf_gives_no_trajectory_and_unlinked_odometry_assumes_mount(tmp_path):
    recording = RecordingBuilder().add_cloud(0, generate_points())
    for time in (0, 1):
        recording.add_transform(time, "world", "lidar", SENSOR_MOUNT)
    with Bag(recording.save(tmp_path, "mount")) as bag:
        assert bag.read_trajectory("lidar") is None
    recording.add_odometry(0, "odom", "base", compute_body_pose(0)).add_odometry(
        1, "odom", "base", compute_body_pose(1)
    )
    with Bag(recording.save(tmp_path, "odometry")) as bag:
        assert bag.read_trajectory("lidar").mount_assumed
        np.testing.assert_array_equal(bag.read_trajectory("odom").get_pose(START_TIME + 0.5), np.eye(4))


def test_real_ros1_mcap_is_read(real_data):
    clouds, errors = read_clouds(real_data / "user_files/ros/pointcloudset_test.mcap")
    assert not errors and [len(cloud.scan.points) for cloud in clouds] == [64 * 2048] * 2
    assert clouds[1].time - clouds[0].time == pytest.approx(0.1, abs=0.01)
    assert all(0 < cloud.scan.points[:, 3].mean() < 1 for cloud in clouds)


def test_intensity_does_not_depend_on_selected_clouds(tmp_path):
    recording = RecordingBuilder()
    for index, scale in enumerate((0, 255, 1)):
        recording.add_cloud(index / 10, generate_points() * [1, 1, 1, scale])
    with Bag(recording.save(tmp_path)) as bag:
        (cloud,) = bag.clouds(lambda index: index == 2)
    np.testing.assert_allclose(cloud.scan.points[:, 3], generate_points()[:, 3] / 255, rtol=0.02)


def test_last_static_transform_is_used(tmp_path):
    recording = RecordingBuilder().add_cloud(0, generate_points())
    recording.add_transform(0, "old_mount", "lidar", (9.0, 9.0, 9.0, 0.0), "/tf_static")
    recording.add_transform(0.1, "base", "lidar", (5.0, 5.0, 5.0, 0.0), "/tf_static")
    recording.add_transform(0.2, "base", "lidar", SENSOR_MOUNT, "/tf_static")
    for time in (0, 1):
        recording.add_transform(time, "odom", "base", compute_body_pose(time))
    with Bag(recording.save(tmp_path)) as bag:
        pose = bag.read_trajectory("lidar").get_pose(START_TIME)
    expected = build_pose_matrix(*compute_body_pose(0)) @ build_pose_matrix(*SENSOR_MOUNT)
    np.testing.assert_allclose(pose, expected, atol=1e-6, rtol=0)


def write_split_recording(directory, names, interval=0.2):
    """Write a part with two clouds for each of `names`, `interval` seconds apart. Only the first has /tf_static."""
    paths = []
    for index, name in enumerate(names):
        recording = RecordingBuilder()
        if index == 0:
            recording.add_transform(0, "base", "lidar", SENSOR_MOUNT, "/tf_static")
        for time in (index * interval, index * interval + 0.1):
            recording.add_cloud(time, generate_points()).add_transform(time, "odom", "base", compute_body_pose(time))
        paths.append(recording.save(directory, name))
    return paths


@pytest.mark.parametrize("name_format", ["drive_{0}", "drive_2024-01-31-12-00-0{0}_{0}", "2024-01-31-12-00-0{0}_{0}"])
def test_split_ros1_bag_is_one_recording(tmp_path, name_format):
    paths = write_split_recording(tmp_path, [name_format.format(index) for index in range(3)])
    assert group_parts(paths[::-1]) == [paths]
    assert [cloud.path for cloud in read_clouds(paths[0], later_parts=paths[1:])[0]] == sorted(2 * paths)
    expected = build_pose_matrix(*compute_body_pose(0.5)) @ build_pose_matrix(*SENSOR_MOUNT)
    for bag in (Bag(paths[0], later_parts=paths[1:]), Bag(paths[2])):
        with bag:
            np.testing.assert_allclose(
                bag.read_trajectory("lidar").get_pose(START_TIME + 0.5), expected, atol=1e-3, rtol=0
            )


@pytest.mark.parametrize("interval", [0, 600])
def test_numbered_bags_with_discontinuous_times_are_separate(tmp_path, interval):
    paths = write_split_recording(tmp_path, ["run_0", "run_1"], interval)
    assert group_parts(paths) == [paths[:1], paths[1:]]
