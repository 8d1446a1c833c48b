"""MinkUNet, and SphereFormer's windows, positions and block."""

import itertools
from dataclasses import replace

import pytest
import torch

from lidarpan.config import load_config
from lidarpan.errors import InputError
from lidarpan.models.backbones.residual_unet import ProjectedBlock
from lidarpan.models.backbones.sphere import CELL_CENTER_OFFSET
from lidarpan.models.backbones.sphere_block import ChildrenMean, SphereBlock
from lidarpan.models.network import Network
from lidarpan.structures import Grid
from lidarpan.training.settings import RunSettings
from lidarpan_ops.attention import Windows
from lidarpan_ops.maps import ConvGeometry
from lidarpan_ops.sparse import SparseTensor
from tests.support import builders


def build_network(config, *overrides, **changes):
    torch.manual_seed(0)
    settings = RunSettings.parse(load_config(config, overrides), "test")
    return Network(settings.build_model_spec(replace(builders.get_dataset().info, **changes)))


def build_small_network(name, *overrides):
    return build_network(builders.SMALL_MODELS[name], *overrides)


def build_sparse_tensor(coordinates, shape, width=3):
    return SparseTensor.from_coordinates(torch.zeros(len(coordinates), width), coordinates, shape, batch_size=2)


def generate_sparse_tensor(shape, width=3):
    torch.manual_seed(0)
    return build_sparse_tensor((torch.rand(2, *shape) < 0.3).nonzero(), shape, width)


@pytest.mark.parametrize(
    ("name", "overrides", "millions"),
    [("minkunet", [], 21.7), ("minkunet", ["model.backbone.blocks=[0, 2, 3, 4, 6]"], 37.9), ("sphereformer", [], 32.3)],
)
def test_parameter_count_matches_published_architecture(name, overrides, millions):
    even_grid = Grid(low=(-8, -8, -3.2), high=(8, 8, 3.2), voxel=(0.1, 0.1, 0.1))  # an odd axis takes larger kernels
    parameter_count = sum(
        parameter.numel() for parameter in build_network(name, *overrides, grid=even_grid).parameters()
    )
    assert parameter_count / 1e6 == pytest.approx(millions, abs=0.06)


@torch.no_grad()
def test_projected_block_projects_shortcut():
    x = generate_sparse_tensor((4, 4, 4), 5)
    block = ProjectedBlock(5, 7).eval()
    x.features.normal_()
    block.second.layer.weight.zero_()
    expected = (x.features @ block.shortcut.layer.weight.T / (1 + block.shortcut.norm.eps) ** 0.5).relu()
    torch.testing.assert_close(block(x).features, expected)


def test_coarse_cell_position_is_mean_of_children():
    conv_geometries = [ConvGeometry((3, 2, 3), (2, 2, 2), (1, 0, 0)), ConvGeometry((2, 3, 3), (2, 2, 2), (0, 1, 1))]
    offsets = generate_sparse_tensor((7, 6, 9))
    stride = 1
    positions = offsets.level.coordinates()[:, 1:].float()
    for conv_geometry in conv_geometries:
        children = offsets.level.coordinates()
        offsets = ChildrenMean(conv_geometry, (stride,) * 3).downsample_offsets(offsets)
        stride = stride * 2
        parents = offsets.level.coordinates()
        kernel_offset = children[None, :, 1:] - 2 * parents[:, None, 1:] + torch.tensor(conv_geometry.padding)
        child_mask = ((kernel_offset >= 0) & (kernel_offset < torch.tensor(conv_geometry.kernel))).all(2) & (
            children[:, 0] == parents[:, :1]
        )
        positions = child_mask.float() @ positions / child_mask.sum(1, keepdim=True)
        torch.testing.assert_close(parents[:, 1:] * stride + offsets.features, positions)


def partition_indices(labels):
    groups = {}
    for index, label in enumerate(labels):
        groups.setdefault(tuple(label), []).append(index)
    return sorted(groups.values())


@pytest.mark.parametrize("stage", [0, 2])
def test_windows_grow_with_stage_and_are_centered_on_sensor(stage):
    backbone = build_small_network("sphereformer", "model.backbone.radial_window=[7, 11, 90]").backbone
    grid = builders.get_dataset().info.grid
    offsets = generate_sparse_tensor(tuple(count >> stage for count in grid.shape))
    offsets.features.uniform_(0, 2**stage - 1)
    batch_index, index = offsets.level.coordinates().split([1, 3], 1)
    position = index * 2**stage + offsets.features.double() + CELL_CENTER_OFFSET
    x, y, z = (position * torch.tensor(grid.voxel) + torch.tensor(grid.low)).unbind(1)
    angles = torch.stack([(y.atan2(x).rad2deg() + 180) / 7, (90 - (z / x.hypot(y)).atan().rad2deg()) / 11], 1)
    for windows, expected in zip(
        backbone.build_attention_windows(stage, offsets), [index // 6, angles / 2**stage], strict=True
    ):
        actual = windows.spans.T[windows.order.argsort()]
        assert partition_indices(actual.tolist()) == partition_indices(
            torch.cat([batch_index, expected.long()], 1).tolist()
        )


def test_heads_split_between_radial_and_cubic_windows():
    """The first voxel shares a radial window with the second, a cubic window with the third, and none with the
    fourth.
    """
    torch.manual_seed(0)
    xyz = torch.tensor([[3, 0.05, 0.05], [60, 1, 1], [3, 0.9, 0.05], [60, 20, 1]])
    batch_index = torch.zeros(4)
    windows = Windows.cubic(xyz, batch_index, (1, 1, 1)), Windows.radial(xyz, batch_index, (2, 2, 120))
    for cubic, radial in itertools.product((True, False), repeat=2):
        block = SphereBlock(64, drop_path=0)
        x = torch.randn(4, 64, requires_grad=True)
        block.project.weight.data *= torch.tensor([cubic] * 32 + [radial] * 32)
        block(x, *windows)[0].square().sum().backward()
        assert x.grad.any(1).tolist() == [True, radial, cubic, False]


@torch.no_grad()
def test_drop_path_applies_only_in_training_and_preserves_mean():
    torch.manual_seed(0)
    block = SphereBlock(32, drop_path=0.25)
    x = torch.randn(1, 32).expand(4000, 32)
    block.mlp[-1].weight.zero_(), block.mlp[-1].bias.zero_()
    windows = [Windows.cubic(torch.arange(4000.0)[:, None].expand(-1, 3), torch.zeros(4000), (1, 1, 1))] * 2
    training_residual = block(x, *windows) - x
    inference_residual = block.eval()(x, *windows) - x
    assert inference_residual.any(1).all() and (~training_residual.any(1)).float().mean() == pytest.approx(
        0.25, abs=0.03
    )
    torch.testing.assert_close(training_residual.mean(0), inference_residual[0], rtol=0.04, atol=1e-4)


def test_detector_has_attention_in_second_and_third_stages():
    backbone = build_network("sphereformer-detection").backbone
    actual = {
        stage: (len(block.cubic.tables), len(block.radial.tables), block.drop_path)
        for stage, block in backbone.attention.items()
    }
    assert actual == {"1": (1, 1, 0.05), "2": (2, 2, 0.1)}


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.neck={type: global_context, widths: [8], depths: [1], up_width: 8}", "model.heads.map={type: bev_map}"],
        ["model.encoder={type: pillar, widths: [8]}"],
    ],
)
def test_sphere_unet_combines_with_other_parts(overrides):
    model = build_small_network("sphereformer", *overrides)
    batch = builders.build_batch(0)
    losses = model.compute_batch_losses(batch, model.build_voxel_indices(batch))
    sum(term for terms in losses.values() for term in terms.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("widths=[16, 32, 48]", "two or more heads of 16 channels, which 16"),
        ("widths=[32, 40, 48]", "which 40"),
        ("attention_stages=[3]", "the stages are 0 to 2"),
        ("decoder_widths=[8, 8, 8]", "one fewer"),
    ],
)
def test_sphere_unet_rejects_invalid_settings(override, message):
    with pytest.raises(InputError, match=message):
        build_small_network("sphereformer", f"model.backbone.{override}")
