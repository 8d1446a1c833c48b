"""Submission files, and scoring saved predictions."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from benchmarks.metrics import build_perturbed_frames, score_frames, write_submission
from lidarpan.datasets.official import save_plots, score_saved, scorer_for, submission_for
from lidarpan.datasets.official.submission import renumber_instances
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.errors import InputError
from lidarpan.io.results import write_result
from lidarpan.metrics import Scorer
from lidarpan.metrics.detection import DetectionAP
from lidarpan.metrics.semantic import SemanticIoU
from lidarpan.structures import Boxes, Prediction, Sample, Taxonomy
from tests.support.labeled_nuscenes import build_data_settings, write_labeled_nuscenes


def open_with_predictions(settings, box_count=0):
    dataset = open_dataset(settings, "val")
    return settings, dataset, build_perturbed_frames(dataset, box_count)


@pytest.fixture(scope="module")
def semantickitti(real_data):
    return open_with_predictions(build_data_settings(real_data / "semantickitti"))


@pytest.fixture(scope="module")
def nuscenes(real_data, tmp_path_factory):
    root = write_labeled_nuscenes(real_data / "nuscenes", tmp_path_factory.mktemp("nuscenes"))
    return open_with_predictions(build_data_settings(root, val_scenes="scene-0916"), 30)


def save_results(frames, directory):
    for _, sample, prediction in frames:
        write_result(prediction, directory, sample.name)


@pytest.mark.parametrize("name", ["semantickitti", "nuscenes"])
def test_result_file_scores_match_direct_scores(request, name, tmp_path):
    settings, dataset, frames = request.getfixturevalue(name)
    save_results(frames, tmp_path)
    metrics = score_saved(settings, "val", tmp_path).compute()
    assert {"semantic/mIoU", "panoptic/PQ", f"{name}/mIoU", f"{name}/PQ"} <= set(metrics)
    assert metrics == pytest.approx(score_frames(dataset, frames))


def test_missing_result_file_raises(semantickitti, tmp_path):
    settings, _, frames = semantickitti
    with pytest.raises(InputError, match=r"no predictions for the val split.*predictions/\*\.label"):
        score_saved(settings, "val", tmp_path)
    save_results(frames, tmp_path)
    name = frames[2][1].name
    (tmp_path / f"{name}.npz").unlink()
    with pytest.raises(InputError, match=f"{name}.npz is missing"):
        score_saved(settings, "val", tmp_path)
    (tmp_path / f"{name}.json").unlink()
    with pytest.raises(InputError, match=f"neither {name}.json"):
        score_saved(settings, "val", tmp_path)


def test_predictions_of_unlabeled_task_raise(semantickitti, tmp_path):
    settings, dataset, frames = semantickitti
    boxes = Prediction(dataset.info.taxonomy, Boxes(np.ones((1, 7), np.float32), np.zeros(1, np.int64)))
    save_results([(index, sample, boxes) for index, sample, _ in frames], tmp_path)
    with pytest.raises(InputError, match="nothing to score"):
        score_saved(settings, "val", tmp_path)
    with pytest.raises(InputError, match="needs point classes"):
        submission_for(dataset, tmp_path).add(0, frames[0][1], boxes)


def test_semantickitti_label_files_score_one_against_themselves(semantickitti, tmp_path):
    settings, dataset, _ = semantickitti
    directory = tmp_path / "sequences" / "08" / "predictions"
    directory.mkdir(parents=True)
    for labels in (dataset.reader.get_frame_files(index)[1] for index in range(len(dataset))):
        (directory / labels.name).write_bytes(labels.read_bytes())
    metrics = score_saved(settings, "val", tmp_path).compute()
    assert metrics["semantic/mIoU"] == metrics["panoptic/PQ"] == 1
    present_class_count = sum(name.startswith("semantic/") and name.endswith("/IoU") for name in metrics)
    assert metrics["semantickitti/mIoU"] == pytest.approx(present_class_count / 19)

    file = directory / labels.name
    for content, message in [
        (np.ones(5), "5 labels for the"),
        (np.full(file.stat().st_size // 4, 9), "unknown class id 9"),
    ]:
        content.astype(np.uint32).tofile(file)
        with pytest.raises(InputError, match=f"{file.name}: {message}"):
            score_saved(settings, "val", tmp_path)
    file.unlink()
    with pytest.raises(InputError, match=f"{file.name} is missing"):
        score_saved(settings, "val", tmp_path)


def test_renamed_classes_get_no_official_metrics(semantickitti, real_data):
    dataset = open_dataset(
        build_data_settings([{"path": real_data / "semantickitti", "rename": {"lane-marking": "parking"}}]), "val"
    )
    index, _, prediction = semantickitti[2][0]
    assert {name.split("/")[0] for name in score_frames(dataset, [(index, dataset[index], prediction)])} == {
        "semantic",
        "panoptic",
        "bev",
    }


def test_unclassified_points_are_submitted_as_fallback_class(semantickitti, nuscenes, tmp_path):
    for _, dataset, frames in (semantickitti, nuscenes):
        unclassified_frames = [
            (index, sample, replace(prediction, semantic=prediction.semantic * 0 - 1))
            for index, sample, prediction in frames
        ]
        write_submission(dataset, unclassified_frames, tmp_path)
    assert set(np.fromfile(next(tmp_path.glob("sequences/08/predictions/*.label")), np.uint32)) == {40}
    assert set(np.fromfile(next(tmp_path.glob("lidarseg/lidarseg/val/*_lidarseg.bin")), np.uint8)) == {11}
    assert set(np.load(next(tmp_path.glob("panoptic/panoptic/val/*_panoptic.npz")))["data"]) == {11000}


def test_incomplete_submission_preserves_previous_files(semantickitti, tmp_path):
    _, dataset, frames = semantickitti
    assert write_submission(dataset, frames, tmp_path) == [tmp_path / "sequences"]
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(InputError, match=f"{frames[1][1].name} has no prediction"):
        write_submission(dataset, [(0, frames[0][1], replace(frames[0][2], instance=None))], tmp_path)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_submission_raises_for_layout_without_benchmark(tmp_path):
    with pytest.raises(InputError, match="simulated has no submission format"):
        submission_for(open_dataset(DataSettings(), "val"), tmp_path)


def test_instances_are_numbered_within_each_class():
    classes = np.array([0, 0, 0, 0, 0, 0, 1, 1, 2])
    instance = np.array([70, 9, 9, 9, 80, 80, 70, 0, 5])
    assert renumber_instances(classes, instance, thing_class_count=2, max_count=2).tolist() == [
        0,
        1,
        1,
        1,
        2,
        2,
        1,
        0,
        0,
    ]


def test_gt_boxes_convert_to_global_frame_without_error(nuscenes):
    _, dataset, frames = nuscenes
    gt_frames = [(index, sample, Prediction(prediction.taxonomy, sample.boxes)) for index, sample, prediction in frames]
    metrics = score_frames(dataset, gt_frames)
    assert metrics["detection/mAP"] == 1
    assert metrics["nuscenes/car/AP"] > 0.8
    for error in ("ATE", "ASE", "AOE", "AVE"):
        assert metrics[f"nuscenes/car/{error}"] < 1e-3


def test_nuscenes_submission_keeps_500_highest_scores(nuscenes, tmp_path):
    _, dataset, frames = nuscenes
    excess_boxes = Boxes(np.ones((600, 7), np.float32), np.zeros(600, np.int64), np.arange(600) / 600)
    write_submission(
        dataset,
        [
            (index, sample, Prediction(prediction.taxonomy, prediction.boxes if index else excess_boxes))
            for index, sample, prediction in frames
        ],
        tmp_path,
    )
    first_sample_boxes = json.loads((tmp_path / "detection.json").read_text())["results"][
        dataset.reader.frame(0).sample_token
    ]
    assert sorted(box["detection_score"] for box in first_sample_boxes) == excess_boxes.score[100:].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"detection_name": "van"}, "unknown detection_name 'van'"),
        ({"attribute_name": None}, "unknown attribute_name"),
        ({"size": [1, 2]}, "'size' of 3 finite numbers"),
        ({"size": [1, 2, 0]}, "'size' above 0"),
        ({"detection_score": None}, "'detection_score' of one number"),
        (None, "is missing"),
    ],
)
def test_invalid_nuscenes_submission_error_names_sample_and_field(nuscenes, tmp_path, change, message):
    settings, dataset, frames = nuscenes
    (file,) = write_submission(
        dataset, [(index, sample, replace(prediction, semantic=None)) for index, sample, prediction in frames], tmp_path
    )
    document = json.loads(file.read_text())
    token = dataset.reader.frame(3).sample_token
    document["results"][token][0].update(change) if change else document["results"].pop(token)
    file.write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"detection.json: sample {token}.*{message}"):
        score_saved(settings, "val", file)


def test_save_plots_writes_only_scored_tasks(nuscenes, tmp_path):
    _, dataset, frames = nuscenes
    scorer = scorer_for(dataset)
    assert save_plots(scorer, tmp_path) == []
    scorer.update(*frames[0])
    paths = save_plots(scorer, tmp_path)
    assert [path.name for path in paths] == ["pr_detection.png", "pr_nuscenes.png", "confusion.png"]
    for path in paths:
        with Image.open(path) as image:
            assert np.ptp(np.array(image)[..., :3], axis=2).max() > 50


def test_save_plots_renders_class_names_literally(tmp_path):
    names = (r"$\nonsense{$", "_hidden")
    boxes = Boxes(np.ones((2, 7), np.float32), np.arange(2))
    semantic = np.arange(2)
    scorer = Scorer([SemanticIoU(names), DetectionAP(names)])
    scorer.update(
        0, Sample("a", np.ones((2, 5)), semantic, boxes=boxes), Prediction(Taxonomy(things=names), boxes, semantic)
    )
    assert all(path.stat().st_size for path in save_plots(scorer, tmp_path))
