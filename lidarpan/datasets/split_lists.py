"""Reads files that list scenes, as written by hand, by spreadsheets and by pandas."""

import csv
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from lidarpan.datasets.text_parsing import read_lines
from lidarpan.errors import FileError
from lidarpan.io.scans import READERS, scan_name

_NAME_HEADER_PATTERN = re.compile(r"(frame|scene|sample|scan|file|sequence|segment|token|name|path|id)", re.IGNORECASE)
_INDEX_HEADER_PATTERN = re.compile(r"|index|unnamed: 0|row|no\.?|nr\.?", re.IGNORECASE)
_TOTAL_PATTERN = re.compile(r"((grand )?total|sum):?", re.IGNORECASE)
_UNPADDED_INTEGER_PATTERN = re.compile(r"0|[1-9]\d{0,8}")


class SceneMatcher:
    """Finds one of `available_scenes` by name, by file path, or by number (spreadsheets strip leading zeros).

    `parse_file_name` returns the scene of a file name, for a layout whose files are not scans.
    """

    def __init__(self, available_scenes: Sequence[str], parse_file_name: Callable[[str], str] | None = None) -> None:
        self.available_scenes = frozenset(available_scenes)
        self._parse_file_name = parse_file_name
        self._name_by_number = {name.lstrip("0"): name for name in available_scenes if name.isdecimal()}

    def find_scene(self, text: str) -> str | None:
        """Return the available scene that `text` denotes, or None."""
        if text in self.available_scenes:
            return text
        file_name = text.replace("\\", "/").rpartition("/")[2]
        if self._parse_file_name:
            text = self._parse_file_name(file_name)
        elif text.lower().endswith(tuple(READERS)):
            text = scan_name(file_name)
        elif file_name.isdecimal():
            text = file_name
        if text in self.available_scenes:
            return text
        number_match = re.fullmatch(r"(\d+)(\.0)?", text)  # pandas writes integers as floats beside a missing value
        return self._name_by_number.get(number_match[1].lstrip("0")) if number_match else None


def _is_unpadded_integer(text: str) -> bool:
    return bool(_UNPADDED_INTEGER_PATTERN.fullmatch(text))


def _has_name_header(cells: list[str]) -> bool:
    return any(map(_NAME_HEADER_PATTERN.match, cells))


def _split_cells(line: str, matcher: SceneMatcher) -> list[str]:
    """Split `line` at commas, semicolons or tabs, or at spaces unless they are part of a scene's name."""
    if matcher.find_scene(line):
        return [line]
    cells = [cell.strip(" '") for cell in next(csv.reader([re.sub("[;\t]", ",", line)], skipinitialspace=True))]
    if len(cells) == 1 and not matcher.find_scene(cells[0]):
        words = [word.strip("\"'") for word in line.split()]
        if len(words) > 1 and matcher.find_scene(words[-1]) and all(re.search(r"\d", word) for word in words):
            return words
    return cells


def _is_table(rows: list[list[str]], header: list[str]) -> bool:
    """Return whether `rows` have one scene each. The alternative is a plain list, wrapped over any number of lines."""
    wide_row_count = sum(len(row) > 1 for row in rows)
    if len(rows) == 1 and len(rows[0]) == 2 and _is_unpadded_integer(rows[0][0]):
        return True
    return wide_row_count > 1 or (wide_row_count == 1 and len(header) > 1)


def _select_name_columns(
    rows: list[list[str]], header: list[str], matcher: SceneMatcher, path: Path
) -> Sequence[tuple[int, Sequence[str]]]:
    """Return the index and the cells of each column of `rows` that lists scenes, and not row numbers or notes."""
    columns = {
        index: cells for index, cells in enumerate(zip(*rows, strict=True)) if any(map(matcher.find_scene, cells))
    }
    width = len(rows[0])
    first_cells = [row[0] for row in rows]
    is_consecutive = any(first_cells == list(map(str, range(start, start + len(rows)))) for start in (0, 1))
    has_index_header = len(header) > 1 and _INDEX_HEADER_PATTERN.fullmatch(header[0])
    if width > 1 and (has_index_header or (is_consecutive and len(rows) > 1 and len(columns) > 1)):
        columns.pop(0, None)
    if len(columns) < 2:
        return list(columns.items()) or [(width - 1, [row[-1] for row in rows])]
    named_indices = [index for index in columns if index < len(header) and _NAME_HEADER_PATTERN.match(header[index])]
    if len(named_indices) == 1:
        return [(named_indices[0], columns[named_indices[0]])]
    name_columns = [
        (index, cells) for index, cells in columns.items() if not all(map(_is_unpadded_integer, filter(None, cells)))
    ]
    if name_columns:
        return name_columns
    if len({frozenset(cells) for cells in columns.values()}) == 1:
        return list(columns.items())[-1:]
    raise FileError(
        "several columns hold numbers that may be frames or row numbers. Keep only the column of frames; in pandas, "
        "pass index=False and header=False.",
        path=path,
    )


def read_scene_list(path: Path, matcher: SceneMatcher) -> list[str]:
    """Return the entries of the list file `path`, without titles, row numbers and other columns.

    An entry that `matcher` finds is replaced by the scene's name. The others are returned as they are written.
    """
    rows = [_split_cells(line, matcher) for _, line in read_lines(path)]
    has_numbered_scenes = all(re.search(r"\d", scene) for scene in matcher.available_scenes)

    def is_title(cells: list[str]) -> bool:
        if any(map(matcher.find_scene, cells)):
            return False
        text = " ".join(cells)
        is_prose = has_numbered_scenes and not all(re.search(r"\d", word) for word in text.split())
        return is_prose or bool(re.fullmatch(rf"({_NAME_HEADER_PATTERN.pattern}s?[ _]?)+", text, re.IGNORECASE))

    header: list[str] = []
    while rows and (
        is_title(rows[0]) or (len(rows) > 1 and not rows[0][0] and rows[1][0])
    ):  # pandas' index has no name
        title = rows.pop(0)
        is_units_row = len(title) == len(header) > 1 and _has_name_header(header) and not _has_name_header(title)
        header = header if is_units_row else title
    if len(rows) > 1 and _TOTAL_PATTERN.fullmatch(rows[-1][0]) and not matcher.find_scene(rows[-1][0]):
        rows.pop()
    while len(rows) > 1 and len(rows[-1]) < len(rows[0]) and is_title(rows[-1]):
        rows.pop()
    if not rows:
        return []
    if _is_table(rows, header):
        width = max(map(len, rows))
        columns = _select_name_columns([row + [""] * (width - len(row)) for row in rows], header, matcher, path)
    else:
        columns = [(0, [cell for row in rows for cell in row])]
    entries: list[str] = []
    for index, cells in columns:
        # pandas names an unnamed column by its index. Frame 0 would be written like the other frames.
        has_default_header = cells[0] == str(index) and not any(map(_is_unpadded_integer, cells[1:] or ["0"]))
        entries += cells[has_default_header and not header :]
    return [matcher.find_scene(entry) or entry for entry in entries if entry]
