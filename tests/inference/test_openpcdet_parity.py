"""Compares converted checkpoints with OpenPCDet's reference activations, boxes and losses."""

import json
import runpy

import numpy as np
import pytest
import torch

from lidarpan.config import load_config
from lidarpan.inference.openpcdet.config import parse_config
from lidarpan.inference.openpcdet.conversion import convert
from lidarpan.inference.openpcdet.presets import PRESETS
from lidarpan.inference.openpcdet.spec import build_model_spec
from lidarpan.io.scans import scan_from_array
from lidarpan.models.heads.anchor import AnchorHead
from lidarpan.models.heads.center_groups import CenterGroupsHead
from lidarpan.models.network import Network
from lidarpan.models.serialization import load_model
from lidarpan.models.spec import ModelSettings
from lidarpan.structures import Boxes, Sample
from lidarpan.structures.batch import Batch

TOLERANCE = 2e-3
SHIPPED_CONFIG_BY_PRESET = {
    "pointpillar": "pointpillars",
    "second": "second",
    "cbgs_dyn_pp_centerpoint": "centerpoint-pillar",
    "cbgs_voxel0075_res3d_centerpoint": "centerpoint-voxel",
    "transfusion_lidar": "transfusion",
    "bevfusion": "bevfusion",
}
LIDAR_PRESETS = [name for name in PRESETS if name != "bevfusion"]


@pytest.fixture
def golden_directory(shared):
    return shared / "golden" / "openpcdet"


def write_golden_checkpoint(golden_directory, preset, directory, spconv1=False):
    state = runpy.run_path(golden_directory / "make_checkpoint.py")["build_state"](golden_directory / preset, spconv1)
    torch.save(
        {"model_state": state}, directory / "model.pth", _use_new_zipfile_serialization=False
    )  # as OpenPCDet does
    return directory / "model.pth"


def to_openpcdet_outputs(head, outputs):
    """Return the `outputs` of `head` under OpenPCDet's names and in its (channel, position) order."""
    if isinstance(head, AnchorHead):
        parts = outputs[0].unflatten(0, (-1, head.anchors.anchors_per_cell)).split(head.split_sizes, 2)
        return {f"conv_{name}": part.flatten(1).T for name, part in zip(("cls", "box", "dir_cls"), parts, strict=False)}
    if isinstance(head, CenterGroupsHead):
        codes = head.predict_box_codes(outputs, torch.arange(head.bev_grid.cell_count).expand(1, len(head.groups), -1))[
            0
        ]
        heatmap = outputs.heatmap_logits[0].unflatten(1, (len(head.groups), -1))
        named_outputs = {}
        for group, code in enumerate(codes):
            parts = zip(("center", "center_z", "dim", "rot", "vel"), code.T.split([2, 1, 3, 2, 2]), strict=True)
            named_outputs |= {f"heads_list.{group}.{name}": part for name, part in parts}
            named_outputs[f"heads_list.{group}.hm"] = heatmap[:, group, : len(head.groups[group])].T
        return named_outputs
    offset, z, size, yaw, velocity = outputs.code[0].T.split([2, 1, 3, 2, 2])
    parts = {"center": offset - 0.5, "height": z, "dim": size, "rot": yaw.flip(0), "vel": velocity}
    branch_outputs = {
        f"prediction_head.{name}": part for name, part in (parts | {"heatmap": outputs.logits[0].T}).items()
    }
    return branch_outputs | {"heatmap_head": outputs.heatmap_logits[0].T}


def assert_boxes_close(boxes, scores, labels, expected):
    """`boxes` holds geometry and optional velocity, in descending score."""
    assert len(boxes) == len(expected["boxes"])
    actual_boxes = np.column_stack([boxes, scores])
    expected_boxes = np.column_stack([expected["boxes"], expected["scores"]])
    nearest_indices = np.abs(actual_boxes[:, None, [0, 1, 2, -1]] - expected_boxes[:, [0, 1, 2, -1]]).sum(2).argmin(1)
    difference = actual_boxes - expected_boxes[nearest_indices]
    difference[:, 6] = (difference[:, 6] + np.pi) % (2 * np.pi) - np.pi
    assert len(set(nearest_indices)) == len(boxes) and np.abs(difference).max() < TOLERANCE
    assert list(labels) == list(expected["labels"][nearest_indices] - 1) and (np.diff(scores) <= 0).all()


@pytest.mark.parametrize("preset", LIDAR_PRESETS)
@torch.no_grad()
def test_activations_boxes_and_losses_match_openpcdet(preset, golden_directory, tmp_path):
    network = convert(write_golden_checkpoint(golden_directory, preset, tmp_path), preset)
    expected = np.load(golden_directory / preset / "expected.npz")
    gt_boxes = expected["gt_boxes"].astype(np.float32)
    boxes = Boxes(
        gt_boxes[:, :7],
        expected["gt_labels"].astype(np.int64) - 1,
        velocity=gt_boxes[:, 7:] if gt_boxes.shape[1] > 7 else None,
    )
    batch = Batch.from_samples(
        [Sample("scan", scan_from_array(np.load(golden_directory / preset / "points.npy")).points, boxes=boxes)]
    )
    voxels = network.build_voxel_indices(batch)
    head = network.heads["detection"]
    assert voxels.level.voxel_count == expected["num_voxels"] and bool(voxels.is_truncated) == (preset == "second")
    if "num_points_in_voxels" in expected:
        assert voxels.compute_keep_mask(network.encoder.settings.max_points).sum() == expected["num_points_in_voxels"]

    features = network.extract_features(batch, voxels)
    outputs = head(features)
    activations = {"bev": features.stages[-1].dense()[0].permute(3, 2, 0, 1), "neck": features.bev[0]}
    activations |= {f"dense_head.{name}": values for name, values in to_openpcdet_outputs(head, outputs).items()}
    assert {f"{name}/value" for name in activations} == {key for key in expected if key.endswith("/value")}
    for name, values in activations.items():
        assert values.numel() == expected[f"{name}/shape"].prod(), name
        sampled_values = values[torch.unravel_index(torch.from_numpy(expected[f"{name}/index"]).long(), values.shape)]
        np.testing.assert_allclose(sampled_values, expected[f"{name}/value"], atol=TOLERANCE, rtol=0, err_msg=name)

    result = head.decode(outputs, features)["boxes"]
    box_values = result.geometry if result.velocity is None else torch.cat([result.geometry, result.velocity], 2)
    assert_boxes_close(*(values[result.valid].numpy() for values in (box_values, result.score, result.label)), expected)

    if "positive_anchors" in expected:
        anchor, _, positive, background = head.anchors.assign_targets(batch.boxes)
        assert sorted(anchor[positive].tolist()) == sorted(expected["positive_anchors"])
        ignored = set((~background[0]).nonzero()[:, 0].tolist()) - set(anchor[positive].tolist())
        assert ignored == set(expected["ignored_anchors"])
    names = {"class": "cls", "box": "box", "direction": "dir", "heat": "heatmap"}
    losses = {term: float(value) for term, value in head.loss(outputs, features).items()}
    expected_losses = {
        term: sum(expected[key] for key in expected if key.startswith(f"loss/{names[term]}")) for term in losses
    }
    assert losses == pytest.approx(expected_losses, rel=1e-3)
    assert sum(losses.values()) == pytest.approx(expected["loss/total"], rel=1e-3)


@pytest.mark.parametrize(
    "preset",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "cbgs_dyn_pp_centerpoint")) for name in LIDAR_PRESETS],
)
def test_convert_and_infer_commands_match_openpcdet_boxes(preset, golden_directory, lidarpan, tmp_path):
    checkpoint = write_golden_checkpoint(golden_directory, preset, tmp_path, spconv1=True)
    exit_code, _, stderr = lidarpan("convert", checkpoint, "--preset", preset, "--out", "model.safetensors")
    assert exit_code == 0, stderr
    options = "--model", "model.safetensors", "--no-picture", "--device", "cpu"  # expected boxes are from float32
    exit_code, *output_streams = lidarpan("infer", golden_directory / preset / "points.npy", *options)
    assert exit_code == 0, output_streams
    settings = json.loads((golden_directory / preset / "manifest.json").read_text())["settings"]
    assert ("10 sweeps" in "".join(output_streams)) == (len(settings["classes"]) == 10)
    assert ("max_voxels" in "".join(output_streams)) == (preset == "second")
    boxes = json.loads((tmp_path / "results/points.json").read_text())["boxes"]
    classes = [name.lower() for name in settings["classes"]]
    box_values = np.array([[*box["center"], *box["size"], box["yaw"], *box.get("velocity", ())] for box in boxes])
    scores = [box["score"] for box in boxes]
    labels = [classes.index(box["label"]) for box in boxes]
    assert_boxes_close(box_values, scores, labels, np.load(golden_directory / preset / "expected.npz"))


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_state_dict_shapes_match_shipped_config(preset):
    spec = build_model_spec(parse_config(PRESETS[preset], preset), preset, {})
    shipped_model = ModelSettings.parse(load_config(SHIPPED_CONFIG_BY_PRESET[preset])["model"], preset)
    shipped_spec = spec.model_copy(update={"model": shipped_model.select_trainable_parts(spec.labels)})
    actual, expected = (
        {name: value.shape for name, value in Network(model_spec).state_dict().items()}
        for model_spec in (spec, shipped_spec)
    )
    assert actual == expected


def test_all_spconv_kernel_layouts_convert_to_same_weights(golden_directory, tmp_path):
    path = write_golden_checkpoint(golden_directory, "second", tmp_path, spconv1=True)
    spconv1_state = convert(path, "second").state_dict()
    state = torch.load(path, weights_only=False)["model_state"]
    torch.save({name: value.mT if value.ndim == 5 else value for name, value in state.items()}, path)
    early_spconv2_state = convert(path, "second").state_dict()
    spconv2_state = convert(write_golden_checkpoint(golden_directory, "second", tmp_path), "second").state_dict()
    assert all(
        torch.equal(value, other[name])
        for name, value in spconv2_state.items()
        for other in (spconv1_state, early_spconv2_state)
    )


def test_converted_backbone_initializes_multi_task_model(golden_directory, lidarpan, tmp_path):
    preset = "cbgs_voxel0075_res3d_centerpoint"
    assert (
        lidarpan(
            "convert",
            write_golden_checkpoint(golden_directory, preset, tmp_path),
            "--preset",
            preset,
            "--out",
            "seed.safetensors",
        )[0]
        == 0
    )
    exit_code, *output_streams = lidarpan(
        *("train", "centerpoint-voxel", "--init", "seed.safetensors", "--steps", 1, "--out", "run"),
        "model.heads={semantic: {type: point_semantic}, map: {type: bev_map, width: 8}}",
        "data.grid={low: [-6.4, -6.4, -5], high: [6.4, 6.4, 3], voxel: [0.2, 0.2, 0.2]}",
        "data.simulator={beams: 16, columns: 128, train_frames: 2, val_frames: 1}",
        "train={batch_size: 1, learning_rate: 1.0e-9}",
    )
    assert exit_code == 0, output_streams
    pretrained, trained = (load_model(tmp_path / name) for name in ("seed.safetensors", "run/last.safetensors"))
    assert set(trained.heads) == {"detection", "semantic", "map"} and len(trained.backbone.decoder)
    for parts in [(pretrained.backbone.stages, trained.backbone.stages), (pretrained.neck, trained.neck)]:
        torch.testing.assert_close(*(list(part.parameters()) for part in parts), rtol=0, atol=1e-6)
