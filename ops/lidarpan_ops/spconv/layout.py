"""The caller's row order over a `Level`, and kernel maps with that order folded in, so features are never permuted.

Spatial axes are the level's x, y and z in order. With fewer than three, the leading axes have size 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lidarpan_ops.conv import MIN_GROUPING_OFFSETS
from lidarpan_ops.cpu.maps import renumber_sources
from lidarpan_ops.maps import ConvGeometry, KernelMap, Triple, _build_kernel_map, to_triple
from lidarpan_ops.registry import uses_triton
from lidarpan_ops.scatter import take_rows
from lidarpan_ops.sparse import Level, compute_keys
from lidarpan_ops.spconv.eager import exclude_from_compilation


def pad_to_triple(values: Sequence[int], fill_value: int) -> Triple:
    """Prepend `fill_value` to `values`, which has one entry for each spatial axis, up to three entries."""
    return to_triple([fill_value] * (3 - len(values)) + list(values))


class DilatedGeometry(NamedTuple):
    """Kernel size, stride, padding and dilation along the level's x, y and z."""

    window: ConvGeometry
    dilation: Triple


class MapKey(NamedTuple):
    """Identifies a kernel map of the layers that have one output layout."""

    geometry: DilatedGeometry
    is_submanifold: bool
    reverse: bool
    """Whether it maps output rows to input rows."""


type LayoutPath = tuple[ConvGeometry, ...]
"""The windows of the regular layers between a network's input and a layout."""


@dataclass(eq=False)
class IndexUsage:
    """The layouts and kernel maps that the passes of one network have built."""

    row_counts: dict[LayoutPath, int] = field(default_factory=dict)
    """The largest row count of each layout. A layout comes after the one that it derives from."""
    maps: dict[tuple[LayoutPath, MapKey], None] = field(default_factory=dict)
    """An ordered set, with the path of each map's output layout."""

    def record_row_count(self, path: LayoutPath, row_count: int) -> None:
        self.row_counts[path] = max(self.row_counts.get(path, 0), row_count)


def compute_index_keys(indices: Tensor, shape: Triple, batch_size: int, limits: Tensor | None = None) -> Tensor:
    """Return `compute_keys` of (N, 1 + D) `indices`, batch index first, with `shape`, `batch_size` and `limits`."""
    if (missing_axis_count := 4 - indices.shape[1]) > 0:
        indices = torch.cat([F.pad(indices[:, :1], (0, missing_axis_count)), indices[:, 1:]], 1)
    return compute_keys(indices, shape, batch_size, limits)


def find_first_rows(inverse_indices: Tensor, voxel_count: int) -> Tensor:
    """Return the first index in (N,) `inverse_indices` of each of `voxel_count` voxels, or N. It ignores -1."""
    row_count = inverse_indices.shape[0]
    rows = torch.arange(row_count, device=inverse_indices.device)
    slots = inverse_indices.where(inverse_indices >= 0, rows + voxel_count)  # atomics on one spare slot would be serial
    first_rows = inverse_indices.new_full((voxel_count + row_count,), row_count)
    return first_rows.scatter_reduce_(0, slots, rows.int(), "amin")[:voxel_count]


@dataclass(eq=False)
class RowLayout:
    """The voxels of a sparse tensor, and the feature row of each. It caches derived layouts and kernel maps."""

    level: Level
    """Its shape and batch size may exceed `spatial_shape` and `batch_size`."""
    spatial_shape: list[int]
    batch_size: int
    feature_rows: Tensor | None = None
    """(voxel_count,) int32 feature row of each row of `level`; None if they are equal."""
    inverse_indices: Tensor | None = None
    """(N,) int32 row of `level` of each feature row; None if they are equal."""
    usage: IndexUsage | None = field(default=None, repr=False)
    """Records what is built from this layout, which is at `path`."""
    path: LayoutPath = ()
    downsampled_layouts: dict[ConvGeometry, "RowLayout"] = field(default_factory=dict, repr=False)
    kernel_maps: dict[MapKey, KernelMap] = field(default_factory=dict, repr=False)
    """Of the layers that have this layout as their output."""

    @classmethod
    def from_indices(cls, indices: Tensor, spatial_shape: list[int], batch_size: int) -> Self:
        """Build from (N, 1 + D) `indices` (batch index first) in `batch_size` grids of `spatial_shape`."""
        shape = pad_to_triple(spatial_shape, 1)
        keys = compute_index_keys(indices, shape, batch_size)
        level, inverse_indices = Level.from_keys(keys, shape, batch_size)
        if level.voxel_count != len(keys) and (keys < 0).any():
            raise ValueError(
                f"indices contains {indices[keys < 0][0].tolist()}, which is outside batch_size={batch_size} "
                f"and spatial_shape={spatial_shape}"
            )
        feature_rows = find_first_rows(inverse_indices, level.voxel_count)
        return cls(level, spatial_shape, batch_size, feature_rows, inverse_indices)

    @cached_property
    def row_count(self) -> int:
        return self.level.voxel_count if self.inverse_indices is None else self.inverse_indices.shape[0]

    @cached_property
    def has_duplicates(self) -> bool:
        """Whether feature rows share a voxel. Kernel maps then index the rows of `level`, not feature rows."""
        return self.row_count != self.level.voxel_count

    @property
    def map_rows(self) -> Tensor | None:
        """The row that kernel maps use for each row of `level`; None if they are equal."""
        return None if self.has_duplicates else self.feature_rows

    def drop_duplicates(self, features: Tensor) -> Tensor:
        """Return the rows of (N, C) `features` that kernel maps index: the first of each voxel."""
        if self.feature_rows is None or not self.has_duplicates:
            return features
        return features.index_select(0, _to_normal_tensor(self.feature_rows))

    def restore_duplicates(self, features: Tensor) -> Tensor:
        """Copy (voxel_count, C) `features`, the output of a kernel map, to all N rows."""
        if self.inverse_indices is None or not self.has_duplicates:
            return features
        return take_rows(features, _to_normal_tensor(self.inverse_indices))

    def get_output_layout(self, geometry: DilatedGeometry, output_shape: list[int], transposed: bool) -> "RowLayout":
        """Return the voxels of `output_shape` that a regular or `transposed` layer of `geometry` activates."""
        if transposed or geometry.dilation != (1, 1, 1):
            shape = pad_to_triple(output_shape, 1)
            keys = _compute_candidate_keys(self.level, geometry, shape, transposed)
            return RowLayout(Level.from_keys(keys, shape, self.batch_size)[0], output_shape, self.batch_size)
        window = geometry.window
        if window not in self.downsampled_layouts:
            level = self.level.downsample(window, pad_to_triple(output_shape, 1))
            layout = RowLayout(level, output_shape, self.batch_size, usage=self.usage, path=(*self.path, window))
            self.downsampled_layouts[window] = layout
            if self.usage is not None:
                self.usage.record_row_count(layout.path, layout.row_count)
        return self.downsampled_layouts[window]

    def get_kernel_map(self, input_layout: "RowLayout", key: MapKey, transposed: bool) -> KernelMap:
        """Return the map `key` of the regular, submanifold or `transposed` layer from `input_layout` to this one."""
        kernel_map = self.kernel_maps.get(key)
        if kernel_map is None:
            layouts = (self, input_layout) if key.reverse else (input_layout, self)
            kernel_map = self.kernel_maps[key] = _build_row_map(*layouts, key.geometry, transposed != key.reverse)
            if self.usage is not None:
                self.usage.maps[self.path, key] = None
        return kernel_map


def _compute_candidate_keys(level: Level, geometry: DilatedGeometry, output_shape: Triple, transposed: bool) -> Tensor:
    """Return the key in `output_shape` of each pair of a voxel of `level` and a kernel offset; -1 for none."""
    coordinates = level.coordinates()
    key_strides = output_shape[2], output_shape[0] * output_shape[2], 1
    keys = coordinates[:, :1] * (output_shape[1] * key_strides[1])
    valid_mask = torch.ones_like(keys, dtype=torch.bool)
    for axis, (kernel, stride, padding, dilation) in enumerate(zip(*geometry.window, geometry.dilation, strict=True)):
        offsets = torch.arange(kernel, device=keys.device) * dilation - padding
        inputs = coordinates[:, 1 + axis, None]
        if transposed:
            outputs = inputs * stride + offsets
        else:
            outputs = ((inputs - offsets) // stride).where((inputs - offsets) % stride == 0, -1)
        is_inside = (outputs >= 0) & (outputs < output_shape[axis])
        keys = (keys[:, :, None] + outputs[:, None] * key_strides[axis]).flatten(1)
        valid_mask = (valid_mask[:, :, None] & is_inside[:, None]).flatten(1)
    return keys.where(valid_mask, -1).flatten()


def _build_row_map(source: RowLayout, target: RowLayout, geometry: DilatedGeometry, transposed: bool) -> KernelMap:
    """Return the map from the rows of `source` to those of `target`, for `geometry`, optionally `transposed`."""
    keys = target.level.keys
    on_gpu = uses_triton(keys)
    if not on_gpu and target.map_rows is not None:  # a CPU tile writes consecutive rows
        keys = keys[target.inverse_indices]
    source_lookup = source.level.key_set.table, source.level.key_set.tiers, list(source.level.shape)
    # Without dilation, the kernels that the native layers compiled are used.
    window = [*geometry.window.to_list(), *(geometry.dilation if max(geometry.dilation) > 1 else ())]
    grouped = prod(geometry.window.kernel) >= MIN_GROUPING_OFFSETS
    sources, targets, tiles = _build_kernel_map(
        keys, list(target.level.shape), *source_lookup, window, transposed, grouped
    )
    if source.map_rows is not None and on_gpu:
        sources = F.pad(source.map_rows, (0, 1), value=-1)[sources]  # source -1 selects the appended -1
    elif source.map_rows is not None:
        renumber_sources(sources.numpy(), tiles.numpy(), source.map_rows.numpy())
    if target.map_rows is not None and on_gpu:  # tiles stay in key order, where neighbors share cache lines
        targets = F.pad(target.map_rows, (0, len(targets) - len(keys)), value=len(keys))[targets]
    return KernelMap(sources, targets, tiles)


type LayoutBuilder = Callable[[Tensor, list[int], int], RowLayout]
"""Has the parameters and the result of `RowLayout.from_indices`."""


class SharedIndices:
    """The `indices` of all tensors that derive from one by `replace_feature` or a submanifold layer.

    It holds the (N, 1 + D) tensor, the `RowLayout`, or both, and computes either from the other on first use. Callers
    modify the tensor in place (VoxelNeXt does), so the layout is valid only for one value of its version counter.
    """

    def __init__(self, value: Tensor | RowLayout) -> None:
        self._layout = value if isinstance(value, RowLayout) else None
        self._tensor = None if isinstance(value, RowLayout) else _to_normal_tensor(value)
        self._layout_version = -1

    def __reduce__(self) -> tuple[type[Self], tuple[Tensor]]:
        """Copy or pickle without the layout, as the tensor's copy has a new version counter."""
        return type(self), (self.get_tensor(),)

    @property
    def shape(self) -> tuple[int, ...]:
        if self._tensor is None and self._layout is not None:
            return self._layout.row_count, 1 + len(self._layout.spatial_shape)
        return tuple(self.get_tensor().shape)

    def get_tensor(self) -> Tensor:
        """Return the (N, 1 + D) indices."""
        return self._build_tensor() if self._tensor is None else self._tensor

    @exclude_from_compilation
    def _build_tensor(self) -> Tensor:
        assert self._layout is not None
        indices = self._layout.level.coordinates().int()
        if (ndim := len(self._layout.spatial_shape)) < 3:
            indices = torch.cat([indices[:, :1], indices[:, -ndim:]], 1)
        self._tensor = _to_normal_tensor(indices)
        self._layout_version = self._tensor._version
        return self._tensor

    def get_layout(self, spatial_shape: list[int], batch_size: int, build_layout: LayoutBuilder) -> RowLayout:
        """Return the layout of the indices in `batch_size` grids of `spatial_shape`, cached or from `build_layout`."""
        layout = self._layout
        if (
            layout is None
            or (layout.spatial_shape, layout.batch_size) != (spatial_shape, batch_size)
            or (self._tensor is not None and self._tensor._version != self._layout_version)
        ):
            indices = self.get_tensor()
            layout = self._layout = build_layout(indices, spatial_shape, batch_size)
            self._layout_version = indices._version
        return layout


@exclude_from_compilation
def _to_normal_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy if it is an inference tensor: it has no version counter, and autograd rejects it."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()
