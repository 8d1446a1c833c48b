"""Draws points and boxes on camera images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont

from lidarpan.geometry.cameras import compute_in_image_mask, project_points
from lidarpan.geometry.transforms import to_homogeneous
from lidarpan.structures import Boxes, CameraImage, Prediction, Scan
from lidarpan.structures.camera import ResizeCrop
from lidarpan.viz.canvas import TEXT_COLOR, Canvas, Rect, sanitize_text, suppress_glyph_warnings
from lidarpan.viz.scene import BOX_EDGE_PATH, build_palettes, compute_box_corners

_NEAR_DEPTH = 0.2
"""Meters. Box edges are clipped at this depth."""
_COLOR_DEPTH_RANGE = (2.0, 80.0)
"""The depths in meters at the two ends of the logarithmic color scale."""
_BOX_EDGES = np.array([*pairwise(BOX_EDGE_PATH), (0, 7), (3, 4)])
"""Pairs of corner indices: every edge, and a cross on the front face."""
_PICTURE_WIDTH = 1600
_MARGIN = 12
_HEADING_HEIGHT = 34


def compute_depth_colors(depth: np.ndarray) -> np.ndarray:
    """Return (N, 3) RGB from 0 to 1 for (N,) positive `depth` in meters: red is near and blue is far."""
    return colormaps["turbo_r"](np.interp(np.log(depth), np.log(_COLOR_DEPTH_RANGE), (0.1, 0.95)))[:, :3]


def _to_bytes(colors: np.ndarray) -> np.ndarray:
    return (np.asarray(colors).clip(0, 1) * 255).round().astype(np.uint8)


def _draw_points(camera: CameraImage, xyz: np.ndarray, colors: np.ndarray | None, point_size: int) -> np.ndarray:
    """Return a copy of the image of `camera` with a square of `point_size` pixels at each point, the nearest on top."""
    image = camera.image.copy()
    pixels, depth = project_points(xyz, camera.intrinsics, camera.camera_from_lidar)
    indices = np.flatnonzero(compute_in_image_mask(pixels, camera.image_size))
    indices = indices[np.argsort(-depth[indices])]
    point_colors = _to_bytes(compute_depth_colors(depth[indices]) if colors is None else colors[indices])
    offsets = np.array(list(np.ndindex(point_size, point_size))) - (point_size - 1) / 2
    squares = (pixels[indices, None] + offsets).clip(0, np.subtract(camera.image_size[::-1], 1)).astype(np.intp)
    image[squares[..., 1], squares[..., 0]] = point_colors[:, None]
    return image


def _project_box_edges(camera: CameraImage, corners: np.ndarray) -> np.ndarray:
    """Return the (E, 2, 2) pixel coordinates of the visible part of each edge between the (8, 3) `corners`."""
    height, width = camera.image_size
    projection = camera.intrinsics @ camera.camera_from_lidar[:3]
    homogeneous = (corners @ projection[:, :3].T + projection[:, 3])[_BOX_EDGES]
    # The signed distances of both ends from the near plane and the four sides of the frustum; positive is inside.
    plane_normals = np.array([[0, 0, 1], [1, 0, 0], [0, 1, 0], [-1, 0, width], [0, -1, height]])
    start, end = (homogeneous @ plane_normals.T - [_NEAR_DEPTH, 0, 0, 0, 0]).transpose(1, 0, 2)
    with np.errstate(divide="ignore", invalid="ignore"):
        crossing = start / (start - end)
    fractions = np.column_stack([np.where(start < 0, crossing, 0).max(1), np.where(end < 0, crossing, 1).min(1)])
    visible_mask = (fractions[:, 0] < fractions[:, 1]) & ~((start < 0) & (end < 0)).any(axis=1)
    homogeneous = homogeneous[visible_mask]
    clipped = homogeneous[:, :1] + fractions[visible_mask, :, None] * np.diff(homogeneous, axis=1)
    return clipped[..., :2] / clipped[..., 2:]


def draw_camera(
    camera: CameraImage,
    xyz: np.ndarray | None = None,
    colors: np.ndarray | None = None,
    boxes: Boxes | None = None,
    box_colors: np.ndarray | None = None,
    captions: Sequence[str] = (),
    point_size: int = 2,
) -> np.ndarray:
    """Return the (height, width, 3) uint8 image of `camera` with points and boxes drawn on it.

    `xyz` is (N, 3+) and, like `boxes`, in the source frame of `camera.camera_from_lidar`. `colors` (N, 3) and
    `box_colors` (M, 3) are RGB from 0 to 1; by default points are colored by depth and boxes are white. `captions` has
    one text for each box, or is empty. `point_size` is in pixels.
    """
    image = Image.fromarray(camera.image if xyz is None else _draw_points(camera, xyz, colors, point_size))
    if boxes:
        drawing = ImageDraw.Draw(image)
        font = ImageFont.load_default(12)
        corners = compute_box_corners(boxes).astype(np.float64)
        depth = project_points(boxes.center, camera.intrinsics, camera.camera_from_lidar)[1]
        for index in np.argsort(-depth):
            if np.isfinite(corners[index]).all() and len(edges := _project_box_edges(camera, corners[index])):
                color = "white" if box_colors is None else tuple(_to_bytes(box_colors[index]).tolist())
                for edge in edges:
                    drawing.line(edge.ravel().tolist(), color, 1 + (image.width > 600))
                if captions:
                    left, top = edges.min(axis=(0, 1))
                    text = sanitize_text(captions[index], 40)
                    drawing.text((left, max(top - 15, 0)), text, color, font, stroke_width=1, stroke_fill="black")
    return np.asarray(image)


def draw_prediction(camera: CameraImage, points: np.ndarray, prediction: Prediction) -> np.ndarray:
    """Return the image of `camera` with the boxes of `prediction` and those of the (N, 3+) `points` that have a class.

    Without point classes, no points are drawn. All three are in one frame, and the boxes are upright in it.
    """
    point_palette, box_palette = build_palettes(prediction)
    xyz = colors = box_colors = None
    captions = []
    if prediction.semantic is not None:
        labeled_mask = prediction.semantic >= 0
        xyz = points[labeled_mask]
        colors = point_palette[prediction.semantic[labeled_mask]]
    if (boxes := prediction.boxes) is not None:
        box_colors = box_palette[boxes.label]
        names = (*prediction.box_names, "")
        captions = [f"{names[label]} {boxes.format_caption(index)}".strip() for index, label in enumerate(boxes.label)]
    return draw_camera(camera, xyz, colors, boxes, box_colors, captions)


def resize_for_picture(cameras: Sequence[CameraImage], column_count: int) -> list[CameraImage]:
    """Return `cameras` at the width of one of the `column_count` columns of `save_image_grid`, and at most square."""
    max_length = (_PICTURE_WIDTH - _MARGIN) // column_count - _MARGIN
    return [_resize_to_fit(camera, (max_length, max_length)) for camera in cameras]


def _resize_to_fit(camera: CameraImage, max_size: tuple[int, int]) -> CameraImage:
    """Return `camera` at the largest size of its aspect ratio within `max_size`, a height and a width."""
    scale = min(np.divide(max_size, camera.image_size))
    size = max(1, round(camera.image_size[0] * scale)), max(1, round(camera.image_size[1] * scale))
    return ResizeCrop(size, (0, 0), size).apply_to_camera(camera)


def draw_scan_cameras(scan: Scan, prediction: Prediction, max_size: tuple[int, int]) -> dict[str, np.ndarray]:
    """Return `draw_prediction` of each camera of `scan` by name, within `max_size`, a height and a width.

    `prediction` is that of a predictor: it includes the scan's origin, and its boxes are upright in the leveled frame.
    """
    leveled = prediction.translate_origin(scan.origin, inverse=True).upright()
    with np.errstate(invalid="ignore", over="ignore"):
        xyz = prediction.levelled(scan.points[:, :3])
    leveled_from_scan = np.eye(4) if prediction.rotation is None else to_homogeneous(prediction.rotation)
    return {
        camera.name: draw_prediction(_resize_to_fit(camera, max_size).apply_transform(leveled_from_scan), xyz, leveled)
        for camera in scan.cameras
    }


def save_image_grid(images: Mapping[str, np.ndarray], column_count: int, path: Path, title: str) -> None:
    """Write a PNG to `path` with `title` and the (height, width, 3) uint8 `images`, by heading, in `column_count`."""
    cell_height, cell_width = np.max([image.shape[:2] for image in images.values()], axis=0).tolist()
    row_height = cell_height + _HEADING_HEIGHT
    height = math.ceil(len(images) / column_count) * row_height + _HEADING_HEIGHT + _MARGIN
    canvas = Canvas(column_count * (cell_width + _MARGIN) + _MARGIN, height)
    canvas.draw_text(_MARGIN, height - 26, sanitize_text(title, 140), 19, TEXT_COLOR, weight="bold")
    for index, (heading, image) in enumerate(images.items()):
        row, column = divmod(index, column_count)
        top = height - 2 * _HEADING_HEIGHT - row * row_height
        rect = Rect(_MARGIN + column * (cell_width + _MARGIN), top, image.shape[1], image.shape[0])
        canvas.draw_panel(replace(rect, bottom=top - rect.height), image[::-1], sanitize_text(heading, 80))
    with suppress_glyph_warnings():
        canvas.save_png(path)


def save_projections(
    cameras: Sequence[CameraImage], points: np.ndarray, labels: Prediction, path: Path, title: str
) -> None:
    """Write a PNG to `path` with `title` and, on each of `cameras`, the boxes of `labels` and the (N, 3+) `points`.

    Points are colored by depth, so that a calibration error shows as depth edges that miss the image's edges.
    """
    column_count = min(len(cameras), 2)
    box_colors = None if labels.boxes is None else build_palettes(labels)[1][labels.boxes.label]
    images = {}
    for camera in resize_for_picture(cameras, column_count):
        pixels = project_points(points, camera.intrinsics, camera.camera_from_lidar)[0]
        heading = f"{camera.name}: {compute_in_image_mask(pixels, camera.image_size).sum():,} points"
        images[heading] = draw_camera(camera, points, None, labels.boxes, box_colors)
    save_image_grid(images, column_count, path, title)
