"""Bilinear image warping. Pixel (i, j) covers [j, j + 1) × [i, i + 1)."""

import numpy as np

from lidarpan_ops.jit import jit


@jit()
def remap_bilinear(image: np.ndarray, source_pixels: np.ndarray) -> np.ndarray:
    """Sample the (H, W, 3) uint8 `image` at the (h, w, 2) float32 `source_pixels` (u, v). Outside, it is black."""
    height, width = image.shape[:2]
    output = np.zeros((source_pixels.shape[0], source_pixels.shape[1], 3), np.uint8)
    for row in range(output.shape[0]):
        for column in range(output.shape[1]):
            u = source_pixels[row, column, 0]
            v = source_pixels[row, column, 1]
            if not (0 <= u < width and 0 <= v < height):
                continue
            # Fixed point with 8 fractional bits, relative to pixel centers.
            x = max(int(u * 256) - 128, 0)
            y = max(int(v * 256) - 128, 0)
            left = x >> 8
            top = y >> 8
            right = min(left + 1, width - 1)
            bottom = min(top + 1, height - 1)
            x_weight = x & 255
            y_weight = y & 255
            for channel in range(3):
                upper = image[top, left, channel] * (256 - x_weight) + image[top, right, channel] * x_weight
                lower = image[bottom, left, channel] * (256 - x_weight) + image[bottom, right, channel] * x_weight
                output[row, column, channel] = (upper * (256 - y_weight) + lower * y_weight + 32768) >> 16
    return output


def warp_affine(image: np.ndarray, new_from_old: np.ndarray) -> np.ndarray:
    """Return the (H, W, 3) uint8 `image` under the (3, 3) map `new_from_old` of (u, v, 1). The rest is black."""
    height, width = image.shape[:2]
    old_from_new = np.linalg.inv(new_from_old)[:2]
    column_terms = np.outer(np.arange(width) + 0.5, old_from_new[:, 0]).astype(np.float32)
    row_terms = (np.outer(np.arange(height) + 0.5, old_from_new[:, 1]) + old_from_new[:, 2]).astype(np.float32)
    # As complex numbers, the (u, v) pairs are added in one contiguous loop.
    source_pixels = row_terms.view(np.complex64) + column_terms.view(np.complex64).T
    return remap_bilinear(np.ascontiguousarray(image), source_pixels.view(np.float32).reshape(height, width, 2))
