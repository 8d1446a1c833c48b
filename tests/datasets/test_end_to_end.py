"""Runs the train, evaluate and submission commands on a synthetic dataset of each layout."""

import json
from pathlib import Path

import pytest

from lidarpan.datasets import caching
from tests.support import synthetic_datasets as synthetic
from tests.support.synthetic_argoverse2 import write_argoverse2
from tests.support.synthetic_lyft import write_lyft
from tests.support.synthetic_waymo import generate_segment, write_v1_segment, write_v2_segment

GRID_OVERRIDE = "data.grid={low: [-25.6, -25.6, -3.2], high: [25.6, 25.6, 3.2], voxel: [0.8, 0.8, 0.4]}"
POINT_METRICS = ["semantic/mIoU", "panoptic/PQ"]
BOX_METRICS = ["detection/mAP"]
MAP_METRICS = ["bev/mIoU"]
WAYMO_METRICS = ["waymo/vehicle/L2/APH", "waymo/mIoU"]


def build_waymo_writer(write_segment):
    def write_sources(root):
        for seed, split in enumerate(["training", "validation"]):
            write_segment(root / split, f"{seed}_0", *generate_segment(seed, 2))
        return [root]

    return write_sources


# Source writer, sweep count, generic metrics, and official metrics that the submission files must reproduce.
CASES = {
    "nuscenes": (
        lambda root: [synthetic.write_nuscenes(root, extras=["lidarseg", "panoptic", "map"], keyframes=2)],
        10,
        [*POINT_METRICS, *BOX_METRICS, *MAP_METRICS, "nuscenes/map_mIoU"],
        ["nuscenes/NDS", "nuscenes/mIoU", "nuscenes/PQ"],
    ),
    "semantickitti": (
        lambda root: [synthetic.write_semantickitti(root)],
        3,
        POINT_METRICS + MAP_METRICS,
        ["semantickitti/mIoU", "semantickitti/PQ"],
    ),
    "kitti": (lambda root: [synthetic.write_kitti(root, frame_count=4)], 1, BOX_METRICS, ["kitti/car/3d/moderate"]),
    "kitti_tracking": (lambda root: [synthetic.write_kitti_tracking(root)], 2, BOX_METRICS, []),
    "folder": (
        lambda root: [synthetic.write_folder_dataset(root, point_labels=True)],
        1,
        POINT_METRICS + BOX_METRICS + MAP_METRICS,
        [],
    ),
    "openpcdet": (lambda root: [synthetic.write_folder_dataset(root)], 1, BOX_METRICS, []),
    "waymo_v1": (build_waymo_writer(write_v1_segment), 2, POINT_METRICS + BOX_METRICS + MAP_METRICS, WAYMO_METRICS),
    "waymo_v2": (build_waymo_writer(write_v2_segment), 2, POINT_METRICS + BOX_METRICS + MAP_METRICS, WAYMO_METRICS),
    "argoverse2": (
        lambda root: [write_argoverse2(root, frame_count=2)],
        2,
        BOX_METRICS + MAP_METRICS,
        ["argoverse2/CDS", "argoverse2/mAOE"],
    ),
    "lyft": (lambda root: [write_lyft(root, frame_count=2)], 2, BOX_METRICS, ["lyft/mAP"]),
    "mixed": (
        lambda root: [synthetic.write_semantickitti(root / "a"), synthetic.write_nuscenes(root / "b", keyframes=2)],
        2,
        POINT_METRICS + BOX_METRICS + MAP_METRICS,
        [],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_tiny_model_trains_and_evaluates_on_each_layout(case, lidarpan, tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "get_cache_directory", lambda: tmp_path / "cache")
    write_sources, sweeps, generic_metrics, official_metrics = CASES[case]
    data = [argument for path in write_sources(tmp_path / "data") for argument in ("--data", path)]
    model = ("--model", "run/last.safetensors")

    def run_command(*arguments):
        status, out, errors = lidarpan(*arguments, *data)
        assert status == 0, out + errors

    def evaluate_metrics(*arguments):
        run_command("evaluate", *arguments, "--json", "scores.json")
        return json.loads(Path("scores.json").read_text())

    run_command("train", "lidarmultinet-tiny", GRID_OVERRIDE, f"data.sweeps={sweeps}", "--steps", 2, "--out", "run")
    model_metrics = evaluate_metrics(*model)
    assert set(generic_metrics + official_metrics) - set(model_metrics) == set()
    validation = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert {name: validation[name] for name in generic_metrics} == pytest.approx(
        {name: model_metrics[name] for name in generic_metrics}
    )
    if official_metrics:
        run_command("infer", *model, "--submission", "--out", "submission")
        submission_metrics = evaluate_metrics("--predictions", "submission")
        assert [submission_metrics[name] for name in official_metrics] == pytest.approx(
            [model_metrics[name] for name in official_metrics], abs=1e-6
        )
