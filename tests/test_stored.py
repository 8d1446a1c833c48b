"""Backward compatibility with files from earlier releases. Never regenerate them: add a directory for a new format."""

import shutil
from pathlib import Path

import numpy as np

import lidarpan
from lidarpan.config import read_yaml
from lidarpan.models.serialization import read_tensors
from lidarpan.training.loop import TrainingRun
from lidarpan.training.migration import migrate_config, migrate_resume_metadata
from lidarpan.training.run_directory import RunDirectory
from lidarpan.training.settings import RunSettings

FORMAT_1_DIRECTORY = Path(__file__).parent / "stored" / "format1"


def test_format_1_model_reproduces_stored_predictions():
    with np.load(FORMAT_1_DIRECTORY / "expected.npz") as expected:
        actual = lidarpan.load(FORMAT_1_DIRECTORY / "last.safetensors", device="cpu")(expected["points"], min_score=0)
        xy = expected["points"][:, :2]
        is_in_grid = ((xy >= (-20, -12.8)) & (xy < (21.2, 12.8))).all(axis=1)
        np.testing.assert_array_equal(actual.semantic[is_in_grid], expected["semantic"][is_in_grid])
        # The stored labels of the other points are those of the nearest border voxel.
        assert (expected["semantic"][~is_in_grid] >= 0).any()
        assert (actual.semantic[~is_in_grid] == -1).all() and not actual.instance[~is_in_grid].any()
        np.testing.assert_allclose(actual.bev, expected["bev"], atol=2e-3)
        np.testing.assert_allclose(actual.boxes.geometry[:3], expected["boxes"], atol=1e-3)


def test_format_1_run_resumes(tmp_path):
    run_directory = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "run")
    run = TrainingRun(RunSettings.parse(read_yaml(run_directory / "config.yaml"), "stored"), run_directory, resume=True)
    assert run.train_state.step == 58
    run.train()
    assert run.is_finished


def test_migration_restores_behavior_of_keys_that_a_run_predates():
    stored = RunDirectory(FORMAT_1_DIRECTORY).read_settings()
    assert (stored.train.balancer, stored.augment.sampler_version) == ("uncertainty", 1)
    assert stored.data.version == 1
    _, metadata = read_tensors(FORMAT_1_DIRECTORY / "resume.safetensors", "resume")
    migrated = migrate_resume_metadata(metadata, stored, lidarpan.build_model(stored).spec)
    assert migrated["frames_a_step"] == stored.train.batch_size
    assert migrated["position"] == metadata["position"] | {"best_uses_headings": False}


def test_migration_marks_overwritten_box_head_as_auxiliary():
    config = read_yaml(FORMAT_1_DIRECTORY / "config.yaml")
    config["model"]["heads"]["second_detection"] = config["model"]["heads"]["detection"]
    assert RunSettings.parse(migrate_config(config), "stored").model.auxiliary_heads == ("detection",)


def test_format_1_run_resumes_from_config_without_former_defaults():
    config = read_yaml(FORMAT_1_DIRECTORY / "config.yaml")
    del config["model"]["heads"]["detection"]["max_candidates"]
    assert TrainingRun(RunSettings.parse(config, "user"), FORMAT_1_DIRECTORY, resume=True).train_state.step == 58
