"""Pinhole projection and lens distortion.

Camera frames have optical axes: x right, y down, z forward. Pixel (i, j) covers [j, j + 1) × [i, i + 1).
"""

from dataclasses import dataclass

import numpy as np

from lidarpan.errors import InputError

DISTORTION_COEFFICIENT_COUNTS = {"plumb_bob": (4, 5), "rational_polynomial": (8,), "equidistant": (4,)}
"""The valid numbers of coefficients of each distortion model, under its ROS name."""
OPTICAL_FROM_BODY = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1.0]])
"""The rotation to optical axes from a camera frame with x forward, y left and z up."""


def project_points(
    xyz: np.ndarray, intrinsics: np.ndarray, camera_from_lidar: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Project `xyz`, (N, 3+) points in meters, with (3, 3) `intrinsics` and the (4, 4) `camera_from_lidar`.

    Returns (N, 2) pixel coordinates (u, v), which are NaN for a point that is not finite or not in front of the
    camera, and the (N,) depth in meters along the camera's z axis.
    """
    projection = intrinsics @ camera_from_lidar[:3]
    with np.errstate(invalid="ignore", over="ignore"):
        homogeneous = xyz[:, :3] @ projection[:, :3].T + projection[:, 3]
        depth = homogeneous[:, 2]
        return homogeneous[:, :2] / np.where(depth > 0, depth, np.nan)[:, None], depth


def decompose_projection(projection: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split the (3, 4) `projection` K [I | t] of a rectified camera into (3, 3) K and the (4, 4) translation by t."""
    intrinsics = projection[:, :3] / projection[2, 2]
    camera_from_rectified = np.eye(4)
    camera_from_rectified[:3, 3] = np.linalg.solve(projection[:, :3], projection[:, 3])
    return intrinsics, camera_from_rectified


def compute_in_image_mask(pixels: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Return an (N,) mask of the (N, 2) `pixels` (u, v) that are inside an image of `image_size` (height, width)."""
    return ((pixels >= 0) & (pixels < image_size[::-1])).all(axis=1)


@dataclass(frozen=True)
class Distortion:
    """A lens distortion model with its coefficients, in the order that ROS and OpenCV use.

    `plumb_bob` has k1, k2, p1, p2 and optionally k3; `rational_polynomial` adds k4 to k6; `equidistant` has k1 to k4.
    """

    model: str
    coefficients: tuple[float, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "coefficients", tuple(map(float, self.coefficients)))
        if (counts := DISTORTION_COEFFICIENT_COUNTS.get(self.model)) is None:
            raise InputError(
                f"unknown distortion model '{self.model}'; expected one of {', '.join(DISTORTION_COEFFICIENT_COUNTS)}."
            )
        if len(self.coefficients) not in counts or not np.isfinite(self.coefficients).all():
            raise InputError(
                f"the distortion coefficients are {list(self.coefficients)}; expected "
                f"{' or '.join(map(str, counts))} finite numbers for the model '{self.model}'."
            )

    @property
    def is_identity(self) -> bool:
        """Whether the lens is a pinhole. An equidistant lens never is."""
        return self.model != "equidistant" and not any(self.coefficients)

    def distort_points(self, xy: np.ndarray) -> np.ndarray:
        """Return the distorted positions of `xy`, (..., 2) normalized coordinates (X / Z, Y / Z).

        The result is NaN beyond the radius at which the polynomial stops increasing, as it maps such points back into
        the image.
        """
        x = xy[..., 0]
        y = xy[..., 1]
        radius = np.hypot(x, y)
        distorted = xy * self._compute_radial_factor(radius)[..., None]
        if self.model != "equidistant":
            p1, p2 = self.coefficients[2:4]
            distorted[..., 0] += 2 * p1 * x * y + p2 * (radius**2 + 2 * x**2)
            distorted[..., 1] += 2 * p2 * x * y + p1 * (radius**2 + 2 * y**2)
        distorted[~(radius <= self._find_max_radius())] = np.nan
        return distorted

    def _compute_radial_factor(self, radius: np.ndarray) -> np.ndarray:
        evaluate_polynomial = np.polynomial.polynomial.polyval
        if self.model == "equidistant":
            angle = np.arctan(radius)
            angle_per_radius = np.divide(angle, radius, out=np.ones_like(angle), where=radius > 0)
            return angle_per_radius * evaluate_polynomial(angle**2, (1, *self.coefficients))
        numerator = evaluate_polynomial(radius**2, (1, *self.coefficients[:2], *self.coefficients[4:5]))
        return numerator / evaluate_polynomial(radius**2, (1, *self.coefficients[5:]))

    def _find_max_radius(self) -> float:
        """Return the normalized radius up to which the distorted radius increases."""
        radii = np.tan(np.linspace(0, np.radians(89), 2048))
        decreasing_indices = np.flatnonzero(np.diff(radii * self._compute_radial_factor(radii)) <= 0)
        return radii[decreasing_indices[0] if len(decreasing_indices) else -1]


def compute_undistortion_map(intrinsics: np.ndarray, distortion: Distortion, image_size: tuple[int, int]) -> np.ndarray:
    """Return the (height, width, 2) source position (u, v) of each pixel center of an undistorted image.

    Both images have the (3, 3) `intrinsics` and `image_size` (height, width). A pixel without a source is NaN.
    """
    pixel_centers = np.stack(np.meshgrid(np.arange(image_size[1]), np.arange(image_size[0])), axis=-1) + 0.5
    normalized = (pixel_centers - intrinsics[:2, 2]) @ np.linalg.inv(intrinsics[:2, :2]).T
    return distortion.distort_points(normalized) @ intrinsics[:2, :2].T + intrinsics[:2, 2]
