"""CALICO's losses, compared with loops over single keypoints."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch

from lidarpan.models.heads.contrastive import (
    ContrastiveSettings,
    RegionContrastHead,
    RegionContrastSettings,
    RegionDistillationHead,
    Similarities,
)
from lidarpan.models.parts import BuildContext, CameraFeatures, Features, FeatureSpec, FeatureSpecs
from lidarpan.structures import CameraImage, Grid, Sample, Sensor, Taxonomy
from lidarpan.structures.batch import Batch
from lidarpan.structures.keypoints import Keypoints

GRID = Grid(low=(-8, -4, -3), high=(12, 8, 3), voxel=(1, 1, 6))
CONTEXT = BuildContext(Taxonomy(), GRID, Sensor(), frozenset())
SPECS = FeatureSpecs(bev=FeatureSpec(6, 2, (10, 6, 1)), camera_bev=FeatureSpec(4, 1, (20, 12, 1)))
FRONT_CAMERA = CameraImage(
    "front",
    np.zeros((40, 60, 3), np.uint8),
    [[20, 0, 30], [0, 20, 20], [0, 0, 1]],
    [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]],
)


def build_sample(rng, region):
    """Return a sample whose keypoints have the ids `region`. About a fifth of them are outside the grid."""
    xyz = rng.uniform([-9, -4.5, -1], [13, 8.5, 1], (len(region), 3)).astype(np.float32)
    return Sample("frame", xyz, keypoints=Keypoints(xyz, region))


def is_in_grid(position):
    return -8 <= position[0] < 12 and -4 <= position[1] < 8


def interpolate_map(bev, cell_size, position):
    """Weight every cell of the (C, H, W) `bev` by the triangular kernel of bilinear interpolation."""
    weights = []
    for axis, cell_count in enumerate(bev.shape[:0:-1]):
        coordinate = np.clip((position[axis] - GRID.low[axis]) / cell_size - 0.5, 0, cell_count - 1)
        weights.append((1 - (torch.arange(cell_count) - float(coordinate)).abs()).clamp(min=0))
    return torch.einsum("cyx,x,y->c", bev, *weights)


def compute_cross_entropy(anchor, candidates, positive_index):
    return -float((torch.stack(candidates) @ anchor / 0.07).log_softmax(0)[positive_index])


def project_feature(projector, feature):
    return projector(feature[None])[0]


@torch.no_grad()
def test_contrast_terms_match_loops():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    head = RegionContrastHead(RegionContrastSettings(width=8, region_weight=0.3), CONTEXT, SPECS).eval()
    regions = [rng.integers(-1, 4, count) for count in (30, 21)]
    samples = [replace(build_sample(rng, region), second_view=build_sample(rng, region)) for region in regions]
    features = Features(Batch.from_samples(samples), None, None, torch.randn(4, 6, 6, 10))
    region_losses = []
    point_losses = []
    hits = []
    for frame, sample in enumerate(samples):
        positions = [sample.keypoints.xyz, sample.second_view.keypoints.xyz]
        indices = [index for index, pair in enumerate(zip(*positions, strict=True)) if all(map(is_in_grid, pair))]
        region = regions[frame][indices]
        assert 5 < len(indices) < len(regions[frame])
        members = [np.flatnonzero(region == value) if value >= 0 else [index] for index, value in enumerate(region)]
        region_embeddings = []
        point_embeddings = []
        for view, xyz in enumerate(positions):
            sampled = torch.stack([interpolate_map(features.bev[frame + 2 * view], 2, xyz[index]) for index in indices])
            extended = [torch.cat([row, sampled[group].amax(0)]) for row, group in zip(sampled, members, strict=True)]
            region_embeddings.append([project_feature(head.region_projector, row) for row in sampled])
            point_embeddings.append([project_feature(head.point_projector, row) for row in extended])
        for anchor in np.flatnonzero(region >= 0):
            for view in range(2):
                arguments = region_embeddings[view][anchor], region_embeddings[1 - view]
                region_losses.append(fmean(compute_cross_entropy(*arguments, index) for index in members[anchor]))
                point_losses.append(
                    compute_cross_entropy(point_embeddings[view][anchor], point_embeddings[1 - view], anchor)
                )
            similarities = torch.stack(region_embeddings[1]) @ region_embeddings[0][anchor]
            xy = positions[1][indices, :2]
            distances = [np.linalg.norm(xy[members[anchor]] - position, axis=1).min() for position in xy]
            candidates = [index for index, distance in enumerate(distances) if region[index] >= 0 or distance >= 2]
            hits.append(max(candidates, key=similarities.__getitem__) in members[anchor])
    outputs = head(features)
    expected = {"region": 0.3 * fmean(region_losses), "point": 0.7 * fmean(point_losses)}
    assert {name: float(term) for name, term in head.loss(outputs, features).items()} == pytest.approx(expected, 1e-4)
    target_cells = features.batch.keypoints.xyz[2:, :, :2] / 2
    assert float(outputs["region"].compute_accuracy(target_cells)) == pytest.approx(fmean(hits))


@pytest.mark.parametrize(("background_x", "expected"), [(0.5, 0.5), (3, 0), (9.5, 0.5)])
def test_accuracy_ignores_only_background_near_the_region_of_the_anchor(background_x, expected):
    """Two regions, at x = 0 and 10 cells, are each most similar to the background keypoint and then to themselves."""
    logits = torch.tensor([[[1, 0, 2], [0, 1, 2], [0, 0, 1]]], dtype=torch.float32)
    target_cells = torch.tensor([[[0.0, 0], [10, 0], [background_x, 0]]])
    assert Similarities(logits, torch.tensor([[0, 1, -1]])).compute_accuracy(target_cells) == expected


def test_distillation_matches_loop_over_visible_regions_and_does_not_train_lidar():
    torch.manual_seed(0)
    rng = np.random.default_rng(1)
    head = RegionDistillationHead(ContrastiveSettings(width=8), CONTEXT, SPECS).eval()
    samples = [build_sample(rng, rng.choice([-1, 0, 0, 0, 0, 1, 2], count)) for count in (60, 45, 30)]
    samples[:2] = [replace(sample, cameras=[FRONT_CAMERA]) for sample in samples[:2]]
    lidar_bev = torch.randn(3, 6, 6, 10, requires_grad=True)
    camera_bev = torch.randn(3, 4, 12, 20, requires_grad=True)
    camera_features = CameraFeatures(None, camera_bev, None, None)
    features = Features(Batch.from_samples(samples), None, None, lidar_bev, camera=camera_features)
    loss = head.loss(head(features), features)["region"]
    loss.backward()
    assert lidar_bev.grad is None and camera_bev.grad[:2].any() and not camera_bev.grad[2].any()
    region_means = []
    with torch.no_grad():
        for frame, sample in enumerate(samples[:2]):
            x, y, z = sample.keypoints.xyz.T
            valid_mask = (abs(y) < 1.5 * x) & (abs(z) < x) & np.array(list(map(is_in_grid, sample.keypoints.xyz)))
            xyz = sample.keypoints.xyz[valid_mask]
            region = sample.keypoints.region[valid_mask]
            anchors = [
                project_feature(head.camera_projector, interpolate_map(camera_bev[frame], 1, row)) for row in xyz
            ]
            targets = [project_feature(head.lidar_projector, interpolate_map(lidar_bev[frame], 2, row)) for row in xyz]
            for members in (np.flatnonzero(region == value) for value in set(region) - {-1}):
                region_means.append(
                    fmean(compute_cross_entropy(anchors[i], targets, j) for i in members for j in members)
                )
    assert len(region_means) > 3 and loss.item() == pytest.approx(fmean(region_means), 1e-4)
