"""Plots of a scored split."""

from pathlib import Path

from lidarpan.metrics import Scorer
from lidarpan.metrics.semantic import SemanticIoU

PLOT_TITLES = {
    "detection": "Detection",
    "kitti": "KITTI AP40",
    "nuscenes": "nuScenes",
    "waymo": "Waymo",
    "argoverse2": "Argoverse 2",
    "lyft": "Lyft",
}
PLOT_NAMES = ("confusion.png", *(f"pr_{name}.png" for name in PLOT_TITLES))
"""The files that `save_plots` may write."""


def save_plots(scorer: Scorer, directory: str | Path) -> list[Path]:
    """Write the plots of `scorer` to `directory`, and return their paths.

    They are `pr_METRIC.png` for each scored detection metric, and `confusion.png` if point classes were scored.
    """
    from lidarpan.viz.metric_plots import save_confusion, save_curves

    paths = []
    curves = scorer.compute_curves()
    for name in dict.fromkeys(curve.metric for curve in curves):
        paths.append(Path(directory, f"pr_{name}.png"))
        save_curves([curve for curve in curves if curve.metric == name], PLOT_TITLES.get(name, name), paths[-1])
    for metric in scorer.metrics:
        if isinstance(metric, SemanticIoU) and metric.confusion.counts.any():
            paths.append(Path(directory, "confusion.png"))
            save_confusion(metric.confusion.counts, metric.confusion.names, paths[-1])
    return paths
