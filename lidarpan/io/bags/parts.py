"""Finds the files of one ROS 1 recording that `rosbag record --split` wrote. Unlike ROS 2, no metadata lists them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lidarpan.io.bags.dependencies import list_missing_packages

_PART_PATTERN = re.compile(r"(?P<prefix>.*?)(\d{4}(-\d\d){5})?_(?P<number>\d{1,9})\.bag(\.active)?", re.IGNORECASE)
"""PREFIX_3.bag, or PREFIX_2024-01-31-12-00-00_3.bag with a date that differs between parts."""
_MAX_OVERLAP_NS = 50_000_000
_MAX_GAP_NS = 5_000_000_000


def _has_next_part_name(previous_path: Path, path: Path) -> bool:
    previous_match = _PART_PATTERN.fullmatch(previous_path.name)
    match = _PART_PATTERN.fullmatch(path.name)
    if not (previous_match and match and previous_path.parent == path.parent):
        return False
    return previous_match["prefix"] == match["prefix"] and int(previous_match["number"]) + 1 == int(match["number"])


def is_next_part(previous_path: Path, path: Path) -> bool:
    """Return whether the bag `path` continues `previous_path`: it has the next number, and starts where that ends."""
    if not _has_next_part_name(previous_path, path) or list_missing_packages():
        return False
    from lidarpan.io.bags.storage import CORRUPTION_ERRORS, Ros1Storage

    with suppress(*CORRUPTION_ERRORS):  # an unreadable file is reported when it is read on its own
        previous_storage = Ros1Storage(previous_path, previous_path)
        start_time_ns = Ros1Storage(path, path).read_start_time_ns()
        gap_ns = start_time_ns - previous_storage.read_end_time_ns()
        return -_MAX_OVERLAP_NS <= gap_ns <= _MAX_GAP_NS and start_time_ns > previous_storage.read_start_time_ns()
    return False


def group_parts(paths: Sequence[Path]) -> list[list[Path]]:
    """Group the bags `paths`, given in any order, into recordings. Each lists its consecutive parts in order."""

    def get_part_number(path: Path) -> int:
        return int(match["number"]) if (match := _PART_PATTERN.fullmatch(path.name)) else 0

    recordings: list[list[Path]] = []
    for path in sorted(paths, key=get_part_number):
        if parts := next((parts for parts in recordings if is_next_part(parts[-1], path)), None):
            parts.append(path)
        else:
            recordings.append([path])
    return sorted(recordings, key=lambda parts: paths.index(parts[0]))


def list_earlier_parts(path: Path) -> list[Path]:
    """Return the parts of the same recording that precede the bag `path` in its directory, in order."""
    siblings = sorted(path.parent.glob("*.[bB][aA][gG]")) if _PART_PATTERN.fullmatch(path.name) else []
    parts = [path]
    while previous_path := next((sibling for sibling in siblings if is_next_part(sibling, parts[0])), None):
        parts.insert(0, previous_path)
    return parts[:-1]
