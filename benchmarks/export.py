"""Exported files in ONNX Runtime with their NumPy preprocessing and postprocessing, beside `Predictor`."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.timing import Row, measure_median_ms
from lidarpan.datasets.simulated import SimulatedStreets
from lidarpan.deploy.onnx_export import export_onnx
from lidarpan.deploy.runtime.model import ExportedModel
from lidarpan.inference.predictor import STARTER_MODEL_PATH, Predictor
from lidarpan.io.scans import read_scan
from lidarpan.models.network import Network
from lidarpan.models.serialization import load_model
from lidarpan.training.api import build_model, load_settings

# An untrained box head passes no score threshold, and the export check needs candidates.
CONFIG_OVERRIDES = {
    "pointpillars": ["model.heads.detection={min_score: 0, max_candidates: 500}"],
    "second": ["model.heads.detection={min_score: 0, max_candidates: 500}"],
    "lidarmultinet": ["model.heads.detection={min_heat: 0, max_candidates: 500}"],
    "minkunet": [],
}


def _build_networks() -> Iterator[tuple[str, Network]]:
    yield "starter", load_model(STARTER_MODEL_PATH)
    for config, overrides in CONFIG_OVERRIDES.items():
        yield f"untrained {config}", build_model(load_settings(config, *overrides))


def run(data: Path | None) -> Iterator[Row]:
    points = (read_scan(min(data.glob("semantickitti/**/*.bin"))) if data else SimulatedStreets("val")[0]).points
    for name, network in _build_networks():
        with TemporaryDirectory() as directory:
            export_onnx(network, Path(directory, "model.onnx"))
            model = ExportedModel(Path(directory, "model.onnx"), thread_count=torch.get_num_threads())
        workloads = partial(model, points), partial(Predictor(network, "cpu"), points)
        ours_ms, peer_ms = measure_median_ms(*workloads, repeats=3, clock=time.process_time)
        case = f"{name} as ONNX, {len(points) / 1e3:,.0f}k points"
        yield Row(case=case, device="cpu", ours_ms=ours_ms, peer="Predictor", peer_ms=peer_ms)
