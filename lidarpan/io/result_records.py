"""The record of a result: its source, and a checksum of each of its files.

It is stored twice, as the first line of NAME.json and as the zip comment of NAME.npz, so either file identifies the
others. Results of version 0.2.0, of `write_result` and of other tools have none.
"""

import filecmp
import json
import zipfile
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from lidarpan.errors import FileError
from lidarpan.utils.logging import log_once

_MAX_RECORD_BYTES = 2**16 - 1
"""The limit of a zip comment."""


@dataclass(frozen=True)
class ResultSource:
    """The input that a result was predicted from."""

    path: str
    """The absolute path of the scan file or bag, with links resolved; for a dataset without files, its type."""
    checksum: str | None = None
    """The CRC-32 of the points, which identifies a scan that was moved."""
    topic: str | None = None
    """The topic, for a bag."""
    frame: str | None = None
    """The frame's name, for a dataset."""

    def matches(self, recorded: Self) -> bool:
        """Return whether `recorded` is this source: it has the same path, or it was moved and has the same points.

        A `topic` or `checksum` of None, as before the input is read, matches any.
        """
        if self.topic not in (None, recorded.topic):
            return False
        if self.path == recorded.path:
            return True
        return self.checksum in (None, recorded.checksum) and not Path(recorded.path).exists()


@dataclass(frozen=True)
class ResultRecord:
    source: ResultSource
    checksums: dict[str, str]
    """`compute_file_checksum` of each of the result's files, by the suffix that follows its name."""

    def to_json(self) -> str:
        """Return the record as one line of ASCII JSON."""
        source = {key: value for key, value in asdict(self.source).items() if value is not None}
        return json.dumps({"source": source, "checksums": self.checksums})

    @classmethod
    def from_json(cls, text: bytes) -> Self | None:
        """Parse `text`, or return None if it is not a record."""
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            values = json.loads(text)
            if all(isinstance(value, str) for key in ("source", "checksums") for value in values[key].values()):
                return cls(ResultSource(**values["source"]), values["checksums"])
        return None


def compute_checksum(content: bytes | np.ndarray) -> str:
    """Return the CRC-32 of `content` as 8 hex digits."""
    return f"{zlib.crc32(content if isinstance(content, bytes) else np.ascontiguousarray(content).data):08x}"


def compute_file_checksum(path: Path) -> str | None:
    """Return the checksum of the result file `path`, excluding its record, or None if it cannot be read."""
    with suppress(OSError, ValueError, zipfile.BadZipFile, NotImplementedError):
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return compute_checksum(repr([(member.filename, member.CRC) for member in archive.infolist()]).encode())
        checksum = 0
        with path.open("rb") as file:
            if path.suffix == ".json":
                file.readline()
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
        return f"{checksum:08x}"
    return None


def read_record(directory: Path, name: str) -> ResultRecord | None:
    """Return the record of the result `name` in `directory`, or None if neither of its two files has one."""
    with (
        suppress(OSError, ValueError, zipfile.BadZipFile, NotImplementedError),
        zipfile.ZipFile(directory / f"{name}.npz") as archive,
    ):
        if record := ResultRecord.from_json(archive.comment):
            return record
    with suppress(OSError), (directory / f"{name}.json").open("rb") as file:
        return ResultRecord.from_json(file.readline(_MAX_RECORD_BYTES).rstrip(b",\r\n") + b"}")
    return None


class ResultIndex:
    """Finds the results in `directory` by the scan file that they record as their source."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @cached_property
    def _name_by_path(self) -> dict[str, str]:
        records = ((path.stem, read_record(self._directory, path.stem)) for path in self._directory.glob("[!.]*.npz"))
        # The file of a dataset's frame may hold many frames, so it does not identify one.
        return {record.source.path: name for name, record in records if record and record.source.frame is None}

    def find_name(self, scan_path: Path, default_name: str) -> str:
        """Return the name of the result of `scan_path`, or `default_name` if no result records that source.

        Raises a `FileError` if `default_name` is the result of a different scan in the same format.
        """
        path = str(scan_path.resolve())
        record = read_record(self._directory, default_name)
        if record and record.source.path == path:
            return default_name
        if record and path not in self._name_by_path and (source_path := Path(record.source.path)).exists():
            is_comparable = source_path.suffixes == scan_path.suffixes and source_path.is_file() and scan_path.is_file()
            if not is_comparable:
                log_once(f"{self._directory}: some results were predicted from other files, and are matched by name.")
            elif not filecmp.cmp(source_path, scan_path, shallow=False):
                raise FileError(
                    f"the result {default_name} was predicted from {source_path}, which differs from {scan_path}. "
                    "Give the results of this scan, or run inference on it.",
                    path=self._directory,
                )
        return self._name_by_path.get(path, default_name)
