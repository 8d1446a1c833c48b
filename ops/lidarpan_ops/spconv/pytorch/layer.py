"""The geometry, output voxels and `indice_key` rules that convolution and pooling share."""

from collections.abc import Iterable
from functools import cache
from operator import index
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lidarpan_ops.maps import ConvGeometry
from lidarpan_ops.registry import uses_triton
from lidarpan_ops.spconv.core import ConvAlgo
from lidarpan_ops.spconv.index_replay import IndexReplay
from lidarpan_ops.spconv.layout import DilatedGeometry, RowLayout, SharedIndices, pad_to_triple
from lidarpan_ops.spconv.pytorch.core import IndiceData, SparseConvTensor
from lidarpan_ops.spconv.pytorch.modules import SparseModule
from lidarpan_ops.spconv.pytorch.ops import Sizes, get_conv_output_size, get_deconv_output_size

Size = int | Iterable[int]

_index_replays = WeakKeyDictionary["SparseLayer", dict[tuple[torch.device, bool], IndexReplay]]()
"""By first layer, device and gradient mode. They are not attributes, as layers are copied and pickled."""


def _expand_size(name: str, value: Size, ndim: int, minimum: int) -> list[int]:
    sizes = [index(size) for size in (value if isinstance(value, Iterable) else [value] * ndim)]
    if len(sizes) != ndim or min(sizes) < minimum:
        raise ValueError(f"{name}={value}; expected one integer or {ndim}, each at least {minimum}")
    return sizes


@cache
def _build_geometry(kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, subm: bool) -> DilatedGeometry:
    kernel = pad_to_triple(kernel_size, 1)
    dilations = pad_to_triple(dilation, 1)
    if subm:  # centered, whatever `stride` and `padding` are
        center = pad_to_triple([kernel[axis] // 2 * dilations[axis] for axis in range(3)], 0)
        return DilatedGeometry(ConvGeometry(kernel, (1, 1, 1), center), dilations)
    return DilatedGeometry(ConvGeometry(kernel, pad_to_triple(stride, 1), pad_to_triple(padding, 0)), dilations)


class SparseLayer(SparseModule):
    """A sliding window over `ndim` spatial axes. `SparseConvolution` describes the parameters."""

    def __init__(
        self,
        ndim: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size,
        *,
        subm: bool,
        indice_key: str | None,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
        output_padding: Size = 0,
        transposed: bool = False,
        inverse: bool = False,
    ) -> None:
        super().__init__(name)
        if not 1 <= ndim <= 3:
            raise NotImplementedError(f"lidarpan_ops.spconv does not support {type(self).__name__}: ndim={ndim} > 3")
        if record_voxel_count:
            raise NotImplementedError("lidarpan_ops.spconv does not support record_voxel_count=True")
        self.ndim = ndim
        self.kernel_size = _expand_size("kernel_size", kernel_size, ndim, 1)
        self.stride = _expand_size("stride", stride, ndim, 1)
        self.padding = _expand_size("padding", padding, ndim, 0)
        self.dilation = _expand_size("dilation", dilation, ndim, 1)
        self.output_padding = _expand_size("output_padding", output_padding, ndim, 0)
        if subm and not all(size % 2 for size in self.kernel_size):
            raise ValueError(f"kernel_size={kernel_size}; a submanifold layer needs odd sizes")
        self.subm = subm
        self.transposed = transposed
        self.inverse = inverse
        self.indice_key = indice_key
        self.algo = algo

    def _get_geometry(self) -> DilatedGeometry:
        """Return the geometry of the current attributes, which callers may change after construction."""
        return _build_geometry(
            tuple(self.kernel_size), tuple(self.stride), tuple(self.padding), tuple(self.dilation), self.subm
        )

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "indice_key"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _build_input_layout(self, indices: Tensor, spatial_shape: list[int], batch_size: int) -> RowLayout:
        """Return `RowLayout.from_indices`; on a GPU, with the layouts and maps that followed this layer before."""
        if not uses_triton(indices) or torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return RowLayout.from_indices(indices, spatial_shape, batch_size)
        replays = _index_replays.setdefault(self, {})
        key = indices.device, torch.is_grad_enabled()  # only a backward pass needs most reverse maps
        if key not in replays:
            replays[key] = IndexReplay()
        return replays[key].build_layout(indices, spatial_shape, batch_size)

    def _get_indice_data(self, input: SparseConvTensor) -> IndiceData:
        """Return this layer's connectivity for `input`; for an inverse layer, that of the layer that it inverts."""
        layout = input.get_layout(self.ndim, self._build_input_layout)
        indices = input.shared_indices
        geometry = self._get_geometry()
        stored = input.find_indice_pair(self.indice_key)
        if self.inverse:
            if stored is None or stored.is_subm:
                raise ValueError(f"indice_key={self.indice_key!r} names no earlier regular convolution or pooling")
            self._check_stored_data(stored, layout, geometry)
            return stored
        if stored is not None:
            if not (self.subm and stored.is_subm):
                raise ValueError(f"indice_key={self.indice_key!r} is already used; only submanifold layers share a key")
            self._check_stored_data(stored, layout, geometry)
        if self.subm:
            return IndiceData(indices, indices, layout, layout, geometry)

        sizes = layout.spatial_shape, self.kernel_size, self.stride, self.padding, self.dilation
        shape = get_deconv_output_size(*sizes, self.output_padding) if self.transposed else get_conv_output_size(*sizes)
        if min(shape) < 1:
            raise ValueError(f"{self} gives the empty shape {shape} for spatial_shape={layout.spatial_shape}")
        output_layout = layout.get_output_layout(geometry, shape, self.transposed)
        return IndiceData(indices, SharedIndices(output_layout), layout, output_layout, geometry, self.transposed)

    def _check_stored_data(self, stored: IndiceData, layout: RowLayout, geometry: DilatedGeometry) -> None:
        """Raise ValueError unless `geometry` and the input `layout` fit `stored`, the entry for `indice_key`."""
        if stored.geometry == geometry and stored.output_layout is layout:
            return
        comparisons = {
            "kernel_size": (list(self.kernel_size), list(stored.geometry.window.kernel[-self.ndim :])),
            "spatial_shape": (layout.spatial_shape, stored.out_spatial_shape),
            "row count": (layout.row_count, stored.output_layout.row_count),
        }
        if self.subm:
            comparisons["dilation"] = list(self.dilation), list(stored.geometry.dilation[-self.ndim :])
        for name, (actual, expected) in comparisons.items():
            if actual != expected:
                raise ValueError(f"{name} is {actual}, but indice_key={self.indice_key!r} was stored with {expected}")

    def _build_output(self, input: SparseConvTensor, indice_data: IndiceData, features: Tensor) -> SparseConvTensor:
        """Return the tensor of `features` that this layer produces from `input` with `indice_data`."""
        output = input.replace_feature(features)
        output.shared_indices = indice_data.input_indices if self.inverse else indice_data.output_indices
        output.spatial_shape = indice_data.spatial_shape if self.inverse else indice_data.out_spatial_shape
        output.indice_dict = input.indice_dict.copy()
        if self.indice_key is not None:
            output.indice_dict.setdefault(self.indice_key, indice_data)
        return output
