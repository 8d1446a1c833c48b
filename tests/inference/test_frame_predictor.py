"""Separation of low-score boxes, and their round trip through result files."""

import numpy as np
import pytest

from lidarpan.inference.sequence import WriteOptions, predict_files
from lidarpan.inference.sequence.frame_predictor import split_low_score_boxes
from lidarpan.io.results import read_result
from lidarpan.io.scans import write_scan
from lidarpan.structures import Boxes, Prediction
from tests.cli.test_infer_sequences import TAXONOMY, FixedBoxPredictor

BOXES = Boxes(
    np.float32([[9 * index, 5, 0, 4, 2, 2, 0] for index in range(3)]), np.zeros(3, int), np.float32([0.9, 0.3, 0.1])
)
PREDICTION = Prediction(TAXONOMY, BOXES, np.zeros(5, np.int32), np.int32([0, 1, 2, 4, 5]))


def test_split_renumbers_instances_without_gaps():
    prediction, low_score_boxes = split_low_score_boxes(PREDICTION, 0.3)
    assert len(prediction.boxes) == 2 and low_score_boxes.score.tolist() == [np.float32(0.1)]
    assert prediction.instance.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("track", [False, True])
def test_default_result_holds_every_box_for_scoring(tmp_path, track):
    class Predictor(FixedBoxPredictor):
        def predict(self, scan, min_score, **options):
            assert min_score == 0
            return PREDICTION

        __call__ = predict

    write_scan(tmp_path / "a.npy", np.float32([[9 * index, 5, 0] for index in range(5)]))
    predict_files(tmp_path / "a.npy", tmp_path, Predictor(), track=track, write_options=WriteOptions(picture=False))
    assert len(read_result(tmp_path, "a", TAXONOMY).boxes) == 2
    actual = read_result(tmp_path, "a", TAXONOMY, low_score_boxes=True)
    np.testing.assert_array_equal(actual.boxes.geometry, BOXES.geometry)
    assert actual.tracked == track and len(set(actual.instance)) == 5
    assert track or actual.instance.tolist() == PREDICTION.instance.tolist()
