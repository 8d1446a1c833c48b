"""Storage formats of ROS recordings, as topics and serialized messages.

Messages are read in file order without the index, so a truncated recording is readable up to the truncation.
"""

import os
import sqlite3
import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import zstandard
from mcap import records
from mcap.exceptions import McapError
from mcap.stream_reader import StreamReader, breakup_chunk
from rosbags.rosbag1 import reader as rosbag1

from lidarpan.errors import InputError
from lidarpan.io.bags.decompression import SizeLimitError, decompress_bytes, decompress_file, decompress_message
from lidarpan.io.bags.paths import get_bag_suffix

CORRUPTION_ERRORS = (
    *(ValueError, LookupError, AssertionError, EOFError, OverflowError, MemoryError, RuntimeError, OSError),
    *(TypeError, AttributeError, struct.error, sqlite3.Error, zstandard.ZstdError, McapError, rosbag1.ReaderError),
)
"""The exceptions that the libraries raise for corrupt data."""
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


@dataclass(frozen=True)
class Topic:
    name: str
    type: str
    """Such as sensor_msgs/PointCloud2, in either version of ROS."""
    encoding: str

    @property
    def is_static_tf(self) -> bool:
        return self.name.endswith("tf_static")

    @classmethod
    def from_raw(cls, name: str, type: str, encoding: str) -> "Topic":
        """Build a topic with `encoding`, normalizing `name` and `type` so that ROS 1 and ROS 2 spellings agree."""
        return cls("/" + name.lstrip("/"), type.replace("/msg/", "/"), encoding)


@dataclass(frozen=True)
class Message:
    topic: Topic
    receive_time_ns: int
    """Nanoseconds, on the recorder's clock."""
    data: bytes

    def decompress_data(self, source: object) -> bytes:
        """Return `data`, decompressed if ROS 2 compressed this message individually. Errors name `source`."""
        is_compressed = self.topic.encoding == "cdr" and self.data.startswith(_ZSTD_MAGIC)
        return decompress_message(self.data, source) if is_compressed else self.data


MessageIterator = Iterator[Message | InputError]


class Storage(ABC):
    magic: bytes

    def __init__(self, path: Path, source: Path) -> None:
        """Check the magic bytes of `path`. Errors name `source`: `path`, or the file that it was decompressed from."""
        self.path = path
        self.source = source
        with path.open("rb") as file:
            if file.read(len(self.magic)) != self.magic:
                raise InputError("empty, or not the recording that its name says. Copy it again.", source=source)

    @abstractmethod
    def _count_messages_from_index(self) -> Counter[Topic]: ...

    @abstractmethod
    def _read_messages(self, selected_topics: Collection[Topic] | None) -> MessageIterator: ...

    def count_messages(self) -> Counter[Topic]:
        """Return the number of messages on each topic."""
        with suppress(*CORRUPTION_ERRORS):
            if counts := self._count_messages_from_index():
                return counts
        counts = Counter()
        error = None
        for message in self.iterate_messages(None):
            if isinstance(message, InputError):
                error = error or message
            else:
                counts[message.topic] += 1
        if isinstance(error, SizeLimitError) and not counts:
            raise error
        if error and not counts:
            raise InputError(
                "truncated or corrupt before its first message. Copy or record it again.", source=self.source
            )
        return counts

    def iterate_messages(self, selected_topics: Collection[Topic] | None) -> MessageIterator:
        """Yield the messages of `selected_topics` (None for all), and an `InputError` for each unreadable section."""
        try:
            yield from self._read_messages(selected_topics)
        except CORRUPTION_ERRORS:
            yield InputError(
                "truncated or corrupt, and read only up to that offset. Copy it again if you can.", source=self.source
            )

    def _build_chunk_error(self, error: Exception) -> InputError:
        if isinstance(error, SizeLimitError):
            return error
        return InputError("a corrupt chunk of messages is skipped. Copy the file again if you can.", source=self.source)


class Ros1Storage(Storage):
    magic = b"#ROSBAG V2.0\n"

    def read_start_time_ns(self) -> int:
        """Return the receive time of the first message that is not a static transform, which may be a repeat."""
        for message in self.iterate_messages(None):
            if isinstance(message, Message) and not message.topic.is_static_tf:
                return message.receive_time_ns
        raise InputError("the bag has no readable messages.", source=self.source)

    def read_end_time_ns(self) -> int:
        """Return the receive time of the last message, from the index."""
        with rosbag1.Reader(self.path) as reader:
            return reader.end_time

    def _count_messages_from_index(self) -> Counter[Topic]:
        with rosbag1.Reader(self.path) as reader:
            topic_counts = (
                (Topic.from_raw(connection.topic, connection.msgtype, "ros1"), connection.msgcount)
                for connection in reader.connections
            )
            return sum((Counter({topic: count}) for topic, count in topic_counts), Counter())

    def _read_messages(self, selected_topics: Collection[Topic] | None) -> MessageIterator:
        with self.path.open("rb") as file:
            file.seek(len(self.magic))
            yield from self._read_records(file, self.path.stat().st_size, {}, selected_topics)

    def _read_records(
        self, file: BinaryIO, size: int, topics: dict[int, Topic], selected_topics: Collection[Topic] | None
    ) -> MessageIterator:
        record_types = rosbag1.RecordType
        while file.tell() < size:
            header = rosbag1.Header.read(file)
            record_type = header.get_uint8("op")
            if record_type == record_types.CONNECTION:
                name = header.get_string("topic")
                message_type = rosbag1.Header.read(file).get_string("type")
                topics[header.get_uint32("conn")] = Topic.from_raw(rosbag1.normalize(name), message_type, "ros1")
                continue
            length = rosbag1.read_uint32(file)
            if record_type == record_types.CHUNK and header["compression"] == b"none":
                continue  # an uncompressed chunk's records are read inline
            if file.tell() + length > size:
                raise EOFError
            if record_type == record_types.CHUNK and isinstance(file, BytesIO):
                raise ValueError("nested chunks are rejected because they would multiply the size limit")
            topic = topics.get(header.get_uint32("conn")) if record_type == record_types.MSGDATA else None
            if record_type == record_types.CHUNK:
                compressed = file.read(length)
                try:
                    chunk = decompress_bytes(
                        compressed, header.get_string("compression"), header.get_uint32("size"), self.source
                    )
                    yield from self._read_records(BytesIO(chunk), len(chunk), topics, selected_topics)
                except CORRUPTION_ERRORS as error:
                    yield self._build_chunk_error(error)
            elif topic and (selected_topics is None or topic in selected_topics):
                yield Message(topic, header.get_time("time"), file.read(length))
            else:
                file.seek(length, os.SEEK_CUR)


class McapStorage(Storage):
    magic = b"\x89MCAP0\r\n"
    _FOOTER_SIZE = 29

    def __init__(self, path: Path, source: Path) -> None:
        super().__init__(path, source)
        self._types: dict[int, str] = {}
        self._channels: dict[int, Topic] = {}

    def _register_record(self, record: records.McapRecord) -> None:
        if isinstance(record, records.Schema):
            self._types[record.id] = record.name
        elif isinstance(record, records.Channel):
            message_type = self._types.get(record.schema_id, "")
            self._channels[record.id] = Topic.from_raw(record.topic, message_type, record.message_encoding)

    def _count_messages_from_index(self) -> Counter[Topic]:
        # mcap's summary reader would decompress a chunk in the summary section without a size limit.
        counts_by_channel: dict[int, int] = {}
        with self.path.open("rb") as file:
            file.seek(-self._FOOTER_SIZE - len(self.magic), os.SEEK_END)
            footer = next(StreamReader(file, skip_magic=True, emit_chunks=True).records)
            if isinstance(footer, records.Footer) and footer.summary_start:
                file.seek(footer.summary_start)
                summary = StreamReader(file, skip_magic=True, emit_chunks=True).records
                for record in sorted(summary, key=lambda entry: not isinstance(entry, records.Schema)):
                    self._register_record(record)
                    if isinstance(record, records.Statistics):
                        counts_by_channel = record.channel_message_counts
        return sum(
            (Counter({self._channels[channel]: count}) for channel, count in counts_by_channel.items()), Counter()
        )

    def _read_chunk(self, chunk: records.Chunk) -> list[records.McapRecord]:
        if chunk.compression:
            data = decompress_bytes(chunk.data, chunk.compression, chunk.uncompressed_size, self.source)
            chunk = replace(chunk, compression="", data=data)
        return breakup_chunk(chunk, validate_crc=True)

    def _read_messages(self, selected_topics: Collection[Topic] | None) -> MessageIterator:
        with self.path.open("rb") as file:
            for outer_record in StreamReader(file, emit_chunks=True).records:
                try:
                    inner_records = (
                        self._read_chunk(outer_record) if isinstance(outer_record, records.Chunk) else [outer_record]
                    )
                except CORRUPTION_ERRORS as error:
                    yield self._build_chunk_error(error)
                    continue
                for record in inner_records:
                    self._register_record(record)
                    if isinstance(record, records.Message):
                        topic = self._channels.get(record.channel_id)
                        if topic and (selected_topics is None or topic in selected_topics):
                            yield Message(topic, record.log_time, record.data)


class SqliteStorage(Storage):
    magic = b"SQLite format 3\0"

    def _open_database(self) -> closing[sqlite3.Connection]:
        # A killed recorder leaves its newest messages in the write-ahead log, which immutable mode ignores.
        path = self.path.resolve()
        wal_path = Path(f"{path}-wal")
        mode = "mode=ro" if wal_path.exists() and wal_path.stat().st_size else "immutable=1"
        database = sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True, check_same_thread=False)
        database.execute("PRAGMA writable_schema = ON")  # opens a file that is shorter than its header says
        return closing(database)

    @staticmethod
    def _read_topics_by_id(database: sqlite3.Connection) -> dict[int, Topic]:
        rows = database.execute("SELECT id, name, type, serialization_format FROM topics")
        return {row[0]: Topic.from_raw(*row[1:]) for row in rows}

    def _count_messages_from_index(self) -> Counter[Topic]:
        with self._open_database() as database:
            topics = self._read_topics_by_id(database)
            rows = database.execute("SELECT topic_id, count(*) FROM messages GROUP BY topic_id")
            return sum((Counter({topics[topic_id]: count}) for topic_id, count in rows), Counter())

    def _read_messages(self, selected_topics: Collection[Topic] | None) -> MessageIterator:
        with self._open_database() as database:
            topics = self._read_topics_by_id(database)
            topic_ids = ",".join(
                str(int(topic_id))
                for topic_id in topics
                if selected_topics is None or topics[topic_id] in selected_topics
            )
            # One row at a time: a cursor reads ahead, and would lose the last valid message before a corrupt one.
            query = f"SELECT id, topic_id, timestamp, data FROM messages WHERE id > ? AND topic_id IN ({topic_ids})"
            last_id = -1
            while row := database.execute(f"{query} ORDER BY id LIMIT 1", [last_id]).fetchone():
                if row[0] <= last_id:
                    raise ValueError("corrupt messages table: row ids do not increase")
                last_id = row[0]
                yield Message(topics[row[1]], row[2], row[3])


_STORAGES: dict[str, type[Storage]] = {
    ".bag": Ros1Storage,
    ".bag.active": Ros1Storage,
    ".mcap": McapStorage,
    ".db3": SqliteStorage,
}


def open_storage(source: Path, stack: ExitStack) -> Storage:
    """Open the recording file `source`. A .zstd file is decompressed into a temporary directory that `stack` owns."""
    path = source
    if source.suffix == ".zstd":
        path = Path(stack.enter_context(TemporaryDirectory()), source.stem)
        decompress_file(source, path)
    if get_bag_suffix(path) not in _STORAGES:
        raise InputError(f"not a recording. Give a ROS 2 directory, or one of: {', '.join(_STORAGES)}.", source=source)
    return _STORAGES[get_bag_suffix(path)](path, source)
