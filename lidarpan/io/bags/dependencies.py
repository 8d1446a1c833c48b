"""The packages for reading bags, which are optional on Python versions that lz4 has no wheel for."""

from importlib.util import find_spec
from pathlib import Path

from lidarpan.errors import MissingDependencyError

BAG_PACKAGES = ("lz4", "mcap", "rosbags")


def list_missing_packages() -> list[str]:
    """Return those of `BAG_PACKAGES` that are not installed."""
    return [package for package in BAG_PACKAGES if find_spec(package) is None]


def check_bag_dependencies(path: Path | None, action: str = "reading a bag") -> None:
    """Raise `InputError` with the install command if a package required for `action` on `path` is missing."""
    if missing_packages := list_missing_packages():
        raise MissingDependencyError(
            f"{action} requires more packages. Run: pip install {' '.join(missing_packages)}", path=path
        )
