"""Atomic file writes, and advisory locks that leave no file behind."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lidarpan.errors import InputError

if sys.platform != "win32":
    import fcntl

PARTIAL_PREFIX = ".partial-"
"""The start of the name of every temporary file, directory and lock in an output directory."""

# The lock of a staging directory, or a temporary file with a unique name, which no later write would reuse.
_STALE_NAME_PATTERN = re.compile(r"\.partial-(.*\.lock|(\d+|[0-9a-f]{8})-.*)", re.DOTALL)


def _is_open_as(path: Path, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.lstat(), os.fstat(descriptor))
    return False


@contextmanager
def lock_file(path: Path, *, blocking: bool = True) -> Iterator[bool]:
    """Create the file `path`, lock it exclusively, and delete it on exit. A killed process's lock is released.

    Yields False if the file system has no locks or, unless `blocking`, if the file is already locked. filelock does not
    serve here, because the locked file may be renamed, and must not remain among the user's results.
    """
    if sys.platform == "win32":  # no flock, and an open file cannot be renamed
        path.touch()
        try:
            yield False
        finally:
            path.unlink(missing_ok=True)
        return
    while True:
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "rb") as file:
            is_locked = is_contended = False
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
                is_locked = True
            except OSError as error:
                is_contended = isinstance(error, BlockingIOError)
            if is_locked and not _is_open_as(path, file.fileno()):
                continue  # the previous holder deleted or renamed it
            try:
                yield is_locked
            finally:
                if not is_contended and _is_open_as(path, file.fileno()):
                    path.unlink(missing_ok=True)
            return


@contextmanager
def attribute_errors_to(path: Path, temporary_path: Path) -> Iterator[None]:
    """Make an error of the block name `path` if it names `temporary_path`, or is an `OSError` that names no file."""
    try:
        yield
    except OSError as error:
        if error.filename not in (None, temporary_path, str(temporary_path)):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    except InputError as error:
        if error.path == temporary_path:
            error.path = path
        raise


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield an empty hidden file beside `path`, with the same suffix, and rename it to `path` if the block succeeds.

    The file that a killed writer leaves is reused by the next writer of `path`. An `OSError` of the write names `path`.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(PARTIAL_PREFIX + path.name)
    with ExitStack() as stack:
        is_locked = False
        with suppress(OSError):  # such as a file left by another user
            is_locked = stack.enter_context(lock_file(temporary_path, blocking=False))
        if not is_locked:
            temporary_path = path.with_name(f"{PARTIAL_PREFIX}{os.urandom(4).hex()}-{path.name}")
        with attribute_errors_to(path, temporary_path):
            if not is_locked:
                stack.enter_context(lock_file(temporary_path))
            os.truncate(temporary_path, 0)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)


@contextmanager
def create_staging_directory(parent: Path, name: str) -> Iterator[Path]:
    """Yield an empty hidden directory in `parent` for the output `name`, and delete it on exit.

    It is locked: another process that stages the same `name` waits. What a killed process left in it is deleted.
    """
    parent.mkdir(parents=True, exist_ok=True)
    lock_path = parent / f"{PARTIAL_PREFIX}{name}.lock"
    with lock_file(lock_path) as is_locked:
        directory = lock_path.with_suffix(".d" if is_locked else f".{os.urandom(4).hex()}")
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files and staging directories in `directory` whose process no longer runs."""
    if sys.platform == "win32":
        return
    for path in directory.glob(f"{PARTIAL_PREFIX}*"):
        with suppress(OSError), ExitStack() as stack:
            if _STALE_NAME_PATTERN.fullmatch(path.name) and path.is_file() and not path.is_symlink():
                # Without lock support, a live writer's file is indistinguishable from a stale one.
                fcntl.flock(probe := stack.enter_context(path.open("rb+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                if _is_open_as(path, probe.fileno()):
                    if path.suffix == ".lock":
                        shutil.rmtree(path.with_suffix(".d"), ignore_errors=True)
                    path.unlink()
