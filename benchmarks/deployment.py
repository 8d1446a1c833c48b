"""Measures export, INT8 and compression of a model: `python -m benchmarks.deployment DATA [--model FILE]`.

It runs one process of one thread at a time, and reports CPU times.
"""

import logging
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import lidarpan
from benchmarks.starter import SUITES, open_validation_set
from benchmarks.timing import measure_median_ms, measure_peak_mib
from lidarpan.cli.memory import configure_allocator
from lidarpan.cli.terminal import print_table
from lidarpan.datasets.opening import DataSettings
from lidarpan.deploy.compression.layers import count_sample_flops
from lidarpan.deploy.exported_predictor import ExportedPredictor
from lidarpan.deploy.onnx_export import export_onnx
from lidarpan.deploy.onnx_quantization import quantize_onnx, read_calibration_scans
from lidarpan.deploy.runtime.model import ExportedModel
from lidarpan.inference.predictor import resolve_model_path
from lidarpan.structures import Sample, Scan

type Metrics = dict[str, float]

SCORED_SUITES = ("semantickitti", "kitti", "nuscenes")
SCAN_FRACTIONS = (1 / 16, 1 / 4, 1)


def build_training_data(data_directory: Path) -> DataSettings:
    """Return the sources in `data_directory` whose training splits calibrate and distill, and the simulator."""
    nuscenes = {"path": data_directory / "nuscenes", "train_scenes": "scene-0523", "val_scenes": "scene-0916"}
    sources = [data_directory / "semantickitti", nuscenes, data_directory / "kitti", data_directory / "pandaset"]
    return DataSettings.parse({"sources": [*sources, "simulated"]}, "the benchmark")


def _read_timed_scan(model_path: Path, data_directory: Path) -> np.ndarray:
    return open_validation_set(lidarpan.load(model_path, device="cpu"), data_directory, "semantickitti")[0].points


def compute_scores(predictor: Any, data_directory: Path) -> Metrics:
    """Return the model card's scores of `predictor` on the datasets in `data_directory`."""
    return {name: value for suite in SCORED_SUITES for name, value in SUITES[suite](predictor, data_directory)}


def run_compression(model_path: Path, data_directory: Path, output_directory: Path, **options: Any) -> Metrics:
    """Compress `model_path` with `options` into `output_directory`. Returns its time."""
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    configure_allocator()
    start_time = time.process_time()
    network = lidarpan.load_model(model_path)
    compressed = lidarpan.compress_model(network, build_training_data(data_directory), device="cpu", **options)
    lidarpan.save_model(compressed, output_directory / "compressed.safetensors")
    return {"compression, s": time.process_time() - start_time}


def run_exports(model_path: Path, data_directory: Path, output_directory: Path) -> Metrics:
    """Export `model_path` in three forms into `output_directory`. Returns their times."""
    configure_allocator()
    network = lidarpan.load_model(model_path)
    scans = [Scan(_read_timed_scan(model_path, data_directory))]
    calibration_scans = read_calibration_scans(build_training_data(data_directory), network.spec)
    dynamic_path, static_path, int8_path = (output_directory / f"{name}.onnx" for name in ("dynamic", "static", "int8"))
    tasks: dict[str, Callable[[], object]] = {
        "dynamic export, s": partial(export_onnx, network, dynamic_path, scans),
        "static export, s": partial(export_onnx, network, static_path, scans, static_shapes=True),
        "quantization, s": partial(quantize_onnx, dynamic_path, int8_path, network.spec, calibration_scans),
    }
    costs = {}
    for name, run_task in tasks.items():
        start_time = time.process_time()
        run_task()
        costs[name] = time.process_time() - start_time
    return costs


def measure_scores(model_path: Path, data_directory: Path, output_directory: Path) -> list[list[str]]:
    """Return a row for each score: that of `model_path`, and of its INT8 and compressed forms in `output_directory`."""
    configure_allocator()
    original = lidarpan.load(model_path, device="cpu")
    quantized = ExportedPredictor(output_directory / "int8.onnx", original.spec)
    compressed = lidarpan.load(output_directory / "compressed.safetensors", device="cpu")
    scores = [compute_scores(predictor, data_directory) for predictor in (original, quantized, compressed)]
    return [[name, *(f"{values[name]:.3f}" for values in scores)] for name in scores[0]]


def measure_runtimes(model_path: Path, data_directory: Path, output_directory: Path) -> list[list[str]]:
    """Return a row for `model_path` and each of its forms in `output_directory`: size, time and agreement."""
    points = _read_timed_scan(model_path, data_directory)
    forms: dict[str, tuple[Path, Any]] = {
        "Predictor": (model_path, None),
        "Predictor, compressed": (output_directory / "compressed.safetensors", None),
        "ONNX Runtime": (output_directory / "dynamic.onnx", "onnxruntime"),
        "ONNX Runtime, INT8": (output_directory / "int8.onnx", "onnxruntime"),
        "ONNX Runtime, static": (output_directory / "static.onnx", "onnxruntime"),
    }
    if find_spec("openvino"):
        forms["OpenVINO, static"] = output_directory / "static.onnx", "openvino"
    configure_allocator()
    workloads: list[Any] = [
        partial(ExportedModel(path, backend, 1) if backend else lidarpan.load(path, device="cpu"), points)
        for path, backend in forms.values()
    ]
    results = [workload() for workload in workloads]
    times_ms = measure_median_ms(*workloads, repeats=5, clock=time.process_time)
    expected = results[0]
    rows = []
    for (name, (path, backend)), result, time_ms in zip(forms.items(), results, times_ms, strict=True):
        flops = None if backend else count_sample_flops(lidarpan.load_model(path).eval(), Sample("scan", points))
        distances = np.linalg.norm(expected.boxes.geometry[:, None, :6] - result.boxes.geometry[:, :6], axis=2)
        rows.append(
            [
                name,
                f"{path.stat().st_size / 1e6:.1f}",
                "" if flops is None else f"{flops / 1e9:.2f}",
                f"{time_ms:,.0f}",
                f"{time_ms / times_ms[0]:.2f}",
                f"{(result.semantic == expected.semantic).mean():.2%}",
                f"{(distances < 0.01).any(axis=1).sum()} of {len(expected.boxes)}",
            ]
        )
    return rows


def measure_speedup(model_path: Path, data_directory: Path, output_directory: Path) -> list[list[str]]:
    """Return a row with the times of `model_path` and of its compressed form in `output_directory`, and their ratio.

    Only those two alternate, so that neither runs after another runtime.
    """
    configure_allocator()
    points = _read_timed_scan(model_path, data_directory)
    paths = model_path, output_directory / "compressed.safetensors"
    workloads = [partial(lidarpan.load(path, device="cpu"), points) for path in paths]
    original_ms, compressed_ms = measure_median_ms(*workloads, repeats=25, clock=time.process_time)
    return [[f"{original_ms:,.0f}", f"{compressed_ms:,.0f}", f"{original_ms / compressed_ms:.2f}"]]


def measure_memory(model_path: Path, data_directory: Path, output_directory: Path) -> list[list[str]]:
    """Return the peak memory that a first call of the dynamic export of `model_path` adds, on sectors of a scan."""
    points = _read_timed_scan(model_path, data_directory)
    voxel_size = lidarpan.load_model(model_path).spec.grid.voxel
    rows = []
    for fraction in SCAN_FRACTIONS:
        sector = points[np.abs(np.arctan2(points[:, 1], points[:, 0])) <= fraction * np.pi]
        model = ExportedModel(output_directory / "dynamic.onnx", thread_count=1)
        peak_mib = measure_peak_mib(partial(model, sector), "cpu")[1]
        voxel_count = len(np.unique(sector[:, :3] // voxel_size, axis=0))
        rows.append([f"{len(sector):,}", f"{voxel_count:,}", f"{peak_mib:,.0f}"])
    return rows


def main(
    data: Annotated[Path, typer.Argument(exists=True, help="Holds kitti/, nuscenes/, pandaset/ and semantickitti/.")],
    model: Path | None = None,
    out: Annotated[Path, typer.Option(help="A directory for the models.")] = Path("runs/deployment"),
    flops: float = 0.5,
    steps: int | None = None,
    compressed: Annotated[Path | None, typer.Option(exists=True, help="Measure this instead of compressing.")] = None,
) -> None:
    """Print the figures of docs/export.md and docs/compression.md."""
    out.mkdir(parents=True, exist_ok=True)
    paths = resolve_model_path(model), data, out
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        costs = pool.submit(run_exports, *paths).result()
        if compressed is None:
            costs |= pool.submit(run_compression, *paths, flops=flops, steps=steps).result()
        elif compressed.resolve() != (out / "compressed.safetensors").resolve():
            shutil.copyfile(compressed, out / "compressed.safetensors")
        print_table(["step", "CPU time"], ([name, f"{seconds:.0f}"] for name, seconds in costs.items()))
        print_table(["points", "voxels", "peak MiB"], pool.submit(measure_memory, *paths).result())
        headers = ["form", "MB", "GFLOPs", "ms", "time ratio", "same labels", "boxes within 1 cm"]
        print_table(headers, pool.submit(measure_runtimes, *paths).result())
        print_table(["original, ms", "compressed, ms", "speedup"], pool.submit(measure_speedup, *paths).result())
        print_table(["metric", "original", "INT8", "compressed"], pool.submit(measure_scores, *paths).result())


if __name__ == "__main__":
    typer.run(main)
