"""The metrics on perturbed ground truth, beside nuscenes-devkit where its environment is set up.

Both sides run on one thread, and are timed by the CPU time that they take.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.timing import Row
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.official import score_saved, scorer_for, submission_for
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.metrics.detection import DetectionAP
from lidarpan.metrics.waymo import WaymoAP, WaymoFrame
from lidarpan.structures import Boxes, Prediction, Sample, Taxonomy

ROOT = Path(__file__).resolve().parents[1]
DEVKIT = ROOT / ".venv-nuscenes" / "bin" / "python"
KITTI_FRAMES = 7481

Frames = list[tuple[int, Sample, Prediction]]


def run_devkit(task: str, data: Path, submission: Path) -> dict[str, float]:
    command = [DEVKIT, ROOT / "tests" / "oracles" / "nuscenes_official.py", task, data, submission]
    return json.loads(
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1]
    )


def perturb_boxes(ground_truth: Boxes, class_count: int, count: int, rng: np.random.Generator) -> Boxes:
    """Return `count` noisy copies of `ground_truth`, scored by accuracy. Some are flipped or misclassified."""
    boxes = ground_truth[rng.integers(len(ground_truth), size=count) if len(ground_truth) else slice(0)]
    count = len(boxes)
    quality = rng.random(len(boxes)) ** 3
    noise = rng.normal(size=(count, 7)) * (1.02 - quality[:, None])
    geometry = boxes.geometry + noise * [1, 1, 0.2, 0, 0, 0, 0.3]
    geometry[:, 3:6] *= np.exp(0.15 * noise[:, 3:6])
    geometry[:, 6] += np.pi * (rng.random(count) < 0.1)
    label = np.where((boxes.label < 0) | (rng.random(count) < 0.1), rng.integers(class_count, size=count), boxes.label)
    velocity = None if boxes.velocity is None else (boxes.velocity + rng.normal(0, 0.2, (count, 2))).astype(np.float32)
    score = np.round(quality * rng.uniform(0.6, 1, count), 2).astype(np.float32)
    return Boxes(geometry.astype(np.float32), label, score, velocity)[np.argsort(-score, kind="stable")]


def perturb_labels(sample: Sample, taxonomy: Taxonomy, box_count: int, seed: int) -> Prediction:
    """Return a noisy prediction, with `box_count` boxes, of every task that `sample` has labels for."""
    rng = np.random.default_rng(seed)
    prediction = Prediction(taxonomy)
    if sample.boxes is not None:
        prediction = replace(prediction, boxes=perturb_boxes(sample.boxes, len(taxonomy.box_classes), box_count, rng))
    if sample.semantic is not None and sample.instance is not None:
        point_count = len(sample.points)
        error_mask = np.repeat(rng.random(point_count // 7 + 1) < 0.15, 7)[:point_count] | (sample.semantic < 0)
        random_labels = np.repeat(rng.integers(len(taxonomy.classes), size=point_count // 300 + 1), 300)[:point_count]
        semantic = np.where(error_mask, random_labels, sample.semantic).astype(np.int32)
        # Merge some neighboring instances, and split others.
        instance = (sample.instance * 4 + 3) // 5 + 1000 * (sample.instance % 3 == 1) * (np.arange(point_count) % 3)
        prediction = replace(prediction, semantic=semantic, instance=instance.astype(np.int32))
    if sample.bev is not None:
        bev = rng.random((len(taxonomy.map_layers), 180, 180), np.float32)
        prediction = replace(prediction, bev=bev, bev_extent=(-54.0, 54.0, -54.0, 54.0))
    return prediction


def build_perturbed_frames(dataset: Dataset, box_count: int) -> Frames:
    samples = enumerate(dataset[index] for index in range(len(dataset)))
    return [
        (index, sample, perturb_labels(sample, dataset.info.taxonomy, box_count, index)) for index, sample in samples
    ]


def write_submission(dataset: Dataset, frames: Frames, directory: Path) -> list[Path]:
    submission = submission_for(dataset, directory)
    for frame in frames:
        submission.add(*frame)
    return submission.finish()


def score_frames(dataset: Dataset, frames: Frames) -> dict[str, float]:
    scorer = scorer_for(dataset)
    for frame in frames:
        scorer.update(*frame)
    return scorer.compute()


def _measure_row(case: str, workload: Callable[[], object], peer: Callable[[], dict[str, float]] | None = None) -> Row:
    times = []
    for _ in range(3):
        start = time.process_time()
        workload()
        times.append(1e3 * (time.process_time() - start))
    peer_ms = 1e3 * peer()["seconds"] if peer and DEVKIT.exists() else None
    return Row(case=case, device="cpu", ours_ms=min(times), peer="nuscenes-devkit" if peer else None, peer_ms=peer_ms)


def _measure_nuscenes(root: Path, temporary_directory: Path) -> Row:
    settings = DataSettings.parse({"sources": root, "sweeps": 1}, root)
    dataset = open_dataset(settings, "val")
    file = write_submission(dataset, build_perturbed_frames(dataset, 500), temporary_directory)[0]
    return _measure_row(
        f"nuScenes detection from a file, {len(dataset)} frames of 500 boxes",
        lambda: score_saved(settings, "val", file).compute(),
        lambda: run_devkit("detection", root, file),
    )


def _measure_semantickitti(root: Path, temporary_directory: Path) -> Row:
    dataset = open_dataset(DataSettings.parse({"sources": root}, root), "val")
    frames = [
        (index, replace(sample, bev=None), prediction)
        for index, sample, prediction in build_perturbed_frames(dataset, 0)
    ]
    write_submission(dataset, frames, temporary_directory)
    case = f"SemanticKITTI mIoU and PQ, {len(dataset)} frames"
    return _measure_row(
        case, lambda: score_frames(dataset, frames), lambda: run_devkit("semantickitti", root, temporary_directory)
    )


def _measure_kitti(root: Path, temporary_directory: Path) -> Row:
    dataset = open_dataset(DataSettings.parse({"sources": root}, root), "val")
    (results,) = write_submission(dataset, build_perturbed_frames(dataset, 20), temporary_directory)
    files = sorted(results.iterdir())
    names = [f"{frame:06}" for frame in range(KITTI_FRAMES)]
    for directory in ("ImageSets", "label_2", "results"):
        (temporary_directory / directory).mkdir()
    (temporary_directory / "ImageSets" / "val.txt").write_text("\n".join(names))
    for frame, name in enumerate(names):
        file = files[frame % len(files)]
        (temporary_directory / "results" / f"{name}.txt").hardlink_to(file)
        (temporary_directory / "label_2" / f"{name}.txt").write_bytes(
            (root / "training" / "label_2" / file.name).read_bytes()
        )
    settings = DataSettings.parse({"sources": temporary_directory}, root)
    case = f"KITTI from files, {KITTI_FRAMES:,} frames of 20 boxes"
    return _measure_row(case, lambda: score_saved(settings, "val", temporary_directory / "results").compute())


def _measure_waymo() -> Row:
    rng = np.random.default_rng(0)
    geometry = rng.uniform([-75, -75, 0, 1, 1, 1.5, -3], [75, 75, 1, 5, 2, 2, 3], (100, 7))
    ground_truth = Boxes(geometry, rng.integers(4, size=100))
    predictions = [perturb_boxes(ground_truth, 4, 500, rng) for _ in range(100)]

    def compute_metrics() -> dict[str, float]:
        metric = WaymoAP()
        for boxes in predictions:
            metric.add_frame(WaymoFrame(ground_truth, np.arange(100) % 5 == 0, boxes, np.zeros(500, bool)))
        return metric.compute()

    return _measure_row("Waymo AP and APH, 100 frames of 500 boxes", compute_metrics)


def generate_parking_lot(count: int) -> tuple[Sample, Prediction]:
    """Return `count` ground-truth boxes of three classes, some ignored, at one per 25 m², and as many predictions."""
    rng = np.random.default_rng(0)
    half_size = 2.5 * count**0.5
    geometry = rng.uniform(
        [-half_size, -half_size, 0, 0.5, 0.5, 1.5, -3], [half_size, half_size, 1, 5, 2, 2, 3], (count, 7)
    )
    ground_truth = Boxes(geometry.astype(np.float32), rng.integers(-1, 3, size=count))
    prediction = Prediction(Taxonomy(things=("a", "b", "c")), perturb_boxes(ground_truth, 3, count, rng))
    return Sample("", np.zeros((0, 5), np.float32), boxes=ground_truth), prediction


def _measure_box_matching(count: int) -> Row:
    sample, prediction = generate_parking_lot(count)
    case = f"default box matching, a frame of {count:,} boxes"
    return _measure_row(case, lambda: DetectionAP(prediction.box_names).update(0, sample, prediction))


def run(data: Path | None) -> list[Row]:
    """Measure on generated data, and on any of `nuscenes`, `semantickitti` and `kitti` in the directory `data`."""
    dataset = open_dataset(DataSettings(), "val")
    sample = dataset[0]
    frames = [(0, sample, perturb_labels(sample, dataset.info.taxonomy, 200, seed)) for seed in range(20)]
    rows = [
        _measure_row(
            f"default metrics, all tasks, 20 frames of {len(sample.points):,} points",
            lambda: score_frames(dataset, frames),
        ),
        *map(_measure_box_matching, (500, 3_000, 30_000)),
        _measure_waymo(),
    ]
    for name, case in {
        "nuscenes": _measure_nuscenes,
        "semantickitti": _measure_semantickitti,
        "kitti": _measure_kitti,
    }.items():
        if data is not None and (data / name).is_dir():
            with tempfile.TemporaryDirectory() as temporary_directory:
                rows.append(case(data / name, Path(temporary_directory)))
    return rows
