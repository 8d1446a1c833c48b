"""The filtered state of tracks, coasting, and the leveled frame of a sequence."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from lidarpan.inference.stream import Stream
from lidarpan.inference.tracking import Tracker
from lidarpan.io.results import read_result, write_result
from lidarpan.structures import Boxes, Prediction, Scan
from tests.inference.test_stream import CAR, PERSON, TAXONOMY, RecordingPredictor
from tests.support.ros_recordings import build_pose_matrix

EMPTY_SCAN = Scan(np.zeros((0, 5), np.float32))


def track_object(speed, size=CAR, yaw_rate=0.0, flip_fraction=0.5, missing_indices=(), score=0.8, with_poses=True):
    """Track one object for 4 s at 10 Hz from a turning sensor. Yields its true box and the result for each scan.

    Detections have 0.15 m of position noise, 10% of size noise and 0.05 rad of yaw noise. The first faces backwards.
    """
    rng = np.random.default_rng(0)
    tracker = Tracker()
    position = 30 + 5j
    for index in range(40):
        time = index / 10
        yaw = 0.7 + yaw_rate * time
        velocity = speed * np.exp(1j * yaw)
        position += velocity / 10
        pose = build_pose_matrix(8 * time, 0, 0, 0.1 * time)
        geometry = np.array([[position.real, position.imag, 0, *size, yaw]])
        true_box = Boxes(geometry, np.zeros(1, int), np.float32([score]), np.array([[velocity.real, velocity.imag]]))
        true_box = true_box.apply_transform(np.linalg.inv(pose))
        noise = rng.normal(0, [0.15, 0.15, 0.05, *np.multiply(size, 0.1), 0.05])
        noise[6] += np.pi * (index == 0 or rng.random() < flip_fraction)
        detected = replace(true_box, geometry=true_box.geometry + noise, velocity=None)
        prediction = Prediction(TAXONOMY, detected[: index not in missing_indices])
        yield true_box, tracker(prediction, EMPTY_SCAN, time, pose if with_poses else None)


@pytest.mark.parametrize(
    ("speed", "size", "yaw_rate", "max_speed_error"),
    [(0, CAR, 0, 0.1), (3, CAR, 0, 0.3), (14, CAR, 0, 0.3), (6, CAR, 0.4, 0.5), (1.4, PERSON, 0, 0.5)],
)
def test_filtered_state_is_close_to_true_state(speed, size, yaw_rate, max_speed_error):
    frames = list(track_object(speed, size, yaw_rate))
    assert np.isnan(frames[0][1].boxes.velocity).all() and not frames[-1][1].relative_velocity
    np.testing.assert_allclose([result.boxes.age[0] for _, result in frames], np.arange(40) / 10, atol=1e-5)
    errors = np.array([result.boxes.geometry[0] - true_box.geometry[0] for true_box, result in frames[15:]])
    speed_errors = [abs(np.hypot(*result.boxes.velocity[0]) - speed) for _, result in frames[15:]]
    assert np.median(speed_errors) < max_speed_error
    assert np.median(np.hypot(*errors[:, :2].T)) < (0.4 if yaw_rate else 0.15)
    assert abs(errors[:, 3]).max() < 0.06 * size[0]
    assert abs(np.sin(errors[:, 6])).max() < 0.15
    assert speed == 0 or (np.cos(errors[:, 6]) > 0).all()


@pytest.mark.parametrize(("speed", "flip_fraction"), [(10, 1.0), (0, 0.0)])
def test_heading_is_corrected_once_by_motion_or_else_by_votes(speed, flip_fraction):
    frames = track_object(speed, flip_fraction=flip_fraction)
    is_correct = [np.cos(result.boxes.yaw[0] - true_box.yaw[0]) > 0 for true_box, result in frames]
    assert is_correct == sorted(is_correct) and is_correct.index(True) <= (4 if speed else 10)


def test_without_poses_velocity_is_relative_and_does_not_set_heading():
    true_box, result = list(track_object(0, flip_fraction=0, with_poses=False))[-1]
    apparent_velocity = -8 * np.exp(-0.39j) - 0.1j * (true_box.center[0] @ [1, 1j, 0])
    assert result.relative_velocity and abs(result.boxes.velocity[0] @ [1, 1j] - apparent_velocity) < 1
    assert np.cos(result.boxes.yaw[0] - true_box.yaw[0]) > 0.99


def test_confirmed_track_coasts_through_short_gap(tmp_path):
    frames = list(track_object(10, missing_indices={1, *range(20, 25)}))
    states = [result.boxes.coasting.tolist() for _, result in frames]
    assert states[:3] == [[False], [], [False]] and states[19:26] == [[False], [True], [True], [True], [], [], [False]]
    assert {track_id for _, result in frames for track_id in result.boxes.track} == {1}
    true_box, result = frames[22]
    np.testing.assert_allclose(result.boxes.center, true_box.center, atol=0.4)
    write_result(replace(result, relative_velocity=True), tmp_path, "scan")
    restored = read_result(tmp_path, "scan", TAXONOMY)
    assert restored.relative_velocity and restored.boxes.coasting.tolist() == [True]
    np.testing.assert_array_equal(restored.boxes.age, result.boxes.age)


def test_weak_track_does_not_coast():
    assert not len(list(track_object(10, missing_indices={20}, score=0.35))[20][1].boxes)


class TiltingPredictor(RecordingPredictor):
    """Returns one box along the scan's x axis. `angles` are the roll and pitch of each `rotation`, in degrees."""

    def __init__(self, angles):
        super().__init__(1)
        self.rotations = (angle and Rotation.from_euler("xy", angle, degrees=True).as_matrix() for angle in angles)

    def predict(self, scan, **options):
        boxes = Boxes(np.array([[10.0, 0, 0, *CAR, 0]]), np.zeros(1, int))
        return Prediction(TAXONOMY, boxes, rotation=next(self.rotations))


@pytest.mark.parametrize(
    "angles", [[None, (0, 2.6), None, (2, 2)], [(0, 2.6), None, (0, 3)], [(0, 30), (1, 33), (0, 28)]]
)
def test_sequence_keeps_rotation_of_first_scan(angles):
    stream = Stream(TiltingPredictor(angles))
    results = [stream(np.full((1, 3), 5.0), index / 10) for index in range(len(angles))]
    assert all(result.rotation is results[0].rotation for result in results)
    assert (results[0].rotation is None) == (angles[0] is None)
    np.testing.assert_allclose(
        [result.boxes.geometry[0] for result in results], [[10, 0, 0, *CAR, 0]] * len(angles), atol=0.02
    )


def test_rotation_changes_with_notice_when_sensor_is_tilted():
    stream = Stream(TiltingPredictor([None, (0, 20), None]))
    results = [stream(np.full((1, 3), 5.0), index / 10) for index in range(3)]
    assert results[1].rotation[2, 2] == pytest.approx(np.cos(np.radians(20))) and "over 10°" in results[1].notices[0]
    np.testing.assert_array_equal(results[2].rotation, np.eye(3))
