"""spconv's algorithm selector."""

from enum import Enum


class ConvAlgo(Enum):
    """All values run the same convolution kernels. `Native` changes max pooling; see `SparseMaxPool`."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
