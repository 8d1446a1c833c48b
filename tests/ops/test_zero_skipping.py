"""The CPU convolution that skips zero inputs."""

import numpy as np
import pytest
import torch

from lidarpan_ops.conv import SubmanifoldConv3d
from lidarpan_ops.cpu import conv, zero_skipping
from lidarpan_ops.cpu.vector import LANES
from lidarpan_ops.sparse import SparseTensor
from tests.support import reference_ops

SHAPE = (12, 11, 9)


@pytest.mark.parametrize(("in_channels", "vector_count"), [(32, 6), (37, 7), (64, 8), (65, 9), (130, 21), (96, 12)])
@torch.no_grad()
def test_skipping_matches_dense_convolution_and_dense_microkernel(in_channels, vector_count, monkeypatch):
    torch.manual_seed(0)
    layer = SubmanifoldConv3d(in_channels, vector_count * LANES - in_channels % 2, (3, 1, 3))
    coordinates = reference_ops.make_random_coordinates(700, SHAPE)
    features = torch.randn(len(coordinates), in_channels) * (torch.rand(len(coordinates), in_channels) < 0.5)
    features[::7] = 0
    features[1::7] = 1
    x = SparseTensor.from_coordinates(features, coordinates, SHAPE, 3)
    outputs = []
    for skips_zeros in (True, False):
        monkeypatch.setattr(conv, "is_skipping_faster", lambda *_, result=skips_zeros: result)
        outputs.append(layer(x).features)
    dense = reference_ops.to_dense(features.double(), coordinates, SHAPE, 3)
    dense = reference_ops.convolve_dense(dense, layer.weight.double(), layer.window)
    expected = reference_ops.gather_features(dense, x.level.coordinates())
    torch.testing.assert_close(outputs[0], expected.float())
    assert torch.equal(*outputs)


def test_masks_have_a_bit_for_each_nonzero_or_non_finite_value():
    x = np.zeros((2, 67), np.float32)
    x[0, [0, 9, 63, 66]] = -1, np.nan, np.inf, np.nan
    x[1, [1, 2, 64]] = -0.0, 1e-30, 3
    assert zero_skipping.compute_nonzero_masks(x).view(np.uint64).tolist() == [[1 | 1 << 9 | 1 << 63, 4], [4, 1]]


def test_only_wide_layers_with_many_zero_inputs_skip(monkeypatch):
    monkeypatch.setattr(zero_skipping, "INSTRUCTION_SET", "AVX2")
    x = np.random.default_rng(0).normal(size=(1000, 64)).astype(np.float32)
    assert zero_skipping.is_skipping_faster(x.clip(0), 8 * LANES, 1)
    assert not zero_skipping.is_skipping_faster(x, 8 * LANES, 1)
    assert not zero_skipping.is_skipping_faster(x.clip(0), 4 * LANES, 1)
    assert not zero_skipping.is_skipping_faster(x.clip(0), 8 * LANES, 2)
    assert not zero_skipping.is_skipping_faster(x[:0], 8 * LANES, 1)
