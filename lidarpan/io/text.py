"""Point clouds in delimited text files, such as .csv, .xyz and .txt."""

import csv
import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import mode

import numpy as np

from lidarpan.errors import FileError
from lidarpan.io.columns import is_row_index, is_timestamp, select_intensity_column
from lidarpan.io.fields import (
    MAX_POINTS,
    build_scan_from_columns,
    build_scan_from_fields,
    check_declared_count,
    check_point_limit,
    match_field_roles,
    select_fields,
)
from lidarpan.io.point_features import reject_packed_colors, select_feature_fields
from lidarpan.io.tables import NULL_VALUES, read_table, strip_comments
from lidarpan.structures import Scan

MAX_BYTES = 4 * 2**30
_HEAD_LINES = 200
_HEAD_BYTES = 2**16
_BLOCK_BYTES = 2**22
_POINT_COUNT_PATTERN = re.compile(r"\s*(\d{1,18})[\s,;]*")
_COLUMN_NAME_PATTERN = re.compile(
    r"([txyzi]|id|index|row|col(umn)?|ring|channel|range|azimuth|(gps_?)?time(_?stamp)?|intensity|reflectivity"
    r"|lat(itude)?|lon(gitude)?)( ?[(\[].*)?",
    re.IGNORECASE,
)
"""Common column names. A title or comment that has one is a header, and must not be skipped."""
_OTHER_ATTRIBUTE_PATTERN = re.compile(
    r"^\W*([rgbtcl]|n[xyz]|v[xyz]|ts|no|nr)\W*$|red|green|blue|rgb|colou?r|alpha|normal|class|label|seman|instance|segment"
    r"|categor|type|object|id\W*$|idx|index|number|time|stamp|lag|ring|beam|laser|channel|line|frame|scan|return|echo"
    r"|range|dist|depth|height|elev|angle|azim|veloc|speed|doppler|curv|rough|conf|score|prob|ambient|noise|infra|elong"
    r"|temp|flag|tag|code|name|desc|note|comment",
    re.IGNORECASE,
)
"""Names of point attributes other than intensity."""
_NUMBER_LIKE_PATTERN = re.compile(r"\W*(\d|nan$|inf$)", re.IGNORECASE)
_NUMBER_PATTERNS = {
    mark: re.compile(rf"[-+]?((\d+(\{mark}\d*)?|\{mark}\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
    for mark in ".,"
}


@dataclass(frozen=True)
class _Dialect:
    separator: str
    decimal: str

    def split_cells(self, line: str) -> list[str]:
        if self.separator == " ":  # a unit in brackets stays with its name
            return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+(?: [(\[][^\s()\[\]]+[)\]])?', line)]
        return [cell.strip() for cell in next(csv.reader([line], delimiter=self.separator), [])]

    def count_numbers(self, line: str) -> int:
        return sum(bool(_NUMBER_PATTERNS[self.decimal].fullmatch(cell)) for cell in self.split_cells(line))


_DIALECTS = [_Dialect(separator, decimal) for decimal in ".," for separator in ",;\t |"]


def _read_content(path: Path) -> bytes:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise FileError(
            f"{size:,} bytes of text exceed the limit of {MAX_BYTES:,}. Split or thin the cloud.", path=path
        )
    with path.open("rb") as file:
        if b"\0" in file.read(1024):
            raise FileError("not UTF-8 text. Save it as UTF-8, or give a binary file its own suffix.", path=path)
        file.seek(0)
        if size > 6 * MAX_POINTS:
            blocks = (np.frombuffer(file.read(_BLOCK_BYTES), np.uint8) for _ in range(0, size, _BLOCK_BYTES))
            check_point_limit(sum(int(np.count_nonzero(block == 10)) for block in blocks) - 1, path)
            file.seek(0)
        return file.read().removeprefix(BOM_UTF8)


def _decode_line(line: bytes) -> str:
    """Decode `line` without its trailing comment. A full-line comment is kept, because it may name the columns."""
    uncommented = strip_comments(line)
    return (uncommented if uncommented.strip() else line).decode(errors="replace").rstrip("\r\n")


def _is_comment(line: str) -> bool:
    return bool(line.strip()) and not strip_comments(line.encode()).strip()


def _sample_lines(text: bytes, head: list[str], head_size: int) -> list[str]:
    """Return lines with digits from throughout `text`.

    The first may be titles, or no-returns without a decimal mark.
    """
    lines = [line for line in head if re.search(r"\d", line) and not _is_comment(line)]
    lines = lines[:: -(len(lines) // 12 + 1)]
    for offset in range(head_size, len(text), max(len(text) // 12, 1024)):
        lines += map(_decode_line, text[offset : offset + 1024].splitlines()[1:-1][:1])
    return [line for line in lines if not _is_comment(line)]


def _detect_dialect(sample_lines: list[str], path: Path) -> tuple[_Dialect, list[list[str]]]:
    """Return the dialect that parses the most numbers in `sample_lines`, and its rows with the modal column count."""
    dialect = max(
        _DIALECTS, key=lambda dialect: sum(count for line in sample_lines if (count := dialect.count_numbers(line)) > 2)
    )
    rows = [dialect.split_cells(line) for line in sample_lines if dialect.count_numbers(line) > 2]
    if not rows:
        raise FileError(
            "no points found. Give one a line, as numbers x, y, z with commas, semicolons or spaces between "
            "them and no marks for thousands.",
            path=path,
        )
    column_count = mode(map(len, rows))
    return dialect, [row for row in rows if len(row) == column_count]


def _split_header_candidates(line: str, dialect: _Dialect) -> list[list[str]]:
    """Return the possible column names in `line`. A comment may use any separator, and a prefix such as 'Fields:'."""
    stripped = line.strip("\r\n").lstrip("#/% ")
    without_prefix = re.sub(r"^[A-Za-z ]+[:=] ", "", stripped)
    return [
        dialect.split_cells(stripped),
        *(_Dialect(separator, ".").split_cells(without_prefix) for separator in ",;\t "),
    ]


def _parse_column_names(line: str, dialect: _Dialect, column_count: int) -> list[str] | None:
    """Return the column names in `line`, or None unless they include x, y and z."""
    candidates = _split_header_candidates(line, dialect)
    xyz_candidates = [names for names in candidates if len(match_field_roles(names).keys() & set("xyz")) == 3]
    exact_candidates = [names for names in xyz_candidates if len(names) == column_count]
    if _is_comment(line):  # with another count it may be prose, unless other columns are named before x
        xyz_candidates = [
            names
            for names in xyz_candidates
            if names[0] != match_field_roles(names)["x"] and _COLUMN_NAME_PATTERN.fullmatch(names[0])
        ]
    return next(iter(exact_candidates or xyz_candidates), None)


def _reject_unknown_header(line: str, dialect: _Dialect, column_count: int, location: str) -> None:
    """Raise an `InputError` naming `location` if `line` names `column_count` columns, but not x, y and z."""
    for index, names in enumerate(_split_header_candidates(line, dialect)):
        is_delimited_row = index == 0 and dialect.separator != " " and not _is_comment(line)
        has_column_name = any(map(_COLUMN_NAME_PATTERN.fullmatch, names))
        if len(names) == column_count and all(names) and (is_delimited_row or has_column_name):
            select_fields(names, location)


def _check_comma_ambiguity(lines: list[str], dialect: _Dialect, rows: list[list[str]], path: Path) -> None:
    """Reject `rows` such as `1,5,2,5,3,5`, six integers or three decimals, unless a header names all six columns."""
    column_count = len(rows[0])
    is_ambiguous = (
        dialect.separator == "," and column_count > 5 and all(cell.lstrip("-").isdecimal() for cell in chain(*rows))
    )
    if is_ambiguous and not any(
        len(_parse_column_names(line, dialect, column_count) or ()) == column_count for line in lines[:20]
    ):
        raise FileError(
            "commas may mark both decimals and columns. Save it with decimal points or with semicolons, "
            "or add a line that names every column.",
            path=path,
        )


def _align_column_names(names: list[str], row: list[str], path: Path, line_number: int) -> list[str]:
    has_row_index = row[0].isdecimal() and not row[1].isdecimal() and names[0].lower() not in ("id", "index", "row")
    if has_row_index and row[-1] and len(names) == len(row) - 1:  # R names no column for its row numbers
        return ["", *names]
    if len(names) != len(row) and len(list(filter(None, names))) != len(list(filter(None, row))):
        raise FileError(
            f"{len(names)} names for {len(row)} columns. Name each column, or none of them.",
            path=path,
            line=line_number,
        )
    return names[: len(row)]


def _is_default_header(cells: list[str]) -> bool:
    """Return whether `cells` are 0, 1, 2, ..., the default column names of pandas."""
    cells = cells[cells[:1] == [""] :]
    return len(cells) > 2 and cells == [str(column) for column in range(len(cells))]


def _find_data_start(lines: list[str], dialect: _Dialect, row: list[str], path: Path) -> tuple[int, list[str] | None]:
    """Return the index of the first data row in `lines`, and the column names.

    A malformed row is never skipped as a title.
    """

    def is_data_row(line: str) -> bool:
        numeric_cell_count = 0 if _is_comment(line) else dialect.count_numbers(line)
        cells = dialect.split_cells(line)
        if len(cells) == column_count and (
            numeric_cell_count > 2 or (numeric_cell_count > 0 and all(re.search(r"\d", cell) for cell in cells))
        ):
            return True
        return numeric_cell_count > max(1, len(cells) / 2)

    names = None
    header_index = -1
    column_count = len(row)
    start = next((index for index, line in enumerate(lines) if is_data_row(line)), len(lines))
    first_line = "".join(lines[start : start + 1])
    if _is_default_header(dialect.split_cells(first_line)) and not all(cell.isdecimal() for cell in row):
        header_index = start
        start = start + 1
    for index in range(start):
        if parsed_names := _parse_column_names(lines[index], dialect, column_count):
            header_index = index
            names = _align_column_names(parsed_names, row, path, index + 1)
    has_title = False
    for index in range(header_index + 1, start):
        cells = dialect.split_cells(lines[index])
        number_count = dialect.count_numbers(lines[index])
        if header_index < 0 and not all(cell in NULL_VALUES or _NUMBER_LIKE_PATTERN.match(cell) for cell in cells):
            _reject_unknown_header(lines[index], dialect, column_count, f"{path}, line {index + 1}")
        if _is_comment(lines[index]) or not lines[index].strip():
            continue
        if len(cells) == column_count and number_count + sum(cell in NULL_VALUES for cell in cells) == column_count:
            if not has_title and not (
                (count_match := _POINT_COUNT_PATTERN.fullmatch(lines[index])) and int(count_match[1]) > 1
            ):
                return index, names  # a point without coordinates, not an empty spreadsheet row below a title
        elif header_index >= 0 and number_count and not _POINT_COUNT_PATTERN.fullmatch(lines[index]):
            return index, names
        elif header_index < 0:
            has_title = True
    return start, names


def _select_unnamed_columns(columns: list[np.ndarray], has_count_header: bool, path: Path) -> list[np.ndarray]:
    """Return x, y and z from `columns`, followed by intensity and time lag if present."""
    if len(columns) > 3 and is_row_index(columns[0], columns[1]):
        columns = columns[1:]
    if len(columns) > 3 and is_timestamp(columns[0], columns[1]):
        raise FileError("the first column looks like a time. Add a line that names the columns: t x y z.", path=path)
    return columns if len(columns) <= 5 else columns[:3] + select_intensity_column(columns[3:], has_count_header, path)


def _reject_unknown_intensity(names: list[str], used_indices: list[int], rows: list[list[str]], path: Path) -> None:
    """Raise a `FileError` if the column after x, y and z, where intensity usually is, has numbers of unknown meaning.

    `names` and the sampled `rows` have all columns. `used_indices` are those that are read, starting with x, y and z.
    """
    index = max(used_indices[:3]) + 1
    if index >= len(names) or index in used_indices or not any(_NUMBER_LIKE_PATTERN.match(row[index]) for row in rows):
        return
    if not (_COLUMN_NAME_PATTERN.fullmatch(names[index]) or _OTHER_ATTRIBUTE_PATTERN.search(names[index][:200])):
        raise FileError(
            f"no column is named intensity, and {names[index][:30]!a} may hold it. If it does, name it intensity; "
            "otherwise name it label, or remove it.",
            path=path,
        )


def read_text(path: Path, intensity_max: float | None, feature_names: Sequence[str] = ()) -> Scan:
    """Read the text point cloud at `path`. `intensity_max` is the intensity that maps to 1, or None to estimate it.

    `feature_names` are read from the fields of those names.
    """
    text = _read_content(path)
    head = text[:_HEAD_BYTES].splitlines(keepends=True)[: -1 if len(text) > _HEAD_BYTES else None][:_HEAD_LINES]
    lines = list(map(_decode_line, head))
    sample_lines = _sample_lines(text, lines, sum(map(len, head)))
    dialect, rows = _detect_dialect(sample_lines, path)
    column_count = len(rows[0])
    _check_comma_ambiguity(lines, dialect, rows, path)
    start, names = _find_data_start(lines, dialect, rows[0], path)
    declared_counts = [
        int(count_match[1]) for line in lines[:start] if (count_match := _POINT_COUNT_PATTERN.fullmatch(line))
    ]

    if names is None:
        if feature_names:
            raise FileError(f"no header names the point feature '{feature_names[0]}'. Add a line of names.", path=path)
        # Skip text and empty columns, but keep malformed numbers so that they raise an error.
        column_indices = [
            index
            for index in range(min(column_count, 11))
            if any(_NUMBER_LIKE_PATTERN.match(row[index]) for row in rows)
        ]
        if len(column_indices) < 3:
            raise FileError("the first columns hold no position. Add a line that names the columns.", path=path)
    else:
        field_by_role = select_fields(names, path)
        column_indices = list(map(names.index, field_by_role.values()))
        feature_fields = select_feature_fields(names, feature_names, path)
        reject_packed_colors(feature_fields, path)
        column_indices = list(dict.fromkeys([*column_indices, *map(names.index, feature_fields)]))
        if "intensity" not in field_by_role:
            _reject_unknown_intensity(names, column_indices, rows, path)
    body = text[sum(map(len, head[:start])) :]
    columns = read_table(body, column_count, column_indices, path, start + 1, dialect.separator, dialect.decimal)
    row_count = len(columns[0])
    check_declared_count(max([row_count, *declared_counts[-1:]]), row_count, path)
    if names is None:
        return build_scan_from_columns(
            _select_unnamed_columns(columns, bool(declared_counts), path), path, intensity_max
        )
    return build_scan_from_fields(
        {names[index]: column for index, column in zip(column_indices, columns, strict=True)},
        path,
        intensity_max,
        feature_names=feature_names,
    )
