"""Parses the Protocol Buffers and compact Thrift wire formats, skipping large values instead of reading them."""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO

MAX_THRIFT_LIST_LENGTH = 100_000


def read_varint(file: BinaryIO) -> int:
    """Read one unsigned base-128 varint from `file`."""
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise ValueError("a varint is truncated or longer than 10 bytes")


def iterate_protobuf_fields(file: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    """Yield the number and the varint value, or else byte length, of each field of the next `size` bytes of `file`.

    At each yield, `file` is positioned at the field's payload, and the caller may seek it.
    """
    end = file.tell() + size
    while file.tell() < end:
        field_number, wire_type = divmod(read_varint(file), 8)
        value = read_varint(file) if wire_type in (0, 2) else 8 if wire_type == 1 else 4
        next_offset = file.tell() + (value if wire_type else 0)
        if wire_type not in (0, 1, 2, 5) or next_offset > end:
            raise ValueError("a record is not a frame")
        yield field_number, value
        file.seek(next_offset)


def _read_zigzag_varint(file: BinaryIO) -> int:
    value = read_varint(file)
    return (value >> 1) ^ -(value & 1)


def _read_thrift_value(file: BinaryIO, type_id: int, max_depth: int) -> Any:
    """Read an integer, a list or a struct. Other types are skipped and return None."""
    if type_id in (4, 5, 6):
        return _read_zigzag_varint(file)
    if type_id in (3, 7, 8):
        file.seek(1 if type_id == 3 else 8 if type_id == 7 else read_varint(file) & 0xFFFFFFFF, os.SEEK_CUR)
        return None
    if type_id == 9 and max_depth and (header := file.read(1)):
        count, type_id = divmod(header[0], 16)
        if (count := read_varint(file) if count == 15 else count) <= MAX_THRIFT_LIST_LENGTH:
            return [_read_thrift_value(file, type_id, max_depth - 1) for _ in range(count)]
    elif type_id == 12 and max_depth:
        return read_thrift_struct(file, max_depth - 1)
    raise ValueError("a Thrift header is corrupt")


def read_thrift_struct(file: BinaryIO, max_depth: int = 8) -> dict[int, Any]:
    """Read a compact Thrift struct from `file`, nested at most `max_depth` levels.

    Returns its values by field number.
    """
    fields: dict[int, Any] = {}
    field_number = 0
    while (header := file.read(1)) not in (b"", b"\0"):
        field_delta, type_id = divmod(header[0], 16)
        field_number = field_number + field_delta if field_delta else _read_zigzag_varint(file)
        fields[field_number] = type_id == 1 if type_id in (1, 2) else _read_thrift_value(file, type_id, max_depth)
    return fields
