"""Scoring of saved results in a model's taxonomy that differs from the dataset's."""

import json
from pathlib import Path

import numpy as np
import pytest

from lidarpan.inference.predictor import STARTER_MODEL_PATH
from lidarpan.io.results import write_result
from lidarpan.structures import Boxes, Prediction, Taxonomy


def run_evaluate(lidarpan, *arguments):
    status, _, errors = lidarpan("evaluate", *arguments, "--json", "scores.json")
    assert status == 0, errors
    return json.loads(Path("scores.json").read_text())


@pytest.mark.parametrize(
    ("directory", "scenes", "metric_name"),
    [("semantickitti", "01", "panoptic/vehicle/PQ"), ("kitti", "000010", "detection/vehicle/AP")],
)
def test_saved_starter_results_match_direct_scores(lidarpan, real_data, directory, scenes, metric_name):
    data = "--data", real_data / directory, f"data.val_scenes={scenes}"
    assert lidarpan("infer", *data)[0] == 0
    expected = run_evaluate(lidarpan, *data)
    assert metric_name in expected
    assert run_evaluate(lidarpan, *data, "--predictions", "results") == pytest.approx(expected)
    assert run_evaluate(lidarpan, *data, "--predictions", "results", "--model", STARTER_MODEL_PATH) == pytest.approx(
        expected
    )


def test_results_with_other_classes_require_model_option(lidarpan, real_data):
    boxes = Boxes(np.ones((1, 7), np.float32), np.zeros(1, np.int64))
    write_result(Prediction(Taxonomy(things=("vehicle",)), boxes), "results", "000010")
    data = "--data", real_data / "kitti", "data.val_scenes=000010", "--predictions", "results"
    status, _, errors = lidarpan("evaluate", *data)
    assert status == 1 and "unknown box class 'vehicle'" in errors and "--model" in errors
    assert run_evaluate(lidarpan, *data, "--model", STARTER_MODEL_PATH)["detection/vehicle/AP"] == 0
