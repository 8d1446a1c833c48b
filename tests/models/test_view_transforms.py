"""Compares the camera-only view transforms and the depth head with loops over pixels, voxels and points."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from lidarpan.models.network import Network
from lidarpan.models.view_transforms.matrix import lift_columns
from lidarpan.structures import Grid
from lidarpan.structures.batch import Batch
from lidarpan.training.optimizer import Optimizer
from lidarpan_ops.capacity import Capacities
from tests.support import builders
from tests.support.camera_networks import (
    CAMERA_ONLY_OVERRIDES,
    CAMERA_OVERRIDES,
    build_camera_batch,
    build_network_from_overrides,
    build_random_camera,
)
from tests.training.test_recipes import load_settings

DEPTH_BINS = "depth_bins: {low: 2, high: 22, step: 4}"
BIN_CENTERS = (4, 8, 12, 16, 20)
STRIDE = 8
LSS = f"{{type: depth_lss, width: 3, lidar_widths: null, hidden_layers: 0, oversample: 1, {DEPTH_BINS}}}"
MATRIX = f"{{type: matrix, width: 3, hidden_width: 6, depth_blocks: 1, column_blocks: 1, {DEPTH_BINS}}}"
VOXEL_SAMPLING = "{type: voxel_sampling}"


def build_network(view_transform, *overrides):
    return build_network_from_overrides(
        *CAMERA_OVERRIDES[:-1],
        CAMERA_ONLY_OVERRIDES[0],
        f"model.camera.view_transform={view_transform}",
        "data.grid.voxel=[1.6, 1.6, 1.6]",
        *overrides,
    ).eval()


@pytest.fixture(scope="module")
def batch():
    """Two samples with three cameras and with one, so that two images are padding."""
    return build_camera_batch(3, 1)


def make_image_features():
    return torch.randn(6, 8, 4, 6, generator=torch.Generator().manual_seed(0))


def get_valid_cameras(batch):
    """Return the sample index, camera index, intrinsics and `camera_from_lidar` of each valid camera of `batch`."""
    cameras = batch.cameras
    return [
        (
            sample,
            camera,
            *(matrix[sample, camera].double().numpy() for matrix in (cameras.intrinsics, cameras.camera_from_lidar)),
        )
        for sample, camera in cameras.valid.nonzero().tolist()
    ]


def unproject_pixel(row, column, depth, intrinsics, camera_from_lidar):
    camera_xyz = np.linalg.solve(intrinsics, [(column + 0.5) * STRIDE, (row + 0.5) * STRIDE, 1]) * depth
    return np.linalg.solve(camera_from_lidar, [*camera_xyz, 1])[:3]


def project_point(xyz, intrinsics, camera_from_lidar):
    """Return the row and column in the image features, and the depth, of `xyz`; None outside the image."""
    scaled_u, scaled_v, depth = intrinsics @ (camera_from_lidar @ [*xyz, 1])[:3]
    row = math.floor(scaled_v / depth / STRIDE)
    column = math.floor(scaled_u / depth / STRIDE)
    return (row, column, depth) if depth > 0 and 0 <= row < 4 and 0 <= column < 6 else None


def find_cell(xyz, grid):
    column, row = (math.floor((xyz[axis] - grid.low[axis]) / grid.voxel[axis]) for axis in range(2))
    return (row, column) if 0 <= column < grid.shape[0] and 0 <= row < grid.shape[1] else None


@torch.no_grad()
def test_lss_matches_loop_over_frustum_points(batch):
    network = build_network(LSS, "model.camera.view_transform.z_range=[-3, 3]")
    transform = network.camera.view_transform
    image_features = make_image_features()
    actual = transform(image_features, batch).bev
    logits, features = transform.predict(image_features).unflatten(0, (2, 3)).split([5, 3], 2)
    expected = torch.zeros_like(actual)
    for (sample, camera, *matrices), row, column, depth_bin in product(
        get_valid_cameras(batch), *map(range, (4, 6, 5))
    ):
        xyz = unproject_pixel(row, column, BIN_CENTERS[depth_bin], *matrices)
        if (cell := find_cell(xyz, network.spec.grid)) and abs(xyz[2]) < 3:
            probability = logits[sample, camera, :, row, column].softmax(0)[depth_bin]
            expected[sample, :, *cell] += probability * features[sample, camera, :, row, column]
    assert expected.flatten(1).any(1).all()
    torch.testing.assert_close(actual, expected)


@torch.no_grad()
def test_matrix_transform_matches_loop_over_rings_and_rays(batch):
    network = build_network(MATRIX)
    transform = network.camera.view_transform
    column_outputs = []
    transform.column_encoder.register_forward_hook(lambda module, inputs, outputs: column_outputs.extend(outputs))
    actual = transform(make_image_features(), batch).bev
    features, depth = (values.unflatten(0, (2, 3)) for values in column_outputs)
    bins_by_cell = {}
    rays = set()
    for (sample, camera, *matrices), column, depth_bin in product(get_valid_cameras(batch), range(6), range(5)):
        xyz = np.mean([unproject_pixel(row, column, BIN_CENTERS[depth_bin], *matrices) for row in range(4)], 0)
        if cell := find_cell(xyz, network.spec.grid):
            bins_by_cell.setdefault((sample, cell), set()).add(depth_bin)
            rays.add((sample, camera, column, cell))
    expected = torch.zeros_like(actual)
    for sample, camera, column, cell in rays:
        for depth_bin in bins_by_cell[sample, cell]:
            expected[sample, :, *cell] += depth[sample, camera, column, depth_bin] * features[sample, camera, column]
    assert expected.flatten(1).any(1).all()
    torch.testing.assert_close(actual, expected)


def test_cell_receives_every_bin_that_any_column_puts_there():
    depth = torch.tensor([[[0.25, 0.75], [0.5, 0.5]]])
    features = torch.tensor([[[4.0], [100.0]]])
    cell_indices = torch.tensor([[[0, 1], [1, -1]]])
    assert lift_columns(depth, features, cell_indices, 3).flatten().tolist() == [1, 104, 0]


@torch.no_grad()
def test_column_encoder_matches_loop_over_columns():
    encoder = build_network(MATRIX).camera.view_transform.column_encoder
    features = torch.randn(1, 3, 4, 6)
    depth = torch.randn(1, 5, 4, 6).softmax(1)
    column_features, column_depth = encoder(features, depth)
    row_logits = encoder.row_logits(features)[0, 0]
    for column in range(6):
        row_weights = row_logits[:, column].softmax(0)
        expected = sum(row_weights[row] * depth[0, :, row, column] for row in range(4))
        torch.testing.assert_close(column_depth[0, column], expected)
    # A maximum over rows depends neither on their order nor on duplicates.
    row_indices = [3, 3, 0, 2, 1]
    torch.testing.assert_close(encoder(features[:, :, row_indices], depth[:, :, row_indices])[0], column_features)


@torch.no_grad()
def test_matrix_transform_depth_depends_on_focal_length(batch):
    transform = build_network(MATRIX).camera.view_transform
    intrinsics = batch.cameras.intrinsics.clone()
    intrinsics[0, 1, 0, 0] *= 2
    zoomed_batch = replace(batch, cameras=replace(batch.cameras, intrinsics=intrinsics))
    logits, zoomed_logits = (transform(make_image_features(), inputs).depth_logits for inputs in (batch, zoomed_batch))
    assert (logits != zoomed_logits).flatten(2).any(2).nonzero().tolist() == [[0, 1]]


def test_voxel_sampling_and_its_gradient_match_loop_over_voxels(batch):
    network = build_network(VOXEL_SAMPLING)
    grid = network.spec.grid
    image_features = make_image_features().requires_grad_()
    actual = network.camera.view_transform(image_features, batch).bev
    weights = np.zeros((2, *grid.shape[::-1], 3, 4, 6), np.float32)
    for (sample, camera, *matrices), voxel in product(get_valid_cameras(batch), np.ndindex(grid.shape)):
        if projection := project_point(grid.low + (np.array(voxel) + 0.5) * grid.voxel, *matrices):
            weights[sample, *voxel[::-1], camera, *projection[:2]] = 1
    camera_counts = weights.sum((4, 5, 6), keepdims=True)
    assert {0, 1, 2} <= set(camera_counts.flat)
    weights = torch.from_numpy(weights / camera_counts.clip(min=1))
    expected = torch.einsum("bzyxnhw,bnchw->bzcyx", weights, image_features.unflatten(0, (2, 3))).flatten(1, 2)
    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, image_features, output_gradient) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_depth_loss_and_output_match_loop_over_points(batch):
    network = build_network(LSS, "model.heads.depth={type: depth}")
    points = batch.points.clone()
    points[::3, 4] = 0.1
    batch = replace(batch, points=points)
    features = network.extract_features(batch)
    features.camera.depth_logits.normal_()
    probabilities = features.camera.depth_logits.softmax(2)
    nearest_depths = {}
    for sample, camera, *matrices in get_valid_cameras(batch):
        for xyz in points[(batch.batch_index == sample) & (points[:, 4] == 0), :3].tolist():
            if projection := project_point(xyz, *matrices):
                key = sample, camera, *projection[:2]
                nearest_depths[key] = min(nearest_depths.get(key, math.inf), projection[2])
    pixel_losses = [
        torch.nn.functional.binary_cross_entropy(
            probabilities[sample, camera, :, row, column], torch.eye(5)[int((depth - 2) // 4)], reduction="sum"
        )
        for (sample, camera, row, column), depth in nearest_depths.items()
        if 2 <= depth < 22
    ]
    assert 0 < len(pixel_losses) < len(nearest_depths)
    torch.testing.assert_close(
        network.compute_losses(features)["depth"], {"cross_entropy": 3 * torch.stack(pixel_losses).mean()}
    )
    expected = sum(center * probabilities[:, :, depth_bin] for depth_bin, center in enumerate(BIN_CENTERS))
    torch.testing.assert_close(network.decode_outputs(network.run_heads(features), features).depth_maps, expected)


@torch.no_grad()
def test_depth_head_has_no_loss_or_map_without_images(batch):
    network = build_network(LSS, "model.heads.depth={type: depth}")
    batch = replace(batch, cameras=None)
    assert "depth" not in network.compute_batch_losses(batch)
    assert network(batch).depth_maps is None


def test_lidar_dropout_erases_whole_feature_pixels_only_in_training(batch):
    network = build_network_from_overrides(*CAMERA_OVERRIDES, "model.camera.view_transform.lidar_dropout=0.5")
    transform = network.camera.view_transform
    complete, reduced = (
        torch.nn.functional.pixel_unshuffle(transform.train(is_training).render_lidar_depth(batch), STRIDE)
        for is_training in (False, True)
    )
    is_erased = complete.any(1) & ~reduced.any(1)
    assert ((complete == reduced).all(1) | is_erased).all()
    assert 0.3 < is_erased.sum() / complete.any(1).sum() < 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "camera_bev_shape", "depth_shape"),
    [
        ("lss", (64, 200, 200), (41, 8, 22)),
        ("matrixvt", (80, 128, 128), (112, 16, 44)),
        ("m2bev", (12 * 96, 400, 400), None),
    ],
)
def test_full_size_config_has_published_shapes_on_nuscenes(name, camera_bev_shape, depth_shape):
    pytest.importorskip("timm")
    settings = load_settings(name, "nuscenes")
    info = replace(builders.get_dataset().info, grid=Grid(**settings.data.grid.model_dump(exclude_none=True)))
    network = Network(settings.build_model_spec(info)).to("meta")
    cameras = tuple(build_random_camera(seed, settings.data.cameras.image_size) for seed in range(6))
    batch = Batch.from_samples([replace(builders.get_dataset()[0], cameras=cameras)]).to("meta")
    features = network.extract_features(batch, network.build_voxel_indices(batch, Capacities()))
    assert features.camera.bev.shape[1:] == camera_bev_shape
    depth_logits = features.camera.depth_logits
    assert (None if depth_logits is None else depth_logits.shape[2:]) == depth_shape
    assert network.compute_losses(features).keys() == set(network.heads)
    Optimizer(network, settings.train, 1)  # raises if learning_rate_scales names no module


@pytest.mark.parametrize("view_transform", [LSS, MATRIX, VOXEL_SAMPLING], ids=["lss", "matrix", "voxel_sampling"])
@torch.no_grad()
def test_autocast_moves_no_feature_to_another_cell(batch, view_transform):
    transform = build_network(view_transform).camera.view_transform
    image_features = make_image_features().bfloat16()
    expected = transform(image_features.float(), batch).bev
    with torch.autocast("cpu", torch.bfloat16):
        actual = transform(image_features, batch).bev
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=0.03 * expected.abs().max())
