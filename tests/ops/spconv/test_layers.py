"""Layers of `lidarpan_ops.spconv` against dense float64 PyTorch."""

import pytest
import torch
import torch.nn.functional as F

import lidarpan_ops.spconv.pytorch as spconv
from tests.support.spconv_inputs import BATCH_SIZE, LAYER_CASES, SHAPES, make_indices, make_tensor


def to_dense(features, indices, shape):
    dense = features.new_zeros(BATCH_SIZE, *shape, features.shape[1])
    return dense.index_put(tuple(indices.cpu().long().T), features).movedim(-1, 1)


def gather_rows(dense, indices):
    return dense.movedim(1, -1)[tuple(indices.cpu().long().T)]


def convolve_dense(dense, weight, layer, transposed, output_shape):
    """Convolve `dense` with (out, *kernel, in) `weight` and the geometry of `layer`."""
    weight = weight.movedim(-1, 1)
    if not transposed:
        stride, padding = (1, "same") if layer.subm else (layer.stride, layer.padding)
        return getattr(F, f"conv{layer.ndim}d")(dense, weight, None, stride, padding, layer.dilation)
    convolve = getattr(F, f"conv_transpose{layer.ndim}d")
    full = F.pad(
        convolve(dense, weight.transpose(0, 1), stride=layer.stride, dilation=layer.dilation), (0, 4) * layer.ndim
    )
    return full[:, :, *(slice(start, start + size) for start, size in zip(layer.padding, output_shape, strict=True))]


def assert_matches_dense(layer, x, partner=None):
    """Compare the output and all gradients of `layer` on `x`. An inverse layer has the geometry of `partner`."""
    features = x.features.detach().requires_grad_()
    actual = layer.to(features.device)(x.replace_feature(features))
    inputs = [features, layer.weight, layer.bias]
    reference_inputs = [value.detach().cpu().double().requires_grad_() for value in inputs]
    geometry = partner or layer
    transposed = geometry.transposed != layer.inverse
    dense_input = to_dense(reference_inputs[0], x.indices, x.spatial_shape)
    if layer.inverse and geometry.transposed:  # spconv crops the output of a dilated transposed layer
        dense_input = F.pad(
            dense_input, [size for dilation in geometry.dilation[::-1] for size in (0, 2 * dilation - 2)]
        )
    dense = convolve_dense(dense_input, reference_inputs[1], geometry, transposed, actual.spatial_shape)
    assert list(dense.shape[2:]) == actual.spatial_shape
    expected = gather_rows(dense, actual.indices) + reference_inputs[2]
    gradient = torch.randn_like(expected)
    with torch.no_grad():
        inference_features = layer(x).features
    torch.testing.assert_close(
        [actual.features, inference_features, *torch.autograd.grad(actual.features, inputs, gradient.to(features))],
        [expected, expected, *torch.autograd.grad(expected, reference_inputs, gradient)],
        check_dtype=False,
        check_device=False,
        atol=1e-4,
        rtol=1e-5,
    )
    return actual


@pytest.mark.parametrize(("name", "options"), LAYER_CASES)
def test_layer_and_its_inverse_match_dense(device, name, options):
    layer = getattr(spconv, name)(4, 5, indice_key="key", **options)
    x = make_tensor(spconv, layer.ndim, device=device)
    output = assert_matches_dense(layer, x)
    if layer.subm:
        assert output.indices is x.indices
        return
    occupancy = to_dense(torch.ones(len(x.indices), 1), x.indices, x.spatial_shape)
    ones = torch.ones(1, *layer.kernel_size, 1)
    input_counts = convolve_dense(occupancy, ones, layer, layer.transposed, output.spatial_shape)
    assert sorted(output.indices.tolist()) == input_counts[:, 0].nonzero().tolist()
    assert output.indices.dtype == torch.int32
    assert (output.indices[:, 0].diff() >= 0).all()
    inverse = getattr(spconv, f"SparseInverseConv{layer.ndim}d")(5, 3, layer.kernel_size, indice_key="key")
    if not inverse.conv1x1:
        assert assert_matches_dense(inverse, output, layer).indices is x.indices


def test_row_order_is_kept_across_tiles_and_grouped_maps(device):
    x = make_tensor(spconv, row_count=600, device=device, channels=64)
    assert_matches_dense(spconv.SubMConv3d(64, 64, (1, 3, 1)), x)


@pytest.mark.parametrize("layer_class", [spconv.SubMConv3d, spconv.SparseConv3d])
def test_kernel_size_1_reinterprets_weight_memory(layer_class):
    layer = layer_class(2, 3, 1, bias=False)
    layer.weight.data = torch.arange(6.0).view(3, 1, 1, 1, 2)
    x = spconv.SparseConvTensor(torch.eye(2), make_indices(SHAPES[3], 2), SHAPES[3], BATCH_SIZE)
    assert layer(x).features.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 2},
        {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": (1, 2, 1)},
        {"kernel_size": 3, "stride": 1, "padding": 1, "subm": True},
    ],
)
def test_max_pool_matches_dense(device, options):
    pool = spconv.SparseMaxPool3d(**options)
    x = make_tensor(spconv, row_count=600, device=device, channels=2)
    reference_features = x.features.cpu().clone().requires_grad_()
    x.features.requires_grad_()
    actual = pool(x)
    is_empty = to_dense(torch.ones(600, 2), x.indices, x.spatial_shape) == 0
    dense = to_dense(reference_features, x.indices, x.spatial_shape).masked_fill(is_empty, -torch.inf)
    pooled = F.max_pool3d(dense, pool.kernel_size, pool.stride, pool.padding, pool.dilation)
    assert len(actual.indices) == (600 if pool.subm else pooled[:, 0].isfinite().sum())
    expected = gather_rows(pooled, actual.indices)
    gradient = torch.randn_like(expected)
    expected.backward(gradient)
    actual.features.backward(gradient.to(device))
    torch.testing.assert_close([actual.features.cpu(), x.features.grad.cpu()], [expected, reference_features.grad])


def test_indice_pairs_list_input_and_output_rows_by_offset(device):
    x = make_tensor(spconv, row_count=600, device=device, channels=1)
    output = spconv.SparseConv3d(1, 1, 2, 2, indice_key="down", algo=spconv.ConvAlgo.Native).to(device)(x)
    indice_data = output.indice_dict["down"]
    inputs, outputs = indice_data.indice_pairs
    valid_mask = inputs != -1
    assert inputs.shape == (8, 600)
    assert torch.equal(valid_mask, torch.arange(600, device=device) < indice_data.indice_pair_num[:, None])
    is_covered = (x.indices[:, 1:] < x.indices.new_tensor(output.spatial_shape) * 2).all(1)
    assert torch.equal(inputs[valid_mask].sort().values.long(), is_covered.nonzero()[:, 0])
    differences = x.indices[inputs[valid_mask]] - output.indices[outputs[valid_mask]] * x.indices.new_tensor(
        [1, 2, 2, 2]
    )
    assert torch.equal((differences * differences.new_tensor([8, 4, 2, 1])).sum(1), valid_mask.nonzero()[:, 0])


def make_unet():
    return spconv.SparseSequential(
        spconv.SubMConv3d(4, 4, (3, 1, 3)),
        spconv.SparseConv3d(4, 4, 2, 2, indice_key="down"),
        spconv.SparseInverseConv3d(4, 4, 2, "down"),
    )


def test_duplicate_rows_are_read_only_by_their_own_center_offset(device):
    network = make_unet().to(device)
    x = make_tensor(spconv, device=device)
    extra_features = torch.randn(5, 4, device=device, requires_grad=True)
    indices = torch.cat([x.indices, x.indices[:5]])
    duplicated = spconv.SparseConvTensor(torch.cat([x.features, extra_features]), indices, SHAPES[3], BATCH_SIZE)
    expected = network(x).features
    torch.testing.assert_close(network(duplicated).features, torch.cat([expected, expected[:5]]))

    center_weight = network[0].weight[:, 1, 0, 1]
    expected = network[0](x).features
    actual = network[0](duplicated).features
    torch.testing.assert_close(
        actual, torch.cat([expected, expected[:5] + (extra_features - x.features[:5]) @ center_weight.T])
    )
    actual.sum().backward()
    torch.testing.assert_close(extra_features.grad, center_weight.sum(0).expand(5, 4))


def test_empty_input_gives_empty_output_and_zero_gradients(device):
    network = spconv.SparseSequential(
        make_unet(), torch.nn.BatchNorm1d(4), spconv.SparseConvTranspose3d(4, 2, 2, 2), spconv.SparseMaxPool3d(2)
    ).to(device)
    output = network(make_tensor(spconv, row_count=0, device=device))
    assert output.indices.shape == (0, 4)
    assert not output.dense().any()
    output.features.sum().backward()
    assert not network[0][0].weight.grad.any()


def test_autocast_matches_float32(device):
    """CUDA autocast applies to a GPU. On the CPU, the half precision input stands for it."""
    network = make_unet().append(spconv.SubMConv3d(4, 3, 1)).to(device)
    x = make_tensor(spconv, device=device)
    expected = network(x).features
    with torch.autocast(device.type, torch.float16):
        actual = network(x if device.type == "cuda" else x.replace_feature(x.features.half())).features
    assert actual.dtype == torch.float16
    assert (actual - expected).norm() < 2e-3 * expected.norm()
    actual.sum().backward()
    assert all(parameter.grad.dtype == torch.float32 for parameter in network.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modified_indices_invalidate_kernel_maps(mode):
    layer = spconv.SubMConv3d(4, 4, 3)

    def assert_matches_new_tensor(x):
        new_tensor = spconv.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)
        assert torch.equal(layer(x).features, layer(new_tensor).features)

    with mode():
        x = make_tensor(spconv, row_count=200)
        for tensor in (spconv.SparseConv3d(4, 4, 2, 2)(x), x):
            output = layer(tensor)
            output.indices[:, 1] = output.spatial_shape[0] - 1 - output.indices[:, 1]
            assert_matches_new_tensor(output)
            output.indices = output.indices.flip(0)
            assert_matches_new_tensor(output)
            output.spatial_shape = [20, 20, 20]
            assert layer(output).spatial_shape == [20, 20, 20]


def test_submanifold_layers_share_one_kernel_map():
    network = spconv.SparseSequential(
        spconv.SubMConv3d(4, 4, 3, indice_key="first"), torch.nn.ReLU(), spconv.SubMConv3d(4, 4, 3, indice_key="second")
    )
    x = make_tensor(spconv)
    first, second = network(x).indice_dict.values()
    assert first.get_kernel_map() is second.get_kernel_map()
    assert x.indice_dict == {}


@pytest.mark.parametrize("layer_class", [spconv.SubMConv3d, spconv.SparseConv3d])
def test_geometry_assigned_after_construction_takes_effect(layer_class):
    layer = layer_class(4, 4, 3, stride=2, padding=1, indice_key="key")
    layer(make_tensor(spconv))
    layer.stride = (1, 1, 1)
    layer.dilation = (2, 2, 1)
    layer.padding[0] = 2
    assert_matches_dense(layer, make_tensor(spconv, row_count=200))
