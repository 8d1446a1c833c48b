import numpy as np
import pytest

from lidarpan.geometry.cameras import Distortion, compute_undistortion_map

INTRINSICS = np.array([[90, 0, 62], [0, 95, 41], [0, 0, 1.0]])


@pytest.mark.parametrize(
    ("model", "coefficients"),
    [
        ("plumb_bob", (-0.2, 0.05, 0.003, -0.002)),
        ("plumb_bob", (-0.2, 0.05, 0.003, -0.002, 0.01)),
        ("rational_polynomial", (0.4, 0.1, 0.003, -0.002, 0.01, 0.7, 0.2, 0.03)),
        ("equidistant", (0.05, -0.02, 0.01, -0.003)),
    ],
)
def test_undistortion_map_matches_opencv(model, coefficients):
    cv2 = pytest.importorskip("cv2")
    module = cv2.fisheye if model == "equidistant" else cv2
    # OpenCV's pixel centers are at integers.
    camera_matrix = INTRINSICS - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]
    expected = module.initUndistortRectifyMap(
        camera_matrix, np.array(coefficients), np.eye(3), camera_matrix, (120, 80), cv2.CV_32FC1
    )
    actual = compute_undistortion_map(INTRINSICS, Distortion(model, coefficients), (80, 120))
    np.testing.assert_allclose(actual - 0.5, np.dstack(expected), atol=1e-3)


def test_point_beyond_the_monotonic_radius_has_no_distorted_position():
    # r - r³ / 3 increases up to r = 1.
    distorted = Distortion("plumb_bob", (-1 / 3, 0, 0, 0)).distort_points(np.array([[0.9, 0], [1.6, 0]]))
    np.testing.assert_allclose(distorted, [[0.657, 0], [np.nan, np.nan]])
