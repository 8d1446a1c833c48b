"""Intersection over union of BEV map layers, on the ground-truth raster."""

import numpy as np

from lidarpan.metrics.scorer import Metric, build_named_metrics, compute_nanmean, compute_ratio
from lidarpan.structures import Prediction, Raster, Sample
from lidarpan_ops.jit import jit

THRESHOLDS = np.array([0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65], np.float32)
DEFAULT_THRESHOLD_INDEX = 3


@jit()
def _count_cells(
    gt_map: np.ndarray, predicted_map: np.ndarray, predicted_from_gt: np.ndarray, counts: np.ndarray
) -> None:
    """Add each labeled cell to `counts[layer, ground truth, number of thresholds that the prediction reaches]`."""
    height, width = predicted_map.shape[1:]
    for row in range(gt_map.shape[1]):
        for column in range(gt_map.shape[2]):
            u = (
                predicted_from_gt[0, 0] * (column + 0.5)
                + predicted_from_gt[0, 1] * (row + 0.5)
                + predicted_from_gt[0, 2]
            )
            v = (
                predicted_from_gt[1, 0] * (column + 0.5)
                + predicted_from_gt[1, 1] * (row + 0.5)
                + predicted_from_gt[1, 2]
            )
            inside = 0 <= u < width and 0 <= v < height
            u = min(max(u - 0.5, 0.0), width - 1.0)
            v = min(max(v - 0.5, 0.0), height - 1.0)
            left = int(u)
            low = int(v)
            right = min(left + 1, width - 1)
            high = min(low + 1, height - 1)
            u = u - left
            v = v - low
            for layer in range(gt_map.shape[0]):
                if gt_map[layer, row, column] < 0:
                    continue
                threshold_count = 0
                if inside:
                    below = (1 - u) * predicted_map[layer, low, left] + u * predicted_map[layer, low, right]
                    above = (1 - u) * predicted_map[layer, high, left] + u * predicted_map[layer, high, right]
                    probability = np.float32((1 - v) * below + v * above)
                    for threshold in THRESHOLDS:
                        threshold_count += probability >= threshold
                counts[layer, min(gt_map[layer, row, column], 1), threshold_count] += 1


class MapIoU(Metric):
    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.counts = np.zeros((len(names), 2, len(THRESHOLDS) + 1), np.int64)

    def update(self, index: int, sample: Sample, prediction: Prediction) -> None:
        if sample.bev is None or prediction.bev is None or prediction.bev_extent is None:
            return
        if not len(sample.bev.values) == len(prediction.bev) == len(self.names):
            raise ValueError(f"{sample.name}: the true and the predicted map need the layers {self.names}")
        predicted_from_xy = Raster.from_extent(prediction.bev, prediction.bev_extent).cell_from_xy
        predicted_from_gt = predicted_from_xy @ np.linalg.inv(sample.bev.cell_from_xy)
        predicted_map = np.ascontiguousarray(prediction.bev, np.float32)
        _count_cells(np.ascontiguousarray(sample.bev.values), predicted_map, predicted_from_gt, self.counts)

    def _compute_iou(self) -> np.ndarray:
        """Return (layers, thresholds) IoU; NaN for a layer that is absent from the ground truth."""
        cumulative_counts = self.counts[..., ::-1].cumsum(axis=2)[..., ::-1]
        gt_counts = cumulative_counts[:, 1, :1]
        true_positives = cumulative_counts[:, 1, 1:]
        false_positives = cumulative_counts[:, 0, 1:]
        return compute_ratio(true_positives, (gt_counts + false_positives) * (gt_counts > 0))

    def compute_best_threshold_metrics(self, prefix: str) -> dict[str, float]:
        """Return metrics under `prefix` by BEVFusion's protocol: each layer at its best threshold, and 0 if it is
        absent.
        """
        if not self.counts.any():
            return {}
        iou = np.nan_to_num(self._compute_iou()).max(axis=1)
        return {f"{prefix}/map_mIoU": compute_nanmean(iou)} | build_named_metrics(
            f"{prefix}/*/map_IoU", self.names, iou
        )

    def compute(self) -> dict[str, float]:
        iou = self._compute_iou()[:, DEFAULT_THRESHOLD_INDEX]
        return {"bev/mIoU": compute_nanmean(iou)} | build_named_metrics("bev/*/IoU", self.names, iou)
