"""`lidarpan_ops.spconv` against spconv itself. `make oracles` runs these tests."""

import pytest
import torch

import lidarpan_ops.spconv.pytorch as adapter
from tests.support.spconv_inputs import LAYER_CASES, VOXEL_GRID, make_points, make_tensor

spconv = pytest.importorskip("spconv.pytorch")
pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")


@pytest.fixture(autouse=True)
def configure_cpu_build(monkeypatch):
    """spconv's threaded path is off by a few percent, and its backward pass asks for a CUDA stream that it ignores."""
    monkeypatch.setattr(spconv.ops, "get_current_stream", lambda: 0)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def assert_matches_spconv(build_network, ndim=3):
    """Compare the layers' outputs and gradients of `build_network(library)`, with spconv's state dict in both."""
    expected_network = build_network(spconv)
    actual_network = build_network(adapter)
    actual_network.load_state_dict(expected_network.state_dict())
    expected = make_tensor(spconv, ndim)
    actual = make_tensor(adapter, ndim)
    actual_inputs = [actual.features.requires_grad_(), *actual_network.parameters()]
    expected_inputs = [expected.features.requires_grad_(), *expected_network.parameters()]
    for actual_layer, expected_layer in zip(actual_network, expected_network, strict=True):
        actual = actual_layer(actual)
        expected = expected_layer(expected)
        assert sorted(actual.indices.tolist()) == sorted(expected.indices.tolist())
        torch.testing.assert_close(actual.dense(), expected.dense())
        if actual_layer.subm or getattr(actual_layer, "inverse", False):
            assert torch.equal(actual.indices, expected.indices)
    torch.testing.assert_close(
        torch.autograd.grad(actual.features.sin().sum(), actual_inputs),
        torch.autograd.grad(expected.features.sin().sum(), expected_inputs),
        atol=1e-4,
        rtol=1e-5,
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [*LAYER_CASES, ("SubMConv3d", {"kernel_size": 1, "padding": 1}), ("SparseConv2d", {"kernel_size": 1})],
)
def test_convolution_and_its_inverse_match_spconv(name, options):
    def build_network(library):
        layer = getattr(library, name)(4, 5, indice_key="key", **options)
        inverse = getattr(library, f"SparseInverseConv{layer.ndim}d")(5, 3, layer.kernel_size, "key")
        return library.SparseSequential(layer, *([] if layer.subm or inverse.conv1x1 else [inverse]))

    assert_matches_spconv(build_network, int(name[-2]))


@pytest.mark.parametrize("geometry", [(2,), (3, 2, 1, (1, 2, 1))])
def test_max_pool_and_its_inverse_match_spconv(geometry):
    assert_matches_spconv(
        lambda library: library.SparseSequential(
            library.SparseMaxPool3d(*geometry, indice_key="pool", algo=library.ConvAlgo.Native),
            library.SparseInverseConv3d(4, 3, geometry[0], "pool"),
        )
    )


@pytest.mark.parametrize("max_voxels", [1000, 20])
def test_point_to_voxel_matches_spconv(max_voxels):
    from spconv.pytorch.utils import PointToVoxel

    actual = adapter.utils.PointToVoxel(*VOXEL_GRID, 4, max_voxels, 3)
    expected = PointToVoxel(*VOXEL_GRID, 4, max_voxels, 3)
    assert actual.grid_size == expected.grid_size
    torch.testing.assert_close(
        actual.generate_voxel_with_id(make_points()), expected.generate_voxel_with_id(make_points()), atol=0, rtol=0
    )
