"""Case-insensitive lookup of files and directories that users name by hand."""

from pathlib import Path


def resolve_child_path(directory: Path, name: str) -> Path:
    """Return `directory / name`, or an existing entry of `directory` whose name differs from `name` only in case."""
    if (exact_path := directory / name).exists() or not directory.is_dir():
        return exact_path
    return min((path for path in directory.iterdir() if path.name.lower() == name.lower()), default=exact_path)
