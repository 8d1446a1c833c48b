"""Launch a kernel on an emulated CUDA driver, through Triton and through `CachedLauncher`, and compare the calls."""

from itertools import product
from threading import current_thread, main_thread
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from lidarpan_ops import registry
from lidarpan_ops.gpu.launch import CachedLauncher, compile_in_parallel
from lidarpan_ops.norm import batch_norm

launches = []


@triton.jit
def example_kernel(values, optional, count, scale, BLOCK: tl.constexpr, FLAG: tl.constexpr = False):
    pass


def compile_placeholder(key, signature, device, constants, options, attributes, warmup):
    """Stand for `JITFunction._do_compile`: return a kernel that records its specialization and its arguments."""

    def record_launch(x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *arguments):
        values = [value.data_ptr() if torch.is_tensor(value) else value for value in arguments]
        launches.append((x, y, z, stream, function, metadata, values))

    return SimpleNamespace(run=record_launch, function=key, packed_metadata=device, launch_metadata=lambda *_: None)


def compare_launches():
    triton.runtime.driver.set_active(driver := SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    driver.get_current_stream = lambda device: 100 + device
    example_kernel._do_compile = compile_placeholder
    launcher = CachedLauncher(example_kernel)
    tensors = [torch.zeros(8), torch.zeros(8), torch.zeros(8)[1:], torch.zeros(8).half()]
    counts = [0, 1, 2, 3, 16, 32, -(1 << 31), 1 << 31, (1 << 31) + 1]
    keywords = [{"BLOCK": 8}, {"BLOCK": 16}, {"BLOCK": 8, "FLAG": True}, {"BLOCK": 8, "num_warps": 8}]
    cases = list(product((0, 1), tensors, (None, tensors[0]), counts, (1.0, 0.5, 1, True), keywords))
    for device, values, optional, count, scale, options in cases * 2:
        driver.get_current_device = lambda device=device: device
        for run in (launcher, example_kernel.run):
            run(values, optional, count, scale, grid=(3, 2)[: 1 + device], warmup=False, **options)
        assert launches[-2] == launches[-1]
    assert 0 < len(launcher._compiled_kernels) < len(cases)


def compare_compilations():
    """Check that a dry run launches nothing, and compiles in threads exactly the variants that the real run needs."""
    compilations = []

    def record_compilation(kernel, key, *arguments):
        compilations.append((current_thread() is main_thread(), kernel.fn, key))
        return compile_placeholder(key, *arguments)

    def run_passes():
        for channels in (16, 32, 16):
            batch_norm(torch.nn.BatchNorm1d(channels), torch.zeros(50, channels)).sum().backward()

    triton.JITFunction._do_compile = record_compilation
    triton.runtime.driver.active.set_current_device = lambda device: None
    registry.triton_on_cpu = True
    launches.clear()
    with compile_in_parallel():
        run_passes()
    assert not launches and len(compilations) == 8
    run_passes()
    assert len(launches) == 12
    assert {(True, *compilation[1:]) for compilation in compilations[:8]} == set(compilations[8:])
    assert not any(is_main_thread for is_main_thread, *_ in compilations[:8])


if __name__ == "__main__":
    compare_launches()
    compare_compilations()
