"""`SparseConvTensor`, and the entries of its `indice_dict`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Self

import torch
from torch import Tensor

from lidarpan_ops.maps import KernelMap
from lidarpan_ops.scatter import Groups
from lidarpan_ops.spconv.layout import DilatedGeometry, LayoutBuilder, MapKey, RowLayout, SharedIndices


@dataclass(eq=False)
class IndiceData:
    """The input and output voxels of one layer, and its kernel maps, which are built on first use."""

    input_indices: SharedIndices
    output_indices: SharedIndices
    input_layout: RowLayout
    output_layout: RowLayout
    geometry: DilatedGeometry
    transposed: bool = False

    @property
    def is_subm(self) -> bool:
        return self.input_layout is self.output_layout

    @property
    def indices(self) -> Tensor:
        return self.input_indices.get_tensor()

    @property
    def out_indices(self) -> Tensor:
        return self.output_indices.get_tensor()

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.input_layout.spatial_shape)

    @property
    def out_spatial_shape(self) -> list[int]:
        return list(self.output_layout.spatial_shape)

    def get_kernel_map(self, *, reverse: bool = False) -> KernelMap:
        """Return the map from input rows to output rows, or back if `reverse`."""
        key = MapKey(self.geometry, self.is_subm, reverse)
        return self.output_layout.get_kernel_map(self.input_layout, key, self.transposed)

    @cached_property
    def indice_pairs(self) -> Tensor:
        """(2, kernel offsets, input rows) int32: each offset's input rows and output rows, followed by -1."""
        offsets, *map_rows = self.get_kernel_map().list_pairs()
        offset_count = prod(self.geometry.window.kernel)
        slots = Groups.from_indices(offsets, offset_count).rank
        pairs = slots.new_full((2, offset_count, self.input_layout.row_count), -1)
        for side, rows, layout in zip(pairs, map_rows, (self.input_layout, self.output_layout), strict=True):
            feature_rows = layout.drop_duplicates(torch.arange(layout.row_count, device=rows.device)[:, None])
            side[offsets, slots] = feature_rows[rows, 0].int()
        return pairs

    @property
    def indice_pair_num(self) -> Tensor:
        """(kernel offsets,) int32 number of pairs."""
        return (self.indice_pairs[0] >= 0).sum(1, dtype=torch.int32)


class SparseConvTensor:
    """(N, C) `features` at (N, 1 + D) integer `indices`, batch index first, in `batch_size` grids of `spatial_shape`.

    `indice_dict` holds the `IndiceData` of earlier layers by `indice_key`. `grid` and `voxel_num` are only stored, and
    `benchmark` is not supported.
    """

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[str, IndiceData] | None = None,
        benchmark: bool = False,
    ) -> None:
        if benchmark:
            raise NotImplementedError("lidarpan_ops.spconv does not support benchmark=True; use torch.profiler")
        self.features = features
        self.indices = indices
        self.spatial_shape = [int(size) for size in spatial_shape]
        self.batch_size = int(batch_size)
        self.grid = grid
        self.voxel_num = voxel_num
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.benchmark = benchmark
        if features.ndim != 2 or indices.shape[1] != 1 + len(self.spatial_shape):
            raise ValueError(
                f"features has shape {tuple(features.shape)} and indices {tuple(indices.shape)}; "
                f"expected (N, C) and (N, {1 + len(self.spatial_shape)}) for spatial_shape={self.spatial_shape}"
            )
        if min(self.batch_size, *self.spatial_shape) < 1:
            raise ValueError(f"batch_size={self.batch_size} and spatial_shape={self.spatial_shape} must be positive")

    @classmethod
    def from_dense(cls, x: Tensor) -> Self:
        """Build from the cells of (batch, *spatial_shape, C) `x` that have a nonzero channel."""
        is_occupied = (x != 0).any(-1)
        return cls(x[is_occupied], is_occupied.nonzero().int(), x.shape[1:-1], x.shape[0])

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"

    @property
    def indices(self) -> Tensor:
        return self.shared_indices.get_tensor()

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        if indices.ndim != 2 or indices.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"indices is {indices.dtype} of shape {tuple(indices.shape)}; expected int32 (N, 1 + D)")
        self.shared_indices = SharedIndices(indices)

    @property
    def _features(self) -> Tensor:
        """spconv's storage of `features`. Code ported from spconv 1 assigns it, as `features` is read-only there."""
        return self.features

    @_features.setter
    def _features(self, features: Tensor) -> None:
        self.features = features

    @property
    def spatial_size(self) -> int:
        return prod(self.spatial_shape)

    def get_layout(self, ndim: int, build_layout: LayoutBuilder) -> RowLayout:
        """Return the layout of the rows for a layer with `ndim` spatial axes, cached or from `build_layout`.

        Raises ValueError if they do not fit.
        """
        spatial_shape = list(map(int, self.spatial_shape))
        if len(spatial_shape) != ndim or self.shared_indices.shape != (self.features.shape[0], 1 + ndim):
            raise ValueError(
                f"indices has shape {self.shared_indices.shape} and spatial_shape is {spatial_shape}; a {ndim}D layer "
                f"on {self.features.shape[0]} feature rows expects ({self.features.shape[0]}, {1 + ndim}) and "
                f"{ndim} sizes"
            )
        layout = self.shared_indices.get_layout(spatial_shape, int(self.batch_size), build_layout)
        if layout.level.keys.device != self.features.device:
            raise ValueError(f"indices is on {layout.level.keys.device}, but features is on {self.features.device}")
        return layout

    def shadow_copy(self) -> Self:
        """Return a shallow copy."""
        return self.replace_feature(self.features)

    def replace_feature(self, feature: Tensor) -> Self:
        """Return a tensor with the (N, C) features `feature`, and the same indices and kernel maps."""
        result = object.__new__(type(self))
        vars(result).update(vars(self), features=feature, spatial_shape=list(self.spatial_shape))
        return result

    def find_indice_pair(self, key: str | None) -> IndiceData | None:
        """Return the entry of `indice_dict` for `key`, or None."""
        return None if key is None else self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        """Return contiguous (batch, C, *spatial_shape) features, or (batch, *spatial_shape, C) unless
        `channels_first`.
        """
        channel_axis = 1 if channels_first else 1 + len(self.spatial_shape)
        shape = [self.batch_size, *self.spatial_shape]
        shape.insert(channel_axis, self.features.shape[1])
        dense = self.features.new_zeros(shape)
        index: list[Tensor | slice] = list(self.indices.to(dense.device).long().unbind(1))
        index.insert(channel_axis, slice(None))
        dense[tuple(index)] = self.features
        return dense

    def __add__(self, other: "SparseConvTensor | Tensor") -> Self:
        return self.replace_feature(self.features + (other.features if isinstance(other, SparseConvTensor) else other))

    __radd__ = __add__
