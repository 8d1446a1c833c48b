"""Measures the metrics in the starter's model card: `python benchmarks/starter.py DATA [--model FILE]`."""

import math
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Annotated, NamedTuple

import numpy as np
import typer

import lidarpan
from lidarpan.augment.transform import transform_points
from lidarpan.cli.terminal import print_table
from lidarpan.config import load_config
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.kitti.objects import KittiObjectReader
from lidarpan.datasets.opening import DataSettings
from lidarpan.geometry.assignment import match_cost_matrix
from lidarpan.inference.evaluation import evaluate_predictor, open_for_model, predict_samples
from lidarpan.inference.ground import SensorPose
from lidarpan.inference.predictor import Predictor
from lidarpan.inference.stream import Stream
from lidarpan.inference.tracking_metric import TrackingMetric
from lidarpan.metrics.matching import compute_angle_difference, compute_bev_distances, get_box_scores
from lidarpan.metrics.nuscenes import compute_average_precision, interpolate_at_recalls
from lidarpan.structures import Boxes, Prediction, Sample
from lidarpan_ops.cpu.boxes import compute_iou_matrix, find_containing_boxes

type Metrics = Iterator[tuple[str, float]]

CONFIDENT_SCORE = 0.5
TARGET_PRECISION = 0.85
KITTI_IMAGE_WIDTH = 1242
KITTI_MIN_BOX_HEIGHT = 25
"""Both in pixels."""
MAX_TRACK_DISTANCE_M = 1.5
SPEED_WINDOW_S = 0.21
"""A true speed is the displacement of the labels within this time before and after a frame."""
TIMING_PROGRAM = """
import sys, time, timeit, numpy, lidarpan
predictor = lidarpan.load(*sys.argv[2:], device="cpu")
points = numpy.load(sys.argv[1])
print(min(timeit.repeat(lambda: predictor(points), timer=time.process_time, repeat=6, number=1)))
"""


def open_validation_set(predictor: Predictor, data_directory: Path, name: str) -> Dataset:
    """Open the validation split of the dataset `name` in `data_directory`, with the classes of `predictor`."""
    source = {"path": str(data_directory / name)}
    if name == "nuscenes":
        source |= {"train_scenes": "scene-0523", "val_scenes": "scene-0916"}
    if name == "kitti_tracking":
        source["val_scenes"] = "0001"
    if name == "pandaset":
        recipe_sources = load_config("starter-sensors")["data"]["sources"]
        source["rename"] = next(entry["rename"] for entry in recipe_sources if entry.get("path") == "data/pandaset")
    return open_for_model(DataSettings.parse({"sources": [source]}, name), "val", predictor.spec)


def measure_semantickitti(predictor: Predictor, data_directory: Path) -> Metrics:
    """Yield the segmentation metrics of `predictor` on SemanticKITTI in `data_directory`."""
    dataset = open_validation_set(predictor, data_directory, "semantickitti")
    scores = evaluate_predictor(predictor, dataset, range(len(dataset))).compute()
    ious = {name: scores[f"semantic/{name}/IoU"] for name in predictor.spec.taxonomy.classes}
    yield from ((f"SemanticKITTI IoU {name}", iou) for name, iou in ious.items())
    yield "SemanticKITTI mIoU without two_wheeler", fmean(iou for name, iou in ious.items() if name != "two_wheeler")
    yield "SemanticKITTI PQ", scores["panoptic/PQ"]
    yield "SemanticKITTI IoU drivable_area", scores["bev/drivable_area/IoU"]


def _project_to_image(boxes: Boxes, image_from_lidar: np.ndarray) -> np.ndarray:
    """Return the (M, 4) left, top, right and bottom of `boxes` in pixels."""
    corner_z = boxes.center[:, 2:] + boxes.size[:, 2:] * np.repeat([-0.5, 0.5], 4)
    corners = np.dstack([np.tile(boxes.compute_bev_corners(), (1, 2, 1)), corner_z, np.ones_like(corner_z)])
    projected = corners @ image_from_lidar.T
    pixels = projected[..., :2] / np.maximum(projected[..., 2:], 0.1)
    return np.hstack([pixels.min(axis=1), pixels.max(axis=1)])


def _is_unannotated(boxes: Boxes, image_from_lidar: np.ndarray, dont_care_boxes: np.ndarray) -> np.ndarray:
    """Return an (M,) mask of `boxes` that are outside the image, too small in it, or mostly in a DontCare box."""
    scaled_column, _, depth = image_from_lidar @ np.vstack([boxes.center.T, np.ones(len(boxes))])
    is_outside = (depth <= 0) | (scaled_column < 0) | (scaled_column > KITTI_IMAGE_WIDTH * depth)
    image_boxes = _project_to_image(boxes, image_from_lidar)[:, None]
    top_left = np.maximum(image_boxes[..., :2], dont_care_boxes[:, :2])
    bottom_right = np.minimum(image_boxes[..., 2:], dont_care_boxes[:, 2:])
    size = image_boxes[..., 2:] - image_boxes[..., :2]
    is_dont_care = ((bottom_right - top_left).clip(0).prod(axis=2) > size.prod(axis=2) / 2).any(axis=1)
    return is_outside | is_dont_care | (size[:, 0, 1] < KITTI_MIN_BOX_HEIGHT)


def measure_kitti(predictor: Predictor, data_directory: Path) -> Metrics:
    """Yield the metrics of `predictor` on KITTI in `data_directory`, at BEV IoU 0.5 and the default score threshold.

    Recall and precision are over moderate cars, and ignore boxes on other vehicles. Headings are over all vehicles.
    """
    dataset = open_validation_set(predictor, data_directory, "kitti")
    reader = dataset.reader
    assert isinstance(reader, KittiObjectReader)
    true_positive_count = 0
    false_positive_count = 0
    gt_count = 0
    heading_errors = []
    for index, _, prediction in predict_samples(predictor, dataset, range(len(dataset)), min_score=None):
        assert prediction.boxes is not None
        boxes = prediction.boxes[prediction.boxes.label == prediction.box_names.index("vehicle")]
        labels = reader.get_labels(index)
        calibration = reader.get_calibration(index)
        vehicles = labels[np.isin(np.char.lower(labels.types), ["car", "van", "truck", "tram"])]
        is_moderate = (np.char.lower(vehicles.types) == "car") & (vehicles.occlusion <= 1)
        is_moderate &= vehicles.image_box[:, 3] - vehicles.image_box[:, 1] > KITTI_MIN_BOX_HEIGHT
        is_moderate &= vehicles.truncation <= 0.3
        gt_geometry = vehicles.to_lidar_boxes(calibration).astype(np.float32)
        iou = compute_iou_matrix(boxes.geometry, gt_geometry, False)

        is_true_positive = match_cost_matrix(-iou, (iou >= 0.5) & is_moderate) >= 0
        image_from_lidar = calibration.image_from_camera @ calibration.camera_from_lidar
        is_ignored = _is_unannotated(boxes, image_from_lidar, labels.image_box[labels.dont_care])
        is_ignored |= ((iou >= 0.5) & ~is_moderate).any(axis=1)
        true_positive_count += int(is_true_positive.sum())
        false_positive_count += int((~is_true_positive & ~is_ignored).sum())
        gt_count += is_moderate.sum()

        gt_indices = match_cost_matrix(-iou, iou >= 0.5)
        is_matched = gt_indices >= 0
        heading_errors.append(compute_angle_difference(boxes.yaw[is_matched], gt_geometry[gt_indices[is_matched], 6]))
    yield "KITTI car recall", true_positive_count / gt_count
    yield "KITTI car precision", true_positive_count / (true_positive_count + false_positive_count)
    yield "KITTI vehicle heading accuracy", (np.concatenate(heading_errors) < math.pi / 2).mean()


class Matches(NamedTuple):
    """One class's detections in descending score order."""

    scores: np.ndarray
    heading_errors: np.ndarray
    """In radians; NaN for a false positive."""
    gt_count: int

    @property
    def is_true_positive(self) -> np.ndarray:
        return ~np.isnan(self.heading_errors)

    @property
    def precisions(self) -> np.ndarray:
        return self.is_true_positive.cumsum() / np.arange(1, len(self.scores) + 1)

    def apply_threshold(self, min_score: float) -> "Matches":
        """Return the detections that score at least `min_score`."""
        keep_mask = self.scores >= min_score
        return Matches(self.scores[keep_mask], self.heading_errors[keep_mask], self.gt_count)

    def compute_heading_accuracy(self) -> float:
        """Return the fraction of true positives whose heading error is below 90°."""
        return (self.heading_errors[self.is_true_positive] < math.pi / 2).mean()


def match_by_distance(
    frames: Sequence[tuple[int, Sample, Prediction]], name: str, max_range: float, min_points: int, max_distance: float
) -> Matches:
    """Match the boxes of class `name` within `max_range` meters in `frames`, at center distances below `max_distance`.

    A ground-truth box with fewer than `min_points` points is ignored, and so is its match.
    """
    scores = []
    heading_errors = []
    gt_count = 0
    for _, sample, prediction in frames:
        assert sample.boxes is not None and prediction.boxes is not None
        gt_boxes, boxes = (
            all_boxes[
                (all_boxes.label == prediction.box_names.index(name))
                & (np.hypot(*all_boxes.center[:, :2].T) < max_range)
            ]
            for all_boxes in (sample.boxes, prediction.boxes)
        )
        box_indices = find_containing_boxes(sample.points, gt_boxes.geometry, 0.0)
        has_enough_points = np.bincount(box_indices + 1, minlength=len(gt_boxes) + 1)[1:] >= min_points
        distances = compute_bev_distances(boxes.center, gt_boxes.center)
        gt_indices = match_cost_matrix(distances, distances < max_distance)
        keep_mask = np.append(has_enough_points, True)[gt_indices]
        scores.append(get_box_scores(boxes)[keep_mask])
        gt_yaws = np.append(gt_boxes.yaw, np.nan)[gt_indices]
        heading_errors.append(compute_angle_difference(boxes.yaw, gt_yaws)[keep_mask])
        gt_count += int(has_enough_points.sum())
    order = np.argsort(-np.concatenate(scores), kind="stable")
    return Matches(np.concatenate(scores)[order], np.concatenate(heading_errors)[order], gt_count)


def measure_nuscenes(predictor: Predictor, data_directory: Path) -> Metrics:
    """Yield AP at 2 m and heading accuracy of `predictor` on scene-0916 in `data_directory`, over boxes with at least 5
    points.
    """
    dataset = open_validation_set(predictor, data_directory, "nuscenes")
    frames = list(predict_samples(predictor, dataset, range(len(dataset))))
    for name, max_range in {"vehicle": 50, "pedestrian": 40}.items():
        matches = match_by_distance(frames, name, max_range, min_points=5, max_distance=2)
        precisions = interpolate_at_recalls(matches.is_true_positive, matches.gt_count, matches.precisions)
        yield f"nuScenes {name} AP", compute_average_precision(precisions)
        reported = matches.apply_threshold(predictor.spec.model.fusion.min_score)
        yield f"nuScenes {name} heading accuracy", reported.compute_heading_accuracy()


def measure_pandaset(predictor: Predictor, data_directory: Path) -> Metrics:
    """Yield recall and precision of `predictor` on PandaSet in `data_directory`, over boxes within 50 m with at least
    10 points: at the default score threshold, and at the best one that reaches `TARGET_PRECISION`.
    """
    dataset = open_validation_set(predictor, data_directory, "pandaset")
    frames = list(predict_samples(predictor, dataset, range(len(dataset))))
    for name, max_distance in {"vehicle": 2, "pedestrian": 1}.items():
        matches = match_by_distance(frames, name, max_range=50, min_points=10, max_distance=max_distance)
        reported = matches.apply_threshold(predictor.spec.model.fusion.min_score)
        yield f"PandaSet {name} recall", reported.is_true_positive.sum() / matches.gt_count
        yield f"PandaSet {name} precision", reported.is_true_positive.mean()
        recalls = matches.is_true_positive.cumsum() / matches.gt_count
        best_recall = recalls[matches.precisions >= TARGET_PRECISION].max(initial=0)
        yield f"PandaSet {name} recall at precision {TARGET_PRECISION}", best_recall
        yield f"PandaSet {name} heading accuracy", reported.compute_heading_accuracy()


def _compute_true_speed(positions: dict[float, np.ndarray], time: float) -> float:
    """Return the speed at `time` from an object's `positions` by time, or NaN if it has only one in the window."""
    first, *later = (other for other in positions if abs(other - time) < SPEED_WINDOW_S)
    return float(np.hypot(*(positions[later[-1]] - positions[first])[:2])) / (later[-1] - first) if later else np.nan


def measure_tracking(predictor: Predictor, data_directory: Path) -> Metrics:
    """Yield MOTA, yaw reversals and speed errors of a `Stream` of `predictor`, on 0001 in `data_directory`."""
    dataset = open_validation_set(predictor, data_directory, "kitti_tracking")
    stream = Stream(predictor)
    metric = TrackingMetric(dataset, predictor.spec.model.fusion.min_score)
    yaws = defaultdict[int, list[float]](list)
    true_positions = defaultdict[int, dict[float, np.ndarray]](dict)
    speeds = []
    for index in range(len(dataset)):
        sample = dataset[index]
        frame = dataset.get_frame_metadata(index)
        assert frame is not None and frame.world_from_sensor is not None
        prediction = stream(sample, frame.time, frame.world_from_sensor)
        metric.update(index, sample, prediction)
        boxes = prediction.boxes
        gt_boxes = sample.boxes
        assert boxes is not None and boxes.track is not None and boxes.velocity is not None
        assert gt_boxes is not None and gt_boxes.track is not None
        for track, yaw in zip(boxes.track, boxes.yaw, strict=True):
            yaws[track].append(yaw)
        for track, center in zip(gt_boxes.track, gt_boxes.apply_transform(frame.world_from_sensor).center, strict=True):
            true_positions[track][frame.time] = center
        is_match = compute_bev_distances(boxes.center, gt_boxes.center) < MAX_TRACK_DISTANCE_M
        for box_index, gt_index in np.argwhere(is_match & (boxes.label[:, None] == gt_boxes.label)):
            speeds.append((np.hypot(*boxes.velocity[box_index]), gt_boxes.track[gt_index], frame.time))
    scores = metric.compute()
    yield from ((f"Tracking vehicle {name}", scores[f"tracking/vehicle/{name}"]) for name in ("MOTA", "id_switches"))
    is_reversal = [np.cos(later - yaw) < 0 for track in yaws.values() for yaw, later in pairwise(track)]
    yield "Tracking steps", len(is_reversal)
    yield "Tracking steps that reverse the yaw", sum(is_reversal)
    errors = [abs(speed - _compute_true_speed(true_positions[track], time)) for speed, track, time in speeds]
    yield from ((f"Tracking speed error, percentile {rank}", np.nanpercentile(errors, rank)) for rank in (50, 90))


def _build_perturbations() -> dict[str, tuple[np.ndarray, float]]:
    """Return the (4, 4) transform and the intensity gain of each perturbation."""
    raised = np.eye(4)
    raised[2, 3] = 2
    rotated = np.eye(4)
    rotated[:2, :2] = [[0, -1], [1, 0]]
    return {
        "raised 2 m": (raised, 1),
        "lowered 2 m": (np.linalg.inv(raised), 1),
        "rotated 90°": (rotated, 1),
        "rolled 10°": (SensorPose(0, roll=math.radians(10)).compute_leveled_from_scan(), 1),
        "pitched 10°": (SensorPose(0, pitch=math.radians(10)).compute_leveled_from_scan(), 1),
        "intensity × 255": (np.eye(4), 255),
        "no intensity": (np.eye(4), 0),
    }


def measure_robustness(predictor: Predictor, data_directory: Path) -> Metrics:
    """Yield the fractions of point labels and confident boxes of `predictor` that each perturbation preserves, as the
    minimum over three datasets in `data_directory`.
    """
    fractions = defaultdict[str, list[float]](list)
    for dataset_name in ("semantickitti", "kitti", "nuscenes"):
        dataset = open_validation_set(predictor, data_directory, dataset_name)
        scans = [dataset[index].points for index in range(0, len(dataset), len(dataset) // 5)]
        references = [predictor(points) for points in scans]
        for name, (transform, gain) in _build_perturbations().items():
            label_masks = []
            box_masks = []
            for points, reference in zip(scans, references, strict=True):
                actual = predictor(transform_points(points, transform)[:, :4] * np.array([1, 1, 1, gain], np.float32))
                assert reference.semantic is not None and reference.boxes is not None and actual.boxes is not None
                label_masks.append((reference.semantic == actual.semantic)[reference.semantic >= 0])
                expected = reference.boxes[get_box_scores(reference.boxes) >= CONFIDENT_SCORE]
                is_near = compute_bev_distances(expected.apply_transform(transform).center, actual.boxes.center) < 1
                box_masks.append((is_near & (expected.label[:, None] == actual.boxes.label)).any(axis=1))
            fractions[f"{name}: labels preserved"].append(np.concatenate(label_masks).mean())
            fractions[f"{name}: boxes preserved"].append(np.concatenate(box_masks).mean())
    yield from ((name, min(values)) for name, values in fractions.items())


def measure_cpu_seconds(points: np.ndarray, checkout: Path, model: Path | None) -> float:
    """Return the one-thread CPU time of the code in `checkout` on `points`, with `model` or else its starter."""
    checkout = checkout.resolve()
    environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'ops'}", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as directory:
        scan_path = Path(directory, "scan.npy")
        np.save(scan_path, points)
        command = [sys.executable, "-c", TIMING_PROGRAM, str(scan_path), *([str(model.resolve())] if model else [])]
        return float(subprocess.check_output(command, cwd=directory, env=environment | {"NUMBA_NUM_THREADS": "1"}))


SUITES = {
    "semantickitti": measure_semantickitti,
    "kitti": measure_kitti,
    "nuscenes": measure_nuscenes,
    "pandaset": measure_pandaset,
    "tracking": measure_tracking,
    "robustness": measure_robustness,
}


def main(
    data: Annotated[
        Path,
        typer.Argument(exists=True, help="Holds kitti/, kitti_tracking/, nuscenes/, pandaset/ and semantickitti/."),
    ],
    model: Path | None = None,
    tta: Annotated[bool, typer.Option(help="Score with test-time augmentation.")] = False,
    suite: Annotated[list[str] | None, typer.Option(help=f"Only these, of: {', '.join(SUITES)}, cpu.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(exists=True, help="Another checkout, whose starter's CPU time is compared.")
    ] = None,
) -> None:
    """Print the metrics of the model card."""
    names = suite or [*SUITES, "cpu"]
    if unknown_names := set(names) - {*SUITES, "cpu"}:
        raise typer.BadParameter(f"unknown suite '{min(unknown_names)}'.", param_hint="--suite")
    predictor = lidarpan.load(model, tta=tta)
    metrics = {key: value for name in names if name in SUITES for key, value in SUITES[name](predictor, data)}
    if "cpu" in names:
        points = open_validation_set(predictor, data, "semantickitti")[0].points
        seconds = measure_cpu_seconds(points, Path(__file__).parents[1], model)
        metrics[f"CPU seconds for {len(points):,} points"] = seconds
        if baseline:
            metrics["CPU speedup over the baseline"] = measure_cpu_seconds(points, baseline, None) / seconds
    print_table(["metric", "value"], ([name, f"{value:.3f}"] for name, value in metrics.items()))


if __name__ == "__main__":
    typer.run(main)
