from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import map_coordinates, minimum_filter

from lidarpan.augment.cameras import CameraDropoutSettings, drop_cameras
from lidarpan.augment.database import ObjectDatabase
from lidarpan.augment.pipeline import Augmenter, AugmentSettings
from lidarpan.datasets.recentering import sample_tile
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.geometry.cameras import compute_in_image_mask, project_points
from lidarpan.structures import CameraImage, CameraSettings, Sample
from lidarpan.structures.camera import fit_camera

DATASET = SimulatedStreets("train", SimulatorSettings(columns=512, scene_frames=1))
TAXONOMY = DATASET.info.taxonomy
GRID = DATASET.info.grid
CAMERA_SETTINGS = CameraSettings(image_size=(64, 176), resize_width=192, crop="bottom")
SCENE_EDITS = {"object_shift": 0.5, "object_rotation": 0.5, "paste": {"count": 30}, "polar_mix": 0.5, "laser_mix": 0.5}


def build_coordinate_camera(height=144, width=256):
    """Return a forward camera whose red and green are each pixel's column and row, and whose blue is 255."""
    rows, columns = np.indices((height, width))
    image = np.dstack([columns, rows, np.full_like(rows, 255)]).astype(np.uint8)
    camera_from_lidar = [[0, -1, 0, 0], [0, 0, -1, -0.3], [1, 0, 0, -0.5], [0, 0, 0, 1]]
    return CameraImage("front", image, [[150, 0, width / 2], [0, 150, height / 2], [0, 0, 1]], camera_from_lidar)


def attach_projections(sample, camera):
    """Return `sample` with `camera`, and with each point's pixel and depth in it as unaugmented features."""
    pixels, depth = project_points(sample.points, camera.intrinsics, camera.camera_from_lidar)
    points = np.column_stack([sample.points, np.nan_to_num(pixels, nan=-1), depth])
    return replace(sample, points=points, feature_names=("u", "v", "depth"), cameras=(camera,))


def assert_points_see_their_original_pixels(sample):
    (camera,) = sample.cameras
    pixels, depth = project_points(sample.points, camera.intrinsics, camera.camera_from_lidar)
    np.testing.assert_allclose(depth, sample.points[:, 7], atol=1e-3)
    visible_mask = compute_in_image_mask(pixels, camera.image_size)
    channels = [*camera.image.transpose(2, 0, 1)[:2], minimum_filter(camera.image[..., 2], 5, mode="constant")]
    indices = pixels[visible_mask].T[::-1] - 0.5
    red, green, blue = (map_coordinates(channel.astype(float), indices, order=1) for channel in channels)
    errors = (np.column_stack([red, green]) + 0.5 - sample.points[visible_mask, 5:7])[blue > 250]
    assert len(errors) > 100
    assert abs(errors).max() < 1.6  # each of three resampling passes rounds the colors
    assert abs(errors.mean(axis=0)).max() < 0.25


@pytest.fixture(scope="module")
def frames():
    return [attach_projections(DATASET[index], build_coordinate_camera()) for index in range(2)]


@pytest.fixture(scope="module")
def database(frames):
    return ObjectDatabase.from_samples(frames, TAXONOMY, 5, 100)


@pytest.mark.parametrize("seed", range(24))
def test_point_projects_to_the_same_image_content_after_all_augmentations(seed, frames, database):
    settings = AugmentSettings(**SCENE_EDITS, tilt=0.05, scale=0.1, drop_points=0.3, drop_beams=0.3)
    augmenter = Augmenter(settings, TAXONOMY, GRID, CAMERA_SETTINGS)
    sample = augmenter(frames[0], np.random.default_rng(seed), lambda: frames[1], database)
    assert sample.cameras[0].image_size == (64, 176)
    assert len(sample.boxes) == len(frames[0].boxes)
    assert_points_see_their_original_pixels(sample)


def test_tile_keeps_the_projection():
    rng = np.random.default_rng(0)
    cloud = Sample("cloud", rng.uniform([0, -100, -2], [400, 100, 2], (40_000, 3)))
    tile = sample_tile(attach_projections(cloud, build_coordinate_camera()), GRID, DATASET.info.sensor, rng)
    assert len(tile.points) < len(cloud.points)
    assert_points_see_their_original_pixels(tile)


def test_scene_edits_apply_once_all_cameras_are_dropped(frames, database):
    settings = AugmentSettings(paste={"count": 30}, drop_cameras={"all": 1})
    sample = Augmenter(settings, TAXONOMY, GRID, CAMERA_SETTINGS)(frames[0], np.random.default_rng(0), None, database)
    assert sample.cameras == ()
    assert len(sample.boxes) > len(frames[0].boxes)


def test_image_augmentation_covers_its_configured_ranges(frames):
    augmenter = Augmenter(AugmentSettings(), TAXONOMY, GRID, CAMERA_SETTINGS)
    sample = frames[0].select_points(np.arange(10))
    rng = np.random.default_rng(0)
    matrices = np.array([augmenter(sample, rng).cameras[0].intrinsics[:2, :2] for _ in range(100)]) / (150 * 0.75)
    determinants = np.linalg.det(matrices)
    np.testing.assert_allclose(np.quantile(np.sqrt(abs(determinants)), [0, 1]), [0.79, 1.15], atol=0.02)
    angles = np.arctan2(matrices[:, 0, 1], matrices[:, 1, 1])
    np.testing.assert_allclose(np.quantile(angles, [0, 1]), [-0.094, 0.094], atol=0.01)
    assert 35 < (determinants < 0).sum() < 65


@pytest.mark.parametrize("image_size", [(144, 256), (64, 176)])
@pytest.mark.parametrize("image_settings", [None, {"resize": [1, 1], "crop": False, "mirror": False, "rotation": 0}])
def test_disabled_image_augmentation_equals_the_test_time_fit(image_settings, image_size):
    camera = build_coordinate_camera(*image_size)
    augmenter = Augmenter(AugmentSettings(cameras=image_settings), TAXONOMY, GRID, CAMERA_SETTINGS)
    (actual,) = augmenter(Sample("a", np.ones((1, 3)), cameras=(camera,)), np.random.default_rng(0)).cameras
    expected = fit_camera(camera, CAMERA_SETTINGS)
    np.testing.assert_array_equal(actual.image, expected.image)
    np.testing.assert_array_equal(actual.intrinsics, expected.intrinsics)


def test_dropout_rates_match_the_settings():
    rng = np.random.default_rng(0)
    settings = CameraDropoutSettings(single=0.25, all=0.1)
    counts = np.array([len(drop_cameras("abcdef", settings, rng)) for _ in range(4000)])
    assert (counts == 0).mean() == pytest.approx(0.1, abs=0.02)
    assert counts[counts > 0].mean() == pytest.approx(4.5, abs=0.1)
