"""A network that has run before, and replays its index building, against a copy that has not."""

import gc
import pickle
import weakref
from copy import deepcopy

import pytest
import torch

import lidarpan_ops.spconv.pytorch as spconv
from lidarpan_ops.spconv import index_replay
from lidarpan_ops.spconv.layout import RowLayout
from tests.support.spconv_inputs import BATCH_SIZE, make_indices

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["triton"], indirect=True)]


@pytest.fixture
def eager_calls(monkeypatch):
    """The row count of each layout that was built without a graph."""
    calls = []
    build_layout = RowLayout.from_indices
    monkeypatch.setattr(
        RowLayout, "from_indices", lambda *arguments: calls.append(len(arguments[0])) or build_layout(*arguments)
    )
    return calls


def make_network(device):
    """The regular layer leaves out the last plane of an odd size, so its result depends on the exact shape."""
    return spconv.SparseSequential(
        spconv.SubMConv2d(2, 2, (3, 1)),
        spconv.SparseConv2d(2, 2, 2, 2, indice_key="down"),
        spconv.SubMConv2d(2, 2, (1, 3)),
        spconv.SparseInverseConv2d(2, 2, 2, "down"),
    ).to(device)


def make_input(device, indices, shape, batch_size=BATCH_SIZE):
    return spconv.SparseConvTensor(torch.randn(len(indices), 2, device=device), indices.to(device), shape, batch_size)


def assert_outputs_equal(actual, expected):
    torch.testing.assert_close(actual.features, expected.features)
    assert actual.spatial_shape == expected.spatial_shape
    assert torch.equal(actual.indices, expected.indices)
    assert torch.equal(actual.indice_dict["down"].out_indices, expected.indice_dict["down"].out_indices)


def run_network_and_copy(network, device, indices, shape, batch_size=BATCH_SIZE):
    """Return the outputs of `network` and of a new copy of it, and that copy."""
    x = make_input(device, indices, shape, batch_size)
    copy = deepcopy(network)
    return network(x), copy(spconv.SparseConvTensor(x.features, x.indices, shape, batch_size)), copy


def test_replay_follows_row_count_shape_batch_size_and_duplicates(device, eager_calls):
    network = make_network(device)
    with torch.inference_mode():
        network(make_input(device, make_indices([8, 8], 90), [8, 8]))
    indices = make_indices([9, 7], 100, seed=1)
    inputs = [
        (indices, [9, 7], BATCH_SIZE),
        (indices[indices[:, 0] < 2], [10, 7], 2),
        (torch.cat([indices[:50], indices[:9]]).long(), [9, 8], BATCH_SIZE),
    ]
    results = []
    for arguments, mode in zip(inputs, (torch.inference_mode, torch.no_grad, torch.no_grad), strict=True):
        with mode():
            results.append(run_network_and_copy(network, device, *arguments))
    assert len(eager_calls) == 1 + len(inputs)  # the first call, and those of the copies
    for actual, expected, _ in results:
        assert_outputs_equal(actual, expected)


def test_backward_pass_after_later_replay_has_its_own_maps(device, eager_calls):
    network = make_network(device)
    network(make_input(device, make_indices([8, 8], 50), [8, 8]))
    actual, expected, copy = run_network_and_copy(network, device, make_indices([8, 8], 45, seed=1), [8, 8])
    network(make_input(device, make_indices([8, 8], 55, seed=2), [8, 8]))
    assert eager_calls == [50, 45]
    torch.testing.assert_close(
        torch.autograd.grad(actual.features.square().sum(), network.parameters()),
        torch.autograd.grad(expected.features.square().sum(), copy.parameters()),
    )


@torch.no_grad()
def test_input_that_exceeds_the_graph_capacity_is_built_eagerly_once(device, eager_calls):
    network = make_network(device)[:2]
    adjacent = torch.cartesian_prod(torch.arange(1), torch.arange(10), torch.arange(10))
    network(make_input(device, adjacent, [20, 20]))
    inputs = {
        "output rows": (adjacent * 2, [20, 20], BATCH_SIZE),
        "input rows": (make_indices([20, 20], 140), [20, 20], BATCH_SIZE),
        "shape": (adjacent * 3, [28, 28], BATCH_SIZE),
        "batch size": (adjacent + 4, [20, 20], 5),
    }
    for name, arguments in inputs.items():
        eager_calls.clear()
        actual, expected, _ = run_network_and_copy(network, device, *arguments)
        assert_outputs_equal(actual, expected)
        network(make_input(device, *arguments))
        assert len(eager_calls) == 2, name


@torch.no_grad()
def test_layers_that_no_earlier_pass_had_use_the_exact_shape(device):
    network = make_network(device)
    network[0](make_input(device, make_indices([9, 9], 60), [9, 9]))
    for seed in range(2):  # only the first layer's map is replayed, then all
        actual, expected, _ = run_network_and_copy(network, device, make_indices([9, 9], 60, seed), [9, 9])
        assert_outputs_equal(actual, expected)


@pytest.mark.parametrize(("spacing", "shape", "expected_count"), [(2, [20, 20], 2), (0, [1, 1], 1)])
@torch.no_grad()
def test_layout_that_later_passes_skip_does_not_repeat_the_capture(device, monkeypatch, spacing, shape, expected_count):
    """The layout of the regular layer overflows its buffer, or its window does not fit `shape`."""
    captures = []
    monkeypatch.setattr(index_replay, "GraphRecorder", lambda device: lambda compute: captures.append(1) or compute)
    network = make_network(device)[:2]
    adjacent = torch.cartesian_prod(torch.arange(1), torch.arange(10), torch.arange(10))
    network(make_input(device, adjacent, [20, 20]))
    for _ in range(4):
        network[0](make_input(device, adjacent * spacing, shape))
    assert len(captures) == expected_count


@pytest.mark.parametrize("index", [[0, 8, 0], [BATCH_SIZE, 0, 0], [0, 0, -1]])
def test_replay_rejects_indices_outside_the_grid(device, index):
    layer = make_network(device)[0]
    indices = make_indices([8, 8])
    layer(make_input(device, indices, [8, 8]))
    with pytest.raises(ValueError, match="which is outside"):
        layer(make_input(device, torch.cat([indices, indices.new_tensor([index])]), [8, 8]))


def test_graph_is_neither_pickled_nor_kept_after_its_layer(device):
    layer = make_network(device)[0]
    size = len(pickle.dumps(layer))
    for _ in range(2):
        output = layer(make_input(device, make_indices([8, 8]), [8, 8]))
    assert len(pickle.dumps(layer)) == size
    usage = weakref.ref(output.shared_indices.get_layout([8, 8], BATCH_SIZE, None).usage)
    del layer, output
    gc.collect()
    assert usage() is None
