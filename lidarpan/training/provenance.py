"""The environment that a run was started in: command line, commit, versions and device."""

import platform
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]


def _get_package_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _get_git_commit() -> str | None:
    """Return lidarpan's commit hash if it runs from a checkout, with "-dirty" appended for uncommitted changes."""
    if not ((REPOSITORY_ROOT / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "--no-optional-locks", "-C", str(REPOSITORY_ROOT), "status", "--porcelain=v2", "--branch", "-uno"]
    lines = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stdout.splitlines()
    return lines[0].split()[-1] + "-dirty" * any(line[0] != "#" for line in lines) if lines else None


def collect_provenance(device: torch.device) -> dict[str, object]:
    """Return the time, command line, commit, package versions, thread count and the name of `device`."""
    packages = {name: _get_package_version(name) for name in ("lidarpan", "torch", "triton", "numba", "numpy")}
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": sys.argv,
        "commit": _get_git_commit(),
        "versions": {"python": platform.python_version(), "cuda": torch.version.cuda, **packages},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "threads": torch.get_num_threads(),
    }
