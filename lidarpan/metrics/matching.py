"""Scores, distances and overlaps by which predicted boxes are matched to ground-truth boxes."""

import numpy as np

from lidarpan.structures import Boxes
from lidarpan_ops.cpu.boxes import compute_iou_matrix
from lidarpan_ops.jit import jit


def get_box_scores(boxes: Boxes) -> np.ndarray:
    """Return the (M,) float64 scores of `boxes`; all 1 if they have none."""
    return np.ones(len(boxes)) if boxes.score is None else boxes.score.astype(np.float64)


def compute_bev_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (A, B) distances between the rows of `a` and `b`, whose first two columns are x and y."""
    return np.sqrt((a[:, :1] - b[:, 0]) ** 2 + (a[:, 1:2] - b[:, 1]) ** 2)


def compute_angle_difference(a: np.ndarray, b: np.ndarray, period: np.ndarray | float = 2 * np.pi) -> np.ndarray:
    """Return the absolute difference of angles `a` and `b` in radians, from 0 to half of `period`."""
    return np.abs((a - b + period / 2) % period - period / 2)


@jit()
def compute_paired_iou(a: np.ndarray, b: np.ndarray, three_d: bool) -> np.ndarray:
    """Return the (N,) IoU of row-aligned (N, 7) boxes `a` and `b`: in 3D if `three_d`, otherwise in BEV."""
    return np.array(
        [compute_iou_matrix(a[index : index + 1], b[index : index + 1], three_d)[0, 0] for index in range(len(a))]
    )


def sort_by_score(boxes: Boxes) -> Boxes:
    """Return `boxes` in descending score order. Equal scores keep their order."""
    return boxes[np.argsort(-get_box_scores(boxes), kind="stable")]


def find_best_ground_truth(
    cost: np.ndarray, labels: np.ndarray, gt_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each prediction's (P,) ground-truth index of lowest (P, G) `cost` within its class, and that (P,) cost.

    `labels` is (P,) and `gt_labels` is (G,). A prediction whose class has no ground truth gets index -1 and cost inf.
    """
    padded_cost = np.column_stack([np.full(len(labels), np.inf), np.where(labels[:, None] == gt_labels, cost, np.inf)])
    return padded_cost.argmin(axis=1) - 1, padded_cost.min(axis=1)


def compute_first_match_mask(gt_indices: np.ndarray) -> np.ndarray:
    """Return a (P,) mask of the first occurrence of each of the (P,) `gt_indices`, except -1."""
    is_first = np.zeros(len(gt_indices), bool)
    is_first[np.unique(gt_indices, return_index=True)[1]] = True
    return is_first & (gt_indices >= 0)


def compute_precision_envelope(is_true_positive: np.ndarray) -> np.ndarray:
    """Return the (P,) monotone precision at each of the score-sorted predictions, given (P,) `is_true_positive`."""
    precision = is_true_positive.cumsum() / np.arange(1, len(is_true_positive) + 1)
    return np.maximum.accumulate(precision[::-1])[::-1]


def group_by_class(labels: np.ndarray, scores: np.ndarray, class_count: int) -> list[np.ndarray]:
    """Return, for each of `class_count` classes, its indices into (P,) `labels` by descending (P,) `scores`."""
    order = np.lexsort((-scores, labels))
    return np.split(order, np.searchsorted(labels[order], np.arange(1, class_count)))
