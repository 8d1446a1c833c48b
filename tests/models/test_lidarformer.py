from dataclasses import replace
from itertools import product

import pytest
import torch
from torch import nn

from lidarpan import InputError
from lidarpan.models.layers import flatten_bev
from lidarpan.models.necks.cross_space import CrossSpaceSettings, DeformableBlock, HeightSlices
from lidarpan.models.task_interaction.attention import Attention
from lidarpan.structures.batch import Batch
from lidarpan_ops.sparse import SparseTensor
from tests.support import builders
from tests.support.task_interaction_checks import (
    build_small_network,
    calibrate_network,
    check_autocast,
    check_class_axis_labels,
    check_partial_labels,
)

SHAPE = (7, 5, 3)


def generate_voxels(width):
    cells = (torch.rand(2, *SHAPE) < 0.4).nonzero()
    return SparseTensor.from_coordinates(torch.randn(len(cells), width), cells, SHAPE, 2)


def sample_reference(dense, batch_index, x, y, weights):
    """Compute `HeightSlices.sample_bilinear` on (B, y, x, z, C) `dense`, with grid_sample per head and slice."""
    head_count = weights.shape[1]
    head_outputs = []
    for head, channels in enumerate(dense.chunk(head_count, 4)):
        total = 0
        for z in range(SHAPE[2]):
            grid = torch.stack([(x[:, head, :, z] + 0.5) / SHAPE[0], (y[:, head, :, z] + 0.5) / SHAPE[1]], 2) * 2 - 1
            image = channels[batch_index, :, :, z].permute(0, 3, 1, 2)
            samples = nn.functional.grid_sample(image, grid[:, None], align_corners=False)[:, :, 0]
            total = total + (samples * weights[:, head, None, :, z]).sum(2)
        head_outputs.append(total)
    return torch.cat(head_outputs, 1)


@pytest.mark.parametrize("dense", [False, True])
def test_deformable_sampling_and_gradients_match_grid_sample(dense):
    torch.manual_seed(0)
    source = generate_voxels(8)
    values = (torch.randn(2 * 7 * 5 * 3, 8) if dense else source.features).requires_grad_()
    dense_values = values.view(2, 5, 7, 3, 8) if dense else source.dense()
    batch_index = torch.randint(2, (40,))
    x, y, weights = ((torch.rand(40, 2, 4, 3) * 12 - 3).requires_grad_() for _ in range(3))
    actual = HeightSlices.from_values(values, source.level, dense=dense).sample_bilinear(batch_index, x, y, weights)
    expected = sample_reference(dense_values, batch_index, x, y, weights)
    output_gradient = torch.randn(40, 8)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(output, (values, x, y, weights), output_gradient) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_deformable_block_samples_predicted_location_and_slice():
    torch.manual_seed(0)
    x = generate_voxels(4)
    block = DeformableBlock(CrossSpaceSettings(heads=1, head_width=4, samples=1), 4, 3)
    block.aim.bias[:] = torch.tensor([0, 0, 2, 0, 0, -1, 0, 0, 50])
    block.output = nn.Identity()
    dense = torch.randn(2, 5, 7, 3, 4)
    for parameter in block.feed_forward[-1].parameters():
        parameter.zero_()
    attended = block(x, HeightSlices.from_values(dense.flatten(0, 3), x.level, dense=True)).features - x.features
    for actual, (batch_index, column, row, _) in zip(attended, x.level.coordinates().tolist(), strict=True):
        expected = dense[batch_index, row - 1, column + 2, 2] if row >= 1 and column + 2 < 7 else torch.zeros(4)
        torch.testing.assert_close(actual, expected)


def compute_reference_attention(attention, queries, sources, source_mask):
    q, k, v = (
        layer(inputs).unflatten(2, (attention.head_count, -1)).transpose(1, 2)
        for layer, inputs in [(attention.query, queries), (attention.key, sources), (attention.value, sources)]
    )
    attended = nn.functional.scaled_dot_product_attention(q, k, v, source_mask[:, None, None])
    return attention.output(attended.transpose(1, 2).flatten(2))


def test_attention_with_reordered_projections_matches_reference():
    torch.manual_seed(0)
    attention = Attention(6, 10, 3, 4)
    queries = 3 * torch.randn(2, 5, 6)
    sources = 3 * torch.randn(2, 9, 10)
    source_mask = torch.rand(2, 9) < 0.6
    torch.testing.assert_close(
        attention(queries, sources, source_mask), compute_reference_attention(attention, queries, sources, source_mask)
    )
    full_mask = torch.ones_like(source_mask)
    torch.testing.assert_close(
        attention.attend_to_short_sequence(queries, sources),
        compute_reference_attention(attention, queries, sources, full_mask),
    )


@pytest.fixture(scope="module")
@torch.no_grad()
def exchange_pass():
    """A network, and the input and output features of its exchange."""
    network = calibrate_network(build_small_network("lidarformer"))
    batch = builders.build_batch()
    exchange = network.exchange
    network.exchange = None
    before = network.extract_features(batch, network.build_voxel_indices(batch))
    network.exchange = exchange
    return network, before, exchange(before)


@torch.no_grad()
def test_class_queries_start_as_weighted_means_of_occupied_cells(exchange_pass):
    network, before, after = exchange_pass
    exchange = network.exchange
    bev_grid = network.bev_grid
    batch = before.batch
    embedded = exchange.embed(before.bev)
    queries = exchange.classes(embedded, before, after.exchange_output.voxel_layout)
    for batch_index in range(2):
        cells = (
            bev_grid.to_cells(batch.points[batch.batch_index == batch_index])
            .clamp(min=0)
            .minimum(torch.tensor(bev_grid.shape) - 1)
        )
        occupied = bev_grid.ravel_coordinates(cells).unique()
        weights = queries.logits[batch_index, occupied].softmax(1)
        means = weights.T @ flatten_bev(embedded)[batch_index, occupied] / weights.sum(0)[:, None]
        torch.testing.assert_close(
            queries.values[batch_index], means + exchange.classes.embedding, atol=1e-4, rtol=1e-4
        )


@torch.no_grad()
def test_center_queries_are_top_peaks_with_windows_at_each_scale(exchange_pass):
    center_queries = exchange_pass[0].exchange.centres
    bev = torch.randn(2, 32, *center_queries.bev_grid.shape[::-1], generator=torch.Generator().manual_seed(0))
    queries = center_queries(bev)
    (column_count, row_count) = center_queries.bev_grid.shape
    heatmaps = queries.logits[1].view(row_count, column_count, -1)
    peaks = {
        y * column_count + x: float(heatmaps[y, x][is_peak].max())
        for y, x in product(range(row_count), range(column_count))
        if (is_peak := heatmaps[y, x] == heatmaps[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2].amax((0, 1))).any()
    }
    assert queries.cell_indices[1].tolist() == sorted(peaks, key=peaks.get, reverse=True)[: center_queries.query_count]

    cells = torch.tensor([[0, 5], [row_count * column_count - 1, 9 * column_count + 14]])
    windows, source_mask = center_queries.gather_windows(bev, cells)
    for query, cell in enumerate(cells.flatten().tolist()):
        for slot, (size, dx, dy) in enumerate(product((1, 2, 4), (-1, 0, 1), (-1, 0, 1))):
            x = (cell % column_count // size + dx) * size
            y = (cell // column_count // size + dy) * size
            assert source_mask[query, slot] == (0 <= x < column_count and 0 <= y < row_count)
            if source_mask[query, slot]:
                torch.testing.assert_close(
                    windows[query, slot], bev[query // 2, :, y : y + size, x : x + size].mean((1, 2))
                )


@torch.no_grad()
def test_decoder_classifies_voxels_per_sample_and_updates_center_cells(exchange_pass):
    network, before, after = exchange_pass
    batch_index = before.voxels.level.coordinates()[:, 0]
    queries = after.exchange_output.queries
    for index in range(2):
        voxel_features = before.voxel_features[batch_index == index]
        class_queries = queries["classes"].values[index : index + 1]
        attended = compute_reference_attention(
            network.exchange.to_voxels, voxel_features[None], class_queries, queries["classes"].valid[:1]
        )[0]
        expected = torch.cat([voxel_features, attended], 1) @ after.exchange_output.classifiers[index].T
        torch.testing.assert_close(
            network.heads["semantic"](after)[batch_index == index], expected, atol=1e-4, rtol=1e-4
        )
        changed_cells = (flatten_bev(after.bev) != flatten_bev(before.bev))[index].any(1).nonzero()[:, 0]
        center_cells = queries["centres"].cell_indices[index][queries["centres"].valid[index]]
        assert len(changed_cells) and changed_cells.tolist() == sorted(center_cells.tolist())


def test_each_task_backpropagates_to_other_task_queries():
    network = build_small_network("lidarformer")
    batch = builders.build_batch(0)
    losses = network.compute_batch_losses(batch, network.build_voxel_indices(batch))
    exchange = network.exchange
    for task, other_task_parameter in [
        ("detection", exchange.classes.embedding),
        ("semantic", exchange.centres.position.weight),
    ]:
        assert (
            torch.autograd.grad(sum(losses[task].values()), other_task_parameter, retain_graph=True)[0].abs().sum() > 0
        )


def test_lidarformer_trains_with_only_boxes_or_only_point_labels():
    terms = check_partial_labels("lidarformer")
    assert terms == {"boxes": {"heat"}, "points": {"cross_entropy", "lovasz"}}
    with pytest.raises(InputError, match="cross_task needs a head that learns boxes"):
        build_small_network("lidarformer", labels={"map"})


def test_empty_sample_does_not_affect_batch():
    sample = builders.get_dataset()[0]
    network = calibrate_network(build_small_network("lidarformer"))
    empty_sample = replace(sample.select_points([]), boxes=sample.boxes[:0])
    with torch.no_grad():
        expected, actual = (
            network(Batch.from_samples(samples)).probabilities for samples in ([sample], [empty_sample, sample])
        )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_cross_task_decoder_declares_every_class_dependent_tensor():
    check_class_axis_labels("lidarformer")


def test_lidarformer_losses_in_bfloat16_match_float32():
    check_autocast("lidarformer")
