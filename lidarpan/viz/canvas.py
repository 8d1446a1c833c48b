"""A matplotlib figure in pixel coordinates: panels, lines, text, axes and the legend."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Affine2D, Bbox
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from lidarpan.utils.filesystem import write_atomically
from lidarpan.utils.outputs import PNG_METADATA
from lidarpan.viz.projection import TopView
from lidarpan.viz.scene import LegendEntry

BACKGROUND_COLOR, TEXT_COLOR, MUTED_TEXT_COLOR, BORDER_COLOR = "#181c24", "#eef1f6", "#98a2b3", "#39414f"
LEGEND_COLUMNS = 7
LEGEND_ROW_HEIGHT = 28
MAX_LEGEND_ENTRIES = 42


@dataclass(frozen=True)
class Rect:
    left: int
    bottom: int
    width: int
    height: int

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height


def compute_legend_height(entries: list[LegendEntry]) -> int:
    """Return the height in pixels of a legend with `entries`."""
    return math.ceil(min(len(entries), MAX_LEGEND_ENTRIES) / LEGEND_COLUMNS) * LEGEND_ROW_HEIGHT + 10 if entries else 0


def sanitize_text(text: str, max_length: int) -> str:
    """Return `text` as one line of at most `max_length` printable characters, elided in the middle."""
    text = (
        text if len(text) <= max_length else f"{text[: max_length - max_length // 3 - 1]}…{text[-(max_length // 3) :]}"
    )
    return "".join(character if character.isprintable() else " " for character in text)


@contextmanager
def suppress_glyph_warnings() -> Iterator[None]:
    """Suppress matplotlib's warnings about glyphs that the font lacks; they are drawn as boxes."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


class _PixelImage(Artist):
    """Draws the uint8 RGB or RGBA `image` in `rect`, bottom row first. `figimage` would resample it at scale 1."""

    zorder = -1

    def __init__(self, image: np.ndarray, rect: Rect) -> None:
        super().__init__()
        self._image = image
        self._rect = rect

    def draw(self, renderer: RendererBase) -> None:
        rgba = np.full((*self._image.shape[:2], 4), 255, np.uint8)
        rgba[..., : self._image.shape[2]] = self._image
        renderer.draw_image(renderer.new_gc(), self._rect.left, self._rect.bottom, rgba)


class Canvas:
    """A figure with its origin at the lower left. At 72 dpi, font sizes and line widths are in pixels too."""

    def __init__(self, width: int, height: int) -> None:
        self.figure = Figure((width / 72, height / 72), dpi=72, facecolor=BACKGROUND_COLOR, frameon=True)
        self.figure.set_layout_engine("none")
        self.canvas = FigureCanvasAgg(self.figure)
        self.bounds = Rect(0, 0, width, height)

    def draw_text(
        self, x: float, y: float, text: str, size: int = 15, color: str = MUTED_TEXT_COLOR, **style: Any
    ) -> Text:
        """Draw `text` literally at pixel (`x`, `y`) with font `size`, `color` and matplotlib `style`; return the
        artist.
        """
        label = Text(x, y, text, size=size, color=color, usetex=False, parse_math=False, transform=Affine2D(), **style)
        self.figure.add_artist(label)
        return label

    def _add_collection(self, rect: Rect, collection: LineCollection | PolyCollection) -> None:
        collection.set_transform(Affine2D().translate(rect.left, rect.bottom))
        collection.set_clip_box(Bbox.from_bounds(rect.left, rect.bottom, *rect.size))
        self.figure.add_artist(collection)

    def draw_lines(self, rect: Rect, paths: Any, color: Any, width: float) -> None:
        """Draw `paths`, (vertices, 2) polylines in pixels relative to `rect`, with `color` and line `width`."""
        self._add_collection(rect, LineCollection(paths, colors=color, linewidths=width, joinstyle="round"))

    def draw_polygons(
        self, rect: Rect, paths: Any, fill_color: Any, edge_color: Any = "none", width: float = 0
    ) -> None:
        """Draw `paths`, (vertices, 2) polygons in pixels relative to `rect`, with `fill_color`, `edge_color` and
        `width`.
        """
        self._add_collection(
            rect, PolyCollection(paths, facecolors=fill_color, edgecolors=edge_color, linewidths=width)
        )

    def draw_panel(self, rect: Rect, image: np.ndarray, heading: str) -> None:
        """Draw the (height, width, 3 or 4) uint8 `image` in `rect`, with a border and `heading`."""
        self.figure.add_artist(_PixelImage(image, rect))
        outline = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * rect.size + [rect.left, rect.bottom]
        self.draw_polygons(self.bounds, [outline], "none", BORDER_COLOR, 1)
        self.draw_text(rect.left, rect.bottom + rect.height + 10, heading, 17, TEXT_COLOR)

    def draw_axes(self, rect: Rect, view: TopView) -> None:
        """Draw the ticks and grid of `view` in `rect`.

        Ticks of large survey coordinates are relative to a round number.
        """
        grid_lines = []
        tick_origin = np.where(np.abs(view.corner) > 1e4, np.floor(view.corner / 1000) * 1000, 0)
        if tick_origin.any():
            note = f"x counts from {tick_origin[0]:,.0f} m and y from {tick_origin[1]:,.0f} m".replace("-", "−")
            self.draw_text(rect.left + rect.width, rect.bottom + rect.height + 10, note, ha="right")
        for axis in (0, 1):
            low = view.corner[axis] - tick_origin[axis]
            high = low + rect.size[axis] / view.scale
            for value in MaxNLocator(rect.size[axis] // 80, steps=[1, 2, 5, 10]).tick_values(low, high):
                pixel = (value - low) * view.scale
                if 12 < pixel < rect.size[axis] - 50:
                    grid_lines.append([(0, pixel), (rect.width, pixel)] if axis else [(pixel, 0), (pixel, rect.height)])
                    x, y = (rect.left - 8, rect.bottom + pixel - 5) if axis else (rect.left + pixel, rect.bottom - 20)
                    self.draw_text(x, y, f"{value + 0:g}".replace("-", "−"), 14, ha="right" if axis else "center")
        self.draw_lines(rect, grid_lines, (1, 1, 1, 0.06), 1)
        self.draw_text(rect.left + rect.width, rect.bottom - 20, "x (m)", 14, ha="right")
        self.draw_text(rect.left - 8, rect.bottom + rect.height - 14, "y (m)", 14, ha="right")

    def draw_scale_bar(self, rect: Rect, view: TopView) -> None:
        """Draw a scale bar for `view` at the lower left of `rect`."""
        max_length = min(rect.width / 4, 200) / view.scale
        power_of_ten = 10.0 ** math.floor(math.log10(max_length))
        bar_length = max(step * power_of_ten for step in (1, 2, 5) if step == 1 or step * power_of_ten <= max_length)
        end = 18 + bar_length * view.scale
        self.draw_lines(rect, [[(18, 23), (18, 17), (end, 17), (end, 23)]], TEXT_COLOR, 2)
        self.draw_text(rect.left + (18 + end) / 2, rect.bottom + 26, f"{bar_length:g} m", 14, TEXT_COLOR, ha="center")

    def draw_legend(
        self, left: int, top: int, width: int, heading: str, entries: list[LegendEntry], outlined: bool
    ) -> None:
        """Draw `heading` and a table of `entries`, `width` pixels wide, from (`left`, `top`) down.

        If `outlined`, the swatches are not filled.
        """
        self.draw_text(left, top - 19, heading, 15, TEXT_COLOR, weight="bold")
        column_width = (width - 80) // LEGEND_COLUMNS
        visible_entries = entries if len(entries) <= MAX_LEGEND_ENTRIES else entries[: MAX_LEGEND_ENTRIES - 1]
        rows, columns = np.divmod(np.arange(len(visible_entries) + 1), LEGEND_COLUMNS)
        positions = np.column_stack([left + 80 + columns * column_width, top - 19 - rows * LEGEND_ROW_HEIGHT])
        for entry, (x, y) in zip(visible_entries, positions, strict=False):
            name = self.draw_text(x + 23, y, sanitize_text(entry.name, min(22, 26 - len(entry.amount))), 15, TEXT_COLOR)
            self.draw_text(name.get_window_extent().x1 + 10, y, entry.amount, 14)
        if len(visible_entries) < len(entries):
            self.draw_text(positions[-1, 0], positions[-1, 1], f"and {len(entries) - len(visible_entries)} more")
        swatches = positions[:-1, None] + np.array([[1, -1], [14, -1], [14, 12], [1, 12]])
        colors = np.array([entry.color for entry in visible_entries])
        self.draw_polygons(self.bounds, swatches, "none" if outlined else colors, colors, 2)

    def save_png(self, path: Path) -> None:
        """Render the figure and write it to `path`."""
        self.canvas.draw()
        metadata = PngInfo()
        for key, text in PNG_METADATA.items():
            metadata.add_text(key, text)
        with write_atomically(path) as temporary_path:
            Image.fromarray(np.asarray(self.canvas.buffer_rgba())).convert("RGB").save(
                temporary_path, "PNG", compress_level=2, pnginfo=metadata
            )
