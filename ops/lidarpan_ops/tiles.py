"""Tile sizes of the convolution kernels: measured ones for the architectures in `tile_tables/`, else portable ones.

`benchmarks/tiles.py` writes the table of the GPU that it runs on. Autotuning at first use would take minutes.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

CPU_TILE_ROWS = 512
"""Output rows in a tile of a CPU kernel map."""
GPU_MASK_ROWS = 64
"""Output rows that share one mask of active offsets in a GPU kernel map."""
GPU_MAX_TILE_ROWS = 128
"""The slot count of a GPU kernel map is a multiple of this, so that any tile size divides it."""
MIN_LARGE_ROWS = 1 << 15
"""Smaller layers cannot fill a GPU with large tiles, so they have table entries of their own."""
TABLE_DIRECTORY = Path(__file__).with_name("tile_tables")


class ConvolutionTiles(NamedTuple):
    rows: int
    block_in: int
    block_out: int
    unroll: int
    """Kernel offsets per loop iteration. Used only if `block_in` covers all input channels."""
    warps: int
    stages: int
    """Pipeline stages, shared by two dependent loads: two more prefetch one more iteration.

    With one stage, 64 rows and four warps, 16 or 32 input channels are gathered into registers through the L1 cache.
    """


class GradientTiles(NamedTuple):
    block_in: int
    block_out: int
    pairs: int
    """Row pairs per loop iteration."""
    programs: int
    """Approximate number of equal chunks that the pairs are split into, several per multiprocessor."""
    warps: int
    stages: int
    """Pipeline stages, shared by two dependent loads."""


def _compute_block_size(channels: int, max_size: int) -> int:
    """Return a power of two that `tl.dot` accepts."""
    return min(max(1 << (channels - 1).bit_length(), 16), max_size)


def get_table_key(in_channels: int, out_channels: int, is_large: bool) -> str:
    """Return the table entry for a layer from `in_channels` to `out_channels`; `is_large` follows `MIN_LARGE_ROWS`."""
    size = "large" if is_large else "small"
    in_width = 8 if in_channels <= 8 else _compute_block_size(in_channels, 256)  # raw features have unaligned rows
    return f"{in_width} to {_compute_block_size(out_channels, 256)}, {size}"


def get_table_path(device: torch.device) -> Path:
    """Return the table file for the architecture of the CUDA `device`. It may not exist."""
    return TABLE_DIRECTORY / "sm_{}{}.json".format(*torch.cuda.get_device_capability(device))


@cache
def gpu_tiles(
    in_channels: int, out_channels: int, value_bytes: int, device: torch.device | None = None, is_large: bool = True
) -> tuple[ConvolutionTiles, GradientTiles]:
    """Return the tile sizes of a convolution from `in_channels` to `out_channels`, and of its weight gradient.

    `value_bytes` is the size of one feature element, and `is_large` whether the layer has `MIN_LARGE_ROWS` output rows.
    Without a `device` that has a table, and for float32, the sizes are the portable ones.
    """
    if device is not None and device.type == "cuda" and value_bytes == 2 and (path := get_table_path(device)).exists():
        table = json.loads(path.read_text(encoding="utf-8"))
        if entry := table.get(get_table_key(in_channels, out_channels, is_large)):
            return ConvolutionTiles(**entry["convolution"]), GradientTiles(**entry["gradient"])
    block_in = _compute_block_size(in_channels, 256 // value_bytes)
    block_out = _compute_block_size(out_channels, 256 // value_bytes)
    # These fit the 99 KB of shared memory of sm_86.
    return (
        ConvolutionTiles(64, min(block_in, 128 // value_bytes), block_out, unroll=1, warps=4, stages=5),
        GradientTiles(block_in, block_out, pairs=128 // value_bytes, programs=1024, warps=4, stages=4),
    )
