"""Triton's interpreter accepts code that its compiler rejects, so every kernel is also compiled for GPU targets."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ALL_ATTENTION = [f"{shape}:{dtype}" for shape in ("cubic", "radial") for dtype in ("float16", "bfloat16", "float32")]

MAX_SHARED_KB = {80: 99, 90: 227, 120: 99}
"""sm_80 also covers sm_86 and sm_89, which limit a block to 99 KB of shared memory."""
MATRIX_KERNELS = [f"lidarpan_ops.gpu.conv._{name}_kernel" for name in ("convolve_features", "compute_weight_gradient")]


def compile_kernels(architecture, attention, cache_directory):
    """Compile every kernel for `architecture`, check its shared memory, and return the report of each variant."""
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(architecture), *attention]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        command, env=environment | {"TRITON_CACHE_DIR": str(cache_directory)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    variants = report["compiled"]
    assert report["launched"] and result.stderr.count("Compiling kernels for this GPU") == 1
    missing_names = set(report["launched"]) - {variant["name"] for variant in variants}
    assert not missing_names, "add these kernels to compile_kernels.py"
    assert [variant for variant in variants if variant["shared_bytes"] > MAX_SHARED_KB[architecture] * 1024] == []
    return variants


# radial:float32 is the attention variant with the most shared memory.
@pytest.mark.parametrize(("architecture", "attention"), [(80, "radial:float32"), (90, "cubic:bfloat16")])
def test_every_kernel_compiles(architecture, attention, tmp_path):
    variants = compile_kernels(architecture, [attention], tmp_path)
    assert {variant["name"] for variant in variants} >= set(MATRIX_KERNELS)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", MAX_SHARED_KB)
def test_no_kernel_spills_and_convolutions_pipeline_wide_loads(architecture, tmp_path):
    variants = compile_kernels(architecture, ALL_ATTENTION, tmp_path)
    # The per-column state of the widest assignment does not fit the 128 registers of each of its 512 threads.
    exempt = ("lidarpan_ops.gpu.assignment._solve_assignment_kernel", {"WIDTH": 8192})
    spilling = [variant for variant in variants if variant["spill_bytes"]]
    assert [variant for variant in spilling if (variant["name"], variant["constants"]) != exempt] == []
    for name in MATRIX_KERNELS:
        kernels = [variant for variant in variants if variant["name"] == name]
        assert [kernel for kernel in kernels if kernel["pipelined_matrix_count"] < 2] == []
        aligned = [
            kernel for kernel in kernels if kernel["constants"]["IN"] % 16 == kernel["constants"]["OUT"] % 16 == 0
        ]
        assert aligned
        assert [kernel for kernel in aligned if 16 not in kernel["async_copy_bytes"]] == []
