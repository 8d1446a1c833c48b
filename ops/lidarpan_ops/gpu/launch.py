"""Direct launches of compiled kernels. `JITFunction.run` takes more host time than most of these kernels run."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime import driver

MAX_COMPILE_THREADS = 8
"""About a quarter of a compilation holds the GIL, so more threads gain nothing."""
FEATURE_MODULES = ("lidarpan_ops.gpu.conv", "lidarpan_ops.gpu.norm")
"""Their kernels write only features, never indices, so skipping them cannot cause an access out of bounds."""

_compile_pool = ContextVar[ThreadPoolExecutor | None]("compile_pool", default=None)


@contextmanager
def compile_in_parallel() -> Iterator[None]:
    """Skip this thread's launches from `FEATURE_MODULES`, and compile those kernels in threads instead.

    The block's features and gradients are therefore arbitrary. The exit waits for the compilations.
    """
    with ThreadPoolExecutor(min(MAX_COMPILE_THREADS, os.cpu_count() or 1)) as pool:
        token = _compile_pool.set(pool)
        try:
            with torch.autograd.set_multithreading_enabled(False):  # so that backward passes run in this thread
                yield
        finally:
            _compile_pool.reset(token)


class CachedLauncher:
    """Replaces the `run` method of `kernel`. Triton handles only the first launch of each specialization.

    Later launches skip Triton's launch hooks and its check for modified global constants.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._runtime_indices = [parameter.num for parameter in kernel.params if not parameter.is_constexpr]
        self._compiled_kernels: dict[tuple[Any, ...], Any] = {}
        self._submitted_keys: set[tuple[Any, ...]] = set()

    def _compile_kernel(self, device_index: int, arguments: list[Any], options: dict[str, Any]) -> None:
        """Compile for `arguments`, which has a dtype for each tensor. The first real launch reports any error."""
        driver.active.set_current_device(device_index)
        self._kernel.warmup(*arguments, grid=(1,), **options)

    def __call__(self, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        """Launch the kernel on `grid` with `arguments` and Triton's `options`, and return the compiled kernel."""
        kernel = self._kernel
        if len(arguments) < len(kernel.params):
            arguments += tuple(options.pop(item.name, item.default) for item in kernel.params[len(arguments) :])
        active_driver = driver.active
        device_index = active_driver.get_current_device()
        # The key distinguishes every property that Triton specializes on.
        signature = [*arguments, device_index, *options.items()]
        values = list(arguments)
        for index in self._runtime_indices:
            value = arguments[index]
            if type(value) is int:
                signature[index] = value == 1, value % 16 == 0, -(1 << 31) <= value < 1 << 31
            elif isinstance(value, Tensor):
                values[index] = address = value.data_ptr()
                signature[index] = value.dtype, value.is_cuda, address % 16 == 0
            elif type(value) is float:
                signature[index] = float
            elif value is None or type(value) is bool:
                signature[index] = type(value), value
            else:
                return type(kernel).run(kernel, *arguments, grid=grid, warmup=warmup, **options)
        key = tuple(signature)
        compiled = self._compiled_kernels.get(key)
        if (pool := _compile_pool.get()) is not None and kernel.fn.__module__ in FEATURE_MODULES:
            if compiled is None and key not in self._submitted_keys:
                self._submitted_keys.add(key)
                types = [value.dtype if isinstance(value, Tensor) else value for value in arguments]
                pool.submit(self._compile_kernel, device_index, types, options)
            return compiled
        if compiled is None or warmup or callable(grid):
            compiled = type(kernel).run(kernel, *arguments, grid=grid, warmup=warmup, **options)
            if getattr(compiled, "function", None) is not None:  # it is loaded on the device
                self._compiled_kernels[key] = compiled
            return compiled
        x, y, z = (*grid, 1, 1)[:3]
        stream = active_driver.get_current_stream(device_index)
        compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None, *values)
        return compiled


def install_cached_launchers() -> None:
    """Give a `CachedLauncher` to each kernel in the imported modules of this package, unless it is interpreted."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(f"{__package__}."):
            for kernel in list(vars(module).values()):
                if isinstance(kernel, triton.JITFunction) and "run" not in vars(kernel):
                    vars(kernel)["run"] = CachedLauncher(kernel)
