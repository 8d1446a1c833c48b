"""Tests of each part against a naive reference implementation."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lidarpan.models.bev_grid import BevGrid
from lidarpan.models.heads.center_targets import assign_regression_cells, draw_heatmaps
from lidarpan.models.heads.refinement import RefinementOutput
from lidarpan.models.losses import SegmentationLoss, compute_lovasz_loss
from lidarpan.models.parts import Decoded, Features
from lidarpan.models.postprocessing.panoptic import FusionSettings, PanopticFusion
from lidarpan.structures import Boxes, Raster, Taxonomy
from lidarpan.structures.batch import Batch, BoxBatch, RasterBatch
from lidarpan_ops.capacity import Capacities
from tests.support import builders


def extract_features(network, batch):
    return network.extract_features(batch, network.build_voxel_indices(batch))


@torch.no_grad()
def test_context_pooling_matches_dense_height_compression():
    network = builders.build_calibrated_network()
    batch = builders.build_batch()
    x = network.backbone(network.encoder(batch.points, network.build_voxel_indices(batch)))[-1]
    compression = network.neck.levels[0][0]
    expansion = network.neck.unfold
    dense = x.dense().flatten(3).permute(0, 3, 1, 2)
    convolved = F.conv2d(dense, compression.layer.weight.flatten(2, 3).permute(3, 2, 1, 0), padding=1)
    expected = compression.norm(convolved.flatten(2)).relu().view_as(convolved)
    torch.testing.assert_close(compression(x), expected, rtol=1e-4, atol=1e-4)

    bev, context = network.neck(x)
    batch_index, column, row, height = x.level.coordinates().unbind(1)
    expanded = torch.einsum("bcyx,zco->byxzo", bev, expansion.layer.weight[0, 0])
    expected = expansion.norm(expanded[batch_index, row, column, height]).relu()
    torch.testing.assert_close(context.features, expected, rtol=1e-4, atol=1e-4)


def test_lovasz_loss_equals_integral_of_one_minus_iou_over_thresholds():
    torch.manual_seed(0)
    probabilities = torch.rand(4, 60).softmax(0)
    labels = torch.randint(-1, 3, (60,))
    targets = labels == torch.arange(4)[:, None]
    valid_mask = (labels >= 0).expand(4, -1)
    errors = (targets.float() - probabilities).abs() * valid_mask
    error_mask = errors[:3, None] > torch.linspace(0, 1, 5001)[:, None]  # class 3 does not occur
    expected = (error_mask.sum(2) / (error_mask | targets[:3, None]).sum(2)).mean()
    assert compute_lovasz_loss(probabilities, targets, valid_mask) == pytest.approx(expected.item(), abs=1e-3)


def test_segmentation_loss_uses_majority_label_and_accepts_any_coarse_member():
    loss = SegmentationLoss(Taxonomy(things=("car",), stuff=("road", "wall"), coarse={"any": ("road", "wall")}))
    group_indices = torch.tensor([0, 0, 0, 1, 1, 1, 2, -1])
    labels = torch.tensor([1, 0, 1, -1, -1, 3, -1, 0], dtype=torch.int32)
    assert loss.compute_majority_labels(group_indices, 4, labels).tolist() == [1, 3, -1, -1]
    probabilities = torch.tensor([[0.2, 0.5, 0.3], [0.1, 0.3, 0.6], [0.9, 0.05, 0.05], [0.9, 0.05, 0.05]])
    terms = loss(probabilities.log(), group_indices, labels)
    assert terms["cross_entropy"] == pytest.approx(-(math.log(0.5) + math.log(0.9)) / 2)
    assert terms["lovasz"] == pytest.approx(0.5)


def test_heatmaps_match_individually_drawn_gaussians():
    bev_grid = BevGrid((-4, -3), (0.25, 0.25), (40, 30))
    geometry = [[0, 0, 0, 12, 3, 2, 1], [0.6, 0, 0, 4, 2, 2, 0], [5.9, -2.9, 0, 1, 1, 2, 0], [6.1, 0, 0, 4, 2, 2, 0]]
    boxes = Boxes(np.float32([*geometry, [-3, 3, 0, 4, 2, 2, 0]]), np.array([0, 0, 1, 1, -1]))
    expected = np.zeros((3, 30, 40))
    (row, column) = np.mgrid[:30, :40]
    for (x, y, _, length, width, *_), label in zip(boxes.geometry / 0.25, boxes.label, strict=True):
        side_sum = length + width
        area = length * width
        overlap = 0.1
        dx = column - int(x + 16)
        dy = row - int(y + 12)
        roots = (
            (side_sum + math.sqrt(side_sum * side_sum - 4 * area * (1 - overlap) / (1 + overlap))) / 2,
            side_sum + math.sqrt(side_sum * side_sum - 4 * (1 - overlap) * area),
            math.sqrt(overlap * overlap * side_sum * side_sum + 4 * overlap * (1 - overlap) * area)
            - overlap * side_sum,
        )
        radius = max(int(min(roots)), 2)
        gaussian = np.exp(-(dx**2 + dy**2) / (2 * ((2 * radius + 1) / 6) ** 2)) * (
            np.maximum(abs(dx), abs(dy)) <= radius
        )
        expected[label] = np.maximum(expected[label], gaussian * (x + 16 < 40))
    actual = draw_heatmaps(BoxBatch.from_boxes([None, boxes]), bev_grid, 2)
    np.testing.assert_allclose(actual[1].T.reshape(3, 30, 40), expected, atol=1e-6)
    assert not actual[0].any()


def test_regression_cell_is_assigned_to_nearer_box():
    boxes = Boxes(np.float32([[1.5, 0.5, 0, 1, 1, 1, 0], [3.4, 0.5, 0, 1, 1, 1, 0]]), np.array([0, 0]))
    cells = assign_regression_cells(BoxBatch.from_boxes([boxes]), BevGrid((0, 0), (1, 1), (6, 1)), 1)[0]
    assert [row[row >= 0].tolist() for row in cells] == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize("use_paper_settings", [False, True])
def test_outputs_that_minimize_detection_loss_decode_to_gt_boxes(use_paper_settings):
    options = (
        "{separate_branches: true, yaw_axis: false, regression_radius: 0, min_heat: 0.7}"
        if use_paper_settings
        else "{}"
    )
    network = builders.build_network(f"model.heads.detection={options}").eval()
    batch = builders.build_batch(0)
    expected = Boxes(
        np.float32([[3.1, -7.3, -1, 4.2, 1.8, 1.5, 2.8], [-11.9, 5.2, -0.8, 0.7, 0.6, 1.8, -1.1]]),
        np.array([0, 1]),
        velocity=np.float32([[1, -0.5], [np.nan, np.nan]]),
    )
    head = network.heads["detection"]
    with torch.no_grad():
        features = extract_features(network, replace(batch, boxes=BoxBatch.from_boxes([expected])))
        outputs = head(features).clone().requires_grad_()
    optimizer = torch.optim.Adam([outputs], 0.3, betas=(0.7, 0.9))
    for step in range(150):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.3 * 0.965**step
        sum(head.loss(outputs, features).values()).backward()
        optimizer.step()
    actual = head.decode(outputs.detach(), features)["boxes"]
    order = actual.label[0, :2].argsort()
    assert actual.valid.sum() == 2 and actual.label[0, order].tolist() == [0, 1] and actual.score[0, 1] > 0.85
    np.testing.assert_allclose(actual.geometry[0, order], expected.geometry, atol=0.02)
    np.testing.assert_allclose(actual.velocity[0, order[0]], expected.velocity[0], atol=0.02)


def test_detection_loss_has_no_gradient_outside_annotated_region():
    network = builders.build_network()
    sample = builders.get_dataset()[0]
    front_region = Raster.from_extent(np.ones((1, 1, 1), np.int8), (0, 100, -100, 100))
    batch = Batch.from_samples([replace(sample, boxes=sample.boxes[:0], annotated_region=front_region)])
    head = network.heads["detection"]
    features = extract_features(network, batch)
    outputs = head(features)
    (gradient,) = torch.autograd.grad(sum(head.loss(outputs, features).values()), outputs)
    assert torch.equal(gradient[0].abs().sum(1) > 0, head.bev_grid.compute_cell_centers("cpu")[:, 0] >= 0)


def test_batched_raster_sampling_matches_single_rasters():
    rng = np.random.default_rng(0)
    transform = np.array([[0.6, -0.8, 0, 1], [0.8, 0.6, 0, -2], [0, 0, 1, 0], [0, 0, 0, 1]])
    rasters = [
        Raster.from_extent(rng.integers(-1, 2, (2, *shape), dtype=np.int8), (-5, 4, -3, 6)).apply_transform(transform)
        for shape in ((7, 3), (4, 9))
    ]
    xy = rng.uniform(-9, 9, (200, 2)).astype(np.float32)
    expected = [rasters[0].sample_values(xy), np.full((2, 200), -1), rasters[1].sample_values(xy)]
    np.testing.assert_array_equal(
        RasterBatch.from_rasters([rasters[0], None, rasters[1]]).sample_values(torch.from_numpy(xy)), expected
    )


def test_refinement_mixes_probabilities_by_paper_formula():
    torch.manual_seed(0)
    first_stage = torch.rand(3, 10).softmax(1)
    box_classes = torch.tensor([[0.6, 0.1, 0.05, 0.25]])
    mask = 0.8
    refinement_output = RefinementOutput(
        None, box_classes.log(), torch.tensor([1, -1]), torch.tensor([0, -1]), torch.tensor([mask, 0.5]).logit()
    )
    expected = first_stage.clone()
    expected[1] *= mask * 0.25 + 1 - mask
    expected[1, :3] += mask * box_classes[0, :3]
    torch.testing.assert_close(builders.build_network().refinement.decode(refinement_output, first_stage), expected)


def test_refinement_loss_does_not_backpropagate_to_first_stage():
    network = builders.build_calibrated_network()
    batch = builders.build_batch()
    sum(network.compute_batch_losses(batch, network.build_voxel_indices(batch))["refinement"].values()).backward()
    assert {name.split(".")[0] for name, value in network.named_parameters() if value.grad is not None} == {
        "refinement"
    }


def test_refinement_subsamples_boxes_uniformly_in_training(monkeypatch):
    network = builders.build_network()
    batch = builders.build_batch(0)
    half_space_boxes = torch.tensor([[[side * 500.0, 0, 0, 1000, 1000, 100, 0] for side in (1, -1)]])
    boxes = BoxBatch(half_space_boxes, torch.zeros(1, 2).long(), torch.ones(1, 2, dtype=torch.bool))
    features = network.extract_features(batch, network.build_voxel_indices(batch))
    monkeypatch.setattr("lidarpan.models.heads.refinement.MIN_TRAINING_POINTS", 1)
    training_output, inference_output = (network.refinement.train(mode)(features, boxes) for mode in (True, False))
    assert (
        len(inference_output.point_indices) == len(batch.points)
        and len(training_output.point_indices.unique()) == len(batch.points) // 4
    )
    assert (training_output.box_indices.bincount() - inference_output.box_indices.bincount() / 4).abs().max() < 2


def test_panoptic_fusion_matches_hand_computed_instances():
    vehicle = 0
    pedestrian = 1
    road = 3
    cases = [  # x, class, and instance; letters are clusters
        (5.0, vehicle, 1),  # in both vehicle boxes: the higher score wins
        (8.0, vehicle, 3),
        (9.7, vehicle, 3),  # 0.7 m past the box
        (5.5, pedestrian, 2),  # in a vehicle's box and in its own
        (4.0, road, 0),
        (3.1, pedestrian, "a"),  # only in a box of another class
        (-9.0, vehicle, "b"),  # only in a low-score box
        (-9.2, vehicle, "b"),
        (-9.1, pedestrian, "c"),
        (-12.0, vehicle, "d"),
    ]
    x, classes, expected = zip(*cases, strict=True)
    batch = Batch(F.pad(torch.tensor(x)[:, None], (0, 4)), torch.zeros(len(x), dtype=torch.int32), 1)
    geometry = torch.tensor(
        [[[center_x, 0, 0, length, 2, 2, 0] for center_x, length in [(5, 4), (5.5, 1), (7, 4), (-9, 4)]]]
    )
    labels = torch.tensor([[vehicle, pedestrian, vehicle, vehicle]])
    scores = torch.tensor([[0.9, 0.8, 0.7, 0.2]])
    decoded = Decoded(
        BoxBatch(geometry, labels, scores > 0, None, scores), probabilities=F.one_hot(torch.tensor(classes), 10)
    )
    network = builders.build_network()
    features = Features(batch, network.build_voxel_indices(batch), None, None)
    fused = PanopticFusion(FusionSettings(), network.build_context)(features, decoded)
    cluster_letters = {}
    actual = [
        instance_id if instance_id <= 4 else cluster_letters.setdefault(instance_id, "abcdef"[len(cluster_letters)])
        for instance_id in fused.instance.tolist()
    ]
    assert actual == list(expected) and fused.semantic.tolist() == list(classes)
    fused = PanopticFusion(FusionSettings(min_points=2), network.build_context)(features, decoded)
    assert fused.semantic.tolist()[5:] == [road, vehicle, vehicle, road, road]
    assert (fused.instance[5:] > 0).tolist() == [False, True, True, False, False]


@pytest.mark.parametrize("thing_logit", [0, -100])
@pytest.mark.parametrize("boxes", [None, ("car", "obstacle")])
def test_fusion_on_things_equals_fusion_on_all_points(boxes, thing_logit):
    """With capacities, fusion runs on all points. The coarse box class "obstacle" gives instances to a stuff class."""
    taxonomy = Taxonomy(
        things=("car", "person"), stuff=("road", "pole", "sky"), coarse={"obstacle": ("person", "pole")}, boxes=boxes
    )
    network = builders.build_network()
    fusion = PanopticFusion(FusionSettings(min_points=3), replace(network.build_context, taxonomy=taxonomy))
    batch = builders.build_batch(0, 1)
    batch = replace(batch, batch_index=batch.batch_index.where(torch.rand(len(batch.points)) > 0.1, -1))
    logits = torch.randn(len(batch.points), 5) + thing_logit * torch.tensor([1, 1, 0, 0, 0])
    geometry = torch.tensor([[x, 0, 0, 6, 6, 9, 0.3] for x in (-4, 4)]).repeat(2, 1, 1)
    box_batch = BoxBatch(geometry, torch.tensor([[0, 1], [1, 0]]), torch.ones(2, 2).bool(), None, torch.ones(2, 2))
    decoded = Decoded(box_batch, probabilities=logits.softmax(1), center_offsets=torch.randn(len(logits), 2) / 5)
    actual, expected = (
        fusion(Features(batch, network.build_voxel_indices(batch, capacities), None, None), decoded)
        for capacities in (None, Capacities())
    )
    assert torch.equal(actual.semantic, expected.semantic) and torch.equal(actual.instance, expected.instance)
    assert actual.instance[actual.semantic == 3].any() == (boxes is not None)
    assert (actual.instance > 2).any() == (thing_logit == 0)
