"""Fine-tuning from a pretrained model."""

import logging

import pytest
import torch

import lidarpan as package
from lidarpan import InputError
from lidarpan.config import load_config
from lidarpan.inference.predictor import STARTER_MODEL_PATH
from lidarpan.models.network import Network
from lidarpan.models.postprocessing.panoptic import FusionSettings
from lidarpan.models.serialization import load_model, save_model
from lidarpan.structures import Grid, Sensor, Taxonomy
from lidarpan.training.finetuning import _transform_grid_to_sensor, load_pretrained_weights, parse_run_settings
from lidarpan.training.loop import TrainingRun
from lidarpan.training.settings import TrainSettings
from lidarpan_ops.sparse import SparseTensor
from tests.support import training
from tests.support.training import assert_identical

SMALL_DATASET_OVERRIDES = (
    "data.simulator={beams: 16, columns: 128, train_frames: 4, val_frames: 1}",
    "augment.paste.count=0",
)


@pytest.fixture
def pretrained_path(tmp_path):
    save_model(training.create_trainer("train.seed=7").network, tmp_path / "initial.safetensors")
    return tmp_path / "initial.safetensors"


def test_pretrained_class_rows_are_matched_by_name(caplog):
    caplog.set_level(logging.INFO)
    starter = load_model(STARTER_MODEL_PATH)
    taxonomy = Taxonomy(things=("forklift", "Pedestrian", "car"), stuff=("road",), map_layers=("walkway",))
    values = load_config("finetune", [*SMALL_DATASET_OVERRIDES, "model.tasks=[detection, semantic, map]"])
    model = parse_run_settings(values, "test").model
    network = Network(starter.spec.model_copy(update={"taxonomy": taxonomy, "model": model, "renames": {"kitti": {}}}))
    initial_row = network.heads["semantic"].classify.weight[0].clone()
    load_pretrained_weights(network, starter, TrainSettings(init="starter"))

    starter_taxonomy = starter.spec.taxonomy
    class_indices = [
        starter_taxonomy.classes.index(name) for name in ("pedestrian", "vehicle", "road")
    ]  # it maps KITTI's car to vehicle
    assert_identical(
        network.heads["semantic"].classify.weight[1:], starter.heads["semantic"].classify.weight[class_indices]
    )
    assert_identical(network.heads["semantic"].classify.weight[0], initial_row)
    actual_head = network.heads["detection"]
    expected_head = starter.heads["detection"]
    assert_identical(
        actual_head.layers[2].bias[actual_head.channel_slices["size"]],
        expected_head.layers[2].bias[expected_head.channel_slices["size"]],
    )
    assert_identical(
        actual_head.layers[2].weight[1],
        expected_head.layers[2].weight[starter_taxonomy.box_classes.index("pedestrian")],
    )
    assert_identical(network.backbone.state_dict(), starter.backbone.state_dict())
    assert "New outputs: forklift." in caplog.messages
    assert "Omitted: heads.instance, heads.bev_semantic." in caplog.messages


@torch.no_grad()
def test_odd_grid_size_loads_entire_backbone():
    starter = load_model(STARTER_MODEL_PATH).eval()
    grids = (Grid(low=(0, 0, 0), high=(side, 4, side), voxel=(0.25,) * 3) for side in (4, 4.25))
    even, odd = (Network(starter.spec.model_copy(update={"grid": grid})).eval() for grid in grids)
    coordinates = torch.randint(0, 12, (300, 4)).mul(torch.tensor([0, 1, 1, 1])).unique(dim=0)
    features = torch.rand(300, 16)
    outputs = []
    for network in (even, odd):
        load_pretrained_weights(network, starter, TrainSettings(init="starter"))
        x = SparseTensor.from_coordinates(features[: len(coordinates)], coordinates, network.spec.grid.shape)
        outputs.append(network.backbone.stages[1][0](network.backbone.stages[0](x)))
    assert odd.backbone.stages[1][0].layer.weight.shape[:3] == (3, 2, 3)
    batch_index, x, y, z = outputs[0].level.coordinates().unbind(1)
    torch.testing.assert_close(outputs[1].dense()[batch_index, y, x, z], outputs[0].features, atol=1e-4, rtol=1e-4)


def test_incompatible_weights_are_logged_or_rejected(tmp_path, pretrained_path, caplog):
    caplog.set_level(logging.INFO)
    init_override = f"train.init={pretrained_path}"
    training.create_run(
        tmp_path / "a", init_override, "model.heads.bev_semantic={type: bev_semantic}", "model.heads.instance.width=5"
    )
    assert "Reset: all of heads.bev_semantic." in caplog.messages
    assert any(message.startswith("Reset: heads.instance.layers.0.layer.weight, ") for message in caplog.messages)
    expected_errors = {
        ("train.init=starter",): "of the config's backbone matches starter. Use .* 'finetune'",
        (init_override, "train.freeze=[head]"): "no 'head'. Its parts are: encoder, backbone, neck, heads.detection",
        (init_override, "train.freeze=[encoder, backbone, neck, heads, refinement]"): "no trainable parameter",
        (init_override, "train.freeze=[heads]", "model.heads.instance.width=5"): "heads.instance.* must be trained",
        ("train.freeze=[neck]",): "train.freeze: frozen parts would stay random",
        ("train.init=nowhere.safetensors",): "nowhere.safetensors: no such file",
    }
    for overrides, message in expected_errors.items():
        with pytest.raises(InputError, match=message):
            training.create_run(tmp_path / "b", *overrides)


@pytest.mark.parametrize("frozen", [("backbone", "heads.map"), ("encoder", "backbone", "neck")])
def test_frozen_parts_keep_their_weights_and_statistics(tmp_path, pretrained_path, frozen):
    override = f"train={{init: {pretrained_path}, freeze: [{', '.join(frozen)}], steps: 2, balancer: mgda, ema: 0.5}}"
    training.create_run(tmp_path / "run", override).train()
    before = load_model(pretrained_path).state_dict()
    after = training.load_last_weights(tmp_path / "run")
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert not [name for name in changed if name.startswith(frozen)]
    assert {"heads.semantic.classify.weight", "heads.detection.layers.0.norm.running_mean"} <= set(changed)


def test_config_without_model_uses_init_and_resumes_without_its_file(tmp_path, pretrained_path):
    values = load_config(
        "finetune", [*SMALL_DATASET_OVERRIDES, f"train={{init: {pretrained_path}, steps: 2}}", "model.heads.map=null"]
    )
    first_run = TrainingRun(parse_run_settings(values, "test"), tmp_path / "run")
    spec = load_model(pretrained_path).spec
    assert first_run.trainer.network.spec.grid == spec.grid
    assert first_run.settings.model.backbone == spec.model.backbone and "map" not in first_run.trainer.network.heads
    first_run.train(lambda step, loss: False)
    pretrained_path.unlink()
    resumed_run = TrainingRun(parse_run_settings(values, "test", tmp_path / "run"), tmp_path / "run", resume=True)
    resumed_run.train()
    assert resumed_run.is_finished
    with pytest.raises(InputError, match="`init=MODEL`"):
        parse_run_settings({"train": {"steps": 3}}, "test")


def test_min_score_is_not_inherited(tmp_path):
    save_model(
        training.create_trainer("model.fusion={min_score: 0, min_points: 5}").network, tmp_path / "old.safetensors"
    )
    values = load_config("finetune", [*SMALL_DATASET_OVERRIDES, f"train.init={tmp_path / 'old.safetensors'}"])
    assert parse_run_settings(values, "test").model.fusion == FusionSettings(min_points=5)


def test_grid_is_transformed_to_sensor_frame():
    spec = training.create_trainer().network.spec
    grid = _transform_grid_to_sensor(Sensor(forward="y", height=spec.sensor.height + 4), spec)
    assert grid == {"low": [-12.8, -20, -7], "high": [12.8, 21.2, -2.2], "voxel": [0.8, 0.8, 0.8]}


def test_init_with_custom_parts_requires_allow_import(tmp_path, lidarpan):
    save_model(training.create_trainer(training.STOCHASTIC_HEAD).network, tmp_path / "own.safetensors")
    command = "train", "finetune", "--init", "own.safetensors", "--steps", 1, *SMALL_DATASET_OVERRIDES
    status, _, errors = lidarpan(*command)
    assert status == 1 and "--allow-import tests.support.training" in errors
    assert lidarpan(*command, "--allow-import", "tests.support.training")[0] == 0
    assert package.load(tmp_path / "runs" / "finetune" / "best.safetensors", allow_import=["tests.support.training"])
