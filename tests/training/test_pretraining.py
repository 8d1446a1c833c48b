"""The `calico` config at reduced width."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lidarpan as library
from lidarpan.config import load_config
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.datasets.simulated.export import write_unlabeled_frames
from lidarpan.structures import CameraSettings
from lidarpan.structures.batch import Batch
from lidarpan.training.finetuning import parse_run_settings
from lidarpan.training.loop import TrainingRun
from lidarpan.training.pretraining import score_pretraining
from tests.models.test_family import run_backward_on_meta_device
from tests.support.training import assert_identical, load_last_weights

SMALL_OVERRIDES = (
    "data.grid={low: [-19.2, -16, -3], high: [19.2, 16, 3.4], voxel: [0.4, 0.4, 0.2]}",
    "data.simulator={beams: 16, columns: 360, scene_frames: 1, train_frames: 3, val_frames: 1, camera_count: 4}",
    "data.cameras.image_size=[32, 64]",
    "model.backbone={widths: [8, 16], blocks: [0, 1], out_width: 8}",
    "model.neck={widths: [16, 24], depths: [1, 2], up_widths: [16, 16]}",
    "model.camera.backbone={type: small_resnet, widths: [8, 16], blocks: [0, 0]}",
    "model.camera.neck={width: 16, stride: 4}",
    "model.camera.view_transform={width: 16, depth_bins: {high: 27, step: 1}, hidden_layers: 1, oversample: 1}",
    "train={batch_size: 1, validations: 1, device: cpu}",
)
CALICO_OVERRIDES = (
    *SMALL_OVERRIDES,
    "model.heads={contrast: {width: 16}, distillation: {width: 16}}",
    "augment.regions={region_keypoints: 128, background_keypoints: 64}",
    "train.steps=4",
)
LIDAR_PREFIXES = ("encoder.", "backbone.", "neck.", "heads.contrast.")


def create_run(directory, *overrides, resume=False):
    settings = parse_run_settings(load_config("calico", [*CALICO_OVERRIDES, *overrides]), "calico")
    return TrainingRun(settings, directory, resume)


def read_log(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def unlabeled_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unlabeled")
    settings = SimulatorSettings(beams=16, columns=360, scene_frames=1, val_frames=3, camera_count=4)
    write_unlabeled_frames(directory, SimulatedStreets("val", settings, CameraSettings(image_size=(32, 64))))
    return directory


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, unlabeled_directory):
    """A run on `unlabeled_directory`, and its weights before each step and after the last."""
    run = create_run(tmp_path_factory.mktemp("run"), f"data.sources={unlabeled_directory}")
    history = []

    def record_weights(*_):
        history.append({name: tensor.clone() for name, tensor in run.trainer.network.state_dict().items()})
        return True

    record_weights()
    run.train(record_weights)
    return run, history


def test_first_phase_changes_only_lidar_branch_and_second_only_camera_branch(finished_run):
    run, history = finished_run
    for name in history[0]:
        if "batches_tracked" not in name:
            changes = [not torch.equal(history[step][name], history[step + 2][name]) for step in (0, 2)]
            assert changes == [name.startswith(LIDAR_PREFIXES), not name.startswith(LIDAR_PREFIXES)], name
    rates = [run.trainer.optimizer.compute_schedule(step)[0] for step in range(4)]
    assert rates[:2] == rates[2:] and rates[0] > rates[1]


def test_views_differ_and_keypoints_stay_on_same_points(tmp_path):
    run = create_run(tmp_path, "augment.drop_points=0")
    first = run.samples[0]
    point_indices = [
        np.linalg.norm(view.keypoints.xyz[:, None] - view.points[:, :3], axis=2).argmin(1)
        for view in (first, first.second_view)
    ]
    assert np.array_equal(*point_indices) and not first.cameras
    np.testing.assert_allclose(first.second_view.points[point_indices[0], :3], first.second_view.keypoints.xyz)
    assert np.abs(first.points - first.second_view.points).max() > 1
    assert Batch.from_samples([first]).label_types >= {"paired_regions"}
    assert Batch.from_samples([run.samples[2]]).label_types == {"camera_regions"}


def test_model_evaluates_loads_and_predicts_without_labels(finished_run, unlabeled_directory, lidarpan, tmp_path):
    run, _ = finished_run
    model_path = run.run_directory.best_model_path
    status, _, errors = lidarpan("evaluate", "--model", model_path, "--data", unlabeled_directory, "--json", "out.json")
    assert status == 0, errors
    scores = json.loads((tmp_path / "out.json").read_text())
    assert scores.keys() == {"contrast/loss", "contrast/accuracy", "distillation/loss", "distillation/accuracy"}
    assert read_log(run.run_directory.path)[-1] == pytest.approx({"step": 4, "split": "val", **scores})
    status, _, errors = lidarpan("infer", min(unlabeled_directory.glob("points/*")), "--model", model_path)
    assert status == 0, errors
    points = run.validation_dataset[0].points
    embedding = library.load(model_path, device="cpu")(points).point_values["embedding"]
    assert embedding.shape == (len(points), 16)
    np.testing.assert_allclose(np.linalg.norm(embedding[np.abs(points[:, :2]).max(1) < 16], axis=1), 1, atol=1e-3)


@pytest.mark.parametrize("stop_step", [1, 3])
def test_run_resumes_identically_in_either_phase(stop_step, finished_run, unlabeled_directory, tmp_path):
    create_run(tmp_path, f"data.sources={unlabeled_directory}").train(lambda step, _: step < stop_step)
    create_run(tmp_path, f"data.sources={unlabeled_directory}", resume=True).train()
    assert_identical(load_last_weights(tmp_path), load_last_weights(finished_run[0].run_directory.path))


def test_scans_alone_train_lidar_branch_without_validation(unlabeled_directory, lidarpan, tmp_path):
    shutil.copytree(unlabeled_directory / "points", tmp_path / "scans/train/points")
    status, _, errors = lidarpan("train", "calico", "--data", "scans", "--out", "run", *CALICO_OVERRIDES)
    assert status == 0, errors
    assert [record["split"] for record in read_log(tmp_path / "run")] == ["train"]
    best_weights = load_file(tmp_path / "run/best.safetensors")
    assert all(name.startswith(LIDAR_PREFIXES) for name in best_weights)
    assert_identical(best_weights, load_last_weights(tmp_path / "run"))
    status, _, errors = lidarpan("train", "second", "--data", "scans")
    assert status and "no other labels" in errors


@pytest.mark.parametrize("config", ["bevfusion", "finetune"])
def test_init_gives_fused_model_with_pretrained_features(config, finished_run, tmp_path):
    run, _ = finished_run
    overrides = SMALL_OVERRIDES if config == "bevfusion" else SMALL_OVERRIDES[1:2]
    heads = "model.heads={detection: {type: center, width: 8}, map: null}"
    values = load_config(config, [*overrides, heads, f"train.init={run.run_directory.last_model_path}"])
    network = TrainingRun(parse_run_settings(values, config), tmp_path).trainer.network.eval()
    assert list(network.heads) == ["detection"] and network.spec.model.neck_reads_cameras
    batch = Batch.from_samples([run.samples[2]])
    with torch.no_grad():
        actual = network.extract_features(batch)
        expected = library.load_model(run.run_directory.last_model_path).eval().extract_features(batch)
    torch.testing.assert_close((actual.bev, actual.camera.bev), (expected.bev, expected.camera.bev))


@pytest.mark.parametrize("sample_index", [0, 2])
def test_training_pass_accepts_empty_scan_and_does_not_synchronize(sample_index, tmp_path):
    run = create_run(tmp_path)
    sample = run.samples[sample_index]
    no_keypoints = replace(sample.keypoints, xyz=sample.keypoints.xyz[:0], region=sample.keypoints.region[:0])
    empty = replace(sample.select_points(np.arange(0)), keypoints=no_keypoints)
    metrics = run.trainer.step(0, Batch.from_samples([replace(empty, second_view=sample.second_view and empty)]))
    assert metrics["loss"] == 0 and not metrics["skipped"]
    run_backward_on_meta_device(run.trainer.network, Batch.from_samples([sample]))


@pytest.mark.slow
def test_both_phases_overfit_three_frames(tmp_path):
    run = create_run(
        tmp_path,
        "train={steps: 1800, camera_phase: 0.6, validations: 0}",
        "train={optimizer: muon, learning_rate: 0.012, warmup: 0.1, frozen_norms: 0.1}",
        "augment={cameras: null, drop_points: 0, regions: {region_keypoints: 256, background_keypoints: 128}}",
        "model.neck={widths: [24, 32], depths: [2, 2]}",
        "model.camera={backbone: {widths: [8, 16, 24, 32], blocks: [0, 0, 0, 0]}, neck: {width: 32}}",
        "model.heads={contrast: {width: 32}, distillation: {width: 32}}",
    )
    dataset = library.build_dataset(run.settings, augment=False)
    initial_scores = score_pretraining(run.trainer.network, dataset, range(3))
    run.train()
    scores = score_pretraining(run.trainer.network, dataset, range(3))
    print(initial_scores, scores)
    for name in ("contrast/accuracy", "distillation/accuracy"):
        assert initial_scores[name] < 0.3 and scores[name] > 0.7, name
