"""Projection from meters to panel pixels, and rasterization of points and map layers with NumPy.

Pixel coordinates increase rightward and upward from the panel's lower left corner; image row 0 is the bottom row.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

PANEL_COLOR = np.array([0.051, 0.063, 0.086])


@dataclass(frozen=True)
class TopView:
    """An orthographic bird's-eye view, with x to the right and y up."""

    size: tuple[int, int]
    corner: np.ndarray
    """x and y at pixel (0, 0)."""
    scale: float
    """Pixels per meter."""

    @classmethod
    def from_points(cls, xy: np.ndarray, size: tuple[int, int], margin: float = 0.04) -> Self:
        """Fit a view of `size` pixels to (N, 2) `xy` in meters, with a fractional `margin` on each side."""
        low, high = (xy.min(axis=0), xy.max(axis=0)) if len(xy) else (np.full(2, -20.0), np.full(2, 20.0))
        scale = float((np.array(size) / np.maximum(high - low, 4)).min() / (1 + 2 * margin))
        return cls(size, (low + high - np.array(size) / scale) / 2, scale)

    def project_points(self, positions: np.ndarray) -> np.ndarray:
        """Project (..., 2+) `positions` in meters to (..., 2) pixels."""
        return (positions[..., :2] - self.corner) * self.scale


@dataclass(frozen=True)
class PerspectiveView:
    size: tuple[int, int]
    eye: np.ndarray
    axes: np.ndarray
    """(3, 3) rows: right, up and forward."""

    @classmethod
    def from_points(cls, xyz: np.ndarray, size: tuple[int, int], sensor_position: np.ndarray | None) -> Self:
        """Place a camera of `size` pixels behind and above the (N, 3) points `xyz`.

        It faces the side of `sensor_position` that a partial scan covers, or otherwise along the scan's longer axis.
        """
        median = np.median(xyz, axis=0)
        extent = np.subtract(*np.quantile(xyz[:, :2], [0.95, 0.05], axis=0))
        sensor_position = median if sensor_position is None else sensor_position
        distance = max(float(np.hypot(*extent)) * 0.62, 4.0)
        asymmetry = np.abs(np.sign((xyz - sensor_position)[:, :2]).mean(axis=0))
        length = np.subtract(*np.quantile(xyz[:, :2], [0.99, 0.01], axis=0))
        axis = asymmetry.argmax() if asymmetry.max() > 0.9 else int(length[1] > 1.1 * length[0])
        forward = np.eye(3)[axis] * (-1 if asymmetry[axis] > 0.9 and median[axis] < sensor_position[axis] else 1)
        pitch = np.radians(27 if size[0] > size[1] else 42)
        view_direction = forward * np.cos(pitch) - [0, 0, np.sin(pitch)]
        right = np.cross(forward, [0, 0, 1])
        target = median + forward * 0.2 * distance
        return cls(
            size, target - view_direction * distance, np.array([right, np.cross(right, view_direction), view_direction])
        )

    @property
    def facing(self) -> str:
        axis = np.abs(self.axes[2, :2]).argmax()
        return "−+"[int(self.axes[2, axis] > 0)] + "xy"[axis]

    def compute_depth(self, positions: np.ndarray) -> np.ndarray:
        """Return the distance in meters of (..., 3) `positions` along the viewing direction."""
        return (positions - self.eye) @ self.axes[2]

    def project_points(self, positions: np.ndarray) -> np.ndarray:
        """Project (..., 3) `positions` in meters to (..., 2) pixels; NaN behind the near plane."""
        camera_xyz = (positions - self.eye) @ self.axes.T
        depth = np.where(camera_xyz[..., 2:] > 0.5, camera_xyz[..., 2:], np.nan)
        return camera_xyz[..., :2] / depth * 0.85 * max(self.size) + np.array(self.size) / 2


def create_panel_image(size: tuple[int, int]) -> np.ndarray:
    """Return an empty (height, width, 4) uint8 image for `size`, which is (width, height)."""
    return np.full((size[1], size[0], 1), _pack_rgba(PANEL_COLOR[None])[0]).view(np.uint8)


def _pack_rgba(colors: np.ndarray) -> np.ndarray:
    """Pack (N, 3) `colors` into (N,) opaque uint32 pixels, which copy much faster than rows of bytes."""
    pixels = np.full((len(colors), 4), 255, np.uint8)
    pixels[:, :3] = colors.clip(0, 1) * 255 + 0.5
    return pixels.view(np.uint32)[:, 0]


def draw_points(
    image: np.ndarray, pixels: np.ndarray, colors: np.ndarray, priority: np.ndarray, point_size: int
) -> None:
    """Draw squares of `point_size` at (N, 2) `pixels` of `image` in (N, 3) `colors`. Higher `priority` is on top."""
    height, width = image.shape[:2]
    x = pixels[:, 0] - (point_size - 1) / 2
    y = pixels[:, 1] - (point_size - 1) / 2
    visible_indices = np.flatnonzero((x >= 0) & (x < width - point_size + 1) & (y >= 0) & (y < height - point_size + 1))
    visible_indices = visible_indices[np.argsort(priority[visible_indices])]
    flat_indices = y[visible_indices].astype(np.intp) * width + x[visible_indices].astype(np.intp)
    z_buffer = np.full(height * width, -1, np.int32)
    rank = np.arange(len(visible_indices), dtype=np.int32)
    for row, column in np.ndindex(point_size, point_size):
        np.maximum.at(z_buffer, flat_indices + (row * width + column), rank)
    covered_indices = np.flatnonzero(z_buffer >= 0)
    image.view(np.uint32).reshape(-1)[covered_indices] = _pack_rgba(colors)[visible_indices[z_buffer[covered_indices]]]


def _resize_mask(layer: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if size[0] >= layer.shape[1] and size[1] >= layer.shape[0]:
        return np.asarray(Image.fromarray(layer.astype(np.float32)).resize(size, Image.Resampling.BILINEAR)) > 0.5
    # Max-pool when downsampling: averaging would erase thin lines.
    return np.asarray(Image.fromarray((layer > 0.5).astype(np.float32)).resize(size, Image.Resampling.BOX)) > 0


def draw_map_layers(
    image: np.ndarray, view: TopView, layers: np.ndarray, extent: tuple[float, ...], colors: np.ndarray
) -> None:
    """Draw (layers, y, x) probabilities `layers`, which cover `extent` in meters, into `image` through `view`.

    Regions above 0.5 are outlined and translucent, in (layers, 3) `colors`, with the smallest layer on top.
    """
    (left, bottom), (right, top) = view.project_points(np.reshape(extent, (2, 2)).T).round().astype(int)
    region = image[bottom:top, left:right, :3]
    if not region.size:
        return
    region += 7  # lighten the background to show the map's extent
    for index in np.argsort(-(layers > 0.5).sum(axis=(1, 2)), kind="stable"):
        mask = _resize_mask(layers[index], (region.shape[1], region.shape[0]))
        padded = np.pad(mask, 1, mode="edge")
        interior_mask = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
        opacity = np.where(interior_mask[mask], 0.6, 1.0)[:, None]
        region[mask] = region[mask] * (1 - opacity) + colors[index] * 255 * opacity
