"""Ground estimation, and predictions in the frame of a scan that is tilted, raised or far from its origin."""

import logging
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import lidarpan
from benchmarks import starter as starter_benchmark
from lidarpan.augment.pipeline import Augmenter, AugmentSettings
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.inference.ground import SensorPose, estimate_sensor_pose
from lidarpan.io.scans import read_scan
from lidarpan.structures import Raster, Scan
from tests.support import builders
from tests.support.point_cloud_files import encode_pcd


@pytest.fixture(scope="module")
def street_points():
    return SimulatedStreets("val", SimulatorSettings(beams=32))[0].points


@pytest.fixture(scope="module")
def starter():
    return lidarpan.load(device="cpu")


def simulate_sensor_pose(points, roll, pitch, height_offset=0.0):
    """Return `points` as seen by a sensor with `roll` and `pitch` in degrees, raised by `height_offset`, and its
    rotation.
    """
    leveled_from_scan = Rotation.from_euler("xy", [roll, pitch], degrees=True).as_matrix()
    xyz = (points[:, :3] - [0, 0, height_offset]) @ leveled_from_scan
    return np.column_stack([xyz, points[:, 3:]]).astype(np.float32), leveled_from_scan


@pytest.mark.parametrize(
    "roll, pitch, height_offset", [(0, 0, 0), (10, 0, -2), (0, -10, 2), (-20, 35, 6), (3, 4, -1.2)]
)
def test_ground_estimation_ignores_walls_ceiling_and_clutter(roll, pitch, height_offset):
    rng = np.random.default_rng(0)
    ground, ceiling = (rng.uniform([-25, -8, z - 0.02], [25, 8, z + 0.02], (4000, 3)) for z in (-1.7, 1.2))
    walls = [rng.uniform([-25, y, -1.7], [25, y + 0.05, 9], (9000, 3)) for y in (-8, 8)]
    clutter = rng.uniform([-25, -8, -1.7], [25, 8, 0], (300, 3))
    invalid_points = [[np.nan] * 3, [0] * 3, [np.inf, 0, 0]] * 50
    with np.errstate(invalid="ignore"):
        points, leveled_from_scan = simulate_sensor_pose(
            np.vstack([ground, ceiling, *walls, clutter, invalid_points]), roll, pitch, height_offset
        )
    pose = estimate_sensor_pose(points)
    assert pose.height == pytest.approx(1.7 + height_offset, abs=0.03)
    np.testing.assert_allclose(pose.compute_leveled_from_scan()[:3, :3], leveled_from_scan, atol=0.005)


def test_ground_estimation_matches_published_sensor_heights(real_data):
    for pattern, height in {"kitti/**/*.bin": 1.73, "nuscenes/**/*.pcd.bin": 1.84}.items():
        poses = [estimate_sensor_pose(read_scan(path).points) for path in sorted(real_data.glob(pattern))[::8]]
        assert max(abs(pose.height - height) for pose in poses) < 0.2
        assert max(pose.tilt for pose in poses) < math.radians(4)


def test_predictor_warns_when_no_ground_is_found(starter, caplog):
    wall = np.random.default_rng(0).uniform([6, -9, -2], [6.02, 9, 5], (3000, 3))
    with caplog.at_level(logging.INFO, "lidarpan"):
        assert starter(wall).rotation is None
    assert "`sensor_pose`" in caplog.text
    with pytest.raises(lidarpan.InputError, match="finite"):
        SensorPose(math.nan)


def test_explicit_sensor_pose_returns_results_in_tilted_frame(starter, street_points):
    level = starter(street_points, sensor_pose=SensorPose(1.73))
    points, rotation = simulate_sensor_pose(street_points, 12, -20, height_offset=3)
    tilted = starter(points, sensor_pose=SensorPose(4.73, math.radians(12), math.radians(-20)))
    assert level.rotation is None and len(level.boxes) > 3 and (level.semantic == tilted.semantic).mean() > 0.995
    np.testing.assert_allclose(tilted.rotation, rotation, atol=1e-9)
    np.testing.assert_allclose(tilted.boxes.center[:3], (level.boxes.center[:3] - [0, 0, 3]) @ rotation, atol=0.02)
    np.testing.assert_allclose(
        tilted.upright().boxes.geometry[:3] + np.eye(7)[2] * 3, level.boxes.geometry[:3], atol=0.02
    )
    assert tilted.bev_extent == level.bev_extent and np.abs(tilted.bev - level.bev).mean() < 0.002


def test_starter_levels_tilted_scan_automatically(starter, street_points):
    points, rotation = simulate_sensor_pose(street_points, -8, 10, height_offset=2)
    level = starter(street_points)
    tilted = starter(points)
    assert level.rotation is None and (level.semantic == tilted.semantic).mean() > 0.9
    np.testing.assert_allclose(tilted.rotation, rotation, atol=0.03)


def test_large_origin_is_restored_with_millimeter_precision(starter, street_points):
    origin = (4_500_000.125, 650_000.5, 312.0)
    for points in (street_points, simulate_sensor_pose(street_points, 0, 10)[0]):
        near = starter(Scan(points))
        far = starter(Scan(points, origin=origin))
        np.testing.assert_allclose(far.boxes.center - origin, near.boxes.center, atol=1e-4)
        # The BEV map stays aligned with the boxes.
        corners = [result.upright().boxes.center[0, :2] - result.bev_extent[::2] for result in (near, far)]
        np.testing.assert_allclose(*corners, atol=1e-3)


@pytest.mark.parametrize("heading", [0.6, -2.8, math.pi / 2])
def test_map_frame_cloud_is_aligned_with_sensor_heading(starter, street_points, tmp_path, heading):
    rotation = Rotation.from_euler("z", heading)
    world_from_sensor = np.eye(4)
    world_from_sensor[:3] = np.column_stack([rotation.as_matrix(), position := np.array([300.0, -200.0, 12.0])])
    world_points = np.column_stack([rotation.apply(street_points[:, :3].astype(float)) + position, street_points[:, 3]])
    viewpoint = " ".join(map(str, [*position, *rotation.as_quat()[[3, 0, 1, 2]]]))
    (tmp_path / "a.pcd").write_bytes(encode_pcd(world_points, size=8, VIEWPOINT=viewpoint))
    sensor_result, world_result = (
        starter(scan, sensor_pose=SensorPose(1.73)) for scan in (street_points, tmp_path / "a.pcd")
    )
    assert (
        world_result.rotation is None
        and (sensor_result.semantic == world_result.semantic).mean() > 0.999
        and len(sensor_result.boxes) > 3
    )
    np.testing.assert_allclose(
        world_result.boxes.geometry, sensor_result.boxes.apply_transform(world_from_sensor).geometry, atol=0.02
    )

    def sample_bev_map(result, xyz):
        return Raster.from_extent((result.bev > 0.5).astype(np.int8), result.bev_extent).sample_values(xyz[:, :2])

    in_range_mask = abs(street_points[:, :2]).max(axis=1) < 60
    assert (
        sample_bev_map(sensor_result, street_points[in_range_mask])
        == sample_bev_map(world_result, world_points[in_range_mask])
    ).mean() > 0.98
    assert world_result.compute_bev_areas()["drivable_area"] == pytest.approx(
        sensor_result.compute_bev_areas()["drivable_area"], rel=0.02
    )


@pytest.mark.parametrize("scan_index", range(0, 81, 20))
@pytest.mark.parametrize("height_offset", [-2, 0, 2])
def test_ego_vehicle_is_not_detected_at_any_origin_height(starter, real_data, height_offset, scan_index, request):
    if (height_offset, scan_index) == (2, 80):
        reason = "the hood extends beyond the default ego mask, and gets a two_wheeler box that scores 0.106"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    scan = replace(read_scan(sorted(real_data.glob("nuscenes/**/*.pcd.bin"))[scan_index]), sensor=None)
    scan.points[:, 2] += height_offset
    assert np.hypot(*starter(scan, min_score=0.1).boxes.center[:, :2].T).min() > 1.5


def test_tilt_augmentation_respects_maximum_angle():
    info = builders.get_dataset().info
    rng = np.random.default_rng(0)
    augmenter = Augmenter(AugmentSettings(tilt=0.05, scale=0), info.taxonomy, info.grid)
    rotations = np.array([augmenter.sample_transform(rng)[:3, :3] for _ in range(100)])
    np.testing.assert_allclose(rotations @ rotations.transpose(0, 2, 1), np.tile(np.eye(3), (100, 1, 1)), atol=1e-12)
    assert 0.045 < np.arccos(rotations[:, 2, 2]).max() <= 0.05


@pytest.fixture(scope="module")
def starter_metrics(starter, real_data):
    return {name: value for suite in starter_benchmark.SUITES.values() for name, value in suite(starter, real_data)}


BELOW_MINIMUM = pytest.mark.xfail(reason="the one-pass starter scores less; see docs/starter.md", strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "minimum"),
    [
        ("mIoU without two_wheeler", 0.58),
        pytest.param("IoU drivable_area", 0.8, marks=BELOW_MINIMUM),
        ("KITTI car recall", 0.85),
        ("KITTI car precision", 0.8),
        ("nuScenes vehicle AP", 0.6),
        pytest.param("nuScenes pedestrian AP", 0.4, marks=BELOW_MINIMUM),
        ("vehicle heading accuracy", 0.8),
        ("preserved", 0.9),
    ],
)
def test_starter_meets_minimum_metrics(starter_metrics, suffix, minimum):
    assert min(value for name, value in starter_metrics.items() if name.endswith(suffix)) >= minimum
