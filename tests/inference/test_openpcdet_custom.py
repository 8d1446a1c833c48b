"""Conversion of a custom OpenPCDet model: config parsing, invalid input, evaluation and fine-tuning."""

import json
from copy import deepcopy
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn

from lidarpan import InputError
from lidarpan.datasets import caching
from lidarpan.inference.openpcdet.config import parse_config, read_config
from lidarpan.inference.openpcdet.conversion import convert
from lidarpan.inference.openpcdet.presets import PRESETS
from lidarpan.inference.openpcdet.spec import build_model_spec
from lidarpan.inference.predictor import Predictor
from lidarpan.io.scans import NUSCENES_SENSOR
from lidarpan.models.serialization import load_model
from lidarpan.structures import Scan
from lidarpan.structures.batch import Batch
from tests.support import synthetic_datasets as mini
from tests.support.synthetic_waymo import generate_segment, write_v1_segment

DATASET_YAML = """
DATASET: 'CustomDataset'
DATA_PATH: '../data/yard'
POINT_CLOUD_RANGE: [-1, -1, -1, 1, 1, 1]
POINT_FEATURE_ENCODING: {
    encoding_type: absolute_coordinates_encoding,
    used_feature_list: ['x', 'y', 'z', 'intensity'],
    src_feature_list: ['x', 'y', 'z', 'intensity', 'ring'],
}
DATA_PROCESSOR:
    - {NAME: shuffle_points, SHUFFLE_ENABLED: {'train': True, 'test': False}}
    - NAME: transform_points_to_voxels
      VOXEL_SIZE: [0.8, 0.8, 4]
      MAX_POINTS_PER_VOXEL: 4
      MAX_NUMBER_OF_VOXELS: {'train': 100, 'test': 9000}
"""
MODEL_YAML = """
CLASS_NAMES: ['Forklift', 'Worker']
DATA_CONFIG:
    _BASE_CONFIG_: cfgs/dataset_configs/yard.yaml
    POINT_CLOUD_RANGE: [-19.2, -12.8, -3, 19.2, 12.8, 1]
MODEL:
    NAME: PointPillar
    VFE: {NAME: PillarVFE, WITH_DISTANCE: False, USE_ABSLOTE_XYZ: True, USE_NORM: True, NUM_FILTERS: [8]}
    MAP_TO_BEV: {NAME: PointPillarScatter, NUM_BEV_FEATURES: 8}
    BACKBONE_2D:
        NAME: BaseBEVBackbone
        LAYER_NUMS: [0]
        LAYER_STRIDES: [2]
        NUM_FILTERS: [6]
        UPSAMPLE_STRIDES: [1]
        NUM_UPSAMPLE_FILTERS: [6]
    DENSE_HEAD:
        NAME: AnchorHeadSingle
        USE_DIRECTION_CLASSIFIER: True
        DIR_OFFSET: 0.78539
        DIR_LIMIT_OFFSET: 0.0
        ANCHOR_GENERATOR_CONFIG:
            - {class_name: Worker, anchor_sizes: [[0.7, 0.6, 1.8]], anchor_bottom_heights: [-1], feature_map_stride: 2,
               anchor_rotations: [0, 1.57], align_center: False, matched_threshold: 0.5, unmatched_threshold: 0.3}
            - {class_name: Forklift, anchor_sizes: [[3, 1.2, 2]], anchor_bottom_heights: [-2], feature_map_stride: 2,
               anchor_rotations: [0, 1.57], align_center: False, matched_threshold: 0.6, unmatched_threshold: 0.4}
        TARGET_ASSIGNER_CONFIG: {NAME: AxisAlignedTargetAssigner, MATCH_HEIGHT: False, BOX_CODER: ResidualCoder}
    POST_PROCESSING:
        SCORE_THRESH: 0.1
        NMS_CONFIG: {NMS_TYPE: nms_gpu, NMS_THRESH: 0.1, NMS_PRE_MAXSIZE: 4096, NMS_POST_MAXSIZE: 400}
OPTIMIZATION: {LR: 0.003}
"""
KITTI_REPLACEMENTS = {"CustomDataset": "KittiDataset", "Forklift": "Car", "Worker": "Pedestrian"}
NUSCENES_REPLACEMENTS = {"CustomDataset": "NuScenesDataset", "Forklift": "truck", "Worker": "car"}
WAYMO_REPLACEMENTS = {"CustomDataset": "WaymoDataset", "Forklift": "Vehicle", "Worker": "Cyclist"}


def write_waymo_dataset(root):
    for seed, split in enumerate(["training", "validation"]):
        write_v1_segment(root / split, f"{seed}_0", *generate_segment(seed, 2))
    return root


def write_config(directory, replacements=()):
    files = {"tools/cfgs/dataset_configs/yard.yaml": DATASET_YAML, "tools/cfgs/yard_models/pillars.yaml": MODEL_YAML}
    assert all(old in DATASET_YAML + MODEL_YAML for old in replacements)
    for name, text in files.items():
        for old, new in dict(replacements).items():
            text = text.replace(old, new)
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


def build_openpcdet_layers(in_channels=10):
    """Modules under OpenPCDet's names."""
    torch.manual_seed(0)
    layers = {
        "vfe.pfn_layers.0.linear": nn.Linear(in_channels, 8, bias=False),
        "vfe.pfn_layers.0.norm": nn.BatchNorm1d(8, eps=1e-3),
        "backbone_2d.blocks.0.1": nn.Conv2d(8, 6, 3, 2, 1, bias=False),
        "backbone_2d.blocks.0.2": nn.BatchNorm2d(6, eps=1e-3),
        "backbone_2d.deblocks.0.0": nn.ConvTranspose2d(6, 6, 1, bias=False),
        "backbone_2d.deblocks.0.1": nn.BatchNorm2d(6, eps=1e-3),
        **{
            f"dense_head.conv_{name}": nn.Conv2d(6, 4 * size, 1)
            for name, size in (("cls", 2), ("box", 7), ("dir_cls", 2))
        },
    }
    return {name: layer.eval() for name, layer in layers.items()}


def build_state_dict(layers):
    return {f"{name}.{key}": value for name, layer in layers.items() for key, value in layer.state_dict().items()}


@pytest.fixture
def checkpoint(tmp_path):
    """A checkpoint as OpenPCDet's trainer writes it, in the legacy serialization format and with NumPy scalars."""
    content = {
        "model_state": build_state_dict(build_openpcdet_layers()),
        "optimizer_state": {"lr": np.float64(0.003)},
        "epoch": 80,
    }
    torch.save(content, tmp_path / "model.pth", _use_new_zipfile_serialization=False)
    return tmp_path / "model.pth"


@pytest.mark.parametrize("use_absolute_xyz", [True, False])
@torch.no_grad()
def test_convert_supports_custom_classes_grid_anchors_and_intensity(use_absolute_xyz, tmp_path):
    layers = build_openpcdet_layers(10 if use_absolute_xyz else 7)
    torch.save(build_state_dict(layers), tmp_path / "bare.pth")
    config = write_config(tmp_path, {"XYZ: True": f"XYZ: {use_absolute_xyz}", "12.8, 1]": "12.8, 1.5]"})
    network = convert(tmp_path / "bare.pth", config, intensity_max=100, height=2.5)
    assert network.spec.taxonomy.box_classes == ("Forklift", "Worker") and network.spec.sensor.height == 2.5

    linear, norm, *neck, classify, _, _ = layers.values()
    inputs = torch.tensor([[4.1, 0.9, 0.5, 60, 0, 0, 0, -0.3, -0.3, 1.5], [0] * 10])[:, 0 if use_absolute_xyz else 3 :]
    x = torch.zeros(1, 8, 32, 48)
    x[0, :, 17, 29] = norm(linear(inputs)).relu().amax(0)
    expected = classify(nn.Sequential(*neck[:2], nn.ReLU(), *neck[2:], nn.ReLU())(x))[0].flatten(1).T
    batch = Batch(torch.tensor([[4.1, 0.9, 0.5, 0.6, 0]]), torch.zeros(1).int(), 1)
    head = network.heads["detection"]
    actual = head(network.extract_features(batch, network.build_voxel_indices(batch)))[0, :, :2]
    # OpenPCDet orders anchors as in the config, Worker first; lidarpan orders them by class.
    torch.testing.assert_close(actual.reshape(-1, 2, 4).flip(1).flatten(1), expected, rtol=1e-4, atol=1e-4)
    corner_anchors = [[-19.2, -12.8, -1, 3, 1.2, 2, 0], [19.2, 12.8, -0.1, 0.7, 0.6, 1.8, 1.57]]
    torch.testing.assert_close(
        head.anchors.generate_boxes(torch.tensor([0, len(actual) - 1])), torch.tensor(corner_anchors)
    )


@torch.no_grad()
def test_convert_maps_elongation_and_timestamp_of_a_multi_frame_waymo_model(tmp_path):
    layers = build_openpcdet_layers(12)
    torch.save(build_state_dict(layers), tmp_path / "waymo.pth")
    replacements = {
        "'CustomDataset'": "'WaymoDataset'\nSEQUENCE_CONFIG: {ENABLED: True, SAMPLE_OFFSET: [-3, 0]}",
        "'intensity'],": "'intensity', 'elongation', 'timestamp'],",
    }
    network = convert(tmp_path / "waymo.pth", write_config(tmp_path, replacements))
    assert (network.spec.sensor.sweeps, network.spec.sensor.point_features) == (4, ("elongation",))

    linear, norm, *_ = layers.values()
    inputs = torch.tensor([[4.1, 0.9, 0.5, 0.6, 1.3, 0.2, 0, 0, 0, -0.3, -0.3, 1.5], [0] * 12])
    batch = Batch(torch.tensor([[4.1, 0.9, 0.5, 0.6, 0.2, 1.3]]), torch.zeros(1).int(), 1)
    actual = network.encoder(batch.points, network.build_voxel_indices(batch)).features
    torch.testing.assert_close(actual[0], norm(linear(inputs)).relu().amax(0), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        (
            {"NAME: PointPillar\n": "NAME: PVRCNN\n    ROI_HEAD: {NAME: PVRCNNHead}\n"},
            "NAME: PVRCNN; MODEL.ROI_HEAD: PVRCNNHead",
        ),
        ({"AnchorHeadSingle": "AnchorHeadMulti"}, "DENSE_HEAD: AnchorHeadMulti"),
        ({"DISTANCE: False": "DISTANCE: True", "center: False": "center: True"}, "WITH_DISTANCE: True; .*align_center"),
        ({"LAYER_NUMS": "ATTENTION: 3\n        LAYER_NUMS"}, "BACKBONE_2D.ATTENTION: 3"),
        ({"MATCH_HEIGHT: False": "BOX_CODER_CONFIG: {code_size: 9}"}, "BOX_CODER_CONFIG"),
        ({"[0, 1.57]": "[0, 0.78, 1.57]"}, "anchor_rotations"),
        ({"nms_gpu": "circle_nms"}, "NMS_TYPE: circle_nms"),
        ({"shuffle_points": "sample_points", "[0.8, 0.8, 4]": "[0.7, 0.8, 4]"}, "sample_points; .*POINT_CLOUD_RANGE"),
        ({"[[3, 1.2, 2]]": "[[3, 1.2, 2], [5, 2, 2]]"}, "several anchor_sizes"),
        ({"stride: 2": "stride: 4"}, "stride of 4"),
        ({"[0.8, 0.8, 4]": "[0.7, 0.8, 4]"}, "not whole numbers"),
        ({"[0.8, 0.8, 4]": "[0.8, 0.8, 2]"}, "pillars in .* 48 × 32 × 2"),
        ({"UPSAMPLE_STRIDES: [1]": "UPSAMPLE_STRIDES: [1, 2]"}, "UPSAMPLE_STRIDES"),
        ({"class_name: Worker": "class_name: Dog"}, "each class once"),
        ({"        LAYER_NUMS: [0]\n": ""}, "MODEL.BACKBONE_2D.LAYER_NUMS is missing"),
        ({"NMS_THRESH: 0.1": "NMS_THRESH: high"}, "NMS_CONFIG.NMS_THRESH: .*'high'"),
        ({"dataset_configs/yard": "dataset_configs/gone"}, "_BASE_CONFIG_.*copy gone.yaml beside it"),
        ({"MODEL:": "OTHER:"}, "has no MODEL"),
        ({"NUM_FILTERS: [6]": "NUM_FILTERS: [7]"}, r"'backbone_2d.blocks.0.1.weight' is \(6, 8, 3, 3\), not \(7,"),
        ({"LAYER_NUMS: [0]": "LAYER_NUMS: [1]"}, "has no tensor 'backbone_2d.blocks.0.4.weight'"),
    ],
)
def test_convert_error_names_unsupported_option(replacements, message, checkpoint, tmp_path):
    with pytest.raises(InputError, match=message):
        convert(checkpoint, write_config(tmp_path, replacements), intensity_max=1)


def test_convert_accepts_relocated_config_with_bom_and_crlf(checkpoint, lidarpan, tmp_path):
    """The config is saved on Windows, outside tools/, next to its base config, and has a training-only option."""
    text = MODEL_YAML.replace("MATCH_HEIGHT: False", "MATCH_HEIGHT: True").replace("\n", "\r\n")
    Path("mine.yaml").write_bytes(text.encode("utf-8-sig"))
    Path("yard.yaml").write_text(DATASET_YAML)
    command = "convert", checkpoint, "--openpcdet-config", "mine.yaml", "--out", "model.safetensors"
    exit_code, _, stderr = lidarpan(*command)
    assert exit_code == 1 and "--intensity-max" in stderr and not Path("model.safetensors").exists()
    exit_code, *output_streams = lidarpan(*command, "--intensity-max", 255, "--forward", "y")
    assert exit_code == 0 and "MATCH_HEIGHT" in "".join(output_streams)
    assert load_model(tmp_path / "model.safetensors").spec.sensor.forward == "y"


def test_convert_rejects_invalid_checkpoints_and_options(checkpoint, lidarpan, tmp_path):
    state = build_state_dict(build_openpcdet_layers())
    config = write_config(tmp_path, KITTI_REPLACEMENTS)
    valid_bytes = checkpoint.read_bytes()
    cases = {
        "not used: roi_head.a, roi_head.b": state | {"roi_head.a": torch.ones(1), "roi_head.b": torch.ones(1)},
        "not finite": state | {"dense_head.conv_box.bias": torch.full((28,), torch.nan)},
        "would run fractions.Fraction": {"model_state": state, "share": Fraction(1, 2)},
        "no 'model_state'": [1, 2],
    }
    for message, content in cases.items():
        torch.save(content, checkpoint)
        with pytest.raises(InputError, match=message):
            convert(checkpoint, config)
    for content in (
        b"",
        b"<!DOCTYPE html><html>Sign in</html>",
        valid_bytes[:300],
        valid_bytes[:-40],
        checkpoint.read_bytes()[:-40],
    ):
        checkpoint.write_bytes(content)
        with pytest.raises(InputError, match="not a whole PyTorch checkpoint"):
            convert(checkpoint, config)
    for options, message in [
        (["--out", "m.safetensors"], "give either"),
        (["--out", "m.safetensors", "--preset", "third"], "is no preset"),
        (["--out", checkpoint, "--preset", "second"], "ends in .safetensors"),
    ]:
        exit_code, _, stderr = lidarpan("convert", checkpoint, *options)
        assert exit_code == 1 and message in " ".join(stderr.split())


def test_nuscenes_model_input_is_identical_for_file_array_and_scan(checkpoint, tmp_path):

    predictor = Predictor(convert(checkpoint, write_config(tmp_path, NUSCENES_REPLACEMENTS)), "cpu")
    rng = np.random.default_rng(0)
    batches = []
    raw_points = np.column_stack(
        [rng.normal(0, [3, 3, 0.5], (640, 3)), rng.integers(256, size=640), np.arange(640) % 32]
    )
    (raw_points := raw_points.astype(np.float32)).tofile(tmp_path / "scan.pcd.bin")
    expected_points = raw_points / np.float32([1, 1, 1, 255, np.inf])
    predictor.network.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
    for scan in (tmp_path / "scan.pcd.bin", raw_points[:, :4], Scan(expected_points, NUSCENES_SENSOR)):
        predictor(scan)
    assert len(batches) == 3 and not NUSCENES_SENSOR.compute_valid_mask(raw_points).all()
    assert all((batch.points.numpy() == expected_points).all() and (batch.batch_index == 0).all() for batch in batches)


@pytest.mark.parametrize(
    ("replacements", "write_dataset", "primary_metric"),
    [
        (KITTI_REPLACEMENTS, lambda root: mini.write_kitti(root, frame_count=4), "kitti/car/3d/moderate"),
        (
            NUSCENES_REPLACEMENTS,
            lambda root: mini.write_nuscenes(root, extras=["lidarseg", "panoptic"], keyframes=2),
            "nuscenes/NDS",
        ),
        (WAYMO_REPLACEMENTS, write_waymo_dataset, "waymo/vehicle/L2/APH"),
    ],
    ids=["kitti", "nuscenes", "waymo"],
)
def test_converted_model_supports_evaluation_submission_and_finetuning(
    replacements, write_dataset, primary_metric, checkpoint, lidarpan, tmp_path, monkeypatch
):
    monkeypatch.setattr(caching, "get_cache_directory", lambda: tmp_path / "cache")
    data = ("--data", write_dataset(tmp_path / "data"))
    model = ("--model", "model.safetensors")
    for command in [
        ("convert", checkpoint, "--openpcdet-config", write_config(tmp_path, replacements), "--out", model[1]),
        ("evaluate", *data, *model, "--json", "scores.json"),
        ("infer", *data, *model, "--submission", "--out", "submission"),
        ("train", "finetune", *data, "--init", model[1], "--steps", 1, "train.learning_rate=1e-9", "--out", "run"),
    ]:
        exit_code, *output_streams = lidarpan(*command)
        assert exit_code == 0, output_streams
    assert primary_metric in json.loads(Path("scores.json").read_text()) and any(Path("submission").iterdir())
    converted = load_model(Path(model[1]))
    finetuned = load_model(Path("run/last.safetensors"))
    assert finetuned.spec.grid == converted.spec.grid and finetuned.spec.model.encoder == converted.spec.model.encoder
    converted_head, finetuned_head = (network.heads["detection"] for network in (converted, finetuned))
    indices = [
        finetuned_head.get_class_axis_labels()["predict.weight"].names.index(name)
        for name in converted_head.get_class_axis_labels()["predict.weight"].names
    ]
    torch.testing.assert_close(finetuned_head.predict.weight[indices], converted_head.predict.weight, rtol=0, atol=1e-6)


@pytest.mark.parametrize("preset", ["cbgs_voxel0075_res3d_centerpoint", "transfusion_lidar"])
def test_center_and_query_heads_accept_explicit_default_options(preset, tmp_path, caplog):
    values = deepcopy(PRESETS[preset])
    model = values["MODEL"]
    head = values["MODEL"]["DENSE_HEAD"]
    outputs = zip(head["SEPARATE_HEAD_CFG"]["HEAD_ORDER"], (2, 1, 3, 2, 2), strict=True)
    head["SEPARATE_HEAD_CFG"]["HEAD_DICT"] = {name: {"out_channels": size, "num_conv": 2} for name, size in outputs}
    head |= {"CLASS_AGNOSTIC": False, "USE_BIAS_BEFORE_NORM": True, "NUM_HM_CONV": 2}
    head["TARGET_ASSIGNER_CONFIG"] |= {"GAUSSIAN_OVERLAP": 0.1, "MIN_RADIUS": 2}
    model["POST_PROCESSING"] = {"RECALL_THRESH_LIST": [0.5], "EVAL_METRIC": "kitti"}
    if preset == "transfusion_lidar":
        head |= {"NUM_CLASSES": 10, "NMS_KERNEL_SIZE": 3, "BN_MOMENTUM": 0.1, "ACTIVATION": "relu"}
        head["LOSS_CONFIG"]["LOSS_CLS"] = {"use_sigmoid": True, "gamma": 2.0, "alpha": 0.25}
        costs = {"cls_cost": {"gamma": 2.0, "weight": 0.15}, "reg_cost": {"weight": 0.25}, "iou_cost": {"weight": 0.25}}
        head["TARGET_ASSIGNER_CONFIG"] |= {"DATASET": "nuScenes", "HUNGARIAN_ASSIGNER": costs}
        model["BACKBONE_3D"]["USE_BIAS"] = False

    def build_spec():
        (tmp_path / "openpcdet.yaml").write_text(yaml.safe_dump(values))
        return build_model_spec(read_config(tmp_path / "openpcdet.yaml"), "openpcdet.yaml", {})

    with caplog.at_level("INFO", "lidarpan"):
        assert build_spec() == build_model_spec(parse_config(PRESETS[preset], preset), preset, {}) and not caplog.text
    head["SEPARATE_HEAD_CFG"]["HEAD_DICT"]["iou"] = {"out_channels": 1, "num_conv": 2}
    with pytest.raises(InputError, match=r"HEAD_DICT\.iou"):
        build_spec()
