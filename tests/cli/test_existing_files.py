"""No command replaces or deletes a file that it did not write, and reruns always succeed."""

import json
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lidarpan.errors import FileError, OutputConflictError
from lidarpan.inference.predictor import STARTER_MODEL_PATH
from lidarpan.inference.sequence import WriteOptions, predict_files
from lidarpan.io.results import read_result, write_result
from lidarpan.io.scans import write_scan
from lidarpan.models.serialization import load_model
from lidarpan.structures import Prediction
from lidarpan.utils.outputs import write_with_receipt
from tests.cli.test_infer_sequences import POINTS, TAXONOMY, FixedBoxPredictor, model, write_scans  # noqa: F401

pytestmark = pytest.mark.usefixtures("model")


def read_files(directory="results"):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def read_source(name):
    return Path(json.loads(Path("results", name).read_text())["source"]["path"]).relative_to(Path.cwd()).as_posix()


@pytest.mark.parametrize("name", ["a.label", "a.png", "a.json"])
def test_file_added_or_edited_after_a_run_is_not_replaced(lidarpan, name):
    write_scans("a.npy")
    assert lidarpan("infer", "a.npy", "--no-picture")[0] == 0
    with Path("results", name).open("a") as file:
        file.write("user content")
    expected = read_files()
    status, _, stderr = lidarpan("infer", "a.npy", "--write", "label")
    assert status == 1 and name in stderr and "--overwrite" in stderr and read_files() == expected
    assert lidarpan("infer", "a.npy", "--write", "label", "--overwrite")[0] == 0
    assert b"user content" not in read_files()[name]


def test_equal_names_from_two_drives_keep_both_results(lidarpan):
    write_scans("a/0.npy", "b/0.npy")
    assert lidarpan("infer", "a", "--write", "label", "--no-picture")[0] == 0
    expected = read_files()
    assert lidarpan("infer", "b", "--no-picture")[0] == 0
    assert expected.items() <= read_files().items()
    Path("b").rename("moved")
    assert lidarpan("infer", "moved", "a", "--no-picture")[0] == 0
    assert {name: read_source(name) for name in read_files() if name.endswith(".json")} == {
        "0.json": "a/0.npy",
        "0-2.json": "moved/0.npy",
    }


def test_earlier_files_are_removed_only_if_the_prediction_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scans("a.npy")
    predict_files("a.npy", "results", FixedBoxPredictor(), write_options=WriteOptions(["label"]))
    predict_files("a.npy", "results", FixedBoxPredictor(), write_options=WriteOptions(picture=False))
    assert read_files().keys() == {"a.json", "a.npz", "a.label", "a.png"}
    write_scan("a.npy", POINTS[:5])
    predict_files("a.npy", "results", FixedBoxPredictor(), write_options=WriteOptions(picture=False))
    assert read_files().keys() == {"a.json", "a.npz"}


def test_result_without_a_record_is_kept_and_read(lidarpan):
    write_scans("a.npy")
    write_result(Prediction(TAXONOMY, semantic=np.int32([1, 0])), "results", "a")
    assert lidarpan("infer", "a.npy", "--no-picture")[0] == 0
    assert read_result("results", "a", TAXONOMY).semantic.tolist() == [1, 0] and read_source("a-2.json") == "a.npy"


def test_concurrent_runs_keep_every_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scan_paths = [f"{drive}/{index}.npy" for drive in "abc" for index in range(8)]
    write_scans(*scan_paths)
    barrier = threading.Barrier(3)

    def predict_drive(drive):
        barrier.wait(30)
        return predict_files(drive, "results", FixedBoxPredictor(), write_options=WriteOptions(picture=False))

    with ThreadPoolExecutor(3) as executor:
        reports = list(executor.map(predict_drive, "abc"))
    assert [read_source(path.name) for report in reports for path in report.result_paths] == scan_paths
    assert len(read_files()) == 2 * len(scan_paths)


@pytest.mark.parametrize("completed_rename_count", range(3))
@pytest.mark.parametrize("has_earlier_result", [False, True])
def test_rerun_succeeds_after_interruption_between_renames(
    lidarpan, monkeypatch, completed_rename_count, has_earlier_result
):
    write_scans("a.npy")
    command = "infer", "a.npy", "--write", "label", "--no-picture"
    if has_earlier_result:
        lidarpan(*command)
    rename = Path.replace
    remaining_renames = iter(range(completed_rename_count))

    def rename_until_interrupted(path, target):
        if target.parent.name == "results" and next(remaining_renames, None) is None:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", rename_until_interrupted)
        assert lidarpan(*command)[0] != 0
    Path("results/.partial-a.d").mkdir()  # a killed process leaves these
    Path("results/.partial-a.lock").touch()
    assert lidarpan(*command)[0] == 0
    assert read_files().keys() == {"a.json", "a.npz", "a.label"}


@pytest.mark.parametrize("file_format", ["laz", "las", "ply", "pcd", "label"])
def test_failed_write_names_the_file_and_leaves_nothing(lidarpan, file_format):
    write_scan("a.npy", np.random.default_rng(0).uniform(-30, 30, (20_000, 3)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        status, _, stderr = lidarpan("infer", "a.npy", "--write", file_format, "--no-picture")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and stderr.startswith("Error: results/a.") and f"{file_format}: " in stderr
    assert "free space" in stderr and not read_files()


def test_library_reports_skipped_inputs_with_their_paths(tmp_path):
    write_scan(tmp_path / "a.npy", POINTS)
    paths = [tmp_path / "missing.bin", str(tmp_path / "a.npy")]
    report = predict_files(paths, tmp_path, FixedBoxPredictor(), write_options=WriteOptions(picture=False))
    assert report.result_paths == [tmp_path / "a.json"]
    assert [(type(error), error.path) for error in report.errors] == [(FileError, paths[0])]


def test_control_characters_in_file_names_are_escaped(lidarpan):
    write_scans("a\x1b[2J\nb.npy")
    _, stdout, stderr = lidarpan("infer", "a\x1b[2J\nb.npy", "missing\x1b]0;x\x07.npy", "--no-picture")
    assert "results/a\\x1b[2J\\nb.json" in stdout and not {"\x1b", "\x07"} & set(stdout + stderr)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("scan.bin", ("simulate", "--beams", 16, "--out", "scan.bin")),
        ("page.html", ("view", "a.npy", "--out", "page.html")),
        ("scores.json", ("evaluate", "--data", "simulated", "--json", "scores.json")),
        ("confusion.png", ("evaluate", "--data", "simulated", "--plots", ".")),
        ("after.png", ("check", "simulated", "--out", ".")),
        ("comparison.md", ("compare", "lidarmultinet-tiny", "--out", ".")),
        ("comparison.json", ("compare", "lidarmultinet-tiny", "--out", ".")),
        ("model.onnx", ("export", "model.safetensors")),
        ("best.safetensors", ("convert", "a.pth", "--preset", "second", "--out", "best.safetensors")),
    ],
)
def test_command_refuses_to_replace_a_file_that_it_did_not_write(lidarpan, name, arguments):
    write_scans("a.npy")
    if name.endswith(".png"):
        Image.new("RGB", (4, 4)).save(name)
    else:
        Path(name).write_text('{"boxes": []}')
    expected = read_files(".")
    status, _, stderr = lidarpan(*arguments)
    assert status == 1 and f"{name}: exists" in stderr and "--overwrite" in stderr and read_files(".") == expected


def test_simulate_and_view_replace_their_own_output(lidarpan):
    outputs = []
    for seed in range(2):
        assert lidarpan("simulate", "--out", "scan.bin", "--beams", 16, "--seed", seed)[0] == 0
        assert lidarpan("view", "scan.bin", "--out", "page.html")[0] == 0
        outputs.append(read_files("."))
    assert outputs[1].keys() == {"scan.bin", "page.html"} and not outputs[0].items() & outputs[1].items()


def test_dataset_run_applies_read_options_and_keeps_results_of_another_dataset(lidarpan, model):  # noqa: F811
    model.spec = load_model(STARTER_MODEL_PATH).spec
    points = np.column_stack([POINTS[:, :3], np.full((len(POINTS), 3), 10)]).astype(np.float32)
    for root, index in product("ab", range(2)):
        for subdirectory in ("points", "labels"):
            Path(root, subdirectory).mkdir(parents=True, exist_ok=True)
        points.tofile(f"{root}/points/{index}.bin")
        Path(root, "labels", f"{index}.txt").write_text("10 0 0 4 2 2 0 vehicle\n")
    options = "data.val_scenes=1", "--columns", 6, "--intensity-max", 40
    assert [lidarpan("infer", "--data", "a", *options)[::2] for _ in range(2)] == [(0, "")] * 2
    assert model.inputs[0][:, 3].tolist() == [0.25] * len(points)
    expected = read_files()
    status, _, stderr = lidarpan("infer", "--data", "b", *options)
    assert status == 1 and "is the result of" in stderr and read_files() == expected


def test_receipt_covers_only_the_published_path_and_content(tmp_path, monkeypatch):
    monkeypatch.setenv("LIDARPAN_CACHE", str(tmp_path / "cache"))

    def publish_text(name, text):
        with write_with_receipt(tmp_path / name) as path:
            path.write_text(text)

    publish_text("a.txt", "first")
    publish_text("a.txt", "second")
    (tmp_path / "copy.txt").write_text("second")
    (tmp_path / "a.txt").write_text("edited")
    for name in ("a.txt", "copy.txt"):
        with pytest.raises(OutputConflictError):
            publish_text(name, "third")
    assert (tmp_path / "a.txt").read_text() == "edited"
