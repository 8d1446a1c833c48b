"""Each step's batches in order, prefetched by worker processes and, on a GPU, by a second CUDA stream."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from lidarpan.datasets.training import TrainingSamples
from lidarpan.errors import InputError
from lidarpan.structures.batch import Batch
from lidarpan.training.distributed import DistributedContext
from lidarpan.training.settings import TrainSettings
from lidarpan.training.worker_pickling import MappedArrayPickler
from lidarpan_ops.voxelize import Voxels

WORKER_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
"""Forked workers share the trainer's imports, compiled kernels and dataset; fork is unsafe or absent off Linux.

Python 3.14's default, forkserver, is unsuitable: SIGTERM to the process group kills its server, after which the
loader reports every worker as dead.
"""


@dataclass(frozen=True)
class _LoadedBatch:
    batch: Batch
    frame_names: list[str]

    def pin_memory(self) -> "_LoadedBatch":
        """Return a copy in pinned memory. `DataLoader` calls this in its pinning thread."""
        return replace(self, batch=self.batch.pin_memory())


@dataclass(frozen=True)
class StepInput:
    """One process's input for a step, on the device."""

    batches: list[Batch]
    voxels: list[Voxels]
    frame_names: list[str]
    data_wait_s: float
    """Seconds spent waiting for the data loader."""


class _BatchDataset(Dataset[_LoadedBatch | InputError | OSError]):
    def __init__(self, samples: TrainingSamples, batch_size: int) -> None:
        self.samples = samples
        self.batch_size = batch_size

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep the memory-mapped arrays of `samples` shared with workers that are not forked."""
        return _unpickle_batch_dataset, (bytes(MappedArrayPickler.dumps(self.samples)), self.batch_size)

    def __getitem__(self, batch_index: int) -> _LoadedBatch | InputError | OSError:
        """Load batch `batch_index`.

        Errors are returned, because `DataLoader` adds a traceback to a raised one's message.
        """
        try:
            samples = [self.samples[batch_index * self.batch_size + offset] for offset in range(self.batch_size)]
        except (InputError, OSError) as error:
            return error
        return _LoadedBatch(Batch.from_samples(samples), [sample.name for sample in samples])


def _unpickle_batch_dataset(pickled_samples: bytes, batch_size: int) -> _BatchDataset:
    return _BatchDataset(pickle.loads(pickled_samples), batch_size)


def _collate_identity(item: Any) -> Any:
    return item


def _initialize_worker(worker_id: int) -> None:
    """Ignore SIGINT and SIGTERM in a loader worker, and exit when the parent process does.

    Terminals and schedulers signal every process of a job, and the trainer needs its workers until it has saved. If it
    is killed they must exit immediately, because they inherit its run directory lock and its connections.
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)

    def exit_with_parent(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, args=[multiprocessing.parent_process()], daemon=True).start()


@contextmanager
def _defer_worker_errors() -> Iterator[list[RuntimeError]]:
    """Collect the errors of PyTorch's SIGCHLD handler in the yielded list.

    That handler raises wherever the main thread is when a worker dies, which could interrupt an update or a save.
    """
    errors: list[RuntimeError] = []
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield errors
        return

    def record_error(signal_number: int, frame: Any) -> None:
        try:
            handler(signal_number, frame)
        except RuntimeError as error:
            errors.append(error)

    signal.signal(signal.SIGCHLD, record_error)
    try:
        yield errors
    finally:
        signal.signal(signal.SIGCHLD, handler)


def _load_batches(
    samples: TrainingSamples, settings: TrainSettings, steps: range, dist_context: DistributedContext, use_gpu: bool
) -> Generator[Any, None, None]:
    """Yield this rank's batches. A run's batches are numbered by step, then rank, then accumulation step."""
    worker_count = settings.workers
    accumulation_steps = settings.accumulate
    if worker_count is None:
        worker_count = (
            min(8, max(len(os.sched_getaffinity(0)) // dist_context.local_world_size - 1, 1)) if use_gpu else 0
        )
    loader = DataLoader(
        _BatchDataset(samples, settings.batch_size),
        batch_size=None,
        sampler=(
            (step * dist_context.world_size + dist_context.rank) * accumulation_steps + micro_step
            for step in steps
            for micro_step in range(accumulation_steps)
        ),
        num_workers=worker_count,
        collate_fn=_collate_identity,
        pin_memory=use_gpu,
        worker_init_fn=_initialize_worker,
        multiprocessing_context=WORKER_START_METHOD if worker_count else None,
    )
    iterator: Any = iter(loader)
    with _defer_worker_errors() as worker_errors:
        try:
            for item in iterator:
                yield item
                if worker_errors:
                    break
        except Exception:
            if not worker_errors:  # those take precedence, because they name the signal that killed the worker
                raise
        finally:
            # A traceback keeps the loader alive, and at exit Python would block on workers that ignore SIGTERM.
            if worker_count:
                iterator._shutdown_workers()
    if worker_errors:
        raise worker_errors[0]


def prefetch_step_inputs(
    samples: TrainingSamples,
    settings: TrainSettings,
    steps: range,
    dist_context: DistributedContext,
    device: torch.device,
    build_indices: Callable[[int, Sequence[Batch]], list[Voxels]],
) -> Generator[StepInput, None, None]:
    """Yield this rank's input on `device` for each of `steps`. Closing the generator stops the workers.

    `settings` and `dist_context` select the rank's batches from `samples`; `build_indices` voxelizes a step's batches.
    """
    prefetch_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    loaded_batches = _load_batches(samples, settings, steps, dist_context, prefetch_stream is not None)
    in_flight = deque[tuple[torch.cuda.Event, StepInput]]()

    def prepare_input(step: int) -> StepInput:
        start_time = time.perf_counter()
        items = [next(loaded_batches) for _ in range(settings.accumulate)]
        data_wait_s = time.perf_counter() - start_time
        for item in items:
            if isinstance(item, Exception):
                raise item
        batches = [item.batch.to(device) for item in items]
        return StepInput(
            batches,
            build_indices(step, batches),
            [frame_name for item in items for frame_name in item.frame_names],
            data_wait_s,
        )

    with closing(loaded_batches):
        for step in steps:
            if prefetch_stream is None:
                yield prepare_input(step)
                continue
            with torch.cuda.stream(prefetch_stream):  # reads voxel counts back while the previous step still runs
                step_input = prepare_input(step)
            main_stream = torch.cuda.current_stream(device)
            main_stream.wait_stream(prefetch_stream)
            yield step_input
            # The prefetch stream reuses memory as soon as it is freed, so inputs are held until their step has run.
            in_flight.append((main_stream.record_event(), step_input))
            if len(in_flight) > 1:
                in_flight[0][0].synchronize()
                in_flight.popleft()
