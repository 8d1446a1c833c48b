"""Tests of the detectors' parts against naive reference implementations."""

import logging
import math
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
from torch import nn

from lidarpan import InputError
from lidarpan.config import load_config
from lidarpan.inference.predictor import Predictor
from lidarpan.models.encoders.voxel import PillarEncoder, PillarSettings, VfeSettings, VoxelFeatureEncoder
from lidarpan.models.heads import detection
from lidarpan.models.heads.anchor import AnchorHead, AnchorSettings
from lidarpan.models.heads.center_groups import CenterGroupsHead, CenterGroupsSettings
from lidarpan.models.heads.query import DecoderLayer, QueryHead, QuerySettings, _embed_positions
from lidarpan.models.network import Network
from lidarpan.models.parts import BuildContext, Features, FeatureSpec, FeatureSpecs
from lidarpan.models.spec import ModelSettings, ModelSpec
from lidarpan.structures import Boxes, Grid, Raster, Sample, Sensor, Taxonomy
from lidarpan.structures.batch import Batch
from lidarpan.training.finetuning import load_pretrained_weights
from lidarpan.training.settings import TrainSettings
from lidarpan_ops.boxes import iou_3d
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.sparse import SparseTensor
from lidarpan_ops.voxelize import voxelize
from tests.support import builders

GRID = Grid(low=(-12, -8, -3), high=(12, 8, 1), voxel=(0.5, 0.5, 1))
CLASSES = ("car", "pedestrian", "truck", "traffic_cone")
BUILD_CONTEXT = BuildContext(Taxonomy(things=CLASSES), GRID, Sensor(), frozenset({"boxes", "velocity"}))
POINT_SPECS = FeatureSpecs(points=FeatureSpec(5))
BEV_SPECS = FeatureSpecs(bev=FeatureSpec(6, shape=GRID.shape))
HEAD_FACTORIES = {
    "anchor": lambda: AnchorHead(AnchorSettings(), BUILD_CONTEXT, BEV_SPECS),
    "center_groups": lambda: CenterGroupsHead(CenterGroupsSettings(width=4), BUILD_CONTEXT, BEV_SPECS),
    "query": lambda: QueryHead(
        QuerySettings(queries=30, width=8, attention_heads=2, dropout=0), BUILD_CONTEXT, BEV_SPECS
    ),
}


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def generate_batch(point_count=600):
    """Generate two samples of `point_count` points in total, concentrated in a few cells, with some outside the
    grid.
    """
    points = torch.randn(point_count, 5) * torch.tensor([0.8, 0.8, 2, 1, 1]) + torch.tensor([10, 0, -1, 0, 0])
    return Batch(points, (torch.arange(point_count) >= point_count // 3).int(), 2)


def voxelize_reference(batch, voxel_size, max_points=None, max_voxels=None):
    """Return the points of each (batch index, y, x, z) cell, inserted one point at a time."""
    cells = {}
    for point, batch_index in zip(batch.points, batch.batch_index.tolist(), strict=True):
        if ((point[:3] >= torch.tensor(GRID.low)) & (point[:3] < torch.tensor(GRID.high))).all():
            x, y, z = ((point[:3] - torch.tensor(GRID.low)) / torch.tensor(voxel_size)).long().tolist()
            if (batch_index, y, x, z) in cells or sum(cell[0] == batch_index for cell in cells) != max_voxels:
                cells.setdefault((batch_index, y, x, z), []).append(point)
    return {cell: torch.stack(cells[cell][:max_points]) for cell in sorted(cells)}


@pytest.mark.parametrize("max_voxels", [40, 1000])
@pytest.mark.parametrize("padded", [False, True])
def test_voxel_limits_keep_first_points_and_voxels_of_each_sample(device, max_voxels, padded):
    batch = generate_batch()
    capacities = Capacities()
    expected = voxelize_reference(batch, GRID.voxel, 3, max_voxels)
    device_batch = batch.to(device)

    voxels = capacities.run(
        lambda: voxelize(
            device_batch.points,
            GRID.low,
            GRID.voxel,
            GRID.shape,
            batch_index=device_batch.batch_index,
            batch_size=2,
            headroom=1,
            max_voxels=max_voxels,
            capacities=capacities if padded else None,
        )
    )
    assert bool(voxels.is_truncated) == (max_voxels == 40) and voxels.level.shape == (48, 32, 5)
    valid_mask = voxels.level.keys >= 0
    assert voxels.level.coordinates()[valid_mask][:, [0, 2, 1, 3]].tolist() == [list(cell) for cell in expected]
    expected_means = torch.stack([points.mean(0) for points in expected.values()])
    torch.testing.assert_close(voxels.mean(device_batch.points, 3)[valid_mask].cpu(), expected_means)


def run_reference_point_net(net, groups):
    """Apply the layers of `net` to `groups`, a list of each voxel's point features."""
    for block in net:
        outputs = torch.relu(block.norm(block.layer(torch.cat(groups)))).split([len(group) for group in groups])
        groups = [
            torch.cat([point_features, point_features.amax(0).expand_as(point_features)], 1)
            for point_features in outputs
        ]
    return torch.stack([point_features.amax(0) for point_features in outputs])


@pytest.mark.parametrize(("pillars", "max_points"), [(True, 6), (True, None), (False, 2), (False, None)])
@pytest.mark.parametrize("training", [True, False])
def test_pillar_and_vfe_encoders_match_reference_point_net(pillars, max_points, training):
    encoder_class, settings_class = (PillarEncoder, PillarSettings) if pillars else (VoxelFeatureEncoder, VfeSettings)
    encoder, reference = (
        encoder_class(settings_class(widths=(8, 12, 6), max_points=max_points), BUILD_CONTEXT, POINT_SPECS).train(
            training
        )
        for _ in range(2)
    )
    for block in encoder.net:
        block.norm.bias.data.normal_()
    reference.load_state_dict(encoder.state_dict())
    batch = generate_batch()
    groups = []
    for (_, y, x, _), points in voxelize_reference(batch, (0.5, 0.5, 4 if pillars else 1), max_points).items():
        inputs = torch.cat([points, points[:, :3] - points[:, :3].mean(0)], 1)
        if pillars:
            inputs = torch.cat([inputs, points[:, :3] - torch.tensor([x / 2 - 11.75, y / 2 - 7.75, -1])], 1)
            inputs = nn.functional.pad(inputs, (0, 0, 0, (max_points or len(inputs)) - len(inputs)))
        groups.append(inputs)
    actual = encoder(batch.points, encoder.voxelize(batch, None)).features
    expected = run_reference_point_net(reference.net, groups)
    tolerances = {"rtol": 1e-3, "atol": 1e-4}
    torch.testing.assert_close(actual, expected, **tolerances)
    for output in (actual, expected):
        output.square().mean().backward()
    torch.testing.assert_close(
        [parameter.grad for parameter in encoder.parameters()],
        [parameter.grad for parameter in reference.parameters()],
        **tolerances,
    )
    statistics = (
        [(block.norm.running_mean, block.norm.running_var) for block in module.net] for module in (encoder, reference)
    )
    torch.testing.assert_close(*statistics, **tolerances)


def build_network(name, *overrides, grid=GRID):
    info = builders.get_dataset().info
    settings = ModelSettings.parse(load_config(builders.SMALL_MODELS[name], overrides)["model"], name)
    return Network(ModelSpec(model=settings, taxonomy=info.taxonomy, grid=grid, sensor=info.sensor, labels=info.labels))


def test_voxelnet_middle_layers_match_dense_convolutions():
    network = build_network("voxelnet", grid=GRID.model_copy(update={"voxel": (0.5, 0.5, 0.4)}))
    batch = generate_batch()
    x = network.encoder(batch.points, network.build_voxel_indices(batch))
    dense = x.dense().permute(0, 4, 2, 1, 3)
    z_sizes = []
    for block, stride, padding in zip(network.backbone.layers, (2, 1, 2), (1, 0, 1), strict=True):
        dense = nn.functional.conv3d(
            dense, block.layer.weight.permute(4, 3, 0, 1, 2), None, (1, 1, stride), (1, 1, padding)
        )
        dense = nn.functional.batch_norm(dense, None, None, training=True, eps=1e-3).relu()
        z_sizes.append(dense.shape[4])
    assert z_sizes == [5, 3, 2]
    torch.testing.assert_close(network.backbone(x)[-1].dense().permute(0, 4, 2, 1, 3), dense, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("z_size", [1, 2, 7, 12, 16, 32, 40])
def test_sparse_encoder_keeps_top_and_bottom_layers(z_size):
    grid = Grid(low=(0, 0, 0), high=(8 * z_size, 8, z_size), voxel=(1, 1, 1))
    backbone = build_network(
        "second", "model.backbone={widths: [4, 4, 4, 4], blocks: [0, 0, 0, 0]}", grid=grid
    ).backbone
    for z in {0, z_size - 1}:
        level = SparseTensor.from_coordinates(
            torch.ones(1, 5), torch.tensor([[0, 0, 0, z]]), backbone.input_specs["voxel"].shape
        ).level
        assert backbone.prepare_levels(level).voxel_count > 0


def build_sample(boxes, labels, region=None):
    boxes = Boxes(np.array(boxes, np.float32).reshape(-1, 7), np.array(labels, np.int64))
    return Sample("frame", np.zeros((1, 5), np.float32), boxes=boxes, annotated_region=region)


def build_features(*samples, bev=None):
    batch = Batch.from_samples(samples)
    voxels = voxelize(batch.points, GRID.low, GRID.voxel, GRID.shape)
    return Features(batch, voxels, batch.points, torch.randn(len(samples), 6, 32, 48) if bev is None else bev)


def generate_boxes(box_count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=box_count)
    sizes = np.array([[4.3, 1.8, 1.6], [0.7, 0.7, 1.7], [7, 2.5, 3], [0.5, 0.5, 1]])[labels] * rng.uniform(
        0.7, 1.4, (box_count, 3)
    )
    return np.column_stack(
        [rng.uniform([-11.9, -7.9, -2], [11.9, 7.9, 0], (box_count, 3)), sizes, rng.uniform(-7, 7, box_count)]
    ), labels


def compute_axis_aligned_bounds(boxes):
    spans = np.where((np.abs(np.sin(boxes[:, 6:])) > 0.5**0.5), boxes[:, [4, 3]], boxes[:, [3, 4]])
    return boxes[:, :2] - spans / 2, boxes[:, :2] + spans / 2


def test_windowed_anchor_assignment_matches_exhaustive_assignment():
    anchors = HEAD_FACTORIES["anchor"]().anchors
    frames = [generate_boxes(25, 0), generate_boxes(9, 1)]
    anchor, box, positive, background = anchors.assign_targets(
        Batch.from_samples([build_sample(*annotations) for annotations in frames]).boxes
    )
    all_anchors = anchors.generate_boxes(torch.arange(background.shape[1])).double().numpy()
    label = np.arange(len(all_anchors)) // 2 % 4
    for batch_index, (boxes, labels) in enumerate(frames):
        (low, high) = compute_axis_aligned_bounds(all_anchors)
        (box_low, box_high) = compute_axis_aligned_bounds(boxes)
        intersection = (np.minimum(high[:, None], box_high) - np.maximum(low[:, None], box_low)).clip(0).prod(2)
        iou = (
            intersection
            / ((high - low).prod(1)[:, None] + (box_high - box_low).prod(1) - intersection)
            * (label[:, None] == labels)
        )
        positive_iou, negative_iou = anchors.overlaps.numpy()[label].T
        actual = dict(
            zip(
                anchor[batch_index][positive[batch_index]].tolist(),
                box[batch_index][positive[batch_index]].tolist(),
                strict=True,
            )
        )
        above_threshold_mask = iou.max(1) >= positive_iou
        best_match_mask = iou > iou.max(0) - 1e-5  # rounding decides among ties for the best
        assert len(actual) == positive[batch_index].sum() and above_threshold_mask.sum() > 5
        assert (
            set(np.flatnonzero(above_threshold_mask))
            <= set(actual)
            <= set(np.flatnonzero(above_threshold_mask | best_match_mask.any(1)))
        )
        assert best_match_mask[list(actual)].any(0).all() and all(
            iou[anchor_index, box_index] > iou[anchor_index].max() - 1e-5 for anchor_index, box_index in actual.items()
        )
        assert set(np.flatnonzero(~background[batch_index])) == set(np.flatnonzero(iou.max(1) >= negative_iou)) | set(
            actual
        )


def test_small_box_between_anchors_gets_positive_anchor():
    coarse_specs = FeatureSpecs(bev=FeatureSpec(6, stride=4, shape=(12, 8, 1)))
    boxes = Batch.from_samples([build_sample([0, 0, -1, 0.3, 0.3, 1, 0], [3])]).boxes
    assert AnchorHead(AnchorSettings(), BUILD_CONTEXT, coarse_specs).anchors.assign_targets(boxes).positive_mask.any()


def test_default_anchors_follow_class_names_and_ground_height(caplog):
    names = ("Construction-Vehicle", "two_wheeler", "Buses", "forklift", "Car")
    build_context = replace(BUILD_CONTEXT, taxonomy=Taxonomy(things=names), sensor=Sensor(height=5))
    head = AnchorHead(
        AnchorSettings(anchors={"car": {"size": [3, 2, 1], "bottom": 0.5}, "cra": {"size": [1, 1, 1]}}),
        build_context,
        BEV_SPECS,
    )
    head.anchors.shapes[4] = 9  # as if loaded from another checkpoint
    geometry = head.anchors.generate_boxes(torch.arange(0, 10, 2))
    assert geometry[:, 3].tolist() == pytest.approx([6.7, 1.85, 11, 2, 3])
    assert (geometry[:, 2] - geometry[:, 5] / 2).tolist() == pytest.approx([-5, -5, -5, -5, -4.5])
    features = build_features(build_sample([], []))
    with caplog.at_level(logging.INFO, "lidarpan"):
        head.loss(head(features), features)
    assert "known for 'forklift'" in caplog.text and "'cra' is not used" in caplog.text


@torch.no_grad()
def test_box_branches_on_patches_match_dense_branches():
    head = HEAD_FACTORIES["center_groups"]().eval()
    assert head.groups == [["car"], ["pedestrian", "traffic_cone"], ["truck"]]
    (hidden, output) = head.box
    outputs = head(build_features(build_sample([], []), build_sample([], [])))
    hidden.norm.bias.normal_()
    cells = torch.cat([torch.randint(32 * 48, (2, 3, 20)), torch.tensor([0, 47, 48, 1535]).expand(2, 3, 4)], 2)
    actual = head.predict_box_codes(outputs, cells)
    hidden_features = hidden(outputs.shared_features).split(4, 1)
    for group in range(3):
        maps = []
        for branch, size in enumerate([2, 1, 3, 2, 2], start=5 * group):
            channels = slice(3 * branch, 3 * branch + size)
            maps.append(
                nn.functional.conv2d(hidden_features[branch], output.weight[channels], output.bias[channels], padding=1)
            )
        expected = detection.gather_features(torch.cat(maps, 1).flatten(2).mT, cells[:, group])
        torch.testing.assert_close(actual[:, group], expected, rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_nms_suppresses_only_within_class_group():
    head = HEAD_FACTORIES["center_groups"]().eval()
    features = build_features(build_sample([], []))
    head.box[1].weight.zero_(), head.box[1].bias.zero_()
    outputs = head(features)
    outputs.heatmap_logits.fill_(-9)[0, 500, head.slots] = torch.tensor([0.0, 1, 2, 3])
    boxes = head.decode(outputs, features)["boxes"]
    assert [CLASSES[label] for label in boxes.label[boxes.valid]] == ["traffic_cone", "truck", "car"]


@torch.no_grad()
def test_queries_are_highest_heatmap_peaks():
    queries = HEAD_FACTORIES["query"]().eval()(build_features(build_sample([], [])))
    heatmaps = queries.heatmap_logits[0].sigmoid().view(32, 48, 4).numpy()
    peaks = []
    for y, x, label in np.ndindex(heatmaps.shape):
        is_interior = 0 < y < 31 and 0 < x < 47
        if label in (1, 3) or (
            is_interior and heatmaps[y, x, label] == heatmaps[y - 1 : y + 2, x - 1 : x + 2, label].max()
        ):
            peaks.append((-heatmaps[y, x, label], y * 48 + x, label))
    actual = zip(queries.cell_indices[0].tolist(), queries.label[0].tolist(), strict=True)
    assert set(actual) == {peak[1:] for peak in sorted(peaks)[:30]}


@torch.no_grad()
def test_position_embedding_resolves_distant_cells_in_bfloat16():
    layers = DecoderLayer(QuerySettings()).map_position
    xy = torch.tensor([[129.5, 3.5], [130.5, 3.5]])
    with torch.autocast("cpu", torch.bfloat16):
        first, second = _embed_positions(layers, xy)
    assert xy.bfloat16().unique().numel() == 2 and not first.equal(second)


@torch.no_grad()
def test_query_assignment_minimizes_total_cost():
    head = QueryHead(QuerySettings(queries=6, width=8), BUILD_CONTEXT, BEV_SPECS).eval()
    queries = head(build_features(build_sample([], [])))
    predicted_boxes = detection.decode_boxes(queries.code, queries.cell_indices, head.bev_grid)[0]
    gt_boxes = predicted_boxes[[4, 1, 2, 0]] + 0.3 * torch.rand(4, 7)
    labels = [2, 0, -1, 0]
    assignment = head.assign_targets(queries, Batch.from_samples([build_sample(gt_boxes.numpy(), labels)]).boxes)[
        0
    ].tolist()

    def compute_cost(query, box):
        p = queries.logits[0, query, labels[box]].sigmoid().item()
        pair = torch.stack([predicted_boxes[query], gt_boxes[box]])
        focal = -0.25 * (1 - p) ** 2 * math.log(p) + 0.75 * p**2 * math.log(1 - p)
        pair[:, 2] += pair[:, 5] / 2
        distance = ((pair[0, :2] - pair[1, :2]).abs() / torch.tensor([24, 16])).sum()
        return 0.15 * focal + 0.25 * distance.item() - 0.25 * iou_3d(pair[:1], pair[1:]).item()

    expected = min(permutations(range(6), 3), key=lambda permutation: sum(map(compute_cost, permutation, (0, 1, 3))))
    assert {box: query for query, box in enumerate(assignment) if box >= 0} == dict(
        zip((0, 1, 3), expected, strict=True)
    )


@pytest.mark.parametrize("name", HEAD_FACTORIES)
def test_unannotated_cells_and_ignored_boxes_get_no_gradient(name):
    """The gradient with respect to the head's outputs is zero in exactly those cells."""
    head = HEAD_FACTORIES[name]().eval()
    car = [6, 3, -1, 4, 2, 1.6, 0]
    ignored = [6.2, -4.2, -1, 4, 2, 1.6, 0]
    right_half = Raster.from_extent(np.ones((1, 1, 1), np.int8), (0, 12, -8, 8))
    features = build_features(build_sample([car, ignored], [0, -1], right_half))
    outputs = head(features)
    dense = outputs if name == "anchor" else outputs.heatmap_logits
    loss = sum(head.loss(outputs, features).values())
    actual = torch.autograd.grad(loss, dense, retain_graph=True)[0].reshape(32, 48, -1).abs().sum(2) > 0
    expected = torch.arange(48).expand(32, 48) >= 24
    expected[5:10, 34:39] = False
    assert torch.equal(actual, expected)
    if name == "query":
        expected_query_mask = expected.flatten()[outputs.cell_indices] | (
            head.assign_targets(outputs, features.batch.boxes) >= 0
        )
        assert (
            torch.equal(torch.autograd.grad(loss, outputs.logits)[0].abs().sum(2) > 0, expected_query_mask)
            and not expected_query_mask.all()
        )


@pytest.mark.parametrize("name", HEAD_FACTORIES)
def test_head_supports_bfloat16_and_labels_every_class_channel(name):
    head = HEAD_FACTORIES[name]()
    features = build_features(build_sample(*generate_boxes(5, 0)), build_sample([], []))
    expected = head.loss(head(features), features)
    with torch.autocast("cpu", torch.bfloat16):
        actual = head.loss(head(features), features)
    assert all(term.dtype == torch.float32 for term in actual.values())
    assert sum(actual.values()).item() == pytest.approx(sum(expected.values()).item(), rel=0.2)
    for tensor_name, axis_labels in head.get_class_axis_labels().items():
        assert (
            len(set(axis_labels.names))
            == len(axis_labels.names)
            == head.state_dict()[tensor_name].shape[axis_labels.axis]
        )


@pytest.mark.parametrize("name", HEAD_FACTORIES)
def test_head_works_with_fusion_refinement_and_tta(name):
    head_settings = {"anchor": "min_score: 0.005", "center_groups": "min_score: 0.005, width: 4", "query": "width: 8"}[
        name
    ]
    network = builders.build_network(
        f"model.heads.detection={{type: {name}, {head_settings}}}", "model.fusion.min_score=0"
    )
    batch = builders.build_batch(0)
    assert {"detection", "refinement"} <= set(network.compute_batch_losses(batch, network.build_voxel_indices(batch)))
    with torch.no_grad():
        boxes = network.eval()(batch).boxes
    box_count = int(boxes.valid.sum())
    assert box_count and boxes.valid[0, :box_count].all() and (boxes.score[0, :box_count].diff() <= 0).all()
    result = Predictor(network, "cpu", tta=True)(batch.points)
    assert len(result.boxes) and (np.diff(result.boxes.score) <= 0).all() and len(result.instance) == len(batch.points)


def test_sparse_encoder_adds_decoder_for_point_heads():
    semantic = "model.heads.semantic={type: point_semantic}"
    network = build_network("centerpoint-voxel", semantic)
    batch = builders.build_batch(0)
    losses = network.compute_batch_losses(batch, network.build_voxel_indices(batch))
    sum(term for terms in losses.values() for term in terms.values()).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    assert not len(build_network("centerpoint-voxel").backbone.decoder)
    with pytest.raises(InputError, match="max_voxels would leave points without a label"):
        build_network("centerpoint-voxel", semantic, "model.encoder.max_voxels=100")


@pytest.mark.parametrize("name", ["second", "centerpoint-pillar", "transfusion"])
@torch.no_grad()
def test_finetuning_maps_weights_to_reordered_classes(name):
    settings = ModelSettings.parse(load_config(builders.SMALL_MODELS[name])["model"], name)
    spec_fields = {"model": settings, "grid": GRID, "sensor": Sensor(), "labels": BUILD_CONTEXT.label_types}
    source_network, target_network = (
        Network(ModelSpec(taxonomy=Taxonomy(things=order), **spec_fields)) for order in (CLASSES, CLASSES[::-1])
    )
    for parameter in source_network.heads.parameters():
        parameter.normal_(0, 0.3)
    load_pretrained_weights(target_network, source_network, TrainSettings())
    batch = generate_batch()
    expected, actual = (network(batch).boxes for network in (source_network, target_network))
    assert expected.valid[0, :3].all() and torch.equal(actual.label[0, :3], 3 - expected.label[0, :3])
    torch.testing.assert_close(actual.geometry[0, :3], expected.geometry[0, :3], rtol=1e-3, atol=1e-3)
