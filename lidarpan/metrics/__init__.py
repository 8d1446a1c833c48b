"""Accumulators that score predictions on the CPU. `lidarpan.datasets.official.scorer_for` picks them for a dataset."""

from lidarpan.metrics.scorer import Curve, Metric, Scorer

__all__ = ["Curve", "Metric", "Scorer"]
