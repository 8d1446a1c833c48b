"""Positions, colors and legend of a scan and its predictions, shared by all renderers."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lidarpan.structures import Boxes, Prediction, Scan
from lidarpan.structures.colors import assign_class_colors

UNLABELED_COLOR = np.array([0.4, 0.43, 0.48])
BOX_EDGE_PATH = [0, 1, 2, 3, 0, 4, 5, 1, 5, 6, 2, 6, 7, 3, 7, 4]
"""Indices into `Scene.compute_box_corners` of a polyline over every box edge."""


@dataclass(frozen=True)
class LegendEntry:
    """One line of the legend."""

    name: str
    color: np.ndarray
    amount: str


def find_drawable_indices(points: np.ndarray) -> np.ndarray:
    """Return the indices of the (N, 3+) `points` that are not no-returns, non-finite or implausibly distant."""
    x, y, z = (np.abs(points[:, axis], dtype=np.float64) for axis in range(3))
    l1_norm = x + y + z
    return np.flatnonzero((l1_norm > 0) & (l1_norm < 1e9))


def subsample_indices(indices: np.ndarray, instance: np.ndarray | None, max_count: int) -> np.ndarray:
    """Return at most `max_count` of `indices`, chosen at random and sorted.

    Objects are small, so up to half of `max_count` is reserved for points with a positive id in (N,) `instance`.
    """
    if len(indices) <= max_count:
        return indices
    is_object = np.zeros(len(indices), bool) if instance is None else instance[indices] > 0
    object_indices = indices[is_object]
    background_indices = indices[~is_object]
    rng = np.random.default_rng(0)
    object_count = min(len(object_indices), max(max_count // 2, max_count - len(background_indices)))
    selections = (
        rng.choice(object_indices, object_count, replace=False),
        rng.choice(background_indices, max_count - object_count, replace=False),
    )
    return np.sort(np.concatenate(selections))


@dataclass(frozen=True)
class Scene:
    """The drawable points and boxes, with their colors, in the leveled frame."""

    xyz: np.ndarray
    """(N, 3) float64, with the scan's origin added."""
    point_indices: np.ndarray
    """(N,) indices of these points in the scan."""
    colors: np.ndarray
    priority: np.ndarray
    """(N,) draw order in the top view: things cover stuff, such as trees above them; otherwise higher covers lower."""
    boxes: Boxes
    box_colors: np.ndarray
    sensor_position: np.ndarray | None
    """None for a scan in survey coordinates, where it is unknown."""
    bev_extent: tuple[float, float, float, float] | None

    @classmethod
    def from_scan(cls, scan: Scan, prediction: Prediction, point_indices: np.ndarray) -> Self:
        """Build the scene of `scan` and `prediction` from `point_indices`, a subset of `find_drawable_indices`."""
        points = scan.points
        for labels in (prediction.semantic, prediction.instance):
            if labels is not None and len(labels) != len(points):
                raise ValueError(f"prediction has {len(labels)} labels for {len(points)} points.")
        # Rotate about the scan's origin: rotating about the distant map origin would displace the coordinates.
        leveled = prediction.translate_origin(scan.origin, inverse=True).upright().translate_origin(scan.origin)
        xyz = prediction.levelled(points[point_indices, :3].astype(np.float64)) + (scan.origin or 0)
        low, high = np.quantile(xyz[:, 2], [0.03, 0.99]) if len(xyz) else (0, 1)
        height = ((xyz[:, 2] - low) / max(high - low, 1)).clip(0, 1)[:, None]
        point_palette, box_palette = build_palettes(prediction)
        if prediction.semantic is None:
            colors = [0.32, 0.39, 0.5] + height * [0.58, 0.52, 0.4]
            priority = height[:, 0]
        else:
            labels = prediction.semantic[point_indices]
            colors = point_palette[labels] * (0.8 + 0.25 * height)
            is_thing = (labels >= 0) & (labels < len(prediction.taxonomy.things))
            priority = height[:, 0] + 2 * (labels >= 0) + 2 * is_thing
        colors *= 0.8 + 0.4 * np.sqrt(np.nan_to_num(points[point_indices, 3]).clip(0, 1))[:, None]

        boxes = leveled.boxes or Boxes(np.zeros((0, 7), np.float32), np.zeros(0, np.int64))
        boxes = boxes[(np.abs(boxes.geometry) < 1e9).all(axis=1)][::-1]  # the top score is drawn last
        sensor = None if any(scan.origin or ()) else np.zeros(3)
        return cls(
            xyz,
            point_indices,
            colors,
            priority,
            boxes,
            box_palette[boxes.label] * 0.8 + 0.2,
            sensor,
            leveled.bev_extent,
        )

    def compute_box_corners(self) -> np.ndarray:
        """Return (M, 8, 3) corners: the bottom face counter-clockwise from the front left, then the top face."""
        return compute_box_corners(self.boxes)


def compute_box_corners(boxes: Boxes) -> np.ndarray:
    """Return the (M, 8, 3) corners of `boxes`, in the order of `Scene.compute_box_corners`."""
    corner_z = boxes.center[:, 2:] + boxes.size[:, 2:] * np.repeat([-0.5, 0.5], 4)
    return np.dstack([np.tile(boxes.compute_bev_corners(), (1, 2, 1)), corner_z])


def build_palettes(prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
    """Return the colors of the point classes and box classes of `prediction`. Each ends with the color for class -1."""
    labels = prediction.taxonomy.labels
    colors = np.vstack([assign_class_colors(labels), UNLABELED_COLOR])
    return colors, colors[[*map(labels.index, prediction.box_names), -1]]


def _build_count_entries(labels: np.ndarray, names: tuple[str, ...], palette: np.ndarray) -> list[LegendEntry]:
    counts = np.bincount(labels + 1, minlength=len(names) + 1)
    return [
        LegendEntry(name, palette[label], f"{counts[label + 1]:,}")
        for label, name in [*enumerate(names), (-1, "no class")]
        if counts[label + 1]
    ]


def build_legend(prediction: Prediction) -> dict[str, list[LegendEntry]]:
    """Return legend entries by heading: the classes in `prediction` with counts, and each map layer with its area."""
    point_palette, box_palette = build_palettes(prediction)
    legend = {}
    if prediction.semantic is not None:
        legend["Points"] = _build_count_entries(prediction.semantic, prediction.taxonomy.labels, point_palette)
    if prediction.boxes is not None:
        legend["Boxes"] = _build_count_entries(prediction.boxes.label, prediction.box_names, box_palette)
    if areas := prediction.compute_bev_areas():
        layers = zip(areas, assign_class_colors(prediction.bev_names), areas.values(), strict=True)
        legend["Map"] = [LegendEntry(name, color, f"{area:,.0f} m²") for name, color, area in layers]
    return {heading: entries for heading, entries in legend.items() if entries}
