"""Recovery from SIGKILL, signals, a full disk, invalid frames and out-of-memory errors."""

import errno
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import lidarpan
from lidarpan import InputError
from lidarpan.cli import main
from lidarpan.datasets.base import Dataset
from lidarpan.training.memory import explain_memory_errors
from tests.support import training
from tests.support.training import assert_identical, create_run, load_last_weights

SAVE_EVERY_STEP = "train.save_every_s=1e-9"


def read_logged_steps(directory):
    lines = [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]
    return [(line["step"], line["split"]) for line in lines]


def train_and_report_steps(directory, overrides, sender):
    def report_step(step, loss):
        sender.send(step)
        return True

    report_step(None, None)
    create_run(directory, *overrides, resume=True).train(report_step)


def measure_receive_time(receiver):
    start_time = time.monotonic()
    receiver.recv()
    return time.monotonic() - start_time


@pytest.mark.parametrize(("kill_count", "steps"), [(1, 12), pytest.param(20, 100, marks=pytest.mark.slow)])
def test_killed_run_resumes_to_identical_weights(tmp_path, kill_count, steps):
    """Each SIGKILL arrives at a random time during steps, saves and validations; every third one during startup."""
    override = f"train={{steps: {steps}, validations: 7, ema: 0.9, balancer: famo, workers: 1}}"
    overrides = (override, SAVE_EVERY_STEP, training.STOCHASTIC_HEAD)
    rng = random.Random(0)
    for kill_index in range(kill_count):
        receiver, sender = multiprocessing.Pipe(duplex=False)
        process = training.start_process(train_and_report_steps, tmp_path / "killed", overrides, sender)
        sender.close()
        receiver.recv()
        if kill_index % 3 < 2:
            startup_s = measure_receive_time(receiver)
            step_s = measure_receive_time(receiver)
        kill_time = time.monotonic() + rng.uniform(0, 2 * step_s if kill_index % 3 < 2 else startup_s)
        for _ in range(2):  # but no later than two more steps, or the run could end first
            if receiver.poll(max(kill_time - time.monotonic(), 0)):
                receiver.recv()
        process.kill()
        assert training.wait_for_exit_codes(process) == [-signal.SIGKILL]
    receiver, sender = multiprocessing.Pipe(duplex=False)
    final_processes = [
        training.start_process(train_and_report_steps, tmp_path / name, overrides, sender)
        for name in ("killed", "uninterrupted")
    ]
    assert training.wait_for_exit_codes(*final_processes) == [0, 0]
    assert_identical(load_last_weights(tmp_path / "killed"), load_last_weights(tmp_path / "uninterrupted"))
    assert read_logged_steps(tmp_path / "killed") == read_logged_steps(tmp_path / "uninterrupted")
    assert not list((tmp_path / "killed").glob(".partial*"))


def run_cli(*arguments):
    sys.argv = ["lidarpan", *map(str, arguments)]
    main()


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_signal_saves_checkpoint(tmp_path, signal_number):
    long_run_override = "train.steps=100000"
    directory = tmp_path / "run"
    training.write_config(tmp_path / "micro.yaml", long_run_override)
    process = training.start_process(run_cli, "train", tmp_path / "micro.yaml", "--out", directory)
    while process.is_alive() and not (directory / "metrics.jsonl").exists():
        time.sleep(0.05)
    os.kill(process.pid, signal_number)
    assert training.wait_for_exit_codes(process) == [128 + signal_number]
    assert create_run(directory, long_run_override, resume=True).train_state.step > 0


@pytest.mark.parametrize(("min_save_interval", "expected_step"), [(1, 8), (5, 5)])
def test_checkpoint_is_saved_after_each_epoch(tmp_path, monkeypatch, min_save_interval, expected_step):
    """An epoch is four steps here, and the run raises in step 10."""
    monkeypatch.setattr("lidarpan.training.loop.MIN_SAVE_INTERVAL", min_save_interval)
    with pytest.raises(ZeroDivisionError):
        create_run(tmp_path).train(lambda step, loss: bool(1 / (10 - step)))
    assert create_run(tmp_path, resume=True).train_state.step == expected_step


def test_full_disk_preserves_last_checkpoint(tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def write_half_and_fail(path, content):
        write_bytes(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    def simulate_full_disk(step, loss):
        if step == 3:
            monkeypatch.setattr(Path, "write_bytes", write_half_and_fail)
        return True

    with pytest.raises(OSError, match="No space"):
        create_run(tmp_path, SAVE_EVERY_STEP).train(simulate_full_disk)
    monkeypatch.undo()
    assert create_run(tmp_path, resume=True).train_state.step == 2
    assert lidarpan.load(tmp_path / "last.safetensors") and not list(tmp_path.glob(".partial*"))


def test_resume_rewrites_missing_last_model(tmp_path):
    create_run(tmp_path, "train.steps=1").train()
    expected = load_last_weights(tmp_path)
    (tmp_path / "last.safetensors").unlink()
    create_run(tmp_path, "train.steps=1", resume=True).train()
    assert_identical(load_last_weights(tmp_path), expected)
    first, second = map(json.loads, (tmp_path / "starts.jsonl").read_text().splitlines())
    assert (first["step"], second["step"], first["seed"]) == (0, 1, 0)
    assert first["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    if (Path(lidarpan.__file__).parents[1] / ".git").exists():
        assert len(first["commit"].removesuffix("-dirty")) == 40


def test_run_does_not_overwrite_run_created_after_its_construction(tmp_path):
    delayed_run = create_run(tmp_path, "train.steps=1")
    create_run(tmp_path, "train.steps=1").train()
    with pytest.raises(InputError, match="already holds"):
        delayed_run.train()


def test_non_finite_frame_is_logged_and_skipped(tmp_path, monkeypatch, caplog):
    training_run = create_run(tmp_path, "train.steps=4")
    original_getitem = type(training_run.samples).__getitem__

    def get_corrupted_sample(samples, index):
        sample = original_getitem(samples, index)
        if index == 1:
            sample.points[:, 3] = float("inf")
        return replace(sample, name=f"draw-{index}")

    monkeypatch.setattr(type(training_run.samples), "__getitem__", get_corrupted_sample)
    training_run.train()
    assert "Skipped step 2: detection/heat is nan on draw-1." in caplog.messages
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])["skipped"] == 0.25
    assert training_run.is_finished and all(tensor.isfinite().all() for tensor in load_last_weights(tmp_path).values())


def test_invalid_validation_data_raises_before_first_step(tmp_path):
    class TruncatedDataset(Dataset):
        info = create_run(tmp_path).validation_dataset.info

        def __len__(self):
            return 5

        def __getitem__(self, index):
            raise InputError("val.bin: truncated")

    training_run = create_run(tmp_path / "run")
    training_run.validation_dataset = TruncatedDataset()
    with pytest.raises(InputError, match="truncated"):
        training_run.train()
    assert training_run.train_state.step == 0 and not (tmp_path / "run").exists()


def test_worker_error_shuts_down_all_workers(tmp_path, monkeypatch):
    training_run = create_run(tmp_path, "train.workers=1")
    initial_children = set(multiprocessing.active_children())
    monkeypatch.setattr(training_run, "samples", ())
    with pytest.raises(IndexError) as exception_info:
        training_run.train()
    assert exception_info.traceback and set(multiprocessing.active_children()) <= initial_children


def test_killed_worker_is_reported_as_out_of_memory():
    with pytest.raises(InputError, match=r"fewer train\.workers"), explain_memory_errors(training.build_settings()):
        raise RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. ")


def raise_gpu_out_of_memory(*call):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    ("failing_hook", "location"),
    [
        (lambda *call: torch.empty(2**60, dtype=torch.uint8), "this machine"),
        (lambda *call: bytearray(2**60), "this machine"),
        (raise_gpu_out_of_memory, "the GPU"),
    ],
)
def test_out_of_memory_error_suggests_settings(tmp_path, failing_hook, location):
    training_run = create_run(tmp_path, "train.batch_size=4")
    training_run.trainer.network.neck.register_forward_hook(failing_hook)
    with pytest.raises(InputError, match=rf"{location} is out of memory. Try train.batch_size=1 train.accumulate=4, a"):
        training_run.train()


def check_memory_growth(directory):
    resident_mib = {}

    def record_memory(step, loss):
        if step % 100 == 0:
            resident_mib[step] = (
                int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
            )
        return True

    create_run(directory, "train={steps: 2000, validations: 10, ema: 0.99}").train(record_memory)
    print(f"Resident MiB by step: {resident_mib}")
    assert resident_mib[2000] - resident_mib[500] < 5


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_during_training(tmp_path):
    assert training.wait_for_exit_codes(training.start_process(check_memory_growth, tmp_path)) == [0]
