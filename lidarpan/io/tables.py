"""Parsing of numeric columns from delimited text."""

import re
from itertools import islice
from pathlib import Path

import numpy as np

from lidarpan.errors import InputError

_SPREADSHEET_ERRORS = ["#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?"]
NULL_VALUES = ["", "NA", "N/A", "n/a", "null", "NULL", "None", "1.#QNAN", "-1.#IND", "-nan(ind)", *_SPREADSHEET_ERRORS]
_COMMENT_PATTERN = re.compile(
    b"(?:#(?<!\\S#)(?!%b)|/(?<!\\S/)/)[^\r\n]*" % "|".join(re.escape(word[1:]) for word in _SPREADSHEET_ERRORS).encode()
)
_TABS_TO_SPACES = bytes.maketrans(b"\t", b" ")


def strip_comments(text: bytes) -> bytes:
    """Return `text` with each line cut at the first token that starts with # or //."""
    return _COMMENT_PATTERN.sub(b"", text) if b"#" in text or b"/" in text else text


def _collapse_whitespace(text: bytes) -> np.ndarray:
    """Return the bytes of `text` with one space between tokens and none at either end of a line."""
    codes = np.frombuffer(text.translate(_TABS_TO_SPACES) if b"\t" in text else text, np.uint8)
    redundant_mask = codes == 32
    redundant_mask[1:] &= codes[:-1] <= 32
    if redundant_mask.any():
        codes = codes[~redundant_mask]
    redundant_mask = codes == 32
    redundant_mask[:-1] &= codes[1:] < 32
    return codes[~redundant_mask] if redundant_mask.any() else codes


def _build_parse_error(error: Exception, text: bytes, column_count: int, path: Path, first_line: int) -> InputError:
    location = str(path)
    content = "text that is not a table"
    if row_match := re.search(r"Row #(\d+)", str(error)):
        lines = ((line_number, line) for line_number, line in enumerate(text.splitlines(), first_line) if line)
        for line_number, line in islice(lines, int(row_match[1]) - 1, int(row_match[1])):
            location = f"{path}, line {line_number}"
            content = ascii(line[:80].decode(errors="replace"))
    return InputError(
        f"{location}: expected {column_count} values, with numbers for the position and intensity, not {content}. "
        "Correct or remove the line; if it is the last, the file may be cut short."
    )


def read_table(
    text: bytes,
    column_count: int,
    column_indices: list[int],
    path: Path,
    first_line: int,
    separator: str = " ",
    decimal: str = ".",
) -> list[np.ndarray]:
    """Parse `text` as `column_count` columns; return those at `column_indices` as (N,) float64, NaN for empty cells.

    Blank lines and comments after # or // are skipped. The `separator` " " matches any run of spaces and tabs, and
    `decimal` is the decimal mark. Errors name `path` and a line number counted from `first_line`.
    """
    import pyarrow as arrow
    from pyarrow import csv

    text = strip_comments(text)
    if separator != " " and b" " in text:
        text = re.sub(rb"\n +(?=[\r\n]|\Z)", b"\n", text)
    codes = _collapse_whitespace(text) if separator == " " else np.frombuffer(text, np.uint8)
    if codes.max(initial=0) <= 32:
        return [np.zeros(0) for _ in column_indices]
    names = [str(column) for column in column_indices]
    try:
        table = csv.read_csv(
            arrow.py_buffer(codes),
            csv.ReadOptions(use_threads=False, column_names=list(map(str, range(column_count)))),
            csv.ParseOptions(delimiter=separator),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, arrow.float64()),
                include_columns=names,
                null_values=NULL_VALUES,
                decimal_point=decimal,
            ),
        )
    except (arrow.ArrowInvalid, UnicodeDecodeError) as error:
        raise _build_parse_error(error, codes.tobytes(), column_count, path, first_line) from error
    return [table[name].to_numpy() for name in names]
