"""Selection of the device on which a network runs."""

import os
import re
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from lidarpan.errors import InputError
from lidarpan.utils.logging import log_once


def _is_architecture_supported(major: int, minor: int) -> bool:
    """Machine code runs on later minor versions of its architecture, and PTX on every later architecture."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return any(
        (int(built_major), int(built_minor)) <= (major, minor) and (kind == "compute" or int(built_major) == major)
        for kind, built_major, built_minor in targets
    )


def _find_missing_requirement(device: str) -> str | None:
    major, minor = torch.cuda.get_device_capability(device)
    if not _is_architecture_supported(major, minor):
        built_for = ", ".join(torch.cuda.get_arch_list())
        return f"a PyTorch build for sm_{major}{minor}, and torch {torch.__version__} supports {built_for}"
    if not find_spec("triton"):
        return "Triton, which comes with PyTorch's CUDA builds for Linux"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "gcc, with which Triton builds its launchers"
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists():
        return f"{header} (Debian's python3-dev), with which Triton builds its launchers"
    return None


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the device called `name`. If that is None, return the GPU if it is usable, and otherwise the CPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    choices = ["cpu", *(["cuda", *gpus] if gpus else [])]
    selected = ("cuda" if gpus else "cpu") if name is None else str(name).lower()
    if selected not in choices:
        raise InputError(f"there is no device '{name}' here. Use one of: {', '.join(choices)}.")
    if selected != "cpu" and (requirement := _find_missing_requirement(selected)):
        if name is not None:
            raise InputError(f"the GPU needs {requirement}. Install that, or use the CPU.")
        log_once(f"Running on the CPU: the GPU needs {requirement}.")
        selected = "cpu"
    return torch.device(selected)
