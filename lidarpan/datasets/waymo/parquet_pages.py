"""Random access to single rows of a Parquet column of long lists of 4-byte numbers.

pyarrow decodes only from the start of a row group, which in Waymo's files holds about 50 frames, or 1 GB of values.
A row spans only a few pages, so the pages are indexed once and then decoded individually.
"""

import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow.parquet

from lidarpan.datasets.waymo.wire_format import read_thrift_struct
from lidarpan.errors import FileError, InputError
from lidarpan_ops.jit import jit

PAGE_DTYPE = np.dtype(
    [(name, "i8") for name in ("first", "count", "offset", "stored", "size", "dictionary")]
    + [("has_levels", "?"), ("codec", "U12")]
)
"""A page's value range, file offset, compressed and uncompressed sizes, and dictionary page index or -1."""

_DICTIONARY_PAGE = 2
_PLAIN_ENCODING = 0
_DICTIONARY_ENCODINGS = (2, 8)
_RLE_ENCODING = 3
_CODECS = {0: "", 1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4_raw"}


def read_columns(path: Path, *names: str) -> list[list[Any]]:
    """Read all rows of the columns `names`, which hold small values, from the Parquet file `path`."""
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
        if missing := set(names).difference(file.schema_arrow.names):
            raise ValueError(f"it has no column '{min(missing)}'")
        table = file.read(names, use_threads=False)
    return [table[name].to_pylist() for name in names]


def _build_unsupported_error(path: Path, column: str, reason: str) -> InputError:
    return FileError(f"'{column}' {reason}, which is not supported. Use the file as it was downloaded.", path=path)


def _read_column_chunks(file: BinaryIO, leaf_index: int) -> list[dict[int, Any]]:
    """Return a column's ColumnMetaData for each row group. pyarrow's accessor aborts the process if one is corrupt."""
    file.seek(-8, os.SEEK_END)
    file.seek(-4 - int.from_bytes(file.read(4), "little"), os.SEEK_CUR)
    return [row_group[1][leaf_index][3] for row_group in read_thrift_struct(file)[4]]


def list_pages(path: Path, metadata: Any, column: str, physical_type: str, row_lengths: np.ndarray) -> np.ndarray:
    """Return a `PAGE_DTYPE` array of the pages of `column` in the file `path`, whose Parquet metadata is `metadata`.

    The column must have `physical_type` and rows of `row_lengths` values. A dictionary page has a value count of 0.
    """
    pages: list[tuple[int, int, int, int, int, int, bool, str]] = []
    leaf_paths = [
        metadata.schema.column(leaf_index).path.rsplit(".", 2)[0] for leaf_index in range(metadata.num_columns)
    ]
    if (actual_type := metadata.schema.column(leaf_paths.index(column)).physical_type) != physical_type:
        raise _build_unsupported_error(path, column, f"holds {actual_type} values")
    slot_count = null_count = 0
    with path.open("rb") as file:
        for chunk in _read_column_chunks(file, leaf_paths.index(column)):
            codec_id = chunk[4]
            value_count = chunk[5]
            chunk_size = chunk[6]
            if codec_id not in _CODECS:
                raise _build_unsupported_error(path, column, "is compressed with LZO or Hadoop's LZ4")
            codec = _CODECS[codec_id]
            null_count = null_count + chunk.get(12, {}).get(3, 0)
            file.seek(chunk.get(11) or chunk[9])  # The dictionary page, or else the first data page.
            end = slot_count + value_count
            dictionary_index = -1
            while slot_count < end:
                header = read_thrift_struct(file)
                start = file.tell()
                uncompressed_size = header[2]
                compressed_size = header[3]
                if header[1] == _DICTIONARY_PAGE:
                    dictionary_index = len(pages)
                    count = 0
                    encoding = _PLAIN_ENCODING
                    level_bytes = 0
                    is_compressed = True
                elif v2_header := header.get(8):  # Version 2 pages store their levels uncompressed.
                    count = v2_header[1]
                    encoding = v2_header[4]
                    level_bytes = v2_header[5] + v2_header[6]
                    is_compressed = v2_header.get(7)
                else:
                    count = header[5][1]
                    encoding = header[5][2]
                    level_bytes = 0
                    is_compressed = True
                    if not header[5][3] == header[5][4] == _RLE_ENCODING:
                        raise _build_unsupported_error(path, column, "has bit-packed levels")
                if (
                    min(count, level_bytes, uncompressed_size - level_bytes, compressed_size - level_bytes) < 0
                    or uncompressed_size > chunk_size
                ):
                    raise ValueError("a page header has invalid sizes")
                if encoding not in (_PLAIN_ENCODING, *_DICTIONARY_ENCODINGS):
                    raise _build_unsupported_error(path, column, "has neither the plain nor the dictionary encoding")
                location = (
                    start + level_bytes,
                    compressed_size - level_bytes,
                    uncompressed_size - level_bytes,
                    -1 if encoding == _PLAIN_ENCODING else dictionary_index,
                )
                pages.append((slot_count, count, *location, 5 in header, "" if is_compressed is False else codec))
                slot_count += count
                file.seek(start + compressed_size)
    # A null list occupies a slot in its page but stores no value.
    ends = np.cumsum(np.maximum(row_lengths, 1))
    if slot_count != ends[-1:].sum():
        raise ValueError(f"'{column}' does not match its shapes")
    table = np.array(pages, PAGE_DTYPE)
    null_slots = ends[row_lengths == 0] - 1
    if null_count > len(null_slots):
        raise _build_unsupported_error(path, column, "has nulls inside its lists")
    preceding_null_counts = np.searchsorted(null_slots, table["first"])
    table["count"] -= np.searchsorted(null_slots, table["first"] + table["count"]) - preceding_null_counts
    table["first"] -= preceding_null_counts
    return table


@jit()
def _decode_dictionary_indices(data: np.ndarray, dictionary: np.ndarray, values: np.ndarray) -> bool:
    """Fill `values` from the RLE or bit-packed indices into `dictionary` in `data`. Returns False if `data` is
    corrupt.
    """
    bit_width = np.int64(data[0])
    offset = 1
    decoded_count = 0
    while decoded_count < len(values):
        run_header = 0
        shift = 0
        has_more_bytes = True
        while has_more_bytes and offset < len(data) and shift < 35:
            run_header |= (data[offset] & 127) << shift
            has_more_bytes = data[offset] > 127
            offset = offset + 1
            shift = shift + 7
        if has_more_bytes or bit_width > 32:
            return False
        repeat_count = 1 if run_header & 1 else min(run_header >> 1, len(values) - decoded_count)
        bit_buffer = np.int64(0)
        buffered_bits = np.int64(0)
        for _ in range(min((run_header >> 1) * 8, len(values) - decoded_count) if run_header & 1 else 1):
            while buffered_bits < bit_width and offset < len(data):
                bit_buffer = bit_buffer | np.int64(data[offset]) << buffered_bits
                buffered_bits = buffered_bits + 8
                offset = offset + 1
            dictionary_index = bit_buffer & ((1 << bit_width) - 1)
            if buffered_bits < bit_width or dictionary_index >= len(dictionary):
                return False
            bit_buffer = bit_buffer >> bit_width
            buffered_bits = buffered_bits - bit_width
            for _ in range(repeat_count):
                values[decoded_count] = dictionary[dictionary_index]
                decoded_count += 1
    return True


def _read_page_data(file: BinaryIO, page: np.void) -> np.ndarray:
    """Return the decompressed, still encoded values of `page` as uint8."""
    file.seek(page["offset"])
    data = file.read(page["stored"])
    if page["codec"]:
        data = pyarrow.decompress(data, int(page["size"]), str(page["codec"]), asbytes=True)
    start = 0
    for _ in range(2 * int(page["has_levels"])):
        start += 4 + int.from_bytes(data[start : start + 4], "little")
    return np.frombuffer(data, np.uint8, offset=start)


def read_values(file: BinaryIO, pages: np.ndarray, first_index: int, count: int) -> np.ndarray:
    """Read `count` values starting at `first_index` from the `pages` of `file`. Returns their bits as (count,)
    int32.
    """
    starts = pages["first"]
    ends = pages["first"] + pages["count"]
    selected_pages = pages[(starts < first_index + count) & (ends > np.maximum(starts, first_index))]
    dictionaries = {
        page_index: _read_page_data(file, pages[page_index]).view("<i4")
        for page_index in set(selected_pages["dictionary"].tolist()) - {-1}
    }
    parts = []
    for page in selected_pages:
        data = _read_page_data(file, page)
        value_count = min(page["count"], first_index + count - page["first"])
        if page["dictionary"] < 0:
            values = np.frombuffer(data, "<i4", page["count"])[:value_count]
        elif not (
            len(data)
            and _decode_dictionary_indices(
                data, dictionaries[page["dictionary"]], values := np.empty(value_count, np.int32)
            )
        ):
            raise ValueError("a page has invalid dictionary indices")
        parts.append(values[max(first_index - page["first"], 0) :])
    return np.concatenate(parts)
