"""Detection of recording paths, without importing the libraries that read them."""

import re
from pathlib import Path

SUFFIXES = (".bag", ".bag.active", ".mcap", ".db3")
_SPLIT_FILE_PATTERN = re.compile(r"[^.].*\.(db3|mcap)(\.zstd)?", re.IGNORECASE)


def get_natural_sort_key(path: str | Path) -> list[str | int]:
    """Return a sort key for `path` under which scan_2 precedes scan_10, and decimal timestamps sort by value."""
    text = re.sub(r"(?<=\d{9}\.)\d{1,9}", lambda fraction: fraction[0].ljust(9, "0"), str(path).casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", text))]


def get_bag_suffix(path: Path) -> str:
    """Return the one of `SUFFIXES` that `path` ends with, or an empty string."""
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), "")


def list_bag_files(path: Path) -> list[Path]:
    """Return the files that hold the messages of the recording at `path`, in order."""
    if not path.is_dir():
        return [path]
    files = [file for file in path.iterdir() if _SPLIT_FILE_PATTERN.fullmatch(file.name)]
    return sorted(
        (file for file in files if file.suffix != ".zstd" or not file.with_suffix("").exists()),
        key=get_natural_sort_key,
    )


def is_bag(path: Path) -> bool:
    """Return whether `path` is a recording.

    A ROS 2 directory is detected by metadata.yaml, or else by its file names.
    """
    if not path.is_dir():
        return bool(get_bag_suffix(path))
    files = list_bag_files(path)
    name_pattern = re.escape(path.resolve().name) + r"_\d+\.\w+"
    return bool(files) and (
        (path / "metadata.yaml").exists() or all(re.fullmatch(name_pattern, file.name) for file in files)
    )


def get_bag_name(path: Path) -> str:
    """Return the name of the recording at `path`, without its suffix."""
    return path.resolve().name if path.is_dir() else path.name[: -len(get_bag_suffix(path))] or "bag"
