import json
import multiprocessing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lidarpan
from lidarpan import InputError
from lidarpan.training.loop import TrainingRun
from lidarpan.training.run_directory import RunDirectory, get_default_run_directory
from tests.support import builders


def create_run(directory, *overrides, resume=False):
    return TrainingRun(builders.build_settings("train.steps=12", "train.device=cpu", *overrides), directory, resume)


def load_last_weights(directory):
    return load_file(directory / "last.safetensors")


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_resumed_run_matches_uninterrupted_weights(tmp_path, optimizer):
    override = f"train.optimizer={optimizer}"
    create_run(tmp_path / "uninterrupted", override).train()
    for stop_step in (5, 10, 11, 99):  # a validation is due at 10, and the norms freeze after it
        create_run(tmp_path / "resumed", override, resume=True).train(
            lambda step, loss, stop_step=stop_step: step < stop_step
        )
    torch.testing.assert_close(
        load_last_weights(tmp_path / "resumed"), load_last_weights(tmp_path / "uninterrupted"), rtol=0, atol=0
    )
    lines = [json.loads(line) for line in (tmp_path / "resumed" / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["split"]) for line in lines] == [(10, "train"), (10, "val"), (12, "train"), (12, "val")]
    assert {"semantic/mIoU", "panoptic/PQ", "detection/mAP", "bev/mIoU"} <= lines[-1].keys()
    assert lidarpan.load(tmp_path / "resumed" / "best.safetensors").spec.grid.voxel == (0.4, 0.4, 0.4)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_worker_count_does_not_change_batches(tmp_path):
    for worker_count in (0, 2):
        create_run(tmp_path / str(worker_count), "train.steps=3", f"train.workers={worker_count}").train()
    torch.testing.assert_close(load_last_weights(tmp_path / "2"), load_last_weights(tmp_path / "0"), rtol=0, atol=0)


def test_run_rejects_overwrite_and_resume_with_changed_settings(tmp_path):
    first_run = create_run(tmp_path, "train.steps=1")
    first_run.train()
    with pytest.raises(InputError, match="already holds"):
        create_run(tmp_path, "train.steps=1")
    with pytest.raises(InputError, match=r"train\.seed was 0, and is now 4"):
        create_run(tmp_path, "train.steps=1", "train.seed=4", resume=True)
    model = first_run.settings.model.model_copy(
        update={"heads": dict(reversed(first_run.settings.model.heads.items()))}
    )
    with pytest.raises(InputError, match="the order of heads was"):  # it orders the optimizer state
        TrainingRun(first_run.settings.model_copy(update={"model": model}), tmp_path, resume=True)
    with first_run.run_directory.acquire_lock(first_run.settings), pytest.raises(InputError, match="in use"):
        create_run(tmp_path, "train.steps=1", resume=True).train()


def test_default_run_directory_increments_suffix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert get_default_run_directory("a", resume=True).name == "a"
    for name in ("a", "a-2"):
        (tmp_path / "runs" / name).mkdir(parents=True)
    assert (get_default_run_directory("a", resume=False).name, get_default_run_directory("a", resume=True).name) == (
        "a-3",
        "a-2",
    )


def test_divergence_stops_the_run_and_keeps_the_saved_model(tmp_path):
    training_run = create_run(tmp_path, "train.save_every_s=1e-9")

    def inject_nan(step, loss):
        if step == 2:
            training_run.trainer.network.heads["semantic"].register_forward_hook(lambda *call: call[2] * float("nan"))
        return True

    with pytest.raises(InputError, match=r"10 steps in a row .* step 12 semantic/cross_entropy is nan on "):
        training_run.train(inject_nan)
    assert all(tensor.isfinite().all() for tensor in load_last_weights(tmp_path).values())


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_worker_input_error_keeps_its_message_and_stops_workers(tmp_path, monkeypatch):
    def raise_input_error(samples, index):
        raise InputError("frame.bin: truncated")

    training_run = create_run(tmp_path, "train.workers=1")
    monkeypatch.setattr(type(training_run.samples), "__getitem__", raise_input_error)
    with pytest.raises(InputError, match=r"^frame\.bin: truncated$"):
        training_run.train()
    assert not multiprocessing.active_children()


def test_resume_loads_every_format_1_tensor():
    directory = Path(__file__).parents[1] / "stored" / "format1"
    resumed = TrainingRun(RunDirectory(directory).read_settings(), directory, resume=True).trainer.state_dict()
    stored = load_file(directory / "resume.safetensors")
    torch.testing.assert_close({name: resumed[name] for name in stored}, stored, rtol=0, atol=0)
