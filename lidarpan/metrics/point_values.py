"""Metrics of LidarMTL's point tasks, against the same targets as their losses."""

import numpy as np

from lidarpan.errors import InputError
from lidarpan.metrics.scorer import Metric, compute_ratio
from lidarpan.structures import Prediction, Sample, Sensor, Taxonomy

BINARY_OUTPUTS = ("foreground", "drivable", "ground")
REGRESSION_OUTPUTS = {"part_location": "part_location", "height_above_ground": "ground_height"}
"""Maps names in `point_values` to their metric prefixes."""
OUTPUT_NAMES = (*BINARY_OUTPUTS, *REGRESSION_OUTPUTS)


class PointValueScores(Metric):
    """Scores the keyframe's valid points that have a target. A non-finite prediction counts as 0."""

    def __init__(self, taxonomy: Taxonomy, sensor: Sensor) -> None:
        self.taxonomy = taxonomy
        self.sensor = sensor
        self.sums = np.zeros((len(OUTPUT_NAMES), 3))
        """Per output: the value count, then intersection and union (binary), or absolute and squared error sums."""

    def _compute_targets(self, sample: Sample, names: set[str]) -> dict[str, np.ndarray]:
        # These import torch, which scoring does not otherwise need.
        from lidarpan.structures.batch import Batch
        from lidarpan.structures.point_targets import PointTargetGenerator

        batch = Batch.from_samples([sample])
        target_generator = PointTargetGenerator(self.taxonomy)
        batch.batch_index.numpy()[~self.sensor.compute_valid_mask(sample.points) | (sample.points[:, 4] != 0)] = -1
        return {
            name: getattr(target_generator, f"compute_{name}")(batch).numpy()
            for name in target_generator.get_available_targets(batch)
            if name in names
        }

    def update(self, index: int, sample: Sample, prediction: Prediction) -> None:
        if not (names := prediction.point_values.keys() & OUTPUT_NAMES):
            return
        keyframe_point_count = np.count_nonzero(sample.points[:, 4] == 0)
        for name, targets in self._compute_targets(sample, names).items():
            raw_values = prediction.point_values[name]
            predicted = raw_values[:, None] if raw_values.ndim == 1 else raw_values
            if not keyframe_point_count <= len(predicted) <= len(targets) or predicted.shape[1:] != targets.shape[1:]:
                raise InputError(
                    f"{sample.name}: '{name}' has the shape {raw_values.shape}, for {len(targets):,} points. "
                    f"Give {targets.shape[1]} for every point of the scan, in file order."
                )
            if name == "foreground" and sample.annotated_classes is not None and not (targets == 0).any():
                continue  # without known background, false positives would not count
            valid_mask = ~np.isnan(targets[: len(predicted)])
            valid_targets = targets[: len(predicted)][valid_mask]
            predicted = np.nan_to_num(predicted[valid_mask].astype(np.float64), posinf=0, neginf=0)
            if name in BINARY_OUTPUTS:
                first_term = (predicted >= 0.5) & (valid_targets > 0)
                second_term = (predicted >= 0.5) | (valid_targets > 0)
            else:
                first_term = abs(predicted - valid_targets)
                second_term = np.square(predicted - valid_targets)
            self.sums[OUTPUT_NAMES.index(name)] += len(valid_targets), first_term.sum(), second_term.sum()

    def compute(self) -> dict[str, float]:
        metrics = {}
        for name, (count, first_sum, second_sum) in zip(OUTPUT_NAMES, self.sums, strict=True):
            if name in BINARY_OUTPUTS:
                metrics[f"{name}/IoU"] = float(compute_ratio(first_sum, second_sum))
                metrics[f"{name}/accuracy"] = 1 - float(compute_ratio(second_sum - first_sum, count))
            else:
                metrics[f"{REGRESSION_OUTPUTS[name]}/MAE"] = float(compute_ratio(first_sum, count))
                metrics[f"{REGRESSION_OUTPUTS[name]}/RMSE"] = float(compute_ratio(second_sum, count)) ** 0.5
        return metrics
