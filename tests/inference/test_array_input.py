import numpy as np
import pytest

from lidarpan.inference.array_input import copy_normalized_array
from lidarpan.io.scans import scan_from_array

POINTS = np.random.default_rng(0).uniform([-40, -40, -2, 0], [40, 40, 2, 1], (1001, 4)).astype(np.float32)


def replace_value(row, column, value):
    points = POINTS.copy()
    points[row, column] = value
    return points


@pytest.mark.parametrize("array", [POINTS, POINTS[:1], replace_value(7, 0, np.nan), replace_value(slice(None), 3, 1)])
def test_copy_equals_the_general_conversion(array):
    actual = copy_normalized_array(array)
    np.testing.assert_array_equal(actual.points, scan_from_array(array).points)
    assert not np.shares_memory(actual.points, array)


@pytest.mark.parametrize(
    "array",
    [
        *(replace_value(-1, 3, value) for value in (1.01, -0.01, np.nan)),
        POINTS + np.float32([900, 700, 0, 0]),
        POINTS[::2],
        POINTS[:, :3].copy(),
        POINTS.astype(">f4"),
        POINTS.tolist(),
    ],
)
def test_array_that_needs_a_conversion_is_left_to_it(array):
    assert copy_normalized_array(array) is None
