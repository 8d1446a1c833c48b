"""Sparse tensors: the occupied voxels of a batch of grids, with one feature row per voxel."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal, Self, overload

import torch
from torch import Tensor

from lidarpan_ops.capacity import Capacities, get_buffer_size
from lidarpan_ops.keys import KeySet
from lidarpan_ops.maps import ConvGeometry, KernelMap, Triple, _build_kernel_map, _compute_output_keys, to_triple
from lidarpan_ops.scatter import place_rows, take_rows
from lidarpan_ops.streams import StreamName


def compute_keys(coordinates: Tensor, shape: Triple, batch_size: int, limits: Tensor | None = None) -> Tensor:
    """Return the (...) keys of (..., 4) `coordinates` (batch index, x, y, z); -1 outside the `batch_size` grids of
    `shape`, or at or past the optional, smaller (4,) `limits`.
    """
    limits = coordinates.new_tensor([batch_size, *shape]) if limits is None else limits
    is_inside = ((coordinates >= 0) & (coordinates < limits)).all(-1)
    batch_index, x, y, z = coordinates.long().unbind(-1)
    return z.add(x.add(y.add(batch_index, alpha=shape[1]), alpha=shape[0]), alpha=shape[2]).where(is_inside, -1)


@dataclass(frozen=True, eq=False)
class Level:
    """The occupied voxels at one resolution. It caches kernel maps and downsampled levels, which all layers share.

    A voxel's key is its flat index in a (batch, y, x, z) array, and rows are in ascending key order.
    """

    _key_set: KeySet
    shape: Triple
    """Grid size along x, y and z."""
    batch_size: int
    capacities: Capacities | None = None
    """If set, this level and those derived from it end in padding rows."""
    _built_event: torch.cuda.Event | None = None
    """In a pass with `Capacities.streams`: the point in its stream from which `_key_set` may be read."""
    _downsampled_levels: dict[ConvGeometry, "Level"] = field(default_factory=dict, repr=False)
    _kernel_maps: dict[tuple[ConvGeometry, str], KernelMap] = field(default_factory=dict, repr=False)
    _dense_levels: dict[Triple, "Level"] = field(default_factory=dict, repr=False)
    _cached_valid_count: list[Tensor] = field(default_factory=list, repr=False)
    _cached_max_count: list[int] = field(default_factory=list, repr=False)

    @classmethod
    def from_keys(
        cls, keys: Tensor, shape: Triple, batch_size: int, capacities: Capacities | None = None
    ) -> tuple[Self, Tensor]:
        """Build the level of (N,) `keys` (-1 for none) in `batch_size` grids of `shape`, padded if `capacities` is
        given.

        Also returns the (N,) row index of each key.
        """
        shape = to_triple(shape)
        batch_size = int(batch_size)
        key_limit = batch_size * prod(shape)
        key_set, inverse_indices = KeySet.from_keys(
            keys, key_limit, capacities, estimated_count=keys.shape[0], return_inverse=True
        )
        has_streams = capacities is not None and capacities.streams is not None
        built_event = torch.cuda.current_stream(keys.device).record_event() if has_streams else None
        return cls(key_set, shape, batch_size, capacities, built_event), inverse_indices

    @property
    def key_set(self) -> KeySet:
        """The keys and their lookup table, ready for use on the current stream."""
        self._wait_for_event(self._built_event)
        return self._key_set

    def _wait_for_event(self, event: torch.cuda.Event | None) -> None:
        if event is not None and self.capacities is not None and self.capacities.streams is not None:
            torch.cuda.current_stream(self._key_set.keys.device).wait_event(event)

    def _run_on_stream[Result](
        self, name: StreamName, compute: Callable[[], Result]
    ) -> tuple[Result, torch.cuda.Event | None]:
        if self._built_event is None or self.capacities is None or self.capacities.streams is None:
            return compute(), None
        return self.capacities.streams.run(name, compute, self, self._built_event)

    @property
    def keys(self) -> Tensor:
        """(voxel_count,) int64; -1 marks padding."""
        return self.key_set.keys

    @property
    def voxel_count(self) -> int:
        """The number of rows, including padding rows."""
        return self._key_set.keys.shape[0]

    @property
    def valid_count(self) -> Tensor | None:
        """In a padded training pass, the int32 number of rows before the padding, for `batch_norm`. Otherwise None."""
        if self.capacities is None or not self.capacities.is_training:
            return None
        if not self._cached_valid_count:
            self._cached_valid_count.append((self.keys >= 0).sum(dtype=torch.int32))
        return self._cached_valid_count[0]

    def coordinates(self) -> Tensor:
        """Return (voxel_count, 4) int64 batch index, x, y and z. The batch index of a padding row is -1."""
        x, y, z = self.shape
        return torch.stack([self.keys // (x * y * z), self.keys // z % x, self.keys // (x * z) % y, self.keys % z], 1)

    def count_voxels_per_sample(self) -> Tensor:
        """Return the (batch_size,) number of occupied voxels in each sample."""
        batch_indices = torch.arange(self.batch_size, device=self.keys.device)
        return (self.keys // prod(self.shape) == batch_indices[:, None]).sum(1)

    def get_max_sample_size(self) -> int:
        """Return a row count that fits the voxels of any one sample. Only the first call may synchronize with the
        host.
        """
        if self.batch_size == 1:
            return self.voxel_count
        if not self._cached_max_count:
            self._cached_max_count.append(
                get_buffer_size(self.count_voxels_per_sample().max(), self.voxel_count, self.capacities)
            )
        return self._cached_max_count[0]

    def get_dense_level(self, shape: Triple) -> "Level":
        """Return the cached, fully occupied level of `shape` with the same batch size."""
        shape = to_triple(shape)
        if shape not in self._dense_levels:
            keys = torch.arange(self.batch_size * prod(shape), device=self.keys.device)
            self._dense_levels[shape], _ = Level.from_keys(keys, shape, self.batch_size, self.capacities)
        return self._dense_levels[shape]

    def downsample(self, window: ConvGeometry, shape: Triple, limits: Tensor | None = None) -> "Level":
        """Return a new level of `shape`: the output voxels of a strided convolution with the geometry `window`.

        On a GPU, the optional (3,) `limits` on the device crop it to a smaller shape, without changing its keys.
        """

        def build_key_set() -> KeySet:
            output_keys = _compute_output_keys(self.keys, list(self.shape), list(shape), window.to_list(), limits)
            key_limit = self.batch_size * prod(shape)
            return KeySet.from_keys(
                output_keys, key_limit, self.capacities, estimated_count=self.voxel_count, return_inverse=False
            )[0]

        key_set, built_event = self._run_on_stream("levels", build_key_set)
        return Level(key_set, shape, self.batch_size, self.capacities, built_event)

    def get_downsampled_level(self, window: ConvGeometry) -> "Level":
        """Return the cached output level of a strided convolution with the geometry `window`."""
        if window not in self._downsampled_levels:
            self._downsampled_levels[window] = self.downsample(window, window.compute_output_shape(self.shape))
        return self._downsampled_levels[window]

    def get_downsampling_windows(self) -> list[ConvGeometry]:
        """Return the geometries for which `get_downsampled_level` has built a level, in the order of the calls."""
        return list(self._downsampled_levels)

    def get_kernel_map(self, window: ConvGeometry, direction: str, *, grouped: bool) -> KernelMap:
        """Return the cached kernel map for the geometry `window`.

        `direction` is "submanifold" (within this level), "strided" (to the downsampled level) or "inverse" (from it to
        this one). On a GPU, `grouped` puts rows with similar neighbors in the same tile. It affects only speed, so the
        first call's value is used.
        """
        if (window, direction) not in self._kernel_maps:
            target = self.get_downsampled_level(window) if direction == "strided" else self
            source = self.get_downsampled_level(window) if direction == "inverse" else self

            def build_map() -> KernelMap:
                source_lookup = (source.key_set.table, source.key_set.tiers, list(source.shape))
                options = (window.to_list(), direction == "inverse", grouped)
                return KernelMap(*_build_kernel_map(target.keys, list(target.shape), *source_lookup, *options))

            self._kernel_maps[window, direction], built_event = self._run_on_stream("maps", build_map)
            self._wait_for_event(built_event)
        return self._kernel_maps[window, direction]

    def clear_kernel_maps(self) -> None:
        """Free the kernel maps of this level and of all levels derived from it. They are rebuilt on demand."""
        self._kernel_maps.clear()
        for level in (*self._downsampled_levels.values(), *self._dense_levels.values()):
            level.clear_kernel_maps()


@dataclass(frozen=True)
class SparseTensor:
    """Features at the occupied voxels of a `Level`."""

    features: Tensor
    """(level.voxel_count, C)."""
    level: Level

    def __post_init__(self) -> None:
        if self.features.ndim != 2 or self.features.shape[0] != self.level.voxel_count:
            raise ValueError(f"features has shape {tuple(self.features.shape)}; expected ({self.level.voxel_count}, C)")

    @overload
    @classmethod
    def from_coordinates(cls, features: Tensor, coordinates: Tensor, shape: Triple, batch_size: int = 1) -> Self: ...

    @overload
    @classmethod
    def from_coordinates(
        cls, features: Tensor, coordinates: Tensor, shape: Triple, batch_size: int = 1, *, return_inverse: Literal[True]
    ) -> tuple[Self, Tensor]: ...

    @classmethod
    def from_coordinates(
        cls, features: Tensor, coordinates: Tensor, shape: Triple, batch_size: int = 1, *, return_inverse: bool = False
    ) -> Self | tuple[Self, Tensor]:
        """Build from (N, C) `features` at unique (N, 4) `coordinates` (batch index, x, y, z) in `batch_size` grids of
        `shape`.

        Rows are reordered by key. With `return_inverse`, also returns the (N,) new row index of each input row, so that
        `result.features[inverse_indices]` is in the order of `coordinates`.
        """
        shape = to_triple(shape)
        keys = compute_keys(coordinates, shape, batch_size)
        if (keys < 0).any():
            raise ValueError(f"coordinates must be (batch index, x, y, z) inside {(batch_size, *shape)}")
        level, inverse_indices = Level.from_keys(keys, shape, batch_size)
        if level.voxel_count != len(inverse_indices):
            raise ValueError("coordinates contains duplicates; use voxelize() to merge points in the same voxel")
        result = cls(place_rows(features, inverse_indices, level.voxel_count), level)
        return (result, inverse_indices) if return_inverse else result

    @classmethod
    def from_dense(cls, dense: Tensor, level: Level) -> Self:
        """Gather the features of a (batch, y, x, z, C) tensor `dense` at the voxels of `level`."""
        x, y, z = level.shape
        if dense.shape[:-1] != (level.batch_size, y, x, z):
            raise ValueError(f"expected ({level.batch_size}, {y}, {x}, {z}, C), not {tuple(dense.shape)}")
        return cls(take_rows(dense.flatten(0, 3), level.keys, distinct=True), level)

    def dense(self) -> Tensor:
        """Return (batch, y, x, z, C) features, zero in empty voxels. Merging the last two axes gives a channels-last
        BEV map.
        """
        x, y, z = self.level.shape
        flat = place_rows(self.features, self.level.keys, self.level.batch_size * y * x * z)
        return flat.unflatten(0, (self.level.batch_size, y, x, z))

    def replace_features(self, features: Tensor) -> Self:
        """Return a tensor with the same level and new (voxel_count, C) `features`."""
        return replace(self, features=features)
