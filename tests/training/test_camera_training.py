"""Training with cameras and a depth head: distillation, and runs without images."""

from dataclasses import replace

import pytest
import torch

from lidarpan import evaluate_model
from lidarpan.datasets.simulated import SimulatedStreets
from lidarpan.errors import InputError
from lidarpan.models.serialization import save_model
from lidarpan.training.distillation import Teacher
from lidarpan.training.loop import TrainingRun
from lidarpan.training.trainer import Trainer
from tests.support import builders
from tests.support.camera_networks import (
    CAMERA_ONLY_OVERRIDES,
    CAMERA_OVERRIDES,
    build_camera_batch,
    build_network_from_overrides,
)

CPU = torch.device("cpu")
OVERRIDES = *CAMERA_OVERRIDES, *CAMERA_ONLY_OVERRIDES, "model.heads.depth={type: depth}"


def build_teacher(directory, *overrides):
    save_model(build_network_from_overrides(*OVERRIDES), directory / "teacher.safetensors")
    settings = builders.build_settings(*overrides, f"train.teacher={directory / 'teacher.safetensors'}")
    return Teacher(settings, replace(builders.get_dataset().info, cameras=settings.data.cameras), CPU)


def reject_images(read_sample):
    def read_checked_sample(*arguments):
        sample = read_sample(*arguments)
        assert not sample.cameras
        return sample

    return read_checked_sample


def build_trainer(teacher=None):
    spec = build_network_from_overrides(*OVERRIDES).spec
    return Trainer(spec, builders.build_settings().train, 2, CPU, teacher=teacher)


def test_teacher_supervises_boxes_but_not_depth(tmp_path):
    objective = build_trainer(build_teacher(tmp_path, *OVERRIDES)).objective
    batch = build_camera_batch(2)
    terms = objective(batch, objective.network.build_voxel_indices(batch), [1] * len(objective.tasks)).terms
    assert terms["detection"]["teacher_heat"] > 0
    assert list(terms["depth"]) == ["cross_entropy"]


def test_camera_only_teacher_requires_images_of_its_size(tmp_path):
    with pytest.raises(InputError, match=r"data\.cameras\.image_size to its input size, \[32, 48\]"):
        build_teacher(tmp_path)


def test_batch_without_images_does_not_count_toward_the_depth_task():
    objective = build_trainer().objective
    for camera_count in (0, 2):
        actual = dict(
            zip(objective.tasks, objective.get_task_label_mask(build_camera_batch(camera_count)), strict=True)
        )
        assert actual["detection"]
        assert actual["depth"] == bool(camera_count)


@pytest.mark.parametrize(
    "overrides", [CAMERA_OVERRIDES[:1], (*CAMERA_OVERRIDES, "model.camera.feeds_neck=false")], ids=["absent", "omitted"]
)
def test_run_without_camera_branch_reads_no_image(overrides, tmp_path, monkeypatch):
    monkeypatch.setattr(SimulatedStreets, "__getitem__", reject_images(SimulatedStreets.__getitem__))
    settings = builders.build_settings(*overrides, "train={steps: 1, validations: 1, device: cpu}")
    run = TrainingRun(settings, tmp_path)
    run.train()
    assert run.is_finished and "semantic/mIoU" in evaluate_model(run.trainer.network, settings)


def test_lidar_only_student_reads_images_for_its_teacher(tmp_path):
    save_model(build_network_from_overrides(*OVERRIDES), tmp_path / "teacher.safetensors")
    settings = builders.build_settings(CAMERA_OVERRIDES[0], f"train.teacher={tmp_path / 'teacher.safetensors'}")
    run = TrainingRun(settings, tmp_path / "run")
    assert run.trainer.network.camera is None and run.samples[0].cameras
