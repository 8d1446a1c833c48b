"""CUDA's initialization in background threads."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from lidarpan.cli import startup
from tests.support.cuda_emulation import requires_gpu

GPU_PROGRAM = """
import ctypes
from lidarpan.cli import startup

def is_context_active():
    is_active = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(ctypes.c_uint()), ctypes.byref(is_active))
    return bool(is_active.value)

startup.start_cuda_driver(None).join()
print(is_context_active())
startup.start_cuda_libraries(None).join()
import torch
print(torch.cuda.max_memory_allocated() > 0, torch.ones(3, device="cuda").sum().item())
"""


@pytest.mark.parametrize(
    ("device_name", "init_status", "expected_indices"),
    [(None, 0, [0]), ("CUDA:2", 0, [2]), ("cpu", 0, []), ("cuda:x", 0, []), ("cuda", 100, [])],
)
def test_context_is_created_only_on_the_selected_gpu(device_name, init_status, expected_indices, monkeypatch):
    pytest.importorskip("triton")
    indices = []

    def get_device(reference, index):
        reference._obj.value = index
        return 0

    driver = SimpleNamespace(
        cuInit=lambda flags: init_status,
        cuDeviceGet=get_device,
        cuDevicePrimaryCtxRetain=lambda context, device: indices.append(device.value),
    )
    monkeypatch.setattr(startup.ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(startup, "sys", SimpleNamespace(modules={}))
    monkeypatch.setenv("CUDA_MODULE_LOADING", "LAZY")
    if thread := startup.start_cuda_driver(device_name):
        thread.join()
    assert indices == expected_indices


def test_no_library_is_loaded_for_the_cpu():
    assert startup.start_cuda_libraries("cpu") is None


@pytest.mark.gpu
@requires_gpu
def test_torch_works_after_the_background_initialization():
    result = subprocess.run([sys.executable, "-c", GPU_PROGRAM], capture_output=True, text=True, check=True)
    assert result.stdout == "True\nTrue 3.0\n", result.stderr
