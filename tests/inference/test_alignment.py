"""Predictions do not depend on a scan's offset, orientation or intensity scale, and only the ego vehicle is masked."""

from dataclasses import replace

import numpy as np
import pytest

import lidarpan
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.inference.alignment import FrameAlignment
from lidarpan.inference.device_scan import DeviceScan, to_scan
from lidarpan.inference.ground import estimate_sensor_pose
from lidarpan.inference.predictor import Predictor
from lidarpan.io.scans import read_scan, scan_from_array
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import Sample, Scan, Sensor
from tests.support import builders

UPSIDE_DOWN = np.float32([1, -1, -1, 1])


@pytest.fixture(scope="module")
def points():
    return SimulatedStreets("val", SimulatorSettings(beams=32, columns=512))[0].points[:, :4]


@pytest.fixture(scope="module")
def predictor():
    return Predictor(builders.load_starter(finds_ground=True), "cpu")


@pytest.fixture(scope="module")
def expected(predictor, points):
    return predictor(points, probabilities=True)


def align_points(points, spec):
    return FrameAlignment.from_scan(DeviceScan.from_input(points, spec), spec)


def sample_cuboid(low, high, count=400):
    return np.random.default_rng(0).uniform([*low, 0], [*high, 1], (count, 4)).astype(np.float32)


@pytest.mark.parametrize(("signs", "offset"), [(1, [80, -30, 5]), (UPSIDE_DOWN, [0, 0, 0])])
def test_offset_or_upside_down_scan_keeps_labels_and_boxes(predictor, points, expected, signs, offset):
    actual = predictor(points * signs + np.float32([*offset, 0]))
    assert (actual.semantic == expected.semantic).mean() > 0.9
    centers = expected.boxes.center[expected.boxes.score > 0.5] * np.resize(signs, 3) + offset
    distances = np.linalg.norm(centers[:, None] - actual.boxes.center, axis=2).min(axis=1)
    assert len(centers) > 1 and (distances < 1).mean() >= 0.9


@pytest.mark.parametrize("finds_ground", [False, True])
def test_real_scans_are_recentered_and_inverted_only_when_needed(real_data, finds_ground):
    spec = builders.load_starter(finds_ground=finds_ground).spec
    for pattern in ("kitti/**/*.bin", "semantickitti/**/*.bin", "nuscenes/**/*.pcd.bin"):
        for path in sorted(real_data.glob(pattern))[::20]:
            points = read_scan(path).points[:, :4]
            alignment = align_points(points, spec)
            assert not (alignment.center.any() or alignment.needs_tiles or alignment.notices)
            assert alignment.ego_region.half_size == (1, 1)
            assert align_points(points * UPSIDE_DOWN, spec).pose.is_inverted
            for offset in np.float32([[30, 0, 0, 0], [-40, 70, -6, 0]]):
                shifted = align_points(points + offset, spec)
                assert np.hypot(*(shifted.center - offset[:3])[:2]) < 3 and not shifted.pose.is_inverted
                assert shifted.center[2] - shifted.pose.height == pytest.approx(offset[2] - 1.75, abs=0.3)


@pytest.mark.parametrize(("low", "high"), [((-9, -9), (9, 9)), ((-20, -6), (50, 6)), ((5, -8), (30, 8))])
def test_cropped_scan_is_not_recentered(real_data, low, high):
    spec = builders.load_starter().spec
    for pattern in ("pandaset/**/*.bin", "pandaset_solid/**/*.bin", "semantickitti/**/*.bin"):
        for path in sorted(real_data.glob(pattern))[::10]:
            points = read_scan(path).points[:, :4]
            cropped = points[is_in_region(points, low, high)]
            assert not align_points(cropped, spec).center.any(), path


@pytest.mark.parametrize("finds_ground", [False, True])
def test_upside_down_scan_with_its_origin_on_the_ground_is_detected(points, finds_ground):
    spec = builders.load_starter(finds_ground=finds_ground).spec
    ground_z = np.quantile(points[np.hypot(*points.T[:2]) < 8, 2], 0.3)
    ground_origin_points = points - np.float32([0, 0, ground_z, 0])
    assert not align_points(ground_origin_points, spec).pose.is_inverted
    assert align_points(ground_origin_points * UPSIDE_DOWN, spec).pose.is_inverted


def is_in_region(points, low, high):
    return ((points[:, :2] > low) & (points[:, :2] < high)).all(axis=1)


@pytest.mark.parametrize("offset", [(-14, 6, 0), (30, 0, 2), (-40, 70, -6), (900, -300, 20)])
def test_partial_scan_is_recentered_on_its_sensor(predictor, points, offset):
    is_forward = abs(np.arctan2(points[:, 1], points[:, 0])) < 0.6
    for mask in (is_forward, is_in_region(points, (-30, 0), (30, 30)), is_in_region(points, (-15, -15), (15, 15))):
        assert not align_points(points[mask], predictor.spec).center.any()
        alignment = align_points(points[mask] + np.array([*offset, 0]), predictor.spec)
        np.testing.assert_allclose((alignment.center + (alignment.origin or 0))[:2], offset[:2], atol=0.2)


def test_estimate_for_a_shuffled_partial_scan_does_not_depend_on_the_offset(predictor, points):
    partial_points = np.random.default_rng(0).permutation(points[abs(np.arctan2(points[:, 1], points[:, 0])) < 0.9])
    assert not align_points(partial_points, predictor.spec).center.any()
    offsets = np.float32([[50, 0, 0, 0], [-40, 70, 0, 0]])
    errors = [(align_points(partial_points + offset, predictor.spec).center - offset[:3])[:2] for offset in offsets]
    np.testing.assert_allclose(*errors, atol=1e-3)
    assert np.hypot(*errors[0]) < 5


@pytest.mark.parametrize("name", ["astyx", "pandaset_solid"])
def test_real_forward_facing_scans_are_recentered(predictor, real_data, name):
    paths = sorted(real_data.glob(f"{name}/points/*.bin"))
    for path in paths[:: len(paths) // 4]:
        points = read_scan(path).points[:, :4]
        assert not align_points(points, predictor.spec).center.any()
        for offset in np.float32([[30, 0, 0, 0], [-40, 70, -6, 0]]):
            # The PandarGT is mounted about 1.5 m ahead of its frame's origin.
            assert np.hypot(*(align_points(points + offset, predictor.spec).center - offset[:3])[:2]) < 3, path


@pytest.mark.parametrize("offset", [(2, 1, 0), (40, -20, 3), (900, -300, 20)])
def test_ego_vehicle_is_masked_at_any_offset(predictor, points, offset):
    roof = sample_cuboid([-0.8, -0.8, -0.2], [0.8, 0.8, 0], 2000)
    alignment = align_points(np.vstack([points, roof]) + np.array([*offset, 0]), predictor.spec)
    np.testing.assert_allclose((alignment.center + (alignment.origin or 0))[:2], offset[:2], atol=0.2)
    assert alignment.ego_region.half_size == (1, 1)


def scan_flat_ground(height):
    """Return the points of a spinning sensor with 16 downward beams, `height` meters above a plane."""
    elevations, azimuths = np.meshgrid(np.radians(np.linspace(4, 30, 16)), np.linspace(0, 2 * np.pi, 400))
    xy = (height / np.tan(elevations) * np.exp(1j * azimuths)).ravel()
    return np.float32([xy.real, xy.imag, np.full(len(xy), -height), np.zeros(len(xy))]).T


@pytest.mark.parametrize("finds_ground", [False, True])
def test_upside_down_scan_of_bare_ground_is_detected(finds_ground):
    spec = builders.load_starter(finds_ground=finds_ground).spec
    ground = scan_flat_ground(2)
    assert not align_points(ground, spec).pose.is_inverted
    pose = align_points(ground * UPSIDE_DOWN, spec).pose
    assert pose.is_inverted and pose.height == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize("finds_ground", [False, True])
def test_users_upside_down_scans_are_detected_or_refused(real_data, finds_ground):
    spec = builders.load_starter(finds_ground=finds_ground).spec
    (ground_path,) = real_data.glob("user_files/pcd/*opencalib_ground.pcd")
    assert align_points(read_scan(ground_path).points[:, :4] * UPSIDE_DOWN, spec).pose.is_inverted
    for pattern in ("pcd/*_ts_compressed_1.pcd", "ply/*gicp_source.ply"):  # each has a floor and a ceiling
        (path,) = real_data.glob(f"user_files/{pattern}")
        points = read_scan(path).points[:, :4]
        assert not align_points(points, spec).pose.is_inverted
        with pytest.raises(lidarpan.InputError, match=r"may be upside down.*sensor_pose"):
            align_points(points * UPSIDE_DOWN, spec)


def test_road_on_an_embankment_is_not_upside_down(predictor):
    terrain = sample_cuboid([-35, -35, 0], [35, 35, 0.01], 30_000)
    terrain[:, 2] -= (0.5 * (abs(terrain[:, 1]) - 10)).clip(0, 6)
    assert not align_points(terrain, predictor.spec).pose.is_inverted


def test_stored_key_does_not_enable_labels_outside_the_grid(predictor):
    assert ModelSpec.parse(predictor.spec.model_dump() | {"labels_outside_grid": True}, "stored") == predictor.spec


def test_ceiling_above_a_small_floor_is_not_the_ground(predictor):
    ceiling = sample_cuboid([-15, -15, 2], [15, 15, 2.01], 9000)
    floor = sample_cuboid([-6, -6, -0.5], [6, 6, -0.49], 2000)
    assert align_points(np.vstack([ceiling, floor]), predictor.spec).pose.height == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("finds_ground", [False, True])
def test_ego_mask_covers_only_a_plausible_vehicle(points, finds_ground):
    spec = builders.load_starter(finds_ground=finds_ground).spec
    robot_points = points + np.float32([0, 0, 1.2, 0])
    roof = sample_cuboid([-1, -0.8, -0.45], [1, 0.8, -0.35])
    person = sample_cuboid([0.6, -0.2, -0.5], [0.9, 0.2, 0.3])
    robot_body = sample_cuboid([-0.2, -0.2, -0.2], [0.2, 0.2, -0.1])
    parked_car = sample_cuboid([-2, -0.9, -1.7], [2, 0.9, -0.3])
    cases = [([points, roof], 1), ([robot_points, person], 0), ([robot_points, person, robot_body], 0.3)]
    for clouds, half_size in [*cases, ([points, parked_car], 0)]:
        assert align_points(np.vstack(clouds), spec).ego_region.half_size == (half_size, half_size)


def test_ego_size_sets_the_mask(predictor, points):
    is_inside = (abs(points[:, 0]) < 7) & (abs(points[:, 1]) < 4)
    is_outside = (abs(points[:, :2]).max(axis=1) < 20) & ~is_inside
    semantic = predictor(points, ego_size=(14, 8)).semantic
    assert (semantic[is_inside] == -1).mean() > 0.98 and (semantic[is_outside] >= 0).mean() > 0.98
    with pytest.raises(lidarpan.InputError, match="ego_size"):
        predictor(points, ego_size=(-1, 2))


def test_high_points_are_labeled_and_distant_points_are_not(predictor, points):
    grid = predictor.spec.grid
    extra_points = np.float32([[9, 9, grid.high[2] + 5, 0], [9, 9, 60, 0], [grid.high[0] + 5, 0, 0, 0]])
    result = predictor(np.vstack([extra_points, points]), probabilities=True)
    assert result.semantic[0] >= 0 and result.semantic[1:3].tolist() == [-1, -1]
    assert not result.instance[1:3].any() and not result.probabilities[1:3].any()


def test_probabilities_are_normalized_and_match_labels(expected):
    is_labeled = expected.semantic >= 0
    np.testing.assert_allclose(expected.probabilities.sum(axis=1), is_labeled, atol=1e-4)
    assert (expected.probabilities.argmax(axis=1) == expected.semantic)[is_labeled].mean() > 0.98


def test_dataset_samples_are_predicted_with_their_sensor_and_in_batches():
    predictor = Predictor(builders.build_calibrated_network(), "cpu")
    sensor = Sensor(forward="y", height=2.5, carrier=(6, 5))
    samples = [replace(builders.get_dataset()[index], sensor=sensor) for index in range(2)]
    for sample, actual in zip(samples, predictor.predict_batch(samples), strict=True):
        np.testing.assert_array_equal(actual.semantic, predictor(Scan(sample.points, sensor)).semantic)
        assert (actual.semantic != predictor(Sample("", sample.points)).semantic).any()
    with pytest.raises(lidarpan.InputError, match="list of scans"):
        predictor.predict_batch(samples[0].points)


def test_array_columns_after_the_fifth_are_the_model_features(predictor, points):
    spec = predictor.spec.model_copy(update={"sensor": Sensor(point_features=("elongation",))})
    values = np.column_stack([points, np.zeros(len(points)), np.arange(len(points))])
    np.testing.assert_array_equal(to_scan(values, spec).points, values)
    with pytest.raises(lidarpan.InputError, match="elongation"):
        to_scan(points, spec)


def test_every_result_carries_its_notices(points):
    predictor = Predictor(builders.build_network(), "cpu")
    with_rings = np.column_stack([points, np.arange(len(points)) % 32])
    for _ in range(2):
        assert any("fifth column" in notice for notice in predictor(with_rings).notices)
    assert not any("fifth column" in notice for notice in predictor(points).notices)


@pytest.mark.parametrize("training_max", [100, 4096])
def test_estimated_intensity_scale_is_replaced_by_the_training_scale(predictor, points, training_max):
    spec = predictor.spec.model_copy(update={"intensity_max": training_max})
    raw_points = points * np.float32([1, 1, 1, training_max])
    for source in (raw_points, scan_from_array(raw_points), points):
        np.testing.assert_allclose(to_scan(source, spec).points[:, 3], points[:, 3], atol=1e-6)
    explicit_scan = scan_from_array(raw_points, intensity_max=2 * training_max)
    np.testing.assert_allclose(to_scan(explicit_scan, spec).points[:, 3], points[:, 3] / 2, atol=1e-6)


@pytest.mark.parametrize("frame", ["03/velodyne/000009.bin", "07/velodyne/000000.bin"])
def test_cluttered_scan_is_not_inverted_at_its_highest_beam(real_data, frame):
    points = read_scan(next(real_data.glob(f"semantickitti/**/{frame}"))).points
    rotated_xy = (np.exp(1j * np.linspace(0, 6, 10))[:, None] * (points[:, 0] + 1j * points[:, 1])).ravel()
    pose = estimate_sensor_pose(np.column_stack([rotated_xy.real, rotated_xy.imag, np.tile(points[:, 2], 10)]))
    assert pose.tilt < 0.05 and pose.height == pytest.approx(1.73, abs=0.25)
