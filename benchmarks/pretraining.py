"""Measures CALICO pre-training against training from scratch with a tenth of the labels, on simulated streets.

    python -m benchmarks.pretraining --json pretraining.json

For each seed, a very small pillar network is pre-trained on all frames without labels. It is then fine-tuned on the
first tenth of them, and the same network is trained from scratch with the same seed and schedule.
"""

import argparse
import json
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory

from lidarpan.config import load_config
from lidarpan.datasets.base import Dataset, Split
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.datasets.source import Source
from lidarpan.structures import Sample
from lidarpan.training.loop import TrainingRun
from lidarpan.training.settings import RunSettings

SIMULATOR = SimulatorSettings(beams=32, columns=512, scene_frames=1, train_frames=300, val_frames=100)
LABELED_FRAME_COUNT = SIMULATOR.train_frames // 10
MAX_RANGE = 19.2
METRICS = ("detection/mAP", "semantic/mIoU")
SHARED_OVERRIDES = (
    f"data.grid={{low: [-{MAX_RANGE}, -{MAX_RANGE}, -3], high: [{MAX_RANGE}, {MAX_RANGE}, 5], voxel: [0.4, 0.4, 8]}}",
    "model.encoder.widths=[16]",
    "model.neck={widths: [24, 48], depths: [2, 2], strides: [2, 2], up_widths: [16, 16], out_stride: 2}",
    "train={batch_size: 2, optimizer: muon, learning_rate: 0.012, warmup: 0.1, frozen_norms: 0.2, validations: 1}",
)
PRETRAINING_OVERRIDES = (
    "data.sources={type: 'benchmarks.pretraining:UnlabeledStreets'}",
    "model.heads={detection: null, contrast: {type: region_contrast, width: 32}}",
    "augment.regions={region_keypoints: 192, background_keypoints: 192}",
    "train.validations=0",
)
SUPERVISED_OVERRIDES = (
    "data.sources={type: 'benchmarks.pretraining:LabeledStreets'}",
    "model.heads={detection: {type: center, width: 16}, semantic: {type: bev_semantic, width: 16, class_balance: 0.5}}",
)


@cache
def simulate_frame(split: Split, index: int) -> Sample:
    """Return frame `index` of `split`, without its map and without the points and boxes outside the grid."""
    sample = SimulatedStreets(split, SIMULATOR)[index]
    assert sample.boxes is not None
    boxes = sample.boxes[abs(sample.boxes.center[:, :2]).max(1) < MAX_RANGE]
    point_indices = (abs(sample.points[:, :2]).max(1) < MAX_RANGE).nonzero()[0]
    return replace(sample.select_points(point_indices), boxes=boxes, bev=None)


class LabeledStreets(Dataset):
    """The first tenth of the training frames, or all validation frames."""

    def __init__(self, source: Source, split: Split) -> None:
        self.split = split
        self.info = replace(SimulatedStreets(split).info, labels=frozenset({"boxes", "semantic", "instance"}))

    def __len__(self) -> int:
        return LABELED_FRAME_COUNT if self.split == "train" else SIMULATOR.val_frames

    def __getitem__(self, index: int) -> Sample:
        return simulate_frame(self.split, index)


class UnlabeledStreets(Dataset):
    """The points of all training frames."""

    def __init__(self, source: Source, split: Split) -> None:
        self.info = replace(SimulatedStreets(split).info, labels=frozenset())

    def __len__(self) -> int:
        return SIMULATOR.train_frames

    def __getitem__(self, index: int) -> Sample:
        sample = simulate_frame("train", index)
        return Sample(sample.name, sample.points)


def train_model(output_directory: Path, *overrides: str) -> dict[str, float]:
    """Train in `output_directory` with `overrides`. Returns the last log record, and the CPU time as "cpu_s"."""
    start_time = time.process_time()
    settings = RunSettings.parse(load_config("centerpoint-pillar", [*SHARED_OVERRIDES, *overrides]), "benchmark")
    run = TrainingRun(settings, output_directory)
    run.train()
    last_record = json.loads(run.run_directory.metrics_path.read_text().splitlines()[-1])
    return last_record | {"cpu_s": time.process_time() - start_time}


def measure_seed(seed: int, pretraining_steps: int, supervised_steps: int) -> dict[str, dict[str, float]]:
    """Return the last log record of each run with `seed`: one of `pretraining_steps`, two of `supervised_steps`."""
    pretraining = (*PRETRAINING_OVERRIDES, f"train={{seed: {seed}, steps: {pretraining_steps}}}")
    supervised = (*SUPERVISED_OVERRIDES, f"train={{seed: {seed}, steps: {supervised_steps}}}")
    with TemporaryDirectory() as directory:
        initialization = f"train.init={Path(directory, 'pretraining', 'last.safetensors')}"
        runs = {"scratch": supervised, "pretraining": pretraining, "pretrained": (*supervised, initialization)}
        return {name: train_model(Path(directory, name), *overrides) for name, overrides in runs.items()}


def print_summary(results: list[dict[str, dict[str, float]]]) -> None:
    """Print a Markdown table of the scores in `results`, one for each seed, and of their paired differences."""
    print("| Score | Initialization | Each seed | Mean ± standard deviation |\n|---|---|---|---|")
    for metric in METRICS:
        rows = {name: [result[name][metric] for result in results] for name in ("scratch", "pretrained")}
        rows["difference"] = [after - before for before, after in zip(*rows.values(), strict=True)]
        for name, values in rows.items():
            spread = f" ± {stdev(values):.3f}" if len(values) > 1 else ""
            listed_values = ", ".join(f"{value:.3f}" for value in values)
            print(f"| `{metric}` | {name} | {listed_values} | {fmean(values):.3f}{spread} |")
    for name in results[0]:
        print(f"{name}: {fmean(result[name]['cpu_s'] for result in results):.0f} CPU seconds per run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--pretraining-steps", type=int, default=500)
    parser.add_argument("--supervised-steps", type=int, default=250)
    parser.add_argument("--json", type=Path, help="Write each run's last log record to this file, after each seed.")
    arguments = parser.parse_args()
    results = []
    for seed in arguments.seeds:
        results.append(measure_seed(seed, arguments.pretraining_steps, arguments.supervised_steps))
        if arguments.json:
            arguments.json.write_text(json.dumps(dict(zip(arguments.seeds, results, strict=False)), indent=1) + "\n")
    print_summary(results)


if __name__ == "__main__":
    main()
