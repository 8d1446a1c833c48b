"""A scan and its predictions, prepared for the Open3D window and the HTML viewer."""

import logging
from dataclasses import dataclass
from typing import Self

import numpy as np
from matplotlib import colormaps

from lidarpan.structures import Prediction, Raster, Scan
from lidarpan.structures.colors import generate_id_colors
from lidarpan.viz.projection import PerspectiveView
from lidarpan.viz.scene import (
    BOX_EDGE_PATH,
    UNLABELED_COLOR,
    LegendEntry,
    Scene,
    build_legend,
    find_drawable_indices,
    subsample_indices,
)

logger = logging.getLogger(__name__)

COLOR_BIN_COUNT = 12
INSTANCE_COLOR_COUNT = 47
BOX_OUTLINE_PATH = [*BOX_EDGE_PATH, 3, 0, 7]
"""Corner indices of a polyline over every box edge, with a cross on the front face."""


@dataclass(frozen=True)
class ColorScheme:
    entry_indices: np.ndarray
    """(N,) indices into `entries`."""
    entries: list[LegendEntry]
    """An entry with an empty name is omitted from the legend."""


@dataclass(frozen=True)
class BoxGroup:
    """The boxes of one class."""

    entry: LegendEntry
    outlines: np.ndarray
    """(M, vertices, 3) polylines."""
    captions: list[str]


def _build_binned_scheme(values: np.ndarray, min_range: float, unit: str) -> ColorScheme:
    low, high = np.quantile(values, [0.01, 0.99]) if len(values) else (0, 0)
    bin_width = max(high - low, min_range) / COLOR_BIN_COUNT
    colors = colormaps["turbo"](np.linspace(0.9, 0.1, COLOR_BIN_COUNT))[:, :3]
    names = (
        f"{low + (COLOR_BIN_COUNT - 0.5 - bin_index) * bin_width:,.2f}{unit}" for bin_index in range(COLOR_BIN_COUNT)
    )
    entry_indices = COLOR_BIN_COUNT - 1 - ((values - low) / bin_width).clip(0, COLOR_BIN_COUNT - 1).astype(np.intp)
    return ColorScheme(entry_indices, [LegendEntry(name, color, "") for name, color in zip(names, colors, strict=True)])


def _find_present_labels(labels: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    """Return the distinct `labels` in the order of `build_legend`, with `len(names)` in place of -1."""
    return np.flatnonzero(np.bincount(labels % (len(names) + 1)))


def _build_color_schemes(
    scan: Scan, prediction: Prediction, scene: Scene, legend: dict[str, list[LegendEntry]]
) -> dict[str, ColorScheme]:
    schemes = {}
    labels = prediction.taxonomy.labels
    if prediction.semantic is not None:
        entry_indices = _find_present_labels(prediction.semantic, labels).searchsorted(
            prediction.semantic[scene.point_indices] % (len(labels) + 1)
        )
        schemes["Class"] = ColorScheme(entry_indices, legend.get("Points", []))
    if prediction.instance is not None:
        instance_ids = prediction.instance[scene.point_indices]
        colors = generate_id_colors(np.arange(INSTANCE_COLOR_COUNT))
        entries = [LegendEntry("no instance", UNLABELED_COLOR, ""), *(LegendEntry("", color, "") for color in colors)]
        schemes["Instance"] = ColorScheme(
            np.where(instance_ids > 0, instance_ids % INSTANCE_COLOR_COUNT + 1, 0), entries
        )
    if prediction.bev is not None and scene.bev_extent is not None:
        layers = (prediction.bev > 0.5).astype(np.int8)
        point_layers = Raster.from_extent(layers, scene.bev_extent).sample_values(scene.xyz[:, :2])
        entry_indices = np.full(len(scene.xyz), len(layers))
        for layer in np.argsort(-layers.sum(axis=(1, 2)), kind="stable"):  # smaller layers are drawn on top
            entry_indices[point_layers[layer] == 1] = layer
        schemes["Map"] = ColorScheme(entry_indices, [*legend["Map"], LegendEntry("no layer", UNLABELED_COLOR, "")])
    schemes["Height"] = _build_binned_scheme(scene.xyz[:, 2], 1, " m")
    if (intensity := np.nan_to_num(scan.points[scene.point_indices, 3]).clip(0, 1)).any():
        schemes["Intensity"] = _build_binned_scheme(intensity, 0.12, "")
    return schemes


def _build_box_groups(
    prediction: Prediction, scene: Scene, entries: list[LegendEntry], center: np.ndarray
) -> list[BoxGroup]:
    if prediction.boxes is None:
        return []
    boxes = scene.boxes
    outlines = (scene.compute_box_corners()[:, BOX_OUTLINE_PATH] - center).astype(np.float32)
    captions = [f"{length:.1f} × {width:.1f} × {height:.1f} m" for length, width, height in boxes.size.tolist()]
    if boxes.score is not None:
        captions = [f"score {score:.2f}, {size}" for score, size in zip(boxes.score.tolist(), captions, strict=True)]
    if boxes.track is not None:
        tracks = zip(boxes.track.tolist(), captions, strict=True)
        captions = [caption if track < 0 else f"track {track}, {caption}" for track, caption in tracks]
    labels = boxes.label % (len(prediction.box_names) + 1)
    indices_per_class = (
        np.flatnonzero(labels == label) for label in _find_present_labels(prediction.boxes.label, prediction.box_names)
    )
    return [
        BoxGroup(entry, outlines[indices], [captions[index] for index in indices])
        for entry, indices in zip(entries, indices_per_class, strict=True)
    ]


@dataclass(frozen=True)
class RenderCloud:
    """Render data in the leveled frame. Positions are relative to `center`, to keep float32 precise."""

    title: str
    summary: str
    center: np.ndarray
    eye: np.ndarray
    """The initial camera position."""
    xyz: np.ndarray
    """(N, 3) float32."""
    instance: np.ndarray | None
    color_schemes: dict[str, ColorScheme]
    """The first scheme is the default."""
    boxes: list[BoxGroup]

    @classmethod
    def from_scan(cls, scan: Scan, prediction: Prediction, title: str, max_points: int) -> Self:
        """Prepare `scan` and its `prediction` for display under `title`, subsampled to at most `max_points`."""
        indices = find_drawable_indices(scan.points)
        scene = Scene.from_scan(scan, prediction, subsample_indices(indices, prediction.instance, max_points))
        summary = f"{len(indices):,} points"
        if len(scene.point_indices) < len(indices):
            summary = f"Thinned to {len(scene.point_indices):,} of {summary}"
            logger.info("%s. Raise `max_points` to see more.", summary)
        if prediction.instance is not None:
            instance_count = len(np.unique(prediction.instance[prediction.instance > 0]))
            summary += f", {instance_count:,} instance{'' if instance_count == 1 else 's'}"
        if prediction.rotation is not None:
            summary += ", leveled"
        reference_points = scene.xyz if len(scene.xyz) else np.zeros((1, 3))
        center = np.median(reference_points, axis=0)
        eye = PerspectiveView.from_points(reference_points, (2, 1), scene.sensor_position).eye
        legend = build_legend(prediction)
        return cls(
            title,
            summary,
            center,
            1.5 * (eye - center),
            (scene.xyz - center).astype(np.float32),
            None if prediction.instance is None else prediction.instance[scene.point_indices],
            _build_color_schemes(scan, prediction, scene, legend),
            _build_box_groups(prediction, scene, legend.get("Boxes", []), center),
        )
