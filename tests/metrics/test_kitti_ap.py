import json
import lzma
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.metrics import build_perturbed_frames, score_frames, write_submission
from lidarpan.datasets.kitti.labels import read_labels
from lidarpan.datasets.official import score_saved
from lidarpan.datasets.opening import open_dataset
from lidarpan.errors import InputError
from lidarpan.structures import Boxes, Prediction
from tests.support.labeled_nuscenes import build_data_settings

VIEWS = {"detection": "2d", "detection_ground": "bev", "detection_3d": "3d", "orientation": "aos"}
CAR = "Car 0 0 0.5 100 100 200 200 1.5 1.6 4 0 1.6 20 0.5"


def write_frames(directory, texts):
    directory.mkdir(parents=True)
    for frame, text in enumerate(texts):
        (directory / f"{frame:06}.txt").write_text(text)


def write_labels_and_results(root, labels, results):
    write_frames(root / "training" / "label_2", labels)
    write_frames(root / "results", results)
    (root / "ImageSets").mkdir()
    (root / "ImageSets" / "val.txt").write_text("".join(f"{frame:06}\n" for frame in range(len(labels))))


def score_result_directory(root, data=""):
    return score_saved(build_data_settings(root / data), "val", root / "results").compute()


@pytest.mark.parametrize("name", ["car", "jitter"])
def test_metrics_match_kitti_devkit(shared, tmp_path, name):
    golden = shared / "golden" / "kitti_eval"
    texts = {"labels": [""] * 500, f"pred_{name}": [""] * 500}
    for kind, frames in texts.items():
        for line in lzma.decompress((golden / f"{kind}_500.txt.xz").read_bytes()).decode().splitlines():
            frames[int(line[:6])] += line[7:] + "\n"
    write_labels_and_results(tmp_path, *texts.values())
    metrics = score_result_directory(tmp_path)
    expected = {}
    for key, difficulties in json.loads((golden / f"expected_{name}_500.json").read_text()).items():
        kind, view = key.split("_", 1)
        for difficulty, official in difficulties.items():
            expected[f"kitti/{kind}/{VIEWS[view]}/{difficulty}"] = official["ap_r40"] / 100
            expected[f"kitti/{kind}/{VIEWS[view]}/{difficulty}/AP11"] = official["ap_r11"] / 100
    assert len(expected) == {"car": 24, "jitter": 72}[name]
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("data", ["", "training", "training/label_2"])
def test_ap_is_capped_with_fewer_objects_than_recall_points(tmp_path, data):
    write_labels_and_results(tmp_path, [CAR] * 21, [f"\ufeff{CAR.upper()} 0.9\r\n\r\n"] * 21)
    metrics = score_result_directory(tmp_path, data)
    assert metrics["kitti/car/3d/moderate"] == metrics["kitti/mAP"] == 20 / 40
    assert metrics["kitti/car/2d/easy/AP11"] == 6 / 11
    assert "kitti/cyclist/3d/hard" not in metrics


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("results/000001.txt", None, "000001.txt is missing"),
        ("training/label_2/000001.txt", None, "label_2/000001.txt: No such file"),
        ("results/000001.txt", CAR.replace("Car", "Auto"), "000001.txt: unknown class 'auto'"),
        ("results/000001.txt", CAR[:20], "000001.txt, line 1: expected"),
    ],
)
def test_invalid_file_error_names_the_file(tmp_path, file, text, message):
    write_labels_and_results(tmp_path, [CAR] * 2, [CAR] * 2)
    (tmp_path / file).unlink() if text is None else (tmp_path / file).write_text(text)
    with pytest.raises(InputError, match=message):
        score_result_directory(tmp_path)


def test_submitted_gt_boxes_reproduce_label_lines(real_data, tmp_path):
    dataset = open_dataset(build_data_settings(real_data / "kitti"), "val")
    out_of_view = np.array([[-10, 0, -1, 4, 2, 1.5, 0], [5, 30, -1, 4, 2, 1.5, 0]], np.float32)
    frames = []
    for index in range(len(dataset)):
        cars = dataset[index].boxes[dataset[index].boxes.label == 0]
        boxes = Boxes(np.concatenate([cars.geometry, out_of_view]), np.zeros(len(cars) + 2, np.int64))
        frames.append((index, dataset[index], Prediction(dataset.info.taxonomy, boxes)))
    (directory,) = write_submission(dataset, frames, tmp_path)
    pixel_errors = []
    for index, sample, _ in frames:
        expected = dataset.reader.get_labels(index)
        actual = read_labels(directory / f"{sample.name}.txt")
        expected = expected[expected.types == "Car"]
        assert actual.types.tolist() == expected.types.tolist()
        for field in ("dimensions", "location", "rotation_y"):
            np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), atol=1e-4)
        assert (np.cos(actual.alpha - expected.alpha) > 0.99).all()
        pixel_errors += np.abs(actual.image_box - expected.image_box).max(axis=1).tolist()
    assert np.median(pixel_errors) < 2
    assert score_frames(dataset, frames)["kitti/car/3d/moderate"] == 1


def test_submission_scores_match_direct_scores(real_data, tmp_path):
    settings = build_data_settings(real_data / "kitti")
    dataset = open_dataset(settings, "val")
    frames = build_perturbed_frames(dataset, 30)
    write_submission(dataset, frames, tmp_path)
    official = {name: value for name, value in score_frames(dataset, frames).items() if name.startswith("kitti/")}
    assert 0.05 < official["kitti/car/bev/moderate"] < 0.95
    assert score_saved(settings, "val", tmp_path).compute() == pytest.approx(official, abs=1e-6)

    # Classes are matched by name, regardless of their order and of additional classes.
    extended_dataset = open_dataset(
        build_data_settings(real_data / "kitti", classes={"things": ["van", "Cyclist", "pedestrian", "car"]}), "val"
    )
    frames = [
        (
            index,
            extended_dataset[index],
            replace(prediction, boxes=replace(prediction.boxes, label=3 - prediction.boxes.label)),
        )
        for index, _, prediction in frames
    ]
    assert official.items() <= score_frames(extended_dataset, frames).items()
