"""Runs the example scripts end to end, with fewer steps and a smaller grid."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings

SMALL_OVERRIDES = ("train.steps=100", "train.batch_size=1", "data.grid={low: [-32, -16, -3.2], high: [32, 16, 4]}")


def run_example(example, working_directory, *overrides):
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [Path(__file__).parents[1] / "examples" / example / "run.sh", *SMALL_OVERRIDES, *overrides]
    process = subprocess.run(
        command, cwd=working_directory, env=os.environ | {"PATH": search_path}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_two_new_classes_example_learns_new_classes(tmp_path):
    assert "New outputs: low_vehicle, tall_vehicle" in run_example("two_new_classes", tmp_path)
    assert json.loads((tmp_path / "scores.json").read_text())["detection/low_vehicle/AP_center"] > 0.2


def test_own_head_example_writes_learned_output_to_result_file(tmp_path):
    run_example("own_head", tmp_path)
    result = np.load(tmp_path / "results/street.npz")
    sample = SimulatedStreets("val", SimulatorSettings(beams=32))[0]
    thing_mask = sample.instance > 0
    expected_heights = sample.boxes.size[sample.instance[thing_mask] - 1, 2]
    assert np.nanmedian(np.abs(result["object_height"][thing_mask] - expected_heights)) < 0.7


def read_run_log(working_directory):
    return [json.loads(line) for line in (working_directory / "run/metrics.jsonl").read_text().splitlines()]


def test_own_loop_example_reduces_loss_and_saves_model(tmp_path):
    output = run_example("own_loop", tmp_path, "train.steps=20", "data.simulator={beams: 16, columns: 512}")
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert len(losses) == 20
    assert np.mean(losses[-5:]) < 0.8 * losses[0]
    assert "point labels" in output


def test_own_backbone_example_reduces_loss(tmp_path):
    run_example("own_backbone", tmp_path, "train.steps=80", "data.simulator={beams: 16, columns: 512}")
    losses = [entry["loss"] for entry in read_run_log(tmp_path) if entry["split"] == "train"]
    assert losses[-1] < 0.8 * losses[0]


def test_own_dataset_example_learns_its_classes(tmp_path):
    run_example("own_dataset", tmp_path, "train.steps=60", "data.grid={low: [-12.8, -12.8, -3], high: [12.8, 12.8, 1]}")
    assert read_run_log(tmp_path)[-1]["semantic/crate/IoU"] > 0.7
