"""MCAP recordings of results, and the rules for replacing one."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from mcap.writer import Writer

from lidarpan.io.result_directory import LABELED_INFIX
from lidarpan.io.ros.typestore import load_typestore, serialize_message
from lidarpan.utils.filesystem import PARTIAL_PREFIX, attribute_errors_to, create_staging_directory, lock_file
from lidarpan.utils.outputs import check_replaceable, has_marker

RECORDING_SUFFIX = f"{LABELED_INFIX}mcap"
_LIBRARY = "lidarpan"
_HEADER_MARKER = b"\x04\0\0\0ros2\x08\0\0\0lidarpan"
"""The length-prefixed profile and library in the header. A tool that edits the file writes its own library name."""


def _is_generated_recording(path: Path) -> bool:
    return has_marker(path, _HEADER_MARKER)


class Recording:
    """Writes CDR messages to the binary `file` as an indexed MCAP file, with `source_hash` in its first record."""

    def __init__(self, file: BinaryIO, source_hash: str) -> None:
        self._writer = Writer(file)
        self._writer.start("ros2", _LIBRARY)
        self._writer.add_metadata(_LIBRARY, {"source": source_hash})
        self._schema_ids: dict[str, int] = {}
        self._channel_ids: dict[str, int] = {}
        self.frame_count = 0

    def _register_channel(self, topic: str, type_name: str) -> None:
        if type_name not in self._schema_ids:
            definition, _ = load_typestore().generate_msgdef(type_name, ros_version=2)
            self._schema_ids[type_name] = self._writer.register_schema(type_name, "ros2msg", definition.encode())
        self._channel_ids[topic] = self._writer.register_channel(topic, "cdr", self._schema_ids[type_name])

    def write_frame(self, messages: Mapping[str, Any], timestamp_ns: int) -> None:
        """Append `messages`, keyed by topic, with `timestamp_ns` as their log time."""
        log_time = max(timestamp_ns, 0)
        for topic, message in messages.items():
            if topic not in self._channel_ids:
                self._register_channel(topic, message.__msgtype__)
            self._writer.add_message(
                self._channel_ids[topic], log_time, serialize_message(message), log_time, self.frame_count
            )
        self.frame_count += 1

    def write_index(self) -> None:
        """Complete the file."""
        self._writer.finish()


class RecordingDirectory:
    """The recordings of one run in the directory `path`.

    `input_paths` are never replaced. With `overwrite`, any other file is; otherwise only the same source's recording.
    """

    def __init__(self, path: Path, input_paths: Iterable[Path], overwrite: bool) -> None:
        self._path = path
        self._input_paths = list(input_paths)
        self._overwrite = overwrite
        self.written_paths: list[Path] = []

    def _check_path(self, path: Path) -> None:
        check_replaceable(path, _is_generated_recording, input_paths=self._input_paths, overwrite=self._overwrite)

    def check_name(self, name: str) -> None:
        """Raise `OutputConflictError` if the recording `name` would replace an input or another program's file."""
        self._check_path(self._path / f"{name}{RECORDING_SUFFIX}")

    def _publish_recording(self, staged_path: Path, name: str, source_hash: str) -> None:
        """Rename `staged_path` to the first of NAME, NAME-2 and so on that holds no file of another source."""
        for number in count(1):
            path = self._path / f"{name if number == 1 else f'{name}-{number}'}{RECORDING_SUFFIX}"
            if path.name.casefold() in (written_path.name.casefold() for written_path in self.written_paths):
                continue
            with lock_file(path.with_name(f"{PARTIAL_PREFIX}{path.name}.lock")):
                if path.exists() and not (self._overwrite or has_marker(path, source_hash.encode())):
                    continue
                self._check_path(path)
                staged_path.replace(path)
            self.written_paths.append(path)
            return

    @contextmanager
    def open_recording(self, name: str, sources: Iterable[object]) -> Iterator[Recording]:
        """Yield a recording that becomes `name`.labelled.mcap if the block succeeds and writes a frame.

        The strings of `sources`, such as absolute paths and a topic, identify what it was predicted from.
        """
        source_hash = hashlib.sha256(b"\0".join(os.fsencode(str(source)) for source in sources)).hexdigest()
        with create_staging_directory(self._path, os.urandom(8).hex()) as staging_directory:
            staged_path = staging_directory / "recording.mcap"
            with attribute_errors_to(self._path / f"{name}{RECORDING_SUFFIX}", staged_path):
                with staged_path.open("wb") as file:
                    yield (recording := Recording(file, source_hash))
                    recording.write_index()
                    file.flush()
                    os.fsync(file.fileno())
                if recording.frame_count:
                    self._publish_recording(staged_path, name, source_hash)
