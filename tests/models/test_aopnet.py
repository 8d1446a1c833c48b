import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from lidarpan import InputError
from lidarpan.models.layers import fuse_batch_norms
from lidarpan.models.necks.conv_mlp import SimplifiedConvMlp
from lidarpan.models.task_interaction.range_view import Cbam, RangeView
from lidarpan.models.task_interaction.retrieval import InstanceVoxels
from lidarpan.structures import Raster, Sensor
from lidarpan.structures.batch import Batch
from lidarpan_ops.boxes import points_in_boxes
from lidarpan_ops.capacity import Capacities
from tests.support import builders
from tests.support.task_interaction_checks import (
    build_small_network,
    calibrate_network,
    check_autocast,
    check_class_axis_labels,
    check_partial_labels,
)


def generate_scan(min_elevation, max_elevation, beam_count=16, column_count=64):
    """Generate a point at a random range in the middle of each column of each beam. Elevations are in degrees."""
    elevation = torch.linspace(min_elevation, max_elevation, beam_count).deg2rad().repeat_interleave(column_count)
    azimuth = ((torch.arange(column_count) + 0.5) / column_count - 0.5).repeat(beam_count) * math.tau
    rays = torch.stack([azimuth.cos(), azimuth.sin(), elevation.tan()], 1)
    return nn.functional.pad(rays * (5 + 30 * torch.rand(len(rays), 1)), (0, 2))


def collate_scans(*scans):
    batch_index = torch.cat([torch.full((len(scan),), index, dtype=torch.int32) for index, scan in enumerate(scans)])
    return Batch(torch.cat(scans), batch_index, len(scans))


def test_range_view_fills_image_despite_outliers_and_scaling():
    torch.manual_seed(0)
    outliers = torch.tensor([[0.1, 0, 9, 0, 0], [0.1, 0, -9, 0, 0], [math.nan] * 5])
    batch = collate_scans(
        generate_scan(-30.6, 10.6), 1.05 * generate_scan(-15.1, 15.1), torch.cat([generate_scan(-24.9, 2.1), outliers])
    )
    pixels = RangeView.from_batch(batch, (16, 64), 0).project_points(batch.points, batch.batch_index)
    assert (pixels.row * 64 + pixels.column)[:-3].tolist() == [*range(16 * 64)] * 3
    assert pixels.row[-3:-1].tolist() == [15, 0] and pixels.batch_index[-1] == -1


def test_range_view_raises_viewpoint_for_ground_level_origin():
    torch.manual_seed(0)
    batch = collate_scans(generate_scan(-17.6, 2.4) + torch.tensor([0, 0, 2, 0, 0]))
    viewpoint_z = build_small_network("aopnet", sensor=Sensor(height=0)).exchange.viewpoint_z
    rows = RangeView.from_batch(batch, (16, 64), viewpoint_z).project_points(batch.points, batch.batch_index).row
    assert rows.tolist() == torch.arange(16).repeat_interleave(64).tolist()


@pytest.mark.parametrize("level", [0, 2])
def test_scatter_max_pools_all_points_of_pixel(level):
    torch.manual_seed(0)
    batch = collate_scans(generate_scan(-20, 5) + 0.3, generate_scan(-10, 10)[::7])
    pixels = RangeView.from_batch(batch, (8, 32), 0).project_points(batch.points, batch.batch_index)
    values = torch.rand(len(batch.points), 3)
    expected = torch.zeros(2, 3, 8 >> level, 32 >> level)
    indices = [
        (batch_index, slice(None), row >> level, column >> level)
        for batch_index, row, column in zip(batch.batch_index, pixels.row, pixels.column, strict=True)
    ]
    for index, value in zip(indices, values, strict=True):
        expected[index] = expected[index].maximum(value)
    assert torch.equal(pixels.scatter_max(values, level), expected)
    assert torch.equal(pixels.gather_values(expected), torch.stack([expected[index] for index in indices]))


@torch.no_grad()
def test_points_in_same_pixel_or_outside_grid_get_distinct_probabilities():
    network = calibrate_network(build_small_network("aopnet"))
    scan = builders.build_batch(0).points
    collinear_points = torch.tensor([4, 1, -0.2, 0, 0]) * torch.tensor([[1], [2], [30]])
    decoded = network(collate_scans(torch.cat([scan, collinear_points])))
    assert (decoded.semantic >= 0).all()
    torch.testing.assert_close(decoded.probabilities.sum(1), torch.ones(len(scan) + 3))
    assert torch.pdist(decoded.probabilities[-3:]).min() > 1e-3


@torch.no_grad()
def test_cbam_gates_channels_then_pixels():
    torch.manual_seed(0)
    cbam = Cbam(8)
    x = torch.randn(2, 8, 5, 9)
    for image, actual in zip(x, cbam(x), strict=True):
        rows = image.flatten(1)
        gated = image * (cbam.channels(rows.mean(1)) + cbam.channels(rows.amax(1))).sigmoid()[:, None, None]
        torch.testing.assert_close(actual, gated * cbam.pixels(torch.stack([gated.mean(0), gated.amax(0)])).sigmoid())


@torch.no_grad()
def test_conv_mlp_block_matches_reference_with_under_half_the_parameters():
    torch.manual_seed(0)
    block = SimplifiedConvMlp(128, 2)
    x = torch.randn(1, 128, 4, 6)
    block(x)
    actual = block.eval()(x)
    fuse_batch_norms(block)
    widen, narrow, depthwise = (branch.layer for branch in (block.widen, block.narrow, block.depthwise))
    cells = x[0].permute(1, 2, 0)
    cells = cells + (cells @ widen.weight.flatten(1).T + widen.bias).relu() @ narrow.weight.flatten(1).T + narrow.bias
    padded = nn.functional.pad(cells, (0, 0, 1, 1, 1, 1))
    convolved = sum(padded[y : y + 4, x : x + 6] * depthwise.weight[:, 0, y, x] for y in range(3) for x in range(3))
    torch.testing.assert_close(actual[0].permute(1, 2, 0), cells + convolved + depthwise.bias)
    assert sum(weight.numel() for weight in block.parameters()) < 0.5 * 9 * 128**2


def build_gt_instances(network, batch, capacities=None):
    """Return the features, the instances for perfect predictions, and each voxel's ground truth box index in
    `batch`.
    """
    features = network.extract_features(batch, network.build_voxel_indices(batch, capacities))
    xyz = features.exchange_output.xyz
    batch_index = features.voxels.level.coordinates()[:, 0]
    boxes = batch.boxes
    box_indices = points_in_boxes(xyz, boxes.geometry, batch_index, boxes.valid, 0.1)
    center_offsets = boxes.geometry[batch_index, box_indices, :2] - xyz[:, :2]
    box_labels = boxes.label[batch_index, box_indices].where(box_indices >= 0, -1)
    box_labels = box_labels.where(
        network.bev_grid.compute_batch_cell_indices(boxes.geometry[batch_index, box_indices], batch_index) >= 0,
        -1,
    )
    instances = InstanceVoxels.from_predictions(
        features, network.bev_grid, len(network.spec.taxonomy.box_classes), xyz[:, :2], center_offsets, box_labels
    )
    valid_mask = (box_labels >= 0) & (network.bev_grid.compute_batch_cell_indices(xyz, batch_index) >= 0)
    return features, instances, (batch_index * boxes.valid.shape[1] + box_indices).where(valid_mask, -1)


def compute_reference_retrieval(retrieval, stages, instances):
    members = defaultdict(list)
    vectors = defaultdict(list)
    for voxel_index, instance in enumerate(instances.instance_groups.rows.tolist()):
        members[instance].append(voxel_index)
    low = torch.tensor(retrieval.bev_grid.origin)
    xy = instances.xy
    for stage, cell_size, cell_count, summary in zip(
        stages, (0.4, 0.8), retrieval.cell_counts, retrieval.summaries, strict=True
    ):
        coordinates = torch.cat([instances.batch_index[:, None], ((xy - low) / cell_size).long()], 1).tolist()
        instance_by_cell = dict(zip(map(tuple, coordinates), instances.instance_groups.rows.tolist(), strict=True))
        columns = stage.level.coordinates()[:, :3]
        for instance, voxel_indices in members.items():
            cells = torch.tensor([cell for cell in instance_by_cell if instance_by_cell[cell] == instance])
            offsets = (cells[:, 1:] + 0.5) * cell_size + low - xy[voxel_indices].mean(0)
            inputs = [
                torch.cat([stage.features[(columns == cells[k]).all(1)].mean(0), offsets[k], *vectors[instance][-1:]])
                for k in offsets.norm(dim=1).argsort()[:cell_count]
            ]
            first_output = summary.first(torch.stack(inputs))
            second_output = summary.second(torch.cat([first_output, first_output.amax(0).expand_as(first_output)], 1))
            vectors[instance].append(torch.cat([second_output.amax(0), second_output.mean(0)]))
    bev = torch.zeros(2, *retrieval.bev_grid.shape[::-1], retrieval.out_channels)
    for instance, voxel_indices in members.items():
        for voxel_index in voxel_indices:
            x, y = ((xy[voxel_index] - low) / 0.8).long()
            index = instances.batch_index[voxel_index], y, x
            bev[index] = bev[index].maximum(torch.cat(vectors[instance]))
    return bev.flatten(0, 2)


@torch.no_grad()
def test_retrieval_matches_reference_with_and_without_padding():
    network = calibrate_network(build_small_network("aopnet", "model.exchange.retrieved_cells=[6, 3]"))
    batch = builders.build_batch()
    features, instances, box_indices = build_gt_instances(network, batch)
    sizes = [
        instance_ids.unique(return_counts=True)[1].sort()[0]
        for instance_ids in (instances.instance_groups.rows, box_indices[box_indices >= 0])
    ]
    assert torch.equal(*sizes) and len(sizes[0]) > 3 and sizes[0][-1] > 30

    retrieval = network.exchange.guidance.retrieval
    expected = compute_reference_retrieval(retrieval, features.stages[1:3], instances)
    torch.testing.assert_close(retrieval(features.stages[1:3], instances), expected, atol=1e-4, rtol=1e-4)
    capacities = Capacities()
    features, instances, _ = capacities.run(lambda: build_gt_instances(network, batch, capacities))
    for stage in features.stages:
        stage.features[stage.level.keys < 0] = math.nan
    torch.testing.assert_close(retrieval(features.stages[1:3], instances), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_foreground_loss_covers_only_annotated_region():
    network = calibrate_network(build_small_network("aopnet"))
    sample = builders.get_dataset()[0]
    front_region = Raster.from_extent(np.ones((1, 1, 1), np.int8), (0, 200, -200, 200))
    batch = Batch.from_samples(
        [replace(sample, boxes=sample.boxes[sample.boxes.center[:, 0] > 8], annotated_region=front_region)]
    )
    features = network.extract_features(batch, network.build_voxel_indices(batch))
    xyz = features.exchange_output.xyz
    boxes = batch.boxes
    class_count = features.exchange_output.logits.shape[1]
    box_indices = points_in_boxes(xyz, boxes.geometry[0], margin=0.1)
    label = boxes.label[0, box_indices].where(box_indices >= 0, class_count - 1).where(xyz[:, 0] > 0, 0)
    logits = 50.0 * nn.functional.one_hot(label.clamp(min=0), class_count)
    perfect = replace(
        features.exchange_output, logits=logits, center_offsets=boxes.geometry[0, box_indices, :2] - xyz[:, :2]
    )
    assert (box_indices >= 0).sum() > 10
    assert max(network.exchange.loss(replace(features, exchange_output=perfect)).values()) < 1e-4
    assert min(network.exchange.loss(features).values()) > 0.1


def test_both_tasks_backpropagate_to_backbone_and_range_view():
    network = build_small_network("aopnet")
    batch = builders.build_batch(0)
    losses = network.compute_batch_losses(batch, network.build_voxel_indices(batch))
    exchange = network.exchange
    shared_parameters = [next(network.backbone.stages[1].parameters()), exchange.embed.layer.weight]
    guidance_parameters = [
        exchange.guidance.classify.weight,
        *exchange.guidance.retrieval.summaries[0].first[0].parameters(),
    ]
    for task, weights in [("semantic", shared_parameters), ("detection", shared_parameters + guidance_parameters)]:
        gradients = torch.autograd.grad(sum(losses[task].values()), weights, retain_graph=True)
        assert all(gradient.abs().sum() > 0 for gradient in gradients)


def test_aopnet_trains_with_only_boxes_or_only_point_labels():
    assert check_partial_labels("aopnet") == {"boxes": {"cross_entropy", "lovasz", "offset"}, "points": set()}
    assert build_small_network("aopnet", labels={"semantic"}).neck is None


@pytest.mark.parametrize(
    ("override", "message"),
    [("image=[30, 256]", "multiples of 4"), ("retrieved_cells=[9, 9, 9, 9]", "reads 5 stages of the backbone")],
)
def test_range_panoptic_rejects_invalid_settings(override, message):
    with pytest.raises(InputError, match=message):
        build_small_network("aopnet", f"model.exchange.{override}")


def test_range_panoptic_declares_every_class_dependent_tensor():
    check_class_axis_labels("aopnet")


def test_aopnet_losses_in_bfloat16_match_float32():
    check_autocast("aopnet")
