"""Size-limited decompression of a recording's chunks, messages and files."""

from bz2 import BZ2Decompressor
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from lz4.frame import LZ4FrameDecompressor
from zstandard import ZstdDecompressor, ZstdError, frame_content_size

from lidarpan.errors import InputError

MAX_DECOMPRESSED_BYTES = 512 * 2**20
"""The limit for one chunk or message. Recorders close a chunk at a few MB, and a 128-beam scan takes 13 MB."""
MAX_COMPRESSION_RATIO = 200
"""The limit for a whole file that decompresses to more than `MAX_DECOMPRESSED_BYTES`."""

_DECOMPRESSORS: dict[str, Callable[[bytes, int], bytes]] = {
    "bz2": lambda data, max_size: BZ2Decompressor().decompress(data, max_size),
    "lz4": lambda data, max_size: LZ4FrameDecompressor().decompress(data, max_size),
    "zstd": lambda data, max_size: ZstdDecompressor().stream_reader(data).read(max_size),
}


class SizeLimitError(InputError):
    """Compressed data that may be valid, but exceeds a size limit."""


def _measure_zstd_size(compressed: BinaryIO, max_size: int) -> int:
    """Return the decompressed size of `compressed`, stopping once it exceeds `max_size`. Uses constant memory."""
    with ZstdDecompressor().stream_reader(compressed, read_across_frames=True, closefd=False) as reader:
        while reader.tell() <= max_size and reader.read(2**18):
            pass
        return reader.tell()


def decompress_bytes(compressed: bytes, compression: str, declared_size: int, source: object) -> bytes:
    """Decompress `compressed` with the codec `compression` to exactly `declared_size` bytes, and never further.

    Errors name `source`.
    """
    if declared_size > MAX_DECOMPRESSED_BYTES:
        raise SizeLimitError(
            f"compressed data that expands beyond the limit of {MAX_DECOMPRESSED_BYTES:,} bytes is skipped. "
            "Record smaller chunks or clouds, or copy the file again if it is corrupt.",
            source=source,
        )
    data = _DECOMPRESSORS[compression](compressed, declared_size + 1)
    if len(data) != declared_size:
        raise ValueError(f"decompressed size is {len(data)}; expected {declared_size}.")
    return data


def decompress_message(compressed: bytes, source: object) -> bytes:
    """Decompress the zstd frame `compressed`, which need not declare its size. Errors name `source`."""
    size = frame_content_size(compressed)
    return decompress_bytes(
        compressed,
        "zstd",
        _measure_zstd_size(BytesIO(compressed), MAX_DECOMPRESSED_BYTES) if size < 0 else size,
        source,
    )


def decompress_file(source: Path, target: Path) -> None:
    """Decompress the zstd file `source` to `target`, writing nothing if it exceeds the size limit."""
    max_size = max(MAX_DECOMPRESSED_BYTES, MAX_COMPRESSION_RATIO * source.stat().st_size)
    with source.open("rb") as input_file, target.open("wb") as output_file:
        try:
            if _measure_zstd_size(input_file, max_size) > max_size:
                raise SizeLimitError(
                    f"it expands to over {MAX_COMPRESSION_RATIO} times its size, beyond the limit of "
                    f"{max_size:,} bytes. "
                    "If that is as recorded, unpack it with 'zstd -d' and give that file.",
                    source=source,
                )
            input_file.seek(0)
            ZstdDecompressor().copy_stream(input_file, output_file)
        except ZstdError as error:
            raise InputError("corrupt, or not compressed with zstd. Copy it again.", source=source) from error
