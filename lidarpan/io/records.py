"""Shared by PCD and PLY: a header of text lines, followed by one record per point."""

import mmap
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lidarpan.errors import FileError

MAX_HEADER_BYTES = 2**20
_BARE_CR_PATTERN = re.compile(rb"\r(end_header|data )", re.IGNORECASE)


def iterate_header_lines(file: BinaryIO, path: Path) -> Iterator[list[str]]:
    """Yield the tokens of each non-blank line, leaving `file` just after that line. `path` names the file in errors."""
    while file.tell() < MAX_HEADER_BYTES and (line := file.readline(MAX_HEADER_BYTES)):
        if _BARE_CR_PATTERN.search(line):
            raise FileError("lines end with a bare carriage return. Save it with LF or CRLF line ends.", path=path)
        if tokens := line.decode("utf-8-sig", "replace").split():
            yield tokens


def map_body(file: BinaryIO) -> memoryview:
    """Memory-map `file` from its current position to its end, which avoids copying the points."""
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[file.tell() :]


def write_records(path: Path, header: list[str], fields: Mapping[str, np.ndarray]) -> None:
    """Write the `header` lines to `path`, then the (N,) `fields` as packed little-endian records."""
    dtypes = [(name, column.dtype.newbyteorder("<")) for name, column in fields.items()]
    with path.open("wb") as file:
        file.write("".join(f"{line}\n" for line in header).encode("ascii"))
        file.write(np.rec.fromarrays(list(fields.values()), dtype=dtypes).view(np.uint8).data)
