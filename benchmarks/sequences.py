"""Tracking a full car park, and scoring that, with ten and a hundred times the usual number of objects."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import Row, measure_cpu_ms
from lidarpan.inference.tracking import Tracker
from lidarpan.metrics.tracking import ClearMot
from lidarpan.structures import Boxes, Prediction, Sample, Scan, Taxonomy

SCAN_COUNT = 5
NO_POINTS = np.zeros((0, 5), np.float32)


def _track_boxes(ground_truth: Boxes) -> list[Prediction]:
    tracker = Tracker()
    rng = np.random.default_rng(0)
    results = []
    for scan_index in range(SCAN_COUNT):
        boxes = replace(
            ground_truth, geometry=ground_truth.geometry + rng.normal(0, 0.1, ground_truth.geometry.shape), track=None
        )
        prediction = Prediction(Taxonomy(things=("car",)), boxes[rng.permutation(len(boxes))])
        results.append(tracker(prediction, Scan(NO_POINTS), scan_index / 10, np.eye(4)))
    return results


def _score_tracks(ground_truth: Boxes, results: list[Prediction]) -> None:
    metric = ClearMot(("car",), lambda index: 0)
    for index, result in enumerate(results):
        metric.update(index, Sample("", NO_POINTS, boxes=ground_truth), result)


def run(data: Path | None) -> Iterator[Row]:
    for count in (100, 1000, 10_000):
        geometry = np.tile([0, 0, 0, 4.4, 1.8, 1.5, 0], (count, 1))
        geometry[:, :2] = np.column_stack(np.divmod(np.arange(count), math.isqrt(count))) * [8, 3]
        ground_truth = Boxes(geometry, np.zeros(count, np.int64), track=np.arange(count))
        times = {
            "track": measure_cpu_ms(partial(_track_boxes, ground_truth)),
            "score": measure_cpu_ms(partial(_score_tracks, ground_truth, _track_boxes(ground_truth))),
        }
        for name, ms in times.items():
            case = f"{name} a scan of {count:,} objects"
            yield Row(case=case, device="cpu", ours_ms=ms / SCAN_COUNT, peer=None, peer_ms=None)
