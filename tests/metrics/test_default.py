import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from benchmarks.metrics import generate_parking_lot
from lidarpan.datasets.official import scorer_for
from lidarpan.errors import InputError
from lidarpan.metrics.bev import MapIoU
from lidarpan.metrics.detection import DetectionAP
from lidarpan.metrics.panoptic import PanopticQuality
from lidarpan.structures import Boxes, Prediction, Raster, Sample, Sensor, Taxonomy

TAXONOMY = Taxonomy(
    things=("car", "person"), stuff=("road", "tree"), coarse={"any": ("car", "person")}, map_layers=("lane", "walk")
)
CAR, PERSON, ROAD, TREE, COARSE = range(5)


def build_sample(semantic=None, **labels):
    semantic = None if semantic is None else np.array(semantic, np.int32)
    return Sample("frame", np.zeros((0 if semantic is None else len(semantic), 5), np.float32), semantic, **labels)


def score_frames(*frames):
    scorer = scorer_for(
        SimpleNamespace(reader=None, info=SimpleNamespace(taxonomy=TAXONOMY, layout="folder", sensor=Sensor()))
    )
    for index, (sample, fields) in enumerate(frames):
        scorer.update(index, sample, Prediction(TAXONOMY, **fields))
    return scorer.compute()


def build_boxes(xs, label=CAR, score=None, size=(4, 2, 1.5), z=0):
    geometry = np.array([[x, 0, z, *size, 0] for x in xs], np.float32).reshape(-1, 7)
    return Boxes(geometry, np.broadcast_to(label, len(xs)).astype(np.int64), None if score is None else np.array(score))


def test_scorer_omits_tasks_missing_from_sample_or_prediction():
    assert score_frames() == {}
    assert score_frames((build_sample([ROAD]), {"boxes": build_boxes([5])})) == {}
    assert score_frames((build_sample(boxes=build_boxes([5])), {"semantic": np.zeros(0, np.int32)})) == {}


def test_semantic_iou_accumulates_frames_and_ignores_unlabeled_and_coarse_points():
    first = build_sample([CAR, CAR, ROAD, -1, COARSE]), {"semantic": np.array([CAR, -1, ROAD, CAR, ROAD])}
    second = build_sample([ROAD, ROAD, ROAD]), {"semantic": np.array([ROAD, CAR, TREE])}
    assert score_frames(first, second) == pytest.approx(
        {"semantic/car/IoU": 1 / 3, "semantic/road/IoU": 1 / 2, "semantic/mIoU": 5 / 12, "semantic/accuracy": 1 / 2}
    )


def test_semantic_iou_requires_labels_for_all_keyframe_points():
    sample = build_sample([CAR, ROAD, -1, -1])
    assert score_frames((sample, {"semantic": np.array([CAR, ROAD])}))["semantic/mIoU"] == 1
    for count in (1, 5):
        with pytest.raises(InputError, match=f"frame: {count} predicted labels"):
            score_frames((sample, {"semantic": np.zeros(count, np.int32)}))


def test_panoptic_quality_matches_manual_calculation():
    sample = build_sample([CAR] * 9 + [ROAD] * 4 + [-1], instance=np.array([1] * 4 + [2] * 4 + [3] + [0] * 5))
    semantic = np.array([CAR] * 3 + [ROAD] + [CAR] * 4 + [-1] + [ROAD] * 4 + [CAR])
    instance = np.array([7, 7, 7, 0, 8, 8, 9, 9, 0, 0, 0, 5, 5, 7])
    metric = PanopticQuality(TAXONOMY, min_points=2)
    metric.update(0, sample, Prediction(TAXONOMY, semantic=semantic, instance=instance))
    # Car 1 matches at IoU 3/4. Car 2 is split: one false negative, two false positives. Car 3 is below min_points.
    metrics = metric.compute()
    assert metrics["panoptic/car/RQ"] == pytest.approx(1 / 2.5)
    assert metrics["panoptic/PQ_things"] == pytest.approx(0.75 / 2.5)
    assert metrics["panoptic/PQ_stuff"] == pytest.approx(0.8)
    assert metrics["panoptic/PQ"] == pytest.approx(0.55)
    assert metric.compute_metrics("all", count_absent=True)["all/PQ"] == pytest.approx(0.275)


def test_panoptic_quality_splits_stuff_by_benchmark_segments():
    sample = build_sample([ROAD] * 100, instance=np.zeros(100, np.int32), segment=np.repeat([40, 60], [80, 20]))
    metrics = score_frames((sample, {"semantic": sample.semantic, "instance": sample.instance}))
    assert metrics["panoptic/PQ"] == pytest.approx(0.8 / 1.5)
    assert metrics["panoptic/PQ_dagger"] == 1


@pytest.mark.parametrize("scores", ["none", "equal", "random"])
def test_ground_truth_as_prediction_scores_one(scores):
    rng = np.random.default_rng(0)
    geometry = rng.uniform([-60, -60, -2, 0.2, 0.2, 0.5, -4], [60, 60, 2, 9, 3, 3, 4], (300, 7)).astype(np.float32)
    boxes = Boxes(geometry, rng.integers(-1, 2, 300))
    bev = rng.integers(-1, 2, (2, 20, 30)).astype(np.int8)
    sample = build_sample(
        rng.integers(-1, 5, 500),
        instance=rng.integers(0, 9, 500),
        boxes=boxes,
        annotated_region=Raster.from_extent(np.ones((1, 1, 1), np.int8), (0, 50, -20, 20)),
        bev=Raster.from_extent(bev, (-3, 6, -1, 5)),
    )
    predicted_boxes = replace(
        boxes, score={"none": None, "equal": np.full(300, 0.3), "random": rng.random(300)}[scores]
    )
    point_labels = {"semantic": sample.semantic, "instance": sample.instance}
    metrics = score_frames(
        (sample, {"boxes": predicted_boxes, "bev": bev == 1, "bev_extent": (-3, 6, -1, 5), **point_labels})
    )
    assert {"semantic/mIoU", "panoptic/PQ", "detection/mAP", "detection/car/AP_50m+", "bev/mIoU"} <= set(metrics)
    assert {name for name, value in metrics.items() if value != 1} == {
        f"detection/{prefix}heading_error" for prefix in ("", "car/", "person/")
    }
    assert metrics["detection/heading_error"] == 0


def test_average_precision_matches_manual_calculation():
    predicted_boxes = build_boxes([10, 10.2, 40, 20], score=[0.9, 0.8, 0.7, 0.1])
    metrics = score_frames((build_sample(boxes=build_boxes([10, 40, 60])), {"boxes": predicted_boxes}))
    assert metrics["detection/mAP"] == pytest.approx((1 + 2 / 3) / 3)
    assert [metrics[f"detection/car/AP_{band}"] for band in ("0-30m", "30-50m", "50m+")] == [1, 1, 0]
    assert "detection/person/AP" not in metrics


def test_average_precision_is_independent_of_tie_order():
    for xs in ([10, 20], [20, 10]):
        assert score_frames((build_sample(boxes=build_boxes([10])), {"boxes": build_boxes(xs)}))["detection/mAP"] == 0.5


def test_match_thresholds_depend_on_box_size_and_criterion():
    def compute_aps(size, shift, z=0):
        predicted_boxes = build_boxes([10 + shift], size=size, z=z)
        metrics = score_frames((build_sample(boxes=build_boxes([10], size=size)), {"boxes": predicted_boxes}))
        return [metrics[f"detection/{name}"] for name in ("mAP", "mAP_3d", "mAP_center")]

    assert compute_aps((1, 1, 2), shift=0.45) == [1, 1, 1]
    assert compute_aps((4, 2, 2), shift=1.8) == [0, 0, 1]
    assert compute_aps((4, 2, 2), shift=0, z=1) == [1, 0, 1]


def test_boxes_on_ignored_objects_or_outside_annotated_region_are_not_false_positives():
    region = Raster.from_extent(np.ones((1, 1, 1), np.int8), (0, 50, -5, 5))
    sample = build_sample(boxes=build_boxes([10, 20], [CAR, -1]), annotated_region=region)
    assert score_frames((sample, {"boxes": build_boxes([20, -10, 10], score=[0.9, 0.8, 0.7])}))["detection/mAP"] == 1
    assert score_frames((sample, {"boxes": build_boxes([30, 10], score=[0.9, 0.7])}))["detection/mAP"] == 0.5


def test_distant_boxes_match_if_they_meet_a_criterion():
    long = (60, 1, 1)
    small = (0.2, 0.2, 1)
    for size, offset, metric_name in ((long, 19.9, "mAP"), (long, 19.9, "mAP_3d"), (small, 1, "mAP_center")):
        frame = build_sample(boxes=build_boxes([10], size=size)), {"boxes": build_boxes([10 + offset], size=size)}
        assert score_frames(frame)[f"detection/{metric_name}"] == 1


def test_matching_tie_selects_first_gt_box():
    prediction_fields = {"boxes": build_boxes([10, 7.5], score=[0.9, 0.8])}
    metrics = [
        score_frames((build_sample(boxes=build_boxes(xs)), prediction_fields))["detection/mAP_center"]
        for xs in ([11, 9], [9, 11])
    ]
    assert metrics == [1, 0.5]


def test_detection_ap_memory_is_linear_in_box_count():
    sample, prediction = generate_parking_lot(3000)
    metric = DetectionAP(prediction.box_names)
    metric.update(0, sample, prediction)
    tracemalloc.start()
    metric.update(1, sample, prediction)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 3000 * 2000


def test_detection_ap_handles_frames_without_boxes():
    no_boxes = build_boxes([])
    single_box = build_boxes([10])
    assert score_frames((build_sample(boxes=single_box), {"boxes": no_boxes}))["detection/mAP"] == 0
    frames = (
        (build_sample(boxes=no_boxes), {"boxes": single_box}),
        (build_sample(boxes=single_box), {"boxes": single_box}),
    )
    assert score_frames(*frames)["detection/mAP"] == 0.5


def test_map_iou_matches_manual_calculation():
    gt_map = Raster.from_extent(np.array([[[1, 1, 0, 0, -1, 1]], [[0] * 6]], np.int8), (0, 6, 0, 1))
    predicted_map = np.array([[[0.5, 0.42, 0.36, 0.9, 0.9]], [[0.9] * 5]], np.float32)
    metric = MapIoU(TAXONOMY.map_layers)
    metric.update(0, build_sample(bev=gt_map), Prediction(TAXONOMY, bev=predicted_map, bev_extent=(0, 5, 0, 1)))
    assert metric.compute()["bev/mIoU"] == 1 / 4
    # At 0.4, two of three positive cells are predicted, with one false positive.
    assert metric.compute_best_threshold_metrics("x") == {
        "x/map_mIoU": 1 / 4,
        "x/lane/map_IoU": 1 / 2,
        "x/walk/map_IoU": 0,
    }


def test_rotated_map_sampling_matches_scipy():
    rng = np.random.default_rng(1)
    rotation = np.eye(4)
    rotation[:2, :2] = [[0.8, -0.6], [0.6, 0.8]]
    gt_map = Raster.from_extent(rng.integers(-1, 2, (2, 40, 50)).astype(np.int8), (-12, 13, -10, 10)).apply_transform(
        rotation
    )
    predicted_map = rng.random((2, 8, 10), np.float32)
    metrics = score_frames((build_sample(bev=gt_map), {"bev": predicted_map, "bev_extent": (-10, 10, -8, 8)}))

    rows, columns = np.mgrid[:40, :50] + 0.5
    x, y = np.tensordot(rotation[:2, :2], [columns / 2 - 12, rows / 2 - 10], 1)
    for name, gt_layer, layer in zip(TAXONOMY.map_layers, gt_map.values, predicted_map, strict=True):
        sampled = map_coordinates(layer, [(y + 8) / 2 - 0.5, (x + 10) / 2 - 0.5], order=1, mode="nearest")
        positive_mask = (sampled >= 0.5) & (abs(x) < 10) & (abs(y) < 8) & (gt_layer >= 0)
        assert (
            metrics[f"bev/{name}/IoU"]
            == (positive_mask & (gt_layer == 1)).sum() / (positive_mask | (gt_layer == 1)).sum()
        )
