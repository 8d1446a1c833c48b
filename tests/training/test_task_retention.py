"""Fine-tuning on boxes alone keeps the initial model's other tasks."""

import numpy as np
import pytest
import torch
import yaml

from lidarpan import InputError
from lidarpan.config import load_config
from lidarpan.models.serialization import load_model, save_model
from lidarpan.structures.batch import Batch
from lidarpan.training.finetuning import parse_run_settings
from lidarpan.training.loop import TrainingRun
from tests.support import builders, training

BOX = (6.0, 2.0, -1.0, 3.0, 2.0, 1.4, 0.0)


@pytest.fixture
def create_run(tmp_path):
    """A function that builds a run on three frames with one box each, of a class that the initial model lacks."""
    save_model(training.create_trainer().network, tmp_path / "initial.safetensors")
    for directory in ("points", "labels"):
        (tmp_path / "data" / directory).mkdir(parents=True)
    object_points = np.random.default_rng(0).uniform(-0.3, 0.3, (50, 5)) * [1, 1, 1, 0, 0] + [*BOX[:3], 0.5, 0]
    for index in range(3):
        np.save(
            tmp_path / f"data/points/{index}.npy", np.vstack([object_points, builders.get_dataset()[0].points[::4]])
        )
        (tmp_path / f"data/labels/{index}.txt").write_text(" ".join(map(str, [*BOX, "forklift"])))

    def build_run(*overrides, resume=False):
        train = f"train={{init: {tmp_path / 'initial.safetensors'}, steps: 2, device: cpu, batch_size: 1}}"
        values = load_config(
            "finetune", [f"data.sources={tmp_path / 'data'}", train, "augment.paste.count=0", *overrides]
        )
        return TrainingRun(
            parse_run_settings(values, "test", tmp_path / "run" if resume else None), tmp_path / "run", resume
        )

    return build_run


def test_heads_are_kept_and_run_resumes_without_init_file(create_run, tmp_path):
    initial = load_model(tmp_path / "initial.safetensors")
    create_run().train(lambda step, loss: False)
    (tmp_path / "initial.safetensors").unlink()
    create_run(resume=True).train()
    model = load_model(tmp_path / "run/last.safetensors")
    assert list(model.heads) == list(initial.heads) and model.refinement is not None
    assert model.spec.taxonomy.box_classes == ("forklift",)
    assert model.spec.taxonomy.classes == ("forklift", *initial.spec.taxonomy.classes)
    assert model.spec.taxonomy.map_layers == initial.spec.taxonomy.map_layers

    (tmp_path / "run/teacher.safetensors").unlink()
    with pytest.raises(InputError, match=r"teacher\.safetensors: the run's copy"):
        create_run(resume=True)


def test_true_boxes_override_teacher(create_run):
    run = create_run()
    batch = Batch.from_samples([run.validation_dataset[0]] * 2)
    pseudo_batch, soft_targets = run.teacher.generate_pseudo_labels(batch)
    assert pseudo_batch.boxes is batch.boxes
    assert (pseudo_batch.semantic.view(2, -1)[:, :50] == 0).all() and not soft_targets[:50].any()
    assert not soft_targets[:, 0].any() and soft_targets[:, 1:].any()
    instance_ids = [row.unique().tolist() for row in pseudo_batch.instance.view(2, -1)[:, :50]]
    assert [len(ids) for ids in instance_ids] == [1, 1] and 0 < instance_ids[0][0] != instance_ids[1][0]
    is_far = (batch.points[:, :2] - torch.tensor(BOX[:2])).norm(dim=1) > 2
    assert not (pseudo_batch.semantic[is_far] == 0).any()


def test_run_that_predates_keep_tasks_resumes_with_boxes_only(create_run, tmp_path):
    create_run("train.keep_tasks=false").train(lambda step, loss: False)
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    del config["train"]["keep_tasks"]
    (tmp_path / "run/config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    run = create_run(resume=True)
    assert run.teacher is None and list(run.trainer.network.heads) == ["detection"] and run.train_state.step == 1
