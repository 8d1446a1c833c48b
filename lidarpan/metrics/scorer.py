"""The metric interface, and the collection of metrics that scores a split."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lidarpan.structures import Prediction, Sample


@dataclass(frozen=True)
class Curve:
    """A precision-recall curve. Each `metric` gets one plot, with a panel for each `title`."""

    metric: str
    title: str
    name: str
    recall: np.ndarray
    precision: np.ndarray
    ap: float


class Metric(ABC):
    @abstractmethod
    def update(self, index: int, sample: Sample, prediction: Prediction) -> None:
        """Add frame `index`, unless its `sample` or `prediction` lacks this metric's task."""

    @abstractmethod
    def compute(self) -> dict[str, float]:
        """Return the metric values over all frames added; NaN where undefined."""

    def compute_curves(self) -> list[Curve]:
        """Return the precision-recall curves, if this metric has any."""
        return []


class Scorer:
    def __init__(self, metrics: Iterable[Metric], fallback_label: int | None = None) -> None:
        """Combine `metrics`.

        Points predicted as -1 count as `fallback_label` if given, otherwise as false negatives.
        """
        self.metrics = tuple(metrics)
        self._fallback_label = fallback_label

    def update(self, index: int, sample: Sample, prediction: Prediction) -> None:
        """Add frame `index`: its `sample` as read from the dataset, and a `prediction` in the dataset's taxonomy."""
        if self._fallback_label is not None and (classes := prediction.semantic) is not None:
            prediction = replace(prediction, semantic=np.where(classes < 0, self._fallback_label, classes))
        for metric in self.metrics:
            metric.update(index, sample, prediction)

    def compute(self, *, include_undefined: bool = False) -> dict[str, float]:
        """Return the metric values by name, such as `semantic/mIoU`. NaNs are omitted unless `include_undefined`."""
        named_values = (named_value for metric in self.metrics for named_value in metric.compute().items())
        return {name: float(value) for name, value in named_values if include_undefined or math.isfinite(value)}

    def compute_curves(self) -> list[Curve]:
        """Return the precision-recall curves of all metrics."""
        return [curve for metric in self.metrics for curve in metric.compute_curves()]


def compute_ratio(numerator: np.ndarray, denominator: np.ndarray, default: float = math.nan) -> np.ndarray:
    """Return `numerator / denominator`, or `default` where `denominator` is 0."""
    return np.divide(
        numerator, denominator, out=np.full(np.broadcast(numerator, denominator).shape, default), where=denominator != 0
    )


def compute_nanmean(values: np.ndarray | Sequence[float]) -> float:
    """Return the mean of the `values` that are not NaN; NaN if there are none."""
    valid_values = np.asarray(values, dtype=np.float64)[~np.isnan(values)]
    return float(valid_values.mean()) if valid_values.size else math.nan


def build_named_metrics(pattern: str, names: Sequence[str], values: np.ndarray | Sequence[float]) -> dict[str, float]:
    """Return `values` keyed by `pattern`, with `*` replaced by the corresponding entry of `names`."""
    return {pattern.replace("*", name): float(value) for name, value in zip(names, values, strict=True)}
