"""The cache directory, with a fallback for users who have no writable home, as under `docker run --user`."""

import logging
import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs


def ensure_writable(directory: Path) -> bool:
    """Create `directory` if it is missing, and return whether files can be created in it."""
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        return os.access(directory, os.W_OK | os.X_OK)
    return False


@cache
def _create_fallback_directory(configured_directory: Path) -> Path | None:
    """Return this user's directory in the temporary directory, or None if no private one can be created."""
    try:
        directory = Path(tempfile.gettempdir(), f"lidarpan-cache-{os.getuid()}")
        directory.mkdir(0o700, exist_ok=True)
        status = directory.lstat()
        # Cached kernels are executed, so a directory that another user can write to is never used.
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
            directory = Path(tempfile.mkdtemp(prefix="lidarpan-cache-"))
    except OSError:
        return None
    logging.getLogger(__name__).warning(
        "%s is not writable, so the cache is in %s. Set LIDARPAN_CACHE to move it.", configured_directory, directory
    )
    return directory


def get_cache_directory(subdirectory: str | Path = "") -> Path:
    """Return `subdirectory` of the directory for regenerable files: `LIDARPAN_CACHE`, or the user's cache directory.

    If that is not writable, a private directory in the temporary directory replaces it. If there is none either, the
    result is not writable, and callers work without a cache.
    """
    root = Path(os.environ.get("LIDARPAN_CACHE") or platformdirs.user_cache_dir("lidarpan"))
    if ensure_writable(root / subdirectory):
        return root / subdirectory
    return (_create_fallback_directory(root) or root) / subdirectory
