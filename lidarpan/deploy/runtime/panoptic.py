"""Panoptic fusion, as `lidarpan.models.postprocessing.panoptic` does it, configured by a graph's metadata."""

from collections.abc import Mapping
from math import ceil
from typing import Any

import numpy as np

from lidarpan.deploy.runtime.boxes import Detections, find_containing_boxes

Metadata = Mapping[str, Any]


def _label_components(keys: np.ndarray, row_stride: int) -> np.ndarray:
    """Return the lowest index in each 8-connected component of the ascending cell `keys`, with rows `row_stride` apart.

    The grid must have an empty border, so that neighboring keys are neighboring cells.
    """
    neighbor_keys = keys[:, None] - [1, row_stride - 1, row_stride, row_stride + 1]
    neighbor_indices = np.searchsorted(keys, neighbor_keys)
    is_edge = keys[neighbor_indices] == neighbor_keys
    edges = np.stack([np.nonzero(is_edge)[0], neighbor_indices[is_edge]])
    roots = np.arange(len(keys))
    while np.ptp(edge_roots := roots[edges], axis=0).any():
        np.minimum.at(roots, edge_roots.max(0), edge_roots.min(0))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots


def _cluster_points(centers: np.ndarray, labels: np.ndarray, metadata: Metadata) -> np.ndarray:
    """Cluster (P, 2 or more) `centers` within each of their (P,) `labels`. Returns cluster ids, with -1 for noise."""
    cell_size = metadata["fusion"]["cluster_cell"]
    keys = labels.astype(np.int64)
    for axis in (1, 0):
        low = metadata["grid"]["low"][axis]
        span = metadata["grid"]["high"][axis] - low
        cell_count = ceil(3 * span / cell_size)
        cells = np.floor((centers[:, axis] - (low - span)) / cell_size).clip(0, cell_count - 1)
        keys = keys * (cell_count + 1) + cells.astype(np.int64)
    unique_keys, cell_indices = np.unique(keys, return_inverse=True)
    cluster_ids = _label_components(unique_keys, cell_count + 1)[cell_indices]
    return np.where(np.bincount(cluster_ids)[cluster_ids] >= metadata["fusion"]["min_points"], cluster_ids, -1)


def _assign_points_to_boxes(
    xyz: np.ndarray, centers: np.ndarray, semantic: np.ndarray, boxes: Detections, fusion: Metadata
) -> np.ndarray:
    """Return each point's index in `boxes`, or -1: the best of its class that contains it, or one near its center."""
    box_indices = np.full(len(xyz), -1, np.int32)
    box_labels = np.array([*fusion["box_labels"], -1])[semantic]
    searches = [(xyz, fusion["surface_margin"]), *((centers, margin) for margin in fusion["nearby_margins"])]
    for label in np.unique(boxes.label):
        class_box_indices = np.flatnonzero(boxes.label == label)
        point_indices = np.flatnonzero(box_labels == label)
        for positions, margin in searches:
            matches = find_containing_boxes(positions[point_indices], boxes.geometry[class_box_indices], margin)
            box_indices[point_indices[matches >= 0]] = class_box_indices[matches[matches >= 0]]
            point_indices = point_indices[matches < 0]
    return box_indices


def fuse_outputs(
    xyz: np.ndarray,
    is_labeled: np.ndarray,
    outputs: Mapping[str, np.ndarray],
    boxes: Detections | None,
    metadata: Metadata,
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return the (N,) semantic and instance labels of (N, 3) `xyz`, each None if the graph's `outputs` do not give it.

    `boxes` are those after NMS, and instance k is box k - 1. Cluster ids follow, and are not consecutive. A point
    outside (N,) `is_labeled` takes part in clustering unless it is NaN, and is then cleared.
    """
    thing_count = len(metadata["thing_names"])
    fusion = metadata["fusion"]
    first_cluster_id = 1 if boxes is None else 1 + len(boxes)
    boxes = None if boxes is None else boxes[boxes.score >= metadata["min_score"]]
    centers = xyz + np.pad(outputs["to_centre"], [(0, 0), (0, 1)]) if "to_centre" in outputs else xyz
    probabilities = outputs.get("all_probabilities")
    is_visible = np.isfinite(xyz[:, 0])

    semantic = box_indices = thing_labels = None
    if probabilities is not None:
        semantic = np.where(is_visible, probabilities.argmax(1), -1).astype(np.int32)
        if boxes is not None:
            box_indices = _assign_points_to_boxes(xyz, centers, semantic, boxes, fusion)
        if boxes is not None or "to_centre" in outputs:
            thing_labels = np.where(semantic < thing_count, semantic, -1)
    else:
        if boxes is not None:
            box_indices = find_containing_boxes(xyz, boxes.geometry, 0)
        if "thing" in outputs:
            thing_labels = np.where(outputs["thing"] > 0, 0, -1)

    instance = None if box_indices is None else box_indices + 1
    if thing_labels is not None:
        instance = np.zeros(len(xyz), np.int32) if instance is None else instance
        indices = np.flatnonzero((thing_labels >= 0) & (instance == 0))
        cluster_ids = _cluster_points(centers[indices], thing_labels[indices], metadata)
        instance[indices] = np.where(cluster_ids >= 0, cluster_ids + first_cluster_id, 0)
        instance *= is_labeled
        if probabilities is not None and semantic is not None and probabilities.shape[1] > thing_count:
            noise_indices = indices[cluster_ids < 0]
            semantic[noise_indices] = probabilities[noise_indices, thing_count:].argmax(1) + thing_count
    return None if semantic is None else np.where(is_labeled, semantic, -1), instance


def renumber_instances(instance: np.ndarray, keep_mask: np.ndarray) -> np.ndarray:
    """Renumber (N,) `instance`: the boxes in `keep_mask` get ids from 1, and all others follow without gaps."""
    leading_ids = np.flatnonzero(np.append(True, keep_mask))
    old_ids = np.append(leading_ids, np.setdiff1d(np.flatnonzero(np.bincount(instance)), leading_ids))
    new_ids = np.zeros(old_ids.max() + 1, np.int32)
    new_ids[old_ids] = np.arange(len(old_ids))
    return new_ids[instance]
