"""Cache keys, and an on-disk cache of arrays that are built once and memory-mapped by every process."""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from lidarpan.utils.filesystem import write_atomically
from lidarpan.utils.logging import log_once
from lidarpan_ops.cache import get_cache_directory


def compute_digest(*parts: object) -> str:
    """Return a 24-digit hex hash of `parts`, which are bytes or values whose `repr` is equal in every process."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update((part if isinstance(part, bytes) else repr(part).encode()) + b"\0")
    return hasher.hexdigest()[:24]


class FileSignature(NamedTuple):
    """Identifies the content of a file without reading it."""

    path: str
    size: int
    modification_time_ns: int
    status_change_time_ns: int
    """Unlike the modification time, copying and extracting cannot preserve it."""


def get_file_signature(path: Path) -> FileSignature:
    """Return the signature of the file at `path`."""
    status = path.stat()
    return FileSignature(str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def load_or_build_arrays(key: str, build: Callable[[], Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Return the arrays cached under `key`, memory-mapped. `build` creates them if the entry is missing or corrupt.

    If the cache cannot be written, the built arrays are returned in memory.
    """
    directory = get_cache_directory() / "datasets" / key
    manifest_path = directory / "arrays.json"
    with ExitStack() as stack:
        with suppress(OSError):
            directory.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(directory.parent / f"{key}.lock"))
        with suppress(OSError, ValueError, EOFError):  # a missing or truncated file
            return _memory_map_arrays(manifest_path)
        shutil.rmtree(directory, ignore_errors=True)
        arrays = dict(build())
        try:
            for name, array in arrays.items():
                with write_atomically(directory / f"{name}.npy") as temporary_path:
                    np.save(temporary_path, array, allow_pickle=False)
            with write_atomically(manifest_path) as temporary_path:
                temporary_path.write_text(json.dumps(list(arrays)))
        except OSError as error:
            shutil.rmtree(directory, ignore_errors=True)
            log_once(f"{directory.parent}: cannot write the cache ({error.strerror or error}); each run rebuilds it.")
            return arrays
        return _memory_map_arrays(manifest_path)


def _memory_map_arrays(manifest_path: Path) -> dict[str, np.ndarray]:
    names = json.loads(manifest_path.read_bytes())
    return {name: np.asarray(np.load(manifest_path.with_name(f"{name}.npy"), mmap_mode="r")) for name in names}
