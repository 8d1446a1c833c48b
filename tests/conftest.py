import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from lidarpan.cli import main
from lidarpan.utils.logging import log_once
from lidarpan_ops import registry
from lidarpan_ops.cache import get_cache_directory

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def cleared_log_cache():
    log_once.cache_clear()


@pytest.fixture(params=["numba", pytest.param("triton", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Parametrize a test over the numba and Triton kernels. Without a GPU, Triton kernels run in the interpreter."""
    if request.param == "numba":
        return torch.device("cpu")
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return torch.device("cuda")
    monkeypatch.setattr(registry, "triton_on_cpu", True)
    return torch.device("cpu")


@pytest.fixture(scope="session")
def shared():
    """The directory of third-party data and golden files, next to the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not (directory / "data" / "unpack.py").exists():
        pytest.skip("the sample data is not beside this checkout")
    return directory


@pytest.fixture(scope="session")
def real_data(shared):
    """The directory of the sample datasets, unpacked once. Tests must not modify it."""
    directory = get_cache_directory() / "test-data"
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        subprocess.run([sys.executable, shared / "data" / "unpack.py", directory], check=True, capture_output=True)
    return directory


@pytest.fixture
def lidarpan(tmp_path, monkeypatch, capsys):
    """A function that runs a CLI command in an empty directory and returns its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    for logger in map(logging.getLogger, ("lidarpan", "lidarpan_ops")):
        for name in ("handlers", "propagate", "level"):
            monkeypatch.setattr(logger, name, getattr(logger, name))
    monkeypatch.setattr(signal, "signal", lambda *handler: None)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["lidarpan", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command
