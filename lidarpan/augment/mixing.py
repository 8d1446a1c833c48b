"""LaserMix and PolarMix: combine one spatial partition of a sample with the complement from a second sample."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lidarpan.augment.concatenation import concatenate_boxes, concatenate_points
from lidarpan.augment.transform import to_laser_frame
from lidarpan.structures import IGNORE, Boxes, Raster, Sample
from lidarpan_ops.jit import jit

_UNIT_BOX_GRID = np.stack(np.meshgrid(*(np.linspace(-0.5, 0.5, n) for n in (7, 3, 7))), axis=-1).reshape(-1, 3)
"""Grid points in a unit box, used to test whether a partition boundary crosses a box."""
_REGION_HALF_EXTENT = 200


@jit()
def _compute_half_plane_mask(points: np.ndarray, normal_x: float, normal_y: float) -> np.ndarray:
    inside = np.empty(len(points), np.bool_)
    for index in range(len(points)):
        inside[index] = points[index, 0] * normal_x + points[index, 1] * normal_y > 0
    return inside


@jit()
def _compute_odd_band_mask(points: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return a mask of the `points` that are above an odd number of `edges`, which are signed squares of slopes."""
    is_odd = np.empty(len(points), np.bool_)
    for index in range(len(points)):
        x = points[index, 0]
        y = points[index, 1]
        z = points[index, 2]
        edges_below = 0
        for edge_index in range(6):
            edges_below += z * abs(z) > edges[edge_index] * (x * x + y * y)
        is_odd[index] = edges_below & 1
    return is_odd


@jit()
def _blend_raster_values(
    first: np.ndarray, second: np.ndarray, second_from_first: np.ndarray, boundary: np.ndarray
) -> np.ndarray:
    """Take `first` where `boundary` @ (column, row, 1) > 1 and `second` where it is < -1.

    Other cells take the common value, or -1 if the two differ.
    """
    blended = np.empty_like(first)
    (layer_count, row_count, column_count) = first.shape
    for row in range(row_count):
        for column in range(column_count):
            u = column + 0.5
            v = row + 0.5
            x = second_from_first[0, 0] * u + second_from_first[0, 1] * v + second_from_first[0, 2]
            y = second_from_first[1, 0] * u + second_from_first[1, 1] * v + second_from_first[1, 2]
            in_bounds = 0 <= x < second.shape[2] and 0 <= y < second.shape[1]
            signed_distance = boundary[0] * u + boundary[1] * v + boundary[2]
            for layer in range(layer_count):
                first_value = first[layer, row, column]
                second_value = second[layer, np.uint64(y), np.uint64(x)] if in_bounds else -1
                blended[layer, row, column] = (
                    first_value
                    if signed_distance > 1
                    else second_value
                    if signed_distance < -1 or first_value == second_value
                    else -1
                )
    return blended


def _mix_rasters(first: Raster | None, second: Raster | None, normal: np.ndarray) -> Raster | None:
    """Take `first` where (x, y) @ `normal` is positive and `second` where negative. A zero `normal` keeps only equal
    values.
    """
    if first is None:
        return None if second is None else _mix_rasters(second, None, -normal)
    xy_from_cell = np.linalg.inv(first.cell_from_xy)
    boundary = normal @ xy_from_cell[:2]
    if not normal.any() and second is None:
        return None
    second = second or replace(first, values=first.values[:, :0])
    boundary /= np.abs(boundary[:2]).sum() / 2 or 1
    return replace(
        first, values=_blend_raster_values(first.values, second.values, second.cell_from_xy @ xy_from_cell, boundary)
    )


def _get_annotated_region(sample: Sample) -> Raster:
    """Return the annotated region of `sample` as an explicit raster, even if it is full or empty."""
    if sample.boxes is not None and sample.annotated_region is not None:
        return sample.annotated_region
    values = np.full((1, 2 * _REGION_HALF_EXTENT, 2 * _REGION_HALF_EXTENT), sample.boxes is not None, np.int8)
    return Raster.from_extent(
        values, (-_REGION_HALF_EXTENT, _REGION_HALF_EXTENT, -_REGION_HALF_EXTENT, _REGION_HALF_EXTENT)
    )


def _crop_boxes(boxes: Boxes, compute_keep_mask: Callable[[np.ndarray], np.ndarray]) -> Boxes:
    """Return the `boxes` in the partition that `compute_keep_mask` selects. Boxes on its boundary get the label
    IGNORE.
    """
    local_points = _UNIT_BOX_GRID * boxes.size[:, None]
    rotated_xy = (local_points[..., 0] + 1j * local_points[..., 1]) * np.exp(1j * boxes.yaw[:, None])
    grid_points = np.stack([rotated_xy.real, rotated_xy.imag, local_points[..., 2]], axis=-1) + boxes.center[:, None]
    inside = compute_keep_mask(np.pad(grid_points.reshape(-1, 3).astype(np.float32), [(0, 0), (0, 2)])).reshape(
        len(boxes), len(_UNIT_BOX_GRID)
    )
    return replace(boxes, label=np.where(inside.all(axis=1), boxes.label, IGNORE))[np.flatnonzero(inside.any(axis=1))]


def _mix_samples(
    sample: Sample, partner: Sample, compute_keep_mask: Callable[[np.ndarray], np.ndarray], normal: np.ndarray
) -> Sample:
    if sample.instance is not None and partner.instance is not None:
        partner = replace(partner, instance=partner.instance + sample.instance.max(initial=0) * (partner.instance > 0))
    mixed = concatenate_points(
        (sample, compute_keep_mask(sample.points)), (partner, ~compute_keep_mask(partner.points))
    )
    box_sets = [] if sample.boxes is None else [_crop_boxes(sample.boxes, compute_keep_mask)]
    box_sets += [] if partner.boxes is None else [_crop_boxes(partner.boxes, lambda points: ~compute_keep_mask(points))]
    is_fully_annotated = len(box_sets) == 2 and sample.annotated_region is None and partner.annotated_region is None
    return replace(
        mixed,
        boxes=concatenate_boxes(*box_sets) if box_sets else None,
        annotated_region=None
        if is_fully_annotated or not box_sets
        else _mix_rasters(_get_annotated_region(sample), _get_annotated_region(partner), normal),
        bev=_mix_rasters(sample.bev, partner.bev, normal),
    )


def apply_polar_mix(sample: Sample, partner: Sample, rng: np.random.Generator) -> Sample:
    """Replace a 180° azimuth sector of `sample`, drawn from `rng`, with that of `partner`."""
    azimuth = rng.uniform(-math.pi, math.pi)
    cos = math.cos(azimuth)
    sin = math.sin(azimuth)
    return _mix_samples(
        sample, partner, lambda points: _compute_half_plane_mask(points, cos, sin), np.array([cos, sin])
    )


def apply_laser_mix(
    sample: Sample, partner: Sample, rng: np.random.Generator, frame_from_laser: np.ndarray | None = None
) -> Sample:
    """Split the field of view into 3 to 6 elevation bands, drawn from `rng`, and replace alternate bands of `sample`
    with those of `partner`.

    Elevations are measured in the laser frame, given by the (4, 4) `frame_from_laser`; None means identity.
    """
    if not len(sample.points):
        return sample
    x, y, z = to_laser_frame(sample.points[:: len(sample.points) // 1000 + 1], frame_from_laser)[:, :3].T
    min_elevation, max_elevation = np.percentile(np.arctan2(z, np.hypot(x, y)), [1, 99])
    slopes = np.tan(np.linspace(min_elevation, max_elevation, rng.integers(3, 7) + 1)[1:-1])
    # A last edge at -inf or inf selects the sample that supplies the lowest band.
    edges = np.full(6, np.inf, np.float32)
    edges[: len(slopes)] = slopes * np.abs(slopes)
    edges[-1] = rng.choice([-np.inf, np.inf])
    return _mix_samples(
        sample,
        partner,
        lambda points: _compute_odd_band_mask(to_laser_frame(points, frame_from_laser), edges),
        np.zeros(2),
    )
