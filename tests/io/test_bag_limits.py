"""Size limits on recordings that decompress to far more than their file size."""

import bz2
import struct
import tracemalloc
from functools import cache

import lz4.frame
import numpy as np
import pytest
import zstandard
from mcap import records
from mcap.data_stream import RecordBuilder

from lidarpan.errors import InputError
from lidarpan.io.bags import decompression
from lidarpan.io.bags.decompression import MAX_DECOMPRESSED_BYTES
from lidarpan.io.bags.reader import Bag
from lidarpan.io.bags.storage import McapStorage, Ros1Storage
from tests.io.test_bags import build_drive, generate_points, read_clouds
from tests.support.ros_recordings import RecordingBuilder

COMPRESSORS = {"bz2": bz2.compress, "lz4": lz4.frame.compress, "zstd": zstandard.compress}
ZERO_BYTE_COUNT = 24 * 2**20


@cache
def compress_zeros(compression):
    return COMPRESSORS[compression](bytes(ZERO_BYTE_COUNT))


@cache
def build_oversized_frame(declares_size):
    """Return one zstd frame of zeros that exceeds the size limit."""
    megabytes = MAX_DECOMPRESSED_BYTES // 2**20 + 1
    megabyte = bytes(2**20)
    compressor = zstandard.ZstdCompressor(1).compressobj(megabytes * 2**20 if declares_size else -1)
    return b"".join(compressor.compress(megabyte) for _ in range(megabytes)) + compressor.flush()


def encode_ros1_chunk(compression, compressed, size):
    def prefix_length(data):
        return struct.pack("<I", len(data)) + data

    fields = b"op=\x05", b"compression=" + compression.encode(), b"size=" + struct.pack("<I", size)
    return prefix_length(b"".join(map(prefix_length, fields))) + prefix_length(compressed)


def encode_mcap_records(*parts):
    builder = RecordBuilder()
    for part in parts:
        part.write(builder)
    return builder.end()


def encode_mcap_chunk(compression, compressed, size):
    return encode_mcap_records(records.Chunk(compression, compressed, 0, 0, 0, size))


def prepend_chunk(path, chunk):
    """Insert `chunk` at the start of the recording at `path`, which also invalidates its index offsets."""
    magic = (Ros1Storage if path.suffix == ".bag" else McapStorage).magic
    path.write_bytes(magic + chunk + path.read_bytes().removeprefix(magic))
    return path


@pytest.fixture
def peak_memory_check(tmp_path):
    for container_format in ("ros1", "db3"):  # preload the cached message definitions
        read_clouds(build_drive(container_format, 1).save(tmp_path / "first" / container_format))
    for compression in COMPRESSORS:
        compress_zeros(compression)
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ZERO_BYTE_COUNT / 3


@pytest.mark.usefixtures("peak_memory_check")
@pytest.mark.parametrize(
    ("container_format", "chunk", "compression"),
    [
        ("ros1", encode_ros1_chunk, "bz2"),
        ("ros1", encode_ros1_chunk, "lz4"),
        ("ros1-mcap", encode_mcap_chunk, "lz4"),
        ("ros1-mcap", encode_mcap_chunk, "zstd"),
    ],
)
@pytest.mark.parametrize(
    ("size", "cause"), [(MAX_DECOMPRESSED_BYTES + 1, "beyond the limit of 536,870,912"), (1000, "corrupt chunk")]
)
def test_chunk_decompression_is_bounded_by_declared_size_and_limit(
    tmp_path, container_format, chunk, compression, size, cause
):
    path = prepend_chunk(
        build_drive(container_format, 2).save(tmp_path), chunk(compression, compress_zeros(compression), size)
    )
    clouds, (error,) = read_clouds(path)
    assert len(clouds) == 2 and path.name in error and cause in error


@pytest.mark.usefixtures("peak_memory_check")
def test_oversized_chunk_in_summary_is_rejected(tmp_path):
    footer = encode_mcap_records(records.Footer(len(McapStorage.magic), 0, 0))
    chunk = encode_mcap_chunk("zstd", build_oversized_frame(True), MAX_DECOMPRESSED_BYTES + 2**20)
    (path := tmp_path / "a.mcap").write_bytes(McapStorage.magic + chunk + footer + McapStorage.magic)
    with pytest.raises(InputError, match=r"a\.mcap: .*beyond the limit"):
        Bag(path)


def test_nested_chunk_is_reported_as_corrupt(tmp_path):
    inner = encode_ros1_chunk("lz4", lz4.frame.compress(b""), 0)
    path = prepend_chunk(
        build_drive("ros1", 2).save(tmp_path), encode_ros1_chunk("lz4", lz4.frame.compress(inner), len(inner))
    )
    clouds, (error,) = read_clouds(path)
    assert len(clouds) == 2 and "corrupt chunk" in error


@pytest.mark.usefixtures("peak_memory_check")
@pytest.mark.parametrize("container_format", ["db3", "mcap"])
@pytest.mark.parametrize("declares_size", [True, False])
def test_oversized_message_is_skipped(tmp_path, container_format, declares_size):
    compressor = zstandard.ZstdCompressor(write_content_size=declares_size)
    recording = RecordingBuilder(container_format).add_cloud(
        0, generate_points(), corrupt=lambda data: build_oversized_frame(declares_size)
    )
    (cloud,), (error,) = read_clouds(
        recording.add_cloud(1, generate_points(), corrupt=compressor.compress).save(tmp_path)
    )
    assert "message 1 of /points" in error and "beyond the limit" in error
    np.testing.assert_array_equal(cloud.scan.points[:, :4], generate_points())


@pytest.mark.usefixtures("peak_memory_check")
def test_oversized_file_is_not_decompressed(tmp_path):
    (path := tmp_path / "a.db3.zstd").write_bytes(build_oversized_frame(False))
    with pytest.raises(InputError, match=r"a\.db3\.zstd: .*beyond the limit.*zstd -d"):
        Bag(path)
    with pytest.raises(InputError):
        decompression.decompress_file(path, tmp_path / "a.db3")
    assert not (tmp_path / "a.db3").stat().st_size


def test_whole_file_may_exceed_chunk_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(decompression, "MAX_DECOMPRESSED_BYTES", 1000)
    clouds, errors = read_clouds(build_drive("db3-file", 5).save(tmp_path))
    assert len(clouds) == 5 and not errors


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_valid_data_round_trips(compression):
    data = generate_points(count=40_000).round(1).tobytes()
    assert decompression.decompress_bytes(COMPRESSORS[compression](data), compression, len(data), "a") == data
