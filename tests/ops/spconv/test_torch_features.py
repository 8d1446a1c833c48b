"""`lidarpan_ops.spconv` under torch's copying, gradient modes, checkpointing and compilation."""

import pickle
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lidarpan_ops.spconv.pytorch as spconv
from tests.support.spconv_inputs import BATCH_SIZE, SHAPES, make_tensor


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


def make_network():
    return spconv.SparseSequential(
        spconv.SubMConv3d(4, 4, 3, indice_key="subm"),
        nn.BatchNorm1d(4),
        spconv.SparseConv3d(4, 4, 3, 2, 1, indice_key="down"),
        spconv.SparseMaxPool3d(3, 1, 1, subm=True),
        spconv.SparseInverseConv3d(4, 4, 3, "down"),
    )


def make_duplicated_tensor():
    x = make_tensor(spconv, row_count=100)
    return spconv.SparseConvTensor(x.features.repeat(2, 1), x.indices.repeat(2, 1), x.spatial_shape, x.batch_size)


def rebuild_tensor(x):
    """Return a tensor with the rows of `x` and no cached kernel maps."""
    return spconv.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)


def append_gradients(output, network):
    return [output, *torch.autograd.grad(output.sin().sum(), network.parameters())]


@pytest.mark.parametrize("copy_network", [deepcopy, copy_by_pickle, nn.SyncBatchNorm.convert_sync_batchnorm])
def test_copied_network_gives_same_output(copy_network):
    network = make_network().eval()
    expected = network(make_tensor(spconv)).features
    assert torch.equal(copy_network(network)(make_tensor(spconv)).features, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("copy_tensor", [deepcopy, copy_by_pickle])
def test_copied_tensor_keeps_indice_keys(copy_tensor, mode):
    network = make_network()
    with mode():
        x = network[:3](make_tensor(spconv))
        x.indices = x.indices.clone()
        torch.testing.assert_close(network[3:](copy_tensor(x)).dense(), network[3:](x).dense())


@pytest.mark.parametrize("version", range(3))
@pytest.mark.parametrize("copy_tensor", [deepcopy, copy_by_pickle])
def test_copied_tensor_does_not_reuse_maps_of_modified_indices(copy_tensor, version):
    """Copying resets the version counter, possibly to the value for which the maps were built."""
    layer = spconv.SubMConv3d(4, 4, 3)
    x = make_tensor(spconv, row_count=200)
    for _ in range(version):
        x.indices.add_(0)
    layer(x)
    x.indices[:, 1] = SHAPES[3][0] - 1 - x.indices[:, 1]
    assert torch.equal(layer(copy_tensor(x)).features, layer(rebuild_tensor(x)).features)


def test_backward_after_inference_mode_pass_on_same_tensor():
    network = make_network()
    x = make_duplicated_tensor()
    x.features.requires_grad_()
    with torch.inference_mode():
        network(x)
    torch.testing.assert_close(
        append_gradients(network(x).features, network), append_gradients(network(rebuild_tensor(x)).features, network)
    )


def test_checkpoint_gives_same_gradients():
    network = make_network()
    actual = checkpoint(network, make_duplicated_tensor(), use_reentrant=False).features
    expected = network(make_duplicated_tensor()).features
    torch.testing.assert_close(append_gradients(actual, network), append_gradients(expected, network))


@pytest.mark.parametrize("is_training", [True, False])
def test_compiled_function_matches_eager_and_traces_no_index_operator(is_training):
    layers = nn.ModuleList([spconv.SubMConv3d(4, 4, 3), spconv.SparseConv3d(4, 4, 2, 2), spconv.SparseMaxPool3d(2, 1)])
    traced_targets = []

    def run_layers(features, indices):
        x = layers[0](spconv.SparseConvTensor(features, indices.clone(), SHAPES[3], BATCH_SIZE))
        x.indices[:, 1] = SHAPES[3][0] - 1 - x.indices[:, 1]  # must invalidate the first layer's kernel map
        return layers[2](layers[1](layers[0](x.replace_feature(x.features.tanh())))).dense()

    def record_graph(graph, example_inputs):
        traced_targets.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    torch.compiler.reset()
    compiled = torch.compile(run_layers, backend=record_graph)
    for row_count in (60, 40):
        x = make_tensor(spconv, row_count=row_count)
        with torch.inference_mode(not is_training):
            outputs = [function(x.features, x.indices) for function in (compiled, run_layers)]
        torch.testing.assert_close(*(append_gradients(output, layers) if is_training else output for output in outputs))
    assert {"tanh", "<built-in function setitem>"} <= set(traced_targets)
    assert not [target for target in traced_targets if "lidarpan" in target]
