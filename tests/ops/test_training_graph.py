"""`TrainingGraph` with each kernel backend. Without a GPU, operator traces stand for the graphs."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from lidarpan_ops.conv import InverseConv3d, SparseConv3d
from lidarpan_ops.norm import batch_norm
from lidarpan_ops.sparse import SparseTensor
from lidarpan_ops.training_graph import TrainingGraph
from tests.support.cuda_emulation import DEVICE, track_graph_captures

GEOMETRY = (3, 1, 1), (2, 1, 1), (1, 0, 0)


class DownUpNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = SparseConv3d(16, 16, *GEOMETRY)
        self.norm = nn.BatchNorm1d(16)
        self.up = InverseConv3d(16, 16, *GEOMETRY, bias=True)

    def forward(self, x):
        coarse = self.down(x)
        features = batch_norm(self.norm, coarse.features, relu=True, valid_count=coarse.level.valid_count)
        return [self.up(coarse.replace_features(features), x.level)]


@pytest.fixture
def captures(device, monkeypatch):
    if device.type != DEVICE.type:
        pytest.skip("with a GPU, graphs are not emulated on the CPU")
    return track_graph_captures(monkeypatch)


def build_input(voxel_count, device):
    cells = torch.randperm(200)[:voxel_count]
    coordinates = torch.stack([0 * cells, cells % 20, cells // 20, 0 * cells], 1).to(device)
    x = SparseTensor.from_coordinates(torch.randn(voxel_count, 16, device=device), coordinates, (20, 10, 1))
    return x.replace_features(x.features.requires_grad_())


def test_non_finite_pass_does_not_affect_the_next(device, captures):
    """The first pass leaves NaN in the rows that are padding in the second, in features and gradients."""
    torch.manual_seed(0)
    network = DownUpNetwork().to(device)
    reference = deepcopy(network)
    graph = TrainingGraph(network)
    large_input, x = build_input(110, device), build_input(40, device)
    for level in (large_input.level, x.level):
        level.get_downsampled_level(network.down.window)
    graph(large_input.replace_features(large_input.features * torch.nan))[0].features.square().sum().backward()
    network.zero_grad()

    results = []
    for module, forward in ((network, graph), (reference, reference)):
        x.features.grad = None
        (y,) = forward(x)
        assert y.level is x.level
        y.features.square().sum().backward()
        results.append([y.features, x.features.grad, *(parameter.grad for parameter in module.parameters())])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert len(captures) == 2


def test_gradients_accumulate_over_passes(device, captures):
    torch.manual_seed(0)
    network = DownUpNetwork().to(device)
    reference = deepcopy(network)
    x = build_input(40, device)
    x.level.get_downsampled_level(network.down.window)
    results = []
    for module, forward in ((network, TrainingGraph(network)), (reference, reference)):
        x.features.grad = None
        for loss_weight in (1, 3):
            (loss_weight * forward(x)[0].features.square().sum()).backward()
        results.append([x.features.grad, *(parameter.grad for parameter in module.parameters())])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
    assert len(captures) == 2


def test_level_built_inside_the_module_runs_eagerly(device, captures, caplog):
    network = DownUpNetwork().to(device)
    x = build_input(40, device)
    (y,) = TrainingGraph(network)(x)
    assert network.norm.num_batches_tracked == 1 and not captures
    assert "not built before the forward pass" in caplog.text
    torch.testing.assert_close(y.features, network(x)[0].features)
