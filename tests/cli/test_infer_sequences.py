"""`infer` on directories, globs and bags, and `evaluate --track`."""

import json
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import lidarpan as package
from lidarpan.cli.options import parse_sensor_pose
from lidarpan.datasets.simulated.dataset import SimulatedStreets, SimulatorSettings
from lidarpan.inference.ground import SensorPose
from lidarpan.inference.sequence.reading import PREFETCH_COUNT, prefetch_items
from lidarpan.inference.sequence.writing import compute_picture_interval
from lidarpan.io.results import write_result
from lidarpan.io.scans import write_scan
from lidarpan.structures import Prediction, Sensor
from tests.inference.test_stream import TAXONOMY, RecordingPredictor, simulate_frame
from tests.support.point_cloud_files import build_geokey_vlr, write_las
from tests.support.ros_recordings import START_TIME, RecordingBuilder, build_pose_matrix

POINTS = simulate_frame(0, np.eye(4), range(9))[1].points[:, :4]


class FixedBoxPredictor(RecordingPredictor):
    """A predictor stub that returns the same two cars for any scan and records its inputs."""

    def __init__(self):
        super().__init__(1)
        self.spec.model = SimpleNamespace(fusion=SimpleNamespace(min_score=0.3))
        self.inputs = []

    def predict(self, scan, **options):
        self.inputs.append(scan.points)
        self.options = options
        labels = np.zeros(len(scan.points), np.int32)
        return Prediction(
            TAXONOMY, simulate_frame(0, np.eye(4), [0, 1])[0].boxes[:: (-1) ** len(self.inputs)], labels, labels + 1
        )

    __call__ = predict


@pytest.fixture
def model(monkeypatch):
    model = FixedBoxPredictor()
    monkeypatch.setattr(package, "load", lambda *arguments, **options: model)
    return model


def write_scans(*names):
    """Write one scan for each of `names`, offset in z by its index."""
    for index, name in enumerate(names):
        write_scan(name, POINTS + np.float32([0, 0, index, 0]))


def list_result_files(pattern="*.json", directory="results"):
    return sorted(path.name for path in Path(directory).glob(pattern))


def read_boxes(path):
    return json.loads(Path(path).read_text())["boxes"]


def test_directory_is_read_in_natural_order_and_invalid_file_is_skipped(lidarpan, model):
    write_scans(*(f"drive/{index}.npy" for index in range(12)))
    for name in ("5.npy", "notes.txt", "camera.png", ".hidden.npy"):
        Path("drive", name).write_text("no scan")
    exit_code, stdout, stderr = lidarpan("infer", "drive", "--no-picture")
    assert exit_code == 1 and stderr.count("Error") == 1 and "5.npy" in stderr and "notes.txt" in stdout
    assert [points[0, 2] for points in model.inputs] == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11]
    assert len(list_result_files()) == 11 and "11 scans" in stdout and len(stdout.splitlines()) < 10
    assert "track" not in read_boxes("results/0.json")[0]


def test_infer_handles_globs_frame_stride_and_duplicate_names(lidarpan, model):
    write_scans("a/1.npy", "a/2.npy", "a/3.npy", "b/1.npy", "b/1-2.npy", "c[1].npy")
    assert lidarpan("infer", "**/?.npy", "b/1-2.npy", "c[1].npy", "--no-picture")[0] == 0
    assert list_result_files() == ["1-2.json", "1-3.json", "1.json", "2.json", "3.json", "c[1].json"]
    assert lidarpan("infer", "a", "--every", 2, "--no-picture", "--out", "some")[0] == 0
    assert list_result_files(directory="some") == ["1.json", "3.json"]


def test_files_are_tracked_per_directory_in_natural_order(lidarpan, model):
    write_scans("a/9.npy", "a/10.npy", "b/x.npy", "b/y.npy")
    assert lidarpan("infer", "a/10.npy", "a/9.npy", "b", "--track", "--no-picture")[0] == 0
    assert [points[0, 2] for points in model.inputs] == [0, 1, 2, 3]
    for first, second in (("9", "10"), ("x", "y")):
        assert [box["track"] for box in read_boxes(f"results/{first}.json")] == [1, 2]
        assert [(box["track"], box["instance"]) for box in read_boxes(f"results/{second}.json")] == [(2, 2), (1, 1)]
        assert (np.load(f"results/{second}.npz")["instance"] == 2).all()


@pytest.mark.parametrize("source", ["bag", "files"])
def test_skipped_scans_are_used_as_sweeps(lidarpan, model, source):
    model.spec.sensor = Sensor(sweeps=2)
    recording = RecordingBuilder()
    for index in range(5):
        recording.add_cloud(index / 4, POINTS).add_transform(index / 4, "odom", "lidar", (2.0 * index, 0.0, 0.0, 0.0))
        write_scans(f"files/{index}.npy")
    np.savetxt("poses.txt", [build_pose_matrix(2 * index, 0, 0, 0)[:3].ravel() for index in range(5)])
    arguments = [recording.save(Path())] if source == "bag" else ["files", "--rate", 4, "--poses", "poses.txt"]
    assert lidarpan("infer", *arguments, "--every", 3, "--no-picture")[0] == 0
    assert len(list_result_files()) == len(model.inputs) == 2
    np.testing.assert_allclose(model.inputs[1][-1], [*(POINTS[-1] - [2, 0, 0, 0]), 0.25], atol=1e-5)


def test_bag_results_are_named_by_timestamp_and_invalid_message_is_skipped(lidarpan, model):
    recording = (
        RecordingBuilder("db3")
        .add_cloud(0, POINTS)
        .add_cloud(0.1, POINTS)
        .add_cloud(0.1, POINTS)
        .add_cloud(0.2, POINTS, width=99)
    )
    for directory in "ab":
        recording.save(Path(directory))
    exit_code, stdout, stderr = lidarpan("infer", "a/drive/", "b", "--no-picture", "--sensor-pose", "2,0,90")
    assert (
        exit_code == 1
        and stderr.count("Error") == stderr.count("message 4 of /points") == 2
        and "without poses" in stdout
    )
    stamps = ("000000000", "100000000-2", "100000000")
    assert list_result_files() == [
        f"{name}_{START_TIME}.{stamp}.json" for name in ("drive-2", "drive") for stamp in stamps
    ]
    assert "track" in read_boxes(f"results/{list_result_files()[0]}")[0]
    assert model.options["sensor_pose"] == SensorPose(2, 0, np.pi / 2) and parse_sensor_pose("1.5") == SensorPose(1.5)


def test_second_run_ignores_results_in_input_directory(lidarpan, model):
    write_scans("scans/a.npy")
    command = "--out", "scans", "--write", "ply", "--write", "label", "--no-picture"
    assert lidarpan("infer", "scans", *command)[0] == 0
    Path("scans/a.ply").write_bytes(content := Path("scans/a.labelled.ply").read_bytes())
    for argument in ("scans/a.npy", "scans", "scans/*"):
        assert lidarpan("infer", argument, *command)[0] == 0
    assert list_result_files("*.ply", "scans") == ["a-2.labelled.ply", "a.labelled.ply", "a.ply"]
    assert Path("scans/a.ply").read_bytes() == content and Path("scans/a.label").stat().st_size == 4 * len(POINTS)


@pytest.mark.parametrize("scenario", ["named", "linked directory", "linked input", "bag"])
def test_infer_refuses_to_overwrite_input(lidarpan, model, scenario):
    write_scans("first.npy", "scans/a.npy")
    protected_path = Path(
        f"scans/drive_{START_TIME}.000000000.labelled.ply" if scenario == "bag" else "scans/a.labelled.ply"
    )
    protected_path.write_text("precious")
    Path("link").symlink_to("scans")
    Path("other.ply").symlink_to(protected_path)
    main_input = RecordingBuilder().add_cloud(0, POINTS).save(Path()) if scenario == "bag" else "scans/a.npy"
    paths_before = sorted(Path().rglob("*"))
    output_directory = "link" if scenario == "linked directory" else "scans"
    protected_argument = "other.ply" if scenario == "linked input" else protected_path
    exit_code, _, stderr = lidarpan(
        "infer", "first.npy", main_input, protected_argument, "--out", output_directory, "--write", "ply"
    )
    assert exit_code == 1 and "is an input" in stderr and protected_path.read_text() == "precious"
    assert sorted(Path().rglob("*")) == paths_before


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("empty",), "no scans or recordings in this directory"),
        (("scans/*.pcd",), "matches it as a pattern"),
        (("gone.bag",), "gone.bag: cannot be read"),
        (("scans", "--topic", "/points"), "no recording was given"),
        (("scans", "--write", "obj"), "no format 'obj'"),
        (("scans", "--rate", "0"), "--rate must be a positive"),
        (("scans", "--poses", "gone.txt"), "gone.txt: no such file"),
        (("scans", "--poses", "still", "--no-track"), "are for tracking"),
        (("scans", "--sensor-pose", "1.8,3"), "HEIGHT,ROLL,PITCH"),
        (("--data", "simulated", "--every", 2), "--every is for scan files"),
    ],
)
def test_invalid_arguments_print_one_error(lidarpan, model, arguments, expected_message):
    write_scans("scans/a.npy")
    Path("empty").mkdir()
    exit_code, _, stderr = lidarpan("infer", *arguments)
    assert exit_code == 1 and stderr.count("Error") == 1 and expected_message in stderr and not Path("results").exists()


def test_picture_interval_limits_pictures_for_long_sequences():
    picture_counts = [len(range(0, count, compute_picture_interval(None, count))) for count in (1, 20, 21, 100, 5001)]
    assert picture_counts == [1, 20, 7, 10, 10] and (
        compute_picture_interval(True, 999),
        compute_picture_interval(False, 1),
    ) == (1, 0)


def test_prefetch_is_bounded():
    produced = []
    buffer_full = threading.Event()

    def generate_items():
        for index in range(100):
            produced.append(index)
            if index == PREFETCH_COUNT:
                buffer_full.set()
            yield index

    prefetched = prefetch_items(generate_items())
    assert next(prefetched) == 0 and buffer_full.wait(30)
    prefetched.close()
    assert produced == list(range(PREFETCH_COUNT + 1))


SIMULATOR_OPTIONS = {"beams": 16, "columns": 512, "val_frames": 12, "scene_frames": 6, "interval": 0.1}
get_simulated_dataset = cache(lambda: SimulatedStreets("val", SimulatorSettings(**SIMULATOR_OPTIONS)))


@pytest.mark.parametrize("id_source", ["true", "by row", None])
def test_evaluate_uses_saved_track_ids_or_runs_tracker(lidarpan, id_source):
    object_count = 0
    for sample in map(get_simulated_dataset().__getitem__, range(12)):
        boxes = sample.boxes[np.argsort(np.hypot(*sample.boxes.center[:, :2].T))]
        track = {"true": boxes.track, "by row": np.arange(len(boxes)), None: None}[id_source]
        write_result(
            Prediction(get_simulated_dataset().info.taxonomy, replace(boxes, track=track)), "saved", sample.name
        )
        object_count += len(boxes)
    data = "--data", "simulated", f"data.simulator={SIMULATOR_OPTIONS}"
    exit_code, stdout, _ = lidarpan("evaluate", *data, "--predictions", "saved", "--track", "--json", "scores.json")
    metrics = json.loads(Path("scores.json").read_text())
    switch_count = metrics["tracking/id_switches"]
    assert exit_code == 0 and f"id_switches {switch_count:.0f}\n" in stdout and object_count > 200
    assert metrics["tracking/MOTA"] == pytest.approx(1 - switch_count / object_count)
    assert switch_count > 50 if id_source == "by row" else switch_count == 0


def test_infer_runs_starter_on_real_mcap(lidarpan, real_data):
    exit_code, stdout, stderr = lidarpan("infer", real_data / "user_files/ros/pointcloudset_test.mcap", "--every", 2)
    assert exit_code == 0 and len(list_result_files("*")) == 3 and "131,072 points" in stdout, stderr


def test_evaluate_track_requires_ground_truth_track_ids(lidarpan, real_data):
    exit_code, _, stderr = lidarpan("evaluate", "--data", real_data / "kitti", "--track")
    assert exit_code == 1 and "--track needs sequences" in stderr


def test_glob_treats_existing_directory_name_literally(lidarpan, model):
    write_scans("été [1]/a.npy", "été [1]/deep/b.npy", "été 1/c.npy")
    assert lidarpan("infer", "été [1]/**/*.npy", "--no-picture")[0] == 0
    assert list_result_files() == ["a.json", "b.json"]


@pytest.mark.parametrize("name", ["a.png", "a.json", "a.label"])
def test_infer_refuses_to_overwrite_image_or_annotation(lidarpan, model, name):
    write_scans("scans/a.npy")
    Path("scans", name).write_text("precious")
    exit_code, _, stderr = lidarpan("infer", "scans", "--out", "scans", "--write", "label")
    assert exit_code == 1 and name in stderr and Path("scans", name).read_text() == "precious"


@pytest.mark.parametrize("use_odometry", [False, True])
def test_odometry_without_transform_requires_poses_flag(lidarpan, model, use_odometry):
    model.spec.sensor = Sensor(sweeps=2)
    recording = RecordingBuilder()
    for time in (0, 0.1):
        recording.add_cloud(time, POINTS).add_odometry(time, "odom", "body", (10 * time, 0.0, 0.0, 0.0))
    exit_code, stdout, _ = lidarpan(
        "infer", recording.save(Path()), "--no-picture", *["--poses", "odometry"] * use_odometry
    )
    assert exit_code == 0 and ("no transform joins" in stdout) != use_odometry
    assert (len(model.inputs[1]) > len(POINTS)) == use_odometry


def test_result_records_unit_scale_of_file_in_feet(lidarpan, model):
    write_las(Path("feet.las"), POINTS, records=[build_geokey_vlr({1024: 1, 3072: 2222, 4099: 9001})])
    exit_code, stdout, _ = lidarpan("infer", "feet.las", "--no-picture")
    document = json.loads(Path("results/feet.json").read_text())
    assert exit_code == 0 and "not in metres" in stdout
    assert (document["unit"], document["metres_per_input_unit"]) == ("metre", [0.3048, 0.3048, 1])


def test_split_ros1_bags_are_tracked_as_one_sequence(lidarpan, model):
    for part in range(2):
        recording = RecordingBuilder()
        for index in range(2):
            recording.add_cloud((2 * part + index) / 10, POINTS)
        recording.save(Path("bags"), f"drive_{part}")
    exit_code, stdout, _ = lidarpan("infer", "bags", "--no-picture")
    assert exit_code == 0 and stdout.count("without poses") == 1
    assert [name[:7] for name in list_result_files()] == ["drive_0"] * 2 + ["drive_1"] * 2
    assert len({frozenset(box["track"] for box in read_boxes(f"results/{name}")) for name in list_result_files()}) == 1
