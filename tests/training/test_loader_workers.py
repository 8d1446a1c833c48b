"""The loader's worker processes: start method, shared memory-mapped arrays, and failure after a stop request."""

import multiprocessing
import os
import pickle
import signal
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed

from lidarpan import InputError
from lidarpan.cli import main
from lidarpan.datasets.caching import load_or_build_arrays
from lidarpan.training import batches
from lidarpan.training.distributed import SINGLE_PROCESS, DistributedContext
from lidarpan.training.loop import TrainingRun
from lidarpan.training.worker_pickling import MappedArrayPickler
from tests.support import builders, training

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="uses fork and /proc"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


def get_mapped_path(array):
    """Return the path of the file that backs `array` in this process, or no file name for private memory."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        address_range, *columns = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in address_range.split("-"))
        if start <= array.ctypes.data < end:
            return "".join(columns[4:])
    raise AssertionError("The array's address is not in /proc/self/maps.")


class ReportingSamples:
    """Returns `sample`, named with the worker's parent process ID and the file that backs `array` there."""

    def __init__(self, sample, array):
        self.sample = sample
        self.array = array

    def __getitem__(self, index):
        return replace(self.sample, name=f"{os.getppid()} {get_mapped_path(self.array)}")


def get_worker_report(array):
    samples = ReportingSamples(builders.get_dataset()[0], array)
    settings = training.build_settings("train.workers=1").train
    with closing(
        batches.prefetch_step_inputs(samples, settings, range(1), SINGLE_PROCESS, torch.device("cpu"), lambda *_: [])
    ) as inputs:
        return next(inputs).frame_names[0].split(" ", 1)


def test_workers_are_children_of_the_trainer():
    """Under forkserver, the default since Python 3.14, their parent would be the server."""
    parent_id, _ = get_worker_report(np.ones(3))
    assert int(parent_id) == os.getpid()


@pytest.mark.parametrize("start_method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_workers_map_cached_arrays(monkeypatch, start_method):
    monkeypatch.setattr(batches, "WORKER_START_METHOD", start_method)
    array = load_or_build_arrays("test-loader-workers", lambda: {"points": np.arange(100_000)})["points"]
    _, mapped_path = get_worker_report(array[10:])
    assert mapped_path.endswith("test-loader-workers/points.npy")


@pytest.mark.parametrize("order", ["C", "F"])
def test_pickler_passes_views_by_reference(tmp_path, order):
    path = tmp_path / "values.npy"
    np.save(path, np.asarray(np.arange(60_000.0).reshape(-1, 6), order=order))
    mapping = np.load(path, mmap_mode="r")
    array = np.asarray(mapping)
    views = [mapping, mapping[5:], array, array.T, array[::-3, 1:4], array[7]]
    data = MappedArrayPickler.dumps(views)
    assert len(data) < 2_000
    for actual, expected in zip(pickle.loads(data), views, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert get_mapped_path(actual) == str(path) and not actual.flags.writeable


def test_pickler_copies_arrays_that_no_file_holds(tmp_path):
    for name in ("modified", "deleted"):
        np.save(tmp_path / f"{name}.npy", np.arange(5))
    modified = np.load(tmp_path / "modified.npy", mmap_mode="c")
    modified[0] = 9
    deleted = np.load(tmp_path / "deleted.npy", mmap_mode="r")
    (tmp_path / "deleted.npy").unlink()
    arrays = [modified, deleted[1:], deleted + 1, deleted[:0], np.ones(3)]
    np.testing.assert_equal(pickle.loads(MappedArrayPickler.dumps(arrays)), arrays)


def test_training_samples_pickle_without_the_paste_database(tmp_path):
    samples = training.create_run(tmp_path, "augment.paste.count=2", "data.simulator.train_frames=4").samples
    actual = pickle.loads(pickle.dumps(batches._BatchDataset(samples, 1))).samples
    assert get_mapped_path(actual._databases[0].points).endswith("points.npy")
    np.testing.assert_array_equal(actual[1].points, samples[1].points)


class SamplesThatStopTheJob:
    """At `failing_index`, waits for `ready_path`, sends SIGTERM to the trainer and exits the worker."""

    def __init__(self, samples, failing_index, ready_path):
        self.samples = samples
        self.failing_index = failing_index
        self.ready_path = ready_path

    def __getitem__(self, index):
        if index == self.failing_index:
            while not self.ready_path.exists():
                time.sleep(0.01)
            os.kill(os.getppid(), signal.SIGTERM)
            os._exit(1)
        return self.samples[index]


def train_until_loader_fails(directory):
    """Run the train command, so that the signal arrives while the trainer waits for the batch of its third step."""
    fetch_step_input = TrainingRun._fetch_step_input

    def fetch_with_failure(run, *arguments):
        if run.train_state.step == 0:
            run.samples.failing_index = 2 * run.global_batch_size
        if run.train_state.step == 2:
            (directory / "ready").touch()
        return fetch_step_input(run, *arguments)

    train = TrainingRun.train

    def train_with_failure(run, *arguments, **options):
        run.samples = SamplesThatStopTheJob(run.samples, None, directory / "ready")
        train(run, *arguments, **options)

    TrainingRun._fetch_step_input = fetch_with_failure
    TrainingRun.train = train_with_failure
    sys.argv = ["lidarpan", "train", str(directory / "micro.yaml"), "--out", str(directory / "run"), "train.workers=1"]
    main()


def test_train_command_saves_when_the_loader_fails_after_sigterm(tmp_path):
    training.write_config(tmp_path / "micro.yaml")
    assert training.wait_for_exit_codes(training.start_process(train_until_loader_fails, tmp_path)) == [
        128 + signal.SIGTERM
    ]
    resumed = training.create_run(tmp_path / "run", resume=True)
    assert resumed.train_state.step == 2


def test_worker_death_does_not_interrupt_a_step_and_raises_without_a_stop_request(tmp_path):
    other_children = set(multiprocessing.active_children())
    completed_steps = []

    def kill_worker(step, loss):
        for worker in set(multiprocessing.active_children()) - other_children:
            worker.kill()
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
            time.sleep(0.1)  # for the SIGCHLD handler
        completed_steps.append(step)
        return True

    with pytest.raises(InputError, match=r"fewer train\.workers"):
        training.create_run(tmp_path, "train.workers=1").train(kill_worker)
    assert completed_steps == [1]


class TruncatedSamples:
    def __init__(self, samples, length):
        self.samples = samples
        self.length = length

    def __getitem__(self, index):
        if index >= self.length:
            raise RuntimeError("DataLoader worker exited unexpectedly")
        return self.samples[index]


def train_as_rank(rank, directory):
    """The loader fails on rank 1, and only rank 0 has the stop request."""
    distributed.init_process_group("gloo", init_method=f"file://{directory}/rendezvous", rank=rank, world_size=2)
    run = training.create_run(directory / "run", dist_context=DistributedContext(rank, 2, 2))
    if rank == 1:
        run.samples = TruncatedSamples(run.samples, 2 * run.global_batch_size)
    run.train(is_stop_requested=lambda: rank == 0)


def test_all_ranks_stop_and_save_when_one_loader_fails_after_a_stop_request(tmp_path):
    assert training.wait_for_exit_codes(
        *(training.start_process(train_as_rank, rank, tmp_path) for rank in range(2))
    ) == [0, 0]
    assert training.create_run(tmp_path / "run", "train.accumulate=2", resume=True).train_state.step == 2
