"""The encoder and U-Net of the `backbone` suite on one scan, beside spconv and the CPU's measured peak FLOP rate.

The peak is that of a loop of independent multiply-adds on registers, timed between the calls of the networks. A
network's FLOPs include the products with zero inputs, which the kernels may skip.
"""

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
from torch.utils.flop_counter import FlopCounterMode

import lidarpan.inference.profiling  # noqa: F401 (registers the FLOP formula of sparse convolutions)
from benchmarks.backbone import NETWORKS, build_workloads
from benchmarks.inputs import load_scans
from benchmarks.timing import Row, measure_median_ms
from lidarpan_ops.cpu.vector import INSTRUCTION_SET, LANES, REGISTER_COUNT, emit_broadcast

ACCUMULATOR_COUNT = REGISTER_COUNT - 4
STEP_COUNT = 50_000_000


@intrinsic
def _iterate_multiply_adds(_: Any, factor: Any, step_count: Any) -> Any:
    """Apply `a = a * factor + factor` to each accumulator `step_count` times, and return the sum of all lanes."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        factor = emit_broadcast(builder, values[0], LANES)
        function_type = ir.FunctionType(factor.type, [factor.type] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.fmuladd.v{LANES}f32")
        # Distinct initial values keep LLVM from merging accumulators or lanes.
        initial_values = np.arange(ACCUMULATOR_COUNT * LANES, dtype=float).reshape(-1, LANES).tolist()
        accumulators = [cgutils.alloca_once_value(builder, factor.type(lanes)) for lanes in initial_values]
        with cgutils.for_range(builder, values[1]):
            for accumulator in accumulators:
                builder.store(builder.call(multiply_add, [builder.load(accumulator), factor, factor]), accumulator)
        total = ir.FloatType()(0)
        for accumulator in accumulators:
            for lane in range(LANES):
                total = builder.fadd(total, builder.extract_element(builder.load(accumulator), ir.IntType(32)(lane)))
        return total

    return numba.float32(numba.float32, numba.int64), generate_ir


@numba.njit(parallel=True)
def _run_peak_loop(factors: np.ndarray, step_count: int) -> np.ndarray:
    totals = np.empty_like(factors)
    for thread in numba.prange(len(factors)):
        totals[thread] = _iterate_multiply_adds(factors[thread], step_count)
    return totals


def measure_network(name: str, scan_name: str, scan: np.ndarray, thread_count: int) -> Row:
    """Time inference of the network `name` on `scan` with `thread_count` threads, and print its FLOP rate."""
    torch.set_num_threads(thread_count)
    workloads = build_workloads(name, scan, "cpu", False, 1)
    with FlopCounterMode(display=False) as counter:
        workloads[0]()
    peak_workload = partial(_run_peak_loop, np.full(thread_count, 0.5, np.float32), STEP_COUNT)
    peak_ms, ours_ms, *peer_ms = measure_median_ms(peak_workload, *workloads, repeats=3)
    peak_gflops = 2e-6 * thread_count * STEP_COUNT * ACCUMULATOR_COUNT * LANES / peak_ms
    gflops = 1e-6 * counter.get_total_flops() / ours_ms
    case = f"{name}, {scan_name}, {INSTRUCTION_SET}, threads: {thread_count}"
    print(f"{case}: {gflops:.0f} GFLOP/s, {gflops / peak_gflops:.0%} of the peak of {peak_gflops:.0f}", flush=True)
    return Row(case=case, device="cpu", ours_ms=ours_ms, peer="spconv", peer_ms=next(iter(peer_ms), None))


def run(data: Path | None) -> Iterator[Row]:
    scan_name, scan = next(iter(load_scans(data).items()))
    for thread_count in sorted({1, torch.get_num_threads()}, reverse=True):
        for name in NETWORKS:
            yield measure_network(name, scan_name, scan, thread_count)
