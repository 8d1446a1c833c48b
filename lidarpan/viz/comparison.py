"""The plot that compares multi-task models with single-task models."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lidarpan.viz.metric_plots import STYLE, save_figure

PanelValues = Mapping[str, Sequence[Sequence[float]]]
"""Values by panel title, indexed by model and then by seed."""
BASELINE_COLOR, MODEL_COLOR = "#6b7280", "#2563b0"


@rc_context(STYLE)
def save_comparison(models: Sequence[str], scores: PanelValues, costs: PanelValues, title: str, path: Path) -> None:
    """Plot `scores` as dots and `costs` as bars under `title`, and save the figure to `path`.

    Each of `models` has one row; the first is the baseline.
    """
    figure = Figure(figsize=(max(2.3 * len(scores), 9), 2.4 + 0.5 * len(models)), layout="constrained")
    figure.suptitle(title)
    score_figure, cost_figure = figure.subfigures(2, squeeze=False)[:, 0]
    colors = [BASELINE_COLOR] + [MODEL_COLOR] * (len(models) - 1)
    for axes, (heading, model_values) in zip(
        score_figure.subplots(1, len(scores), sharey=True), scores.items(), strict=True
    ):
        axes.axvline(np.mean(model_values[0]), color=BASELINE_COLOR, linestyle="--", linewidth=1)
        for model_index, (values, color) in enumerate(zip(model_values, colors, strict=True)):
            axes.plot(values, [model_index] * len(values), "|", color=color, alpha=0.5, markersize=8)
            std = np.std(values, ddof=1) if len(values) > 1 else 0
            axes.errorbar(np.mean(values), model_index, xerr=std, fmt="o", color=color, markersize=5)
        axes.set_title(heading)
    for axes, (heading, model_values) in zip(
        cost_figure.subplots(1, len(costs), sharey=True), costs.items(), strict=True
    ):
        axes.barh(range(len(models)), np.mean(model_values, axis=1), 0.6, color=colors)
        axes.set_title(heading)
    for axes in figure.axes:
        axes.set_yticks(range(len(models)), models)
        axes.set(ylim=(len(models) - 0.5, -0.5), axisbelow=True)
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.grid(axis="x", alpha=0.3)
    save_figure(figure, path)
