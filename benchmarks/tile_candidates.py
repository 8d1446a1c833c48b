"""The tile sizes that `benchmarks/tiles.py` tries, the most promising first."""

from itertools import product
from typing import NamedTuple

from lidarpan_ops.tiles import ConvolutionTiles, GradientTiles, gpu_tiles

WIDTHS = (16, 32, 64, 128, 256)
RAW_CHANNELS = 5
CHANNEL_PAIRS = [
    (RAW_CHANNELS, 16),
    (RAW_CHANNELS, 32),
    *(pair for pair in product(WIDTHS, WIDTHS) if max(pair) <= 2 * min(pair)),
]
MAX_SHARED_BYTES = 227 * 1024

type Channels = tuple[int, int]
type Tiles = ConvolutionTiles | GradientTiles


class Candidate(NamedTuple):
    channels: Channels
    variants: list[Tiles]
    """Tile sizes that share one compiled kernel."""


def _list_convolution_tiles(in_channels: int, out_channels: int) -> list[ConvolutionTiles]:
    default = gpu_tiles(in_channels, out_channels, 2)[0]
    if in_channels <= 32:
        settings = [(1, 4, 5), (1, 4, 3), (2, 4, 3), (1, 2, 5), (2, 4, 5), (1, 4, 7), (1, 2, 3), (3, 4, 3)]
        settings += [(2, 2, 3), (2, 2, 1), (3, 4, 5)]
        shapes = [(rows, default.block_in, out_channels) for rows in (128, 64)]
        tiles = [ConvolutionTiles(*shape, *setting) for setting, shape in product(settings, shapes)]
        register_gathers = [default._replace(unroll=unroll, stages=1) for unroll in (3, 2, 1, 4)]
        return [default, *register_gathers, *tiles]
    tiles = []
    # Half-width blocks double the programs of a layer with few rows.
    block_outs = [out_channels, out_channels // 2] if out_channels >= 128 else [out_channels]
    for (block_in, stages), block_out, rows in product(
        [(64, 5), (64, 7), (32, 7), (64, 3), (128, 5), (32, 5), (64, 9), (128, 3)], block_outs, (128, 64)
    ):
        area = rows * block_out
        shared_bytes = (stages + 1) // 2 * (rows + block_out) * block_in * 2
        if block_in <= in_channels and shared_bytes < MAX_SHARED_BYTES:
            warp_counts = (4,) if rows == 64 else (8,) if area >= 128 * 256 else (8, 4)
            tiles += [ConvolutionTiles(rows, block_in, block_out, 1, warps, stages) for warps in warp_counts]
    return [default, *tiles]


def _list_gradient_tiles(in_channels: int, out_channels: int) -> list[GradientTiles]:
    default = gpu_tiles(in_channels, out_channels, 2)[1]
    if in_channels * out_channels < 128 * 128:
        settings = [(128, 4, 5), (64, 4, 5), (64, 2, 5), (128, 4, 3), (128, 2, 3), (64, 4, 7), (32, 1, 5), (256, 4, 3)]
    else:
        settings = [(64, 8, 5), (64, 4, 5), (64, 8, 7), (32, 4, 7), (32, 8, 7), (128, 8, 5)]
    tiles = [default._replace(pairs=pairs, warps=warps, stages=stages) for pairs, warps, stages in settings]
    wide_tiles = [default._replace(block_out=256, warps=8, stages=stages) for stages in (7, 5) if out_channels > 128]
    return [default, *wide_tiles, *tiles]


def list_candidates(multiprocessor_count: int) -> list[Candidate]:
    """List the candidates of all channel pairs for a GPU of `multiprocessor_count`, in order of priority.

    The portable sizes come first. Most layers keep their width, so other pairs get half as many candidates.
    """
    prioritized: list[tuple[float, Candidate]] = []
    for channels in CHANNEL_PAIRS:
        waves = (1, 2, 4) if channels[0] * channels[1] >= 128 * 128 else (4, 16)
        convolutions: list[list[Tiles]] = [[tiles] for tiles in dict.fromkeys(_list_convolution_tiles(*channels))]
        gradients: list[list[Tiles]] = [
            [tiles, *(tiles._replace(programs=count * multiprocessor_count) for count in waves)]
            for tiles in _list_gradient_tiles(*channels)
        ]
        for group in (convolutions, gradients):
            count = len(group) if channels[0] == channels[1] else len(group) // 2 + 1
            prioritized += [(index / count, Candidate(channels, group[index])) for index in range(count)]
    return [candidate for _, candidate in sorted(prioritized, key=lambda item: item[0])]
