"""End-to-end tests of the commands."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import lidarpan as package
from tests.support.builders import SMALL_DATA_OVERRIDES

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
TRAIN_TINY_COMMAND = ("train", "lidarmultinet-tiny")


def test_infer_writes_results_for_simulated_scan(lidarpan):
    assert lidarpan("simulate", "--out", "a [b]/street.bin", "--beams", 32)[0] == 0
    exit_code, stdout, _ = lidarpan("infer", "a [b]/street.bin")
    assert exit_code == 0 and "a [b]/street.bin" in stdout and "vehicle" in stdout and "drivable_area" in stdout
    boxes = json.loads(Path("results/street.json").read_text())["boxes"]
    assert boxes and {"label", "score", "center", "size", "yaw"} <= boxes[0].keys()
    with np.load("results/street.npz") as arrays:
        assert set(arrays) == {"semantic", "instance", "confidence", "class_names", "bev", "bev_names", "bev_extent"}
        assert len(arrays["semantic"]) == Path("a [b]/street.bin").stat().st_size // 16
    assert Image.open("results/street.png").width > 1000


def test_infer_skips_missing_scan_and_deduplicates_names(lidarpan):
    for directory in "ab":
        lidarpan("simulate", "--out", f"{directory}/scan.npy", "--beams", 16)
    exit_code, _, stderr = lidarpan("infer", "a/scan.npy", "gone.bin", "b/scan.npy", "--no-picture")
    assert exit_code == 1 and stderr.count("Error:") == 1
    assert sorted(path.name for path in Path("results").iterdir()) == [
        "scan-2.json",
        "scan-2.npz",
        "scan.json",
        "scan.npz",
    ]


def test_evaluate_matches_validation_for_model_and_saved_results(lidarpan):
    exit_code, stdout, _ = lidarpan(*TRAIN_TINY_COMMAND, "--steps", 2, *SMALL_DATA_OVERRIDES)
    assert exit_code == 0 and "simulated streets" in stdout.splitlines()[0] and "panoptic/PQ" in stdout
    directory = Path("runs/lidarmultinet-tiny")
    assert {"last.safetensors", "best.safetensors", "config.yaml", "metrics.jsonl"} <= {
        path.name for path in directory.iterdir()
    }
    model = ("--model", directory / "last.safetensors")
    data = ("--data", "simulated", SMALL_DATA_OVERRIDES[1])
    assert lidarpan("evaluate", *model, *data, "--json", "model.json", "--plots", "plots")[0] == 0
    assert lidarpan("infer", *model, *data, "--out", "saved")[0] == 0
    assert lidarpan("evaluate", "--predictions", "saved", *data, "--json", "saved.json")[0] == 0
    validation = json.loads((directory / "metrics.jsonl").read_text().splitlines()[-1])
    metrics = json.loads(Path("model.json").read_text())
    assert metrics["semantic/mIoU"] == validation["semantic/mIoU"] > 0
    assert json.loads(Path("saved.json").read_text()) == pytest.approx(metrics)
    assert Path("plots/confusion.png").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("infer", "missing.bin"), "missing.bin: no such file"),
        (("infer", "empty.bin"), "empty.bin: the file is empty"),
        (("infer", "cut.bin"), "cut.bin: truncated"),
        (("infer", "notes.bin"), "notes.bin: not a scan"),
        (("infer", "millimeters.npy"), "millimeters.npy: half of the points are over"),
        (("infer", "good.bin", "--model", "notes.bin"), "notes.bin: truncated or invalid .safetensors"),
        (("infer", "good.bin", "--ego-size", "4,-2"), "--ego-size is X or X,Y"),
        (("infer", "good.bin", "--device", "tpu"), "no device 'tpu'"),
        (("infer", "good.bin", "--out", "notes.bin"), "notes.bin is a file"),
        (("infer", "good.bin", "--out", "notes.bin/inside"), "notes.bin"),
        ((*TRAIN_TINY_COMMAND, "train.stpes=3"), "train.stpes: unknown key. Did you mean 'steps'?"),
        ((*TRAIN_TINY_COMMAND, "--data", "nowhere"), "nowhere"),
        ((*TRAIN_TINY_COMMAND, "--data", "."), "no dataset"),
        (("train", "nothing.yaml"), "nothing.yaml: no such config"),
        (("evaluate", "--data", "nowhere", "--json", "scores.json"), "nowhere"),
        (("evaluate", "starter", "--data", "simulated"), "Give a model as --model"),
    ],
)
def test_invalid_input_prints_one_error_and_writes_nothing(lidarpan, arguments, expected_message):
    lidarpan("simulate", "--out", "good.bin", "--beams", 16)
    Path("empty.bin").touch()
    np.save("millimeters.npy", np.fromfile("good.bin", np.float32).reshape(-1, 4)[:, :3] * 1000)
    Path("cut.bin").write_bytes(Path("good.bin").read_bytes()[:-7])
    Path("notes.bin").write_text("Not a scan at all.\n" * 80)
    paths_before = sorted(Path().rglob("*"))
    exit_code, _, stderr = lidarpan(*arguments)
    assert exit_code == 1 and stderr.startswith("Error: ") and stderr.count("Error") == 1 and expected_message in stderr
    assert sorted(Path().rglob("*")) == paths_before


def test_profile_reports_every_stage(lidarpan):
    exit_code, stdout, _ = lidarpan("profile", "lidarmultinet-tiny", "--repeats", 1)
    assert exit_code == 0
    assert all(
        stage in stdout
        for stage in ("M parameters", "GFLOP", "voxels and levels", "decoder", "map head", "fusion", "whole call")
    )


@pytest.mark.parametrize("tool", ["train", "infer_pcd", "evaluate"])
def test_help_does_not_import_torch_numba_or_numpy(tool):
    script = REPOSITORY_ROOT / "tools" / f"{tool}.py"
    result = subprocess.run([sys.executable, "-X", "importtime", script, "--help"], capture_output=True, text=True)
    assert os.access(script, os.X_OK) and result.returncode == 0 and "--data" in result.stdout
    assert not {"torch", "numba", "numpy"} & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_train_saves_checkpoint_on_sigterm(tmp_path):
    command = [
        sys.executable,
        REPOSITORY_ROOT / "tools/train.py",
        TRAIN_TINY_COMMAND[1],
        *SMALL_DATA_OVERRIDES,
        "--out",
        tmp_path,
        "train.validations=999",
    ]
    with subprocess.Popen([*command, "train.workers=1"], stdout=subprocess.PIPE, text=True, process_group=0) as process:
        next(line for line in process.stdout if line.startswith("Step"))
        os.killpg(process.pid, signal.SIGTERM)
        assert "Stopped and saved" in process.stdout.read()
    assert process.returncode == 128 + signal.SIGTERM and (tmp_path / "resume.safetensors").exists()


@pytest.mark.parametrize(
    ("directory", "overrides", "omitted_head", "primary_metric"),
    [
        ("semantickitti", (), "detection", "panoptic/PQ_things"),
        ("kitti", (), "semantic", "kitti/car/3d/moderate"),
        ("nuscenes", ("data.train_scenes=scene-0523", "data.val_scenes=scene-0916"), "map", "nuscenes/NDS"),
    ],
)
def test_train_and_evaluate_run_on_real_datasets(
    lidarpan, real_data, directory, overrides, omitted_head, primary_metric
):
    data = "--data", real_data / directory, *overrides
    exit_code, stdout, stderr = lidarpan(
        *TRAIN_TINY_COMMAND, *data, "--steps", 2, "--out", "run", "data.grid.voxel=[0.4, 0.4, 0.4]"
    )
    assert exit_code == 0 and f"Omitting the {omitted_head} head" in stdout, stderr
    assert lidarpan("evaluate", *data, "--model", "run/best.safetensors", "--json", "scores.json")[0] == 0
    assert primary_metric in json.loads(Path("scores.json").read_text())


def test_version_is_that_of_the_package(lidarpan):
    assert lidarpan("--version")[:2] == (0, f"lidarpan {package.__version__}\n")


def test_default_results_of_scan_files_score_as_their_model_does(lidarpan, real_data):
    frames = ["000003", "000004", "000006"]
    data = "--data", real_data / "kitti", f"data.val_scenes={','.join(frames)}"
    scans = [real_data / "kitti/training/velodyne" / f"{frame}.bin" for frame in frames]
    assert lidarpan("infer", *scans, "--no-picture", "--model", "starter")[0] == 0
    documents = [json.loads(path.read_text()) for path in Path("results").glob("*.json")]
    assert min(box["score"] for document in documents for box in document["boxes"]) >= 0.3
    assert any(document.get("low_score_boxes") for document in documents)
    assert lidarpan("evaluate", *data, "--json", "scores.json")[0] == 0
    expected = json.loads(Path("scores.json").read_text())
    assert lidarpan("evaluate", *data, "--predictions", "results", "--json", "scores.json")[0] == 0
    assert json.loads(Path("scores.json").read_text()) == pytest.approx(expected)
