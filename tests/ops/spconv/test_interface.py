"""Containers, errors, voxel generators and `install()` of `lidarpan_ops.spconv`."""

import subprocess
import sys
from collections import OrderedDict
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import lidarpan_ops.spconv.pytorch as spconv
from lidarpan_ops.spconv import install, tensorview
from lidarpan_ops.spconv.utils import Point2VoxelCPU3d, VoxelGenerator
from tests.support.spconv_inputs import SHAPES, VOXEL_GRID, make_points, make_tensor

INSTALL_SCRIPT = """
import sys
import numba, platformdirs, torch

preloaded = {name.partition(".")[0] for name in sys.modules}
import lidarpan_ops.spconv

added = {name.partition(".")[0] for name in sys.modules} - preloaded - sys.stdlib_module_names
assert added == {"lidarpan_ops"}, added
lidarpan_ops.spconv.install()
lidarpan_ops.spconv.install()

import spconv
assert float(spconv.__version__[2:]) >= 2.2 and spconv.__version__ >= "2.0.0"
spconv.constants.SPCONV_USE_DIRECT_TABLE = False
import cumm.tensorview as tv
import spconv.pytorch as spconv
from spconv.core import ConvAlgo
from spconv.pytorch import Identity, SparseConv4d, SparseConvTranspose2d, SubMConv4d, ops
from spconv.pytorch.conv import SparseConvolution
from spconv.pytorch.modules import SparseModule, is_spconv_module
from spconv.pytorch.utils import PointToVoxel
from spconv.utils import Point2VoxelCPU3d, VoxelGenerator

assert spconv is lidarpan_ops.spconv.pytorch and SparseConvolution is spconv.conv.SparseConvolution
assert tv.from_numpy is lidarpan_ops.spconv.tensorview.from_numpy
assert is_spconv_module(spconv.SubMConv3d(1, 1, 3, algo=ConvAlgo.Native)) and not is_spconv_module(Identity())
"""


def test_install_provides_spconv_names_and_imports_no_other_package():
    result = subprocess.run([sys.executable, "-c", INSTALL_SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_install_rejects_imported_spconv(monkeypatch):
    monkeypatch.setitem(sys.modules, "spconv", ModuleType("spconv"))
    with pytest.raises(RuntimeError, match="already imported"):
        install()


def test_sequential_uses_spconv_checkpoint_keys():
    network = spconv.SparseSequential(OrderedDict(conv=spconv.SubMConv3d(4, 6, (1, 3, 5), bias=False)), act=nn.PReLU())
    network.add(spconv.SparseConv3d(6, 2, 2))
    shapes = {name: tuple(value.shape) for name, value in network.state_dict().items()}
    assert shapes == {"conv.weight": (6, 1, 3, 5, 4), "act.weight": (1,), "2.weight": (2, 2, 2, 2, 6), "2.bias": (2,)}


def test_sequential_passes_features_and_dense_tensors_to_ordinary_modules():
    x = make_tensor(spconv)
    actual = spconv.SparseSequential(nn.Tanh(), spconv.SparseReLU(), spconv.ToDense(), nn.Flatten())(x + x)
    assert torch.equal(actual, (2 * x.dense()).tanh().relu().flatten(1))


def test_convolutions_inherit_state_dict_loading_from_sparse_module(monkeypatch):
    """mmdetection3d replaces both attributes, to convert the weights of spconv 1."""
    versions = []
    monkeypatch.setattr(spconv.SparseModule, "_version", 2)
    monkeypatch.setattr(
        spconv.SparseModule,
        "_load_from_state_dict",
        lambda self, state, prefix, metadata, *arguments: versions.append(metadata["version"]),
    )
    layer = spconv.SubMConv3d(1, 1, 3)
    layer.load_state_dict(layer.state_dict())
    assert versions == [2]


def test_dense_round_trip_keeps_axis_order():
    channels_last = torch.zeros(2, 3, 4, 2)
    channels_last[1, 2, 0] = torch.tensor([0.0, 5.0])
    x = spconv.SparseConvTensor.from_dense(channels_last)
    assert (x.indices.tolist(), x.spatial_shape, x.batch_size) == ([[1, 2, 0]], [3, 4], 2)
    assert torch.equal(x.dense(channels_first=False), channels_last)
    assert torch.equal(x.dense(), channels_last.permute(0, 3, 1, 2))
    assert x.dense().is_contiguous()


def test_private_features_attribute_is_features():
    """Ports from spconv 1 assign it, because spconv 2 rejects assignment to `features`."""
    x = make_tensor(spconv)
    expected = x.dense().relu()
    x._features = x._features.relu()
    assert torch.equal(x.dense(), expected)


def test_shadow_copy_has_separate_spatial_shape():
    x = make_tensor(spconv)
    x.shadow_copy().spatial_shape[0] += 1
    assert x.spatial_shape == SHAPES[3]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: spconv.SubMConv4d(1, 1, 3), NotImplementedError, "SubMConv4d"),
        (lambda: spconv.SparseConv3d(2, 2, 3, groups=2), NotImplementedError, "groups=2"),
        (lambda: spconv.SparseConv3d(2, 2, 3, record_voxel_count=True), NotImplementedError, "record_voxel_count"),
        (lambda: spconv.SparseAvgPool3d, AttributeError, "does not support spconv.pytorch.SparseAvgPool3d"),
        (lambda: spconv.SubMConv3d(1, 1, 2), ValueError, "odd"),
        (lambda: spconv.SparseConv2d(1, 1, (3, 3, 3)), ValueError, "kernel_size"),
        (lambda: spconv.SparseConv2d(1, 1, 3, stride=0), ValueError, "stride=0"),
        (lambda: spconv.SparseConv2d(1, 1, 1, padding=1), ValueError, "padding=1"),
        (lambda: spconv.SparseConvTensor(torch.ones(1, 1), torch.ones(1, 3), [2, 2], 1), ValueError, "int32"),
        (lambda: spconv.utils.PointToVoxel([0, 1, 1], VOXEL_GRID[1], 4, 1, 1), ValueError, "vsize_xyz"),
        (lambda: spconv.utils.PointToVoxel(*VOXEL_GRID, 5, 1, 1)(make_points()), ValueError, "num_point_features=5"),
    ],
)
def test_unsupported_or_invalid_arguments_raise_by_name(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (spconv.SubMConv3d(5, 4, 3), "4 channels; expected 5"),
        (spconv.SubMConv2d(4, 4, 3), "a 2D layer"),
        (spconv.SparseConv3d(4, 4, 9), "empty shape"),
        (spconv.SparseConv3d(4, 4, 2, indice_key="down"), "already used"),
        (spconv.SubMConv3d(4, 4, 3, indice_key="down"), "already used"),
        (spconv.SubMConv3d(4, 4, 5, indice_key="subm"), "kernel_size is"),
        (spconv.SubMConv3d(4, 4, 3, dilation=2, indice_key="subm"), "dilation is"),
        (spconv.SparseInverseConv3d(4, 4, 3, "down"), "kernel_size is"),
        (spconv.SparseInverseConv3d(4, 4, 3, "subm"), "no earlier regular"),
        (spconv.SparseInverseConv3d(4, 4, 3, "absent"), "no earlier regular"),
    ],
)
def test_layer_rejects_mismatched_input(layer, message):
    x = spconv.SparseConv3d(4, 4, 2, 2, indice_key="down")(make_tensor(spconv))
    x = spconv.SubMConv3d(4, 4, 3, indice_key="subm")(x)
    with pytest.raises(ValueError, match=message):
        layer(x)


def test_layer_rejects_invalid_indices():
    layer = spconv.SubMConv3d(4, 4, 3)
    x = layer(make_tensor(spconv))
    with pytest.raises(ValueError, match="39 feature rows"):
        layer(x.replace_feature(x.features[1:]))
    x.indices[7] = torch.tensor([0, 1, 6, 1])
    with pytest.raises(ValueError, match=r"\[0, 1, 6, 1\], which is outside"):
        layer(x)


def group_points(points, max_voxels):
    """Return the indices of the `points` in each of the first `max_voxels` voxels, by z, y, x."""
    voxel_size, bounds = (np.array(values, np.float32) for values in VOXEL_GRID)
    groups = {}
    for index, point in enumerate(points[:, :3]):
        if ((point >= bounds[:3]) & (point < bounds[3:])).all():
            cell = np.floor((point - bounds[:3]) / voxel_size).astype(int)
            groups.setdefault(tuple(cell[::-1].tolist()), []).append(index)
    return dict(list(groups.items())[:max_voxels])


@pytest.mark.parametrize(("point_count", "max_voxels"), [(400, 1000), (400, 20), (0, 20)])
def test_voxel_generators_match_python_loop(point_count, max_voxels):
    points = make_points(point_count).numpy()
    points[:2, 1] = np.nan
    groups = group_points(points, max_voxels)
    expected_voxels = np.zeros((len(groups), 3, 4), np.float32)
    expected_ids = np.full(point_count, -1)
    for voxel_index, members in enumerate(groups.values()):
        expected_voxels[voxel_index, : len(members)] = points[members[:3]]
        expected_ids[members] = voxel_index

    generator = spconv.utils.PointToVoxel(*VOXEL_GRID, 4, max_voxels, 3)
    *results, voxel_ids = generator.generate_voxel_with_id(torch.from_numpy(points))
    wrapped_results = Point2VoxelCPU3d(*VOXEL_GRID, 4, max_voxels, 3).point_to_voxel(tensorview.from_numpy(points))
    for voxels, coordinates, counts in (
        [result.numpy() for result in results],
        [result.numpy() for result in wrapped_results],
        VoxelGenerator(*VOXEL_GRID, 3, max_voxels).generate(points),
    ):
        np.testing.assert_array_equal(voxels, expected_voxels, strict=True)
        assert list(map(tuple, coordinates.tolist())) == list(groups)
        assert counts.tolist() == [min(len(members), 3) for members in groups.values()]
    labels = spconv.utils.gather_features_by_pc_voxel_id(torch.arange(len(groups)), voxel_ids, invalid_value=-1)
    assert voxel_ids.tolist() == labels.tolist() == expected_ids.tolist()


def test_empty_mean_fills_unused_slots():
    points = np.array([[0.1, 0.1, 0.1, 1], [0.3, 0.3, 0.3, 5]], np.float32)
    voxels, _, _ = Point2VoxelCPU3d(*VOXEL_GRID, 4, 5, 3).point_to_voxel_empty_mean(tensorview.from_numpy(points))
    np.testing.assert_allclose(voxels.numpy(), [[*points, [0.2, 0.2, 0.2, 3]]], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_voxel_generator_runs_in_forked_worker():
    spconv.SubMConv3d(4, 4, 3)(make_tensor(spconv))  # starts the thread pool of the parent process
    generate = VoxelGenerator(*VOXEL_GRID, 3).generate
    points = make_points().numpy()
    (actual,) = torch.utils.data.DataLoader(
        [points], batch_size=None, collate_fn=generate, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    np.testing.assert_equal(actual, generate(points))
