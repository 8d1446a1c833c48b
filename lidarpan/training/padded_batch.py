"""The points and labels of a batch as padded inputs of a CUDA graph."""

from collections.abc import Iterator, Mapping
from math import nan

import torch
from torch import Tensor

from lidarpan.structures import IGNORE
from lidarpan.structures.batch import Batch, BoxBatch, RasterBatch
from lidarpan_ops.scatter import Groups
from lidarpan_ops.sparse import Level
from lidarpan_ops.training_graph import PaddedInput
from lidarpan_ops.voxelize import Voxels

_POINT_FILLS: dict[str, float] = {"points": 0, "batch_index": -1, "semantic": IGNORE, "instance": 0}
_BOX_FILLS = {"geometry": 1, "label": IGNORE, "valid": False, "velocity": nan, "has_direction": False}
_RASTER_NAMES = ("annotated_region", "bev")
_PADDING_VOXEL_INDEX = -2
"""Distinguishes padding from a point without a voxel, whose index is -1."""


def iterate_batch_inputs(batch: Batch, voxels: Voxels) -> Iterator[tuple[str, PaddedInput]]:
    """Yield the named tensors of `batch` and `voxels` that `build_padded_batch` and `build_padded_voxels` read."""
    for name, fill in _POINT_FILLS.items():
        if (tensor := getattr(batch, name)) is not None:
            yield name, PaddedInput(tensor, (0,), fill)
    for name, fill in _BOX_FILLS.items():
        if (tensor := getattr(batch.boxes, name, None)) is not None:
            yield f"boxes.{name}", PaddedInput(tensor, (1,), fill)
    for name in _RASTER_NAMES:
        if (raster := getattr(batch, name)) is not None:
            yield f"{name}.values", PaddedInput(raster.values, (2, 3), IGNORE)
            yield f"{name}.cell_from_xy", PaddedInput(raster.cell_from_xy)
    if batch.annotated_classes is not None:
        yield "annotated_classes", PaddedInput(batch.annotated_classes)
    yield "instances", PaddedInput(batch.points.new_empty(batch.instance_count, 0), (0,))  # only its length is read
    yield "voxel_indices", PaddedInput(voxels.points.rows, (0,), _PADDING_VOXEL_INDEX)


def build_padded_batch(buffers: Mapping[str, Tensor], batch_size: int, has_velocity: bool) -> Batch:
    """Return the batch in `buffers`, the padded inputs by name. `batch_size` and `has_velocity` are its fields."""
    box_columns = {name: buffers.get(f"boxes.{name}") for name in _BOX_FILLS}
    return Batch(
        **{name: buffers[name] for name in (*_POINT_FILLS, "annotated_classes") if name in buffers},  # type: ignore[arg-type]
        **{
            name: RasterBatch(buffers[f"{name}.values"], buffers[f"{name}.cell_from_xy"])
            for name in _RASTER_NAMES
            if f"{name}.values" in buffers
        },  # type: ignore[arg-type]
        boxes=BoxBatch(**box_columns) if "boxes.geometry" in buffers else None,  # type: ignore[arg-type]
        batch_size=batch_size,
        instance_count=len(buffers["instances"]),
        has_velocity=has_velocity,
    )


def build_padded_voxels(buffers: Mapping[str, Tensor], level: Level, voxel_count: int) -> Voxels:
    """Return the voxels of `level` with the points in `buffers`, in `voxel_count` groups including the padding."""
    voxel_indices = buffers["voxel_indices"]
    return Voxels(
        level,
        Groups.from_indices(voxel_indices.clamp(min=-1), voxel_count),
        valid_point_count=(voxel_indices != _PADDING_VOXEL_INDEX).sum(dtype=torch.int32),
    )
