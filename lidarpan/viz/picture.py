"""Rendering of a scan and its predictions to one PNG."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.patheffects import withStroke
from matplotlib.transforms import Bbox

from lidarpan.io.scans import scan_from_array
from lidarpan.structures import Prediction, Scan
from lidarpan.structures.colors import assign_class_colors, generate_id_colors
from lidarpan.viz.cameras import draw_scan_cameras
from lidarpan.viz.canvas import TEXT_COLOR, Canvas, Rect, compute_legend_height, sanitize_text, suppress_glyph_warnings
from lidarpan.viz.projection import (
    PANEL_COLOR,
    PerspectiveView,
    TopView,
    create_panel_image,
    draw_map_layers,
    draw_points,
)
from lidarpan.viz.scene import (
    BOX_EDGE_PATH,
    UNLABELED_COLOR,
    Scene,
    build_legend,
    find_drawable_indices,
    subsample_indices,
)

WIDTH = 2000
MAIN_WIDTH = 1120
PANELS_HEIGHT = 1000
HEADER_HEIGHT = 104
MARGIN = 64
GAP = 24
HEADING_HEIGHT = 44
MAX_CAMERA_HEIGHT = 600
CAPTION_SIZE = 12
MAX_CAPTIONS = 100
MAX_DRAWN_POINTS = 1_500_000
"""Exceeds the pixel count of a panel."""


def _get_point_size(scene: Scene) -> int:
    """Return the point size in pixels for `scene`: sparse scans need larger points."""
    return 2 if len(scene.xyz) > 50_000 else 3


def _compute_box_rgba(scene: Scene, opacity: float) -> np.ndarray:
    """Return (M, 4) colors for the boxes of `scene`, with `opacity` reduced for low scores."""
    score = np.ones(len(scene.boxes)) if scene.boxes.score is None else np.nan_to_num(scene.boxes.score)
    return np.column_stack([scene.box_colors, opacity * (0.35 + score).clip(0.35, 1)])


def _fit_top_view(scene: Scene, size: tuple[int, int]) -> TopView:
    """Fit a view of `size` pixels to the boxes and points of `scene`, excluding outliers."""
    xy = scene.xyz[:, :2]
    quantile_bounds = np.quantile(xy, [0.008, 0.992], axis=0, method="nearest") if len(xy) else xy
    return TopView.from_points(
        np.concatenate([quantile_bounds, scene.boxes.compute_bev_corners().reshape(-1, 2)]), size
    )


def _draw_bev_boxes(canvas: Canvas, rect: Rect, view: TopView, scene: Scene, width: float) -> None:
    """Draw the BEV outline of each box, with an arrowhead at the front."""
    corners = view.project_points(scene.boxes.compute_bev_corners())
    canvas.draw_polygons(rect, corners, _compute_box_rgba(scene, 0.1), _compute_box_rgba(scene, 1), width)
    front = (corners[:, 0] + corners[:, 3]) / 2
    forward = np.column_stack([np.cos(scene.boxes.yaw), np.sin(scene.boxes.yaw)])
    forward = forward * (scene.boxes.size[:, 1:2] * view.scale * 0.4).clip(2 * width, 10)
    lateral = forward[:, ::-1] * [-0.8, 0.8]
    canvas.draw_polygons(
        rect, np.stack([front + lateral, front + 1.3 * forward, front - lateral], axis=1), _compute_box_rgba(scene, 1)
    )


def _draw_box_captions(canvas: Canvas, rect: Rect, view: TopView, scene: Scene) -> None:
    """Draw each box's track id and score above or below it, omitting those that would cover a higher score's."""
    corners = view.project_points(scene.boxes.compute_bev_corners())
    panel = Bbox.from_bounds(0, 0, *rect.size)
    occupied_bounds: list[Bbox] = []
    for index in range(len(corners))[::-1][:MAX_CAPTIONS]:
        if not (caption := scene.boxes.format_caption(index)):
            continue
        width = 0.65 * CAPTION_SIZE * len(caption)
        x = corners[index, :, 0].mean()
        for y in (corners[index, :, 1].max() + 5, corners[index, :, 1].min() - 5 - CAPTION_SIZE):
            bounds = Bbox.from_bounds(x - width / 2, y, width, CAPTION_SIZE)
            if panel.contains(*bounds.p0) and panel.contains(*bounds.p1) and not bounds.count_overlaps(occupied_bounds):
                occupied_bounds.append(bounds)
                outline = [withStroke(linewidth=3, foreground=PANEL_COLOR)]
                position = (rect.left + x, rect.bottom + y + 1)
                canvas.draw_text(*position, caption, CAPTION_SIZE, TEXT_COLOR, ha="center", path_effects=outline)
                break


def _draw_sensor_marker(canvas: Canvas, rect: Rect, view: TopView, scene: Scene) -> None:
    if scene.sensor_position is not None:
        cross = np.array([[[-6, 0], [6, 0]], [[0, -6], [0, 6]]])
        canvas.draw_lines(rect, view.project_points(scene.sensor_position) + cross, TEXT_COLOR, 1.5)


def _draw_main_panel(canvas: Canvas, rect: Rect, scene: Scene, heading: str) -> None:
    view = _fit_top_view(scene, rect.size)
    image = create_panel_image(rect.size)
    draw_points(image, view.project_points(scene.xyz), scene.colors, scene.priority, _get_point_size(scene))
    canvas.draw_panel(rect, image, heading)
    canvas.draw_axes(rect, view)
    _draw_bev_boxes(canvas, rect, view, scene, 1.6)
    _draw_box_captions(canvas, rect, view, scene)
    _draw_sensor_marker(canvas, rect, view, scene)
    canvas.draw_scale_bar(rect, view)
    if not len(scene.xyz):
        canvas.draw_text(
            rect.left + rect.width / 2, rect.bottom + rect.height * 0.55, "No points to show", 22, ha="center"
        )


def _draw_perspective_panel(canvas: Canvas, rect: Rect, scene: Scene) -> None:
    view = PerspectiveView.from_points(scene.xyz, rect.size, scene.sensor_position)
    image = create_panel_image(rect.size)
    draw_points(
        image, view.project_points(scene.xyz), scene.colors, -view.compute_depth(scene.xyz), _get_point_size(scene)
    )
    canvas.draw_panel(rect, image, f"From behind and above, facing {view.facing}")
    corners = view.project_points(scene.compute_box_corners())
    visible_mask = np.isfinite(corners).all(axis=(1, 2))
    canvas.draw_polygons(rect, corners[visible_mask][:, [0, 3, 7, 4]], _compute_box_rgba(scene, 0.3)[visible_mask])
    canvas.draw_lines(rect, corners[visible_mask][:, BOX_EDGE_PATH], _compute_box_rgba(scene, 1)[visible_mask], 1.2)


def _draw_instance_panel(canvas: Canvas, rect: Rect, scene: Scene, instance: np.ndarray) -> None:
    instance_ids = instance[scene.point_indices]
    xyz = scene.xyz[instance_ids > 0]
    instance_ids = instance_ids[instance_ids > 0]
    view = _fit_top_view(scene, rect.size)
    image = create_panel_image(rect.size)
    if len(xyz):
        min_bounds = np.median(xyz[:, :2], axis=0) + np.array([[-10], [10]])
        view = TopView.from_points(np.concatenate([xyz[:, :2], min_bounds]), rect.size)
    background_colors = PANEL_COLOR + scene.colors.mean(axis=1, keepdims=True) * UNLABELED_COLOR
    draw_points(image, view.project_points(scene.xyz), background_colors, scene.priority, 1)
    draw_points(image, view.project_points(xyz), generate_id_colors(instance_ids), xyz[:, 2], 3)
    canvas.draw_panel(rect, image, f"Instances: {len(np.unique(instance[instance > 0])):,}")
    _draw_sensor_marker(canvas, rect, view, scene)
    canvas.draw_scale_bar(rect, view)


def _draw_map_panel(canvas: Canvas, rect: Rect, scene: Scene, prediction: Prediction) -> None:
    assert prediction.bev is not None and scene.bev_extent is not None
    view = TopView.from_points(np.reshape(scene.bev_extent, (2, 2)).T, rect.size, 0)
    image = create_panel_image(rect.size)
    draw_map_layers(image, view, prediction.bev, scene.bev_extent, assign_class_colors(prediction.bev_names))
    canvas.draw_panel(rect, image, "Map")
    _draw_bev_boxes(canvas, rect, view, scene, 1)
    _draw_sensor_marker(canvas, rect, view, scene)
    canvas.draw_scale_bar(rect, view)


def _lay_out_cameras(scan: Scan, prediction: Prediction) -> tuple[list[tuple[Rect, np.ndarray, str]], int]:
    """Return the rectangle, image and heading of each camera of `scan`, in rows from y = 0 down, and their height."""
    if not scan.cameras:
        return [], 0
    column_count = 2 if len(scan.cameras) == 4 else min(len(scan.cameras), 3)
    column_width = (WIDTH - MARGIN) // column_count
    images = draw_scan_cameras(scan, prediction, (MAX_CAMERA_HEIGHT, column_width - GAP))
    row_height = max(map(len, images.values())) + HEADING_HEIGHT
    panels = []
    for index, (name, image) in enumerate(images.items()):
        row, column = divmod(index, column_count)
        height, width = image.shape[:2]
        rect = Rect(MARGIN + column * column_width, -row * row_height - height, width, height)
        panels.append((rect, image[::-1], sanitize_text(name, 50)))
    return panels, -(-len(images) // column_count) * row_height


@suppress_glyph_warnings()
def save_picture(scan: Scan | np.ndarray, prediction: Prediction, path: str | Path, title: str) -> None:
    """Write a PNG of `scan` (a `Scan` or (N, 3 to 5) points) and `prediction` to `path`, headed by `title`.

    It shows classes and boxes in two views, instances and the map, omitting whatever `prediction` lacks. A tilted scan
    is drawn in the leveled frame. The classes and boxes are also drawn on each image in `scan.cameras`.
    """
    if not isinstance(scan, Scan):
        scan = scan_from_array(scan)
    indices = subsample_indices(find_drawable_indices(scan.points), prediction.instance, MAX_DRAWN_POINTS)
    scene = Scene.from_scan(scan, prediction, indices)
    legend = build_legend(prediction)
    bottom = sum(map(compute_legend_height, legend.values())) + 54
    camera_panels, cameras_height = _lay_out_cameras(scan, prediction)
    canvas = Canvas(WIDTH, bottom + PANELS_HEIGHT + cameras_height + HEADER_HEIGHT)
    for rect, image, heading in camera_panels:
        canvas.draw_panel(replace(rect, bottom=rect.bottom + canvas.bounds.height - HEADER_HEIGHT), image, heading)

    summary = f"{len(scan.points):,} points"
    if prediction.boxes is not None:
        summary += f"   ·   {len(prediction.boxes):,} box{'' if len(prediction.boxes) == 1 else 'es'}"
    if prediction.rotation is not None:
        summary += f"   ·   leveled by {np.degrees(np.arccos(prediction.rotation[2, 2].clip(-1, 1))):.1f}°"
    canvas.draw_text(MARGIN, canvas.bounds.height - 46, sanitize_text(title, 90), 26, TEXT_COLOR, weight="bold")
    canvas.draw_text(WIDTH - GAP, canvas.bounds.height - 46, summary, 19, ha="right")

    small_panel_count = (prediction.instance is not None) + (prediction.bev is not None)
    left = MARGIN + MAIN_WIDTH + GAP
    width = WIDTH - GAP - left
    main_rect = Rect(
        MARGIN, bottom, MAIN_WIDTH + (0 if small_panel_count or len(scene.xyz) else width + GAP), PANELS_HEIGHT
    )
    _draw_main_panel(
        canvas, main_rect, scene, "From above, by " + ("height" if prediction.semantic is None else "class")
    )
    small_height = 400 if len(scene.xyz) else PANELS_HEIGHT
    if len(scene.xyz):
        vertical_offset = small_height + HEADING_HEIGHT if small_panel_count else 0
        _draw_perspective_panel(
            canvas, Rect(left, bottom + vertical_offset, width, PANELS_HEIGHT - vertical_offset), scene
        )
    small_width = (width - GAP) // 2 if small_panel_count == 2 else width
    if prediction.instance is not None:
        _draw_instance_panel(canvas, Rect(left, bottom, small_width, small_height), scene, prediction.instance)
    if prediction.bev is not None:
        _draw_map_panel(canvas, Rect(left + width - small_width, bottom, small_width, small_height), scene, prediction)

    top = bottom - 44
    for heading, entries in legend.items():
        canvas.draw_legend(MARGIN, top, WIDTH - GAP - MARGIN, heading, entries, outlined=heading == "Boxes")
        top -= compute_legend_height(entries)
    canvas.save_png(Path(path))
