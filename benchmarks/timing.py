"""Time and memory measurement, and the row that every suite reports."""

import ctypes
import re
import statistics
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import NotRequired, TypedDict

import torch

type Workload = Callable[[], object]


class Row(TypedDict):
    case: str
    device: str
    ours_ms: float | None
    """None where nothing was measured."""
    peer: str | None
    peer_ms: float | None
    ours_mib: NotRequired[float | None]
    peer_mib: NotRequired[float | None]


def measure_median_ms(
    *workloads: Workload,
    repeats: int,
    synchronize: Workload = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Return the median time of each of `workloads` over `repeats` calls, after one warm-up call.

    Calls are interleaved, so background load affects all equally. `synchronize` runs before each read of `clock`.
    """
    times: list[list[float]] = [[] for _ in workloads]
    for _ in range(repeats + 1):
        for workload, durations in zip(workloads, times, strict=True):
            synchronize()
            start = clock()
            workload()
            synchronize()
            durations.append(1e3 * (clock() - start))
    return [statistics.median(durations[1:]) for durations in times]


def _read_status_mib(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure_peak_mib[Result](workload: Callable[[], Result], device: str) -> tuple[Result, float]:
    """Return the result of `workload` and the peak memory that it adds: tensors on a GPU, the process on the CPU."""
    if device == "cpu":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        baseline = _read_status_mib("VmRSS")
        return workload(), _read_status_mib("VmHWM") - baseline
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    return workload(), (torch.cuda.max_memory_allocated() - baseline) / 2**20


def is_device_available(device: str) -> bool:
    return device == "cpu" or torch.cuda.is_available()


def measure_cpu_ms(workload: Workload) -> float:
    """Return the minimum CPU time of three calls of `workload`."""
    return 1e3 * min(timeit.repeat(workload, timer=time.process_time, repeat=3, number=1))
