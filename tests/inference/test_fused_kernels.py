"""Compares the Triton-only forms of inference steps with their plain forms on the CPU."""

from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from lidarpan.geometry.transforms import build_z_rotation
from lidarpan.inference import ground_kernels, pipeline
from lidarpan.inference.ego import EgoRegion
from lidarpan.inference.preprocessing import AlignmentTensors, compute_labeled_mask
from lidarpan.inference.transfer import PackedTensors
from lidarpan.models.bev_grid import BevGrid
from lidarpan.models.gpu_inference import prepare_gpu_inference
from lidarpan.models.heads.anchor import AnchorHead, AnchorSettings
from lidarpan.models.heads.center_groups import CenterGroupsHead, CenterGroupsSettings
from lidarpan.models.heads.detection import decode_boxes, sort_boxes_by_score
from lidarpan.models.layers import BranchConv2d, fuse_batch_norms
from lidarpan.models.necks.pyramid import BevPyramid, PyramidSettings
from lidarpan.models.parts import Decoded, FeatureSpec, FeatureSpecs
from lidarpan.structures.batch import BoxBatch
from lidarpan_ops import registry, scans
from lidarpan_ops.sparse import SparseTensor
from lidarpan_ops.voxelize import voxelize
from tests.support import builders
from tests.support.cuda_emulation import DEVICE

pytestmark = pytest.mark.gpu
pytest.importorskip("triton")
BEV_GRID = BevGrid((-4.0, 2.0), (0.5, 0.25), (13, 9))
BEV_SPECS = FeatureSpecs(bev=FeatureSpec(8, 4, (21, 18, 1)))


@pytest.fixture(autouse=True)
def seeded_float32_inference():
    torch.manual_seed(0)
    with torch.no_grad(), torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False):
        yield


def run_with_triton(function, *inputs):
    """Call `function` on the GPU or in Triton's interpreter, with copies of the tensors and modules in `inputs`."""
    inputs = tree_map_only((torch.Tensor, nn.Module), lambda value: deepcopy(value).to(DEVICE), inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "triton_on_cpu", DEVICE.type == "cpu")
        return function(*inputs)


def assert_matches_plain_form(function, *inputs, tolerance=1e-5):
    actual = run_with_triton(function, *inputs)
    options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True, "check_device": False}
    torch.testing.assert_close(actual, function(*inputs), **options)
    return actual


def build_points(count, scale):
    points = torch.randn(count, 5) * torch.tensor([scale, scale, scale / 8, 1, 0])
    points[:3, :3] = torch.tensor([[0, 0, 0], [torch.nan, 1, 1], [1, torch.inf, 1]])
    return points


def build_alignment(ego_region):
    leveled_from_scan = build_z_rotation(0.3)
    leveled_from_scan[:3, 3] = 3, -2, 0.5
    model_from_leveled = build_z_rotation(np.pi / 2)
    model_from_leveled[2, 3] = -0.4
    return AlignmentTensors.from_arrays(leveled_from_scan, model_from_leveled, ego_region)


def test_summary_matches_numpy():
    points = build_points(100_000 if DEVICE.type == "cuda" else 700, 9)
    points[-1, 0] = 45
    points[-100:, 4] = 0.1
    summary = run_with_triton(scans.summarize_points, points, 51, 3.0, (40, 512))[1]()
    array = points.numpy()
    centroids = ground_kernels.compute_voxel_centroids(array, np.array([-40, -40, -512]), (80, 80, 1024))
    np.testing.assert_allclose(summary.centroids, centroids, atol=1e-5)
    np.testing.assert_array_equal(summary.near_xyz, array[(abs(array[:, :2]) < 3).all(1) & (array[:, 4] == 0), :3].T)
    np.testing.assert_array_equal(summary.subsample[:, :3], array[::51, :3])
    assert summary.exceeds_unit_intensity and sorted(summary.time_lags) == pytest.approx([0, 0.1])


def test_summary_omits_arrays_that_overflow():
    points = torch.zeros(scans.MAX_NEAR_COUNT + 300, 5)
    points[0, 2] = 40
    points[-299:, 4] = torch.arange(1, 300)
    summary = run_with_triton(scans.summarize_points, points, 51, 3.0, (2, 512))[1]()
    assert (summary.centroids, summary.near_xyz, summary.time_lags) == (None, None, None)
    assert not summary.exceeds_unit_intensity


@pytest.mark.parametrize(("masks_points", "sweep_count"), [(True, 1), (False, 2)])
def test_preprocessing_matches_plain_form(masks_points, sweep_count):
    spec = builders.build_network().spec
    model = spec.model.model_copy(update={"masks_points": masks_points})
    spec = SimpleNamespace(model=model, sensor=SimpleNamespace(sweeps=sweep_count), grid=spec.grid)

    def preprocess_points(points, alignment):
        batch = alignment.build_batch(points, spec)
        return batch.points, batch.batch_index, compute_labeled_mask(batch, spec)

    points = torch.cat([build_points(600, 12)[:, :4], torch.rand(600, 2)], 1)
    _, batch_index, is_labeled = assert_matches_plain_form(
        preprocess_points, points, build_alignment(EgoRegion((4, 2)))
    )
    assert ((batch_index < 0).sum() > 3) == masks_points and 0 < is_labeled.sum() < (batch_index >= 0).sum()


def test_box_selection_matches_plain_form():
    def select_boxes(geometry, score, valid, min_score, alignment):
        return pipeline.select_boxes(BoxBatch(geometry, valid.long(), valid, None, score), min_score, alignment, True)

    geometry = torch.cat([2 * torch.randn(1, 300, 3), 0.5 + 3 * torch.rand(1, 300, 4)], 2)
    inputs = geometry, torch.rand(1, 300), torch.rand(1, 300) < 0.8, torch.tensor(0.3)
    keep_mask, overlap_mask = assert_matches_plain_form(select_boxes, *inputs, build_alignment(EgoRegion((2, 1), -1)))
    assert (keep_mask & overlap_mask).any() and (~keep_mask & overlap_mask).any()


@pytest.mark.parametrize(("point_count", "box_count"), [(700, 40), (5, 300), (300, 0)])
def test_final_labels_match_plain_form(point_count, box_count):
    def finalize_labels(probabilities, semantic, instance, is_labeled, keep_mask):
        decoded = Decoded(probabilities=probabilities, semantic=semantic, instance=instance)
        decoded = pipeline.mask_labels(decoded, is_labeled)
        return decoded.semantic, decoded.confidence, pipeline.renumber_instances(decoded.instance, keep_mask)

    labels = [torch.randint(*bounds, (point_count,)).int() for bounds in ((-1, 4), (0, box_count + point_count + 1))]
    masks = torch.rand(point_count) < 0.8, torch.rand(box_count) < 0.5
    assert_matches_plain_form(finalize_labels, torch.rand(point_count, 4), *labels, *masks)


def test_cell_indices_and_decoded_boxes_match_plain_form():
    coordinates = torch.cat([9 * torch.randn(600, 2), torch.tensor([[0, 0], [13, 0], [0, 9], [torch.nan, 1]])])
    assert_matches_plain_form(BEV_GRID.ravel_coordinates, coordinates)
    cell_indices = torch.randint(BEV_GRID.cell_count, (2, 3, 50))
    assert_matches_plain_form(
        lambda *inputs: decode_boxes(*inputs, BEV_GRID), 3 * torch.randn(2, 3, 50, 10), cell_indices
    )


def test_sorted_boxes_keep_the_order_of_ties():
    score = torch.randint(20, (2, 600 if DEVICE.type == "cuda" else 70)) / 20
    inputs = torch.randn(*score.shape, 7), torch.randint(3, score.shape), score, torch.rand(score.shape) < 0.7
    assert_matches_plain_form(lambda *values: vars(sort_boxes_by_score(*values, None)), *inputs)


@pytest.mark.parametrize("label_types", [{"boxes"}, {"boxes", "velocity"}])
def test_anchor_candidates_match_plain_form(label_types):
    build_context = replace(builders.build_network().build_context, label_types=frozenset(label_types))
    head = AnchorHead(AnchorSettings(), build_context, BEV_SPECS)
    outputs = 2 * torch.randn(2, head.bev_grid.cell_count * head.anchors.anchors_per_cell, len(head.output_names))
    outputs[..., : len(head.classes)] -= 6  # the top scores are then distinct in float32
    assert_matches_plain_form(lambda head, outputs: vars(head.generate_candidates(outputs, None)[0]), head, outputs)


def test_box_branches_as_matrix_products_match_convolutions():
    head = CenterGroupsHead(CenterGroupsSettings(width=8), builders.build_network().build_context, BEV_SPECS).eval()
    head.box[0].norm.bias.normal_()
    fuse_batch_norms(head)
    cell_indices = torch.randint(head.bev_grid.cell_count, (2, len(head.groups), 9))
    cell_indices[..., :2] = torch.tensor([0, head.bev_grid.cell_count - 1])

    def predict_codes(head, bev, cell_indices):
        return head.predict_box_codes(head(SimpleNamespace(bev=bev)), cell_indices)

    assert_matches_plain_form(predict_codes, head, torch.randn(2, 8, 18, 21), cell_indices, tolerance=1e-4)


def test_block_diagonal_convolution_and_its_gradients_match_grouped_one():
    @torch.enable_grad()
    def convolve_map(layer, x):
        output = layer(x.requires_grad_())
        return output, torch.autograd.grad(output.square().sum(), (x, layer.weight, layer.bias))

    assert_matches_plain_form(
        convolve_map, BranchConv2d(24, 9, 3, padding=1, groups=3), torch.randn(2, 24, 6, 7), tolerance=1e-3
    )


def test_prepared_layers_match_float32():
    voxel_specs = FeatureSpecs.from_stages([FeatureSpec(16, 1, (13, 10, 2))])
    settings = PyramidSettings(widths=(16, 16, 16), depths=(1, 1, 1), strides=(1, 2, 2), up_widths=(8, 16, 24))
    layers = nn.ModuleList(
        [
            BevPyramid(settings, builders.build_network().build_context, voxel_specs),
            BranchConv2d(48, 9, 3, padding=1, groups=3),
            nn.Conv2d(48, 5, 1),
            nn.Conv2d(48, 48, 3, 2, groups=48),
            nn.Linear(13, 4),
        ]
    ).eval()
    for module in layers.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.bias.normal_(0, 0.2)

    def run_layers(layers, points, features):
        if is_prepared := registry.uses_triton(points):
            fuse_batch_norms(layers)
            prepare_gpu_inference(layers)
        level = voxelize(points, (0, 0, 0), (1, 1, 1), (13, 10, 2)).level
        with torch.autocast(points.device.type, torch.float16, enabled=is_prepared):
            bev, _ = layers[0](SparseTensor(features[: level.voxel_count], level))
            return [values.float() for values in (bev, *(layer(bev) for layer in layers[1:]))]

    points = torch.rand(60, 3) * torch.tensor([13, 10, 2])
    assert_matches_plain_form(run_layers, layers, points, torch.randn(60, 16), tolerance=5e-3)


@pytest.mark.parametrize("queues_copy", [False, True])
def test_packed_tensors_are_restored(queues_copy):
    tensors = {
        "flag": torch.tensor(True),
        "mask": torch.rand(6) < 0.5,
        "half": torch.rand(3).half(),
        "strided": torch.rand(5, 3).T,
        "single": torch.arange(9).view(3, 3)[1:2, 1],
        "empty": torch.zeros(0, 7),
    }
    packed = PackedTensors({name: tensor.to(DEVICE) for name, tensor in tensors.items()}, is_reused=True)
    if queues_copy:
        packed.queue_copy()
        torch.get_device_module(DEVICE).synchronize()
    actual = {name: torch.from_numpy(array) for name, array in packed.to_arrays().items()}
    torch.testing.assert_close(actual, tensors, rtol=0, atol=0)
