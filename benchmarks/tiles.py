"""Tune the GPU convolution's tile sizes in float16, and write this architecture's table into `lidarpan_ops`.

Each row compares the fastest candidate with the portable default. Calls are replayed as a CUDA graph, so launch
overhead is excluded. Worker processes compile the candidates into Triton's cache without using the GPU, while this
process checks and times those that are ready.
"""

import json
import logging
import multiprocessing
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise, product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.backbone import GRID
from benchmarks.inputs import build_batch, load_scans
from benchmarks.tile_candidates import WIDTHS, Candidate, Channels, Tiles, list_candidates
from benchmarks.timing import Row
from lidarpan.utils.filesystem import write_atomically
from lidarpan_ops import registry
from lidarpan_ops.maps import ConvGeometry, KernelMap
from lidarpan_ops.sparse import Level, compute_keys
from lidarpan_ops.tiles import MIN_LARGE_ROWS, GradientTiles, get_table_key, get_table_path, gpu_tiles

logger = logging.getLogger(__name__)

SUBMANIFOLD = ConvGeometry((3, 3, 3), (1, 1, 1), (1, 1, 1))
CALL_COUNT = 4
TIMEOUT_CORE_SECONDS = 768
"""The sweep stops after this time divided by the number of cores, up to 16, and uses the candidates timed so far."""
KINDS = ("convolution", "gradient")

type Launcher = Callable[[Tiles], Tensor]
type Timings = dict[Tiles, dict[int, float]]
"""The milliseconds of each candidate, by row count."""


def _build_launcher(kernel_map: KernelMap, values: Tensor, row_count: int, channels: Channels) -> Launcher:
    """Return a function that runs the kernel of given tile sizes and returns its output. Inputs are views of `values`.

    Launchers share `values` and keep no output, so that all of them fit the GPU at once.
    """
    from lidarpan_ops.gpu.conv import compute_weight_gradient, convolve_features

    x, output_gradient = (values[: row_count * width].view(row_count, width) for width in channels)
    weight = values[: 27 * channels[0] * channels[1]].view(27, *channels)
    # Separate tensors, as in a network, so that one does not load the other into the cache.
    output_gradient = values[-output_gradient.numel() :].view_as(output_gradient)
    operands = (x, weight, kernel_map.sources, kernel_map.targets, kernel_map.tiles, row_count)

    def launch_kernel(tiles: Tiles) -> Tensor:
        if isinstance(tiles, GradientTiles):
            output = torch.empty_like(weight, dtype=torch.float32)
            compute_weight_gradient(x, output_gradient, *kernel_map.get_pair_lists(cache=True), output, tiles)
        else:
            output = torch.empty_like(output_gradient)
            convolve_features(*operands, None, output_gradient, True, False, False, output, tiles)
        return output

    return launch_kernel


def _replace_launches_with_compilation(target: Any) -> None:
    """Make every kernel launch of this process only compile the kernel for the Triton `target`."""
    import triton

    run_kernel = triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = lambda *arguments, **options: run_kernel(*arguments, **options | {"warmup": True})
    registry.triton_on_cpu = True
    logging.disable(logging.WARNING)  # the parent process reports that kernels are compiling


def _compile_candidate(candidate: Candidate) -> tuple[Candidate, str | None]:
    """Compile `candidate` in a worker process. Returns it, with the error message if it failed."""
    row_count = 128
    sources = torch.empty(27, row_count, dtype=torch.int32)
    pair_lists = sources, sources, sources[0, :27]
    kernel_map = KernelMap(sources, sources[0], torch.empty(2, 1, dtype=torch.int64), [pair_lists])
    values = torch.empty(27 * max(WIDTHS) ** 2, dtype=torch.float16)
    try:
        _build_launcher(kernel_map, values, row_count, candidate.channels)(candidate.variants[0])
    except Exception as error:  # Triton's compiler raises many types
        return candidate, repr(error)
    return candidate, None


def _build_levels(data: Path | None, device: str) -> list[list[Level]]:
    """For each of four resolutions, the levels of part of a 64-beam scan, ten sweeps, and a batch of four such.

    All use the same grid and are downsampled with torch's operators, so that few kernels have to be compiled.
    """
    scan, sweeps = load_scans(data).values()
    low, voxel_size = (torch.tensor(values, device=device) for values in GRID[:2])
    corners = torch.tensor(list(product((0,), (0, 1), (0, 1), (0, 1))), device=device)
    strides = torch.tensor([1, 2, 2, 2], device=device)
    levels: list[list[Level]] = [[], [], [], []]
    for points, batch_size in [(scan[scan[:, 0] > abs(scan[:, 1])], 1), (sweeps, 1), (sweeps, 4)]:
        batch, batch_index = build_batch(points, batch_size, device)
        coordinates = torch.column_stack([batch_index, ((batch[:, :3] - low) / voxel_size).floor().int()])
        for depth_levels in levels:
            depth_levels.append(Level.from_keys(compute_keys(coordinates, GRID[2], 4).flatten(), GRID[2], 4)[0])
            coordinates = (depth_levels[-1].coordinates()[:, None] + corners) // strides
    return levels


def _select_levels(levels: list[list[Level]], channels: Channels) -> list[Level]:
    """Return the levels at which networks have `channels`, smallest first: they widen as they downsample."""
    depth = sum(width < min(channels) for width in WIDTHS)
    selected = [level for depth_levels in levels[max(depth - 1, 0) : depth + 1] for level in depth_levels]
    return sorted(selected, key=lambda level: level.voxel_count)


def _check_result(launch_kernel: Launcher, tiles: Tiles, expected: Tensor) -> None:
    """Raise a ValueError unless `tiles` gives the `expected` output of `launch_kernel`."""
    launch_kernel(tiles).fill_(float("nan"))  # the next call reuses this memory, so unwritten values are NaN
    error = float((launch_kernel(tiles).float() - expected).norm() / expected.norm())
    if not error < 1e-3:
        raise ValueError(f"the relative error is {error}")


def _build_timer() -> Callable[[Callable[[], object]], float]:
    """Return a function that measures the milliseconds of a call's GPU work."""
    stream = torch.cuda.Stream()
    graphs: list[torch.cuda.CUDAGraph] = []  # the last one keeps the memory pool allocated

    def measure_ms(workload: Callable[[], object]) -> float:
        workload()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin(pool=graphs[0].pool() if graphs else None)
            try:
                for _ in range(CALL_COUNT):
                    workload()
            finally:
                graph.capture_end()
        graphs[:] = [graph]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return min(start.elapsed_time(end) for start, end in pairwise(events)) / CALL_COUNT

    return measure_ms


def _iterate_until(results: Any, deadline: float) -> Iterator[Any]:
    """Yield the `results` of `Pool.imap_unordered` until the `time.monotonic` value `deadline`."""
    with suppress(StopIteration, multiprocessing.TimeoutError):
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            yield results.next(remaining_seconds)


def _measure_candidates(
    compiled: Iterator[tuple[Candidate, str | None]], levels: list[list[Level]]
) -> dict[tuple[Channels, str], Timings]:
    """Check and time each of the `compiled` candidates on `levels`. One that fails is logged and left out."""
    max_row_count = max(level.voxel_count for depth_levels in levels for level in depth_levels)
    value_count = 2 * max(WIDTHS) * max(max_row_count, 27 * max(WIDTHS))
    values = torch.randn(value_count, dtype=torch.float16, device=levels[0][0].keys.device)
    measure_ms = _build_timer()

    @cache
    def get_launchers(channels: Channels) -> dict[int, Launcher]:
        return {
            level.voxel_count: _build_launcher(
                level.get_kernel_map(SUBMANIFOLD, "submanifold", grouped=True), values, level.voxel_count, channels
            )
            for level in _select_levels(levels, channels)
        }

    @cache
    def get_expected_output(channels: Channels, is_gradient: bool) -> Tensor:
        return next(iter(get_launchers(channels).values()))(gpu_tiles(*channels, 2)[is_gradient]).float()

    timings: dict[tuple[Channels, str], Timings] = defaultdict(dict)
    for (channels, variants), message in compiled:
        if message is not None:
            logger.warning("%s for %s channels did not compile: %s", variants[0], channels, message[:200])
            continue
        is_gradient = isinstance(variants[0], GradientTiles)
        try:
            launchers = get_launchers(channels)
            _check_result(next(iter(launchers.values())), variants[0], get_expected_output(channels, is_gradient))
            for tiles in variants:
                timings[channels, KINDS[is_gradient]][tiles] = {
                    row_count: measure_ms(partial(launch_kernel, tiles))
                    for row_count, launch_kernel in launchers.items()
                }
        except Exception as error:  # the candidates timed so far still make a table
            logger.warning("%s for %s channels failed: %s", variants[0], channels, repr(error)[:200])
    return timings


def select_fastest_tiles(timings: Timings, is_large: bool) -> tuple[Tiles, list[int]]:
    """Return the candidate of `timings` with the least mean slowdown against the best of each row count, and the row
    counts used: those on the side of `MIN_LARGE_ROWS` that `is_large` selects, or else the nearest one.
    """
    all_counts = sorted(next(iter(timings.values())))
    row_counts = [count for count in all_counts if (count >= MIN_LARGE_ROWS) == is_large]
    row_counts = row_counts or [all_counts[-1 if is_large else 0]]
    best_ms = {count: min(times[count] for times in timings.values()) for count in row_counts}
    return min(timings, key=lambda tiles: sum(timings[tiles][n] / best_ms[n] for n in row_counts)), row_counts


def write_table(timings: dict[tuple[Channels, str], Timings], path: Path) -> list[Row]:
    """Write the fastest tile sizes of `timings`, by channels and kind, to `path`. Returns a row for each row count."""
    table: dict[str, dict[str, dict[str, int]]] = {}
    rows = []
    for (channels, kind), is_large in product(sorted(timings), (False, True)):
        times = timings[channels, kind]
        best, row_counts = select_fastest_tiles(times, is_large)
        portable: dict[str, Tiles] = {name: gpu_tiles(*channels, 2)[index] for index, name in enumerate(KINDS)}
        key = get_table_key(*channels, is_large)
        table.setdefault(key, {name: tiles._asdict() for name, tiles in portable.items()})[kind] = best._asdict()
        for count in row_counts:
            case = f"{kind}, {key}, {count:,} rows: {tuple(best)} of {len(times)}"
            portable_ms = times.get(portable[kind], {}).get(count)
            rows.append(Row(case=case, device="cuda", ours_ms=times[best][count], peer="portable", peer_ms=portable_ms))
    entries = ",\n".join(f" {json.dumps(key)}: {json.dumps(entry)}" for key, entry in table.items())
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(f"{{\n{entries}\n}}\n", encoding="utf-8")
    return rows


def measure_all_candidates(data: Path | None, device: str = "cuda") -> dict[tuple[Channels, str], Timings]:
    """Compile, check and time the candidates on `device` and the scans in `data`, by channels and kind."""
    from triton.backends.compiler import GPUTarget

    core_count = len(os.sched_getaffinity(0))
    deadline = time.monotonic() + TIMEOUT_CORE_SECONDS / min(core_count, 16)
    properties = torch.cuda.get_device_properties(device)
    target = GPUTarget("cuda", 10 * properties.major + properties.minor, 32)
    candidates = list_candidates(properties.multi_processor_count)
    # Forked workers import nothing. They must not use CUDA, which this process has initialized.
    context = multiprocessing.get_context("fork")
    with context.Pool(max(core_count - 1, 1), _replace_launches_with_compilation, (target,)) as pool:
        results = pool.imap_unordered(_compile_candidate, candidates)
        return _measure_candidates(_iterate_until(results, deadline), _build_levels(data, device))


def run(data: Path | None) -> Iterator[Row]:
    if not torch.cuda.is_available():
        yield Row(case="convolution tiles", device="cuda", ours_ms=None, peer=None, peer_ms=None)
        return
    path = get_table_path(torch.device("cuda"))
    timings = measure_all_candidates(data)
    if not timings:
        raise RuntimeError(f"no candidate could be timed, so {path} is unchanged")
    yield from write_table(timings, path)
