"""Point columns, label types and class-name lookup."""

import numpy as np
import pytest

from lidarpan.errors import InputError
from lidarpan.structures import Boxes, Sample, Scan
from lidarpan.structures.batch import Batch
from lidarpan.structures.taxonomy import find_class_indices


@pytest.mark.parametrize("row", [[1, 2, 3], [1, 2, 3, 0.5]])
def test_sample_pads_missing_columns_with_zeros(row):
    points = Sample("frame", np.array([row], np.float64)).points
    assert points.dtype == np.float32
    assert points.tolist() == [[*row, 0, 0][:5]]


@pytest.mark.parametrize(("shape", "names"), [((4, 6), ()), ((4, 2), ()), ((4,), ()), ((4, 5), ("elongation",))])
def test_sample_rejects_columns_that_do_not_match_feature_names(shape, names):
    with pytest.raises(InputError, match=r"frame: Sample\.points .* Sample\.feature_names"):
        Sample("frame", np.zeros(shape, np.float32), feature_names=names)


def test_select_features_reorders_and_names_a_missing_feature():
    scan = Scan(np.arange(8, dtype=np.float32)[None], feature_names=("red", "green", "blue"))
    assert scan.select_features(("blue", "red")).points.tolist() == [[0, 1, 2, 3, 4, 7, 5]]
    with pytest.raises(InputError, match="no feature 'elongation'"):
        scan.select_features(("elongation",))


def test_batch_rejects_samples_with_different_features():
    samples = [Sample(name, np.zeros((1, 6)), feature_names=(name,)) for name in ("red", "blue")]
    with pytest.raises(InputError, match="same features"):
        Batch.from_samples(samples)


@pytest.mark.parametrize(
    ("velocity", "expected"),
    [(None, {"boxes"}), (np.full((1, 2), np.nan), {"boxes"}), (np.zeros((1, 2)), {"boxes", "velocity"})],
)
def test_batch_reports_velocity_only_if_a_box_has_one(velocity, expected):
    boxes = Boxes(np.ones((1, 7), np.float32), np.zeros(1, np.int64), velocity=velocity)
    assert Batch.from_samples([Sample("frame", np.ones((1, 5)), boxes=boxes)]).label_types == expected


def test_find_class_indices_ignores_case_and_separators():
    assert find_class_indices(["Traffic Sign", "bus", None], ["car", "traffic-sign"]) == [1, -1, -1]
