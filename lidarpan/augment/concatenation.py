"""Concatenation of the points and boxes of several samples."""

from dataclasses import replace

import numpy as np

from lidarpan.structures import IGNORE, Boxes, Sample, Sensor
from lidarpan_ops.jit import jit

MaskedSample = tuple[Sample, np.ndarray]
"""A sample and an (N,) mask of its selected points."""


@jit()
def _copy_points(points: np.ndarray, keep_mask: np.ndarray, output: np.ndarray) -> None:
    """Copy without branching: every row is written, and only kept rows advance the index. `output` needs one extra
    row.
    """
    count = np.uint64(0)
    for index in range(len(keep_mask)):
        for column in range(5):
            output[count, column] = points[index, column]
        count += np.uint64(keep_mask[index])
    for column in range(5, output.shape[1]):  # separate, so that the loop above is unrolled
        count = np.uint64(0)
        for index in range(len(keep_mask)):
            output[count, column] = points[index, column]
            count += np.uint64(keep_mask[index])


@jit()
def _copy_labels(labels: np.ndarray, keep_mask: np.ndarray, output: np.ndarray) -> None:
    count = np.uint64(0)
    for index in range(len(keep_mask)):
        output[count] = labels[index]
        count += np.uint64(keep_mask[index])


def concatenate_points(*masked_samples: MaskedSample) -> Sample:
    """Return the first of `masked_samples` with the selected points and labels of all of them. `segment` is dropped.

    Points of a sample without semantic labels get IGNORE. Instance labels have no ignore value, so they are kept only
    if every sample has them.
    """
    samples = [sample for sample, _ in masked_samples]
    starts = np.cumsum([0, *(np.count_nonzero(keep_mask) for _, keep_mask in masked_samples)])
    buffer_size = starts[-1] + 1
    points = np.empty((buffer_size, samples[0].points.shape[1]), np.float32)
    semantic = np.empty(buffer_size, np.int32) if any(sample.semantic is not None for sample in samples) else None
    instance = np.empty(buffer_size, np.int32) if all(sample.instance is not None for sample in samples) else None
    for (sample, keep_mask), start in zip(masked_samples, starts, strict=False):
        _copy_points(sample.select_features(samples[0].feature_names).points, keep_mask, points[start:])
        for labels, output in ((sample.semantic, semantic), (sample.instance, instance)):
            if output is not None and labels is not None:
                _copy_labels(labels, keep_mask, output[start:])
            elif output is not None:
                output[start:] = IGNORE
    return replace(
        samples[0],
        points=points[:-1],
        semantic=None if semantic is None else semantic[:-1],
        instance=None if instance is None else instance[:-1],
        segment=None,
    )


def remove_invalid_points(sample: Sample, sensor: Sensor) -> Sample:
    """Return `sample` without non-finite points, no-returns and points on the ego vehicle of `sensor`."""
    valid_mask = sensor.compute_valid_mask(sample.points)
    return sample if valid_mask.all() else concatenate_points((sample, valid_mask))


def concatenate_boxes(*box_sets: Boxes) -> Boxes:
    """Concatenate `box_sets` from several frames. Track IDs are not comparable across them, and are dropped."""
    velocity = None
    if any(boxes.velocity is not None for boxes in box_sets):
        velocity = np.concatenate(
            [
                np.full((len(boxes), 2), np.nan, np.float32) if boxes.velocity is None else boxes.velocity
                for boxes in box_sets
            ]
        )
    geometry = np.concatenate([boxes.geometry for boxes in box_sets])
    return Boxes(geometry, np.concatenate([boxes.label for boxes in box_sets]), velocity=velocity)
