"""MOTA and ID switches, on manually calculated cases."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from lidarpan.geometry.assignment import find_near_pairs, solve_linear_assignment
from lidarpan.metrics import Scorer
from lidarpan.metrics.matching import compute_bev_distances
from lidarpan.metrics.tracking import ClearMot
from lidarpan.structures import Boxes, Prediction, Raster, Sample, Taxonomy

TAXONOMY = Taxonomy(things=("car", "bus"))


def build_tracked_boxes(x_by_track, labels):
    geometry = np.array([[x, 0, 0, 4, 2, 2, 0] for x in x_by_track.values()], np.float32).reshape(-1, 7)
    return Boxes(
        geometry,
        np.array([labels.get(track_id, 0) for track_id in x_by_track], int),
        track=np.array(list(x_by_track), int),
    )


def score_frames(*frames, labels=(), get_scene=lambda index: 0, region=None):
    """Score `frames`, each a pair of ground-truth and predicted boxes as {track id: x}."""
    scorer = Scorer([ClearMot(TAXONOMY.things, get_scene)])
    for index, (gt_tracks, predicted_tracks) in enumerate(frames):
        sample = Sample(
            "",
            np.zeros((0, 5), np.float32),
            boxes=build_tracked_boxes(gt_tracks, dict(labels)),
            annotated_region=region,
        )
        scorer.update(index, sample, Prediction(TAXONOMY, build_tracked_boxes(predicted_tracks, dict(labels))))
    return {name.removeprefix("tracking/"): value for name, value in scorer.compute().items()}


def get_error_counts(scores):
    return [scores[f"car/{name}"] for name in ("misses", "false_boxes", "id_switches")]


def test_each_error_type_is_counted_once():
    gt_tracks = {1: 0, 2: 10}
    scores = score_frames(
        (gt_tracks, {7: 0, 8: 10}),
        (gt_tracks, {7: 1.9, 9: 50}),
        (gt_tracks, {8: 0, 7: 10}),
        (gt_tracks, {8: 0, 7: 12.1}),
    )
    assert get_error_counts(scores) == [2, 2, 2] and scores["car/objects"] == 8
    assert scores["MOTA"] == scores["car/MOTA"] == pytest.approx(1 - 6 / 8) and "bus/MOTA" not in scores


def test_id_switch_counts_across_gaps_but_not_scenes():
    frames = ({0: 0}, {7: 0}), ({0: 0}, {}), ({}, {}), ({0: 0}, {8: 0})
    assert get_error_counts(score_frames(*frames)) == [1, 0, 1]
    assert get_error_counts(score_frames(*frames, get_scene=lambda index: index // 3)) == [1, 0, 0]


def test_continued_match_takes_priority_over_distance_and_match_count():
    assert get_error_counts(score_frames(({1: 0}, {7: 0}), ({1: 0}, {7: 1.5, 8: 0}))) == [0, 1, 0]
    assert get_error_counts(score_frames(({1: 0}, {7: 0}), ({1: 0, 2: 3}, {7: 1.5, 8: -1}))) == [1, 1, 0]
    assert get_error_counts(score_frames(({1: 0, 2: 2}, {7: 0.1, 8: -1.9}))) == [0, 0, 0]


def test_first_object_keeps_a_shared_track():
    frames = ({1: 0}, {7: 0}), ({2: 0}, {7: 0}), ({1: 0, 2: 1.5}, {7: 1, 8: 3})
    assert get_error_counts(score_frames(*frames)) == [0, 0, 1]
    assert get_error_counts(score_frames(*frames[:2], ({2: 1.5, 1: 0}, {7: 1, 8: 3}))) == [1, 1, 0]


def test_matching_is_per_class_and_ignores_unannotated_regions():
    scores = score_frames(({1: 0}, {7: 0}), labels={7: 1})
    assert get_error_counts(scores) == [1, 0, 0] and scores["bus/false_boxes"] == 1 and scores["MOTA"] == -1
    region = Raster.from_extent(np.ones((1, 1, 1), np.int8), (-5, 30, -5, 5))
    scores = score_frames(({1: 0, 2: 10}, {7: 0, 8: 10, 9: 20, 6: 40}), labels={2: -1}, region=region)
    assert get_error_counts(scores) == [0, 1, 0] and scores["car/objects"] == 1


def test_near_pairs_and_linear_assignment_match_dense_reference():
    rng = np.random.default_rng(0)
    for _ in range(100):
        a, b = (rng.uniform(0, 9, (count, 3)) for count in rng.integers(0, 40, 2))
        rows, columns = find_near_pairs(a, b, a[:, 2] / 4, b[:, 2] / 4)
        weight = np.zeros((len(a), len(b)))
        weight[rows, columns] = rng.uniform(-1, 3, len(rows))
        np.testing.assert_array_equal(weight != 0, compute_bev_distances(a, b) <= np.hypot(a[:, 2:], b[:, 2]) / 4)
        matched = solve_linear_assignment(rows, columns, weight[rows, columns])
        gains = weight.clip(min=0)
        assert len(set(matched[0])) == len(matched[0])
        assert weight[matched].sum() == pytest.approx(gains[linear_sum_assignment(gains, maximize=True)].sum())
