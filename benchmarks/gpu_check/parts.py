"""The parts of the check. Each is a command that stores a JSON result, and exits non-zero if it fails."""

import json
import math
import os
import time
import traceback
from importlib import import_module
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import typer

import lidarpan
from benchmarks.cases import Case, measure_case, profile_host, profile_kernels, warm_up_case
from benchmarks.family import REDUCED_GRID
from benchmarks.gpu_check.runner import RESULT_VARIABLE
from benchmarks.inputs import load_scans
from lidarpan.config import load_config
from lidarpan.inference.ground import SensorPose
from lidarpan.structures import Boxes
from lidarpan.training.loop import TrainingRun
from lidarpan.training.settings import RunSettings
from lidarpan.utils.filesystem import write_atomically

MIN_LABEL_AGREEMENT = 0.995
MAX_BEV_DIFFERENCE = 0.05
MAX_CENTER_DISTANCE_M = 0.1
MAX_HEIGHT_DIFFERENCE_M = 1e-3
CONFIDENT_SCORE = 0.4
"""Well above the default threshold, so that float16 rounding cannot remove such a box."""
TRAINING_STEPS = 50
PROFILE_ENTRIES = 80

app = typer.Typer(pretty_exceptions_enable=False)


def _store_result(result: Any) -> None:
    with write_atomically(Path(os.environ[RESULT_VARIABLE])) as path:
        path.write_text(json.dumps(result), encoding="utf-8")


def list_suite_cases(suite: str, device: str, data: Path | None) -> list[Case]:
    """List the cases of the benchmark `suite` for `device`, on the scans in `data`. The CPU gets reduced ones."""
    cases = import_module(f"benchmarks.{suite}").list_cases(data, reduced=device == "cpu")
    return [case for case in cases if case.device == device]


def _compute_max_center_distance(boxes: Boxes, others: Boxes) -> float:
    """The largest distance from a confident box to the nearest of `others` with its class."""
    assert boxes.score is not None
    confident = boxes[boxes.score >= CONFIDENT_SCORE]
    distances = np.linalg.norm(confident.center[:, None] - others.center, axis=2)
    same_class = confident.label[:, None] == others.label
    return float(distances.min(axis=1, where=same_class, initial=math.inf).max(initial=0))


@app.command()
def compare_devices(device: str, data: Path | None = None) -> None:
    """Compare the starter's results on `device` with the CPU's, on the scans in `data`.

    The estimated heights are compared separately from the other results, for which both devices get one level pose.
    Otherwise rounding in the rotation moves points between voxels, which changes the map around an isolated point.
    """
    reference = lidarpan.load(device="cpu")
    predictor = lidarpan.load(device=device)
    rows = []
    for name, scan in load_scans(data).items():
        points = scan[:: 20 if device == "cpu" else 1, :4]
        sensors = [lidarpan.load(device=kind)(points).sensor for kind in ("cpu", device)]
        heights = [sensor.height for sensor in sensors if sensor]
        pose = SensorPose(round(heights[0], 2))
        expected = reference(points, sensor_pose=pose)
        for mode in ("eager",) if device == "cpu" else ("eager", "captured", "replayed"):
            actual = predictor(points, sensor_pose=pose)
            assert actual.boxes is not None and actual.bev is not None and expected.boxes is not None
            distances = map(
                _compute_max_center_distance, (actual.boxes, expected.boxes), (expected.boxes, actual.boxes)
            )
            row: dict[str, Any] = {
                "scan": f"{name}, {mode}",
                "height_difference_m": abs(heights[0] - heights[1]),
                "label_agreement": float(np.mean(actual.semantic == expected.semantic)),
                "bev_difference": float(np.abs(actual.bev - expected.bev).max()),
                "center_distance_m": max(distances),
                "box_counts": [len(actual.boxes), len(expected.boxes)],
            }
            rows.append(row)
    _store_result(rows)
    for row in rows:
        assert row["height_difference_m"] <= MAX_HEIGHT_DIFFERENCE_M, row
        assert row["label_agreement"] >= MIN_LABEL_AGREEMENT, row
        assert row["bev_difference"] <= MAX_BEV_DIFFERENCE, row
        assert row["center_distance_m"] <= MAX_CENTER_DISTANCE_M, row


@app.command()
def train_model(device: str, data: Path | None = None) -> None:
    """Train `lidarmultinet` on `device` through the loader, on simulated streets whatever `data` is."""
    steps = TRAINING_STEPS
    overrides = ["train.batch_size=4", "train.validations=1", "train.validation_frames=4", f"train.device={device}"]
    if device == "cpu":
        steps = 2
        overrides += ["train.batch_size=1", f"data.grid={REDUCED_GRID}", "data.simulator={beams: 16, columns: 128}"]
    settings = RunSettings.parse(load_config("lidarmultinet", [*overrides, f"train.steps={steps}"]), "lidarmultinet")
    end_times = [time.perf_counter()]

    def record_step(step: int, loss: float | None) -> bool:
        end_times.append(time.perf_counter())
        return True

    with TemporaryDirectory() as directory:
        TrainingRun(settings, Path(directory)).train(record_step)
        log = list(map(json.loads, Path(directory, "metrics.jsonl").read_text(encoding="utf-8").splitlines()))
    entries = [entry for entry in log if entry["split"] == "train"]
    losses = [entry["loss"] for entry in entries]
    _store_result(
        {
            "first_step_s": end_times[1] - end_times[0],
            "step_ms": 1e3 * float(np.diff(end_times)[steps // 2 :].mean()),
            "loader_wait_ms": 1e3 * fmean(entry["data_wait_s"] for entry in entries[len(entries) // 2 :]),
            "losses": losses,
        }
    )
    assert not any(entry.get("skipped") for entry in entries), "steps with non-finite values were skipped"
    assert len(losses) == 1 or losses[-1] < losses[0], f"the loss did not fall: {losses}"


@app.command()
def compile_case(suite: str, index: int, device: str, data: Path | None = None) -> None:
    """Fill the kernel cache for case `index` of `suite` on `device`, with the scans in `data`."""
    warm_up_case(list_suite_cases(suite, device, data)[index])


@app.command()
def measure_suite(suite: str, device: str, data: Path | None = None) -> None:
    """Time, then profile, each case of `suite` on `device`, with the scans in `data`. A failing case stops no other."""
    cases = list_suite_cases(suite, device, data)
    rows: dict[str, dict[str, Any]] = {}
    has_failed = False

    def profile_case(case: Case) -> dict[str, Any]:
        workload = warm_up_case(case)[0]
        host = profile_host(workload)
        kernels = profile_kernels(workload, device)
        return {
            "kernel_ms": sum(entry["ms"] for entry in kernels),
            "kernel_count": sum(entry["calls"] for entry in kernels),
            "kernels": kernels[:PROFILE_ENTRIES],
            "host": host[:PROFILE_ENTRIES],
        }

    for measure in (lambda case: measure_case(case, cpu_repeats=1), profile_case):
        for case in cases:
            try:
                rows.setdefault(case.name, {}).update(measure(case))
            except Exception:
                traceback.print_exc()
                has_failed = True
            torch.cuda.empty_cache()
            _store_result([row for row in rows.values() if "case" in row])
    raise typer.Exit(has_failed)


if __name__ == "__main__":
    app()
