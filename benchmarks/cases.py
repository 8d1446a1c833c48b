"""Benchmark cases that can be warmed up, timed and profiled separately."""

import cProfile
import pstats
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks.timing import Row, Workload, is_device_available, measure_median_ms, measure_peak_mib

GPU_WARM_UP_CALLS = 16
"""Enough to compile the kernels and capture a graph for each input size of a case."""
PROFILE_CALLS = 4


@dataclass(frozen=True)
class Case:
    name: str
    device: str
    build_workloads: Callable[[], list[Workload]]
    """Returns lidarpan's workload, then the peer's if that is installed."""
    peer: str | None = None


class ProfileEntry(TypedDict):
    """One kernel or function, averaged over the calls of a workload."""

    name: str
    calls: float
    ms: float


def warm_up_case(case: Case) -> list[Workload]:
    """Build the workloads of `case`, and call them until all kernels are compiled."""
    workloads = case.build_workloads()
    for workload in workloads * (1 if case.device == "cpu" else GPU_WARM_UP_CALLS):
        workload()
    return workloads


def measure_case(case: Case, cpu_repeats: int = 3) -> Row:
    """Time `case` beside its peer, with `cpu_repeats` calls on the CPU and 30 on a GPU."""
    row = Row(case=case.name, device=case.device, ours_ms=None, peer=case.peer, peer_ms=None)
    if not is_device_available(case.device):
        return row
    workloads = case.build_workloads()
    # The first call runs without a CUDA graph, whose memory would be held between calls.
    peaks = [measure_peak_mib(workload, case.device)[1] for workload in workloads]
    if case.device == "cpu":
        peaks = [measure_peak_mib(workload, "cpu")[1] for workload in workloads]  # without the compiler's memory
        times = measure_median_ms(*workloads, repeats=cpu_repeats)
    else:
        measure_median_ms(*workloads, repeats=GPU_WARM_UP_CALLS)
        times = measure_median_ms(*workloads, repeats=30, synchronize=torch.cuda.synchronize)
    row["ours_ms"] = times[0]
    row["ours_mib"] = peaks[0]
    if len(workloads) > 1:
        row["peer_ms"] = times[1]
        row["peer_mib"] = peaks[1]
    return row


def _average_entries(totals: list[tuple[str, int, float]]) -> list[ProfileEntry]:
    entries = [
        ProfileEntry(name=name, calls=calls / PROFILE_CALLS, ms=ms / PROFILE_CALLS) for name, calls, ms in totals
    ]
    return sorted(entries, key=lambda entry: -entry["ms"])


def profile_kernels(workload: Workload, device: str) -> list[ProfileEntry]:
    """Return the time of each GPU kernel of `workload`, or on the "cpu" `device` each operator, longest first.

    The profiler slows later launches in the process, so take wall times first.
    """
    on_cpu = device == "cpu"
    with profile(activities=[ProfilerActivity.CPU if on_cpu else ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILE_CALLS):
            workload()
    events = [event for event in profiler.key_averages() if on_cpu or event.device_type == DeviceType.CUDA]
    return _average_entries(
        [
            (event.key, event.count, getattr(event, f"self_{'cpu' if on_cpu else 'device'}_time_total") / 1e3)
            for event in events
        ]
    )


def profile_host(workload: Workload) -> list[ProfileEntry]:
    """Return the cumulative time of each Python function that `workload` calls, longest first."""
    with cProfile.Profile() as profiler:
        for _ in range(PROFILE_CALLS):
            workload()
    statistics = pstats.Stats(profiler).stats.items()  # type: ignore[attr-defined]
    return _average_entries(
        [
            (f"{Path(path).name}:{line} {name}", calls, 1e3 * seconds)
            for (path, line, name), (_, calls, _, seconds, _) in statistics
        ]
    )
