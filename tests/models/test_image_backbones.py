"""Compares the image backbones and the image neck with slow, obvious implementations and with timm."""

import json
import sys
from functools import cache
from itertools import product

import pytest
import timm
import torch
from torch import nn

from lidarpan.errors import InputError
from lidarpan.models.camera_parts import ImageBackbone, ImageNeck
from lidarpan.models.image_backbones.swin import SwinBlock, WindowLayout
from lidarpan.models.parts import FeatureSpec, FeatureSpecs
from lidarpan.models.serialization import load_model, save_model, write_tensors
from lidarpan.models.spec import build_part
from lidarpan.training.finetuning import load_image_backbone_weights
from tests.support import builders
from tests.support.camera_networks import CAMERA_OVERRIDES, build_camera_batch, build_camera_network

SMALL_SWIN = {"type": "swin", "width": 8, "depths": [2, 2, 1], "heads": [1, 2, 4], "window": 4}
TIMM_OVERRIDE = "model.camera.backbone={type: timm, name: test_resnet}"


def build_backbone(config, height, width):
    return build_part(config, ImageBackbone, None, FeatureSpecs(pixels=FeatureSpec(3, 1, (width, height, 1)))).eval()


@cache
def dump_camera_spec():
    return build_camera_network().spec.model_dump_json()


def randomize_parameters(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, 0, 0.4)
    return module.eval()


def attend_token_by_token(block, x, window, shift, head_count):
    """Return the attention output for the (rows, columns, C) map `x`, on windows that start at `shift`."""
    rows, columns, channels = x.shape
    padded = nn.functional.pad(block.norm1(x), (0, 0, 0, -columns % window, 0, -rows % window))
    query, key, value = block.qkv(padded).unflatten(2, (3, head_count, -1)).unbind(2)
    table = block.relative_position_bias_table.view(2 * window - 1, 2 * window - 1, head_count)
    output = torch.zeros_like(x)
    for row, column in product(range(rows), range(columns)):
        neighbors = [
            (other_row, other_column)
            for other_row, other_column in product(*map(range, padded.shape[:2]))
            if (other_row - shift) // window == (row - shift) // window
            and (other_column - shift) // window == (column - shift) // window
        ]
        other_rows, other_columns = torch.tensor(neighbors).T
        logits = (query[row, column] * key[other_rows, other_columns]).sum(2) / (channels / head_count) ** 0.5
        weights = (logits + table[row - other_rows + window - 1, column - other_columns + window - 1]).softmax(0)
        output[row, column] = (weights[..., None] * value[other_rows, other_columns]).sum(0).flatten()
    return block.proj(output)


@pytest.mark.parametrize(("size", "shift"), [((5, 9), 0), ((5, 9), 2), ((8, 4), 2), ((1, 3), 2)])
@torch.no_grad()
def test_swin_block_matches_token_by_token_attention(size, shift):
    block = randomize_parameters(SwinBlock(6, 2, 4, 0))
    x = torch.randn(2, *size, 6)
    expected = x + torch.stack([attend_token_by_token(block, image, 4, shift, 2) for image in x])
    expected += block.fc2(nn.functional.gelu(block.fc1(block.norm2(expected))))
    torch.testing.assert_close(block(x.flatten(1, 2), WindowLayout(size, 4, shift, 2)), expected.flatten(1, 2))


@torch.no_grad()
def test_swin_with_timm_weights_matches_timm():
    options = {"img_size": (64, 128), "embed_dim": 8, "depths": (2, 2, 1), "num_heads": (1, 2, 4), "window_size": 4}
    timm_model = randomize_parameters(timm.create_model("swin_tiny_patch4_window7_224", **options))
    backbone = build_backbone(SMALL_SWIN, 64, 128)
    backbone.load_timm_state(timm_model.state_dict())
    images = torch.randn(2, 3, 64, 128)
    expected = timm_model.forward_features(images).permute(0, 3, 1, 2)
    torch.testing.assert_close(backbone(images)[-1], expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(InputError, match=r"differs from these settings in the tensor 'stages\.2\.blocks\.1"):
        build_backbone(SMALL_SWIN | {"depths": [2, 2, 2]}, 64, 128).load_timm_state(timm_model.state_dict())


@pytest.mark.parametrize("config", [{"type": "small_resnet"}, SMALL_SWIN, {"type": "timm", "name": "test_resnet"}])
@torch.no_grad()
def test_backbone_returns_declared_shapes(config):
    backbone = build_backbone(config, 24, 40)
    expected = [(2, spec.channels, spec.shape[1], spec.shape[0]) for spec in backbone.output_specs.image_stages]
    assert [stage.shape for stage in backbone(torch.randn(2, 3, 24, 40))] == expected


@torch.no_grad()
def test_image_pyramid_merges_from_coarse_to_fine():
    backbone = build_backbone({"type": "small_resnet"}, 32, 48)
    neck = build_part({"type": "image_pyramid", "width": 4, "stride": 4}, ImageNeck, None, backbone.output_specs).eval()
    _, fine, middle, coarse = stages = backbone(torch.randn(1, 3, 32, 48))
    upsample = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=False)
    merged = neck.levels[1](torch.cat([middle, upsample(coarse)], 1))
    torch.testing.assert_close(neck(stages), neck.levels[0](torch.cat([fine, upsample(merged)], 1)))


@pytest.fixture
def requested_weights(monkeypatch):
    """The names whose pretrained weights timm is asked for. Their parameters are all 0.5, and nothing is downloaded."""
    names = []
    create_model = timm.create_model

    def create_offline_model(name, pretrained, **options):
        model = create_model(name, **options)
        if pretrained:
            names.append(name)
            for parameter in model.parameters():
                nn.init.constant_(parameter, 0.5)
        return model

    monkeypatch.setattr(timm, "create_model", create_offline_model)
    return names


@torch.no_grad()
def test_weights_are_requested_only_for_a_new_backbone(requested_weights, tmp_path):
    network = build_camera_network(TIMM_OVERRIDE)
    save_model(network, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors").eval()
    batch = build_camera_batch(1)
    assert torch.equal(loaded(batch).bev, network(batch).bev)
    load_image_backbone_weights(network, loaded)
    assert requested_weights == []
    load_image_backbone_weights(network, build_camera_network())
    assert requested_weights == ["test_resnet"]
    assert all((parameter == 0.5).all() for parameter in network.camera.backbone.parameters())


def test_weights_are_requested_for_a_new_run_and_not_on_resume(requested_weights, lidarpan, tmp_path):
    overrides = *builders.SMALL_DATA_OVERRIDES, "data.grid.high=[21.6, 12.8, 1.8]", *CAMERA_OVERRIDES, TIMM_OVERRIDE
    for _ in range(2):
        arguments = "--steps", 1, "--out", "run", "--resume", "augment.paste.count=0", "train.learning_rate=1.0e-9"
        status, _, errors = lidarpan("train", "lidarmultinet-tiny", *arguments, *overrides)
        assert status == 0, errors
    assert requested_weights == ["test_resnet"]
    for parameter in load_model(tmp_path / "run/last.safetensors").camera.backbone.parameters():
        torch.testing.assert_close(parameter, torch.full_like(parameter, 0.5))


@pytest.mark.parametrize(
    "name", ["hf-hub:timm/resnet18.a1_in1k", "hf_hub:owner/model", "local-dir:weights", "../resnet18", "resnet18\n"]
)
@pytest.mark.parametrize(("part_type", "key"), [("timm", "name"), ("swin", "pretrained")])
def test_model_file_with_hub_prefix_or_path_is_rejected_before_timm_runs(name, part_type, key, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    description = json.loads(dump_camera_spec())
    description["model"]["camera"]["backbone"] = {"type": part_type, key: name}
    write_tensors(tmp_path / "model.safetensors", {}, "model", description)
    with pytest.raises(InputError, match=f"model.camera.backbone.{key}: (?s:.*)not a name in timm's registry"):
        load_model(tmp_path / "model.safetensors")


def test_unknown_name_and_missing_timm_are_input_errors(monkeypatch):
    with pytest.raises(InputError, match="timm has no model 'resnet19'"):
        build_backbone({"type": "timm", "name": "resnet19"}, 32, 32)
    with pytest.raises(InputError, match=r"timm cannot load 'resnet18\.no_such_tag'"):
        build_backbone({"type": "timm", "name": "resnet18.no_such_tag"}, 32, 32)
    monkeypatch.setitem(sys.modules, "timm", None)
    build_backbone(SMALL_SWIN | {"pretrained": "swin_tiny_patch4_window7_224"}, 32, 32)
    with pytest.raises(InputError, match="pip install timm"):
        build_backbone({"type": "timm"}, 32, 32)
