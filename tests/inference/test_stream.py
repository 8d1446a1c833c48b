"""Tracking, and sweep accumulation in `Stream`."""

import math
import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from lidarpan.datasets.kitti.tracking import KittiTrackingReader
from lidarpan.datasets.source import Source
from lidarpan.errors import InputError
from lidarpan.inference.ground import SensorPose
from lidarpan.inference.predictor import Predictor
from lidarpan.inference.stream import Stream
from lidarpan.inference.stream_poses import load_scan_poses
from lidarpan.inference.tracking import Tracker
from lidarpan.structures import Boxes, Prediction, Scan, Sensor, Taxonomy
from tests.support.builders import build_calibrated_network, get_dataset
from tests.support.ros_recordings import build_pose_matrix

TAXONOMY = Taxonomy(things=("car", "person"), stuff=("road",))
CAR = (4.4, 1.8, 1.5)
PERSON = (0.6, 0.6, 1.7)
OBJECTS = [
    *[((10 + 6 * index, -4), (0, 0), CAR) for index in range(5)],
    ((0, 0), (13, 0), CAR),
    ((70, 3.5), (-12, 0), CAR),
    ((20, 8), (1.4, 0), PERSON),
    ((23, 9.5), (-1.4, 0), PERSON),
]
"""The initial position, velocity and size of each object."""


def simulate_frame(time, pose, visible_indices, with_boxes=True, with_velocity=False, rotation=None, origin=None):
    """Return a prediction of the objects `visible_indices`, in that order, and a scan with four near-side points on
    each.
    """
    rng = np.random.default_rng(round(time * 100))
    sensor_from_world = np.linalg.inv(pose)
    start, world_velocity, size = (
        np.array([OBJECTS[object_index][field_index] for object_index in visible_indices], float)
        for field_index in range(3)
    )
    world_positions = np.pad(start + time * world_velocity + rng.normal(0, 0.08, start.shape), ((0, 0), (0, 1)))
    centers = world_positions @ sensor_from_world[:3, :3].T + sensor_from_world[:3, 3]
    corners = np.array([[-0.5, -0.4, 0], [-0.5, 0.4, 0], [-0.2, -0.4, 0], [0.3, -0.4, 0]])
    xyz = (centers[:, None] + (size[:, None] * corners) @ sensor_from_world[:3, :3].T).reshape(-1, 3)
    label = (size[:, 0] < 1).astype(int)
    leveled_velocity = (
        np.pad(world_velocity, ((0, 0), (0, 1)))
        @ sensor_from_world[:3, :3].T
        @ (np.eye(3) if rotation is None else rotation.T)
    )
    geometry = np.column_stack([centers + (origin or 0), size, np.zeros(len(size))])
    boxes = Boxes(geometry, label, np.ones(len(size)), leveled_velocity[:, :2] if with_velocity else None)
    boxes = None if with_boxes is False else boxes[: len(boxes) if with_boxes is True else with_boxes]
    instance = np.arange(1, len(size) + 1, dtype=np.int32).repeat(4)
    scan = Scan(np.pad(xyz, ((0, 0), (0, 2))).astype(np.float32), origin=origin)
    return Prediction(TAXONOMY, boxes, label.repeat(4), instance, rotation=rotation), scan


def assert_track_ids_consistent(frames):
    """Assert a one-to-one mapping of objects to track ids over `frames`, which are (object indices, result) pairs."""
    pairs = set()
    for visible_indices, result in frames:
        ids = result.instance[::4]
        assert result.tracked and (result.instance == ids.repeat(4)).all()
        if result.boxes is not None:
            detected_ids = result.boxes.track[~result.boxes.coasting]
            assert (detected_ids == ids[: len(detected_ids)]).all()
        pairs |= set(zip(visible_indices, ids.tolist(), strict=True))
    assert len(pairs) == len({object_index for object_index, _ in pairs}) == len({track_id for _, track_id in pairs}), (
        sorted(pairs)
    )


def get_visible_indices(frame_index):
    """Return the visible objects in random order. Each object is absent for two frames."""
    order = np.random.default_rng(frame_index).permutation(len(OBJECTS)).tolist()
    return [object_index for object_index in order if frame_index - object_index not in (2, 3)]


@pytest.mark.parametrize("with_poses", [True, False, "mostly"])
@pytest.mark.parametrize("with_boxes", [True, False, 5])
@pytest.mark.parametrize("with_velocity", [True, False])
def test_track_ids_persist_across_two_frame_gap(with_poses, with_boxes, with_velocity):
    tracker = Tracker()
    results = []
    for frame_index in range(16):
        time = frame_index / 10
        visible_indices = get_visible_indices(frame_index)
        pose = build_pose_matrix(8 * time, -1, 1.7, 0.15 * time)
        input_pose = pose if with_poses is True or (with_poses and frame_index not in (0, 7)) else None
        results.append(
            (
                visible_indices,
                tracker(*simulate_frame(time, pose, visible_indices, with_boxes, with_velocity), time, input_pose),
            )
        )
    assert_track_ids_consistent(results)


def test_track_ids_persist_at_2_hz_with_tilted_sensor():
    tracker = Tracker()
    results = []
    for frame_index in range(8):
        time = frame_index / 2
        tilt = SensorPose(0, 0.6 * (-1) ** frame_index, 0.6).compute_leveled_from_scan()
        pose = build_pose_matrix(12 * time, 0, 1.7, 2.0 * frame_index) @ tilt
        visible_indices = [object_index for object_index in range(9) if object_index % 2 or frame_index not in (1, 2)]
        prediction, scan = simulate_frame(time, pose, visible_indices, with_velocity=True, rotation=tilt[:3, :3])
        results.append((visible_indices, tracker(prediction, scan, time, build_pose_matrix(4e5, 5e6, 0, 1) @ pose)))
        np.testing.assert_allclose(
            results[-1][1].boxes.center[: len(visible_indices)], prediction.boxes.center, atol=0.3
        )
        world_velocities = tracker._tracks["velocity"] @ pose[:3, :3].T
        np.testing.assert_allclose(world_velocities[:, :2], [velocity for _, velocity, _ in OBJECTS], atol=0.5)
    assert_track_ids_consistent(results)


@pytest.mark.parametrize("pose", [np.eye(4), None])
def test_boxes_and_unboxed_instances_are_tracked_in_georeferenced_frame(pose):
    tracker = Tracker()
    results = []
    for frame_index in range(8):
        time = frame_index / 10
        visible_indices = get_visible_indices(frame_index)
        origin = (4e5 + 3 * frame_index, 5e6, 0.0)
        prediction, scan = simulate_frame(
            time, build_pose_matrix(3 * frame_index, 0, 0, 0), visible_indices, 4, origin=origin
        )
        results.append((visible_indices, tracker(prediction, scan, time, pose)))
    assert_track_ids_consistent(results)
    assert tracker._is_ego_compensated


@pytest.mark.parametrize(
    ("second_time", "expected_warning"), [(4.0, "ran backwards"), (9.0, "jumped by over 3 s"), (5.0, None)]
)
def test_time_discontinuity_resets_tracks(second_time, expected_warning, caplog):
    tracker = Tracker()
    inputs = simulate_frame(0, np.eye(4), [0, 1])
    assert tracker(*inputs, 5.0).boxes.track.tolist() == [1, 2]
    assert tracker(*inputs, second_time).boxes.track.tolist() == ([3, 4] if expected_warning else [1, 2])
    assert expected_warning in caplog.text if expected_warning else not caplog.text


def test_expired_track_id_is_not_reused():
    tracker = Tracker()
    (prediction, scan) = simulate_frame(0, np.eye(4), [0])
    empty_prediction = replace(prediction, boxes=prediction.boxes[:0], instance=0 * prediction.instance)
    for frame_index in range(15):
        tracker(empty_prediction if frame_index else prediction, scan, frame_index / 10)
    assert len(tracker) == 0 and tracker(prediction, scan, 1.5).boxes.track.tolist() == [2]


class RecordingPredictor:
    """A predictor stub that records its last input points and returns a new object on every call."""

    def __init__(self, sweeps):
        self.spec = SimpleNamespace(
            cameras=None, is_camera_only=False, sensor=Sensor(sweeps=sweeps), intensity_max=None
        )
        self.call_count = 0

    def predict(self, scan, **options):
        self.points, self.call_count = scan.points, self.call_count + 1
        boxes = Boxes(np.array([[90.0 * self.call_count, 0, 0, 4, 2, 2, 0]]), np.zeros(1, int))
        indices = np.arange(len(scan.points), dtype=np.int32)
        return Prediction(TAXONOMY, boxes, indices % 3, 0 * indices, point_values={"row": indices})


def test_sweeps_are_transformed_masked_and_given_time_lags():
    stream = Stream(RecordingPredictor(3))
    buffer = np.zeros((3, 4), np.float32)
    for frame_index in range(4):
        buffer[:] = [[10, frame_index, 0, 0.5], [0.5, 0, 0, 0], [np.nan, 0, 0, 0]]
        call = stream.skip if frame_index == 2 else stream
        result = call(
            buffer, 1e9 + frame_index / 8, build_pose_matrix(5e6 + frame_index, 0, 0, math.pi / 2 * (frame_index == 3))
        )
    np.testing.assert_allclose(stream.predictor.points[3:], [[2, -9, 0, 0.5, 0.125], [1, -8, 0, 0.5, 0.25]], atol=1e-5)
    assert len(result.semantic) == len(result.instance) == len(result.point_values["row"]) == 3


def test_sweep_ego_mask_follows_sensor_heading():
    points = np.float32([[0, 2, 0, 0.5, 0], [2, 0, 0, 0.5, 0]])  # on the bonnet, and beside the door
    stream = Stream(RecordingPredictor(2))
    scan = Scan(points, Sensor(carrier=(2.2, 1)), heading=math.pi / 2)
    for time in (0, 0.125):
        stream(scan, time, np.eye(4))
    np.testing.assert_allclose(stream.predictor.points[2:], [[2, 0, 0, 0.5, 0.125]], atol=1e-5)


@pytest.mark.parametrize(("time", "pose"), [(0.1, None), (-0.1, np.eye(4)), (2.0, np.eye(4)), (0.0, np.eye(4))])
def test_sweeps_are_dropped_without_pose_or_after_time_discontinuity(time, pose):
    stream = Stream(RecordingPredictor(3))
    points = np.full((2, 3), 5.0)
    stream(points, 0.0, np.eye(4))
    stream(points, time, pose)
    assert len(stream.predictor.points) == 2


def test_stream_sweeps_match_dataset_sweeps(real_data):
    source = Source(path=str(real_data / "kitti_tracking"), sweeps=3)
    reader = KittiTrackingReader(real_data / "kitti_tracking", source, "val")
    stream = Stream(RecordingPredictor(3))
    for index in range(5):
        stream(
            reader.get_frame_files(index)[0],
            reader.get_frame_metadata(index).time,
            reader.get_frame_metadata(index).world_from_sensor,
        )
        np.testing.assert_allclose(stream.predictor.points, reader.read_sample(index).points, atol=1e-4)


@pytest.mark.parametrize("period", [0.1, 0.0])
def test_stream_memory_is_bounded(period):
    stream = Stream(RecordingPredictor(4))
    sizes = []
    for frame_index in range(120):
        stream(np.full((50, 3), 5.0), frame_index * period, np.eye(4))
        sizes.append(len(pickle.dumps(stream)))
    assert max(sizes[60:]) <= max(sizes[:60])


@pytest.mark.parametrize(
    ("time", "pose", "message"),
    [
        (math.nan, None, "finite number of seconds"),
        ("1", None, "finite number of seconds"),
        (0.1, np.eye(3), r"\(4, 4\) matrix"),
        (0.1, build_pose_matrix(1, 2, 3, 0).T, "last column"),
        (0.1, np.diag([2.0, 2, 2, 1]), "rotation"),
    ],
)
def test_invalid_call_leaves_stream_state_unchanged(time, pose, message):
    stream = Stream(RecordingPredictor(2))
    points = np.full((2, 3), 5.0)
    stream(points, 0, np.eye(4))
    with pytest.raises(InputError, match=message):
        stream(points, time, pose)
    stream(points, 0.2, np.eye(4)[:3])
    assert stream.predictor.points[:, 4] == pytest.approx([0, 0, 0.2, 0.2])


def test_multi_sweep_model_warns_only_without_poses(caplog):
    predictor = Predictor(build_calibrated_network(), "cpu")
    points = get_dataset()[0].points
    predictor.spec = predictor.spec.model_copy(
        update={"sensor": predictor.spec.sensor.model_copy(update={"sweeps": 2})}
    )
    stream = Stream(predictor)
    results = [stream(points, frame_index / 10, np.eye(4)) for frame_index in range(3)]
    assert "sweeps" not in caplog.text and len(results[1].boxes) and len(results[1].semantic) == len(points)
    np.testing.assert_array_equal(results[1].boxes.track, results[2].boxes.track)
    stream(points, 0.3)
    assert caplog.text.count("expects 2 sweeps") == 1 and "need poses" in caplog.text


def test_load_scan_poses_reads_lidar_and_camera_poses(tmp_path):
    poses = np.array([build_pose_matrix(frame_index, 0, 0, frame_index / 50) for frame_index in range(5)])
    poses_path = tmp_path / "poses.txt"
    scan_paths = [tmp_path / "velodyne" / f"{frame_index:06}.bin" for frame_index in (1, 4)]
    np.savetxt(poses_path, poses[:, :3].reshape(-1, 12), newline="\r\n\r\n", encoding="utf-8-sig")
    actual, frame_numbers = load_scan_poses(poses_path, scan_paths)
    assert frame_numbers == [1, 4] and np.allclose(actual, poses[[1, 4]])
    with pytest.raises(InputError, match="5 poses for 1 scans"):
        load_scan_poses(poses_path, [tmp_path / "a.bin"])

    camera_from_lidar = np.array([[0, -1, 0, 0], [0, 0, -1, -0.08], [1, 0, 0, -0.27], [0, 0, 0, 1]])
    np.savetxt(poses_path, (camera_from_lidar @ poses @ np.linalg.inv(camera_from_lidar))[:, :3].reshape(-1, 12))
    with pytest.raises(InputError, match=r"a camera's.*calib\.txt"):
        load_scan_poses(poses_path, scan_paths)
    (tmp_path / "calib.txt").write_text("Tr: " + " ".join(map(str, camera_from_lidar[:3].ravel())))
    np.testing.assert_allclose(
        np.linalg.solve(*load_scan_poses(poses_path, scan_paths)[0]), np.linalg.solve(*poses[[1, 4]]), atol=1e-9
    )
