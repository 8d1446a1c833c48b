"""Out-of-memory errors that name the settings to reduce."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from lidarpan.errors import InputError
from lidarpan.training.settings import RunSettings

_GPU_OOM_PATTERN = r"CUDA.*out of memory|CUBLAS_STATUS_ALLOC_FAILED"
_WORKER_OOM_PATTERN = r"killed by signal: (Killed|Bus error)|unable to (allocate shared memory|write to file </torch_)"
"""The operating system killed a loader worker, or the shared memory for batches is full."""


@contextmanager
def explain_memory_errors(settings: RunSettings) -> Iterator[None]:
    """Convert an out-of-memory error in the block to an `InputError` that suggests changes to `settings`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_gpu, in_worker = (
            bool(re.search(pattern, str(error))) for pattern in (_GPU_OOM_PATTERN, _WORKER_OOM_PATTERN)
        )
        if not (on_gpu or in_worker or isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        train = settings.train
        remedies = []
        if train.batch_size > 1:
            remedies.append(f"train.batch_size=1 train.accumulate={train.batch_size * train.accumulate}")
        if in_worker or (train.workers and not on_gpu):
            remedies.append("fewer train.workers")
        remedies += ["a larger data.grid.voxel", "a smaller range in data.grid", "fewer data.sweeps", "a smaller model"]
        location = "the GPU" if on_gpu else "this machine"
        raise InputError(f"{location} is out of memory. Try {', '.join(remedies[:-1])} or {remedies[-1]}.") from error
