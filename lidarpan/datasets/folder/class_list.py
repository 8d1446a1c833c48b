"""Reads `classes.txt`: one class name per line, with or without its id."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

from lidarpan.datasets.text_parsing import is_number, read_lines, read_text
from lidarpan.errors import FileError, InputError

_SEPARATOR = r"(?:\s*[,;:=\t]\s*|\s+)"
_NAME = r"""(?P<name>"[^"]+"|[^,;:=\t"]+?)"""
_ID = r'"?(?P<id>-?\d{1,9})"?'
_ENTRY_PATTERNS = [re.compile(_ID + _SEPARATOR + _NAME), re.compile(_NAME + _SEPARATOR + _ID)]
_TITLE_WORD_PATTERN = re.compile(
    r"(?<![a-z])(class(es|names?)?|labels?|categor(y|ies)|names?|ids?|dataset|klassen?|clases?)(?![a-z])", re.IGNORECASE
)
_UNLABELED_PATTERN = re.compile(r"(no|other|unknown|ignored?)[ _-](class|label)", re.IGNORECASE)
_EXPLICIT_IDS_REMEDY = "write each line as 'ID name'"


def _build_error(path: Path, line_number: int, problem: str) -> InputError:
    return FileError(f"{problem}", path=path, line=line_number)


def _clean_line(line: str) -> str:
    """Return `line` without a comment, a list bullet and trailing separators."""
    return line.partition("#")[0].removeprefix("- ").rstrip(",;\t ")


def _unquote_name(text: str, path: Path, line_number: int) -> str:
    words = text.split()
    is_quoted = len(text) > 2 and text[0] == text[-1] and text[0] in "\"'" and text[0] not in text[1:-1]
    if not is_quoted and (re.search(r"[,;\t]", text) or is_number(words[0].rstrip(":)")) or not text.strip("-=_*")):
        raise _build_error(
            path, line_number, f"expected a class name on every line, or an id and a name on every line, not {text!r}."
        )
    return text[1:-1] if is_quoted else " ".join(words)


def _parse_explicit_ids(lines: list[tuple[int, str]], path: Path) -> dict[int, str] | None:
    """Return the names by id if, after any titles, each of `lines` has an id and a name in the same order."""
    if lines[0][1].startswith((",", ";")) and len(re.findall("[,;]", lines[0][1])) == 2:  # pandas' index, id and name
        lines = [(line_number, re.sub(r"^\d*[,;]", "", line)) for line_number, line in lines]
    for pattern in _ENTRY_PATTERNS:
        matches = [pattern.fullmatch(line) for _, line in lines]
        title_count = next((index for index, match in enumerate(matches) if match), len(lines))
        entries = [(number, match) for (number, _), match in zip(lines, matches, strict=True) if match]
        has_only_titles = all(_is_title(line, []) or line[0] in ",;" for _, line in lines[:title_count])
        if not entries or title_count + len(entries) < len(lines) or not has_only_titles:
            continue
        if len(entries) > 1 and len({match["name"] for _, match in entries}) == 1:  # "class 1", "class 2" are names
            continue
        name_by_id: dict[int, str] = {}
        for line_number, match in entries:
            if int(match["id"]) in name_by_id or re.search(r"\s\d+\s\d+$", match["name"]):
                raise _build_error(path, line_number, "expected one name and an id that no other line has.")
            name_by_id[int(match["id"])] = _unquote_name(match["name"], path, line_number)
        return name_by_id
    return None


def _is_title(line: str, other_lines: list[str]) -> bool:
    if line.endswith(":") or len(line.split()) > max([2, *(len(other.split()) + 1 for other in other_lines)]):
        return True
    has_title_word = _TITLE_WORD_PATTERN.search(line) and not _UNLABELED_PATTERN.fullmatch(line)
    return bool(has_title_word) and not any(map(_TITLE_WORD_PATTERN.search, other_lines))


def _check_blank_lines(line_numbers: list[int], path: Path) -> None:
    """Reject a blank line before a name: it may stand for an unnamed id. Blocks with a comment line are exempt."""
    text_lines = read_text(path).splitlines()
    is_evenly_spaced = len({second - first for first, second in pairwise(line_numbers)}) == 1
    if is_evenly_spaced and len(line_numbers) > 2 and line_numbers[0] == 1:  # as with doubled line ends
        return
    for previous_number, line_number in pairwise([0, *line_numbers]):
        skipped_lines = text_lines[previous_number : line_number - 1]
        if skipped_lines and not any("#" in line or "sep=" in line for line in skipped_lines):
            raise _build_error(
                path,
                previous_number + 1,
                f"a blank line may or may not use up a class id. Remove it, or {_EXPLICIT_IDS_REMEDY}.",
            )


def read_class_list(path: Path, requires_ids: bool) -> dict[int, str]:
    """Return the class names in the file `path` by id. Lines without ids are numbered from 0.

    With `requires_ids`, as for point labels, a file whose numbering is ambiguous raises `InputError`.
    """
    lines = [(line_number, text) for line_number, line in read_lines(path) if (text := _clean_line(line))]
    if len(lines) > 1 and lines[0][1] == "0" and not is_number(lines[1][1].split()[0]):  # pandas' default header
        lines = lines[1:]
        requires_ids = False
    if not lines:
        return {}
    if name_by_id := _parse_explicit_ids(lines, path):
        return name_by_id
    first_line_number, first_line = lines[0]
    if _is_title(first_line, [line for _, line in lines[1:]]):
        raise _build_error(
            path,
            first_line_number,
            f"'{first_line}' looks like a title. Put # in front. If it is a class, {_EXPLICIT_IDS_REMEDY}.",
        )
    # A trailing number is part of the name only in a series, such as "lane 1" and "lane 2".
    stems = {number: match["name"] for number, line in lines if (match := _ENTRY_PATTERNS[1].fullmatch(line))}
    stem_counts = Counter(stems.values())
    for line_number, stem in stems.items():
        if stem_counts[stem] == 1:
            raise _build_error(
                path, line_number, "only some lines have an id. Give every line one, or put this name in quotes."
            )
    if requires_ids:
        _check_blank_lines([line_number for line_number, _ in lines], path)
    return {class_id: _unquote_name(line, path, line_number) for class_id, (line_number, line) in enumerate(lines)}
