"""The criterion that chooses a run's best model from its validation scores."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from statistics import fmean

from lidarpan.datasets.splits import format_names
from lidarpan.errors import ConfigError
from lidarpan.metrics.nuscenes import TP_ERRORS

PRIMARY_METRICS = (
    "semantic/mIoU",
    "panoptic/PQ",
    "detection/mAP",
    "detection/mAPH",
    "bev/mIoU",
    "foreground/IoU",
    "drivable/IoU",
    "ground/IoU",
    "depth/delta1",
)
"""Shown after each validation. By default, the best model is the one with the highest mean of them."""
_ERROR_NAMES = frozenset(
    {"loss", "heading_error", "MAE", "RMSE", "AbsRel", "SILog"}
    | {prefix + name for name in TP_ERRORS for prefix in ("", "m")}
)


def is_lower_better(metric_name: str) -> bool:
    """Return whether the score `metric_name`, such as "depth/AbsRel", measures an error."""
    return not _ERROR_NAMES.isdisjoint(metric_name.split("/")[1:])


def compute_criterion(scores: Mapping[str, float], best_metric: str | None, uses_headings: bool) -> float | None:
    """Return the value that the best model maximizes, or None if `scores` does not define it.

    That is the score `best_metric`, negated if it is an error. If `best_metric` is None, it is the mean of the primary
    metrics, which include detection/mAPH only if `uses_headings`.
    """
    if best_metric is None:
        names = [name for name in PRIMARY_METRICS if uses_headings or name != "detection/mAPH"]
        return fmean([scores[name] for name in names if name in scores] or [0])
    if best_metric not in scores:
        return None
    return -scores[best_metric] if is_lower_better(best_metric) else scores[best_metric]


def format_scores(scores: Mapping[str, float], best_metric: str | None) -> str:
    """Return a line with the primary metrics and `best_metric` among `scores`, or else the overall value of each."""
    names = [name for name in dict.fromkeys([*PRIMARY_METRICS, best_metric or ""]) if name in scores]
    names = names or [name for name in scores if name.count("/") == 1]
    return "  ".join(f"{name} {scores[name]:.3f}" for name in names) or "nothing to score"


def check_best_metric(best_metric: str, metric_names: Collection[str]) -> None:
    """Raise a `ConfigError` unless `best_metric` is one of the `metric_names` that validation computes."""
    if best_metric not in metric_names:
        overall_names = [name for name in metric_names if name.count("/") == 1]
        suggestions = get_close_matches(best_metric, metric_names, n=3, cutoff=0.8) or overall_names
        raise ConfigError(
            f"validation of this model on this data has no score '{best_metric}'. "
            f"Use one of: {format_names(suggestions, 24)}.",
            key="train.best_metric",
        )
