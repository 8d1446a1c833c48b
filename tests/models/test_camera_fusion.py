"""Tests of the camera branch within the network: fusion, missing cameras, initialization and settings."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from lidarpan.errors import InputError
from lidarpan.models.camera_branch import replace_invalid_images
from lidarpan.models.layers import fuse_batch_norms
from lidarpan.models.necks.pyramid import BevPyramid
from lidarpan.models.registry import BUILT_IN
from lidarpan.models.serialization import load_model, save_model
from lidarpan.training.finetuning import load_pretrained_weights
from lidarpan.training.settings import TrainSettings
from tests.support import builders
from tests.support.camera_networks import (
    CAMERA_ONLY_OVERRIDES,
    CAMERA_OVERRIDES,
    build_camera_batch,
    build_camera_network,
    build_network_from_overrides,
)

PYRAMID = "widths: [8, 8], depths: [2, 1], up_widths: [4, 4]"
NECKS = {
    "global_context": "type: global_context, widths: [8], depths: [1], up_width: 8",
    "cross_space": "type: cross_space, widths: [8], depths: [1], up_width: 8, blocks: 1, heads: 1, head_width: 4",
    "bev_pyramid": f"type: bev_pyramid, {PYRAMID}, strides: [2, 1]",
    "pillar_context": f"type: pillar_context, {PYRAMID}, strides: [2, 1]",
    "conv_mlp": f"type: conv_mlp, {PYRAMID}",
    "residual_pyramid": f"type: residual_pyramid, {PYRAMID}",
    "fuser": f"type: bev_pyramid, {PYRAMID}, fuser: true",
}
each_neck = pytest.mark.parametrize("neck", [f"model.neck={{{neck}}}" for neck in NECKS.values()], ids=NECKS)


class LidarOnlyNeck(BevPyramid):
    def forward(self, x):
        return super().forward(x)


def test_every_built_in_neck_is_tested():
    assert BUILT_IN["Neck"].keys() <= NECKS.keys()


@each_neck
@torch.no_grad()
def test_fusion_equals_convolution_of_concatenated_maps(neck):
    network = build_camera_network(neck)
    features = network.extract_features(build_camera_batch(2, 1))
    block = network.neck.fuser or network.neck.levels[0][0]
    voxels = features.stages[-1]
    weight = block.layer.weight
    lidar_weight = weight if weight.ndim == 4 else torch.einsum("xyzio->oziyx", weight).flatten(1, 2)
    concatenated = torch.cat([torch.einsum("byxzc->bzcyx", voxels.dense()).flatten(1, 2), features.camera.bev], 1)
    projection = block.camera_projection
    expected = nn.functional.conv2d(
        concatenated, torch.cat([lidar_weight, projection.weight], 1), block.layer.bias, projection.stride, 1
    )
    if (norm := block.norm) is not None:
        statistics = norm.running_mean, norm.running_var
        expected = nn.functional.batch_norm(expected, *statistics, norm.weight, norm.bias, eps=norm.eps)
    torch.testing.assert_close(block(voxels, features.camera.bev), expected.relu(), rtol=1e-4, atol=1e-4)
    fuse_batch_norms(network)
    torch.testing.assert_close(network.extract_features(features.batch).bev, features.bev, rtol=1e-3, atol=1e-3)


@each_neck
@torch.no_grad()
def test_absent_cameras_equal_invalid_cameras(neck):
    network = build_camera_network(neck)
    batch = build_camera_batch(2)
    invalid_cameras = replace(batch.cameras, valid=torch.zeros_like(batch.cameras.valid))
    fused, invalid, absent = (
        network.extract_features(replace(batch, cameras=cameras)).bev
        for cameras in (batch.cameras, invalid_cameras, None)
    )
    torch.testing.assert_close(absent, invalid)
    assert (fused - absent).abs().max() > 0.01


@torch.no_grad()
def test_padding_cameras_and_other_samples_do_not_change_a_sample():
    network = build_camera_network()
    alone, batched = (network.extract_features(build_camera_batch(*counts)) for counts in [(1,), (1, 3)])
    torch.testing.assert_close(batched.camera.bev[:1], alone.camera.bev, rtol=1e-4, atol=1e-4)


def test_invalid_images_are_replaced_by_valid_ones():
    images = torch.arange(6)
    assert replace_invalid_images(images, torch.tensor([0, 1, 0, 0, 1, 0]).bool()).tolist() == [4, 1, 1, 4, 4, 1]
    assert len(replace_invalid_images(images, torch.zeros(6).bool())) == 6


@each_neck
@pytest.mark.parametrize("is_training", [False, True])
@torch.no_grad()
def test_fused_model_starts_at_results_of_lidar_only_model(neck, is_training):
    batch = build_camera_batch(2, 2)
    pretrained = build_network_from_overrides(neck)
    builders.calibrate_batch_norms(pretrained, batch)
    network = build_camera_network(neck)
    load_pretrained_weights(network, pretrained, TrainSettings(init="lidar.safetensors"))
    actual, expected = (model.train(is_training).extract_features(batch) for model in (network, pretrained))
    torch.testing.assert_close(actual.bev, expected.bev, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(actual.voxel_features, expected.voxel_features, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_camera_branch_without_lidar_depth_initializes_fused_model():
    pretrained = build_camera_network("model.camera.view_transform.lidar_widths=null")
    network = build_camera_network()
    load_pretrained_weights(network, pretrained, TrainSettings(init="pretrained.safetensors"))
    batch = build_camera_batch(2)
    torch.testing.assert_close(network.camera(batch).bev, pretrained.camera(batch).bev, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("overrides", [(), (f"model.neck={{{NECKS['fuser']}}}",), CAMERA_ONLY_OVERRIDES])
def test_backward_reaches_every_shared_parameter(overrides):
    network = build_camera_network(*overrides).train()
    losses = network.compute_batch_losses(build_camera_batch(2, 1))
    sum(loss for terms in losses.values() for loss in terms.values()).backward()
    for name, parameter in network.named_parameters():
        if name.startswith(("camera.", "neck.")):
            assert parameter.grad.isfinite().all() and parameter.grad.any(), name


@torch.no_grad()
def test_camera_only_model_ignores_points(tmp_path):
    network = build_camera_network(*CAMERA_ONLY_OVERRIDES)
    save_model(network, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors").eval()
    batch = build_camera_batch(2)
    without_points = replace(batch, points=batch.points[:0], batch_index=batch.batch_index[:0])
    assert loaded.spec == network.spec and torch.equal(loaded(without_points).bev, network(batch).bev)
    assert not torch.equal(network(replace(batch, cameras=None)).bev, network(batch).bev)


def test_lidar_only_model_stores_no_camera_key():
    network = build_network_from_overrides(f"model.neck={{{NECKS['bev_pyramid']}}}", CAMERA_OVERRIDES[0])
    stored_text = network.spec.model_dump_json() + " ".join(network.state_dict())
    assert "camera" not in stored_text and "fuser" not in stored_text


def test_unused_camera_branch_is_omitted():
    network = build_network_from_overrides(*CAMERA_OVERRIDES, "model.camera.feeds_neck=false")
    assert network.camera is None and network.spec.cameras is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.cameras=null"], "data.cameras is null"),
        (["data.cameras.image_size=[30, 48]"], "expected multiples of 8"),
        (["model.camera.neck.stride=3"], r"expected one of the image backbone's: \[2, 4, 8, 16\]"),
        (["model.camera.backbone={type: resnet}"], "not a built-in image backbone"),
        (["model.camera.view_transform.depth_bins={low: 5, high: 5}"], "between 1 and 1024 bins"),
        (["model.camera.view_transform.z_range=[3, -3]"], "expected the lower height first"),
        (["model.encoder=null"], "must both be set"),
        (["model={encoder: null, backbone: null, refinement: null}"], "requires voxel features"),
        ([*CAMERA_ONLY_OVERRIDES, "model.camera=null"], "both null"),
        ([*CAMERA_ONLY_OVERRIDES, "model.camera.view_transform.lidar_widths=[2, 2, 2]"], "makes LiDAR depth an input"),
        ([*CAMERA_ONLY_OVERRIDES, "model.neck={type: cross_space}"], "attends to voxels"),
        ([f"model.neck={{type: {__name__}.LidarOnlyNeck}}"], "has no parameter camera_bev"),
    ],
)
def test_invalid_camera_settings_are_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        build_network_from_overrides(*CAMERA_OVERRIDES, *overrides)


def test_images_of_another_size_are_rejected():
    batch = build_camera_batch(1)
    cropped = replace(batch.cameras, images=batch.cameras.images[..., :16, :])
    with pytest.raises(InputError, match="16 × 48; expected the model's image_size, 32 × 48"):
        build_camera_network()(replace(batch, cameras=cropped))
