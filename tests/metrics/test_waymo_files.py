import re
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.metrics import build_perturbed_frames, score_frames, write_submission
from lidarpan.datasets.official import score_saved
from lidarpan.datasets.official.waymo_files import decode_label_images, parse_boxes, read_entries
from lidarpan.datasets.opening import open_dataset
from lidarpan.datasets.waymo.metadata import POINT_CLASSES
from lidarpan.errors import InputError
from lidarpan.metrics.semantic import SemanticIoU
from lidarpan.structures import Boxes, Prediction
from tests.support.crowded_waymo import write_crowded_waymo
from tests.support.labeled_nuscenes import build_data_settings
from tests.support.synthetic_waymo import START_TIMESTAMP, encode_field, generate_segment, write_v1_segment


@pytest.fixture(scope="module")
def waymo(tmp_path_factory):
    root = tmp_path_factory.mktemp("waymo")
    generated = write_crowded_waymo(root)
    dataset = open_dataset(build_data_settings(root), "val")
    frames = [
        (
            index,
            sample,
            prediction
            if prediction.semantic is not None
            else replace(prediction, semantic=np.zeros(len(sample.points), int)),
        )
        for index, sample, prediction in build_perturbed_frames(dataset, 150)
    ]
    return build_data_settings(root), dataset, frames, generated


def test_segmentation_iou_matches_official_tool(shared):
    directory = shared / "golden" / "waymo_eval"
    metric = SemanticIoU(POINT_CLASSES[1:])
    (task, gt_entries), (_, predicted_entries) = (
        read_entries(directory / f"fake_segmentation_{name}.bin") for name in ("groundtruths", "predictions")
    )
    assert task == "segmentation"
    for key, (entry,) in gt_entries.items():
        for gt_image, predicted_image in zip(
            decode_label_images(entry, 10**6), decode_label_images(predicted_entries[key][0], 10**6), strict=True
        ):
            metric.confusion.add_labels(gt_image[gt_image > 0] - 1, predicted_image[gt_image > 0] - 1)
    text = (directory / "expected_segmentation.txt").read_text()
    expected = {f"waymo/{name.lower()}/IoU": float(iou) for name, iou in re.findall(r"TYPE_(\w+):(\S+)", text)}
    expected["waymo/mIoU"] = float(text.rpartition("=")[2])
    assert metric.compute_metrics("waymo", absent_score=1.0) == pytest.approx(expected, abs=1e-5)


def test_read_entries_parses_official_objects_file(shared):
    path = shared / "golden" / "waymo_eval" / "fake_predictions.bin"
    task, entries = read_entries(path)
    boxes, _ = parse_boxes([entry for frame in entries.values() for entry in frame], path)
    with np.load(path.with_name("detection_arrays.npz")) as arrays:
        expected = np.column_stack([arrays["pred_box"], arrays["pred_type"] - 1, arrays["pred_score"]])
    assert task == "detection"
    assert sorted(np.column_stack([boxes.geometry, boxes.label, boxes.score]).tolist()) == sorted(expected.tolist())


def test_submission_scores_match_direct_scores(waymo, tmp_path):
    settings, dataset, frames, _ = waymo
    files = write_submission(dataset, frames, tmp_path)
    official = {
        name: value for name, value in score_frames(dataset, frames).items() if name.startswith(("waymo", "semantic"))
    }
    assert 0.1 < official["waymo/vehicle/L2/APH"] < 0.9 and 0.1 < official["waymo/mIoU"] < 0.9
    assert score_saved(settings, "val", tmp_path).compute() == pytest.approx(official)

    uploaded = {}
    for file, details, field_number in zip(
        files, [encode_field(1, 2), encode_field(1, b"me@example.org")], [11, 10], strict=True
    ):
        file.write_bytes(details + encode_field(2, b"method") + encode_field(field_number, file.read_bytes()))
        uploaded |= score_saved(settings, "val", file).compute()
    assert uploaded == pytest.approx(official)


def test_submission_preserves_label_pixels_and_flags_no_label_zones(waymo, tmp_path):
    _, dataset, frames, generated = waymo
    keyframe = dataset.reader.keyframe(1)
    on_zone = [*keyframe.points[keyframe.in_no_label_zone][0, :3], 1, 1, 1, 0]
    boxes = Boxes(np.array([on_zone, [500, 0, 0, 1, 1, 1, 0], on_zone], np.float32), np.arange(3))
    gt_frames = [
        (
            index,
            sample,
            Prediction(prediction.taxonomy, boxes, prediction.semantic if sample.semantic is None else sample.semantic),
        )
        for index, sample, prediction in frames
    ]
    detection, segmentation = write_submission(dataset, gt_frames, tmp_path)
    key = ("1_2", START_TIMESTAMP + 100_000)
    entries = read_entries(segmentation)[1]
    actual, overlaps_no_label_zone = parse_boxes(read_entries(detection)[1][key], detection)
    assert (actual.label.tolist(), overlaps_no_label_zone.tolist()) == ([0, 1, 3], [True, False, True])
    assert len(entries) == 2
    for return_index, image in enumerate(decode_label_images(entries[key][0], 10**4)):
        expected = generated[key]["labels"][return_index][..., 1]
        has_return = generated[key]["images"][1, return_index][..., 0] > 0
        np.testing.assert_array_equal(
            image[..., 1], np.where(expected == 0, POINT_CLASSES.index("road"), expected) * has_return
        )


def test_missing_frame_and_truncated_file_errors_name_the_file(waymo, tmp_path):
    settings, _, frames, _ = waymo
    single_segment = open_dataset(settings.model_copy(update={"val_scenes": ("1_2",)}), "val")
    for file, message in zip(
        write_submission(single_segment, frames[:3], tmp_path), ["segment 3_4 is", r"frame 3_4_\d+ is"], strict=True
    ):
        with pytest.raises(InputError, match=f"{file.name}: {message} missing"):
            score_saved(settings, "val", file)
        file.write_bytes(file.read_bytes()[:-3])
        with pytest.raises(InputError, match=f"{file.name}: no Waymo predictions"):
            score_saved(settings, "val", file)


def test_test_split_submits_only_listed_frames(tmp_path):
    lasers, frames = generate_segment(0)
    write_v1_segment(tmp_path / "testing", "1_2", lasers, [frame | {"labels": None, "boxes": []} for frame in frames])
    dataset = open_dataset(build_data_settings(tmp_path), "test")
    predictions = [
        (index, dataset[index], Prediction(dataset.info.taxonomy, semantic=np.zeros(len(dataset[index].points), int)))
        for index in range(3)
    ]
    assert len(read_entries(write_submission(dataset, predictions, tmp_path / "out")[0])[1]) == 3
    (tmp_path / "3d_semseg_test_set_frames.txt").write_text(f"1_2,{START_TIMESTAMP}\r\n9_9,1\r\n")
    assert list(read_entries(write_submission(dataset, predictions, tmp_path / "out")[0])[1]) == [
        ("1_2", START_TIMESTAMP)
    ]
