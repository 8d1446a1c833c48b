"""Images with one Gaussian marker at a known pixel, to check projections against image content."""

import numpy as np
from PIL import Image

from lidarpan.geometry.cameras import project_points


def render_marker(image_size, pixel, sigma=5):
    """Return an (height, width, 3) image with a red marker centered on the continuous coordinates `pixel` (u, v)."""
    rows, columns = (
        np.exp(-0.5 * ((np.arange(image_size[axis]) + 0.5 - pixel[1 - axis]) / sigma) ** 2) for axis in (0, 1)
    )
    image = np.zeros((*image_size, 3), np.uint8)
    image[..., 0] = np.outer(rows, columns) * 255
    return image


def write_marker_image(path, image_size, pixel):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(render_marker(image_size, pixel)).save(path, quality=95, subsampling=0, compress_level=1)


def compute_marker_error(camera, xyz):
    """Return the distance in pixels between the marker's centroid in `camera` and the projection of the point `xyz`."""
    weights = (camera.image[..., 0].astype(float) - 40).clip(0)
    rows, columns = np.indices(weights.shape) + 0.5
    centroid = np.average(columns, weights=weights), np.average(rows, weights=weights)
    pixels, _ = project_points(np.array([xyz], float), camera.intrinsics, camera.camera_from_lidar)
    return np.linalg.norm(pixels[0] - centroid)


def project_brown_conrady(xyz, fx, fy, cx, cy, k1=0, k2=0, p1=0, p2=0, k3=0):
    """Return the distorted pixel of the point `xyz`, in optical axes."""
    x, y = np.divide(xyz[:2], xyz[2])
    r2 = x * x + y * y
    radial = 1 + k1 * r2 + k2 * r2**2 + k3 * r2**3
    u = fx * (x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)) + cx
    v = fy * (y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)) + cy
    return u, v
