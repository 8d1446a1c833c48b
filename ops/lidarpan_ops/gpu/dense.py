"""Assembly of dense channels-last maps. `lidarpan_ops.dense` describes each operator."""

import triton
import triton.language as tl
from torch import Tensor

from lidarpan_ops.gpu.scatter import _launch_copy

CELL_BLOCK = 32
CHANNEL_BLOCK = 64


@triton.jit(do_not_specialize=["cell_count", "row_count", "column_count", "source_rows", "source_columns", "factor"])
def _copy_subpixels_kernel(
    source: tl.tensor,
    target: tl.tensor,
    cell_count: int,
    row_count: int,
    column_count: int,
    source_rows: int,
    source_columns: int,
    factor: int,
    CHANNELS: tl.constexpr,
    TARGET_CHANNELS: tl.constexpr,
    CELLS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    cell = tl.program_id(0) * CELLS + tl.arange(0, CELLS)[:, None]
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    column = cell % column_count
    row = cell // column_count % row_count
    source_row = cell // (column_count * row_count) * source_rows + row // factor
    subpixel = ((source_row * source_columns + column // factor) * factor + row % factor) * factor + column % factor
    mask = (cell < cell_count) & (channel < CHANNELS)
    values = tl.load(source + subpixel.to(tl.int64) * CHANNELS + channel, mask)
    tl.store(target + cell.to(tl.int64) * TARGET_CHANNELS + channel, values.to(target.dtype.element_ty), mask)


def concatenate_subpixel_maps(
    first_map: Tensor, other_maps: list[Tensor], factors: list[int], row_count: int, column_count: int, output: Tensor
) -> None:
    """Fill `output`."""
    cell_count = output.shape[:3].numel()
    offset = 0
    for values, factor in zip([first_map, *other_maps], factors, strict=True):
        if values.shape[1] * factor < row_count or values.shape[2] * factor < column_count:
            raise ValueError(f"a map of shape {tuple(values.shape)} does not cover {tuple(output.shape)} at {factor}x")
        channels = values.shape[3] // factor**2
        sizes = cell_count, row_count, column_count, *values.shape[1:3], factor
        _copy_subpixels_kernel[(-(-cell_count // CELL_BLOCK), -(-channels // CHANNEL_BLOCK))](
            values.contiguous(), output[..., offset:], *sizes, channels, output.shape[3], CELL_BLOCK, CHANNEL_BLOCK
        )
        offset += channels


@triton.jit(do_not_specialize=["row_count"])
def _fill_rows_kernel(
    row: tl.tensor, output: tl.tensor, row_count: int, CHANNELS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = tl.broadcast_to(tl.load(row + channel, channel < CHANNELS).to(output.dtype.element_ty), (ROWS, WIDTH))
    tl.store(output + index * CHANNELS + channel, values, (index < row_count) & (channel < CHANNELS))


def place_rows_on_background(
    values: Tensor, indices: Tensor, background: Tensor, row_count: int, output: Tensor
) -> None:
    """Fill `output`."""
    channels = output.shape[1]
    _fill_rows_kernel[(-(-row_count // CELL_BLOCK), -(-channels // CHANNEL_BLOCK))](
        background, output, row_count, channels, CELL_BLOCK, CHANNEL_BLOCK
    )
    _launch_copy(values, indices, row_count, False, output)
