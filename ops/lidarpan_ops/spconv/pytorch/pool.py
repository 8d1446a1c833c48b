"""Sparse max pooling."""

from lidarpan_ops.scatter import Groups, take_rows
from lidarpan_ops.spconv.core import ConvAlgo
from lidarpan_ops.spconv.eager import exclude_from_compilation
from lidarpan_ops.spconv.pytorch.core import SparseConvTensor
from lidarpan_ops.spconv.pytorch.layer import Size, SparseLayer


class SparseMaxPool(SparseLayer):
    """The maximum over the occupied voxels of each window. Ties split the gradient equally.

    `stride` None means `kernel_size`. With `algo` `ConvAlgo.Native` the result is at least zero, as in spconv. The
    other parameters are as in `SparseConvolution`.
    """

    def __init__(
        self,
        ndim: int,
        kernel_size: Size = 3,
        stride: Size | None = 1,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: str | None = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(
            ndim, *sizes, subm=subm, indice_key=indice_key, algo=algo, record_voxel_count=record_voxel_count, name=name
        )

    @exclude_from_compilation
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        indice_data = self._get_indice_data(input)
        _, sources, targets = indice_data.get_kernel_map().list_pairs()
        windows = Groups.from_indices(targets, indice_data.output_layout.level.voxel_count)
        maxima = windows.max(take_rows(indice_data.input_layout.drop_duplicates(input.features), sources))
        maxima = indice_data.output_layout.restore_duplicates(maxima)
        return self._build_output(input, indice_data, maxima.relu() if self.algo == ConvAlgo.Native else maxima)


class _MaxPool(SparseMaxPool):
    """The signature of the fixed-dimension classes. `subm` is from VoxelNeXt's fork of spconv."""

    ndim: int

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
        *,
        subm: bool = False,
    ) -> None:
        sizes = kernel_size, stride, padding, dilation
        super().__init__(self.ndim, *sizes, indice_key, subm, algo, record_voxel_count, name)


class SparseMaxPool1d(_MaxPool):
    ndim = 1


class SparseMaxPool2d(_MaxPool):
    ndim = 2


class SparseMaxPool3d(_MaxPool):
    ndim = 3


class SparseMaxPool4d(_MaxPool):
    ndim = 4
