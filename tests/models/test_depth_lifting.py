"""Compares depth-aware lifting with loops over points and pixels."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from lidarpan.models.view_transforms.geometry import render_depth_images
from lidarpan.structures import Sample
from lidarpan.structures.batch import Batch
from tests.support.camera_networks import IMAGE_SIZE, build_camera_network, build_random_camera


def build_samples():
    """Return two samples, of one camera and of two, whose calibration is neither rigid nor free of skew."""
    rng = np.random.default_rng(0)
    augmented_from_lidar = np.diag([-1.1, 1.1, 1.1, 1])
    augmented_from_image = np.array([[1, 0.1, -2], [-0.1, 1, 3], [0, 0, 1]])
    cameras = [build_random_camera(seed).apply_transform(augmented_from_lidar) for seed in range(3)]
    cameras = [replace(camera, intrinsics=augmented_from_image @ camera.intrinsics) for camera in cameras]
    return [
        Sample("scan", (rng.normal(0, [12, 12, 2, 0, 0], (1500, 5))).astype(np.float32), cameras=tuple(sample_cameras))
        for sample_cameras in (cameras[:1], cameras[1:])
    ]


def project_nearest_points(points, camera, stride):
    depth_image = np.zeros((IMAGE_SIZE[0] // stride, IMAGE_SIZE[1] // stride))
    for xyz in points[:, :3]:
        scaled_u, scaled_v, depth = camera.intrinsics @ (camera.camera_from_lidar @ [*xyz, 1])[:3]
        pixel = math.floor(scaled_v / depth / stride), math.floor(scaled_u / depth / stride)
        if depth > 0 and 0 <= pixel[0] < depth_image.shape[0] and 0 <= pixel[1] < depth_image.shape[1]:
            depth_image[pixel] = min(depth, depth_image[pixel] or math.inf)
    return depth_image


@pytest.mark.parametrize("stride", [1, 8])
def test_depth_images_hold_nearest_point_of_own_sample(stride):
    samples = build_samples()
    batch = Batch.from_samples(samples)
    padding = torch.cat([torch.full((3, 5), math.nan), batch.points[:50] / 2])
    padded = replace(
        batch,
        points=torch.cat([batch.points, padding]),
        batch_index=torch.cat([batch.batch_index, batch.batch_index.new_full((len(padding),), -1)]),
    )
    actual = render_depth_images(padded, stride=stride)
    assert not actual[0, 1].any()
    for sample_index, sample in enumerate(samples):
        for camera_index, camera in enumerate(sample.cameras):
            expected = project_nearest_points(sample.points, camera, stride)
            assert expected.any()
            np.testing.assert_allclose(actual[sample_index, camera_index], expected, atol=1e-4)


def test_lidar_depth_input_omits_points_outside_grid():
    transform = build_camera_network().camera.view_transform
    sample = build_samples()[0]
    grid = transform.build_context.grid
    inside_mask = ((sample.points[:, :2] >= grid.low[:2]) & (sample.points[:, :2] <= grid.high[:2])).all(1)
    expected = project_nearest_points(sample.points[inside_mask], sample.cameras[0], 1)
    np.testing.assert_allclose(transform.render_lidar_depth(Batch.from_samples([sample]))[0, 0], expected, atol=1e-4)


@pytest.mark.parametrize("openpcdet_geometry", [False, True])
@torch.no_grad()
def test_lifting_matches_loop_over_frustum_points(openpcdet_geometry):
    overrides = f"model.camera.view_transform={{z_range: [-2, 3], openpcdet_geometry: {openpcdet_geometry}}}"
    transform = build_camera_network(overrides).camera.view_transform
    transform.downsample = torch.nn.Identity()
    predictions = []
    transform.predict.register_forward_hook(lambda _, inputs, output: predictions.append(output))
    samples = build_samples()
    lifted = transform(torch.randn(4, 8, 4, 6), Batch.from_samples(samples))
    logits, features = predictions[0].unflatten(0, (2, 2)).split([12, 8], 2)
    assert torch.equal(lifted.depth_logits, logits) and lifted.depth_edges.tolist() == list(range(1, 26, 2))

    expected = torch.zeros(2, 8, 32, 52)
    for sample_index, sample in enumerate(samples):
        for camera_index, bin_index, row, column in np.ndindex(len(sample.cameras), 12, 4, 6):
            camera = sample.cameras[camera_index]
            pixel = [column * 47 / 5, row * 31 / 3, 1] if openpcdet_geometry else [8 * column + 4, 8 * row + 4, 1]
            depth = 2 * bin_index + (1 if openpcdet_geometry else 2)
            position = np.linalg.solve(
                camera.camera_from_lidar, [*depth * np.linalg.solve(camera.intrinsics, pixel), 1]
            )
            coordinates = (position[:3] - [-20, -12.8, -2]) / [0.8, 0.8, 5]
            x, y, z = map(math.trunc if openpcdet_geometry else math.floor, coordinates)
            if 0 <= x < 52 and 0 <= y < 32 and z == 0:
                probability = logits[sample_index, camera_index, :, row, column].softmax(0)[bin_index]
                expected[sample_index, :, y, x] += probability * features[sample_index, camera_index, :, row, column]
    assert expected.count_nonzero() > 500
    torch.testing.assert_close(lifted.bev, expected, rtol=1e-4, atol=1e-5)
