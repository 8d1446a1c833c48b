"""Protection of existing files: a command replaces only a file that lidarpan wrote.

A format that can name its producer is recognized by content. For any other, such as a headerless scan, the cache
directory holds a receipt: an empty file named by a hash of the output's path and content.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lidarpan.errors import OutputConflictError
from lidarpan.utils.filesystem import attribute_errors_to, create_staging_directory

PNG_METADATA = {"Software": "lidarpan"}
"""The text chunk of every PNG that lidarpan writes."""


def has_marker(path: Path, marker: bytes) -> bool:
    """Return whether `marker` occurs in the first kilobyte of the file `path`."""
    with path.open("rb") as file:
        return marker in file.read(1024)


def is_generated_png(path: Path) -> bool:
    """Return whether the file `path` is a PNG with `PNG_METADATA`."""
    return has_marker(path, b"tEXtSoftware\0lidarpan")


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in the file `path`, or an empty one if it holds anything else or exceeds 16 MiB."""
    with suppress(ValueError, RecursionError), path.open("rb") as file:
        if isinstance(values := json.loads(file.read(2**24)), dict):
            return values
    return {}


def _compute_content_hash(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _get_receipt_path(path: Path, content_path: Path) -> Path:
    from lidarpan_ops.cache import get_cache_directory  # not at module level, to keep --help fast

    key = os.fsencode(path.parent.resolve() / path.name) + _compute_content_hash(content_path)
    return get_cache_directory("outputs") / hashlib.sha256(key).hexdigest()[:32]


def has_receipt(path: Path) -> bool:
    """Return whether `publish_file` wrote the file `path`, and its content is unchanged."""
    return _get_receipt_path(path, path).exists()


def check_replaceable(
    path: Path,
    is_generated: Callable[[Path], bool] = has_receipt,
    *,
    input_paths: Iterable[str | Path | None] = (),
    overwrite: bool = False,
) -> None:
    """Raise `OutputConflictError` if `path` exists, unless it is empty, `is_generated(path)` or `overwrite`.

    A directory, and any of `input_paths`, also through a link, are never replaceable.
    """
    if not path.exists():
        return
    if not path.is_file():
        raise OutputConflictError("is a directory or a special file. Write to another path.", path=path)
    if any(input_path and Path(input_path).exists() and path.samefile(input_path) for input_path in input_paths):
        raise OutputConflictError("this is one of the inputs. Write to another path.", path=path)
    if not (overwrite or not path.stat().st_size or is_generated(path)):
        raise OutputConflictError(
            "exists, and is not an unmodified output of this command. "
            "Write to another path, or pass `overwrite=True` to replace it.",
            path=path,
        )


def check_pictures(directory: Path, names: Iterable[str], *, overwrite: bool = False) -> None:
    """Call `check_replaceable` with `overwrite` on each PNG in `names`, and verify that `directory` is not a file."""
    if directory.exists() and not directory.is_dir():
        raise OutputConflictError(f"{directory} is a file. Give a directory.", path=directory, prefix=False)
    for name in names:
        check_replaceable(directory / name, is_generated_png, overwrite=overwrite)


def publish_file(staged_path: Path, path: Path, *, overwrite: bool = False) -> None:
    """Rename the complete file `staged_path` to `path` on the same file system, and store a receipt for it.

    An existing `path` is replaced only if it has a receipt or the same content, or if `overwrite` is set.
    """

    def is_generated(path: Path) -> bool:
        return has_receipt(path) or _compute_content_hash(path) == _compute_content_hash(staged_path)

    check_replaceable(path, is_generated, overwrite=overwrite)
    receipt_path = _get_receipt_path(path, staged_path)
    previous_receipt_path = _get_receipt_path(path, path) if path.exists() else receipt_path
    with suppress(OSError):  # without a cache, replacing this file with other content needs `overwrite`
        receipt_path.touch()
    path.parent.mkdir(parents=True, exist_ok=True)
    staged_path.replace(path)
    if previous_receipt_path != receipt_path:
        with suppress(OSError):
            previous_receipt_path.unlink()


@contextmanager
def write_with_receipt(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the name of `path`, and pass it to `publish_file` with `overwrite` on success."""
    with create_staging_directory(path.parent, path.name) as staging_directory:
        with attribute_errors_to(path, staging_directory / path.name):
            yield staging_directory / path.name
        publish_file(staging_directory / path.name, path, overwrite=overwrite)
