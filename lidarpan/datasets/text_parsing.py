"""Parses the lines and numbers of a dataset's text files."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lidarpan.errors import FileError

_COMMENT_PATTERN = re.compile(r"(^|(?<=[\s,;]))(#(?!N/A|[A-Z/0]+[!?])|//).*")
"""A comment starts a line or a field. Spreadsheet errors, such as #N/A and #DIV/0!, are values."""
_FIELD_SEPARATOR_PATTERN = re.compile(r"\s*[,;]\s*|\s+")
_MAX_RADIAN_YAW = 10.0
"""Tools leave yaws unwrapped up to 3 pi. A larger one is assumed to be in degrees."""
_MAX_BOX_THICKNESS = 25.0
"""Meters. A box that is larger in all three dimensions is assumed to be in a smaller unit."""


def read_text(path: Path) -> str:
    """Return the content of the UTF-8 text file `path`, without byte order marks."""
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        raise FileError(f"{error.strerror}. The dataset needs this file.", path=path) from error
    except UnicodeDecodeError as error:
        raise FileError("not UTF-8 text. Save it as UTF-8.", path=path) from error
    if "\0" in text:
        raise FileError("not UTF-8 text. Save it as UTF-8.", path=path)
    return text.replace("\ufeff", "").replace("\u200b", "").removesuffix("\x1a")


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the line number and stripped text of each line of the file `path`, as `split_lines` does."""
    return split_lines(read_text(path))


def split_lines(text: str) -> list[tuple[int, str]]:
    """Return the line number and stripped text of each line of `text` that has content, without # or // comments.

    A spreadsheet's empty rows and its `sep=` line have no content.
    """
    lines = text.splitlines()
    if "#" in text or "//" in text:
        lines = [_COMMENT_PATTERN.sub("", line) for line in lines]
    return [
        (line_number, line)
        for line_number, line in enumerate(map(str.strip, lines), start=1)
        if line.strip(',;" \t') and line[:-1] != "sep="
    ]


def split_fields(line: str, max_splits: int = 0) -> list[str]:
    """Split `line` at whitespace, commas and semicolons, at most `max_splits` times if that is positive.

    Double quotes and outer separators are dropped, and an inner empty cell is kept. Where semicolons or tabs separate
    the fields and no number has a decimal point, commas are decimal marks.
    """
    if line and "," not in line and ";" not in line and '"' not in line:  # ten times as fast as the pattern
        return line.split(None, max_splits or -1)
    if "," in line and (";" in line or "\t" in line) and not re.search(r"\.\d", line):
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    return _FIELD_SEPARATOR_PATTERN.split(line.replace('"', "").strip(",; \t"), max_splits)


def is_number(text: str) -> bool:
    """Return whether `text` is a decimal number, with an optional sign and exponent."""
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text))


def check_box_units(sizes: np.ndarray, yaws: np.ndarray | None, path: Path, yaw_remedy: str) -> None:
    """Raise `InputError` if the (M, 3) `sizes` in the file `path` are not meters, or its (M,) `yaws` not radians.

    `yaw_remedy` ends the second message. `yaws` is None if their unit is declared.
    """
    if (thickness := sizes.min(axis=1)).max(initial=0) > _MAX_BOX_THICKNESS:
        size_text = " × ".join(f"{value:g}" for value in sizes[thickness.argmax()])
        raise FileError(
            f"a box measures {size_text}, so the unit seems to be centimeters or millimeters. "
            "Convert positions and sizes to meters.",
            path=path,
        )
    if yaws is not None and abs(yaws).max(initial=0) > _MAX_RADIAN_YAW:
        raise FileError(
            f"a box has yaw {yaws[abs(yaws).argmax()]:g}, which seems to be in degrees, not radians. {yaw_remedy}",
            path=path,
        )


def parse_floats(
    fields: Sequence[str], allowed_counts: Sequence[int], path: Path, line_number: int, expected: str
) -> list[float]:
    """Parse `fields` as finite floats, whose count must be in `allowed_counts`.

    Otherwise raises an `InputError` that names `path`, `line_number` and the `expected` content.
    """
    try:
        values = list(map(float, fields))
    except ValueError:
        values = [math.nan]
    if len(values) not in allowed_counts or not math.isfinite(sum(values)):
        remedy = "Correct the line, or restore the file."
        if not any(map(str.isdecimal, "".join(fields[:1]))):
            remedy = "If this line is a title, remove it or put # in front."
        raise FileError(f"expected {expected}. {remedy}", path=path, line=line_number)
    return values


def read_table(path: Path, column_count: int) -> np.ndarray:
    """Read the text file `path` as a (lines, column_count) float64 array."""
    rows = [
        parse_floats(split_fields(line), [column_count], path, line_number, f"{column_count} numbers")
        for line_number, line in read_lines(path)
    ]
    return np.array(rows).reshape(-1, column_count)
