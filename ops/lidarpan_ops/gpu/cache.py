"""Triton's disk cache, made to tolerate an unwritable home directory and truncated files, and to open quickly."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import triton
from triton.runtime.cache import FileCacheManager

from lidarpan_ops.cache import ensure_writable, get_cache_directory


class SizeCheckingCacheManager(FileCacheManager):  # type: ignore[misc, unused-ignore]
    """Treats a compiled kernel as missing if one of its files no longer has the size that it was written with."""

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        self.put(json.dumps(_get_file_sizes(group)), f"{filename}.sizes", binary=False)
        return super().put_group(filename, group)

    def get_group(self, filename: str) -> dict[str, str] | None:
        with suppress(OSError, ValueError):
            group = super().get_group(filename)
            sizes_path = Path(self.cache_dir, f"{filename}.sizes")  # absent if another program wrote the entry
            if group and (not sizes_path.exists() or json.loads(sizes_path.read_bytes()) == _get_file_sizes(group)):
                return group
        return None


def _get_file_sizes(group: dict[str, str]) -> dict[str, int]:
    return {name: Path(path).stat().st_size for name, path in group.items()}


def _hash_file_metadata(directory: Path) -> str:
    """Hash the path, size and modification time of each Python file and shared library under `directory`."""
    digest = hashlib.sha256()
    for parent, subdirectories, names in directory.walk():
        subdirectories[:] = sorted(set(subdirectories) - {"__pycache__", "include"})
        for path in sorted(parent / name for name in names if name.endswith((".py", ".so"))):
            status = path.stat()
            digest.update(repr((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()


def load_installation_key(directory: Path, compute_key: Callable[[], str]) -> str:
    """Return `compute_key()`, a hash of the package in `directory`, from the disk cache while its files are unchanged.

    Triton hashes its 400 MB library in every process, to find its compiled kernels.
    """
    path = get_cache_directory("triton-keys") / f"{_hash_file_metadata(directory)}.json"
    with suppress(OSError, ValueError):  # a truncated JSON string does not parse
        if isinstance(key := json.loads(path.read_bytes()), str):
            return key
    key = compute_key()
    with suppress(OSError):
        path.write_text(json.dumps(key))
    return key


def install_triton_key_cache() -> None:
    """Make Triton read the hash of its installation through `load_installation_key`."""
    module = triton.runtime.cache
    if compute_key := getattr(module, "triton_key", None):
        module.triton_key = cache(partial(load_installation_key, Path(triton.__file__).parent, compute_key))


def configure_triton_cache() -> None:
    """Move Triton's cache into lidarpan's if its directory is not writable, and validate cached kernels on load."""
    knobs = triton.knobs.cache
    if not ensure_writable(Path(knobs.dir)):
        knobs.dir = str(get_cache_directory("triton"))
    if knobs.manager_class is None:
        knobs.manager_class = SizeCheckingCacheManager
