"""An INT8 sparse convolution for AVX2, timed on one thread beside the float32 layer that the product uses.

Both read the same kernel map and the same inputs, half of which are zero, and end with a ReLU. The INT8 layer reads and
writes quantized features. They have 7 bits, so that the pair sums of `vpmaddubsw` cannot saturate.
"""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from benchmarks.backbone import GRID
from benchmarks.inputs import load_scans
from benchmarks.timing import Row, measure_median_ms
from lidarpan_ops.conv import SubmanifoldConv3d
from lidarpan_ops.cpu.simd import INDEX, build_signature, emit_loop, unpack_arguments
from lidarpan_ops.cpu.vector import INSTRUCTION_SET, emit_broadcast
from lidarpan_ops.maps import ConvGeometry
from lidarpan_ops.sparse import Level, SparseTensor
from lidarpan_ops.tiles import CPU_TILE_ROWS
from lidarpan_ops.voxelize import voxelize

WIDTHS = (32, 64, 128, 256)
BLOCK_ROWS = 4
PANEL_COLUMNS = 16
MAX_FEATURE = 127

_BYTES = ir.VectorType(ir.IntType(8), 32)
_WORDS = ir.VectorType(ir.IntType(16), 16)
_SUMS = ir.VectorType(ir.IntType(32), 8)


@intrinsic
def _accumulate_block(_: Any, x: Any, weight: Any, sums: Any, sources: Any, targets: Any, start: Any, last: Any) -> Any:
    """For `BLOCK_ROWS` pairs from `start`, repeating pair `last` at the end: `sums`[target] += `x`[source] @ `weight`.

    Each int32 of `x` holds four channels, and `weight` is (panels, channel groups × `PANEL_COLUMNS`) of the same.
    """

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        x, weight, sums, sources, targets, start, last = unpack_arguments(context, builder, signature, values)
        multiply_bytes, multiply_words = (
            cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [factor] * 2), name)
            for result, factor, name in [
                (_WORDS, _BYTES, "llvm.x86.avx2.pmadd.ub.sw"),
                (_SUMS, _WORDS, "llvm.x86.avx2.pmadd.wd"),
            ]
        )

        def get_vector_addresses(row: Any, column: Any) -> list[Any]:
            first = builder.bitcast(builder.gep(row, [column]), _SUMS.as_pointer())
            return [first, builder.gep(first, [INDEX(1)])]

        pairs = [builder.add(start, INDEX(offset)) for offset in range(BLOCK_ROWS)]
        pairs = [builder.select(builder.icmp_signed("<", pair, last), pair, last) for pair in pairs]
        inputs = [x.get_row_address(sources.load_index(pair)) for pair in pairs]
        outputs = [sums.get_row_address(targets.load_index(pair)) for pair in pairs]
        with emit_loop(builder, INDEX(0), weight.shape[0]) as panel:
            column = builder.mul(panel, INDEX(PANEL_COLUMNS))
            addresses = [address for row in outputs for address in get_vector_addresses(row, column)]
            totals = [cgutils.alloca_once_value(builder, builder.load(address, align=4)) for address in addresses]
            with emit_loop(builder, INDEX(0), x.shape[1]) as group:
                factors = get_vector_addresses(weight.get_row_address(panel), builder.mul(group, INDEX(PANEL_COLUMNS)))
                factors = [builder.bitcast(builder.load(address, align=4), _BYTES) for address in factors]
                for row_index, row in enumerate(inputs):
                    features = emit_broadcast(builder, builder.load(builder.gep(row, [group])), 8)
                    for factor, total in zip(factors, totals[2 * row_index :], strict=False):
                        products = builder.call(multiply_bytes, [builder.bitcast(features, _BYTES), factor])
                        products = builder.call(multiply_words, [products, _WORDS([1] * 16)])
                        builder.store(builder.add(builder.load(total), products), total)
            for address, total in zip(addresses, totals, strict=True):
                builder.store(builder.load(total), address, align=4)

    return build_signature(x, weight, sums, sources, targets, start, last), generate_ir


@numba.njit(fastmath=True)
def _convolve_int8(
    x: np.ndarray, weight: np.ndarray, sources: np.ndarray, targets: np.ndarray, tiles: np.ndarray, scale: np.float32
) -> np.ndarray:
    """Return the (N, C) uint8 convolution of `x` over a CPU kernel map, times `scale`, clipped and truncated."""
    output = np.empty((len(x), 4 * x.shape[1]), np.uint8)
    sums = np.empty((CPU_TILE_ROWS, output.shape[1]), np.int32)
    for tile in range(len(tiles)):
        sums[:] = 0
        for k in range(len(weight)):
            end = tiles[tile, k + 1]
            for start in range(tiles[tile, k], end, BLOCK_ROWS):
                _accumulate_block(x, weight[k], sums, sources[tile], targets[tile], start, end - 1)
        tile_output = output[tile * CPU_TILE_ROWS : (tile + 1) * CPU_TILE_ROWS].ravel()
        tile_sums = sums.ravel()
        for index in range(len(tile_output)):
            tile_output[index] = min(max(np.int32(np.float32(tile_sums[index]) * scale), 0), MAX_FEATURE)
    return output


@torch.inference_mode()
def measure_layer(level: Level, width: int) -> Row:
    """Time a 3 × 3 × 3 layer of `width` channels on `level`, after checking that both forms give the same features."""
    torch.manual_seed(0)
    layer = SubmanifoldConv3d(width, width)
    layer.weight.copy_(torch.randint(-127, 128, layer.weight.shape))
    features = torch.randint(-MAX_FEATURE, MAX_FEATURE + 1, (level.voxel_count, width)).relu()
    panels = layer.weight.to(torch.int8).view(27, width // 4, 4, -1, PANEL_COLUMNS).permute(0, 3, 1, 4, 2)
    kernel_map = level.get_kernel_map(layer.window, "submanifold", grouped=True)
    operands = (
        features.to(torch.uint8).view(torch.int32),
        panels.flatten(2).view(torch.int32),
        *(kernel_map.sources, kernel_map.targets, kernel_map.tiles),
    )
    scale = np.float32(2**-11)
    run_int8 = partial(_convolve_int8, *(operand.numpy() for operand in operands), scale)
    run_float32 = partial(layer, SparseTensor(features.float(), level), relu=True)
    np.testing.assert_array_equal(run_int8(), (run_float32().features * scale).clamp(max=MAX_FEATURE).byte())
    int8_ms, float32_ms = measure_median_ms(run_int8, run_float32, repeats=5, clock=time.process_time)
    case = f"INT8 layer, {width} channels, {level.voxel_count:,} voxels"
    return Row(case=case, device="cpu", ours_ms=int8_ms, peer="float32", peer_ms=float32_ms)


def run(data: Path | None) -> Iterator[Row]:
    """Yield a row for each of `WIDTHS`, on successive levels of a 64-beam scan in `data` or a simulated one."""
    if INSTRUCTION_SET not in ("AVX2", "AVX-512"):
        raise SystemExit(f"the INT8 kernel needs AVX2, and this CPU has {INSTRUCTION_SET}.")
    torch.set_num_threads(1)
    level = voxelize(torch.from_numpy(next(iter(load_scans(data).values()))), *GRID).level
    for width in WIDTHS:
        yield measure_layer(level, width)
        level = level.get_downsampled_level(ConvGeometry((3, 3, 3), (2, 2, 2), (1, 1, 1)))
