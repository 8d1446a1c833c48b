"""Output shapes of sparse layers."""

from collections.abc import Sequence

from lidarpan_ops.spconv.core import ConvAlgo

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size"]

Sizes = Sequence[int]


def get_conv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    """Return the grid shape of a dense convolution of `kernel_size`, `stride`, `padding` and `dilation` over
    `input_size`.
    """
    return [
        (size + 2 * padding[axis] - dilation[axis] * (kernel_size[axis] - 1) - 1) // stride[axis] + 1
        for axis, size in enumerate(input_size)
    ]


def get_deconv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, output_padding: Sizes
) -> list[int]:
    """Return the grid shape of a transposed convolution of `kernel_size`, `stride`, `padding` and `output_padding` over
    `input_size`. As in spconv, and unlike torch, `dilation` does not enlarge it.
    """
    return [
        (size - 1) * stride[axis] - 2 * padding[axis] + kernel_size[axis] + output_padding[axis]
        for axis, size in enumerate(input_size)
    ]
