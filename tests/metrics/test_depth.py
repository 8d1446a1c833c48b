"""Depth metrics against values that are worked out by hand, and depth maps in result files."""

import math
from dataclasses import replace

import numpy as np
import pytest

from lidarpan.errors import InputError
from lidarpan.io.results import read_result, write_result
from lidarpan.metrics import Scorer
from lidarpan.metrics.depth import DepthScores, compute_held_out_mask
from lidarpan.structures import Prediction, Sample, Sensor, Taxonomy
from lidarpan.structures.camera import CameraImage
from lidarpan.structures.depth import DepthMaps

CAMERA_FROM_LIDAR = [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]
CAMERA = CameraImage("front", np.zeros((40, 80, 3), np.uint8), [[40, 0, 40], [0, 40, 20], [0, 0, 1]], CAMERA_FROM_LIDAR)


def make_point(depth, azimuth_degrees, time_lag=0):
    """Return a point just above the horizon. It is held out if its azimuth is 0° to 2° past a multiple of 10°."""
    return [depth, depth * math.tan(math.radians(azimuth_degrees)), depth / 200, 0, time_lag]


def make_prediction(left_depth, right_depth, camera=CAMERA):
    values = np.array([[[left_depth, right_depth]]], np.float32)
    return Prediction(Taxonomy(), depth=DepthMaps.from_cameras(values, [camera], uses_scored_points=False))


def score_frames(*frames):
    scorer = Scorer([DepthScores(Sensor())])
    for index, (points, prediction) in enumerate(frames):
        scorer.update(index, Sample("frame", np.array(points), cameras=(CAMERA,)), prediction)
    return scorer.compute()


def test_metrics_match_hand_computed_values():
    actual = score_frames(([make_point(10, 11), make_point(20, -9)], make_prediction(12, 10)))
    expected = {
        "depth/AbsRel": (0.2 + 0.5) / 2,
        "depth/RMSE": math.sqrt((4 + 100) / 2),
        "depth/SILog": 100 * (math.log(1.2) - math.log(0.5)) / 2,
        "depth/delta1": 0.5,
    }
    assert actual == pytest.approx(expected)


def test_metrics_are_averaged_over_images_not_points():
    first_frame = [make_point(10, azimuth) for azimuth in (11, 21, 31)], make_prediction(10, 10)
    second_frame = [make_point(10, 11)], make_prediction(20, 20)
    assert score_frames(first_frame, second_frame)["depth/AbsRel"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    "point",
    [
        pytest.param(make_point(30, 15), id="given_to_model"),
        pytest.param(make_point(30, 21, time_lag=0.1), id="past_sweep"),
        pytest.param(make_point(30, 11), id="occluded"),
        pytest.param(make_point(81, 21), id="too_far"),
        pytest.param(make_point(30, 51), id="outside_image"),
        pytest.param(make_point(-30, 21), id="behind_camera"),
        pytest.param([math.nan] * 3 + [0, 0], id="not_finite"),
    ],
)
def test_point_is_not_scored(point):
    assert score_frames(([point, make_point(10, 11)], make_prediction(10, 10)))["depth/RMSE"] == 0


def test_points_outside_cropped_map_are_not_scored():
    left_half = replace(CAMERA, image=CAMERA.image[:, :40])
    points = [make_point(10, 31), make_point(20, 11), make_point(50, -9)]
    assert score_frames((points, make_prediction(10, 20, left_half)))["depth/RMSE"] == 0


def test_invalid_predictions_count_as_errors():
    scores = score_frames(([make_point(10, 11), make_point(10, -9)], make_prediction(math.nan, -3)))
    assert scores["depth/AbsRel"] == pytest.approx(0.9)


def test_maps_that_used_scored_points_are_not_scored():
    prediction = make_prediction(10, 10)
    prediction = replace(prediction, depth=replace(prediction.depth, uses_scored_points=True))
    assert score_frames(([make_point(10, 11)], prediction)) == {}


def test_unknown_camera_is_rejected():
    with pytest.raises(InputError, match="'rear'; expected one of: front"):
        score_frames(([make_point(10, 11)], make_prediction(10, 10, replace(CAMERA, name="rear"))))


def test_held_out_mask_selects_a_fifth_of_directions_at_every_range():
    xyz = np.random.default_rng(0).normal(size=(20_000, 3))
    mask = compute_held_out_mask(xyz)
    assert mask.mean() == pytest.approx(0.2, abs=0.01)
    np.testing.assert_array_equal(compute_held_out_mask(8 * xyz), mask)


@pytest.mark.parametrize("uses_scored_points", [False, True])
def test_result_file_round_trip(tmp_path, uses_scored_points):
    expected = replace(make_prediction(3.25, 70.1).depth, uses_scored_points=uses_scored_points)
    write_result(Prediction(Taxonomy(), depth=expected), tmp_path, "frame")
    np.testing.assert_equal(vars(read_result(tmp_path, "frame", Taxonomy()).depth), vars(expected))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("depth_maps", np.ones((2, 2))),
        ("depth_map_names", np.array(["front", "rear"])),
        ("depth_map_intrinsics", np.full((1, 3, 3), np.nan)),
    ],
)
def test_malformed_result_file_is_rejected(tmp_path, key, value):
    _, path = write_result(make_prediction(1, 2), tmp_path, "frame")
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays | {key: value})
    with pytest.raises(InputError, match=key):
        read_result(tmp_path, "frame", Taxonomy())
