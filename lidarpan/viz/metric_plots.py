"""Plots of precision-recall curves and confusion matrices."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from lidarpan.utils.filesystem import write_atomically
from lidarpan.utils.outputs import PNG_METADATA

STYLE: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "font.size": 9}
LINE_STYLES = ("-", "--", ":", "-.")
MAX_ANNOTATED_COLUMNS = 40


class Curve(Protocol):
    @property
    def title(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def recall(self) -> np.ndarray: ...
    @property
    def precision(self) -> np.ndarray: ...
    @property
    def ap(self) -> float: ...


def save_figure(figure: Figure, path: str | Path) -> None:
    """Write `figure` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=130, bbox_inches="tight", metadata=PNG_METADATA)


@rc_context(STYLE)
def save_curves(curves: Sequence[Curve], heading: str, path: Path) -> None:
    """Plot `curves` under `heading` to `path`, one panel per curve title. A name has the same color in every panel."""
    titles = list(dict.fromkeys(curve.title for curve in curves))
    names = list(dict.fromkeys(curve.name for curve in curves))
    column_count = min(len(titles), 2)
    row_count = math.ceil(len(titles) / column_count)
    figure = Figure(figsize=(6.4 * column_count, max(4, 0.2 * len(names)) * row_count), layout="constrained")
    figure.suptitle(heading)
    for panel_index, title in enumerate(titles, start=1):
        axes = figure.add_subplot(row_count, column_count, panel_index)
        lines = []
        labels = []
        for curve in (curve for curve in curves if curve.title == title):
            style_index, color_index = divmod(names.index(curve.name), 10)
            style = LINE_STYLES[style_index % len(LINE_STYLES)]
            lines += axes.plot(curve.recall, curve.precision, style, color=colormaps["tab10"](color_index))
            labels.append(f"{100 * curve.ap:.1f}  {curve.name}")
        axes.set(title=title, xlabel="Recall", ylabel="Precision", xlim=(0, 1.01), ylim=(0, 1.01))
        axes.grid(alpha=0.3)
        axes.legend(
            lines, labels, title="AP (%)", alignment="left", loc="upper left", bbox_to_anchor=(1, 1), frameon=False
        )
    save_figure(figure, path)


@rc_context(STYLE)
def save_confusion(counts: np.ndarray, names: Sequence[str], path: Path) -> None:
    """Plot the confusion matrix `counts` of the classes `names` to `path`, with rows normalized to percentages.

    `counts` is (classes, classes + 1), by ground-truth and predicted class; the last column is "no class". A class
    absent from the ground truth has no row, and no column unless it was predicted.
    """
    totals = counts.sum(axis=1)
    row_indices = np.flatnonzero(totals)
    column_indices = np.flatnonzero(counts.any(axis=0) | np.append(totals > 0, False))
    percent = 100 * counts[np.ix_(row_indices, column_indices)] / totals[row_indices, None]
    cell_size = min(0.36, 24 / len(column_indices))
    figure = Figure(
        figsize=(4 + cell_size * len(column_indices), 2.2 + cell_size * len(row_indices)), layout="compressed"
    )
    axes = figure.add_subplot()
    figure.colorbar(axes.imshow(percent, cmap="Blues", vmin=0, vmax=100), label="% of the true class")
    column_names = [*names, "(no class)"]
    axes.set_xticks(
        range(len(column_indices)),
        [column_names[column] for column in column_indices],
        rotation=45,
        ha="right",
        rotation_mode="anchor",
    )
    axes.set_yticks(range(len(row_indices)), [f"{names[row]} ({totals[row]:,})" for row in row_indices.tolist()])
    axes.set(title="Point classes", xlabel="Predicted", ylabel="True (points)")
    if len(column_indices) <= MAX_ANNOTATED_COLUMNS:
        for row, column in np.argwhere(percent > 0.5):
            text_color = "white" if percent[row, column] > 55 else "black"
            axes.text(column, row, f"{percent[row, column]:.0f}", ha="center", va="center", color=text_color, size=8)
    save_figure(figure, path)
