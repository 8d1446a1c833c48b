"""What a user waits for: whole processes of `infer`, and on a GPU the steps of `train` with their loading."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from benchmarks.inputs import load_scans
from benchmarks.timing import Row, is_device_available, measure_median_ms
from lidarpan.config import load_config
from lidarpan.io.scans import write_scan
from lidarpan.training.loop import TrainingRun
from lidarpan.training.settings import RunSettings

INFER = Path(__file__).resolve().parents[1] / "tools" / "infer_pcd.py"
WARM_UP_STEPS = 30
STEPS = 130


def _run_infer(directory: Path, *arguments: str) -> None:
    caches = {name: str(directory / name) for name in ("LIDARPAN_CACHE", "TRITON_CACHE_DIR")}
    command = [sys.executable, str(INFER), *arguments]
    subprocess.run(command, cwd=directory, env=os.environ | caches, check=True, stdout=subprocess.DEVNULL)


def _measure_cold_and_warm_ms(directory: Path, *arguments: str) -> tuple[float, float]:
    """The first process finds no compiled kernel."""
    start = time.perf_counter()
    _run_infer(directory, *arguments)
    return 1e3 * (time.perf_counter() - start), measure_median_ms(
        partial(_run_infer, directory, *arguments), repeats=3
    )[0]


def _measure_step_and_wait_ms(directory: Path) -> tuple[float, float]:
    """Means. The loader also simulates each scan, which costs more than reading a file."""
    train = f"train={{steps: {STEPS + 1}, batch_size: 4, validations: 1, device: cuda}}"
    end_times: dict[int, float] = {}

    def record_step(step: int, loss: float | None) -> bool:
        end_times[step] = time.perf_counter()
        return step < STEPS  # which stops the run short of its validation

    TrainingRun(RunSettings.parse(load_config("lidarmultinet", [train]), "lidarmultinet"), directory).train(record_step)
    lines = map(json.loads, (directory / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    wait_s = fmean(line["data_wait_s"] for line in lines if line["split"] == "train" and line["step"] > WARM_UP_STEPS)
    return 1e3 * (end_times[STEPS] - end_times[WARM_UP_STEPS]) / (STEPS - WARM_UP_STEPS), 1e3 * wait_s


def run(data: Path | None) -> Iterator[Row]:
    name, scan = next(iter(load_scans(data).items()))
    build_row = partial(Row, peer=None, peer_ms=None)
    for device in ("cpu", "cuda"):
        with TemporaryDirectory() as temporary:
            write_scan((directory := Path(temporary)) / "scan.bin", scan)
            times = (
                _measure_cold_and_warm_ms(directory, "scan.bin", "--device", device)
                if is_device_available(device)
                else (None, None)
            )
            for case, ms in zip(("compiling", "again"), times, strict=True):
                yield build_row(case=f"infer, {name}, {case}", device=device, ours_ms=ms)
            if device == "cpu":
                yield build_row(
                    case="infer --help", device=device, ours_ms=_measure_cold_and_warm_ms(directory, "--help")[1]
                )
                continue
            times = _measure_step_and_wait_ms(directory / "run") if is_device_available(device) else (None, None)
            for case, ms in zip(("a step", "of that, waiting for the loader"), times, strict=True):
                yield build_row(case=f"train lidarmultinet, batch 4, {case}", device=device, ours_ms=ms)
