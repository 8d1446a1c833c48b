"""Reading and writing the vertices of .ply files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from lidarpan.errors import FileError
from lidarpan.io.fields import build_scan_from_fields, check_declared_count, check_point_limit, select_fields
from lidarpan.io.point_features import reject_packed_colors, select_feature_fields
from lidarpan.io.records import iterate_header_lines, map_body, write_records
from lidarpan.io.tables import read_table
from lidarpan.structures import Scan

_PLY_TYPE_BY_DTYPE = {
    **{"i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort"},
    **{"i4": "int", "u4": "uint", "f4": "float", "f8": "double"},
}
_DTYPE_BY_PLY_TYPE = {name: code for code, name in _PLY_TYPE_BY_DTYPE.items()} | {
    np.dtype(code).name: code for code in (*_PLY_TYPE_BY_DTYPE, "i8", "u8")
}
_VERTEX_NAMES = ("vertex", "vertices", "point")
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


@dataclass
class _Element:
    name: str
    count: int
    names: list[str] = field(default_factory=list)
    types: list[str] = field(default_factory=list)
    """The NumPy type codes of the scalar properties `names`."""
    lists: list[tuple[int, str, str]] = field(default_factory=list)
    """For each list property: the number of scalar properties before it, and the type codes of its length and items."""

    def get_scalar_size(self, count: int | None = None) -> int:
        """Return the size in bytes of the first `count` scalar properties, or of all."""
        return sum(int(code[1]) for code in self.types[:count])


def _read_header(file: BinaryIO, path: Path) -> tuple[str, list[_Element]]:
    """Return the encoding of `file` and its elements in file order."""
    lines = iterate_header_lines(file, path)
    encoding = ""
    elements = []
    if next(lines, [""])[0].lower() != "ply":
        raise FileError("not a PLY file. Give a file of another format its own suffix.", path=path)
    for tokens in lines:
        match [token.lower() for token in tokens]:
            case ["format", name, *_] if name in _BYTE_ORDERS:
                encoding = name
            case ["element", name, count] if count.isdecimal() and len(count) < 30:
                elements.append(_Element(name, int(count)))
            case ["property", "list", length_type, item_type, *_] if (
                elements and {length_type, item_type} <= _DTYPE_BY_PLY_TYPE.keys()
            ):
                type_codes = _DTYPE_BY_PLY_TYPE[length_type], _DTYPE_BY_PLY_TYPE[item_type]
                elements[-1].lists.append((len(elements[-1].names), *type_codes))
            case ["property", ply_type, _, *_] if elements and ply_type in _DTYPE_BY_PLY_TYPE:
                elements[-1].names.append(" ".join(tokens[2:]))
                elements[-1].types.append(_DTYPE_BY_PLY_TYPE[ply_type])
            case ["end_header"] if encoding:
                return encoding, elements
            case ["format" | "element" | "property" | "end_header", *_]:
                raise FileError(f"the PLY header is corrupt at {' '.join(tokens)[:60]!a}. Export it again.", path=path)
    raise FileError("truncated: the PLY header has no end_header. Copy or export the file again.", path=path)


def _read_ascii_rows(file: BinaryIO, skip_count: int, row_count: int) -> tuple[bytes, int]:
    """Return `row_count` non-blank lines of `file` after `skip_count` others, and the line number of the first."""
    body_offset = file.tell()
    file.seek(0)
    first_line = file.read(body_offset).count(b"\n") + 1
    body = file.read()
    codes = np.frombuffer(body, np.uint8)
    line_offsets = np.concatenate([[0], np.flatnonzero(codes[:-1] == 10) + 1])
    line_offsets = np.append(line_offsets[np.maximum.reduceat(codes, line_offsets) > 32], len(body))
    start_offset = line_offsets[min(skip_count, len(line_offsets) - 1)]
    end_offset = line_offsets[min(skip_count + row_count, len(line_offsets) - 1)]
    return body[start_offset:end_offset], first_line + body.count(b"\n", 0, start_offset)


def _remove_ascii_lists(text: bytes, element: _Element, path: Path, first_line: int) -> bytes:
    """Return the rows of `element` in `text` without their list properties. Errors count lines from `first_line`."""
    rows = [line.split() for line in text.splitlines()]
    for line_number, tokens in enumerate(rows, first_line):
        for index, _, _ in element.lists if tokens else ():
            length = b"".join(tokens[index : index + 1])
            if not (length.isdigit() and len(length) < 10 and index + int(length) < len(tokens)):
                raise FileError("a list does not match its length. Export the file again.", path=path, line=line_number)
            del tokens[index : index + 1 + int(length)]
    return b"\n".join(map(b" ".join, rows))


def _read_binary_element(body: memoryview, element: _Element, encoding: str, path: Path) -> tuple[memoryview, int]:
    """Return the records of `element` at the start of `body` without list properties, and their size in `body`."""
    record_size = element.get_scalar_size()
    if not element.lists:
        return body[: element.count * record_size], element.count * record_size
    byte_order: Literal["big", "little"] = "big" if encoding == "binary_big_endian" else "little"
    boundaries = [0, *(element.get_scalar_size(index) for index, _, _ in element.lists)]
    steps = [
        (end - start, int(length_code[1]), int(item_code[1]))
        for (start, end), (_, length_code, item_code) in zip(pairwise(boundaries), element.lists, strict=True)
    ]
    steps.append((record_size - boundaries[-1], 0, 0))
    records = bytearray()
    offset = 0
    for _ in range(element.count):
        for scalar_size, length_size, item_size in steps:
            records += body[offset : offset + scalar_size]
            offset += scalar_size
            offset += length_size + item_size * int.from_bytes(body[offset : offset + length_size], byte_order)
        if offset > len(body):
            raise FileError("truncated: a list runs past the end of the file. Copy or export it again.", path=path)
    return memoryview(records), offset


def _read_binary_columns(file: BinaryIO, elements: list[_Element], encoding: str, path: Path) -> list[np.ndarray]:
    """Return the scalar properties of the last of `elements`, which follow the current position of `file`."""
    *preceding_elements, vertex = elements
    body = map_body(file)
    for element in preceding_elements:
        if element.lists:
            check_point_limit(element.count, path)
        body = body[_read_binary_element(body, element, encoding, path)[1] :]
    check_declared_count(vertex.count, len(body) // (vertex.get_scalar_size() + len(vertex.lists)), path)
    dtype = np.dtype([("", _BYTE_ORDERS[encoding] + code) for code in vertex.types])
    records = np.frombuffer(_read_binary_element(body, vertex, encoding, path)[0], dtype)
    return [records[f"f{index}"] for index in range(len(vertex.types))]


def read_ply(path: Path, intensity_max: float | None, feature_names: Sequence[str] = ()) -> Scan:
    """Read the vertices of the PLY file at `path`. `intensity_max` maps to intensity 1; None estimates it.

    `feature_names` are read from the fields of those names.
    """
    with path.open("rb") as file:
        encoding, elements = _read_header(file, path)
        vertex_index = next((index for index, element in enumerate(elements) if element.name in _VERTEX_NAMES), None)
        if vertex_index is None:
            raise FileError("no element is named 'vertex'. Export the points as vertices.", path=path)
        vertex = elements[vertex_index]
        feature_fields = select_feature_fields(vertex.names, feature_names, path)
        names = list(dict.fromkeys([*select_fields(vertex.names, path).values(), *feature_fields]))
        column_indices = [vertex.names.index(name) for name in names]
        if encoding == "ascii":
            reject_packed_colors(feature_fields, path)
            remaining_bytes = path.stat().st_size - file.tell()
            check_declared_count(vertex.count, (remaining_bytes + 1) // (2 * len(vertex.names)), path)
            skipped_row_count = sum(element.count for element in elements[:vertex_index])
            text, first_line = _read_ascii_rows(file, skipped_row_count, vertex.count)
            if vertex.lists:
                text = _remove_ascii_lists(text, vertex, path, first_line)
            columns = read_table(text, len(vertex.names), column_indices, path, first_line)
            check_declared_count(vertex.count, len(columns[0]), path)
        else:
            all_columns = _read_binary_columns(file, elements[: vertex_index + 1], encoding, path)
            columns = [all_columns[index] for index in column_indices]
    return build_scan_from_fields(
        dict(zip(names, columns, strict=True)), path, intensity_max, feature_names=feature_names
    )


def write_ply(path: Path, fields: Mapping[str, np.ndarray], comment: str) -> None:
    """Write (N,) `fields` and a header `comment` to a binary PLY file at `path`."""
    header = ["ply", "format binary_little_endian 1.0", f"comment {comment}", f"element vertex {len(fields['x'])}"]
    header += [f"property {_PLY_TYPE_BY_DTYPE[column.dtype.str[1:]]} {name}" for name, column in fields.items()]
    write_records(path, [*header, "end_header"], fields)
