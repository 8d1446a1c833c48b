"""Models on their papers' grids, untrained: a `Predictor` call, and on a GPU a whole training step of four scans."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count, cycle
from pathlib import Path

import numpy as np
import torch

import lidarpan
from benchmarks.cases import Case, measure_case
from benchmarks.inputs import load_scans, transform_scan
from benchmarks.timing import Row, Workload
from lidarpan.config import load_config
from lidarpan.datasets.opening import open_dataset
from lidarpan.inference.predictor import Predictor
from lidarpan.structures import Sample
from lidarpan.structures.batch import Batch
from lidarpan.training.api import build_model
from lidarpan.training.settings import RunSettings
from lidarpan.training.trainer import Trainer

NUSCENES_GRID = "{low: [-54, -54, -5], high: [54, 54, 3], voxel: [0.075, 0.075, 0.2]}"
REDUCED_GRID = "{low: [-9.6, -9.6, -3], high: [9.6, 9.6, 1], voxel: [0.3, 0.3, 0.25]}"
MODELS = {  # the grid, whether the input is ten sweeps, and the key of the head's threshold
    "lidarmultinet": (NUSCENES_GRID, True, "min_heat"),
    "centerpoint-voxel": (NUSCENES_GRID, True, "min_score"),
    "second": ("{low: [0, -40, -3], high: [70.4, 40, 1], voxel: [0.05, 0.05, 0.1]}", False, "min_score"),
    "pointpillars": ("{low: [0, -39.68, -3], high: [69.12, 39.68, 1], voxel: [0.16, 0.16, 4]}", False, "min_score"),
}
BATCH_SIZE = 4
VARIANT_COUNT = 8
CANDIDATE_COUNT = 500
"""An untrained head detects nothing, so its threshold is set to 0, and this many boxes of each group enter NMS."""


def _build_variants(scan: np.ndarray) -> list[np.ndarray]:
    """Rotated copies with different point counts, so that no two consecutive calls have the same input."""
    step = len(scan) // 400
    return [transform_scan(scan[: len(scan) - step * index], 0.02 * index) for index in range(VARIANT_COUNT)]


def _build_inference(settings: RunSettings, scan: np.ndarray, device: str) -> list[Workload]:
    """From points on the device to all results on the host."""
    predictor = Predictor(build_model(settings), device)
    inputs = cycle([torch.from_numpy(points).to(device) for points in _build_variants(scan)])
    return [lambda: predictor(next(inputs))]


def _build_starter_inference(scan: np.ndarray, device: str) -> list[Workload]:
    """From an array on the host to all results on the host."""
    predictor = lidarpan.load(device=device)
    inputs = cycle([np.ascontiguousarray(points[:, :4]) for points in _build_variants(scan)])
    return [lambda: predictor(next(inputs))]


def _build_camera_inference(scan: np.ndarray, device: str) -> list[Workload]:
    """`bevfusion`, from points and six simulated images of the input size on the host to all results on the host."""
    settings = RunSettings.parse(load_config("bevfusion", [f"data.grid={NUSCENES_GRID}"]), "bevfusion")
    predictor = Predictor(build_model(settings), device)
    cameras = open_dataset(settings.data, "val")[0].cameras
    inputs = cycle([Sample("scan", points, cameras=cameras) for points in _build_variants(scan)])
    assert predictor.network.camera is not None
    image_counts = []
    with predictor.network.camera.backbone.register_forward_pre_hook(
        lambda _, arguments: image_counts.append(len(arguments[0]))
    ):
        predictor(next(inputs))
    assert set(image_counts) == {6}, f"the image backbone received {image_counts} images; expected 6"
    return [lambda: predictor(next(inputs))]


def _build_training_step(settings: RunSettings, scan: np.ndarray, device: str) -> list[Workload]:
    """The labels are a simulated frame's, which cost the same as real ones. Loading is excluded."""
    dataset = open_dataset(settings.data, "train")
    trainer = Trainer(settings.build_model_spec(dataset.info), settings.train, 1000, torch.device(device))
    frame = dataset[0]
    assert frame.semantic is not None and frame.instance is not None
    samples = [
        replace(
            frame,
            points=points,
            semantic=np.resize(frame.semantic, len(points)),
            instance=np.resize(frame.instance, len(points)),
        )
        for points in _build_variants(scan)
    ]
    starts = range(len(samples) - BATCH_SIZE + 1)
    batches = cycle([Batch.from_samples(samples[start : start + BATCH_SIZE]).to(trainer.device) for start in starts])
    steps = count(10)
    return [lambda: trainer.step(next(steps), next(batches))]


def list_cases(data: Path | None, *, reduced: bool = False) -> list[Case]:
    """List the cases on the scans in `data`. With `reduced`, they are one model's on a small grid, on the CPU."""
    inputs = [(name, scan[:: 200 if reduced else 1]) for name, scan in load_scans(data).items()]
    accelerator = "cpu" if reduced else "cuda"
    devices = sorted({"cpu", accelerator})
    cases = []
    for config, (grid, has_sweeps, threshold) in list(MODELS.items())[: 1 if reduced else None]:
        overrides = [
            f"data.grid={REDUCED_GRID if reduced else grid}",
            f"model.heads.detection={{{threshold}: 0, max_candidates: {CANDIDATE_COUNT}}}",
            "model.fusion.min_score=0",
        ]
        settings = RunSettings.parse(load_config(config, overrides), config)
        name, scan = inputs[has_sweeps]
        for device in devices:
            cases.append(
                Case(f"{config}, inference, {name}", device, partial(_build_inference, settings, scan, device))
            )
        build = partial(_build_training_step, settings, scan, accelerator)
        cases.append(Case(f"{config}, training step, batch {BATCH_SIZE}, {name}", accelerator, build))
    if not reduced:
        name, scan = inputs[0]
        for device in devices:
            cases.append(Case(f"starter, inference, {name}", device, partial(_build_starter_inference, scan, device)))
        name, scan = inputs[1]
        build = partial(_build_camera_inference, scan, accelerator)
        cases.append(Case(f"bevfusion, inference, six cameras, {name}", accelerator, build))
    return cases


def run(data: Path | None) -> Iterator[Row]:
    return map(measure_case, list_cases(data))
