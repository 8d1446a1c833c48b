"""Comparison of an exported model's predictions with `Predictor`'s."""

import numpy as np


def assert_predictions_match(actual, expected):
    """Boxes must agree to 2 mm, and labels on all but 0.1% of the points, which may lie on a voxel's or box's face."""
    for name in ("boxes", "semantic", "instance", "bev"):
        assert (getattr(actual, name) is None) == (getattr(expected, name) is None), name
    tolerances = {"rtol": 0, "atol": 2e-3}
    if expected.boxes is not None:
        np.testing.assert_array_equal(actual.boxes.label, expected.boxes.label)
        np.testing.assert_allclose(actual.boxes.score, expected.boxes.score, **tolerances)
        difference = actual.boxes.geometry - expected.boxes.geometry
        difference[:, 6] = np.angle(np.exp(1j * difference[:, 6]))
        np.testing.assert_allclose(difference, 0, **tolerances)
        if expected.boxes.velocity is not None:
            np.testing.assert_allclose(actual.boxes.velocity, expected.boxes.velocity, **tolerances)
    for name in ("semantic", "instance"):
        if (labels := getattr(expected, name)) is not None:
            assert getattr(actual, name).shape == labels.shape
            assert np.count_nonzero(getattr(actual, name) != labels) <= len(labels) // 1000, name
    if expected.bev is not None:
        np.testing.assert_allclose(actual.bev, expected.bev, **tolerances)
    assert actual.point_values.keys() == expected.point_values.keys()
    for name, values in expected.point_values.items():
        np.testing.assert_allclose(actual.point_values[name], values, **tolerances)
