"""Regression test of the tiny model's first losses. To regenerate them after an intended change:

python -m tests.training.test_loss_curve
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from lidarpan.training.loop import TrainingRun
from tests.support import builders

EXPECTED_CURVE_PATH = Path(__file__).parents[1] / "stored" / "loss_curve.json"


def compute_loss_curve(directory):
    """Train in `directory`, and return each task's mean loss over every ten steps."""
    TrainingRun(
        builders.build_settings("train={steps: 30, validations: 1, device: cpu, balancer: uncertainty}"), directory
    ).train()
    lines = [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]
    tasks = [name for name in lines[0] if name.endswith("/loss") and name != "refinement/loss"]  # NMS makes it unstable
    return {name: [round(line[name], 4) for line in lines if line["split"] == "train"] for name in tasks}


def test_loss_curve_matches_stored_values(tmp_path):
    """Rounding grows from step to step: another instruction set moved the first mean by 0.3%, later ones by 1.7%."""
    actual = compute_loss_curve(tmp_path)
    for name, expected in json.loads(EXPECTED_CURVE_PATH.read_text()).items():
        assert actual[name][0] == pytest.approx(expected[0], rel=0.01), name
        assert actual[name] == pytest.approx(expected, rel=0.04), name


if __name__ == "__main__":
    with TemporaryDirectory() as output_directory:
        EXPECTED_CURVE_PATH.write_text(json.dumps(compute_loss_curve(Path(output_directory)), indent=1) + "\n")
