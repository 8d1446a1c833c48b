"""Resolves paths and globs to scan files and bags, groups them into sequences, and names their results."""

import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby
from pathlib import Path

from lidarpan.errors import InputError
from lidarpan.io.bags.parts import group_parts
from lidarpan.io.bags.paths import get_bag_name, get_natural_sort_key, is_bag, list_bag_files
from lidarpan.io.result_directory import LABELED_INFIX, ResultDirectory
from lidarpan.io.result_records import ResultSource
from lidarpan.io.scans import READERS, scan_name

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputFile:
    path: Path
    is_bag: bool
    name: str
    """The stem of a scan's result files, or the prefix of a bag's."""


def _filter_scan_paths(paths: Iterable[Path], argument: str, skip_text_files: bool) -> list[Path]:
    """Return the scans and bags in `paths` in natural order, without earlier results.

    With `skip_text_files`, .txt files are assumed to be notes and are dropped if there are scans in other formats.
    """
    scan_paths = [
        path for path in paths if is_bag(path) or (path.name.lower().endswith(tuple(READERS)) and not path.is_dir())
    ]
    scan_paths = [path for path in scan_paths if LABELED_INFIX not in path.name] or scan_paths
    text_names = [path.name for path in scan_paths if path.suffix.lower() == ".txt"]
    if skip_text_files and 0 < len(text_names) < len(scan_paths):
        logger.info(
            "%s: leaving out %d .txt file(s), such as %s. Name any that are scans.",
            argument,
            len(text_names),
            min(text_names),
        )
        scan_paths = [path for path in scan_paths if path.suffix.lower() != ".txt"]
    return sorted(scan_paths, key=get_natural_sort_key)


def expand_argument(argument: str) -> list[Path]:
    """Return the scan files and bags for `argument`: a file, a directory or a glob. An existing path is never a
    glob.
    """
    path = Path(argument).expanduser()
    if path.is_dir() and not is_bag(path):
        scan_paths = _filter_scan_paths(
            (entry for entry in path.iterdir() if not entry.name.startswith(".")), argument, True
        )
        if not scan_paths:
            raise InputError(
                f"no scans or recordings in this directory. "
                f"To search subdirectories, give a quoted pattern such as '{path / '**' / '*.bin'}'.",
                source=argument,
            )
        return scan_paths
    if os.path.lexists(path) or not re.search(r"[*?]|\[.+\]", argument):
        return [path]
    base_directory = next(filter(Path.is_dir, path.parents), Path())  # its name may contain literal brackets
    entries = glob.glob(str(path.relative_to(base_directory)), root_dir=base_directory, recursive=True)  # noqa: PTH207
    matches = (base_directory / entry for entry in entries)
    if not (scan_paths := _filter_scan_paths(matches, argument, argument.endswith("*"))):
        raise InputError(
            "no such file, and no scan or recording matches it as a pattern. Check the path.", source=argument
        )
    bag_directories = set(filter(Path.is_dir, scan_paths))
    return [entry for entry in scan_paths if entry.parent not in bag_directories]


def assign_result_names(paths: Sequence[Path]) -> list[InputFile]:
    """Return one `InputFile` for each distinct path in `paths`.

    Bags of equal name, compared case-insensitively, become NAME, NAME-2 and so on. `ResultDirectory` numbers scans.
    """
    inputs = [
        InputFile(path, True, get_bag_name(path)) if is_bag(path) else InputFile(path, False, scan_name(path))
        for path in dict.fromkeys(paths)
    ]
    reserved_names = {input_file.name.casefold() for input_file in inputs if input_file.is_bag}
    used_names = set[str]()
    for index, input_file in enumerate(inputs):
        if not input_file.is_bag:
            continue
        if input_file.name.casefold() in used_names:
            candidates = (f"{input_file.name}-{number}" for number in count(2))
            name = next(name for name in candidates if name.casefold() not in reserved_names)
            inputs[index] = replace(input_file, name=name)
            reserved_names.add(name.casefold())
        used_names.add(input_file.name.casefold())
    return inputs


def append_timestamp(name: str, timestamp_ns: int) -> str:
    """Return `name` followed by `timestamp_ns`, as NAME_SECONDS.NANOSECONDS."""
    return "{}_{}.{:09}".format(name, *divmod(timestamp_ns, 10**9))


def group_into_sequences(inputs: Sequence[InputFile], sort_by_name: bool) -> list[list[InputFile]]:
    """Group `inputs` into sequences: one per recording, which may be split into bags, and one per directory of scans.

    If every scan is in a different directory, all scans form one sequence. `sort_by_name` sorts scans in natural order.
    """
    scans = [input_file for input_file in inputs if not input_file.is_bag]
    bag_by_path = {input_file.path: input_file for input_file in inputs if input_file.is_bag}
    bags = [[bag_by_path[path] for path in parts] for parts in group_parts(list(bag_by_path))]
    if sort_by_name:  # a shell lists 10 before 2
        scans.sort(
            key=lambda input_file: (
                get_natural_sort_key(input_file.path.parent),
                get_natural_sort_key(input_file.path.name),
            )
        )
    groups = [list(group) for _, group in groupby(scans, lambda input_file: input_file.path.parent)]
    return ([scans] if 0 < len(groups) == len(scans) else groups) + bags


def get_sequence_name(sequence: Sequence[InputFile]) -> str:
    """Return the name of the bag or single scan in `sequence`, or that of the common directory of its scans."""
    if sequence[0].is_bag or len(sequence) == 1:
        return sequence[0].name
    return Path(os.path.commonpath([input_file.path.parent.resolve() for input_file in sequence])).name or "scans"


def list_input_files(inputs: Sequence[InputFile], poses_file: Path | None) -> Iterator[Path]:
    """Yield every file that is read for `inputs`, and `poses_file` unless it is None."""
    for input_file in inputs:
        yield from list_bag_files(input_file.path) if input_file.is_bag else [input_file.path]
    if poses_file is not None:
        yield poses_file


def check_output_conflicts(inputs: Sequence[InputFile], directory: ResultDirectory, suffixes: Sequence[str]) -> None:
    """Raise `OutputConflictError` if a result of `inputs`, with `suffixes`, would replace a file in `directory`.

    This precedes inference, so that a conflict is reported before any file is written.
    """
    inputs_by_name = defaultdict[tuple[bool, str], list[InputFile]](list)
    for input_file in inputs:
        inputs_by_name[input_file.is_bag, input_file.name.casefold()].append(input_file)
    for name in sorted(directory.list_names(suffixes)):
        for input_file in inputs_by_name.get((False, name.casefold()), ()):
            directory.check_result(input_file.name, ResultSource(str(input_file.path.resolve())), suffixes)
        if timestamp_match := re.fullmatch(r"(.*)_-?\d+\.\d{9}(-\d+)?", name):
            for input_file in inputs_by_name.get((True, timestamp_match[1].casefold()), ()):
                directory.check_result(name, ResultSource(str(input_file.path.resolve())), suffixes)
