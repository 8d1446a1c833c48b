"""Shortens the start and the exit of a command. These affect the whole process, so the library does not use them."""

import atexit
import ctypes
import gc
import os
import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from threading import Thread

_FULL_COLLECTION_THRESHOLD = 1000


def postpone_full_collections() -> None:
    """Make full garbage collections rare. Importing torch triggers several, and each traverses every loaded module."""
    gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_THRESHOLD)


def _retain_primary_context(device_index: int) -> None:
    """Create the CUDA context that torch uses on the GPU `device_index`. torch reports any failure later."""
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        device = ctypes.c_int()
        if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(device), device_index) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device)


def start_cuda_driver(device_name: str | None) -> Thread | None:
    """Initialize CUDA for `device_name`, as in `choose_device`, in a thread that runs while torch is imported.

    Returns that thread, or None if no GPU will be used or torch is already imported.
    """
    match = re.fullmatch(r"cuda(?::(\d{1,3}))?", "cuda" if device_name is None else device_name.lower())
    if match is None or "torch" in sys.modules or not find_spec("triton"):
        return None
    os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")  # torch sets this before it initializes the driver
    thread = Thread(target=_retain_primary_context, args=[int(match[1] or 0)], name="cuda-driver")
    thread.start()
    return thread


def start_cuda_libraries(device_name: str | None) -> Thread | None:
    """Load cuDNN and cuBLAS for `device_name` in a thread that runs while the model and its kernels are loaded.

    Returns that thread, or None if the device is the CPU.
    """
    import torch

    from lidarpan.utils.devices import choose_device

    device = choose_device(device_name)
    if device.type != "cuda":
        return None

    def call_libraries() -> None:
        with suppress(RuntimeError):  # the model's own first call reports it
            weight = torch.zeros(32, 3, 3, 32, dtype=torch.float16, device=device)
            torch.nn.functional.conv2d(weight.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), padding=1)
            torch.nn.functional.linear(weight[:, 0, 0], weight[:, 0, 0], weight[0, 0, 0])

    thread = Thread(target=call_libraries, name="cuda-libraries")
    thread.start()
    return thread


def exit_without_finalization() -> None:
    """As an exit handler, run the other handlers and end the process with status 0, without destroying its modules.

    Destroying those of torch and Triton takes a tenth of a short command's time.
    """
    atexit.unregister(exit_without_finalization)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
