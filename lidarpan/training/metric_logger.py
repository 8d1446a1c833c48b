"""Aggregation of step metrics for the log, and reporting of skipped steps."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from lidarpan.errors import InputError
from lidarpan.training.distributed import DistributedContext
from lidarpan.training.step_metrics import StepMetrics

logger = logging.getLogger(__name__)

MAX_CONSECUTIVE_SKIPS = 10
"""This many consecutive skipped steps abort the run."""


@dataclass(frozen=True)
class StepRecord:
    step: int
    """Counted from 1."""
    step_metrics: StepMetrics
    frame_names: list[str]
    host_metrics: Mapping[str, float]


class MetricLogger:
    """Reads each step's metrics one step late, when the device has finished it, to avoid a synchronization."""

    def __init__(self, dist_context: DistributedContext) -> None:
        self._dist_context = dist_context
        self._consecutive_skips = 0
        self._pending_record: StepRecord | None = None
        self._recent_values = defaultdict[str, list[float]](list)
        self.latest_loss: float | None = None
        """The loss of the last processed step; None if that step was skipped."""

    def add_record(self, record: StepRecord) -> None:
        """Process the pending record, and queue `record`."""
        self.flush_pending()
        self._pending_record = record

    def flush_pending(self) -> None:
        """Process the pending record, waiting for the device if necessary."""
        record = self._pending_record
        self._pending_record = None
        if record is None:
            return
        skipped = bool(record.step_metrics["skipped"])
        self._consecutive_skips, self.latest_loss = (
            (self._consecutive_skips + 1, None) if skipped else (0, record.step_metrics["loss"])
        )
        for name, values in ({"skipped": [1.0]} if skipped else record.step_metrics.values_by_name).items():
            self._recent_values[name] += values
        for name, value in record.host_metrics.items():
            self._recent_values[name].append(value)
        if skipped:
            self._report_skipped_step(record)

    def _report_skipped_step(self, record: StepRecord) -> None:
        """Log the cause of a skipped step.

        Loss terms come first and are per rank, so they identify the faulty frames.
        """
        non_finite = [(name, value) for name, value in record.step_metrics.items() if not math.isfinite(value)]
        name, value = non_finite[0] if non_finite else ("a BatchNorm statistic", math.nan)
        is_local_term = bool(non_finite) and "/" in name and not name.endswith(("/loss", "/gradient_norm"))
        reports = self._dist_context.all_gather_object((is_local_term, f"{name} is {value}", record.frame_names))
        failing_reports = [report for report in reports if report[0]] or reports
        failing_frames = ", ".join(frame_name for _, _, frame_names in failing_reports for frame_name in frame_names)
        cause = f"{failing_reports[0][1]} on {failing_frames}"
        if self._consecutive_skips >= MAX_CONSECUTIVE_SKIPS:
            raise InputError(
                "training diverged: "
                f"{MAX_CONSECUTIVE_SKIPS} steps in a row were skipped, and at step {record.step} {cause}. The "
                "saved models are intact. Resume with a lower train.learning_rate, or run 'lidarpan check' on the data."
            )
        if self._dist_context.is_main_process:
            logger.warning("Skipped step %d: %s.", record.step, cause)

    def compute_means(self) -> dict[str, float]:
        """Return each metric's mean over all ranks and the steps since the last call.

        It is empty except on the main process.
        """
        self.flush_pending()
        all_values = defaultdict[str, list[float]](list)
        for rank_values in self._dist_context.gather_object(dict(self._recent_values)):
            for name, values in rank_values.items():
                all_values[name] += values
        self._recent_values.clear()
        return {name: fmean(values) for name, values in all_values.items()}
