import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from lidarpan_ops import registry
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.conv import InverseConv3d, SparseConv3d, SubmanifoldConv3d, _compute_weight_gradient
from lidarpan_ops.maps import KernelMap
from lidarpan_ops.sparse import Level, SparseTensor
from lidarpan_ops.tiles import ConvolutionTiles, gpu_tiles
from lidarpan_ops.voxelize import voxelize
from tests.support import reference_ops

SHAPE = (9, 8, 5)
CONV_GEOMETRIES = [(3, 2, 1), (2, 2, 0), ((1, 1, 3), (1, 1, 2), 0), ((3, 2, 3), (1, 3, 2), (1, 1, 0))]
NAN = float("nan")


def make_level(coordinates, device, padded=False, shape=SHAPE):
    capacities = Capacities() if padded else None
    if padded:
        capacities.buffer_sizes = [len(coordinates) + 70, 900]
    batch_index, x, y, z = coordinates.to(device).unbind(1)
    return Level.from_keys(((batch_index * shape[1] + y) * shape[0] + x) * shape[2] + z, shape, 3, capacities)[0]


def pad_with_nan(values, level):
    padding = values.new_full((level.voxel_count - len(values), values.shape[1]), NAN)
    return torch.cat([values, padding]).to(level.keys.device)


def assert_matches_dense(layer, coordinates, device, padded=False, dtype=torch.float32, tolerance=1e-5):
    """Compare the output and all gradients of `layer` with a dense float64 convolution, in relative norm."""
    torch.manual_seed(0)
    fine_level = make_level(coordinates, device, padded)
    window = layer.window
    weight = layer.weight.detach().to(dtype).double().requires_grad_()
    source = fine_level
    source_coordinates = coordinates
    target_coordinates = coordinates
    if isinstance(layer, SparseConv3d):
        target_coordinates = reference_ops.compute_output_coordinates(coordinates, SHAPE, 3, window)
    if isinstance(layer, InverseConv3d):
        source = fine_level.get_downsampled_level(window)
        source_coordinates = reference_ops.compute_output_coordinates(coordinates, SHAPE, 3, window)
    features = torch.randn(len(source_coordinates), weight.shape[3]).to(dtype)
    output_gradient = torch.randn(len(target_coordinates), weight.shape[4]).to(dtype)

    reference_input = features.double().requires_grad_()
    dense = reference_ops.to_dense(reference_input, source_coordinates, source.shape, 3)
    sparse_input = pad_with_nan(features, source).requires_grad_()
    if isinstance(layer, InverseConv3d):
        dense = reference_ops.convolve_dense_transposed(dense, weight, window, SHAPE)
        actual = layer.to(device)(SparseTensor(sparse_input, source), fine_level)
    else:
        dense = reference_ops.convolve_dense(dense, weight, window)
        actual = layer.to(device)(SparseTensor(sparse_input, source))
    expected = reference_ops.gather_features(dense, target_coordinates)
    expected.backward(output_gradient.double())
    actual.features.backward(pad_with_nan(output_gradient, actual.level))

    assert actual.features.dtype == dtype
    assert actual.level.coordinates()[actual.level.keys >= 0].tolist() == target_coordinates.tolist()
    assert (sparse_input.grad[len(features) :] == 0).all()
    pairs = [(actual.features, expected), (sparse_input.grad, reference_input.grad), (layer.weight.grad, weight.grad)]
    for actual_tensor, expected_tensor in pairs:
        assert (
            actual_tensor[: len(expected_tensor)].cpu() - expected_tensor
        ).norm() <= tolerance * expected_tensor.norm()


@pytest.mark.parametrize("kernel", [3, 1, (3, 1, 5), (5, 3, 3)])
def test_submanifold_matches_dense(device, kernel):
    assert_matches_dense(
        SubmanifoldConv3d(5, 7, kernel), reference_ops.make_random_coordinates(110, SHAPE, (0, 2)), device
    )


@pytest.mark.parametrize("layer_class", [SparseConv3d, InverseConv3d])
@pytest.mark.parametrize("window", CONV_GEOMETRIES)
def test_strided_and_inverse_match_dense(device, layer_class, window):
    assert_matches_dense(layer_class(4, 6, *window), reference_ops.make_random_coordinates(60, SHAPE, (0, 2)), device)


@pytest.mark.parametrize("layer_class", [SubmanifoldConv3d, SparseConv3d, InverseConv3d])
@pytest.mark.parametrize(("count", "padded"), [(0, False), (1, False), (0, True), (50, True)])
def test_empty_single_and_padded_inputs_match_dense(device, layer_class, count, padded):
    assert_matches_dense(layer_class(3, 4), reference_ops.make_random_coordinates(count, SHAPE, (1,)), device, padded)


@pytest.mark.parametrize("channels", [(1, 1), (16, 32), (33, 48), (64, 130), (24, 24), (20, 56)])
def test_arbitrary_channel_counts_match_dense(device, channels):
    assert_matches_dense(
        SubmanifoldConv3d(*channels, (3, 1, 3)), reference_ops.make_random_coordinates(90, SHAPE), device
    )


@pytest.mark.parametrize("layer_class", [SparseConv3d, InverseConv3d])
def test_grouped_kernel_maps_match_dense(device, layer_class, monkeypatch):
    if registry.uses_triton(torch.empty(0, device=device)):
        monkeypatch.setattr("lidarpan_ops.gpu.maps.MIN_GROUPING_ROWS", 0)
    assert_matches_dense(
        layer_class(64, 64, (3, 1, 2), 2), reference_ops.make_random_coordinates(150, SHAPE), device, padded=True
    )


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("kernel", [(3, 3, 3), (5, 3, 3)])
def test_grouping_is_a_stable_sort_by_occupied_faces(device, kernel, monkeypatch):
    monkeypatch.setattr("lidarpan_ops.gpu.maps.MIN_GROUPING_ROWS", 0)
    level = make_level(reference_ops.make_random_coordinates(140, SHAPE, (0, 1, 2)), device, padded=True)
    window = SubmanifoldConv3d(1, 1, kernel).window
    sources = level.get_kernel_map(window, "submanifold", grouped=False).sources.cpu()
    level.clear_kernel_maps()
    actual = level.get_kernel_map(window, "submanifold", grouped=True)

    has_neighbor = (sources >= 0).unflatten(0, kernel)
    faces = [has_neighbor.select(axis, side).flatten(0, 1).any(0) for axis in range(3) for side in (-1, 0)]
    expected_order = sum(face.long() << bit for bit, face in enumerate(faces)).argsort(descending=True, stable=True)
    assert actual.targets.tolist() == expected_order.tolist()
    assert torch.equal(actual.sources.cpu(), sources[:, expected_order])
    is_active = (sources[:, expected_order] >= 0).unflatten(1, (len(actual.tiles), -1)).any(2).T
    mask_bits = (actual.tiles.cpu()[:, :, None] >> torch.arange(32) & 1).flatten(1)
    assert mask_bits.nonzero().tolist() == is_active.nonzero().tolist()


def test_kernel_longer_than_one_trie_word_matches_dense():
    assert_matches_dense(SubmanifoldConv3d(3, 2, (3, 1, 63)), reference_ops.make_random_coordinates(200, SHAPE), "cpu")


@pytest.mark.parametrize("thread_count", [1, 2])
def test_wide_layer_of_several_tiles_matches_dense(thread_count, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(thread_count)
    coordinates = reference_ops.make_random_coordinates(1500, SHAPE, (0, 1, 2))
    assert_matches_dense(SubmanifoldConv3d(260, 264, (1, 3, 1)), coordinates, "cpu")


def test_multiple_tiles_match_dense(device):
    coordinates = reference_ops.make_random_coordinates(1500, SHAPE, (0, 1, 2))
    assert len(coordinates) > 600
    assert_matches_dense(SubmanifoldConv3d(3, 2, (1, 3, 1)), coordinates, device)


def test_partial_sums_limit_cpu_rounding_error():
    """One running sum over the 27 × 128 products would have a relative error of 9e-7."""
    x = SparseTensor.from_coordinates(torch.randn(216, 128), torch.ones(1, 6, 6, 6).nonzero(), (6, 6, 6))
    layer = SubmanifoldConv3d(128, 48)
    actual, dense_input = (tensor.dense().permute(0, 4, 2, 1, 3).double() for tensor in (layer(x), x))
    expected = torch.nn.functional.conv3d(dense_input, layer.weight.permute(4, 3, 0, 1, 2).double(), padding=1)
    assert (actual - expected).norm() < 3e-7 * expected.norm()


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_weight_gradient_handles_full_partial_and_empty_offsets(device):
    torch.manual_seed(0)
    slot_count = 2240
    pair_fractions = torch.tensor([0.0, 1.0, 0.3, 0.0, 0.002, 0.0])
    sources = torch.randint(50, (len(pair_fractions), slot_count)).where(
        torch.rand(len(pair_fractions), slot_count) < pair_fractions[:, None], -1
    )
    targets = torch.randperm(slot_count)
    x = torch.randn(50, 3)
    gradient = torch.randn(slot_count, 4)
    expected = (x[sources] * (sources >= 0)[..., None]).mT @ gradient[targets]
    kernel_map = KernelMap(sources.int().to(device), targets.int().to(device), torch.empty(0, device=device))
    pair_lists = kernel_map.get_pair_lists(cache=True)
    assert kernel_map.get_pair_lists(cache=True) is pair_lists
    actual = _compute_weight_gradient(x.to(device), gradient.to(device), *pair_lists)
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-5)


def test_weight_gradient_does_not_overflow_float16(device):
    level = make_level(reference_ops.make_random_coordinates(30, SHAPE), device)
    layer = SubmanifoldConv3d(1, 1, 1).to(device)
    features = torch.full((level.voxel_count, 1), 100.0, dtype=torch.float16, device=device)
    layer(SparseTensor(features, level)).features.backward(features)
    assert layer.weight.grad.item() == 1e4 * level.voxel_count


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 1e-2)])
def test_half_precision_matches_dense(device, dtype, tolerance):
    if dtype == torch.bfloat16 and registry.triton_on_cpu:
        pytest.skip("Triton's interpreter has no bfloat16 matrix product")
    coordinates = reference_ops.make_random_coordinates(60, SHAPE)
    assert_matches_dense(SubmanifoldConv3d(16, 16), coordinates, device, dtype=dtype, tolerance=tolerance)
    assert_matches_dense(SparseConv3d(70, 20, (1, 1, 3), 1), coordinates, device, dtype=dtype, tolerance=tolerance)


def test_fused_epilogue_equals_separate_steps(device):
    coordinates = reference_ops.make_random_coordinates(80, SHAPE)
    level = make_level(coordinates, device, padded=True)
    layer = SubmanifoldConv3d(4, 20, bias=True)
    torch.nn.init.normal_(layer.bias)
    features = torch.randn(len(coordinates), 4)
    residual = torch.randn(len(coordinates), 20)
    dense = reference_ops.convolve_dense(
        reference_ops.to_dense(features, coordinates, SHAPE, 3), layer.weight, layer.window
    )
    expected = (reference_ops.gather_features(dense, coordinates) + layer.bias + residual).relu().detach()
    x = SparseTensor(pad_with_nan(features, level), level)
    for grad_enabled in (False, True):
        with torch.set_grad_enabled(grad_enabled):
            actual = layer.to(device)(x, residual=pad_with_nan(residual, level), relu=True).features
        torch.testing.assert_close(actual[: len(coordinates)].cpu(), expected)
    actual.sum().backward()
    torch.testing.assert_close(layer.bias.grad.cpu(), (expected > 0).sum(0).float())


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.within = SubmanifoldConv3d(4, 8)
        self.down = SparseConv3d(8, 16, 3, 2, 1)
        self.up = InverseConv3d(16, 5, 3, 2, 1)

    def forward(self, x):
        coarse = self.down(self.within(x, relu=True))
        return self.up(coarse, x.level), coarse


@torch.no_grad()
def test_64_bit_keys_give_identical_features(device):
    coordinates = reference_ops.make_random_coordinates(70, SHAPE, (0, 2)) + torch.tensor([0, 2, 2, 2])
    features = torch.randn(len(coordinates), 4, device=device)
    network = UNet().to(device)
    expected, _ = network(SparseTensor(features, make_level(coordinates, device, shape=(16, 16, 16))))
    offset_coordinates = coordinates + torch.tensor([0, 39_000, 39_000, 900])
    actual, coarse = network(
        SparseTensor(features, make_level(offset_coordinates, device, shape=(40_000, 40_000, 1000)))
    )
    assert coarse.level.keys.min() > 2**32
    assert torch.equal(actual.features, expected.features)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@torch.no_grad()
def test_values_match_spconv(device):
    spconv = pytest.importorskip("spconv.pytorch")
    coordinates = reference_ops.make_random_coordinates(120, SHAPE, (0, 2))
    features = torch.randn(len(coordinates), 4)
    network = UNet()
    options = {"bias": False, "algo": spconv.ConvAlgo.Native}  # the default of its CUDA builds refuses CPU tensors
    submanifold = spconv.SubMConv3d(4, 8, 3, **options)
    strided = spconv.SparseConv3d(8, 16, 3, 2, 1, indice_key="down", **options)
    inverse = spconv.SparseInverseConv3d(16, 5, 3, "down", **options)
    for spconv_layer, layer in zip((submanifold, strided, inverse), network.children(), strict=True):
        spconv_layer.weight.copy_(layer.weight.permute(4, 0, 1, 2, 3))
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # spconv's threaded CPU path is off by a few percent
    hidden = submanifold(spconv.SparseConvTensor(features, coordinates.int().contiguous(), list(SHAPE), 3))
    coarse = strided(hidden.replace_feature(hidden.features.relu()))
    expected = inverse(coarse), coarse
    torch.set_num_threads(thread_count)
    results = network.to(device)(SparseTensor(features.to(device), make_level(coordinates, device)))
    for actual, expected_tensor in zip(results, expected, strict=True):
        torch.testing.assert_close(actual.dense().permute(0, 4, 2, 1, 3).cpu(), expected_tensor.dense())


def test_layers_share_levels_and_maps():
    level = make_level(reference_ops.make_random_coordinates(30, SHAPE), "cpu")
    x = SparseTensor(torch.ones(level.voxel_count, 4), level)
    assert UNet()(x)[1].level is UNet()(x)[1].level
    assert len(level._kernel_maps) == 3


def test_mismatched_inputs_raise_value_error():
    level = make_level(reference_ops.make_random_coordinates(30, SHAPE), "cpu")
    x = SparseTensor(torch.ones(level.voxel_count, 4), level)
    with pytest.raises(ValueError, match="expected 5 channels"):
        SubmanifoldConv3d(5, 4)(x)
    with pytest.raises(ValueError, match="not the result of downsampling"):
        InverseConv3d(4, 4, 2, 2)(SparseConv3d(4, 4, 3, 2, 1)(x), level)


def test_torch_compile_traces_padded_pass_without_graph_breaks():
    """A single graph shows that there is no host synchronization, which CUDA graph capture also requires."""
    network = UNet()
    points = torch.rand(200, 4) * 8
    points.requires_grad_()

    def compute_loss(points):
        capacities = Capacities()
        capacities.buffer_sizes = [256, 256]
        voxels = voxelize(points, (0, 0, 0), (1, 1, 1), (8, 8, 8), capacities=capacities)
        fine, coarse = network(SparseTensor(voxels.points.max(points), voxels.level))
        return voxels.points.spread(fine.features).square().sum() + coarse.dense().square().sum()

    results = []
    for function in (compute_loss, torch.compile(compute_loss, fullgraph=True, backend="aot_eager")):
        loss = function(points)
        results.append([loss, *torch.autograd.grad(loss, [points, *network.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 features")
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma", "+sse2"])
def test_avx2_and_sse_kernels_match_dense(features):
    script = (
        "from tests.ops.test_conv import *; from lidarpan_ops.cpu.vector import LANES; assert LANES < 16;"
        "from tests.support.reference_ops import make_random_coordinates;"
        "assert_matches_dense(SubmanifoldConv3d(13, 41), make_random_coordinates(200, SHAPE), 'cpu')"
    )
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_numpy_integer_sizes_do_not_overflow():
    shape = np.array([1408, 1600, 42], np.int32)
    coordinates = torch.tensor([[0, 10, 20, 4], [31, 1400, 1500, 40]], dtype=torch.int32)
    x = SparseTensor.from_coordinates(torch.ones(2, 1), coordinates, shape, np.int32(32))
    actual = SparseConv3d(1, 1, kernel=np.int32(2), stride=np.array([2, 2, 2]))(x).level.coordinates()
    assert actual.tolist() == [[0, 5, 10, 2], [31, 700, 750, 20]]


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize(("rows", "block_in", "unroll"), [(128, 32, 1), (64, 32, 5), (128, 16, 3)])
def test_tuned_tile_sizes_match_dense(device, rows, block_in, unroll, monkeypatch):
    tiles = ConvolutionTiles(rows, block_in, 16, unroll, 4, 3), gpu_tiles(20, 20, 4)[1]
    monkeypatch.setattr("lidarpan_ops.gpu.conv.gpu_tiles", lambda *arguments: tiles)
    coordinates = reference_ops.make_random_coordinates(90, SHAPE)
    assert_matches_dense(SubmanifoldConv3d(20, 12, (3, 1, 3)), coordinates, device)


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("channels", [16, 32])
def test_register_gather_matches_dense(device, channels, monkeypatch):
    tiles = ConvolutionTiles(64, channels, channels, 2, 4, 1), gpu_tiles(channels, channels, 2)[1]
    monkeypatch.setattr("lidarpan_ops.gpu.conv.gpu_tiles", lambda *arguments: tiles)
    layer = SubmanifoldConv3d(channels, channels, (3, 1, 1))
    coordinates = reference_ops.make_random_coordinates(90, SHAPE)
    assert_matches_dense(layer, coordinates, device, dtype=torch.float16, tolerance=2e-3)
