import shlex

import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from lidarpan.cli.check import check_dataset
from lidarpan.datasets.opening import DataSettings
from lidarpan.datasets.survey import survey
from lidarpan.errors import InputError
from tests.support import synthetic_datasets
from tests.support.synthetic_waymo import generate_segment, write_v1_segment, write_v2_segment

pytestmark = pytest.mark.usefixtures("dataset_factory")


def run_survey(*sources, max_frames=None, **settings):
    return survey(DataSettings.parse({"sources": list(sources), **settings}, "config"), max_frames)


def run_check_command(*arguments):
    app = typer.Typer()
    app.command()(check_dataset)
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def dataset_root(tmp_path):
    """Three identical frames: two points in a car, two road points (one outside the grid), and two invalid points."""
    points = [[10, 0, 0, 0], [11, 0, 0, 0], [5, 5, -1.7, 0], [90, 0, -1.7, 0], [0, 0, 0, 0], [np.nan, 0, 0, 0]]
    boxes = "10 0 0 4 2 1.5 0 [b]car\n10 0 0 5 2 1.5 0 [b]car\n70 9 0 9 3 3 0 [b]car\n"
    for name in "abc":
        synthetic_datasets.write_file(tmp_path / "data" / "points" / f"{name}.npy", np.array(points, np.float32))
        synthetic_datasets.write_file(tmp_path / "data" / "labels" / f"{name}.npy", np.array([1, 1, 0, 0, 0, 0]))
        synthetic_datasets.write_file(tmp_path / "data" / "labels" / f"{name}.txt", boxes)
    synthetic_datasets.write_file(tmp_path / "data" / "classes.txt", "road\n[b]car\n")
    return tmp_path / "data"


def test_survey_counts_points_and_boxes(dataset_root):
    report = run_survey(dataset_root)
    assert [(statistics.split, statistics.read_indices) for statistics in report.splits] == [
        ("train", [0, 1]),
        ("val", [0]),
    ]
    assert report.problems == report.missing_splits == []
    train = report.splits[0]
    assert (train.point_count, train.invalid_count, train.outside_count, train.class_point_counts.tolist()) == (
        8,
        4,
        2,
        [4, 4, 0],
    )
    (cars,) = train.box_facts()
    # The second box lies over the first, and shares its points.
    assert (cars.name, cars.count, cars.empty_count, cars.outside_count) == ("[b]car", 6, 2, 2)
    assert cars.sizes.tolist() == [[4, 2, 1.5], [5, 2, 1.5], [9, 3, 3]]
    assert (report.compute_grid_coverage(report.info.grid), report.compute_grid_coverage(report.proposed_grid())) == (
        0.75,
        1,
    )


@pytest.mark.parametrize(
    ("low", "high", "grid"),
    [
        ([-20, -10, -2], [30, 10, 1], ([-30.4, -30.4, -3.2], [30.4, 30.4, 1.6], [0.1, 0.1, 0.2])),
        ([2, -10, -2], [30, 12, 1], ([1.6, -12.8, -3.2], [30.4, 12.8, 1.6], [0.1, 0.1, 0.2])),
        ([-150, -150, -2], [150, 150, 1], ([-150.4, -150.4, -3.2], [150.4, 150.4, 1.6], [0.2, 0.2, 0.2])),
    ],
)
def test_proposed_grid_ignores_outliers(low, high, grid, tmp_path):
    for name in "ab":
        points = np.random.default_rng(0).uniform(low, high, (20_000, 3)).astype(np.float32)
        points[:5] = 900
        synthetic_datasets.write_file(tmp_path / "points" / f"{name}.npy", points)
        synthetic_datasets.write_file(tmp_path / "labels" / f"{name}.txt", "9 0 0 4 2 1.5 0 car\n")
    assert [list(values) for _, values in run_survey(tmp_path).proposed_grid()] == list(grid)


def test_frame_limit_spans_several_sources(tmp_path):
    first = synthetic_datasets.write_folder_dataset(tmp_path / "a", 6)
    second = synthetic_datasets.write_folder_dataset(tmp_path / "b", 5)
    assert [statistics.read_indices for statistics in run_survey(first, second, max_frames=3).splits] == [
        [0, 4, 8],
        [0, 1],
    ]


def test_empty_split_is_not_reported_as_unreadable_file(tmp_path):
    report = run_survey(synthetic_datasets.write_semantickitti(tmp_path, ("08", "11")))
    assert [statistics.split for statistics in report.splits] == ["val", "test"] and not report.problems
    assert len(report.missing_splits) == 1 and "data.train_scenes" in report.missing_splits[0]


def test_survey_collects_frame_read_errors(tmp_path):
    root = synthetic_datasets.write_semantickitti(tmp_path)
    corrupt_paths = [
        root / "dataset" / "sequences" / name for name in ("00/labels/000000.label", "00/labels/000002.label")
    ]
    for path in corrupt_paths:
        np.full(path.stat().st_size // 4, 7, "<u4").tofile(path)
    report = run_survey(root)
    assert [message.partition(": ")[0] for message in report.problems] == list(map(str, corrupt_paths))
    assert (report.splits[0].read_indices, report.splits[0].unreadable_count) == ([1], 2)


@pytest.mark.parametrize("write_segment", [write_v1_segment, write_v2_segment])
def test_survey_collects_waymo_segment_errors(write_segment, dataset_factory, tmp_path):
    paths = [write_segment(tmp_path / "training", name, *generate_segment(0, 2)) for name in "abcd"]
    for path in paths[::2]:
        path.write_bytes(path.read_bytes()[:-9])
    report = run_survey(tmp_path)
    assert [message.partition(": ")[0] for message in report.problems] == list(map(str, paths[::2]))
    assert [report.splits[0].dataset.reader.frame(index).context for index in report.splits[0].read_indices] == list(
        "bbdd"
    )
    with pytest.raises(InputError, match="not a readable Waymo file"):
        dataset_factory(tmp_path)


def test_check_command_prints_report_and_writes_previews(dataset_root, tmp_path):
    result = run_check_command(dataset_root, "augment.paste.count=2", "--out", tmp_path / "out")
    assert result.exit_code == 0 and "Layout: folder" in result.output and " [b]car " in result.output
    before, after = (np.asarray(Image.open(tmp_path / "out" / f"{name}.png")) for name in ("before", "after"))
    assert not np.array_equal(before[150:], after[150:])

    proposed = result.output.partition("Proposed grid")[2].splitlines()[:2]
    synthetic_datasets.write_file(dataset_root / "labels" / "a.npy", np.full(6, 9))
    (tmp_path / "run.yaml").write_text(f"model: {{}}\ndata: {{sources: '{dataset_root}'}}")
    second_result = run_check_command(
        "--config", tmp_path / "run.yaml", *shlex.split(proposed[1]), "--out", tmp_path / "out"
    )
    assert second_result.output.partition("Current grid")[2].splitlines()[:2] == proposed
    assert "a.npy: unknown class id 9" in second_result.output
    assert isinstance(second_result.exception, InputError) and "1 file is unreadable" in str(second_result.exception)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere: no such directory"),
        (["simulated", "augment.scal=0"], "augment.scal: unknown key"),
        ([], "give"),
    ],
)
def test_check_command_rejects_invalid_arguments(arguments, message):
    error = run_check_command(*arguments).exception
    assert isinstance(error, InputError) and message in str(error)


@pytest.mark.parametrize(
    ("write_dataset", "pattern"),
    [
        (synthetic_datasets.write_semantickitti, "dataset/sequences/00/labels/*"),
        (synthetic_datasets.write_kitti, "training/velodyne/*"),
        (synthetic_datasets.write_kitti, "training/label_2/*"),
        (synthetic_datasets.write_kitti_tracking, "training/velodyne/0000/*"),
        (synthetic_datasets.write_nuscenes, "samples/LIDAR_TOP/*"),
        (synthetic_datasets.write_folder_dataset, "points/*"),
        (synthetic_datasets.write_folder_dataset, "labels/*"),
    ],
)
def test_survey_collects_errors_raised_on_open(write_dataset, pattern, tmp_path):
    write_dataset(tmp_path)
    frame_count = sum(len(statistics.read_indices) for statistics in run_survey(tmp_path).splits)
    corrupt_paths = sorted(tmp_path.glob(pattern))[:2]
    for path in corrupt_paths:
        path.write_bytes(b"cut")
    report = run_survey(tmp_path, sweeps=1)
    assert len(report.problems) == 2 and all(map(str.startswith, report.problems, map(str, corrupt_paths)))
    assert sum(len(statistics.read_indices) for statistics in report.splits) == frame_count - 2
