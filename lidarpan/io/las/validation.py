"""Validation of a LAS or LAZ file's counts and sizes against its length, before laspy and lazrs allocate by them."""

import struct
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from lidarpan.errors import FileError, InputError

if TYPE_CHECKING:
    from laspy import LasHeader

_VLR_HEADER_SIZE = 54
_EVLR_HEADER_SIZE = 60
"""Bytes in the header of a variable-length record, and of an extended one."""
_MAX_RECORDS = 100_000
_LAYER_COUNTS = {10: 9, 11: 1, 12: 2, 13: 1}
"""Layer counts by LAZ item type. Extra bytes have one layer each."""


def build_corruption_error(path: Path) -> InputError:
    """Return the error for a truncated or corrupt file at `path`."""
    return FileError("truncated or corrupt. Copy or export the file again.", path=path)


def _read_struct(file: BinaryIO, offset: int, struct_format: str) -> tuple[Any, ...]:
    file.seek(offset)
    return struct.unpack(f"<{struct_format}", file.read(struct.calcsize(f"<{struct_format}")))


def check_records(file: BinaryIO, file_size: int, path: Path) -> None:
    """Check that the header and variable-length records of `file` fit in `file_size` bytes. Errors name `path`."""
    if file.read(4) != b"LASF":
        raise FileError("not a LAS or LAZ file. Give a file of another format its own suffix.", path=path)
    header_size, point_data_offset, vlr_count = _read_struct(file, 94, "HII")
    if (
        vlr_count > _MAX_RECORDS
        or not 227 <= header_size + _VLR_HEADER_SIZE * vlr_count <= point_data_offset <= file_size
    ):
        raise build_corruption_error(path)
    evlr_offset, evlr_count = _read_struct(file, 235, "QI") if _read_struct(file, 25, "B")[0] >= 4 else (0, 0)
    for _ in range(evlr_count):
        if (
            evlr_count > _MAX_RECORDS
            or evlr_offset > file_size
            or (evlr_offset := evlr_offset + _EVLR_HEADER_SIZE + _read_struct(file, evlr_offset + 20, "Q")[0])
            > file_size
        ):
            raise build_corruption_error(path)


def _parse_laz_items(laszip_vlr: bytes) -> list[tuple[int, int]]:
    """Return the type and size of each item of a compressed point, from the record data `laszip_vlr`."""
    (item_count,) = struct.unpack_from("<H", laszip_vlr, 32)
    return [struct.unpack_from("<HH", laszip_vlr, 34 + 6 * index) for index in range(item_count)]


def read_laz_chunk_counts(file: BinaryIO, header: "LasHeader", file_size: int, path: Path) -> list[int]:
    """Return the maximum point count of each compressed chunk of `file`.

    The chunk table is validated against `header` and `file_size`. Errors name `path`.
    """
    import lazrs

    laszip_vlr = header.vlrs.get("LasZipVlr")[0].record_data
    expected_vlr = lazrs.LazVlr.new_for_compression(header.point_format.id, header.point_format.num_extra_bytes)
    chunk_offset = header.offset_to_point_data + 8
    point_size = header.point_format.size
    (table_offset,) = _read_struct(file, chunk_offset - 8, "q")
    if table_offset == -1:  # written to a stream, with the table's offset in the last 8 bytes
        (table_offset,) = _read_struct(file, file_size - 8, "q")
    if (
        _parse_laz_items(laszip_vlr) != _parse_laz_items(expected_vlr.record_data())
        or not chunk_offset <= table_offset < file_size
        or _read_struct(file, table_offset, "II")[1] > (table_offset - chunk_offset) // point_size + 1
    ):
        raise build_corruption_error(path)
    file.seek(chunk_offset - 8)
    layer_count = sum(_LAYER_COUNTS.get(item_type, length) for item_type, length in _parse_laz_items(laszip_vlr))
    point_counts = []
    for point_count, length in lazrs.read_chunk_table(file, lazrs.LazVlr(laszip_vlr)):
        if chunk_offset + length > table_offset:
            raise build_corruption_error(path)
        if header.point_format.id >= 6 and length:
            declared_count, *layer_sizes = _read_struct(file, chunk_offset + point_size, f"{1 + layer_count}I")
            if point_size + 4 + 4 * layer_count + sum(layer_sizes) != length:
                raise build_corruption_error(path)
            point_count = min(point_count, declared_count)
        point_counts.append(point_count)
        chunk_offset += length
    return point_counts
