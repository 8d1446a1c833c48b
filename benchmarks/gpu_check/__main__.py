"""Check lidarpan on a GPU: `python -m benchmarks.gpu_check [--data DIRECTORY] [--report FILE]`."""

import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer

from benchmarks.gpu_check.parts import list_suite_cases
from benchmarks.gpu_check.runner import Part, PartReport, run_part
from benchmarks.run import print_rows
from lidarpan.cli.terminal import console, print_error
from lidarpan.errors import InputError
from lidarpan.training.provenance import collect_provenance
from lidarpan.utils.devices import choose_device
from lidarpan.utils.filesystem import write_atomically

SUITES = ("backbone", "family")
PROCESS_GPU_BYTES = 8 << 30
"""The GPU memory allowed for each concurrent process."""


def _list_gpu_test_files() -> list[str]:
    """List the test files that use the `gpu` mark or the `device` fixture. Others may need the optional packages."""
    pattern = re.compile(r"mark\.gpu|def test_\w+\([^)]*\bdevice\b")
    paths = sorted(Path("tests").rglob("test_*.py"))
    return [str(path) for path in paths if pattern.search(path.read_text(encoding="utf-8"))]


def _build_parts(device: str, data: Path | None, process_count: int, timeout_s: float) -> tuple[list[Part], list[Part]]:
    """Return the parts that run concurrently, and then the timed ones, which run one at a time on cached kernels."""

    def build_part(name: str, time_fraction: float, *arguments: str) -> Part:
        options = ["--data", str(data.resolve())] if data else []
        command = [sys.executable, "-m", "benchmarks.gpu_check.parts", *arguments, device, *options]
        return Part(name, command, time_fraction * timeout_s)

    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu and not slow"]
    if device == "cpu":
        tests.append("tests/ops/test_replay.py")
    else:
        tests += ["-n", str(process_count), "--dist", "worksteal", *_list_gpu_test_files()]
    concurrent = [Part("tests", tests, 0.6 * timeout_s), build_part("CPU comparison", 0.5, "compare-devices")]
    if device != "cpu":
        concurrent.append(build_part("compile training", 0.5, "train-model"))
    for suite in SUITES:
        for index, case in enumerate(list_suite_cases(suite, device, data)[: 1 if device == "cpu" else None]):
            concurrent.append(build_part(f"compile {case.name}", 0.5, "compile-case", suite, str(index)))
    timed = [build_part(suite, 0.3, "measure-suite", suite) for suite in SUITES]
    return concurrent, [build_part("training", 0.25, "train-model"), *timed]


def main(
    data: Annotated[
        Path | None, typer.Option(exists=True, help="Holds kitti/ and nuscenes/.", show_default="simulated scans")
    ] = None,
    report_path: Annotated[Path, typer.Option("--report", help="The JSON report.")] = Path("results/gpu-check.json"),
    device: Annotated[Literal["cuda", "cpu"], typer.Option(help="On the CPU, every part is reduced in size.")] = "cuda",
    timeout_s: Annotated[float, typer.Option(help="The limit for the whole check. Each part gets a fraction.")] = 540,
) -> None:
    deadline = time.monotonic() + timeout_s
    try:
        environment = collect_provenance(choose_device(device))
    except InputError as error:
        print_error(error)
        raise typer.Exit(1) from error
    core_count = len(os.sched_getaffinity(0))
    process_count = core_count
    if device == "cuda":
        process_count = min(core_count, max(torch.cuda.get_device_properties().total_memory // PROCESS_GPU_BYTES, 1))
    concurrent, timed = _build_parts(device, data, process_count, timeout_s)
    reports: list[PartReport] = []

    def record_report(part: PartReport) -> None:
        """The file is rewritten after each part, so an interrupted check leaves a report too."""
        reports.append(part)
        console.print(f"{part.status:>9}  {part.seconds:5.0f} s  {part.name}")
        with write_atomically(report_path) as path:
            contents = environment | {"parts": list(map(asdict, reports))}
            path.write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")

    with ThreadPoolExecutor(process_count) as pool:
        for part_report in pool.map(lambda part: run_part(part, deadline, 1), concurrent):
            record_report(part_report)
    for part in timed:
        record_report(run_part(part, deadline, min(core_count, torch.get_num_threads())))
    print_rows([row for part in reports if part.name in SUITES for row in part.result or []])
    failures = [part.name for part in reports if part.status != "passed"]
    console.print(
        f"{'Failed: ' + '; '.join(failures) if failures else 'All parts passed'}. The report is {report_path}."
    )
    raise typer.Exit(bool(failures))


if __name__ == "__main__":
    typer.run(main)
