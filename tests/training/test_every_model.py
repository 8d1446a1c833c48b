"""Every shipped model supports fine-tuning, distillation and gradient balancing."""

import logging

import pytest
import torch

from lidarpan.config import load_config
from lidarpan.datasets.opening import open_dataset
from lidarpan.models.network import Network
from lidarpan.models.serialization import save_model
from lidarpan.structures import Taxonomy
from lidarpan.structures.batch import Batch
from lidarpan.training.distillation import Teacher
from lidarpan.training.settings import RunSettings
from lidarpan.training.trainer import Trainer
from tests.models.test_family import get_model_overrides
from tests.support import builders
from tests.support.training import get_box_only_sample


@pytest.mark.slow
@pytest.mark.parametrize("name", builders.SMALL_MODELS)
def test_step_runs_with_new_classes_teacher_and_per_task_gradients(name, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    override = f"train={{balancer: pcgrad, optimizer: muon, ema: 0.9, teacher: {tmp_path / 'teacher.safetensors'}}}"
    settings = RunSettings.parse(load_config(builders.SMALL_MODELS[name], [*get_model_overrides(name), override]), name)
    info = open_dataset(settings.data, "train").info
    cpu = torch.device("cpu")
    spec = settings.build_model_spec(info)
    save_model(Network(spec), tmp_path / "teacher.safetensors")
    reduced_taxonomy = Taxonomy(
        things=spec.taxonomy.things[:0:-1], stuff=spec.taxonomy.stuff[1:], map_layers=("drivable_area",)
    )
    pretrained = Network(spec.model_copy(update={"taxonomy": reduced_taxonomy}))
    trainer = Trainer(spec, settings.train, 2, cpu, pretrained=pretrained, teacher=Teacher(settings, info, cpu))
    assert not [message for message in caplog.messages if message.startswith("Reset")]
    step_metrics = trainer.step(0, Batch.from_samples([get_box_only_sample(0)]), builders.build_batch(2))
    assert not step_metrics["skipped"]
    for task in trainer.network.heads:
        assert 0 < step_metrics[f"{task}/gradient_norm"] < float("inf"), task
