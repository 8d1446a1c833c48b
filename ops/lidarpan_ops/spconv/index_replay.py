"""Builds all layouts and kernel maps of a network's pass with one CUDA graph, when its first layer gets new indices.

Built on demand, they take about a hundred launches and a synchronization for each level, which is most of the time of
a pass. The graph repeats what earlier passes built, in padded buffers. Callers get copies, which no replay overwrites.
"""

import logging
from math import prod
from operator import le
from threading import Lock

import torch
from torch import Tensor

from lidarpan_ops.capacity import Capacities, round_up_to_bucket
from lidarpan_ops.keys import MAX_KEY_LIMIT, KeySet
from lidarpan_ops.maps import KernelMap, Triple
from lidarpan_ops.replay import GraphRecorder
from lidarpan_ops.sparse import Level
from lidarpan_ops.spconv.layout import (
    IndexUsage,
    LayoutPath,
    RowLayout,
    compute_index_keys,
    find_first_rows,
    pad_to_triple,
)

logger = logging.getLogger(__name__)

MAX_PADDING_RATIO = 4
"""An input is built eagerly if the ratio of a graph's row capacity to its row count exceeds this."""


def _add_margin(size: int) -> int:
    """Return a capacity for inputs up to a quarter larger than `size`."""
    return size + size // 4


def _compute_shapes(paths: list[LayoutPath], input_shape: Triple) -> dict[LayoutPath, Triple]:
    """Return the grid shape at each of `paths`. Raises ValueError if a window does not fit its grid."""
    shapes: dict[LayoutPath, Triple] = {}
    for path in paths:
        shapes[path] = path[-1].compute_output_shape(shapes[path[:-1]]) if path else input_shape
    return shapes


class _IndexGraph:
    """Builds what `usage` lists, for indices like `indices` in up to `sizes` (batch size, then the grid's shape)."""

    def __init__(self, usage: IndexUsage, indices: Tensor, sizes: list[int]) -> None:
        self._usage = usage
        self._paths = list(usage.row_counts)
        self._map_keys = list(usage.maps)
        self._sizes = sizes
        self._capacities = Capacities()
        self._capacities.buffer_sizes = [round_up_to_bucket(_add_margin(count)) for count in usage.row_counts.values()]
        self._row_capacity = self._capacities.buffer_sizes[0]
        with torch.inference_mode(False):  # later calls write to these buffers in any mode
            self._indices = indices.new_zeros(self._row_capacity, indices.shape[1], dtype=torch.int64)
            # The row count, the batch size, and the shape at each path.
            self._limits = self._indices.new_zeros(2 + 3 * len(self._paths))
            self._replay = GraphRecorder(indices.device)(self._build_padded_layouts)

    def _build_padded_layouts(self) -> tuple[dict[LayoutPath, RowLayout], Tensor, Tensor, Tensor]:
        """Return the layouts, the input's feature rows and inverse indices, and the voxel count of each layout
        followed by the number of input rows that are inside the grid.
        """
        capacities = self._capacities
        capacities.required_counts = []
        batch_size = self._sizes[0]
        shapes = _compute_shapes(self._paths, pad_to_triple(self._sizes[1:], 1))
        row_count = self._limits[0]
        rows = torch.arange(self._row_capacity, dtype=torch.int32, device=row_count.device)
        keys = compute_index_keys(self._indices, shapes[()], batch_size, self._limits[1:5]).where(rows < row_count, -1)
        level, inverse_indices = Level.from_keys(keys, shapes[()], batch_size, capacities)
        feature_rows = find_first_rows(inverse_indices, self._row_capacity)
        map_rows = feature_rows.where(capacities.required_counts[0] == row_count, rows)  # as in `RowLayout.map_rows`
        layouts: dict[LayoutPath, RowLayout] = {(): RowLayout(level, list(shapes[()]), batch_size, map_rows)}
        for path, limits in zip(self._paths[1:], self._limits[5:].view(-1, 3), strict=True):
            level = layouts[path[:-1]].level.downsample(path[-1], shapes[path], limits)
            layouts[path] = RowLayout(level, list(shapes[path]), batch_size)
        for path, key in self._map_keys:
            layouts[path].get_kernel_map(layouts[path if key.is_submanifold else path[:-1]], key, transposed=False)
        counts = torch.stack([*capacities.required_counts, (keys >= 0).sum(dtype=torch.int32)])
        return layouts, feature_rows, inverse_indices, counts

    def covers_usage(self, sizes: list[int]) -> bool:
        """Return whether this graph has every layout, map and row of the usage, for grids of `sizes`."""
        return (
            (len(self._usage.row_counts), len(self._usage.maps)) == (len(self._paths), len(self._map_keys))
            and all(map(le, self._usage.row_counts.values(), self._capacities.buffer_sizes))
            and all(map(le, sizes, self._sizes))
        )

    def build_layout(self, indices: Tensor, spatial_shape: list[int], batch_size: int) -> RowLayout | None:
        """Return `RowLayout.from_indices`, with its caches filled; None if `indices` are invalid, or if they,
        `spatial_shape` or `batch_size` do not fit this graph.
        """
        row_count = indices.shape[0]
        if not (
            row_count <= self._row_capacity <= MAX_PADDING_RATIO * row_count
            and all(map(le, (batch_size, *spatial_shape), self._sizes))
        ):
            return None
        try:
            shapes = _compute_shapes(self._paths, pad_to_triple(spatial_shape, 1))
        except ValueError:
            return None
        limits = [row_count, batch_size, *(size for shape in shapes.values() for size in shape)]
        self._limits.copy_(torch.tensor(limits, device="cpu"), non_blocking=True)
        self._indices[:row_count].copy_(indices)
        padded_layouts, feature_rows, inverse_indices, counts = self._replay()
        copies = _copy_tensors([feature_rows, inverse_indices, *_list_tensors(padded_layouts)])
        *voxel_counts, valid_row_count = counts.tolist()
        if valid_row_count != row_count or not all(map(le, voxel_counts, self._capacities.buffer_sizes)):
            for path, voxel_count in zip(self._paths, voxel_counts, strict=True):
                self._usage.record_row_count(path, voxel_count)  # the eager pass may skip the layout that overflowed
            return None

        layouts: dict[LayoutPath, RowLayout] = {}
        for (path, padded), voxel_count in zip(padded_layouts.items(), voxel_counts, strict=True):
            keys = padded.level.key_set
            key_set = KeySet(copies[id(keys.keys)][:voxel_count], copies[id(keys.table)], keys.tiers)
            level = Level(key_set, padded.level.shape, padded.level.batch_size)
            shape = list(shapes[path][-len(spatial_shape) :])
            layout = layouts[path] = RowLayout(level, shape, batch_size, usage=self._usage, path=path)
            for key, kernel_map in padded.kernel_maps.items():
                layout.kernel_maps[key] = KernelMap(
                    copies[id(kernel_map.sources)], copies[id(kernel_map.targets)], copies[id(kernel_map.tiles)]
                )
            if path:
                layouts[path[:-1]].downsampled_layouts[path[-1]] = layout
        layouts[()].feature_rows = copies[id(feature_rows)][: voxel_counts[0]]
        layouts[()].inverse_indices = copies[id(inverse_indices)][:row_count]
        return layouts[()]


def _list_tensors(layouts: dict[LayoutPath, RowLayout]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for layout in layouts.values():
        tensors += layout.level.keys, layout.level.key_set.table
        for kernel_map in layout.kernel_maps.values():
            tensors += kernel_map.sources, kernel_map.targets, kernel_map.tiles
    return tensors


def _copy_tensors(tensors: list[Tensor]) -> dict[int, Tensor]:
    """Return a copy of each of the int32 and int64 `tensors` by its `id`, with one call for each dtype."""
    copies: dict[int, Tensor] = {}
    for dtype in (torch.int32, torch.int64):
        group = [tensor for tensor in tensors if tensor.dtype is dtype]
        copies.update(zip(map(id, group), torch._foreach_add(group, 0), strict=True))
    return copies


class IndexReplay:
    """Builds the input layouts of one network. It holds one graph, which is captured again when inputs exceed it."""

    def __init__(self) -> None:
        self._usage = IndexUsage()
        self._max_sizes: list[int] = []
        """The largest batch size, and the largest size of each spatial axis."""
        self._graph: _IndexGraph | None = None
        self._can_capture = True
        self._lock = Lock()

    def build_layout(self, indices: Tensor, spatial_shape: list[int], batch_size: int) -> RowLayout:
        """Return `RowLayout.from_indices` of `indices`, `spatial_shape` and `batch_size`, from the second call with the
        layouts and kernel maps that were built from earlier results.
        """
        with self._lock:
            if self._graph is not None and not self._graph.covers_usage(self._max_sizes):
                self._graph = None
            if self._graph is None and self._can_capture and self._max_sizes:
                self._graph = self._capture_graph(indices)
            if self._graph is not None and (layout := self._graph.build_layout(indices, spatial_shape, batch_size)):
                return layout
            layout = RowLayout.from_indices(indices, spatial_shape, batch_size)
            layout.usage = self._usage
            self._usage.record_row_count((), layout.row_count)
            sizes = [batch_size, *spatial_shape]
            self._max_sizes = list(map(max, sizes, self._max_sizes or sizes))
            return layout

    def _capture_graph(self, indices: Tensor) -> _IndexGraph | None:
        sizes = [self._max_sizes[0], *map(_add_margin, self._max_sizes[1:])]
        if prod(sizes) > MAX_KEY_LIMIT:
            return None
        try:
            return _IndexGraph(self._usage, indices, sizes)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            logger.warning("Building kernel maps without a CUDA graph, which is slower: %s", cause)
            self._can_capture = False
            return None
